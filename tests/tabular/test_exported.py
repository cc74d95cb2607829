"""Exported models, which need no JVM. The stored one was written by `write`. Never rewrite it."""

import json
import math
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
from pyspark.ml import PipelineModel

import sparktrain as st
from sparktrain.ml import TabularClassificationModel, TabularRegressor
from tests.support.customers import customers, frame_of, stage
from tests.support.pipelines import arrays
from tests.support.predictors import policies, predictor_of

STORED = Path(__file__).parents[1] / "fixtures" / "tabular-v1"
NEW = customers(30, seed=3)


def write(spark, folder, scratch):
    table = customers()
    table["spent"] += 3000 * np.sin(100 * table.visits.astype(int))
    frame = frame_of(spark, table, scratch)
    classifier = stage(thresholds=[0.7, 0.3], predictionCol="class").fit(frame)
    regressor = stage(TabularRegressor).fit(frame)
    both = PipelineModel([classifier, regressor])
    both.save(str(folder / "pipeline"))
    classifier.export(folder / "export")
    names = ("class", "probability", "prediction")
    found = arrays(both.transform(frame_of(spark, NEW, scratch)), *names)
    expected = {name: values.tolist() for name, values in zip(names, found, strict=True)}
    (folder / "expected.json").write_text(json.dumps(expected))


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


@pytest.mark.spark
def test_the_stored_pipeline_predicts_as_it_did(spark, tmp_path, expected):
    scored = PipelineModel.load(str(STORED / "pipeline")).transform(frame_of(spark, NEW, tmp_path))
    classes, probability, prediction = arrays(scored, *expected)
    assert list(classes) == expected["class"]
    np.testing.assert_allclose(probability, expected["probability"], atol=1e-6)
    np.testing.assert_allclose(prediction, expected["prediction"], rtol=1e-8)


def test_the_stored_export_predicts_as_transform_did_however_the_frame_is_typed(expected):
    model = st.load_exported(STORED / "export")
    as_text = NEW.astype(str).assign(pair=NEW.pair.map(list)).rename(columns=str.upper)
    typed = NEW.astype(
        {"visits": "Int64", "plan": "category", "joined": "M8[s]", "noise": "Float64"}
    )
    for frame in (NEW, as_text, typed):
        found = model.predict(frame[::-1]).sort_index()
        np.testing.assert_allclose(np.stack(found.probability), expected["probability"], atol=1e-6)
        assert list(found.prediction) == expected["class"]
    assert model.predict(NEW[:0]).shape == (0, 2)


def test_a_changed_input_is_warned_of_and_a_bad_one_refused(caplog):
    model = st.load_exported(STORED / "export")
    model.predict(NEW)
    assert not caplog.records
    model.predict(NEW.assign(plan="gold", pair=None, joined=pd.NaT))
    for change in ("'joined' is missing", "'pair' is missing", "'plan' is new or missing"):
        assert f"{change} in 100% of them, against 0%" in caplog.text
    for frame, message in [
        (NEW.rename(columns={"age": "aged"}), "no column 'age'. Did you mean 'aged'"),
        (NEW.assign(age=math.inf), "'age' holds 'inf', which is infinite"),
        (NEW.assign(pair=[[1.0]] * 30), "no array of 2 numbers"),
    ]:
        with pytest.raises(st.DataError, match=message):
            model.predict(frame)
    with pytest.raises(st.ConfigError, match=r"pd.DataFrame\(\[record\]\) or Spark's toPandas"):
        model.predict({"age": 30})


def test_a_damaged_or_later_export_is_refused(tmp_path):
    folder = shutil.copytree(STORED / "export", tmp_path / "export")
    weights = folder / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    for path in (folder, tmp_path):
        with pytest.raises(st.ConfigError, match="holds no whole exported model"):
            st.load_exported(path)
    (folder / "model.json").write_text('{"format": 3}')
    with pytest.raises(st.ConfigError, match="Upgrade sparktrain"):
        st.load_exported(folder)


@pytest.mark.long
@pytest.mark.spark
@pytest.mark.slow
def test_mlflow_serves_probabilities_without_java(spark, mlflow, expected):
    model = TabularClassificationModel.load(str(next(STORED.glob("pipeline/stages/0_*"))))
    if mlflow.__version__.startswith("2."):
        with pytest.raises(st.ConfigError, match="needs MLflow 3"):
            model.logToMlflow()
        return
    with mlflow.start_run():
        uri = model.logToMlflow().model_uri
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = f"mlflow models serve -m {uri} --env-manager local --host 127.0.0.1 --port {port}"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    server = psutil.Popen(
        [sys.executable, "-m", *command.split()],
        env=os.environ | {"PATH": path, "JAVA_HOME": "/nowhere"},
        stdout=subprocess.DEVNULL,
    )
    records = json.loads(NEW.astype({"joined": str}).to_json(orient="records", double_precision=15))
    body = json.dumps({"dataframe_records": records}).encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
    try:
        while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
            time.sleep(0.2)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            found = pd.DataFrame(json.load(answer)["predictions"])
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
    np.testing.assert_allclose(list(found.probability), expected["probability"], atol=1e-6)
    assert list(found.prediction) == expected["class"]


def test_torch_gets_no_read_only_memory_to_warn_of():
    rates = {"labels": ["claims"], "exposure": "years", "network": {"objective": "poisson"}}
    rows = pa.Table.from_pandas(policies(50))
    assert all(each.flags.writeable for each in predictor_of(rows, **rates).encode(rows).values())
