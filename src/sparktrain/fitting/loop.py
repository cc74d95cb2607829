"""The driver's loop: order a round, score it, check the conditions, tell the listeners."""

import math
from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from sparktrain import checks
from sparktrain.data.order import Batching
from sparktrain.data.summary import ShardSummary
from sparktrain.engine import Engine, Regrouped
from sparktrain.fitting import accounts, beginning
from sparktrain.fitting.recipe import Recipe
from sparktrain.fitting.rounds import Rounds
from sparktrain.log import log
from sparktrain.records import STOP, Progress, Reason, Run, Score
from sparktrain.stopping.conditions import Condition, InvalidLoss
from sparktrain.stopping.config import maximizes, worker_metrics
from sparktrain.stopping.listener import EarlyStoppingListener
from sparktrain.stopping.state import FitState
from sparktrain.updates import defaults
from sparktrain.updates.replica import Tensors
from sparktrain.updates.schedule import Schedule
from sparktrain.worker.task import RoundOrder, Setup

Ending = tuple[Reason, Condition | None]


class Loop:
    """`state` is the fit as it stands, `saved` as it stood at the last snapshot."""

    run: Run

    def __init__(
        self, recipe: Recipe, engine: Engine, state: FitState, began: float, save: Any = None
    ) -> None:
        self._recipe, self._engine, self._began, self._save = recipe, engine, began, save
        self.state, self.saved = state, state.copy()
        self.last_weights = state.snapshot.weights
        self._weights_round = state.counters.round
        self._conditions = (*recipe.stopping.conditions, InvalidLoss())
        self._maximize = maximizes(recipe.stopping, recipe.config.minimize)
        self._listeners = [e for e in recipe.listeners if isinstance(e, EarlyStoppingListener)]

    def arrange(self, shards: Sequence[ShardSummary], batching: Batching, same_table: bool) -> None:
        """Settle the strategy and the schedule for this split of the rows."""
        recipe, state, engine = self._recipe, self.state, self._engine.name
        steps = max(batching.steps(shard.training.rows) for shard in shards)
        strategy = recipe.strategy or defaults.default_strategy(engine, len(shards), steps)
        state.strategy = str(strategy)
        self._setup = Setup(strategy, batching, len(shards))
        self._rounds = rounds = Rounds(strategy, engine, steps)
        per_epoch = rounds.optimizer_steps_per_epoch
        beginning.adopt_layout(state, shards, batching, per_epoch if same_table else None)
        at = state.counters
        total_rounds, total_steps = rounds.totals(at, self._conditions) or (None, None)
        self.run = Run(
            workers=len(shards),
            engine=engine,
            strategy=strategy,
            rows=state.training.rows,
            steps_per_epoch=per_epoch,
            total_steps=total_steps,
            rounds_per_epoch=rounds.rounds_per_epoch,
            total_rounds=total_rounds,
            validation_rows=state.validation.rows,
            score_name=state.score_name,
            first_round=at.round,
        )
        self._schedule = Schedule(recipe.config, recipe.optimizer(), self.run)
        self._schedule.catch_up(at.optimizer_steps, at.epoch, [s.value for s in state.scores])
        log.info(
            "%s rows on %d %s worker(s); %s%s",
            f"{self.run.rows:,}",
            len(shards),
            engine,
            "" if recipe.strategy else "chosen strategy: ",
            strategy,
        )

    def fired(self) -> Condition | None:
        return next((each for each in self._conditions if each(self.state.history)), None)

    def train(self) -> Ending:
        started = False
        while True:
            try:
                if not started:
                    self._engine.start(self._setup, self.state.snapshot)
                    started = True
                if ending := self._one_round():
                    return ending
            except Regrouped as regrouped:
                self._fall_back(regrouped.shards)
                started = False

    def _fall_back(self, shards: Sequence[ShardSummary]) -> None:
        """The weights return to the last snapshot. Rounds count on, so no event comes twice."""
        at = self.state.counters
        if at.epoch > self.saved.counters.epoch:
            at.epoch, at.optimizer_steps = (
                self.saved.counters.epoch,
                self.saved.counters.optimizer_steps,
            )
            at.epoch_optimizer_steps = self.saved.counters.epoch_optimizer_steps
            self.state.history[-1] = replace(self.state.history[-1], epoch_done=False)
        beginning.restart_epoch(self.state)
        self.arrange(shards, self._setup.batching, same_table=True)

    def _one_round(self) -> Ending | None:
        history, at = self.state.history, self.state.counters
        records, steps = self._advance()
        healthy = math.isfinite(history[-1].loss)
        if healthy and self._score_is_due():
            self._score()
        condition = self.fired()
        if not healthy:
            log.warning(
                "round %d gave a loss or an update that is not finite, and was discarded. Lower "
                "the learning rate, set clip_norm=, or scale the features.",
                history[-1].round,
            )
            self._weights()
        elif condition is not None:
            self._wrap_up()
        elif history[-1].epoch_done or self._rounds.snapshot_is_due(at.round):
            self._snapshot()
        progress = replace(history[-1], records=records, steps=steps)
        replies = [listener.on_round(progress) for listener in self._listeners]
        if progress.epoch_done:
            replies += [listener.on_epoch(progress) for listener in self._listeners]
        if condition is not None:
            return Reason.CONDITION, condition
        if any(reply is STOP for reply in replies):
            self._wrap_up()
            return Reason.LISTENER, None
        return None

    def _advance(self) -> tuple[list[Any], list[Any]]:
        """Run a round and put it in the history. Returns what only listeners see."""
        state, at = self.state, self.state.counters
        steps = self._rounds.next_steps(at)
        calls, last = self._rounds.optimizer_steps(steps), steps.stop == self._rounds.epoch_steps
        order = RoundOrder(
            at.epoch, at.round, steps, at.iteration, last, self._schedule.take(calls)
        )
        began = perf_counter()
        reports = self._engine.round(order)
        timings = accounts.timings_by_worker(reports, perf_counter() - began)
        accounts.add_timings(state.worker_timings, timings)
        loss, weight = accounts.loss_and_weight(reports)
        at.round, at.step, at.iteration = at.round + 1, steps.stop, at.iteration + len(steps)
        at.examples += sum(step.rows for report in reports for step in report.steps)
        at.optimizer_steps += calls
        at.epoch_optimizer_steps += calls
        at.unscored_loss += loss * weight
        at.unscored_weight += weight
        at.bytes_exchanged += sum(report.bytes_sent for report in reports)
        if epoch_done := last and math.isfinite(loss):
            at.epoch, at.step, at.epoch_optimizer_steps = at.epoch + 1, 0, 0
            self._schedule.epoch_ended()
        progress = Progress(
            epoch=order.epoch,
            round=order.round,
            iteration=at.iteration - 1,
            examples=at.examples,
            loss=loss,
            best_score=state.best.value if state.best else None,
            epoch_done=epoch_done,
            elapsed=perf_counter() - self._began,
            timings=accounts.mean_timings(timings),
            maximize=self._maximize,
        )
        state.history.append(progress)
        return [r for report in reports for r in report.records], [r.steps for r in reports]

    def _score_is_due(self) -> bool:
        stopping, last = self._recipe.stopping, self.state.history[-1]
        if stopping.every_rounds is not None:
            return (last.round + 1) % stopping.every_rounds == 0
        return last.epoch_done and (last.epoch + 1) % (stopping.every_epochs or 1) == 0

    def _score(self) -> None:
        state, last, began = self.state, self.state.history[-1], perf_counter()
        value, seconds = self._measure()
        spent = perf_counter() - began
        timings = [{"scoring": own, "waiting": max(0.0, spent - own)} for own in seconds]
        accounts.add_timings(
            state.worker_timings, timings or [{"scoring": spent}] * self.run.workers
        )
        sign = 1 if self._maximize else -1
        if math.isfinite(value) and (state.best is None or sign * value > sign * state.best.value):
            state.best_weights = self._weights()
            state.best = Score(last.epoch, last.round, value)
        state.counters.unscored_loss = state.counters.unscored_weight = 0.0
        self._schedule.scored(value)
        state.history[-1] = replace(
            last,
            score=value,
            best_score=state.best.value if state.best else None,
            elapsed=perf_counter() - self._began,
            timings={**last.timings, "scoring": spent},
        )

    def _measure(self) -> tuple[float, list[float]]:
        """The score, and the seconds that each worker spent on it."""
        stopping, at = self._recipe.stopping, self.state.counters
        if not worker_metrics(stopping):
            return _one_number(stopping.score(self._recipe.model_with(self._weights()))), []
        if not self.state.validation.rows:
            return at.unscored_loss / at.unscored_weight if at.unscored_weight else math.nan, []
        scores, seconds = self._engine.score()
        return _one_number(*scores.compute().values()), seconds

    def _weights(self) -> Tensors:
        if self._weights_round != self.state.counters.round:
            self.last_weights, self._weights_round = (
                self._engine.weights(),
                self.state.counters.round,
            )
        return self.last_weights

    def _snapshot(self) -> None:
        self.state.snapshot = self._engine.snapshot()
        self.last_weights = self.state.snapshot.weights
        self._weights_round = self.state.counters.round
        self.saved = self.state.copy()
        if self._save is not None:
            self._save(self.saved)

    def _wrap_up(self) -> None:
        unscored = self.state.history[-1].score is None
        if unscored:
            self._score()
        if unscored or self.saved.counters.round != self.state.counters.round:
            self._snapshot()


def _one_number(score: Any) -> float:
    try:
        return float(score)
    except (TypeError, ValueError, RuntimeError):
        checks.require(False, "the score's value", score, "a score that returns one number")
        raise
