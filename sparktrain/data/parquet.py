"""Reading Spark's partitions of a Parquet table with pyarrow, without Spark's row format.

A read gives exactly Spark's rows in Spark's order, or raises `Unreadable`. So every column must
stand in every file under the same name and type as in Spark's plan.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from sparktrain.core import watchdog
from sparktrain.core.errors import DataError
from sparktrain.data import crc, pushdown, shuffle, times
from sparktrain.data.expressions import Expression, Stored, evaluate, parts_of
from sparktrain.data.schema import Pack, alias, is_list, is_number

# For each column that is read, so that a large row group is never in memory whole.
_MOST_BUFFER_BYTES = 2**20
_FEWEST_BUFFER_BYTES = 2**14
_ALL_BUFFERS_BYTES = 2**25
_MOST_BATCH_ROWS = 2**16
# A file ends in its footer's length and a magic number, of four bytes each.
_TAIL_BYTES = 8


class Unreadable(DataError):
    """pyarrow cannot read a file, or might read other rows than Spark. Spark must read it."""


class FileRange(NamedTuple):
    """The row groups of a file whose middle lies within these bytes.

    `size` is the file's when Spark listed it. `constants` are its partition columns' values, in
    the form of a `Constant`'s.
    """

    uri: str
    start: int
    stop: int
    size: int
    constants: Mapping[str, object]

    @property
    def path(self) -> Path:
        """Only local files are read directly."""
        return Path(unquote(urlsplit(self.uri).path))


@dataclass(frozen=True)
class Scan:
    """The files behind a DataFrame, as Spark divides them into partitions.

    Attributes:
        columns: The expression behind each of the DataFrame's columns that is read.
        condition: What a row must meet, unless the choice of files has settled that.
    """

    partitions: Sequence[Sequence[FileRange]]
    columns: Mapping[str, Expression]
    condition: Expression | None = None

    @cached_property
    def types(self) -> dict[str, pa.DataType]:
        """Of each name in the files or folders that is read."""
        return _stored_in([*self.columns.values(), *filter(None, [self.condition])])

    @property
    def size(self) -> int:
        """In bytes, with the columns that are not read."""
        return sum(file.stop - file.start for partition in self.partitions for file in partition)

    def read(self, partition: int, columns: Sequence[Pack | str]) -> Iterator[pa.RecordBatch]:
        """One partition's rows, as `Columns.select(columns)` would give them."""
        names = [alias(index, column) for index, column in enumerate(columns)]
        for batch in self._each_file(self.partitions[partition], self._batches):
            arrays = [
                batch[column] if isinstance(column, str) else _packed([batch[n] for n in column])
                for column in columns
            ]
            yield pa.record_batch(arrays, names=names)

    def count(self, limit: int, most_files: int) -> int | None:
        """The rows before `condition`, up to `limit`. None if that takes too many footers."""
        ranges = [file for partition in self.partitions for file in partition]
        rows = 0
        for found in self._each_file(ranges[:most_files], self._row_counts):
            rows += found
            if rows >= limit:
                return limit
        return rows if len(ranges) <= most_files else None

    def _each_file(
        self, ranges: Sequence[FileRange], read: Callable[[pq.ParquetFile, FileRange], Iterator]
    ) -> Iterator:
        share = _ALL_BUFFERS_BYTES // len(self.types)
        opened = partial(
            pq.ParquetFile,
            buffer_size=min(max(share, _FEWEST_BUFFER_BYTES), _MOST_BUFFER_BYTES),
            pre_buffer=False,
            coerce_int96_timestamp_unit="us",
            page_checksum_verification=True,
        )
        for file in ranges:
            watchdog.tick()
            try:
                with pa.OSFile(str(file.path)) as stream:
                    if stream.size() != file.size:
                        raise Unreadable(f"{file.uri} has changed since Spark listed it")
                    tail = max(0, file.size - _TAIL_BYTES)
                    footer_bytes = int.from_bytes(stream.read_at(4, tail), "little")
                    crc.verify(file.path, [(max(0, tail - footer_bytes), file.size)])
                    parquet = opened(stream)
                    # A signature follows the footer. pyarrow aborts on such a column's metadata.
                    if parquet.metadata.serialized_size != footer_bytes:
                        raise Unreadable(f"{file.uri} has encrypted columns")
                    self._check(parquet, file)
                    yield from read(parquet, file)
            except (OSError, pa.ArrowException) as error:
                raise Unreadable(f"pyarrow cannot read {file.uri} ({error})") from error

    def _check(self, parquet: pq.ParquetFile, file: FileRange) -> None:
        """Spark fills in missing columns, widens types and ignores letter case. We do not."""
        spellings: dict[str, list[pa.Field]] = {}
        for field in parquet.schema_arrow:
            spellings.setdefault(field.name.lower(), []).append(field)
        for name, kind in self.types.items():
            found = [(f.name, _has_type(parquet, f, kind)) for f in spellings.get(name.lower(), [])]
            if name not in file.constants and found != [(name, True)]:
                raise Unreadable(f"{file.uri} does not store one column {name!r} of type {kind}")

    def _row_counts(self, parquet: pq.ParquetFile, file: FileRange) -> Iterator[int]:
        footer = parquet.metadata
        yield sum(footer.row_group(group).num_rows for group in _row_groups(footer, file))

    def _batches(self, parquet: pq.ParquetFile, file: FileRange) -> Iterator[dict[str, pa.Array]]:
        """The DataFrame's columns. No batch is empty."""
        needed = _stored_in(self.columns.values())
        doubts = pushdown.float_comparisons(self.condition) if self.condition else []
        for rows, stored in self._stored_batches(parquet, file):
            if self.condition:
                passes = evaluate(self.condition, stored, rows)
                if any(
                    pushdown.may_be_skipped(stored[c.name].filter(passes), v) for c, v in doubts
                ):
                    raise Unreadable(f"the filter passes NaN or a signed zero in {file.uri}")
                # `true_count` crashes pyarrow 15 on some computed arrays.
                if (passing := pc.sum(passes, min_count=0).as_py()) < rows:
                    stored = {name: stored[name].filter(passes) for name in needed}
                    rows = passing
            if rows:
                yield {name: evaluate(found, stored, rows) for name, found in self.columns.items()}

    def _stored_batches(
        self, parquet: pq.ParquetFile, file: FileRange
    ) -> Iterator[tuple[int, dict[str, pa.Array]]]:
        names = [name for name in self.types if name not in file.constants]
        constants = {name: pa.scalar(v, self.types[name]) for name, v in file.constants.items()}
        is_proleptic = times.is_proleptic(parquet.metadata)
        for group in _row_groups(parquet.metadata, file):
            watchdog.tick()
            row_group = parquet.metadata.row_group(group)
            chunks = _column_chunks(row_group, names)
            if self.condition and pushdown.rules_out(self.condition, _by_name(chunks)):
                continue
            crc.verify(
                file.path, ((_start(c), _start(c) + c.total_compressed_size) for c in chunks)
            )
            rows = _batch_rows(row_group.num_rows, chunks)
            # Spark's other tasks have the other cores.
            for batch in parquet.iter_batches(rows, [group], names, use_threads=False):
                watchdog.tick()
                arrays = {name: pa.repeat(value, len(batch)) for name, value in constants.items()}
                for name in names:
                    array = batch.column(name)
                    is_plain = is_number(array.type)
                    arrays[name] = array = array if is_plain else array.cast(self.types[name])
                    if pa.types.is_temporal(array.type) and not times.are_sure(array, is_proleptic):
                        raise Unreadable(f"Spark may move {name!r} of {file.uri} between calendars")
                yield len(batch), arrays


