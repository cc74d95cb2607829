"""A phase that stalls ends the fit, and one that is only slow does not."""

import contextlib
import time

import pytest
from py4j.protocol import Py4JJavaError
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from sparktrain.core import watchdog
from tests.support import blobs, faults
from tests.support.direct_read import settings

# This kind of session reports a running task's counters every second.
pytestmark = [pytest.mark.spark, pytest.mark.on("wide")]
both_engines = pytest.mark.parametrize("engine", ["resident", "rounds"])
LIMITS = {"exchange_timeout": 2, "max_retries": 0}


def hang():
    time.sleep(3600)


class HangsInEval(nn.Module):
    """From when the marker exists."""

    def __init__(self, marker):
        super().__init__()
        self.marker = marker

    def forward(self, x):
        if not self.training and self.marker.exists():
            hang()
        return x


def slow_rows(spark, milliseconds):
    # Over rows from pandas, Spark's optimizer would run the filter on the driver.
    rows = spark.range(40, numPartitions=1)
    frame = rows.select(F.array(*[F.rand(0)] * 4).alias("x"), (F.col("id") % 2).alias("y"))
    sleep = F.expr(f"reflect('java.lang.Thread', 'sleep', {milliseconds}L + 0 * y)")
    # The shuffle keeps the trial of the first rows from waiting for them too.
    return frame.where(sleep.isNotNull()).repartition(2)


def assert_slots_are_free(spark):
    assert spark.sparkContext.parallelize(range(4), 4).barrier().mapPartitions(list).count() == 4


@both_engines
def test_a_lone_worker_that_stalls_while_scoring_is_named_with_its_place(spark, tmp_path, engine):
    class Arm(st.EarlyStoppingListener):
        def on_epoch(self, progress):
            (tmp_path / "marker").touch()

    model = blobs.model(HangsInEval(tmp_path / "marker"))
    trainer = blobs.trainer(model, engine=engine, workers=1, cluster=LIMITS, listeners=[Arm()])
    with pytest.raises(st.TrainingError, match="no progress for 2 s") as caught:
        trainer.fit(blobs.frame(spark, 40), blobs.frame(spark, 20, seed=1))
    for words in ("while it scored rows", "in hang", "exchange_timeout"):
        assert words in str(caught.value)
    assert caught.value.result.best_epoch == 0


@pytest.mark.on("local")
def test_resident_replays_a_stalled_round_once(spark, tmp_path):
    def fit(*listeners):
        trainer = blobs.trainer(cluster={"exchange_timeout": 2}, listeners=listeners)
        return trainer.fit(blobs.frame(spark, 40))

    result = fit(faults.Sabotage(hang, 3, tmp_path / "done"))
    assert (tmp_path / "done").exists()
    blobs.assert_same_weights(result.last_model, fit().last_model, tolerance=0)


@both_engines
def test_a_source_that_stalls_ends_the_fit_and_frees_its_slots(spark, engine):
    frame = slow_rows(spark, 3_600_000)
    with pytest.raises(st.TrainingError, match=r"no progress.*source.*exchange_timeout"):
        blobs.trainer(engine=engine, cluster=LIMITS).fit(frame)
    assert_slots_are_free(spark)


def test_a_source_that_stalls_when_lost_rows_are_computed_again_ends_the_fit(spark, tmp_path):
    marker = tmp_path / "marker"
    context = spark.sparkContext._jsc

    def part_of_the_scheduler(name):
        """py4j cannot call Spark 4.3's SparkEnv, whose methods name a class that is not there."""
        scheduler = context.sc().dagScheduler()
        field = scheduler.getClass().getDeclaredField(name)
        field.setAccessible(True)
        return field.get(scheduler)

    class LoseRows(st.EarlyStoppingListener):
        def on_epoch(self, progress):
            marker.touch()
            tracker = part_of_the_scheduler("mapOutputTracker")
            for shuffle in tracker.shuffleStatuses().keys().mkString(" ").split():
                with contextlib.suppress(Py4JJavaError):  # Spark's cleaner may get there first.
                    tracker.unregisterAllMapAndMergeOutput(int(shuffle))
            for rdd in context.getPersistentRDDs():
                part_of_the_scheduler("blockManagerMaster").removeRdd(rdd, True)

    label = F.udf(lambda y: time.sleep(3600) if marker.exists() else y, "long")
    frame = blobs.frame(spark, 40).withColumn("y", label("y"))
    limits = LIMITS | {"exchange_timeout": 5}
    trainer = blobs.trainer(engine="rounds", cluster=limits, listeners=[LoseRows()])
    with pytest.raises(st.TrainingError, match=r"run round \d+ made no progress.*source"):
        trainer.fit(frame)


@both_engines
def test_a_slow_round_is_not_cut_off_while_its_peer_waits(spark, engine):
    class Dawdle(st.TrainingListener):
        def on_iteration_start(self, step):
            time.sleep(0.2 * step.worker)

    trainer = blobs.trainer(
        stopping=blobs.epochs(1),
        engine=engine,
        cluster=LIMITS,
        strategy=st.UpdatesStrategy(local_steps=20),
        listeners=[Dawdle()],
    )
    assert trainer.fit(blobs.frame(spark, 400)).history[-1].examples == 400


@pytest.mark.long
def test_a_slow_build_that_makes_progress_is_not_cut_off(spark, tmp_path):
    marker = tmp_path / "built"

    def build():
        for _ in range(0 if marker.exists() else 16):
            watchdog.tick()
            time.sleep(0.5)
        marker.touch()
        return nn.Linear(4, 2)

    with settings(spark, {watchdog.INFERENCE_TIMEOUT: "2"}):
        st.predict(build, blobs.frame(spark, 4), features="x")
    assert marker.exists()


# In local mode Spark has no counters for a task that is still running.
@pytest.mark.long
@pytest.mark.on("executors")
def test_a_slow_source_in_one_task_is_not_cut_off(spark):
    # New executors take longer than this limit to run their first query.
    blobs.trainer(stopping=blobs.epochs(1)).fit(slow_rows(spark, 0))
    trainer = blobs.trainer(stopping=blobs.epochs(1), cluster=LIMITS)
    assert trainer.fit(slow_rows(spark, 200)).run.rows == 40
