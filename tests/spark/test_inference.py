"""What Spark's optimizer, its settings and its files could do to predict and evaluate."""

import contextlib
import threading
import time

import numpy as np
import pytest
import torch
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from sparktrain.core.watchdog import INFERENCE_TIMEOUT
from sparktrain.ml import TorchClassificationModel, TorchRegressionModel
from tests.support import blobs, faults, parquet_files
from tests.support.shards import config_of

pytestmark = pytest.mark.spark


@contextlib.contextmanager
def setting(spark, name, value):
    spark.conf.set(name, value)
    try:
        yield
    finally:
        spark.conf.unset(name)


class Draws(nn.Module):
    """Returns a random number a row, and writes down each row that it sees."""

    def __init__(self, path):
        super().__init__()
        self.path = path

    def forward(self, x):
        with self.path.open("a") as file:
            file.writelines(f"{int(number)}\n" for number in x.flatten())
        return torch.tensor(np.random.default_rng().random((len(x), 1)))


def seen(path):
    numbers = sorted(map(int, path.read_text().split()))
    path.unlink()
    return numbers


@pytest.mark.on("local", "connect")
def test_the_model_runs_once_a_row_whatever_follows(spark, tmp_path):
    model = Draws(tmp_path / "seen")
    frame = spark.range(60, numPartitions=1).selectExpr("id", "float(id) AS x")
    scored = st.predict(model, frame, features="x")
    high = scored.where("prediction[0] > 0.5").collect()
    assert min(row.prediction[0] for row in high) > 0.5
    assert seen(model.path) == list(range(60))
    for query in (scored.dropna(), scored.select("prediction", F.explode("prediction"))):
        assert len(query.collect()) == 60
        assert seen(model.path) == list(range(60))
    for stage in (TorchRegressionModel, TorchClassificationModel):
        transformed = stage.from_module(model, featuresCol="x").transform(frame)
        assert len(transformed.where("prediction >= 0").collect()) == 60
        assert seen(model.path) == list(range(60))


@pytest.mark.on("local", "connect")
def test_the_model_sees_only_the_rows_of_the_frame(spark, tmp_path):
    model = Draws(tmp_path / "seen")
    frame = spark.range(20, numPartitions=1).selectExpr("id", "if(id % 2 = 0, id, null) AS x")
    joined = frame.join(spark.range(0, 20, 2), "id").where("id < 10")
    scored = st.predict(model, joined, features="x").where("prediction[0] >= 0")
    assert sorted(row.id for row in scored.collect()) == [0, 2, 4, 6, 8]
    assert seen(model.path) == [0, 2, 4, 6, 8]


