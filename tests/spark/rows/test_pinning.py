"""Arrays that cross from the JVM as bytes are the arrays that Spark would have sent."""

import pyarrow as pa
import pytest
from pyspark.ml.functions import array_to_vector

from sparktrain.data.unsafe_arrays import restored
from sparktrain.spark.rows import pinning
from sparktrain.spark.rows.columns import Columns


@pytest.mark.spark
def test_arrays_of_every_kind_arrive_as_they_are(spark):
    ragged = "filter(sequence(1, 130), i -> i <= id * 37 % 131)"
    holes = f"transform({ragged}, i -> nullif(i % 67 - 5, id % 9))"
    columns = [
        *(f"CAST({holes} AS array<{kind}>)" for kind in ("byte", "short", "int", "long", "float")),
        f"if(id % 4 = 1, null, {ragged})",
        "array(id / 7, double('nan'), -0D)",
        "array(float(id), nullif(float(id % 3), 1F), 2F)",
        "array_repeat(tinyint(id % 100), 65)",
        "array_repeat(1, 0)",
        "CAST(null AS array<int>)",
        f"if(id % 5 = 0, null, named_struct('word', string(id), 'in', struct({holes})))",
        "array(array(id))",
        "array(string(id))",
        "binary(string(id))",
    ]
    frame = spark.range(0, 200, 1, 1).selectExpr(*(f"{c} AS v{i}" for i, c in enumerate(columns)))
    frame = frame.withColumn("vector", array_to_vector("v6"))
    frame = Columns(frame).select(frame.columns)
    (sent,) = pinning.pinned(frame)[0]._collect_as_arrow()
    (expected,) = frame._collect_as_arrow()
    assert sent.schema.types[:11] == [pa.binary()] * 11
    kinds = pinning.posing_columns(frame)
    for rows in (slice(None), slice(3, 150), slice(5, 6), slice(0, 0)):
        found = restored(sent[rows], kinds)
        found.validate(full=True)
        assert repr(found.to_pylist()) == repr(expected[rows].to_pylist())
        assert [c.type.value_type for c in found.columns[:11]] == [
            c.type.value_type for c in expected.columns[:11]
        ]
