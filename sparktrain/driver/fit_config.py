"""A trainer's arguments, checked against each other before any work starts."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sparktrain.core import checks
from sparktrain.core.config import TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.core.lightning.steps import StepLoss
from sparktrain.data.sampler import SamplerConfig
from sparktrain.data.schema import ReadSpec, float_type
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener
from sparktrain.driver.stopping.config import (
    EarlyStoppingConfig,
    score_name,
    watched_metrics,
    worker_metrics,
)
from sparktrain.model.copying.building import (
    Model,
    RunOnExecutor,
    copy_model,
    describe,
    is_function,
    private_copy_with,
)
from sparktrain.model.copying.skeleton import has_batch_norm
from sparktrain.model.forward import check_arguments
from sparktrain.model.hooks import TrainingListener
from sparktrain.model.loss import loss_parameters
from sparktrain.model.loss.objective import check_masks_apply
from sparktrain.model.metrics.names import check_metrics, split
from sparktrain.model.trained import TrainedModel
from sparktrain.model.weights import Tensors
from sparktrain.updates import defaults
from sparktrain.updates.fold import linear_form
from sparktrain.updates.optim.optimizers import (
    Optimizers,
    build_optimizer,
    local_optimizers,
    mark_trainable,
)
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.engine import Capabilities
from sparktrain.worker.spec import WorkerSpec

# As `st.evaluate`, on rows that it knows. The config must read the columns that the fit's does.
Scorer = Callable[[nn.Module, TrainingConfig, Mapping[str, Any]], dict[str, Any]]


class _UnfilledState(TorchFunctionMode):
    """Adagrad fills its state as it is built. Left unwritten, that takes no time and no memory."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.full_like and args and isinstance(args[0], nn.Parameter):
            return torch.empty_like(args[0])
        return function(*args, **kwargs or {})


