"""Proving from a DataFrame's plan that workers may read its Parquet files themselves."""

import re
import weakref
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame

from sparktrain.core.storage.paths import local_path, scheme_of
from sparktrain.data.expressions import Stored
from sparktrain.data.parquet import FileRange, Scan, Unreadable
from sparktrain.spark import adapters, faults, private_apis, session
from sparktrain.spark.rows.catalyst import Translator
from sparktrain.spark.rows.columns import Columns

DIRECT_READ = "spark.sparktrain.directRead"

_PARQUET = "org.apache.spark.sql.execution.datasources.parquet.ParquetFileFormat"
_LISTINGS = (
    "org.apache.spark.sql.execution.datasources.InMemoryFileIndex",
    "org.apache.spark.sql.execution.datasources.CatalogFileIndex",
)
_HARMLESS_OPTIONS = {
    # These choose the files and the schema, both of which we take from Spark.
    *("path", "paths", "basepath", "mergeschema", "pathglobfilter", "recursivefilelookup"),
    *("modifiedbefore", "modifiedafter", "timezone"),
    # These are for writing, or for dates that only Spark reads anyway.
    *("compression", "serialization.format", "datetimerebasemode", "int96rebasemode"),
}
_FIELD_IDS = "spark.sql.parquet.fieldId.read.enabled"
_UNKNOWN_PLAN: tuple[type[Exception], ...] = (*faults.SPARK_ERRORS, UnicodeDecodeError)
_RANGE = re.compile(r"path: (\S+), range: (\d+)-(\d+), partition values: ")

_derived: "weakref.WeakKeyDictionary[DataFrame, Scan]" = weakref.WeakKeyDictionary()


def derive(frame: DataFrame, scan: Scan) -> None:
    """For a DataFrame that we made, and whose plan does not show that `scan` gives its rows."""
    _derived[frame] = scan


def scan_of(frame: DataFrame, names: Sequence[str]) -> Scan:
    """How to read these columns. Raises `Unreadable`, with the reason, at any doubt."""
    if frame in _derived:
        return _derived[frame]
    spark = frame.sparkSession
    if not session.is_on(spark, DIRECT_READ, default=True):
        raise Unreadable(f"{DIRECT_READ} is off")
    if session.is_on(spark, _FIELD_IDS):
        raise Unreadable(f"{_FIELD_IDS} is on")
    try:
        return _scan(frame, names)
    except _UNKNOWN_PLAN as error:
        # Vendors' builds of Spark have plans of their own. A fault of the source comes again.
        raise Unreadable(f"its plan cannot be inspected ({type(error).__name__})") from error


def _scan(frame: DataFrame, names: Sequence[str]) -> Scan:
    spark = frame.sparkSession
    found = adapters.of(spark).file_scan(frame)
    if found is None:
        raise Unreadable("the DataFrame is more than columns and a filter over files")
    if found.format != _PARQUET or found.listing not in _LISTINGS or found.is_bucketed:
        raise Unreadable("the source is not plain Parquet")
    if unknown := sorted({option.lower() for option in found.options} - _HARMLESS_OPTIONS):
        raise Unreadable(f"the source has the option {unknown[0]!r}")
    translator = Translator(found, session.time_zone(spark))
    columns = Columns(frame)
    computed = {}
    for name in names:
        if (position := columns.position(name)) is None:
            raise Unreadable(f"column {name!r} is a struct's field")
        computed[name] = translator.column(position)
    scan = Scan([], computed, translator.condition())
    is_selection = not scan.condition and all(isinstance(c, Stored) for c in computed.values())
    if (found.is_table or not is_selection) and private_apis.is_extended(spark):
        raise Unreadable("the session has extensions, which may guard tables or compute otherwise")
    if scan.types.keys() <= set(found.partition_columns):
        raise Unreadable("only partition columns are used")
    return replace(scan, partitions=_partitions(found, scan.types))


def _partitions(
    found: private_apis.FileScan, types: dict[str, pa.DataType]
) -> list[list[FileRange]]:
    listed = [(files, _RANGE.findall(files.text)) for files in found.partitions()]
    sizes: dict[str, int] = {}
    for files, ranges in listed:
        if len(ranges) != files.ranges:
            raise Unreadable("its plan lists files in an unknown form")
        for uri, _, stop in ranges:
            sizes[uri] = max(sizes.get(uri, 0), int(stop))
    # Only Spark's own file systems are sure to have the endpoint and the role that listed them.
    if remote := next((uri for uri in sizes if local_path(uri) is None), None):
        raise Unreadable(f"its files are on {scheme_of(remote)}:, which Spark reads")
    # A catalog can give one folder to two partitions, and then the folder does not tell the values.
    every = [file for _, ranges in listed for file in ranges]
    if len(set(every)) < len(every) and types.keys() & set(found.partition_columns):
        raise Unreadable("it lists some files twice")
    by_folder: dict[str, dict[str, object]] = {}

    def constants(files: private_apis.FilePartition, index: int, uri: str) -> dict[str, object]:
        folder = uri.rpartition("/")[0]
        if folder not in by_folder:
            by_folder[folder] = {
                name: files.value(index, column, types[name])
                for column, name in enumerate(found.partition_columns)
                if name in types
            }
        return by_folder[folder]

    return [
        [
            FileRange(uri, int(start), int(stop), sizes[uri], constants(files, index, uri))
            for index, (uri, start, stop) in enumerate(ranges)
        ]
        for files, ranges in listed
    ]
