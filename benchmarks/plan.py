"""Which contenders run on which workload, and in what order."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

OURS = {
    "first": "sparktrain, first fit of a session",
    "later": "sparktrain, later fit",
    "gradients": "sparktrain, gradient averaging",
    "bf16": "sparktrain, bf16 exchange",
    "jobs": "sparktrain, jobs engine",
}
PEERS = {
    "limit": "Bare local steps (the limit)",
    "single": "One PyTorch process",
    "ddp": "TorchDistributor + DDP",
    "mllib": "MLlib perceptron",
    "sparktorch": "SparkTorch",
}
TITLES = OURS | PEERS

DEFAULT = ["first", "later", "limit", "single", "ddp"]
# The variants and the older peers tell little more on the other models, and take minutes.
ON_EVERY_WORKLOAD = ["later", "limit", "single", "ddp"]
CAN_ONLY_RUN = {"mllib": ("mlp", "wide"), "sparktorch": ("mlp", "cnn", "wide")}


class Entry(NamedTuple):
    workload: str
    contender: str


@dataclass(frozen=True, kw_only=True)
class Options:
    """Sizes that the command line overrides; None keeps each workload's own."""

    rows: int | None
    epochs: int | None
    mllib_iterations: int | None


def sessions(workloads: Sequence[str], contenders: Sequence[str]) -> list[list[Entry]]:
    """One repeat's work, as a list of entries for each fresh Spark session."""
    entries = [Entry(w, name) for w in workloads for name in _contenders(w, contenders)]
    # Spark ends Python workers that idle for a minute, so no peer runs between two of our fits.
    entries.sort(key=lambda entry: (entry.contender != "first", entry.contender in PEERS))
    firsts = sum(entry.contender == "first" for entry in entries)
    alone = max(firsts - 1, 0)
    return [[entry] for entry in entries[:alone]] + [entries[alone:]]


def _contenders(workload: str, asked: Sequence[str]) -> list[str]:
    names = set(asked)
    if "all" in names:
        names.update(TITLES if workload == "mlp" else ON_EVERY_WORKLOAD)
        if importlib.util.find_spec("sparktorch") is None and "sparktorch" not in asked:
            names.discard("sparktorch")
    if names & {"limit", "bf16"}:
        names.add("later")  # they take the number of local steps that it chose
    return [n for n in TITLES if n in names and workload in CAN_ONLY_RUN.get(n, [workload])]
