"""Draw a speed run: each contender's time, and its validation score against the clock."""

import argparse
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import OUTPUT
from benchmarks.plan import TITLES
from benchmarks.report import Record, by_contender

Groups = Mapping[str, Sequence[Record]]
COLOURS = {name: colormaps["tab10"](index) for index, name in enumerate(TITLES)}


def draw(results: Record) -> Figure:
    workloads = results["workloads"]
    groups = {name: by_contender(results["trials"], name) for name in workloads}
    heights = [max(2.2, 0.36 * len(contenders)) for contenders in groups.values()]
    figure = Figure(figsize=(11, sum(heights) + 0.4), layout="constrained")
    grid = figure.subplots(len(workloads), 2, squeeze=False, height_ratios=heights)
    for (left, right), (name, about) in zip(grid, workloads.items(), strict=True):
        left.set_title(f"{name}: {about['parameters']:,} parameters", loc="left")
        _times(left, groups[name], about)
        _curves(right, groups[name], about)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _times(axes: Axes, groups: Groups, about: Record) -> None:
    for row, (name, trials) in enumerate(groups.items()):
        seconds = [trial["seconds"] for trial in trials]
        middle = statistics.median(seconds)
        score = statistics.median(trial["test_score"] for trial in trials)
        axes.barh(TITLES[name], middle, color=COLOURS[name])
        axes.hlines(row, min(seconds), max(seconds), color="black", linewidth=1)
        axes.text(max(seconds), row, f"  {middle:.1f} s, {score:.3f}", va="center", size="small")
    axes.invert_yaxis()
    axes.set_xlim(0, axes.get_xlim()[1] * 1.25)
    axes.set_xlabel(f"seconds end to end (median and range), with test {about['metric']}")


def _curves(axes: Axes, groups: Groups, about: Record) -> None:
    for name, trials in groups.items():
        # A peer that is validated only at its end has no curve, and would stretch the axes.
        if len(trials[0]["curve"]) > 1:
            typical = sorted(trials, key=lambda trial: trial["seconds"])[len(trials) // 2]
            axes.plot(*zip(*typical["curve"], strict=True), marker=".", color=COLOURS[name])
    axes.axhline(about["target"], color="grey", linestyle=":")
    axes.set_xlim(left=0)
    axes.set_xlabel("seconds (the median run; the dotted line is the target)")
    axes.set_ylabel(f"validation {about['metric']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, default=OUTPUT / "speed.json")
    parser.add_argument("--output", type=Path, default=OUTPUT / "speed.png")
    args = parser.parse_args()
    if not args.input.exists():
        parser.error(f"{args.input} is missing. Run: python -m benchmarks.speed")
    draw(json.loads(args.input.read_text())).savefig(args.output, dpi=110)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
