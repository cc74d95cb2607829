"""What a worker tells the driver about the rows that it loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.columns import Column
from sparktrain.data.decode import Shapes, ragged_error


@dataclass
class TableSummary:
    """Rows and, for each field, the sum of its squares: a mark that survives any reordering."""

    rows: int = 0
    marks: list[float] = field(default_factory=list)

    def observe(self, rows: int, decoded: list[list[Column | pa.Array]]) -> None:
        self.add(TableSummary(rows, [sum(map(_mark, parts)) for parts in decoded]))

    def add(self, other: "TableSummary") -> None:
        self.rows += other.rows
        if self.marks and other.marks:
            self.marks = [a + b for a, b in zip(self.marks, other.marks, strict=True)]
        else:
            self.marks = list(self.marks or other.marks)

    def matches(self, other: "TableSummary") -> bool:
        # Sums in another order, here or upstream in Spark, differ in their last digits.
        alike = self.rows == other.rows and len(self.marks) == len(other.marks)
        return alike and bool(np.allclose(self.marks, other.marks, rtol=1e-7, atol=0))


@dataclass
class ShardSummary:
    training: TableSummary = field(default_factory=TableSummary)
    validation: TableSummary = field(default_factory=TableSummary)
    shapes: Shapes = field(default_factory=dict)


def combined(shards: Sequence[ShardSummary]) -> ShardSummary:
    """All shards as one. Refuses a column whose length differs between workers."""
    whole = ShardSummary()
    for shard in shards:
        whole.training.add(shard.training)
        whole.validation.add(shard.validation)
        for level, shape in shard.shapes.items():
            if (known := whole.shapes.setdefault(level, shape)) != shape:
                name = level.split("[]")[0]
                raise ragged_error(name, known[0], shape[0], nested=name != level)
    return whole


def _mark(part: Column | pa.Array) -> float:
    if isinstance(part, pa.Array):
        if part.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            return 0.0
        return float(np.square(pc.binary_length(part).to_numpy(), dtype=np.float64).sum())
    values = part.values
    if values.ndim == 2 and values.dtype == np.float32:
        # Each row in float32, which is fast and the same wherever the row lies.
        with np.errstate(over="ignore"):
            return float(
                np.einsum("ij,ij->i", values, values).sum(dtype=np.float64).clip(max=1e300)
            )
    flat = values.reshape(-1)
    return float(np.einsum("i,i->", flat, flat, dtype=np.float64).clip(max=1e300))
