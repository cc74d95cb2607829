"""The one pass over a table, which gives its schema. Its parts merge in any order."""

from collections import Counter
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa

from sparktrain.core.errors import DataError
from sparktrain.tabular.columns import formats, labels, merging, tallies
from sparktrain.tabular.columns.cells import Cells, Names, Rows, distinct, scalar_kind, simple
from sparktrain.tabular.columns.counts import levels_of
from sparktrain.tabular.columns.features import Describer
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import ClassValue, Feature, Label, Role, TableSchema
from sparktrain.tabular.columns.tallies import Draws, Path, Tally

MOST_COLUMNS = 10_000

# The values that are counted: of one column, and of all columns of text or of all others.
_MOST_VALUES = 2**18
_MOST_VALUES_IN_ALL = 2**21

_Part = TypeVar("_Part", Feature, Label)


def labelled(rows: Rows, request: Request) -> np.ndarray:
    """Whether each row has all of its labels."""
    names = Names(rows.schema.names)
    found = np.ones(len(rows), bool)
    for name in request.labels:
        array = simple(rows.column(names.position(name)))
        found &= labels.has_value(Cells(name, False, request.missing), array, request.has_classes)
    return found


def fields(request: Request, name: str, column: pa.Array) -> dict[Path, pa.Array]:
    """Those of a struct that may become features, or any other column itself."""
    found = tallies.leaves((name,), column)
    return {path: array for path, array in found if not request.leaves_out(path)}


