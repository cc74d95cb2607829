"""Whether a fit's processor time grows only as fast as its tensors and its rounds. Needs no JVM."""

import logging
import tempfile
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import sparktrain as st
from benchmarks import WORKERS, output
from sparktrain.driver.simulation import simulate

BATCH_SIZE = 8
GROWTH = 10
# Ten times the work may take this many times as long, for noise and for the processor's caches.
MOST_GROWTH = 13
CONFIG = st.TrainingConfig(
    optimizer=torch.optim.Adam, loss=nn.MSELoss(), features=["x"], labels="y", batch_size=BATCH_SIZE
)


def fit_seconds(model: nn.Module, rounds: int, rounds_an_epoch: int) -> float:
    """Each round has a score, a listener and `Patience`, and each epoch a checkpoint."""
    values = np.random.default_rng(0).normal(size=(2, rounds_an_epoch * WORKERS * BATCH_SIZE))
    stopping = st.EarlyStoppingConfig([st.MaxRounds(rounds), st.Patience(rounds)], every_rounds=1)
    with tempfile.TemporaryDirectory() as directory:
        started = time.process_time()
        simulate(
            *(model, CONFIG, stopping, pa.table(list(values), names=["x", "y"])),
            workers=WORKERS,
            strategy=st.UpdatesStrategy.parameter_averaging(1),
            listeners=[st.ScoreListener()],
            checkpoint_dir=directory,
        )
        return time.process_time() - started


def with_tensors(count: int) -> float:
    return fit_seconds(nn.Sequential(*(nn.Linear(1, 1) for _ in range(count // 2))), 1, 1)


def with_rounds(count: int) -> float:
    return fit_seconds(nn.Linear(1, 1), count, 100)


def check() -> tuple[str, dict[str, list[float]]]:
    cases: dict[str, tuple[Callable[[int], float], int]] = {
        "parameter tensors": (with_tensors, 400),
        "rounds": (with_rounds, 1_000),
    }
    logging.getLogger("sparktrain").setLevel(logging.ERROR)
    with_rounds(2)  # A process's first fit pays for imports.
    seconds = {name: [fit(few), fit(GROWTH * few)] for name, (fit, few) in cases.items()}
    rows = [
        [
            f"{cases[name][1]:,} {name}",
            *(f"{value:.1f}" for value in (few, many, many / few)),
            "yes" if many / few <= MOST_GROWTH else "NO",
        ]
        for name, (few, many) in seconds.items()
    ]
    header = ["Simulated fit", "Processor, s", f"With {GROWTH} times as many", "Ratio", "Linear"]
    return output.table(header, rows), seconds
