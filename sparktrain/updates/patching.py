"""Cutting a worker's state down to what the driver lacks: of a table, the rows that changed."""

from collections.abc import Callable

import torch
from torch import Tensor

from sparktrain.model.weights import Tensors
from sparktrain.updates.optim.row_kernels import read_rows
from sparktrain.updates.replica import Replica
from sparktrain.updates.snapshot import Held, RowPatch, SnapshotPatch

# Beyond this share of its rows, a table travels whole, which spares each end a copy.
_MOST_CHANGED = 0.5


def patch_for(
    held: Held, replica: Replica, part_of: Callable[[str], Tensors], resets_state: bool
) -> SnapshotPatch:
    """It shares memory with the worker, so send it before the next round.

    `resets_state` says that each round clears the optimizer's state, which changes all its rows.
    """
    next_round = replica.round + 1
    # Only rounds change the weights. Before the first, the receiver may lack the buffers.
    is_current = 0 < next_round == held.before_round["weights"]

    def entry(part: str, key: str, tensor: Tensor) -> Tensor | RowPatch:
        table = replica.table_of(key, tensor)
        is_held = key in held.names[part]
        is_by_row = {
            "weights": table is not None and tensor is table.start and is_held,
            "optimizer": not resets_state,
            # Where an earlier fit left momentum, it may have been in the flat tensor.
            "outer": is_held or not held.names[part],
        }[part]
        if table is not None and is_by_row:
            # A receiver that lacks the state has seen no step of it: workers began without it.
            rows = table.changed_since(held.before_round[part] if is_held else 0)
            fill = replica.fill_of(key) if part == "optimizer" else 0.0
            if len(rows) <= _MOST_CHANGED * len(tensor):
                return RowPatch(rows.cpu(), read_rows(tensor, rows).cpu(), len(tensor), fill)
        # A view's pickle would hold all the memory that it is cut from.
        return tensor.detach().to("cpu", copy=not _fills_its_memory(tensor))

    parts: dict[str, dict[str, Tensor | RowPatch | None]] = {
        part: {key: entry(part, key, tensor) for key, tensor in part_of(part).items()}
        for part in held.names
        if part != "weights" or not is_current
    }
    return SnapshotPatch(parts, next_round)


def _fills_its_memory(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes == tensor.untyped_storage().nbytes()
