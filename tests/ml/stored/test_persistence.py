"""Stock save and load."""

import json
import subprocess
import threading

import numpy as np
import pytest
import torch
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

import sparktrain as st
from sparktrain.ml import (
    TorchClassificationModel,
    TorchClassifier,
    TorchRegressionModel,
    TorchRegressor,
)
from tests.support import load_stages
from tests.support.pipelines import arrays, outputs, points
from tests.support.sessions import submit_command, submit_environment

pytestmark = pytest.mark.spark


class Tied(nn.Module):
    """The new process cannot import this file."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(2, 2)
        self.second = nn.Linear(2, 2)
        self.last = nn.Linear(2, 3)
        self.second.weight = self.first.weight
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("shift", torch.ones(2), persistent=False)

    def forward(self, x):
        return self.last(self.second(self.norm(self.first(x.flatten(1) + self.shift)).tanh()))


class Quiet(st.TrainingListener):
    pass


def off_default(folder):
    return TorchClassifier(
        module=Tied(),
        featuresCol="joined",
        labelCol="class",
        weightCol="w",
        validationIndicatorCol="held",
        validationFraction=0.0,
        predictionCol="best",
        probabilityCol="shares",
        rawPredictionCol="raw",
        errorCol="error",
        thresholds=[0.2, 0.3, 0.5],
        moduleOutput="logits",
        maxEpochs=2,
        patience=1,
        learningRate=0.05,
        batchSize=32,
        predictionBatchSize=100,
        numWorkers=2,
        device="cpu",
        seed=5,
        config={"features": st.Input("joined", shape=(2, 1)), "l2": 1e-4},
        stopping=st.EarlyStoppingConfig([st.MaxTime(600)], score="accuracy"),
        strategy=st.UpdatesStrategy.parameter_averaging(local_steps=2),
        cluster=st.Cluster(max_retries=1),
        listeners=[Quiet()],
        checkpointDir=str(folder / "runs"),
        progress=False,
    )


def cross_validated(frame, folder):
    stage = TorchClassifier(hiddenLayers=[8], numWorkers=2, checkpointDir=str(folder / "folds"))
    grid = ParamGridBuilder().addGrid(stage.maxEpochs, [3, 1]).build()
    return CrossValidator(
        estimator=stage.setLearningRate(0.02),
        estimatorParamMaps=grid,
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        numFolds=2,
        parallelism=2,
        collectSubModels=True,
        seed=0,
    ).fit(frame)


@pytest.mark.long
def test_pipelines_and_a_parallel_cross_validation_load_in_a_new_process(frame, tmp_path):
    stage = off_default(tmp_path)
    assert {param.name for param in stage.params if not stage.isSet(param)} == {"hiddenLayers"}
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=["u", "v"], outputCol="joined"), stage])
    model = pipeline.fit(frame.withColumnRenamed("label", "class"))
    tuned = cross_validated(frame, tmp_path)
    fits = [[fit.result for fit in fold] for fold in tuned.subModels]
    assert [[(r.run.first_round, r.total_epochs) for r in fold] for fold in fits] == [
        [(0, 3), (0, 1)]
    ] * 2
    assert len(list((tmp_path / "folds").iterdir())) == 2 * 2 + 1

    pipeline.save(str(tmp_path / "pipeline"))
    model.save(str(tmp_path / "model"))
    tuned.write().option("persistSubModels", "false").save(str(tmp_path / "tuned"))
    assert not list((tmp_path / "tuned" / "bestModel").glob("*.pickle"))
    command = [*submit_command(**{"spark.master": "local[1]"}), load_stages.__file__, tmp_path]
    ran = subprocess.run(
        command, env=submit_environment(), cwd=tmp_path, capture_output=True, text=True, timeout=200
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    loaded = json.loads((tmp_path / "report.json").read_text())
    assert loaded == load_stages.report(frame, pipeline, model, tuned)
    assert loaded["tied"] and len(loaded["history"]) == 4


def test_a_default_model_goes_through_any_hadoop_file_system(spark, frame, tmp_path):
    link = "fs.viewfs.mounttable.stages.link./data"
    spark.sparkContext._jsc.hadoopConfiguration().set(link, tmp_path.as_uri())
    model = TorchRegressor(labelCol="amount", hiddenLayers=[4], maxEpochs=1).fit(frame)
    model.save("viewfs://stages/data/a model")
    loaded = TorchRegressionModel.load("viewfs://stages/data/a model")
    expected, found = (arrays(each.transform(frame), "prediction")[0] for each in (model, loaded))
    np.testing.assert_array_equal(found, expected)
    assert (loaded.getHiddenLayers(), loaded.result) == ([4], None)

    weights = tmp_path / "a model" / "model.safetensors"
    torch.testing.assert_close(load_file(weights), dict(model.module.state_dict()))
    with safe_open(weights, "pt") as file:
        assert file.metadata()["sparktrain_format"] == "1"


def test_a_failed_save_keeps_the_old_stage_and_a_bad_load_says_why(spark, tmp_path):
    path = tmp_path / "model"
    model = TorchClassificationModel.from_module(Tied())
    model.save(str(path))
    with pytest.raises(st.ConfigError, match="already exists"):
        model.save(str(path))
    lock = threading.Lock()
    with pytest.raises(st.ConfigError, match="cannot be saved"):
        TorchClassifier(module=lambda *_: lock).write().overwrite().save(str(path))
    with pytest.raises(st.ConfigError, match=r"holds a sparktrain\.ml\.TorchClassificationModel"):
        TorchRegressionModel.load(str(path))

    for checksum in path.rglob("*.crc"):
        checksum.unlink()
    (metadata,) = (path / "metadata").glob("part-*")
    saved = json.loads(metadata.read_text())
    for change, message in (
        ({"format": 2}, "Upgrade sparktrain"),
        ({"python": "3.0"}, r"pickled by Python 3\.0"),
        ({"files": ["lost"]}, "incomplete: lost is missing"),
    ):
        metadata.write_text(json.dumps(saved | {"sparktrain": saved["sparktrain"] | change}))
        with pytest.raises(st.ConfigError, match=message):
            TorchClassificationModel.load(str(path))


def test_a_module_that_only_its_function_can_build_fits_saves_and_predicts(frame, tmp_path):
    def build():
        module = nn.Linear(2, 3)
        module.lock = threading.Lock()
        return module

    fitted = TorchClassifier(module=build, maxEpochs=1, learningRate=0.1).fit(frame)
    fitted.save(str(tmp_path / "model"))
    loaded = TorchClassificationModel.load(str(tmp_path / "model"))
    (raw,) = arrays(loaded.transform(frame), "rawPrediction")
    np.testing.assert_allclose(raw, outputs(fitted.module, points()), atol=1e-5)
    with pytest.raises(st.ConfigError, match="attribute 'lock'"):
        TorchClassifier(module=build()).save(str(tmp_path / "estimator"))
