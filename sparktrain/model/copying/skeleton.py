"""What the driver knows of a model that only the workers build.

A skeleton is a tree of empty modules with the model's parameter names, shapes and ties. It holds
the trainable parameters and the saved buffers, and a placeholder without memory for the rest. So
the driver plans a fit, and builds its optimizer, as it does for a model that it holds.
"""

import hashlib
import inspect
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from sparktrain.model.copying.serialization import has_plain_storage
from sparktrain.model.weights import Tensors, memory_of, saved_buffers, storage_of, weights_of

_ATTRIBUTE = "_sparktrain_outline"
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)


@dataclass(frozen=True)
class Outline:
    """The facts about a model that its skeleton does not show.

    Attributes:
        kind: The name of its class.
        signature: Of its `forward`.
        keys: For each key of its state dict, our name for the tensor.
        layers: The settings of torch's own layers, by path.
        checksums: Of each parameter and saved buffer, as the function built it.
        placeholders: The names of the tensors that the skeleton does not hold.
        overrides: Values that replace the built ones.
    """

    kind: str
    signature: inspect.Signature
    keys: dict[str, str]
    layers: dict[str, dict[str, Any]]
    has_batch_norm: bool
    checksums: dict[str, str]
    placeholders: frozenset[str]
    overrides: Tensors = field(default_factory=dict)


def outline_of(model: object) -> Outline | None:
    """None unless the model is a skeleton."""
    return vars(model).get(_ATTRIBUTE) if isinstance(model, nn.Module) else None


def skeleton_of(model: nn.Module, held: Collection[str], signature: inspect.Signature) -> nn.Module:
    """It shares the memory of the tensors that are `held`."""
    weights = weights_of(model)
    # A view of a held tensor costs nothing, and changes with it.
    storages = {storage_of(weights[name]) for name in held}
    held = {*held, *(name for name, t in weights.items() if storage_of(t) in storages)}
    values = {n: t if n in held else _placeholder(t) for n, t in weights.items()}
    stand_ins = {p: _stand_in(p, values[name]) for name, p in model.named_parameters()}
    modules = dict(model.named_modules(remove_duplicate=False))
    node_for = cache(_node_like)  # A module that has two names stays one.
    skeleton = node_for(model)

    def owner(name: str) -> tuple[nn.Module, str]:
        *steps, attribute = name.split(".")
        node = skeleton
        for depth, step in enumerate(steps, 1):
            if not hasattr(node, step):
                node.add_module(step, node_for(modules[".".join(steps[:depth])]))
            node = getattr(node, step)
        return node, attribute

    for name, parameter in model.named_parameters(remove_duplicate=False):
        setattr(*owner(name), stand_ins[parameter])
    for name in saved_buffers(model):
        node, attribute = owner(name)
        node.register_buffer(attribute, values[name])
    # Defaults and annotations would make the driver import the model's libraries.
    arguments = [
        argument.replace(
            annotation=argument.empty,
            default=argument.empty if argument.default is argument.empty else None,
        )
        for argument in signature.parameters.values()
    ]
    vars(skeleton)[_ATTRIBUTE] = Outline(
        kind=type(model).__name__,
        signature=inspect.Signature(arguments),
        keys=state_dict_keys(model),
        layers=layer_settings(model),
        has_batch_norm=has_batch_norm(model),
        checksums={name: checksum_of(tensor) for name, tensor in weights.items()},
        placeholders=frozenset(weights.keys() - held),
    )
    return skeleton


def _placeholder(tensor: Tensor) -> Tensor:
    """NaN where possible, so that it cannot pass for the real values."""
    dtype = torch.uint8 if tensor.is_quantized else tensor.dtype
    value = math.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype).expand(tensor.shape)


def _stand_in(parameter: Tensor, value: Tensor) -> nn.Parameter:
    stand_in = nn.Parameter(value, parameter.requires_grad)
    # An optimizer's factory may choose by these.
    vars(stand_in).update(plain_attributes(parameter))
    return stand_in


def _node_like(module: nn.Module) -> nn.Module:
    """Optimizers and warm starts treat an embedding apart, so that keeps torch's class."""
    for kind in _EMBEDDINGS:
        if isinstance(module, kind) and isinstance(module.weight, nn.Parameter):
            node = kind.__new__(kind)
            nn.Module.__init__(node)
            vars(node).update(plain_attributes(module))
            return node
    return nn.Module()


def override(skeleton: nn.Module, values: Tensors) -> None:
    """Whoever builds the model from this skeleton gives it these values."""
    outline = vars(skeleton)[_ATTRIBUTE]
    vars(skeleton)[_ATTRIBUTE] = replace(outline, overrides=outline.overrides | values)


def checksum_of(tensor: Tensor) -> str:
    """Of the values. Empty for a tensor that does not show them, such as a packed subclass."""
    if not has_plain_storage(tensor):
        return ""
    return hashlib.sha256(memory_of(tensor)).hexdigest()[:16]


# Each of these answers alike for a model and for its skeleton.


def held_weights(model: nn.Module) -> Tensors:
    """The parameters and saved buffers, without placeholders."""
    outline = outline_of(model)
    absent = outline.placeholders if outline else ()
    return {name: tensor for name, tensor in weights_of(model).items() if name not in absent}


def class_name_of(model: nn.Module) -> str:
    return outline.kind if (outline := outline_of(model)) else type(model).__name__


def has_batch_norm(model: nn.Module) -> bool:
    if outline := outline_of(model):
        return outline.has_batch_norm
    return any("BatchNorm" in kind.__name__ for m in model.modules() for kind in type(m).mro())


def layer_settings(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Only of torch's own layers: a user's may hold anything, such as the time of its making."""
    if outline := outline_of(model):
        return outline.layers
    return {
        path: {**plain_attributes(layer), "kind": type(layer).__name__}
        for path, layer in model.named_modules()
        if type(layer).__module__.startswith("torch.nn.")
    }


def state_dict_keys(model: nn.Module) -> dict[str, str]:
    """For each key of the state dict, our name for its tensor. A tied tensor has several keys."""
    if outline := outline_of(model):
        return outline.keys
    held = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    state = model.state_dict(keep_vars=True)
    keys = {key: held[id(tensor)] for key, tensor in state.items() if id(tensor) in held}
    # A state-dict hook can hide a parameter, which must not be lost for that.
    listed = set(keys.values())
    return keys | {name: name for name in weights_of(model) if name not in listed}


def as_state_dict(model: nn.Module, weights: Tensors, without: Collection[str] = ()) -> Tensors:
    """The state dict, with `weights` in place of the model's own, and what training added."""
    keys = state_dict_keys(model)
    names = set(keys.values())
    values = {n: t for n, t in (held_weights(model) | weights).items() if n not in without}
    added = {name: tensor for name, tensor in values.items() if name not in names}
    return added | {key: values[name] for key, name in keys.items() if name in values}


def from_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> Tensors:
    keys = state_dict_keys(model)
    added = {key: tensor for key, tensor in state.items() if key not in keys}
    return added | {name: state[key] for key, name in keys.items() if key in state}


def plain_attributes(owner: nn.Module | Tensor) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(owner).items()
        if not name.startswith("_") and name != "training" and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, Real | str | None)
