"""A model's outputs as Arrow arrays, one entry for each input row."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from sparktrain.core.config import Key, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.data.batch import Batch
from sparktrain.data.decode import storage_type
from sparktrain.data.row_order import check_row_order, row_lengths
from sparktrain.data.schema import ReadPlan, float_type
from sparktrain.data.shard import Arrays, Decoder, Shard, row_count
from sparktrain.model.copying.serialization import exported_rows
from sparktrain.model.forward import Forward, describe, named_outputs, select_output
from sparktrain.model.generators import all_seeded, generators_in
from sparktrain.model.loss.objective import Objective
from sparktrain.model.loss.padding import OutputPadding
from sparktrain.model.modes import set_training

# A list has a string or a list of numbers for each row.
OutputValues = Tensor | list[Any]


class Derived(nn.Module):
    """Base class of wrappers that return float64 values derived from the output of `model`."""

    model: nn.Module


class RowPredictor(Protocol):
    def predict(self, arrays: Arrays) -> list[pa.Array]:
        """From one or more rows of each column, an array for each output."""


class Predicts(Protocol):
    """What is sent to the executors, to add outputs to a DataFrame's rows."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def device(self) -> str: ...

    def on(self, device: torch.device) -> RowPredictor: ...


@dataclass(frozen=True)
class Prediction:
    """What `predict` sends to the executors.

    `outputs` maps each wanted output (None for the main one) to whether it has steps. `kinds` has
    "long" or "string" for those that are no floats. `forward` is called in place of the model.
    """

    model: nn.Module
    plan: ReadPlan
    outputs: dict[Key, bool]
    batch_size: int
    precision: str | None
    loss_config: TrainingConfig | None
    device: str
    kinds: Mapping[Key, str] = field(default_factory=dict)
    forward: Callable[..., Any] | None = None

    @property
    def columns(self) -> list[str]:
        return self.plan.columns

    def on(self, device: torch.device) -> "Predictor":
        return Predictor(self, device)

    @property
    def dtype(self) -> torch.dtype:
        if isinstance(self.model, Derived):
            return torch.float64
        return torch.promote_types(float_type(self.model), torch.float32)

    def type_of(self, name: Key) -> pa.DataType:
        """Of an output's column."""
        kind = self.kinds.get(name)
        if kind == "string":
            return pa.string()
        row = pa.list_(
            pa.int64() if kind == "long" else pa.from_numpy_dtype(storage_type(self.dtype))
        )
        return pa.list_(row) if self.outputs[name] else row


