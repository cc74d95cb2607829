"""Weighted running totals for the named metrics.

torchmetrics takes no row weights, so these few are kept here. `on_device` turns `[M, K]` outputs
into what a metric needs of each row, so that a vocabulary's logits never leave a GPU. `update`
takes that, the labels and `[M]` weights. An accumulator merges with its twins in any grouping.
"""

from abc import ABC, abstractmethod
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from sparktrain.core.errors import ConfigError
from sparktrain.data.batch import Batch
from sparktrain.model.metrics.groups import GroupRanks

_MAX_CONFUSION_CLASSES = 4096
_RANKING_BINS = 2**16
_FEWEST_BINS_A_CLASS = 2**11


class Observer(ABC):
    """A metric of our own that sees each batch as it is. Its value is a merged copy of itself."""

    @abstractmethod
    def observe(self, output: Any, batch: Batch) -> None: ...

    @abstractmethod
    def merge(self, other: Self) -> None: ...

    def compute(self, name: str) -> Self:
        return self


class Sums:
    """Arrays that merge by addition."""

    def __init__(self) -> None:
        self.sums: dict[str, Any] = {}

    def add(self, **terms: object) -> None:
        for name, term in terms.items():
            self.sums[name] = self.sums.get(name, 0.0) + term

    def merge(self, other: Self) -> None:
        self.add(**other.sums)


class _Choices(Sums):
    """For metrics of the chosen class or flags. Labels are `[M]` classes or `[M, K]` flags."""

    def on_device(self, logits: Tensor, labels: Tensor) -> Tensor:
        self._classes = logits.shape[1]
        # A model that gives NaN must not look like one that always picks class 0.
        self._spoiled = np.nan if logits.max().isnan() else 0.0
        return logits.argmax(dim=1) if labels.ndim == 1 else logits > 0


