"""Arrays of numbers, from the bytes in which Spark's rows hold them.

The JVM writes an array into Arrow element by element, but copies bytes at once. Each value is an
`UnsafeArrayData`: its length in 8 bytes, a bit for each null in words of 8 bytes, and the elements.
Spark keeps that layout, because its streaming checkpoints store it.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from sparktrain.core.errors import TrainingError

_WORD = 8


def restored(batch: pa.RecordBatch, kinds: Mapping[str, pa.DataType]) -> pa.RecordBatch:
    """With lists wherever `kinds` has one and the batch has bytes, also within structs."""
    names = batch.schema.names
    columns = [_restored(c, kinds.get(name)) for name, c in zip(names, batch.columns, strict=True)]
    return pa.record_batch(columns, names=names)


def _restored(column: pa.Array, kind: pa.DataType | None) -> pa.Array:
    if isinstance(kind, pa.StructType) and kind.num_fields:
        children = [_restored(c, f.type) for c, f in zip(column.flatten(), kind, strict=True)]
        nulls = column.is_null() if column.null_count else None
        return pa.StructArray.from_arrays(children, [field.name for field in kind], mask=nulls)
    if isinstance(kind, pa.ListType) and isinstance(column, pa.BinaryArray | pa.LargeBinaryArray):
        return _lists(column, kind.value_type)
    return column


def _lists(column: pa.Array, element: pa.DataType) -> pa.Array:
    present = column.drop_null() if column.null_count else column
    counts, values = _elements(present, element) if len(present) else (0, pa.nulls(0, element))
    offsets = np.zeros(len(column) + 1, np.int32)
    nulls = column.is_null() if column.null_count else None
    rows = slice(None) if nulls is None else ~nulls.to_numpy(zero_copy_only=False)
    offsets[1:][rows] = counts
    return pa.ListArray.from_arrays(offsets.cumsum(dtype=np.int32), values, mask=nulls)


def _elements(column: pa.Array, element: pa.DataType) -> tuple[np.ndarray, pa.Array]:
    """Each array's length, and the elements of all."""
    dtype = np.dtype(element.to_pandas_dtype())
    _, offsets, content = column.buffers()
    width = np.int64 if isinstance(column, pa.LargeBinaryArray) else np.int32
    bounds = np.frombuffer(offsets, width)[column.offset :][: len(column) + 1]
    data = np.frombuffer(content, np.uint8)[bounds[0] : bounds[-1]]
    sizes = np.diff(bounds)
    _require(not (sizes % _WORD).any() and sizes.all())
    counts = data.view(np.int64)[(bounds[:-1] - bounds[0]) // _WORD]
    bits = (counts + 63) // 64 * _WORD
    spare = sizes - _WORD - bits - counts * dtype.itemsize
    _require(counts.min() >= 0 and 0 <= spare.min() <= spare.max() < _WORD)
    if counts.min() == counts.max():
        rows = data.reshape(len(column), -1)
        nulls = rows[:, _WORD : _WORD + bits[0]]
        values = rows[:, _WORD + bits[0] :].view(dtype)[:, : counts[0]].reshape(-1)
    else:
        nulls = _parts(data.view(np.uint64), 1, bits // _WORD, sizes // _WORD).view(np.uint8)
        step = dtype.itemsize
        values = _parts(data.view(dtype), (_WORD + bits) // step, counts, sizes // step)
    if not nulls.view(np.uint64).any():
        return counts, pa.array(values)
    flags = np.unpackbits(nulls.reshape(-1), bitorder="little").view(bool)
    return counts, pa.array(values, mask=_parts(flags, 0, counts, 8 * bits))


def _parts(
    values: np.ndarray, starts: np.ndarray | int, lengths: np.ndarray, sizes: np.ndarray
) -> np.ndarray:
    """`values` are rows of these `sizes`. Of each, `lengths` values from `starts` on."""
    runs = np.stack(np.broadcast_arrays(starts, lengths, sizes - starts - lengths), axis=1)
    return values[np.tile([False, True, False], len(sizes)).repeat(runs.reshape(-1))]


def _require(is_as_expected: object) -> None:
    if not is_as_expected:
        raise TrainingError(
            "this build of Spark lays out its arrays in an unknown way. Use engine='jobs'."
        )
