"""Fixing a query's partitions for the workers' tasks, in the form that reaches Python fastest."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from sparktrain.data.schema import ReadPlan
from sparktrain.spark import overrides, private_apis, session

_NUMBERS = (T.IntegralType, T.FloatType, T.DoubleType)
_FIXED = (T.NumericType, T.BooleanType, T.DateType, T.TimestampType, T.TimestampNTZType)
_BATCH_BYTES = "spark.sql.execution.arrow.maxBytesPerBatch"
_BATCH_ROWS = "spark.sql.execution.arrow.maxRecordsPerBatch"
_MOST_UNMEASURED_VALUES = 2**21


def pinned(rows: DataFrame) -> tuple[DataFrame, int]:
    """As `pinned_rows`, but arrays of numbers pose as bytes, which `unsafe_arrays` reads."""
    return private_apis.pinned_rows(rows, cast(T.StructType, _posing(rows.schema)))


def posing_columns(rows: DataFrame) -> dict[str, pa.DataType]:
    """The true types of the columns that `pinned` changes."""
    changed = (field for field in rows.schema if _posing(field.dataType) != field.dataType)
    return {field.name: private_apis.arrow_type(field.dataType) for field in changed}


def unmeasured(rows: DataFrame, plan: ReadPlan) -> AbstractContextManager[None]:
    """Surrounds the planning of tasks that get these rows, whose batches need no limit in bytes.

    From Spark 4 the JVM measures a batch after each row, unless that limit is the largest int.
    """
    spark = rows.sparkSession
    pairs = zip(plan.packed_columns, rows.schema, strict=False)
    is_fixed = all(isinstance(f.dataType, _FIXED) for key, f in pairs if isinstance(key, str))
    values = len(plan.columns) * int(session.setting(spark, _BATCH_ROWS, "10000"))
    if is_fixed and 0 < values <= _MOST_UNMEASURED_VALUES and spark.conf.isModifiable(_BATCH_BYTES):
        return overrides.overriding(spark, _BATCH_BYTES, str(2**31 - 1))
    return nullcontext()


def _posing(kind: T.DataType) -> T.DataType:
    """In Spark's rows, an array and a binary value are both a place and a size."""
    if isinstance(kind, T.StructType):
        fields = (T.StructField(f.name, _posing(f.dataType), f.nullable, f.metadata) for f in kind)
        return T.StructType(list(fields))
    is_numbers = isinstance(kind, T.ArrayType) and isinstance(kind.elementType, _NUMBERS)
    return T.BinaryType() if is_numbers else kind
