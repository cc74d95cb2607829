"""SparkTorch in its synchronous mode. Install it with: pip install --no-deps sparktorch dill

Its own validation scores every held-out row at every step, which would slow it many times over,
so it trains without and is validated once, at the end.
"""

import math
import time

import torch
from pyspark.sql import SparkSession

from benchmarks import WORKERS, scoring, tables
from benchmarks.contenders import TIMEOUT
from benchmarks.contenders.mllib import vectors
from benchmarks.processes import deadline
from benchmarks.task import Epoch, Fit, Task


def fit(spark: SparkSession, task: Task) -> Fit:
    import dill
    from sparktorch import SparkTorch, serialize_torch_obj

    # Otherwise dill copies the whole Adam class, and fails on its annotations with torch 2.13.
    dill.settings["byref"] = True
    rows = tables.count_rows(task.data / "train")
    steps = task.epochs * math.ceil(rows / (WORKERS * task.batch_size))
    estimator = SparkTorch(
        inputCol="features",
        labelCol="label",
        torchObj=serialize_torch_obj(
            task.model, task.loss, torch.optim.Adam, lr=task.learning_rate, fused=True
        ),
        iters=steps,
        miniBatch=task.batch_size,
    )
    train = vectors(spark, task, "train")
    if train.rdd.getNumPartitions() != WORKERS:
        train = train.repartition(WORKERS)
    started = time.monotonic()
    with deadline(TIMEOUT):
        model = estimator.fit(train).getPytorchModel()
    score = scoring.score(model, *tables.read(task, "validation"), task.metric)
    seconds = time.monotonic() - started
    return Fit(
        seconds=seconds,
        epochs=[Epoch(seconds, task.epochs * rows, score)],
        weights=model.state_dict(),
        bytes_exchanged=steps * sum(parameter.nbytes for parameter in model.parameters()),
    )
