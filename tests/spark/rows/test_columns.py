"""Spark's column types reach the model alike through fit, evaluate and predict."""

from datetime import date

import pytest
import torch
from pyspark.ml.feature import HashingTF, VectorAssembler
from pyspark.ml.linalg import DenseVector, SparseVector
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from tests.support import blobs, iris
from tests.support.shards import config_of
from tests.support.watching import Mean, watch

pytestmark = pytest.mark.spark

BIG = 2**53 + 1  # No float holds it.
F32 = "torch.float32"
I64 = "torch.int64"
# Name: the SQL of two rows, and the dtype and values that the model must receive.
NUMBERS = {
    "double": ("0.5d, -2d", F32, [0.5, -2]),
    "decimal": ("cast(1.25 as decimal(38, 18)), 3", F32, [1.25, 3]),
    "byte": ("-128y, 127y", I64, [-128, 127]),
    "long": (f"{BIG}, -{BIG}", I64, [BIG, -BIG]),
    "flag": ("true, false", I64, [1, 0]),
    "ids": (f"array({BIG}, 1), array(2, 3)", I64, [[BIG, 1], [2, 3]]),
    "grid": ("array(array(1f, 2f)), array(array(3f, 4f))", F32, [[[1, 2]], [[3, 4]]]),
    "a.b": ("1, 2", I64, [1, 2]),
    "odd `name` é, (x)": ("3, 4", I64, [3, 4]),
    "held_out": ("5, 6", I64, [5, 6]),
    "position": ("7, 8", I64, [7, 8]),
    "c0": ("9, 10", I64, [9, 10]),
}
OTHERS = {
    "text": ("'ü', ''", None, ["ü", ""]),
    "blob": ("x'00ff', x''", None, [b"\x00\xff", b""]),
    "day": ("date'2020-02-29', date'1969-01-01'", None, [date(2020, 2, 29), date(1969, 1, 1)]),
    "words": ("array('a', 'b'), array()", None, [["a", "b"], []]),
}


class Insists(Mean):
    """Fails unless each argument is what its row should hold; then returns the row's number."""

    def __init__(self, expected):
        super().__init__()
        self.expected = expected

    def forward(self, row, **given):
        assert set(given) == set(self.expected)
        for name, found in given.items():
            dtype, values = self.expected[name]
            assert str(getattr(found, "dtype", None)) == str(dtype), name
            found = found.tolist() if dtype else found
            assert found == [values[number] for number in row.tolist()], name
        return row + self.mean


def frame_of(spark, columns):
    chosen = [F.expr(f"if(id = 0, {sql})").alias(name) for name, (sql, *_) in columns.items()]
    return spark.range(0, 2, 1, 1).select(F.col("id").alias("row"), *chosen)


def with_vectors(frame):
    """The first row's Vector is dense, and the second's sparse."""
    parts = {f"part{n}": F.expr(f"if(row = 0, {n + 1}, {5 * (n == 1)})") for n in range(4)}
    assembler = VectorAssembler(inputCols=list(parts), outputCol="vector")
    frame = assembler.transform(frame.withColumns(parts))
    assert [type(row.vector) for row in frame.collect()] == [DenseVector, SparseVector]
    return frame


def through_everything(frame, model, engine, **settings):
    config = config_of(labels="row", loss=nn.L1Loss(), **settings)
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)])
    cluster = st.Cluster(workers=2, engine=engine)
    result = st.EarlyStoppingTrainer(model, config, stopping, cluster=cluster).fit(frame, frame)
    assert (result.best_score, result.history[-1].examples) == (0, 2)
    if engine == "jobs":
        return  # evaluate and predict use no engine.
    assert st.evaluate(model, frame, config, ["mae"]) == {"mae": 0}
    if not hasattr(F, "arrow_udf"):
        frame = frame.drop("unused")  # Before Spark 4.1, predict carries every column through.
    scored = st.predict(model, frame, config)
    assert scored.columns == [*frame.columns, "prediction"]
    assert sorted(map(tuple, scored.select("row", "prediction").collect())) == [(0, [0]), (1, [1])]


@pytest.mark.parametrize("engine", ["resident", "jobs"])
def test_numbers_struct_fields_and_odd_names(spark, engine):
    frame = with_vectors(frame_of(spark, NUMBERS)).withColumns(
        {
            "user": F.struct(F.struct("vector").alias("inner"), "long"),
            "holes": F.expr("if(row = 0, null, array(decimal, null))"),
            "steps": F.expr("slice(ids, 1, row * 2)"),
            "unused": F.raise_error("an unused column was read").cast("int"),
        }
    )
    names = ["row", *NUMBERS, "vector", "user.long", "user.inner.vector"]
    vectors = (F32, [[1, 2, 3, 4], [0, 5, 0, 0]])
    features = {name: name for name in names} | {
        "steps": st.Input("steps", pad=0, mask="real"),
        "joined": ["flag", "vector", "decimal"],
        "holes": st.Input("holes", fill=-1, shape=(2,)),
    }
    expected = {name: column[1:] for name, column in NUMBERS.items()} | {
        "user.long": NUMBERS["long"][1:],
        "user.inner.vector": vectors,
        "vector": vectors,
        "joined": (F32, [[1, 1, 2, 3, 4, 1.25], [0, 0, 5, 0, 0, 3]]),
        "holes": (F32, [[-1, -1], [3, -1]]),
        "steps": (I64, [[0], [2, 3]]),
        "real": ("torch.bool", [[False], [True, True]]),
    }
    through_everything(frame, Insists(expected), engine, features=features, batch_size=1)


