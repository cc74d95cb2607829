"""What is particular to an engine, or to a kind of session."""

from functools import partial

import numpy as np
import pytest
import torch
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from sparktrain.driver.simulation import simulate
from sparktrain.spark import adapters
from sparktrain.spark.launch import SparkLauncher
from sparktrain.spark.rows.partitioning import repartition_exactly
from tests.support import blobs
from tests.support.faults import EmitSteps, Events

pytestmark = pytest.mark.spark
everywhere = pytest.mark.on("local", "executors", "connect")
Strategy = st.UpdatesStrategy


@everywhere
def test_predict_and_evaluate_equal_pytorch(spark):
    # Wide enough to travel as a broadcast or an artifact.
    model = blobs.model(nn.Linear(8, 8192), nn.Dropout(), nn.Linear(8192, 8)).eval()
    frame = blobs.frame(spark, 50).withColumn("a.b", F.lit("kept"))
    config = blobs.config()
    rows = st.predict(model.train(), frame, config, loss_col="loss").collect()
    scores = st.evaluate(model, frame, config, ["loss", "accuracy"])

    features = torch.tensor([r.x for r in rows])
    labels = torch.tensor([r.y for r in rows])
    logits = model.eval()(features).detach()
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    assert [row["a.b"] for row in rows] == ["kept"] * 50
    np.testing.assert_allclose([row.prediction for row in rows], logits, atol=1e-5)
    np.testing.assert_allclose([row.loss for row in rows], losses, atol=1e-5)
    accuracy = (logits.argmax(1) == labels).float().mean().item()
    assert scores == pytest.approx({"loss": losses.mean().item(), "accuracy": accuracy}, abs=1e-5)


@pytest.mark.on("wide")
@pytest.mark.parametrize(
    ("engine", "strategy"),
    [
        ("resident", None),
        ("resident", Strategy(local_steps=2, compression="bf16")),
        ("rounds", Strategy(local_steps=4, compression="bf16", optimizer_state="average")),
    ],
    ids=["default", "resident-bf16", "jobs-bf16"],
)
def test_four_workers_equal_the_in_process_algorithm(spark, engine, strategy):
    config = blobs.config(shuffle=False)
    stopping = blobs.epochs(2)
    rows = 2561 if strategy is None else 161
    trainer = blobs.trainer(None, config, stopping, engine, workers=4, strategy=strategy)
    result = trainer.fit(blobs.frame(spark, rows), blobs.frame(spark, 41, seed=1))
    tables = blobs.table(rows), blobs.table(41, seed=1)
    expected = simulate(blobs.model(), config, stopping, *tables, workers=4, strategy=strategy)
    assert (result.run.engine, result.run.workers) == (engine.replace("rounds", "jobs"), 4)
    assert str(result.run.strategy) == str(expected.run.strategy)
    blobs.assert_same_weights(result.last_model, expected.last_model)
    assert result.best_score == pytest.approx(expected.best_score, abs=1e-5)


class BehindALambda(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)
        self.block = lambda x: self.inner(x)

    def forward(self, x):
        return self.block(x)


def test_the_drivers_replica_between_rounds_keeps_what_the_optimizers_factory_reads(spark):
    def optimizer(parameters):
        groups = [{"params": [p], "lr": getattr(p, "rate", 0.1)} for p in parameters]
        return torch.optim.SGD(groups, lr=0.1)

    model = blobs.model(BehindALambda())
    config = blobs.config(optimizer=optimizer, shuffle=False)
    model[0].weight.rate = 0.7
    strategy = Strategy(update="gradient", local_steps=1)
    trainer = blobs.trainer(model, config, blobs.epochs(1), "rounds", workers=1, strategy=strategy)
    result = trainer.fit(blobs.frame(spark, 20))
    assert_equals_plain_pytorch(result, model, config, 20)


