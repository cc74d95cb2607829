"""Roles, statistics and labels, which depend on the training rows and not on how they are cut."""

import json
import pickle
from decimal import Decimal
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.tabular.columns import survey as surveying
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.schema import from_dict, to_dict
from sparktrain.tabular.columns.survey import Survey
from tests.support.surveys import read, request_for, surveyed, table_of


def mixed_table(rows):
    random = np.random.default_rng(0)
    shop = random.integers(0, 60, rows)
    words = np.array([f"w{index}" for index in range(300)])
    columns = {
        "normal": np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows)),
        "shop": shop,
        "town": [f"t{index}" for index in random.zipf(1.2, rows)],
        "amount": [f"{x:,.2f}" for x in random.lognormal(7, 1, rows)],
        "day": pa.array(random.integers(0, 900, rows).astype(np.int32)).cast(pa.date32()),
        "review": [" ".join(row) for row in random.choice(words, (rows, 4))],
        "tags": [
            list(row[: index % 4]) for index, row in enumerate(random.choice(words, (rows, 3)))
        ],
        "pair": list(random.normal(size=(rows, 2))),
        "embedding": list(random.normal(size=(rows, 257))),
        "spent": pa.array(
            [[(f"k{s % 7}", s / 2), (f"r{s}", 1)] for s in shop], pa.map_("str", "f8")
        ),
        "y": 1e9 + random.normal(size=60)[shop] + random.normal(size=rows),
    }
    return table_of(columns)


@pytest.mark.parametrize("most", [512, 2**18], ids=["sampled", "exact"])
def test_parts_merge_to_one_schema_in_any_order(monkeypatch, most):
    monkeypatch.setattr(surveying, "_MOST_VALUES", most)
    table = mixed_table(3000)
    request = request_for(table)
    keys = np.arange(len(table))
    trains = keys % 5 > 0
    schema, roles = Survey(request).add(table, keys, trains).finish()
    assert [feature.name for feature in schema.repeating] == ["shop"]
    assert from_dict(json.loads(json.dumps(to_dict(schema), allow_nan=False))) == schema
    for seed in range(2):
        random = np.random.default_rng(seed)
        cuts = [0, 1, *sorted(random.integers(1, len(table), 3))]
        parts = [Survey(request) for _ in range(4)]
        for index, rows in enumerate(np.split(random.permutation(keys), cuts)):
            parts[index % 3].add(table.take(rows), rows, trains[rows])
        parts = [pickle.loads(pickle.dumps(parts[index])) for index in random.permutation(4)]
        assert reduce(Survey.merge, parts).finish() == (schema, roles)


def test_a_survey_stays_small_and_finds_the_common_values_among_unique_ones(monkeypatch):
    monkeypatch.setattr(surveying, "_MOST_VALUES", 4096)
    random = np.random.default_rng(0)
    rows = 100_000
    x = random.normal(size=rows)
    kinds = np.where(
        x > 0.25, np.where(x > 1, "a", "b"), np.char.add("id", np.arange(rows).astype(str))
    )
    table = table_of({"x": x, "kind": kinds})
    survey = Survey(request_for(table)).add(table, np.arange(rows))
    assert len(pickle.dumps(survey)) < 400_000
    kind, number = survey.finish()[0].features
    assert kind.categories == ["b", "a"]
    np.testing.assert_allclose(kind.counts, [(kinds == "b").sum(), (kinds == "a").sum()], rtol=0.1)
    assert (number.edges[0], number.edges[-1]) == (x.min(), x.max())
    shares = np.searchsorted(np.sort(x), number.edges[4:-4]) / rows
    np.testing.assert_allclose(shares, np.arange(1, 32) / 32, atol=0.03)


