"""Joining the values that tasks return: on the driver if they are small, else in a tree."""

import math
import pickle
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyspark
from pyspark.sql import DataFrame, SparkSession

from sparktrain.core import watchdog
from sparktrain.core.cluster import Cluster
from sparktrain.net import pickling
from sparktrain.spark import adapters, overrides, session, tasks
from sparktrain.spark.async_job import AsyncJob
from sparktrain.spark.broadcast import on_executor
from sparktrain.spark.rows.partitioning import repartition_exactly
from sparktrain.worker.failure import CAUGHT, Failure

_FAN_IN = 8
_MOST_DIRECT_BYTES = 2**28
# The JVM holds a job's result several times over while it hands it to Python.
_HEAP_SHARE = 1 / 12


@dataclass(frozen=True)
class Reduction:
    """`join` folds the values in sender order. `finish` runs once, at the end."""

    join: Callable[[Any, Any], Any]
    value_bytes: int
    finish: Callable[[Any], Any] | None = None

    def of(self, values: Iterable[Any], is_last: bool) -> Any:
        """The first failure, if there is one, or None if there are no values."""
        total = None
        for value in values:
            if isinstance(value, Failure):
                return value
            total = value if total is None else self.join(total, value)
        return self.finish(total) if is_last and self.finish else total


def gather(
    answers: DataFrame,
    senders: int | None,
    reduction: Reduction,
    purpose: str,
    when: str,
    limits: Cluster | None = None,
    is_barrier: bool = False,
) -> Any:
    """Run the job behind `answers`. An unknown number of senders is joined by one task.

    With `limits`, the tasks behind `answers` must limit their own time.
    """
    spark = answers.sparkSession
    room = _direct_bytes(spark)
    direct = senders is not None and senders * reduction.value_bytes <= room
    if not direct:
        timeout = limits.exchange_timeout if limits else None
        answers = _tree(answers, senders or 1, pickling.dumps_with_code(reduction), timeout)
    pieces = math.ceil(reduction.value_bytes / max(room, tasks.PART_BYTES))
    collect = answers.collect
    if not direct and pieces > 1:
        spread = repartition_exactly(answers, pieces, f"part % {pieces}")
        collect = partial(adapters.of(spark).collect_in_turn, spread)
    with nullcontext() if direct or senders is None else _few_parts_a_batch(spark):
        rows = AsyncJob(spark, purpose, collect, is_barrier).result(limits, trust_tasks=True)
    return _joined(rows, reduction, when, is_last=direct)


def gather_without_input(
    spark: SparkSession,
    count: int,
    task: Callable[[], Callable[[Any], Any]],
    senders: int,
    reduction: Reduction,
    purpose: str,
    when: str,
    limits: Cluster,
) -> Any:
    """As `gather`, for `count` tasks that get no rows. `task` calls `on_executor`."""
    if senders * reduction.value_bytes > _direct_bytes(spark):
        answers = adapters.of(spark).query_without_input(count, task(), tasks.CHUNKS)
        return gather(answers, senders, reduction, purpose, when, limits)

    def collect() -> Iterable[Any]:
        # Built within the job, or its tasks would pass for those that compute lost rows again.
        return adapters.of(spark).without_input(count, task(), tasks.CHUNKS).collect()

    rows = AsyncJob(spark, purpose, collect).result(limits, trust_tasks=True)
    return _joined(rows, reduction, when, is_last=True)


def _direct_bytes(spark: SparkSession) -> float:
    """How much a job's tasks may return to the driver at once."""
    heap_share = session.driver_heap_bytes(spark) * _HEAP_SHARE
    return min(session.max_result_bytes(spark) / 2, heap_share, _MOST_DIRECT_BYTES)


def _joined(rows: Iterable[Any], reduction: Reduction, when: str, is_last: bool) -> Any:
    """The value of chunks that have been collected. Raises a task's error."""
    total = reduction.of(tasks.opened(sorted(rows, key=lambda row: row[:2])), is_last)
    if isinstance(total, Failure):
        total.throw(when)
    return total


def _few_parts_a_batch(spark: SparkSession) -> AbstractContextManager[None]:
    """Before Spark 4, only rows limit an Arrow batch, so one would hold all of a join's values."""
    if pyspark.__version__ >= "4":
        return nullcontext()
    return overrides.overriding(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", "16")


def _tree(answers: DataFrame, senders: int, reduction: bytes, timeout: float | None) -> DataFrame:
    groups = math.ceil(senders / _FAN_IN)
    grouped = repartition_exactly(answers, groups, f"sender div {_FAN_IN} % {groups}")
    fewer = grouped.sortWithinPartitions("sender", "part").mapInArrow(
        on_executor(_join, reduction, groups == 1, timeout), tasks.CHUNKS
    )
    return fewer if groups == 1 else _tree(fewer, groups, reduction, timeout)


def _join(
    batches: tasks.Batches, reduction: bytes, is_last: bool, timeout: float | None
) -> tasks.Batches:
    index = tasks.context().partitionId()
    try:
        with watchdog.time_limit(timeout):
            values = tasks.opened(tasks.rows_of(watchdog.waiting_for(batches)))
            total = pickle.loads(reduction).of(values, is_last)
    except CAUGHT as error:
        total = Failure.of(error, index)
    tasks.drain(batches)
    yield from tasks.chunks(index, pickling.dumps(total))
