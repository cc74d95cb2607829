"""What a column's text looks like, and the kind and format that follow from it.

They are chosen from all of its cells, because the first rows of a table that is sorted by date
cannot tell days from months.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core.errors import DataError
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.formats import (
    DATE_ORDERS,
    DECIMAL_MARKS,
    EITHER_MARK,
    MONTH,
    matches,
)

_MAY_BE_READ = rf"^([-+($ .,[:^ascii:]]*\d|{MONTH}[./ -]+\d)"
# A double would drop a leading zero, or the last of many digits.
_CODE = r"^(0\d+|\d{16,})$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_ORDINAL = r"(?i)^\d+(st|nd|rd|th)$"
_LIKE_A_NUMBER = (
    r"(?i)^[-+(\x{2212}]?\p{Sc}? ?-?[.,]?\d[\d.,' ]*(e[+-]?\d+)?[a-z$%/)[:^ascii:]]{0,8}$"
)
_LIKE_A_DATE = r"^\d{1,4}(/\d\d?/|\.\d\d?\.|-\d\d?-)\d{1,4}([T ].*)?$"
# Addresses and versions. Some pass for numbers or dates, as 192.168.100.200 and 1.2.10 do.
_DOTTED = r"^(0|[1-9]\d*)(\.(0|[1-9]\d*)){2,}$"
# Fewer than this share are typing errors.
_MANY_DOTTED = 0.1
_FEW_VALUES = 20
_OR_NAME_IT = "name it in categoricalCols or ignoredCols (--categorical, --ignore)"


class _Family(NamedTuple):
    """Formats that can read the same text as different values. `neutral` takes no side."""

    neutral: str
    rivals: tuple[str, ...]
    options: str


_FAMILIES = {
    "number": _Family("whole", DECIMAL_MARKS, "decimalMark (--decimal-point or --decimal-comma)"),
    "date": _Family("date", DATE_ORDERS, "dateOrder (--date-order) to dmy, mdy or ymd"),
}


class Form(NamedTuple):
    """The formats that read a cell and what else is true of it, and its unit."""

    traits: frozenset[str]
    unit: str


@dataclass
class Forms:
    """A column's cells of each form, and the least of them as an example."""

    cells: dict[Form, int] = field(default_factory=dict)
    examples: dict[Form, str] = field(default_factory=dict)

    def add(self, text: pa.Array, rows: np.ndarray) -> None:
        """Tidy text, and the rows that hold each."""
        text, rows = text.drop_null(), rows[formats.holds(text.is_valid())]
        traits = _traits(text)
        groups = (1 << np.arange(len(traits))) @ np.array(list(traits.values()))
        is_number = traits["point"] | traits["comma"] if "point" in traits else groups < 0
        units = formats.units(formats.only(text, is_number))
        groups += units.dictionary_encode().indices.to_numpy().astype(np.int64) << len(traits)
        for group in pc.unique(groups).to_pylist():
            first = (chosen := groups == group).argmax()
            names = frozenset(name for name, flags in traits.items() if flags[first])
            example = pc.min(pc.filter(text, chosen)).as_py()[:60]
            self._count(Form(names, units[first].as_py()), int(rows[chosen].sum()), example)

    def merge(self, other: "Forms") -> None:
        for form, cells in other.cells.items():
            self._count(form, cells, other.examples[form])

    def _count(self, form: Form, cells: int, example: str) -> None:
        self.cells[form] = self.cells.get(form, 0) + cells
        self.examples[form] = min(self.examples.get(form, example), example)

    def count(self, *traits: str) -> int:
        """The cells that have any of these."""
        return sum(cells for form, cells in self.cells.items() if form.traits & set(traits))

    def example(self, wanted: Iterable[Form]) -> str | None:
        return min((self.examples[form] for form in wanted), default=None)

    def lacking(self, *traits: str) -> list[Form]:
        """The forms that have none of these, and are not missing."""
        return [form for form in self.cells if not form.traits & {"missing", *traits}]

    def kind(self, values: int) -> str:
        """Number, boolean, date or category, for a column of so many distinct values."""
        filled = sum(self.cells.values()) - self.count("missing")
        are_codes = self.count("code") and self.count("point") == self.count("whole")
        if are_codes or self.count("dotted") >= _MANY_DOTTED * filled:
            return "category"
        if not self.lacking("boolean"):
            return "boolean"
        for kind, family in sorted(_FAMILIES.items()):
            if 2 * self.count(*family.rivals, f"like a {kind}") >= filled:
                # Bands, such as "36 months", lose nothing as categories.
                are_bands = values <= _FEW_VALUES and not self.count("plain", "date")
                return "category" if are_bands and self.lacking(*family.rivals) else kind
        return "category"

    def proven(self, kind: str) -> set[str]:
        """The format of this kind that reads more cells than its rivals, if one does."""
        best = self._best(_FAMILIES[kind].rivals) if kind in _FAMILIES else set()
        return best if len(best) == 1 else set()

    def _best(self, rivals: Collection[str]) -> set[str]:
        most = max(map(self.count, rivals))
        return {form for form in rivals if self.count(form) == most}

    def format(
        self, name: str, kind: str, given: Collection[str], hints: list[set[str]], lenient: bool
    ) -> str:
        """That of a column of numbers or dates. `hints` settle what its own cells leave open."""
        family = _FAMILIES[kind]
        best = self._best(family.rivals)
        chosen = set(given) & set(family.rivals)
        if {EITHER_MARK} in hints and chosen != {"point"}:
            return EITHER_MARK
        if not lenient:
            self._check_readable(name, kind, min(chosen or best), bool(chosen))
        for hint in (chosen, *(each & best for each in (best, *hints))):
            if len(hint) == 1:
                return min(hint)
        is_plain = not any(form.traits & best for form in self.lacking("plain", "iso"))
        open_cell = self.example(f for f in self.lacking(family.neutral) if f.traits & best)
        if not open_cell:
            return "" if is_plain else "point" if kind == "number" else family.neutral
        if is_plain and not self.count("whole", "boolean"):
            return EITHER_MARK
        raise in_doubt(name, kind, open_cell)

    def _check_readable(self, name: str, kind: str, form: str, is_given: bool) -> None:
        rivals = _FAMILIES[kind].rivals
        also = ["boolean"] if kind == "number" else []
        if (bad := self.example(self.lacking(*rivals, *also))) is not None:
            raise DataError(
                f"column {name!r} holds {kind}s, but {bad!r} cannot be read as one. Correct such "
                f"cells, list them in missingValues (--missing-values), or {_OR_NAME_IT}. With "
                "handleInvalid='keep' they are missing."
            )
        if not (others := self.lacking(form, *also)):
            return
        other = self.example(others)
        if is_given:
            raise DataError(
                f"column {name!r} holds {other!r}, but the options ask for "
                f"{formats.DESCRIPTIONS[form]}. Correct that cell, or the option."
            )
        theirs = next(each.traits for each in others if self.examples[each] == other)
        witness = self.example(self.lacking(min(theirs & set(rivals)), *also))
        raise DataError(
            f"column {name!r} holds both {witness!r} and {other!r}. Write its {kind}s in one way, "
            f"or {_OR_NAME_IT}."
        )

    def unit(self, name: str) -> str:
        """An amount may go without its currency sign, but 12 is not 12%."""
        numbers = [form for form in self.cells if form.traits & set(DECIMAL_MARKS)]
        units = sorted({form.unit for form in numbers})
        if len(units) > 1 and ("%" in units or units[-2]):
            first, second = (self.example(f for f in numbers if f.unit == u) for u in units[-2:])
            raise DataError(
                f"column {name!r} holds both {first!r} and {second!r}. Write its numbers in one "
                f"unit, or {_OR_NAME_IT}."
            )
        return max(units, default="")


