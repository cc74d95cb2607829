"""Cells that hold several values: vectors, arrays of tags, maps, structs and free text."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core.errors import DataError
from sparktrain.data.columns import spans
from sparktrain.data.schema import is_list, kind_of
from sparktrain.tabular.columns.cells import Cells, Names, distinct, doubles, scalar_kind, simple
from sparktrain.tabular.columns.formats import holds, matches, only

# Bytes of text, or elements of an array or a map.
LONGEST_CELL = 100_000
# Scripts that leave no spaces. Each of their characters counts as a word.
UNSPACED = r"[\x{3040}-\x{30ff}\x{3400}-\x{9fff}]"

_DENSE = 1
_NO_WORD = r"[\x00-/:-@\[-`{-\x{bf}\x{2000}-\x{206f}\x{3000}-\x{303f}\x{ff00}-\x{ff0f}]+"


def is_vector(kind: pa.DataType) -> bool:
    """Spark's vector, or an array of numbers."""
    found = kind_of(kind)
    return found.leaf == "vector" or (found.depth == 1 and found.leaf != "other")


def lengths(array: pa.Array) -> np.ndarray:
    """Of vectors, arrays or maps. -1 for null."""
    if pa.types.is_struct(array.type):
        _, sizes, _, values = array.flatten()
        found = pc.if_else(_is_dense(array), pc.list_value_length(values), sizes)
    else:
        found = pc.list_value_length(_as_list(array))
    return found.fill_null(-1).to_numpy()


def _is_dense(vectors: pa.StructArray) -> pa.Array:
    return pc.equal(vectors.flatten()[0], _DENSE)


def _as_list(array: pa.Array) -> pa.Array:
    if not pa.types.is_map(array.type):
        return array
    offsets = pa.array(array.offsets.to_numpy())
    entries = pa.ListArray.from_arrays(offsets, array.values)
    return only(entries, holds(array.is_valid()))


def matrix(cells: Cells, array: pa.Array, width: int) -> np.ndarray:
    """A row for each vector, with NaN for what is missing."""
    found = np.full((len(array), width), np.nan)
    if array.null_count == len(array):
        return found
    if not is_vector(array.type) and array.type != pa.list_(pa.null()):
        raise cells.wrong_type(array, f"arrays of {width} numbers")
    sizes = lengths(array)
    fits = sizes == width
    cells.refuse(array, ~fits & (sizes >= 0), f"no array of {width} numbers, as in training")
    values = array
    if pa.types.is_struct(array.type):
        _, _, indices, values = array.flatten()
        is_sparse = fits & ~holds(_is_dense(array))
        fits &= ~is_sparse
        found[is_sparse] = 0
        owners, numbers = elements(only(values, is_sparse))
        found[owners, pc.filter(indices, is_sparse).flatten().to_numpy()] = doubles(numbers)
    found[fits] = doubles(pc.filter(values, fits).flatten()).reshape(-1, width)
    is_infinite = np.isinf(found).any(axis=1)
    cells.refuse(array, is_infinite, "infinite")
    found[is_infinite] = np.nan
    return found


def elements(array: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The row of each element of these arrays or maps, and the elements."""
    owners = np.repeat(np.arange(len(array)), lengths(array).clip(min=0))
    return owners, simple(_as_list(array).flatten())


def within_limit(cells: Cells, array: pa.Array) -> pa.Array:
    is_text = scalar_kind(array.type) == "text"
    sizes = pc.binary_length(array).fill_null(0).to_numpy() if is_text else lengths(array)
    if (is_long := sizes > LONGEST_CELL).any() and not cells.lenient:
        raise DataError(
            f"column {cells.name!r} has a cell of {sizes.max():,} "
            f"{'bytes' if is_text else 'elements'}, past the limit of {LONGEST_CELL:,}. Shorten "
            "such cells, or leave the column out."
        )
    return only(array, ~is_long)


def field(cells: Cells, array: pa.Array, name: str, keyed: bool) -> pa.Array:
    """A struct's field, or a map's value. Python's dicts arrive as structs."""
    if array.null_count == len(array):
        return simple(pa.nulls(len(array)))
    if pa.types.is_struct(array.type):
        names = [child.name for child in array.type]
        if keyed and name not in names:
            return simple(pa.nulls(len(array)))
        position = Names(names, f"the struct of {cells.name!r}").position(name)
        return simple(pc.struct_field(array, [position]))
    if not pa.types.is_map(array.type):
        raise cells.wrong_type(array, "maps" if keyed else "structs")
    owners, entries = elements(array)
    keys, values = entries.flatten()
    (found,) = holds(pc.equal(keys.cast(pa.string()), name)).nonzero()
    places = np.full(len(array), -1)
    places[owners[found]] = found
    return simple(values.take(pa.array(places, mask=places < 0)))


def tags(cells: Cells, array: pa.Array) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """The row of each tag, and then as `distinct`. A map's tags are its keys that have a value."""
    if array.null_count == len(array):
        owners, found = np.zeros(0, int), pa.array([], pa.string())
    elif pa.types.is_struct(array.type):
        filled = [holds(child.is_valid()).nonzero()[0] for child in array.flatten()]
        owners = np.concatenate([np.zeros(0, int), *filled])
        names = pa.array([child.name for child in array.type], pa.string())
        found = names.take(np.repeat(np.arange(len(names)), list(map(len, filled))))
    elif is_list(array.type) or pa.types.is_map(array.type):
        owners, found = elements(within_limit(cells, array))
        if pa.types.is_map(array.type):
            keys, values = found.flatten()
            found = only(simple(keys), holds(values.is_valid()))
    else:
        raise cells.wrong_type(array, "arrays of tags")
    return owners, *cells.categories(found)


def words(cells: Cells, array: pa.Array) -> tuple[np.ndarray, pa.Array, np.ndarray]:
    """As `tags`, for the words of free text in lower case."""
    if not scalar_kind(array.type):
        raise cells.wrong_type(array, "text")
    texts, places = distinct(within_limit(cells, array.cast(pa.string())))
    texts = pc.replace_substring_regex(pc.utf8_lower(cells.text(texts)), _NO_WORD, " ")
    if matches(texts, UNSPACED).any():
        texts = pc.replace_substring_regex(texts, UNSPACED, r" \0 ")
    split = pc.ascii_split_whitespace(texts)
    found, codes = distinct(split.flatten())
    sizes = lengths(split).clip(min=0)
    codes = codes[spans((np.cumsum(sizes) - sizes)[places], sizes[places])]
    owners = np.repeat(np.arange(len(array)), sizes[places])
    return owners, only(found, holds(pc.not_equal(found, ""))), codes


def once(owners: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair once, in order."""
    pairs = np.sort(owners.astype(np.int64) << 32 | codes)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return pairs >> 32, (pairs & 0xFFFFFFFF).astype(np.int32)
