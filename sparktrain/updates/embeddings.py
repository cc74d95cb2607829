"""Embedding tables with sparse gradients, of which a round reads, sends and writes only some rows.

The gradients say which rows the optimizer changes. Any other write is noticed by a copy-on-write
clone that is held between the optimizer's steps, and only then is the whole table compared.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from sparktrain.core.private_apis import sparse_entries
from sparktrain.model.copying.copy_on_write import lazy_copy, still_shared, take_back
from sparktrain.model.weights import all_finite, storage_of
from sparktrain.updates.optim.optimizers import sparse_parameters
from sparktrain.updates.optim.row_kernels import read_rows, write_rows
from sparktrain.updates.rows import RowSum, distinct

# Bounds the memory of a long round's list of rows.
_MOST_LISTED = 64
# Once it has freed a block, glibc keeps twice that for reuse. It heeds blocks under 32 MiB.
_KEPT_BLOCK_BYTES = 2**25 - 2**16


def find_tables(model: nn.Module, trainable: Mapping[str, Tensor]) -> list[str]:
    """A weight that is tied, or shares its memory, is also used whole, so it does not count."""
    tensors = [
        *(tensor for _, tensor in model.named_parameters(remove_duplicate=False)),
        *model.buffers(),
    ]
    users = Counter(map(storage_of, tensors))
    # One module under two names, as when two towers share a table, is one use.
    users.subtract(
        storage_of(tensor)
        for module, count in Counter(
            m for _, m in model.named_modules(remove_duplicate=False)
        ).items()
        for tensor in list(module.parameters(recurse=False)) * (count - 1)
    )
    sparse = sparse_parameters(model)
    return [
        name
        for name, weight in trainable.items()
        if weight in sparse
        and type(weight) is nn.Parameter
        and weight.is_floating_point()
        and users[storage_of(weight)] == 1
    ]


def parameter_of(key: str) -> str:
    """The name of the parameter that an entry of a snapshot belongs to."""
    return key.rsplit("|", 3)[0]


class RowSet:
    """A growing set of row indices."""

    def __init__(self, device: torch.device) -> None:
        self._listed = [torch.empty(0, dtype=torch.int64, device=device)]

    def add(self, rows: Tensor) -> None:
        self._listed.append(rows)
        if len(self._listed) > _MOST_LISTED:
            self.sorted()

    def sorted(self) -> Tensor:
        if len(self._listed) > 1:
            self._listed = [distinct(self._listed)]
        return self._listed[0]

    def take(self) -> Tensor:
        """The rows, which the set then forgets."""
        rows = self.sorted()
        self._listed = [rows.new_empty(0)]
        return rows


class EmbeddingTable:
    """One embedding's weight, with its values at the start of the round.

    `write` and `accept` change both for now. `commit` makes that last, and `rewind` takes it back
    together with whatever else changed the weight.

    Attributes:
        start: The values at the start of the round.
        stepped: The rows whose optimizer state has changed since workers last shared it.
        dtype: That of its updates.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        if lazy_copy(weight) is None:
            weight.data = weight.data.clone()  # Out of memory that is not torch's own.
        self.start = weight.detach().clone()
        self.stepped = RowSet(weight.device)
        self.dtype = torch.promote_types(weight.dtype, torch.float32)
        self._touched = RowSet(weight.device)
        self._is_stepping = False
        self._writes = RowSum()
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._changed_in = torch.full((len(weight),), -1, dtype=torch.int32, device=weight.device)
        # None while it is unknown which rows were written.
        self._clone = lazy_copy(weight)
        # Or each round would get the memory for its rows from the system anew, page by page.
        torch.empty(_KEPT_BLOCK_BYTES, dtype=torch.uint8, device="cpu")

    def before_optimizer(self, moves_only_rows: bool, keeps_writes_apart: bool) -> None:
        """Note the rows that the optimizer is about to change."""
        gradient = self.weight.grad
        if gradient is None:
            self._is_stepping = False
            return
        if keeps_writes_apart:
            self._find_writes()
        if gradient.is_sparse and gradient.sparse_dim() == 1 and moves_only_rows:
            self._touched.add(sparse_rows(gradient)[0])
        else:
            self._touched.add(torch.arange(len(self.weight), device=self.weight.device))
        self._is_stepping = self._is_unwritten()
        # With no clone left, the optimizer writes in place.
        self._clone = None
        take_back(self.weight)

    def set_gradient(self, rows: Tensor, values: Tensor) -> None:
        """`rows` are distinct and in order."""
        self.weight.grad = torch.sparse_coo_tensor(
            rows.unsqueeze(0),
            values.to(self.start),
            self.start.shape,
            is_coalesced=True,
            check_invariants=False,
        )

    def after_optimizer(self) -> None:
        if self._is_stepping:
            self._clone = lazy_copy(self.weight)

    def _is_unwritten(self) -> bool:
        return self._clone is not None and still_shared(self.weight, self._clone)

    def _find_writes(self) -> None:
        if self._clone is not None and not self._is_unwritten():
            rows = _differing(self.weight.detach(), self._clone)
            self._writes.put(rows, self._rows(self.weight, rows) - self._rows(self._clone, rows), 1)
            self._touched.add(rows)
            self._clone = lazy_copy(self.weight)

    def touched(self) -> Tensor:
        """The rows in which the weight may differ from `start`."""
        self._find_writes()
        if self._clone is None:
            self._touched.add(_differing(self.weight.detach(), self.start))
            self._clone = lazy_copy(self.weight)
        return self._touched.sorted()

    def take_writes(self) -> tuple[Tensor, Tensor] | None:
        """The rows that something other than the optimizer wrote, and by how much."""
        self._find_writes()
        writes = self._writes
        self._writes = RowSum()
        return writes.total()[:2] if writes.parts else None

    def delta(self, writes: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        """The touched rows, and the weight minus `start` and `writes` in them."""
        rows = self.touched()
        delta = self._weight_of(rows).to(self.dtype).sub_(self.start_of(rows))
        if writes is not None:
            delta.index_add_(0, torch.searchsorted(rows, writes[0]), writes[1], alpha=-1)
        return rows, delta

    def _rows(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return tensor.detach().index_select(0, rows).to(self.dtype)

    def _weight_of(self, rows: Tensor) -> Tensor:
        """Faster than `_rows`, but only after `touched`, because it forgets any write."""
        with self._writing() as weight:
            return read_rows(weight, rows)

    def start_of(self, rows: Tensor) -> Tensor:
        return read_rows(self.start, rows).to(self.dtype)

    def write(self, rows: Tensor, values: Tensor, old: Tensor) -> bool:
        """Set rows of the weight and of `start`, which were `old`. False if any is not finite."""
        values = values.to(self.start)
        self._undo.append((rows, old))
        write_rows(self.start, rows, values)
        with self._writing() as weight:
            write_rows(weight, rows, values)
        return all_finite(values)

    def accept(self) -> bool:
        """Give `start` the weight's touched rows. False if any is not finite."""
        self.touched()
        rows = self._touched.take()
        values = self._weight_of(rows)
        self._undo.append((rows, read_rows(self.start, rows)))
        write_rows(self.start, rows, values)
        return all_finite(values)

    def forget_touched(self) -> None:
        """For when `write` has covered them all."""
        self._touched.take()

    def commit(self, round_index: int) -> None:
        for rows, _ in self._undo:
            self._changed_in.index_fill_(0, rows, round_index)
        self._undo = []

    def rewind(self) -> None:
        """Put the weight and `start` back to the last commit."""
        self.touched()
        while self._undo:
            rows, old = self._undo.pop()
            write_rows(self.start, rows, old.to(self.start))
            self._touched.add(rows)
        self._writes = RowSum()
        if len(rows := self._touched.take()):
            with self._writing() as weight:
                write_rows(weight, rows, read_rows(self.start, rows))

    def differs(self) -> bool:
        rows = self.touched()
        return len(_differing(self._rows(self.weight, rows), self.start_of(rows))) > 0

    def changed_since(self, round_index: int) -> Tensor:
        """The rows that this round or a later one changed."""
        return (self._changed_in >= round_index).nonzero().squeeze(1)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """What this block leaves in the weight is the next round's start."""
        with self._writing():
            yield
        self.start.copy_(self.weight.detach())

    @contextmanager
    def _writing(self) -> Iterator[Tensor]:
        self._clone = None
        yield self.weight.data
        self._clone = lazy_copy(self.weight)


def sparse_rows(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """A gradient's rows, which may repeat, and their values."""
    if not gradient.is_sparse or gradient.sparse_dim() != 1:
        return torch.arange(len(gradient), device=gradient.device), gradient.to_dense()
    indices, values = sparse_entries(gradient)
    # A copy, because the indices may be the batch's own memory.
    return indices[0].to(torch.int64, copy=True), values


def _differing(first: Tensor, second: Tensor) -> Tensor:
    differs = (first != second) & ~(first.isnan() & second.isnan())
    return differs.any(dim=1).nonzero().squeeze(1)