class Samples(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng(0)

    def forward(self, x):
        draws = [torch.rand(len(x), dtype=torch.float64), np.random.rand(len(x))]
        return torch.tensor(np.stack([*draws, self.own.random(len(x))], axis=1))


def test_a_model_that_samples_draws_anew_for_each_row(spark):
    frame = spark.range(24, numPartitions=3).selectExpr("float(id) AS x")
    with setting(spark, "spark.sql.execution.arrow.maxRecordsPerBatch", "2"):
        rows = st.predict(Samples(), frame, features="x").collect()
    # Two floats of 24 bits may be equal by chance.
    for draws in zip(*(row.prediction for row in rows), strict=True):
        assert len(set(draws)) >= 23


def test_a_name_is_no_pattern(spark):
    names = ["a.b", "c", "d", "e"]
    values = {"a.b": 1.0, "a-b": 100.0, "c": 2.0, "d": 3.0, "e": 4.0, "y.y": 7.0}
    frame = spark.range(4, numPartitions=1).select(*(F.lit(v).alias(n) for n, v in values.items()))
    model = nn.Linear(4, 1, bias=False)
    nn.init.ones_(model.weight)
    config = config_of(features=names, labels="y.y", loss=nn.L1Loss())
    stage = TorchRegressionModel.from_module(model, featuresCol=names, predictionCol="p.p")
    with setting(spark, "spark.sql.parser.quotedRegexColumnNames", "true"):
        assert st.predict(model, frame, config, output_col="p.p").first()["p.p"] == [10]
        assert stage.transform(frame).first()["p.p"] == 10
        assert st.evaluate(model, frame, config) == {"loss": 3}
        result = blobs.trainer(model, config, blobs.epochs(1), workers=1).fit(frame)
    assert result.best_score == 3


def test_a_collate_that_sorts_is_refused_beside_weights_in_evaluate(spark):
    frame = spark.range(9, numPartitions=1).selectExpr("float(id) AS x", "id AS w")
    config = config_of(
        labels="x", weight="w", loss=nn.L1Loss(), collate=lambda rows: [rows["x"].sort()[0]] * 2
    )
    with pytest.raises(st.ConfigError, match="collate changes the order"):
        st.evaluate(nn.Identity(), frame, config)


class Hangs(nn.Module):
    def forward(self, x):
        time.sleep(3600)


def test_a_stall_ends_predict_and_evaluate(spark):
    frame = blobs.frame(spark, 4).coalesce(1)
    words = f"(?s)no progress for 1 s.*{INFERENCE_TIMEOUT}"
    with setting(spark, INFERENCE_TIMEOUT, "1"):
        with pytest.raises(Exception, match=words):
            st.predict(Hangs(), frame, features="x").collect()
        with pytest.raises(st.TrainingError, match=words):
            st.evaluate(Hangs(), frame, blobs.config())
        with pytest.raises(st.TrainingError, match=words):
            st.predict(lambda: time.sleep(3600), frame, features="x")
    with setting(spark, INFERENCE_TIMEOUT, "soon"), pytest.raises(st.ConfigError, match="seconds"):
        st.predict(Hangs(), frame, features="x")


@pytest.mark.long
def test_a_worker_that_freezes_in_the_models_function_ends_the_fit(spark):
    trainer = blobs.trainer(faults.freeze_worker, workers=1, cluster={"exchange_timeout": 1})
    with pytest.raises(st.TrainingError, match=r"(?s)build the model.*frozen"):
        trainer.fit(blobs.frame(spark, 4))


@pytest.mark.long
def test_a_jvm_thread_that_runs_out_of_memory_ends_a_round_on_jobs(spark):
    java = spark.sparkContext._jvm.java
    invoke, named = java.lang.invoke, java.lang.Class.forName
    allocate = invoke.MethodHandles.arrayConstructor(named("[J"))
    size = invoke.MethodHandles.constant(java.lang.Integer.TYPE, 2**30)
    too_much = invoke.MethodHandles.collectArguments(allocate, 0, size)
    task = invoke.MethodHandleProxies.asInterfaceInstance(named("java.lang.Runnable"), too_much)

    class RunOut(st.EarlyStoppingListener):
        def on_start(self, run):
            threading.Timer(2, java.lang.Thread(task).start).start()

    listeners = [RunOut(), faults.Sabotage(lambda: time.sleep(60), 0)]
    with pytest.raises(st.TrainingError, match=r"ran out of memory.*spark\.driver\.memory"):
        blobs.trainer(engine="rounds", listeners=listeners).fit(blobs.frame(spark, 40))


def test_spark_reads_around_an_encrypted_column(spark, tmp_path):
    columns = {"secret": [1, 2], "x": [1.0, 2.0], "y": [2.0, 5.0]}
    parquet_files.write_encrypted(tmp_path / "0.parquet", columns, "secret")
    frame = spark.read.parquet(str(tmp_path))
    config = config_of(features=["x"], labels="y", loss=nn.L1Loss())
    assert st.evaluate(nn.Identity(), frame, config) == {"loss": 2}
    assert blobs.trainer(nn.Linear(1, 1), config, workers=1).fit(frame).run.rows == 2


def test_a_flipped_bit_that_only_hadoops_checksums_show_is_an_error(spark, tmp_path, caplog):
    rows = spark.range(5000, numPartitions=1).selectExpr("double(id) AS x", "double(id) AS y")
    options = {"parquet.page.write-checksum.enabled": "false", "compression": "none"}
    rows.write.options(**options).parquet(str(tmp_path), "overwrite")
    frame = spark.read.parquet(str(tmp_path))
    config = config_of(features=["x"], labels="y", loss=nn.L1Loss(), batch_size=5000)
    with caplog.at_level("DEBUG", "sparktrain"):
        assert st.evaluate(nn.Identity(), frame, config) == {"loss": 0}
    assert caplog.messages == ["workers read the Parquet files directly"]
    parquet_files.flip(*tmp_path.glob("*.parquet"), 20_000)
    trainer = blobs.trainer(nn.Linear(1, 1), config, workers=1, cluster={"max_retries": 0})
    for attempt in (lambda: st.evaluate(nn.Identity(), frame, config), lambda: trainer.fit(frame)):
        with pytest.raises(st.TrainingError, match="Checksum"):
            attempt()
