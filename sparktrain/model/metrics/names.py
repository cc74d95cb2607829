"""The metrics that have names, and checking a request for them."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

from sparktrain.core import checks
from sparktrain.core.config import Key, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.core.samplers import GroupSampler
from sparktrain.model.loss.objective import losses_by_head
from sparktrain.model.metrics import accumulators
from sparktrain.model.metrics.custom import is_torchmetric, takes_groups

_ACCUMULATORS: dict[str, type] = {
    "loss": accumulators.Sums,
    "accuracy": accumulators.Accuracy,
    **dict.fromkeys(("precision", "recall", "f1"), accumulators.PrecisionRecall),
    **dict.fromkeys(("auc", "auprc"), accumulators.Ranking),
    **dict.fromkeys(("mse", "rmse", "mae", "r2"), accumulators.Errors),
    "perplexity": accumulators.Perplexity,
    **dict.fromkeys(("recall@k", "ndcg@k", "map@k", "mrr"), accumulators.Ranks),
    "confusion_matrix": accumulators.Confusion,
}
LOWER_IS_BETTER = frozenset({"loss", "mse", "rmse", "mae", "perplexity"})


def split(name: str) -> tuple[str | None, str]:
    """The head and the metric of "head/metric"."""
    head, _, metric = name.rpartition("/")
    return head or None, metric


def accumulator_for(name: str) -> Any:
    metric = split(name)[1]
    kind = _ACCUMULATORS[_with_k(metric)]
    return kind(metric) if kind is accumulators.Ranks else kind()


def _with_k(metric: str) -> str:
    return re.sub(r"@[1-9][0-9]*\Z", "@k", metric)


def is_scalar(metric: object) -> bool:
    """Whether this names none of our metrics, and so a number that the user's code must return."""
    if not isinstance(metric, str):
        return False
    name = split(metric)[1]
    return name.endswith("@k") or _with_k(name) not in _ACCUMULATORS


def refuse_unknown(name: str, returned: Collection[str]) -> NoReturn:
    """`returned` are the names of the scalars that the user's code gave."""
    known = [key.replace("@k", "@10") for key in _ACCUMULATORS]
    head = name[: name.rfind("/") + 1]
    hint = checks.near_misses(name, [*(head + metric for metric in known), *returned])
    raise ConfigError(
        f"{name!r} is no metric's name, and no scalar that validation_step or forward returned in "
        f"eval mode.{hint} The scalars are {checks.some_of(returned) or 'none'}, and the metrics "
        f"{checks.some_of(known)}. Return a scalar for every batch, as st.Mean(0, 0) where nothing "
        "counts."
    )


def check_name(setting: str, name: str) -> None:
    """That it names one of our metrics, whose value is one number."""
    metric = split(name)[1]
    known = [key for key in _ACCUMULATORS if key != "confusion_matrix"]
    family = metric.partition("@")[0]
    if f"{family}@k" in known and metric != "recall" and _with_k(metric) == metric:
        raise ConfigError(f"{setting}={name!r} needs a whole number from 1, as in '{family}@10'.")
    if _with_k(metric) not in known:
        checks.one_of(setting, metric, known)


def by_key(metrics: Any) -> dict[str, Any]:
    """A user's list or dict of metrics, by the names under which they are reported."""
    if isinstance(metrics, Mapping) and metrics:
        usable = all(isinstance(key, str) for key in metrics)
        checks.require(usable, "metrics", list(metrics), "a dict whose keys are strings")
        return dict(metrics)
    listed = [metrics] if isinstance(metrics, str) or is_torchmetric(metrics) else metrics
    usable = isinstance(listed, list | tuple) and len(listed) > 0
    checks.require(usable, "metrics", metrics, "a list such as ['loss', 'accuracy']")
    keys = [metric if isinstance(metric, str) else type(metric).__name__ for metric in listed]
    checks.require(len(set(keys)) == len(keys), "metrics", keys, "a dict, to tell them apart")
    return dict(zip(keys, listed, strict=True))


def check_metrics(setting: str, metrics: Mapping[str, object], config: TrainingConfig) -> None:
    """Only a batch can show which names the user's code returns, so those are checked on one."""
    for key, metric in metrics.items():
        if isinstance(metric, str):
            if config.validation_step is None and not is_scalar(metric):
                check_head(setting, metric, losses_by_head(config))
        else:
            checks.require(
                is_torchmetric(metric), setting, metric, "a name or a torchmetrics metric"
            )
            if config.weight is not None:
                raise ConfigError(
                    f"{setting}: torchmetrics cannot apply the row weights of weight="
                    f"{config.weight!r}. Use a metric's name, which can, or drop weight=."
                )
            if takes_groups(metric) and not isinstance(config.sampler, GroupSampler):
                raise ConfigError(
                    f"{setting}: {type(metric).__name__} needs to know each row's query. Set "
                    "TrainingConfig(sampler=st.GroupSampler(column))."
                )
            check_head(setting, key, losses_by_head(config), may_be_of_all=False)


def check_head(setting: str, key: str, outputs: Iterable[Key], may_be_of_all: bool = True) -> None:
    heads = [str(head) for head in outputs if head is not None]
    head, name = split(key)
    if head is not None and head not in heads:
        hint = checks.near_misses(head, heads)
        raise ConfigError(
            f"{setting}={key!r} names no output of a loss dict.{hint} "
            + (f"Choose from {checks.some_of(heads)}." if heads else f"Use {name!r} alone.")
        )
    if head is None and len(heads) > 1 and not (may_be_of_all and name == "loss"):
        raise ConfigError(
            f"{setting}={key!r} does not say which output to score. Name it '{heads[0]}/{name}'"
            ", as a string, or as the key of a dict that holds a torchmetrics metric."
        )
