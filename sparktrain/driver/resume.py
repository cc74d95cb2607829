"""The state from which a fit begins: fresh, continued from a result, or resumed."""

from dataclasses import replace
from itertools import starmap

import torch
from torch import nn
from torch.optim import Optimizer

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.state import FitState
from sparktrain.model.copying import skeleton
from sparktrain.model.inventory import MODE, REQUIRES_GRAD
from sparktrain.model.loss import loss_parameters
from sparktrain.model.vocabulary import check_extended
from sparktrain.model.weights import Tensors, is_set_to, load_weights, storage_of, weights_of
from sparktrain.updates.optim.optimizers import Optimizers
from sparktrain.worker.spec import WorkerSpec

# Settings of torch's optimizers that decide which tensors they keep.
_SHAPING_STATE = ("amsgrad", "centered", "momentum")


def fresh_state(model: nn.Module, spec: WorkerSpec, optimizers: Optimizers) -> FitState:
    """`model` is the trainer's private copy, or a skeleton."""
    frozen = [name for name, p in spec.model.named_parameters() if not p.requires_grad]
    held = skeleton.held_weights(model)
    outline = skeleton.outline_of(model)
    return FitState(
        frozen={name: held[name] for name in frozen if name in held},
        unheld={name: outline.checksums[name] for name in frozen} if outline else {},
        optimizer=", ".join(starmap(_kind, optimizers.items())),
    )


def _kind(pattern: str | None, optimizer: Optimizer) -> str:
    switched_on = [s for s in _SHAPING_STATE if any(g.get(s) for g in optimizer.param_groups)]
    kind = " with ".join([type(optimizer).__name__, *switched_on])
    return kind if pattern is None else f"{kind} for {pattern!r}"


def continued_state(model: nn.Module, fresh: FitState, earlier: EarlyStoppingResult) -> FitState:
    state = earlier._state.copy()
    outline = skeleton.outline_of(model)
    # Where both fits have a function, neither's model is built here.
    if earlier._last is None or (state.unheld and outline is None):
        last = earlier.last_model
        last_weights = weights_of(last) | loss_parameters.kept_aside(last)
    else:
        last = earlier._last.initial
        last_weights = skeleton.held_weights(last) | earlier._last.weights
    differing = _differing(model, last, last_weights)
    if outline is not None:
        differing = differing or [n for n, c in state.unheld.items() if c != outline.checksums[n]]
    if differing:
        raise ConfigError(
            f"continue_from is a result of another model: {checks.some_of(differing)} differ. "
            "Build the trainer with the same architecture, or drop continue_from. A function must "
            "also build the same frozen weights, under the same seed. If an embedding has gained "
            "rows, pass the result as warm_start= instead."
        )
    check_extended(model, last_weights)
    if state.unheld and outline is None and state.best is not None:
        state.complete_best({n: t.clone() for n, t in weights_of(earlier.best_model).items()})
    state.adopt_optimizer(fresh.optimizer, fresh.frozen_names)
    weights = state.frozen | state.snapshot.weights
    known = weights.keys() | (state.unheld if outline else ())
    unsaved = {name: tensor.clone() for name, tensor in last_weights.items() if name not in known}
    # What the earlier fit's listeners froze is for this fit's settings to say.
    snapshot = state.snapshot.without(MODE, REQUIRES_GRAD)
    state.record_snapshot(replace(snapshot, weights=weights | unsaved))
    state.adopt_frozen(fresh)
    return state


def _differing(model: nn.Module, last: nn.Module, last_weights: Tensors) -> list[str]:
    """Training may have added buffers, and changed their shapes."""
    ours = {name: tensor.shape for name, tensor in weights_of(model).items()}
    theirs = {name: parameter.shape for name, parameter in last.named_parameters()}
    buffers = (last_weights | dict(last.named_buffers())).keys() - theirs.keys()
    return sorted({name for name, _ in ours.items() ^ theirs.items()} - buffers)


def install_frozen(model: nn.Module, frozen: Tensors) -> None:
    """Snapshots leave these out, so the workers must get them with the spec's model."""
    if skeleton.outline_of(model):
        skeleton.override(model, frozen)
        return
    named = dict(model.named_parameters())
    changed = {n: value for n, value in frozen.items() if not is_set_to(value, named[n].data)}
    # New memory, because the old is shared with the config's model. Views of it move along.
    moved = {storage_of(named[name]) for name in changed}
    copies: dict[object, torch.UntypedStorage] = {
        old: old.clone() for old in moved if isinstance(old, torch.UntypedStorage)
    }
    for tensor in (*model.parameters(), *model.buffers()) if copies else ():
        if (memory := copies.get(storage_of(tensor))) is not None:
            geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
            tensor.data = tensor.new_empty(0).set_(memory, *geometry)
    load_weights(model, changed)
