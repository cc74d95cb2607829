"""One fit from beginning to end, however it ends."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter

from torch import nn

from sparktrain.core import timeline
from sparktrain.core.checks import name_of
from sparktrain.core.errors import (
    BatchError,
    Cancelled,
    ConfigError,
    SparkTrainError,
    TrainingError,
)
from sparktrain.core.log import log
from sparktrain.core.records import Reason, Run
from sparktrain.core.storage.directory import Directory
from sparktrain.core.storage.paths import Location
from sparktrain.data.split import Draw
from sparktrain.data.summary import ShardSummary, combined
from sparktrain.driver import continuing, data_checks, resume, validation_split, warm_start
from sparktrain.driver.checkpoint import fingerprint
from sparktrain.driver.checkpoint.store import Checkpoints
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.listeners.progress_bar import showing_wait
from sparktrain.driver.loop import Ending, Loop, warn_of_discarded
from sparktrain.driver.plan import TrainingPlan
from sparktrain.driver.recognition import Recognition
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.review import reviewed
from sparktrain.driver.state import FitState
from sparktrain.driver.stopping.conditions import Condition, Limit
from sparktrain.driver.stopping.meaning import meaning_of_score
from sparktrain.driver.warm_start import Earlier, WarmStart
from sparktrain.updates.optim.optimizers import Optimizers
from sparktrain.worker.engine import Engine, Launcher
from sparktrain.worker.spec import WorkerSpec


class Fit:
    """One fit's lifetime: find its first state, check the rows, run the loop, make the result.

    Args:
        spec: What the workers get.
        earlier: The result that this fit continues, or its warm start.
        open_directory: Opens `checkpoint_dir`, with Spark's file systems if there is a session.
        began: When `fit` was called, on `perf_counter`'s clock. Default: now.

    Attributes:
        result: Set when the fit ends, also by an error or an interrupt.
    """

    def __init__(
        self,
        fit_config: FitConfig,
        spec: WorkerSpec,
        earlier: Earlier = None,
        open_directory: Callable[[Location], Directory] = Directory,
        began: float | None = None,
    ) -> None:
        self._began = began or perf_counter()
        self._timeline = timeline.Timeline(self._began)
        self._fit_config = fit_config
        self._spec = spec
        self._listeners = fit_config.driver_listeners
        optimizers = fit_config.optimizers()
        fresh = resume.fresh_state(fit_config.model, spec, optimizers)
        self._earlier = earlier
        self._meaning = partial(
            meaning_of_score, fit_config.model, fit_config.config, fit_config.stopping
        )
        self._state = _first_state(fit_config.model, fresh, optimizers, earlier)
        if isinstance(earlier, EarlyStoppingResult) and _differ(earlier._meaning, self._meaning):
            self._state.adopt_score_name("")
        self._checkpoints: Checkpoints | None = None
        self._recognition: Recognition | None = None
        self._stored: FitState | None = None
        if fit_config.checkpoint_dir is not None:
            fit_fingerprint = fingerprint.of_fit(
                spec, optimizers, fresh.frozen_names, fit_config.stopping, fit_config.strategy
            )
            if isinstance(earlier, WarmStart):
                fit_fingerprint["warm_start"] = {"checksum": earlier.checksum()}
            directory = open_directory(fit_config.checkpoint_dir)
            self._checkpoints = Checkpoints(
                directory, fit_config.model, fit_fingerprint, fit_config.accept_changes
            )
            self._recognition = Recognition(fit_config, spec, self._checkpoints, self._state.frozen)
            if isinstance(earlier, EarlyStoppingResult):
                self._checkpoints.continue_from(earlier._state, self._state)
            self._stored = self._checkpoints.resume()
            if self._stored is not None:
                self._stored.adopt_frozen(fresh)
                self._recognition.check_frozen(self._stored)
        resume.install_frozen(spec.model, (self._stored or self._state).frozen)
        self._loop: Loop | None = None
        self._run: Run | None = None
        self._loading_seconds = 0.0
        self._review: object = None
        self._first_round = len((self._stored or self._state).history)
        self.result: EarlyStoppingResult | None = None

    @property
    def has_trained(self) -> bool:
        return self._loop is not None and len(self._state.history) > self._first_round

    def run(
        self, launcher: Launcher, draw: Draw | None = None, flag: str | None = None
    ) -> EarlyStoppingResult:
        """Train on an engine that `launcher` lends, which may serve other fits before and after.

        The launcher may hold rows out by `draw`, or by the column `flag`.
        """
        try:
            with self._timeline.recording(), ExitStack() as held:
                if self._checkpoints is not None:
                    held.enter_context(self._checkpoints.in_use())
                began = perf_counter()
                self._timeline.enter("planning")
                with showing_wait("loading rows", self._listeners):
                    engine = held.enter_context(self._loaded_engine(launcher, draw))
                self._loading_seconds = perf_counter() - began
                self._timeline.enter("training")
                ending = self._train(engine, draw, flag)
                self._review = reviewed(engine, self._fit_config, self._spec, self._state)
                self._timeline.enter("closing")
        except Exception as error:
            if (pruned := _pruning(error)) is not None:
                self._complete((Reason.LISTENER, None), quietly=True)
                raise pruned from None
            reason = Reason.INTERRUPTED if isinstance(error, Cancelled) else Reason.ERROR
            result = self._complete((reason, None), quietly=True)
            if not isinstance(error, SparkTrainError):
                raise _wrapped(error, result) from error
            error.result = result
            raise
        except BaseException:
            self._complete((Reason.INTERRUPTED, None), quietly=True)
            raise
        return self._complete(ending, quietly=False)

    @contextmanager
    def _loaded_engine(self, launcher: Launcher, draw: Draw | None) -> Iterator[Engine]:
        is_settled = draw is None or validation_split.follow(draw, self._earlier, self._stored)
        engine = launcher.launch()
        try:
            while draw and not is_settled:
                if (
                    method := data_checks.method_to_reload_with(draw, combined(engine.shards))
                ) is None:
                    break
                log.debug("loading the rows again, to draw the validation fraction another way")
                engine.close()
                draw.method = method
                engine = launcher.launch()
            yield engine
        finally:
            launcher.release(engine)

    def _train(self, engine: Engine, draw: Draw | None, flag: str | None) -> Ending:
        fit_config = self._fit_config
        total = combined(engine.shards)
        validation_split.record(total.validation, draw, flag)
        data_checks.check_rows(total, self._spec.validates)
        data_checks.check_row_weights(total, self._spec.plan)
        validation_split.check_earlier(self._earlier, total)
        is_resumed = self._adopt_stored(engine, total)
        state = self._state
        if not is_resumed and (limit := _limit_met(fit_config, state)) is not None:
            if not data_checks.is_unchanged(state, total, fit_config):
                raise ConfigError(
                    f"{limit} counts from the first fit and is already met, so nothing would be "
                    "trained or scored for this fit's other rows or score. Raise it."
                )
            log.warning("%s counts from the first fit and is already met. Raise it.", limit)
            # Planned on a copy, so that the earlier result comes back unchanged.
            plan = TrainingPlan(fit_config, engine.capabilities, engine.shards, state.copy())
            self._announce(plan.run)
            return Reason.CONDITION, limit
        data_checks.adopt_rows(state, total, fit_config, is_resumed)
        self._loop = loop = Loop(
            fit_config, self._spec, engine, state, self._began, self._checkpoints, self._recognition
        )
        if isinstance(self._earlier, EarlyStoppingResult) and not is_resumed:
            continuing.check_schedule(fit_config, self._earlier._state, state, loop.run)
        self._announce(loop.run)
        if is_resumed:
            met = loop.fired()
            _log_resume(state, met)
            if met is not None:
                return Reason.CONDITION, met
        try:
            return loop.train()
        except TrainingError as error:
            advice = data_checks.single_row_advice(
                fit_config.sampler(engine.capabilities), engine.shards, self._spec.plan
            )
            # Only its words tell torch's error for such a batch from any other ValueError.
            if advice is None or "more than 1 value per channel" not in str(error.__cause__):
                raise
            message = f"{advice}\n\nThe worker's error was: {error.__cause__!r}"
            raise BatchError(message) from error.__cause__

    def _adopt_stored(self, engine: Engine, total: ShardSummary) -> bool:
        """Only once it is checked, so that a refusal's result holds no other run's model."""
        if self._checkpoints is None or self._recognition is None or self._stored is None:
            return False
        self._checkpoints.check_rows(self._stored, total, self._spec.plan)
        if total.matches(ShardSummary(self._stored.training, self._stored.validation)):
            self._recognition.check(engine, self._stored)
        self._state = self._stored
        self._began -= self._state.history[-1].elapsed
        validation_split.check_resumed(self._state, total)
        return True

    def _announce(self, run: Run) -> None:
        self._run = run
        for listener in self._listeners:
            listener.on_start(run)

    def _complete(self, ending: Ending, quietly: bool) -> EarlyStoppingResult:
        """With `quietly`, a listener's error is logged, so that it cannot hide the first one."""
        self.result = result = self._result(ending)
        errors = []
        for listener in self._listeners:
            try:
                listener.on_completion(result)
            except Exception as error:
                errors.append(error)
        for other in errors[0 if quietly else 1 :]:
            log.error("a listener's on_completion failed", exc_info=other)
        if errors and not quietly:
            if (pruned := _pruning(errors[0])) is not None:
                raise pruned
            raise _wrapped(errors[0], result) from errors[0]
        return result

    def _result(self, ending: Ending) -> EarlyStoppingResult:
        loop = self._loop
        state = self._state
        best = state.best
        last_weights = state.frozen | (loop.last_weights if loop else state.snapshot.weights)
        trained = partial(self._fit_config.trained, frozen=state.frozen_names)
        best_model = trained(state.best_weights if best else last_weights)
        last_model = trained(last_weights)
        return EarlyStoppingResult(
            best_model=best_model,
            last_model=last_model,
            best_score=best.value if best else None,
            best_epoch=best.epoch if best else None,
            best_round=best.round if best else None,
            total_epochs=state.counters.epoch,
            scores=state.scores,
            history=list(state.history),
            reason=ending[0],
            condition=ending[1],
            run=loop.run if loop else self._run,
            worker_timings=state.worker_timings,
            bytes_exchanged=state.counters.bytes_exchanged,
            loading_seconds=self._loading_seconds,
            timeline=self._timeline.seconds(),
            _review=self._review,
            _meaning=self._meaning,
            _best=best_model,
            _last=last_model,
            _state=(loop.saved if loop else state).copy(),
        )


