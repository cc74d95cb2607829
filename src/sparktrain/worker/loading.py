"""Loading a worker's rows, and trying the first few on the model."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from sparktrain.data.shard import Arrays, Shard, ShardWriter, row_count
from sparktrain.data.summary import ShardSummary
from sparktrain.worker.metrics.scoring import Scores
from sparktrain.worker.objective import Objective
from sparktrain.worker.task import Task

TRIAL_ROWS = 8


def try_rows(task: Task, objective: Objective, shard: Shard) -> None:
    """Run a small batch through the model, the loss and the metrics. Changes nothing."""
    first = range(min(shard.rows, task.config.batch_size, TRIAL_ROWS))
    if first:
        shard.check_batch_size(task.config.batch_size)
        rows = np.array(list(dict.fromkeys([*shard.extreme_label_rows(), *first])))
        pieces = np.array_split(rows, math.ceil(len(rows) / task.config.batch_size))
        Scores({**task.metrics, "loss": "loss"}).observe(objective, map(shard.batch, pieces))


def objective_for(task: Task, device: torch.device) -> Objective:
    return Objective(task.model.to(device), task.config, task.plan, device)


def load_shards(
    task: Task, objective: Objective, pieces: Iterable[tuple[bool, Arrays]]
) -> tuple[Shard, Shard, ShardSummary]:
    """Training rows, validation rows and their summary, from (is validation, columns) pieces."""
    summary = ShardSummary()
    writers = [ShardWriter(task.plan, summary.shapes) for _ in range(2)]
    tried = False
    for is_validation, arrays in pieces:
        if rows := row_count(arrays):
            decoded = writers[is_validation].append(arrays)
            (summary.validation if is_validation else summary.training).observe(rows, decoded)
            if not tried:
                try_rows(task, objective, Shard.of(task.plan, rows, decoded))
                tried = True
    training, validation = (writer.finish() for writer in writers)
    for shard in (training, validation):
        try_rows(task, objective, shard)
    return training, validation, summary
