"""Vectors, structs, maps, tags and free text."""

import numpy as np
import pyarrow as pa
import pytest

import sparktrain as st
from sparktrain.tabular.columns.encoder import MOST_TOKENS, Encoder
from tests.support.surveys import encoded, read, surveyed

SPARK_VECTOR = pa.struct(
    {"type": "i1", "size": "i4", "indices": pa.list_(pa.int32()), "values": pa.list_(pa.float64())}
)


def test_a_vectors_numbers_are_columns():
    cells = [(1, None, None, [50_000, 0.2]), (0, 2, [1], [0.7]), None, (0, 2, [], [])]
    columns = {"v": pa.array(cells, SPARK_VECTOR)}
    schema, roles = surveyed(columns)
    apart = {"v[0]": [50_000, 0, None, 0], "v[1]": [0.2, 0.7, None, 0]}
    assert [f.edges for f in schema.features] == [f.edges for f in surveyed(apart)[0].features]
    assert roles == {"v": ("vector", "2 numbers")}
    assert read(schema, columns) == apart
    assert read(schema, {"v": columns["v"][1:]})["v[1]"] == [0.7, None, 0]
    assert schema.places == {"v": {"numbers": [0, 1]}}
    with pytest.raises(st.DataError, match=r"'v' holds '\[1\]', which is no array of 2 numbers"):
        read(schema, {"v": [[1]]})
    assert read(schema, {"v": [[1], [2, 3]]}, lenient=True)["v[1]"] == [None, 3]


def test_each_number_of_a_wide_vector_has_its_own_scale():
    numbers = np.random.default_rng(0).normal(5, 1, (50, 300)) * np.logspace(-3, 6, 300)
    schema, _ = surveyed({"v": [*numbers, None]})
    (feature,) = schema.vectors
    np.testing.assert_allclose(feature.centers, numbers.mean(axis=0), rtol=1e-4)
    np.testing.assert_allclose(feature.spreads, 3 * numbers.std(axis=0), rtol=1e-5)
    found = encoded(schema, {"v": [numbers[0], None]})["vectors"]
    np.testing.assert_array_equal(found, np.float32([numbers[0], feature.centers]))


def test_a_structs_fields_and_a_maps_common_keys_are_columns():
    homes = [{"town": "a", "at": {"zip": 7, "floor": 1}}, {"town": "b", "at": None}, None] * 50
    spent = [
        [("food", index), (f"k{index // 2}", 1)] if index % 3 else None for index in range(150)
    ]
    notes = [[("age", str(index)), ("sex", "fm"[index % 2])] for index in range(150)]
    columns = {"home": homes, "spent": pa.array(spent, pa.map_("str", "i8"))}
    columns["notes"] = pa.array(notes, pa.map_("str", "str"))
    schema, roles = surveyed(columns, categorical=["home.at.zip"])
    kinds = [roles[name].kind for name in ("home", "notes", "spent", "notes.age")]
    assert kinds == ["struct", "map", "map", "number"]
    assert read(schema, {name: cells[3:6] for name, cells in columns.items()}) == {
        "home.town": ["a", "b", None],
        "home.at.zip": ["7", None, None],
        "home.at.floor": [1, None, None],
        "spent.food": [None, 4, 5],
        "spent": [set(), {"food", "k2"}, {"food", "k2"}],
        "notes.age": [3, 4, 5],
        "notes.sex": ["m", "f", "m"],
    }
    with pytest.raises(st.DataError, match=r"the struct of 'home\.at\.floor' has no column 'at'"):
        read(schema, columns | {"home": [{"town": "a"}] * 150})


def test_arrays_of_text_or_ids_are_sets_of_tags():
    columns = {"tags": [["a", "b", "a"], ["b", None], [], None, ["a", "c"]]}
    columns["ids"] = [[1, 2], [2], [1], None, []]
    schema, _ = surveyed(columns)
    assert [feature.counts for feature in schema.bags] == [[2, 2], [2, 2]]
    assert read(schema, columns) == {
        "tags": [{"a", "b"}, {"b"}, set(), set(), {"a"}],
        "ids": [{"1", "2"}, {"2"}, {"1"}, set(), set()],
    }
    batch = Encoder.tensors(encoded(schema, columns), slice(1, 5))
    assert batch["bag_1"].tolist() == [[2], [0], [0], [1]]


def test_free_text_is_found_and_read_as_its_words():
    reviews = [f"{'Good' if index % 2 else 'Très BAD,'} food! no. {index}" for index in range(40)]
    schema, roles = surveyed({"review": reviews, "town": ["New York", "San Juan"] * 20})
    assert (roles["review"], roles["town"].kind) == (("text", "45 words"), "category")
    found = read(schema, {"review": ["bad, bad TRÈS new", None, "—good—"], "town": [None] * 3})
    assert found["review"] == [{"bad", "très"}, set(), {"good"}]
    schema, _ = surveyed({"x": ["好吃", "不好"]}, text=["x"])
    assert read(schema, {"x": ["很好"]}) == {"x": [{"好"}]}


def test_a_long_text_keeps_its_commonest_words():
    long = " ".join(f"w{index}" for index in range(MOST_TOKENS + 50))
    schema, _ = surveyed({"x": [long, long + ".", "w99"]}, text=["x"])
    first, second = read(schema, {"x": [long, "w1"]})["x"]
    assert len(first) == MOST_TOKENS and "w99" in first and second == {"w1"}
