"""What, beside a table's schema, fixes the function that a network's weights stand for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Architecture:
    """The fields are stored keys. Each default is what a model without that key has.

    Attributes:
        objective: A key of `OBJECTIVES`. A label with classes has "log_loss", whatever this says.
        huber_delta: In the label's unit. None follows the label's spread.
        monotone: 1 or -1, by the name of a feature.
        calendar: Whether a date is read by the calendar, or by cycles of one length and by an
            embedding of each day.
        calibration: A factor for the log-probabilities, and a shift for the last class's.
    """

    hidden_layers: Sequence[int]
    embedding_size: int
    members: int
    dropout: float
    objective: str = "squared_error"
    tweedie_power: float = 1.5
    huber_delta: float | None = None
    quantiles: Sequence[float] = ()
    monotone: Mapping[str, int] = field(default_factory=dict)
    calendar: bool = False
    calibration: Sequence[float] = (1.0, 0.0)
