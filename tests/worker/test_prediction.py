"""Each output lands on its own row."""

import pyarrow as pa
import pytest
import torch
from torch import nn

import sparktrain as st
from sparktrain.worker.prediction import Prediction, Predictor
from tests.support.shards import CPU, Echo, pieces_of, table_of, task_of


def predicted(model, columns, outputs=None, rows=None, **settings):
    table = table_of(columns)
    task = task_of(model, table, **settings)
    loss_config = task.config if "labels" in settings else None
    job = Prediction(model, task.plan, outputs or {None: False}, 2, None, loss_config, "cpu")
    (piece,) = pieces_of(table)
    return Predictor(job, CPU).predict({name: array[:rows] for name, array in piece.items()})


@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, pa.float32()), (torch.float64, pa.float64())]
)
def test_outputs_are_the_models_own_without_dropout(dtype, kind):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Dropout()).to(dtype), torch.randn(5, 2)
    (found,) = predicted(model, {"x": x})
    assert found.type == pa.list_(kind)
    torch.testing.assert_close(torch.tensor(found.to_pylist(), dtype=dtype), model[0](x.to(dtype)))


def test_several_outputs_by_name():
    model = Echo(lambda x: {"low": x, "high": 10 * x})
    high, low = predicted(model, {"x": [1.0, 2.0, 3.0]}, {"high": False, "low": False})
    assert (high.to_pylist(), low.to_pylist()) == ([[10], [20], [30]], [[1], [2], [3]])


def test_sequences_come_back_without_padding_and_with_each_rows_loss():
    columns = {"x": [[1.0], [2.0, 4.0], []], "y": [[0.0], [0.0, 0.0], []], "w": [5, 5, 5]}
    padded = {"features": st.Input("x", pad=9), "labels": st.Input("y", pad=0)}
    steps, losses = predicted(Echo(), columns, {None: True}, loss=nn.L1Loss(), weight="w", **padded)
    assert steps.to_pylist() == [[[1]], [[2], [4]], []]
    assert losses.to_pylist() == [1, 3, 0]


def test_no_rows_give_empty_arrays_of_the_same_types():
    columns = {"x": [[1.0]], "y": [[0.0]]}
    settings = {"outputs": {None: True}, "labels": "y", "loss": nn.L1Loss()}
    empty, full = (predicted(Echo(), columns, rows=rows, **settings) for rows in (0, 1))
    assert [(len(array), array.type) for array in empty] == [(0, array.type) for array in full]


@pytest.mark.parametrize(
    ("wrap", "settings", "words"),
    [
        (lambda x: x[:1], {}, "one output a row"),
        (lambda x: x.long() + 2**24, {}, "cannot hold exactly"),
        (None, {"labels": "x", "loss": lambda o, y: (o - y).mean()}, "loss_col"),
    ],
)
def test_what_cannot_be_a_column_is_refused(wrap, settings, words):
    with pytest.raises(st.ConfigError, match=words):
        predicted(Echo(wrap), {"x": [1.0, 2.0]}, **settings)
