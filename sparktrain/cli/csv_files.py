"""Reading a CSV file as people save it, with Spark's reader."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrameReader, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparktrain.cli.dialect import sniff
from sparktrain.core.errors import DataError
from sparktrain.spark.rows.columns import quoted
from sparktrain.tabular.columns.schema import PREFIX

_SAMPLE_LINES = 200
_UNEVEN = f"{PREFIX}uneven"
# Cells stay text, because Spark's inference turns a column with one "NA" into text anyway.
_DEFAULTS = {
    "header": "true",
    "ignoreleadingwhitespace": "true",
    "ignoretrailingwhitespace": "true",
    "columnnameofcorruptrecord": _UNEVEN,
}
_AS_WRITTEN = {"ignoreleadingwhitespace": "false", "ignoretrailingwhitespace": "false"}
_OTHER_HEADERS = (
    "the CSV files' headers differ, or have an empty or repeated name. Give them the same named "
    "columns, in the same order."
)


class CsvFiles:
    """One file, or several with one header.

    Args:
        given: The user's options for Spark's reader, in lower case. They win over what is found.
        names: Columns that the header should have. They tell it from a title.
        keeps_spaces: Whether spaces around a cell belong to it, unless they pad the whole file.

    Attributes:
        found: What was found out, to print.
        unnamed: The columns with an empty header cell, such as the index that pandas writes.
    """

    def __init__(
        self,
        spark: SparkSession,
        path: str,
        given: Mapping[str, str],
        names: Collection[str],
        keeps_spaces: bool,
    ) -> None:
        self._spark = spark
        self._path = path
        self._names = {name.lower() for name in names}
        self._options = _DEFAULTS | dict(given)
        self._dialect = sniff(self._lines(), names, given.get("sep") or given.get("delimiter"))
        if keeps_spaces and not self._dialect.is_padded:
            self._options |= _AS_WRITTEN | dict(given)
        found = {"sep": self._dialect.separator, "escape": self._dialect.escape}
        self._options = found | self._options
        self.found = {"separator": repr(self._options["sep"])}
        if self._options["escape"] != '"':
            self.found["escape character"] = self._options["escape"]
        uneven = self._read()
        # Only when needed, because Spark cannot split such a file among tasks.
        if "multiline" not in given and any(line.count('"') % 2 for line in uneven):
            self._options["multiline"] = "true"
            self.found["line breaks"] = "within cells"
            uneven = self._read()
        if uneven:
            raise DataError(
                f"a CSV row has more or fewer cells than the header's {len(self.frame.columns)}: "
                f"{uneven[0][:120]!r}. Correct or delete it. If {self.found['separator']} is not "
                "the separator, name that, as with --read-option sep=';'."
            )
        columns = self.frame.columns
        unnamed = [name for index, name in enumerate(columns) if name == f"_c{index}"]
        self.unnamed = unnamed if unnamed != columns else []

    def _reader(self, **changed: str) -> DataFrameReader:
        return self._spark.read.options(**self._options | changed)

    def _first_rows(self, width: int, **changed: str) -> list[tuple[str | None, ...]]:
        reader = self._reader(header="false", mode="PERMISSIVE", **changed)
        rows = reader.csv(self._path, _texts([f"_c{index}" for index in range(width)]))
        return [tuple(row[:width]) for row in rows.take(_SAMPLE_LINES)]

    def _lines(self) -> list[str]:
        # Spark knows the file system, the compression and the encoding. No line has this separator.
        rows = self._first_rows(1, sep="\x1e", quote="", escape="\\", **_AS_WRITTEN)
        lines = [line for (line,) in rows if line]
        if not lines:
            raise DataError(f"{self._path} is empty: it has no columns.")
        if "\0" in lines[0]:
            raise DataError(
                f"{self._path} is not UTF-8 text. For UTF-16 add --read-option encoding=utf-16 "
                "--read-option multiLine=true, and for another kind of file give --format."
            )
        return lines

    def _read(self) -> list[str]:
        """Sets `frame`, and returns some rows that do not fit the header."""
        *titles, header = self._up_to_header()
        if titles:
            self.found["lines above the header"] = str(len(titles))
            names = _column_names(header)
            rows = self._reader(header="false").csv(self._path, _texts([*names, _UNEVEN]))
            # Spark cannot skip lines, so these are known by their cells.
            rows = rows.where(~is_one_of(names, [*titles, header]))
            if len(rows.inputFiles()) > 1 and rows.where(_is_a_header(names, header)).take(1):
                raise DataError(_OTHER_HEADERS)
        else:
            table = self._reader().csv(self._path)
            schema = StructType([*table.schema, StructField(_UNEVEN, StringType())])
            # Spark would join several files by position. Its check also refuses an empty name.
            is_single = len(table.inputFiles()) == 1
            rows = self._reader().csv(self._path, schema, enforceSchema=is_single)
        # Spreadsheets save an empty row as bare separators.
        cells = (quoted(name).cast("string") for name in rows.columns if name != _UNEVEN)
        rows = rows.where(F.trim(F.concat_ws("", *cells)) != "")
        self.frame = rows.drop(_UNEVEN)
        has_header = self._names & {name.lower() for name in self.frame.columns}
        if "mode" in self._options or not has_header:
            return []
        # Spark's default cuts or pads an uneven row in silence.
        uneven = rows.where(F.col(_UNEVEN).isNotNull())
        try:
            return [row[_UNEVEN] for row in uneven.take(_SAMPLE_LINES)]
        except (Py4JJavaError, PySparkException) as error:
            # Spark gives this failure no type or condition of its own.
            if not re.search("CSV header (does not conform|is not equal)", f"{error}{error!r}"):
                raise
            raise DataError(_OTHER_HEADERS) from None

    def _up_to_header(self) -> list[tuple[str | None, ...]]:
        """The header is the first row that has one of the names, and is mostly filled."""
        rows = self._first_rows(self._dialect.width)
        for index, row in enumerate(rows):
            cells = [cell.lower() for cell in row if cell]
            if 2 * len(cells) > len(row) and self._names.intersection(cells):
                return rows[: index + 1]
        return [()]


def is_one_of(names: Sequence[str], rows: Sequence[Sequence[str | None]]) -> Column:
    """Whether a row has exactly the cells of one of `rows`."""
    cells = F.array(*(quoted(name).cast("string") for name in names))
    known = (F.array(*(F.lit(cell).cast("string") for cell in row)) for row in rows)
    return F.array_contains(F.array(*known), cells)


def _is_a_header(names: Sequence[str], header: Sequence[str | None]) -> Column:
    """Whether most of a row's cells are among those of `header`, in any order."""
    cells = F.array(*(F.lower(quoted(name)) for name in names))
    known = F.array(*(F.lit(cell.lower()) for cell in header if cell))
    return 2 * F.size(F.array_intersect(cells, known)) > len(header)


def _texts(names: Sequence[str]) -> StructType:
    return StructType([StructField(name, StringType()) for name in names])


def _column_names(header: Sequence[str | None]) -> list[str]:
    """As Spark names the empty and the repeated cells of a header."""
    counts = Counter(cell.lower() for cell in header if cell)
    return [
        cell if cell and counts[cell.lower()] == 1 else f"{cell or '_c'}{index}"
        for index, cell in enumerate(header)
    ]
