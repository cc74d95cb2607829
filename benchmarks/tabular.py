"""The tabular estimators beside boosted trees on real tables: test loss, time, and latency."""

import argparse
import logging
import statistics
import tempfile
import time
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyspark.ml import Pipeline
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from xgboost.spark import SparkXGBClassifier, SparkXGBRegressor

import sparktrain as st
from benchmarks import OUTPUT, WORKERS, output
from benchmarks.raw_tables import CHOOSING, EARLY_STOPPING, HELD_APART, TIMED, RawTable
from benchmarks.session import local_session
from benchmarks.simulated import EncodedTable
from sparktrain.ml import TabularClassifier, TabularRegressor
from sparktrain.tabular.learning.settings import Settings

HELD = "held_out"
EXPORTS = OUTPUT / "data" / "exports"
REQUESTS = 500
HEADER = ["Table", "Rows", "XGBoost", "CatBoost", "sparktrain", "Against CatBoost"]
HEADER += ["Seconds", "xgboost.spark", "One row, ms"]


def without_spark(table: RawTable, workers: int) -> dict[str, float]:
    splits = table.splits()
    settings = Settings(objective="log_loss" if table.has_classes else "squared_error")
    outcome = EncodedTable(splits, table.request(splits)).fit(settings, workers)
    predicted = outcome.predicted["probability" if table.has_classes else "prediction"]
    return {
        "ours": table.loss(splits[2][table.label], predicted),
        "epochs": outcome.result.total_epochs,
        "processor_seconds": outcome.seconds,
    }


def stored(spark: SparkSession, splits: list[pd.DataFrame], path: str) -> DataFrame:
    rows = pd.concat([splits[0].assign(**{HELD: False}), splits[1].assign(**{HELD: True})])
    rows.to_parquet(path, index=False, coerce_timestamps="us")
    return spark.read.parquet(path)


def ours(table: RawTable, frame: DataFrame, test: pd.DataFrame, workers: int) -> dict[str, float]:
    kind = TabularClassifier if table.has_classes else TabularRegressor
    stage = kind(
        labelCol=table.label,
        categoricalCols=table.codes,
        validationIndicatorCol=HELD,
        numWorkers=workers,
    )
    started = time.monotonic()
    model = stage.fit(frame)
    seconds = time.monotonic() - started
    model.export(EXPORTS / table.name, overwrite=True)
    found = st.load_exported(EXPORTS / table.name).predict(test)
    predicted = np.stack(found.probability) if table.has_classes else found.prediction
    return {
        "ours": table.loss(test[table.label], predicted),
        "seconds": seconds,
        "epochs": model.result.total_epochs,
        "training_seconds": model.history[-1].elapsed - model.result.loading_seconds,
    }


def latency(table: RawTable) -> dict[str, float]:
    """Milliseconds for `predict` on a frame of one row."""
    served = st.load_exported(EXPORTS / table.name)
    test = table.splits()[2]
    times = []
    for request in (test[index : index + 1].copy() for index in range(REQUESTS)):
        started = time.perf_counter()
        served.predict(request)
        times.append(1000 * (time.perf_counter() - started))
    return {"latency": statistics.median(times), "latency_p99": float(np.quantile(times, 0.99))}


def xgboost_on_spark(table: RawTable, frame: DataFrame) -> float:
    """Seconds from the DataFrame to a model, at the same defaults, with the indexer it needs."""
    frame = frame.toDF(*(name.replace(".", "_") for name in frame.columns))
    types = {name: kind for name, kind in frame.dtypes if name not in (table.label, HELD)}
    texts = [name for name, kind in types.items() if kind == "string" or name in table.codes]
    numbers = [name for name in types if name not in texts]
    indices = [f"{name}_index" for name in texts]
    kind = SparkXGBClassifier if table.has_classes else SparkXGBRegressor
    indexer = StringIndexer(inputCols=texts, outputCols=indices, handleInvalid="keep")
    stages = [
        VectorAssembler(inputCols=numbers + indices, outputCol="features", handleInvalid="keep"),
        kind(
            label_col=table.label,
            validation_indicator_col=HELD,
            num_workers=WORKERS,
            feature_types=["q"] * len(numbers) + ["c"] * len(texts),
            verbose=False,
            **EARLY_STOPPING,
        ),
    ]
    started = time.monotonic()
    frame = frame.withColumns({name: F.col(name).cast("double") for name in numbers})
    Pipeline(stages=[indexer, *stages] if texts else stages).fit(frame)
    return time.monotonic() - started


def on_spark(tables: list[RawTable], workers: int, with_peer: bool) -> dict[str, dict[str, float]]:
    spark = local_session()
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for index, table in enumerate([tables[0], *tables]):
            splits = table.splits()
            # The first turn, on a few rows, warms the JVM and the Python workers for both.
            splits = splits if index else [rows[:400] for rows in splits]
            frame = stored(spark, splits, f"{folder}/{index}.parquet")
            figures[table.name] = ours(table, frame, splits[2], workers)
            if with_peer:
                figures[table.name]["peer"] = xgboost_on_spark(table, frame)
            print(table.name, figures[table.name], flush=True)
    spark.stop()
    return {table.name: figures[table.name] | latency(table) for table in tables}


def line(name: str, found: dict[str, Any]) -> list[str]:
    losses = (f"{found[key]:#.4g}".rstrip(".") for key in ("xgboost", "catboost", "ours"))
    change = f"{found['ours'] / found['catboost'] - 1:+.1%}"
    times = (output.spread([found.get(key)], ".1f") for key in ("seconds", "peer", "latency"))
    return [name, f"{found['rows']:,}", *losses, change, *times]


def main() -> None:
    known = {table.name: table for table in CHOOSING + HELD_APART}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=known)
    parser.add_argument("--workers", type=int, default=WORKERS, help="sparktrain's")
    parser.add_argument("--no-spark-peer", action="store_true", help="leave xgboost.spark out")
    parser.add_argument("--no-spark", action="store_true", help="losses only, on the held-apart")
    arguments = parser.parse_args()
    for name in ("sparktrain", "XGBoost-PySpark"):
        logging.getLogger(name).setLevel(logging.WARNING)
    tables = [known[name] for name in arguments.tables or ()]
    tables = tables or (HELD_APART if arguments.no_spark else TIMED)
    figures: dict[str, dict[str, Any]] = {}
    if arguments.no_spark:
        torch.set_num_threads(1)
        for table in tables:
            figures[table.name] = without_spark(table, arguments.workers)
            print(table.name, figures[table.name], flush=True)
    else:
        figures = on_spark(tables, arguments.workers, not arguments.no_spark_peer)
    for table in tables:
        figures[table.name] |= table.peer_losses() | {"rows": len(table.rows())}
    report = ""
    for title, group in (("Defaults were chosen on", CHOOSING), ("Held apart", HELD_APART)):
        if lines := [line(table.name, figures[table.name]) for table in group if table in tables]:
            report += f"{title}:\n\n{output.table(HEADER, lines)}\n"
    output.publish("tabular-losses" if arguments.no_spark else "tabular", report, figures)


if __name__ == "__main__":
    main()
