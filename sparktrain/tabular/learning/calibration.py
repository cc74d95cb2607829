"""Platt's scaling, for a model that another score than its loss has stopped early or late."""

from collections.abc import Sequence

import torch
from torch import Tensor

_NEWTON_STEPS = 30
# Pulls towards no change, with the weight of about a row, so that separated classes stay finite.
_PRIOR = 0.1
_LEAST_SCALE = 0.05


def fitted(
    log_probabilities: Tensor,
    classes: Tensor,
    weights: Tensor,
    class_weights: Sequence[float] | None = None,
    may_shift: bool = True,
) -> tuple[float, float]:
    """The `Architecture.calibration` with the least log loss on these rows.

    The scale stays positive, so the rows of two classes keep their order. A usual row weighs 1.
    """
    logits, classes = log_probabilities.double(), classes.long()
    weights = weights.double()
    if class_weights:
        weights = weights * weights.new_tensor(class_weights)[classes]
    is_last = torch.zeros_like(logits)
    is_last[:, -1] = may_shift and logits.shape[1] == 2
    terms = torch.stack([logits, is_last], dim=2)
    of_labels = terms[torch.arange(len(terms)), classes]
    unchanged = best = logits.new_tensor([1.0, 0.0])

    def loss(point: Tensor) -> Tensor:
        surprise = (terms @ point).logsumexp(dim=1) - of_labels @ point
        return weights @ surprise + _PRIOR * (point - unchanged).square().sum() / 2

    for _ in range(_NEWTON_STEPS):
        shares = (terms @ best).softmax(dim=1)[..., None]
        means = (shares * terms).sum(dim=1, keepdim=True)
        gradient = weights @ (means[:, 0] - of_labels) + _PRIOR * (best - unchanged)
        spread = ((terms - means) * (shares * weights[:, None, None]).sqrt()).flatten(0, 1)
        step = torch.linalg.solve(spread.T @ spread + _PRIOR * torch.eye(2), gradient)
        present = loss(best)
        tried = (best - step / 2**halvings for halvings in range(20))
        better = next((p for p in tried if p[0] >= _LEAST_SCALE and loss(p) < present), None)
        if better is None:
            break
        best = better
        if step.abs().max() < 1e-4:
            break
    return float(best[0]), float(best[1])
