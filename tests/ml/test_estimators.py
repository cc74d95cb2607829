"""Fitting stages, alone and under Spark's tuners."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from pyspark.ml.evaluation import MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.linalg import Vectors
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from sparktrain.ml import TorchClassifier, TorchRegressor, survey
from tests.support import faults
from tests.support.pipelines import arrays, outputs, points

pytestmark = pytest.mark.spark


def test_the_default_classifier_learns_and_keeps_its_history(frame):
    model = TorchClassifier(maxEpochs=4, learningRate=0.01).fit(frame)
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy")
    assert accuracy.evaluate(model.transform(frame)) > 0.97
    scores = [progress.score for progress in model.history]
    assert (len(scores), model.bestEpoch, model.bestScore) == (4, np.argmin(scores), min(scores))
    assert (model.result.run.rows, model.result.run.validation_rows) == (216, 24)


def test_a_tuned_regressor_learns_labels_far_from_zero(frame):
    stage = TorchRegressor(featuresCol="x", labelCol="amount", maxEpochs=8, batchSize=16)
    grid = ParamGridBuilder().addGrid(stage.learningRate, [0.0, 0.01]).build()
    r2 = RegressionEvaluator(labelCol="amount", metricName="r2")
    tuned = TrainValidationSplit(estimator=stage, estimatorParamMaps=grid, evaluator=r2, seed=0)
    fitted = tuned.fit(frame)
    assert fitted.bestModel.getLearningRate() == 0.01
    assert fitted.validationMetrics[0] < 0.5 < 0.98 < fitted.validationMetrics[1]


def test_weights_and_held_out_rows_give_plain_pytorchs_step(frame):
    torch.manual_seed(0)
    module, table = nn.Linear(2, 1), points()
    model = TorchClassifier(
        module=module,
        config={"optimizer": torch.optim.SGD},
        learningRate=0.5,
        weightCol="w",
        validationIndicatorCol="held",
        maxEpochs=1,
        batchSize=240,
    ).fit(frame.withColumn("label", F.col("label") == 1))
    weights = torch.tensor(table["w"].to_numpy() * ~table["held"].to_numpy())
    logits = module(torch.tensor(table["x"].to_pylist()))[:, 0]
    targets = torch.tensor(table["label"].to_numpy() == 1).float()
    losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    ((losses * weights).sum() / weights.sum()).backward()
    torch.testing.assert_close(model.module.weight, module.weight - 0.5 * module.weight.grad)


def test_a_function_gets_the_widths_and_a_small_table_is_not_split(frame):
    small = frame.where("id < 30 and label < 2").withMetadata("label", {"ml_attr": {"num_vals": 3}})
    model = TorchClassifier(module=nn.Linear, maxEpochs=1).fit(small)
    assert (model.module.weight.shape, model.result.run.rows) == ((3, 2), 20)
    (best,) = arrays(model.transform(frame), "prediction")
    np.testing.assert_array_equal(best, outputs(model.module, points()).argmax(1))


def test_widths_of_sparse_vectors_nested_arrays_and_scalars(spark):
    frame = spark.createDataFrame(
        [(Vectors.sparse(9, [1], [2.0]), [[1, 2, 3]] * 2, 1.0)], list("abc")
    )
    config = st.TrainingConfig(optimizer=torch.optim.SGD, features=["a", "b", "c"])
    assert survey.input_width(frame, config) == 9 + 6 + 1


def test_the_same_fit_resumes_in_any_partitions_and_trains_on(frame, tmp_path):
    stage = TorchClassifier(validationIndicatorCol="held", checkpointDir=tmp_path / "runs")
    stage.setMaxEpochs(2).fit(frame)
    model = stage.setMaxEpochs(3).fit(frame.repartition(2))
    assert (model.result.run.first_round, len(model.history)) == (2, 3)


def test_without_a_finite_score_there_is_no_model(frame):
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)], lambda _: float("nan"), maximize=True)
    with pytest.raises(st.TrainingError, match="no score was ever finite") as caught:
        TorchClassifier(stopping=stopping).fit(frame)
    assert caught.value.result.total_epochs == 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"labelCol": "u"}, "classes are whole numbers from 0"),
        ({"labelCol": "x"}, "a label is one number"),
        ({"featuresCol": "featurs"}, "Did you mean 'features'"),
        ({"module": nn.Linear, "hiddenLayers": [3]}, "both set"),
        ({"validationIndicatorCol": "held"}, "both set"),
        ({"config": {"loss": nn.BCELoss()}}, "use BCEWithLogitsLoss"),
    ],
)
def test_mistakes_are_named_before_training(frame, params, message):
    with pytest.raises(st.SparkTrainError, match=message):
        TorchClassifier(validationFraction=0.2, **params).fit(frame)


class InTuple(nn.Linear):
    def forward(self, x):
        return super().forward(x), x


def test_a_configs_column_and_batch_size_carry_over_to_the_model(frame):
    frame = frame.withColumn("features", F.array(-F.col("u"), -F.col("v")))
    config = {"features": "x", "batch_size": 8}
    model = TorchClassifier(module=InTuple, config=config, maxEpochs=1).fit(frame)
    assert (model.getFeaturesCol(), model.getBatchSize()) == ("x", 8)
    logits, _ = model.module(torch.tensor(points()["x"].to_pylist()))
    np.testing.assert_array_equal(arrays(model.transform(frame), "prediction")[0], logits.argmax(1))


def test_the_default_regressor_takes_large_integers(frame):
    frame = frame.withColumn("label", (F.col("amount") * 1e6).cast("long"))
    model = TorchRegressor(maxEpochs=8, batchSize=16, learningRate=0.01).fit(frame)
    assert RegressionEvaluator(metricName="r2").evaluate(model.transform(frame)) > 0.95


def test_parallel_fits_take_turns_with_a_shared_listener(frame):
    events = faults.Events()
    stage = TorchClassifier(maxEpochs=1, numWorkers=1, listeners=[events])
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(stage.fit, [frame, frame]))
    assert events.events == ["start", ("round", 0), ("epoch", 0), ("completion", "condition")] * 2
