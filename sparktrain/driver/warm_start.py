"""Beginning a new fit from an earlier one's best weights and its optimizer's state."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from os import PathLike

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.core.storage.directory import Directory
from sparktrain.core.storage.paths import Location
from sparktrain.driver.checkpoint import encoding, fingerprint, manifest
from sparktrain.driver.checkpoint.best import newest
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.state import FitState
from sparktrain.model.copying import skeleton
from sparktrain.model.inventory import FLAGS
from sparktrain.model.loss.loss_parameters import is_of_loss
from sparktrain.model.vocabulary import check_extended, vocabulary_tensors
from sparktrain.model.weights import Tensors, same, weights_of
from sparktrain.updates.embeddings import parameter_of
from sparktrain.updates.optim.optimizers import Optimizers, has_modes
from sparktrain.updates.snapshot import AVERAGE, IN_TRAINING, Snapshot

# The entries of torch's optimizers that begin at one of their settings. All others begin at zero.
_INITIAL_STATE = {"sum": "initial_accumulator_value", "step_size": "lr"}


@dataclass(frozen=True)
class WarmStart:
    """What a new fit takes from a result or a checkpoint.

    Attributes:
        weights: The best model's state dict, without what only a function has.
        names: The model's own tensors, as opposed to what training added to it.
        fixed: The frozen parameters that training left as they were.
        state: Its rows, its optimizers with their state, and the checksums in `unheld`.
        seed: That of its validation rows, if it is known.
    """

    weights: Tensors
    names: Collection[str]
    frozen: Collection[str]
    fixed: Collection[str]
    state: FitState
    seed: int | None
    result: EarlyStoppingResult | None = None

    def checksum(self) -> str:
        return manifest.checksum(encoding.stream_tensors(self.weights))


Earlier = EarlyStoppingResult | WarmStart | None


def argument_of(earlier: Earlier) -> str:
    return "warm_start" if isinstance(earlier, WarmStart) else "continue_from"


def earlier_fit(
    continue_from: EarlyStoppingResult | None,
    warm_start: EarlyStoppingResult | Location | None,
    open_directory: Callable[[Location], Directory] = Directory,
) -> Earlier:
    """From these arguments of `fit`."""
    if warm_start is None:
        wanted = "the result of an earlier fit (warm_start= also takes a directory)"
        is_result = isinstance(continue_from, EarlyStoppingResult | None)
        checks.require(is_result, "continue_from", continue_from, wanted)
        return continue_from
    if continue_from is not None:
        raise ConfigError(
            "continue_from goes on with the same fit, and warm_start begins a new one. Give one."
        )
    if isinstance(warm_start, EarlyStoppingResult):
        return _of_result(warm_start)
    wanted = "the result of an earlier fit, or its checkpoint_dir"
    checks.require(isinstance(warm_start, str | PathLike), "warm_start", warm_start, wanted)
    return _of_directory(open_directory(warm_start))


def _of_result(result: EarlyStoppingResult) -> WarmStart:
    state = result._state
    if result._best is not None:
        model, best = result._best.initial, result._best.weights
    else:
        model, best = result.best_model, state.best_weights or state.snapshot.weights
    seed = draw.seed if (draw := state.validation.draw) else None
    fixed = [name for name, first in state.frozen.items() if same(first, best.get(name, first))]
    names = [name for name, _ in model.named_parameters()]
    weights = skeleton.as_state_dict(model, best)
    return WarmStart(weights, names, state.frozen_names, fixed, state, seed, result)


def _of_directory(source: Directory) -> WarmStart:
    found, weights, parts = newest(source, ("optimizer", "outer"))
    tensors = fingerprint.tensors_of(found.fingerprint)
    unheld = fingerprint.built_checksums(found.fingerprint)
    state = replace(encoding.decode_plain(found.state), snapshot=Snapshot(**parts), unheld=unheld)
    frozen = {name for name, facts in tensors.items() if facts["frozen"] == "True"}
    draw = state.validation.draw
    seed = draw.seed if draw else int(found.fingerprint["config"]["seed"])
    first = found.state.get("evidence", {}).get("frozen", {})
    fixed = [n for n, c in first.items() if n in weights and skeleton.checksum_of(weights[n]) == c]
    return WarmStart(weights, tensors.keys(), frozen, fixed, state, seed)


def first_state(
    model: nn.Module, fresh: FitState, optimizers: Optimizers, earlier: WarmStart
) -> FitState:
    """`fresh`, but for the weights and the optimizers' state. New rows are the model's own."""
    weights = _weights_for(model, earlier)
    own = skeleton.held_weights(model)
    check_extended(model, weights)
    weights |= {name: own[name] for name in vocabulary_tensors(model)}
    grown = {name: len(weights[name]) for name in _grown(model, weights)}
    weights |= {name: torch.cat([weights[name], own[name][rows:]]) for name, rows in grown.items()}
    _check_fixed(fresh, weights, earlier)
    trained = {name: rows for name, rows in grown.items() if name not in fresh.frozen_names}
    snapshot = Snapshot(weights)
    if _takes_state(model, fresh, optimizers.values(), earlier, bool(trained)):
        # The rest goes with the last weights, or with what that fit's listeners did.
        kept = earlier.state.snapshot.without(*FLAGS, IN_TRAINING, AVERAGE)
        optimizer = {
            key: _with_new_rows(key, tensor, own[name], optimizers.values())
            if (name := parameter_of(key)) in trained and tensor.shape[:1] == (trained[name],)
            else tensor
            for key, tensor in kept.optimizer.items()
        }
        # The outer optimizer's state lies flat, so new rows would shift it.
        snapshot = Snapshot(weights, optimizer, {} if trained else kept.outer)
    state = replace(fresh.copy(), snapshot=snapshot, outer_optimizer=earlier.state.outer_optimizer)
    state.adopt_frozen(fresh)
    return state


def _weights_for(model: nn.Module, earlier: WarmStart) -> Tensors:
    """By our names and in our types. A loss may have come or gone."""
    ours = weights_of(model)
    stored = skeleton.from_state_dict(model, earlier.weights)
    outline = skeleton.outline_of(model)
    built_alike = {
        name
        for name, checksum in earlier.state.unheld.items()
        if name in ours
        and checksum == (outline.checksums[name] if outline else skeleton.checksum_of(ours[name]))
    }
    missing = ours.keys() - stored.keys() - built_alike
    foreign = set(earlier.names) - ours.keys()
    if differing := [name for name in missing | foreign if not is_of_loss(name)]:
        raise _another_model(differing)
    return {
        name: tensor.to(ours[name].dtype) if _are_floats(tensor, ours.get(name)) else tensor
        for name, tensor in stored.items()
        if name in ours or not is_of_loss(name)
    }


def _check_fixed(fresh: FitState, weights: Tensors, earlier: WarmStart) -> None:
    """What neither fit trains is no starting value but the user's choice, which must not be lost.

    The model that the earlier trainer was given is no new choice.
    """
    best = earlier.result and earlier.result._best
    given = skeleton.held_weights(best.initial) if best else {}

    def is_lost(name: str) -> bool:
        if name in fresh.unheld:
            return fresh.unheld[name] != skeleton.checksum_of(weights[name])
        ours = fresh.frozen[name]
        return not any(name in known and same(ours, known[name]) for known in (weights, given))

    if lost := sorted(filter(is_lost, fresh.frozen_names.intersection(earlier.fixed, weights))):
        raise ConfigError(
            f"the frozen parameters {checks.some_of(lost)} have other values in the trainer's "
            "model than in warm_start, whose weights were trained for its own. To keep those, "
            "give the trainer best_model or st.load_best(directory, model). To use yours, copy "
            "them into that model, and fit without warm_start."
        )


def _are_floats(*tensors: Tensor | None) -> bool:
    return all(tensor is not None and tensor.is_floating_point() for tensor in tensors)


def _grown(model: nn.Module, weights: Tensors) -> list[str]:
    """Embeddings that gained rows, and what grew with them.

    That is a parameter that gained as many, such as a layer that scores the ids, or any buffer.
    """
    ours = weights_of(model)
    gains = {
        name: len(ours[name]) - len(old)
        for name, old in weights.items()
        if name in ours and old.ndim and ours[name].ndim and old.shape[1:] == ours[name].shape[1:]
    }
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    parameters = dict(model.named_parameters())
    new_ids = {gain for name, gain in gains.items() if gain > 0 and parameters.get(name) in tables}
    held = skeleton.held_weights(model)
    grown = [
        name
        for name, gain in gains.items()
        if name in held and (gain in new_ids if name in parameters else gain > 0 and new_ids)
    ]
    # Training may have changed a buffer's shape.
    fitting = {*grown, *(n for n, p in parameters.items() if weights.get(n, p).shape == p.shape)}
    if differing := parameters.keys() - fitting:
        raise _another_model(differing)
    return grown


def _another_model(names: Iterable[str]) -> ConfigError:
    return ConfigError(
        f"warm_start holds another model: {checks.some_of(sorted(names))} differ. An embedding may "
        "gain rows at its end, and other tensors as many, but all else must keep its name and "
        "shape. A function must build the same frozen weights, so for a vocabulary to grow, give "
        "both fits the model itself. For other changes, copy the weights that you want from "
        "best_model or st.load_best, and fit without warm_start."
    )


def _takes_state(
    model: nn.Module,
    fresh: FitState,
    optimizers: Collection[Optimizer],
    earlier: WarmStart,
    has_grown: bool,
) -> bool:
    of_loss = {name for name, _ in model.named_parameters() if is_of_loss(name)}
    is_same = (fresh.optimizer, fresh.frozen_names) == (earlier.state.optimizer, {*earlier.frozen})
    if not is_same or not of_loss <= earlier.weights.keys():
        reason = "the optimizer or the trainable parameters changed"
    elif any(map(has_modes, optimizers)):
        reason = "a schedule-free optimizer holds the last weights, and not the best"
    elif has_grown and not all(type(each).__module__.startswith("torch.") for each in optimizers):
        reason = "only torch's own optimizers have a known state for new rows"
    else:
        return True
    log.warning("%s, so the optimizer's state starts afresh", reason)
    return False


def _with_new_rows(
    key: str, state: Tensor, parameter: Tensor, optimizers: Iterable[Optimizer]
) -> Tensor:
    """They are as those of an id that never occurred."""
    _, owner, entry, _ = key.rsplit("|", 3)
    groups = (g for each in optimizers if type(each).__name__ == owner for g in each.param_groups)
    group = next(g for g in groups if any(p.shape == parameter.shape for p in g["params"]))
    fill = group.get(_INITIAL_STATE.get(entry, ""), 0.0)
    return torch.cat([state, state.new_full((len(parameter) - len(state), *state.shape[1:]), fill)])
