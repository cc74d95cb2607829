"""The objective of a LightningModule, whose steps take the place of `forward` and a loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sparktrain.core.lightning.steps import StepLoss
from sparktrain.core.lightning.trainer import StepTrainer
from sparktrain.core.records import Position
from sparktrain.data.batch import Batch
from sparktrain.model.forward import select_output
from sparktrain.model.loss.head import Head
from sparktrain.model.loss.objective import Objective
from sparktrain.model.metrics.custom import TorchMetric
from sparktrain.model.metrics.names import is_scalar
from sparktrain.worker.spec import WorkerSpec


class LightningObjective(Objective):
    """To all else, the module is a model that returns its own loss."""

    def __init__(self, spec: WorkerSpec, device: torch.device) -> None:
        assert isinstance(spec.config.loss, StepLoss)
        super().__init__(spec.model.to(device), replace(spec.config, loss=None), spec.plan, device)
        self.has_loss = True
        self._step_loss = spec.config.loss
        self._trainer = StepTrainer(self.model)
        self._needs_outputs = any(
            not isinstance(m, str) or not (m == "loss" or is_scalar(m))
            for m in spec.metrics.values()
        )

    def move_to(self, position: Position, rank: int, workers: int) -> None:
        super().move_to(position, rank, workers)
        trainer = self._trainer
        trainer.reset_metrics()
        trainer.current_epoch = position.epoch
        trainer.global_step = position.iteration
        trainer.batch_idx = position.step * self._config.accumulate
        trainer.global_rank = rank
        trainer.world_size = workers

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self._trainer.training = False
        self._trainer.batch_idx = 0
        self._trainer.reset_metrics()
        with super().evaluating():
            yield
        self._trainer.training = True

    @contextmanager
    def stepping(self, batch: Batch) -> Iterator[None]:
        with self._trainer.attached():
            yield
        for name, (value, rows) in self._trainer.logged.items():
            if isinstance(value, nn.Module):
                self.scalars.add_metric(name, partial(TorchMetric.counted_by, value))
            else:
                number = value.reshape(()) if isinstance(value, Tensor) else value
                self.scalars.add({name: number}, rows or batch.rows)
        if self._trainer.training:
            self._trainer.global_step += self._trainer.batch_idx % self._config.accumulate == 0

    def output(self, batch: Batch, call: object = None) -> Any:
        def step(*_: object, **__: object) -> dict[str, Any]:
            return {"loss": self._step_loss(self.model, batch)}

        with self.stepping(batch):
            watcher = self.heads[0].watcher
            output = watcher.watch(lambda: self.forward(batch, {}, step), batch.rows, batch.labels)
        if self._needs_outputs and self._trainer.validating:
            output["logits"] = select_output(self.forward(batch, {}, self.model), None)
        return output

    def mean(self, head: Head, output: Any, batch: Batch, thorough: bool) -> tuple[Tensor, float]:
        if output["loss"] is None:
            return torch.zeros((), device=self.device), 0.0
        return super().mean(head, output, batch, thorough)
