"""One chart of every workload's time beside its peers', from the benchmarks' stored figures."""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import OUTPUT
from benchmarks.report import by_contender

Times = dict[str, list[float]]

OURS = "sparktrain"
DDP = "TorchDistributor, DDP"
DENSE = {
    "mlp": "MLP on Fashion-MNIST",
    "cnn": "CNN on Fashion-MNIST",
    "flights": "Small embeddings on flights",
    "wide": "MLP of 10M parameters",
}


def stored(name: str) -> Any:
    path = OUTPUT / f"{name}.json"
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run: make bench-all")
    return json.loads(path.read_text())


def seconds(runs: list[Any], key: str = "seconds") -> list[float]:
    return [run[key] for run in runs]


def workloads() -> Iterator[tuple[str, Times]]:
    speed = stored("speed")
    names = {OURS: "later", DDP: "ddp", "One process, no Spark": "single"}
    for workload in speed["workloads"]:
        runs = by_contender(speed["trials"], workload)
        yield DENSE[workload], {title: seconds(runs[name]) for title, name in names.items()}

    runs = stored("embeddings")["runs"]
    yield "Clicks, 2M sparse embeddings", {OURS: seconds(runs[OURS]), DDP: seconds(runs["DDP"])}

    runs = stored("language_model")["seconds"]
    names = {OURS: OURS, "TorchDistributor, Trainer": "Trainer"}
    yield "LoRA on uneven texts", {title: seconds(runs, name) for title, name in names.items()}

    searches = stored("tuning")["searches"]
    yield "A grid of 18", {OURS if n == "tune" else n: seconds(s) for n, s in searches.items()}

    tables = [table for table in stored("tabular").values() if isinstance(table, dict)]
    tables = [table for table in tables if "peer" in table]
    names = {OURS: "seconds", "xgboost.spark": "peer"}
    totals = {title: [sum(seconds(tables, key))] for title, key in names.items()}
    yield f"{len(tables)} raw tables, in all", totals


def bars(axes: Axes, title: str, times: Times) -> None:
    for row, (name, runs) in enumerate(times.items()):
        middle = statistics.median(runs)
        axes.barh(name, middle, color="tab:blue" if name == OURS else "silver")
        axes.hlines(row, min(runs), max(runs), color="black", linewidth=1)
        axes.text(max(runs), row, f"  {middle:.1f} s", va="center")
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.2), ylim=(2.5, -0.5), xticks=[])
    axes.set_title(title, loc="left")
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=OUTPUT / "workloads.png")
    path = parser.parse_args().output
    found = list(workloads())
    figure = Figure(figsize=(11, 0.8 * len(found)), layout="constrained")
    for place, (title, times) in enumerate(found, start=1):
        bars(figure.add_subplot((len(found) + 1) // 2, 2, place), title, times)
    figure.supxlabel("Seconds on two cores, in a warm session: median and range. Less is better.")
    figure.savefig(path, dpi=100)
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
