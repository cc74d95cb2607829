"""A user's torchmetrics metric, with its state merged across workers."""

import copy
from typing import Any

import torch
from torch import Tensor

from sparktrain import private_apis
from sparktrain.errors import ConfigError

MAX_STATE_BYTES = 2**27


def is_torchmetric(value: object) -> bool:
    # By name, because importing torchmetrics takes seconds.
    classes = type(value).__mro__
    return any(c.__name__ == "Metric" and c.__module__.startswith("torchmetrics") for c in classes)


class TorchMetric:
    def __init__(self, metric: Any) -> None:
        self._metric = copy.deepcopy(metric).cpu()
        self._metric.reset()
        self._metric.sync_on_compute = False
        self._others: list[dict[str, Any]] = []
        self._bytes_seen = 0
        classes = [c for c in type(metric).__mro__ if ".classification" in c.__module__]
        self.classifies = bool(classes)
        self._binary = any(c.__name__.startswith("Binary") for c in classes)

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        # torchmetrics guesses whether it was given logits, and guesses wrong within [0, 1].
        if self.classifies and labels.ndim == 1:
            outputs = outputs.softmax(dim=1)[:, 1] if self._binary else outputs.softmax(dim=1)
        elif self.classifies:
            outputs, labels = outputs.sigmoid(), labels.long()
        elif outputs.shape == labels.shape:
            outputs, labels = outputs.squeeze(1), labels.squeeze(1)
        self._metric.update(outputs, labels)
        lists = [state for state in self._metric.metric_state.values() if isinstance(state, list)]
        self._bytes_seen += sum(state[-1].nbytes for state in lists if state)
        self._check_size()

    def merge(self, other: "TorchMetric") -> None:
        if self._metric.update_count == 0:
            self._metric, self._others = other._metric, other._others
        elif other._metric.update_count:
            self._others += [other._metric.metric_state, *other._others]
        self._bytes_seen += other._bytes_seen
        self._check_size()

    def compute(self, name: str) -> Any:
        states = [self._metric.metric_state, *self._others]
        for key, reduce in private_apis.state_reductions(self._metric).items():
            parts = [state[key] for state in states]
            if isinstance(parts[0], list):
                setattr(self._metric, key, [tensor for part in parts for tensor in part])
            elif len(parts) > 1:
                stacked = torch.stack(parts)
                setattr(self._metric, key, stacked if reduce is None else reduce(stacked))
        self._others = []
        return _plain(self._metric.compute())

    def _check_size(self) -> None:
        if self._bytes_seen > MAX_STATE_BYTES:
            raise ConfigError(
                f"{type(self._metric).__name__} keeps every row, and passed the limit of "
                f"{MAX_STATE_BYTES // 2**20} MiB. Give it thresholds=, or use a metric's name."
            )


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, Tensor) else value
