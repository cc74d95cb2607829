"""A batch, as the model and the loss take it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from sparktrain.core.config import Key
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.nested import to_device
from sparktrain.data.schema import SAMPLER_ROLES, Field, ReadPlan

_SHOWN_COLUMNS = 20


@dataclass(slots=True)
class Batch:
    """Some rows as tensors, as `train_step` and listeners get them. `len` counts the rows.

    Attributes:
        args, kwargs: The model is called as `model(*batch.args, **batch.kwargs)`.
        labels: A tensor, a dict of them, what `collate` returned, or None.
        weights: The rows' weights, if the config has `weight`.
        groups: With a `GroupSampler`, each row's group, numbered from 0 within this batch. A
            group's rows are adjacent.
    """

    rows: int
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    labels: Any = None
    label_masks: dict[Key, Tensor] = field(default_factory=dict)
    weights: Tensor | None = None
    padding: Tensor | None = None  # Of the last padded feature. Listeners may read it.
    feature_padding: dict[Key, Tensor] = field(default_factory=dict)  # By forward argument.
    mask_columns: dict[Key, Tensor] = field(default_factory=dict)  # label_masks without padding.
    _on_cpu: "Batch | None" = field(default=None, repr=False)
    groups: Tensor | None = None

    def __len__(self) -> int:
        return self.rows

    def mask_for(self, head: Key) -> Tensor | None:
        """Which of the labels with this key count. None if all do."""
        return joined_masks(self.label_masks.get(head), self.label_masks.get(None))

    def to(self, device: torch.device) -> "Batch":
        if device.type == "cpu":
            return self.on_cpu
        moved = to_device(self.on_cpu, device)
        moved._on_cpu = self.on_cpu
        return moved

    @property
    def on_cpu(self) -> "Batch":
        """The batch before it was moved, whose labels can be read without waiting for a GPU."""
        return self if self._on_cpu is None else self._on_cpu


def assemble(plan: ReadPlan, rows: int, gathered: list[tuple[Any, Tensor | None]]) -> Batch:
    batch = Batch(rows)
    labels = {}
    for_collate: dict[str, Any] = {}
    for plan_field, (values, mask) in zip(plan.fields, gathered, strict=True):
        role = plan_field.role
        key = plan_field.key
        if role == "group":
            batch.groups = values.unique_consecutive(return_inverse=True)[1]
        if role in SAMPLER_ROLES:
            continue
        if plan_field.for_collate:
            for_collate |= _by_column(plan_field, values)
        elif role == "label":
            labels[key] = values
        elif role == "label_mask":
            column: Any = joined_masks(values, mask)
            batch.mask_columns[key] = column
            _add_label_mask(batch, key, column)
        elif role == "weight":
            batch.weights = values
        elif key is None:
            batch.args = (values,)
        else:
            batch.kwargs[cast(str, key)] = values
        if plan.collate is not None and len(plan_field.source.columns) == 1:
            for_collate.setdefault(plan_field.source.columns[0], values)
        if mask is None:
            continue
        if role == "feature":
            batch.padding = batch.feature_padding[key] = mask
        elif role == "label":
            _add_label_mask(batch, key, mask)
        if plan_field.source.mask is not None:
            (for_collate if plan_field.for_collate else batch.kwargs)[plan_field.source.mask] = mask
    batch.labels = labels.get(None, labels or None)
    if plan.collate is not None:
        try:
            returned = plan.collate(for_collate)
        except Exception as error:
            error.add_note(f"collate was given {rows} rows:\n{_described(for_collate)}")
            raise
        _collate(batch, returned)
    return batch


def _described(columns: Mapping[str, Any]) -> str:
    """Types and shapes. Errors reach logs, where the rows must not."""

    def kind(values: Any) -> str:
        if isinstance(values, Tensor):
            return f"a tensor of {values.dtype} and shape {list(values.shape)}"
        return f"a list of {' and '.join(sorted({type(value).__name__ for value in values}))}"

    lines = [f"  {name}: {kind(values)}" for name, values in [*columns.items()][:_SHOWN_COLUMNS]]
    return "\n".join(lines)


def _by_column(plan_field: Field, values: Any) -> dict[str, Any]:
    """Only rows that were stored for a config without `collate` have joined columns."""
    columns = plan_field.source.columns
    if plan_field.joined and values.shape[1:] == (len(columns),):
        return dict(zip(columns, values.unbind(1), strict=True))
    if len(columns) > 1:
        raise ConfigError(
            f"train_collate receives each column apart, but without collate the {plan_field.title} "
            "are joined into one tensor. Give collate too, or join them in Spark."
        )
    return {columns[0]: values}


def _collate(batch: Batch, returned: Any) -> None:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise ConfigError(
            f"collate returned a {type(returned).__name__}. Return the pair (inputs, labels), "
            "with None for labels if there are none."
        )
    inputs, batch.labels = returned
    if isinstance(inputs, Mapping):
        batch.kwargs.update(inputs)
    else:
        batch.args = inputs if type(inputs) is tuple else (inputs,)


def _add_label_mask(batch: Batch, key: Key, mask: Tensor | None) -> None:
    if (joined := joined_masks(batch.label_masks.get(key), mask)) is not None:
        batch.label_masks[key] = joined


def joined_masks(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    dims = max(first.ndim, second.ndim)
    try:
        return widened(first, dims) & widened(second, dims)
    except RuntimeError:
        raise DataError(
            f"a batch's labels have masks of the shapes {list(first.shape)} and "
            f"{list(second.shape)}. Give label_masks one value a row, or one for each label."
        ) from None


def widened(tensor: Tensor, dims: int) -> Tensor:
    """With trailing sizes of 1, so that it broadcasts along rows and never across them."""
    return tensor.reshape(*tensor.shape, *[1] * (dims - tensor.ndim))


def narrowed(tensor: Tensor, dims: int) -> Tensor:
    """Without the trailing sizes of 1 past `dims`."""
    while tensor.ndim > dims and tensor.shape[-1] == 1:
        tensor = tensor.squeeze(-1)
    return tensor
