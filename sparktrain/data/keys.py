"""A sampler's column as one integer a row: a length, or what stands for a group or a class."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core.errors import DataError
from sparktrain.core.samplers import LengthSampler, Sampler
from sparktrain.data.columns import Column, Keys
from sparktrain.data.decode import Arrays
from sparktrain.data.hashing import byte_hashes
from sparktrain.data.schema import Field, is_list


class KeyDecoder:
    """Decodes the sampler's field."""

    def __init__(self, field: Field, sampler: Sampler) -> None:
        self._source = field.source
        self._sampler = sampler

    def decode(self, arrays: Arrays) -> list[Column | pa.Array]:
        sampler = self._sampler
        array = arrays[sampler.column]
        if isinstance(sampler, LengthSampler):
            return [Keys(self._lengths(sampler, array))]
        return [Keys(ids_of(sampler, array))]

    def _lengths(self, sampler: LengthSampler, array: pa.Array) -> np.ndarray:
        if is_list(array.type):
            array = pc.list_value_length(array)
            array = array if self._source.fill is None else array.fill_null(0)
        _check_nulls(sampler, array)
        lengths = array.to_numpy().astype(np.int64)
        if self._source.max_length is not None:
            lengths = lengths.clip(max=self._source.max_length)
        if (shortest := lengths.min()) < 0:
            raise DataError(
                f"column {sampler.column!r} holds {shortest}, but LengthSampler needs lengths of 0 "
                "or more. Correct those rows, or filter them out."
            )
        if sampler.max_tokens is not None and (longest := lengths.max()) > sampler.max_tokens:
            raise DataError(
                f"column {sampler.column!r} has a row of length {longest:,}, which no batch of "
                f"max_tokens={sampler.max_tokens:,} holds. Raise max_tokens, filter such rows out, "
                "or cut them: an array with st.Input(max_length=), and a length with F.least."
            )
        return lengths


def ids_of(sampler: Sampler, array: pa.Array) -> np.ndarray:
    """Equal for equal values. Text is hashed to 64 bits."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    _check_nulls(sampler, array)
    kind = array.type
    if pa.types.is_temporal(kind):
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    elif pa.types.is_decimal(kind):
        array = array.cast(pa.string())
    if not pa.types.is_primitive(array.type):
        return byte_hashes(array).view(np.int64)
    values = array.to_numpy(zero_copy_only=False)
    with np.errstate(invalid="ignore"):
        ids = values.astype(np.int64)
    if pa.types.is_floating(kind) and (ids != values).any():
        raise DataError(
            f"column {sampler.column!r} holds {values[ids != values][0]}, but "
            f"{type(sampler).__name__} needs whole numbers or text. Round the column, or put its "
            "values in bins."
        )
    return ids


def _check_nulls(sampler: Sampler, array: pa.Array) -> None:
    if array.null_count:
        raise DataError(
            f"column {sampler.column!r} holds nulls, which {type(sampler).__name__} cannot place. "
            f"Fill them, or drop them with df.dropna(subset=[{sampler.column!r}])."
        )
