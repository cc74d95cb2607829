"""A model's outputs as Arrow arrays, one entry for each input row."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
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
from sparktrain.model.generation import Generations
from sparktrain.model.generators import all_seeded, generators_in
from sparktrain.model.loss.objective import Objective
from sparktrain.model.loss.padding import OutputPadding
from sparktrain.model.modes import set_training

# A list has a string, or a list of numbers or of strings, for each row.
OutputValues = Tensor | list[Any]
# The columns of some rows.
Piece = list[pa.Array]

TEXT_TYPES = {"string": pa.string(), "array<string>": pa.list_(pa.string())}
_MOST_REASON_CHARACTERS = 1000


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
    the `output_type` of those that are no floats. `forward` is called in place of the model. With
    `keeps_errors`, a row that fails gets nulls and the reason.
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
    keeps_errors: bool = False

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
        if kind in TEXT_TYPES:
            return TEXT_TYPES[kind]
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
        self._generations = None if forward is None else Generations(self._model)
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
        """One array for each output, then the losses and the errors if they were asked for."""
        if row_count(arrays) == 0:
            return self._nulls(0) + [pa.array([], pa.string())] * self._prediction.keeps_errors
        # A model that samples would otherwise draw the same in every task and Arrow batch.
        with all_seeded(self._generators, secrets.randbits(62), self._device):
            if not self._prediction.keeps_errors:
                return self._predict(arrays)
            return _joined(
                self._around_errors(partial(self._part, arrays), np.arange(row_count(arrays)))
            )

    def _predict(self, arrays: Arrays) -> list[pa.Array]:
        shard = self._decoder.in_memory(arrays)
        size = self._fixed_rows or self._prediction.batch_size
        check_row_order(shard, size, "each prediction")
        self._lengths = row_lengths(shard, shard.rows) if shard.plan.collate else []
        if self._fixed_rows:
            shard = replace(shard, plan=replace(shard.plan, batching=None))
        batches = list(shard.cut(size))
        with self._objective.evaluating() if self._objective else nullcontext():
            columns = _joined([piece for rows in batches for piece in self._batch(shard, rows)])
        if shard.plan.batching is None:
            return columns
        places = np.concatenate(batches).argsort()
        return [column.take(places) for column in columns]

    def _part(self, arrays: Arrays, rows: np.ndarray) -> list[Piece]:
        """Of these adjacent rows alone, so that a bad row's shape is not held against others."""
        self._decoder = Decoder(self._prediction.plan)
        part = {name: array.slice(rows[0], len(rows)) for name, array in arrays.items()}
        return [self._predict(part)]

    def _batch(self, shard: Shard, rows: np.ndarray) -> Iterable[Piece]:
        """The columns of these rows, in their order."""
        if not self._prediction.keeps_errors:
            return self._pieces(shard, rows)

        def faultless(rows: np.ndarray) -> list[Piece]:
            return [[*p, pa.nulls(len(p[0]), pa.string())] for p in self._pieces(shard, rows)]

        return self._around_errors(faultless, rows)

    def _around_errors(
        self, work: Callable[[np.ndarray], list[Piece]], rows: np.ndarray
    ) -> list[Piece]:
        """Halves the rows until those that fail are alone."""
        try:
            return work(rows)
        except (ConfigError, ImportError):
            raise  # These are no row's fault.
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:_MOST_REASON_CHARACTERS]
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # Raises if the GPU will fail all later rows too.
        if len(rows) == 1:
            return [[*self._nulls(1), pa.array([reason.encode(errors="replace")], pa.string())]]
        return [p for half in np.array_split(rows, 2) for p in self._around_errors(work, half)]

    def _nulls(self, rows: int) -> Piece:
        types = [*self._types.values(), *[pa.float64()] * bool(self._objective)]
        return [pa.nulls(rows, kind) for kind in types]

    def _pieces(self, shard: Shard, rows: np.ndarray) -> Iterator[Piece]:
        """The columns for these rows: at once, or row by row if padding cannot be cut off."""
        if self._fixed_rows and len(rows) < self._fixed_rows:
            (columns,) = self._pieces(shard, np.resize(rows, self._fixed_rows))
            yield [column[: len(rows)] for column in columns]
            return
        batch = shard.batch(rows)
        outputs, losses = self._run(batch)
        generated = list(map(self._real_tokens, outputs))

        def unexplained(found: list[OutputValues]) -> list[Tensor]:
            pairs = zip(found, generated, strict=True)
            return _as_tensors([output if real is None else [*output] for output, real in pairs])

        masks = self._padding.masks(
            batch,
            unexplained(outputs),
            lambda index: shard.batch(rows[index : index + 1]),
            lambda one: unexplained(self._run(one)[0]),
            [lengths[rows] for lengths in self._lengths],
        )
        if masks is None:
            for index in range(len(rows)):
                yield from self._pieces(shard, rows[index : index + 1])
            return
        masks = [a if a is not None else b for a, b in zip(generated, masks, strict=True)]
        columns = list(map(self._column, self._types, outputs, masks))
        yield columns + (
            [] if losses is None else [pa.array(losses.numpy(force=True)).cast(pa.float64())]
        )

    def _real_tokens(self, output: OutputValues) -> Tensor | None:
        if self._generations is None or not isinstance(output, Tensor):
            return None
        return self._generations.real_tokens(output)

    def _column(self, name: Key, output: OutputValues, real: Tensor | None) -> pa.Array:
        kind = self._prediction.kinds.get(name)
        if not isinstance(output, Tensor):
            values = pa.array(output)
            _check_kind(values.type, kind)
            return values.cast(self._types[name])
        _check_kind(pa.float32(), kind)
        numbers = _as_integers(output) if kind == "long" else _as_floats(output, self._dtype)
        return _arrays(numbers, real, self._prediction.outputs[name])

    def _run(self, batch: Batch) -> tuple[list[OutputValues], Tensor | None]:
        batch.weights = None
        if self._generations:
            self._generations.forget()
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
                    "a row, so group a row's several in a list or along a second axis."
                )
        return outputs, losses


def _selected(returned: Any, name: Key, index: int) -> OutputValues:
    listed = returned if name is None else named_outputs(returned).get(name)
    if isinstance(listed, np.ndarray) and listed.ndim and listed.dtype.kind in "OU":
        return listed.tolist()
    if isinstance(listed, list) and any(isinstance(row, str | list) for row in listed):
        return listed
    return select_output(returned, name, index).detach().cpu()


def _joined(pieces: list[Piece]) -> Piece:
    return [pa.concat_arrays(column) for column in zip(*pieces, strict=True)]


def _check_kind(found: pa.DataType, kind: str | None) -> None:
    """A cast would turn numbers into text, and text into numbers. Empty lists show no type."""
    leaf = found
    while pa.types.is_list(leaf):
        leaf = leaf.value_type
    if pa.types.is_null(leaf) or found == TEXT_TYPES.get(kind or ""):
        return
    if pa.types.is_string(leaf):
        words, wanted = (
            ("strings", "string") if found == leaf else ("lists of strings", "array<string>")
        )
        advice = "Return one list for each row, or pass" if kind == "array<string>" else "Pass"
        raise ConfigError(
            f"the model returned {words}. {advice} output_type={wanted!r} to predict."
        )
    if kind in TEXT_TYPES:
        raise ConfigError(
            "the model returned numbers. Pass output_type='float' or 'long' to predict."
        )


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
