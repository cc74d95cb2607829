"""Numbers that a model or a step reports beside its loss, averaged without stopping the device."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from sparktrain.core.config import Key
from sparktrain.core.errors import ConfigError
from sparktrain.model.forward import named_outputs
from sparktrain.model.loss.mean import Mean, reduced


class MetricState(Protocol):
    """A number that is no mean, such as an AUROC, as the counts from which it follows."""

    def merge(self, other: Self) -> None: ...

    def compute(self, name: str) -> Any: ...


class ScalarMeans:
    """Weighted means by name. Tensors are summed where they are, and read once, by `take`."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor | float] = {}
        self._weights: dict[str, float] = {}
        self._counting: dict[str, Callable[[], MetricState]] = {}
        self._states: dict[str, MetricState] = {}

    def add(self, scalars: Mapping[str, Tensor | float | Mean], weight: float) -> None:
        """An `st.Mean` weighs its own count."""
        for name, given in scalars.items():
            value, count = reduced(given) if isinstance(given, Mean) else (given, weight)
            number = value.detach().double() if isinstance(value, Tensor) else float(value)
            self._add(name, number * count if count else 0.0, count)

    @property
    def names(self) -> list[str]:
        """Also of those for which nothing has counted yet."""
        return [*self._sums, *self._counting, *self._states]

    def add_metric(self, name: str, state: Callable[[], MetricState]) -> None:
        """A metric that goes on counting. `take` asks for its state."""
        self._counting[name] = state

    def merge(self, other: "ScalarMeans") -> "ScalarMeans":
        for name, state in other._states.items():
            if self._states.setdefault(name, state) is not state:
                self._states[name].merge(state)
        for name, total in other._sums.items():
            self._add(name, total, other._weights[name])
        return self

    def take(self) -> "ScalarMeans":
        """All that was added, as plain numbers. This object starts again."""
        taken = ScalarMeans()
        taken._sums = {name: float(total) for name, total in self._sums.items()}
        taken._weights = self._weights
        taken._states = {name: state() for name, state in self._counting.items()}
        self._counting = {}
        self._sums = {}
        self._weights = {}
        return taken

    def compute(self) -> dict[str, float]:
        counted = {name: weight for name, weight in self._weights.items() if weight}
        means = {name: float(self._sums[name]) / weight for name, weight in counted.items()}
        return means | {name: _computed(name, state) for name, state in self._states.items()}

    def _add(self, name: str, total: Tensor | float, weight: float) -> None:
        self._sums[name] = self._sums.get(name, 0.0) + total
        self._weights[name] = self._weights.get(name, 0.0) + weight


def _computed(name: str, state: MetricState) -> float:
    if (value := torch.as_tensor(state.compute(name), dtype=torch.float64)).numel() != 1:
        raise ConfigError(
            f"the logged metric {name!r} has {value.numel()} values. Log one that has one, or pass "
            "it in EarlyStoppingConfig(metrics=)."
        )
    return value.item()


def scalars_in(output: Any, heads: Collection[Key] = ()) -> dict[str, Tensor | float | Mean]:
    """The named numbers in what `forward` or a step returned, but for the loss and the heads."""
    return {
        name: value
        for name, value in named_outputs(output).items()
        if isinstance(name, str) and name != "loss" and name not in heads and _is_number(value)
    }


def _is_number(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.ndim and not value.is_complex()
    return isinstance(value, int | float | Mean)
