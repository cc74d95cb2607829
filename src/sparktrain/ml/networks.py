"""A stage's own torch code: its default module and loss, and what it makes of outputs."""

import threading
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparktrain import checks
from sparktrain.errors import ConfigError, DataError
from sparktrain.worker.forward import select_output

_generator_lock = threading.Lock()


class Rescale(nn.Module):
    """Lets the layers before it learn a standardised label, whatever the label's unit."""

    mean: Tensor
    spread: Tensor

    def __init__(self, mean: float = 0.0, spread: float = 1.0) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(float(mean)))
        self.register_buffer("spread", torch.tensor(float(spread)))

    def forward(self, standardised: Tensor) -> Tensor:
        return standardised * self.spread + self.mean


def mlp(widths: Sequence[int], label_scale: Sequence[float] | None = None) -> nn.Sequential:
    """Saved models hold these arguments and no code, so the layers must stay as they are."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())][:-1]
    return nn.Sequential(*layers, *([Rescale(*label_scale)] if label_scale else []))


def built(seed: int, build: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
    """Leaves torch's generator as it was. A CrossValidator's threads share that generator."""
    with _generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        module = build(*arguments)
    wanted = "a function that returns an nn.Module"
    checks.require(isinstance(module, nn.Module), "module", build, wanted)
    return module


def class_loss(returned: Any, labels: Tensor) -> Tensor:
    """Cross-entropy for each row, from one logit for each class or from a binary model's one."""
    output = select_output(returned, None)
    if output.numel() != len(output):
        return F.cross_entropy(output, labels, reduction="none")
    if labels.min() < 0 or labels.max() > 1:
        raise DataError(
            f"the labels run from {labels.min():g} to {labels.max():g}, but the module has one "
            "output, for the labels 0 and 1. Give it one output for each class."
        )
    targets = labels.reshape(-1).to(output.dtype)
    return F.binary_cross_entropy_with_logits(output.reshape(-1), targets, reduction="none")


def class_outputs(output: Tensor) -> dict[str, Tensor]:
    logits = F.pad(output, (1, 0)) if output.shape[1] == 1 else output
    # BinaryClassificationEvaluator ranks by the second entry alone, so it must be the log-odds.
    odds = logits[:, 1:] - logits[:, :1]
    top, best = logits.max(dim=1)
    return {
        "raw": torch.cat([-odds, odds], dim=1) if logits.shape[1] == 2 else logits,
        "shares": logits.softmax(dim=1),
        "best": torch.where(top.isnan(), top, best),
    }


def regression_outputs(output: Tensor) -> dict[str, Tensor]:
    if output.shape[1] != 1:
        raise ConfigError(
            f"the module returns {output.shape[1]} numbers a row, but a TorchRegressionModel needs "
            "one. Use st.predict for several."
        )
    return {"value": output}
