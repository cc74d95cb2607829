"""Judging a trained network: its metrics, its threshold, and its columns' importance.

A `Scorer` knows the rows, which are a fit's validation rows on its workers, or a DataFrame's.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from sparktrain.core.config import TrainingConfig
from sparktrain.core.errors import DataError
from sparktrain.data.batch import Batch
from sparktrain.model.metrics.accumulators import Observer
from sparktrain.tabular.columns.schema import ClassValue
from sparktrain.tabular.learning import calibration
from sparktrain.tabular.learning.network import TabularNetwork

if TYPE_CHECKING:  # Workers import this module, and nothing of the driver's.
    from sparktrain.driver.fit_config import Scorer

THRESHOLD_METRICS = ("f1", "balanced_accuracy")

_OF_CHOICES = ("accuracy", "precision", "recall", "f1")
_STEPS_A_LOGIT = 1000
_LARGEST_LOGIT = 30
_MOST_KEPT_OUTPUTS = 2**19


class Metrics(dict[str, float]):
    """Numbers by name. Of two classes, precision, recall, F1 and AUPRC are `positive_class`'s."""

    def __init__(self, values: Mapping[str, float], classes: Sequence[ClassValue] = ()) -> None:
        super().__init__(values)
        self.positive_class = classes[1] if len(classes) == 2 else None

    def __repr__(self) -> str:
        is_named = self and self.positive_class is not None
        return super().__repr__() + (f" for the class {self.positive_class!r}" if is_named else "")


def finite_or_none(scores: Mapping[str, float]) -> dict[str, float | None]:
    """For JSON, which has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


class Verdict(NamedTuple):
    """What a fit's validation rows settle of its best model."""

    calibration: Sequence[float]
    thresholds: Sequence[float] | None
    metrics: dict[str, float]


def verdict_on(
    network: TabularNetwork,
    score: "Scorer",
    *,
    config: TrainingConfig,
    chosen_by: object,
    class_weights: Sequence[float] | None,
    thresholds: Sequence[float] | str | None,
) -> Verdict:
    """`chosen_by` is the fit's score, and `thresholds` may be the metric to choose them by.

    The epoch that ranks or classifies best need not have true probabilities, so they are mended.
    """
    calibrates = network.has_classes and chosen_by != "loss"
    if calibrates or isinstance(thresholds, str):
        outputs = score(network, config, {"outputs": ClassOutputs()})["outputs"]
    if calibrates:
        # A shift would change the very choices that such a score has judged.
        may_shift = chosen_by not in _OF_CHOICES
        log_probabilities, classes, weights = outputs.rows()
        mended = calibration.fitted(log_probabilities, classes, weights, class_weights, may_shift)
        network.architecture = replace(network.architecture, calibration=mended)
    if isinstance(thresholds, str):
        least = outputs.best_threshold(thresholds, *network.architecture.calibration)
        thresholds = [1 - least, least]
    found = metrics_of(network, config, score, thresholds)
    return Verdict(network.architecture.calibration, thresholds, dict(found))


def metrics_of(
    network: TabularNetwork,
    config: TrainingConfig,
    score: "Scorer",
    thresholds: Sequence[float] | None,
) -> Metrics:
    """Those that suit the objective. Only those of `_OF_CHOICES` depend on the thresholds."""

    def measured(model: nn.Module, *names: str) -> dict[str, Any]:
        return score(model, config, {name: name for name in names})

    classes = network.schema.label.classes
    if classes:
        of_two = ("auc", "auprc", "confusion_matrix") if len(classes) == 2 else ()
        found = measured(network, "loss", *of_two, *(() if thresholds else _OF_CHOICES))
        found |= measured(Thresholded(network, thresholds), *_OF_CHOICES) if thresholds else {}
        if of_two:
            negatives, positives = map(sum, found.pop("confusion_matrix"))
            found["base_rate"] = positives / (negatives + positives)
        return Metrics(found, classes)
    if not network.objective.deviance:
        return Metrics(measured(network, "loss", "ndcg@10", "map@10", "mrr"))
    if len(network.architecture.quantiles) > 1:
        config = replace(config, validation_step=_of_quantiles)
        found = measured(network, "loss", "coverage", "mae")
    else:
        found = measured(network, "loss", "rmse", "mae", "r2")
    return Metrics(found | {network.objective.metric: found["loss"]})


def _of_quantiles(network: TabularNetwork, batch: Batch) -> dict[str, Tensor]:
    outputs, labels = network(**batch.kwargs), batch.labels.flatten()
    return {
        "loss": network.loss(outputs, labels),
        "coverage": (outputs[:, 0] <= labels) & (labels <= outputs[:, -1]),
        "mae": (network.columns(outputs)["prediction"] - labels).abs(),
    }


