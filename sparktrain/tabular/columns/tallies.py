"""What the survey keeps of one column, field or element while it reads the rows."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.data.schema import is_list
from sparktrain.tabular.columns import nested
from sparktrain.tabular.columns.cells import Cells, distinct, scalar_kind, simple
from sparktrain.tabular.columns.counts import Counts, Moments
from sparktrain.tabular.columns.formats import DAY, holds, only
from sparktrain.tabular.columns.forms import Forms

# A column's name, and the fields and position that lead from it to a cell.
Path = tuple[str | int, ...]

WIDEST_AS_COLUMNS = 256
WIDEST_VECTOR = 10_000
FEWEST_VALUES = 512
# Between a map's key and its value.
SEPARATOR = "\x1f"

# Enough for bins. Whole numbers may be ids, which need more.
_MOST_FRACTIONS = 2**15
_NUMBERS_AT_ONCE = 2**22
_ROWS_AT_ONCE = 2**16


class Draws(NamedTuple):
    """Of each row: whether it trains, its level in the sample, and a number for its label."""

    trains: np.ndarray
    levels: np.ndarray
    labels: np.ndarray


def name_of(path: Path) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path[1:])
    return f"{path[0]}{''.join(steps)}"


def leaves(path: Path, array: pa.Array) -> Iterator[tuple[Path, pa.Array]]:
    """A struct's fields, or any other column itself."""
    if pa.types.is_struct(array.type) and not nested.is_vector(array.type):
        for child, values in zip(array.type, array.flatten(), strict=True):
            yield from leaves((*path, child.name), simple(values))
    else:
        yield path, array


def kind_of(kind: pa.DataType) -> str:
    """A scalar's kind, or vector, tags, map or unsupported."""
    if pa.types.is_map(kind):
        is_plain = {scalar_kind(kind.key_type), scalar_kind(kind.item_type)}.isdisjoint([None])
        return "map" if is_plain else "unsupported"
    if nested.is_vector(kind):
        return "vector"
    if is_list(kind) and scalar_kind(kind.value_type):
        return "tags"
    return scalar_kind(kind) or "unsupported"


