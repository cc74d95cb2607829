"""A stage finds the checkpoint directories that sparktrain 0.2 made. Never change these names.

A tabular stage reads columns in another way, and refuses those of 0.2: see test_tabular_runs.py.
"""

import dataclasses
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sparktrain as st
from sparktrain.ml import TorchClassifier, TorchRegressor
from sparktrain.ml.stages import TrainingStage
from sparktrain.ml.stored import digests

CONFIG = st.TrainingConfig(
    optimizer=partial(torch.optim.SGD, lr=0.1),
    features={"x": st.Input("a", "b", fill=0)},
    labels="y",
    loss=partial(F.cross_entropy, weight=torch.tensor([1.0, 3.0])),
    ema=0.9,
)
GRID_VALUES = {
    "5ac6d37659083ac8": 0.01,
    "e5fccc8636a66ed3": [16, 8],
    "e0681af3861df637": CONFIG,
    "6b76ee5b3b2daaa2": {"l2": 0.1, "features": st.Input("a", shape=(2, 2))},
    "ec972e0abe825eea": st.UpdatesStrategy(local_steps=4, all_reducer=st.reducers.mean),
    "d760f20fd2a4abfe": st.UpdatesStrategy.diloco(local_reducer=st.reducers.trimmed_mean(0.1)),
    "dc1305d2a7cc3941": st.EarlyStoppingConfig(
        [st.MaxEpochs(3), st.Patience(2, 0.1)], score="accuracy"
    ),
    "2ac6c2ce96231432": st.Cluster(workers=2, engine="jobs"),
}


@pytest.mark.parametrize("stored", GRID_VALUES)
def test_a_grids_value_has_its_stored_digest(stored):
    assert digests.digest_of(GRID_VALUES[stored]) == stored


def test_digests_do_not_follow_our_code_when_it_moves_or_gains_a_field(monkeypatch):
    listener = st.GradientNormListener()
    before = digests.digest_of_repr((listener, st.Batch))
    for thing in (st.Cluster, st.UpdatesStrategy, st.reducers.mean, st.Batch, type(listener)):
        monkeypatch.setattr(thing, "__module__", "sparktrain.elsewhere")
    monkeypatch.setattr(st.reducers.mean, "__qualname__", "average")
    assert digests.digest_of_repr((listener, st.Batch)) == before
    assert digests.digest_of(GRID_VALUES["ec972e0abe825eea"]) == "ec972e0abe825eea"

    cluster = st.Cluster(workers=2, engine="jobs")
    later = dataclasses.fields(dataclasses.make_dataclass("Later", [("zone", str, "any")]))[0]
    monkeypatch.setitem(st.Cluster.__dataclass_fields__, "zone", later)
    vars(cluster)["zone"] = "any"
    assert digests.digest_of(cluster) == "2ac6c2ce96231432"
    vars(cluster)["zone"] = "west"
    assert digests.digest_of(cluster) != "2ac6c2ce96231432"


class Named(Exception):
    pass


@pytest.mark.spark
def test_stages_name_their_directories_as_they_were_stored(spark, tmp_path, monkeypatch):
    def stop(stage, model, config, stopping, checkpoint_dir):
        raise Named(checkpoint_dir.rpartition("/")[2])

    def name(stage, **grid):
        stage.setParams(checkpointDir=str(tmp_path), validationIndicatorCol="held")
        with pytest.raises(Named) as named:
            stage.fit(frame, {stage.getParam(key): value for key, value in grid.items()})
        return str(named.value)

    monkeypatch.setattr(TrainingStage, "_trainer_of", stop)
    frame = spark.range(0, 120, numPartitions=1).selectExpr(
        "double(id % 7) AS x", "double(id % 2) AS label", "id % 5 = 0 AS held"
    )
    strategy = st.UpdatesStrategy(local_steps=4, all_reducer=st.reducers.median)
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(2)])
    assert [
        name(
            TorchClassifier(featuresCol="x", module=nn.Linear(1, 2), moduleOutput="logits"),
            strategy=strategy,
        ),
        name(TorchRegressor(featuresCol="x"), hiddenLayers=[4], stopping=stopping),
    ] == ["fit-aa4132a39162628f", "fit-db6cba025e5647ce"]
