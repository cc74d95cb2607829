"""Arrow arrays to checked columns, with no Python work per row."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparktrain.core.errors import DataError
from sparktrain.data.columns import Column, Dense, Ragged, Sparse, spans
from sparktrain.data.schema import Field, Pack, is_list, kind_of

_DENSE_VECTOR = 1
_WIDEST_DENSE_STORE = 4096

# By column name. Where Spark has packed columns, each pack stands in their place.
Arrays = Mapping[Any, pa.Array]
Shapes = dict[str, tuple[int, ...]]


class FieldDecoder:
    """Decodes one field, and holds later record batches to the shapes of the first."""

    def __init__(self, field: Field, shapes: Shapes) -> None:
        self._field = field
        self._shapes = shapes
        self._stays_sparse: dict[str, bool] = {}
        shape = field.source.shape
        is_complete = shape is not None and -1 not in shape and len(field.source.columns) == 1
        self._declared_size = math.prod(shape or ()) if is_complete else 0

    def decode(self, arrays: Arrays) -> list[Column | pa.Array]:
        """The field's parts, which a batch sets side by side."""
        field = self._field
        if field.dtype is None:
            return [self._objects(name, arrays[name]) for name in field.source.columns]
        parts = self._columns(arrays)
        if field.role == "weight":
            _check_weights(field, parts)
        if field.joined:
            parts = [Dense(_matrix(p.values)) if isinstance(p, Dense) else p for p in parts]
        if len(parts) > 1 and all(isinstance(part, Dense) for part in parts):
            parts = [Dense(np.concatenate([part.values for part in parts], axis=1))]
        if field.source.shape is not None and len(parts) == 1 and isinstance(parts[0], Dense):
            return [Dense(shaped(parts[0].values, field))]
        return list(parts)

    def _columns(self, arrays: Arrays) -> list[Column]:
        names = self._field.source.columns
        unpacked: dict[str, Column] = {}
        for pack in (pack for pack in self._field.packs if pack in arrays):
            matrix = pack_matrix(pack, arrays[pack].flatten(), self._field)
            if pack == names:
                return [Dense(matrix)]
            unpacked.update(zip(pack, map(Dense, matrix.T), strict=True))
        return [unpacked.get(name) or self._column(name, arrays[name]) for name in names]

    def _column(self, name: str, array: pa.Array) -> Column:
        kind = kind_of(array.type)
        if kind.leaf == "vector":
            return self._vector(name, array)
        source = self._field.source
        may_vary = self._field.for_collate and source.shape is None and kind.depth > 0
        if source.pad is not None or may_vary:
            return self._ragged(name, array)
        return Dense(self._fixed(name, array, name))

    def _objects(self, name: str, array: pa.Array) -> pa.Array:
        fill = self._field.source.fill
        if not array.null_count:
            return array
        if fill is None:
            raise DataError(
                f"column {name!r} holds nulls. Drop them with df.dropna(subset=[{name!r}]) "
                f"or give a value with st.Input({name!r}, fill='')."
            )
        try:
            return pc.fill_null(array, fill)
        except (pa.ArrowException, TypeError):
            raise DataError(f"fill={fill!r} does not fit column {name!r} ({array.type}).") from None

    def _fixed(self, name: str, array: pa.Array, level: str) -> np.ndarray:
        """Arrays of one length at each depth. A null array becomes a row of `fill`."""
        if not is_list(array.type):
            return to_numbers(array, name, self._field)
        if array.null_count and self._field.source.fill is None:
            raise null_error(name)
        if level == name and array.null_count == len(array) and self._declared_size:
            nothing = to_numbers(pa.nulls(0, pa.int8()), name, self._field)
            return self._with_null_rows(name, nothing.reshape(0, self._declared_size), array)
        lengths = pc.min_max(pc.list_value_length(array)).as_py()
        for length in {lengths["min"], lengths["max"]} - {None}:
            self._hold_length(name, level, length)
        inner = self._fixed(name, array.flatten(), f"{level}[]")
        length = self._known_length(name, level, len(array))
        rows = inner.reshape(len(array) - array.null_count, length, *inner.shape[1:])
        return self._with_null_rows(name, rows, array)

    def _hold_length(self, name: str, level: str, length: int) -> None:
        (known,) = self._shapes.setdefault(level, (length,))
        if known != length:
            raise ragged_error(name, known, length, nested=level != name)

    def _known_length(self, name: str, level: str, rows: int) -> int:
        if level in self._shapes:
            return self._shapes[level][0]
        if rows == 0:
            return 0
        if level == name and self._declared_size:
            return self._shapes.setdefault(level, (self._declared_size,))[0]
        raise DataError(
            f"column {name!r} is null in all of a worker's first rows, so its length is unknown. "
            f"Give it with st.Input({name!r}, shape=...), or fill the column in Spark."
        )

    def _with_null_rows(self, name: str, rows: np.ndarray, array: pa.Array) -> np.ndarray:
        if not array.null_count:
            return rows
        fill = constant(self._field.source.fill, "fill", name, rows.dtype)
        filled = np.full((len(array), *rows.shape[1:]), fill)
        filled[array.is_valid().to_numpy(zero_copy_only=False)] = rows
        return filled

    def _ragged(self, name: str, array: pa.Array) -> Ragged:
        """With a `fill`, a null array counts as empty."""
        source = self._field.source
        if array.null_count and source.fill is None:
            raise null_error(name)
        if source.pad is not None and self._field.dtype is not None:
            constant(source.pad, "pad", name, storage_type(self._field.dtype))
        lengths = pc.fill_null(pc.list_value_length(array), 0).to_numpy().astype(np.int64)
        elements = array.flatten()
        if source.max_length is not None and lengths.max() > source.max_length:
            starts = np.cumsum(lengths) - lengths
            lengths = lengths.clip(max=source.max_length)
            elements = elements.take(spans(starts, lengths))
        return Ragged(self._fixed(name, elements, f"{name}[]"), np.cumsum(lengths))

    def _vector(self, name: str, array: pa.StructArray) -> Dense | Sparse:
        if array.null_count and self._field.source.fill is None:
            raise null_error(name)
        kinds, sizes, indices, values = (array.drop_null() if array.null_count else array).flatten()
        is_dense = kinds.to_numpy() == _DENSE_VECTOR
        counts = pc.list_value_length(values).to_numpy().astype(np.int64)
        widths = np.where(is_dense, counts, pc.fill_null(sizes, 0).to_numpy())
        for found in np.unique(widths)[:2]:
            self._hold_length(name, name, int(found))
        width = self._known_length(name, name, len(array))
        numbers = to_numbers(values.flatten(), name, self._field)
        mostly_zero = width > 64 and counts.sum() * 8 < width * len(counts)
        # A few dense rows do not show that later ones are dense too.
        may_be_sparse = width > _WIDEST_DENSE_STORE and (len(counts) < 32 or not is_dense.all())
        sparse = self._stays_sparse.setdefault(name, mostly_zero or may_be_sparse)
        if is_dense.all() and not sparse:
            return Dense(self._with_null_rows(name, numbers.reshape(len(counts), width), array))
        positions = spans(np.zeros_like(counts), counts).astype(np.int32)
        positions[np.repeat(~is_dense, counts)] = indices.flatten().to_numpy()
        vectors = Sparse(numbers, positions, np.cumsum(counts), width, f"column {name!r}")
        if array.null_count:
            vectors = self._with_null_vectors(name, vectors, counts, array)
        return vectors if sparse else Dense(vectors.take(np.arange(len(array))))

    def _with_null_vectors(
        self, name: str, vectors: Sparse, counts: np.ndarray, array: pa.Array
    ) -> Sparse:
        fill = constant(self._field.source.fill, "fill", name, vectors.values.dtype)
        valid = array.is_valid().to_numpy(zero_copy_only=False)
        lengths = np.full(len(array), vectors.width if fill else 0)
        lengths[valid] = counts
        real = np.repeat(valid, lengths)
        values = np.full(len(real), fill)
        positions = spans(np.zeros_like(lengths), lengths).astype(np.int32)
        values[real] = vectors.values
        positions[real] = vectors.indices
        return Sparse(values, positions, np.cumsum(lengths), vectors.width, vectors.title)


