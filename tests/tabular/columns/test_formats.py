"""Numbers and dates as people write them: the survey finds the format, and the encoder keeps it."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.survey import Survey
from tests.support.surveys import read, surveyed

ZONE = "America/New_York"
DAYS = [date(1999, 12, 31) + timedelta(step) for step in (0, 33, 60, 4000)]


def days(*moments):
    """From 1970 to each clock."""
    clocks = (datetime.fromisoformat(str(moment)) for moment in moments)
    return pytest.approx([(c - datetime(1970, 1, 1)) / timedelta(1) for c in clocks], abs=1e-9)


def read_back(columns, **settings):
    return read(surveyed(columns, **settings)[0], columns)


def test_each_column_is_read_in_its_own_format():
    patterns = ["%d.%m.%Y", "%m/%d/%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%m-%d-%y"]
    columns = {pattern: [day.strftime(pattern) for day in DAYS] for pattern in patterns}
    expected = {pattern: days(*DAYS) for pattern in patterns}
    others = {
        "point": (["1,234.5", "(7)", "$12,34,567", "NA"], [1234.5, -7, 1234567, None]),
        "amount": (["500.00", "1,200.00", "-$3", "+1e3"], [500, 1200, -3, 1000]),
        "comma": (["1.234", "\u22120,5", "1\xa0234,5 €", " "], [1234, -0.5, 1234.5, None]),
        "share": (["5%", "12.5 %", "0%", "100%"], [0.05, 0.125, 0, 1]),
        "truth": (["true", "FALSE", "n/a", "True"], [1, 0, None, 1]),
        "time": (
            ["1/31/2024 12:05 AM", "2/1/2024 1:05:09 PM", "2024-02-01T10:00", "2/29/2024"],
            days("2024-01-31 00:05", "2024-02-01 13:05:09", "2024-02-01 10:00", "2024-02-29"),
        ),
        "text": (["cafe\u0301", "caf\xe9\xa0", "a\xa0 b", "a b"], ["caf\xe9"] * 2 + ["a b"] * 2),
        "band": (["36 months", "60 months"] * 2,) * 2,
        "code": (["1,5", "2,5"] * 2,) * 2,
    }
    columns |= {name: pair[0] for name, pair in others.items()}
    expected |= {name: pair[1] for name, pair in others.items()}
    assert read_back(columns, categorical=["code"]) == expected


def test_what_a_column_leaves_open_is_settled_by_an_option_or_a_neighbour():
    columns = {"a": ["1.234", "7"], "b": ["0,5", "1"], "day": ["01/02/2024", "01/03/2024"]}
    expected = {"a": [1234, 7], "b": [0.5, 1], "day": days("2024-02-01", "2024-03-01")}
    assert read_back(columns, formats=["dmy"]) == expected
    assert read_back({"a": columns["a"]}, formats=["point"]) == {"a": [1.234, 7]}
    assert read_back({"a": ["0.123", "12.345", "7"]}) == {"a": [0.123, 12.345, 7]}


def test_points_that_may_all_mark_thousands_are_read_only_where_that_changes_nothing():
    columns = {"x": ["8.000", "12.345", "80.500", "NA"]}
    schema, _ = surveyed(columns)
    other, _ = surveyed(columns, formats=["comma"])
    assert schema.features[0].edges == pytest.approx(np.divide(other.features[0].edges, 1000))
    assert read(schema, {"x": ["90.000", "0.5", "0", ""]}) == {"x": [90, 0.5, 0, None]}
    assert read(schema, {"x": [12.0, 99.5, None]}) == {"x": [12, 99.5, None]}
    for cell in ("950", "50", 950, 8000.0):
        with pytest.raises(st.DataError, match=f"'{cell}', which is not text like 8.000"):
            read(schema, {"x": [cell]})
        assert read(schema, {"x": [cell]}, lenient=True) == {"x": [None]}
    # Neither another file nor a warm start may read 8.000 as 8000 for weights that learned 8.
    later = {"x": ["8.000", "1.234.567"]}
    survey = Survey(Request(["x"], [], False, earlier=schema)).add(pa.table(later), [0, 1])
    for attempt in (
        lambda: read(survey.reformatted(), later),
        lambda: surveyed(later, earlier=schema),
    ):
        with pytest.raises(st.DataError, match=r"'1\.234\.567', which is no plain number"):
            attempt()
    settled, _ = surveyed(columns, earlier=schema, formats=["point"])
    assert read(settled, {"x": ["950"]}) == {"x": [950]}
    with pytest.raises(st.DataError, match=r"'y' holds numbers such as '12\.345'.* decimalMark"):
        surveyed({"x": [1, 2, 3, 4], "y": columns["x"]})
    with pytest.raises(st.DataError, match=r"'x' holds numbers such as '12\.345'.* decimalMark"):
        surveyed(columns, earlier=surveyed({"x": [8000, 12_345]})[0])


def test_addresses_and_versions_are_categories_but_a_mistyped_date_is_refused():
    columns = {
        "address": [f"192.168.{100 + n % 2}.{6 * n}" for n in range(30)] * 2,
        "version": [f"{1 + n % 2}.{n % 3}.{n}" for n in range(30)] * 2,
        "few": ["1.2.3", "1.2.10", "1.2"] * 20,
    }
    assert read_back(columns) == columns
    with pytest.raises(st.DataError, match=r"holds dates, but '1\.2\.245' cannot be read"):
        surveyed({"day": [*(f"{n}.2.24" for n in range(1, 29)), "1.2.245"]})


@pytest.mark.parametrize(
    ("cells", "given", "message"),
    [
        (["01/02/2024"], [], "'01/02/2024', which can be read in more than one way. Set dateOrder"),
        (["1,234", "7"], [], "'1,234', which can be read in more than one way. Set decimalMark"),
        (["8.000", "950"], [], "'8.000', which can be read in more than one way. Set decimalMark"),
        (["13/01/2024", "01/13/2024"], [], "both '13/01/2024' and '01/13/2024'"),
        (["$5", "€5"], [], "in one unit"),
        (["5%", "5"], [], "in one unit"),
        (["1.5"], ["comma"], "'1.5', but the options ask for numbers as 1.234,5"),
        (["1", "2", "3 kg"], [], "holds numbers, but '3 kg' cannot be read as one"),
        (["1", "2", "-"], [], "list them in missingValues"),
        (["2024-01-31", "2024-02-30"], [], "holds dates, but '2024-02-30' cannot be read"),
        (["1", "1e999"], [], "'1e999', which is infinite"),
    ],
)
def test_what_stays_open_or_conflicts_is_refused(cells, given, message):
    with pytest.raises(st.DataError) as caught:
        surveyed({"x": cells}, formats=given)
    assert message in str(caught.value)


def test_a_label_of_words_is_sent_to_the_classifier():
    with pytest.raises(st.DataError, match=r"such as 'fair', and no number.*TabularClassifier"):
        surveyed({"x": [1, 2, 3], "y": ["good", "NA", "fair"]})
    with pytest.raises(st.DataError, match="holds numbers, but 'fair' cannot be read"):
        surveyed({"x": [1, 2, 3], "y": ["1", "2", "fair"]})


def test_bad_cells_are_missing_on_request():
    columns = {"x": ["1,200.5", "2", "3 kg", "1e999"]}
    schema, _ = surveyed(columns, lenient=True)
    assert read(schema, columns, lenient=True) == {"x": [1200.5, 2, None, None]}
    columns = {"x": ["1", "-", "-999", "2"], "n": [1, -999, 2, 3], "c": ["a", "a", "-", "?"]}
    expected = {"x": [1, None, None, 2], "n": [1, None, 2, 3], "c": ["a", "a", None, None]}
    assert read_back(columns, missing_values=["-", "?", -999]) == expected


def test_later_rows_are_read_in_the_saved_format():
    columns = {"us": ["1/31/2023", "2/1/2023"], "eu": ["31.1.2023", "1.2.2023"]}
    columns |= {"rate": ["12%", "7,5%"], "price": ["8.000", "7,5"]}
    schema, _ = surveyed(columns)
    new = {"us": ["02/11/2023"], "eu": ["13.11.2023"], "rate": ["13%"], "price": ["8.000"]}
    expected = {"us": days("2023-02-11"), "eu": days("2023-11-13"), "rate": [0.13], "price": [8000]}
    assert read(schema, new) == expected
    for name, cell, fault in [
        ("rate", "12", r"not in training's unit \(%\)"),
        ("rate", 12, "without the % sign"),
        ("price", "8%", r"not in training's unit \(none\)"),
        ("price", "8.5", "none of training's numbers as 1.234,5"),
        ("us", "13/02/2023", "none of training's dates as month, day, year"),
    ]:
        with pytest.raises(st.DataError, match=f"'{name}' holds '{cell}', which is {fault}"):
            read(schema, new | {name: [cell]})


def test_another_file_may_prove_another_format_but_not_another_unit():
    schema, _ = surveyed({"x": [1.5, 2.0], "day": ["1/31/2023", "2/1/2023"]})

    def reread(columns, **settings):
        request = Request(list(columns), [], False, earlier=schema, **settings)
        return read(Survey(request).add(pa.table(columns), [0]).reformatted(), columns)

    columns = {"x": ["40,5"], "day": ["02/11/2023"]}
    assert reread(columns) == {"x": [40.5], "day": days("2023-02-11")}
    assert reread(columns, formats=["dmy"])["day"] == days("2023-11-02")
    with pytest.raises(st.DataError, match="not in training's unit"):
        reread(columns | {"x": ["40%"]})


def test_a_column_that_has_changed_its_format_settles_the_open_ones():
    schema, _ = surveyed({"x": [1.5, 2.0], "n": [900, 1100]})
    for amount, count in (("40,5", 1234), ("40.5", 1.234)):
        columns = {"x": [amount], "n": ["1.234"]}
        survey = Survey(Request(list(columns), [], False, earlier=schema))
        assert read(survey.add(pa.table(columns), [0]).reformatted(), columns)["n"] == [count]


@pytest.mark.parametrize("zone", [ZONE, "GMT+8", "-03:30", "UTC", "Etc/UTC"])
@pytest.mark.parametrize("trained_on", ["instants", "clocks", "instants as text", "clocks as text"])
def test_a_time_has_one_reading_in_any_type(zone, trained_on):
    tz = {
        "GMT+8": ZoneInfo("Etc/GMT-8"),
        "-03:30": datetime.fromisoformat("2000-01-01T00-03:30").tzinfo,
    }
    clocks = [
        datetime(2024, 1, 31, 23, 30, 7),
        datetime(2024, 7, 1),
        datetime(1969, 12, 31, 1, 2, 3),
    ]
    # New York's clocks repeat the first of these.
    clocks += [datetime(2024, 11, 3, 1, 30), datetime(2050, 7, 1)]
    aware = [clock.replace(tzinfo=tz.get(zone) or ZoneInfo(zone)) for clock in clocks]
    in_utc = [moment.astimezone(UTC) for moment in aware]
    forms = {"instants": in_utc, "clocks": clocks}
    forms |= {"instants as text": [moment.isoformat() for moment in aware]}
    forms |= {"clocks as text": list(map(str, clocks))}
    schema, _ = surveyed({"t": forms[trained_on]}, zone=zone)
    expected = [m.replace(tzinfo=None) for m in in_utc] if "instants" in trained_on else clocks
    for cells in forms.values():
        assert read(schema, {"t": cells})["t"] == days(*expected)


@pytest.mark.parametrize("kind", [pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC")])
def test_the_last_day_of_the_calendar(kind):
    schema, _ = surveyed({"t": pa.array([0, 1000], pa.date32()).cast(kind)})
    for cell in (date(9999, 12, 31), datetime(9999, 12, 31), "9999-12-31"):
        assert read(schema, {"t": [cell, None, cell]})["t"][::2] == days(*["9999-12-31"] * 2)


def test_random_dates_and_amounts_are_read_as_python_wrote_them():
    random = np.random.default_rng(0)
    moments = [
        datetime(1969, 1, 1) + timedelta(seconds=int(s)) for s in random.uniform(0, 3e9, 500)
    ]
    amounts = (random.normal(size=500) * 10.0 ** random.integers(0, 9, 500)).round(2).tolist()
    columns = {"t": [f"{moment:%d/%m/%y %I:%M:%S %p}" for moment in moments]}
    columns["us"] = [f"{amount:,.2f}" for amount in amounts]
    columns["de"] = [cell.translate(str.maketrans(",.", ".,")) + " €" for cell in columns["us"]]
    found = read_back(columns, formats=["dmy"])
    assert found == {"t": days(*moments), "us": amounts, "de": amounts}


def test_text_is_rewritten_in_plain_form():
    for form, cells, expected in [
        ("comma", ["1.234,5", "x", None], ["1234.5", "x", None]),
        (
            "dmy",
            ["1.2.24", "1.2.24 3:04", "30.2.24"],
            ["2024-02-01", "2024-02-01 03:04:00", "30.2.24"],
        ),
        ("unicode", [" cafe\u0301"], ["caf\xe9"]),
    ]:
        assert formats.plain(pa.array(cells), form).to_pylist() == expected


def test_a_missing_value_is_missing_in_any_type():
    ends = [date(2020, 1, 1), date(2021, 1, 1), date(9999, 12, 31)]
    columns = {"end": ends, "x": pa.array([1, 2, -99.9], pa.float32())}
    schema, _ = surveyed(columns, missing_values=["9999-12-31", -99.9], zone=ZONE)
    assert [feature.edges for feature in schema.features] == [days(*ends[:2]), [1, 2]]
    instant = pa.array([datetime(9999, 12, 31, 5)], pa.timestamp("us", "UTC"))
    cells = [(ends[2:], [-99.9]), (["9999-12-31 00:00"], ["-99.90"]), (instant, columns["x"][2:])]
    for end, x in cells:
        assert read(schema, {"end": end, "x": x}) == {"end": [None], "x": [None]}


def test_many_digits_and_then_a_word_are_no_number():
    """A pattern that backtracks would take hours."""
    assert not formats.is_plain_number("1" * 1_000_000 + " kg")
    cells = ["1" * 90_000 + " and more", "1", "2", "3"]
    schema, _ = surveyed({"x": cells}, lenient=True)
    assert read(schema, {"x": cells}, lenient=True) == {"x": [None, 1, 2, 3]}