def in_doubt(name: str, kind: str, cell: str | None) -> DataError:
    return DataError(
        f"column {name!r} holds {kind}s such as {cell!r}, which can be read in more than one way. "
        f"Set {_FAMILIES[kind].options}."
    )


def _traits(text: pa.Array) -> dict[str, np.ndarray]:
    lower = pc.ascii_lower(text)
    traits = {
        "missing": formats.holds(pc.is_in(lower, pa.array(formats.MISSING_WORDS))),
        "boolean": formats.holds(pc.is_in(lower, pa.array(["true", "false"]))),
        "garbled": formats.holds(pc.match_substring(text, "\ufffd")),
    }
    if not (left := matches(lower, _MAY_BE_READ)).any():
        return traits
    text = formats.only(text, left)
    is_plain = matches(text, formats.NUMBERS[""])
    is_whole = is_plain & ~formats.holds(pc.match_substring(text, "."))
    traits |= {
        "plain": is_plain,
        "point": is_plain,
        "whole": is_whole,
        "code": matches(text, _CODE),
    }
    traits["comma"] = is_whole | matches(text, _THOUSANDS)
    if not (left := left & ~is_plain).any():
        return traits
    text = formats.only(text, left)
    for form in ("whole", *DECIMAL_MARKS):
        traits[form] = traits[form] | matches(text, formats.NUMBERS[form])
    if not (left := left & ~traits["point"] & ~traits["comma"]).any():
        return traits
    text = formats.only(text, left)
    forms = ("", "date", *DATE_ORDERS)
    read, offsets = formats.times(text, forms)
    traits |= {form or "iso": ~np.isnan(each) for form, each in zip(forms, read, strict=True)}
    traits["dotted"] = matches(text, _DOTTED) & np.isnan(read).all(axis=0)
    traits["offset"] = ~np.isnan(offsets)
    traits["like a date"] = matches(text, _LIKE_A_DATE)
    is_other = traits["like a date"] | matches(text, _ORDINAL)
    return traits | {"like a number": matches(text, _LIKE_A_NUMBER) & ~is_other}