class Predictor:
    """Runs a `Prediction` on one device, over one Arrow batch after another."""

    def __init__(self, prediction: Prediction, device: torch.device) -> None:
        self._prediction = prediction
        self._device = device
        self._dtype = prediction.dtype
        self._model = set_training(prediction.model.to(device), False)
        self._forward = Forward(self._model, prediction.plan, device, prediction.precision)
        forward = prediction.forward
        self._call = self._model if forward is None else partial(forward, self._model)
        self._types = {name: prediction.type_of(name) for name in prediction.outputs}
        self._padding = OutputPadding(
            prediction.plan.collate is not None, list(prediction.outputs.values())
        )
        inner = self._model.model if isinstance(self._model, Derived) else self._model
        self._fixed_rows = exported_rows(inner)
        self._decoder = Decoder(prediction.plan)
        self._lengths: list[np.ndarray] = []  # Of the Arrow batch at hand.
        config = prediction.loss_config
        self._generators = generators_in(self._call, prediction.plan.collate, config)
        self._objective = (
            Objective(self._model, config, prediction.plan, device) if config else None
        )

    @torch.no_grad()
    def predict(self, arrays: Arrays) -> list[pa.Array]:
        """One array for each output, then the losses if they were asked for."""
        if row_count(arrays) == 0:
            return self._nothing()
        # A model that samples would otherwise draw the same in every task and Arrow batch.
        with all_seeded(self._generators, secrets.randbits(62), self._device):
            return self._predict(arrays)

    def _predict(self, arrays: Arrays) -> list[pa.Array]:
        shard = self._decoder.in_memory(arrays)
        size = self._fixed_rows or self._prediction.batch_size
        check_row_order(shard, size, "each prediction")
        self._lengths = row_lengths(shard, shard.rows) if shard.plan.collate else []
        with self._objective.evaluating() if self._objective else nullcontext():
            pieces = [
                piece
                for start in range(0, shard.rows, size)
                for piece in self._pieces(shard, np.arange(start, min(start + size, shard.rows)))
            ]
        return [pa.concat_arrays(column) for column in zip(*pieces, strict=True)]

    def _nothing(self) -> list[pa.Array]:
        types = [*self._types.values(), *[pa.float64()] * bool(self._objective)]
        return [pa.array([], kind) for kind in types]

    def _pieces(self, shard: Shard, rows: np.ndarray) -> Iterator[list[pa.Array]]:
        """The columns for these rows: at once, or row by row if padding cannot be cut off."""
        if self._fixed_rows and len(rows) < self._fixed_rows:
            (columns,) = self._pieces(shard, np.resize(rows, self._fixed_rows))
            yield [column[: len(rows)] for column in columns]
            return
        batch = shard.batch(rows)
        outputs, losses = self._run(batch)
        masks = self._padding.masks(
            batch,
            _as_tensors(outputs),
            lambda index: shard.batch(rows[index : index + 1]),
            lambda one: _as_tensors(self._run(one)[0]),
            [lengths[rows] for lengths in self._lengths],
        )
        if masks is None:
            for index in range(len(rows)):
                yield from self._pieces(shard, rows[index : index + 1])
            return
        columns = list(map(self._column, self._types, outputs, masks))
        yield columns + ([] if losses is None else [pa.array(losses.numpy(force=True))])

    def _column(self, name: Key, output: OutputValues, real: Tensor | None) -> pa.Array:
        kind = self._prediction.kinds.get(name)
        is_text = not isinstance(output, Tensor) and isinstance(output[0], str)
        if is_text != (kind == "string"):
            found, wanted = ("strings", "'string'") if is_text else ("numbers", "'float' or 'long'")
            raise ConfigError(f"the model returned {found}. Pass output_type={wanted} to predict.")
        if not isinstance(output, Tensor):
            return pa.array(output).cast(self._types[name])
        numbers = _as_integers(output) if kind == "long" else _as_floats(output, self._dtype)
        return _arrays(numbers, real, self._prediction.outputs[name])

    def _run(self, batch: Batch) -> tuple[list[OutputValues], Tensor | None]:
        batch.weights = None
        moved = batch.to(self._device)
        objective = self._objective

        def work() -> tuple[Any, Tensor | None]:
            if objective is None:
                return self._forward(moved, {}, self._call), None
            returned = objective.output(moved)
            return returned, objective.per_row(returned, moved)

        returned, losses = self._forward.without_training(work)
        outputs = [_selected(returned, name, index) for index, name in enumerate(self._types)]
        for output, tensor in zip(outputs, _as_tensors(outputs), strict=True):
            if tensor.shape[:1] != (batch.rows,):
                found = describe(output) if output is tensor else f"a list of {len(output)}"
                raise ConfigError(
                    f"the model returned {found} for {batch.rows} rows. predict needs one output "
                    "a row."
                )
        return outputs, losses


def _selected(returned: Any, name: Key, index: int) -> OutputValues:
    listed = returned if name is None else named_outputs(returned).get(name)
    if isinstance(listed, list) and listed and isinstance(listed[0], str | list):
        return listed
    return select_output(returned, name, index).detach().cpu()


def _as_tensors(outputs: list[OutputValues]) -> list[Tensor]:
    """A list has no padding, like a tensor of one number a row."""
    return [o if isinstance(o, Tensor) else torch.empty(len(o)) for o in outputs]


def _as_floats(output: Tensor, dtype: torch.dtype) -> Tensor:
    floats = output.to(dtype)
    if not output.is_floating_point() and not torch.equal(floats.to(output.dtype), output):
        raise ConfigError(
            f"the model returned {describe(output)}, which a {dtype} column cannot hold exactly. "
            "Pass output_type='long' to predict."
        )
    return floats


def _as_integers(output: Tensor) -> Tensor:
    if output.is_floating_point():
        raise ConfigError(
            f"the model returned {describe(output)}, but output_type is 'long'. Return integers, "
            "or pass output_type='float'."
        )
    return output.long()


def _lists(matrix: Tensor) -> pa.Array:
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.reshape(-1).numpy())


def _arrays(output: Tensor, real: Tensor | None, has_steps: bool) -> pa.Array:
    """Each row's `real` steps, as an array for each or all in one."""
    if real is None and not has_steps:
        return _lists(output.reshape(len(output), -1))
    real = torch.ones(output.shape[:2], dtype=torch.bool) if real is None else real
    steps = output.reshape(*real.shape, -1)[real]
    counts = real.reshape(len(real), -1).sum(dim=1).numpy()
    offsets = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    if has_steps:
        return pa.ListArray.from_arrays(offsets, _lists(steps))
    return pa.ListArray.from_arrays(offsets * steps.shape[1], steps.reshape(-1).numpy())
