"""What sparktrain 0.3 stored of tables, by `write`. Never rewrite it.

A fit finds its checkpoints by a digest of its schema, its network and its config. So if one of
those changes, a rerun would start afresh, and these tests fail.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import sparktrain as st
from sparktrain.cli.main import predict_table, train_table
from sparktrain.ml import TabularClassificationModel, TabularClassifier, TabularRegressor

STORED = Path(__file__).parents[2] / "fixtures" / "tabular-runs-0.3"
NEW = pd.DataFrame({"town": ["t0", "t2", "new"], "size": [0.5, 3.5, np.nan]})


def job(output, *flags):
    train = ("--input", STORED / "rows.csv", "--label", "kind", "--output", output)
    assert train_table(list(map(str, [*train, "--hidden-layers", 4, "--workers", 1, *flags]))) == 0


def fit(spark, directory, epochs, partitions=1):
    rows = spark.range(0, 120, 1, partitions).selectExpr(
        "id % 7 / 10 AS size",
        "concat('t', id % 3) AS town",
        "date_add(date'2024-01-01', int(id % 4)) AS day",
        "concat('w', id % 5, ' v', id % 8) AS review",
        "array(concat('a', id % 2)) AS tags",
        "1 + id % 2 AS years",
        "id % 7 + id % 3 AS label",
    )
    small = {"hiddenLayers": [4], "ensembleSize": 1, "embeddingSize": 2, "textCols": ["review"]}
    rates = {"objective": "poisson", "exposureCol": "years", "cluster": st.Cluster(1, "local")}
    stage = TabularRegressor(**small, **rates, maxEpochs=epochs, checkpointDir=str(directory))
    return stage.fit(rows)


def scored(run, scratch):
    NEW.to_csv(scratch / "new.csv", index=False)
    paths = {"--model": run, "--input": scratch / "new.csv", "--output": scratch / "scored"}
    assert predict_table([f"{flag}={path}" for flag, path in paths.items()]) == 0
    return [list(dict(row).values()) for row in pd.read_parquet(scratch / "scored").probability]


def write(spark, scratch):
    """MLflow's model is stored without the package's code, and without where it was logged."""
    import mlflow

    lines = [f"{'ab'[i % 7 > 2]},{i % 7}.5,t{i % 5}" for i in range(70)]
    (STORED / "rows.csv").write_text("\n".join(["kind,size,town", *lines, ""]))
    job(STORED / "run", "--max-epochs", 1, "--onnx")
    (STORED / "run" / "plot.png").unlink()
    model = TabularClassificationModel.load(str(next(STORED.glob("run/model/stages/0_*"))))
    logged = Path(mlflow.artifacts.download_artifacts(model.logToMlflow(code_paths=None).model_uri))
    shutil.copytree(logged / "data", STORED / "mlflow" / "data")
    described = mlflow.models.Model.load(logged)
    described.artifact_path = None
    described.save(STORED / "mlflow" / "MLmodel")
    expected = {
        "probability": scored(STORED / "run", scratch),
        "score": fit(spark, STORED / "stage", 1).bestScore,
    }
    (STORED / "expected.json").write_text(json.dumps(expected))
    TabularClassifier(initialModel=model).save(str(STORED / "estimator"))


def check(probability):
    expected = json.loads((STORED / "expected.json").read_text())["probability"]
    np.testing.assert_allclose(list(probability), expected, atol=1e-6)


def names_in(folder):
    return [path.name for path in folder.iterdir()]


@pytest.mark.long
@pytest.mark.spark
def test_a_finished_run_predicts_as_it_did(spark, tmp_path):
    check(scored(STORED / "run", tmp_path))


def test_its_export_and_its_onnx_file_predict_as_the_job_did():
    import onnxruntime

    export = STORED / "run" / "export"
    check(st.load_exported(export).predict(NEW).probability)
    session = onnxruntime.InferenceSession(export / "model.onnx")
    check(*session.run(["probability"], {name: NEW[name].to_numpy() for name in NEW}))


def test_its_mlflow_model_predicts_as_the_job_did(mlflow):
    if mlflow.__version__.startswith("2."):
        pytest.skip("MLflow 3 wrote it")
    check(mlflow.pyfunc.load_model(str(STORED / "mlflow")).predict(NEW).probability)


@pytest.mark.long
@pytest.mark.spark
@pytest.mark.parametrize(("kept", "flags"), [("checkpoints", []), ("", ["--resume"])])
def test_a_run_is_trained_on(spark, tmp_path, kept, flags):
    """An interrupted run is its checkpoints alone."""
    run = tmp_path / "run"
    shutil.copytree(STORED / "run" / kept, run / kept)
    job(run, "--max-epochs", 2, *flags)
    assert names_in(run / "checkpoints") == names_in(STORED / "run" / "checkpoints")
    assert json.loads((run / "metrics.json").read_text())["epochs"] == 2


@pytest.mark.spark
def test_a_stage_resumes_on_its_rows_in_other_partitions(spark, tmp_path):
    directory = shutil.copytree(STORED / "stage", tmp_path / "stage")
    result = fit(spark, directory, 2, partitions=3).result
    assert names_in(directory) == names_in(STORED / "stage")
    assert result.run.first_round and result.total_epochs == 2
    assert result.scores[0].value == json.loads((STORED / "expected.json").read_text())["score"]


@pytest.mark.spark
def test_an_estimator_keeps_its_initial_model(spark):
    model = TabularClassifier.load(str(STORED / "estimator")).getInitialModel()
    expected = load_file(STORED / "run" / "export" / "weights.safetensors")
    torch.testing.assert_close(dict(model.module.state_dict()), expected)
    assert model.classes == ["a", "b"]
