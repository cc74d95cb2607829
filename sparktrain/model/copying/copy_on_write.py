"""Noticing that a tensor was written, without copying or reading it.

A tensor's version counter misses writes through `.data`, and a checksum reads the whole tensor and
cannot undo a write. torch's copy-on-write clone has neither fault.
"""

import torch
from torch import Tensor, nn

from sparktrain.core.private_apis import data_address, lazy_clone


def lazy_copy(tensor: Tensor) -> Tensor | None:
    """A copy that shares the tensor's memory until either is written, if torch can make one."""
    plain = tensor.detach()
    if not is_plain(plain):
        return None
    try:
        return lazy_clone(plain)
    except RuntimeError:
        return None  # The memory is not torch's own, but a mapped file's or NumPy's.


def still_shared(tensor: Tensor, copy: Tensor) -> bool:
    """True only if neither was written since `lazy_copy`. Some operations part them by reading."""
    return (
        is_plain(tensor)
        and is_plain(copy)
        and data_address(tensor) == data_address(copy)
        and tensor.storage_offset() == copy.storage_offset()
        and tensor.stride() == copy.stride()
    )


def take_back(tensor: Tensor) -> None:
    """Let the tensor own its memory again. Once its lazy copies are gone, that copies nothing.

    A write would do that too, but some sparse kernels write in threads where torch forbids it.
    """
    if is_plain(tensor):
        tensor.data_ptr()


def is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_quantized
    return is_dense and (type(tensor) in (Tensor, nn.Parameter) or type(tensor.detach()) is Tensor)
