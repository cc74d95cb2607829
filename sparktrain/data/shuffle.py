"""The workers' own shuffle: each sends the rows that it reads to their ranks, which sort them.

A row's rank and its position there follow from the seed and from its `row_id`, which is Spark's
`monotonically_increasing_id`. `SplitFrames.partitioned` has the same two formulas in SQL. So a rank
gets the same rows in the same order from either shuffle, whoever read them and whenever they
arrive.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from sparktrain.core import watchdog
from sparktrain.core.errors import DataError
from sparktrain.data.schema import is_number
from sparktrain.data.scratch import BatchSpool, release

# The ranks that each task loads.
Assignment = Sequence[tuple[int, ...]]
# Takes a message of bytes for each task, and returns one from each.
AllToAll = Callable[[list[np.ndarray]], list[np.ndarray]]

# Spark's row ids hold the row's index within its partition in their lowest bits.
ROW_INDEX_BITS = 33
# What a task reads between two exchanges, and what it sorts at once. They bound its memory.
CHUNK_BYTES = 2**23
RUN_BYTES = 2**25
_SMALLEST_RUN_BYTES = 2**22
# As many as Spark sends at once. The search for repeated rows looks within such a batch.
_BATCH_ROWS = 10_000

_HELD_OUT = 2**63
_PRIMES = (
    0x9E3779B185EBCA87,
    0xC2B2AE3D27D4EB4F,
    0x165667B19E3779F9,
    0x85EBCA77C2B2AE63,
    0x27D4EB2F165667C5,
)


def shuffled(
    batches: Iterable[pa.RecordBatch],
    seed: int,
    workers: int,
    assignment: Assignment,
    index: int,
    all_to_all: AllToAll,
    memory: int | None,
) -> dict[int, Iterator[tuple[bool, pa.RecordBatch]]]:
    """The rows of task `index`'s ranks, as (is validation, rows). All tasks call this together.

    Args:
        batches: This task's part of the table, whose last columns are `held_out` and `row_id`.
        assignment: Rows of other ranks than these are dropped. A task without any only reads.
        memory: As `ReadPlan.memory`.
    """
    local = assignment[index]
    sorters = [Sorter(max(RUN_BYTES // len(local), _SMALLEST_RUN_BYTES), memory) for _ in local]
    chunks = (_by_rank(chunk, seed, workers) for chunk in _chunks(batches))
    while True:
        by_rank = next(chunks, None)
        # A task that has no more rows sends empty messages, until all do.
        messages = [np.empty(0, np.uint8)] * len(assignment)
        if by_rank is not None:
            for task, ranks in enumerate(assignment):
                if task != index:
                    messages[task] = _message([by_rank[rank] for rank in ranks], by_rank[0].schema)
            for sorter, rank in zip(sorters, local, strict=True):
                sorter.add(by_rank[rank], is_slice=True)
        received = list(filter(len, all_to_all(messages))) if len(assignment) > 1 else []
        for message in received:
            for sorter, rows in zip(
                sorters, pa.ipc.open_stream(pa.py_buffer(message)), strict=True
            ):
                sorter.add(rows)
        if by_rank is None and not received:
            return {rank: sorter.finish() for rank, sorter in zip(local, sorters, strict=True)}


def ranks_of(row_ids: np.ndarray, seed: int, workers: int) -> np.ndarray:
    """Each run of n rows goes round from a random rank: even, and free of patterns."""
    turn = (row_ids & (2**ROW_INDEX_BITS - 1)) % workers
    return (turn + seeded_hash(seed, 1, row_ids - turn).view(np.int64) % workers) % workers


def sort_keys(row_ids: np.ndarray, held_out: np.ndarray, seed: int) -> np.ndarray:
    """A random order, with validation rows last."""
    keys = seeded_hash(seed, 2, row_ids) >> np.uint64(1)
    keys[held_out] |= np.uint64(_HELD_OUT)
    return keys


def seeded_hash(seed: int, purpose: int, values: np.ndarray) -> np.ndarray:
    """Spark's `xxhash64(seed, purpose, value)` of a bigint, an int and a bigint."""
    state = _hash_long(np.array([int(seed) % 2**64], np.uint64), np.array([42], np.uint64))
    first, second, third, _, fifth = map(np.uint64, _PRIMES)
    state = (state + fifth + np.uint64(4)) ^ (np.array([purpose], np.uint64) * first)
    return _hash_long(values.view(np.uint64), _avalanche(_rotated(state, 23) * second + third))


def _hash_long(values: np.ndarray, seed: np.ndarray) -> np.ndarray:
    first, second, _, fourth, fifth = map(np.uint64, _PRIMES)
    state = (seed + fifth + np.uint64(8)) ^ (_rotated(values * second, 31) * first)
    return _avalanche(_rotated(state, 27) * first + fourth)


def _rotated(words: np.ndarray, bits: int) -> np.ndarray:
    return words << np.uint64(bits) | words >> np.uint64(64 - bits)


def _avalanche(words: np.ndarray) -> np.ndarray:
    for shift, factor in ((33, _PRIMES[1]), (29, _PRIMES[2])):
        words = (words ^ words >> np.uint64(shift)) * np.uint64(factor)
    return words ^ words >> np.uint64(32)


def check_flags(held_out: pa.Array) -> None:
    if held_out.null_count:
        raise DataError(
            "the validation column holds nulls, so those rows belong to neither side. "
            "Fill them, as with df.fillna(False, subset=[...])."
        )


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[list[pa.RecordBatch]]:
    """Small batches together, so that tiny files do not cost an exchange each."""
    chunk: list[pa.RecordBatch] = []
    size = 0
    for batch in filter(len, batches):
        watchdog.tick()
        watchdog.count_rows(len(batch))
        chunk.append(batch)
        size += batch.nbytes
        if size >= CHUNK_BYTES // 2:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


