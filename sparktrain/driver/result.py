"""What a fit returns, and how that is put into words."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from sparktrain.core import extras
from sparktrain.core.checks import name_of
from sparktrain.core.records import PHASES, Progress, Reason, Run, Score
from sparktrain.model.trained import TrainedModel

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

    from sparktrain.driver.state import FitState
    from sparktrain.driver.stopping.conditions import Condition

_COLUMNS = (
    *("epoch", "round", "iteration", "examples", "loss"),
    *("score", "best_score", "epoch_done", "elapsed"),
)
_CAUSES = {
    Reason.LISTENER: "a listener",
    Reason.INTERRUPTED: "an interrupt",
    Reason.ERROR: "an error",
}


class _BuiltOnFirstUse:
    """A dataclass field that is given a `TrainedModel`, and reads as the module that it builds."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, result: object, model: nn.Module | TrainedModel) -> None:
        vars(result)[self._name] = model

    def __get__(self, result: object, owner: type | None = None) -> nn.Module:
        if result is None:
            raise AttributeError(self._name)  # To a dataclass, this means "no default".
        if isinstance(model := vars(result)[self._name], TrainedModel):
            model = vars(result)[self._name] = model.build()
        return model


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class EarlyStoppingResult:
    """The outcome of a fit.

    Attributes:
        best_model: The first model with the best finite score, or else `last_model`.
        last_model: The last finite model. Both are plain modules, on the CPU, in eval mode,
            and are built when they are first read.
        best_score: None if no score was finite, as are `best_epoch` and `best_round`.
        total_epochs: Finished epochs.
        scores: Every score, in order.
        history: Every round, without its `records`.
        reason: Why the fit ended.
        condition: The object that fired, or None.
        run: The fit's shape; None if it ended before its rows were loaded.
        worker_timings: For each worker, its seconds by phase.
        bytes_exchanged: What all workers together handed to exchanges.
        loading_seconds: How long this fit took to start its workers and give them their rows.
        timeline: This fit's seconds by phase, from the call on: "preparing" the model, "planning"
            the read, "waiting" for tasks, "loading" rows, "starting" the workers' models,
            "training" and "closing".
    """

    best_model: _BuiltOnFirstUse = _BuiltOnFirstUse()
    last_model: _BuiltOnFirstUse = _BuiltOnFirstUse()
    best_score: float | None
    best_epoch: int | None
    best_round: int | None
    total_epochs: int
    scores: list[Score]
    history: list[Progress]
    reason: Reason
    condition: "Condition | None"
    run: Run | None
    worker_timings: list[dict[str, float]]
    bytes_exchanged: int
    loading_seconds: float = 0.0
    timeline: dict[str, float] | None = None
    _state: "FitState"  # At the last snapshot, for `continue_from`.
    _best: TrainedModel | None = None
    _last: TrainedModel | None = None
    _review: object = None
    _meaning: Callable[[], dict[str, str]] | None = None  # Of its scores, for `continue_from`.

    @cached_property
    def best_weights(self) -> dict[str, Tensor]:
        """Of the best model, all that training can change, by `state_dict` name. Builds no model.

        Pass it as `weights=` to `predict` or `evaluate`, with the model that the trainer was given.
        """
        best = self._best or TrainedModel(self.best_model, {}, self._state.frozen_names, 0)
        return best.changed_weights()

    @cached_property
    def best_loss_module(self) -> nn.Module | dict[Any, nn.Module] | None:
        """A copy of the loss with the parameters that go with `best_model`; None if it has none.

        For a dict of losses it is a dict of those that are modules.
        """
        return self._best.build_loss() if self._best else None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the models themselves, and so needs no function."""
        models = {
            name: getattr(self, name)
            for name in ("best_weights", "best_model", "last_model", "best_loss_module")
        }
        return vars(self) | models | dict.fromkeys(("_best", "_last", "_meaning"))

    def to_pandas(self) -> "pandas.DataFrame":
        """The history, one row for each round. NaN where a round lacks a score or metric."""
        import pandas

        columns = {name: [getattr(p, name) for p in self.history] for name in _COLUMNS}
        for phase in PHASES:
            columns[f"{phase}_seconds"] = [p.timings[phase] for p in self.history]
        groups = max((len(p.learning_rates) for p in self.history), default=1)
        for group in range(groups):
            rates = [dict(enumerate(p.learning_rates)).get(group, math.nan) for p in self.history]
            columns[f"learning_rate_{group}" if group else "learning_rate"] = rates
        for name in dict.fromkeys(name for p in self.history for name in p.metrics):
            values = [p.metrics.get(name, math.nan) for p in self.history]
            columns[f"metrics.{name}" if name in columns else name] = values
        return pandas.DataFrame(columns).astype({"score": float, "best_score": float})

    def plot(self) -> "Figure":
        """A matplotlib figure of the loss, the score, the workers' time, and what was watched."""
        extras.require("matplotlib", "plot", "plot()")
        from sparktrain.driver.plot import figure_of

        best = next((score for score in self.scores if score.round == self.best_round), None)
        label = score_label(self.run)
        return figure_of(self.history, self.scores, best, label, self.worker_timings)

    def __repr__(self) -> str:
        return as_lines(type(self).__name__, _facts(self))

    def _repr_html_(self) -> str:
        return as_html(type(self).__name__, _facts(self))


