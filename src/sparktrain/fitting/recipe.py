"""A trainer's arguments, checked against each other before any work starts."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from torch.optim import Optimizer

from sparktrain import checks
from sparktrain.config import TrainingConfig
from sparktrain.data.order import Batching
from sparktrain.data.plan import float_type, plan_table, sources_of
from sparktrain.errors import ConfigError
from sparktrain.stopping.config import EarlyStoppingConfig, score_name, worker_metrics
from sparktrain.stopping.listener import EarlyStoppingListener
from sparktrain.updates import defaults
from sparktrain.updates.flat import mark_trainable
from sparktrain.updates.optimizers import build_optimizer, local_optimizer
from sparktrain.updates.replica import Tensors, load_weights
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.forward import check_arguments
from sparktrain.worker.hooks import TrainingListener
from sparktrain.worker.metrics.names import check_metrics, split
from sparktrain.worker.models import private_copy
from sparktrain.worker.objective import check_masks_apply
from sparktrain.worker.task import Task


@dataclass(frozen=True)
class Recipe:
    """`model` is our own copy, which keeps the caller's weights and `requires_grad` flags."""

    model: nn.Module
    config: TrainingConfig
    stopping: EarlyStoppingConfig
    strategy: UpdatesStrategy | None = None
    listeners: Sequence[Any] = ()
    checkpoint_dir: str | PathLike[str] | None = field(default=None, repr=False)  # May hold a key.

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", private_copy(self.model))
        for name, kind, wanted in (
            ("config", TrainingConfig, "an st.TrainingConfig"),
            ("stopping", EarlyStoppingConfig, "an st.EarlyStoppingConfig"),
            ("strategy", UpdatesStrategy | None, "an st.UpdatesStrategy, or None"),
            ("listeners", list | tuple, "a list of listeners"),
            ("checkpoint_dir", str | PathLike | None, "a path or a URI"),
        ):
            checks.require(isinstance(getattr(self, name), kind), name, getattr(self, name), wanted)
        for listener in self.listeners:
            usable = isinstance(listener, EarlyStoppingListener | TrainingListener)
            wanted = "instances of st.EarlyStoppingListener or st.TrainingListener"
            checks.require(usable, "listeners", listener, wanted)
        check_metrics("score", worker_metrics(self.stopping), self.config)
        self.optimizer()
        if self.strategy and self.strategy.outer_optimizer:
            flat = [torch.zeros(1, requires_grad=True)]
            build_optimizer("outer_optimizer", self.strategy.outer_optimizer, flat, flat)

    def task(self, type_of: Callable[[str], pa.DataType], device: str, validates: bool) -> Task:
        metrics = worker_metrics(self.stopping)
        if not validates and metrics and self.stopping.score != "loss":
            name = score_name(self.stopping)
            remedy = "'loss'" if split(name)[1] == "loss" else "'loss' or a function"
            raise ConfigError(
                f"score={name!r} needs validation data. Pass fit(..., validation=0.1), or score by "
                f"{remedy}."
            )
        config = self.config
        plan = plan_table(sources_of(config), config.collate, type_of, float_type(self.model))
        check_arguments(self.model, plan)
        check_masks_apply(config, plan)
        on_workers = [each for each in self.listeners if isinstance(each, TrainingListener)]
        return Task(self._stand_in(), config, plan, metrics, on_workers, device)

    def optimizer(self) -> Optimizer:
        """One like the workers'."""
        model = self._stand_in()
        trainable = mark_trainable(model, self.config.trainable)
        return local_optimizer(model, list(trainable.values()), self.config)

    def frozen_names(self) -> list[str]:
        model = self._stand_in()
        trainable = mark_trainable(model, self.config.trainable)
        return [name for name, _ in model.named_parameters() if name not in trainable]

    @property
    def driver_listeners(self) -> list[EarlyStoppingListener]:
        return [each for each in self.listeners if isinstance(each, EarlyStoppingListener)]

    def batching(self, engine: str) -> Batching:
        config = self.config
        steps = self.strategy.local_steps if self.strategy else defaults.longest_round(engine)
        normalises = any(
            "BatchNorm" in c.__name__ for m in self.model.modules() for c in type(m).mro()
        )
        window = Batching.window_for(steps * config.batch_size)
        return Batching(config.batch_size, window, config.shuffle, config.seed, normalises)

    def model_with(self, weights: Tensors) -> nn.Module:
        return load_weights(copy.deepcopy(self.model), weights).eval()

    def _stand_in(self) -> nn.Module:
        """A copy of the model whose tensors share its memory."""
        shared = {id(p): copy.copy(p) for p in self.model.parameters()}
        return copy.deepcopy(self.model, shared | {id(b): b for b in self.model.buffers()})
