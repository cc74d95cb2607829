"""Reading a table with Spark's own readers."""

from argparse import Namespace
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame, SparkSession

from sparktrain.cli.csv_files import CsvFiles
from sparktrain.cli.printing import print_table
from sparktrain.core import checks
from sparktrain.core.errors import DataError
from sparktrain.driver.listeners.progress_bar import default_listener, showing_wait
from sparktrain.ml.tabular import preparing
from sparktrain.spark.faults import jvm_causes
from sparktrain.spark.rows.raw import RawRows
from sparktrain.tabular.columns.formats import DATE_ORDERS, DESCRIPTIONS
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema
from sparktrain.tabular.columns.survey import Survey
from sparktrain.tabular.holdout import Holdout
from sparktrain.tabular.passes import Sides

FILE_FORMATS = ("parquet", "orc", "csv")
FORMATS = (*FILE_FORMATS, "table")

_NOT_FOUND = ("PATH_NOT_FOUND", "TABLE_OR_VIEW_NOT_FOUND")
_CSV_HINT = (
    " For another separator add --read-option sep=';', and for another encoding than UTF-8 "
    "--read-option encoding=NAME."
)


def format_by_extension(path: str, tsv: str | None = None) -> str | None:
    name = path.lower().rstrip("/").removesuffix(".gz").removesuffix(".bz2")
    kinds = {kind: kind for kind in FILE_FORMATS} | {"tsv": tsv}
    return next((kind for suffix, kind in kinds.items() if name.endswith(f".{suffix}")), None)


class InputTable:
    """A job's --input, or another `source`, as a DataFrame. It should have the columns `names`.

    `unnamed` are the columns with an empty header cell, such as the index that pandas writes.
    """

    def __init__(
        self,
        spark: SparkSession,
        options: Namespace,
        names: Collection[str],
        source: str | None = None,
        keeps_spaces: bool = False,
    ) -> None:
        self._source = source = source or options.input
        kind = options.format or format_by_extension(source, tsv="csv")
        kind = kind or ("table" if _is_table(spark, source) else "parquet")
        self.is_csv = kind == "csv"
        self.unnamed: list[str] = []
        given = {key.lower(): value for key, value in options.read_option}
        self.date_order = options.date_order or _order_of(given.get("dateformat", ""))
        self._options = options
        self._assumes_utf8 = self.is_csv and not given.keys() & {"encoding", "charset"}
        try:
            if self.is_csv:
                files = CsvFiles(spark, source, given, names, keeps_spaces)
                print_table("CSV", files.found)
                self.frame = files.frame
                self.unnamed = files.unnamed
            else:
                reader = spark.read.options(**dict(options.read_option))
                self.frame = reader.table(source) if kind == "table" else reader.load(source, kind)
        except AnalysisException as error:
            if not any(cause.kind in _NOT_FOUND for cause in jvm_causes(error)):
                raise
            raise DataError(f"{source!r} is neither a path nor a table here.") from None
        if not self.frame.columns:
            raise DataError(f"{source} is empty: it has no columns.")

    def spelled(self, names: Iterable[str], purpose: str) -> list[str]:
        """The table's own spelling of each name, which may differ in case."""
        columns = self.frame.columns
        known = {name.lower(): name for name in columns} | {name: name for name in columns}
        found = []
        for name in names:
            if name not in known and name.lower() not in known:
                raise DataError(
                    f"{self._source} has no column {name!r} ({purpose})."
                    f"{checks.near_misses(name, columns)} The columns read are "
                    f"{checks.some_of(columns)}.{_CSV_HINT if self.is_csv else ''}"
                )
            found.append(known.get(name) or known[name.lower()])
        return found

    def reformatted(
        self, schema: TableSchema, frame: DataFrame, labels: Sequence[str] = ()
    ) -> TableSchema:
        """For rows that may be written in another way than those that the schema is of."""
        texts = {name.lower() for name, kind in frame.dtypes if "string" in kind}
        written = [f.column for f in schema.scalars if f.column.lower() in texts]
        labels = () if schema.label.classes else labels
        request = Request(
            names=list(dict.fromkeys(written)),
            labels=labels,
            has_classes=False,
            exposure=schema.exposure.name if schema.exposure else None,
            missing_values=self._options.missing_values,
            formats=list(filter(None, [self._options.decimal_mark, self.date_order])),
            earlier=schema,
        )
        is_text = written or labels or schema.exposure
        return (self.surveyed(frame, request) if is_text else Survey(request)).reformatted()

    def surveyed(self, frame: DataFrame, request: Request) -> Survey:
        """Of all rows."""
        sides = Sides(request, Holdout(validation=0))
        with showing_wait("surveying the columns", [default_listener(None)]):
            survey = preparing.survey(RawRows(frame, sides.columns, None), sides).survey
        # Free text often holds U+FFFD from an earlier conversion, which no option could mend.
        for name, cell in survey.garbled.items() if self._assumes_utf8 else ():
            raise DataError(
                f"column {name!r} holds {cell!r}, so the file is not UTF-8. Name its encoding, as "
                "with --read-option encoding=iso-8859-1, or encoding=utf-8 to keep such cells."
            )
        return survey


def print_formats(schema: TableSchema) -> None:
    """Those that are not as a program would write them."""
    parts: list[Feature | Label] = [*schema.features, *schema.labels]
    unusual = (p for p in parts if p.format in DESCRIPTIONS and (p.format != "point" or p.unit))
    print_table("Formats", {part.name: DESCRIPTIONS[part.format] for part in unusual})


def _is_table(spark: SparkSession, name: str) -> bool:
    # A path is no valid table name.
    with suppress(AnalysisException):
        return "/" not in name and spark.catalog.tableExists(name)
    return False


def _order_of(pattern: str) -> str | None:
    """Of the fields in one of Spark's date patterns."""
    order = "".join(dict.fromkeys(letter for letter in pattern if letter in "dMy")).lower()
    return order if order in DATE_ORDERS else None
