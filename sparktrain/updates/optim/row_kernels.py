"""Faster CPU kernels for some rows of an embedding table, with the arithmetic of torch's own.

torch copies rows element by element, and its sparse Adagrad looks each row up three times.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.optim import Adagrad, Optimizer

from sparktrain.core import private_apis


def read_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`table.index_select(0, rows)`. It parts the table from a lazy copy, as a write would."""
    if not (table.is_cpu and table.is_contiguous() and table.numel() and len(rows)):
        return table.index_select(0, rows)
    found = torch.empty(len(rows), table.shape[1], dtype=table.dtype, device=table.device)
    # In any other mode, NumPy takes the rows into a buffer first.
    _bytes(table).take(rows.numpy(), 0, out=_bytes(found), mode="clip")
    return found


def write_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table.index_copy_(0, rows, values)`."""
    if table.is_cpu and table.is_contiguous() and values.numel():
        _records(table).put(rows.numpy(), _records(values.contiguous()))
    else:
        table.index_copy_(0, rows, values)


def sum_rows(indices: Tensor, *terms: Tensor) -> tuple[Tensor, ...]:
    """Each index once and in order, and of each matrix the sums of its rows, in their order."""
    bits = len(indices).bit_length()
    # With the position in its low bits, NumPy's fastest sort is stable.
    keys = indices.numpy().astype(np.int64, copy=False) << bits
    keys |= np.arange(len(keys))
    keys.sort()
    order = torch.from_numpy(keys & (2**bits - 1))
    keys >>= bits
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    starts = torch.from_numpy(is_first.nonzero()[0])
    sums = (embedding_bag(order, t.detach().contiguous(), starts, mode="sum") for t in terms)
    return torch.from_numpy(keys.take(starts.numpy())), *sums


def _bytes(matrix: Tensor) -> np.ndarray:
    """Each row's, in the same memory."""
    # With one row or column, a contiguous tensor may have other strides.
    return matrix.detach().as_strided(matrix.shape, [matrix.shape[1], 1]).view(torch.uint8).numpy()


def _records(matrix: Tensor) -> np.ndarray:
    """Each row as one element."""
    rows = _bytes(matrix)
    return rows.view(f"V{rows.shape[1]}")


def step(optimizer: Optimizer) -> None:
    """`optimizer.step()`."""
    taken = {}
    if type(optimizer) is Adagrad and not private_apis.has_step_hooks(optimizer):
        for group in optimizer.param_groups:
            for table in group["params"]:
                if _has_row_gradient(table) and optimizer.state[table] and _is_default(group):
                    _adagrad(table.detach(), table.grad, optimizer.state[table], group)
                    taken[table] = table.grad
                    table.grad = None
    private_apis.step(optimizer)
    for table, gradient in taken.items():
        table.grad = gradient


def _has_row_gradient(table: Tensor) -> bool:
    gradient = table.grad
    if gradient is None or not gradient.is_sparse:
        return False
    is_matrix = gradient.sparse_dim() == gradient.dense_dim() == 1
    return is_matrix and table.is_cpu and table.dtype in (torch.float32, torch.float64)


def _is_default(group: dict[str, Any]) -> bool:
    chose_kernel = group["foreach"] is not None or group.get("fused") is not None
    return not (chose_kernel or group["weight_decay"] or group["differentiable"])


def _adagrad(
    table: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any]
) -> None:
    state["step"] += 1
    rate = float(group["lr"]) / (1 + (state["step"].item() - 1) * group["lr_decay"])
    indices, terms = private_apis.sparse_entries(gradient)
    rows, values = sum_rows(indices[0], terms)
    sums = read_rows(state["sum"], rows).add_(values.square())
    write_rows(state["sum"], rows, sums)
    values.div_(sums.sqrt_().add_(group["eps"]))
    stepped = read_rows(table, rows).add_(values, alpha=rate if group["maximize"] else -rate)
    write_rows(table, rows, stepped)