def _stored_in(roots: Iterable[Expression]) -> dict[str, pa.DataType]:
    parts = (part for root in roots for part in parts_of(root))
    return {part.name: part.kind for part in parts if isinstance(part, Stored)}


def _has_type(parquet: pq.ParquetFile, field: pa.Field, kind: pa.DataType) -> bool:
    if not (pa.types.is_timestamp(kind) and pa.types.is_timestamp(field.type)):
        return field.type == kind or plain_type(field.type) == kind
    leaves = map(parquet.schema.column, range(len(parquet.schema)))
    leaf = next(leaf for leaf in leaves if leaf.path == leaf.name == field.name)
    return times.stores(parquet.metadata, leaf, kind)


def plain_type(kind: pa.DataType) -> pa.DataType | None:
    """The type without what only Arrow tells apart; None if Spark may read it differently.

    That goes for dates and times, which `times` checks only where they are a whole column.
    """
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if is_list(kind):
        element = plain_type(kind.value_type)
        return None if element is None else pa.list_(element)
    if pa.types.is_struct(kind):
        fields = [(field.name, plain_type(field.type)) for field in kind]
        return None if any(child is None for _, child in fields) else pa.struct(fields)
    if kind in (pa.string(), pa.large_string()):
        return pa.string()
    if kind in (pa.binary(), pa.large_binary()):
        return pa.binary()
    is_plain = is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal128(kind)
    return kind if is_plain else None


def _row_groups(footer: pq.FileMetaData, file: FileRange) -> list[int]:
    groups = [group for group in range(footer.num_row_groups) if footer.row_group(group).num_rows]
    if (file.start, file.stop) == (0, file.size):
        return groups
    return [group for group in groups if file.start <= _middle(footer.row_group(group)) < file.stop]


def _middle(group: pq.RowGroupMetaData) -> int:
    """As parquet-java finds it, to give each row group to one range."""
    size = sum(group.column(index).total_compressed_size for index in range(group.num_columns))
    return _start(group.column(0)) + size // 2


def _start(chunk: pq.ColumnChunkMetaData) -> int:
    return min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)


def _column_chunks(group: pq.RowGroupMetaData, names: list[str]) -> list[pq.ColumnChunkMetaData]:
    wanted = {name.partition(".")[0] for name in names}
    chunks = map(group.column, range(group.num_columns))
    return [chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in wanted]


def _by_name(chunks: list[pq.ColumnChunkMetaData]) -> dict[str, pq.ColumnChunkMetaData]:
    """Those of whole columns. A path with a dot may also be a struct's field."""
    paths = ((chunk.path_in_schema, chunk) for chunk in chunks)
    return {path: chunk for path, chunk in paths if "." not in path}


def _batch_rows(rows: int, chunks: list[pq.ColumnChunkMetaData]) -> int:
    """About a chunk's worth. Encoded sizes alone say little, since zeros take no room."""
    size = 1 + sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
    return max(1, min(rows * shuffle.CHUNK_BYTES // size, _MOST_BATCH_ROWS))


def _packed(columns: list[pa.Array]) -> pa.Array:
    """Spark's `array(...)` of columns of one type."""
    rows = len(columns[0])
    if is_number(columns[0].type) and not any(column.null_count for column in columns):
        values = pa.array(np.stack([column.to_numpy() for column in columns]).T.reshape(-1))
    else:
        by_row = np.arange(rows * len(columns)).reshape(-1, rows).T.reshape(-1)
        values = pa.concat_arrays(columns).take(by_row)
    return shuffle.lists_of(values, rows)
