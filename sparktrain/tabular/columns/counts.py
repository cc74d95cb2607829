"""A column's values with their rows and labels, in a bounded size and whatever the rows' order.

Each row has a level, which is k or more for one row in 2**k, by its hash. While a column has too
many values, the lowest level that is counted rises. Where it ends depends on the rows alone, so
parts merge in any order. A column with few values is counted exactly.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.hashing import mixed
from sparktrain.tabular.columns.cells import distinct
from sparktrain.tabular.columns.formats import holds

_LEVELS = 64
_BYTES_A_VALUE = 128
_FEWEST_BYTES = 2**18
_FEWEST_ROWS = 64


def levels_of(keys: np.ndarray) -> np.ndarray:
    # Mixed twice, since the split may be drawn from the same keys.
    draws = mixed(mixed(np.asarray(keys).astype(np.uint64)) ^ np.uint64(_LEVELS)) >> np.uint64(11)
    return (53 - np.frexp(draws.astype(np.float64))[1]).astype(np.int8)


class Moments(NamedTuple):
    """For each group its rows, the mean of a number, and the sum of its squared deviations."""

    rows: np.ndarray
    means: np.ndarray
    squares: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Moments":
        return cls(np.ones(len(numbers)), numbers, np.zeros(len(numbers)))

    def take(self, chosen: np.ndarray) -> "Moments":
        return Moments(*(part[chosen] for part in self))

    def beside(self, *others: "Moments") -> "Moments":
        return Moments(*map(np.concatenate, zip(self, *others, strict=True)))

    @np.errstate(over="ignore", invalid="ignore")
    def pooled(self, groups: np.ndarray) -> "Moments":
        groups = groups.astype(np.intp)
        rows = np.bincount(groups, self.rows)
        means = np.bincount(groups, self.rows * self.means) / rows.clip(min=1)
        squares = self.squares + self.rows * (self.means - means[groups]) ** 2
        return Moments(rows, means, np.bincount(groups, squares))


@dataclass(frozen=True)
class Sample:
    """Distinct values with the labels of their counted rows. They are in order, but for raw text.

    Attributes:
        scale: The training rows that each counted row stands for.
    """

    values: pa.Array
    labels: Moments
    scale: int

    @property
    def rows(self) -> np.ndarray:
        return self.labels.rows

    def read_as(self, values: pa.Array | np.ndarray, sources: np.ndarray | None = None) -> "Sample":
        """With these in place of the values at `sources`, or of all. Null and NaN are left out."""
        values = pa.array(values, from_pandas=True) if isinstance(values, np.ndarray) else values
        labels = self.labels if sources is None else self.labels.take(sources)
        found, places = distinct(values.drop_null())
        order = pc.sort_indices(found).to_numpy()
        labels = labels.take(holds(values.is_valid())).pooled(places)
        return Sample(found.take(order), labels.take(order), self.scale)


class _Entries(NamedTuple):
    """Groups of rows, each with the value `values[places]` and one level."""

    values: pa.Array
    places: np.ndarray
    levels: np.ndarray
    labels: Moments


class Counts:
    """The labels of the rows that have each value and level."""

    def __init__(self, kind: pa.DataType, most: int) -> None:
        self.most = most
        self.level = 0
        none = np.zeros(0, np.int8)
        self._parts = [_Entries(pa.array([], kind), none, none, Moments.of(np.zeros(0)))]
        self._waiting = 0

    def __getstate__(self) -> dict[str, object]:
        self._joined()
        return vars(self)

    def add(
        self, values: pa.Array, places: np.ndarray, levels: np.ndarray, labels: Moments
    ) -> None:
        """Rows that hold `values[places]`. Those with a null are left out."""
        self._parts.append(_Entries(values, places, levels, labels))
        self._waiting += max(len(places), values.nbytes // _BYTES_A_VALUE, _FEWEST_ROWS)
        # Joining goes through all that is held, so it waits for about as much that is new.
        if self._waiting > self.most:
            self._joined()

    def merge(self, other: "Counts") -> None:
        entries = other._joined()
        self.most = min(self.most, other.most)
        self.level = max(self.level, other.level)
        self.add(*entries)

    def _joined(self) -> _Entries:
        if not self._waiting:
            return self._parts[0]
        arrays, own_places, own_levels, own_labels = zip(*self._parts, strict=True)
        values, merged = distinct(pa.concat_arrays(arrays))
        pieces = np.split(merged, np.cumsum(list(map(len, arrays))))
        places = np.concatenate(list(map(np.take, pieces, own_places)))
        levels = np.concatenate(own_levels)
        highest = np.full(len(values), -1, np.int8)
        np.maximum.at(highest, places, levels)
        if values.null_count:
            highest[holds(values.is_null())] = -1
        self.level = max(self.level, self._lowest_that_fits(values, highest))
        stays = highest >= self.level
        labels = Moments.beside(*own_labels)
        if self.level or not stays.all():
            (counted,) = (stays[places] & (levels >= self.level)).nonzero()
            values, places = pc.filter(values, stays), (np.cumsum(stays) - 1)[places[counted]]
            levels, labels = levels[counted], labels.take(counted)
        pairs, groups = distinct(pa.array(places * _LEVELS + levels))
        places, levels = np.divmod(pairs.to_numpy(), _LEVELS)
        pooled = labels.pooled(groups)
        self._parts = [_Entries(values, places.astype(np.int32), levels.astype(np.int8), pooled)]
        self._waiting = 0
        return self._parts[0]

    def _lowest_that_fits(self, values: pa.Array, highest: np.ndarray) -> int:
        def beyond(sizes: np.ndarray | None, limit: int) -> int:
            from_each_level = np.bincount(highest + 1, sizes)[:0:-1].cumsum()
            return int((from_each_level > limit).sum())

        most_bytes = max(_BYTES_A_VALUE * self.most, _FEWEST_BYTES)
        if values.type != pa.string() or values.nbytes <= most_bytes:
            return beyond(None, self.most)
        sizes = pc.binary_length(values).fill_null(0).to_numpy()
        return max(beyond(None, self.most), beyond(sizes, most_bytes))

    def sample(self) -> Sample:
        values, places, _, labels = self._joined()
        sample = Sample(values, labels.pooled(places), 2**self.level)
        return sample if values.type == pa.string() else sample.read_as(values)
