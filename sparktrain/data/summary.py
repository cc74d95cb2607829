"""What a worker tells the driver about the rows that it loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data import hashing
from sparktrain.data.batching import Window
from sparktrain.data.columns import Column, Keys
from sparktrain.data.decode import Shapes, ragged_error
from sparktrain.data.shard import Decoded
from sparktrain.data.split import Draw, Method

_SAMPLED_ROWS = 2**15
_BYTE_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def hashes_of(rows: int, decoded: Decoded) -> np.ndarray:
    """Shape [fields + 1, rows]: the hashes of each field, and last those of the whole rows."""
    fields = [hashing.field_hashes(parts) for parts in decoded]
    # A sampler's column comes last and is left out, so that it moves no row to the other side.
    own = fields[:-1] if isinstance(decoded[-1][0], Keys) else fields
    return np.stack([*fields, hashing.chained(own, rows)])


@dataclass
class TableSummary:
    """What identifies some rows, in whatever order and pieces they come.

    Attributes:
        checksums: The sum of the rows' hashes for each field, and last for the whole rows.
        squares: Each field's sum of squares, which is all that a checkpoint of format 1 has.
        split: How a fraction drew these rows, if one did.
        draw: All that a later fit needs to draw them again.
        flag: The column that marked these rows, if one did.
        last_draw: The highest draw among these rows, if Spark ranked them.
        sampled: How many rows were searched for copies.
        repeated: How many of those equal an earlier row of their piece.
        size: The bytes of the decoded values.
    """

    rows: int = 0
    checksums: list[int] = field(default_factory=list)
    squares: list[float] = field(default_factory=list)
    split: Method | None = None
    sampled: int = 0
    repeated: int = 0
    draw: Draw | None = None
    flag: str | None = None
    last_draw: float | None = None
    size: int = 0

    def observe(self, rows: int, decoded: Decoded, hashes: np.ndarray) -> None:
        squares = [sum(map(_sum_of_squares, parts)) for parts in decoded]
        piece = TableSummary(rows, hashes.sum(axis=1).tolist(), squares)
        piece.size = sum(_size_of(part) for parts in decoded for part in parts)
        if self.sampled < _SAMPLED_ROWS:
            piece.sampled = rows
            piece.repeated = int(np.count_nonzero(np.diff(np.sort(hashes[-1])) == 0))
        self.add(piece)

    def add(self, other: "TableSummary") -> None:
        self.rows += other.rows
        self.size += other.size
        self.sampled += other.sampled
        self.repeated += other.repeated
        self.add_draw(other.last_draw)
        pairs = zip_longest(self.checksums, other.checksums, fillvalue=0)
        self.checksums = [sum(pair) % 2**64 for pair in pairs]
        self.squares = list(map(sum, zip_longest(self.squares, other.squares, fillvalue=0.0)))

    def add_draw(self, draw: float | None) -> None:
        if draw is not None:
            self.last_draw = max(draw, self.last_draw or 0.0)

    def matches(self, other: "TableSummary") -> bool:
        if self.rows != other.rows or len(self.squares) != len(other.squares):
            return False
        if self.checksums and other.checksums:
            return self.checksums == other.checksums
        # Sums in another order, here or upstream in Spark, differ in their last digits.
        return bool(np.allclose(self.squares, other.squares, rtol=1e-7, atol=0))


def union(*tables: TableSummary) -> TableSummary:
    total = TableSummary()
    for table in tables:
        total.add(table)
    return total


@dataclass
class ShardSummary:
    """One rank's rows: the checksums of each side, and the lengths of its arrays.

    Attributes:
        order: A checksum of the training rows with their positions.
        windows: How a `GroupSampler` or a `LengthSampler` cuts the training rows.
        classes: The training rows of each of a `BalancedSampler`'s classes.
        task_id: Spark's number for the attempt that read them from its shuffle, if one did.
    """

    training: TableSummary = field(default_factory=TableSummary)
    validation: TableSummary = field(default_factory=TableSummary)
    shapes: Shapes = field(default_factory=dict)
    order: int = 0
    windows: list[Window] = field(default_factory=list)
    classes: dict[int, int] = field(default_factory=dict)
    task_id: int | None = field(default=None, compare=False)

    def matches(self, other: "ShardSummary") -> bool:
        return self.training.matches(other.training) and self.validation.matches(other.validation)

    def repeats(self, other: "ShardSummary") -> bool:
        """Whether an epoch that began on the other's rows can go on with these."""
        return self.matches(other) and self.order == other.order

    def observe_order(self, hashes: np.ndarray) -> None:
        """Of the next training rows, before they are counted."""
        positions = np.arange(len(hashes), dtype=np.uint64) + np.uint64(self.training.rows)
        self.order = (self.order + int(hashing.mixed(hashes + positions).sum())) % 2**64


def combined(shards: Sequence[ShardSummary]) -> ShardSummary:
    """All shards as one. Refuses a column whose length differs between workers."""
    total = ShardSummary()
    for shard in shards:
        total.training.add(shard.training)
        total.validation.add(shard.validation)
        for level, shape in shard.shapes.items():
            if (known := total.shapes.setdefault(level, shape)) != shape:
                name = level.split("[]")[0]
                raise ragged_error(name, known[0], shape[0], nested=name != level)
    return total


def _size_of(part: Column | pa.Array) -> int:
    """The same in whatever pieces the rows come, which Arrow's `nbytes` is not."""
    if not isinstance(part, pa.Array):
        return 0 if isinstance(part, Keys) else part.values.nbytes
    if part.type in _BYTE_STRINGS:
        return pc.sum(pc.binary_length(part), min_count=0).as_py()
    if isinstance(part, pa.StructArray):
        return sum(map(_size_of, part.flatten()))
    is_list = type(part) in (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
    return _size_of(part.flatten()) if is_list else 8 * len(part)


def _sum_of_squares(part: Column | pa.Array) -> float:
    if isinstance(part, pa.Array):
        if part.type not in _BYTE_STRINGS:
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
