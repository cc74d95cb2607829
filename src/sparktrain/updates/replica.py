"""One copy of the model with its optimizers, and applying a round's result to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sparktrain.config import TrainingConfig
from sparktrain.updates import optimizers
from sparktrain.updates.buffers import Buffers, refuse_new_buffers
from sparktrain.updates.contribution import Merged
from sparktrain.updates.flat import FlatParameters, mark_trainable
from sparktrain.updates.gradients import penalise_and_clip
from sparktrain.updates.pool import Pool
from sparktrain.updates.strategy import UpdatesStrategy

Tensors = dict[str, Tensor]
GroupSettings = Sequence[Mapping[str, Any]]

_STATE = "state/"


@dataclass(frozen=True)
class Snapshot:
    """The tensors that a fit needs to go on. Frozen parameters never change, and are left out."""

    weights: Tensors = field(default_factory=dict)
    optimizer: Tensors = field(default_factory=dict)
    outer: Tensors = field(default_factory=dict)


class Replica:
    def __init__(self, model: nn.Module, config: TrainingConfig, strategy: UpdatesStrategy) -> None:
        self.model, self.strategy, self._config = model, strategy, config
        self.named = mark_trainable(model, config.trainable)
        self.flat = FlatParameters(self.named.values())
        self.buffers = Buffers(model)
        self._optimizer = optimizers.local_optimizer(model, self.flat.parameters, config)
        optimizers.scale_adaptive_rates(self._optimizer, strategy.adaptive_lr_scale)
        self._fresh_state = _copied(optimizers.export_state(self._optimizer, self.named))
        self._adjusts_gradients = bool(config.l1 or config.l2 or config.clip_norm)
        self._sparse = optimizers.sparse_parameters(model)
        self._outer = None
        if strategy.outer_optimizer is not None:
            self._outer_values = self.flat.start.clone().requires_grad_()
            own: list[Tensor] = [self._outer_values]
            self._outer = optimizers.build_optimizer(
                "outer_optimizer", strategy.outer_optimizer, own, own
            )

    def step(self, settings: GroupSettings | None) -> None:
        """Run the local optimizer on the present gradients, with the schedule's settings."""
        if settings is not None:
            for group, scheduled in zip(self._optimizer.param_groups, settings, strict=True):
                group.update(scheduled)
            optimizers.scale_adaptive_rates(self._optimizer, self.strategy.adaptive_lr_scale)
        if self._adjusts_gradients:
            penalise_and_clip(self.flat.parameters, self._config)
        self._optimizer.step()

    def clear_gradients(self) -> None:
        for parameter in self.flat.parameters:
            parameter.grad = None

    def apply(self, merged: Merged, settings: GroupSettings | None, keep_own: bool = False) -> bool:
        """Apply a round's result. If anything in it is not finite, discard it and return False.

        `keep_own` says that the model already holds the result, to the last bit.
        """
        buffers = self.buffers.merged(merged.pool, merged.weight)
        valid = merged.valid and all(map(_finite, buffers.values()))
        if valid and merged.values is not None:
            values = self._next_values(merged, settings, keep_own)
            if valid := _finite(values):
                self.flat.start.copy_(values)
        self.flat.rewind()
        self.buffers.adopt({} if not valid else self.buffers.current() if keep_own else buffers)
        if valid:
            self.adopt_state(merged.pool)
        if self.strategy.optimizer_state == "reset":
            optimizers.import_state(self._optimizer, self.named, _copied(self._fresh_state))
        return valid

    def _next_values(self, merged: Merged, settings: GroupSettings | None, own: bool) -> Tensor:
        """The parameters after the round. Uses the merged tensor as scratch space."""
        assert merged.values is not None
        values = merged.values.to(self.flat.start)
        if self.strategy.update == "gradient":
            if not _finite(values):
                return values
            self._step_on(values, merged.touched, settings)
        elif self._outer is not None:
            self._outer_values.data.copy_(self.flat.start)
            self._outer_values.grad = values.neg_()
            self._outer.step()
            return self._outer_values.data
        elif not own:
            return values.add_(self.flat.start)
        self.flat.write_values(values)
        return values

    def _step_on(self, values: Tensor, touched: list[bool], settings: GroupSettings | None) -> None:
        views = self.flat.views(values)
        for parameter, view, used in zip(self.flat.parameters, views, touched, strict=True):
            gradient = view.to(parameter.dtype) if used else None
            is_sparse = gradient is not None and parameter in self._sparse
            parameter.grad = view.to(parameter.dtype).to_sparse(1) if is_sparse else gradient
        self.step(settings)
        self.clear_gradients()

    @property
    def state_drifts(self) -> bool:
        """Whether workers' optimizer states come apart within a round, and outlive it."""
        return self.strategy.update == "delta" and self.strategy.optimizer_state != "reset"

    def offer_state(self, pool: Pool, weight: float) -> None:
        if weight > 0 and self.state_drifts:
            for key, tensor in optimizers.export_state(self._optimizer, self.named).items():
                pool.put(_STATE + key, tensor, weight)

    def adopt_state(self, pool: Pool) -> None:
        if state := pool.results(_STATE):
            optimizers.import_state(self._optimizer, self.named, state)

    def weights(self) -> Tensors:
        return _copied(self.named | self.buffers.start)

    def snapshot(self) -> Snapshot:
        outer = {}
        if self._outer is not None:
            outer = optimizers.export_state(self._outer, {"flat": self._outer_values})
        state = optimizers.export_state(self._optimizer, self.named)
        return Snapshot(self.weights(), _copied(state), _copied(outer))

    def restore(self, snapshot: Snapshot) -> None:
        load_weights(self.model, snapshot.weights)
        self.flat.commit()
        self.buffers.adopt(self.buffers.current())
        if snapshot.optimizer:
            optimizers.import_state(self._optimizer, self.named, _copied(snapshot.optimizer))
        if snapshot.outer and self._outer is not None:
            optimizers.import_state(
                self._outer, {"flat": self._outer_values}, _copied(snapshot.outer)
            )


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    held: Tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    refuse_new_buffers(weights.keys() - held.keys())
    for name, tensor in weights.items():
        held[name].data.copy_(tensor)
    return model


def _copied(tensors: Mapping[str, Tensor]) -> Tensors:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def _finite(tensor: Tensor) -> bool:
    # A sum is several times faster than isfinite, which only has to rule out its overflow.
    return math.isfinite(tensor.sum()) or bool(torch.isfinite(tensor).all())
