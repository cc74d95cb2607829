"""Tabular models and exports of format 2. `write` made the stored ones. Never rewrite them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.ml import PipelineModel

import sparktrain as st
from sparktrain.ml import TabularClassifier, TabularRanker, TabularRegressor
from tests.support.pipelines import arrays
from tests.support.predictors import policies

STORED = Path(__file__).parents[2] / "fixtures" / "tabular-v2"
OUTPUTS = {
    "classes": {"prediction": "classes", "probability": "probability"},
    "quantiles": {"prediction": "median", "quantiles": "quantiles"},
    "counts": {"prediction": "counts"},
    "several": {"prediction": "several"},
    "ranks": {"prediction": "ranks"},
}


def table_of(rows, seed):
    """With a column of each role and format."""
    frame = policies(rows, seed)
    random = np.random.default_rng(seed)
    words = random.choice([f"w{index}" for index in range(20)], (rows, 4))
    more = {
        "review": [" ".join(row) for row in words],
        "tags": [list(row[: index % 3]) for index, row in enumerate(words)],
        "home": [{"floor": int(shop), "side": "ab"[shop % 2]} for shop in frame.shop],
        "spent": pa.array([[("food", x)] for x in frame.years], pa.map_("str", "f8")),
        "pair": list(random.normal(size=(rows, 2))),
        "wide": list(random.integers(0, 3, (rows, 257)).astype(np.float32)),
        "rate": [f"{x:.1f}%".replace(".", ",") for x in random.uniform(0, 9, rows)],
        "due": frame.sold.dt.strftime("%d.%m.%Y"),
        "seen": pa.array(frame.sold).cast(pa.timestamp("us", "UTC")),
        "sold": pa.array(frame.sold).cast(pa.timestamp("us")),
        "risk": np.where((frame.shop % 2 == 0) ^ (random.random(rows) < 0.2), "low", "high"),
        "query": np.arange(rows) // 10,
        "id": np.arange(rows),
    }
    return pa.table(dict(frame.items()) | more)


def write(spark, folder, scratch):
    pq.write_table(table_of(600, 0), scratch / "training.parquet")
    pq.write_table(table_of(20, 1), folder / "rows.parquet")
    frame = spark.read.parquet(str(scratch / "training.parquet"))
    small = {"hiddenLayers": [8], "ensembleSize": 2, "embeddingSize": 2, "maxEpochs": 5}
    small |= {"numWorkers": 1, "batchSize": 64, "missingValues": ["-"]}
    few = small | {"featuresCols": ["age", "shop", "town", "sold"]}
    stages = [
        TabularClassifier(
            labelCol="risk", ignoredCols=["query", "id", "cost"], score="auc", **small
        ),
        TabularRegressor(labelCol="cost", objective="quantile", quantiles=[0.1, 0.5, 0.9], **few),
        TabularRegressor(labelCol="claims", objective="poisson", exposureCol="years", **few),
        TabularRegressor(labelCol=["cost", "claims"], monotoneConstraints={"age": -1}, **few),
        TabularRanker(labelCol="claims", groupCol="query", **few),
    ]
    stages[0].setThresholds([0.45, 0.55])
    models = []
    for stage, (name, outputs) in zip(stages, OUTPUTS.items(), strict=True):
        models.append(stage.setPredictionCol(outputs["prediction"]).fit(frame))
        models[-1].export(folder / "exports" / name)
    PipelineModel(models).save(str(folder / "pipeline"))
    found = scored(spark, PipelineModel(models), folder)
    (folder / "expected.json").write_text(json.dumps({n: v.tolist() for n, v in found.items()}))


def scored(spark, model, folder):
    names = [name for outputs in OUTPUTS.values() for name in outputs.values()]
    rows = spark.read.parquet(str(folder / "rows.parquet"))
    return dict(zip(names, arrays(model.transform(rows), *names), strict=True))


def check(found, name):
    expected = json.loads((STORED / "expected.json").read_text())[name]
    if name == "classes":
        assert list(found) == expected
    else:
        np.testing.assert_allclose(list(found), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("model", OUTPUTS)
def test_a_stored_export_predicts_as_transform_did(model):
    rows = pq.read_table(STORED / "rows.parquet").to_pandas()
    found = st.load_exported(STORED / "exports" / model).predict(rows)
    for output, name in OUTPUTS[model].items():
        check(found[output], name)


@pytest.mark.spark
def test_the_stored_pipeline_predicts_as_it_did(spark):
    for name, found in scored(spark, PipelineModel.load(str(STORED / "pipeline")), STORED).items():
        check(found, name)
