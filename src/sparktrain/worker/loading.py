"""Loading a worker's rows, and trying the first few on the model."""

from collections.abc import Iterable

import numpy as np
import torch

from sparktrain.data.shard import Arrays, Decoder, Shard, ShardWriter, row_count
from sparktrain.data.summary import ShardSummary
from sparktrain.worker.metrics.scoring import Scores
from sparktrain.worker.objective import Objective
from sparktrain.worker.task import Task

TRIAL_ROWS = 8


def try_rows(task: Task, objective: Objective, shard: Shard) -> None:
    """Run a small batch through the model, the loss and the metrics. Changes nothing."""
    first = range(min(shard.rows, task.config.batch_size, TRIAL_ROWS))
    if first:
        rows = list(dict.fromkeys([*shard.extreme_label_rows(), *first]))[: max(len(first), 2)]
        Scores({**task.metrics, "loss": "loss"}).observe(objective, [shard.batch(np.array(rows))])


def objective_for(task: Task, device: torch.device) -> Objective:
    return Objective(task.model.to(device), task.config, task.plan, device)


def load_shards(
    task: Task, objective: Objective, pieces: Iterable[tuple[bool, Arrays]]
) -> tuple[Shard, Shard, ShardSummary]:
    """Training rows, validation rows and their summary, from (is validation, columns) pieces."""
    summary = ShardSummary()
    writers = [ShardWriter(task.plan, summary.shapes) for _ in range(2)]
    for number, (is_validation, arrays) in enumerate(pieces):
        if number == 0:
            head = {name: array[:TRIAL_ROWS] for name, array in arrays.items()}
            if all(array.null_count == 0 for array in head.values()):
                try_rows(task, objective, Decoder(task.plan).in_memory(head))
        table = summary.validation if is_validation else summary.training
        table.observe(row_count(arrays), writers[is_validation].append(arrays))
    training, validation = (writer.finish() for writer in writers)
    for shard in (training, validation):
        try_rows(task, objective, shard)
    return training, validation, summary
