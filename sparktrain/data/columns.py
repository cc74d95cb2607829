"""Decoded columns, in memory or memory-mapped, and gathering a batch's rows from them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sparktrain.core.errors import DataError

MAX_BATCH_BYTES = 4 * 2**30
# A mapped column is searched this many values at a time, so that memory stays flat.
SCAN_ELEMENTS = 2**20
_SHORTEN = "set st.Input(max_length=)"


@dataclass(frozen=True)
class Dense:
    """Rows of one shape."""

    values: np.ndarray

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.values.take(rows, axis=0)

    def check_batch_size(self, rows: int, title: str) -> None:
        _check_size(title, (rows, *self.values.shape[1:]), self.values, "use smaller rows")


@dataclass(frozen=True)
class Keys(Dense):
    """A sampler's integer for each row. It places the row, and is no part of what the row is."""


@dataclass(frozen=True)
class Ragged:
    """Rows of varying length: row i is `values[ends[i - 1]:ends[i]]`."""

    values: np.ndarray
    ends: np.ndarray

    def padded(self, rows: np.ndarray, pad: float, title: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows padded to their longest, and the mask of what is real."""
        starts, lengths = locate(self.ends, rows)
        # Models cannot take a length of 0.
        shape = (len(rows), max(1, int(lengths.max())), *self.values.shape[1:])
        _check_size(title, shape, self.values, _SHORTEN)
        mask = np.arange(shape[1]) < lengths[:, None]
        if lengths.min() == shape[1]:
            windows = np.lib.stride_tricks.sliding_window_view(self.values, shape[1], axis=0)
            return np.ascontiguousarray(np.moveaxis(windows, -1, 1)[starts]), mask
        batch = np.full(shape, pad, self.values.dtype)
        batch[mask] = self.values.take(spans(starts, lengths), axis=0)
        return batch, mask

    def check_batch_size(self, rows: int, title: str) -> None:
        longest = max(
            np.diff(self.ends[start : start + SCAN_ELEMENTS + 1]).max(initial=self.ends[0])
            for start in range(0, len(self.ends), SCAN_ELEMENTS)
        )
        _check_size(title, (rows, int(longest), *self.values.shape[1:]), self.values, _SHORTEN)


@dataclass(frozen=True)
class Sparse:
    """Vectors that stay sparse until a batch needs them."""

    values: np.ndarray
    indices: np.ndarray
    ends: np.ndarray
    width: int
    title: str

    def take(self, rows: np.ndarray) -> np.ndarray:
        self.check_batch_size(len(rows), self.title)
        starts, lengths = locate(self.ends, rows)
        positions = spans(starts, lengths)
        batch = np.zeros((len(rows), self.width), self.values.dtype)
        owners = np.repeat(np.arange(len(rows)), lengths)
        batch[owners, self.indices[positions]] = self.values[positions]
        return batch

    def check_batch_size(self, rows: int, title: str) -> None:
        _check_size(title, (rows, self.width), self.values, "use fewer features")


Column = Dense | Ragged | Sparse


def subset(column: Column, rows: np.ndarray) -> Column:
    """These rows as a column of the same kind."""
    if isinstance(column, Dense):
        return type(column)(column.take(rows))
    starts, lengths = locate(column.ends, rows)
    positions = spans(starts, lengths)
    values = column.values.take(positions, axis=0)
    ends = np.cumsum(lengths)
    if isinstance(column, Ragged):
        return Ragged(values, ends)
    return replace(column, values=values, indices=column.indices[positions], ends=ends)


def locate(ends: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The start and the length of each row."""
    starts = np.where(rows > 0, ends[rows - 1], 0)
    return starts, ends[rows] - starts


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for every pair, concatenated."""
    before = np.cumsum(lengths) - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())


def _check_size(title: str, shape: tuple[int, ...], like: np.ndarray, remedy: str) -> None:
    size = math.prod(shape) * like.itemsize
    if size > MAX_BATCH_BYTES:
        raise DataError(
            f"one batch of {title} has the shape {list(shape)} and takes {size / 2**30:.1f} GiB, "
            f"past the limit of {MAX_BATCH_BYTES // 2**30} GiB. Lower batch_size, or {remedy}."
        )
