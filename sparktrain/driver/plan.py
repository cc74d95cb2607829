"""The plan of a fit: its strategy, how epochs divide into rounds, and each round's spec."""

import math
import sys
from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import get_args

from sparktrain.core.checks import name_of
from sparktrain.core.log import log
from sparktrain.core.records import Run
from sparktrain.data.sampler import for_shards
from sparktrain.data.summary import ShardSummary
from sparktrain.driver.data_checks import check_steps
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.hyperparameters import settings_of
from sparktrain.driver.listeners.early_stopping import may_stop
from sparktrain.driver.state import Counters, FitState
from sparktrain.driver.stopping.conditions import (
    History,
    InvalidLoss,
    Limit,
    MaxEpochs,
    MaxLoss,
    MaxSteps,
    MaxTime,
    Patience,
    RelativePatience,
    TargetScore,
    scores_left,
)
from sparktrain.driver.stopping.config import maximizes, score_name
from sparktrain.updates import defaults
from sparktrain.updates.local_sgd import synchronizer_for
from sparktrain.updates.optim.optimizers import Optimizers, sparse_parameters
from sparktrain.updates.optim.schedule import Schedule
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.engine import Capabilities
from sparktrain.worker.spec import RoundSpec, Setup
from sparktrain.worker.stretch import STRETCH_BYTES, state_bytes

_STEPS_BETWEEN_SNAPSHOTS = 2048
_MOST_PIPELINED_ROUNDS = 256
_REPORT_BYTES = 2**12  # About, for a worker and a round.
# These fire at a score, at an epoch's end, at a known round, or where workers stop by themselves.
_PREDICTABLE = (*get_args(Limit), Patience, RelativePatience, TargetScore, InvalidLoss)


def schedule_at(
    fit_config: FitConfig, optimizers: Optimizers, run: Run, state: FitState
) -> Schedule:
    """Stepped to where `state` stands."""
    config, stopping = fit_config.config, fit_config.stopping
    maximize = maximizes(stopping, config.minimize)
    schedule = Schedule(config, optimizers, run, score_name(stopping), maximize)
    schedule.catch_up(state.counters.optimizer_steps, state.counters.epoch, state.history)
    return schedule


def _sentence(run: Run) -> str:
    held_out = f" and {run.validation_rows:,} validation" if run.validation_rows else ""
    workers = f"{run.workers} {run.engine} worker{'s' * (run.workers > 1)}"
    steps = run.strategy.local_steps
    is_plain = run.strategy == UpdatesStrategy.parameter_averaging(steps)
    strategy = f"rounds of {steps} step{'s' * (steps > 1)}" if is_plain else run.strategy
    return f"{run.rows:,} training{held_out} rows on {workers}; {strategy}"


