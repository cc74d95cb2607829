"""Holding out a fraction of the rows, so that no row's side depends on where a scan finds it."""

import math
from dataclasses import KW_ONLY, dataclass
from enum import StrEnum
from typing import Literal

import numpy as np

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.data.hashing import mixed

# A table this small is ranked: it would often miss its fraction under `Method.HASH`.
_SMALL_BYTES = 2**19
# Up to here, one task can rank all of a table's rows in about a second.
_MOST_RANKED_ROWS = 100_000
_TOLERATED_DEVIATION = 0.1
_TOLERATED_REPEATS = 0.05

# Among a piece's arrays, the draws by which Spark ranked its rows. No column has this key.
DRAWS = ()


class Method(StrEnum):
    """How a fraction is drawn. Checkpoints store these values."""

    HASH = "hash"
    """Workers compare each row's hash with the fraction. It is free, but equal rows go together."""

    COPIES = "copies"
    """Spark numbers the copies of each row, and holds out that fraction of them."""

    EXACT = "exact"
    """As `COPIES`, and one task then ranks all rows, so that the share is exact."""

    GROUPED = "grouped"
    """As `COPIES`, but copies that look like duplicates stay together."""

    RANKED = "ranked"
    """As `GROUPED`, and one task then ranks all rows. Without copies it is `EXACT`."""

    KEY = "key"
    """Rows validate if their time, or the hash of their group, is above a cut."""

    POSITION = "position"
    """By position in the scan. Only for runs that began with checkpoints of format 1."""


@dataclass(frozen=True, repr=False)
class Split:
    """Which rows of a DataFrame validate. Give at most one of `group`, `time` and `copies`.

    A split by group or time costs one more Spark job.

    Args:
        fraction: The share of the rows to hold out, as nearly as whole groups or times allow.
        group: A column, such as a user's id. Random groups are held out whole.
        time: A column of dates, timestamps or numbers. The latest rows are held out, and no
            instant is on both sides.
        copies: "together" keeps rows with equal features on one side. "apart" holds out the
            fraction of each row's copies. By default copies stay together, unless equal features
            also occur with other labels, or one row's copies would fill over a fifth of a side.

    Example:
        >>> df = spark.range(400).selectExpr("id % 20 AS user", "sin(id) AS x", "2 * sin(id) AS y")
        >>> config = st.TrainingConfig(
        ...     optimizer=torch.optim.Adam, loss=torch.nn.MSELoss(), features=["x"], labels="y"
        ... )
        >>> stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)])
        >>> trainer = st.EarlyStoppingTrainer(torch.nn.Linear(1, 1), config, stopping)
        >>> trainer.fit(df, st.Split(0.1, group="user")).run.validation_rows
        40
    """

    fraction: float
    _: KW_ONLY
    group: str | None = None
    time: str | None = None
    copies: Literal["together", "apart"] | None = None

    def __post_init__(self) -> None:
        usable = checks.is_finite(self.fraction) and 0 < self.fraction < 1
        checks.require(usable, "fraction", self.fraction, "a number between 0 and 1")
        object.__setattr__(self, "fraction", float(self.fraction))
        for name, column in (("group", self.group), ("time", self.time)):
            is_name = column is None or (isinstance(column, str) and column)
            checks.require(is_name, name, column, "a column's name")
        checks.one_of("copies", self.copies, (None, "together", "apart"))
        if sum(map(bool, (self.group, self.time, self.copies))) > 1:
            raise ConfigError(f"{self} takes only one of group, time and copies. Drop the others.")

    def __repr__(self) -> str:
        given = (f"{name}={v!r}" for name, v in vars(self).items() if v and name != "fraction")
        return f"Split({', '.join([repr(self.fraction), *given])})"


def key_column(split: Split) -> str | None:
    return split.group or split.time


def methods_of(split: Split) -> tuple[Method, ...]:
    """Those that can draw it. A small table begins with the first, and another with the last."""
    if key_column(split) or split.copies == "together":
        return (Method.KEY,)
    if split.copies == "apart":
        return (Method.EXACT, Method.COPIES)
    return (Method.RANKED, *(m for m in Method if m != Method.KEY), Method.HASH)


def is_small(size: int, rows: int = 0) -> bool:
    return size <= _SMALL_BYTES and rows <= _MOST_RANKED_ROWS


def first_method(split: Split, is_small: bool) -> Method:
    return methods_of(split)[0 if is_small else -1]


@dataclass
class Draw:
    """How a `Split` falls on a table. A fit may change `method` and `cut` before a load.

    Attributes:
        columns: A digest of the columns that are hashed, and of how they are read.
        cut: Under `KEY` the last key that trains. Under a ranking, once it is known, the last
            draw that validates. With it, a row keeps its side in a table that has grown.
        is_guess: Whether `method` rests on Spark's estimate of the size, and not on the rows.
    """

    split: Split
    method: Method
    seed: int = 0
    columns: str = ""
    cut: float | None = None
    is_guess: bool = False

    def better_method(self, rows: int, held_out: int, repeated_share: float) -> Method | None:
        """What to load the rows again with, if this outcome is not good enough."""
        if self.method not in (Method.HASH, Method.COPIES) or not rows:
            return None
        fraction = self.split.fraction
        wanted = rows * fraction
        miss = abs(held_out - wanted)
        is_off = miss > _TOLERATED_DEVIATION * min(wanted, rows - wanted)
        if self.method == Method.COPIES:
            return Method.EXACT if is_off and rows <= _MOST_RANKED_ROWS else None
        is_repetitive = repeated_share > _TOLERATED_REPEATS
        if rows <= _MOST_RANKED_ROWS:
            return Method.RANKED if is_off or is_repetitive else None
        beyond_chance = miss > 5 * math.sqrt(wanted * (1 - fraction))
        return Method.GROUPED if is_repetitive or (is_off and beyond_chance) else None


def is_held_out(row_hashes: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """The sides under `Method.HASH`."""
    salt = mixed(np.array([int(seed) % 2**64], np.uint64))
    return mixed(row_hashes ^ salt) < np.uint64(int(fraction * 2**64))