class Survey:
    """What some of a table's rows show of its columns.

    Attributes:
        rows: The training rows that have a label.
    """

    def __init__(self, request: Request) -> None:
        _check_width(len(request.names))
        self.request = request
        self.rows = self.validation_rows = self.unlabelled_rows = 0
        self._tallies: dict[Path, Tally] = {}
        self._amounts: dict[str, Tally] = {}
        self._classes: Counter[ClassValue] = Counter()
        self._validation_classes: Counter[ClassValue] = Counter()
        self._class_weights: Counter[ClassValue] = Counter()

    def add(
        self,
        rows: Rows,
        keys: np.ndarray,
        trains: np.ndarray | None = None,
        weights: np.ndarray | None = None,
    ) -> Self:
        """`keys` are the rows' hashes. Python's work is for each column, so give many rows."""
        request = self.request
        is_labelled = labelled(rows, request)
        self.unlabelled_rows += int((~is_labelled).sum())
        if not is_labelled.any():
            return self
        if not is_labelled.all():
            rows = rows.filter(pa.array(is_labelled))
        trains = is_labelled[is_labelled] if trains is None else np.asarray(trains)[is_labelled]
        self.rows += int(trains.sum())
        self.validation_rows += int((~trains).sum())
        names = Names(rows.schema.names)

        def column(name: str) -> pa.Array:
            return simple(rows.column(names.position(name)))

        numbers = np.zeros(len(rows))
        if request.labels:
            weights = None if weights is None else weights[is_labelled]
            numbers = self._label_numbers(column(request.labels[0]), trains, weights)
        draws = Draws(trains, levels_of(keys)[is_labelled], numbers)
        for name in filter(
            None, [*(() if request.has_classes else request.labels), request.exposure]
        ):
            array = column(name)
            if (kind := scalar_kind(array.type)) in (None, "date"):
                raise Cells(name).wrong_type(array, "numbers")
            tally = self._amounts.setdefault(name, Tally(array.type, kind, _MOST_VALUES))
            tally.add(Cells(name, False, request.missing), array, draws, request.zone)
        arrays = dict(
            leaf for name in request.names for leaf in fields(request, name, column(name)).items()
        )
        self._tallies = self._tallies or self._blank(arrays)
        for path, array in arrays.items():
            cells = Cells(tallies.name_of(path), request.lenient, request.missing)
            self._tallies[path].add(cells, array, draws, request.zone)
        return self

    def _label_numbers(
        self, array: pa.Array, trains: np.ndarray, weights: np.ndarray | None
    ) -> np.ndarray:
        """Only to tell which numbers act as ids, so a rough reading of text will do."""
        name = self.request.labels[0]
        if self.request.has_classes:
            classes, places = labels.classes_of(name, array)

            def by_class(side: np.ndarray, weights: np.ndarray | None = None) -> dict:
                sums = np.bincount(places[side], weights, len(classes))
                return dict(zip(classes, sums.tolist(), strict=True))

            self._classes.update(by_class(trains))
            self._validation_classes.update(by_class(~trains))
            if weights is not None:
                self._class_weights.update(by_class(trains, weights[trains]))
            labels.check_count(name, len(self._classes))
            return labels.telling_apart(classes)[places]
        if scalar_kind(array.type) != "text":
            return Cells(name).numbers(array)
        text, places = distinct(array)
        point, comma = (formats.numbers(formats.tidy(text), f) for f in formats.DECIMAL_MARKS)
        return np.nan_to_num(np.where(np.isnan(point), comma, point))[places]

    def _blank(self, arrays: dict[Path, pa.Array]) -> dict[Path, Tally]:
        _check_width(len(arrays))
        kinds = {path: tallies.kind_of(array.type) for path, array in arrays.items()}
        for path, array in arrays.items():
            given = self.request.kind_of(tallies.name_of(path), str(path[0]))
            if given in ("category", "text") and scalar_kind(array.type) not in (None, "text"):
                kinds[path] = "category"
        has_text = {path: kind not in ("number", "boolean", "date") for path, kind in kinds.items()}
        sharing = Counter(has_text.values())
        blank = {}
        for path, array in arrays.items():
            most = min(_MOST_VALUES_IN_ALL // sharing[has_text[path]], _MOST_VALUES)
            wanted = 2 * (self.request.most_categories or 0) * has_text[path]
            blank[path] = Tally(array.type, kinds[path], max(most, wanted, tallies.FEWEST_VALUES))
        return blank

    def merge(self, other: "Survey") -> Self:
        """`other` must not be used afterwards."""
        self.rows += other.rows
        self.validation_rows += other.validation_rows
        self.unlabelled_rows += other.unlabelled_rows
        self._classes.update(other._classes)
        self._validation_classes.update(other._validation_classes)
        self._class_weights.update(other._class_weights)
        labels.check_count(", ".join(self.request.labels), len(self._classes))
        _merge(self._tallies, other._tallies)
        _merge(self._amounts, other._amounts)
        return self

    @property
    def garbled(self) -> dict[str, str]:
        """A cell of each column that holds U+FFFD, as a file in another encoding does."""
        found = {
            tallies.name_of(path): forms.example(f for f in forms.cells if "garbled" in f.traits)
            for path, forms in ((path, tally.forms) for path, tally in self._tallies.items())
        }
        return {name: cell for name, cell in found.items() if cell}

    def reformatted(self) -> TableSchema:
        """The earlier schema, for rows that may be written in other formats than training's.

        A column keeps its format if that reads its cells, unless the user chose another, or
        another column shows that these rows are not written as training's were.
        """
        request = self.request
        assert request.earlier is not None
        found = {tallies.name_of(path).lower(): t.forms for path, t in self._tallies.items()}
        found |= {name.lower(): tally.forms for name, tally in self._amounts.items()}
        changed = {
            form
            for each in request.earlier.scalars
            if (forms := found.get(each.name.lower())) and forms.cells
            for form in forms.proven(each.kind) - {each.format or "point"}
        }

        def with_format(part: _Part, kind: str) -> _Part:
            forms = found.get(part.name.lower())
            if kind not in ("number", "date") or not forms or not forms.cells:
                return part
            hints = [changed, {part.format or "point"}]
            form = forms.format(part.name, kind, request.formats, hints, request.lenient)
            unit = forms.unit(part.name).strip("%") if part.unit == "" else part.unit
            return replace(part, format=form, unit=unit)

        return replace(
            request.earlier,
            features=[with_format(each, each.kind) for each in request.earlier.features],
            labels=[with_format(each, "number") for each in request.earlier.labels],
            exposure=request.earlier.exposure and with_format(request.earlier.exposure, "number"),
            missing_values=request.missing,
        )

    def finish(self) -> tuple[TableSchema, dict[str, Role]]:
        """The schema, and the role of each column and field. It needs training rows."""
        request = self.request
        describer = Describer(request, self.rows, self._tallies, self._amounts)
        if request.has_classes and request.labels:
            for word in labels.missing_among(list(self._classes)):
                rows, validation_rows = self._classes.pop(word), self._validation_classes.pop(word)
                self.rows -= rows
                self.validation_rows -= validation_rows
                self.unlabelled_rows += rows + validation_rows
            found = [labels.with_classes(self._classes, self._class_weights, request)]
        else:
            found = list(map(describer.amount, request.labels))
        exposure = describer.amount(request.exposure) if request.exposure else None
        features, roles = describer.features()
        schema = TableSchema(features, found, exposure, describer.rows, request.missing)
        if request.earlier:
            schema = merging.merged(request.earlier, schema, describer.most_categories)
            roles = merging.roles(schema, roles)
        return schema, roles


def _merge(mine: dict, theirs: dict) -> None:
    for key, tally in theirs.items():
        if mine.setdefault(key, tally) is not tally:
            mine[key].merge(tally)


def _check_width(columns: int) -> None:
    if columns > MOST_COLUMNS:
        raise DataError(
            f"the table has {columns:,} columns and fields, past the limit of {MOST_COLUMNS:,}. "
            "Choose some with featuresCols."
        )