def test_statistics_come_from_the_training_rows_that_have_a_label():
    columns = {"x": [1, 2, 6, None, 100, -50], "c": ["a", "a", "b", "b", "z", "z"]}
    columns["y"] = [1.0, 2.0, 3.0, 6.0, 1000.0, None]
    schema, _ = surveyed(columns, trains=[True] * 4 + [False, True])
    category, number = schema.features
    assert (number.edges, number.median, number.missing) == ([1, 2, 6], 2, 0.25)
    assert (category.categories, category.counts) == (["a", "b"], [2, 2])
    label = schema.label
    assert (label.mean, label.low, label.high, label.quartiles) == (3, 1, 6, [1, 2, 3])
    assert label.spread == pytest.approx(np.std([1, 2, 3, 6]), 1e-5)


def test_codes_and_words_for_missing_are_categories():
    columns = {
        "zip": ["02134", "10001", "94110", "60601"] * 10,
        "id": [str(1234567890123456780 + index % 4) for index in range(40)],
        "region": ["EU", "NA", None, "null"] * 10,
        "tail": ["a", "b"] * 8 + [f"u{index}" for index in range(24)],
    }
    schema, roles = surveyed(columns)
    assert {role.kind for role in roles.values()} == {"category"}
    assert read(schema, columns) == columns | {"tail": ["a", "b"] * 8 + ["?"] * 24}


def test_one_category_is_read_alike_in_any_type():
    schema, _ = surveyed({"c": [7, 0, -1, 100] * 2, "f": [0.1, 2.5] * 4}, categorical=["c", "F"])
    for cells in (
        [7.0, -0.0, 100.0],
        ["7.0", " 0", "100"],
        list(map(Decimal, ["7.00", "0", "100"])),
    ):
        for fractions in (pa.array([0.1] * 3, pa.float32()), ["0.1"] * 3, [Decimal("0.10")] * 3):
            found = read(schema, {"C": cells, "f": fractions})
            assert found == {"c": ["7", "0", "100"], "f": ["0.1"] * 3}


def test_a_code_that_lost_digits_is_found_or_refused():
    large = 2**53 + 1
    schema, _ = surveyed({"zip": ["00501", "10001"] * 2, "id": [large, 5] * 2}, categorical=["id"])
    found = read(schema, {"zip": [501, 10001], "id": [large, None]})
    assert found == {"zip": ["00501", "10001"], "id": [str(large), "?"]}
    with pytest.raises(st.DataError, match="too large for a double to hold its digits"):
        read(schema, {"zip": ["00501"], "id": [float(large)]}, lenient=True)
    schema, _ = surveyed({"zip": ["00501", "501"] * 2})
    with pytest.raises(st.DataError, match="differ only in their leading zeros"):
        read(schema, {"zip": [501]})