class PrecisionRecall(_Choices):
    """Precision, recall and F1."""

    def update(self, chosen: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        if labels.ndim == 1:
            hits = np.bincount(labels, weights * (chosen == labels), self._classes)
            called = np.bincount(chosen, weights, self._classes)
            true = np.bincount(labels, weights, self._classes)
        else:
            hits = weights @ (chosen & labels)
            called = weights @ chosen
            true = weights @ labels
        self.add(hits=hits + self._spoiled, called=called, true=true, flags=labels.ndim > 1)

    def compute(self, name: str) -> float:
        hits, called, true = (self.sums[key] for key in ("hits", "called", "true"))
        base = {"precision": called, "recall": true, "f1": (called + true) / 2}[name]
        scores = hits / np.where(base > 0, base, 1)
        if self.sums["flags"]:
            return float(scores.mean())
        return float(scores[1] if len(hits) == 2 else scores[called + true > 0].mean())


class Perplexity(Sums):
    """The exponential of the mean cross-entropy."""

    def on_device(self, logits: Tensor, labels: Tensor) -> Tensor:
        _require_classes("perplexity", labels)
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none").double()

    def update(self, losses: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self.add(losses=weights @ losses, all=weights.sum())

    def compute(self, name: str) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(self.sums["losses"] / self.sums["all"]))


class Ranks:
    """recall@k, ndcg@k, map@k or mrr, from the true class's rank among the outputs.

    Equal outputs share their ranks' gains, as in scikit-learn's NDCG, so a constant model scores by
    chance wherever the true class stands.

    Attributes:
        shapes: Those of the batches' outputs, which show whether the candidates are their rows.
        by_group: Takes the place of all this where rows come in groups, with one output each.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.shapes: set[tuple[int, ...]] = set()
        self.by_group = GroupRanks(name)
        self._family, _, k = name.partition("@")
        self._k = int(k) if k else None
        self._most_candidates = 0
        self._by_width: dict[int, np.ndarray] = {}

    def on_device(self, logits: Tensor, labels: Tensor) -> Tensor:
        _require_classes(self._name, labels)
        self._width = logits.shape[1]
        if self._k is not None and self._most_candidates <= self._k:
            unmasked = (logits != -torch.inf).sum(dim=1).max()
            self._most_candidates = max(self._most_candidates, int(unmasked))
        true = logits.gather(1, labels[:, None])
        ahead = (logits > true).sum(dim=1, dtype=torch.int32)
        tied = (logits == true).sum(dim=1, dtype=torch.int32)
        ranks = torch.arange(1, self._width + 1, dtype=torch.float64, device=logits.device)
        totals = torch.nn.functional.pad(self._gains(ranks).cumsum(dim=0), (1, 0))
        gains = (totals[ahead + tied] - totals[ahead]) / tied
        return torch.where(logits.amax(dim=1).isnan(), torch.nan, gains)

    def _gains(self, ranks: Tensor) -> Tensor:
        if self._k is None:
            return 1 / ranks
        is_shown = (ranks <= min(self._k, len(ranks))).double()
        if self._family == "recall":
            return is_shown
        return is_shown / ((ranks + 1).log2() if self._family == "ndcg" else ranks)

    def update(self, gains: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        self._add(self._width, np.array([weights @ gains, weights.sum()]))

    def _add(self, width: int, sums: np.ndarray) -> None:
        self._by_width[width] = self._by_width.get(width, 0.0) + sums

    def merge(self, other: "Ranks") -> None:
        self.shapes |= other.shapes
        self.by_group.merge(other.by_group)
        self._most_candidates = max(self._most_candidates, other._most_candidates)
        for width, sums in other._by_width.items():
            self._add(width, sums)

    def compute(self, name: str) -> float:
        if not self._by_width:
            return self.by_group.compute()
        if self._k is not None and 0 < self._most_candidates <= self._k:
            raise ConfigError(
                f"{name} ranks at most {self._most_candidates} candidates a row, so every model "
                f"has the true one among its first {self._k}. Use a smaller k or 'mrr'. With "
                "in-batch negatives you may also raise batch_size, and validate on more rows. To "
                "rank the rows of each query, set TrainingConfig(sampler=st.GroupSampler(column))."
            )
        # A short batch has fewer in-batch negatives, so its rows would rank too well.
        widths = [max(self._by_width)] if self._has_in_batch_negatives() else self._by_width
        gains, weight = np.sum([self._by_width[width] for width in widths], axis=0)
        return float(gains / weight)

    def _has_in_batch_negatives(self) -> bool:
        """Whether each further row of a batch brings a whole number of further candidates."""
        if any(len(shape) != 2 or shape[1] < shape[0] for shape in self.shapes):
            return False
        steps = [np.subtract(later, shape) for shape, later in pairwise(sorted(self.shapes))]
        return bool(steps) and all(0 < rows <= more and more % rows == 0 for rows, more in steps)


class Accuracy(Ranks):
    """The share of flags that are right, or of rows whose true class ranks first."""

    def __init__(self) -> None:
        super().__init__("accuracy")

    def on_device(self, logits: Tensor, labels: Tensor) -> Tensor:
        top = logits.amax(dim=1, keepdim=True)
        if labels.ndim == 1:
            is_top = logits == top
            right = is_top.gather(1, labels[:, None])[:, 0].double() / is_top.sum(dim=1)
        else:
            right = ((logits > 0) == labels).double().mean(dim=1)
        self._width = logits.shape[1]
        return torch.where(top[:, 0].isnan(), torch.nan, right)


def _require_classes(name: str, labels: Tensor) -> None:
    if labels.ndim > 1:
        raise ConfigError(
            f"{name} needs one true class for each row or token, but the labels are "
            f"{labels.shape[1]} flags. Use 'precision', 'recall', 'f1' or 'auc'."
        )


class Confusion(_Choices):
    """The confusion matrix: true classes down, predicted ones across."""

    def update(self, chosen: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        if labels.ndim > 1 or self._classes > _MAX_CONFUSION_CLASSES:
            raise ConfigError(
                f"confusion_matrix needs one label a row and at most {_MAX_CONFUSION_CLASSES} "
                "classes. Use 'precision', 'recall' or 'f1'."
            )
        matrix = self.sums.setdefault("matrix", np.zeros((self._classes, self._classes)))
        np.add.at(matrix, (labels, chosen), weights + self._spoiled)

    def compute(self, name: str) -> list[list[float]]:
        return self.sums["matrix"].tolist()


class Errors(Sums):
    """MSE, RMSE, MAE and R2, as uniform averages over the outputs."""

    def on_device(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return outputs

    def update(self, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        batch = Errors()
        errors = outputs - labels
        weight = weights.sum()
        mean = weights @ labels / weight
        batch.add(weight=weight, labels=mean * weight, spread=weights @ (labels - mean) ** 2)
        batch.add(squared=weights @ errors**2, absolute=weights @ np.abs(errors))
        self.merge(batch)

    def merge(self, other: "Errors") -> None:
        if self.sums and other.sums:
            # Spreads are kept around each side's own mean: raw squares would cancel.
            ours = self.sums["weight"]
            theirs = other.sums["weight"]
            gap = self.sums["labels"] / ours - other.sums["labels"] / theirs
            self.add(spread=gap**2 * ours * theirs / (ours + theirs))
        super().merge(other)

    def compute(self, name: str) -> float:
        squared, spread, weight = (self.sums[key] for key in ("squared", "spread", "weight"))
        if name == "r2":
            unexplained = np.where(
                spread > 0, squared / np.where(spread > 0, spread, 1), squared != 0
            )
            return float(1 - unexplained.mean()) if np.isfinite(squared).all() else np.nan
        mean = float(np.mean(self.sums["absolute"] if name == "mae" else squared) / weight)
        return mean**0.5 if name == "rmse" else mean


class Histogram:
    """Positive and negative weight by score: exact up to `bins` distinct scores.

    Past that it drops low bits of the scores until they fit, so bins follow the scores however
    narrow their range, and the result does not depend on how rows were split.
    """

    def __init__(self, bins: int) -> None:
        self._bins = bins
        self._dropped_bits = 0
        self._held = 0
        self._pieces: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def update(self, scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> None:
        bits = (scores.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
        keys = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # Ordered as the floats are.
        self._pieces.append((keys, weights * positive, weights * ~positive))
        self._held += len(keys)
        if self._held > 2 * self._bins:
            self.compacted()

    def merge(self, other: "Histogram") -> None:
        self._pieces += other._pieces
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self.compacted()

    def compacted(self) -> tuple[np.ndarray, np.ndarray]:
        """Positive and negative weight in each bin, from the highest score down."""
        keys, positives, negatives = map(np.concatenate, zip(*self._pieces, strict=True))
        ordered = np.sort(keys)
        while np.count_nonzero(np.diff(ordered >> self._dropped_bits)) >= self._bins:
            self._dropped_bits += 1
        keys, bins = np.unique(keys >> self._dropped_bits, return_inverse=True)
        positives = np.bincount(bins, positives)
        negatives = np.bincount(bins, negatives)
        self._pieces = [(keys << self._dropped_bits, positives, negatives)]
        self._held = len(keys)
        return positives[::-1], negatives[::-1]


class Ranking:
    """AUC and average precision: binary, or the mean of each class against the rest."""

    def __init__(self) -> None:
        self._histograms: list[Histogram] = []
        self._spoiled = False

    def on_device(self, logits: Tensor, labels: Tensor) -> Tensor:
        return logits.double()

    @np.errstate(invalid="ignore")
    def update(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        if labels.ndim == 1 and logits.shape[1] == 2:
            logits = logits[:, 1:] - logits[:, :1]
            labels = labels[:, None] == 1
        elif labels.ndim == 1:
            logits = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
            labels = labels[:, None] == np.arange(logits.shape[1])
        # Only here, because the difference of two infinite outputs is NaN too.
        self._spoiled |= bool(np.isnan(logits).any())
        bins = max(_RANKING_BINS // logits.shape[1], _FEWEST_BINS_A_CLASS)
        self._histograms = self._histograms or [Histogram(bins) for _ in logits.T]
        for histogram, scores, positive in zip(self._histograms, logits.T, labels.T, strict=True):
            histogram.update(scores, positive, weights)

    def merge(self, other: "Ranking") -> None:
        self._spoiled |= other._spoiled
        for ours, theirs in zip(self._histograms, other._histograms, strict=False):
            ours.merge(theirs)
        self._histograms = self._histograms or other._histograms

    def compute(self, name: str) -> float:
        classes = [histogram.compacted() for histogram in self._histograms]
        # With one label throughout, any order of the rows is perfect.
        if self._spoiled or not any(ups.any() and downs.any() for ups, downs in classes):
            return float("nan")
        areas = []
        for positives, negatives in classes:
            if not positives.any() or (name == "auc" and not negatives.any()):
                continue
            found = np.cumsum(positives)
            if name == "auc":
                areas.append(negatives @ (found - positives / 2) / negatives.sum() / found[-1])
            else:
                areas.append(positives @ (found / (found + np.cumsum(negatives))) / found[-1])
        return float(np.mean(areas))
