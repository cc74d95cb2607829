"""Spark's own ways to end work: a cancel ends a call, and the idle time-out spares our workers."""

import threading
import time
from contextlib import contextmanager

import pyspark
import pytest
import torch

import sparktrain as st
from sparktrain.core.errors import Cancelled
from sparktrain.spark import overrides
from tests.support import blobs, faults

pytestmark = pytest.mark.spark
from_spark_4 = pytest.mark.skipif(pyspark.__version__ < "4", reason="Spark 3 does not have it")

KILL = "spark.sql.execution.pyspark.udf.killOnIdleTimeout"
IDLE = "spark.sql.execution.pyspark.udf.idleTimeoutSeconds"


def kill_a_job(spark):
    """The Spark UI's links call this and `cancelStage`."""
    context = spark.sparkContext
    context._jsc.sc().cancelJob(max(context.statusTracker().getActiveJobsIds()))


def kill_a_stage(spark):
    context = spark.sparkContext
    context._jsc.sc().cancelStage(max(context.statusTracker().getActiveStageIds()))


WAYS = {
    "group": lambda spark: spark.sparkContext.cancelJobGroup("mine"),
    "tag": lambda spark: spark.sparkContext.cancelJobsWithTag("mine"),
    "all": lambda spark: spark.sparkContext.cancelAllJobs(),
    "job": kill_a_job,
    "stage": kill_a_stage,
    "interruptTag": lambda spark: spark.interruptTag("mine"),
    "interruptAll": lambda spark: spark.interruptAll(),
}


@pytest.fixture
def mine(spark):
    """Marks this thread's jobs."""
    if type(spark).__module__.startswith("pyspark.sql.connect"):
        spark.addTag("mine")
        yield
        spark.clearTags()
    else:
        spark.sparkContext.setJobGroup("mine", "my work")
        spark.sparkContext.addJobTag("mine")
        yield
        spark.sparkContext._jsc.clearJobGroup()
        spark.sparkContext.clearJobTags()


@contextmanager
def cancelling(spark, way, marker):
    """Yields what a worker calls to be cancelled there. If that is ignored, it gives up."""
    over = threading.Event()

    def cancel():
        while not over.wait(0.05):
            if marker.exists():
                return WAYS[way](spark)

    def hang():
        marker.touch()
        time.sleep(40)
        raise RuntimeError("the cancel was ignored")

    thread = threading.Thread(target=cancel)
    thread.start()
    try:
        yield hang
    finally:
        over.set()
        thread.join()


def assert_ends_with_the_first_epochs_model(spark, engine, way, tmp_path, caplog):
    events = faults.Events()
    with cancelling(spark, way, tmp_path / "hangs") as hang:
        listeners = [faults.Sabotage(hang, 3), events]
        trainer = blobs.trainer(engine=engine, listeners=listeners)
        with pytest.raises(Cancelled) as caught:
            trainer.fit(blobs.frame(spark, 40))
    assert caught.value.result is trainer.result
    assert (trainer.result.best_epoch, events.events[-1]) == (0, ("completion", "interrupted"))
    assert "recovering" not in caplog.text
    return trainer.result


@pytest.mark.parametrize(
    ("engine", "way"),
    [
        ("resident", "group"),
        ("resident", "tag"),
        pytest.param("resident", "job", marks=pytest.mark.long),
        pytest.param("resident", "interruptAll", marks=[from_spark_4, pytest.mark.long]),
        ("jobs", "all"),
        pytest.param("rounds", "stage", marks=pytest.mark.long),
    ],
)
def test_a_cancel_ends_the_fit(spark, mine, tmp_path, caplog, engine, way):
    result = assert_ends_with_the_first_epochs_model(spark, engine, way, tmp_path, caplog)
    if way == "group":
        expected = blobs.trainer(stopping=blobs.epochs(1)).fit(blobs.frame(spark, 40))
        blobs.assert_same_weights(result.best_model, expected.best_model, 0)


@pytest.mark.on("connect")
@pytest.mark.parametrize(("engine", "way"), [("jobs", "interruptTag"), ("rounds", "interruptAll")])
def test_an_interrupt_ends_a_fit_on_connect(spark, mine, tmp_path, caplog, engine, way):
    assert_ends_with_the_first_epochs_model(spark, engine, way, tmp_path, caplog)


@pytest.mark.long
@from_spark_4
def test_a_cancel_between_two_jobs_ends_the_fit(spark, mine):
    class Cancels(st.EarlyStoppingListener):
        def on_epoch(self, progress):
            spark.sparkContext._jsc.sc().cancelJobGroupAndFutureJobs("for good")

    spark.sparkContext.setJobGroup("for good", "")
    trainer = blobs.trainer(engine="jobs", listeners=[Cancels()])
    with pytest.raises(Cancelled):
        trainer.fit(blobs.frame(spark, 40))
    assert (trainer.result.total_epochs, trainer.result.best_epoch) == (1, 0)


def test_a_cancel_ends_a_search_with_its_best_so_far(spark, mine, tmp_path):
    begun = []

    def trainer_for(trial):
        begun.append(trial.number)
        return blobs.trainer(listeners=[faults.Sabotage(hang, 0)] if trial.number else [])

    cancel = cancelling(spark, "group", tmp_path / "hangs")
    with cancel as hang, pytest.raises(Cancelled) as caught:
        st.tune(trainer_for, blobs.frame(spark, 40), trials=4)
    assert (begun, caught.value.result.total_epochs) == ([0, 1], 2)


def test_a_cancel_ends_evaluate(spark, mine, tmp_path):
    with cancelling(spark, "group", tmp_path / "hangs") as hang, pytest.raises(Cancelled):
        st.evaluate(blobs.model(), blobs.frame(spark, 40), blobs.config(collate=lambda _: hang()))


@pytest.fixture
def kills_idle_workers(spark):
    spark.conf.set(KILL, "true")
    spark.conf.set(IDLE, "1")
    yield
    left = spark.conf.get(KILL)
    spark.conf.unset(KILL)
    spark.conf.unset(IDLE)
    assert left == "true"


@from_spark_4
@pytest.mark.parametrize("engine", ["resident", "jobs"])
def test_a_fit_outlasts_the_idle_timeout(spark, kills_idle_workers, engine):
    slow = faults.Sabotage(lambda: time.sleep(1.5), 1)
    trainer = blobs.trainer(engine=engine, cluster={"max_retries": 0}, listeners=[slow])
    assert trainer.fit(blobs.frame(spark, 40)).total_epochs == 2


@from_spark_4
@pytest.mark.on("local", "connect")
def test_evaluate_outlasts_the_idle_timeout(spark, kills_idle_workers):
    def slow(columns):
        time.sleep(1.5)
        return columns["x"], columns["y"]

    features, labels = map(torch.from_numpy, blobs.arrays(10))
    config = blobs.config(collate=slow)
    found = st.evaluate(blobs.model(), blobs.frame(spark, 10), config)
    assert found["loss"] == pytest.approx(config.loss(blobs.model()(features), labels).item())


@from_spark_4
def test_an_idle_timeout_that_cannot_be_lifted_is_refused(spark, kills_idle_workers, monkeypatch):
    monkeypatch.setattr(overrides, "_set_if_allowed", lambda *_: None)
    with pytest.raises(st.ConfigError, match="killOnIdleTimeout would end healthy workers"):
        st.evaluate(blobs.model(), blobs.frame(spark, 10), blobs.config())
