"""A grid of 18 on Fashion-MNIST by `tune`, by plain fits and by TrainValidationSplit."""

import argparse
import logging
import statistics
import sys
import time
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import optuna
import torch
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import ParamGridBuilder, TrainValidationSplit
from pyspark.sql import DataFrame, SparkSession
from torch import nn

import sparktrain as st
from benchmarks import WORKERS, fashion, output, overhead, workloads
from benchmarks.session import local_session
from sparktrain.ml import TorchClassifier

GRID = {"lr": [3e-4, 1e-3, 3e-3], "width": [32, 64, 128], "batch_size": [128, 256]}
EPOCHS = 12
PATIENCE = 3
FIXED_COST_TRIALS = 100
PHASES = {
    "steps": ("data", "compute"),
    "exchange and waiting": ("exchange", "waiting"),
    "scoring": ("scoring",),
}
CLUSTER = st.Cluster(workers=WORKERS, device="cpu")
CONFIG = partial(st.TrainingConfig, loss=nn.CrossEntropyLoss(), features="pixels", labels="label")


class Search(NamedTuple):
    """`loss` is the chosen model's, on the validation rows. `phases` are a worker's seconds."""

    seconds: float
    loss: float
    epochs: int | None = None
    phases: dict[str, float] | None = None
    curves: list[list[float]] | None = None


def trainer(lr: float, width: int, batch_size: int) -> st.EarlyStoppingTrainer:
    torch.manual_seed(0)
    return st.EarlyStoppingTrainer(
        workloads.dense(fashion.PIXELS, width, width, 10),
        CONFIG(optimizer=partial(torch.optim.Adam, lr=lr), batch_size=batch_size),
        st.EarlyStoppingConfig([st.MaxEpochs(EPOCHS), st.Patience(PATIENCE)]),
        cluster=CLUSTER,
    )


def summary(started: float, results: list[st.EarlyStoppingResult]) -> Search:
    seconds = time.monotonic() - started
    rounds = [progress.timings for result in results for progress in result.history]
    phases = {name: sum(t[p] for t in rounds for p in parts) for name, parts in PHASES.items()}
    phases["loading"] = sum(result.loading_seconds for result in results)
    phases["starts and snapshots"] = seconds - sum(phases.values())
    curves = [[score.value for score in result.scores] for result in results]
    return Search(seconds, min(map(min, curves)), sum(map(len, curves)), phases, curves)


def plain_fits(train: DataFrame, validation: DataFrame) -> Search:
    started = time.monotonic()
    points = product(*GRID.values())
    return summary(started, [trainer(*point).fit(train, validation) for point in points])


def tuned(train: DataFrame, validation: DataFrame, order: int) -> Search:
    def trainer_for(trial: optuna.Trial) -> st.EarlyStoppingTrainer:
        trainers.append(trainer(*(trial.suggest_categorical(*axis) for axis in GRID.items())))
        return trainers[-1]

    trainers: list[st.EarlyStoppingTrainer] = []
    started = time.monotonic()
    sampler = optuna.samplers.GridSampler(GRID, seed=order)
    found = st.tune(trainer_for, train, validation, trials=18, sampler=sampler)
    search = summary(started, [each.result for each in trainers])
    return search._replace(loss=found.best_result.best_score)


def train_validation_split(train: DataFrame, validation: DataFrame) -> Search:
    """It holds out rows of its own to choose by, and fits its choice again."""
    stage = TorchClassifier(
        featuresCol="pixels",
        validationIndicatorCol="held",
        maxEpochs=EPOCHS,
        patience=PATIENCE,
        cluster=CLUSTER,
    )
    grid = (
        ParamGridBuilder()
        .addGrid(stage.learningRate, GRID["lr"])
        .addGrid(stage.hiddenLayers, [[width] * 2 for width in GRID["width"]])
        .addGrid(stage.batchSize, GRID["batch_size"])
    )
    search = TrainValidationSplit(
        estimator=stage,
        estimatorParamMaps=grid.build(),
        evaluator=MulticlassClassificationEvaluator(metricName="logLoss"),
        trainRatio=0.9,
        seed=0,
    )
    rows = train.selectExpr("*", "false AS held").union(validation.selectExpr("*", "true"))
    started = time.monotonic()
    model = search.fit(rows).bestModel
    return Search(time.monotonic() - started, model.bestScore)


def trial_seconds(spark: SparkSession) -> list[float]:
    """From each trial's start to the next one's, with 3 parameters and one epoch of 8 steps."""
    starts = []

    def trainer_for(trial: optuna.Trial) -> st.EarlyStoppingTrainer:
        starts.append(time.monotonic())
        trial.suggest_float("unused", 0, 1)
        return overhead.trainer()

    st.tune(trainer_for, overhead.table(spark, overhead.TINY_ROWS), 0.1, trials=FIXED_COST_TRIALS)
    return [after - before for before, after in pairwise(starts[1:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=fashion.TRAIN_ROWS)
    parser.add_argument("--orders", type=int, default=3, help="of the grid, for tune")
    parser.add_argument("--mllib", action="store_true", help="also run TrainValidationSplit")
    arguments = parser.parse_args()
    logging.getLogger("sparktrain").setLevel(logging.WARNING)
    data = fashion.splits(arguments.rows)
    runs: dict[str, list[Search]] = {}
    with local_session() as spark:
        frames = [spark.read.parquet(str(data / split)) for split in ("train", "validation")]
        fixed = trial_seconds(spark)
        cost = (
            f"A trial's fixed cost: {statistics.median(fixed[:20]):.3f} s in the first 20 of "
            f"{FIXED_COST_TRIALS} trials, and {statistics.median(fixed[-20:]):.3f} s in the last."
        )
        print(cost, file=sys.stderr)
        # The JVM is warm from here on, and still favours the later contenders.
        contenders: list[tuple[str, Any]] = [
            *(("tune", partial(tuned, order=order)) for order in range(arguments.orders)),
            ("18 plain fits", plain_fits),
            *[("TrainValidationSplit", train_validation_split)] * arguments.mllib,
        ]
        for name, search in contenders:
            runs.setdefault(name, []).append(search(*frames))
            print(name, runs[name][-1][:4], file=sys.stderr)
    forms = {"seconds": ".1f", "loss": ".4f", "epochs": ".0f"}
    rows = [
        (name, *(output.spread([getattr(s, key) for s in found], f) for key, f in forms.items()))
        for name, found in runs.items()
    ]
    markdown = output.table(["Search", "Seconds", "Best validation loss", "Epochs"], rows)
    profiled = {name: found for name, found in runs.items() if found[0].phases}
    phases = [
        (phase, *(output.spread([s.phases[phase] for s in f], ".1f") for f in profiled.values()))
        for phase in runs["tune"][0].phases
    ]
    markdown += "\n" + output.table(["Seconds of", *profiled], phases) + f"\n{cost}\n"
    searches = {name: [search._asdict() for search in found] for name, found in runs.items()}
    output.publish("tuning", markdown, {"searches": searches, "trial_seconds": fixed})


if __name__ == "__main__":
    main()
