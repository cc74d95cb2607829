"""What a network can be asked to predict: one row of `OBJECTIVES` for each kind of label."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparktrain.core.errors import DataError
from sparktrain.model.loss.mean import Mean
from sparktrain.tabular.columns.schema import Label
from sparktrain.tabular.learning.architecture import Architecture

# The interquartile range of a normal distribution, in standard deviations.
_NORMAL_RANGE = 1.349
_HUBER_SPREADS = 0.5


def _huber(predicted: Tensor, labels: Tensor, delta: Tensor) -> Tensor:
    error = (predicted - labels).abs()
    within = error.minimum(delta)
    return within * (error - within / 2)


def _poisson(predicted: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    return 2 * (labels.xlogy(labels) - labels * predicted.log() + predicted - labels)


def _gamma(predicted: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    ratio = labels / predicted
    return 2 * (ratio - ratio.log() - 1)


def _tweedie(predicted: Tensor, labels: Tensor, power: Tensor) -> Tensor:
    one, two = 1 - power, 2 - power
    return 2 * (labels**two / (one * two) - predicted**one * (labels / one - predicted / two))


def _pinball(predicted: Tensor, labels: Tensor, levels: Tensor) -> Tensor:
    error = labels - predicted
    return error * (levels - (error < 0).to(levels.dtype))


def _squared(predicted: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    return (predicted - labels).square()


def _absolute(predicted: Tensor, labels: Tensor, _: Tensor) -> Tensor:
    return (predicted - labels).abs()


class Objective(NamedTuple):
    """A loss, with the link and the labels that belong to it.

    Attributes:
        metric: The name of the mean loss.
        deviance: Of predictions, labels and a parameter, as in scikit-learn. None if the loss is
            not one of a row's own numbers.
        has_log_link: Whether the network learns the prediction's logarithm.
        is_robust: Whether outliers must not set the label's scale.
        least: The least label.
    """

    metric: str
    deviance: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    has_log_link: bool = False
    is_robust: bool = False
    least: float = -math.inf


OBJECTIVES = {
    "squared_error": Objective("mse", _squared),
    "absolute_error": Objective("mae", _absolute, is_robust=True),
    "huber": Objective("huber", _huber, is_robust=True),
    "poisson": Objective("poisson_deviance", _poisson, has_log_link=True, least=0),
    "gamma": Objective("gamma_deviance", _gamma, has_log_link=True, least=math.ulp(0)),
    "tweedie": Objective("tweedie_deviance", _tweedie, has_log_link=True, least=0),
    "quantile": Objective("pinball", _pinball, is_robust=True),
    "log_loss": Objective("log_loss"),
    "ranking": Objective("listwise_loss", least=0),
}
REGRESSION = tuple(name for name, objective in OBJECTIVES.items() if objective.deviance)


def check_range(name: str, label: str, lowest: float) -> None:
    least = OBJECTIVES[name].least
    if lowest < least:
        raise DataError(
            f"the label {label!r} has the value {lowest:g}, but the objective {name!r} needs "
            f"values {'above 0' if least else 'of 0 or more'}. Correct or drop such rows"
            + (", or use 'tweedie', which takes zeros." if lowest == 0 else ".")
        )


def center_and_scale(label: Label, objective: Objective) -> tuple[float, float]:
    """Where the predictions begin, and the unit in which the network sees the label."""
    if objective.has_log_link:
        return label.mean, label.mean
    if objective.is_robust and label.quartiles:
        low, median, high = label.quartiles
        return median, (high - low) / _NORMAL_RANGE or label.spread
    return label.mean, label.spread


class Deviance(nn.Module):
    """Each row's loss: the mean over its labels or quantiles.

    Args:
        scaled: Take each label in units of its scale, so that none overflows or outweighs another.
    """

    def __init__(self, labels: Sequence[Label], architecture: Architecture, scaled: bool) -> None:
        super().__init__()
        self.objective = architecture.objective
        self.names = [label.name for label in labels]
        self.scales = [center_and_scale(label, OBJECTIVES[self.objective])[1] for label in labels]
        self.units = self.scales if scaled else [1.0] * len(labels)
        deltas = [architecture.huber_delta or _HUBER_SPREADS * scale for scale in self.scales]
        self.parameter = {
            "huber": [delta / unit for delta, unit in zip(deltas, self.units, strict=True)],
            "quantile": list(architecture.quantiles),
        }.get(self.objective, [architecture.tweedie_power])

    def forward(self, predicted: Tensor, labels: Tensor) -> Tensor:
        objective = OBJECTIVES[self.objective]
        assert objective.deviance is not None
        labels = labels.reshape(len(predicted), -1).double()
        # The survey has seen the training rows, and a step need not wait for this.
        if objective.least > -math.inf and not predicted.requires_grad and len(labels):
            for name, lowest in zip(self.names, labels.amin(dim=0).tolist(), strict=True):
                check_range(self.objective, name, lowest)
        units, parameter = labels.new_tensor(self.units), labels.new_tensor(self.parameter)
        return objective.deviance(predicted / units, labels / units, parameter).mean(dim=1)


def log_loss(log_probabilities: Tensor, classes: Tensor) -> Tensor:
    return F.cross_entropy(log_probabilities, classes.long(), reduction="none")


def listwise_loss(scores: Tensor, labels: Tensor, groups: Tensor) -> Mean:
    """The cross-entropy of each group's softmax against its rows' shares of its relevance.

    See Bruch et al., "An Analysis of the Softmax Cross Entropy Loss for Learning-to-Rank with
    Binary Relevance" (2019). Unlike a loss of pairs, it is linear in a group's rows. Relevance
    counts from the group's least, so a group whose labels are equal counts for nothing.
    """
    scores, labels = scores.flatten(), labels.flatten().to(scores.dtype)
    if not scores.requires_grad and len(labels):
        check_range("ranking", "relevance", float(labels.min()))

    def of_group(values: Tensor, reduce: str) -> Tensor:
        blank = torch.zeros_like(values)
        return blank.scatter_reduce(0, groups, values, reduce, include_self=False)[groups]

    shifted = scores - of_group(scores.detach(), "amax")
    surprise = of_group(shifted.exp(), "sum").log() - shifted
    gains = labels - of_group(labels, "amin")
    shares = gains / of_group(gains, "sum").clamp(min=torch.finfo(gains.dtype).tiny)
    return Mean(shares * surprise, shares)