def review_of(result: EarlyStoppingResult) -> object:
    """What `FitConfig.review` returned. No part of the user's API."""
    return result._review


def duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:.2f} hr"
    if seconds >= 60:
        return f"{seconds / 60:.2f} min"
    return f"{seconds:.2f} sec" if seconds >= 0.1 else f"{seconds * 1000:.2f} ms"


def score_label(run: Run | None) -> str:
    """The score's name, told apart from a round's training loss."""
    if run is None or run.score_name != "loss":
        return run.score_name if run else "score"
    return "validation loss" if run.validation_rows else "mean training loss"


def _facts(result: EarlyStoppingResult) -> dict[str, str]:
    found = {"stopped by": _cause(result), "best": _best(result), "trained": _length(result)}
    if (run := result.run) is not None:
        found["rows"] = f"{run.rows:,} training, {run.validation_rows:,} validation"
        found["rows"] += f", loaded in {duration(result.loading_seconds)}"
        found["workers"] = f"{run.workers}, on the {run.engine} engine"
        found["strategy"] = str(run.strategy)
    if result.timeline:
        found["seconds"] = ", ".join(f"{name} {s:.1f}" for name, s in result.timeline.items())
    return found


def sentence(result: EarlyStoppingResult) -> str:
    return f"stopped by {_cause(result)} after {_length(result)}; best: {_best(result)}"


def as_lines(title: str, rows: dict[str, str]) -> str:
    return "\n".join([title, *(f"  {name:<12}{value}" for name, value in rows.items())])


def as_html(title: str, rows: dict[str, str]) -> str:
    left = 'style="text-align: left"'
    body = "".join(
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(value)}</td></tr>"
        for name, value in rows.items()
    )
    # The classes stop MathJax from reading a user's dollar signs as formulas.
    opening = '<table class="tex2jax_ignore mathjax_ignore">'
    return f'{opening}<tr><th colspan="2" {left}>{escape(title)}</th></tr>{body}</table>'


def _cause(result: EarlyStoppingResult) -> str:
    return _CAUSES.get(result.reason) or name_of(result.condition)


def _best(result: EarlyStoppingResult) -> str:
    if result.best_score is None:
        return "no finite score"
    when = f"epoch {result.best_epoch}, round {result.best_round}"
    return f"{score_label(result.run)} {result.best_score:.5g} at {when}"


def _length(result: EarlyStoppingResult) -> str:
    counts = {"epoch": result.total_epochs, "round": len(result.history)}
    counted = ", ".join(f"{n:,} {unit}{'' if n == 1 else 's'}" for unit, n in counts.items())
    return f"{counted}, {duration(result.history[-1].elapsed)}" if result.history else counted