class FitConfig:
    """All that a trainer was given for its fits, apart from the cluster and the rows.

    `model` is a private copy, which keeps the caller's weights and `requires_grad` flags. Where the
    config or a worker's listener refers to the caller's model, ours refers to that copy. A model
    that is given as a function has no `model` until `for_fit` supplies its skeleton.
    """

    model: nn.Module
    accept_changes = False
    # Called at the end with the best model and a `Scorer` of the validation rows.
    review: Callable[[Any, Scorer], object] | None = None
    _function: Callable[[], nn.Module] | None = None

    def __init__(
        self,
        model: Model,
        config: TrainingConfig,
        stopping: EarlyStoppingConfig,
        strategy: UpdatesStrategy | None = None,
        listeners: Sequence[Any] = (),
        checkpoint_dir: str | PathLike[str] | None = None,
        accept_changes: bool = False,
    ) -> None:
        for name, value, kind, wanted in (
            ("config", config, TrainingConfig, "an st.TrainingConfig"),
            ("stopping", stopping, EarlyStoppingConfig, "an st.EarlyStoppingConfig"),
            ("strategy", strategy, UpdatesStrategy | None, "an st.UpdatesStrategy, or None"),
            ("listeners", listeners, list | tuple, "a list of listeners"),
            ("checkpoint_dir", checkpoint_dir, str | PathLike | None, "a path or a URI"),
            ("accept_changes", accept_changes, bool, "True or False"),
        ):
            checks.require(isinstance(value, kind), name, value, wanted)
        for listener in listeners:
            usable = isinstance(listener, EarlyStoppingListener | TrainingListener)
            wanted = "instances of st.EarlyStoppingListener or st.TrainingListener"
            checks.require(usable, "listeners", listener, wanted)
        self.stopping = stopping
        self.strategy = strategy
        self.checkpoint_dir = checkpoint_dir
        self.accept_changes = accept_changes
        self.driver_listeners = [x for x in listeners if isinstance(x, EarlyStoppingListener)]
        on_workers = [x for x in listeners if isinstance(x, TrainingListener)]
        self.config = config
        self._worker_listeners = on_workers
        check_metrics("score", worker_metrics(stopping), config)
        check_metrics("metrics", watched_metrics(stopping), config)
        if is_function(model):
            if isinstance(config.loss, StepLoss):
                raise ConfigError(
                    "a config of from_lightning needs the LightningModule itself as the model, "
                    "and not a function, because the driver calls configure_optimizers too."
                )
            self._function = model
        else:
            copies = private_copy_with(model, config.seed, config, on_workers)
            self.model, self.config, self._worker_listeners = copies
            loss_parameters.adopt(self.model, self.config.loss)
            self.optimizers()
        if strategy is not None:
            self.check_strategy(strategy)
        if strategy and strategy.outer_optimizer:
            flat = [torch.zeros(1, requires_grad=True)]
            build_optimizer("outer_optimizer", strategy.outer_optimizer, flat, flat)

    def for_fit(self, run: RunOnExecutor) -> "FitConfig":
        """A copy for one fit. If the model is a function, `run` calls it where that may be done."""
        copied = copy.copy(self)
        if self._function is not None:
            trainable = partial(mark_trainable, patterns=self.config.trainable)
            copied.model = describe(self._function, self.config.seed, run, trainable)
            loss_parameters.adopt(copied.model, self.config.loss)
        return copied

    def worker_spec(
        self, type_of: Callable[[str], pa.DataType], device: str, validates: bool
    ) -> WorkerSpec:
        metrics = worker_metrics(self.stopping)
        if not validates and metrics and self.stopping.score != "loss":
            name = score_name(self.stopping)
            remedy = "'loss'" if split(name)[1] == "loss" else "'loss' or a function"
            raise ConfigError(
                f"score={name!r} needs validation data. Pass fit(..., validation=0.1), or score by "
                f"{remedy}."
            )
        if (watched := watched_metrics(self.stopping)) and not validates:
            raise ConfigError(
                f"metrics={list(watched)} need validation data. Pass fit(..., validation=0.1)."
            )
        metrics |= watched
        config = self.config
        plan = ReadSpec.of(config).plan(type_of, float_type(self.model))
        calls_forward = config.train_step is None or (
            validates and metrics and not config.validation_step
        )
        if calls_forward and not isinstance(config.loss, StepLoss):
            check_arguments(self.model, plan)
        check_masks_apply(config, plan)
        model, config, listeners = copy_model(
            self.model, config, self._worker_listeners, share_memory=True
        )
        mark_trainable(model, config.trainable)
        plan = replace(plan, collate=config.collate)
        if plan.batching is not None and has_batch_norm(self.model):
            plan = replace(plan, batching=replace(plan.batching, avoid_single_row=True))
        spec = WorkerSpec(model, config, plan, metrics, listeners, device, validates)
        # A worker in this process would otherwise bind the user's own loss.
        return spec.copy() if loss_parameters.is_bound(model, config.loss) else spec

    def check_strategy(self, strategy: UpdatesStrategy) -> None:
        if self.config.train_step is not None and strategy.update == "gradient":
            raise ConfigError(
                "train_step steps the optimizers itself, so workers cannot average their gradients "
                "first. Pass strategy=st.UpdatesStrategy.parameter_averaging(), or diloco()."
            )
        reducers = (strategy.local_reducer, strategy.all_reducer)
        is_scaled = self.config.precision == "fp16" and strategy.update == "gradient"
        if is_scaled and None in map(linear_form, reducers):
            raise ConfigError(
                "with precision='fp16', gradients travel multiplied by the loss scale, which only "
                "a sum or a mean can reduce. Use such reducers, or precision='bf16'."
            )

    def optimizers(self) -> Optimizers:
        """Like the workers', for their settings alone."""
        model, config = copy_model(self.model, self.config, share_memory=True)
        trainable = mark_trainable(model, config.trainable)
        with _UnfilledState():
            return local_optimizers(model, list(trainable.values()), config)

    def sampler(self, engine: Capabilities) -> SamplerConfig:
        config = self.config
        usual = defaults.longest_round(engine.cheap_rounds)
        steps = self.strategy.local_steps if self.strategy else usual
        rows = config.batch_size * config.accumulate
        return SamplerConfig(
            *(rows, SamplerConfig.window_for(steps * rows), config.shuffle, config.seed),
            avoid_single_row=has_batch_norm(self.model),
            accumulate=config.accumulate,
            drop_last=config.drop_last,
        )

    def trained(self, weights: Tensors, frozen: frozenset[str]) -> TrainedModel:
        return TrainedModel(self.model, weights, frozen, self.config.seed, self.config.loss)
