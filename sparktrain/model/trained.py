"""A trained model as its initial model and the weights that differ, and using such weights."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sparktrain.core import checks
from sparktrain.core.config import Key, Losses
from sparktrain.core.errors import ConfigError
from sparktrain.model.copying import skeleton
from sparktrain.model.copying.building import model_with
from sparktrain.model.copying.deep_copy import deep_copy
from sparktrain.model.loss import loss_parameters
from sparktrain.model.modes import set_training
from sparktrain.model.weights import ATTRIBUTE, EXTRA_STATE, Tensors, load_weights, same

# An attribute of `best_weights`. As torch's own `_metadata` does, it outlives `torch.save`.
_FACTS = "_sparktrain"
# An attribute of the models of a result or a checkpoint, which their copies keep.
_FROM_A_FIT = "_sparktrain_trained"


@dataclass(frozen=True, eq=False)
class TrainedModel:
    """A model that is not built until somebody needs it.

    Attributes:
        initial: The trainer's private copy, or a skeleton.
        weights: What replaces the initial model's.
        frozen: The names of parameters that were not trained.
        loss: The config's.
    """

    initial: nn.Module
    weights: Tensors
    frozen: frozenset[str]
    seed: int
    loss: Losses = None

    def build(self) -> nn.Module:
        return as_trained(model_with(self.initial, self.weights))

    def build_loss(self) -> nn.Module | dict[Key, nn.Module] | None:
        """A copy of the loss with these weights. Of a dict, only its modules."""
        weights = skeleton.held_weights(self.initial) | self.weights
        if not (weights := {n: t for n, t in weights.items() if loss_parameters.is_of_loss(n)}):
            return None
        loss = self.loss
        if isinstance(loss, Mapping):
            loss = {head: module for head, module in loss.items() if isinstance(module, nn.Module)}
        (loss,) = deep_copy(loss)
        holder = load_weights(nn.Module(), weights).requires_grad_()
        loss_parameters.bind(holder, loss)
        return loss

    def changed_weights(self) -> Tensors:
        """Copies of all that training can change, by state-dict key."""
        initial = skeleton.held_weights(self.initial)
        unchanged = {
            name
            for name in self.frozen & initial.keys()
            if same(self.weights.get(name, initial[name]), initial[name])
        }
        state = skeleton.as_state_dict(self.initial, self.weights, without=unchanged)
        copies = {id(tensor): tensor.clone() for tensor in state.values()}
        weights = OrderedDict((key, copies[id(tensor)]) for key, tensor in state.items())
        added = sorted(state.keys() - skeleton.state_dict_keys(self.initial).keys())
        vars(weights)[_FACTS] = {"seed": self.seed, "added": added}
        return weights


def as_trained(model: nn.Module) -> nn.Module:
    """A model with a fit's weights, as the user gets it."""
    model = loss_parameters.set_aside(model)
    vars(model)[_FROM_A_FIT] = None
    return set_training(model, False)


def is_from_a_fit(model: nn.Module) -> bool:
    return _FROM_A_FIT in vars(model)


def seed_for(weights: object, default: int) -> int:
    """The seed under which a function builds the frozen part that goes with these weights."""
    return _facts(weights).get("seed", default)


def check_weights(weights: object) -> None:
    usable = weights is None or (
        isinstance(weights, Mapping) and all(isinstance(t, Tensor) for t in weights.values())
    )
    wanted = "a dict of tensors by state_dict name, such as result.best_weights"
    checks.require(usable, "weights", weights, wanted)


def apply_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Give a private copy, or a skeleton, the user's `weights=`."""
    keys = skeleton.state_dict_keys(model)
    added = [
        *_facts(weights).get("added", ()),
        *filter(loss_parameters.is_of_loss, map(str, weights)),
    ]
    unknown = [
        key
        for key in weights
        if key not in keys and key not in added and not str(key).endswith((ATTRIBUTE, EXTRA_STATE))
    ]
    if unknown:
        raise ConfigError(
            f"weights has {checks.some_of(unknown)}, which the model's state_dict lacks."
            f"{checks.near_misses(str(unknown[0]), keys)} Give the model that they were trained on."
        )
    named = skeleton.from_state_dict(model, {key: t.detach().cpu() for key, t in weights.items()})
    for name, parameter in model.named_parameters():
        if name in named and named[name].shape != parameter.shape:
            raise ConfigError(
                f"weights[{name!r}] has the shape {list(named[name].shape)}, but the model's has "
                f"{list(parameter.shape)}. Give the model that they were trained on."
            )
    if skeleton.outline_of(model):
        skeleton.override(model, named)
    else:
        load_weights(model, named)


def _facts(weights: object) -> dict[str, Any]:
    return getattr(weights, _FACTS, {})