def assert_equals_plain_pytorch(result, model, config, rows):
    features, labels = map(torch.from_numpy, blobs.arrays(rows))
    optimizer = config.optimizer(model.parameters())
    for batch in torch.arange(rows).split(config.batch_size):
        optimizer.zero_grad()
        config.loss(model(features[batch]), labels[batch]).backward()
        optimizer.step()
    blobs.assert_same_weights(result.last_model, model)


class NotesCompilation(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("compiled", torch.tensor(0))

    def forward(self, x):
        if torch.compiler.is_compiling():
            self.compiled.fill_(1)
        return x


@pytest.mark.long
@pytest.mark.parametrize("engine", ["resident", "rounds"])
def test_a_compiled_model_equals_plain_pytorch(spark, engine):
    config = blobs.config(optimizer=partial(torch.optim.SGD, lr=0.5), shuffle=False, compile=True)
    model = blobs.model(NotesCompilation())
    strategy = Strategy(local_steps=2)
    trainer = blobs.trainer(model, config, blobs.epochs(1), engine, workers=1, strategy=strategy)
    result = trainer.fit(blobs.frame(spark, 20))
    model[1].compiled.fill_(1)
    assert_equals_plain_pytorch(result, model, config, 20)


@pytest.mark.on("wide")
def test_rounds_trains_30_million_parameters_with_adam_in_the_default_heap(spark, caplog):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5500), nn.Linear(5500, 5500), nn.Linear(5500, 2))
    config = blobs.config(optimizer=partial(torch.optim.Adam, lr=1e-5), shuffle=False)
    # The second round is the first to carry Adam's state to the workers.
    trainer = blobs.trainer(model, config, engine="rounds", strategy=Strategy(local_steps=1))
    result = trainer.fit(blobs.frame(spark, 20))
    features, labels = map(torch.from_numpy, blobs.arrays(20))
    first, second = (progress.loss for progress in result.history)
    assert first == pytest.approx(config.loss(model(features), labels).item(), abs=1e-5)
    assert second < first
    assert "spark.driver.memory" in caplog.text


def test_rounds_uses_every_row_once_an_epoch_across_windows(spark):
    class EmitIds(st.TrainingListener):
        def on_iteration_start(self, step):
            step.emit(step.batch.args[0][:, 0].long().tolist())

    frame = spark.range(20_001).select(F.array(*[F.col("id").cast("float")] * 4).alias("x"))
    events = Events()
    config = blobs.config(batch_size=2048)
    blobs.trainer(
        settings=config,
        stopping=blobs.epochs(1),
        engine="rounds",
        strategy=Strategy(local_steps=2),
        listeners=[EmitIds(), events],
    ).fit(frame.withColumn("y", F.lit(0)))
    assert sorted(row for batch in events.records for row in batch) == list(range(20_001))


def test_resident_runs_no_job_for_a_round(spark):
    tracker = spark.sparkContext.statusTracker()
    jobs = set()

    class Watch(st.EarlyStoppingListener):
        def on_round(self, progress):
            if progress.round % 50 == 49:
                jobs.add(frozenset(tracker.getActiveJobsIds()))

    trainer = blobs.trainer(strategy=Strategy(local_steps=1), listeners=[Watch()])
    assert len(trainer.fit(blobs.frame(spark, 2000)).history) == 200
    assert [len(active) for active in jobs] == [2]


