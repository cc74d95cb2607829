"""Sums of some rows of a matrix, for tensors too large to send whole."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sparktrain.updates.optim.row_kernels import sum_rows


class Rows(NamedTuple):
    """Row indices, which may repeat, with a row of values and a weight for each."""

    indices: Tensor
    values: Tensor
    weights: Tensor


@dataclass
class RowSum:
    """Adds up rows of equal index, and their weights. The terms wait until `total` is asked for."""

    parts: list[Rows] = field(default_factory=list)
    is_summed: bool = False

    def put(self, indices: Tensor, values: Tensor, weight: float) -> None:
        """The sum takes over the tensors."""
        weights = torch.full((len(indices),), weight, dtype=torch.float32, device=indices.device)
        self.parts.append(Rows(indices, values, weights))
        self.is_summed = False

    def joined(self) -> Rows:
        """All terms, not yet added."""
        if len(self.parts) == 1:
            return self.parts[0]
        return Rows(*(torch.cat(column) for column in zip(*self.parts, strict=True)))

    def total(self) -> Rows:
        """Each index once, in order. The tensors are shared, so leave them as they are."""
        if not self.is_summed:
            self.parts = [_summed(self.joined())]
            self.is_summed = True
        return self.parts[0]

    def mean(self) -> tuple[Tensor, Tensor]:
        """The indices, and each row over its weight."""
        indices, values, weights = self.total()
        return indices, values / weights.unsqueeze(1)


def _summed(terms: Rows) -> Rows:
    values = terms.values.to(torch.promote_types(terms.values.dtype, torch.float32))
    columns = (values, terms.weights.unsqueeze(1))
    if values.is_cpu:
        indices, *sums = sum_rows(terms.indices, *columns)
    else:
        indices, positions = terms.indices.unique(return_inverse=True)
        sums = [c.new_zeros(len(indices), c.shape[1]).index_add_(0, positions, c) for c in columns]
    return Rows(indices, sums[0], sums[1].squeeze(1))


def distinct(indices: Sequence[Tensor]) -> Tensor:
    """`torch.unique` of them all. On the CPU, NumPy sorts several times faster."""
    joined = torch.cat(list(indices))
    if not joined.is_cpu:
        return joined.unique()
    joined.numpy().sort()
    return joined.unique_consecutive()
