"""A LightningModule's `configure_optimizers`, as a config's `optimizer` and `schedule`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from sparktrain.core.checks import shown
from sparktrain.core.errors import ConfigError
from sparktrain.core.lightning.trainer import StandIn, check_module
from sparktrain.core.records import Run

# Long enough for any warm-up.
_PLACEHOLDER = Run(
    workers=1, engine="", strategy=None, rows=0, steps_per_epoch=10**4, total_steps=10**8
)


class Configuration(StandIn):
    """Calls `configure_optimizers`, and is `self.trainer` meanwhile.

    Without `run` it answers with placeholders. That does for workers, because the schedule then
    sends them every setting that the true answers change.

    Attributes:
        schedulers: Each as a dict with Lightning's keys.
        depends_on_run: Whether the module asked for the length of the fit or for its workers.
    """

    def __init__(self, module: Any, run: Run | None = None) -> None:
        check_module(module)
        self.depends_on_run = False
        self._run = run or _PLACEHOLDER
        before = vars(module).copy()
        module.trainer = self
        try:
            self.optimizers, self.schedulers = _parsed(module.configure_optimizers())
        finally:
            module.trainer = None
            # A module that kept its optimizer in an attribute could no longer be copied.
            vars(module).clear()
            vars(module).update(before)

    @property
    def world_size(self) -> int:
        self.depends_on_run = True
        return self._run.workers

    @property
    def estimated_stepping_batches(self) -> int:
        self.depends_on_run = True
        if self._run.total_steps is None:
            raise ConfigError(
                "configure_optimizers asks the trainer for the length of the fit, which has no "
                "limit. Add st.MaxEpochs or st.MaxSteps to the conditions."
            )
        return self._run.total_steps

    @property
    def max_epochs(self) -> int:
        return math.ceil(self.estimated_stepping_batches / self._run.steps_per_epoch)


def _parsed(returned: Any) -> tuple[list[Optimizer], list[dict[str, Any]]]:
    listed = list(returned) if isinstance(returned, list | tuple) else [returned]
    if len(listed) == 2 and isinstance(listed[0], list):
        optimizers = listed[0]
        schedulers = listed[1] if isinstance(listed[1], list) else [listed[1]]
        monitors = [None] * len(schedulers)
    else:
        entries = [each if isinstance(each, Mapping) else {"optimizer": each} for each in listed]
        optimizers = [entry.get("optimizer") for entry in entries]
        schedulers = [entry["lr_scheduler"] for entry in entries if "lr_scheduler" in entry]
        monitors = [entry.get("monitor") for entry in entries if "lr_scheduler" in entry]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise ConfigError(
            f"configure_optimizers returned {shown(returned)}. Return an optimizer, a dict with "
            "'optimizer', a list of either, or a list of optimizers and a list of schedulers."
        )
    usual = {"interval": "epoch", "frequency": 1}
    return optimizers, [
        {**usual, "monitor": monitor, **(each if isinstance(each, dict) else {"scheduler": each})}
        for each, monitor in zip(schedulers, monitors, strict=True)
    ]


@dataclass(frozen=True)
class ConfiguredOptimizers:
    """A config's `optimizer` that is built from the model, and not from its parameters."""

    def __call__(self, model: nn.Module) -> dict[int, Optimizer]:
        return dict(enumerate(Configuration(model).optimizers))


@dataclass(frozen=True, eq=False, repr=False)
class ConfiguredSchedulers:
    """A config's `schedule` that brings stand-in optimizers of its own."""

    module: nn.Module

    def __call__(self, run: Run) -> dict[int, tuple[Any, str, str | None]]:
        """Each optimizer's scheduler, its interval ("iteration" or "epoch") and its monitor."""
        configured = Configuration(self.module, run)
        given = {each["scheduler"].optimizer: each for each in configured.schedulers}
        schedulers = {}
        for index, optimizer in enumerate(configured.optimizers):
            for group in optimizer.param_groups:
                group["params"] = [torch.zeros(1, 1)]  # Nothing may step the user's own.
            if (entry := given.get(optimizer)) is None:
                entry = {"scheduler": LambdaLR(optimizer, lambda _: 1), "interval": "epoch"}
            every = "iteration" if entry["interval"] == "step" else "epoch"
            schedulers[index] = (entry["scheduler"], every, entry.get("monitor"))
        return schedulers
