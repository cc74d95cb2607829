"""Cutting a shard into batches of whole groups, or of like length.

A shard is cut a window at a time, so memory holds one window's keys and reads stay within it. A
window's cuts follow from its keys alone. An epoch redraws only which rows fill them, among groups
of one size or rows of nearly one length, so all epochs have the same number of steps.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sparktrain.core.errors import DataError
from sparktrain.core.samplers import GroupSampler, LengthSampler
from sparktrain.data.columns import spans

WINDOW_ROWS = 2**16
# Above a window's rows, so that a window's end falls in any larger group and finds it.
MOST_GROUP_ROWS = 1_000_000
# Lengths within this factor of each other may take each other's places.
_BAND = 1.05
_MOST_PADDING = 0.1
# About here, attention costs as much as the rest of a model. It only orders batches of like size.
_ATTENTION_LENGTH = 8192
_SEARCHED_ROWS = 4096


class Window(NamedTuple):
    """A run of a shard's rows, and the number of batches that it is cut into."""

    start: int
    stop: int
    batches: int


@dataclass(frozen=True)
class Batching:
    """All that decides where a shard is cut."""

    sampler: GroupSampler | LengthSampler
    batch_size: int
    avoid_single_row: bool = False  # BatchNorm cannot train on a batch of one row.

    @property
    def max_tokens(self) -> int | None:
        return self.sampler.max_tokens if isinstance(self.sampler, LengthSampler) else None

    def windows(self, keys: np.ndarray) -> Iterator[tuple[int, int]]:
        """Of like size, so that the last is not too small to find like lengths in."""
        count = math.ceil(len(keys) / WINDOW_ROWS)
        stops = [len(keys) * (index + 1) // count for index in range(count)]
        if isinstance(self.sampler, GroupSampler):
            stops = sorted({self.group_at(keys, stop - 1).stop for stop in stops})
        return pairwise([0, *self._without_single_rows(stops)])

    def group_at(self, keys: np.ndarray, row: int) -> range:
        """The rows of this row's group."""
        group = range(row + 1 - _leading(keys[row::-1]), row + _leading(keys[row:]))
        if len(group) > MOST_GROUP_ROWS:
            raise DataError(
                f"column {self.sampler.column!r} has one value in more than {MOST_GROUP_ROWS:,} "
                "rows, which GroupSampler would put in one batch. Group by a finer column, or "
                "filter or sample that group."
            )
        return group

    def in_order(self, keys: np.ndarray) -> Iterator[np.ndarray]:
        """The rows of all a shard's batches, for scoring and predicting."""
        for start, stop in self.windows(keys):
            yield from (start + rows for rows in self.batches(keys[start:stop]))

    def batches(
        self, keys: np.ndarray, random: np.random.Generator | None = None
    ) -> list[np.ndarray]:
        """The rows of one window's batches. Drawn ones are sorted by the time that they take."""
        is_grouped = isinstance(self.sampler, GroupSampler)
        rows, stops = (self._by_group if is_grouped else self._by_length)(keys, random)
        batches = [rows[a:b] for a, b in pairwise([0, *self._without_single_rows(stops)])]
        if not random:
            return batches
        return sorted(batches, key=len if is_grouped else lambda rows: _work(keys[rows]))

    def _without_single_rows(self, stops: list[int]) -> list[int]:
        if not self.avoid_single_row or self.max_tokens is not None:
            return stops
        kept = [0]
        for stop in stops:
            if stop == stops[-1] or kept[-1] + 1 < stop < stops[-1] - 1:
                kept.append(stop)
        return kept[1:]

    def _by_group(
        self, keys: np.ndarray, random: np.random.Generator | None
    ) -> tuple[np.ndarray, list[int]]:
        starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
        sizes = np.diff(starts, append=len(keys))
        ends = sizes.cumsum().tolist()
        stops = [0]
        while (start := stops[-1]) < len(keys):
            last_within = bisect_right(ends, start + self.batch_size) - 1
            stops.append(ends[max(last_within, bisect_right(ends, start))])
        if random:
            drawn = np.lexsort((random.random(len(sizes)), sizes))
            starts[sizes.argsort(kind="stable")] = starts[drawn]
        return spans(starts, sizes), stops[1:]

    def _by_length(
        self, keys: np.ndarray, random: np.random.Generator | None
    ) -> tuple[np.ndarray, list[int]]:
        rows = np.argsort(-keys, kind="stable")
        lengths = keys[rows].clip(min=1)  # An empty array is padded to one element.
        bands = -(np.log(lengths) // math.log(_BAND))
        longest = lengths[bands.searchsorted(bands)]
        tokens = lengths.cumsum()
        stops = self._stops(longest)
        padded = np.diff(stops, prepend=0) @ longest[[0, *stops[:-1]]]
        if padded * (1 - _MOST_PADDING) >= tokens[-1]:
            stops = self._stops(longest, tokens)
        return (rows[np.lexsort((random.random(len(rows)), bands))] if random else rows), stops

    def _stops(self, longest: np.ndarray, tokens: np.ndarray | None = None) -> list[int]:
        """Of full batches. Given the running sum of `tokens`, of those that keep padding low."""
        stops = [0]
        padded = 0
        while (start := stops[-1]) < len(longest):
            width = int(longest[start])
            most = self.batch_size if self.max_tokens is None else self.max_tokens // width
            size = min(most, len(longest) - start)
            if tokens is not None:
                totals = padded + width * np.arange(1, size + 1)
                is_tight = totals * (1 - _MOST_PADDING) < tokens[start : start + size]
                size = int(np.flatnonzero(is_tight).max(initial=0)) + 1
                padded += size * width
            stops.append(start + size)
        return stops[1:]


def _work(lengths: np.ndarray) -> float:
    longest = float(lengths.max())
    return len(lengths) * longest * (1 + longest / _ATTENTION_LENGTH)


def _leading(keys: np.ndarray) -> int:
    """How many keys in a row equal the first."""
    for start in range(0, len(keys), _SEARCHED_ROWS):
        if len(others := np.flatnonzero(keys[start : start + _SEARCHED_ROWS] != keys[0])):
            return start + int(others[0])
    return len(keys)
