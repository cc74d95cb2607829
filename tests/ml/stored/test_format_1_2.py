"""Stages of format 1.2 with pickles, and a pickled result, by `write`. Never rewrite them."""

import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from pyspark.ml import Pipeline
from torch import nn

import sparktrain as st
from sparktrain.driver.validation_split import validation_of
from sparktrain.ml import TorchRegressionModel, TorchRegressor
from sparktrain.ml.stored import old_names
from tests.ml.stored.test_stored_objects import contents
from tests.support.release2 import line, line_trainer

STORED = Path(__file__).parents[2] / "fixtures" / "objects-v1.2"
SETTINGS = {
    "config": {"sampler": st.LengthSampler("length", max_tokens=64), "clip_norm": 2.0},
    "stopping": st.EarlyStoppingConfig([st.MaxSteps(9), st.Patience(2)], every_steps=3),
    "strategy": st.UpdatesStrategy(all_reducer=st.reducers.trimmed_mean(0.25)),
    "cluster": st.Cluster(workers=2, transport="spark"),
}


def write(spark):
    module = nn.Linear(1, 1)
    nn.utils.vector_to_parameters(torch.tensor([2.0, 1.0]), module.parameters())
    module.films = st.Vocabulary(["up", "jaws"])
    stages = [
        TorchRegressor(module=partial(nn.Linear, 1, 1), **SETTINGS),
        TorchRegressionModel.from_module(module, featuresCol=["x"]),
    ]
    Pipeline(stages=stages).save(str(STORED / "pipeline"))
    result = line_trainer(2).fit(line(spark), st.Split(0.25, time="id"))
    (STORED / "result.pickle").write_bytes(pickle.dumps(result))


def test_the_stages_keep_their_settings_and_their_module():
    objects = contents("pipeline/stages/0_*", STORED).objects
    assert {name: objects[name] for name in SETTINGS} == SETTINGS
    module = contents("pipeline/stages/1_*", STORED).module
    assert module.films.ids(torch.tensor([2, 1])) == ["jaws", "up"]
    assert module(torch.tensor([3.0])).item() == 7


def test_the_result_keeps_its_model_and_its_split():
    result = old_names.loads((STORED / "result.pickle").read_bytes())
    x = torch.arange(90.0, 120).sin().unsqueeze(1)
    loss = nn.functional.mse_loss(result.best_model(x), 2 * x + 1)
    assert result.best_score == pytest.approx(loss.item(), rel=1e-5)
    assert validation_of(result) == st.Split(0.25, time="id")
