"""Holding rows out by their values alone, so that the same ones are held out on any cluster."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core.errors import DataError
from sparktrain.data.hashing import chained, field_hashes, mixed
from sparktrain.data.schema import is_list

TRAINING, VALIDATION, TEST, UNLABELLED = range(4)

_VALIDATION_SHARE = 0.15
_MOST_VALIDATION_ROWS = 200_000
# Up to here, a draw for each row would miss the shares of rare classes by too much.
_MOST_RANKED_ROWS = 100_000
# With more copies than this, a draw for each distinct row would put too many on one side.
_LEAST_DISTINCT_SHARE = 0.85
# Copies are observations, not duplicates, if more of them than this disagree on their labels.
_TOLERATED_CONFLICTS = 0.1
# Copies that would be more than this part of the smallest side are spread over all sides.
_LARGEST_PART = 0.2
_SAMPLED_KEYS = 2**16


@dataclass(frozen=True)
class Holdout:
    """The rows that do not train. Give at most one of `flag`, `time` and `group`.

    Attributes:
        validation: A share of the rows. None is the default for the table's size.
        flag: A boolean column, true for validation rows.
        time: A column whose latest rows are held out.
        group: A column whose values are held out whole.
    """

    validation: float | None = None
    test: float = 0.0
    seed: int = 0
    flag: str | None = None
    time: str | None = None
    group: str | None = None

    @property
    def is_drawn(self) -> bool:
        return self.flag is None and (self.validation != 0 or self.test > 0)

    def validation_share(self, rows: int) -> float:
        usual = min(_VALIDATION_SHARE, _MOST_VALIDATION_ROWS / max(rows, 1))
        return usual if self.validation is None else self.validation


class Hashes(NamedTuple):
    """For each row: of its features, of its labels, and of all that training reads."""

    inputs: np.ndarray
    answers: np.ndarray
    rows: np.ndarray

    def of(self, chosen: np.ndarray) -> "Hashes":
        return Hashes(*(hashes[chosen] for hashes in self))


def hashed(column: pa.Array | pa.ChunkedArray, is_id: bool = False) -> np.ndarray:
    """A double's last digits may differ between two reads of a sum, so only an id keeps them."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if values.type in (pa.string(), pa.large_string()):
        coded = pc.dictionary_encode(values, "encode")
        return field_hashes([coded.dictionary])[coded.indices.to_numpy()]
    coarse = values.type if is_id else _with_floats(values.type)
    return field_hashes([values if coarse == values.type else values.cast(coarse)])


def _with_floats(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_floats(field.type)) for field in kind])
    if is_list(kind) and (element := _with_floats(kind.value_type)) != kind.value_type:
        return pa.list_(element)
    return pa.float32() if kind == pa.float64() else kind


def joined(hashes: Iterable[np.ndarray], rows: int, seed: int) -> np.ndarray:
    salt = np.full(rows, seed % 2**64, np.uint64)
    return mixed(chained(hashes, rows) ^ mixed(salt))


def uniform(hashes: np.ndarray) -> np.ndarray:
    """From 0 to 1."""
    return (mixed(hashes) >> np.uint64(11)) / 2**53


