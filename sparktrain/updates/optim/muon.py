"""Muon, after Jordan et al., "Muon: An optimizer for hidden layers in neural networks" (2024).

torch has one from 2.9, but it iterates in bf16, which many processors only emulate.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

# Of an odd polynomial that lifts small singular values fast, and keeps the others near 1.
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 3


class Muon(torch.optim.Optimizer):
    """Moves each matrix along its momentum, with the singular values made about equal."""

    def __init__(
        self, params: Iterable[Any], lr: float, weight_decay: float = 0.0, momentum: float = 0.9
    ) -> None:
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, {**settings, "decoupled_weight_decay": True})

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                state = self.state[matrix]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(matrix)
                momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - group["momentum"])
                direction = orthogonalized(matrix.grad.lerp(momentum, group["momentum"]))
                stretch = max(1, len(matrix) / matrix.shape[1]) ** 0.5
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.sub_(direction, alpha=group["lr"] * stretch)


def orthogonalized(matrix: Tensor) -> Tensor:
    """By Newton and Schulz's iteration. It runs on the Gram matrix, so width costs little."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    # Fourth powers of a small gradient would underflow.
    matrix = matrix / matrix.norm().clamp(min=1e-18)
    gram = matrix @ matrix.T
    bound = gram.norm().clamp(min=1e-18)
    gram /= bound
    product = None
    for remaining in reversed(range(_ITERATIONS)):
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        product = factor if product is None else factor @ product
        gram = factor @ gram @ factor if remaining else gram
    return product / bound.sqrt() @ matrix
