"""A user's torchmetrics metric, with its state merged across workers."""

import copy
import importlib
import math
import sys
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sparktrain.core import private_apis
from sparktrain.core.errors import ConfigError
from sparktrain.core.nested import leaves

MAX_STATE_BYTES = 2**27
_INDEXES = "indexes"


def is_torchmetric(value: object) -> bool:
    # Importing torchmetrics takes seconds, and whoever holds a metric has done so already.
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric)


def takes_groups(metric: Any) -> bool:
    """Whether it is a retrieval metric, which calls them `indexes`."""
    return any(_INDEXES in part.metric_state for part in _parts(metric))


class TorchMetric:
    """An accumulator around a copy of the user's metric, which it calls as it expects."""

    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric).cpu()
        self._metric.reset()
        parts = _parts(self._metric)
        for part in parts:
            part.sync_on_compute = False
        self._others: list[Any] = []
        self._updated = False
        self._spoiled = False
        self._bytes_seen = 0
        self._takes_sequences = _has_part(parts, "text", "Perplexity")
        self.classifies = _has_part(parts, "classification") or self._takes_sequences
        self.regresses = _has_part(parts, "regression")
        self._binary = _has_part(parts, "classification", "Binary")
        self.takes_groups = takes_groups(metric)
        self._takes_ranks = _has_part(parts, "retrieval")
        self._takes_grades = any(getattr(part, "allow_non_binary_target", False) for part in parts)
        self._groups_seen = 0

    @classmethod
    def counted_by(cls, metric: Any) -> "TorchMetric":
        """With the state of a metric that the user's own code has updated."""
        # deepcopy refuses a tensor that is part of a graph, unless it is told its copy.
        held = leaves([vars(part) for part in _parts(metric)])
        copies = {
            id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf
        }
        counted = copy.deepcopy(metric, copies).cpu()
        taken = cls(counted)
        for ours, theirs in zip(_parts(taken._metric), _parts(counted), strict=True):
            private_apis.take_counts(ours, theirs)
            lists = (state for state in ours.metric_state.values() if isinstance(state, list))
            taken._bytes_seen += sum(tensor.nbytes for state in lists for tensor in state)
        taken._updated = True
        taken._check_size()
        return taken

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        if self._takes_sequences:
            outputs = outputs[None]
            labels = labels[None]
        # torchmetrics guesses whether it was given logits, and guesses wrong within [0, 1].
        elif self.classifies and labels.ndim == 1:
            outputs = outputs.softmax(dim=1)[:, 1] if self._binary else outputs.softmax(dim=1)
        elif self.classifies:
            outputs = outputs.sigmoid()
            labels = labels.long()
        elif outputs.shape == labels.shape:
            outputs = outputs.squeeze(1)
            labels = labels.squeeze(1)
        self._update(outputs, labels)

    def update_groups(self, outputs: Tensor, labels: Tensor, groups: Tensor) -> None:
        if self._takes_ranks and not outputs.isnan().any():
            # torchmetrics never retrieves an output of 0 or less, and a sigmoid would make ties.
            distinct, places = outputs.unique(return_inverse=True)
            outputs = (places + 1) / len(distinct)
        if not self._takes_grades:
            labels = labels.masked_fill(labels > 0, 1).long()
        self._update(outputs, labels, indexes=groups + self._groups_seen)
        self._groups_seen += int(groups[-1]) + 1

    def _update(self, outputs: Tensor, labels: Tensor, **groups: Tensor) -> None:
        # torchmetrics takes NaN for class 0, which may be the best that a model can predict.
        if outputs.isnan().any():
            self._spoiled = True
            return
        if self._metric.device != outputs.device:
            self._metric.to(outputs.device)
        self._metric.update(outputs, labels, **groups)
        self._updated = True
        states = [state for part in _parts(self._metric) for state in part.metric_state.values()]
        self._bytes_seen += sum(s[-1].nbytes for s in states if isinstance(s, list) and s)
        self._check_size()

    def to_cpu(self) -> None:
        """Before the state leaves its worker."""
        self._metric.cpu()

    def merge(self, other: "TorchMetric") -> None:
        if not self._updated:
            self._metric = other._metric
            self._others = list(other._others)
        elif other._updated:
            self._others += [other._metric, *other._others]
        self._updated |= other._updated
        self._spoiled |= other._spoiled
        self._bytes_seen += other._bytes_seen
        self._check_size()

    def compute(self, name: str) -> Any:
        if self._spoiled:
            return math.nan
        for twins in zip(*map(_parts, [self._metric, *self._others]), strict=True):
            _gather_states(twins)
        self._others = []
        return _plain(self._metric.compute())

    def _check_size(self) -> None:
        if self._bytes_seen > MAX_STATE_BYTES:
            raise ConfigError(
                f"{type(self._metric).__name__} keeps every row, and passed the limit of "
                f"{MAX_STATE_BYTES // 2**20} MiB. Use a metric's name, or thresholds= if it has it."
            )


def _parts(metric: Any) -> list[Any]:
    """Wrappers and arithmetic on metrics keep their state in inner metrics."""
    return [module for module in metric.modules() if is_torchmetric(module)]


def _has_part(parts: list[Any], package: str, prefix: str = "") -> bool:
    """Whether one is of a class that this package of torchmetrics exports, under such a name."""
    exported = vars(importlib.import_module(f"torchmetrics.{package}")).items()
    kinds = [kind for name, kind in exported if isinstance(kind, type) and name.startswith(prefix)]
    return any(isinstance(part, tuple(kinds)) for part in parts)


def _gather_states(twins: tuple[Any, ...]) -> None:
    """Give the first the state of all, as torchmetrics does across a process group."""
    for key, reduce in private_apis.state_reductions(twins[0]).items():
        if key not in vars(twins[0]):
            continue  # A wrapper shows its inner metric's state, which must be gathered only once.
        states = [getattr(twin, key) for twin in twins]
        if key == _INDEXES:
            states = _numbered_apart(states)
        if isinstance(states[0], list):
            setattr(twins[0], key, [tensor for state in states for tensor in state])
        elif len(states) > 1:
            stacked = torch.stack(states)
            setattr(twins[0], key, stacked if reduce is None else reduce(stacked))


def _numbered_apart(states: list[list[Tensor]]) -> list[list[Tensor]]:
    """Each worker numbers its groups from 0."""
    counts = (max((int(groups.max()) + 1 for groups in state), default=0) for state in states)
    firsts = accumulate(counts, initial=0)
    return [[g + first for g in state] for state, first in zip(states, firsts, strict=False)]


def _plain(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value
