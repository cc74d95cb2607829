"""A CSV file's separator and escape character, from its first lines."""

import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import duckdb

from sparktrain.core.errors import DataError

# A line, with the line breaks of its quoted cells.
_RECORD = re.compile(r'(?:"[^"]*"|[^\n])+')
_SNIFF = """
    SELECT Delimiter, Escape, len(Columns) FROM sniff_csv(
        ?, header=true, skip=0, quote='"', comment='', all_varchar=true, ignore_errors=true {}
    )
"""


class Dialect(NamedTuple):
    """`is_padded` says that spaces stand around the header's cells, or before opening quotes."""

    separator: str
    escape: str
    width: int
    is_padded: bool = False


def sniff(lines: Sequence[str], names: Collection[str], separator: str | None) -> Dialect:
    """`names` are columns that the header should have, and `separator` is the user's choice."""
    records = [text for text in _RECORD.findall("\n".join(lines)) if text.count('"') % 2 == 0]
    # The sniffer would take a title for the header.
    header = next((index for index, text in enumerate(records) if _has_cell(text, names)), 0)
    with tempfile.TemporaryDirectory() as folder, duckdb.connect() as database:
        (sample := Path(folder, "sample.csv")).write_text(
            "".join(f"{text}\n" for text in records[header:] or lines[:1]), encoding="utf-8"
        )
        query = _SNIFF.format(", delim=?" if separator else "")
        values = [str(sample), separator] if separator else [str(sample)]
        try:
            found = database.execute(query, values).fetchall()
        except duckdb.Error:
            raise DataError(
                f"the input is no CSV file: it starts with {lines[0][:60]!r}. Give --format, or "
                "--read-option encoding=NAME."
            ) from None
    ((delimiter, escape, width),) = found
    mark = re.escape(separator or delimiter)
    is_padded = any(re.search(rf"(^|{mark}) | ({mark}|$)", text) for text in records[header:][:1])
    is_padded |= any(re.search(rf'{mark} +"[^{mark}]', text) for text in records[header:])
    # A sample without an escaped quote says nothing against RFC 4180.
    return Dialect(separator or delimiter, "\\" if escape == "\\" else '"', width, is_padded)


def _has_cell(record: str, names: Collection[str]) -> bool:
    padded = f",{record},".lower()
    return any(
        re.search(rf'[,;|\t][ "]*{re.escape(name.lower())}[ "]*[,;|\t]', padded) for name in names
    )
