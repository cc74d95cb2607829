"""What a column's cells mean as numbers, days or categories. Text is read once for each value."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core import checks
from sparktrain.core.errors import DataError
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.formats import holds, only

Rows = pa.Table | pa.RecordBatch

_ROUNDED = "too large for a double to hold its digits: give such codes as text or integers"


class Names:
    """Finds a column's position. As in Spark, a name may differ in case."""

    def __init__(self, names: Sequence[object], owner: str = "the table") -> None:
        self._names = list(map(str, names))
        self._owner = owner
        self._alike = defaultdict(list)
        for position, name in enumerate(self._names):
            self._alike[name.lower()].append(position)

    def position(self, name: str) -> int:
        alike = self._alike[name.lower()]
        found = [position for position in alike if self._names[position] == name] or alike
        if not found:
            raise DataError(
                f"{self._owner} has no column {name!r}.{checks.near_misses(name, self._names)} "
                f"Its columns are {checks.some_of(self._names)}. For a missing value give None."
            )
        if len(found) > 1:
            raise DataError(f"{self._owner} has {len(found)} columns called {name!r}. Keep one.")
        return found[0]


def simple(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """In one piece, and with one type for all text."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if isinstance(array, pa.DictionaryArray):
        array = array.dictionary_decode()
    is_text = pa.types.is_null(array.type) or pa.types.is_large_string(array.type)
    return array.cast(pa.string()) if is_text else array


def scalar_kind(kind: pa.DataType) -> str | None:
    """Number, boolean, date or text. None for any other type."""
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        return "number"
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return "date"
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_null(kind):
        return "text"
    return "boolean" if pa.types.is_boolean(kind) else None


def distinct(array: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The values, with any null, and the position of each cell among them."""
    encoded = array.dictionary_encode(null_encoding="encode")
    return encoded.dictionary, encoded.indices.to_numpy()


def doubles(array: pa.Array) -> np.ndarray:
    """NaN for null."""
    if array.type != pa.float64():
        array = array.cast(pa.float64(), safe=False)
    return array.to_numpy(zero_copy_only=False)


def as_ids(numbers: np.ndarray, kind: str) -> np.ndarray:
    """Dates as whole days. Fractions are rounded, so that a float column has the same values."""
    whole = np.floor(numbers)
    with np.errstate(over="ignore"):
        return 0.0 + np.where(kind == "date" or numbers == whole, whole, numbers.astype(np.float32))


def _without(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


@dataclass(frozen=True)
class Cells:
    """Reads the column `name`. A bad cell is refused, or with `lenient` it is missing."""

    name: str
    lenient: bool = False
    missing_values: Sequence[str] = ()

    def refuse(self, array: pa.Array, is_bad: np.ndarray, fault: str) -> None:
        if not self.lenient and is_bad.any():
            cell = str(array[int(is_bad.argmax())].as_py())[:60]
            raise DataError(
                f"column {self.name!r} holds {cell!r}, which is {fault}. Correct or empty that "
                "cell."
            )

    def wrong_type(self, array: pa.Array, wanted: str) -> DataError:
        return DataError(f"column {self.name!r} is {array.type}, but must hold {wanted}.")

    def filled(self, text: pa.Array, more: Sequence[str] = ()) -> pa.Array:
        """Null where trimmed text is empty, or one of the missing values or of `more`."""
        words = pa.array(["", *self.missing_values, *more], pa.string())
        return only(text, ~holds(pc.is_in(pc.utf8_lower(text), words)))

    def text(self, array: pa.Array, more: Sequence[str] = ()) -> pa.Array:
        if not scalar_kind(array.type):
            raise self.wrong_type(array, "one value a row")
        return self.filled(formats.tidy(array.cast(pa.string())), more)

    def missing_numbers(self) -> list[float]:
        """Those among the missing values. A fraction may have been stored in single precision."""
        codes = [float(word) for word in self.missing_values if formats.is_plain_number(word)]
        return codes + [float(np.float32(code)) for code in codes if 0 < code % 1 < 1]

    def missing_seconds(self, form: str, zone: str | None, utc: bool) -> list[float]:
        """The dates among the missing values, as `seconds` reads them."""
        words = [word.upper() for word in self.missing_values if not formats.is_plain_number(word)]
        if not any(word[-1:].isdigit() for word in words):
            return []
        found = Cells(self.name, lenient=True).seconds(pa.array(words), form, zone, utc)
        return found[~np.isnan(found)].tolist()

    def numbers(self, array: pa.Array, form: str = "", unit: str | None = "") -> np.ndarray:
        """Booleans are 0 and 1, and what is missing is NaN."""
        if scalar_kind(array.type) in ("number", "boolean"):
            values = _without(doubles(array), self.missing_numbers())
            if unit == "%":
                self.refuse(array, ~np.isnan(values), "without the % sign that it had in training")
                values = np.full(len(array), np.nan)
        else:
            spellings, places = distinct(array if scalar_kind(array.type) else self.text(array))
            values = self._written_numbers(spellings, form, unit)
            values = _without(values, self.missing_numbers())[places]
        if (is_infinite := np.isinf(values)).any():
            self.refuse(array, is_infinite, "infinite")
            values = np.where(is_infinite, np.nan, values)
        return values

    def _written_numbers(self, array: pa.Array, form: str, unit: str | None) -> np.ndarray:
        form = form if form in formats.NUMBERS else ""
        text = self.text(array, formats.MISSING_WORDS)
        values = formats.numbers(text, form)
        if (is_bad := np.isnan(values) & holds(text.is_valid())).any():
            truths = doubles(pc.index_in(pc.ascii_lower(text), pa.array(["false", "true"])))
            values = np.where(is_bad, truths, values)
            wanted = f"none of training's {formats.DESCRIPTIONS[form]}" if form else None
            self.refuse(array, is_bad & np.isnan(truths), wanted or "no plain number")
        if form and unit is not None:
            allowed = pa.array([unit] if unit == "%" else [unit, ""])
            is_bad = ~np.isnan(values) & ~holds(pc.is_in(formats.units(text), allowed))
            self.refuse(array, is_bad, f"not in training's unit ({unit or 'none'})")
            values[is_bad] = np.nan
        return values

    def seconds(self, array: pa.Array, form: str, zone: str | None, utc: bool) -> np.ndarray:
        """From 1970: by UTC, or else by the clock in `zone`. See `Feature`."""
        found = self._seconds(array, form, zone, utc)
        return _without(found, self.missing_seconds(form, zone, utc))

    def _seconds(self, array: pa.Array, form: str, zone: str | None, utc: bool) -> np.ndarray:
        if scalar_kind(array.type) == "date":
            clocks = formats.seconds(array)
            offsets = np.full(len(array), 0 if getattr(array.type, "tz", None) else np.nan)
        else:
            spellings, places = distinct(array if scalar_kind(array.type) else self.text(array))
            text = self.text(spellings, formats.MISSING_WORDS)
            form = form if form in formats.DESCRIPTIONS else ""
            (clocks,), offsets = formats.times(text, [form])
            wanted = f"none of training's {formats.DESCRIPTIONS[form]}" if form else None
            is_bad = np.isnan(clocks) & holds(text.is_valid())
            self.refuse(spellings, is_bad, wanted or "no date like 2024-01-31")
            clocks, offsets = clocks[places], offsets[places] if zone else np.nan * places
        is_clock = np.isnan(offsets)
        instants = clocks - offsets
        if zone is None:
            return np.where(is_clock, 60 * np.floor(clocks / 60), instants)
        if (is_clock != utc).all():
            return instants if utc else clocks
        if utc:
            return np.where(is_clock, formats.instants(clocks, zone), instants)
        return np.where(is_clock, clocks, instants + formats.zone_offsets(instants, zone))

    def categories(
        self, array: pa.Array, zone: str | None = None, raw: bool = False
    ) -> tuple[pa.Array, np.ndarray]:
        """As `distinct`, with the same text for one value in any type: 7, 7.0 and "7.0" are "7"."""
        if not (kind := scalar_kind(array.type)):
            raise self.wrong_type(array, "one value a row")
        values, places = distinct(array)
        if kind == "date":
            text = formats.written(self.seconds(values, "", zone or "UTC", utc=False))
        elif pa.types.is_floating(array.type) or pa.types.is_decimal(array.type):
            is_widened = raw and values.type == pa.float32()
            text = self._fractions(values.cast(pa.float64()) if is_widened else values)
        else:
            text = values.cast(pa.string())
            text = pc.ascii_trim(text, " ") if raw else formats.tidy(text)
            if holds(pc.ends_with(text, "0")).any():
                text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
        return self.filled(text), places

    def _fractions(self, values: pa.Array) -> pa.Array:
        """To six places."""
        if pa.types.is_floating(values.type):
            sizes = abs(doubles(values))
            # Even if lenient: pandas makes doubles of all ids in a column that has one null.
            is_rounded = (sizes >= 2**53) & (sizes <= 2**64)
            Cells(self.name).refuse(values, is_rounded, _ROUNDED)
            text = only(values, sizes < 1e30).cast(pa.string())
            # From its shortest digits, as 0.1 in single precision is not 0.1 in double.
            values = pc.if_else(sizes < 1e-7, "0", text).cast(pa.decimal256(60, 30))
        if values.type.scale > 6:
            values = pc.round(values, 6, round_mode="half_towards_infinity")
        text = values.cast(pa.decimal256(60, 6)).cast(pa.string())
        return pc.replace_substring_regex(text, r"\.?0+$", "")
