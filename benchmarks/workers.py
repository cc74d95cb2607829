"""Real workers whose steps sleep, as if each had a machine: what is left of an epoch is ours."""

import argparse
import os
import sys
import tempfile
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

import sparktrain as st
from benchmarks import output, processes
from benchmarks.contenders import TIMEOUT
from benchmarks.session import session

STEP_SECONDS = 0.05
STEPS = 64
BATCH_SIZE = 8
# As many as the MLP of `speed` has.
PARAMETERS = 235_146
LEAST_SHARE = 0.85


class Sleeper(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(PARAMETERS))

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            time.sleep(STEP_SECONDS)
        return x * self.weight[0]


class Death(st.TrainingListener):
    """The last worker's process ends once, as the third epoch begins."""

    def __init__(self, worker: int, marker: Path) -> None:
        self._worker = worker
        self._marker = marker

    def on_epoch_start(self, step: st.Step) -> None:
        if (step.epoch, step.worker) == (2, self._worker) and not self._marker.exists():
            self._marker.touch()
            os._exit(1)


def measure(workers: int) -> dict[str, float]:
    config = st.TrainingConfig(
        optimizer=torch.optim.Adam,
        loss=nn.MSELoss(),
        features=["x"],
        labels="y",
        batch_size=BATCH_SIZE,
    )
    cluster = st.Cluster(workers=workers, engine="resident", device="cpu")
    with session(f"local[{workers}]", "127.0.0.1") as spark, tempfile.TemporaryDirectory() as path:

        def table(name: str, steps: int) -> object:
            rows = spark.range(0, workers * steps * BATCH_SIZE, 1, 1)
            rows.selectExpr("sin(id) AS x", "2 * sin(id) AS y").write.parquet(f"{path}/{name}")
            return spark.read.parquet(f"{path}/{name}")

        frames = table("training", STEPS), table("validation", 4)

        def fit(condition: object, *listeners: st.TrainingListener) -> list[st.Progress]:
            stopping = st.EarlyStoppingConfig([condition])
            trainer = st.EarlyStoppingTrainer(
                Sleeper(), config, stopping, cluster=cluster, listeners=listeners, progress=False
            )
            return trainer.fit(*frames).history

        first = fit(st.MaxRounds(1))
        later = fit(st.MaxEpochs(3), Death(workers - 1, Path(path, "died")))
        assert Path(path, "died").exists()
    return figures_of(first, later)


def figures_of(first: list[st.Progress], later: list[st.Progress]) -> dict[str, float]:
    ends = [progress for progress in later if progress.epoch_done]
    # From one score to the next, so with a snapshot and a score.
    healthy, disturbed = (end.elapsed - before.elapsed for before, end in pairwise(ends))
    rounds = later[ends[0].round + 1 : ends[1].round + 1]
    return {
        "share": sum(progress.timings["compute"] for progress in rounds) / healthy,
        "asleep": (ends[1].iteration - ends[0].iteration) * STEP_SECONDS / healthy,
        "rounds": len(rounds),
        "first_start": first[0].elapsed - sum(first[0].timings.values()),
        "later_start": later[0].elapsed - sum(later[0].timings.values()),
        "recovery": disturbed - healthy,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 8, 16])
    processes.exit_on_sigterm()
    found = {}
    for workers in parser.parse_args().workers:
        found[workers] = processes.call(partial(measure, workers), timeout=TIMEOUT)
        print(workers, found[workers], file=sys.stderr, flush=True)
    columns = {
        "Steps, of an epoch": ("share", ".0%"),
        "Their sleep alone": ("asleep", ".0%"),
        "Rounds an epoch": ("rounds", "d"),
        "Start of a first fit, s": ("first_start", ".1f"),
        "Of a later one, s": ("later_start", ".1f"),
        "Recovery, s": ("recovery", ".1f"),
    }
    rows = [
        [str(workers), *(format(figures[key], form) for key, form in columns.values())]
        for workers, figures in found.items()
    ]
    report = output.table(["Workers", *columns], rows)
    if low := [workers for workers, figures in found.items() if figures["share"] < LEAST_SHARE]:
        report += f"\nOn {low} workers, steps are under {LEAST_SHARE:.0%} of an epoch.\n"
    output.publish("workers", report, {"workers": found})


if __name__ == "__main__":
    main()
