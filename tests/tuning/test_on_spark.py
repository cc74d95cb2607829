"""Searches on Spark."""

import logging
from functools import partial

import optuna
import pytest
from torch import nn

import sparktrain as st
from sparktrain.resident.engine import ResidentEngine
from sparktrain.spark.jobs.cache import RowCache
from sparktrain.spark.rows import frames
from tests.support import blobs, faults

pytestmark = pytest.mark.spark
UNPRUNED = optuna.pruners.NopPruner()


@pytest.mark.on("local", "connect")
def test_a_later_trial_equals_its_plain_fit_without_a_second_load(spark, monkeypatch):
    def trainer(number):
        # Rounds of so many rows give the jobs engine's sampler another size of block.
        strategy = st.UpdatesStrategy(local_steps=(20, 300)[number])
        config = blobs.config(batch_size=(10, 30)[number])
        # A function, which an executor must call while the loaded workers hold every slot.
        model = partial(blobs.model, *[nn.Dropout(0.1)] * number)
        return blobs.trainer(model, config, blobs.epochs(1), strategy=strategy)

    def trainer_for(trial):
        trainers.append(trainer(trial.number))
        return trainers[-1]

    trainers = []
    frame = blobs.frame(spark, 400)
    validation = blobs.frame(spark, 20, seed=1)
    expected = trainer(1).fit(frame, validation)
    loads = []
    for kind in (ResidentEngine, RowCache):
        monkeypatch.setattr(kind, "load", lambda *a, load=kind.load: loads.append(load(*a)))
    st.tune(trainer_for, frame, validation, trials=2, pruner=UNPRUNED)
    blobs.assert_same_weights(trainers[1].result.last_model, expected.last_model, tolerance=0)
    assert (trainers[1].result.scores, len(loads)) == (expected.scores, 1)


@pytest.mark.parametrize("is_small", [True, False], ids=["exact", "hash"])
def test_a_trial_that_reads_other_columns_has_the_same_validation_rows(
    spark, monkeypatch, caplog, is_small
):
    class EmitLabels(st.TrainingListener):
        def on_iteration_start(self, step):
            step.emit(step.batch.labels.flatten().tolist())

    def trainer_for(trial):
        features = [["a"], ["a", "s.b"]][trial.number]
        config = blobs.config(
            features=features, labels="id", loss=nn.MSELoss(), batch_size=1000, seed=trial.number
        )
        listeners = [EmitLabels(), heard[trial.number]]
        return blobs.trainer(
            nn.Linear(len(features), 1), config, blobs.epochs(1), listeners=listeners
        )

    monkeypatch.setattr(frames, "_looks_small", lambda _: is_small)
    if not is_small:
        monkeypatch.setattr("sparktrain.data.split._SMALL_BYTES", 0)
    heard = [faults.Events(), faults.Events()]
    frame = spark.range(2000).selectExpr("id", "sin(id) AS a", "struct(cos(id) AS b) AS s")
    with caplog.at_level(logging.DEBUG, "sparktrain"):
        tuned = st.tune(trainer_for, frame, 0.5, trials=2, pruner=UNPRUNED)
    first, second = (sorted(row for batch in h.records for row in batch) for h in heard)
    assert 900 < len(first) < 1100
    assert first == second
    assert "loading the rows again, because this trial has other columns" in caplog.text
    assert ("hash" in tuned.study.user_attrs["sparktrain.first_load"]) != is_small
