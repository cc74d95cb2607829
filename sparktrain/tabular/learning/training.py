"""How the network trains: its optimizer, and defaults that follow from the table's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sparktrain.core import checks
from sparktrain.core.config import Input, TrainingConfig
from sparktrain.core.records import Run
from sparktrain.core.samplers import GroupSampler
from sparktrain.core.seeding import seeded_torch
from sparktrain.driver.stopping.conditions import MaxEpochs, Patience
from sparktrain.driver.stopping.config import EarlyStoppingConfig, maximizes
from sparktrain.tabular.columns.schema import PREFIX, TARGET, TableSchema
from sparktrain.tabular.learning import objectives, warm_start
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork, input_width
from sparktrain.tabular.learning.settings import Settings

_AVERAGED_STEPS = 50
_STEPS_OF_PATIENCE = 300
_FEWEST_STEPS_IN_ALL = 5000
_FEWEST_STEPS_A_WORKER = 16
_USUAL_ROWS = 100_000
_USUAL_WIDTH = 256
_NUMBERS_A_BATCH = 2**21
_VALUE_DECAY = 15


@dataclass(frozen=True)
class Plan:
    """A trainer's arguments, and the settings with every default filled in."""

    network: TabularNetwork
    config: TrainingConfig
    stopping: EarlyStoppingConfig
    settings: Settings


def plan(
    schema: TableSchema,
    settings: Settings,
    rows: int,
    workers: int,
    *,
    weight: str | None = None,
    group: str | None = None,
    earlier: TabularNetwork | None = None,
    stopping: EarlyStoppingConfig | None = None,
) -> Plan:
    """For so many training rows.

    Args:
        weight: The column of the rows' weights.
        group: That of a ranking's groups.
        earlier: The network whose weights the fit starts from.
        stopping: The user's own, in place of the settings' score, patience and epochs.
    """
    settings.check(schema)
    if earlier is not None:
        settings = settings.following(earlier.architecture)
    settings = with_defaults(schema, settings, rows, workers)
    architecture = _architecture(settings, earlier)
    with seeded_torch(settings.seed):
        network = TabularNetwork(schema, architecture)
    class_weights = _class_weights(schema, settings)
    settings = replace(settings, class_weights=class_weights)
    if earlier is not None:
        warm_start.carry_over(earlier, network)
    elif class_weights:
        logits = torch.tensor(class_weights).log()
        network.ensemble.bias.data = logits.diff() if network.holds_first else logits
    conditions: list[Any] = [MaxEpochs(settings.max_epochs)] if settings.max_epochs else []
    conditions += [Patience(settings.patience)] if settings.patience else []
    stopping = stopping or EarlyStoppingConfig(conditions, score=settings.score or "loss")
    config = scoring_config(network, settings.batch_size or 0, weight, group)
    if class_weights:
        config = replace(config, loss=nn.CrossEntropyLoss(torch.tensor(class_weights)))
    elif network.objective.deviance:
        config = replace(config, loss=objectives.Deviance(schema.labels, architecture, scaled=True))
    optimizing = _optimizing(network, settings, maximizes(stopping, minimize_loss=True))
    return Plan(network, replace(config, seed=settings.seed, **optimizing), stopping, settings)


def scoring_config(
    network: TabularNetwork, batch_size: int, weight: str | None = None, group: str | None = None
) -> TrainingConfig:
    """The columns, and the loss in the label's unit."""
    return TrainingConfig(
        optimizer=torch.optim.AdamW,
        features=network.inputs(PREFIX),
        labels=TARGET if network.has_classes else Input(TARGET, dtype=torch.float64),
        loss=nn.CrossEntropyLoss() if network.has_classes else network.loss,
        weight=weight,
        batch_size=batch_size,
        sampler=GroupSampler(group) if group else None,
    )


