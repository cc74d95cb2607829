"""All that a fit needs to go on. A checkpoint stores this."""

from dataclasses import dataclass, field, replace

from sparktrain.data.summary import TableSummary
from sparktrain.records import Score
from sparktrain.stopping.history import History
from sparktrain.updates.replica import Snapshot, Tensors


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
    """`layout` holds what fixes an epoch's batches: batch size, window, and each worker's rows."""

    counters: Counters = field(default_factory=Counters)
    history: History = field(default_factory=History)
    snapshot: Snapshot = field(default_factory=Snapshot)
    best: Score | None = None
    best_weights: Tensors = field(default_factory=dict)
    score_name: str = ""
    strategy: str = ""
    layout: list[int] = field(default_factory=list)
    training: TableSummary = field(default_factory=TableSummary)
    validation: TableSummary = field(default_factory=TableSummary)
    worker_timings: list[dict[str, float]] = field(default_factory=list)

    def copy(self) -> "FitState":
        """Tensors are shared, because nothing writes into them."""
        return replace(
            self,
            counters=replace(self.counters),
            history=History(self.history),
            worker_timings=[dict(timings) for timings in self.worker_timings],
        )

    @property
    def scores(self) -> list[Score]:
        return [Score(p.epoch, p.round, p.score) for p in self.history if p.score is not None]

    def forget_scores(self) -> None:
        self.history = History(replace(p, score=None, best_score=None) for p in self.history)
        self.best, self.best_weights = None, {}
