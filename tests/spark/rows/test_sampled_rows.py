"""What Spark does for a sampler: bringing a group's rows together, and keeping rows in order."""

from collections import Counter
from dataclasses import replace

import pyarrow.parquet as pq
import pytest
import torch

import sparktrain as st
from sparktrain.ml import TorchRegressor
from tests.support import blobs, faults, sampled

pytestmark = pytest.mark.spark

SIZES = [1 + index * 7 % 11 for index in range(60)]


@pytest.fixture
def small_arrow_batches(spark):
    """So that groups lie across them."""
    name = "spark.sql.execution.arrow.maxRecordsPerBatch"
    spark.conf.set(name, 7)
    yield
    spark.conf.unset(name)


class EmitsGroups(st.TrainingListener):
    def on_iteration_start(self, step):
        batch = step.batch
        for group in batch.groups.unique():
            step.emit((step.worker, batch.args[0][batch.groups == group, 0].tolist()))


class Collects(st.EarlyStoppingListener):
    def __init__(self):
        self.records = []

    def on_round(self, progress):
        self.records += progress.records


@pytest.mark.usefixtures("small_arrow_batches")
@pytest.mark.parametrize("engine", ["resident", pytest.param("rounds", marks=pytest.mark.long)])
def test_groups_stay_whole_in_training_validation_and_evaluate(spark, engine, tmp_path):
    table = sampled.queries(SIZES)
    names = table["query"].to_pylist()
    query_of = {row[0]: name for row, name in zip(table["x"].to_pylist(), names, strict=True)}
    for part in range(3):
        pq.write_table(table.take(list(range(part, len(table), 3))), tmp_path / f"{part}.parquet")
    frame = spark.read.parquet(str(tmp_path))
    config = sampled.ranking()
    listeners = [EmitsGroups(), heard := Collects()]
    trainer = blobs.trainer(sampled.scorer(), config, blobs.epochs(1), engine, listeners=listeners)
    result = trainer.fit(frame, 0.25)

    groups = [Counter(map(query_of.get, rows)) for _, rows in heard.records]
    assert all(rows == names.count(name) for group in groups for name, rows in group.items())
    assert all(len(group) == 1 for group in groups)
    assert {worker for worker, _ in heard.records} == {0, 1}
    trained = {name for group in groups for name in group}
    held_out = table.filter([name not in trained for name in names])
    assert len(held_out) == result.run.validation_rows == pytest.approx(len(table) / 4, abs=11)
    model = result.best_model
    assert result.best_score == pytest.approx(sampled.plain_ranking_loss(model, held_out).item())
    found = st.evaluate(model, frame, config)["loss"]
    assert found == pytest.approx(sampled.plain_ranking_loss(model, table).item())
    assert len(st.predict(model, frame.drop("query"), config).columns) == 3
    with pytest.raises(st.ConfigError, match="would cut through the groups"):
        trainer.fit(frame, st.Split(0.25, copies="apart"))


@pytest.mark.long
def test_files_that_workers_could_read_themselves_keep_their_groups_whole(spark, tmp_path):
    pq.write_table(sampled.queries(SIZES), tmp_path / "rows.parquet")
    listeners = [EmitsGroups(), heard := Collects()]
    trainer = blobs.trainer(sampled.scorer(), sampled.ranking(), listeners=listeners)
    trainer.fit(spark.read.parquet(str(tmp_path)))
    assert sorted(len(rows) for _, rows in heard.records) == sorted(SIZES * 2)


@pytest.mark.long
@pytest.mark.parametrize("name", sampled.FITS)
def test_a_fit_recovers_to_the_same_weights(spark, name, tmp_path):
    model, config, table = sampled.FITS[name]
    if name == "groups":
        table = sampled.queries(SIZES * 4)  # So that the second worker has a fourth step.

    def fit(*listeners):
        options = {"strategy": st.UpdatesStrategy(local_steps=1, snapshot_rounds=2)}
        trainer = blobs.trainer(model(), config, listeners=listeners, **options)
        return trainer.fit(blobs.frame_of(spark, table)).last_model

    recovered = fit(faults.Sabotage(faults.exit_worker, 3, tmp_path / "done"))
    assert (tmp_path / "done").exists()
    blobs.assert_same_weights(recovered, fit(), 0)


@pytest.mark.long
def test_trials_with_other_samplers_have_their_own_steps(spark):
    samplers = [None, st.LengthSampler("ids", 64), st.LengthSampler("ids", 640)]
    steps = []

    class Plans(st.EarlyStoppingListener):
        def on_start(self, run):
            steps.append((run.steps_per_epoch, run.validation_rows))

    def trainer_for(trial):
        config = sampled.tagging(sampler=samplers[trial.number])
        return blobs.trainer(sampled.tagger(), config, blobs.epochs(1), listeners=[Plans()])

    frames = (blobs.frame_of(spark, sampled.sequences(rows)).coalesce(1) for rows in (200, 50))
    st.tune(trainer_for, *frames, trials=3)
    assert steps[0] == (10, 50)
    assert steps[1][0] > 2 * steps[2][0]
    assert steps[1][1] == steps[2][1] == 50


class Sums(torch.nn.Linear):
    def forward(self, ids):
        assert ids.numel() <= 64
        return super().forward(ids.sum(1, keepdim=True).float())


@pytest.mark.long
def test_a_stage_trains_and_transforms_within_max_tokens(spark, tmp_path):
    frame = blobs.frame_of(spark, sampled.sequences(40)).selectExpr("ids", "1.0D * size(ids) y")
    config = replace(sampled.tagging(), labels="y", loss=torch.nn.MSELoss())
    fitted = TorchRegressor(module=Sums(1, 1), config=config, maxEpochs=1).fit(frame)
    fitted.save(str(tmp_path / "model"))
    rows = type(fitted).load(str(tmp_path / "model")).transform(frame).collect()
    expected = [fitted.module(torch.tensor([row.ids])).item() for row in rows]
    assert [row.prediction for row in rows] == pytest.approx(expected, rel=1e-5)
