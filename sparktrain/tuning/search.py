"""A search: Optuna chooses and prunes the trials, and one set of workers trains them in turn."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from pyspark.sql import DataFrame, SparkSession

from sparktrain.core import checks, extras
from sparktrain.core.errors import (
    Cancelled,
    ConfigError,
    RowsChanged,
    SparkTrainError,
    TrainingError,
)
from sparktrain.core.log import log
from sparktrain.core.records import Reason
from sparktrain.core.seeding import global_generators, seeded_torch
from sparktrain.driver.result import EarlyStoppingResult, score_label
from sparktrain.driver.stopping.conditions import InvalidLoss, MaxLoss
from sparktrain.driver.stopping.meaning import direction_of, meaning_of_score
from sparktrain.resident.scheduler import CannotStart
from sparktrain.spark import adapters, faults
from sparktrain.spark.datasets import SparkDataset, Validation
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import check_frame
from sparktrain.spark.trainer import EarlyStoppingTrainer, fit_config_of, fit_on, prepare
from sparktrain.spark.warm_up import starting_python_workers
from sparktrain.tuning import private_apis
from sparktrain.tuning.listeners import MLflowRuns, Pruning, TrialDisplay
from sparktrain.tuning.result import (
    COMPLETE,
    EPOCHS,
    ERROR,
    FAILED,
    INTERRUPTED,
    PRUNED,
    TuningResult,
    in_words,
)
from sparktrain.tuning.shared_dataset import FirstLoad, SharedDataset
from sparktrain.tuning.stages import Trials, TunableStage, trials_of
from sparktrain.tuning.study import (
    Conflict,
    check_same_meaning,
    finished_trials,
    queue_again,
    study_with,
    without_optunas_log,
)

if TYPE_CHECKING:
    import optuna

TrainerFor = Callable[[Any], EarlyStoppingTrainer]

# The study's user attributes, from which a later process goes on.
_SEED = "sparktrain.seed"
_FIRST_LOAD = "sparktrain.first_load"
_MEANING = "sparktrain.meaning_of_score"


@keeping_interrupts()
def tune(
    trainer_for: TrainerFor | TunableStage,
    df: DataFrame,
    validation: Validation = None,
    *,
    trials: int = 24,
    sampler: "optuna.samplers.BaseSampler | None" = None,
    pruner: "optuna.pruners.BasePruner | None" = None,
    study: "optuna.Study | None" = None,
    progress: bool | None = None,
) -> TuningResult:
    """Search for the settings with the best score, and stop bad trials early.

    The workers start once and keep their rows. Ctrl-C ends the search, and returns its best so far.

    Args:
        trainer_for: Builds a trainer from an `optuna.Trial`. It cannot run Spark jobs, because
            the workers hold the task slots. Or a tabular stage, whose Params that are not set
            are searched, beginning with their defaults.
        df: The training rows.
        validation: As for `fit`. Every trial has the same validation rows. A stage holds out
            rows by its own Params.
        trials: How many finished trials the study should have, with those of earlier calls.
        sampler: Any of Optuna's. None is the study's own, or else a seeded `TPESampler`.
        pruner: Any of Optuna's. None is the study's own, or else a `MedianPruner` that begins
            after three complete trials. It stops one whose best score is below their median.
        study: One in a storage lets a search that was killed go on.
        progress: As for `EarlyStoppingTrainer`, over the trials.

    Raises:
        ConfigError: The trials' scores do not compare. Its `result` is the best so far.
        DataError: The rows changed. Its `result` is the best so far.
        TrainingError: Its Spark jobs were cancelled. Its `result` is the best so far.
        Exception: The first trial's error, if every trial fails.

    Example:
        >>> df = spark.range(400).selectExpr("sin(id) AS x", "2 * sin(id) AS y")
        >>> def trainer_for(trial):
        ...     rate = trial.suggest_float("lr", 1e-3, 0.3, log=True)
        ...     config = st.TrainingConfig(
        ...         optimizer=partial(torch.optim.SGD, lr=rate),
        ...         loss=torch.nn.MSELoss(),
        ...         features=["x"],
        ...         labels="y",
        ...     )
        ...     stopping = st.EarlyStoppingConfig([st.MaxEpochs(5)])
        ...     return st.EarlyStoppingTrainer(torch.nn.Linear(1, 1), config, stopping)
        >>> list(st.tune(trainer_for, df, 0.2, trials=4).best_params)
        ['lr']
    """
    check_frame("df", df)
    search = Search(trials, sampler, pruner, study, progress)
    if not isinstance(trainer_for, TunableStage):
        wanted = "a function from an optuna.Trial to an st.EarlyStoppingTrainer, or a tabular stage"
        checks.require(callable(trainer_for), "trainer_for", trainer_for, wanted)
        return _run_on_spark(search, trainer_for, df, validation)
    wanted = "left out for a stage, which has validationFraction and validationIndicatorCol"
    checks.require(validation is None, "validation", validation, wanted)
    return run_trials(search, trials_of(trainer_for, df))


@keeping_interrupts()
def run_trials(search: "Search", of_stage: Trials) -> TuningResult:
    search.begin_with(of_stage.first)
    tuned = _run_on_spark(search, of_stage.trainer_for, of_stage.frame, of_stage.validation)
    return replace(tuned, _chosen=of_stage.chosen(tuned.best_trial, tuned.best_result))


def _run_on_spark(
    search: "Search", trainer_for: TrainerFor, df: DataFrame, validation: Validation
) -> TuningResult:
    spark = df.sparkSession
    with starting_python_workers(spark, None):
        return search.run(trainer_for, SparkDataset(df, validation), partial(_is_down, spark))


def _is_down(spark: SparkSession, error: Exception) -> bool:
    """Whether the search was cancelled, or the next trials would meet the same failure."""
    is_refused = isinstance(error, CannotStart) or isinstance(error.__cause__, CannotStart)
    if is_refused or adapters.of(spark).jvm_fault(error) is not None:
        return True
    # A cancel may also meet a job of the user's own, as in a listener.
    return faults.is_cancellation(error.__cause__ or error)


class Diverged(TrainingError):
    """A trial's loss ran away, or none of its scores was finite."""


