"""What sparktrain 0.2 stored of tables: unfinished runs, a job's pipeline, and pickled models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pyspark.ml import PipelineModel
from safetensors.torch import load_file

import sparktrain as st
from sparktrain.cli.main import predict_table, train_table
from sparktrain.ml import TabularClassificationModel
from sparktrain.ml.stored import old_names
from sparktrain.ml.table import stages
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork
from tests.support.customers import customers, frame_of, stage
from tests.support.release2 import JOB, repeated, tabular

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = FIXTURES / "repeated-rows-v2"
NEW = customers(30, seed=3)
EXPECTED = json.loads((FIXTURES / "tabular-v1" / "expected.json").read_text())


@pytest.mark.skipif(np.__version__ == "1.26.0", reason="it opens no array that NumPy 2 pickled")
def test_pickled_models_predict_as_they_did():
    """The pickle holds what 0.2 opened of tabular-v1's export: for serving, and for a stage."""
    content = (FIXTURES / "tabular-objects-v1" / "models.pickle").read_bytes()
    served, of_stage = old_names.loads(content)
    assert list(served.predict(NEW).prediction) == EXPECTED["class"]
    for model in (served, st.ExportedModel(of_stage)):
        found = np.stack(model.predict(NEW).probability)
        np.testing.assert_allclose(found, EXPECTED["probability"], atol=1e-6)


@pytest.mark.spark
def test_a_pipeline_whose_first_stage_rewrites_text_predicts_as_it_did(spark, tmp_path):
    (folder,) = FIXTURES.glob("tabular-v1/pipeline/stages/0_*")
    model = TabularClassificationModel.load(str(folder))
    model.setParams(predictionCol=stages.PREDICTION, probabilityCol=stages.PROBABILITY)
    text = stages.TableText().setParams(formats={"age": "comma", "joined": "dmy"})
    last = stages.TableOutput().setParams(classes=model.classes, isByValue=True)
    PipelineModel([text, model, last]).save(str(tmp_path / "model"))
    written = NEW.assign(
        age=NEW.age.astype(str).str.replace(".", ","),
        joined=[day.strftime("%d.%m.%Y") for day in NEW.joined],
    )
    written[:12].to_parquet(tmp_path / "new")
    paths = {"--model": "model", "--input": "new", "--output": "scored"}
    assert predict_table([f"{flag}={tmp_path / name}" for flag, name in paths.items()]) == 0
    found = pd.read_parquet(tmp_path / "scored")
    shares = [list(dict(row).values()) for row in found.probability]
    np.testing.assert_allclose(shares, EXPECTED["probability"][:12], atol=1e-6)
    assert list(found.age) == list(written.age[:12])


def test_an_unfinished_runs_weights_open():
    (run,) = (STORED / "stage").iterdir()
    expected = load_file(run / "sparktrain-00000001-best.safetensors")
    edges = list(map(float, range(expected["scalars.bins.weight"].shape[1])))
    schema = TableSchema([Feature("x", "number", edges=edges)], [Label("label", [0, 1], [0.5] * 2)])
    network = TabularNetwork(schema, Architecture([4], 2, 1, 0.2))
    found = st.load_best(run, network, accept_changes=True)
    torch.testing.assert_close(dict(found.state_dict()), expected)


@pytest.mark.spark
def test_a_rerun_of_a_stage_or_a_job_says_what_to_do(spark, tmp_path, capsys):
    folder = shutil.copytree(STORED / "stage", tmp_path / "stage")
    with pytest.raises(st.ConfigError, match=r"tabular-39b9\w+' holds a run that sparktrain 0\.2"):
        tabular(folder, 2).fit(repeated(spark))
    assert len(list(folder.iterdir())) == 1
    run = shutil.copytree(STORED / "job", tmp_path / "run")
    repeated(spark).drop("w").createOrReplaceTempView("repeated")
    assert train_table([*JOB, "--output", str(run), "--max-epochs", "1"]) == 1
    assert "Finish it with sparktrain 0.2" in capsys.readouterr().err


@pytest.mark.spark
def test_a_warm_start_from_its_model_needs_rows_that_it_has_not_seen(spark, tmp_path):
    (folder,) = FIXTURES.glob("tabular-v1/pipeline/stages/0_*")
    model = TabularClassificationModel.load(str(folder)).setParams(validationIndicatorCol=None)
    rows = frame_of(spark, customers(), tmp_path)
    with pytest.raises(st.ConfigError, match=r"initialModel is of sparktrain 0\.2"):
        stage(initialModel=model, validationIndicatorCol=None).fit(rows)
    warm = stage(initialModel=model, learningRate=0.0, maxEpochs=1).fit(rows)
    assert warm.bestScore == pytest.approx(model.evaluate(rows.where("held"))["loss"], abs=0.02)
