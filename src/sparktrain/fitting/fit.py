"""One fit from beginning to end, however it ends."""

from collections.abc import Callable
from time import perf_counter

from sparktrain.checkpoint.store import Checkpoints
from sparktrain.data.order import Batching
from sparktrain.data.summary import ShardSummary, combined
from sparktrain.engine import Engine
from sparktrain.errors import SparkTrainError, TrainingError
from sparktrain.fitting import beginning
from sparktrain.fitting.loop import Ending, Loop
from sparktrain.fitting.recipe import Recipe
from sparktrain.log import log
from sparktrain.records import Reason
from sparktrain.stopping.conditions import MaxEpochs, MaxRounds
from sparktrain.stopping.listener import EarlyStoppingListener
from sparktrain.stopping.result import EarlyStoppingResult
from sparktrain.stopping.state import FitState
from sparktrain.worker.task import Task

# Given each engine's batching, returns an engine whose workers hold their rows.
Launch = Callable[[Callable[[str], Batching]], tuple[Engine, list[ShardSummary]]]


class Fit:
    """`result` is set when `run` ends, also by an error or an interrupt."""

    def __init__(
        self, recipe: Recipe, task: Task, validates: bool, earlier: EarlyStoppingResult | None
    ) -> None:
        self._recipe, self._validates, self._began = recipe, validates, perf_counter()
        self._listeners = [e for e in recipe.listeners if isinstance(e, EarlyStoppingListener)]
        self._state = FitState() if earlier is None else beginning.continued_state(recipe, earlier)
        self._checkpoints, self._resumed = None, False
        if recipe.checkpoint_dir is not None:
            self._checkpoints = Checkpoints(
                recipe.checkpoint_dir, task, recipe.optimizer(), recipe.stopping, recipe.strategy
            )
            if (stored := self._checkpoints.resume(self._state)) is not None:
                self._state, self._resumed = stored, True
                self._began -= stored.history[-1].elapsed
        self._engine: Engine | None = None
        self._loop: Loop | None = None
        self.result: EarlyStoppingResult | None = None

    def run(self, launch: Launch) -> EarlyStoppingResult:
        try:
            try:
                ending = self._train(launch)
            finally:
                if self._engine is not None:
                    self._engine.close()
        except Exception as error:
            result = self._complete((Reason.ERROR, None), quietly=True)
            if not isinstance(error, SparkTrainError):
                raise _wrapped(error, result) from error
            if isinstance(error, TrainingError):
                error.result = result
            raise
        except BaseException:
            self._complete((Reason.INTERRUPTED, None), quietly=True)
            raise
        return self._complete(ending, quietly=False)

    def _train(self, launch: Launch) -> Ending:
        recipe, state, checkpoints = self._recipe, self._state, self._checkpoints
        self._engine, shards = launch(recipe.batching)
        whole = combined(shards)
        beginning.check_rows(whole, self._validates)
        if checkpoints is not None and self._resumed:
            checkpoints.check_table(state, whole)
        beginning.adopt_table(state, whole, recipe, self._resumed)
        save = checkpoints.save if checkpoints else None
        self._loop = loop = Loop(recipe, self._engine, state, self._began, save)
        loop.arrange(shards, recipe.batching(self._engine.name), same_table=self._resumed)
        for listener in self._listeners:
            listener.on_start(loop.run)
        if self._resumed:
            if (condition := loop.fired()) is not None:
                log.info("the checkpoint holds a finished run: %s", condition)
                return Reason.CONDITION, condition
            log.info("resuming at epoch %d, round %d", state.counters.epoch, state.counters.round)
        for limit in recipe.stopping.conditions:
            if isinstance(limit, MaxEpochs | MaxRounds) and limit(state.history):
                log.warning("%s counts from the first fit and is already met. Raise it.", limit)
                return Reason.CONDITION, limit
        return loop.train()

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
            raise _wrapped(errors[0], result) from errors[0]
        return result

    def _result(self, ending: Ending) -> EarlyStoppingResult:
        state, loop, best = self._state, self._loop, self._state.best
        last_weights = loop.last_weights if loop else state.snapshot.weights
        return EarlyStoppingResult(
            best_model=self._recipe.model_with(state.best_weights if best else last_weights),
            last_model=self._recipe.model_with(last_weights),
            best_score=best.value if best else None,
            best_epoch=best.epoch if best else None,
            best_round=best.round if best else None,
            total_epochs=state.counters.epoch,
            scores=state.scores,
            history=list(state.history),
            reason=ending[0],
            condition=ending[1],
            run=getattr(loop, "run", None),
            worker_timings=state.worker_timings,
            bytes_exchanged=state.counters.bytes_exchanged,
            _state=loop.saved if loop else state,
        )


def _wrapped(error: Exception, result: EarlyStoppingResult) -> TrainingError:
    wrapped = TrainingError(f"the fit failed on the driver: {type(error).__name__}: {error}")
    wrapped.result = result
    return wrapped