def _by_rank(chunk: list[pa.RecordBatch], seed: int, workers: int) -> list[pa.RecordBatch]:
    """Each rank's rows, with a sort key in place of `held_out` and `row_id`."""
    *columns, held_out, ids = _joined(chunk)
    check_flags(held_out)
    row_ids = ids.to_numpy()
    ranks = ranks_of(row_ids, seed, workers).astype(np.min_scalar_type(workers))
    keys = sort_keys(row_ids, held_out.to_numpy(zero_copy_only=False), seed)
    names = [*chunk[0].schema.names[:-2], "key"]
    ordered = _taken([*columns, pa.array(keys)], ranks.argsort(kind="stable"), names)
    ends = np.bincount(ranks, minlength=workers).cumsum().tolist()
    return [ordered[start:stop] for start, stop in pairwise([0, *ends])]


def _message(batches: list[pa.RecordBatch], schema: pa.Schema) -> np.ndarray:
    def written(sink: pa.NativeFile) -> pa.NativeFile:
        with pa.ipc.new_stream(sink, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        return sink

    # Measured first, because a buffer that grows is copied.
    message = pa.allocate_buffer(written(pa.MockOutputStream()).size())
    written(pa.FixedSizeBufferWriter(message))
    return np.frombuffer(message, np.uint8)


class Sorter:
    """An external merge sort of rows by their last column, whose keys are spread evenly.

    It sorts runs of `run_bytes` and writes them to a scratch file. Then it cuts the keys into
    ranges of about that size, and sorts what the runs hold of each range.
    """

    def __init__(self, run_bytes: int, memory: int | None) -> None:
        self._memory = memory
        self._run_bytes = run_bytes
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._spool: BatchSpool | None = None

    def add(self, rows: pa.RecordBatch, is_slice: bool = False) -> None:
        """A slice is copied if it is a small part of the memory that it would keep alive."""
        if not len(rows):
            return
        if is_slice and rows.get_total_buffer_size() > 3 * rows.nbytes:
            rows = _taken(rows.columns, np.arange(len(rows)), rows.schema.names)
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes >= self._run_bytes:
            run = self._run()
            self._spool = self._spool or BatchSpool(run.schema, self._memory)
            self._spool.append(run)

    def finish(self) -> Iterator[tuple[bool, pa.RecordBatch]]:
        """All rows in order and without their keys, as (is validation, rows)."""
        runs = list(self._spool.finish()) if self._spool else []
        runs += [self._run()] if self._held else []
        for low in (0, _HELD_OUT):
            side = self._between(runs, low, low + _HELD_OUT)
            ranges = math.ceil(sum(run.nbytes for run in side) / self._run_bytes)
            for index in range(ranges):
                bounds = (low + _HELD_OUT * step // ranges for step in (index, index + 1))
                if not (parts := self._between(side, *bounds)):
                    continue
                rows = parts[0] if len(parts) == 1 else _sorted(parts)
                rows = rows.select(range(rows.num_columns - 1))
                for start in range(0, len(rows), _BATCH_ROWS):
                    watchdog.tick()
                    yield bool(low), rows.slice(start, _BATCH_ROWS)
        self._spool = None

    def _between(self, runs: list[pa.RecordBatch], low: int, high: int) -> list[pa.RecordBatch]:
        if self._spool and self._spool.mapping:
            release(self._spool.mapping)
        parts = []
        for run in runs:
            keys = run.column(run.num_columns - 1).to_numpy()
            start = keys.searchsorted(np.uint64(low))
            parts.append(run[start : keys.searchsorted(np.uint64(high - 1), side="right")])
        return list(filter(len, parts))

    def _run(self) -> pa.RecordBatch:
        held = self._held
        self._held = []
        self._held_bytes = 0
        return _sorted(held)


def _sorted(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    columns = _joined(batches)
    return _taken(columns, columns[-1].to_numpy().argsort(), batches[0].schema.names)


def _joined(batches: list[pa.RecordBatch]) -> list[pa.Array]:
    if len(batches) == 1:
        return batches[0].columns
    return [pa.concat_arrays(parts) for parts in zip(*(b.columns for b in batches), strict=True)]


def _taken(columns: list[pa.Array], rows: np.ndarray, names: list[str]) -> pa.RecordBatch:
    return pa.record_batch([_take(column, rows) for column in columns], names=names)


def _take(column: pa.Array, rows: np.ndarray) -> pa.Array:
    """Arrow takes a list's elements one by one, where rows of one length can be copied whole."""
    kind = column.type
    if column.null_count:
        return column.take(rows)
    if pa.types.is_struct(kind) and kind.num_fields:
        children = [_take(child, rows) for child in column.flatten()]
        return pa.StructArray.from_arrays(children, fields=list(kind))
    if pa.types.is_list(kind) and is_number(kind.value_type):
        lengths = np.diff(column.offsets.to_numpy())
        values = column.flatten()
        if not values.null_count and lengths.min() == lengths.max() > 0:
            matrix = values.to_numpy().reshape(len(column), -1)
            return lists_of(pa.array(matrix.take(rows, axis=0).reshape(-1)), len(rows), kind)
    return column.take(rows)


def lists_of(values: pa.Array, rows: int, kind: pa.DataType | None = None) -> pa.Array:
    """The values, cut into this many lists of one length."""
    offsets = np.arange(rows + 1, dtype=np.int32) * np.int32(len(values) // rows)
    return pa.ListArray.from_arrays(offsets, values, type=kind)
