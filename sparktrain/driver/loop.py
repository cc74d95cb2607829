"""The driver's loop: run a round, score it, check the conditions, snapshot, call the listeners."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from torch import Tensor

from sparktrain.core import timeline
from sparktrain.core.checks import shown
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.core.records import STOP, Position, Progress, Reason, Run
from sparktrain.data.summary import ShardSummary
from sparktrain.driver import validation_split
from sparktrain.driver.checkpoint.store import Checkpoints
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.listeners.early_stopping import may_stop
from sparktrain.driver.plan import TrainingPlan
from sparktrain.driver.recognition import Recognition
from sparktrain.driver.reports import RoundChecks, add_up
from sparktrain.driver.state import FitState
from sparktrain.driver.stopping.conditions import Condition, InvalidLoss, MaxTime
from sparktrain.driver.stopping.config import maximizes, score_name, watched_metrics, worker_metrics
from sparktrain.model.metrics.scoring import flattened
from sparktrain.model.weights import Tensors
from sparktrain.updates.snapshot import AVERAGE, IN_TRAINING, Snapshot
from sparktrain.worker.engine import Engine, Repartitioned
from sparktrain.worker.spec import RoundSpec, WorkerReport, WorkerSpec

Ending = tuple[Reason, Condition | None]
_Rounds = Iterator[tuple[RoundSpec, list[WorkerReport]]]


class Loop:
    """Trains on a loaded engine, round by round, until a condition or a listener ends the fit.

    A round is a transaction: listeners hear of it only when it is scored and snapshotted as due.

    Args:
        state: Is moved on as the fit goes.
        began: The fit's start, on `perf_counter`'s clock.
        checkpoints: Gets the state at each snapshot.
        recognition: Comes with `checkpoints`, and hears of each best model.

    Attributes:
        saved: The state as it stood at the last snapshot.
        last_weights: The latest weights that the driver has fetched.
    """

    def __init__(
        self,
        fit_config: FitConfig,
        spec: WorkerSpec,
        engine: Engine,
        state: FitState,
        began: float,
        checkpoints: Checkpoints | None,
        recognition: Recognition | None,
    ) -> None:
        self._fit_config = fit_config
        self._stopping = fit_config.stopping
        self._spec = spec
        self._engine = engine
        self._state = state
        self._began = began
        self._checkpoints = checkpoints
        self._recognition = recognition
        self._plan = TrainingPlan(fit_config, engine.capabilities, engine.shards, state)
        self.saved = state.savepoint()
        self.last_weights = state.snapshot.weights
        self._weights_are_current = True
        self._conditions: list[Condition] = [*self._stopping.conditions, InvalidLoss()]
        self._maximize = maximizes(self._stopping, fit_config.config.minimize)
        self._watched = watched_metrics(self._stopping).keys()
        self._checks = RoundChecks()
        self._stop_requested = False
        self._warned_of_score = False

    @property
    def run(self) -> Run:
        return self._plan.run

    def fired(self) -> Condition | None:
        """The first condition that is met."""
        return next((c for c in self._conditions if c(self._state.history)), None)

    def train(self) -> Ending:
        while True:
            examined = Recognition.ranks(self._engine) if self._recognition else ()
            setup = replace(self._plan.setup, examined=examined)
            try:
                with timeline.phase("starting"):
                    self._engine.start(self._spec, setup, self._state.snapshot)
                return self._train_to_the_end()
            except Repartitioned as repartitioned:
                self._replan(repartitioned.shards)

    def _train_to_the_end(self) -> Ending:
        rounds = self._rounds()
        while not self._stop_requested:
            savepoint = self._state.savepoint()
            try:
                spec, reports = self._run_round(rounds)
                condition = self._conclude_round(spec)
            except Repartitioned:
                self._state.roll_back(savepoint)
                raise
            self._call_listeners(reports)
            if condition is not None:
                return Reason.CONDITION, condition
        self._wrap_up()
        return Reason.LISTENER, None

    def _rounds(self) -> _Rounds:
        limits = [c.seconds for c in self._conditions if isinstance(c, MaxTime)]
        deadline = self._began + min(limits) if limits else None
        while True:
            specs = self._plan.next_rounds(self._state)
            yield from zip(specs, self._engine.rounds(specs, deadline), strict=True)

    def _run_round(self, rounds: _Rounds) -> tuple[RoundSpec, list[WorkerReport]]:
        """Wait for the workers' next round, and put it in the history."""
        began = perf_counter()
        self._weights_are_current = False
        spec, reports = next(rounds)
        self._checks.check(spec, reports)
        began, now = reports[0].span or (began, perf_counter())
        self._state.record_round(
            spec,
            self._plan.optimizer_steps(len(spec.steps)),
            add_up(reports, now - began, self._watched),
            elapsed=now - self._began,
            maximize=self._maximize,
        )
        return spec, reports

    def _conclude_round(self, spec: RoundSpec) -> Condition | None:
        """Score and snapshot the last round as needed. Returns the condition that ends the fit."""
        last = self._state.history[-1]
        if not math.isfinite(last.loss):
            warn_of_discarded(last)
            # The workers' optimizers may be spoiled, so the last snapshot's state is kept.
            kept = self._state.snapshot.without(IN_TRAINING, AVERAGE)
            self._keep(replace(kept, weights=self._weights()))
            return self.fired()
        if spec.is_scored:
            self._score()
        if (condition := self.fired()) is not None:
            was_scored = self._state.history[-1].score is not None
            self._wrap_up()
            # The closing score can satisfy a condition that is listed earlier.
            return condition if was_scored else self.fired() or condition
        if spec.is_snapshotted:
            self._keep(self._engine.snapshot())
        return None

    def _call_listeners(self, reports: Sequence[WorkerReport]) -> None:
        listeners = self._fit_config.driver_listeners
        if self._checkpoints is not None:
            # A user's hook may read the checkpoint, or end the process.
            if any(
                may_stop(listener, self._state.history[-1].epoch_done) for listener in listeners
            ):
                self._checkpoints.wait()
            self._checkpoints.raise_if_failed()
        progress = replace(
            self._state.history[-1],
            records=[record for report in reports for record in report.records],
            steps=[report.steps for report in reports],
        )
        replies = [listener.on_round(progress) for listener in listeners]
        if progress.epoch_done:
            replies += [listener.on_epoch(progress) for listener in listeners]
        self._stop_requested = any(reply is STOP for reply in replies)

    def _wrap_up(self) -> None:
        """A healthy stop has a score and a snapshot."""
        if self._state.history[-1].score is None:
            self._score()
        elif self.saved.counters == self._state.counters:
            return
        self._keep(self._engine.snapshot())

    def _replan(self, shards: Sequence[ShardSummary]) -> None:
        """The weights return to the last snapshot. Rounds count on, so no event comes twice."""
        self._state.restart_epoch()
        self._weights_are_current = False
        validation_split.check_reloaded(self._state, shards)
        self._plan = TrainingPlan(self._fit_config, self._engine.capabilities, shards, self._state)

    # Scores

    def _score(self) -> None:
        began = perf_counter()
        value, metrics, worker_seconds = self._measure()
        seconds = max([perf_counter() - began, *worker_seconds])
        if not math.isfinite(value) and not self._warned_of_score:
            self._warned_of_score = True
            index = self._state.history[-1].round
            log.warning("the score after round %d is %s, which is never the best", index, value)
        timings = [
            {"scoring": busy, "waiting": max(0.0, seconds - busy)}
            for busy in worker_seconds or [seconds] * self.run.workers
        ]
        best = self._state.best
        self._state.record_score(value, metrics, self._weights, seconds, timings)
        if self._recognition is not None and self._state.best is not best:
            self._recognition.record(self._engine, self._state.best_weights)
        self._plan.schedule.scored(self._state.history[-1])

    def _measure(self) -> tuple[float, dict[str, float], list[float]]:
        """The score, the metrics, and the seconds that each worker spent, if they took any."""
        found: dict[str, Any] = {}
        metrics: dict[str, float] = {}
        seconds: list[float] = []
        if self._spec.has_scores and self._state.validation.rows:
            last = self._state.history[-1]
            scores, seconds = self._engine.score(Position(last.epoch, last.iteration + 1))
            self._checks.warnings.add(scores.warnings)
            found = scores.compute()
            taken = last.metrics.keys() | self._watched
            metrics = flattened({name: found[name] for name in self._watched}) | {
                f"val_{name}" if name in taken else name: value
                for name, value in scores.scalars().items()
                if not (name in self._watched and scores.is_scalar(name))
            }
        if not worker_metrics(self._stopping):
            weights = self._state.frozen | self._weights()
            model = self._fit_config.trained(weights, self._state.frozen_names).build()
            return _one_number(self._stopping.score(model)), metrics, seconds
        score = found.get(score_name(self._stopping), self._state.unscored_mean_loss)
        return _one_number(score), metrics, seconds

    # Weights and snapshots

    def _weights(self) -> Tensors:
        if not self._weights_are_current:
            self.last_weights = self._engine.weights()
            self._weights_are_current = True
        return self.last_weights

    def _keep(self, snapshot: Snapshot) -> None:
        if self._recognition is not None and not self._recognition.has_evidence:
            self._recognition.record(self._engine, snapshot.weights)
        self._state.record_snapshot(snapshot)
        self.last_weights = snapshot.weights
        self._weights_are_current = True
        self.saved = self._state.savepoint()
        if self._checkpoints is not None:
            self._checkpoints.save(self._state)


def warn_of_discarded(last: Progress) -> None:
    log.warning(
        "round %d gave a loss or an update that is not finite, and was discarded. Lower the "
        "learning rate, set clip_norm=, or scale the features.",
        last.round,
    )


def _one_number(score: Any) -> float:
    try:
        return float(score.detach() if isinstance(score, Tensor) else score)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"`score` must return one number, but it returned {shown(score)}."
        ) from error