def _first_state(
    model: nn.Module, fresh: FitState, optimizers: Optimizers, earlier: Earlier
) -> FitState:
    if earlier is None:
        return fresh
    if isinstance(earlier, WarmStart):
        state = warm_start.first_state(model, fresh, optimizers, earlier)
    else:
        state = resume.continued_state(model, fresh, earlier)
    continuing.check_unedited(model, earlier)
    return state


def _differ(theirs: Callable[[], object] | None, ours: Callable[[], object]) -> bool:
    """A pickled result knows only its score's name."""
    return theirs is not None and theirs() != ours()


def _limit_met(fit_config: FitConfig, state: FitState) -> Condition | None:
    limits = (c for c in fit_config.stopping.conditions if isinstance(c, Limit))
    return next((limit for limit in limits if limit(state.history)), None)


def _log_resume(state: FitState, met: Condition | None) -> None:
    if met is None:
        log.info("resuming at epoch %d, round %d", state.counters.epoch, state.counters.round)
    else:
        log.info("the checkpoint holds a finished run: %s", name_of(met))
    if not math.isfinite(state.history[-1].loss):
        warn_of_discarded(state.history[-1])


def _pruning(error: Exception) -> Exception | None:
    """Optuna's signal from a listener, on the driver or a worker. A study needs it unwrapped."""
    signal = getattr(sys.modules.get("optuna"), "TrialPruned", ())
    raised = error.__cause__ if isinstance(error, TrainingError) else error
    return raised if isinstance(raised, Exception) and isinstance(raised, signal) else None


def _wrapped(error: Exception, result: EarlyStoppingResult) -> TrainingError:
    wrapped = TrainingError(f"the fit failed on the driver: {type(error).__name__}: {error}")
    wrapped.result = result
    return wrapped
