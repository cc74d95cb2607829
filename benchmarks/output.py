"""Markdown for the terminal and JSON for the record, shared by all the benchmarks."""

import json
import os
import platform
import statistics
import sys
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks import OUTPUT


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def spread(values: Sequence[float | None], form: str, unit: float = 1) -> str:
    """The median, with the least and the greatest where they differ from it."""
    known = sorted(value / unit for value in values if value is not None)
    if not known:
        return "-"
    middle, least, most = (format(x, form) for x in (statistics.median(known), known[0], known[-1]))
    text = middle if least == most else f"{middle} ({least} to {most})"
    return text if len(known) == len(values) else f"{text}, in {len(known)} of {len(values)} runs"


def machine() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "cpu": next(names, platform.machine()),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "python": platform.python_version(),
        "torch": version("torch"),
        "pyspark": version("pyspark"),
    }


def publish(name: str, markdown: str, figures: dict[str, Any]) -> None:
    """Print the report, and store the figures with the command and machine that gave them."""
    where = machine()
    print(markdown)
    print(", ".join(f"{key} {value}" for key, value in where.items()))
    path = OUTPUT / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    command = " ".join([f"python -m benchmarks.{name}", *sys.argv[1:]])
    path.write_text(json.dumps({"command": command, "machine": where, **figures}, indent=1))
    print(f"Wrote {path}", file=sys.stderr)
