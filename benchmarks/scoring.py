"""Accuracy and AUC for the peers' validation, and for every contender's test score."""

import copy

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks import tables
from benchmarks.task import Metric, Task

_BATCH = 512


def score(model: nn.Module, inputs: list[Tensor], labels: Tensor, metric: Metric) -> float:
    """Score the rows of all ranks together; each rank predicts only its own."""
    model.eval()
    with torch.no_grad():
        batches = zip(*(tensor.split(_BATCH) for tensor in inputs), strict=True)
        outputs = torch.cat([model(*batch) for batch in batches])
    model.train()
    if metric == "accuracy":
        return _gather((outputs.argmax(1) == labels).float()).mean().item()
    outputs, labels = _gather(torch.cat([outputs, labels], dim=1)).unbind(1)
    return _auc(outputs, labels.bool())


def score_on_test(task: Task, weights: dict[str, Tensor]) -> float:
    model = copy.deepcopy(task.model)
    model.load_state_dict(weights)
    return score(model, *tables.read(task, "test"), task.metric)


def _gather(tensor: Tensor) -> Tensor:
    if not dist.is_initialized():
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


def _auc(outputs: Tensor, positive: Tensor) -> float:
    """The share of (positive, negative) pairs that are in the right order; a tie counts half."""
    negatives, positives = outputs[~positive].sort().values, outputs[positive]
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return int((below + not_above).sum()) / (2 * len(positives) * len(negatives))
