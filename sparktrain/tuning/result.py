"""What a search returns."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sparktrain.core import extras
from sparktrain.core.records import Reason
from sparktrain.driver.result import EarlyStoppingResult, as_html, as_lines, score_label
from sparktrain.tuning.stages import Chosen

if TYPE_CHECKING:
    import optuna
    import pandas
    from matplotlib.figure import Figure

# The user attributes that a search sets on its trials.
EPOCHS = "epochs"
ERROR = "error"
INTERRUPTED = "interrupted"

COMPLETE = "complete"
PRUNED = "pruned"
FAILED = "failed"
_STATES = {"COMPLETE": COMPLETE, "PRUNED": PRUNED, "FAIL": FAILED, "RUNNING": "unfinished"}


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class TuningResult:
    """The outcome of `tune`.

    Attributes:
        best_result: The fit of the complete trial with the best score. If none is complete, that
            of the pruned or interrupted one with the best score.
        best_trial: That trial, as the study has it.
        study: All trials, with each score under its number, from 1.
        reason: `INTERRUPTED` after Ctrl-C, and otherwise `CONDITION`.
    """

    best_result: EarlyStoppingResult
    best_trial: "optuna.trial.FrozenTrial"
    study: "optuna.Study"
    reason: Reason
    _chosen: Chosen | None = None

    @property
    def best_params(self) -> dict[str, Any]:
        """The best trial's. Of a stage, its Params, for `setParams`."""
        return self._chosen.params if self._chosen else self.best_trial.params

    @property
    def best_model(self) -> Any:
        """That of `best_result`. Of a stage, its fitted model."""
        return self._chosen.model if self._chosen else self.best_result.best_model

    def to_pandas(self) -> "pandas.DataFrame":
        """One row for each trial: its state, best score, epochs, seconds, error and parameters."""
        import pandas

        best_of = max if self.study.direction.name == "MAXIMIZE" else min
        rows = [
            {
                "trial": trial.number,
                "state": state_of(trial),
                "best_score": best_of(filter(math.isfinite, _curve(trial)), default=math.nan),
                "epochs": trial.user_attrs.get(EPOCHS, 0),
                "seconds": trial.duration.total_seconds() if trial.duration else math.nan,
                "error": trial.user_attrs.get(ERROR),
                **{f"params_{name}": value for name, value in trial.params.items()},
            }
            for trial in self._trials()
        ]
        return pandas.DataFrame(rows).set_index("trial")

    def plot(self) -> "Figure":
        """A matplotlib figure: every trial's scores, and each trial's best."""
        extras.require("matplotlib", "plot", "plot()")
        from sparktrain.tuning.plot import figure_of

        curves = {trial.number: _curve(trial) for trial in self._trials()}
        label = score_label(self.best_result.run)
        return figure_of(self.to_pandas(), curves, self.best_trial.number, label)

    def __repr__(self) -> str:
        return as_lines(type(self).__name__, self._facts())

    def _repr_html_(self) -> str:
        return as_html(type(self).__name__, self._facts())

    def _trials(self) -> "list[optuna.trial.FrozenTrial]":
        return [t for t in self.study.get_trials(deepcopy=False) if t.state.name in _STATES]

    def _facts(self) -> dict[str, str]:
        states = Counter(map(state_of, self._trials()))
        score = f"{score_label(self.best_result.run)} {self.best_result.best_score:.5g}"
        return {
            "best": f"{score}, in trial {self.best_trial.number}",
            "parameters": in_words(self.best_params),
            "trials": ", ".join(f"{count} {state}" for state, count in states.items()),
        }


def state_of(trial: "optuna.trial.FrozenTrial") -> str:
    if INTERRUPTED in trial.user_attrs:
        return INTERRUPTED
    return FAILED if ERROR in trial.user_attrs else _STATES[trial.state.name]


def in_words(params: Mapping[str, object]) -> str:
    shown = {name: f"{x:.4g}" if isinstance(x, float) else repr(x) for name, x in params.items()}
    return ", ".join(f"{name}={value}" for name, value in shown.items()) or "no parameters"


def _curve(trial: "optuna.trial.FrozenTrial") -> list[float]:
    return [score for _, score in sorted(trial.intermediate_values.items())]