class Census:
    """What a split must know of all labelled rows. Its parts merge in any order.

    It keeps the rows with the lowest hashes, which are a sample of the distinct ones.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._keys = np.empty(0, np.uint64)
        self._counts: np.ndarray = np.empty(0)
        self._places = np.empty(0)
        self._ranges: dict[str, tuple[int, int]] = {}

    def add(self, keys: np.ndarray, places: np.ndarray) -> None:
        """`places` order the rows for a split by time or by group."""
        self.rows += len(keys)
        self._keep(keys, np.ones(len(keys)), places)

    def add_column(self, name: str, low: int, high: int) -> None:
        """With the lowest and the highest of some cells' hashes."""
        before = self._ranges.get(name, (low, high))
        self._ranges[name] = (min(low, before[0]), max(high, before[1]))

    def merge(self, other: Self) -> Self:
        self.rows += other.rows
        self._keep(other._keys, other._counts, other._places)
        for name, bounds in other._ranges.items():
            self.add_column(name, *bounds)
        return self

    def _keep(self, keys: np.ndarray, counts: np.ndarray, places: np.ndarray) -> None:
        is_low = keys <= self._keys[-1] if self._is_full else slice(None)
        keys = np.concatenate([self._keys, keys[is_low]])
        keys, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        counts = np.bincount(inverse, np.concatenate([self._counts, counts[is_low]]))
        places = np.concatenate([self._places, places[is_low]])[first]
        lowest = slice(_SAMPLED_KEYS)
        self._keys, self._counts, self._places = keys[lowest], counts[lowest], places[lowest]

    @property
    def _is_full(self) -> bool:
        return len(self._keys) == _SAMPLED_KEYS

    @property
    def constants(self) -> set[str]:
        return {name for name, (low, high) in self._ranges.items() if low == high}

    @property
    def needs_ranking(self) -> bool:
        """Whether each row's own hash would draw the sides too unevenly."""
        distinct = len(self._keys) * (2**64 / int(self._keys[-1]) if self._is_full else 1)
        return self.rows <= _MOST_RANKED_ROWS or distinct < _LEAST_DISTINCT_SHARE * self.rows

    def cuts(self, name: str, validation: float, test: float) -> tuple[float, float]:
        """The last place that trains and the last that validates. Each side gets at least one."""
        places, inverse = np.unique(self._places, return_inverse=True)
        if len(places) < (wanted := 3 if test else 2):
            raise DataError(
                f"the column {name!r} has {len(places)} distinct value(s), but {wanted} are needed "
                "to split by it. Choose another column."
            )
        shares = np.bincount(inverse, self._counts).cumsum() / self._counts.sum()
        first, second = (int(np.abs(shares - 1 + x).argmin()) for x in (validation + test, test))
        first = min(first, len(places) - wanted)
        second = min(max(second, first + 1), len(places) - 2)
        return float(places[first]), float(places[second]) if test else math.inf


def ranked_draws(hashes: Hashes, by_class: bool, smallest_side: float, seed: int) -> np.ndarray:
    """From 0 to 1, evenly within each class. The rows must include all copies of each other.

    Duplicates share a draw. Other copies, such as those that also occur with other labels, are
    spread evenly. `smallest_side` is in rows.

    Rows are ranked by the draws that an unranked table takes as they are, so that a table which
    grows keeps its sides, and a warm start validates on rows that it has not trained on.
    """
    count = len(hashes.rows)
    order = np.lexsort((hashes.rows, hashes.answers, hashes.inputs))
    inputs, answers, _ = hashes.of(order)
    first, size = _runs(inputs)
    conflicts = answers[first] != answers[first + size - 1]
    are_noisy = conflicts.sum() > _TOLERATED_CONFLICTS * (size > 1).sum()
    together = ~(conflicts | are_noisy | (size > _LARGEST_PART * smallest_side))
    unweighted = joined([inputs, answers], count, seed)
    first_copy, copies = _runs(unweighted)
    own = uniform(unweighted)
    draws = np.where(together, own, (np.arange(count) - first_copy + own) / copies)

    strata = answers if by_class else np.zeros_like(answers)
    ranking = np.lexsort((draws, strata))
    strata = strata[ranking]
    start, members = _runs(strata)
    tied, ties = _runs(draws[ranking])
    # A class of a few rows has its chance of each side too.
    ranked = np.empty(count)
    ranked[order[ranking]] = (tied - start + ties * uniform(strata ^ inputs.min())) / members
    return ranked


def _runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each value, where its run of equal ones starts, and the run's length."""
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    lengths = np.diff(starts, append=len(values))
    return starts.repeat(lengths), lengths.repeat(lengths)
