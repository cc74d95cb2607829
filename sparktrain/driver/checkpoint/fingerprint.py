"""What makes two fits the same run, as text that is the same in every process."""

import ast
import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from functools import partial
from numbers import Integral, Real
from typing import get_args

from torch import Tensor, nn
from torch.jit import ScriptModule

from sparktrain.core import checks
from sparktrain.core.checks import without_addresses
from sparktrain.core.config import Input, TrainingConfig, by_head
from sparktrain.data.schema import FieldRole, ReadPlan
from sparktrain.data.summary import ShardSummary, TableSummary, union
from sparktrain.driver.state import FitState
from sparktrain.driver.stopping.config import (
    EarlyStoppingConfig,
    maximizes,
    score_name,
    worker_metrics,
)
from sparktrain.model.copying import skeleton
from sparktrain.model.weights import weights_of
from sparktrain.updates.optim.optimizers import Optimizers
from sparktrain.updates.optim.schedule import NOT_SETTINGS
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.spec import WorkerSpec

# Settings by subject. Subjects must match. A setting is compared only if both sides have it, so
# that a newer torch or sparktrain, with more settings, still resumes an older run.
Fingerprint = dict[str, dict[str, str]]

# Stored keys, which are also the attributes that they are read from.
_CONFIG = (
    *("batch_size", "seed", "shuffle", "l1", "l2", "minimize", "clip_norm", "precision"),
    *("loss_weights", "collate", "schedule", "schedule_every"),
)
_INPUT = ("columns", "shape", "fill", "pad", "max_length", "mask")
_BUILT = "frozen weights from a function"
# By their first word: the subjects that hold nothing of a user's object, and those that name code.
_PUBLIC = ("tensor", "layer", "column", "sampler", *get_args(FieldRole))
_CODE = ("layer", "loss", "collate", "train_collate", "train_step", "validation_step")
_NAME = re.compile(r"[\w<>@/.]+")
_CALLED = re.compile(r"[\w<>]+(?=[(\[{])")
_NUMBERS = re.compile(r"(?:[-+.\de, \[\]]|True|False|None|inf|nan)*")
_DIGEST = re.compile(r"[\w<>]*#[0-9a-f]{12}")
# A pyspark.ml stage names its directory by a digest of these. A field that is not listed
# counts only when it is not at its default, so that adding one loses no checkpoint.
_FIRST_FIELDS: dict[type, str] = {
    TrainingConfig: "optimizer features labels loss loss_weights feature_masks label_masks weight "
    "collate batch_size l1 l2 minimize trainable parameter_groups schedule schedule_every shuffle "
    "seed clip_norm precision compile",
    Input: "columns dtype shape fill pad max_length mask",
    UpdatesStrategy: "local_steps local_reducer all_reducer update outer_optimizer "
    "optimizer_state snapshot_rounds compression adaptive_lr_scale",
}


def of_fit(
    spec: WorkerSpec,
    optimizers: Optimizers,
    frozen: Collection[str],
    stopping: EarlyStoppingConfig,
    strategy: UpdatesStrategy | None,
) -> Fingerprint:
    config = spec.config
    subjects = {
        **_model(spec.model, frozen),
        **_optimizers(optimizers),
        "config": {name: getattr(config, name) for name in _CONFIG} | _scripted_layers(spec.model),
        **{name: {"value": getattr(config, name)} for name in _later_fields(config)},
        **{_keyed("loss", head): _settings(loss) for head, loss in by_head(config.loss).items()},
        "score": {
            **_settings(next(iter(worker_metrics(stopping).values()), stopping.score)),
            **({"name": score_name(stopping)} if worker_metrics(stopping) else {}),
            "maximize": maximizes(stopping, config.minimize),
        },
        "strategy": _strategy(strategy),
        **_schema(spec),
    }
    return {
        subject: {name: _public(subject, name, _text(value)) for name, value in settings.items()}
        for subject, settings in subjects.items()
    }


def differences(stored: Fingerprint, ours: Fingerprint, ignore_code: bool = False) -> list[str]:
    """Each as a sentence. An older manifest holds in clear what a newer one has digests of."""
    stored = {
        subject: {name: _public(subject, name, text) for name, text in settings.items()}
        for subject, settings in stored.items()
    }
    if ignore_code:
        stored, ours = _without_code(stored), _without_code(ours)
    found = [
        _contrast(f"{subject} {name}={stored[subject][name]}", f"{name}={value}")
        for subject, settings in ours.items()
        for name, value in settings.items()
        if stored.get(subject, {}).get(name, value) != value
    ]
    found += [_contrast(subject, "none") for subject in stored if subject not in ours]
    return found + [_contrast(f"no {subject}", "one") for subject in ours if subject not in stored]


