"""Joining the values that tasks return: on the driver if they are small, else in a tree."""

import math
import pickle
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from pyspark.sql import DataFrame

from sparktrain.spark import pickling, session, tasks
from sparktrain.spark.background import Background
from sparktrain.spark.partitions import repartition_exactly
from sparktrain.spark.shipping import on_executor
from sparktrain.worker.failure import Failure

_FAN_IN = 8
_MOST_DIRECT_BYTES = 2**28


@dataclass(frozen=True)
class Reduction:
    """`join` folds the values in sender order. `finish` runs once, on the whole."""

    join: Callable[[Any, Any], Any]
    value_bytes: int
    finish: Callable[[Any], Any] | None = None

    def of(self, values: Iterable[Any], is_last: bool) -> Any:
        """The first failure, if there is one, or None if there are no values."""
        whole = None
        for value in values:
            if isinstance(value, Failure):
                return value
            whole = value if whole is None else self.join(whole, value)
        return self.finish(whole) if is_last and self.finish else whole


def gather(
    answers: DataFrame, senders: int | None, reduction: Reduction, purpose: str, when: str
) -> Any:
    """Run the job behind `answers`. An unknown number of senders is joined by one task."""
    spark = answers.sparkSession
    room = min(session.max_result_bytes(spark) / 2, _MOST_DIRECT_BYTES)
    direct = senders is not None and senders * reduction.value_bytes <= room
    if not direct:
        answers = _tree(answers, senders or 1, pickling.dumps_with_code(reduction))
    pieces = math.ceil(reduction.value_bytes / max(room, tasks.PART_BYTES))
    if direct or pieces <= 1:
        rows = Background(spark, purpose, answers.collect).result()
    else:
        # Spark's limit holds for each job, and this iterator runs one a partition.
        spread = repartition_exactly(answers, pieces, f"part % {pieces}")
        rows = Background(spark, purpose, lambda: list(spread.toLocalIterator())).result()
    whole = reduction.of(tasks.opened(sorted(rows, key=lambda row: row[:2])), is_last=direct)
    if isinstance(whole, Failure):
        whole.throw(when)
    return whole


def _tree(answers: DataFrame, senders: int, reduction: bytes) -> DataFrame:
    groups = math.ceil(senders / _FAN_IN)
    grouped = repartition_exactly(answers, groups, f"sender div {_FAN_IN} % {groups}")
    joined = grouped.sortWithinPartitions("sender", "part").mapInArrow(
        on_executor(_join, reduction, groups == 1), tasks.PARCELS
    )
    return joined if groups == 1 else _tree(joined, groups, reduction)


def _join(batches: tasks.Batches, reduction: bytes, is_last: bool) -> tasks.Batches:
    number = tasks.context().partitionId()
    try:
        whole = pickle.loads(reduction).of(tasks.opened(tasks.rows_of(batches)), is_last)
    except Exception as error:
        whole = Failure.of(error, number)
    tasks.drain(batches)
    yield from tasks.parcels(number, pickling.dumps(whole))
