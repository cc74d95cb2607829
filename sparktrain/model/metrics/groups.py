"""Rank metrics over groups of rows, such as a query's documents, with graded labels."""

import math

import torch
from torch import Tensor

from sparktrain.core.errors import ConfigError


class GroupRanks:
    """The mean of ndcg@k, recall@k, map@k or mrr over the groups that have a label above 0.

    Where outputs are equal, a group scores the mean over all their orders. It weighs the mean of
    its rows' weights.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._family, _, k = name.partition("@")
        self._k = int(k) if k else math.inf
        self._total = self._weight = 0.0
        self._largest = 0

    def update(self, outputs: Tensor, labels: Tensor, weights: Tensor, groups: Tensor) -> None:
        """Each has one value a row, on the CPU. A group's rows are adjacent, and all here."""
        order = _Order(outputs, groups)
        metrics = {"ndcg": order.ndcg, "recall": order.recall, "map": order.map, "mrr": order.mrr}
        of_rows = metrics[self._family](labels, self._k)
        counts = order.by_group((labels > 0).double()) > 0
        weights = (order.by_group(weights) / order.sizes)[counts]
        total = math.nan if outputs.isnan().any() else order.by_group(of_rows)[counts] @ weights
        self._total += float(total)
        self._weight += float(weights.sum())
        self._largest = max(self._largest, int((order.sizes * counts).max()))

    def merge(self, other: "GroupRanks") -> None:
        self._total += other._total
        self._weight += other._weight
        self._largest = max(self._largest, other._largest)

    def compute(self) -> float:
        if not self._weight:
            return math.nan
        if self._largest <= (self._k if self._family == "recall" else 1):
            raise ConfigError(
                f"no group with a relevant row has more than {self._largest} row(s), so every "
                f"model has a {self._name} of 1. Give the groups more candidates, or score by "
                "'ndcg@k' or a smaller k."
            )
        return self._total / self._weight


class _Order:
    """Each group's places, from the highest output down. A tie is a run of equal outputs.

    A metric gives each place's expected share of its group's score.
    """

    def __init__(self, outputs: Tensor, groups: Tensor) -> None:
        _, self._groups, self.sizes = groups.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        self._rows = self._descending(outputs)
        self._ranks = _places(self.sizes) + 1
        ordered = outputs[self._rows]
        self._ties = ((self._ranks == 1) | (ordered != ordered.roll(1))).cumsum(0) - 1
        sizes = torch.bincount(self._ties)
        self._tied = sizes[self._ties].double()
        self._in_tie = _places(sizes)

    def by_group(self, values: Tensor) -> Tensor:
        return torch.bincount(self._groups, values)

    def ndcg(self, labels: Tensor, k: float) -> Tensor:
        discounts = (self._ranks <= k) / (self._ranks + 1).log2()
        best = self.by_group(labels[self._descending(labels)] * discounts)
        return self._in_its_tie(labels) / self._tied * discounts / best[self._groups]

    def recall(self, labels: Tensor, k: float) -> Tensor:
        _, within, in_all = self._relevant(labels)
        return (self._ranks <= k) * within / self._tied / in_all

    def map(self, labels: Tensor, k: float) -> Tensor:
        before, within, in_all = self._relevant(labels)
        # If this place is relevant, the rest of the tie is spread evenly over its other places.
        hits = before + 1 + self._in_tie * (within - 1) / (self._tied - 1).clamp(min=1)
        return (self._ranks <= k) * within / self._tied * hits / self._ranks / in_all.clamp(max=k)

    def mrr(self, labels: Tensor, k: float) -> Tensor:
        before, within, _ = self._relevant(labels)
        left = self._tied - self._in_tie
        # The chance that all of the tie's relevant rows are among the places that are left.
        none_yet = (_log_draws(left, within) - _log_draws(self._tied, within)).exp()
        can_be_first = (before == 0) & (within <= left)
        return torch.where(can_be_first, none_yet * within / left / self._ranks, 0)

    def _descending(self, values: Tensor) -> Tensor:
        rows = values.argsort(descending=True)
        return rows[self._groups[rows].argsort(stable=True)]

    def _in_its_tie(self, values: Tensor) -> Tensor:
        return torch.bincount(self._ties, values[self._rows])[self._ties]

    def _relevant(self, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each place, its group's relevant rows: before its tie, within it, and in all."""
        relevant = (labels > 0).double()
        earlier = relevant[self._rows].cumsum(0) - relevant[self._rows]
        places = torch.arange(len(labels))
        before = earlier[places - self._in_tie.long()] - earlier[places - self._ranks.long() + 1]
        return before, self._in_its_tie(relevant), self.by_group(relevant)[self._groups]


def _places(sizes: Tensor) -> Tensor:
    """0, 1, 2 and so on, afresh for each run of these sizes."""
    starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
    return (torch.arange(len(starts)) - starts).double()


def _log_draws(places: Tensor, rows: Tensor) -> Tensor:
    """The logarithm of the number of ways to put so many rows in so many places."""
    return (places + 1).lgamma() - (places - rows + 1).lgamma()
