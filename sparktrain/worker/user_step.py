"""A training step that the user wrote: `TrainingConfig(train_step=...)`."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sparktrain.core import watchdog
from sparktrain.core.config import TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.data.batch import Batch
from sparktrain.model.forward import describe
from sparktrain.model.hooks import Hooks, Step
from sparktrain.model.loss.mean import Mean, reduced
from sparktrain.model.loss.objective import Objective
from sparktrain.updates.optim.local_optimizer import GroupSettings
from sparktrain.updates.optim.optimizers import parameters_of
from sparktrain.updates.replica import Replica
from sparktrain.updates.synchronizer import StepObserver, StepResult
from sparktrain.worker.step import TrainStep


class UserStep(TrainStep):
    """Calls the user's function. Whatever that does to the parameters is the step's delta.

    Listeners hear of the forward pass and the gradients when the function has returned.
    """

    def __init__(
        self, replica: Replica, objective: Objective, config: TrainingConfig, hooks: Hooks
    ) -> None:
        super().__init__(replica, objective, config, hooks)
        optimizers = replica.optimizer.optimizers
        self._optimizers: Any = optimizers.get(None, optimizers)
        self._names = {parameter: name for name, parameter in replica.named.items()}
        self._gradients: dict[str, Tensor] = {}
        for optimizer in optimizers.values():
            optimizer.register_step_pre_hook(self._before_optimizer)
            self._masters.swap_in_steps_of(optimizer)

    def __call__(
        self,
        batches: list[Batch],
        settings: GroupSettings | None,
        record: Step | None,
        observer: StepObserver,
    ) -> StepResult:
        (batch,) = batches
        weights = batch.on_cpu.weights
        weight = float(batch.rows if weights is None else weights.sum())
        if weight == 0:
            return StepResult(torch.zeros((), device=self._objective.device), weight)
        named = self._replica.named
        before = self._hooks.copy_parameters(named)
        self._replica.optimizer.with_settings(settings)
        observer.before_optimizer()
        with nullcontext() if record is None else self._hooks.recording_activations(record):
            returned = self.run(batch)
        loss, weight = _loss_in(returned, weight)
        observer.after_optimizer(weight)
        loss = loss.detach().to(self._objective.device)
        if isinstance(returned, Mapping):
            self._objective.add_scalars(returned, weight)
        if record is not None:
            record.loss = loss.item()
            self._hooks.call("on_forward_pass", record)
            record.gradients = self._gradients
            self._gradients = {}
            self._hooks.call("on_gradient_calculation", record)
            record.updates = self._hooks.updates_since(before, named)
            self._hooks.call("on_backward_pass", record)
        self.zero_grad()
        return StepResult(loss, weight)

    def run(self, batch: Batch) -> Any:
        assert self._config.train_step is not None
        watchdog.tick()
        precision: AbstractContextManager[object] = nullcontext()
        if self._config.precision is not None:
            # The cache would serve weights from before an optimizer's step to the pass after it.
            device = self._objective.device.type
            precision = torch.autocast(device, torch.bfloat16, cache_enabled=False)
        with precision, self._objective.stepping(batch):
            return self._config.train_step(self._model, batch, self._optimizers)

    def _before_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        self._drop_gradients_of_replaced()
        if "on_gradient_calculation" in self._hooks:
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    self._gradients[self._names[parameter]] = parameter.grad.clone()


def _loss_in(returned: Any, rows_weight: float) -> tuple[Tensor, float]:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    if isinstance(loss, Mean):
        return reduced(loss)
    if isinstance(loss, Real):
        return torch.tensor(float(loss)), rows_weight
    if isinstance(loss, Tensor) and loss.numel() == 1:
        return loss.reshape(()), rows_weight
    found = f"the keys {list(returned)}" if loss is None and returned else describe(loss)
    raise ConfigError(
        f"train_step returned {found}. Return the loss as one number or an st.Mean, or a dict "
        "with 'loss' and other scalars."
    )