def score_identity(stopping: EarlyStoppingConfig) -> str:
    """For the digest in the name of a stage's directory."""
    return score_name(stopping) if worker_metrics(stopping) else _full_name(stopping.score)


def _public(subject: str, name: str, text: str) -> str:
    """Names and numbers stay. Other text of a user's object may be secret, and gets a digest."""
    kind = subject.partition(" ")[0]
    is_attribute = kind in ("loss", "score") and name not in ("kind", "name", "reduction")
    is_name = not is_attribute and _NAME.fullmatch(text)
    if kind in _PUBLIC or is_name or _NUMBERS.fullmatch(text) or _DIGEST.fullmatch(text):
        return text
    called = None if is_attribute else _CALLED.match(text)
    return (called[0] if called else "") + checks.digest(text)


def _without_code(subjects: Fingerprint) -> Fingerprint:
    """Without what names the code, as opposed to the tensors, the rows and the way of training."""
    return {
        subject: {
            name: text
            for name, text in settings.items()
            if name.partition(" ")[0] not in _CODE and (subject, name) != ("score", "kind")
        }
        for subject, settings in subjects.items()
        if subject.partition(" ")[0] not in _CODE
    }


def tensors_of(stored: Fingerprint) -> dict[str, dict[str, str]]:
    """The settings of each of the model's tensors, by its name."""
    return {
        ast.literal_eval(subject.removeprefix("tensor ")): settings
        for subject, settings in stored.items()
        if subject.startswith("tensor ")
    }


def built_checksums(stored: Fingerprint) -> dict[str, str]:
    """Those of the tensors that a function builds, and that no file holds."""
    return {name: t["checksum"] for name, t in tensors_of(stored).items() if "checksum" in t}


def row_differences(stored: FitState, loaded: ShardSummary, plan: ReadPlan) -> list[str]:
    """The user may have split the same rows another way, so only their union must match."""
    theirs = union(stored.training, stored.validation)
    ours = union(loaded.training, loaded.validation)
    if theirs.rows != ours.rows:
        return [_contrast(f"{theirs.rows:,} rows", f"{ours.rows:,}")]
    if not theirs.matches(ours):
        return [
            f"This run's {ours.rows:,} rows hold other values than the checkpoint's"
            f"{_changed_columns(theirs, ours, plan)}. If the DataFrame differs each time that it "
            "is computed, write it to a table first."
        ]
    before = stored.validation.rows
    now = loaded.validation.rows
    beyond_chance = abs(before - now) > 5 * math.sqrt(before + now)
    if beyond_chance or bool(before) != bool(now):
        return [_contrast(f"{before:,} validation rows", f"{now:,}")]
    return []


def stable_repr(value: object) -> str:
    """A `repr` that is the same in every process, and in every version of sparktrain."""
    return without_addresses(_described(value))


def _described(value: object) -> str:
    """`repr`, but for the fields that our classes gained later."""
    if type(value) is tuple and len(value) > 1:
        return f"({', '.join(map(_described, value))})"
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {_described(v)}" for key, v in value.items()) + "}"
    if type(value) not in _FIRST_FIELDS:
        return repr(value)
    shown = ", ".join(
        f"{name}={_described(getattr(value, name))}" for name in _counted_fields(value)
    )
    return f"{type(value).__name__}({shown})"


def _counted_fields(value: object) -> list[str]:
    return [*_FIRST_FIELDS[_our_class(value)].split(), *_later_fields(value)]


def _later_fields(value: object) -> list[str]:
    """The fields that its class gained later, and that are not at their defaults."""
    kind = _our_class(value)
    later = [f for f in dataclasses.fields(kind) if f.name not in _FIRST_FIELDS[kind].split()]
    return [field.name for field in later if getattr(value, field.name) != field.default]


def _our_class(value: object) -> type:
    """The user's may be a subclass."""
    return next(kind for kind in _FIRST_FIELDS if isinstance(value, kind))


