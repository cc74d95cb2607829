import pytest

import sparktrain as st
from sparktrain.spark import ids

pytestmark = pytest.mark.spark


@pytest.mark.on("local", "connect")
def test_a_columns_ids_get_rows_after_the_earlier_ones(spark, monkeypatch):
    monkeypatch.setattr(ids, "_IDS_A_CHUNK", 2)
    df = spark.sql("SELECT explode(array('b', 'A', 'z', NULL, 'a', 'b')) AS `the.id`, 1.5 AS x")
    known = st.vocabulary_of(df.where("`the.id` != 'a'"), "the.id", earlier=st.Vocabulary(["z"]))
    assert known.to_arrow().to_pylist() == ["z", "A", "b"]
    encoded = st.encode_ids(df, "the.id", known, "row")
    assert encoded.columns == ["the.id", "x", "row"]
    pairs = sorted((row["row"], str(row["the.id"])) for row in encoded.collect())
    assert pairs == [(0, "None"), (0, "a"), (1, "z"), (2, "A"), (3, "b"), (3, "b")]
    with pytest.raises(st.DataError, match="ids are strings or integers"):
        st.vocabulary_of(df, "x")
    with pytest.raises(st.ConfigError, match="no other column has"):
        st.encode_ids(df, "the.id", known, "X")
