"""A whole fit of one round on 3M rows of 14 scalar columns, beside Spark's shuffle of the rows."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

import sparktrain as st
from benchmarks import WORKERS, output, plan, tables, workloads
from benchmarks.session import local_session

ROWS = 3_000_000
FEATURES = [f"x{index}" for index in range(13)]
STORED = "Stored columns"
# With the direct read off: the path of Delta, Iceberg, object stores and all other expressions.
BY_SPARK = "Computed by Spark"
TABLES = (STORED, "Computed by the workers", BY_SPARK)
CONFIG = st.TrainingConfig(
    optimizer=partial(torch.optim.Adam, lr=1e-3),
    loss=torch.nn.CrossEntropyLoss(),
    features=FEATURES,
    labels="label",
    batch_size=512,
)


def stored(rows: int) -> Path:
    def build() -> dict[str, pa.Table]:
        values = np.random.default_rng(0).normal(size=(len(FEATURES), rows))
        labels = (values[0] * values[1] > 0).astype(np.int64)
        return {"train": pa.table([*values, labels], names=[*FEATURES, "label"])}

    return tables.cached(f"scalars-{rows}", build) / "train"


def fit(rows: DataFrame) -> None:
    stopping = st.EarlyStoppingConfig([st.MaxRounds(1)])
    cluster = st.Cluster(workers=WORKERS, engine="resident", device="cpu")
    model = workloads.dense(len(FEATURES), 64, 2)
    st.EarlyStoppingTrainer(model, CONFIG, stopping, cluster=cluster, progress=False).fit(rows)


def shuffle(rows: DataFrame) -> None:
    """The least that a trainer pays if Spark mixes its rows: Python only counts them."""
    mixed = rows.repartition(WORKERS, F.rand(0)).sortWithinPartitions(F.rand(1))
    mixed.mapInArrow(_count, "rows long").collect()


def evaluate(rows: DataFrame) -> None:
    st.evaluate(workloads.dense(len(FEATURES), 64, 2), rows, CONFIG)


def scan(rows: DataFrame) -> None:
    rows.mapInArrow(_count, "rows long").collect()


def _count(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    yield pa.record_batch({"rows": [sum(map(len, batches))]})


CONTENDERS: dict[str, Callable[[DataFrame], None]] = {
    "fit": fit,
    "shuffle": shuffle,
    "evaluate": evaluate,
    "scan": scan,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--rows", type=int, default=ROWS)
    args = parser.parse_args()
    path = str(stored(args.rows))
    computed = [f"{name} * 2 + 1 AS {name}" for name in FEATURES]
    with local_session() as spark:

        def frame(table: str) -> DataFrame:
            spark.conf.set("spark.sparktrain.directRead", table != BY_SPARK)
            rows = spark.read.parquet(path)
            return rows if table == STORED else rows.selectExpr(*computed, "label")

        runs = [(table, contender) for table in TABLES for contender in CONTENDERS]
        seconds: dict[str, dict[str, list[float]]] = {table: {} for table in TABLES}
        for contender in CONTENDERS:
            CONTENDERS[contender](frame(TABLES[-1]))  # Untimed, to warm the JVM and workers.
        for repeat in range(args.repeats):
            for table, contender in plan.rotated(runs, repeat, args.repeats):
                rows = frame(table)
                started = time.monotonic()
                CONTENDERS[contender](rows)
                seconds[table].setdefault(contender, []).append(time.monotonic() - started)
    lines = [
        [table, *_cells(found, "fit", "shuffle"), *_cells(found, "evaluate", "scan")]
        for table, found in seconds.items()
    ]
    header = ["Seconds", "Fit", "Spark's shuffle", "Ratio", "evaluate", "Spark's scan", "Ratio"]
    output.publish("loading", output.table(header, lines), {"rows": args.rows, "seconds": seconds})


def _cells(seconds: dict[str, list[float]], ours: str, peer: str) -> list[str]:
    ratio = statistics.median(seconds[ours]) / statistics.median(seconds[peer])
    return [
        output.spread(seconds[ours], ".2f"),
        output.spread(seconds[peer], ".2f"),
        f"{ratio:.2f}",
    ]


if __name__ == "__main__":
    main()