def pack_matrix(pack: Pack, values: pa.Array, field: Field) -> np.ndarray:
    with suppress(DataError):
        return to_numbers(values, pack[0], field).reshape(-1, len(pack))
    # Column by column, so that the error names the right one.
    pairs = zip((values[index :: len(pack)] for index in range(len(pack))), pack, strict=True)
    return np.stack([to_numbers(column, name, field) for column, name in pairs], axis=1)


def ragged_error(name: str, first: int, second: int, nested: bool) -> DataError:
    remedy = (
        "Only the outermost array may vary: even out the inner ones in Spark."
        if nested
        else f"Give every row one length, or pad an array with st.Input({name!r}, pad=0)."
    )
    return DataError(f"column {name!r} has rows of length {first} and of {second}. {remedy}")


def shaped(values: np.ndarray, field: Field) -> np.ndarray:
    try:
        return values.reshape(len(values), *(field.source.shape or ()))
    except ValueError:
        raise DataError(
            f"a row of {field.title} has the shape {list(values.shape[1:])}, which does not "
            f"fit shape={field.source.shape}. Correct st.Input(shape=)."
        ) from None


def _matrix(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), math.prod(values.shape[1:]))


def _check_weights(field: Field, parts: list[Column]) -> None:
    if len(parts) > 1 or not isinstance(parts[0], Dense) or parts[0].values.ndim > 1:
        raise DataError(f"weight needs one number a row, which {field.title} does not hold.")
    if (lowest := parts[0].values.min()) < 0:
        raise DataError(
            f"{field.title} holds the weight {lowest}. Weights must be 0 or more: filter or "
            "clip them in Spark."
        )


