"""One worker's rows, and the batches gathered from them."""

import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparktrain.data import scratch
from sparktrain.data.batch import Batch, assemble
from sparktrain.data.columns import SCAN_ELEMENTS, Column, Dense, Ragged, subset
from sparktrain.data.decode import Arrays, FieldDecoder, Shapes, shaped
from sparktrain.data.keys import KeyDecoder, ids_of
from sparktrain.data.schema import SAMPLER_ROLES, Field, ReadPlan
from sparktrain.data.scratch import Objects

Decoded = list[list[Column | pa.Array]]

# Smaller shards stay in the page cache, where advice only costs time.
_PREFETCH_FROM_BYTES = 2**29
# YARN counts mapped pages as a container's memory, so larger shards let go of what they have used.
_RELEASE_FROM_BYTES = 2**27
_ROWS_BETWEEN_RELEASES = 4096


@dataclass
class Shard:
    """Decoded rows, in memory or memory-mapped. `parts` holds the columns of each field."""

    plan: ReadPlan
    rows: int = 0
    parts: list[list[Column | Objects]] = field(default_factory=list)
    _read: int = field(default=0, repr=False, compare=False)

    @staticmethod
    def of(plan: ReadPlan, rows: int, decoded: Decoded) -> "Shard":
        parts = [
            [Objects([part]) if isinstance(part, pa.Array) else part for part in parts]
            for parts in decoded
        ]
        return Shard(plan, rows, parts)

    def batch(self, rows: np.ndarray) -> Batch:
        pairs = zip(self.plan.fields, self.parts, strict=True)
        return assemble(self.plan, len(rows), [_gather(*pair, rows) for pair in pairs])

    def decoded(self, rows: np.ndarray) -> Decoded:
        """These rows as they were loaded."""
        return [
            [
                part.array(rows) if isinstance(part, Objects) else subset(part, rows)
                for part in parts
            ]
            for parts in self.parts
        ]

    def rows_in(self, size: int) -> int:
        """About how many rows have so many bytes. All of them, if they are in memory."""
        return self.rows * size // max(size, sum(map(len, self._mappings)))

    @property
    def keys(self) -> np.ndarray:
        """Those of the plan's sampler."""
        if not self.rows:
            return np.empty(0, np.int64)
        (column,) = self.parts[-1]
        assert isinstance(column, Dense)
        return column.values

    def cut(self, batch_size: int) -> Iterator[np.ndarray]:
        """The rows of each batch to score or predict: in order, unless they go by length."""
        if self.plan.batching is not None:
            return self.plan.batching.in_order(self.keys)
        starts = range(0, self.rows, batch_size)
        return (np.arange(start, min(start + batch_size, self.rows)) for start in starts)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        for rows in self.cut(batch_size):
            yield self.batch(rows)
            self.count_read(len(rows))
        self.release()

    def count_read(self, rows: int) -> None:
        """Releases after some thousands."""
        self._read += rows
        if self._read >= _ROWS_BETWEEN_RELEASES:
            self._read = 0
            self.release()

    def release(self) -> None:
        """Let go of the pages that have been read."""
        if sum(map(len, self._mappings)) >= _RELEASE_FROM_BYTES:
            for mapping in self._mappings:
                scratch.release(mapping)

    @cached_property
    def _mappings(self) -> list[mmap.mmap]:
        return [m for parts in self.parts for part in parts for m in scratch.mappings_of(part)]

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

    def check_batch_size(self, batch_size: int) -> None:
        """Refuse now the largest batch that an epoch could come to."""
        for plan_field, parts in zip(self.plan.fields, self.parts, strict=True):
            for part in parts:
                if not isinstance(part, Objects):
                    part.check_batch_size(min(batch_size, self.rows), plan_field.title)
                    self.release()

    def extreme_label_rows(self) -> list[int]:
        """The rows most likely to hold a label that the loss refuses."""
        rows = []
        for plan_field, (column, *_) in zip(self.plan.fields, self.parts, strict=True):
            if plan_field.role != "label" or not isinstance(column, Dense | Ragged):
                continue
            values = column.values
            # Wide rows of floats are targets to regress, and long to search.
            if values.size and (values.size == len(values) or values.dtype.kind == "i"):
                indices = self._extreme_rows(values)
                if isinstance(column, Ragged):
                    indices = np.searchsorted(column.ends, indices, side="right").tolist()
                rows += indices
        return rows

    def _extreme_rows(self, values: np.ndarray) -> list[int]:
        """The first with the lowest value, and the first with the highest."""
        flat = values.reshape(-1)
        found = []
        # In pieces, because argmax would copy a read-only array whole.
        for start in range(0, len(flat), SCAN_ELEMENTS):
            piece = flat[start : start + SCAN_ELEMENTS]
            found += [
                (piece[index], start + int(index)) for index in (piece.argmin(), piece.argmax())
            ]
            self.release()
        extremes = (pick(found, key=lambda pair: pair[0]) for pick in (min, max))
        return [index // (len(flat) // len(values)) for _, index in extremes]


class Decoder:
    """Checks and decodes the record batches of one table."""

    def __init__(self, plan: ReadPlan, shapes: Shapes | None = None) -> None:
        self._plan = plan
        self.shapes: Shapes = {} if shapes is None else shapes
        self._fields = [
            KeyDecoder(plan_field, plan.sampler)
            if plan.sampler and plan_field.role in SAMPLER_ROLES
            else FieldDecoder(plan_field, self.shapes)
            for plan_field in plan.fields
        ]

    def decode(self, arrays: Arrays) -> Decoded:
        return [decoder.decode(arrays) for decoder in self._fields]

    def in_memory(self, arrays: Arrays) -> Shard:
        rows = row_count(arrays)
        return Shard.of(self._plan, rows, self.decode(arrays) if rows else [])


class ShardWriter:
    """Spools a table to scratch files, so that only the disk or `plan.memory` bounds its size."""

    def __init__(self, plan: ReadPlan, shapes: Shapes | None = None) -> None:
        self._plan = plan
        self._decoder = Decoder(plan, shapes)
        self._spools: list[list[Any]] = []
        self._rows = 0

    def append(self, arrays: Arrays) -> None:
        if rows := row_count(arrays):
            self.write(rows, self._decoder.decode(arrays))

    def write(self, rows: int, decoded: Decoded) -> None:
        self._spools = self._spools or [list(map(self._spool_for, parts)) for parts in decoded]
        for spools, parts in zip(self._spools, decoded, strict=True):
            for spool, part in zip(spools, parts, strict=True):
                spool.append(part)
        self._rows += rows

    def finish(self) -> Shard:
        parts = [[spool.finish() for spool in spools] for spools in self._spools]
        return Shard(self._plan, self._rows, parts)

    def _spool_for(self, part: Column | pa.Array) -> scratch.ObjectSpool | scratch.NumberSpool:
        if isinstance(part, pa.Array):
            return scratch.ObjectSpool(part, self._plan.memory)
        return scratch.NumberSpool(part, self._plan.memory)


def with_whole_groups(plan: ReadPlan, pieces: Iterable[Arrays]) -> Iterator[Arrays]:
    """The same rows, in pieces that part no group. A group's rows must be adjacent."""
    if plan.batching is None or (column := plan.group_column) is None:
        yield from pieces
        return
    held: Arrays = {}
    for piece in filter(row_count, pieces):
        arrays = {k: pa.concat_arrays([held[k], v]) for k, v in piece.items()} if held else piece
        ids = ids_of(plan.batching.sampler, arrays[column])
        if last := plan.batching.group_at(ids, len(ids) - 1).start:
            yield {key: array[:last] for key, array in arrays.items()}
        held = {key: array[last:] for key, array in arrays.items()}
    if held:
        yield held


def rows_of(decoded: Decoded, rows: np.ndarray) -> Decoded:
    return [
        [part.take(rows) if isinstance(part, pa.Array) else subset(part, rows) for part in parts]
        for parts in decoded
    ]


def row_count(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _gather(field: Field, parts: list[Any], rows: np.ndarray) -> tuple[Any, Tensor | None]:
    """One field's values, and the mask of its padding."""
    first = parts[0]
    source = field.source
    if isinstance(first, Objects):
        return first.take(rows), None
    if isinstance(first, Ragged):
        padded, real = first.padded(rows, source.pad or 0, field.title)
        values = torch.from_numpy(padded).to(field.dtype)
        mask = torch.from_numpy(real)
        if source.pad is not None:
            return values, mask
        lengths = real.sum(axis=1).tolist()
        if min(lengths) == padded.shape[1]:
            return values, None
        return list(values[mask].split(lengths)), None
    taken = first.take(rows) if len(parts) == 1 else np.hstack([p.take(rows) for p in parts])
    if source.shape is not None:
        taken = shaped(taken, field)
    values = torch.from_numpy(taken)
    return (values if values.dtype == field.dtype else values.to(field.dtype)), None
