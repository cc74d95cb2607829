"""Stretches as barrier jobs, on Spark Connect above all, and what takes their place."""

import logging
import socket
from dataclasses import replace

import pytest
from pyspark.errors import AnalysisException
from torch import nn

import sparktrain as st
from sparktrain.driver.simulation import simulate
from sparktrain.spark.jobs.gang import Gang
from tests.support import blobs, faults

pytestmark = pytest.mark.spark
CONFIG = blobs.config(shuffle=False)


@pytest.fixture
def jobs(monkeypatch):
    stretches = []
    run = Gang.run
    monkeypatch.setattr(Gang, "run", lambda *a: stretches.append(a[-1]) or run(*a))
    return stretches


def in_process(rows, stopping, workers=2, model=None, **options):
    tables = blobs.table(rows), blobs.table(20, seed=1)
    return simulate(model or blobs.model(), CONFIG, stopping, *tables, workers=workers, **options)


def on_spark(spark, rows, stopping, engine="auto", workers=2, model=None, **options):
    trainer = blobs.trainer(model, CONFIG, stopping, engine, workers, **options)
    return trainer.fit(blobs.frame(spark, rows), blobs.frame(spark, 20, seed=1))


@pytest.mark.on("connect")
@pytest.mark.parametrize("workers", [2, 8])
def test_a_default_fit_on_connect_is_a_classic_sessions_in_one_job(spark, jobs, caplog, workers):
    model = blobs.model(nn.Dropout(0.2))
    with caplog.at_level(logging.INFO, "sparktrain"):
        result = on_spark(spark, 1500, blobs.epochs(3), workers=workers, model=model)
    expected = in_process(1500, blobs.epochs(3), workers, model)
    assert f"on {workers} jobs worker" in caplog.text and "because" not in caplog.text
    assert (str(result.run.strategy), len(jobs)) == (str(expected.run.strategy), 1)
    blobs.assert_same_weights(result.best_model, expected.best_model)
    assert result.best_score == pytest.approx(expected.best_score, abs=1e-5)


@pytest.mark.on("connect")
def test_resident_is_refused_on_connect(spark):
    with pytest.raises(st.ConfigError, match=r"resident.*Connect"):
        blobs.trainer(engine="resident").fit(blobs.frame(spark, 40))


@pytest.mark.on("connect")
def test_a_fit_on_connect_recovers_and_resumes(spark, tmp_path, caplog):
    dies = faults.Sabotage(faults.exit_worker, 3, tmp_path / "done")
    options = {"checkpoint_dir": tmp_path / "run", "listeners": [dies]}
    on_spark(spark, 40, blobs.epochs(2), **options)
    result = on_spark(spark, 40, blobs.epochs(3), **options)
    assert "recovering (1 of 3)" in caplog.text
    assert result.run.first_round == 2
    blobs.assert_same_weights(result.last_model, in_process(40, blobs.epochs(3)).last_model)


@pytest.mark.long
@pytest.mark.on("connect-executors")
def test_a_fit_on_connect_outlives_a_killed_executor(spark, tmp_path, caplog):
    dies = faults.Sabotage(faults.kill_executor, 3, tmp_path / "done")
    result = on_spark(spark, 40, blobs.epochs(3), listeners=[dies])
    assert "recovering (1 of 3)" in caplog.text
    assert "through Spark" not in caplog.text
    blobs.assert_same_weights(result.last_model, in_process(40, blobs.epochs(3)).last_model)


@pytest.mark.on("connect")
def test_a_models_function_is_called_once_in_each_task(spark, tmp_path, jobs):
    def build():
        with (tmp_path / "calls").open("a") as calls:
            calls.write(".")
        return blobs.model()

    def calls_for(epochs):
        (tmp_path / "calls").write_text("")
        on_spark(spark, 40, blobs.epochs(epochs), model=build)
        return len((tmp_path / "calls").read_text())

    assert calls_for(5) == calls_for(1)
    assert len(jobs) == 2


@pytest.mark.on("connect")
def test_a_session_that_forbids_settings_and_persist_still_trains(spark, monkeypatch, caplog):
    def forbidden(*_):
        raise AnalysisException("not supported on serverless compute")

    def get_few(conf, name, *default):
        is_allowed = name.startswith(("spark.sql.", "spark.python."))
        return (get if is_allowed else forbidden)(conf, name, *default)

    frames = blobs.frame(spark, 40), blobs.frame(spark, 20, seed=1)
    get = type(spark.conf).get
    monkeypatch.setattr(type(spark.conf), "get", get_few)
    monkeypatch.setattr(type(spark.conf), "set", forbidden)
    monkeypatch.setattr(type(frames[0]), "persist", forbidden)
    with caplog.at_level(logging.INFO, "sparktrain"):
        result = blobs.trainer(None, CONFIG).fit(*frames)
    assert "does not allow persist()" in caplog.text
    blobs.assert_same_weights(result.last_model, in_process(40, blobs.epochs(2)).last_model)


def assert_trains_through_spark(spark, caplog, cause, **cluster):
    with caplog.at_level(logging.INFO, "sparktrain"):
        result = on_spark(spark, 40, blobs.epochs(1), "jobs", cluster=cluster)
    (said,) = [text for text in caplog.messages if "exchange through Spark" in text]
    assert cause in said
    assert "Each round is a Spark job" in said
    strategy = replace(result.run.strategy, snapshot_rounds=1)
    expected = in_process(40, blobs.epochs(1), strategy=strategy)
    blobs.assert_same_weights(result.last_model, expected.last_model)


def test_tasks_without_a_port_train_through_spark(spark, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr("sparktrain.spark.session.ports_from", lambda *_: range(port, port + 1))
        assert_trains_through_spark(spark, caplog, f"port {port}")


@pytest.mark.on("dynamic")
def test_tasks_without_a_barrier_train_through_spark(spark, caplog):
    assert_trains_through_spark(spark, caplog, "dynamic allocation")


def test_fewer_tasks_take_over_if_slots_are_not_free(spark, monkeypatch, caplog):
    """On Connect the slots are an estimate."""
    monkeypatch.setattr("sparktrain.spark.jobs.gang.obstacle", lambda *_: "")
    monkeypatch.setattr("sparktrain.spark.adapters.classic.Classic.slots", lambda _: 4)
    monkeypatch.setattr("sparktrain.spark.async_job._CANCEL_SECONDS", 1)
    with caplog.at_level(logging.INFO, "sparktrain"):
        result = on_spark(spark, 80, blobs.epochs(1), "jobs", 4, cluster={"startup_timeout": 2})
    assert "4 workers run in 2 task slot" in caplog.text
    blobs.assert_same_weights(result.last_model, in_process(80, blobs.epochs(1), 4).last_model)
