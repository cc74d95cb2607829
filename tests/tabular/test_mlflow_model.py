"""Logging an exported model to MLflow."""

from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from sparktrain.tabular import exported, mlflow_model
from tests.support.predictors import onnx_inputs, policies, predictor_of, served
from tests.tabular.test_exported import STORED


@pytest.mark.slow
def test_the_model_carries_this_package_and_needs_no_pyspark(mlflow):
    if mlflow.__version__.startswith("2."):
        pytest.skip("logToMlflow needs MLflow 3")
    files = {path.name: path.read_bytes() for path in (STORED / "export").iterdir()}
    with mlflow.start_run():
        uri = mlflow_model.log(files, "model", {}).model_uri
    folder = Path(mlflow.artifacts.download_artifacts(uri))
    assert (folder / "code" / "sparktrain" / "tabular" / "exported.py").is_file()
    requirements = (folder / "requirements.txt").read_text()
    assert f"torch=={torch.__version__.partition('+')[0]}" in requirements.split()
    assert "pyspark" not in requirements


def logged(mlflow, predictor, onnx=False):
    if mlflow.__version__.startswith("2."):
        pytest.skip("logToMlflow needs MLflow 3")
    with mlflow.start_run():
        info = mlflow_model.log(exported.files(predictor, onnx), "model", {"code_paths": None})
    return mlflow.pyfunc.load_model(info.model_uri)


@pytest.mark.slow
def test_the_signature_takes_what_the_export_takes(mlflow):
    rows = policies()
    predictor = predictor_of(rows, ["risk"], has_classes=True)
    model = logged(mlflow, predictor)
    signature = model.metadata.signature
    assert sorted(signature.inputs.input_names()) == sorted(predictor.columns)
    assert signature.outputs.input_names() == ["prediction", "probability"]
    for frame in (rows, rows.assign(shop=rows.shop.where(rows.member), member="false")):
        pd.testing.assert_frame_equal(model.predict(frame), served(predictor).predict(frame))


@pytest.mark.slow
def test_a_csv_request_keeps_codes_and_formats(mlflow):
    from mlflow.pyfunc.scoring_server import parse_csv_input

    rows = policies().assign(price=["8.000", "7,5"] * 200)
    predictor = predictor_of(rows, names=["age", "zip", "price"])
    model = logged(mlflow, predictor)
    request = StringIO("age,zip,price\n52,00501,8.000\n")
    found = model.predict(parse_csv_input(request, model.metadata.get_input_schema()))
    same = pd.DataFrame({"age": [52], "zip": ["00501"], "price": [8000]})
    pd.testing.assert_frame_equal(found, served(predictor).predict(same))


@pytest.mark.slow
def test_the_onnx_flavour(mlflow):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = policies()
    predictor = predictor_of(rows, ["risk"], has_classes=True)
    model = logged(mlflow, predictor, onnx=True)
    assert "onnx" in model.metadata.flavors
    session = onnxruntime.InferenceSession(exported.files(predictor, True)[exported.ONNX])
    expected = np.stack(served(predictor).predict(rows).probability)
    inputs = onnx_inputs(rows, session)
    for given in (inputs, pd.DataFrame(inputs)):
        np.testing.assert_allclose(model.predict(given)["probability"], expected, atol=1e-5)
