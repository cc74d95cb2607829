"""Having an executor call a model's function, so that the driver learns of the model."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from pyspark.sql import SparkSession
from torch import nn

from sparktrain.core.cluster import Cluster
from sparktrain.model.copying.building import Describe
from sparktrain.model.copying.skeleton import held_weights
from sparktrain.spark import session, tasks, warm_up
from sparktrain.spark.broadcast import Broadcast, on_executor, send
from sparktrain.spark.gathering import Reduction, gather_without_input
from sparktrain.worker.failure import WHILE_BUILDING

# Spark limits a job's result, so the size of a larger skeleton must be known before it is fetched.
_MOST_UNANNOUNCED_BYTES = 2**24


@dataclass(frozen=True)
class _Request:
    describe: Describe
    device: str = "cpu"


def on_an_executor(spark: SparkSession, cluster: Cluster | None, describe: Describe) -> nn.Module:
    """The skeleton that `describe` returns there. `cluster` is that of a fit, if any."""
    broadcast = send(spark, _Request(describe), {"the model's function": describe})
    try:
        # The other tasks only unpickle the function, so that all import its libraries at once.
        count = warm_up.likely_workers(spark, cluster.workers) if cluster else 1
        limits = cluster or session.inference_limits(spark)
        answer = _ask(spark, limits, broadcast, _MOST_UNANNOUNCED_BYTES, count)
        return _ask(spark, limits, broadcast, answer, 1) if isinstance(answer, int) else answer
    finally:
        broadcast.release()


def _ask(spark: SparkSession, limits: Cluster, broadcast: Broadcast, size: int, count: int) -> Any:
    task = partial(on_executor, tasks.answer, broadcast, limits.exchange_timeout, _describe, size)
    return gather_without_input(
        spark, count, task, 1, Reduction(_first, size), "build the model", WHILE_BUILDING, limits
    )


def _first(first: Any, _: Any) -> Any:
    return first


def _describe(
    _: tasks.Batches, request: _Request, device: torch.device, most_bytes: int
) -> nn.Module | int | None:
    """From the first task the skeleton, or its size if that is too large."""
    if tasks.context().partitionId():
        return None
    skeleton = request.describe()
    dense = (t for t in held_weights(skeleton).values() if t.layout == torch.strided)
    size = sum(tensor.nbytes for tensor in dense)
    return skeleton if size <= most_bytes else size
