"""Tabular models with random weights, for tests of serving that need no training."""

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from sparktrain.tabular import exported
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.predictor import Predictor
from tests.support.surveys import surveyed


def policies(rows=400, seed=0):
    """`cost` follows `shop`, whose numbers so act as ids."""
    random = np.random.default_rng(seed)
    shop = random.integers(0, 40, rows)
    return pd.DataFrame(
        {
            "age": np.where(random.random(rows) < 0.1, np.nan, random.normal(40, 10, rows)),
            "shop": shop,
            "member": random.random(rows) < 0.5,
            "town": random.choice(["Ulm", " Ulm", "New  York", "Köln", "NA", "-", None], rows),
            "zip": random.choice(["00501", "10001"], rows),
            "sold": pd.Timestamp("2023-01-01")
            + pd.to_timedelta(random.integers(0, 1e6, rows), "m"),
            "years": random.uniform(0.1, 1, rows),
            "cost": 1000 * (shop * 7 % 11) + random.gamma(2, 100, rows),
            "claims": random.poisson(2, rows),
            "risk": random.choice(["low", "high"], rows),
        }
    )


FEATURES = ["age", "shop", "member", "town", "zip", "sold"]


def predictor_of(table, labels=("cost",), thresholds=None, network=None, **settings):
    table = table if isinstance(table, pa.Table) else pa.Table.from_pandas(table)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    usual = {"names": FEATURES, "labels": list(labels), "missing_values": ["-", -999]}
    schema, _ = surveyed(columns, **usual | settings)
    torch.manual_seed(0)
    sizes = {"hidden_layers": [12], "embedding_size": 4, "members": 2, "dropout": 0.0}
    built = TabularNetwork(schema, Architecture(**sizes, calendar=True, **network or {})).eval()
    with torch.no_grad():
        for parameter in built.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return Predictor(built, thresholds)


def served(predictor):
    """As `load_exported` gives it."""
    return exported.ExportedModel(exported.of_files(exported.files(predictor)))


def onnx_inputs(frame, session):
    def values(spec):
        column = frame[spec.name]
        if spec.type == "tensor(string)":
            return column.fillna("").to_numpy(object)
        if column.dtype.kind == "M":
            column = (column - pd.Timestamp(0)) / pd.Timedelta(days=1)
        return np.array(column.tolist(), float)

    return {spec.name: values(spec) for spec in session.get_inputs()}
