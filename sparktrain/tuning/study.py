"""Making an Optuna study ready for a search, whether it is new or goes on."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.tuning.result import FAILED, INTERRUPTED, state_of

if TYPE_CHECKING:
    import optuna

_ADVICE = {
    "score": "Give all trials the same score.",
    "loss": "Keep it the same, or score by a metric such as 'accuracy' or 'mae'.",
    "loss_weights": "Keep them the same, or score one output, as in score='head/loss'.",
    "interval between scores": "Keep it the same, or pass pruner=optuna.pruners.NopPruner().",
}


class Conflict(ConfigError):
    """Trials do not fit together, or with the study. It ends the search."""


def check_same_meaning(earlier: Mapping[str, str], ours: Mapping[str, str], number: int) -> None:
    for name, digest in ours.items():
        if earlier.get(name, digest) != digest:
            raise Conflict(
                f"trial {number} differs from the study's earlier trials in its {name}, so their "
                f"scores do not compare. {_ADVICE.get(name, 'Keep that the same in one study.')}"
            )


def study_with(
    sampler: "optuna.samplers.BaseSampler | None",
    pruner: "optuna.pruners.BasePruner | None",
    study: "optuna.Study | None",
) -> "optuna.Study":
    import optuna

    for name, value, kind in (
        ("sampler", sampler, optuna.samplers.BaseSampler),
        ("pruner", pruner, optuna.pruners.BasePruner),
        ("study", study, optuna.Study),
    ):
        checks.require(value is None or isinstance(value, kind), name, value, f"an Optuna {name}")
    if study is None:
        usual = optuna.pruners.MedianPruner(n_startup_trials=3)  # Chosen by benchmarks/pruners.py.
        with without_optunas_log():
            study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=usual)
    checks.require(len(study.directions) == 1, "study", study.directions, "one of one direction")
    study.sampler = sampler or study.sampler
    study.pruner = pruner or study.pruner
    if any(trial.state.name != "WAITING" for trial in study.get_trials(deepcopy=False)):
        # A seeded sampler in a new process would draw the earlier trials' settings again.
        study.sampler.reseed_rng()
    return study


def finished_trials(study: "optuna.Study") -> int:
    """Trials that all failed, as for a misspelt column, must not use up the corrected search."""
    trials = study.get_trials(deepcopy=False)
    states = [state_of(trial) for trial in trials if trial.state.is_finished()]
    finished = [state for state in states if state != INTERRUPTED]
    return 0 if set(finished) == {FAILED} else len(finished)


def queue_again(study: "optuna.Study", number: int) -> None:
    """`enqueue_trial` would drop the sampler's attributes, such as the trial's place in a grid."""
    import optuna

    trial = study.trials[number]
    waiting = optuna.create_trial(
        state=optuna.trial.TrialState.WAITING,
        params=trial.params,
        distributions=trial.distributions,
        system_attrs=trial.system_attrs,
    )
    study.add_trial(waiting)


@contextmanager
def without_optunas_log() -> Iterator[None]:
    """Of trials, which we report ourselves. Samplers' warnings still show."""
    loggers = [logging.getLogger(name) for name in ("optuna.study", "optuna.storages._in_memory")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
