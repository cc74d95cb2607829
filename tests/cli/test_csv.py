"""A CSV file as people save it gives the clean file's rows, or a message that names the cause."""

import gzip
from argparse import Namespace

import pytest

from sparktrain.cli.dialect import sniff
from sparktrain.cli.reading import InputTable
from sparktrain.cli.totals import without_totals
from sparktrain.core.errors import DataError
from sparktrain.tabular.columns.request import Request

ROWS = [("kind", "size", "town")]
ROWS += [("ab"[index % 2], f"{index}.5", f"t{index % 3}") for index in range(12)]
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)


@pytest.mark.parametrize(
    ("text", "separator", "escape"),
    [
        (CLEAN, ",", '"'),
        (CLEAN.replace(",", ";").replace(".", ","), ";", '"'),
        ("Towns, of every kind\nsep=\t\n" + CLEAN.replace(",", "\t"), "\t", '"'),
        (CLEAN + "a,1,t,surplus", ",", '"'),
        (CLEAN + 'a,1,"the sample ends here', ",", '"'),
        (CLEAN + 'a,1,"say \\"hi\\", then go"', ",", "\\"),
        ("kind,tags,x\n" + "a,p|q|r|s,1\n" * 9, ",", '"'),
    ],
    ids=["clean", "semicolons", "title", "uneven", "cut", "backslash", "pipes-in-cells"],
)
def test_the_dialect(text, separator, escape):
    assert sniff(text.splitlines(), ["KIND"], None) == (separator, escape, 3, False)


def test_a_given_separator_wins():
    assert sniff(CLEAN.splitlines(), ["kind"], ";") == (";", '"', 1, False)


def test_spaces_around_the_header_or_before_quotes_are_padding_and_others_are_not():
    def is_padded(text):
        return sniff(text.splitlines(), ["kind"], None).is_padded

    assert is_padded(CLEAN.replace(",", " ; ")) and is_padded(CLEAN + 'a, 1, "x, y"')
    assert not is_padded(CLEAN + 'a,1, x \nb,2," y, "')


def read(spark, path, text=None, **options):
    if text is not None:
        path.write_bytes(text.encode())
    given = Namespace(input=str(path), format=None, date_order=None, decimal_mark=None)
    given.read_option = list(options.items())
    return InputTable(spark, given, ["kind"])


def rows_of(frame):
    return [tuple(frame.columns), *map(tuple, frame.collect())]


SAVED = {
    "windows.CSV": "\ufeff" + CLEAN.replace("t1\n", '"t1"\n\n,,\n,\n  \n').replace("\n", "\r\n"),
    "spaces.csv": CLEAN.replace(",", " ; "),
    "titles.tsv": "# Exported today\nTowns\t\t\n\t\t\nkind\t\t\n" + CLEAN.replace(",", "\t"),
}


@pytest.mark.spark
@pytest.mark.parametrize("name", SAVED)
def test_a_saved_file_has_the_clean_rows(spark, tmp_path, name):
    assert rows_of(read(spark, tmp_path / name, SAVED[name]).frame) == ROWS


@pytest.mark.spark
def test_a_line_break_far_into_a_compressed_file(spark, tmp_path, capsys):
    text = "sep=,\n" + CLEAN + "a,1,t\n" * 300 + 'b,2,"two\nlines"\n'
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(text.encode()))
    expected = [*ROWS, *[("a", "1", "t")] * 300, ("b", "2", "two\nlines")]
    assert rows_of(read(spark, path).frame) == expected
    printed = " ".join(capsys.readouterr().out.split())
    assert "separator ',' lines above the header 1 line breaks within cells" in printed


@pytest.mark.spark
def test_sparks_own_options_win(spark, tmp_path):
    text = CLEAN.replace("t1", "t;1;2") + "a,1,t,surplus\n"
    table = read(spark, tmp_path / "a.csv", text, inferSchema="true", mode="DROPMALFORMED")
    assert table.frame.collect()[-2:] == [("a", 10.5, "t;1;2"), ("b", 11.5, "t2")]


@pytest.mark.spark
def test_totals_are_named_and_left_out_but_a_row_with_a_gap_stays(spark, tmp_path, caplog):
    text = CLEAN.replace(",", ";").replace(".", ",")
    frame = read(spark, tmp_path / "a.csv", text + "Alle;72,0;\n").frame
    assert without_totals(frame).count() == 12
    assert "holds totals, and is left out: 'Alle,72,0,'" in caplog.text
    frame = read(spark, tmp_path / "b.csv", CLEAN + "a,71,\n").frame
    assert without_totals(frame).count() == 13


@pytest.mark.spark
def test_titled_files_with_their_columns_in_another_order_are_refused(spark, tmp_path):
    (folder := tmp_path / "parts.csv").mkdir()
    (folder / "a.csv").write_text("Report,,\n" + CLEAN)
    (folder / "b.csv").write_text("Report,,\ntown,size,kind\nt1,1.5,a\n")
    with pytest.raises(DataError, match="headers differ"):
        read(spark, folder)


@pytest.mark.spark
def test_a_named_encoding_keeps_replacement_characters(spark, tmp_path):
    table = read(spark, tmp_path / "a.csv", CLEAN.replace("t1", "t\ufffd"), encoding="utf-8")
    assert table.surveyed(table.frame, Request(["town"], [], False)).garbled == {"town": "t\ufffd"}