class Tally:
    """Mergeable statistics of the training rows.

    Attributes:
        kind: As `kind_of` gives it, or "category" for a scalar that the user has called one.
        filled: The rows that have a value.
        low: The least number or day, or the least length of a vector.
        high: And the greatest.
        counts: Its numbers, days, text or tags, or a map's keys with their values.
        forms: What its text looks like, in all rows.
        elements: The numbers at each position of a narrow vector.
        moments: Those of a wide one.
    """

    def __init__(self, array_type: pa.DataType, kind: str, most: int) -> None:
        self.type = array_type
        self.kind = kind
        self.filled = 0
        self.low = math.inf
        self.high = -math.inf
        is_number = kind in ("number", "boolean", "date")
        self.counts = Counts(pa.float64() if is_number else pa.string(), most)
        self.forms = Forms()
        self.elements: list[Tally] = []
        self.moments: Moments | None = None

    @property
    def has_instants(self) -> bool:
        return bool(getattr(self.type, "tz", None) or self.forms.count("offset"))

    @property
    def may_hold_tags(self) -> bool:
        """Whole numbers in arrays of differing lengths are ids."""
        return is_list(self.type) and not pa.types.is_floating(self.type.value_type)

    def add(self, cells: Cells, array: pa.Array, draws: Draws, zone: str) -> None:
        if self.kind in ("number", "boolean"):
            self.add_numbers(cells.numbers(array), draws)
        elif self.kind == "date":
            self.add_numbers(cells.seconds(array, "", zone, self.has_instants) / DAY, draws)
        elif self.kind == "text":
            spellings, places = distinct(nested.within_limit(cells, array))
            text = cells.text(spellings)
            self.forms.add(text, np.bincount(places, minlength=len(text)))
            self._add_text(only(spellings, holds(text.is_valid())), places, draws)
        elif self.kind == "category":
            self._add_text(*cells.categories(array, zone), draws)
        elif self.kind != "unsupported":
            self._add_nested(cells, array, draws)

    def add_numbers(self, numbers: np.ndarray, draws: Draws) -> None:
        is_known = draws.trains & ~np.isnan(numbers)
        known = numbers[is_known]
        self._cover(known)
        if self.counts.most > _MOST_FRACTIONS and (known != np.floor(known)).any():
            self.counts.most = _MOST_FRACTIONS
        # In pieces, so that the first ones raise the level and most later rows are skipped.
        for start in range(0, len(numbers), _ROWS_AT_ONCE):
            piece = slice(start, start + _ROWS_AT_ONCE)
            rows = start + np.flatnonzero(
                is_known[piece] & (draws.levels[piece] >= self.counts.level)
            )
            # The sum turns -0.0 into 0.0.
            values, places = distinct(pa.array(numbers[rows] + 0.0))
            self.counts.add(values, places, draws.levels[rows], Moments.of(draws.labels[rows]))

    def _cover(self, known: np.ndarray) -> None:
        self.filled += len(known)
        if len(known):
            self.low = min(self.low, float(known.min()))
            self.high = max(self.high, float(known.max()))

    def _add_text(self, text: pa.Array, places: np.ndarray, draws: Draws) -> None:
        self.filled += int((draws.trains & holds(text.is_valid())[places]).sum())
        self._count(text, places, np.arange(len(places)), draws)

    def _count(self, values: pa.Array, places: np.ndarray, rows: np.ndarray, draws: Draws) -> None:
        is_counted = draws.trains[rows] & (draws.levels[rows] >= self.counts.level)
        rows = rows[is_counted]
        labels = Moments.of(draws.labels[rows])
        self.counts.add(values, places[is_counted], draws.levels[rows], labels)

    def _add_nested(self, cells: Cells, array: pa.Array, draws: Draws) -> None:
        sizes = nested.lengths(array)
        self._cover(sizes[draws.trains & (sizes >= 0)])
        if self.kind == "map":
            owners, entries = nested.elements(nested.within_limit(cells, array))
            keys, values = map(simple, entries.flatten())
            if scalar_kind(values.type) == "number":
                values = pa.array(cells.numbers(values), from_pandas=True)
            texts = (keys.cast(pa.string()), cells.text(values))
            self._count(*distinct(pc.binary_join_element_wise(*texts, SEPARATOR)), owners, draws)
        elif self.may_hold_tags:
            owners, values, places = nested.tags(cells, array)
            # Two spellings in a row may be one tag.
            values, merged = distinct(values)
            owners, places = nested.once(owners, merged[places])
            self._count(values, places, owners, draws)
        if self.kind == "vector" and self.low == self.high > 0:
            self._add_vectors(cells, array, draws)

    def _add_vectors(self, cells: Cells, array: pa.Array, draws: Draws) -> None:
        width = int(self.high)
        if width > WIDEST_VECTOR:
            return
        # A validation row of another length is the encoder's to refuse, if this is a vector.
        (rows,) = (draws.trains & (nested.lengths(array) == width)).nonzero()
        if width <= WIDEST_AS_COLUMNS:
            most = max(self.counts.most // width, 8 * FEWEST_VALUES)
            self.elements = self.elements or [
                Tally(pa.float64(), "number", min(most, self.counts.most)) for _ in range(width)
            ]
            chosen = Draws(*(each[rows] for each in draws))
            columns = nested.matrix(cells, array.take(rows), width).T
            for tally, numbers in zip(self.elements, columns, strict=True):
                tally.add_numbers(numbers, chosen)
            return
        for start in range(0, len(rows), step := _NUMBERS_AT_ONCE // width):
            numbers = nested.matrix(cells, array.take(rows[start : start + step]), width)
            known = (~np.isnan(numbers)).sum(axis=0)
            means = np.nansum(numbers, axis=0) / known.clip(min=1)
            self._pool(Moments(known, means, np.nansum((numbers - means) ** 2, axis=0)))

    def _pool(self, moments: Moments) -> None:
        if self.moments is not None:
            moments = self.moments.beside(moments).pooled(np.tile(range(len(moments.rows)), 2))
        self.moments = moments

    def merge(self, other: "Tally") -> None:
        self.filled += other.filled
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.counts.merge(other.counts)
        self.forms.merge(other.forms)
        if self.low != self.high:
            return
        for mine, theirs in zip(self.elements, other.elements, strict=False):
            mine.merge(theirs)
        self.elements = self.elements or other.elements
        if other.moments is not None:
            self._pool(other.moments)