def _contrast(stored: str, ours: str) -> str:
    return f"The checkpoint has {stored}, but this run has {ours}."


def _changed_columns(theirs: TableSummary, ours: TableSummary, plan: ReadPlan) -> str:
    if not theirs.checksums:
        return ""
    changed = [
        name
        for field, first, second in zip(plan.fields, theirs.checksums, ours.checksums, strict=False)
        if first != second
        for name in field.source.columns
    ]
    if not changed:
        return ": each column has the same values, but in other rows"
    return f", {'in' if len(changed) == 1 else 'among'} {checks.some_of(changed)}"


def _model(model: nn.Module, frozen: Collection[str]) -> dict[str, dict[str, object]]:
    tensors: dict[str, dict[str, object]] = {
        f"tensor {name!r}": {"shape": t.shape, "dtype": t.dtype, "frozen": name in frozen}
        for name, t in weights_of(model).items()
    }
    layers = {f"layer {path!r}": found for path, found in skeleton.layer_settings(model).items()}
    outline = skeleton.outline_of(model)
    if outline is None or not outline.placeholders:
        return tensors | layers
    for name in outline.placeholders:
        tensors[f"tensor {name!r}"]["checksum"] = outline.checksums[name]
    return {_BUILT: {}} | tensors | layers


def _scripted_layers(model: nn.Module) -> dict[str, str]:
    """As settings and not as subjects, because checkpoints of format 1 lack them."""
    return {
        f"layer {name!r} kind": layer.original_name
        for name, layer in model.named_modules()
        if isinstance(layer, ScriptModule) and hasattr(nn, layer.original_name)
    }


def _optimizers(optimizers: Optimizers) -> dict[str, dict[str, object]]:
    return {
        _keyed(_keyed("optimizer", pattern), f"group {index}" if index else None): {
            "kind": type(optimizer).__name__,
            "tensors": len(group["params"]),
            **{name: value for name, value in group.items() if name not in NOT_SETTINGS},
        }
        for pattern, optimizer in optimizers.items()
        for index, group in enumerate(optimizer.param_groups)
    }


def _strategy(strategy: UpdatesStrategy | None) -> dict[str, object]:
    if strategy is None:
        return {"choice": "auto"}
    return {"choice": "explicit"} | {
        name: getattr(strategy, name) for name in _counted_fields(strategy)
    }


def _schema(spec: WorkerSpec) -> dict[str, dict[str, object]]:
    fields = {
        _keyed(field.role, field.key): {"dtype": field.dtype}
        | {name: getattr(field.source, name) for name in _INPUT}
        for field in spec.plan.fields
    }
    # Spark's readers disagree on whether a list's items may be null, and on what they are called.
    return fields | {
        f"column {name!r}": {"type": re.sub(r" not null|(?<=<)(item|element): ", "", kind)}
        for name, kind in spec.plan.types.items()
    }


def _keyed(subject: str, key: object) -> str:
    return subject if key is None else f"{subject} {key!r}"


def _settings(thing: object) -> dict[str, object]:
    """Its kind, and of a module the plain attributes, such as a loss's class weights."""
    if not isinstance(thing, nn.Module):
        return {"kind": thing}
    buffers = dict(thing.named_buffers())
    return {**skeleton.plain_attributes(thing), "buffers": buffers, "kind": type(thing).__name__}


def _text(value: object) -> str:
    if isinstance(value, Tensor):
        return _text([f"{number:.6g}" for number in value.detach().to_dense().flatten().tolist()])
    if isinstance(value, Mapping):
        return _text(sorted(f"{key}: {_text(item)}" for key, item in value.items()))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, partial):
        return f"{_text(value.func)}{_text(value.args)}{_text(value.keywords)}"
    if isinstance(value, Real) and not isinstance(value, bool):
        # The same text for 0 and 0.0, and for NumPy's numbers.
        return str(value if isinstance(value, Integral) else float(value)).removesuffix(".0")
    return without_addresses(_full_name(value) if callable(value) else str(value))


def _full_name(function: object) -> str:
    """With all its arguments, so only for a digest."""
    if hasattr(function, "func"):
        keywords = dict(sorted(getattr(function, "keywords", {}).items()))
        return f"{_full_name(function.func)}{keywords}"
    described = repr(function)
    fallback = type(function).__name__ if " at 0x" in described else described
    return getattr(function, "__name__", fallback)
