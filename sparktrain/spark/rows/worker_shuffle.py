"""Two ways for resident workers to get their rows without Spark's shuffle, and the choice.

Both give a rank the rows of `SplitFrames.partitioned`, in the same order.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparktrain.core.log import log
from sparktrain.data.loading import Shards, load_shards, narrowed
from sparktrain.data.parquet import Scan, Unreadable
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shuffle import ROW_INDEX_BITS, Assignment, shuffled
from sparktrain.data.split import Method
from sparktrain.data.unsafe_arrays import restored
from sparktrain.resident.source import ShardCheck
from sparktrain.resident.worker_group import TaskLost
from sparktrain.spark import adapters, private_apis, session
from sparktrain.spark.plans import Plan
from sparktrain.spark.rows import pinning
from sparktrain.spark.rows.frames import SplitFrames, arrays_of, head_of
from sparktrain.spark.rows.spark_shuffle import (
    END_MARKER,
    ShuffledSource,
    SparkSource,
    until_end_marker,
)
from sparktrain.updates.collectives import Communicator

WORKER_SHUFFLE = "spark.sparktrain.workerShuffle"

# Below this, Spark's shuffle costs next to nothing, and its files spare a recovery the source.
_SMALLEST_PACKED_BYTES = 2**23
# Spark's shuffle about doubles the work, so it pays once it can use more than twice the slots.
_MOST_SLOTS_A_WORKER = 2


@dataclass(frozen=True)
class _Reader:
    """Loads a task's ranks, together with the other tasks of `assignment`.

    Attributes:
        fraction: The share of the rows that workers hold out by their hashes, if any.
        scans: For a direct read, the training files and then any validation files.
        flag: For a direct read, the column that marks validation rows.
        posing: Where Spark reads, the types of the columns whose arrays it sends as bytes.
    """

    plan: ReadPlan
    workers: int
    assignment: Assignment
    fraction: float | None
    scans: Sequence[Scan] = ()
    flag: str | None = None
    posing: Mapping[str, pa.DataType] = field(default_factory=dict)

    def __call__(
        self, batches: Iterable[pa.RecordBatch], index: int, peers: Communicator, check: ShardCheck
    ) -> dict[int, Shards]:
        plan = self.plan
        rows = self._read(index) if self.scans else self._received(batches)
        rows = (narrowed(batch, plan) for batch in self._tried_first(rows, check))
        by_rank = shuffled(
            rows, plan.seed, self.workers, self.assignment, index, peers.all_to_all, plan.memory
        )
        return {
            rank: load_shards(
                plan,
                ((self.fraction or side, arrays_of(batch, plan)) for side, batch in pieces),
                check,
            )
            for rank, pieces in by_rank.items()
        }

    def _tried_first(
        self, batches: Iterable[pa.RecordBatch], check: ShardCheck
    ) -> Iterator[pa.RecordBatch]:
        """No row leaves the shuffle before all have entered it, which is late for a mistake."""
        for position, batch in enumerate(batches):
            if not position and (head := head_of(batch, self.plan)) is not None:
                check(head)
            yield batch

    def _received(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, until_end_marker(batches, "row_id")):
            yield restored(batch, self.posing)

    def _read(self, index: int) -> Iterator[pa.RecordBatch]:
        """Every n-th partition of the files, as `SplitFrames.rows` has it."""
        columns = [*self.plan.packed_columns, *filter(None, [self.flag])]
        partitions = [
            (bool(side), scan, partition)
            for side, scan in enumerate(self.scans)
            for partition in range(len(scan.partitions))
        ]
        for is_validation, scan, partition in partitions[index :: len(self.assignment)]:
            first = partition << ROW_INDEX_BITS
            for batch in scan.read(partition, columns):
                held_out = [] if self.flag else [pa.repeat(is_validation, len(batch))]
                row_ids = pa.array(np.arange(first, first + len(batch)))
                names = [*batch.schema.names[: len(self.plan.packed_columns)], "held_out", "row_id"]
                yield pa.record_batch([*batch.columns, *held_out, row_ids], names=names)
                first += len(batch)


class DirectSource(SparkSource):
    """Workers read Parquet files themselves. A task that is running can load more ranks."""

    needs_input = False
    reads_whole_table = True

    def reader(self, assignment: Assignment) -> _Reader:
        tables = self._tables
        scans, fraction = tables.scans, _fraction(tables)
        assert not isinstance(scans, Unreadable)
        return _Reader(tables.plan, self._workers, assignment, fraction, scans, tables.flag)


class PackedSource(SparkSource):
    """Spark computes the rows within the workers' own tasks, with scalar columns packed."""

    needs_input = True
    reads_whole_table = True

    @cached_property
    def _pinned(self) -> tuple[DataFrame, int]:
        """The rows, and after them a partition with one end marker for each possible task."""
        ends = self._tables.spark.range(self._workers, numPartitions=self._workers)
        markers = ends.selectExpr("false AS held_out", f"{END_MARKER}L AS row_id")
        rows = self._tables.rows.unionByName(markers, allowMissingColumns=True)
        return pinning.pinned(rows)

    def frame(self, assignment: Assignment) -> DataFrame:
        rows, partitions = self._pinned
        first_marker = partitions - self._workers
        tasks = len(assignment)
        groups = [[*range(task, first_marker, tasks), first_marker + task] for task in range(tasks)]
        return private_apis.joined_partitions(rows, groups)

    def reader(self, assignment: Assignment) -> _Reader:
        tables = self._tables
        posing = pinning.posing_columns(tables.rows)
        return _Reader(tables.plan, self._workers, assignment, _fraction(tables), posing=posing)


