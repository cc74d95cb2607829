"""The fixed costs: of a later fit on a tiny or a wide table, and of a round with a tiny model.

It also checks that the cost is linear in parameter tensors and in rounds.
"""

import argparse
import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from benchmarks import WORKERS, linearity, output
from benchmarks.session import local_session

BATCH_SIZE = 8
TINY_ROWS = 128
WIDE_ROWS = 3_000
WIDE_COLUMNS = 2_000
ROUNDS = 2_000
CONFIG = st.TrainingConfig(
    optimizer=partial(torch.optim.SGD, lr=0.01),
    loss=nn.MSELoss(),
    features=["a", "b"],
    labels="y",
    batch_size=BATCH_SIZE,
)


def table(spark: SparkSession, rows: int) -> DataFrame:
    points = spark.range(rows).select(F.rand(1).alias("a"), F.rand(2).alias("b"))
    return points.withColumn("y", F.col("a") - F.col("b"))


def trainer(strategy: st.UpdatesStrategy | None = None) -> st.EarlyStoppingTrainer:
    return st.EarlyStoppingTrainer(
        nn.Linear(2, 1),
        CONFIG,
        st.EarlyStoppingConfig([st.MaxEpochs(1)]),
        strategy=strategy,
        cluster=st.Cluster(workers=WORKERS, engine="resident", device="cpu"),
    )


def fit_seconds(spark: SparkSession) -> float:
    rows = table(spark, TINY_ROWS)
    started = time.monotonic()
    trainer().fit(rows)
    return time.monotonic() - started


def wide_fit_seconds(spark: SparkSession) -> float:
    """One epoch on a Parquet file of scalar columns, with a tenth held out."""
    names = [f"x{index}" for index in range(WIDE_COLUMNS)]
    values = np.random.default_rng(0).normal(size=(WIDE_COLUMNS + 1, WIDE_ROWS))
    config = replace(CONFIG, features=names, batch_size=64)
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)])
    cluster = st.Cluster(workers=WORKERS, engine="resident", device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table(list(values), names=[*names, "y"]), f"{folder}/wide.parquet")
        rows = spark.read.parquet(folder)
        started = time.monotonic()
        model = nn.Linear(WIDE_COLUMNS, 1)
        st.EarlyStoppingTrainer(model, config, stopping, cluster=cluster).fit(rows, 0.1)
        return time.monotonic() - started


def round_seconds(spark: SparkSession) -> float:
    """The mean time of a round of one step, with that step's own arithmetic."""
    rows = table(spark, ROUNDS * WORKERS * BATCH_SIZE)
    history = trainer(st.UpdatesStrategy.parameter_averaging(1)).fit(rows).history
    return statistics.mean(after.elapsed - before.elapsed for before, after in pairwise(history))


def step_seconds() -> float:
    """The same step in a plain loop, to show how much of a round is not overhead."""
    model, loss = nn.Linear(2, 1), nn.MSELoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    inputs, labels = torch.rand(BATCH_SIZE, 2), torch.rand(BATCH_SIZE, 1)
    started = time.monotonic()
    for _ in range(ROUNDS):
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()
    return (time.monotonic() - started) / ROUNDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = range(parser.parse_args().repeats)
    with local_session() as spark:
        first = fit_seconds(spark)
        fits = [fit_seconds(spark) for _ in repeats]
        wide = [wide_fit_seconds(spark) for _ in repeats]
        rounds = [round_seconds(spark) for _ in repeats]
    steps = [step_seconds() for _ in repeats]
    rows = [
        (f"First fit of a session, {TINY_ROWS} rows", output.spread([first], ".2f"), "s"),
        (f"Later fit, {TINY_ROWS} rows", output.spread(fits, ".2f"), "s"),
        (f"Later fit, {WIDE_COLUMNS:,} columns", output.spread(wide, ".2f"), "s"),
        ("A round of one step, 3 parameters", output.spread(rounds, ".2f", 1e-3), "ms"),
        ("That step alone, in a plain loop", output.spread(steps, ".2f", 1e-3), "ms"),
    ]
    markdown = output.table([f"On {WORKERS} workers", "Median (least to greatest)", "Unit"], rows)
    seconds = {
        "first_fit": first,
        "later_fit": fits,
        "wide_fit": wide,
        "round": rounds,
        "plain_step": steps,
    }
    growth, growing = linearity.check()
    output.publish("overhead", f"{markdown}\n{growth}", {"seconds": seconds, "growth": growing})


if __name__ == "__main__":
    main()
