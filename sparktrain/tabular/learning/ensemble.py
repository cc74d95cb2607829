"""MLPs that share their weights, after TabM-mini in Gorishniy et al., "TabM" (2024).

A monotone network gives each unit a direction: it rises with the constrained inputs (1), falls with
them (-1), or does not see them (0). The sign of each weight out of a unit with a direction is then
fixed, so the outputs can only rise, whatever the inputs and the weights are.
"""

import math
from collections.abc import Sequence
from itertools import islice, pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.embeddings import positive, register


def _directed(weights: Tensor, inputs: Tensor, outputs: Tensor | float) -> Tensor:
    """With the signs that the directions of their inputs and outputs ask for."""
    return weights.where(inputs == 0, positive(weights) * inputs * outputs)


class MonotoneLinear(nn.Linear):
    """A layer between units with these directions."""

    inputs: Tensor
    outputs: Tensor

    def __init__(self, inputs: Tensor, outputs: Tensor) -> None:
        super().__init__(len(inputs), len(outputs))
        register(self, inputs=inputs, outputs=outputs[:, None])

    def directed_weight(self) -> Tensor:
        return _directed(self.weight, self.inputs, self.outputs)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.directed_weight(), self.bias)


class Ensemble(nn.Module):
    """The members share all but a factor for each input, and their last layer.

    In training each row goes through one member, so a step costs what it does for one MLP and the
    loss is the usual one. Eval mode gives each member's output: `[N, members, outputs]`.

    Args:
        directions: That of each input.
    """

    first: Tensor
    last: Tensor

    def __init__(self, directions: Tensor, outputs: int, architecture: Architecture) -> None:
        super().__init__()
        members = architecture.members
        self.is_monotone = bool(directions.any())
        widths = [len(directions), *architecture.hidden_layers]
        kinds = torch.tensor([1.0, -1.0] if directions.all() else [1.0, -1.0, 0.0])
        units = [directions, *(kinds.repeat(width)[:width] for width in widths[1:])]
        register(self, first=units[0], last=units[-1][:, None])
        self.factors = nn.Parameter(1 + 0.5 * torch.randn(members, widths[0]))
        self.layers = nn.Sequential()
        for before, after in pairwise(units):
            sizes = len(before), len(after)
            layer = MonotoneLinear(before, after) if self.is_monotone else nn.Linear(*sizes)
            self.layers.extend([layer, nn.ReLU(inplace=True), nn.Dropout(architecture.dropout)])
        heads = torch.empty(members, widths[-1], outputs).uniform_(-1, 1) / math.sqrt(widths[-1])
        self.heads = nn.Parameter(heads)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return self._through(inputs[:, None])
        rows, width = inputs.shape
        members = len(self.factors)
        if spare := -rows % members:
            inputs = F.pad(inputs, (0, 0, 0, spare))
        return self._through(inputs.view(-1, members, width)).flatten(0, 1)[:rows]

    def summands(self, inputs: Tensor, groups: Sequence[Sequence[int]]) -> Tensor:
        """What each group of inputs adds to the first layer: `[groups, N, members, units]`."""
        if not self.layers:
            weights = self._heads()
        elif isinstance(layer := self.layers[0], MonotoneLinear):
            weights = layer.directed_weight().T
        else:
            weights = layer.get_parameter("weight").T
        scaled = inputs * self._factors()[:, None]
        parts = [scaled[..., group] @ weights[..., group, :] for group in groups]
        return torch.stack([part.transpose(0, 1) for part in parts])

    def from_sums(self, sums: Tensor) -> Tensor:
        """As `forward` in eval mode, from the sum of all `summands`."""
        if not self.layers:
            return sums + self.bias
        hidden = sums + self.layers[0].get_parameter("bias")
        for layer in islice(self.layers, 1, None):
            hidden = layer(hidden)
        return self._outputs(hidden)

    def _factors(self) -> Tensor:
        factors = self.factors
        return factors.where(self.first == 0, positive(factors)) if self.is_monotone else factors

    def _heads(self) -> Tensor:
        return _directed(self.heads, self.last, 1.0) if self.is_monotone else self.heads

    def _through(self, inputs: Tensor) -> Tensor:
        return self._outputs(self.layers(inputs * self._factors()))

    def _outputs(self, hidden: Tensor) -> Tensor:
        heads = self._heads()
        return torch.bmm(hidden.transpose(0, 1), heads).transpose(0, 1) + self.bias
