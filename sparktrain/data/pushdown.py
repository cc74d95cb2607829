"""What a filter and Parquet's statistics mean together: row groups to skip, and rows in doubt."""

from collections.abc import Callable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from sparktrain.data import times
from sparktrain.data.expressions import Call, Expression, Stored, comparison_of, parts_of

# Whether some value from `low` to `high` may compare so with a constant.
_MAY_HOLD: dict[str, Callable[..., bool]] = {
    "EqualTo": lambda low, high, constant: low <= constant <= high,
    "LessThan": lambda low, high, constant: low < constant,
    "LessThanOrEqual": lambda low, high, constant: low <= constant,
    "GreaterThan": lambda low, high, constant: high > constant,
    "GreaterThanOrEqual": lambda low, high, constant: high >= constant,
}


def rules_out(condition: Expression, chunks: Mapping[str, pq.ColumnChunkMetaData]) -> bool:
    """Whether the statistics of a row group's columns show that none of its rows passes."""
    if isinstance(condition, Call) and condition.name in ("And", "Or"):
        found = (rules_out(side, chunks) for side in condition.arguments)
        return any(found) if condition.name == "And" else all(found)
    if (comparison := comparison_of(condition)) is None:
        return False
    column, name, constant = comparison
    value = constant.value.encode() if isinstance(constant.value, str) else constant.value
    span = _span(chunks[column.name], column.kind) if column.name in chunks else None
    if span is None or value is None or name not in _MAY_HOLD:
        return False
    return not _MAY_HOLD[name](*span, value)


def _span(chunk: pq.ColumnChunkMetaData, kind: pa.DataType) -> tuple | None:
    """The least and the greatest value. Those of floats leave NaN out."""
    statistics = chunk.statistics
    if statistics is None or not statistics.has_min_max or chunk.physical_type == "INT96":
        return None
    if pa.types.is_temporal(kind):
        return times.span(statistics, kind)
    is_ordered = pa.types.is_integer(kind) or pa.types.is_string(kind)
    return (statistics.min_raw, statistics.max_raw) if is_ordered else None


def float_comparisons(condition: Expression) -> list[tuple[Stored, float]]:
    found = filter(None, map(comparison_of, parts_of(condition)))
    return [(column, c.value) for column, _, c in found if isinstance(c.value, float)]


def may_be_skipped(kept: pa.Array, constant: float) -> bool:
    """Whether Spark might miss one of these floats, which pass a comparison with the constant.

    It skips pages and row groups by Parquet's order, which lacks NaN and has two zeros.
    """
    values = kept.drop_null().to_numpy()
    same = values[values == constant]
    return bool(np.isnan(values).any() or (np.signbit(same) != np.signbit(constant)).any())
