"""What is scored, how often, and when a fit stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sparktrain.core import checks
from sparktrain.core.checks import name_of
from sparktrain.core.errors import ConfigError
from sparktrain.driver.stopping.conditions import Condition
from sparktrain.model.forward import signature_of
from sparktrain.model.metrics import names
from sparktrain.model.metrics.custom import is_torchmetric

_INTERVALS = ("every_epochs", "every_rounds", "every_steps")


@dataclass(frozen=True)
class EarlyStoppingConfig:
    """What is scored, how often, and when a fit stops.

    Metrics read the outputs as logits, unless the model ends in a sigmoid or a softmax, or the loss
    takes probabilities. "auc" and "auprc" are exact up to 65,536 distinct outputs, and binned
    beyond that. "perplexity" is the exponential of the plain cross-entropy, without the loss's
    smoothing or class weights. For a causal language model, metrics follow the loss in comparing
    each output with the next token.

    The rank metrics look at the true class's place among the outputs, for any k below their number.
    With a `GroupSampler` and one output a row, they rank each group's rows by graded labels, and
    average over the groups with a label above 0. NDCG is scikit-learn's. Equal outputs share their
    ranks, so a constant model scores by chance.

    A torchmetrics metric takes no row weights, and may keep 128 MiB of state. Its retrieval metrics
    get the groups. The executors need that library too.

    Args:
        conditions: Functions of the history. The first that returns True ends the fit.
        score: A metric's name ("head/name" for one of several outputs), the name of a scalar that
            `validation_step` or `forward` returns, a torchmetrics metric (`{"head/name": metric}`
            for one of several), or a function of the model, which runs on the driver.
        maximize: Whether a higher score is better. Metrics know it; scalars and functions need it.
        every_epochs: Score after every so many epochs. The default is every epoch.
        every_rounds: Score after every so many rounds instead.
        metrics: Names and torchmetrics metrics to watch, in a list or in a dict by the names to
            give them. They are taken in the score's pass, appear in `Progress.metrics`, and never
            stop a fit.
        every_steps: Score after every so many steps instead, at the end of their round. Unlike
            `every_rounds`, it means about the same on every engine.

    Example:
        >>> stopping = st.EarlyStoppingConfig([st.MaxEpochs(20), st.Patience(3)], score="auc")
        >>> len(stopping.conditions)
        2
    """

    conditions: Sequence[Condition]
    score: Any = "loss"
    maximize: bool | None = None
    every_epochs: int | None = None
    every_rounds: int | None = None
    metrics: Sequence[Any] | Mapping[str, Any] = ()
    every_steps: int | None = None

    def __post_init__(self) -> None:
        listed = isinstance(self.conditions, Sequence) and len(self.conditions) > 0
        usable = listed and all(callable(c) and not isinstance(c, type) for c in self.conditions)
        wanted = "a list of one or more conditions, such as [st.MaxEpochs(10), st.Patience(3)]"
        checks.require(usable, "conditions", self.conditions, wanted)
        object.__setattr__(self, "conditions", tuple(self.conditions))
        intervals = {name: getattr(self, name) for name in _INTERVALS}
        for name, interval in intervals.items():
            checks.whole(name, interval, optional=True)
        if len(given := [f"{name}={n}" for name, n in intervals.items() if n]) > 1:
            raise ConfigError(f"{' and '.join(given)} are set. Give one of them.")
        if self.maximize is not None:
            checks.flag("maximize", self.maximize)
        self._check_score()
        self._check_metrics()

    def _check_metrics(self) -> None:
        scored = worker_metrics(self)
        for key, metric in watched_metrics(self).items():
            if isinstance(metric, str) and not names.is_scalar(metric):
                names.check_name("metrics", metric)
            other = scored.get(key, metric)
            if other is not metric and not (isinstance(other, str) and other == str(metric)):
                raise ConfigError(
                    f"metrics has another {key!r} than the score. Give metrics as a dict, with "
                    "another key for it."
                )

    def _check_score(self) -> None:
        score = self.score
        if isinstance(score, str):
            if not names.is_scalar(score):
                names.check_name("score", score)
            elif self.maximize is None:
                _refuse_without_direction(score)
            return
        if isinstance(score, Mapping):
            usable = len(score) == 1 and all(map(is_torchmetric, score.values()))
        else:
            usable = is_torchmetric(score) or _takes_a_model(score)
        wanted = (
            "a metric's name, a torchmetrics metric, or a function of the model alone. To score "
            "outputs against labels, give the config a validation_step"
        )
        checks.require(usable, "score", score, wanted)
        if self.maximize is None and _metric_direction(self) is None:
            raise ConfigError(
                f"score={score_name(self)} does not say whether higher is better. "
                "Add maximize=True or maximize=False."
            )


def _takes_a_model(score: Any) -> bool:
    try:
        signature_of(score).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        return True
    return not isinstance(score, type)


def _refuse_without_direction(score: str) -> None:
    try:
        names.check_name("score", score)
    except ConfigError as error:
        raise ConfigError(
            f"{error} If validation_step or forward returns {score!r}, say whether higher is "
            "better: add maximize=True or maximize=False."
        ) from None


def score_name(stopping: EarlyStoppingConfig) -> str:
    score = stopping.score
    if isinstance(score, str | Mapping):
        return score if isinstance(score, str) else next(iter(score))
    return type(score).__name__ if is_torchmetric(score) else name_of(score)


def worker_metrics(stopping: EarlyStoppingConfig) -> dict[str, Any]:
    """The score, for the workers to measure. Empty if it is a function."""
    score = stopping.score
    if isinstance(score, Mapping):
        return dict(score)
    return {score_name(stopping): score} if isinstance(score, str) or is_torchmetric(score) else {}


def watched_metrics(stopping: EarlyStoppingConfig) -> dict[str, Any]:
    """What is measured beside the score, by its name in `Progress.metrics`."""
    is_empty = isinstance(stopping.metrics, list | tuple | Mapping) and not stopping.metrics
    return {} if is_empty else names.by_key(stopping.metrics)


def maximizes(stopping: EarlyStoppingConfig, minimize_loss: bool) -> bool:
    if stopping.maximize is not None:
        return stopping.maximize
    if not isinstance(stopping.score, str):
        return bool(_metric_direction(stopping))
    name = names.split(stopping.score)[1]
    return not minimize_loss if name == "loss" else name not in names.LOWER_IS_BETTER


def _metric_direction(stopping: EarlyStoppingConfig) -> bool | None:
    return next((metric.higher_is_better for metric in worker_metrics(stopping).values()), None)
