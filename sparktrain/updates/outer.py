"""The outer optimizer, which takes the workers' negated mean delta as its gradient."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from sparktrain.core import private_apis
from sparktrain.core.config import OptimizerFactory
from sparktrain.model.weights import Tensors, as_real, copied
from sparktrain.updates.optim import optimizers
from sparktrain.updates.optim.row_kernels import read_rows, write_rows
from sparktrain.updates.replica import Replica

_FLAT = "flat"
_MOMENTUM = "|SGD|momentum_buffer|tensor"
_PIECE_ELEMENTS = 2**18


def is_plain_sgd(factory: OptimizerFactory) -> bool:
    """Whether it is SGD, and leaves a value at rest that has neither a delta nor momentum."""
    optimizer = _build(factory, torch.zeros(1))
    if type(optimizer) is not SGD or private_apis.has_step_hooks(optimizer):
        return False
    return not any(group["weight_decay"] or group["dampening"] for group in optimizer.param_groups)


class OuterOptimizer:
    """Any optimizer, on a copy of the flat parameters."""

    def __init__(self, factory: OptimizerFactory, replica: Replica) -> None:
        self._named = replica.named
        self._values = replica.flat.start.clone()
        self._optimizer = _build(factory, self._values)

    def step(self, start: Tensor, delta: Tensor) -> Tensor:
        """The next flat parameters. Uses `delta` as scratch space."""
        self._values.data.copy_(start)
        self._values.grad = delta.neg_()
        private_apis.step(self._optimizer)
        self._values.grad = None
        return self._values.data

    def export(self) -> Tensors:
        """The state itself, and no copy."""
        return optimizers.export_state(self._optimizer, {_FLAT: self._values})

    def load(self, state: Mapping[str, Tensor]) -> None:
        state = copied(_rearranged(state, self._named, ()))
        optimizers.import_state(self._optimizer, {_FLAT: self._values}, state)


class OuterSGD:
    """As `OuterOptimizer`. SGD can step a piece at a time, so it needs no copy, and takes rows.

    A table's momentum is lazy, as in SparseAdam: a row's is used and decays only in the rounds
    that touch the row. Otherwise every row that was ever touched would move in every round.
    """

    def __init__(self, factory: OptimizerFactory, replica: Replica) -> None:
        self._replica = replica
        self._piece = replica.flat.start.new_zeros(1)
        self._optimizer = _build(factory, self._piece)
        self._momentum: Tensors = {}
        if self._optimizer.param_groups[0]["momentum"]:
            self._momentum[_FLAT + _MOMENTUM] = torch.zeros_like(replica.flat.start)
            for name, table in replica.tables.items():
                self._momentum[name + _MOMENTUM] = torch.zeros_like(table.start, dtype=table.dtype)

    def step(self, start: Tensor, delta: Tensor) -> Tensor:
        momentum = self._momentum.get(_FLAT + _MOMENTUM)
        for first in range(0, len(start), _PIECE_ELEMENTS):
            piece = slice(first, first + _PIECE_ELEMENTS)
            self._step(start[piece], delta[piece], None if momentum is None else momentum[piece])
        return delta

    def step_rows(self, name: str, rows: Tensor, start: Tensor, delta: Tensor) -> Tensor:
        """As `step`, for these rows of a table."""
        if (momentum := self._momentum.get(name + _MOMENTUM)) is None:
            self._step(start, delta, None)
        else:
            self._step(start, delta, in_rows := read_rows(momentum, rows))
            write_rows(momentum, rows, in_rows)
        return delta

    def _step(self, start: Tensor, delta: Tensor, momentum: Tensor | None) -> None:
        """Leaves the new values in `delta`."""
        self._piece.data = start.clone()
        self._piece.grad = delta.neg_()
        self._optimizer.state[self._piece]["momentum_buffer"] = momentum
        private_apis.step(self._optimizer)
        self._piece.grad = None
        delta.copy_(self._piece.data)

    def export(self) -> Tensors:
        return self._momentum

    def load(self, state: Mapping[str, Tensor]) -> None:
        state = _rearranged(state, self._replica.named, self._replica.tables)
        for key in self._momentum.keys() & state.keys():
            self._momentum[key].copy_(state[key])


def _rearranged(
    state: Mapping[str, Tensor], named: Tensors, tables: Collection[str]
) -> Mapping[str, Tensor]:
    """An earlier fit may have had a table among its flat parameters, or the other way round."""
    apart = {name: state[name + _MOMENTUM] for name in named if name + _MOMENTUM in state}
    if _FLAT + _MOMENTUM not in state or apart.keys() == set(tables):
        return state
    sizes = {name: as_real(p).numel() for name, p in named.items() if name not in apart}
    pieces = state[_FLAT + _MOMENTUM].split(list(sizes.values()))
    by_name = apart | dict(zip(sizes, pieces, strict=True))
    flat = [by_name[name].flatten() for name in named if name not in tables]
    return {
        _FLAT + _MOMENTUM: torch.cat([torch.zeros(0), *flat]),
        **{name + _MOMENTUM: by_name[name].view(named[name].shape) for name in tables},
    }


def _build(factory: OptimizerFactory, values: Tensor) -> Optimizer:
    parameters = [values.requires_grad_()]
    return optimizers.build_optimizer("outer_optimizer", factory, parameters, parameters)
