"""How the network trains: its optimizer, and defaults that follow from the table's size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import filter as matching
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
from sparktrain.driver.stopping.conditions import MaxEpochs, Patience, RelativePatience
from sparktrain.driver.stopping.config import EarlyStoppingConfig, maximizes
from sparktrain.tabular.columns.schema import PREFIX, TARGET, TableSchema
from sparktrain.tabular.learning import objectives, warm_start
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork, input_width
from sparktrain.tabular.learning.settings import Settings
from sparktrain.updates.optim.muon import Muon

_STEPS_OF_PATIENCE = 100
_FEWEST_STEPS_IN_ALL = 1500
_FEWEST_STEPS_A_WORKER = 8
# Twice the most validation rows, so that scores stay a small part of a fit.
_ROWS_A_SCORE = 400_000
_FEWEST_STEPS_A_SCORE = 64
# On so many rows nearly every score gains a little, and each costs seconds.
_LEAST_GAIN = 0.001
_USUAL_WIDTH = 256
_NUMBERS_A_BATCH = 2**22
_HIDDEN = "ensemble.layers.*.weight"
_MUON_RATE = 1.5
# These memorise rows most easily, so they decay faster.
_DECAYS = {"scalars.values.*": 15, "bags.*.weight": 5}
_DIRECT_RATE = 0.5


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
    counts_epochs = settings.patience is not None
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
    if settings.patience and rows >= _ROWS_A_SCORE and not counts_epochs:
        conditions.append(RelativePatience(settings.patience, _LEAST_GAIN))
    elif settings.patience:
        conditions.append(Patience(settings.patience))
    steps = math.ceil(rows / (settings.batch_size or 1) / workers)
    scores = 1 if counts_epochs else _scores_an_epoch(rows, steps)
    stopping = stopping or EarlyStoppingConfig(
        conditions, settings.score or "loss", every_steps=steps // scores if scores > 1 else None
    )
    config = scoring_config(network, settings.batch_size or 0, weight, group)
    if class_weights:
        config = replace(config, loss=nn.CrossEntropyLoss(torch.tensor(class_weights)))
    elif network.objective.deviance:
        config = replace(config, loss=objectives.Deviance(schema.labels, architecture, scaled=True))
    optimizing = _optimizing(network, settings, rows, maximizes(stopping, minimize_loss=True))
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
        # Each member costs a pass in every score and prediction, and many rows need few.
        members=8 if rows < 50_000 else 4 if rows < 200_000 else 2,
        learning_rate=0.02,
        dropout=0.2 if rows < 3000 else 0.1 if rows < 10_000 else 0.0,
    )
    width = input_width(schema, _architecture(settings))
    batch_size = settings.batch_size or _batch_size(rows, width)
    steps = math.ceil(rows / batch_size / workers)
    return settings.or_else(
        batch_size=batch_size,
        # An epoch shrinks the weights by about the same share, however many steps it has.
        weight_decay=float(f"{min(0.4, 3 * batch_size / rows):.2g}"),
        patience=_patience(rows, steps),
        max_epochs=_max_epochs(rows, steps),
    )


def _batch_size(rows: int, width: int) -> int:
    """The power of two nearest to four times the root of the rows, unless a row is very wide."""
    wanted = min(4 * math.sqrt(rows), _NUMBERS_A_BATCH / width)
    return min(max(2 ** round(math.log2(wanted)), 16), 2048)


def _scores_an_epoch(rows: int, steps_an_epoch: int) -> int:
    """A large table may be at its best within its first epoch."""
    return max(1, min(8, rows // _ROWS_A_SCORE, steps_an_epoch // _FEWEST_STEPS_A_SCORE))


def _patience(rows: int, steps_an_epoch: int) -> int:
    """In scores. Short epochs need many."""
    return max(4 if rows < _ROWS_A_SCORE else 3, math.ceil(_STEPS_OF_PATIENCE / steps_an_epoch))


def _max_epochs(rows: int, steps_an_epoch: int) -> int:
    by_rows = min(100, max(3, round(100 * (20_000 / rows) ** 0.7)))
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
    """Halves the rate when the score stalls, about twice before the default patience ends."""
    waited = (_patience(run.rows, run.steps_per_epoch) - 1) // 3
    gain = _LEAST_GAIN if run.rows >= _ROWS_A_SCORE else _LEAST_GAIN / 10
    return ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=waited, threshold=gain)


def _optimizing(
    network: TabularNetwork, settings: Settings, rows: int, maximize: bool
) -> dict[str, Any]:
    """The fields of a config that only training needs. None depends on the workers."""
    rate, decay = settings.learning_rate or 0.0, settings.weight_decay or 0.0
    named = dict(network.named_parameters())
    groups = {
        pattern: {"weight_decay": factor * decay}
        for pattern, factor in _DECAYS.items()
        if matching(named, pattern)
    }
    if len(network.bags):
        # So large an eps makes plain gradient steps of Adam's, and this decay is a ridge of 1.
        step = (settings.batch_size or 1) / 4
        direct = {"eps": _DIRECT_RATE / step, "weight_decay": step / rows / _DIRECT_RATE}
        groups["bags.*.direct"] = {"lr": min(_DIRECT_RATE, 100 * rate), **direct}
    optimizers: dict[str, Any] = {}
    if hidden := matching(named, _HIDDEN):
        optimizers[_HIDDEN] = partial(Muon, lr=_MUON_RATE * rate, weight_decay=decay / _MUON_RATE)
    optimizers["*"] = partial(torch.optim.AdamW, lr=rate, weight_decay=decay)
    # A unit with many inputs would move too far: by their root under Muon, and their number else.
    for name in [*hidden, "ensemble.heads"]:
        if (share := _USUAL_WIDTH / named[name].shape[1]) < 1:
            groups[name] = {"lr": rate * (_MUON_RATE * share**0.5 if name in hidden else share)}
    averaged_steps = min(max(rows // (settings.batch_size or 1) // 8, 25), 100)
    return {
        "optimizer": optimizers,
        "parameter_groups": groups or None,
        "schedule": partial(halving, mode="max" if maximize else "min"),
        "ema": 1 - 1 / averaged_steps,
    }
