"""Small tables for the pipeline stages, and their outputs as arrays."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyspark.ml.functions import array_to_vector


def points(rows=240, classes=3):
    """Well separated clusters in the plane. `amount` is linear in them, and far from 0."""
    random = np.random.default_rng(0)
    label = np.arange(rows) % classes
    x = np.array([[-2, 0], [2, 0], [0, 3]])[label] + random.normal(0, 0.5, (rows, 2))
    columns = {"id": np.arange(rows), "x": x.tolist(), "u": x[:, 0], "v": x[:, 1]}
    columns |= {"label": label.astype(float), "amount": 5000 + 300 * x[:, 0] - 100 * x[:, 1]}
    return pa.table(columns | {"held": np.arange(rows) % 5 == 0, "w": 1 + label / 2})


def stored(spark, table, folder):
    """With `x` also as the Vector `features`."""
    pq.write_table(table, folder / "points.parquet")
    frame = spark.read.parquet(str(folder / "points.parquet"))
    return frame.withColumn("features", array_to_vector(frame.x))


def arrays(frame, *names):
    """In order of `id`."""
    rows = sorted(frame.select("id", *names).collect())
    return [np.array([row[place] for row in rows]) for place in range(1, len(names) + 1)]


def outputs(module, table):
    """What plain PyTorch makes of `x`."""
    with torch.no_grad():
        return module.eval()(torch.tensor(table["x"].to_pylist())).double()
