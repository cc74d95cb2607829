"""A 64-bit hash of each decoded row, which checksums and the validation split are made from.

Checkpoints depend on these values, so they must never change. A row's hash does not depend on its
neighbours, on how its batch was cut, or on whether a vector is stored dense or sparse.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.columns import Column, Dense, Ragged, Sparse, spans
from sparktrain.data.schema import is_list

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_NULL = np.uint64(0x6E756C6C)


def mixed(words: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64, in which every bit of a word affects every other."""
    words = words + _GOLDEN
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words


def chained(hashes: Iterable[np.ndarray], rows: int) -> np.ndarray:
    """One hash a row from several, whose order counts."""
    total = np.zeros(rows, np.uint64)
    for part in hashes:
        total = mixed(total + part)
    return total


def field_hashes(parts: Sequence[Column | pa.Array]) -> np.ndarray:
    """Numbers are hashed as a sum of bits times a key for their position, so zeros add nothing."""
    first = parts[0]
    if isinstance(first, pa.Array):
        return _objects(first)
    if isinstance(first, Ragged):
        elements = _dense(first.values, 0) + np.uint64(1)
        return _sequences(elements, np.diff(first.ends, prepend=0))
    sums = []
    offset = 0
    for part in parts:
        if isinstance(part, Sparse):
            sums.append(_sparse(part, offset))
            offset += part.width
        else:
            assert isinstance(part, Dense)
            sums.append(_dense(part.values, offset))
            offset += part.values[:1].size
    return mixed(sum(sums[1:], sums[0]))


def byte_hashes(array: pa.Array) -> np.ndarray:
    """Of strings or bytes without nulls, and without a Python object for each."""
    array = array.cast(pa.large_binary())
    _, offsets, content = array.buffers()
    ends = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
    return _sequences(np.frombuffer(content or b"", np.uint8)[ends[0] : ends[-1]], np.diff(ends))


def _keys(positions: np.ndarray) -> np.ndarray:
    return mixed(positions.astype(np.uint64)) | np.uint64(1)


def _words(values: np.ndarray) -> np.ndarray:
    """A row of words for each row. At most 32 bits each, so that a product keeps their top bit."""
    rows = np.ascontiguousarray(values).reshape(len(values), values[:1].size)
    return rows.view(f"u{min(values.itemsize, 4)}")


def _dense(values: np.ndarray, offset: int) -> np.ndarray:
    words = _words(values)
    first = offset * max(1, values.itemsize // 4)
    return np.einsum("ij,j->i", words, _keys(np.arange(first, first + words.shape[1])))


def _sparse(column: Sparse, offset: int) -> np.ndarray:
    words = _words(column.values)
    positions = column.indices.astype(np.int64) + offset
    terms = np.zeros(len(words), np.uint64)
    for half in range(words.shape[1]):
        terms += words[:, half] * _keys(positions * words.shape[1] + half)
    return _row_sums(terms, column.ends)


def _sequences(elements: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    positions = spans(np.zeros_like(lengths), lengths)
    terms = mixed(elements + _keys(np.arange(lengths.max(initial=0)))[positions])
    return mixed(_row_sums(terms, np.cumsum(lengths)))


def _row_sums(terms: np.ndarray, ends: np.ndarray) -> np.ndarray:
    running = np.concatenate([np.zeros(1, np.uint64), np.cumsum(terms)])
    return np.diff(running[ends], prepend=np.uint64(0))


def _objects(array: pa.Array) -> np.ndarray:
    """What `collate` receives as a list: text, bytes, dates, and any nesting of them."""
    kind = array.type
    if array.null_count or not len(array):
        hashes = np.full(len(array), _NULL)
        if array.null_count < len(array):
            hashes[array.is_valid().to_numpy(zero_copy_only=False)] = _objects(array.drop_null())
        return hashes
    if pa.types.is_dictionary(kind):
        return _objects(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return chained(map(_objects, array.flatten()), len(array))
    if pa.types.is_map(kind):
        offsets = array.offsets.to_numpy().astype(np.int64)
        entries = array.values[int(offsets[0]) : int(offsets[-1])]
        return _sequences(_objects(entries), np.diff(offsets))
    if is_list(kind):
        lengths = pc.list_value_length(array).to_numpy().astype(np.int64)
        return _sequences(_objects(array.flatten()), lengths)
    if pa.types.is_decimal(kind):
        array = array.cast(pa.string())
    elif pa.types.is_temporal(kind) and kind.bit_width <= 64:
        array = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
    values = array.to_numpy(zero_copy_only=False)
    if values.dtype != object:
        return mixed(_dense(values, 0))
    from pandas.util import hash_array

    return hash_array(values, hash_key="sparktrain rows.", categorize=False)
