"""Columns written once to local scratch files, then memory-mapped.

The files have no name, so the system frees them however the process ends.
"""

import errno
import mmap
import os
import random
import tempfile
from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa

from sparktrain.data.columns import Column, Dense, Sparse
from sparktrain.errors import TrainingError


def _scratch_file() -> IO[bytes]:
    # Spark names the executor's local disks here, and cleans them when the application ends.
    folders = os.environ.get("SPARK_LOCAL_DIRS", "").split(",")
    return tempfile.TemporaryFile(dir=random.SystemRandom().choice(folders) or None)


def _mapped(file: IO[bytes]) -> mmap.mmap:
    with file:
        file.flush()
        try:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            if error.errno != errno.ENOMEM:
                raise
            raise TrainingError(
                "a worker may not map its rows: spark.executor.pyspark.memory also counts mapped "
                "files. Unset it, and use spark.executor.memoryOverhead instead."
            ) from error


class _ArraySpool:
    def __init__(self) -> None:
        self._file = _scratch_file()
        self._like: np.ndarray | None = None
        self.length = 0

    def append(self, array: np.ndarray) -> None:
        # An empty array says little about the shape of an element.
        if self._like is None or self.length == 0:
            self._like = array[:0].copy()
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self.length += len(array)

    def finish(self) -> np.ndarray:
        assert self._like is not None
        shape = (self.length, *self._like.shape[1:])
        if self._file.tell() == 0:
            self._file.close()
            return np.empty(shape, self._like.dtype)
        return np.ndarray(shape, self._like.dtype, buffer=_mapped(self._file))


class NumberSpool:
    """Appends the decoded pieces of one column."""

    def __init__(self, like: Column) -> None:
        names = [name for name, value in vars(like).items() if isinstance(value, np.ndarray)]
        self._spools = {name: _ArraySpool() for name in names}
        self._like = replace(like, **dict.fromkeys(names))  # type: ignore[arg-type]

    def append(self, piece: Column) -> None:
        before = self._spools["values"].length
        for name, spool in self._spools.items():
            array = getattr(piece, name)
            spool.append(array + before if name == "ends" else array)

    def finish(self) -> Column:
        arrays = {name: spool.finish() for name, spool in self._spools.items()}
        return replace(self._like, **arrays)  # type: ignore[arg-type]


class Objects:
    """Strings, bytes and other values that `collate` receives as a list."""

    def __init__(self, pieces: list[pa.Array]) -> None:
        self._pieces = pieces
        self._starts = np.cumsum([0, *map(len, pieces)])

    def take(self, rows: np.ndarray) -> list[Any]:
        # Arrow's own take on a chunked array would first copy all of it.
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        grouped = pa.concat_arrays(
            [
                self._pieces[owner].take(rows[owners == owner] - self._starts[owner])
                for owner in np.unique(owners)
            ]
        )
        return grouped.take(np.argsort(np.argsort(owners, kind="stable"))).to_pylist()


class ObjectSpool:
    def __init__(self, like: pa.Array) -> None:
        self._file = _scratch_file()
        self._writer = pa.ipc.new_stream(self._file, pa.schema([("values", like.type)]))

    def append(self, piece: pa.Array) -> None:
        self._writer.write_batch(pa.record_batch([piece], names=["values"]))

    def finish(self) -> Objects:
        self._writer.close()
        stream = pa.ipc.open_stream(pa.py_buffer(_mapped(self._file)))
        return Objects([batch.column(0) for batch in stream])


def prefetch(column: Column, start: int, stop: int) -> None:
    """Ask the system to read these rows from disk in the background."""
    if not isinstance(column, Dense):
        start, stop = int(column.ends[start - 1]) if start else 0, int(column.ends[stop - 1])
    for array in (column.values, column.indices) if isinstance(column, Sparse) else [column.values]:
        if isinstance(array.base, mmap.mmap) and start < stop:
            first = start * array.strides[0] // mmap.PAGESIZE * mmap.PAGESIZE
            array.base.madvise(mmap.MADV_WILLNEED, first, stop * array.strides[0] - first)
