"""A pandas frame's cells are read as the same cells from Spark are."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.ml.linalg import Vectors
from pyspark.sql import Row

import sparktrain as st
from sparktrain.tabular.columns.frames import to_arrow
from tests.support.surveys import read, surveyed


def read_frame(schema, frame):
    table = to_arrow(pd.DataFrame(frame), schema.columns, schema)
    return read(schema, dict(zip(table.column_names, table.columns, strict=True)))


def test_a_column_of_objects_may_mix_types():
    columns = {"n": [1, 2] * 2, "de": ["1,5", "2"] * 2, "c": ["7", "true"] * 2}
    schema, _ = surveyed(
        columns | {"t": [date(2024, 1, 1), date(2024, 1, 2)] * 2}, categorical=["c"]
    )
    noon = datetime(1970, 1, 2, 12)
    frame = {
        "n": [1, "2.5", Decimal("3.5"), True, pd.NA],
        "de": ["8.000", 8.125, np.int64(2), None, np.nan],
        "c": [7.0, True, "7", 7, "x"],
        "t": [date(1970, 1, 1), noon, noon.replace(tzinfo=UTC), "9999-12-31", pd.NaT],
    }
    assert read_frame(schema, frame) == {
        "n": [1, 2.5, 3.5, 1, None],
        "de": [8000, 8.125, 2, None, None],
        "c": ["7", "true", "7", "7", "?"],
        "t": [0, 1.5, 1.5, 2_932_896, None],
    }


def test_a_large_id_beside_a_null_is_right_or_refused():
    ids = [2**62 + 1, 2**62 + 2]
    schema, _ = surveyed({"id": ids * 2}, categorical=["id"])
    for kind in (object, "Int64"):
        assert read_frame(schema, {"id": pd.Series([ids[1], None], dtype=kind)})["id"][0] == str(
            ids[1]
        )
    with pytest.raises(st.DataError, match="give such codes as text or integers"):
        read_frame(schema, {"id": [ids[1], None]})


def test_nested_cells_as_arrow_spark_and_json_give_them():
    spent = [[("food", 1.0), (f"k{index // 2}", 2.0)] if index % 3 else [] for index in range(150)]
    columns = {
        "home": [{"town": "a", "floor": 1}, {"town": "b", "floor": None}, None] * 50,
        "spent": pa.array(spent, pa.map_("str", "f8")),
        "tags": [["x"], [], ["x", "z"]] * 50,
        "pair": [[1.0, 0.0], None, [0.0, 2.0]] * 50,
    }
    schema, _ = surveyed(columns)
    expected = read(schema, {name: cells[3:6] for name, cells in columns.items()})
    assert read_frame(schema, pa.table(columns)[3:6].to_pandas()) == expected
    frame = {
        "home": [Row(town="a", floor=1), {"town": "b", "floor": np.nan}, None],
        "spent": [{}, {"food": 1, "k2": 2}, {"k2": 2.0, "food": 1.0}],
        "tags": [("x",), None, np.array(["z", "x"])],
        "pair": [Vectors.dense(1, 0), np.nan, Vectors.sparse(2, {1: 2})],
    }
    assert read_frame(schema, frame) == expected
    alone = read_frame(schema, {name: [None] for name in columns} | {"tags": [[]]})
    assert (alone["home.floor"], alone["spent"], alone["tags"]) == ([None], [set()], [set()])


def test_sparse_columns_and_categories_of_mixed_types():
    schema, _ = surveyed(
        {"n": [0, 1] * 2, "b": [True, False] * 2, "c": ["7", "a"] * 2}, categorical=["c"]
    )
    frame = {
        "n": pd.arrays.SparseArray([np.nan, 2.5]),
        "b": pd.arrays.SparseArray([False, True]),
        "c": pd.Categorical([7, "a"]),
    }
    assert read_frame(schema, frame) == {"n": [None, 2.5], "b": [0, 1], "c": ["7", "a"]}
    with pytest.raises(st.DataError, match="'n' holds '1j'"):
        read_frame(schema, frame | {"n": [1j, 2j]})
