"""A fit's rows as one DataFrame, dealt out evenly to the workers in a repeatable order."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType

from sparktrain import checks
from sparktrain.config import TrainingConfig
from sparktrain.data.plan import TablePlan, kind_of
from sparktrain.data.shard import Arrays
from sparktrain.errors import DataError
from sparktrain.spark.columns import Columns, check_frame
from sparktrain.spark.partitions import repartition_exactly

# Spark's row ids hold the partition above these bits, and the row's place within it below.
_PLACE_BITS = 33
_FRACTION_UNITS = 10**8


class Tables:
    """`sample` has the training columns, untouched by any shuffle of ours."""

    def __init__(
        self, frame: DataFrame, validation: Any, plan: TablePlan, config: TrainingConfig
    ) -> None:
        self.spark, self._seed, self._shuffle = frame.sparkSession, config.seed, config.shuffle
        self._names = [f"c{place}" for place in range(len(plan.columns))]
        columns = Columns(frame)
        self.sample = frame.select(*columns.selected(plan))
        if isinstance(validation, str):
            self._rows = _numbered(frame, columns.selected(plan), _flag(columns, validation))
            return
        self._rows = _numbered(frame, columns.selected(plan), F.lit(False))
        if isinstance(validation, bool | int | float):
            usable = checks.is_finite(validation) and 0 < validation < 1
            wanted = "a fraction between 0 and 1, a boolean column's name, or a DataFrame"
            checks.require(usable, "validation", validation, wanted)
            self._rows = self._rows.withColumn("held_out", self._drawn(validation))
        elif validation is not None:
            check_frame("validation", validation)
            self._rows = _with_validation(self._rows, columns, validation, plan)

    def dealt(self, workers: int) -> DataFrame:
        """Partition i holds worker i's training rows, then its validation rows."""
        rows, position = self._rows, F.col("position")
        if self._shuffle:
            # Each run of n rows is dealt round from a random worker: even, and free of patterns.
            turn = _place() % workers
            worker = F.pmod(turn + F.pmod(self._hash(1, position - turn), workers), workers)
            order = F.shiftrightunsigned(self._hash(2, position), 1)
        else:
            if workers > 1:
                rows = rows.repartition(1).sortWithinPartitions("held_out", "position")
                rows = rows.withColumn("position", F.monotonically_increasing_id())
            worker, order = position % workers, position
        # Rows arrive from a shuffle in no fixed order. One key lets Spark sort them by radix.
        key = F.when(F.col("held_out"), order).otherwise(order.bitwiseOR(F.lit(-(2**63))))
        dealt = repartition_exactly(rows, workers, worker).sortWithinPartitions(key)
        return dealt.select(*self._names, "held_out")

    def _drawn(self, fraction: float) -> Column:
        """One random row of every 1/fraction in a row, so that the share is all but exact."""
        units = max(1, round(fraction * _FRACTION_UNITS))
        place = f"(position & {2**_PLACE_BITS - 1})"
        stretch = f"({place} * {units} div {_FRACTION_UNITS})"
        start, stop = (
            F.expr(f"(({stretch} + {step}) * {_FRACTION_UNITS} + {units - 1}) div {units}")
            for step in (0, 1)
        )
        first = F.col("position") - _place() + start
        return _place() == start + F.pmod(self._hash(0, first), stop - start)

    def _hash(self, purpose: int, value: Column) -> Column:
        return F.xxhash64(F.lit(int(self._seed)).cast("long"), F.lit(purpose), value)


def _place() -> Column:
    return F.col("position").bitwiseAND(2**_PLACE_BITS - 1)


def _numbered(frame: DataFrame, columns: list[Column], held_out: Column) -> DataFrame:
    position = F.monotonically_increasing_id().alias("position")
    return frame.select(*columns, held_out.alias("held_out"), position)


def _flag(columns: Columns, name: str) -> Column:
    column, spark_type = columns.find(name)
    if not isinstance(spark_type, BooleanType):
        raise DataError(
            f"validation={name!r} is {spark_type.simpleString()}, but must be a boolean column "
            "that is True for validation rows. Cast it, or compare it with a value."
        )
    return column


def _with_validation(
    rows: DataFrame, ours: Columns, validation: DataFrame, plan: TablePlan
) -> DataFrame:
    theirs = Columns(validation, "the validation DataFrame")
    differing = []
    for name in plan.columns:
        first, second = kind_of(ours.type_of(name)), kind_of(theirs.type_of(name))
        types = [columns.find(name)[1].simpleString() for columns in (ours, theirs)]
        if types[0] != types[1]:
            differing.append(
                f"column {name!r} is {types[0]} in training but {types[1]} in validation"
            )
        # The union widens both sides, which must not send integers through floats.
        widens = (first.leaf, second.leaf, first.depth) == ("float", "integer", second.depth)
        if types[0] != types[1] and (first.leaf == "other" or first != second) and not widens:
            raise DataError(f"{differing[-1]}. Cast both to one type.")
    try:
        joined = rows.union(_numbered(validation, theirs.selected(plan), F.lit(True)))
        if differing:
            joined.schema  # noqa: B018  (Connect analyses only when asked.)
    except AnalysisException as error:
        if not differing:
            raise
        raise DataError(f"{'; '.join(differing)}. Cast both to one type.") from error
    return joined


def arrays_of(batch: pa.RecordBatch, plan: TablePlan) -> Arrays:
    return dict(zip(plan.columns, batch.columns, strict=False))


def by_side(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[bool, pa.RecordBatch]]:
    """A worker's batches as (is validation, rows), none of them empty."""
    for batch in batches:
        flags = batch.column("held_out")
        if flags.null_count:
            raise DataError(
                "the validation column holds nulls, so those rows belong to neither side. "
                "Fill them, as with df.fillna(False, subset=[...])."
            )
        sides = (batch.slice(0, flags.false_count), batch.slice(flags.false_count))
        yield from ((bool(side), rows) for side, rows in enumerate(sides) if len(rows))