def fastest_source(
    tables: SplitFrames, workers: int, failed: Unreadable | None = None
) -> SparkSource:
    """Logs the choice, and its reason. `failed` is what ended a direct read of these tables."""
    if reason := _need_for_spark_shuffle(tables):
        log.debug("Spark reads and shuffles the rows, because %s", reason)
        return ShuffledSource(tables, workers)
    scans = failed or tables.scans
    if not isinstance(scans, Unreadable):
        log.debug("workers read the Parquet files directly")
        return DirectSource(tables, workers)
    if reason := _gain_from_spark_shuffle(tables, workers):
        log.debug("Spark reads and shuffles the rows, because %s, and %s", scans, reason)
        return ShuffledSource(tables, workers)
    log.debug("Spark reads the rows and workers shuffle them, because %s", scans)
    return PackedSource(tables, workers)


def safer_source(
    source: SparkSource, error: Exception, tables: SplitFrames, workers: int
) -> SparkSource | None:
    """What to load from after this error, if another source may do better."""
    if isinstance(source, DirectSource) and isinstance(error, Unreadable):
        return fastest_source(tables, workers, error)
    if isinstance(source, PackedSource) and isinstance(error, TaskLost):
        # In a stage of its own, Spark retries the query and reports its errors as the query's.
        log.debug("Spark reads and shuffles the rows, because of an error: %s", error)
        return ShuffledSource(tables, workers)
    return None


def _fraction(tables: SplitFrames) -> float | None:
    draw = tables.draw
    return draw.split.fraction if draw and draw.method == Method.HASH else None


def _need_for_spark_shuffle(tables: SplitFrames) -> str | None:
    if not session.is_on(tables.spark, WORKER_SHUFFLE, default=True):
        return f"{WORKER_SHUFFLE} is off"
    if not tables.plan.shuffle:
        return "shuffle=False keeps the table's order"
    if tables.plan.group_column:
        return "a group's rows must come together"
    if tables.draw and tables.draw.method not in (Method.HASH, Method.KEY):
        return "only Spark can draw this validation fraction"
    return None


def _gain_from_spark_shuffle(tables: SplitFrames, workers: int) -> str | None:
    if session.most_slots(tables.spark) > _MOST_SLOTS_A_WORKER * workers:
        return "it can use more task slots than the workers have"
    adapter = adapters.of(tables.spark)
    if (adapter.estimated_bytes(tables.rows) or 0) < _SMALLEST_PACKED_BYTES:
        return "the table is small"
    plan = adapter.plan(tables.rows)
    # A second Python process in each task would compete with ours for the slot's memory.
    if Plan.RUNS_PYTHON in plan:
        return "the query may run Python"
    if Plan.SHUFFLES in plan:
        return "the query has a shuffle, whose order a recovery could not repeat"
    return None