@pytest.mark.parametrize("engine", ["resident", "jobs"])
def test_strings_bytes_and_dates_reach_collate_as_lists(spark, engine):
    model = Insists({name: column[1:] for name, column in OTHERS.items()})
    settings = {"features": ["row", *OTHERS], "collate": lambda given: (given, given["row"])}
    through_everything(frame_of(spark, OTHERS), model, engine, **settings)


@pytest.mark.long
def test_wide_sparse_vectors_train(spark):
    """Dense, these rows would take 100 GB; one round of them keeps the test quick."""
    words = F.expr("transform(sequence(1, 20), i -> string(i + 20 * (id % 2)))")
    frame = spark.range(100_000).select(words.alias("words"), (F.col("id") % 2).alias("y"))
    frame = HashingTF(inputCol="words", outputCol="x", numFeatures=2**18).transform(frame)
    model = nn.Linear(2**18, 1)
    config = config_of(labels="y", loss=nn.BCEWithLogitsLoss(), batch_size=8)
    stopping = st.EarlyStoppingConfig([st.MaxRounds(1)])
    trainer = st.EarlyStoppingTrainer(model, config, stopping, cluster=st.Cluster(workers=2))
    best = trainer.fit(frame).best_model
    assert torch.count_nonzero(best.weight - model.weight) == 40
    assert st.evaluate(best, frame.limit(20), config, ["accuracy"]) == {"accuracy": 1}


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        ("array(1.0, if(id = 900, null, 1.0))", "0", "'x' holds nulls.*fill=0"),
        ("array_repeat(1.0, if(id = 900, 3, 2))", "0", "'x' has rows of length"),
        ("array(1.0, 1.0)", "if(id = 900, 3, 1)", "'y' holds labels from 1 to 3.*3 outputs"),
        ("array(1.0, 1.0, 1.0)", "0", r"column 'x'.*float32 of shape \[\d+, 3\]"),
        ("'text'", "0", "'x' is string"),
    ],
)
def test_bad_data_is_refused_before_any_training(spark, x, y, words):
    frame = spark.range(0, 1000, 1, 1).selectExpr(f"{x} as x", f"{y} as y")
    config = config_of(labels="y", loss=nn.CrossEntropyLoss())
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)])
    trainer = blobs.trainer(nn.Linear(2, 3), config, stopping, listeners=[heard := iris.Events()])
    with pytest.raises(st.DataError, match=words):
        trainer.fit(frame)
    assert heard.rounds == []
    with pytest.raises(st.DataError, match=words):
        st.evaluate(nn.Linear(2, 3), frame, config)


@pytest.mark.parametrize("patience", [15, 0], ids=["by the probe", "while loading"])
def test_a_wrong_width_is_found_without_reading_the_table(spark, monkeypatch, patience):
    monkeypatch.setattr("sparktrain.spark.probe._PATIENCE_SECONDS", patience)
    frame = spark.range(10**12).selectExpr("id", "array(1.0, 2.0) as x")
    with pytest.raises(st.DataError, match="cannot take column 'x'"):
        watch(frame, model=nn.Linear(3, 1), features="x")


def test_a_wrong_width_is_found_before_a_small_tables_udf_has_seen_every_row(spark):
    row = F.udf(lambda id: [1.0, 1 / (id < 29_999)], "array<double>")
    frame = spark.range(0, 30_000, 1, 1).withColumn("x", row("id"))
    with pytest.raises(st.DataError, match="cannot take column 'x'"):
        watch(frame, model=nn.Linear(3, 1), features="x")


def test_predict_names_the_bad_column_when_its_rows_are_computed(spark):
    scored = st.predict(Mean(), spark.range(1).selectExpr("int(null) as x"), features="x")
    with pytest.raises(Exception, match="DataError: column 'x' holds nulls"):
        scored.collect()


def test_a_mistyped_column_gets_near_misses(spark):
    frame = spark.range(1).selectExpr("id", "named_struct('age', 1) as user")
    for attempt in (
        lambda: watch(frame, features="user.aeg"),
        lambda: st.predict(Mean(), frame, features="user.aeg"),
        lambda: st.evaluate(Mean(), frame, config_of(features="user.aeg")),
    ):
        with pytest.raises(st.DataError, match=r"no column 'user.aeg'. Did you mean 'user.age'"):
            attempt()
