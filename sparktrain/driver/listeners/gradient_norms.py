"""Watching each layer's gradients and updates."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sparktrain.core import checks
from sparktrain.core.log import log
from sparktrain.core.records import Progress
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener, never_stops
from sparktrain.model.hooks import Step, TrainingListener


class GradientNorms(NamedTuple):
    """What `GradientNormListener` emits for one step of one worker, by parameter name.

    Attributes:
        gradient_norms: The L2 norm of the raw gradient.
        update_ratios: The norm of the step's update over the norm of the parameter before it.
            Parameters that were all zero are left out.
    """

    worker: int
    epoch: int
    iteration: int
    gradient_norms: dict[str, float]
    update_ratios: dict[str, float]


class GradientNormListener(TrainingListener, EarlyStoppingListener):
    """Emits each worker's `GradientNorms` into `progress.records` every `frequency` iterations.

    With `report`, the driver logs the extremes of each round that has some. It copies the
    parameters and the gradients at every step.
    """

    def __init__(self, frequency: int = 100, report: bool = True) -> None:
        checks.whole("frequency", frequency)
        checks.flag("report", report)
        self.frequency = frequency
        self.report = report
        self._due = False

    def on_gradient_calculation(self, step: Step) -> None:
        # Remembered, because under gradient averaging only a round's last step has an update.
        self._due = self._due or step.iteration % self.frequency == 0

    def on_backward_pass(self, step: Step) -> None:
        if not self._due:
            return
        self._due = False
        parameters = dict(step.model.named_parameters())
        ratios = {
            name: _norm(update) / before
            for name, update in step.updates.items()
            if (before := _norm(parameters[name].detach() - update))
        }
        norms = {name: _norm(gradient) for name, gradient in step.gradients.items()}
        step.emit(GradientNorms(step.worker, step.epoch, step.iteration, norms, ratios))

    @never_stops
    def on_round(self, progress: Progress) -> None:
        if self.report and any(means := mean_norms(progress)):
            norms, ratios = map(_extremes, means)
            log.info("round %d: gradient norms %s; update ratios %s", progress.round, norms, ratios)


def mean_norms(progress: Progress) -> tuple[dict[str, float], dict[str, float]]:
    """The gradient norms and the update ratios of a round, averaged over its records."""
    records = [record for record in progress.records if isinstance(record, GradientNorms)]
    return _means([r.gradient_norms for r in records]), _means([r.update_ratios for r in records])


def _means(dicts: list[dict[str, float]]) -> dict[str, float]:
    listed: dict[str, list[float]] = {}
    for values in dicts:
        for name, value in values.items():
            listed.setdefault(name, []).append(value)
    return {name: sum(values) / len(values) for name, values in listed.items()}


def _extremes(values: dict[str, float]) -> str:
    ranked = sorted(values, key=lambda name: math.inf if math.isnan(values[name]) else values[name])
    ends = ranked[:1] + ranked[1:][-1:]
    return " to ".join(f"{values[name]:.3g} ({name})" for name in ends) or "none"


def _norm(tensor: Tensor) -> float:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return torch.linalg.vector_norm(values.float()).item()
