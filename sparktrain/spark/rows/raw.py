"""Running functions over a DataFrame's rows where they lie, as Arrow batches.

Workers read plain Parquet files themselves, so Spark then converts no row.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, Protocol, Self, TypeVar

import pyarrow as pa
import torch
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.core import watchdog
from sparktrain.core.cluster import Cluster
from sparktrain.data.expressions import Stored
from sparktrain.data.parquet import Scan, Unreadable
from sparktrain.data.schema import Pack, alias
from sparktrain.data.shuffle import CHUNK_BYTES
from sparktrain.spark import adapters, session, tasks
from sparktrain.spark.broadcast import Broadcast, on_executor, send, share
from sparktrain.spark.gathering import Reduction, gather, gather_without_input
from sparktrain.spark.rows import scans
from sparktrain.spark.rows.columns import Columns

Batches = Iterable[pa.RecordBatch]

# A function's cost in Python is for each column of each batch, so a batch has thousands of rows.
_BYTES_A_COLUMN = 2**15
_LEAST_BYTES = 2**24
_MOST_BYTES = 2**27
_SQL_TYPES = {"bool": "boolean", "int32": "int", "int64": "long"}


class Mergeable(Protocol):
    def merge(self, other: Self) -> Self: ...


Part = TypeVar("Part", bound=Mergeable)


@dataclass(frozen=True)
class _Fold:
    function: Callable[[Batches], Mergeable]
    names: Sequence[str]
    scan: Scan | None
    tasks: int = 0
    limit: int = 0
    device: str = "cpu"


class RawRows:
    """Some columns of a DataFrame. Functions get them under `names`, in large batches."""

    def __init__(self, frame: DataFrame, names: Sequence[str], limits: Cluster | None) -> None:
        self._frame = frame
        self.spark = frame.sparkSession
        self._names = list(names)
        self._limits = limits or session.inference_limits(self.spark)
        self._groups = self._limit = 0
        self._keys: set[str] = set()
        self._scan: Scan | None = None
        with suppress(Unreadable):
            self._scan = scans.scan_of(frame, names)

    def grouped(self, groups: int, keys: Sequence[str]) -> "RawRows":
        """In so many partitions, each of which has all the rows with some values of `keys`."""
        grouped = copy.copy(self)
        vars(grouped).pop("_selected", None)
        grouped._groups = groups if keys else 1
        grouped._keys = set(keys)
        grouped._scan = None
        if self._scan and grouped._groups == 1:
            grouped._scan = replace(self._scan, partitions=[[*chain(*self._scan.partitions)]])
        return grouped

    def head(self, rows: int) -> "RawRows":
        """The first rows, which one task reads."""
        head = self.grouped(1, ())
        head._limit = rows
        return head

    @cached_property
    def _selected(self) -> DataFrame:
        """As one struct, because PySpark calls the JVM several times for each column."""
        rows = self._frame.select(Columns(self._frame).as_struct(self._names).alias("cells"))
        if self._limit:
            return rows.coalesce(1).limit(self._limit)
        if not self._groups:
            return rows
        rows = rows.withColumn("place", F.monotonically_increasing_id())
        fields = (f"cells.c{index}" for index, name in enumerate(self._names) if name in self._keys)
        keys = [F.expr(f"struct({', '.join(fields)})")] if self._groups > 1 else []
        # Rows arrive from a shuffle in no fixed order.
        return rows.repartition(self._groups, *keys).sortWithinPartitions("place").drop("place")

    def fold(self, function: Callable[[Batches], Part], purpose: str, part_bytes: int) -> Part:
        """One Spark job. Each task calls `function` once, and the parts are merged."""
        spark = self.spark
        slots = 0 if session.allocates_dynamically(spark) else adapters.of(spark).known_slots()
        if self._scan is not None:
            count = max(1, min(len(self._scan.partitions), slots or len(self._scan.partitions)))
            fold = _Fold(function, self._names, self._scan, count, self._limit)
            try:
                return self._run(fold, None, count, purpose, part_bytes)
            except Unreadable:
                self._scan = None
        rows = self._selected.coalesce(slots) if slots and not self._groups else self._selected
        fold = _Fold(function, self._names, None)
        return self._run(fold, rows, self._groups or slots or None, purpose, part_bytes)

    def _run(
        self, fold: _Fold, rows: DataFrame | None, senders: int | None, purpose: str, size: int
    ) -> Any:
        spark, limits = self.spark, self._limits
        reduction = Reduction(_merged, size)
        when = f"while it was to {purpose}"
        broadcast = send(spark, fold, {})
        try:
            task = partial(on_executor, tasks.answer, broadcast, limits.exchange_timeout, _fold)
            if rows is None:
                return gather_without_input(
                    spark, fold.tasks, task, fold.tasks, reduction, purpose, when, limits
                )
            answers = rows.mapInArrow(task(), tasks.CHUNKS)
            total = gather(answers, senders, reduction, purpose, when, limits)
        finally:
            broadcast.release()
        return fold.function(()) if total is None else total

    def mapped(self, function: Callable[[Batches], Batches], columns: pa.Schema) -> DataFrame:
        """Lazily, what `function` makes of each partition. It must give the same every time."""
        types = ", ".join(f"`{field.name}` {_sql_type(field.type)}" for field in columns)
        work = on_executor(_map, share(self.spark, function, {}), self._names)
        frame = self._selected.mapInArrow(work, types)
        if scan := self._scan:
            stored = {field.name: Stored(field.name, field.type) for field in columns}
            mapped = _MappedScan(
                scan.partitions, stored, source=scan, names=self._names, function=function
            )
            scans.derive(frame, mapped)
        return frame


@dataclass(frozen=True, kw_only=True)
class _MappedScan(Scan):
    """Gives the rows of `RawRows.mapped`, in the same partitions and order."""

    source: Scan
    names: Sequence[str]
    function: Callable[[Batches], Batches]

    def read(self, partition: int, columns: Sequence[Pack | str]) -> Iterator[pa.RecordBatch]:
        aliases = [alias(index, name) for index, name in enumerate(columns)]
        for batch in _applied(self.function, self.source.read(partition, self.names), self.names):
            yield pa.record_batch(batch.select(columns).columns, names=aliases)

    def count(self, limit: int, most_files: int) -> int | None:
        return self.source.count(limit, most_files)


def _sql_type(kind: pa.DataType) -> str:
    if pa.types.is_list(kind):
        return f"array<{_sql_type(kind.value_type)}>"
    return _SQL_TYPES.get(str(kind), str(kind))


def _merged(first: Part, second: Part) -> Part:
    return first.merge(second)


def _fold(batches: Batches, fold: _Fold, device: torch.device) -> Mergeable:
    if (scan := fold.scan) is None:
        batches = map(_unpacked, batches)
    else:
        own = range(tasks.context().partitionId(), len(scan.partitions), fold.tasks)
        batches = (batch for partition in own for batch in scan.read(partition, fold.names))
    return fold.function(
        _in_large_batches(_first(batches, fold.limit) if fold.limit else batches, fold.names)
    )


def _unpacked(batch: pa.RecordBatch) -> pa.RecordBatch:
    return pa.RecordBatch.from_struct_array(batch.column(0))


def _first(batches: Batches, rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch[:rows]
        if (rows := rows - len(batch)) <= 0:
            return


def _map(batches: Batches, broadcast: Broadcast, names: Sequence[str]) -> tasks.Batches:
    return _applied(tasks.unpack(broadcast), map(_unpacked, batches), names)


def _applied(
    function: Callable[[Batches], Batches], batches: Batches, names: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    for batch in function(_in_large_batches(batches, names)):
        step = max(1, len(batch) * CHUNK_BYTES // max(1, batch.get_total_buffer_size()))
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _in_large_batches(batches: Batches, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    wanted = min(max(_LEAST_BYTES, _BYTES_A_COLUMN * len(names)), _MOST_BYTES)
    held: list[pa.RecordBatch] = []
    size = 0

    def taken() -> list[pa.RecordBatch]:
        table = pa.Table.from_batches(held).rename_columns(names)
        held.clear()
        return table.combine_chunks().to_batches()

    for batch in filter(len, batches):
        watchdog.tick()
        held.append(batch)
        size += batch.get_total_buffer_size()
        if size >= wanted:
            size = 0
            yield from taken()
    yield from taken() if held else ()
