"""Decoded columns, in memory or memory-mapped, and gathering a batch's rows from them."""

import math
from dataclasses import dataclass

import numpy as np

from sparktrain.errors import DataError

MAX_BATCH_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Dense:
    """Rows of one shape."""

    values: np.ndarray

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.values.take(rows, axis=0)


@dataclass(frozen=True)
class Ragged:
    """Rows of varying length: row i is `values[ends[i - 1]:ends[i]]`."""

    values: np.ndarray
    ends: np.ndarray

    def padded(self, rows: np.ndarray, pad: float, title: str) -> tuple[np.ndarray, np.ndarray]:
        """The rows padded to their longest, and the mask of what is real."""
        lengths, positions = locate(self.ends, rows)
        # Models cannot take a length of 0.
        shape = (len(rows), max(1, int(lengths.max())), *self.values.shape[1:])
        check_batch_size(title, shape, self.values.itemsize, "set st.Input(max_length=)")
        mask = np.arange(shape[1]) < lengths[:, None]
        batch = np.full(shape, pad, self.values.dtype)
        batch[mask] = self.values.take(positions, axis=0)
        return batch, mask


@dataclass(frozen=True)
class Sparse:
    """Vectors that stay sparse until a batch needs them."""

    values: np.ndarray
    indices: np.ndarray
    ends: np.ndarray
    width: int
    title: str

    def take(self, rows: np.ndarray) -> np.ndarray:
        shape = (len(rows), self.width)
        check_batch_size(self.title, shape, self.values.itemsize, "use fewer features")
        lengths, positions = locate(self.ends, rows)
        batch = np.zeros(shape, self.values.dtype)
        owners = np.repeat(np.arange(len(rows)), lengths)
        batch[owners, self.indices[positions]] = self.values[positions]
        return batch


Column = Dense | Ragged | Sparse


def locate(ends: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The length of each row, and the position of each of their elements."""
    starts = np.where(rows > 0, ends[rows - 1], 0)
    lengths = ends[rows] - starts
    return lengths, spans(starts, lengths)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for every pair, concatenated."""
    before = np.cumsum(lengths) - lengths
    return np.repeat(starts - before, lengths) + np.arange(lengths.sum())


def check_batch_size(title: str, shape: tuple[int, ...], itemsize: int, remedy: str) -> None:
    size = math.prod(shape) * itemsize
    if size > MAX_BATCH_BYTES:
        raise DataError(
            f"one batch of {title} has the shape {list(shape)} and takes {size / 2**30:.1f} GiB, "
            f"past the limit of {MAX_BATCH_BYTES // 2**30} GiB. Lower batch_size, or {remedy}."
        )
