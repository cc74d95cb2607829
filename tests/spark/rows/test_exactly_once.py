"""Spark loses shuffle files during a load, and computes the rows again in another order."""

import logging
import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from pyspark.errors import AnalysisException

import sparktrain as st
from sparktrain.data.summary import ShardSummary, TableSummary
from sparktrain.spark.rows import exactly_once
from tests.support import blobs

ROWS = 60


class LosesShuffleFiles(torch.nn.Embedding):
    """When it is first tried on rows. Each step takes 1 from the weights of its rows."""

    def __init__(self, marker):
        super().__init__(ROWS, 1)
        torch.nn.init.zeros_(self.weight)
        self.marker = marker

    def forward(self, ids):
        if not self.marker.exists():
            self.marker.touch()
            for folder in os.environ["SPARK_LOCAL_DIRS"].split(","):
                for path in Path(folder).rglob("shuffle_*"):
                    path.unlink(missing_ok=True)
        return super().forward(ids)


def times_trained(spark, marker, engine, workers=3):
    """How often one epoch trains on each row, of a table that has another order each time."""

    def in_any_order(batches):
        return (batch.take(np.random.default_rng().permutation(len(batch))) for batch in batches)

    # Behind a shuffle and with validation rows, the model is first called during the load.
    shuffled = spark.range(0, ROWS, 1, 2).repartition(1)
    frames = shuffled.mapInArrow(in_any_order, "id long"), spark.range(0, 3, 1, 1)
    config = blobs.config(
        optimizer=partial(torch.optim.SGD, lr=1.0),
        loss=lambda output, _: output.sum(),
        features="id",
        labels="id",
    )
    strategy = st.UpdatesStrategy.parameter_averaging()
    model = LosesShuffleFiles(marker)
    trainer = blobs.trainer(model, config, blobs.epochs(1), engine, workers, strategy=strategy)
    return (-workers * trainer.fit(*frames).last_model.weight).round().int().flatten().tolist()


@pytest.fixture
def unchecked_shuffles(spark, sessions):
    """As before Spark 4.2. After a failed fetch, a local session loses every large result."""
    spark.conf.set(exactly_once.FULL_RETRY, "false")
    yield
    sessions.close()


@pytest.mark.spark
@pytest.mark.usefixtures("unchecked_shuffles")
def test_each_row_trains_once(spark, tmp_path, caplog):
    # In two slots, the third worker's rows are read after the loss.
    with caplog.at_level(logging.DEBUG, "sparktrain"):
        assert times_trained(spark, tmp_path / "lost", "jobs") == [1] * ROWS
    assert "computed some twice" in caplog.text


@pytest.mark.spark
@pytest.mark.on("connect")
def test_each_row_trains_once_where_persist_is_refused(spark, tmp_path, monkeypatch):
    def forbidden(*_):
        raise AnalysisException("not supported on serverless compute")

    monkeypatch.setattr(type(spark.range(1)), "persist", forbidden)
    (tmp_path / "lost").touch()
    assert times_trained(spark, tmp_path / "lost", "jobs", workers=2) == [1] * ROWS


def loads_until_one_counts(*loads):
    """Each is the readers' task ids, and the checksum of their rows."""
    closed = []

    def engine_of(ids, checksum):
        shards = [ShardSummary(TableSummary(1, [checksum]), task_id=task_id) for task_id in ids]
        return SimpleNamespace(shards=shards, close=lambda: closed.append(checksum))

    engines = [engine_of(*load) for load in loads]
    kept = exactly_once.loaded(SimpleNamespace(version="3.5.1"), iter(engines).__next__)
    assert kept is engines[len(closed)]
    return len(closed) + 1


@pytest.mark.parametrize(
    ("loads", "needed"),
    [
        ([([8, 7, 9, 7], 1)], 1),
        ([([None, None], 1)], 1),
        ([([7, 9], 1), ([11, 12], 2)], 2),
        ([([7, 9], 1), ([11, 15], 1)], 2),
        ([([7, 9], 1), ([11, 15], 2), ([17, 19], 2)], 3),
    ],
    ids=["undisturbed", "no shuffle", "a loss", "a busy cluster", "both"],
)
def test_a_load_counts_if_nothing_ran_between_its_tasks_or_another_agrees(loads, needed):
    assert loads_until_one_counts(*loads) == needed


def test_disturbed_loads_that_never_agree_are_refused():
    with pytest.raises(st.TrainingError, match=r"4 loads gave different rows.*Write the DataFrame"):
        loads_until_one_counts(*(([7, 9], checksum) for checksum in range(4)))
