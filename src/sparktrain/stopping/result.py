"""What a fit returns."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from sparktrain.records import Progress, Reason, Run, Score
from sparktrain.stopping.state import FitState


@dataclass(frozen=True, kw_only=True, eq=False)
class EarlyStoppingResult:
    """The outcome of a fit.

    Attributes:
        best_model: The first model with the best finite score, or else `last_model`.
        last_model: The last finite model. Both are plain modules, on the CPU, in eval mode.
        best_score: None if no score was finite, as are `best_epoch` and `best_round`.
        total_epochs: Finished epochs.
        scores: Every score, in order.
        history: Every round, without its `records`.
        reason: Why the fit ended.
        condition: The object that fired, or None.
        run: The fit's shape; None if it ended before its rows were loaded.
        worker_timings: For each worker, its seconds by phase.
        bytes_exchanged: What all workers together handed to exchanges.
    """

    best_model: nn.Module
    last_model: nn.Module
    best_score: float | None
    best_epoch: int | None
    best_round: int | None
    total_epochs: int
    scores: list[Score]
    history: list[Progress]
    reason: Reason
    condition: Any
    run: Run | None
    worker_timings: list[dict[str, float]]
    bytes_exchanged: int
    _state: FitState = field(repr=False)  # At the last snapshot, for `continue_from`.

    def summary(self) -> str:
        """One sentence: why the fit ended, and its best score."""
        return f"stopped after {self.total_epochs} epochs: {self.condition or self.reason}"
