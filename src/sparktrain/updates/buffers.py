"""Merging a model's buffers, which bypass the reducers."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from sparktrain import checks
from sparktrain.errors import ConfigError
from sparktrain.updates.pool import Pool

_PREFIX = "buffer/"


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Buffers outside the state dict are caches, and stay each worker's own."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def refuse_new_buffers(names: Collection[str]) -> None:
    if names:
        raise ConfigError(
            f"forward created the buffers {checks.some_of(sorted(names))}, so workers cannot merge "
            "them. Give each a tensor in __init__, or register it with persistent=False."
        )


class Buffers:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._count = model, len(list(model.buffers()))
        self.start = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
        # By owner, because a module may rebind a buffer instead of writing into it.
        places = {name: name.rpartition(".") for name in self.start}
        self._places = {n: (model.get_submodule(p[0]), p[2]) for n, p in places.items()}

    def current(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in self._places.items()}

    def offer(self, pool: Pool, weight: float) -> None:
        """Add the buffers that this round changed."""
        if (count := len(list(self._model.buffers()))) != self._count:
            refuse_new_buffers(saved_buffers(self._model).keys() - self.start.keys())
            self._count = count
        for name, buffer in self.current().items():
            start = self.start[name]
            if buffer.shape != start.shape:
                raise ConfigError(
                    f"the buffer {name!r} changed its shape in training, so workers cannot merge "
                    "it. Give it a fixed shape, or register it with persistent=False."
                )
            if not torch.equal(buffer, start) and not _equal_but_for_nan(buffer, start):
                pool.put(_PREFIX + name, buffer, weight)

    def merged(self, pool: Pool, total_weight: float) -> dict[str, Tensor]:
        changed = {}
        for name in (name for name in self.start if _PREFIX + name in pool.values):
            key = _PREFIX + name
            whole = Pool({key: pool.values[key]}, {key: pool.weights[key]})
            unchanged_weight = total_weight - pool.weights[key]
            if unchanged_weight > 1e-6 * total_weight:
                whole.put(key, self.start[name], unchanged_weight)
            changed[name] = whole.result(key)
        return changed

    def adopt(self, changed: dict[str, Tensor]) -> None:
        """Set the changed buffers, and put the others back to the round's start."""
        for name, start in self.start.items():
            if name in changed:
                start.copy_(changed[name])
            getattr(*self._places[name]).data.copy_(start)


def _equal_but_for_nan(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())
