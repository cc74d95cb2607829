"""A short fit on arrays that are encoded already."""

import numpy as np
import pyarrow as pa

from sparktrain.driver.simulation import simulate
from sparktrain.tabular.columns.schema import PREFIX, Label, TableSchema
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.learning.training import TARGET, plan

QUICK = {"hidden_layers": [16], "members": 2, "batch_size": 100, "max_epochs": 10, "dropout": 0.0}


def label_of(values, name="y"):
    values = np.asarray(values, float)
    return Label(
        name,
        mean=float(values.mean()),
        spread=float(values.std()),
        low=float(values.min()),
        high=float(values.max()),
        quartiles=np.quantile(values, [0.25, 0.5, 0.75]).tolist(),
    )


def as_column(values):
    values = values if values.dtype == np.int32 else values.astype(float)
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])


def fitted(features, arguments, labels, groups=None, **chosen):
    """The best network by the last fifth of the rows."""
    rows = len(labels) * 4 // 5
    exposure = label_of(arguments["exposure"]) if "exposure" in arguments else None
    described = [label_of(column) for column in labels.reshape(len(labels), -1).T]
    schema = TableSchema(features, described, exposure, rows)
    columns = {PREFIX + name: values for name, values in arguments.items()} | {TARGET: labels}
    columns |= {} if groups is None else {"group": groups}
    table = pa.table({name: as_column(values) for name, values in columns.items()})
    group = None if groups is None else "group"
    planned = plan(schema, Settings(**QUICK | chosen), rows, 1, group=group)
    result = simulate(planned.network, planned.config, planned.stopping, table[:rows], table[rows:])
    return result.best_model.eval().requires_grad_(False)
