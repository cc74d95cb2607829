"""A tabular run that sparktrain 0.2 began is not restarted in silence, and its weights open."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import sparktrain as st
from sparktrain.cli.main import train_table
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork
from tests.support.release2 import JOB, repeated, tabular

STORED = Path(__file__).parents[2] / "fixtures" / "repeated-rows-v2"


def test_its_weights_open():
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
