"""The learning-rate schedule. It runs on the driver, and workers get each step's settings.

So a scheduler is never pickled or stored: after a resume it is built anew and stepped to where
the fit stood, which also lets it follow a raised `MaxEpochs`.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from sparktrain.core import private_apis
from sparktrain.core.checks import shown
from sparktrain.core.config import Key, ScheduleFactory, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.core.lightning.optimizers import ConfiguredSchedulers
from sparktrain.core.records import Progress, Run
from sparktrain.updates.optim.local_optimizer import GroupSettings
from sparktrain.updates.optim.optimizers import Optimizers

# Each worker chooses its own implementation, for its own device.
NOT_SETTINGS = frozenset({"params", "param_names", "fused", "foreach"})


class Schedule:
    """Steps the user's schedulers over stand-in optimizers, and reads off their settings."""

    def __init__(
        self, config: TrainingConfig, optimizers: Optimizers, run: Run, score: str, maximize: bool
    ) -> None:
        self._optimizers = optimizers
        self._schedulers: dict[Key, _Scheduler] = {}
        schedule = config.schedule
        if isinstance(schedule, ConfiguredSchedulers):
            for key, (scheduler, every, monitor) in schedule(run).items():
                # What a LightningModule monitors is the score "loss", and is logged beside others.
                monitor = None if score == "loss" else monitor
                unscheduled = _groups(optimizers[key])
                self._schedulers[key] = _Scheduler(scheduler, every, unscheduled, monitor)
        else:
            self._build_schedulers(config, run)
        for each in self._on("score"):
            if each.monitor is None:
                _follow_direction(each.scheduler, score, maximize)

    def _build_schedulers(self, config: TrainingConfig, run: Run) -> None:
        schedule = config.schedule
        for key, optimizer in self._optimizers.items():
            factory = schedule.get(key) if isinstance(schedule, Mapping) else schedule
            if factory is not None:
                unscheduled = _groups(optimizer)
                scheduler = _build(factory, optimizer, run)
                self._schedulers[key] = _Scheduler(scheduler, config.schedule_every, unscheduled)

    @property
    def kinds(self) -> str:
        return ", ".join(type(each.scheduler).__name__ for each in self._schedulers.values())

    @property
    def follows_scores(self) -> bool:
        return bool(self._on("score"))

    def catch_up(self, steps: int, epochs: int, history: Iterable[Progress]) -> None:
        for event, count in (("iteration", steps), ("epoch", epochs)):
            for each in self._on(event):
                each.owed = count
        for progress in history:
            if progress.score is not None:
                self.scored(progress)

    def take(self, steps: int) -> list[GroupSettings] | None:
        """The settings of each of the next steps."""
        if not self._schedulers:
            return None
        if not (by_iteration := self._on("iteration")):
            return [self._settings()] * steps
        taken = []
        for _ in range(steps):
            taken.append(self._settings())
            for each in by_iteration:
                each.owed += 1
        return taken

    def epoch_ended(self) -> None:
        for each in self._on("epoch"):
            each.owed += 1

    def scored(self, progress: Progress) -> None:
        for each in self._on("score"):
            each.scheduler.step(_monitored(progress, each.monitor))

    def _on(self, event: str) -> list["_Scheduler"]:
        return [each for each in self._schedulers.values() if each.event == event]

    def _settings(self) -> GroupSettings:
        settings: list[dict[str, Any]] = []
        for key, optimizer in self._optimizers.items():
            each = self._schedulers.get(key)
            settings += [{} for _ in optimizer.param_groups] if each is None else each.settings()
        return settings


class _Scheduler:
    """One optimizer's scheduler. `unscheduled` are the settings that the workers begin with.

    `monitor` is the metric that a `ReduceLROnPlateau` follows, if that is not the score.
    """

    def __init__(
        self,
        scheduler: Any,
        every: str,
        unscheduled: list[dict[str, Any]],
        monitor: str | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.monitor = monitor
        self.event = "score" if isinstance(scheduler, ReduceLROnPlateau) else every
        self.owed = 0
        self._unscheduled = unscheduled
        # Only what the scheduler sets is sent, because the optimizer may count in the rest.
        self._scheduled = [{"lr"} & group.keys() for group in unscheduled]
        private_apis.mark_stepped(scheduler.optimizer)

    def settings(self) -> list[dict[str, Any]]:
        # Stepped only when needed: some schedulers refuse a step past their last.
        for _ in range(self.owed):
            self.scheduler.step()
        self.owed = 0
        settings = []
        for group, first, keys in zip(
            _groups(self.scheduler.optimizer), self._unscheduled, self._scheduled, strict=True
        ):
            keys.update(k for k, v in group.items() if k not in first or not _equal(v, first[k]))
            settings.append({key: value for key, value in group.items() if key in keys})
        return settings


def _follow_direction(plateau: ReduceLROnPlateau, score: str, maximize: bool) -> None:
    """The mode "min" is torch's default and tells nothing, but "max" was chosen.

    A negated score would not do, because a relative threshold would then point the wrong way.
    """
    if maximize and plateau.mode == "min":
        plateau.mode = "max"
        plateau.best = plateau.mode_worse = -math.inf
    elif plateau.mode == "max" and not maximize:
        raise ConfigError(
            f"ReduceLROnPlateau has mode='max', but follows the score {score}, which is minimised. "
            "Remove mode=, or if higher is better give EarlyStoppingConfig(maximize=True)."
        )


def _monitored(progress: Progress, monitor: str | None) -> float | None:
    if monitor is None:
        return progress.score
    if monitor not in progress.metrics:
        raise ConfigError(
            f"ReduceLROnPlateau monitors {monitor!r}, which no validation_step logged. Log it, "
            "pass validation data, and list 'loss' in EarlyStoppingConfig(metrics=)."
        )
    return progress.metrics[monitor]


def _build(factory: ScheduleFactory, optimizer: Optimizer, run: Run) -> Any:
    try:
        scheduler = factory(optimizer, run)
    except Exception as error:
        hint = " run.total_steps is None without MaxEpochs, MaxSteps or MaxRounds."
        raise ConfigError(
            f"schedule could not be built: {error!r}.{'' if run.total_steps else hint}"
        ) from error
    if getattr(scheduler, "optimizer", None) is not optimizer:
        raise ConfigError(
            f"schedule returned {shown(scheduler)}. Return an LRScheduler over the optimizer that "
            "it is given."
        )
    return scheduler


def _groups(optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = optimizer.param_groups
    return [{k: _plain(v) for k, v in g.items() if k not in NOT_SETTINGS} for g in groups]


def _plain(value: object) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _equal(value: object, first: object) -> bool:
    return value is first or value == first
