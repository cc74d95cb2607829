"""Refusing a `collate` that moves a batch's rows, where something else is matched to them."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from sparktrain.core.errors import ConfigError
from sparktrain.data.batch import Batch
from sparktrain.data.columns import Ragged
from sparktrain.data.scratch import Objects
from sparktrain.data.shard import Shard

_SPREAD_ROWS = 8
# Among fewer, a wrong order is often the right one by chance.
_FEWEST_ROWS = 5
_MOST_MEASURED_ROWS = 2**16
_BESIDE_COLLATE = {
    "weight": "weight=",
    "label_mask": "label_masks=",
    "feature_mask": "feature_masks=",
    "group": "each row's group",
}

# Whatever has one value a row, by its path in the batch.
_ByRow = dict[tuple[Any, ...], list[object]]


def check_masks_and_weights(shard: Shard, size: int, whole_batches: bool = False) -> None:
    """They bypass `collate`, and meet its rows by position."""
    for field in shard.plan.fields:
        is_padded_label = field.role == "label" and field.source.pad is not None
        if field.role in _BESIDE_COLLATE or is_padded_label:
            matched = _BESIDE_COLLATE.get(field.role, "the labels' padding")
            check_row_order(shard, size, matched, whole_batches)
            return


def check_row_order(shard: Shard, size: int, matched: str, whole_batches: bool = False) -> None:
    """Collate a few rows, turn them by one place, and see that the result turns with them.

    `size` is the batch size, and `matched` names what relies on their order.
    """
    if shard.plan.collate is None or min(shard.rows, size) < 2:
        return
    unlike = _unlike_rows(shard)
    rows = np.resize(unlike, size) if whole_batches else np.sort(unlike[: max(size, _FEWEST_ROWS)])
    try:
        batches = shard.batch(rows), shard.batch(np.roll(rows, 1))
    except Exception:
        if shard.plan.group_column:
            return  # `collate` may count on whole groups. A real batch shows any other fault.
        raise
    # The labels speak for inputs that show nothing, such as augmented images.
    for part in ("inputs", "labels"):
        before, after = (_returned(shard, batch, part) for batch in batches)
        turned = {
            path: [values[-1], *values[:-1]]
            for path, values in before.items()
            if path in after and _vary(values)
        }
        kept = {path for path, values in turned.items() if after[path] == values}
        moved = {
            path
            for path, values in turned.items()
            if any(a != b and a in values for a, b in zip(after[path], values, strict=True))
        }
        if moved:
            # What varies among copies of one row is drawn at random, or numbers the rows.
            copies = _returned(shard, shard.batch(np.full_like(rows, rows[0])), part)
            unrelated = {path for path, values in copies.items() if _vary(values)}
            kept -= unrelated
            moved -= unrelated
        if kept:
            return  # Any that moved are partners of these, as negatives from the batch are.
        if moved:
            raise ConfigError(
                f"collate changes the order of a batch's rows, but {matched} is matched to them "
                "by position. Return each row once, in the order given. To pack sequences, use "
                "pack_padded_sequence(..., enforce_sorted=False), or sort and unsort in forward."
            )


def row_lengths(shard: Shard, most_rows: int) -> list[np.ndarray]:
    """Of the first rows, in each column that `collate` might sort or pad by."""
    parts = [part for parts in shard.parts for part in parts]
    arrays = [np.diff(p.ends[:most_rows], prepend=0) for p in parts if isinstance(p, Ragged)]
    return arrays + [p.first_lengths()[:most_rows] for p in parts if isinstance(p, Objects)]


def _unlike_rows(shard: Shard) -> np.ndarray:
    """Those that a sort is likeliest to move: the shortest, the longest, and some from all over."""
    measured = row_lengths(shard, _MOST_MEASURED_ROWS)
    rows = [int(row) for lengths in measured for row in (lengths.argmin(), lengths.argmax())]
    spread = np.linspace(0, shard.rows - 1, _SPREAD_ROWS, dtype=np.int64).tolist()
    return np.array(list(dict.fromkeys([*rows, *spread])))


def _vary(values: list[object]) -> bool:
    return len(set(values)) > 1


def _returned(shard: Shard, batch: Batch, part: str) -> _ByRow:
    others = [field for field in shard.plan.fields if not field.for_collate]
    bypassed = {name for field in others for name in (field.key, field.source.mask)}
    kwargs = {name: value for name, value in batch.kwargs.items() if name not in bypassed}
    inputs = dict(enumerate(batch.args)) | kwargs
    return dict(_by_row(batch.labels if part == "labels" else inputs, batch.rows, ()))


def _by_row(
    value: object, rows: int, path: tuple[Any, ...]
) -> Iterator[tuple[tuple[Any, ...], list[object]]]:
    if isinstance(value, PackedSequence):
        value = pad_packed_sequence(value, batch_first=True)[0]
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Tensor | np.ndarray):
        # The rows come second for a sequence model without `batch_first`.
        for axis in range(min(value.ndim, 2) if _is_dense(value) else 0):
            if value.shape[axis] == rows:
                yield (*path, axis), list(map(_content, value.swapaxes(0, axis)))
    elif isinstance(value, list | tuple | Mapping):
        if not isinstance(value, Mapping) and len(value) == rows:
            yield path, list(map(_content, value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _by_row(item, rows, (*path, key))


def _is_dense(value: Tensor | np.ndarray) -> bool:
    return isinstance(value, np.ndarray) or (value.layout == torch.strided and not value.is_nested)


def _content(value: object) -> object:
    """Equal for equal values. None for an object that cannot be compared."""
    if isinstance(value, Tensor) and _is_dense(value):
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, list | tuple | Mapping):
        return tuple(map(_content, value.values() if isinstance(value, Mapping) else value))
    return value if isinstance(value, str | bytes | int | float) else None
