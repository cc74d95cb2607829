"""What Spark does for a sampler: bringing a group's rows together, and keeping rows in order."""

from collections import Counter

import pytest

import sparktrain as st
from tests.support import blobs, sampled

pytestmark = pytest.mark.spark

SIZES = [1 + index * 7 % 11 for index in range(60)]


@pytest.fixture
def small_arrow_batches(spark):
    """So that groups lie across them."""
    name = "spark.sql.execution.arrow.maxRecordsPerBatch"
    before = spark.conf.get(name)
    spark.conf.set(name, 7)
    yield
    spark.conf.set(name, before)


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
def test_groups_stay_whole_in_training_validation_and_evaluate(spark, engine):
    table = sampled.queries(SIZES)
    names = table["query"].to_pylist()
    query_of = {row[0]: name for row, name in zip(table["x"].to_pylist(), names, strict=True)}
    frame = blobs.frame_of(spark, table).repartition(3)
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
