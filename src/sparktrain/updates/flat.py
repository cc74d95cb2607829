"""The trainable parameters as one flat buffer."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import reduce

import torch
from torch import Tensor, nn

from sparktrain import checks
from sparktrain.errors import ConfigError


def matching(model: nn.Module, setting: str, pattern: str) -> list[nn.Parameter]:
    """A tied parameter answers to each of its names."""
    named = dict(model.named_parameters(remove_duplicate=False))
    found = [p for name, p in named.items() if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        raise ConfigError(
            f"{setting}: {pattern!r} matches no parameter.{checks.near_misses(pattern, named)} "
            f"Use names or glob patterns over {checks.some_of(named)}."
        )
    return found


def mark_trainable(model: nn.Module, patterns: str | Sequence[str] | None) -> dict[str, Tensor]:
    """Set `requires_grad` from the patterns, and return the parameters that have it."""
    if patterns is not None:
        listed = [patterns] if isinstance(patterns, str) else patterns
        chosen = {p for pattern in listed for p in matching(model, "trainable", pattern)}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in chosen and parameter.is_floating_point())
    trainable: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    if not trainable:
        raise ConfigError("the model has no trainable parameter. Name some with trainable=.")
    if complex_names := [name for name, p in trainable.items() if p.is_complex()]:
        raise ConfigError(
            f"the parameters {checks.some_of(complex_names)} are complex. Store them as real "
            "pairs, and use torch.view_as_complex in forward."
        )
    return trainable


class FlatParameters:
    """`start` holds the values at the start of the round.

    The model keeps its own tensors. Pointing them into the buffer would save no pass over it, and
    would break mixed dtypes, memory formats and cuDNN's own flattening.
    """

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.parameters = list(parameters)
        self._sizes = [p.numel() for p in self.parameters]
        dtype = reduce(torch.promote_types, (p.dtype for p in self.parameters), torch.float32)
        self.start = torch.empty(sum(self._sizes), dtype=dtype, device=self.parameters[0].device)
        self._start_views = self.views(self.start)
        self.commit()

    def views(self, flat: Tensor) -> list[Tensor]:
        pieces = zip(flat.split(self._sizes), self.parameters, strict=True)
        return [piece.view(parameter.shape) for piece, parameter in pieces]

    def write_values(self, out: Tensor) -> None:
        for view, parameter in zip(self.views(out), self.parameters, strict=True):
            view.copy_(parameter.data)

    def write_delta(self, out: Tensor) -> None:
        for view, p, start in zip(self.views(out), self.parameters, self._start_views, strict=True):
            torch.sub(p.data, start, out=view)

    def write_gradients(self, out: Tensor) -> None:
        for view, parameter in zip(self.views(out), self.parameters, strict=True):
            if parameter.grad is None:
                view.zero_()
            else:
                view.copy_(parameter.grad.to_dense())

    def commit(self) -> None:
        """Make the model's values the start of the next round."""
        for view, parameter in zip(self._start_views, self.parameters, strict=True):
            view.copy_(parameter.data)

    def rewind(self) -> None:
        """Give the model the values of `start`."""
        for view, parameter in zip(self._start_views, self.parameters, strict=True):
            parameter.data.copy_(view)
            if parameter.dtype != view.dtype:
                view.copy_(parameter.data)
