"""Files that pyarrow would read otherwise than Spark are left to Spark."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sparktrain.data import crc
from sparktrain.data.expressions import Constant, Stored, call
from sparktrain.data.parquet import FileRange, Scan, Unreadable
from tests.support import parquet_files

INT64 = pa.int64()


def scan_of(path, start=0, kind=INT64, condition=None):
    size = path.stat().st_size
    files = [[FileRange(path.as_uri(), start, size, size, {})]]
    return Scan(files, {"x": Stored("x", kind)}, condition)


def read(scan):
    return [value for batch in scan.read(0, ["x"]) for value in batch[0].to_pylist()]


@pytest.mark.parametrize("start", [0, 1], ids=["a whole file", "a range"])
def test_an_encrypted_column_is_left_to_spark_even_if_it_is_unused(tmp_path, start):
    parquet_files.write_encrypted(tmp_path / "0.parquet", {"secret": [1], "x": [2]}, "secret")
    scan = scan_of(tmp_path / "0.parquet", start)
    for attempt in (lambda: read(scan), lambda: scan.count(10, 10)):
        with pytest.raises(Unreadable, match="encrypted columns"):
            attempt()


@pytest.mark.parametrize("size", [1, 512, 700, 32 * 512, 3 * 32 * 512 + 1, 2**20 + 2**16 + 5])
def test_checksums_show_a_flipped_bit_anywhere(tmp_path, size):
    draw = np.random.default_rng(size)
    path = tmp_path / "file"
    path.write_bytes(draw.bytes(size))
    parquet_files.write_checksums(path)
    crc.verify(path, [(0, size)])
    for place in {0, size - 1, *draw.integers(size, size=10).tolist()}:
        parquet_files.flip(path, place)
        for spans in ([(0, size)], [(place, place + 1), (0, 1)]):
            with pytest.raises(OSError, match="differs from its checksums"):
                crc.verify(path, spans)
        parquet_files.flip(path, place)


@pytest.mark.parametrize("apart", [512, 32 * 512])
def test_two_equal_flips_do_not_cancel(tmp_path, apart):
    path = tmp_path / "file"
    path.write_bytes(bytes(2**16))
    parquet_files.write_checksums(path)
    for place in (7, 7 + apart):
        parquet_files.flip(path, place)
    with pytest.raises(OSError, match="differs from its checksums"):
        crc.verify(path, [(0, 2**16)])


@pytest.mark.parametrize("kept", [0, 3, 8, 13])
def test_checksums_that_were_cut_short_prove_nothing(tmp_path, kept):
    path = tmp_path / "file"
    path.write_bytes(bytes(2000))
    sums = parquet_files.write_checksums(path)
    sums.write_bytes(sums.read_bytes()[:kept])
    with pytest.raises(OSError, match=r"\.file\.crc"):
        crc.verify(path, [(0, 2000)])


def test_as_in_spark_only_the_bytes_that_are_read_are_checked(tmp_path):
    path = tmp_path / "a b.parquet"
    values = list(range(1000))
    table = pa.table({"x": values, "unused": values})
    pq.write_table(table, path, compression="none", use_dictionary=False)
    parquet_files.write_checksums(path)
    parquet_files.flip(path, 12_000)
    assert read(scan_of(path)) == values
    for place in (4000, path.stat().st_size - 20):
        parquet_files.flip(path, place)
        with pytest.raises(Unreadable, match="checksums"):
            read(scan_of(path))
        parquet_files.flip(path, place)


@pytest.mark.parametrize(
    ("stored", "kind", "values", "least"),
    [
        (pa.int16(), pa.int16(), [-3, -2, 1, 2], 2),
        (pa.string(), pa.string(), ["a", "z", "é", "€"], "€"),
        (pa.date32(), pa.date32(), [-3, -2, 1, 2], 2),
        (pa.timestamp("ms"), pa.timestamp("us"), [-3, -2, 1, 2], 2000),
    ],
)
def test_a_row_group_that_a_filter_rules_out_is_not_read(tmp_path, stored, kind, values, least):
    path = tmp_path / "0.parquet"
    column = pa.array(values, stored)
    pq.write_table(pa.table({"x": column}), path, row_group_size=2, write_page_checksum=True)
    first = pq.read_metadata(path).row_group(0).column(0)
    parquet_files.flip(path, first.data_page_offset - 1)
    condition = call("LessThanOrEqual", (Constant(least, kind), Stored("x", kind)))
    assert read(scan_of(path, 0, kind, condition)) == column.to_pylist()[3:]
    assert scan_of(path, 0, kind, condition).count(10, 10) == len(values)
    with pytest.raises(Unreadable):
        read(scan_of(path, 0, kind))


@pytest.mark.parametrize(("digits", "is_direct"), [(37, True), (38, False)])
def test_a_decimal_cast_that_could_wrap_around_is_left_to_spark(digits, is_direct):
    column = Stored("x", pa.decimal128(digits, 0))
    assert (call("Cast", (column,), pa.decimal128(38, 1)) is not None) == is_direct


@pytest.mark.parametrize(
    ("stored", "options", "kind"),
    [
        (pa.timestamp("ns"), {}, pa.timestamp("us")),
        (pa.timestamp("us"), {}, pa.timestamp("us", "UTC")),
        (pa.timestamp("us", "UTC"), {}, pa.timestamp("us")),
        (pa.timestamp("us"), {"use_deprecated_int96_timestamps": True}, pa.timestamp("us", "UTC")),
        (pa.int64(), {}, pa.timestamp("us")),
        (pa.date32(), {}, pa.timestamp("us")),
    ],
)
def test_timestamps_of_another_kind_are_left_to_spark(tmp_path, stored, options, kind):
    pq.write_table(pa.table({"x": pa.array([1], stored)}), tmp_path / "0.parquet", **options)
    with pytest.raises(Unreadable, match="does not store one column 'x'"):
        read(scan_of(tmp_path / "0.parquet", 0, kind))
