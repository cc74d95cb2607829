"""Whole spark-submit processes, ours and the peer's, and the processor time of a tiny first fit."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pyspark

from benchmarks import WORKERS, output, processes
from benchmarks.contenders import TIMEOUT
from benchmarks.session import environment, local_session

TITLES = {
    "nothing": "A session that only starts and stops",
    "sparktrain": "sparktrain, the MLP",
    "ddp": "TorchDistributor + DDP, the MLP",
    "stored": "sparktrain, 128 stored rows",
    "computed": "sparktrain, 128 computed rows",
}
TINY_ROWS = 128


def processor_seconds() -> float:
    """Of this process, the JVM that started it, and all their descendants."""
    jvm = psutil.Process().parent()
    return sum(sum(process.cpu_times()[:4]) for process in [jvm, *jvm.children(recursive=True)])


def job(name: str, report: Path) -> None:
    """Each job imports only what it needs, as its user's script would."""
    with local_session() as spark:
        fit = _prepared(name, spark, report.with_suffix(".parquet"))
        before, began = processor_seconds(), time.monotonic()
        fit()
        figures = {"fit": time.monotonic() - began, "processor": processor_seconds() - before}
    report.write_text(json.dumps(figures))


def _prepared(name, spark, scratch):
    if name == "nothing":
        return lambda: None
    if name in ("sparktrain", "ddp"):
        from benchmarks import workloads

        if name == "ddp":
            from benchmarks.contenders import distributor

            return partial(distributor.fit, workloads.build("mlp"))
        from benchmarks.contenders import ours

        return partial(ours.fit, spark, workloads.build("mlp"))
    import pyarrow as pa
    import pyarrow.parquet as pq

    from benchmarks import overhead

    if name == "computed":
        rows = overhead.table(spark, TINY_ROWS)
    else:
        values = [row / TINY_ROWS for row in range(TINY_ROWS)]
        pq.write_table(pa.table(dict.fromkeys("aby", values)), scratch)
        rows = spark.read.parquet(str(scratch))
    return lambda: overhead.trainer().fit(rows)


def submitted(name: str) -> dict[str, float]:
    home = Path(pyspark.__file__).parent
    variables = environment("127.0.0.1") | {"SPARK_HOME": str(home)}
    options = ["--master", f"local[{WORKERS}]", "--driver-memory", "3g"]
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [
            str(home / "bin" / "spark-submit"),
            *options,
            __file__,
            "--job",
            name,
            str(report),
        ]
        began = time.monotonic()
        with processes.running(command, variables) as process:
            if process.wait(TIMEOUT):
                raise SystemExit(f"The job {name!r} failed; its error is above.")
        return {"process": time.monotonic() - began, **json.loads(report.read_text())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=TITLES, default=[*TITLES])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    processes.exit_on_sigterm()
    from benchmarks import workloads

    workloads.build("mlp")  # Writes the table, before a clock runs.
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in args.jobs}
    for _ in range(args.repeats):
        for name in args.jobs:
            runs[name].append(submitted(name))
    kinds = ("process", "fit", "processor")
    rows = [
        (TITLES[name], *(output.spread([run[kind] for run in found], ".1f") for kind in kinds))
        for name, found in runs.items()
    ]
    header = ["Seconds", "The whole process", "Its fit", "Processor time of the fit"]
    markdown = output.table(header, rows)
    if {"sparktrain", "ddp"} <= runs.keys():
        ours, peer = (
            statistics.median(r["process"] for r in runs[n]) for n in ("sparktrain", "ddp")
        )
        markdown += f"\nThe whole process ends {peer / ours:.2f} times sooner than the peer's.\n"
    output.publish("submit", markdown, {"seconds": runs})


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        job(sys.argv[2], Path(sys.argv[3]))
    else:
        main()