class Thresholded(nn.Module):
    """Its largest output is that of the largest probability / threshold."""

    def __init__(self, network: nn.Module, thresholds: Sequence[float]) -> None:
        super().__init__()
        self.network = network
        self.shift = nn.Parameter(torch.tensor(thresholds).log().clamp(min=-1e4))

    def forward(self, **arguments: Tensor) -> Tensor:
        return self.network(**arguments) - self.shift


class ClassOutputs(Observer):
    """Log-probabilities with their rows' classes and weights, in bounded room.

    For two classes it is a histogram of all rows' log-odds, and for more it is the first rows.
    """

    def __init__(self) -> None:
        self._histogram = np.zeros((2, 2 * _LARGEST_LOGIT * _STEPS_A_LOGIT + 1))
        self._first: list[tuple[Tensor, Tensor, Tensor]] = []
        self._room = _MOST_KEPT_OUTPUTS
        self._rows = 0

    def observe(self, output: Tensor, batch: Batch) -> None:
        output, classes = output.cpu().double(), batch.labels.cpu().flatten()
        weights = torch.ones(batch.rows) if batch.weights is None else batch.weights.cpu()
        if output.shape[1] > 2:
            return self._keep(output, classes, weights.flatten().double())
        self._rows += batch.rows
        odds = (output[:, 1] - output[:, 0]).nan_to_num().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        steps = ((odds + _LARGEST_LOGIT) * _STEPS_A_LOGIT).long()
        np.add.at(self._histogram, (classes.numpy(), steps.numpy()), weights.flatten().numpy())

    def _keep(self, output: Tensor, classes: Tensor, weights: Tensor) -> None:
        if self._room > 0:
            self._first.append((output, classes, weights))
            self._room -= output.numel()

    def merge(self, other: Self) -> None:
        self._histogram += other._histogram
        self._rows += other._rows
        for rows in other._first:
            self._keep(*rows)

    def rows(self) -> tuple[Tensor, Tensor, Tensor]:
        """Log-probabilities, classes, and weights of which a row has 1 on average."""
        if self._first:
            outputs, labels, weights = map(torch.cat, zip(*self._first, strict=True))
            return outputs, labels, weights / weights.mean()
        classes, steps = self._histogram.nonzero()
        odds = torch.from_numpy(_middle(steps))
        outputs = torch.stack([torch.zeros_like(odds), odds], dim=1).log_softmax(dim=1)
        weights = torch.from_numpy(self._histogram[classes, steps])
        return outputs, torch.from_numpy(classes), weights * self._rows / weights.sum()

    def best_threshold(self, metric: str, scale: float, shift: float) -> float:
        """The second class's least probability, once the log-odds are scaled and shifted."""
        steps = np.flatnonzero(self._histogram.any(axis=0))[::-1]
        alarms, hits = self._histogram[:, steps].cumsum(axis=1)
        if not (hits.any() and alarms.any()):
            raise DataError(
                "thresholdMetric needs validation rows of both classes. Give more rows, or a "
                "larger validationFraction."
            )
        if metric == "f1":
            scores = hits / (hits + alarms + hits[-1])
        else:
            scores = hits / hits[-1] - alarms / alarms[-1]
        best = int(scores.argmax())
        # Midway to the next row below, which suits new rows better than either end of the gap.
        odds = _middle(np.append(steps, steps[-1] - 1)[best : best + 2]).mean()
        return float(torch.tensor(scale * odds + shift).sigmoid())


def _middle(steps: np.ndarray) -> np.ndarray:
    return (steps + 0.5) / _STEPS_A_LOGIT - _LARGEST_LOGIT


def permutation_importance(
    network: TabularNetwork, config: TrainingConfig, score: "Scorer"
) -> dict[str, float]:
    """By column, largest first: the rise of the loss, or for squared errors of its root.

    Rows swap values within a batch, so they must come in a random order.
    """
    places = network.schema.places
    config = replace(config, validation_step=partial(_permuted_losses, list(places.values())))
    keys = [f"loss {index}" for index in range(len(places) + 1)]
    found = score(network, config, {key: key for key in keys})
    power = 0.5 if network.objective.metric == "mse" else 1
    before, *after = (found[key] ** power for key in keys)
    rises = {column: loss - before for column, loss in zip(places, after, strict=True)}
    return dict(sorted(rises.items(), key=lambda item: -item[1]))


def _permuted_losses(
    columns: Sequence[Mapping[str, Sequence[int] | None]], network: TabularNetwork, batch: Batch
) -> dict[str, object]:
    """The loss as it is, and then with each column's values taken from other rows."""
    groups = () if batch.groups is None else (batch.groups,)
    losses = {}
    for index, places in enumerate([{}, *columns]):
        arguments = dict(batch.kwargs)
        for name, positions in places.items():
            chosen = slice(None) if positions is None else list(positions)
            arguments[name] = arguments[name].clone()
            arguments[name][:, chosen] = arguments[name][:, chosen].roll(batch.rows // 2, dims=0)
        losses[f"loss {index}"] = network.loss(network(**arguments), batch.labels, *groups)
    return losses
