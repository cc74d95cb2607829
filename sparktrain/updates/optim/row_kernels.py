"""Faster CPU kernels for some rows of an embedding table, with the arithmetic of torch's own.

torch copies rows element by element, and its sparse Adagrad looks each row up three times.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from sparktrain.core import private_apis
from sparktrain.core.private_apis import has_step_hooks, sparse_entries


def write_rows(table: Tensor, rows: Tensor, values: Tensor) -> None:
    """`table.index_copy_(0, rows, values)`."""
    if table.is_cpu and table.is_contiguous() and values.numel():
        _records(table)[rows.numpy()] = _records(values.contiguous())
    else:
        table.index_copy_(0, rows, values)


def _records(matrix: Tensor) -> np.ndarray:
    """Each row as one element, in the same memory."""
    flat = matrix.detach().as_strided([matrix.numel()], [1])
    return flat.view(torch.uint8).numpy().view(f"V{matrix[0].nbytes}")


def step(optimizer: Optimizer) -> None:
    """`optimizer.step()`."""
    taken = {}
    if type(optimizer) is Adagrad and not has_step_hooks(optimizer):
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
    rows, values = _coalesced(gradient)
    sums = state["sum"].index_select(0, rows).add_(values.square())
    write_rows(state["sum"], rows, sums)
    values.div_(sums.sqrt_().add_(group["eps"]))
    stepped = table.index_select(0, rows).add_(values, alpha=rate if group["maximize"] else -rate)
    write_rows(table, rows, stepped)


def _coalesced(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Each row once, with the sum of its terms in their order."""
    indices, values = sparse_entries(gradient)
    count = len(values)
    # With the position in its low digits, NumPy's fastest sort is stable.
    keys = np.sort(indices[0].numpy() * count + np.arange(count))
    rows = keys // count
    starts = np.flatnonzero(np.diff(rows, prepend=-1))
    order = torch.from_numpy(keys - rows * count)
    sums = torch.nn.functional.embedding_bag(
        order, values.detach().contiguous(), torch.from_numpy(starts), mode="sum"
    )
    return torch.from_numpy(rows[starts]), sums
