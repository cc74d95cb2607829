"""Refusing to build on an earlier fit where that would ignore part of what the user asked for."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.core.records import Run
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.plan import schedule_at
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.state import FitState
from sparktrain.driver.warm_start import WarmStart, argument_of
from sparktrain.model.copying.skeleton import from_state_dict, held_weights
from sparktrain.model.loss.loss_parameters import is_of_loss
from sparktrain.model.trained import is_from_a_fit
from sparktrain.model.weights import Tensors, same


def check_unedited(model: nn.Module, earlier: EarlyStoppingResult | WarmStart) -> None:
    """A model that was built anew may have any weights. One that was trained and edited may not."""
    initial, trained = _weights_of(earlier, model)
    held = held_weights(model)
    edited = []
    is_derived = is_from_a_fit(model)
    for name, _ in model.named_parameters():
        if (ours := held.get(name)) is None:
            continue
        first, *later = (_comparable(weights.get(name), ours) for weights in (initial, *trained))
        known = [tensor for tensor in later if tensor is not None]
        if not known or (first is not None and same(ours, first)):
            continue
        if not any(same(ours, tensor) for tensor in known):
            edited.append(name)
        if first is not None and not is_derived:
            is_derived = any(_has_changes_of(ours, tensor, first) for tensor in known)
    if edited and is_derived:
        raise ConfigError(
            f"the trainer's model is a trained one in which {checks.some_of(edited)} differ from "
            f"{argument_of(earlier)}'s, so those values would be lost: continue_from and "
            "warm_start bring their own weights. To train this model as it is, fit without either. "
            "For the earlier best weights, give warm_start= and a model that is built anew."
        )


def _weights_of(
    earlier: EarlyStoppingResult | WarmStart, model: nn.Module
) -> tuple[Tensors, list[Tensors]]:
    """Those that it began with, which no checkpoint holds, and those that it reached."""
    if isinstance(earlier, WarmStart):
        if earlier.result is None:
            best = from_state_dict(model, earlier.weights)
            # A trained model comes without the loss's.
            return {}, [{name: tensor for name, tensor in best.items() if not is_of_loss(name)}]
        earlier = earlier.result
    state = earlier._state
    initial = held_weights(earlier._last.initial) if earlier._last else {}
    last = earlier._last.weights if earlier._last else {}
    return initial, [state.best_weights, state.frozen | state.snapshot.weights, last]


def _comparable(tensor: Tensor | None, ours: Tensor) -> Tensor | None:
    is_alike = tensor is not None and (tensor.shape, tensor.layout) == (ours.shape, torch.strided)
    return tensor.to(ours.dtype) if tensor is not None and is_alike else None


def _has_changes_of(ours: Tensor, trained: Tensor, initial: Tensor) -> bool:
    """Whether most elements that training moved have their trained values."""
    moved = trained != initial
    return bool(2 * (moved & (ours == trained)).count_nonzero() > moved.count_nonzero())


def check_schedule(fit_config: FitConfig, earlier: FitState, state: FitState, run: Run) -> None:
    """A continued fit steps its schedule to where it stands, which only suits the same curve."""

    def next_settings(run: Run, state: FitState) -> object:
        return schedule_at(fit_config, fit_config.optimizers(), run, state).take(1)

    if not state.schedule or earlier.schedule is None:
        return
    steps = f"{state.counters.optimizer_steps:,} steps"
    if state.schedule != earlier.schedule:
        if next_settings(run, state) != next_settings(run, FitState()):
            raise ConfigError(
                f"continue_from had {earlier.schedule or 'no schedule'}, so this fit would skip "
                f"the first {steps} of its {state.schedule}. To begin a new schedule, pass the "
                "result as warm_start= instead."
            )
    elif state.limits != earlier.limits and not state.training.matches(earlier.training):
        longer = replace(
            run,
            total_steps=run.total_steps and 2 * run.total_steps,
            total_rounds=run.total_rounds and 2 * run.total_rounds,
        )
        if next_settings(run, state) != next_settings(longer, state):
            raise ConfigError(
                f"the schedule spans the whole fit, of which continue_from has taken {steps}, so "
                "these new rows would get only the end of its curve. To give them a whole "
                "schedule, pass the result as warm_start= instead, with a limit for this fit alone."
            )
