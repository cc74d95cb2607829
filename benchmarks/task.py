"""What a contender is given, and what it hands back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

Metric = Literal["accuracy", "auc"]


class Feature(NamedTuple):
    """The columns behind one argument of ``forward``."""

    columns: tuple[str, ...]
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True, kw_only=True)
class Task:
    """One training problem. Every contender starts from these weights and uses Adam."""

    model: nn.Module
    data: Path  # holds train/, validation/ and test/, each a directory of Parquet files
    features: dict[str, Feature]  # by the name of the argument, in the order of the arguments
    label: str
    loss: nn.Module
    metric: Metric
    target: float  # the validation score that "time to target" waits for
    epochs: int
    batch_size: int  # per worker
    learning_rate: float
    seed: int


class Epoch(NamedTuple):
    """The state at the end of an epoch, validation included."""

    elapsed: float
    rows: int
    score: float


@dataclass(frozen=True, kw_only=True)
class Fit:
    """One contender's run. It gives its best weights or, failing that, its own test score."""

    seconds: float
    epochs: list[Epoch]
    weights: dict[str, Tensor] = field(default_factory=dict)
    test_score: float | None = None
    bytes_exchanged: int | None = None  # per worker
    local_steps: int | None = None
    remark: str = ""  # what a reader needs to know to judge the figures

    @property
    def rows_per_second(self) -> float | None:
        """The rate after the first epoch, which bears the costs of starting."""
        if len(self.epochs) < 2:
            return None
        first, last = self.epochs[0], self.epochs[-1]
        return (last.rows - first.rows) / (last.elapsed - first.elapsed)

    def seconds_to(self, target: float) -> float | None:
        return next((epoch.elapsed for epoch in self.epochs if epoch.score >= target), None)
