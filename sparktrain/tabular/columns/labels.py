"""A label's classes, and its values as the network learns them."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sparktrain.core import checks
from sparktrain.core.errors import DataError
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.cells import Cells, distinct, scalar_kind
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import ClassValue, Label

MOST_CLASSES = 1000
RARE_SHARE = 0.2


def has_value(cells: Cells, array: pa.Array, has_classes: bool) -> np.ndarray:
    if (kind := scalar_kind(array.type)) in (None, "date"):
        raise DataError(
            f"the label {cells.name!r} is {array.type}, but must be one number, boolean or text a "
            "row. Convert it, or choose another label."
        )
    if kind != "text":
        return ~np.isnan(cells.numbers(array))
    values, places = distinct(array)
    words = () if has_classes else formats.MISSING_WORDS
    return formats.holds(cells.text(values, words).is_valid())[places]


def classes_of(name: str, array: pa.Array) -> tuple[list[ClassValue], np.ndarray]:
    """As `distinct`, for rows that have a label. Each class is the cell itself."""
    values, places = distinct(array)
    check_count(name, len(values) - 1)
    found = values.to_pylist()
    if scalar_kind(array.type) == "number":
        found = [int(value) if value == int(value) else float(value) for value in found]
    return found, places


def check_count(name: str, classes: int) -> None:
    if classes > MOST_CLASSES:
        raise DataError(
            f"the label {name!r} has more than {MOST_CLASSES:,} classes. Group them, or use "
            "TabularRegressor (--task regression) for numbers."
        )


def telling_apart(classes: Sequence[ClassValue]) -> np.ndarray:
    """A number for each class that is the same in every part of a survey."""
    return np.array([zlib.crc32(repr(value).encode()) / 2**32 for value in classes])


def missing_among(classes: Sequence[ClassValue]) -> set[ClassValue]:
    """Words such as NA, if all other classes spell numbers or booleans."""
    spelled = {value: str(value).strip().lower() for value in classes}
    words = {value for value in classes if spelled[value] in formats.MISSING_WORDS}
    others = (spelled[value] for value in classes if value not in words)
    are_numbers = all(formats.is_plain_number(text) or text in ("true", "false") for text in others)
    return words if are_numbers else set()


def with_classes(
    counts: Mapping[ClassValue, int], weights: Mapping[ClassValue, float], request: Request
) -> Label:
    """`counts` are the training rows of each class that any row has, and `weights` their sums."""
    (name,) = request.labels
    known = request.earlier.label.classes if request.earlier else []
    found = sorted(counts)
    if known and found and isinstance(known[0], str) != isinstance(found[0], str):
        raise DataError(
            f"the label {name!r} has the classes {checks.some_of(found)}, but initialModel has "
            f"{checks.some_of(known)}. Give the label the type that it had."
        )
    rows = sum(counts.values())
    # The second of two classes is the positive one. True and 1 are that by their meaning.
    is_named = len(found) == 2 and isinstance(found[0], str) and not missing_among([*found, "na"])
    # Weights may count cases, and so show the rare class, or may only make up for its few rows.
    if is_named and (_rare(weights, found) or _rare(counts, found)) == found[0]:
        found.reverse()
    classes = list(request.classes or [*known, *(value for value in found if value not in known)])
    if strange := counts.keys() - set(classes):
        raise DataError(
            f"the label {name!r} holds {checks.some_of(sorted(strange))}, which classOrder lacks. "
            "Add them, or leave classOrder unset."
        )
    if len(classes) < 2:
        raise DataError(
            f"the label {name!r} is {checks.some_of(classes) or 'missing'} in every row, so there "
            "is nothing to learn. Check that this is the column to predict."
        )
    # A class without training rows needs a finite logit too.
    return Label(
        name, classes, [max(counts.get(value, 0), 0.5) / max(rows, 1) for value in classes]
    )


def _rare(amounts: Mapping[ClassValue, float], two: Sequence[ClassValue]) -> ClassValue | None:
    total = sum(amounts[value] for value in two)
    return next((value for value in two if amounts[value] < RARE_SHARE * total), None)


def class_indices(cells: Cells, array: pa.Array, classes: Sequence[ClassValue]) -> np.ndarray:
    """-1 for a row without a label. Text that is no class may still spell one, as "1.0" does 1."""
    is_labelled = has_value(cells, array, has_classes=True)
    values, places = classes_of(cells.name, pc.filter(array, is_labelled))
    indices = {value: index for index, value in enumerate(classes)}
    if strange := [value for value in values if value not in indices]:
        spelled = (cells.categories(pa.array(map(_text, each))) for each in (strange, classes))
        cell_text, class_text = (text.take(order) for text, order in spelled)
        missing = missing_among([*classes, *strange])
        for value, index in zip(strange, pc.index_in(cell_text, class_text), strict=True):
            if not index.is_valid and value not in missing:
                raise DataError(
                    f"the label {cells.name!r} holds {str(value)[:60]!r}, which is none of the "
                    f"model's classes: {checks.some_of(classes)}."
                )
            indices[value] = index.as_py() if index.is_valid else -1
    found = np.full(len(array), -1)
    found[is_labelled] = np.array([indices[value] for value in values], int)[places]
    return found


def _text(value: ClassValue) -> str:
    return str(value).lower() if str(value).lower() in ("true", "false") else str(value)
