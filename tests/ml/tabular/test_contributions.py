"""`contributionCol` on Spark, and in the table jobs."""

import json

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel

import sparktrain as st
from sparktrain.cli import main
from sparktrain.ml import TabularRegressor
from sparktrain.tabular import contributions
from tests.support.customers import FEATURES, customers, frame_of, stage
from tests.tabular.test_exported import NEW, STORED

pytestmark = pytest.mark.spark


def test_a_stored_model_explains_as_its_export_does_however_the_rows_lie(
    spark, tmp_path, monkeypatch
):
    model = PipelineModel.load(str(STORED / "pipeline")).stages[0]
    model.setParams(contributionCol="why", driftCheckRows=0)
    frame = frame_of(spark, NEW, tmp_path).repartition(3)
    rows = sorted(model.transform(frame).collect(), key=lambda row: row.id)
    served = st.load_exported(STORED / "export").predict(NEW, contributions=True)
    for row, expected in zip(rows, served.contributions, strict=True):
        assert row.why.keys() == {*FEATURES, "(baseline)"}
        assert row.why == pytest.approx(expected, abs=1e-10)
        assert sum(row.why.values()) == pytest.approx(row.rawPrediction[1], abs=1e-10)
    with pytest.raises(st.ConfigError, match="contributionCol='age' is already a column"):
        model.copy().setContributionCol("age").transform(frame)
    monkeypatch.setattr(contributions, "MOST_COLUMNS", 5)
    for refused in (model.transform, stage(contributionCol="why").fit):
        with pytest.raises(st.ConfigError, match="up to 5 columns"):
            refused(frame)


@pytest.mark.long
def test_the_predicting_job_writes_them_as_json(spark, tmp_path):
    table, run, scored = (str(tmp_path / name) for name in ("table.csv", "run", "scored.csv"))
    customers(200)[["plan", "age", "spent"]].to_csv(table, index=False)
    training = ["--label", "spent", "--max-epochs", "2", "--output", run]
    assert main.train_table(["--input", table, *training]) == 0
    predicting = ["--model", run, "--contribution-col", "why", "--output", scored]
    assert main.predict_table(["--input", table, *predicting]) == 0
    found = pd.concat(map(pd.read_csv, (tmp_path / "scored.csv").glob("part-*")))
    shares = pd.DataFrame(map(json.loads, found.why))
    assert set(shares) == {"plan", "age", "(baseline)"}
    np.testing.assert_allclose(shares.sum(axis=1), found.prediction, rtol=1e-10)


@pytest.mark.long
@pytest.mark.on("connect")
def test_a_saved_pipeline_explains_each_of_its_labels(spark, tmp_path):
    frame = frame_of(spark, customers(200), tmp_path)
    params = {"labelCol": ["spent", "id"], "contributionCol": "why", "maxEpochs": 2}
    regressor = stage(TabularRegressor, **params, driftCheckRows=0)
    Pipeline(stages=[regressor]).fit(frame).save(str(tmp_path / "saved"))
    rows = PipelineModel.load(str(tmp_path / "saved")).transform(frame).collect()
    sums = [[sum(shares.values()) for shares in row.why] for row in rows]
    np.testing.assert_allclose(sums, [row.prediction for row in rows], rtol=1e-10)