class TrainingPlan:
    """What is settled once the rows are partitioned between the workers.

    Making one brings `state` into line with it, if that was reached under another plan.

    Attributes:
        setup: What the workers need to know of the plan.
        run: What listeners and the schedule are told of it.
        schedule: The learning-rate schedule, stepped to where the fit stands.
    """

    def __init__(
        self,
        fit_config: FitConfig,
        engine: Capabilities,
        shards: Sequence[ShardSummary],
        state: FitState,
    ) -> None:
        self._fit_config = fit_config
        self._engine = engine
        self._limits = [c for c in fit_config.stopping.conditions if isinstance(c, Limit)]
        self._rows = [shard.training.rows for shard in shards]
        sampler = for_shards(fit_config.sampler(engine), fit_config.config.sampler, shards)
        # The busiest worker's. One with fewer rows takes fewer steps in the epoch's last round.
        self._epoch_steps = max(sampler.steps_of(*pair) for pair in enumerate(self._rows))
        check_steps(sampler, self._rows)
        optimizers = fit_config.optimizers()
        has_tables = bool(sparse_parameters(fit_config.model))
        self._strategy = fit_config.strategy or defaults.default_strategy(
            engine.cheap_rounds, len(shards), self._epoch_steps, optimizers.values(), has_tables
        )
        fit_config.check_strategy(self._strategy)
        self._rounds_per_epoch = self._rounds_in(self._epoch_steps)
        self._steps_per_epoch = self.optimizer_steps(self._epoch_steps, self._rounds_per_epoch)
        self.setup = Setup(self._strategy, sampler, len(shards))
        self._weight_bytes = state_bytes(fit_config.model, 1, 0)
        self._snapshot_bytes = state_bytes(fit_config.model, 0, 1)
        self._align(state)
        counters = state.counters
        self.run = self._describe(counters, sum(shard.validation.rows for shard in shards))
        self.schedule = schedule_at(fit_config, optimizers, self.run, state)
        state.adopt_schedule(self.schedule.kinds, self._limits)
        log.info("%s", _sentence(self.run))

    def next_rounds(self, state: FitState) -> list[RoundSpec]:
        """The rounds to send at once, so that the workers need not wait for the driver."""
        upcoming = self._upcoming(state.counters)
        if self._engine.runs_ahead:
            return list(self._stretch(upcoming, state.history))
        # One, if any round could be the last: a round that has begun cannot be taken back.
        is_open = self._has_conditions_beyond(_PREDICTABLE) or self._has_listener_that_may_stop()
        specs = []
        for spec in islice(upcoming, 1 if is_open else _MOST_PIPELINED_ROUNDS):
            specs.append(spec)
            if spec.is_scored or spec.is_snapshotted:
                break
        return specs

    def _stretch(self, upcoming: Iterator[RoundSpec], history: History) -> Iterator[RoundSpec]:
        """Up to the first snapshot by which the driver may have something to say."""
        conditions = self._fit_config.stopping.conditions
        is_open = self._has_conditions_beyond((*_PREDICTABLE, MaxTime, MaxLoss))
        scores = [scores_left(c, history) for c in conditions if isinstance(c, Patience)]
        if self.schedule.follows_scores or any(isinstance(c, TargetScore) for c in conditions):
            scores.append(1)
        left = min(scores, default=math.inf)
        room = 0 if is_open or self._has_listener_that_may_stop(True) else STRETCH_BYTES
        for spec in upcoming:
            yield spec
            left -= spec.is_scored
            room -= _REPORT_BYTES * len(self._rows)
            room -= self._weight_bytes * spec.is_scored + self._snapshot_bytes * spec.is_snapshotted
            if spec.is_snapshotted and min(left, room) <= 0:
                return

    def _upcoming(self, counters: Counters) -> Iterator[RoundSpec]:
        """To the fit's known end, if it has one. The schedule moves on with each that is taken."""
        stopping = self._fit_config.stopping
        length = self._strategy.local_steps
        epoch, first, iteration = counters.epoch, counters.step, counters.iteration
        end = min([sys.maxsize, *(c.n for c in self._limits if isinstance(c, MaxSteps))])
        for done in count(counters.round + 1):
            steps = range(first, min(first + length, self._epoch_steps))[: end - iteration]
            ends_epoch = steps.stop == self._epoch_steps
            is_last = done == self.run.total_rounds
            if stopping.every_rounds is not None:
                is_scored = done % stopping.every_rounds == 0
            elif stopping.every_steps is not None:
                is_scored = iteration % stopping.every_steps + len(steps) >= stopping.every_steps
            else:
                is_scored = ends_epoch and (epoch + 1) % (stopping.every_epochs or 1) == 0
            is_snapshotted = ends_epoch or self._snapshot_is_due(done, is_scored)
            settings = self.schedule.take(self.optimizer_steps(len(steps)))
            if ends_epoch:
                self.schedule.epoch_ended()
            yield RoundSpec(
                *(epoch, done - 1, steps, iteration, ends_epoch, settings),
                is_scored=is_scored or is_last,
                is_snapshotted=is_snapshotted or is_last,
            )
            if is_last:
                return
            epoch, first = (epoch + 1, 0) if ends_epoch else (epoch, steps.stop)
            iteration += len(steps)

    def optimizer_steps(self, steps: int, rounds: int = 1) -> int:
        """How often the optimizer is called in so many local steps and rounds."""
        return synchronizer_for(self._strategy).optimizer_steps(steps, rounds)

    def _snapshot_is_due(self, rounds_done: int, is_scored: bool) -> bool:
        """By the round count and never by the clock, so that a fit is repeatable."""
        usual = math.ceil(_STEPS_BETWEEN_SNAPSHOTS / self._strategy.local_steps)
        interval = self._strategy.snapshot_rounds or usual
        if not self._engine.keeps_state or rounds_done % interval == 0:
            return True
        # A stretch can end only at a snapshot. It must end at a score that the schedule needs,
        # and before the weights of its scores are too many to bring back.
        stopping = self._fit_config.stopping
        between = stopping.every_rounds or self._rounds_in(stopping.every_steps or 1)
        scores = min(interval, self._rounds_per_epoch) // between
        must_end = self.schedule.follows_scores or scores * self._weight_bytes > 4 * STRETCH_BYTES
        return self._engine.runs_ahead and is_scored and must_end

    def _has_conditions_beyond(self, kinds: tuple[type, ...]) -> bool:
        return any(type(c) not in kinds for c in self._fit_config.stopping.conditions)

    def _has_listener_that_may_stop(self, at_epoch_end: bool = False) -> bool:
        return any(may_stop(each, at_epoch_end) for each in self._fit_config.driver_listeners)

    def _align(self, state: FitState) -> None:
        strategy = self._strategy
        sampler = self.setup.sampler
        outer = strategy.outer_optimizer
        state.adopt_strategy(str(strategy), name_of(outer) if outer else "")
        sampling = (sampler.batch_size, sampler.window_rows, sampler.shuffle, sampler.seed)
        layout = [int(value) for value in (*sampling, strategy.local_steps, *self._rows)]
        layout += [-1] if sampler.drop_last else []
        layout += [-1 - self._epoch_steps] if self._fit_config.config.sampler else []
        state.adopt_layout(layout, self._steps_per_epoch)

    def _describe(self, counters: Counters, validation_rows: int) -> Run:
        fit_config = self._fit_config
        total_rounds, total_steps = self._totals(counters) or (None, None)
        return Run(
            workers=len(self._rows),
            engine=self._engine.name,
            strategy=self._strategy,
            rows=sum(self._rows),
            steps_per_epoch=self._steps_per_epoch,
            total_steps=total_steps,
            rounds_per_epoch=self._rounds_per_epoch,
            total_rounds=total_rounds,
            validation_rows=validation_rows,
            score_name=score_name(fit_config.stopping),
            first_round=counters.round,
            settings=settings_of(fit_config.config, fit_config.stopping, self._strategy),
        )

    def _totals(self, counters: Counters) -> tuple[int, int] | None:
        """The rounds and optimizer steps when the first limit fires, if there is one."""
        if not self._limits:
            return None
        steps = max(0, min(self._steps_until(limit, counters) for limit in self._limits))
        in_this_epoch = min(steps, self._epoch_steps - counters.step)
        epochs, in_last_epoch = divmod(steps - in_this_epoch, self._epoch_steps)
        rounds = self._rounds_in(in_this_epoch) + self._rounds_in(in_last_epoch)
        rounds += epochs * self._rounds_per_epoch
        optimizer_steps = self.optimizer_steps(steps, rounds)
        return counters.round + rounds, counters.optimizer_steps + optimizer_steps

    def _steps_until(self, limit: Limit, counters: Counters) -> int:
        if isinstance(limit, MaxSteps):
            return limit.n - counters.iteration
        if isinstance(limit, MaxEpochs):
            return (limit.n - counters.epoch) * self._epoch_steps - counters.step
        length = self._strategy.local_steps
        rounds = limit.n - counters.round
        steps_left = self._epoch_steps - counters.step
        later_rounds = max(0, rounds - self._rounds_in(steps_left))
        epochs, last_rounds = divmod(later_rounds, self._rounds_per_epoch)
        return min(rounds * length, steps_left) + epochs * self._epoch_steps + last_rounds * length

    def _rounds_in(self, steps: int) -> int:
        return math.ceil(steps / self._strategy.local_steps)
