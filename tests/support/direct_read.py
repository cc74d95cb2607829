"""Holding a direct read against Spark's own rows."""

from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import functions as F

from sparktrain.spark.rows.columns import Columns
from sparktrain.spark.rows.scans import scan_of


@contextmanager
def settings(spark, values):
    for name, value in values.items():
        spark.conf.set(name, value)
    try:
        yield
    finally:
        for name in values:
            spark.conf.unset(name)


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)


def direct_rows(frame, names):
    scan = scan_of(frame, names)
    return [
        (partition, *row)
        for partition in range(len(scan.partitions))
        for batch in scan.read(partition, names)
        for row in rows_of(batch)
    ]


def rows_of(batch):
    """Times as Arrow's own integers, which no conversion to Python can move."""
    widths = {32: pa.int32(), 64: pa.int64()}
    columns = (
        c.view(widths[c.type.bit_width]) if pa.types.is_temporal(c.type) else c
        for c in batch.columns
    )
    return zip(*(column.to_pylist() for column in columns), strict=True)


def assert_sparks_rows(frame, names):
    """The same values in the same partitions and order. `repr` tells NaN and -0.0 too."""
    found = direct_rows(frame, names)
    rows = Columns(frame).select(names).select(F.spark_partition_id(), "*")
    expected = [row for batch in rows._collect_as_arrow() for row in rows_of(batch)]
    assert repr(found) == repr(expected)
    return len(found)