@pytest.mark.parametrize(
    ("engine", "ran_on"), [("auto", "resident"), ("jobs", "jobs"), ("rounds", "jobs")]
)
def test_more_workers_than_slots_train_in_turn(spark, monkeypatch, engine, ran_on):
    # So that rounds joins the updates in a tree.
    monkeypatch.setattr("sparktrain.spark.gathering._MOST_DIRECT_BYTES", 2**22)
    config = blobs.config(shuffle=False)
    events = Events()
    strategy = Strategy(all_reducer=st.reducers.median, optimizer_state="average")
    trainer = blobs.trainer(
        None,
        config,
        blobs.epochs(1),
        engine,
        workers=9,
        strategy=strategy,
        listeners=[EmitSteps(), events],
    )
    result = trainer.fit(blobs.frame(spark, 95))
    assert result.run.engine == ran_on
    tables = [blobs.table(95)]
    expected = simulate(
        blobs.model(), config, blobs.epochs(1), *tables, workers=9, strategy=strategy
    )
    blobs.assert_same_weights(result.last_model, expected.last_model)
    assert [worker for worker, _ in events.records] == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("rows", "shuffled", "workers"), [(100, False, 1), (100, True, 1), (400, False, 2)]
)
def test_by_default_a_small_table_gets_fewer_workers(spark, rows, shuffled, workers):
    frame = blobs.frame(spark, rows)
    result = blobs.trainer(workers=None).fit(frame.repartition(3) if shuffled else frame)
    assert (result.run.workers, result.run.engine, result.run.rows) == (workers, "resident", rows)


@pytest.mark.on("encrypted")
def test_an_encrypted_session_gets_the_resident_engine(spark):
    config = blobs.config(shuffle=False)
    result = blobs.trainer(None, config).fit(blobs.frame(spark, 40))
    expected = simulate(blobs.model(), config, blobs.epochs(2), blobs.table(40), workers=2)
    assert result.run.engine == "resident"
    blobs.assert_same_weights(result.last_model, expected.last_model)


@pytest.mark.on("tight")
def test_a_20_mb_model_trains_on_8_workers_under_a_small_result_limit(spark):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2300), nn.Linear(2300, 2300), nn.Linear(2300, 2))
    optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.9)
    config = blobs.config(shuffle=False, optimizer=optimizer)
    trainer = blobs.trainer(
        model, config, blobs.epochs(1), "rounds", workers=8, strategy=st.UpdatesStrategy()
    )
    result = trainer.fit(blobs.frame(spark, 80))
    features, labels = map(torch.from_numpy, blobs.arrays(80))
    config.loss(model(features), labels).backward()
    optimizer(model.parameters()).step()
    blobs.assert_same_weights(result.last_model, model)


@pytest.mark.parametrize("partitions", [1, 2, 7, 33])
def test_rows_reach_exactly_the_partition_that_they_name(spark, partitions):
    frame = repartition_exactly(spark.range(partitions), partitions, "id")
    rows = frame.select("id", F.spark_partition_id()).collect()
    assert sorted(map(tuple, rows)) == [(number, number) for number in range(partitions)]


def test_a_second_fit_starts_afresh(spark):
    trainer = blobs.trainer()
    frame = blobs.frame(spark, 100)
    first = trainer.fit(frame)
    second = trainer.fit(frame)
    assert (second.total_epochs, second.scores) == (2, first.scores)
    blobs.assert_same_weights(first.last_model, second.last_model, tolerance=0)


@pytest.mark.on("connect")
def test_the_plan_cache_is_off_while_weights_pass_through_spark(spark):
    with adapters.of(spark).running_many_jobs():
        assert spark.conf.get("spark.connect.session.planCache.enabled") == "false"


@pytest.mark.parametrize("engine", ["jobs", "rounds"])
def test_another_fit_starts_on_the_rows_that_are_loaded(spark, monkeypatch, engine):
    frame = blobs.frame(spark, 40)
    engines = []
    launch = SparkLauncher.launch
    monkeypatch.setattr(SparkLauncher, "release", lambda _, engine: engines.append(engine))
    monkeypatch.setattr(SparkLauncher, "launch", lambda own: engines[0] if engines else launch(own))
    blobs.trainer(None, blobs.config(shuffle=False), blobs.epochs(1), engine, workers=1).fit(frame)
    config = blobs.config(optimizer=partial(torch.optim.SGD, lr=0.5), shuffle=False, batch_size=20)
    model = nn.Linear(4, 2)
    result = blobs.trainer(model, config, blobs.epochs(1), engine, workers=1).fit(frame)
    engines[0].close()
    assert_equals_plain_pytorch(result, model, config, 40)
