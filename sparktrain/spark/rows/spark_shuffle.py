"""Resident workers' rows out of Spark's own shuffle, which can load any DataFrame."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparktrain.core import watchdog
from sparktrain.data.loading import Shards, load_shards
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shuffle import Assignment
from sparktrain.data.unsafe_arrays import restored
from sparktrain.net.tls import ConnectionLost
from sparktrain.resident.source import NoRows, RowSource, ShardCheck, ShardReader
from sparktrain.spark import private_apis, tasks
from sparktrain.spark.rows import pinning
from sparktrain.spark.rows.frames import SplitFrames, arrays_of, by_side
from sparktrain.updates.collectives import Communicator

END_MARKER = -1


class SparkSource(RowSource):
    def __init__(self, tables: SplitFrames, workers: int) -> None:
        self._tables = tables
        self._workers = workers

    def frame(self, assignment: Assignment) -> DataFrame | None:
        """One partition for each task, if they need input. This may run Spark jobs."""
        return None


class ShuffledSource(SparkSource):
    """Spark shuffles the rows into a partition for each rank, once. Later tasks read its files."""

    needs_input = True
    reads_whole_table = False

    @cached_property
    def _pinned(self) -> tuple[DataFrame, int]:
        rows = self._tables.partitioned(self._workers)
        ranked = rows.selectExpr("*", "spark_partition_id() AS rank")
        # In two partitions, because Spark may zip the children of a union that each have one.
        markers = self._tables.spark.range(0, 2, 1, 2).selectExpr(f"{END_MARKER} AS rank")
        return pinning.pinned(ranked.unionByName(markers, allowMissingColumns=True))

    def frame(self, assignment: Assignment) -> DataFrame:
        rows, partitions = self._pinned
        if partitions != self._workers + 2:
            raise NoRows
        return private_apis.joined_partitions(
            rows, [(*ranks, self._workers) for ranks in assignment]
        )

    def reader(self, assignment: Assignment) -> ShardReader:
        posing = pinning.posing_columns(self._tables.rows)
        return _ShuffleReader(self._tables.plan, assignment, posing)


@dataclass(frozen=True)
class _ShuffleReader:
    plan: ReadPlan
    assignment: Assignment
    posing: Mapping[str, pa.DataType]

    def __call__(
        self, batches: Iterable[pa.RecordBatch], index: int, peers: Communicator, check: ShardCheck
    ) -> dict[int, Shards]:
        def load(runs: Iterable[tuple[int, pa.RecordBatch]]) -> Shards:
            sides = by_side(restored(batch, self.posing) for _, batch in runs)
            pieces = ((share, arrays_of(rows, self.plan)) for share, rows in sides)
            shards = load_shards(self.plan, pieces, check)
            shards.summary.task_id = tasks.context().taskAttemptId()
            return shards

        found = {rank: load(runs) for rank, runs in groupby(_runs(batches), lambda run: run[0])}
        return {rank: found.get(rank) or load([]) for rank in self.assignment[index]}


def until_end_marker(batches: Iterable[pa.RecordBatch], column: str) -> Iterator[pa.RecordBatch]:
    """Without the last row, which must hold `END_MARKER` in `column`.

    If the task fails in the JVM, Arrow may take the stream that broke off for a whole one.
    """
    has_ended = False
    with suppress(pa.ArrowException, EOFError, OSError):
        for batch in filter(len, batches):
            has_ended = batch.column(column)[-1].as_py() == END_MARKER
            yield batch[:-1] if has_ended else batch
    if not has_ended:
        raise ConnectionLost("Spark's rows broke off before their end")


def _runs(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Each rank's rows come together, but a batch may hold the end of one and the next's start."""
    for batch in filter(len, until_end_marker(batches, "rank")):
        watchdog.count_rows(len(batch))
        ranks = batch.column("rank").to_numpy()
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(ranks)) + 1, len(batch)]):
            yield int(ranks[start]), batch.slice(start, stop - start)
