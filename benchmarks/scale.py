"""Time and memory as a table grows tenfold, and a shard larger than its worker may allocate."""

import argparse
import math
import resource
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from benchmarks import WORKERS, memory, output, tables
from benchmarks.contenders.ours import Recorder
from benchmarks.memory import MIB
from benchmarks.session import local_session

WIDTH = 128
CAPPED_WIDTH = 4096  # wide rows fill a large shard in few training steps
# What a capped worker may allocate beyond a small fit: four of Spark's largest Arrow batches.
HEADROOM = 256 * MIB


@dataclass(frozen=True, kw_only=True)
class Size:
    """What was measured on a table of one size."""

    rows: int
    epoch_seconds: float
    load_seconds: float
    count_seconds: float
    worker_memory: int
    driver_memory: int


class ReportCap(st.TrainingListener):
    """Proves that the process which trains is one that was capped."""

    def on_epoch_start(self, step: Any) -> None:
        step.emit(resource.getrlimit(resource.RLIMIT_DATA)[0])


def stored_table(spark: SparkSession, rows: int) -> DataFrame:
    """Random floats, which no shuffle can compress, in Parquet."""

    def build() -> dict[str, pa.Table]:
        values = np.random.default_rng(0).standard_normal((rows, WIDTH), dtype=np.float32)
        arrays = pa.FixedSizeListArray.from_arrays(values.ravel(), WIDTH)
        return {"train": pa.table({"x": arrays, "y": values[:, :8].sum(axis=1)})}

    return spark.read.parquet(str(tables.cached(f"random-{rows}", build) / "train"))


def generated_table(spark: SparkSession, rows: int) -> DataFrame:
    value = (F.col("id") % 100 / 100).cast("float")
    return spark.range(rows).select(
        F.array_repeat(value, CAPPED_WIDTH).alias("x"), value.alias("y")
    )


def fit(table: DataFrame, width: int, epochs: int, workers: int, *listeners: Any) -> Any:
    config = st.TrainingConfig(
        optimizer=partial(torch.optim.Adam, lr=1e-4),
        loss=nn.MSELoss(),
        features="x",
        labels="y",
        batch_size=256,
    )
    trainer = st.EarlyStoppingTrainer(
        nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1)),
        config,
        st.EarlyStoppingConfig([st.MaxEpochs(epochs)]),
        cluster=st.Cluster(workers=workers, engine="resident", device="cpu"),
        listeners=list(listeners),
    )
    return trainer.fit(table)


def count_seconds(table: DataFrame) -> float:
    """The least that loading can cost: shuffle the rows, hand them to Python and count them."""

    def count(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.RecordBatch.from_pydict({"rows": [sum(batch.num_rows for batch in batches)]})

    started = time.monotonic()
    # By a key, because a round-robin repartition sorts the rows first and would be slower.
    shuffled = table.repartition(WORKERS, F.monotonically_increasing_id())
    shuffled.mapInArrow(count, "rows long").collect()
    return time.monotonic() - started


def measure(table: DataFrame, repeats: int) -> Size:
    epochs, loads, counts, peaks = [], [], [], []
    for _ in range(repeats):
        recorder, started = Recorder(), time.monotonic()
        with memory.watch("RssAnon", interval=0.1) as peak:
            history = fit(table, WIDTH, 3, WORKERS, recorder).history
        ends = [progress.elapsed for progress in history if progress.epoch_done]
        epochs += [after - before for before, after in pairwise(ends)]
        loads.append(recorder.ready - started)
        peaks.append(peak)
        counts.append(count_seconds(table))
    return Size(
        rows=recorder.run.rows,
        epoch_seconds=statistics.median(epochs),
        load_seconds=statistics.median(loads),
        count_seconds=statistics.median(counts),
        worker_memory=max(peak["worker"] for peak in peaks),
        driver_memory=max(peak["driver"] for peak in peaks),
    )


def train_under_cap(spark: SparkSession, times: float) -> dict[str, float]:
    """Cap the Python workers' private memory, then give one a shard ``times`` the cap.

    RLIMIT_DATA counts the heap and private mappings, but not the page cache behind a mapped file.
    """
    fit(generated_table(spark, 2048), CAPPED_WIDTH, 1, WORKERS)
    # The daemon that forks the workers is among these, so a new worker inherits the cap.
    workers = [pid for role, pid in memory.family() if role == "worker"]
    cap = max(memory.read(pid, "VmData") for pid in workers) + HEADROOM
    for pid in workers:
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))
    row_bytes = 4 * (CAPPED_WIDTH + 1)
    rows = math.ceil(times * cap / row_bytes)

    class CheckCap(st.EarlyStoppingListener):
        def on_round(self, progress: st.Progress) -> None:
            reported.extend(progress.records)

    reported: list[Any] = []
    started = time.monotonic()
    with memory.watch("RssAnon") as peak:
        result = fit(generated_table(spark, rows), CAPPED_WIDTH, 1, 1, ReportCap(), CheckCap())
    seconds = time.monotonic() - started
    if reported != [cap] or result.history[-1].examples != rows:
        raise SystemExit(f"The fit did not cover {rows} rows under the cap: {reported}")
    return {"cap": cap, "shard": rows * row_bytes, "seconds": seconds, "peak": peak["worker"]}


def render(small: Size, large: Size, capped: dict[str, float]) -> str:
    def compare(title: str, field: str, form: str, unit: int = 1) -> list[str]:
        before, after = getattr(small, field) / unit, getattr(large, field) / unit
        return [title, format(before, form), format(after, form), f"{after / before:.2f}"]

    rates = [f"{size.count_seconds / size.load_seconds:.0%}" for size in (small, large)]
    rows = [
        compare("Seconds an epoch", "epoch_seconds", ".2f"),
        compare("A worker's anonymous memory, peak MiB", "worker_memory", ",.0f", MIB),
        compare("The driver's anonymous memory (Python), peak MiB", "driver_memory", ",.0f", MIB),
        compare("Seconds from fit() to on_start", "load_seconds", ".2f"),
        compare("Seconds for a counting mapInArrow pass", "count_seconds", ".2f"),
        ["Loading rate over the counting pass's", *rates, "-"],
    ]
    header = [f"Rows of {WIDTH} floats", f"{small.rows:,} rows", f"{large.rows:,} rows", "Growth"]
    cap, shard, peak = (capped[key] / MIB for key in ("cap", "shard", "peak"))
    return (
        f"{output.table(header, rows)}\nOne worker with RLIMIT_DATA at {cap:,.0f} MiB loaded and "
        f"trained on a shard of {shard:,.0f} MiB ({shard / cap:.1f} times the cap) in "
        f"{capped['seconds']:.0f} s. Its anonymous memory peaked at {peak:,.0f} MiB.\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=150_000, help="rows of the smaller table")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shard-times", type=float, default=3, help="the shard over the cap")
    args = parser.parse_args()
    with local_session() as spark:
        small, large = stored_table(spark, args.rows), stored_table(spark, 10 * args.rows)
        measure(small, repeats=1)  # warms the workers and the JVM
        sizes = measure(small, args.repeats), measure(large, args.repeats)
        capped = train_under_cap(spark, args.shard_times)
    figures = {"sizes": [asdict(size) for size in sizes], "capped": capped}
    output.publish("scale", render(*sizes, capped), figures)


if __name__ == "__main__":
    main()
