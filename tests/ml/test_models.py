"""What transform adds, against plain PyTorch and scikit-learn."""

import numpy as np
import pytest
import torch
from pyspark.ml.classification import LogisticRegression
from pyspark.ml.evaluation import BinaryClassificationEvaluator
from pyspark.sql import functions as F
from sklearn.metrics import roc_auc_score
from torch import nn

import sparktrain as st
from sparktrain.ml import TorchClassificationModel, TorchRegressionModel
from tests.support.pipelines import arrays, outputs, points

pytestmark = pytest.mark.spark


def network(width):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 16), nn.Dropout(0.5), nn.Linear(16, width))


def test_each_row_gets_its_own_output_despite_dropout(frame):
    module = network(3)
    frame = frame.repartition(2).withColumn("a.b `c`", F.col("u"))
    scored = TorchClassificationModel.from_module(module, predictionBatchSize=50).transform(frame)
    assert module.training
    assert scored.columns == [*frame.columns, "rawPrediction", "probability", "prediction"]
    raw, shares, best = arrays(scored, "rawPrediction", "probability", "prediction")
    logits = outputs(module, points())
    np.testing.assert_allclose(raw, logits, atol=1e-5)
    np.testing.assert_allclose(shares, logits.softmax(1), atol=1e-5)
    np.testing.assert_array_equal(best, logits.argmax(1))


@pytest.mark.parametrize("width", [1, 2])
def test_the_stock_evaluator_ranks_two_classes_by_their_probability(frame, width):
    module = network(width)
    frame = frame.withColumn("label", F.col("held").cast("double"))
    scored = TorchClassificationModel.from_module(module, featuresCol="x").transform(frame)
    logits = outputs(module, points())
    expected = logits.sigmoid()[:, 0] if width == 1 else logits.softmax(1)[:, 1]
    np.testing.assert_allclose(arrays(scored, "probability")[0][:, 1], expected, atol=1e-5)
    auc = BinaryClassificationEvaluator(numBins=0).evaluate(scored)
    assert auc == pytest.approx(roc_auc_score(points()["held"].to_numpy(), expected), abs=1e-3)


def test_huge_logits_give_finite_probabilities_and_nan_gives_no_class(spark):
    frame = spark.range(2).select("id", F.array(F.lit(1e4), F.col("id") * 1e4).alias("features"))
    same = TorchClassificationModel.from_module(nn.Identity(), rawPredictionCol="")
    assert "rawPrediction" not in same.transform(frame).columns
    assert arrays(same.transform(frame), "probability")[0].tolist() == [[1, 0], [0.5, 0.5]]
    broken = TorchClassificationModel.from_module(nn.Threshold(1.0, float("nan")))
    np.testing.assert_array_equal(arrays(broken.transform(frame), "prediction")[0], [np.nan, 0])


def test_a_row_that_fails_gets_nulls_and_its_reason(spark):
    frame = spark.range(3, numPartitions=1).selectExpr("array(1, nullif(2 * id, 2)) AS features")
    model = TorchClassificationModel.from_module(nn.Identity(), errorCol="error")
    first, failed, last = model.transform(frame).collect()
    assert [(row.prediction, row.error) for row in (first, last)] == [(0, None), (1, None)]
    assert (failed.rawPrediction, failed.probability, failed.prediction) == (None, None, None)
    assert failed.error.startswith("DataError: column 'features' holds nulls")
    with pytest.raises(ValueError, match="predictionCol='prediction' is already a column"):
        model.setErrorCol("prediction").transform(frame)


def test_transform_is_lazy_and_a_regression_has_one_output(frame):
    scored = TorchRegressionModel.from_module(network(2)).transform(frame)
    with pytest.raises(Exception, match="returns 2 numbers a row"):
        scored.collect()
    with pytest.raises(st.ConfigError, match="predictionCol='Label' is already a column"):
        TorchRegressionModel.from_module(network(1), predictionCol="Label").transform(frame)


def test_a_stream_is_scored(spark, frame, tmp_path):
    schema = frame.drop("features").schema
    module = network(1)
    stream = spark.readStream.schema(schema).parquet(str(tmp_path / "*.parquet"))
    scored = TorchRegressionModel.from_module(module, featuresCol="x").transform(stream)
    query = scored.writeStream.format("memory").queryName("scored_stream").start()
    try:
        query.processAllAvailable()
        (found,) = arrays(spark.table("scored_stream"), "prediction")
    finally:
        query.stop()
    np.testing.assert_allclose(found, outputs(module, points())[:, 0], atol=1e-5)


def test_thresholds_and_listed_columns_give_mllibs_classes_also_after_a_load(frame, tmp_path):
    mllib = LogisticRegression(regParam=0.5, maxIter=3).fit(frame)
    module = nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)).double()
    module[0].weight.data = torch.tensor(mllib.coefficientMatrix.toArray())
    module[0].bias.data = torch.tensor(mllib.interceptVector.toArray())
    params = {"featuresCol": ["u", "v"], "thresholds": [0.1, 0.7, 0.2]}
    TorchClassificationModel.from_module(module, **params).save(str(tmp_path / "model"))
    model = TorchClassificationModel.load(str(tmp_path / "model"))
    assert (model.getFeaturesCol(), model.getThresholds()) == tuple(params.values())
    names = ("probability", "prediction")
    probabilities, best = arrays(model.transform(frame), *names)
    expected = arrays(mllib.setThresholds(params["thresholds"]).transform(frame), *names)
    np.testing.assert_allclose(probabilities, expected[0], atol=1e-9)
    np.testing.assert_array_equal(best, expected[1])
    assert (best != probabilities.argmax(1)).any()