@cache
def storage_type(dtype: torch.dtype) -> np.dtype:
    # numpy has no bfloat16, so such values wait as float32 until their batch.
    return torch.empty(0, dtype=torch.float32 if dtype == torch.bfloat16 else dtype).numpy().dtype


def null_error(name: str) -> DataError:
    return DataError(
        f"column {name!r} holds nulls, which a tensor cannot. Drop them with "
        f"df.dropna(subset=[{name!r}]) or give a value with st.Input({name!r}, fill=0)."
    )


def to_numbers(leaves: pa.Array, name: str, field: Field) -> np.ndarray:
    """Flat Arrow values in the field's type, with nothing changed in silence."""
    assert field.dtype is not None
    target = storage_type(field.dtype)
    fill = field.source.fill
    if leaves.null_count and fill is None:
        raise null_error(name)
    if pa.types.is_decimal(leaves.type):
        leaves = _from_decimal(leaves, name, target)
    missing = None
    if leaves.null_count:
        missing = leaves.is_null().to_numpy(zero_copy_only=False)
        leaves = pc.fill_null(leaves, pa.scalar(0).cast(leaves.type))
    source = leaves.to_numpy(zero_copy_only=False)
    with np.errstate(over="ignore", invalid="ignore"):
        values = source.astype(target, copy=False)
    if source.dtype.kind == "f" and not (finite := np.isfinite(source)).all():
        if fill is None:
            raise DataError(
                f"column {name!r} holds NaN or infinity. Filter those rows out, or give a value "
                f"in their place with st.Input({name!r}, fill=0)."
            )
        missing = ~finite if missing is None else missing | ~finite
    _check_kept(source, values, missing, name, field)
    if missing is not None:
        values = np.where(missing, constant(fill, "fill", name, target), values)
    return values


def constant(value: Any, setting: str, name: str, target: np.dtype) -> np.ndarray:
    """A `fill` or `pad` in the column's type."""
    with np.errstate(over="ignore", invalid="ignore"):
        cast = np.asarray(value).astype(target)
    if np.isinf(cast) != np.isinf(value) if target.kind == "f" else cast != value:
        raise DataError(
            f"{setting}={value!r} does not fit column {name!r}, which becomes {target}. "
            "Choose another value, or set st.Input(dtype=)."
        )
    return cast


def _from_decimal(leaves: pa.Array, name: str, target: np.dtype) -> pa.Array:
    try:
        return leaves.cast(pa.float64() if target.kind == "f" else pa.int64())
    except pa.ArrowInvalid as error:
        raise DataError(
            f"column {name!r} holds decimals that {target} cannot hold ({error}). "
            "Round them in Spark, or choose a floating st.Input(dtype=)."
        ) from None


def _check_kept(
    source: np.ndarray, values: np.ndarray, missing: np.ndarray | None, name: str, field: Field
) -> None:
    if source.dtype == values.dtype and field.dtype != torch.bfloat16:
        return
    may_round = source.dtype.kind == "f" or field.source.dtype is not None or field.role == "weight"
    with np.errstate(over="ignore", invalid="ignore"):
        if values.dtype.kind == "f" and may_round:
            changed = np.isinf(values)
        elif field.dtype == torch.bfloat16:
            changed = torch.tensor(values).bfloat16().long().numpy() != source
        else:
            changed = (values.astype(source.dtype) != source) | ((values < 0) != (source < 0))
    if missing is not None:
        changed &= ~missing
    if changed.any():
        remedy = (
            "A mask holds only True and False, or 1 and 0."
            if field.role.endswith("mask")
            else f"Pass it apart as st.Input({name!r}, dtype=...) with a type that holds it, scale "
            "it in Spark, or accept rounding by naming a floating type with st.Input(dtype=)."
        )
        raise DataError(
            f"column {name!r} holds {source[changed][0]}, which {field.dtype} cannot hold "
            f"exactly. {remedy}"
        )
