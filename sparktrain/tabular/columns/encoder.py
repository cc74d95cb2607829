"""A table's rows as the network's arguments, for training, `transform` and the export alike."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from sparktrain.core.errors import DataError
from sparktrain.data.columns import Ragged
from sparktrain.tabular.columns import labels, nested
from sparktrain.tabular.columns.cells import Cells, Names, Rows, as_ids, scalar_kind, simple
from sparktrain.tabular.columns.formats import DAY, EITHER_MARK, matches
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema

# Of a row's words or tags, the commonest so many count.
MOST_TOKENS = 512
_FEW_ROWS = 16
_WITHOUT_ITS_POINT = (
    "not text like 8.000, as in training, where the point may have marked thousands (a fit with "
    "decimalMark settles that)"
)

Arguments = dict[str, np.ndarray | pa.ListArray]


class _Vocabulary:
    """Gives known values their place, from 1, and any other 0."""

    def __init__(self, known: Sequence[str | float | None], kind: pa.DataType) -> None:
        self._known = known
        self._array = pa.array(known, kind)

    @cached_property
    def places(self) -> dict[str | float | None, int]:
        return {value: place for place, value in enumerate(self._known, 1)}

    def find(self, values: pa.Array) -> np.ndarray:
        # Arrow hashes all known values in every call, which would be most of a small request.
        if 16 * len(values) < len(self._known):
            return np.array([self.places.get(value, 0) for value in values.to_pylist()], np.int32)
        return pc.index_in(values, self._array).fill_null(-1).to_numpy() + 1

    @cached_property
    def unpadded(self) -> "_Vocabulary | None":
        """For codes that arrive as numbers, without leading zeros. None if that merges some."""
        if not matches(self._array, r"^0\d+$").any():
            return self
        known = pc.replace_substring_regex(self._array, r"^0+(\d+)$", r"\1").to_pylist()
        return _Vocabulary(known, pa.string()) if len(set(known)) == len(known) else None


class Encoder:
    """Reads cells as the schema's training rows were read. With `lenient`, a bad one is missing."""

    def __init__(self, schema: TableSchema, lenient: bool = False) -> None:
        self.schema = schema
        self.lenient = lenient

    def __reduce__(self) -> tuple[type, tuple[TableSchema, bool]]:
        return Encoder, (self.schema, self.lenient)

    @cached_property
    def _vocabularies(self) -> dict[int, _Vocabulary]:
        return {
            id(f): _Vocabulary(f.values or f.categories, pa.float64() if f.values else pa.string())
            for f in self.schema.features
            if f.counts
        }

    def _cells(self, name: str) -> Cells:
        return Cells(name, self.lenient, self.schema.missing_values)

    def encode(self, rows: Rows) -> Arguments:
        """A matrix for each of the schema's arguments, and a list array for each bag.

        A missing number is NaN. A category, value or token is 1 more than its place in the feature,
        and 0 if it has none.
        """
        schema = self.schema
        names = Names(rows.schema.names)
        columns = {name: simple(rows.column(names.position(name))) for name in schema.columns}
        matrices: dict[tuple[str | int, ...], np.ndarray] = {}

        def cells_of(feature: Feature) -> pa.Array:
            array = columns[feature.column]
            for depth, step in enumerate(feature.path, 1):
                if isinstance(step, str):
                    keyed = feature.keyed and depth == len(feature.path)
                    array = nested.field(self._cells(feature.name), array, step, keyed)
            return array

        def scalar(feature: Feature) -> np.ndarray:
            if not feature.width:
                return self._scalar(feature, cells_of(feature))
            if (vector := (feature.column, *feature.path[:-1])) not in matrices:
                cells = self._cells(feature.name.rpartition("[")[0])
                matrices[vector] = nested.matrix(cells, cells_of(feature), feature.width)
            return matrices[vector][:, int(feature.path[-1])]

        def stacked(features: Sequence[Feature], read: Callable, kind: type) -> np.ndarray:
            found: np.ndarray = np.empty((len(features), len(rows)), kind)
            for row, feature in zip(found, features, strict=True):
                row[:] = read(feature)
            return np.ascontiguousarray(found.T)

        numbers = stacked(schema.scalars, scalar, np.float64)
        by_feature = dict(zip(map(id, schema.scalars), numbers.T, strict=True))
        found: Arguments = {
            "numbers": numbers,
            "values": stacked(
                schema.repeating, lambda f: self._value(f, by_feature[id(f)]), np.int32
            ),
            "categories": stacked(
                schema.categories, lambda f: self._category(f, cells_of(f)), np.int32
            ),
        }
        if schema.vectors:
            found["vectors"] = np.hstack([self._vector(f, cells_of(f)) for f in schema.vectors])
        found |= {f"bag_{i}": self._bag(f, cells_of(f)) for i, f in enumerate(schema.bags)}
        return {argument: found[argument] for argument in schema.by_argument}

    def _scalar(self, feature: Feature, array: pa.Array) -> np.ndarray:
        cells = self._cells(feature.name)
        if feature.kind == "date":
            return cells.seconds(array, feature.format, feature.zone, feature.utc) / DAY
        values = cells.numbers(array, feature.format, feature.unit)
        if feature.format != EITHER_MARK:
            return values
        # If training's points marked thousands, these numbers are in another unit than its own.
        if scalar_kind(array.type) == "text":
            is_other = ~matches(array, r"\.")
        else:
            is_other = (values < feature.edges[0]) | (values > feature.edges[-1])
        is_other &= (values % 1 == 0) & (values != 0)
        cells.refuse(array, is_other, _WITHOUT_ITS_POINT)
        return np.where(is_other, np.nan, values)

    def _value(self, feature: Feature, numbers: np.ndarray) -> np.ndarray:
        return self._vocabularies[id(feature)].find(pa.array(as_ids(numbers, feature.kind)))

    def _category(self, feature: Feature, array: pa.Array) -> np.ndarray:
        cells = self._cells(feature.name)
        vocabulary = self._vocabularies[id(feature)]
        # A request of a few known categories needs no tidying.
        if len(array) <= _FEW_ROWS and array.type == pa.string():
            few = array.to_pylist()
            if all(
                c in vocabulary.places and str(c).lower() not in cells.missing_values for c in few
            ):
                return np.array([vocabulary.places[cell] for cell in few])
        text, places = cells.categories(array, feature.zone, feature.format == "raw")
        if scalar_kind(array.type) == "number" and text.null_count < len(text):
            if vocabulary.unpadded is None:
                raise DataError(
                    f"column {feature.name!r} holds numbers, but some of its codes differ only in "
                    "their leading zeros. Give it as text."
                )
            vocabulary = vocabulary.unpadded
        return vocabulary.find(text)[places]

    def _vector(self, feature: Feature, array: pa.Array) -> np.ndarray:
        found = nested.matrix(self._cells(feature.name), array, feature.width)
        np.copyto(found, feature.centers, where=np.isnan(found))
        largest = np.finfo(np.float32).max
        return found.clip(-largest, largest, out=found).astype(np.float32)

    def _bag(self, feature: Feature, array: pa.Array) -> pa.ListArray:
        split = nested.words if feature.kind == "text" else nested.tags
        owners, tokens, places = split(self._cells(feature.name), array)
        codes = self._vocabularies[id(feature)].find(tokens)[places]
        owners, codes = nested.once(owners[codes > 0], codes[codes > 0])
        sizes = np.bincount(owners, minlength=len(array))
        codes = codes[np.arange(len(codes)) - (np.cumsum(sizes) - sizes)[owners] < MOST_TOKENS]
        offsets = np.concatenate([[0], np.cumsum(sizes.clip(max=MOST_TOKENS))])
        return pa.ListArray.from_arrays(offsets.astype(np.int32), codes)

    def encode_arrow(self, rows: Rows, prefix: str = "") -> dict[str, pa.Array]:
        """The arguments as the list columns that `schema.inputs(prefix)` reads."""
        return {prefix + name: _as_lists(values) for name, values in self.encode(rows).items()}

    @staticmethod
    def tensors(
        arguments: Mapping[str, np.ndarray | pa.ListArray], rows: slice = slice(None)
    ) -> dict[str, torch.Tensor]:
        """Some of the rows, for a call of the network. Bags are padded with 0."""
        found = {name: values[rows] for name, values in arguments.items()}
        return {name: torch.from_numpy(_padded(name, values)) for name, values in found.items()}

    def targets(self, rows: Rows, names: Sequence[str] | None = None) -> np.ndarray:
        """Each row's class, or -1, or else its labels as a row of numbers, with NaN for missing.

        `names` are the labels' columns, if they are not those of training.
        """
        schema = self.schema
        names = names or [label.name for label in schema.labels]
        if not schema.label.classes:
            pairs = zip(names, schema.labels, strict=True)
            return np.column_stack([self._amounts(rows, *pair) for pair in pairs])
        cells = Cells(names[0], False, schema.missing_values)
        return labels.class_indices(cells, _column(rows, names[0]), schema.label.classes)

    def exposures(self, rows: Rows, name: str | None = None) -> np.ndarray:
        """NaN for missing."""
        exposure = self.schema.exposure or Label()
        return self._amounts(rows, name or exposure.name, exposure)

    def _amounts(self, rows: Rows, name: str, label: Label) -> np.ndarray:
        cells = Cells(name, False, self.schema.missing_values)
        return cells.numbers(_column(rows, name), label.format, label.unit)


def _column(rows: Rows, name: str) -> pa.Array:
    return simple(rows.column(Names(rows.schema.names).position(name)))


def _as_lists(values: np.ndarray | pa.ListArray) -> pa.ListArray:
    if not isinstance(values, np.ndarray):
        return values
    offsets = pa.array(np.arange(len(values) + 1) * values.shape[1], pa.int32())
    return pa.ListArray.from_arrays(offsets, values.ravel())


def _padded(name: str, values: np.ndarray | pa.ListArray) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    if not len(values):
        return np.zeros((0, 1), np.int32)
    bags = Ragged(values.flatten().to_numpy(), np.cumsum(nested.lengths(values)))
    return bags.padded(np.arange(len(values)), 0, name)[0]