UNUSABLE = {
    "constant": ([1] * 40, "the same in all training rows"),
    "empty": (pa.nulls(40, pa.string()), "empty"),
    "unique": ([f"id{index}" for index in range(40)], "its values hardly repeat"),
    "bytes": ([b"a", b"b"] * 20, "binary is not supported"),
    "ragged": ([[0.5], [0.5, 1.5]] * 20, "arrays of fractions must be numbers, and of one length"),
    "hollow": ([{"a": 1}] * 40, "nothing in it can be used"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_an_unusable_column_is_named_and_refused_if_it_was_asked_for(name, caplog):
    cells, reason = UNUSABLE[name]
    columns = {"x": range(40), name: cells}
    schema, roles = surveyed(columns)
    assert schema.columns == ["x"] and roles[name] == ("ignored", reason)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and f"'{name}': {reason}" in record.message
    with pytest.raises(st.DataError, match=f"'{name}' was asked for, but cannot be used: {reason}"):
        surveyed(columns, required=["x", name])
    with pytest.raises(st.DataError, match="no column is left to learn from"):
        surveyed({name: cells})


def test_what_is_past_a_limit_is_refused():
    for columns, message in [
        ({"x": [np.ones(10_001), np.zeros(10_001)]}, "10,001 numbers, past the limit of 10,000"),
        ({"x": ["a" * 100_001, "b"]}, "100,001 bytes, past the limit of 100,000"),
        ({"x": [["a"] * 100_001, []]}, "100,001 elements, past the limit of 100,000"),
        ({"x": ["1", "2", "1" * 20_000 + " words"]}, "'1{60}' cannot be read"),
    ]:
        with pytest.raises(st.DataError, match=message):
            surveyed(columns)
    with pytest.raises(st.DataError, match="10,001 columns and fields, past the limit of 10,000"):
        surveyed({"x": [1]}, names=list(map(str, range(10_001))))
    with pytest.raises(st.DataError, match="more than 1,000 classes"):
        surveyed({"x": range(1001), "y": range(1001)}, has_classes=True)


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["EU", "NA", "APAC", ""], ["APAC", "EU", "NA"]),
        (["1.0", "1.5", "2.0", "1"], ["1", "1.0", "1.5", "2.0"]),
        (["0", "1", "NA"], ["0", "1"]),
        ([2**53, 2**53 + 1, None], [2**53, 2**53 + 1]),
        ([1.0, 2.5, float("nan")], [1, 2.5]),
        ([True, False], [False, True]),
        (["bad"] + ["good"] * 19, ["good", "bad"]),
        (["0"] + ["1"] * 19, ["0", "1"]),
    ],
)
def test_a_prediction_is_the_label_itself(cells, classes):
    columns = {"x": range(len(cells)), "y": cells}
    schema, _ = surveyed(columns, has_classes=True)
    assert schema.label.classes == schema.label.predictions == classes
    expected = [classes.index(cell) if cell in classes else -1 for cell in cells]
    assert Encoder(schema).targets(pa.table(columns)).tolist() == expected


def test_a_later_label_may_spell_a_class_in_another_type():
    encoder = Encoder(surveyed({"x": [1, 2], "y": [0, 1]}, has_classes=True)[0])
    assert encoder.targets(pa.table({"z": ["1.0", "0", "NA"]}), ["z"]).tolist() == [1, 0, -1]
    with pytest.raises(st.DataError, match="holds '2', which is none of the model's classes"):
        encoder.targets(pa.table({"y": [2]}))


def test_several_labels_and_an_exposure_have_their_formats():
    columns = {"x": [1, 2, 3], "y": ["1,200.00", "500", "NA"], "z": [1, 3, 5], "t": [1, 2, 9]}
    schema, _ = surveyed(columns, names=["x"], labels=["y", "z"], exposure="t")
    assert [label.mean for label in [*schema.labels, schema.exposure]] == [850, 2, 1.5]
    found = Encoder(schema).targets(pa.table(columns))
    np.testing.assert_array_equal(found, [[1200, 1], [500, 3], [np.nan, 5]])


def test_an_earlier_schema_gains_categories_and_range_and_keeps_its_kinds():
    first = {"c": [1, 2] * 2, "x": ["1,5", "2", "3", "4"], "v": [[1.0], [2.0]] * 2}
    earlier, _ = surveyed(first, categorical=["c"])
    today = {"c": [3] * 4, "x": ["1.000", "2", "2", "2"], "v": [[1.0]] * 4, "y": [5, 6, 7, 8]}
    schema, roles = surveyed(today, earlier=earlier)
    category, element, number = schema.features
    assert category.categories == ["3", "1", "2"]
    assert number.edges == [1.5, 2, 3, 4, 1000]
    assert element == earlier.features[1]
    assert (schema.label.mean, schema.label.high) == (0.5, 8)
    assert {n: role.kind for n, role in roles.items()} == {
        "c": "category",
        "v": "vector",
        "x": "number",
    }


def test_a_few_common_numbers_that_explain_much_get_embeddings_of_their_own():
    random = np.random.default_rng(0)
    year, age = random.integers(0, 50, (2, 6000))
    fine = 20 * year + random.integers(0, 20, 6000)
    labels = year + 0.1 * age + random.normal(0, 30, 6000)
    schema, _ = surveyed({"y": labels, "year": year, "age": age, "fine": fine})
    assert [feature.name for feature in schema.repeating] == ["year"]
