"""Averaging the workers' optimizer states. A table's state goes by row, as its updates do."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor

from sparktrain.model.weights import is_set_to, storage_of
from sparktrain.updates.embeddings import parameter_of
from sparktrain.updates.optim.row_kernels import read_rows, write_rows
from sparktrain.updates.replica import Replica
from sparktrain.updates.update import StateAverager, with_prefix

_STATE = "state/"


def offer(replica: Replica, averager: StateAverager, weight: float, in_place: bool) -> None:
    """`in_place` saves a copy, and leaves the state unusable until `adopt`."""
    stepped = {table: table.stepped.take() for table in replica.tables.values()}
    state = replica.optimizer.export()
    writable = _writable(state, replica) if in_place else set()
    for key, tensor in state.items():
        if (table := replica.table_of(key, tensor)) is not None:
            terms = read_rows(tensor, stepped[table]).to(table.dtype).mul_(weight)
            averager.put_rows(_STATE + key, stepped[table], terms, weight)
        else:
            averager.put(_STATE + key, tensor, weight, key in writable)


def adopt(replica: Replica, averager: StateAverager) -> None:
    """Take the mean. For a table's row, that is over the workers that stepped it."""
    means = with_prefix(_STATE, averager.values)
    row_sums = with_prefix(_STATE, averager.rows)
    if not means and not row_sums:
        return
    averager.divide(_STATE)
    present = replica.optimizer.export()
    writable = _writable(present, replica)
    state = {key: t for key, t in present.items() if replica.table_of(key, t) is not None}
    for key, mean in means.items():
        if key not in writable or not _fits(present[key], mean):
            state[key] = mean.clone()
        else:
            state[key] = mean if is_set_to(present[key], mean) else present[key].copy_(mean)
    for key, total in row_sums.items():
        table = replica.tables[parameter_of(key)]
        if key not in state:
            state[key] = torch.zeros_like(table.start)
        rows, mean = total.mean()
        write_rows(state[key], rows.to(table.start.device), mean.to(table.start))
    replica.optimizer.load(state)


def _writable(state: Mapping[str, Tensor], replica: Replica) -> set[str]:
    """The entries that share their memory with no other, and with no parameter."""
    users = Counter(map(storage_of, (*state.values(), *replica.named.values())))
    return {
        key
        for key, tensor in state.items()
        if users[storage_of(tensor)] == 1 and tensor.is_contiguous() and not tensor.requires_grad
    }


def _fits(target: Tensor, value: Tensor) -> bool:
    return (target.shape, target.dtype, target.device) == (value.shape, value.dtype, value.device)
