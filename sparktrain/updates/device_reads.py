"""Asking about many tensors with one read from their device. Each read makes a GPU run dry."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from sparktrain.model.copying.copy_on_write import is_plain, still_shared
from sparktrain.model.weights import as_real, same

K = TypeVar("K")

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def read_all(scalars: Mapping[K, Tensor]) -> dict[K, float]:
    """The values of tensors without dimensions."""
    by_device = defaultdict(list)
    for key, scalar in scalars.items():
        by_device[scalar.device].append(key)
    found: dict[K, float] = {}
    for keys in by_device.values():
        found |= zip(keys, torch.stack([scalars[k].double() for k in keys]).tolist(), strict=True)
    return {key: found[key] for key in scalars}


def differing(pairs: Iterable[tuple[K, Tensor, Tensor]]) -> set[K]:
    """The keys whose two tensors differ in form or in values. NaN equals NaN."""
    found = set()
    counts = {}
    for key, first, second in pairs:
        if not (is_plain(first) and is_plain(second)) or _form(first) != _form(second):
            if not same(first, second.to(first.device)):
                found.add(key)
        elif not still_shared(first, second):
            counts[key] = (_bits(first) != _bits(second)).count_nonzero()
    return found | {key for key, count in read_all(counts).items() if count}


def _bits(tensor: Tensor) -> Tensor:
    real = as_real(tensor.detach())
    return real.view(_INTEGERS[real.dtype.itemsize])


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device
