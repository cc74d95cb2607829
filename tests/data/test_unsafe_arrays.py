"""Arrays come back from the layout of Spark's `UnsafeArrayData`."""

import random

import numpy as np
import pyarrow as pa
import pytest

from sparktrain.core.errors import TrainingError
from sparktrain.data.unsafe_arrays import restored


def laid_out(row, dtype):
    nulls = sum(1 << index for index, value in enumerate(row) if value is None)
    values = np.array([value or 0 for value in row], dtype).tobytes()
    header = len(row).to_bytes(8, "little") + nulls.to_bytes((len(row) + 63) // 64 * 8, "little")
    return header + values + bytes(-len(values) % 8)


@pytest.mark.parametrize("dtype", ["i1", "i2", "f4", "i8"])
@pytest.mark.parametrize("lengths", [[0], [1], [65], [0, 1, 3, 64, 130]])
@pytest.mark.parametrize("holes", [[], [None]], ids=["full", "nulls"])
def test_arrays_are_restored(dtype, lengths, holes):
    draw = random.Random(0)
    rows = [draw.choices([-5, 0, 7, *holes], k=draw.choice(lengths)) for _ in range(20)]
    rows[4:4] = holes
    content = [None if row is None else laid_out(row, dtype) for row in rows]
    kind = pa.list_(pa.from_numpy_dtype(dtype))
    structs = [None if row is None else {"x": row} for row in content]
    batch = pa.RecordBatch.from_pydict({"x": pa.array(content, pa.large_binary()), "in": structs})
    for part in (slice(None), slice(3, 9), slice(4, 5), slice(0, 0)):
        found = restored(batch[part], {"x": kind, "in": pa.struct([("x", kind)])})
        assert found.schema.types == [kind, pa.struct([("x", kind)])]
        assert found["x"].to_pylist() == rows[part]
        assert found["in"].to_pylist() == [None if r is None else {"x": r} for r in rows[part]]


@pytest.mark.parametrize("words", [[], [3, 0, 7], [-1], [0, 0]])
def test_bytes_of_another_layout_are_refused(words):
    content = b"".join(word.to_bytes(8, "little", signed=True) for word in words)
    with pytest.raises(TrainingError, match="lays out its arrays"):
        restored(pa.RecordBatch.from_pydict({"x": [content]}), {"x": pa.list_(pa.int64())})
