"""onnxruntime turns raw columns into the export's predictions."""

import json
import subprocess
import venv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import sparktrain as st
from sparktrain.tabular import exported
from tests.support.customers import customers
from tests.support.predictors import FEATURES, onnx_inputs, policies, predictor_of, served
from tests.tabular.test_exported import STORED

onnxruntime = pytest.importorskip("onnxruntime")

MODELS = {
    "squared error": {},
    "several labels": {"labels": ["cost", "claims"], "network": {"objective": "huber"}},
    "exposure": {"labels": ["claims"], "exposure": "years", "network": {"objective": "poisson"}},
    "quantiles": {"network": {"objective": "quantile", "quantiles": [0.1, 0.5, 0.9]}},
    "monotone": {"network": {"objective": "gamma", "monotone": {"age": -1, "sold": 1}}},
    "ranking": {"labels": ["claims"], "network": {"objective": "ranking"}},
    "two classes": {
        "labels": ["risk"],
        "has_classes": True,
        "thresholds": [0.6, 0.4],
        "network": {"calibration": (0.8, 0.3)},
    },
    "numbered classes": {"labels": ["claims"], "has_classes": True},
    "boolean classes": {"labels": ["member"], "has_classes": True, "names": ["town"]},
}


def new_rows():
    rows = policies(200, seed=1)
    rows.loc[:4, "age"] = [-999, -1e9, 1e9, np.nan, 0]
    rows.loc[:4, "shop"] = [-1, 100, 0, 1, 39]
    rows.loc[:4, "town"] = ["Paris", "Ko\u0308ln", " ", "ulm", " -"]
    rows.loc[:2, "sold"] = pd.to_datetime([None, "1960-02-29", "2200-12-31"])
    return rows


def session_of(predictor, names=None):
    content = exported.files(predictor, onnx=True, names=names)[exported.ONNX]
    return onnxruntime.InferenceSession(content)


def check(predictor, rows):
    session = session_of(predictor)
    for some in (rows, rows[:1]):
        expected = served(predictor).predict(some)
        found = session.run(list(expected), onnx_inputs(some, session))
        for (_, column), values in zip(expected.items(), found, strict=True):
            wanted = np.array(column.tolist())
            assert values.shape == wanted.shape
            if wanted.dtype == float:
                np.testing.assert_allclose(values, wanted, rtol=0, atol=1e-5 * abs(wanted).max())
            else:
                assert values.tolist() == wanted.tolist()


@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_of_model_agrees_with_the_export(kind):
    predictor = predictor_of(policies(), **MODELS[kind])
    assert kind != "squared error" or predictor.schema.repeating
    check(predictor, new_rows())


def test_a_date_may_be_a_missing_value():
    check(predictor_of(policies(), missing_values=["2200-12-31"]), new_rows()[2:4])


def test_vectors_are_matrices():
    random = np.random.default_rng(0)
    table = policies(50).assign(pair=list(random.normal(size=(50, 2))))
    table["wide"] = list(np.where(np.eye(50, 300), np.nan, random.normal(3, 1, (50, 300))))
    check(predictor_of(table, names=["pair", "wide"]), table)


def test_a_stored_model_of_format_1():
    content = {path.name: path.read_bytes() for path in (STORED / "export").iterdir()}
    session = session_of(exported.of_files(content))
    rows = customers(30, seed=3).astype({"joined": "M8[s]", "visits": float})
    classes, probability = session.run(["prediction", "probability"], onnx_inputs(rows, session))
    expected = json.loads((STORED / "expected.json").read_text())
    np.testing.assert_allclose(probability, expected["probability"], atol=1e-5)
    assert classes.tolist() == expected["class"]


def test_inputs_and_outputs_have_the_columns_names():
    predictor = predictor_of(policies(), **MODELS["two classes"])
    session = session_of(predictor, {"prediction": "guess", "rawPrediction": ""})
    assert {spec.name: spec.shape for spec in session.get_inputs()} == {n: ["N"] for n in FEATURES}
    outputs = {spec.name: spec.shape for spec in session.get_outputs()}
    assert outputs == {"guess": ["N"], "probability": ["N", 2]}
    with pytest.raises(st.ConfigError, match="an input and an output are both called 'age'"):
        session_of(predictor, {"prediction": "age"})


def test_text_is_refused_by_name():
    with pytest.raises(st.ConfigError, match="cannot encode the free text or tags in 'town'"):
        session_of(predictor_of(policies(), text=["town"]))


def test_numbers_whose_points_may_mark_thousands_are_refused():
    rows = policies().assign(age=lambda table: [f"{1 + n % 9}.500" for n in range(len(table))])
    with pytest.raises(st.ConfigError, match=r"takes 'age' as a number.* decimalMark"):
        session_of(predictor_of(rows, names=["age"]))


ALONE = """
import importlib.util, json, sys
import numpy as np, onnxruntime

assert not any(map(importlib.util.find_spec, ["torch", "pyspark", "sparktrain", "pandas", "onnx"]))
inputs = {name: np.array(values) for name, values in json.load(sys.stdin).items()}
print(json.dumps(onnxruntime.InferenceSession("model.onnx").run(["quantiles"], inputs)[0].tolist()))
"""


@pytest.mark.long
def test_onnxruntime_alone_is_enough(tmp_path):
    predictor = predictor_of(policies(), **MODELS["quantiles"])
    (tmp_path / "model.onnx").write_bytes(exported.files(predictor, onnx=True)[exported.ONNX])
    venv.create(tmp_path / "venv", with_pip=True)
    python = [tmp_path / "venv" / "bin" / "python", "-I"]
    pins = Path(__file__).parents[2] / "constraints.txt"
    subprocess.run([*python, "-m", "pip", "install", "-q", "-c", pins, "onnxruntime"], check=True)
    rows = new_rows()
    inputs = {n: v.tolist() for n, v in onnx_inputs(rows, session_of(predictor)).items()}
    printed = subprocess.check_output(
        [*python, "-c", ALONE], input=json.dumps(inputs), cwd=tmp_path, text=True
    )
    expected = np.stack(served(predictor).predict(rows).quantiles)
    np.testing.assert_allclose(json.loads(printed), expected, rtol=0, atol=1e-4 * expected.std())
