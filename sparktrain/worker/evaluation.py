"""A worker's rows on its model: trying a few before training, and scoring them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch

from sparktrain.core.errors import ConfigError
from sparktrain.core.lightning.steps import StepLoss
from sparktrain.core.seeding import seed_of
from sparktrain.data.row_order import check_masks_and_weights
from sparktrain.data.shard import Shard
from sparktrain.model.generators import all_seeded, reseeded
from sparktrain.model.hooks import Hooks
from sparktrain.model.loss import gathering
from sparktrain.model.loss.objective import Objective
from sparktrain.model.metrics.scoring import Scores
from sparktrain.model.modes import Modes
from sparktrain.updates.replica import Replica
from sparktrain.worker import relay
from sparktrain.worker.lightning import LightningObjective
from sparktrain.worker.spec import WorkerSpec
from sparktrain.worker.user_step import UserStep

TRIAL_ROWS = 8


def try_rows(spec: WorkerSpec, objective: Objective, shard: Shard, in_place: bool = False) -> None:
    """Run a small batch through the model, the loss and the metrics.

    Changes nothing, unless `in_place`, which saves a copy of a model that will not be trained.
    """
    if not shard.rows:
        return
    batching = shard.plan.batching
    shard.check_batch_size(1 if batching and batching.max_tokens else spec.config.batch_size)
    pieces = _trial_batches(shard, spec.config.batch_size)
    config = spec.config
    training = replace(shard, plan=spec.training_plan)
    # A step of the user's own needs neither `forward` nor a loss, unless they are scored.
    has_step = config.train_step or config.validation_step
    metrics = spec.metrics if has_step else {**spec.metrics, "loss": "loss"}
    scores = spec.validates and (bool(metrics) or spec.has_scores)
    is_tried = scores and not (config.train_collate or config.validation_step)
    trains = not (in_place or config.train_step or is_tried)
    may_gather = gathering.may_gather(spec.model, config)
    gathering.check_options(spec.model, config)
    if not (scores or trains or may_gather or training.plan.collate):
        return
    # On a copy, because a layer may set itself up from the first batch that it sees.
    spec = spec if in_place else spec.copy()

    def run() -> None:
        check_masks_and_weights(training, config.batch_size, config.drop_last)
        if config.train_collate and spec.validates:
            check_masks_and_weights(shard, config.batch_size)
        if may_gather:
            _refuse_gathering(spec, objective.device, training)
        if scores:
            trial = objective if in_place else objective_for(spec, objective.device)
            Scores(metrics).observe(trial, map(shard.batch, pieces))
        if trains:
            _try_training(spec, objective.device, training, pieces)

    _with_generators_kept(spec, [shard.plan.collate, training.plan.collate], run)


def _trial_batches(shard: Shard, batch_size: int) -> list[np.ndarray]:
    """The rows of a few small batches, such as training could come to."""
    extreme = shard.extreme_label_rows()
    batching = shard.plan.batching
    if batching is not None and shard.plan.group_column:
        # These rows may be a piece of a shard, which has cut its first and last groups.
        second = min(batching.group_at(shard.keys, 0).stop, shard.rows - 1)
        groups = dict.fromkeys(batching.group_at(shard.keys, row) for row in [*extreme, second])
        return [np.arange(g.start, g.stop) for g in groups if g.start and g.stop < shard.rows]
    first = range(min(shard.rows, batch_size, TRIAL_ROWS))
    rows = np.array(list(dict.fromkeys([*extreme, *first])))
    if batching is not None:
        return [rows[part] for part in batching.batches(shard.keys[rows])]
    return np.array_split(rows, math.ceil(len(rows) / batch_size))


def _with_generators_kept(spec: WorkerSpec, holders: list[object], run: Callable[[], None]) -> None:
    """Refuses a generator that a first call makes for later ones, because no seed reaches it."""
    known = spec.generators(*holders)
    with reseeded(known, 0):
        run()
        if not (made := [g for g in spec.generators(*holders) if g not in known]):
            return
        run()
    if lasting := [g for g in spec.generators(*holders) if g in made]:
        raise ConfigError(
            f"the model, the loss or collate makes a random {type(lasting[0]).__name__} in its "
            "first call and keeps it, so workers and rounds would repeat each other's draws. Make "
            "it before the fit, as in __init__, and each of them gets draws of its own."
        )


def _try_training(
    spec: WorkerSpec, device: torch.device, shard: Shard, pieces: Iterable[np.ndarray]
) -> None:
    """In training mode, because a model that is never scored may return no loss in eval mode."""
    trial = objective_for(replace(spec, plan=shard.plan), device)
    Modes(trial.model).enter_training()
    for piece in pieces:
        batch = shard.batch(np.resize(piece, max(len(piece), spec.fewest_rows))).to(device)
        with torch.enable_grad():
            trial.loss(trial.output(batch), batch)


def _refuse_gathering(spec: WorkerSpec, device: torch.device, shard: Shard) -> None:
    spec = spec if spec.config.train_step is None else spec.copy()  # A step cannot be undone.
    trial = objective_for(replace(spec, plan=shard.plan), device)
    modes = {module: module.training for module in trial.model.modules()}
    Modes(trial.model).enter_training()
    rows = np.arange(spec.fewest_rows) % shard.rows

    def compute_loss() -> object:
        batch = shard.batch(rows).to(device)
        if spec.config.train_step is None:
            with torch.no_grad():
                return trial.loss(trial.output(batch), batch)
        config = replace(spec.config, compile=False)
        return UserStep(Replica(trial.model, config), trial, config, Hooks(())).run(batch)

    with trial.undone():
        gathering.check_calls(compute_loss, len(rows))
    for module, is_training in modes.items():
        module.training = is_training


def objective_for(spec: WorkerSpec, device: torch.device) -> Objective:
    if isinstance(spec.config.loss, StepLoss):
        return LightningObjective(spec, device)
    return Objective(spec.model.to(device), spec.config, spec.plan, device)


def score_shards(
    spec: WorkerSpec, objective: Objective, shards: Iterable[Shard], rank: int = 0
) -> Scores:
    """The spec's metrics over these rows: for validation on every engine, and for `evaluate`.

    Each rank draws numbers of its own, and the same at every score, so that scores compare.
    """
    seed = seed_of(spec.config.seed, rank)
    batches = (batch for shard in shards for batch in shard.in_order(spec.config.batch_size))
    with all_seeded(spec.generators(spec.plan.collate), seed, objective.device):
        scores = Scores(spec.metrics).observe(objective, batches)
    scores.warnings = relay.take()
    return scores
