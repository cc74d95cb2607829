"""A fit's state and its transitions. A checkpoint stores this, and a continuation starts here."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sparktrain.core.log import log
from sparktrain.core.records import PHASES, Progress, Score
from sparktrain.data.summary import ShardSummary, TableSummary
from sparktrain.driver.stopping.conditions import History, Limit
from sparktrain.model.weights import Tensors
from sparktrain.updates.snapshot import Snapshot
from sparktrain.worker.spec import RoundSpec

Timings = dict[str, float]

_SETTINGS_IN_LAYOUT = 5


@dataclass(frozen=True)
class RoundTotals:
    """All workers' reports of one round, added up.

    Attributes:
        loss: The weighted mean of the steps' losses; never finite if the round was discarded.
        timings: For each worker, its seconds by phase.
        scalars: The weighted means of what the steps reported beside their losses.
    """

    loss: float
    weight: float
    examples: int
    bytes_exchanged: int
    timings: list[Timings]
    scalars: dict[str, float]
    learning_rates: tuple[float, ...]


@dataclass
class Counters:
    """Where the next round begins. `step` and `epoch_optimizer_steps` count within the epoch."""

    epoch: int = 0
    step: int = 0
    round: int = 0
    iteration: int = 0
    examples: int = 0
    optimizer_steps: int = 0
    epoch_optimizer_steps: int = 0
    unscored_loss: float = 0.0
    unscored_weight: float = 0.0
    bytes_exchanged: int = 0


@dataclass
class FitState:
    """All that a fit needs to go on: counters, history, the last snapshot and the best weights.

    Only its own methods change it. Nothing writes into its tensors, so copies share them.

    Attributes:
        snapshot: Empty while the model's own weights are the latest.
        frozen: The frozen parameters as the fit began. Snapshots hold only those that changed.
        unheld: The checksums of the frozen parameters that only a model's function has.
        best_weights: All of the best model's, with those of `frozen`.
        score_name: Empty if no later score compares with those in the history.
        optimizer: The kind that the snapshot's state belongs to, as is `outer_optimizer`.
        layout: What fixes an epoch's batches, such as the batch size and each worker's rows.
        schedule: The kinds of its schedulers, and `limits` what their length came from.
            Checkpoints keep neither.
    """

    counters: Counters = field(default_factory=Counters)
    history: History = field(default_factory=History)
    snapshot: Snapshot = field(default_factory=Snapshot)
    frozen: Tensors = field(default_factory=dict)
    unheld: dict[str, str] = field(default_factory=dict)
    best: Score | None = None
    best_weights: Tensors = field(default_factory=dict)
    score_name: str = ""
    strategy: str = ""
    optimizer: str = ""
    outer_optimizer: str = ""
    layout: list[int] = field(default_factory=list)
    steps_per_epoch: int = 0
    training: TableSummary = field(default_factory=TableSummary)
    validation: TableSummary = field(default_factory=TableSummary)
    worker_timings: list[Timings] = field(default_factory=list)
    schedule: str | None = None
    limits: frozenset[Limit] = frozenset()

    @property
    def scores(self) -> list[Score]:
        return [Score(p.epoch, p.round, p.score) for p in self.history if p.score is not None]

    @property
    def frozen_names(self) -> frozenset[str]:
        return frozenset(self.frozen | self.unheld)

    @property
    def unscored_mean_loss(self) -> float:
        """The training loss since the last score."""
        weight = self.counters.unscored_weight
        return self.counters.unscored_loss / weight if weight else math.nan

    def has_workers_with(self, rows: list[int]) -> bool:
        """Whether the layout's workers have so many training rows each."""
        return [count for count in self.layout[_SETTINGS_IN_LAYOUT:] if count >= 0] == rows

    # Copies

    def savepoint(self) -> "FitState":
        """A copy that shares the growing history, so that its cost does not grow with it."""
        timings = [dict(timings) for timings in self.worker_timings]
        return replace(self, counters=replace(self.counters), worker_timings=timings)

    def copy(self) -> "FitState":
        """A copy with a separate history. Of a savepoint, the history as it stood then."""
        return replace(self.savepoint(), history=History(self.history[: self.counters.round]))

    def roll_back(self, savepoint: "FitState") -> None:
        """Undo the round that has run since `savepoint`."""
        del savepoint.history[savepoint.counters.round :]
        vars(self).update(vars(savepoint))

    # As a fit trains

    def record_round(
        self,
        spec: RoundSpec,
        optimizer_steps: int,
        totals: RoundTotals,
        elapsed: float,
        maximize: bool,
    ) -> None:
        """Move the counters past a round, and add it to the history."""
        counters = self.counters
        counters.round += 1
        counters.iteration += len(spec.steps)
        counters.examples += totals.examples
        counters.bytes_exchanged += totals.bytes_exchanged
        # A discarded round moves neither the epoch nor the schedule.
        if math.isfinite(totals.loss):
            counters.step = spec.steps.stop
            counters.optimizer_steps += optimizer_steps
            counters.epoch_optimizer_steps += optimizer_steps
            counters.unscored_loss += totals.loss * totals.weight
            counters.unscored_weight += totals.weight
            if spec.ends_epoch:
                counters.epoch += 1
                self._rewind_epoch()
        self._add_timings(totals.timings)
        workers = len(totals.timings)
        progress = Progress(
            epoch=spec.epoch,
            round=spec.round,
            iteration=counters.iteration - 1,
            examples=counters.examples,
            loss=totals.loss,
            best_score=self.best.value if self.best else None,
            epoch_done=counters.epoch > spec.epoch,
            elapsed=elapsed,
            timings={phase: sum(t[phase] for t in totals.timings) / workers for phase in PHASES},
            maximize=maximize,
            metrics=totals.scalars,
            learning_rates=totals.learning_rates,
        )
        self.history.append(progress)

    def record_score(
        self,
        value: float,
        metrics: Mapping[str, float],
        weights: Callable[[], Tensors],
        seconds: float,
        timings: Sequence[Mapping[str, float]],
    ) -> None:
        """Enter a score in the last round. `weights` is called only if it is the best so far."""
        last = self.history[-1]
        sign = 1 if last.maximize else -1
        if math.isfinite(value) and (self.best is None or sign * value > sign * self.best.value):
            self.best_weights = self.frozen | weights()
            self.best = Score(last.epoch, last.round, value)
        self._add_timings(timings)
        self._forget_unscored_loss()
        self.history[-1] = replace(
            last,
            score=value,
            metrics={**last.metrics, **metrics},
            best_score=self.best.value if self.best else None,
            elapsed=last.elapsed + seconds,
            timings={**last.timings, "scoring": seconds},
        )

    def record_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    # When a fit resumes, continues or recovers under other circumstances

    def restart_epoch(self) -> None:
        """Go back to the epoch's first step, with the schedule. Rounds count on."""
        counters = self.counters
        if counters.step:
            log.info("the rows are split another way now, so epoch %d starts again", counters.epoch)
        counters.optimizer_steps -= counters.epoch_optimizer_steps
        self._rewind_epoch()

    def adopt_optimizer(self, optimizer: str, frozen_names: Collection[str]) -> None:
        """The optimizer's state is kept only if it is of this kind, over the same parameters."""
        if optimizer != self.optimizer or self.frozen_names != set(frozen_names):
            log.warning(
                "the optimizer or the trainable parameters changed, so its state starts afresh"
            )
            self.snapshot = Snapshot(weights=self.snapshot.weights)
            self.optimizer = optimizer

    def adopt_frozen(self, fresh: "FitState") -> None:
        """Freeze what `fresh` does, at the present values, and leave the rest to the snapshot."""
        weights = self.frozen | self.snapshot.weights
        names = [*fresh.frozen, *fresh.unheld]
        self.frozen = {name: weights.pop(name) for name in names if name in weights}
        self.unheld = {name: c for name, c in fresh.unheld.items() if name not in self.frozen}
        self.snapshot = replace(self.snapshot, weights=weights)

    def complete_best(self, weights: Tensors) -> None:
        """Add the best model's weights that only a function had."""
        self.best_weights = weights | self.best_weights

    def adopt_strategy(self, strategy: str, outer_optimizer: str) -> None:
        if self.snapshot.outer and outer_optimizer != self.outer_optimizer:
            log.info("the outer optimizer changed, so its state starts afresh")
            self.snapshot = replace(self.snapshot, outer={})
        self.strategy = strategy
        self.outer_optimizer = outer_optimizer

    def adopt_layout(self, layout: list[int], steps_per_epoch: int) -> None:
        if layout != self.layout:
            self.restart_epoch()
        if self.steps_per_epoch not in (0, steps_per_epoch):
            # The same rows in more or fewer steps: the schedule stays at the same epoch.
            steps = self.counters.optimizer_steps
            self.counters.optimizer_steps = steps * steps_per_epoch // self.steps_per_epoch
        self.layout = layout
        self.steps_per_epoch = steps_per_epoch

    def adopt_schedule(self, schedule: str, limits: Collection[Limit]) -> None:
        self.schedule = schedule
        self.limits = frozenset(limits)

    def adopt_rows(self, total: ShardSummary) -> None:
        self.training = total.training
        self.validation = total.validation

    def adopt_score_name(self, name: str) -> None:
        self.score_name = name

    def forget_scores(self) -> None:
        """For when later scores will not be comparable with them."""
        self.history = History(replace(p, score=None, best_score=None) for p in self.history)
        self.best = None
        self.best_weights = {}
        self._forget_unscored_loss()

    def rescore_best(self, value: float | None) -> None:
        """For other code: the best model's score under that, if any, is all that is known."""
        best, weights = self.best, self.best_weights
        self.forget_scores()
        if best is not None and value is not None and math.isfinite(value):
            self.best, self.best_weights = Score(best.epoch, best.round, value), weights
            later = [replace(p, best_score=value) for p in self.history[best.round :]]
            self.history[best.round :] = [replace(later[0], score=value), *later[1:]]

    def replace_frozen(self, frozen: Tensors) -> None:
        self.frozen = self.frozen | frozen
        self.best_weights = self.best_weights and self.best_weights | frozen

    def forget_epoch_position(self) -> None:
        """For other training rows: the epoch starts again, and the schedule goes on as it stood."""
        self._rewind_epoch()
        self.steps_per_epoch = 0

    def _rewind_epoch(self) -> None:
        self.counters.step = 0
        self.counters.epoch_optimizer_steps = 0

    def _forget_unscored_loss(self) -> None:
        self.counters.unscored_loss = 0.0
        self.counters.unscored_weight = 0.0

    def _add_timings(self, timings: Sequence[Mapping[str, float]]) -> None:
        missing = len(timings) - len(self.worker_timings)
        self.worker_timings += [dict.fromkeys(PHASES, 0.0) for _ in range(missing)]
        for total, added in zip(self.worker_timings, timings, strict=False):
            for phase, seconds in added.items():
                total[phase] += seconds
