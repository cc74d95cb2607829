"""The plain values that a fit hands to listeners, conditions, schedules and reducers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any, NamedTuple

from torch import Tensor

PHASES = ("data", "compute", "exchange", "waiting", "scoring")


class Signal(Enum):
    """A driver listener's `on_round` or `on_epoch` returns `STOP` to end the fit."""

    STOP = "stop"


STOP = Signal.STOP


class Reason(StrEnum):
    """Why a fit ended."""

    CONDITION = "condition"
    LISTENER = "listener"
    INTERRUPTED = "interrupted"
    ERROR = "error"


@dataclass(frozen=True, eq=False)
class Update:
    """One flat tensor over the trainable parameters, and the weight of the rows behind it."""

    values: Tensor
    weight: float


class Score(NamedTuple):
    """A validation score, and the epoch and round (from 0) after which it was taken."""

    epoch: int
    round: int
    value: float


class Position(NamedTuple):
    """Where a fit stands: its epoch, and the steps taken in all and within that epoch."""

    epoch: int = 0
    iteration: int = 0
    step: int = 0


class StepStats(NamedTuple):
    """One local step of one worker."""

    loss: float
    weight: float
    rows: int
    data_seconds: float
    compute_seconds: float


@dataclass(frozen=True, kw_only=True)
class Run:
    """The shape of a fit, known once its rows are loaded.

    `steps_per_epoch` and `total_steps` count calls of the optimizer, which is what a schedule
    sees. `total_steps` is None without `MaxEpochs`, `MaxSteps` or `MaxRounds`. `rows` are the
    training rows. `first_round` is above 0 when a fit resumes or continues. `settings` are those of
    the configs and the strategy, as text for a tracker.
    """

    workers: int
    engine: str
    strategy: Any
    rows: int
    steps_per_epoch: int
    total_steps: int | None
    rounds_per_epoch: int = 1
    total_rounds: int | None = None
    validation_rows: int = 0
    score_name: str = "loss"
    first_round: int = 0
    settings: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Progress:
    """One finished round.

    `epoch`, `round` and `iteration` (the round's last) count from 0. `examples` are the rows
    used so far, and `elapsed` the seconds since `fit` was called. `loss` is the round's
    training loss; `score` is None unless the round was scored. `timings` holds the mean
    seconds of a worker by phase: data, compute, exchange, waiting and scoring. `records`
    (what workers emitted) and `steps` (each worker's steps) reach listeners but are not kept
    in the history. `metrics` holds the round's mean of each scalar that `forward` or `train_step`
    returned and, if the round was scored, `EarlyStoppingConfig.metrics`. `learning_rates` are
    those of the round's last step, for each parameter group.
    """

    epoch: int = 0
    round: int = 0
    iteration: int = 0
    examples: int = 0
    loss: float = 0.0
    score: float | None = None
    best_score: float | None = None
    epoch_done: bool = False
    elapsed: float = 0.0
    timings: Mapping[str, float] = field(default_factory=dict)
    records: Sequence[Any] = ()
    maximize: bool = False
    steps: Sequence[Sequence[StepStats]] = field(default=(), repr=False)
    metrics: Mapping[str, float] = field(default_factory=dict)
    learning_rates: Sequence[float] = ()
