"""Large embedding tables: time beside DDP, and a round as the table grows."""

import argparse
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from pyspark.ml.torch.distributor import TorchDistributor
from pyspark.sql import SparkSession

import sparktrain as st
from benchmarks import WORKERS, clicks, output, processes, tables
from benchmarks.clicks import ClickModel, Log, loss_on, made_up
from benchmarks.contenders import TIMEOUT
from benchmarks.session import local_session

IDS = 2_000_000
ROWS = 2_000_000
BATCH_SIZE = 512

Figures = dict[str, float]


def config(batch_size: int, seed: int) -> st.TrainingConfig:
    return st.TrainingConfig(
        optimizer=partial(torch.optim.Adagrad, lr=clicks.LEARNING_RATE),
        loss=torch.nn.BCEWithLogitsLoss(),
        features="ids",
        labels="clicked",
        batch_size=batch_size,
        seed=seed,
    )


def click_log() -> Path:
    sizes = {"train": ROWS, "test": 200_000}
    return tables.cached(
        "clicks",
        lambda: {
            split: made_up(rows, IDS, seed).table()
            for seed, (split, rows) in enumerate(sizes.items())
        },
    )


def ours(
    spark: SparkSession, data: Path, table_rows: int, seed: int, transport: str = "tls"
) -> Figures:
    model = ClickModel(table_rows, seed)
    started = time.monotonic()
    trainer = st.EarlyStoppingTrainer(
        model,
        config(BATCH_SIZE, seed),
        st.EarlyStoppingConfig([st.MaxEpochs(1)]),
        cluster=st.Cluster(workers=WORKERS, engine="resident", device="cpu", transport=transport),
        progress=False,
    )
    result = trainer.fit(spark.read.parquet(str(data / "train")))
    trained = result.best_model
    seconds = time.monotonic() - started
    ends = [progress.elapsed for progress in result.history[:-1]]
    rounds = [end - before for before, end in pairwise(ends)]
    return {
        "seconds": seconds,
        "training": statistics.fmean(rounds) * len(result.history),
        "round": statistics.median(rounds),
        "bytes": result.bytes_exchanged,
        "loss": loss_on(trained, Log.read(data / "test")),
    }


def ddp(data: Path, seed: int, tries: int = 3) -> Figures:
    """A rank with sparse gradients has been seen to crash. Only the try that ends is timed."""
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=True, use_gpu=False)
    started = time.monotonic()
    try:
        with processes.deadline(TIMEOUT):
            began, ended, loss = distributor.run(clicks.ddp_rank, data, IDS, BATCH_SIZE, seed)
    except RuntimeError as error:
        if tries == 1:
            raise
        print(f"DDP failed, and runs again: {error}", file=sys.stderr, flush=True)
        return ddp(data, seed, tries - 1)
    return {"seconds": ended - started, "training": ended - began, "loss": loss}


def speed(repeats: int, growth: int) -> tuple[str, Any]:
    data = click_log()
    with local_session() as spark:
        runs: dict[str, list[Figures]] = {"sparktrain, first fit": [ours(spark, data, IDS, 0)]}
        contenders = [
            ("DDP", partial(ddp, data)),
            ("sparktrain", partial(ours, spark, data, IDS)),
            ("sparktrain, in clear", partial(ours, spark, data, IDS, transport="gloo")),
        ]
        for seed in range(repeats):
            for name, contender in contenders[:: -1 if seed % 2 else 1]:
                runs.setdefault(name, []).append(contender(seed))
                print(name, runs[name][-1], file=sys.stderr, flush=True)
        if growth > 1:
            runs[f"sparktrain, table times {growth}"] = [ours(spark, data, growth * IDS, 0)]
    columns = {
        "Fit, s": ("seconds", ".1f", 1),
        "Training alone, s": ("training", ".1f", 1),
        "A round, ms": ("round", ".0f", 1e-3),
        "Traffic, GiB": ("bytes", ".2f", 2**30),
        "Test loss": ("loss", ".4f", 1),
    }
    rows = [
        [
            name,
            *(output.spread([f.get(key) for f in fits], *form) for key, *form in columns.values()),
        ]
        for name, fits in runs.items()
    ]
    return output.table(["Contender", *columns], rows), runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--growth", type=int, default=10, help="also fit a table so much larger")
    args = parser.parse_args()
    processes.exit_on_sigterm()
    report, runs = speed(args.repeats, args.growth)
    output.publish("embeddings", report, {"runs": runs})


if __name__ == "__main__":
    main()