class _Best(NamedTuple):
    """Greater is better, by `is_complete` and then by `merit`."""

    is_complete: bool
    merit: float
    number: int
    result: EarlyStoppingResult


class Search:
    """The arguments are those of `tune`. Of all the trials' results, it holds only the best."""

    def __init__(
        self,
        trials: int,
        sampler: "optuna.samplers.BaseSampler | None" = None,
        pruner: "optuna.pruners.BasePruner | None" = None,
        study: "optuna.Study | None" = None,
        progress: bool | None = None,
    ) -> None:
        extras.require("optuna", "tune", "tune()")
        checks.whole("trials", trials)
        self._trials = trials
        self._display = TrialDisplay(progress)
        self._owns_study = study is None
        self._study = study_with(sampler, pruner, study)
        with global_generators:
            self._seed = self._study.user_attrs.get(_SEED, torch.initial_seed())
        self._mlflow = MLflowRuns()
        self._best: _Best | None = None
        self._first_error: Exception | None = None
        self._meaning: dict[str, str] = {}
        self._checkpoint_dirs: dict[str, int] = {}

    def begin_with(self, params: dict[str, Any]) -> None:
        """Unless the study has begun."""
        if not self._study.get_trials(deepcopy=False):
            self._study.enqueue_trial(params)

    def run(
        self, trainer_for: TrainerFor, dataset: SparkDataset, is_down: Callable[[Exception], bool]
    ) -> TuningResult:
        """`is_down` says whether a trial's error is the cluster's, which ends the search."""
        self._trainer_for = trainer_for
        self._dataset = SharedDataset(dataset)
        self._is_down = is_down
        state = FAILED
        try:
            self._search()
            self._fit_earlier_best()
            state = COMPLETE
        except KeyboardInterrupt:
            state = INTERRUPTED
            if self._best is None:
                raise
            log.warning("the search was interrupted, and returns its best so far")
        except SparkTrainError as error:
            state = INTERRUPTED if isinstance(error, Cancelled) else state
            error.result = self._best.result if self._best else error.result
            raise
        finally:
            self._dataset.close()
            self._display.close()
            self._mlflow.close(state, self._summary())
        assert self._best is not None
        return TuningResult(
            best_result=self._best.result,
            best_trial=self._study.trials[self._best.number],
            study=self._study,
            reason=Reason.CONDITION if state == COMPLETE else Reason.INTERRUPTED,
        )

    def _search(self) -> None:
        self._study.set_user_attr(_SEED, self._seed)
        done = finished_trials(self._study)
        if done:
            log.info("the study has finished %d of %d trials", done, self._trials)
        if done and (stored := self._study.user_attrs.get(_FIRST_LOAD)):
            number, *layout = stored
            _, spec = prepare(self._trainer(self._study.trials[number]), self._dataset)
            self._dataset.first = (spec.plan, FirstLoad(*layout))
        self._display.open(min(done, self._trials), self._trials)
        # Not `ask` and `tell`: only here can a grid end the study, and a storage have heartbeats.
        with without_optunas_log():
            self._study.optimize(self._objective, n_trials=max(0, self._trials - done))

    def _objective(self, trial: "optuna.Trial") -> float:
        """Raises outside `_run_trial`, because Optuna's reference to a traceback outlives it."""
        import optuna

        state, score = self._run_trial(trial)
        if state == FAILED:
            gc.collect()  # Its error's frames hold the model.
        if score is None:
            raise optuna.TrialPruned
        return score

    def _run_trial(self, trial: "optuna.Trial") -> tuple[str, float | None]:
        """The trial's state, and what Optuna hears: its best score, NaN, or None to prune it."""
        import optuna

        self._display.begin_trial(trial.number)
        is_first_load = self._dataset.first is None
        trainer = None
        state = INTERRUPTED
        score = None
        try:
            trainer = self._trainer(trial)
            state = self._fit(trainer, trial)
            score = trainer.result.best_score if trainer.result and state == COMPLETE else None
        except optuna.TrialPruned:
            state = PRUNED
        except RowsChanged:
            trainer = None  # Its scores do not compare with the others'.
            raise
        except Exception as error:
            if isinstance(error, Conflict | Cancelled) or self._is_down(error):
                raise
            state = FAILED
            self._note_failure(trial, error)
            # Samplers learn to avoid pruned trials, but return to where trials failed. Until one
            # has a score, though, an error says little about the settings.
            if not isinstance(error, Diverged) and _MEANING not in self._study.user_attrs:
                score = math.nan
        finally:
            self._mlflow.end_trial(state)
            result = trainer.result if trainer else None
            if result is not None:
                trial.set_user_attr(EPOCHS, result.total_epochs)
            if result is not None and state != FAILED:
                self._keep_if_best(result, trial.number, state == COMPLETE)
            if is_first_load and self._dataset.first is not None:
                self._study.set_user_attr(_FIRST_LOAD, [trial.number, *self._dataset.first[1]])
            if state == INTERRUPTED:
                trial.set_user_attr(INTERRUPTED, True)
                if trainer is not None:
                    queue_again(self._study, trial.number)
        best = self._best.result.best_score if self._best else None
        self._display.end_trial(trial.number, _outcome(state, result), trial.params, best)
        return state, score

    def _trainer(self, trial: "optuna.trial.BaseTrial") -> EarlyStoppingTrainer:
        # So that a trial's modules begin with the same weights whenever it is built.
        with seeded_torch(self._seed):
            trainer = self._trainer_for(trial)
        if not isinstance(trainer, EarlyStoppingTrainer):
            raise Conflict(
                f"trainer_for returned a {type(trainer).__name__}. Return an "
                "st.EarlyStoppingTrainer, and leave its fit to tune."
            )
        trainer.result = None
        self._check_score(trainer, trial.number)
        if (directory := fit_config_of(trainer).checkpoint_dir) is not None:
            other = self._checkpoint_dirs.setdefault(str(directory), trial.number)
            if other != trial.number:
                raise Conflict(
                    f"the trials {other} and {trial.number} have the same checkpoint_dir. Put "
                    "trial.number in its name."
                )
        return trainer

    def _check_score(self, trainer: EarlyStoppingTrainer, number: int) -> None:
        import optuna

        is_pruned = not isinstance(self._study.pruner, optuna.pruners.NopPruner)
        given = fit_config_of(trainer)
        # A model that is given as a function is not built yet, so no loss refers to it.
        model = getattr(given, "model", torch.nn.Module())
        self._meaning = meaning_of_score(model, given.config, given.stopping, is_pruned)
        earlier = self._study.user_attrs.get(_MEANING, {})
        check_same_meaning(earlier, self._meaning, number)
        direction = direction_of(given.config, given.stopping)
        if self._owns_study and not earlier:
            private_apis.set_study_direction(self._study, direction)
        if self._study.direction.name.lower() != direction:
            raise Conflict(
                f"the trials are to {direction} their score, but the study's direction is the "
                f"opposite. Create it with direction={direction!r}."
            )

    def _fit(self, trainer: EarlyStoppingTrainer, trial: "optuna.trial.BaseTrial") -> str:
        """The trial's state. One that diverges raises."""
        self._mlflow.begin_trial(
            fit_config_of(trainer).driver_listeners, trial.number, trial.params
        )
        pruning = Pruning(trial)
        result = fit_on(trainer, self._dataset, [pruning, self._display])
        if isinstance(result.condition, InvalidLoss | MaxLoss) or result.best_score is None:
            error = Diverged(
                f"trial {trial.number} diverged: round {result.history[-1].round} had a loss of "
                f"{result.history[-1].loss:.4g} and a score of {result.history[-1].score}. Lower "
                "the learning rate, set clip_norm=, or scale the features."
            )
            error.result = result
            raise error
        return PRUNED if pruning.has_pruned and result.reason == Reason.LISTENER else COMPLETE

    def _note_failure(self, trial: "optuna.Trial", error: Exception) -> None:
        headline = f"{type(error).__name__}: {error}".partition("\n")[0]
        trial.set_user_attr(ERROR, headline[:1000])
        log.warning("trial %d failed, and the search goes on: %s", trial.number, headline)
        if self._best is None:
            self._first_error = self._first_error or error

    def _merit(self, score: float) -> float:
        return score if self._study.direction.name == "MAXIMIZE" else -score

    def _keep_if_best(self, result: EarlyStoppingResult, number: int, is_complete: bool) -> None:
        if result.best_score is not None:
            # Only from a trial with a score, so that a misspelt setting can still be corrected.
            if _MEANING not in self._study.user_attrs:
                self._study.set_user_attr(_MEANING, self._meaning)
            found = _Best(is_complete, self._merit(result.best_score), number, result)
            if self._best is None or found[:2] > self._best[:2]:
                self._best = found
                self._first_error = None

    def _fit_earlier_best(self) -> None:
        """A study stores no weights. But fits are repeatable, so its best trial can run again."""
        if not any(trial.state.name == "COMPLETE" for trial in self._study.trials):
            if self._best is not None:
                return
            raise self._first_error or ConfigError(
                "the study has no complete trial. Raise trials=, or prune less."
            )
        trial = self._study.best_trial
        assert trial.value is not None
        if self._best is not None and self._best[:2] >= (True, self._merit(trial.value)):
            return
        log.info("trial %d was the best, and is fitted again for its model", trial.number)
        trainer = self._trainer(trial)
        state = FAILED
        try:
            self._fit(trainer, trial)
            state = COMPLETE
        finally:
            self._mlflow.end_trial(state)
        result = trainer.result
        assert result is not None and result.best_score is not None
        if not math.isclose(result.best_score, trial.value, rel_tol=1e-4):
            log.warning(
                "trial %d scored %.5g this time, but %.5g in the study. To keep the model itself, "
                "give each trial a checkpoint_dir.",
                *(trial.number, result.best_score, trial.value),
            )
        self._keep_if_best(result, trial.number, is_complete=True)

    def _summary(self) -> dict[str, object]:
        if self._best is None:
            return {}
        number = self._best.number
        return {
            "sparktrain.best_trial": number,
            "sparktrain.best_score": self._best.result.best_score,
            "sparktrain.best_params": in_words(self._study.trials[number].params),
        }


def _outcome(state: str, result: EarlyStoppingResult | None) -> str:
    if result is None or result.best_score is None or state == FAILED:
        return state
    score = f"{score_label(result.run)} {result.best_score:.4g}"
    return f"{state} after {result.total_epochs} epoch(s): {score}"
