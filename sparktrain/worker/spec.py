"""What the driver and the workers say to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from sparktrain.core.config import TrainingConfig
from sparktrain.core.records import StepStats
from sparktrain.core.seeding import Generator
from sparktrain.data.prefetch import Prefetcher
from sparktrain.data.sampler import SamplerConfig
from sparktrain.data.schema import ReadPlan
from sparktrain.model.copying.building import built, copy_with_state
from sparktrain.model.copying.references import share_state
from sparktrain.model.copying.skeleton import outline_of
from sparktrain.model.generators import generators_in, reseeded
from sparktrain.model.hooks import TrainingListener
from sparktrain.model.loss.custom_loss import modules_of
from sparktrain.model.loss.scalars import ScalarMeans
from sparktrain.updates.optim.local_optimizer import GroupSettings
from sparktrain.updates.strategy import UpdatesStrategy


@dataclass(frozen=True)
class WorkerSpec:
    """All that stays the same through a fit. Sent to the executors once."""

    model: nn.Module
    config: TrainingConfig
    plan: ReadPlan
    metrics: Mapping[str, Any]
    listeners: Sequence[TrainingListener] = ()
    device: str = "auto"
    validates: bool = True
    prefetch_threads: int = 1

    def without_schedule(self) -> "WorkerSpec":
        """What is sent. The schedule runs on the driver, so it need not be picklable."""
        return replace(self, config=replace(self.config, schedule=None))

    @property
    def has_scores(self) -> bool:
        """Whether workers measure anything on validation rows."""
        return bool(self.metrics) or self.config.validation_step is not None

    @property
    def training_plan(self) -> ReadPlan:
        """The plan that makes training batches."""
        collate = self.config.train_collate
        return self.plan if collate is None else self.plan.with_collate(collate)

    @property
    def fewest_rows(self) -> int:
        """Batch normalisation refuses a single row, and drop_last promises whole batches."""
        if self.plan.batching and self.plan.batching.max_tokens:
            return 1  # Two of the longest row might not fit in memory.
        size = self.config.batch_size
        return size if self.config.drop_last else min(2, size)

    def with_built_model(self) -> "WorkerSpec":
        """For running the model in the driver's process. Pickling builds it on an executor."""
        if outline_of(self.model) is None:
            return self
        model, config, listeners = built(self.model, self.config, self.listeners)
        return self.with_parts(model, config, listeners)

    def with_parts(
        self, model: nn.Module, config: TrainingConfig, listeners: Sequence[TrainingListener]
    ) -> "WorkerSpec":
        """With copies that refer to each other. The plan must call that copy of `collate` too."""
        plan = replace(self.plan, collate=config.collate)
        return replace(self, model=model, config=config, plan=plan, listeners=listeners)

    def generators(self, *others: object) -> list[Generator]:
        """Those that the model, the loss, the steps, the listeners and `others` hold."""
        config = self.config
        held = (self.model, config.loss, config.train_step, self.listeners, *others)
        return generators_in(*held, config.validation_step)

    def prefetcher(self, device: torch.device) -> Prefetcher:
        """A `collate` must wait for each step if it shares something with the steps.

        That may be the model, as to mine hard negatives, a generator, or what a listener changes.
        """
        if (collate := self.training_plan.collate) is None:
            return Prefetcher(self.prefetch_threads, device)
        threads = self.prefetch_threads
        if own := generators_in(collate):
            is_shared = not set(map(id, own)).isdisjoint(map(id, self.generators()))
            threads = min(threads, 0 if is_shared else 1)
        held = modules_of(collate)
        holds_model = held and not set(self.model.modules()).isdisjoint(held)
        if holds_model or (self.listeners and share_state(collate, self.listeners)):
            threads = 0
        return Prefetcher(threads, device, partial(reseeded, own) if own else None)

    def copy(self) -> "WorkerSpec":
        """What a separate worker would get: nothing that it changes shows in the original."""
        steps = (self.config.train_step, self.config.validation_step)
        stateful = (self.listeners, self.config.loss, *steps)
        model, (listeners, *_), config = copy_with_state(self.model, stateful, self.config)
        return self.with_parts(model, config, listeners)


@dataclass(frozen=True)
class Setup:
    """What the driver settles once it knows the rows. `examined` are for `Engine.examine`."""

    strategy: UpdatesStrategy
    sampler: SamplerConfig
    workers: int
    examined: Sequence[int] = ()


@dataclass(frozen=True, slots=True)
class RoundSpec:
    """One round, as the driver asks for it. `settings` has an entry for each optimizer step.

    `is_scored` and `is_snapshotted` say what follows it, if the fit goes on.
    """

    epoch: int
    round: int
    steps: range  # Counted within the epoch. A worker with fewer rows takes fewer.
    first_iteration: int
    ends_epoch: bool
    settings: Sequence[GroupSettings] | None
    is_scored: bool = False
    is_snapshotted: bool = False


@dataclass(slots=True)
class WorkerReport:
    """One worker's account of a round."""

    worker: int
    device: str = ""  # Unless it is the CPU.
    steps: list[StepStats] = field(default_factory=list)
    records: list[Any] = field(default_factory=list)
    scalars: ScalarMeans = field(default_factory=ScalarMeans)
    learning_rates: tuple[float, ...] = ()
    valid: bool = True
    exchange_seconds: float = 0.0
    bytes_sent: int = 0
    span: tuple[float, float] | None = None  # On the driver's clock, if the report came late.
    checksums: dict[str, float] = field(default_factory=dict)  # At the start of some rounds.
    warnings: list[str] = field(default_factory=list)
