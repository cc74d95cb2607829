"""Which of a Parquet file's dates and timestamps Spark reads as they stand.

By a file's writer and the session's settings, Spark moves old ones from the Julian calendar, or
refuses them. Later ones are the same in both calendars and in every time zone.
"""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_DAY_MICROSECONDS = 24 * 3600 * 10**6
# In days from 1970: 1582-10-15 and 1900-01-01.
_FIRST_SURE_DATE = -141_427
_FIRST_SURE_TIMESTAMP = -25_567
# Arrow's calendar has these days, which reach well past the years 1 to 9999.
_MOST_DAYS = 10**7
_MICROSECONDS = {"milliseconds": 1000, "microseconds": 1}
_LEGACY = (b"org.apache.spark.legacyDateTime", b"org.apache.spark.legacyINT96")


def stores(footer: pq.FileMetaData, column: pq.ColumnSchema, kind: pa.DataType) -> bool:
    """Whether a file's column holds timestamps of this kind, with or without a zone."""
    if column.physical_type == "INT96":
        # Spark may shift those of other writers, and some have a negative time of day.
        return kind.tz is not None and (footer.created_by or "").startswith("parquet-mr")
    logical = json.loads(column.logical_type.to_json())
    has_zone = logical.get("isAdjustedToUTC")
    return logical.get("timeUnit") in _MICROSECONDS and has_zone == (kind.tz is not None)


def is_proleptic(footer: pq.FileMetaData) -> bool:
    """Whether Spark wrote the file in Arrow's calendar. Spark too compares versions as text."""
    notes = footer.metadata or {}
    is_recent = notes.get(b"org.apache.spark.version", b"") >= b"3.1.0"
    return is_recent and not any(key in notes for key in _LEGACY)


def are_sure(values: pa.Array, is_proleptic: bool) -> bool:
    is_date = pa.types.is_date(values.type)
    low, high = pc.min_max(values.view(pa.int32() if is_date else pa.int64())).as_py().values()
    return low is None or _is_sure(low, high, is_date, is_proleptic)


def span(statistics: pq.Statistics, kind: pa.DataType) -> tuple[int, int] | None:
    """A row group's first and last day or microsecond, if they are Spark's too."""
    is_date = pa.types.is_date(kind)
    unit = (
        1 if is_date else _MICROSECONDS[json.loads(statistics.logical_type.to_json())["timeUnit"]]
    )
    low, high = statistics.min_raw * unit, statistics.max_raw * unit
    return (low, high) if _is_sure(low, high, is_date, is_proleptic=False) else None


def _is_sure(low: int, high: int, is_date: bool, is_proleptic: bool) -> bool:
    day, first = (1, _FIRST_SURE_DATE) if is_date else (_DAY_MICROSECONDS, _FIRST_SURE_TIMESTAMP)
    return low >= (-_MOST_DAYS if is_proleptic else first) * day and high <= _MOST_DAYS * day
