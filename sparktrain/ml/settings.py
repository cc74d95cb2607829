"""A trainer's arguments from a stage's Params. A Param that was set wins over an object's field."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from sparktrain.core.cluster import Cluster
from sparktrain.core.config import Input, Loss, Sources, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.driver.stopping.conditions import MaxEpochs, Patience
from sparktrain.driver.stopping.config import EarlyStoppingConfig
from sparktrain.ml.params import CheckedParams

_COLUMNS = {"features": "featuresCol", "labels": "labelCol", "weight": "weightCol"}
_NUMBERS = {"batch_size": "batchSize", "seed": "seed"}


def training_config(stage: CheckedParams, loss: Loss) -> TrainingConfig:
    given = stage._value("config") or {}
    fields = {field: stage._value(name) for field, name in (_COLUMNS | _NUMBERS).items()}
    fields["weight"] = fields["weight"] or None
    fields["optimizer"] = partial(torch.optim.Adam, lr=stage._value("learningRate"))
    fields |= {"loss": loss, **(given if isinstance(given, Mapping) else vars(given))}
    for field, name in _COLUMNS.items():
        fields[field] = with_column(fields[field], name, stage._chosen(name))
    for field, name in _NUMBERS.items():
        if stage._chosen(name) is not None:
            fields[field] = stage._chosen(name)
    if (rate := stage._chosen("learningRate")) is not None:
        fields["optimizer"] = _with_rate(fields["optimizer"], rate)
    if isinstance(fields["loss"], Mapping):
        raise ConfigError(
            "config has several losses, but a stage has one output. Train with "
            "st.EarlyStoppingTrainer, and apply the model with st.predict."
        )
    labels = fields["labels"]
    sources = labels.values() if isinstance(labels, Mapping) else [labels]
    if any(isinstance(source, Input) and source.pad is not None for source in sources):
        raise ConfigError(
            "config has padded labels, but a stage makes one prediction a row. Train with "
            "st.EarlyStoppingTrainer, and apply the model with st.predict."
        )
    return TrainingConfig(**fields)


def only_column(source: Sources | None) -> str | None:
    columns = source.columns if isinstance(source, Input) else [source]
    return columns[0] if len(columns) == 1 and isinstance(columns[0], str) else None


def with_column(source: Sources, param_name: str, column: str | list[str] | None) -> Sources:
    """`source`, read from other columns. An `Input` keeps its shape, padding and so on."""
    if column is None:
        return source
    is_replaced = isinstance(column, list) and not isinstance(source, Mapping)
    if source is not None and only_column(source) is None and not is_replaced:
        raise ConfigError(
            f"{param_name}={column!r} cannot replace the config's {source!r}. "
            f"Leave {param_name} unset."
        )
    if not isinstance(source, Input):
        return column
    names = [column] if isinstance(column, str) else column
    return Input(*names, **{name: v for name, v in vars(source).items() if name != "columns"})


def _with_rate(optimizer: Any, rate: float) -> Any:
    try:
        inspect.signature(optimizer).bind_partial([], lr=rate)
    except TypeError:
        raise ConfigError(
            "learningRate is set, but the config's optimizer takes no lr=. Leave learningRate "
            "unset, or give a class or a partial, such as partial(torch.optim.SGD, momentum=0.9)."
        ) from None
    return partial(optimizer, lr=rate)


def stopping_config(stage: CheckedParams) -> EarlyStoppingConfig:
    given = stage._value("stopping")
    conditions = list(given.conditions) if given else []
    for kind, name in ((MaxEpochs, "maxEpochs"), (Patience, "patience")):
        count = stage._chosen(name) if given else stage._value(name)
        if count is None:
            continue
        # Changed, not built anew, so that a Patience keeps its min_delta.
        changed = [replace(c, n=count) for c in conditions if count and isinstance(c, kind)]
        conditions = [c for c in conditions if not isinstance(c, kind)]
        conditions += changed or ([kind(count)] if count else [])
    return replace(given, conditions=conditions) if given else EarlyStoppingConfig(conditions)


def cluster(stage: CheckedParams) -> Cluster:
    given = stage._value("cluster") or Cluster()
    workers = stage._chosen("numWorkers") or given.workers
    return replace(given, workers=workers, device=stage._chosen("device") or given.device)