def useful_workers(schema: TableSchema, settings: Settings, rows: int) -> int:
    """With fewer steps an epoch, one more worker adds more noise than speed."""
    batch_size = with_defaults(schema, settings, rows, 1).batch_size or 1
    return max(1, math.ceil(rows / batch_size) // _FEWEST_STEPS_A_WORKER)


def with_defaults(schema: TableSchema, settings: Settings, rows: int, workers: int) -> Settings:
    settings = settings.or_else(
        hidden_layers=[128, 128],
        embedding_size=8,
        members=8,
        learning_rate=0.02,
        dropout=0.2 if rows < 3000 else 0.1 if rows < 10_000 else 0.0,
    )
    width = input_width(schema, _architecture(settings))
    batch_size = settings.batch_size or _batch_size(rows, width)
    steps = math.ceil(rows / batch_size / workers)
    return settings.or_else(
        batch_size=batch_size,
        # An epoch shrinks the weights by about the same share, however many steps it has.
        weight_decay=float(f"{min(0.3, 4 * batch_size / rows):.2g}"),
        patience=_patience(rows, steps),
        max_epochs=_max_epochs(rows, steps),
    )


def _batch_size(rows: int, width: int) -> int:
    """The power of two nearest to twice the root of the rows, unless a row is very wide."""
    wanted = min(2 * math.sqrt(rows), _NUMBERS_A_BATCH / width)
    return min(max(2 ** round(math.log2(wanted)), 16), 4096)


def _patience(rows: int, steps_an_epoch: int) -> int:
    """In epochs. A large table needs few, and short epochs many."""
    by_rows = min(6, max(2, round(6 * (_USUAL_ROWS / rows) ** (1 / 3))))
    return max(by_rows, math.ceil(_STEPS_OF_PATIENCE / steps_an_epoch))


def _max_epochs(rows: int, steps_an_epoch: int) -> int:
    by_rows = min(100, max(4, round(100 * math.sqrt(_USUAL_ROWS / rows))))
    return max(by_rows, math.ceil(_FEWEST_STEPS_IN_ALL / steps_an_epoch))


def _architecture(settings: Settings, earlier: TabularNetwork | None = None) -> Architecture:
    chosen = {k: v for k, v in vars(settings).items() if k in Architecture.__dataclass_fields__}
    if earlier is not None:
        return replace(earlier.architecture, **chosen, calibration=(1.0, 0.0))
    return Architecture(**chosen, calendar=True)


def _class_weights(schema: TableSchema, settings: Settings) -> Sequence[float] | None:
    weights, label = settings.class_weights, schema.label
    if isinstance(weights, str):
        return [1 / (share * len(label.shares)) for share in label.shares]
    wanted = f"one weight for each of the classes {checks.some_of(label.classes)}"
    usable = weights is None or len(weights) == len(label.classes)
    checks.require(usable, "classWeights", weights, wanted)
    return weights


def halving(
    optimizer: torch.optim.Optimizer, run: Run, mode: Literal["min", "max"]
) -> ReduceLROnPlateau:
    """Halves the rate when the score has stalled for two epochs, or more if they are short."""
    waited = max(1, _STEPS_OF_PATIENCE // (3 * run.steps_per_epoch))
    return ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=waited)


def _optimizing(network: TabularNetwork, settings: Settings, maximize: bool) -> dict[str, Any]:
    """The fields of a config that only training needs."""
    rate, decay = settings.learning_rate or 0.0, settings.weight_decay or 0.0
    groups = {}
    if network.scalars is not None and network.scalars.values is not None:
        # A number has its bins too, so its values' own embeddings are held near zero.
        groups["scalars.values.*"] = {"weight_decay": _VALUE_DECAY * decay}
    widths = [network.ensemble.factors.shape[1], *network.architecture.hidden_layers]
    # A layer, its activation and its dropout are three modules.
    names = [*(f"layers.{3 * index}.weight" for index in range(len(widths) - 1)), "heads"]
    for name, width in zip(names, widths, strict=True):
        # Adam moves every weight at one rate, so a unit with more inputs would move too far.
        if width > _USUAL_WIDTH:
            groups[f"ensemble.{name}"] = {"lr": rate * _USUAL_WIDTH / width}
    return {
        "optimizer": partial(torch.optim.AdamW, lr=rate, weight_decay=decay),
        "parameter_groups": groups or None,
        "schedule": partial(halving, mode="max" if maximize else "min"),
        "ema": 1 - 1 / _AVERAGED_STEPS,
    }
