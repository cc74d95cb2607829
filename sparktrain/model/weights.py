"""Reading and writing a model's state by name.

Parameters and buffers have their usual names. What else training can change is held as a tensor
too, under a name with a suffix.
"""

import io
import math
import mmap
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparktrain.core.errors import ConfigError
from sparktrain.core.private_apis import direct_buffers
from sparktrain.model.copying.copy_on_write import still_shared

Tensors = dict[str, Tensor]

ATTRIBUTE = ":attribute"  # A module's plain number or flag.
EXTRA_STATE = ":extra_state"  # What a module's get_extra_state returns, as bytes.
# Prefixes for a loss module's tensors, which the model holds during a fit.
LOSS_PARAMETER = "loss/"
LOSS_BUFFER = "loss_buffer/"
# The attributes that torch gives every module.
MODULE_MACHINERY = frozenset(vars(nn.Module()))
_MAPPED_BYTES = 2**20


def saved_buffers(model: nn.Module) -> Tensors:
    """Buffers outside the state dict are caches, and stay each worker's own."""
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


def weights_of(model: nn.Module) -> Tensors:
    """The parameters and stored buffers, sharing the model's memory. Tied ones count once."""
    named: Tensors = {**dict(model.named_parameters()), **saved_buffers(model)}
    return {name: tensor.detach() for name, tensor in named.items()}


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """The module that holds a named tensor or attribute, and its name there."""
    path, _, attribute = name.rpartition(".")
    for child in filter(None, path.split(".")):
        model = getattr(model, child)
    return model, attribute


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """Write in place where possible, so that tensors that share memory go on sharing it."""
    held: Tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    for name, tensor in weights.items():
        if name.endswith(ATTRIBUTE):
            setattr(*owner_of(model, name.removesuffix(ATTRIBUTE)), tensor.item())
        elif name.endswith(EXTRA_STATE):
            owner_of(model, name)[0].set_extra_state(from_bytes(name, tensor))
        elif name not in held or not write_into(held[name], tensor):
            replace_tensor(model, name, tensor)
    return model


def write_into(target: Tensor, value: Tensor) -> bool:
    """False if the target's memory cannot hold the value."""
    if target.shape != value.shape or not target.layout == value.layout == torch.strided:
        return False
    if target.is_floating_point() != value.is_floating_point():
        return False
    if 0 in target.stride() and target.numel() > 1:
        return same(target, value.to(target))  # Expanded: its elements share memory.
    target.data.copy_(value)
    return True


def replace_tensor(model: nn.Module, name: str, value: Tensor) -> None:
    module, attribute = owner_of(model, name)
    old = getattr(module, attribute, None)
    like = old if isinstance(old, Tensor) else next(model.parameters(), value)
    new = value.detach().to(like.device, copy=True)
    if isinstance(old, nn.Parameter):
        old.data = new
    elif name.startswith(LOSS_PARAMETER):
        module.register_parameter(name, nn.Parameter(new, requires_grad=False))
    elif attribute in direct_buffers(module):
        setattr(module, attribute, new)
    else:
        vars(module).pop(attribute, None)
        module.register_buffer(attribute, new)


def storage_of(tensor: Tensor) -> object:
    """The same object for tensors that share memory."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else object()


def is_set_to(first: Tensor, second: Tensor) -> bool:
    return first.layout == second.layout == torch.strided and first.is_set_to(second)


def same(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors hold the same values. NaN equals NaN."""
    if first.shape != second.shape or first.dtype != second.dtype or first.layout != second.layout:
        return False
    if first is second or still_shared(first, second):
        return True
    if first.layout != torch.strided:
        first = first.to_sparse_coo().coalesce()
        second = second.to_sparse_coo().coalesce()
        return same(first.indices(), second.indices()) and same(first.values(), second.values())
    if torch.equal(first, second):
        return True
    if not (second.is_floating_point() and math.isnan(second.detach().sum())):
        return False
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


def all_finite(tensor: Tensor) -> bool:
    # A sum is several times faster than isfinite, which only has to rule out its overflow.
    return math.isfinite(tensor.sum()) or bool(torch.isfinite(tensor).all())


def copied(tensors: Mapping[str, Tensor]) -> Tensors:
    """Copies on the CPU."""
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers, in the same memory."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def from_real(pairs: Tensor, dtype: torch.dtype) -> Tensor:
    """The reverse of `as_real`, for a tensor of this type."""
    if not dtype.is_complex:
        return pairs.to(dtype)
    return torch.view_as_complex(pairs.to(dtype.to_real(), copy=True).contiguous())


def memory_of(tensor: Tensor) -> memoryview:
    """A dense tensor's bytes, in row-major order. Copied only if they do not lie that way."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # With one element or none, a contiguous tensor may have any strides.
    return plain.as_strided([plain.numel()], [1]).view(torch.uint8).numpy().data


def new_memory(size: int) -> memoryview:
    """For a tensor that comes and goes. A large block leaves no hole in the heap, once freed."""
    if size < _MAPPED_BYTES:
        return np.empty(size, np.uint8).data
    return memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))


def to_bytes(value: object) -> Tensor:
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getbuffer()), dtype=torch.uint8)


def from_bytes(name: str, content: Tensor) -> Any:
    """Runs no code, because the bytes may come from a file or from another worker."""
    file = io.BytesIO(content.numpy().tobytes())
    try:
        return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        module = name.rpartition(".")[0]
        raise ConfigError(
            f"the extra state of {repr(module) if module else 'the model'} changed in training, "
            "but it holds objects that cannot be loaded safely. Let get_extra_state return only "
            "tensors, numbers, strings, lists and dicts."
        ) from error
