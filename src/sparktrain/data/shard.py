"""One worker's rows, and the batches gathered from them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparktrain.data import scratch
from sparktrain.data.batch import Batch, assemble
from sparktrain.data.columns import Column, Dense, Ragged, check_batch_size
from sparktrain.data.decode import FieldDecoder, Shapes
from sparktrain.data.plan import Field, TablePlan
from sparktrain.data.scratch import Objects
from sparktrain.errors import DataError

Arrays = Mapping[str, pa.Array]

# Smaller shards stay in the page cache, where advice only costs time.
_PREFETCH_FROM_BYTES = 2**29


@dataclass
class Shard:
    plan: TablePlan
    rows: int = 0
    parts: list[list[Column | Objects]] = field(default_factory=list)

    def batch(self, rows: np.ndarray) -> Batch:
        pairs = zip(self.plan.fields, self.parts, strict=True)
        return assemble(self.plan, len(rows), [_gather(*pair, rows) for pair in pairs])

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        for start in range(0, self.rows, batch_size):
            yield self.batch(np.arange(start, min(start + batch_size, self.rows)))

    @cached_property
    def _numbers(self) -> list[Column]:
        return [part for parts in self.parts for part in parts if not isinstance(part, Objects)]

    @cached_property
    def is_large(self) -> bool:
        return sum(column.values.nbytes for column in self._numbers) >= _PREFETCH_FROM_BYTES

    def prefetch(self, starts: np.ndarray, lengths: np.ndarray) -> None:
        for start, length in zip(starts.tolist(), lengths.tolist(), strict=True):
            for column in self._numbers if length > 0 else ():
                scratch.prefetch(column, start, start + length)

    def extreme_label_rows(self) -> list[int]:
        """The rows most likely to hold a label that the loss refuses."""
        rows = []
        for plan_field, (column, *_) in zip(self.plan.fields, self.parts, strict=True):
            if plan_field.role != "label" or not isinstance(column, Dense | Ragged):
                continue
            if column.values.ndim == 1 and len(column.values):
                # argmax would copy a read-only array whole.
                for extreme in (column.values.min(), column.values.max()):
                    place = int((column.values == extreme).argmax())
                    is_ragged = isinstance(column, Ragged)
                    rows.append(_row_of(column, place) if is_ragged else place)
        return rows


def _row_of(column: Any, element: int) -> int:
    return int(np.searchsorted(column.ends, element, side="right"))


class Decoder:
    """Checks and decodes the record batches of one table."""

    def __init__(self, plan: TablePlan, shapes: Shapes | None = None) -> None:
        self._plan = plan
        self.shapes: Shapes = {} if shapes is None else shapes
        self._fields = [FieldDecoder(plan_field, self.shapes) for plan_field in plan.fields]

    def decode(self, arrays: Arrays) -> list[list[Column | pa.Array]]:
        return [decoder.decode(arrays) for decoder in self._fields]

    def in_memory(self, arrays: Arrays) -> Shard:
        parts = [
            [Objects([part]) if isinstance(part, pa.Array) else part for part in parts]
            for parts in self.decode(arrays)
        ]
        return Shard(self._plan, row_count(arrays), parts)


class ShardWriter:
    """Spools a table to scratch files, so that its size is bounded by the disk alone."""

    def __init__(self, plan: TablePlan, shapes: Shapes | None = None) -> None:
        self._plan = plan
        self._decoder = Decoder(plan, shapes)
        self._spools: list[list[Any]] = []
        self._rows = 0

    def append(self, arrays: Arrays) -> list[list[Column | pa.Array]]:
        decoded = self._decoder.decode(arrays)
        self._spools = self._spools or [[_spool_for(p) for p in parts] for parts in decoded]
        for spools, parts in zip(self._spools, decoded, strict=True):
            for spool, part in zip(spools, parts, strict=True):
                spool.append(part)
        self._rows += row_count(arrays)
        return decoded

    def finish(self) -> Shard:
        parts = [[spool.finish() for spool in spools] for spools in self._spools]
        return Shard(self._plan, self._rows, parts)


def write_shard(plan: TablePlan, tables: Iterable[Arrays], shapes: Shapes) -> Shard:
    writer = ShardWriter(plan, dict(shapes))
    for arrays in tables:
        writer.append(arrays)
    return writer.finish()


def row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _spool_for(part: Column | pa.Array) -> scratch.ObjectSpool | scratch.NumberSpool:
    return scratch.ObjectSpool(part) if isinstance(part, pa.Array) else scratch.NumberSpool(part)


def _gather(field: Field, parts: list[Any], rows: np.ndarray) -> tuple[Any, Tensor | None]:
    """One field's values, and the mask of its padding."""
    first, source = parts[0], field.source
    if isinstance(first, Objects):
        return first.take(rows), None
    if isinstance(first, Ragged):
        padded, real = first.padded(rows, source.pad or 0, field.title)
        values, mask = torch.from_numpy(padded).to(field.dtype), torch.from_numpy(real)
        if source.pad is not None:
            return values, mask
        lengths = real.sum(axis=1).tolist()
        if min(lengths) == padded.shape[1]:
            return values, None
        return list(values[mask].split(lengths)), None
    if isinstance(first, Dense) and first.values.strides[0] * len(rows) > 2**30:
        shape = (len(rows), *first.values.shape[1:])
        check_batch_size(field.title, shape, first.values.itemsize, "use smaller rows")
    taken = first.take(rows) if len(parts) == 1 else np.hstack([p.take(rows) for p in parts])
    if source.shape is not None:
        try:
            taken = taken.reshape(len(rows), *source.shape)
        except ValueError:
            raise DataError(
                f"a row of {field.title} has the shape {list(taken.shape[1:])}, which does not "
                f"fit shape={source.shape}. Correct st.Input(shape=)."
            ) from None
    values = torch.from_numpy(taken)
    return (values if values.dtype == field.dtype else values.to(field.dtype)), None
