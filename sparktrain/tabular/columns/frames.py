"""A pandas frame's columns as Arrow's, for the encoder."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from sparktrain.core.errors import DataError
from sparktrain.tabular.columns.cells import Names
from sparktrain.tabular.columns.schema import TableSchema


def to_arrow(frame: pd.DataFrame, columns: Sequence[str], schema: TableSchema) -> pa.Table:
    names = Names(frame.columns, "the frame")
    with_comma = {feature.column for feature in schema.features if feature.format == "comma"}
    arrays = {}
    for name in columns:
        series = frame[frame.columns[names.position(name)]]
        arrays[name] = _array(name, series, "," if name in with_comma else ".")
    return pa.table(arrays)


def _array(name: str, series: pd.Series, decimal_mark: str) -> pa.Array:
    values = series.to_numpy() if isinstance(series.dtype, np.dtype | pd.SparseDtype) else series
    if values.dtype != object or pd.api.types.infer_dtype(values) == "string":
        with suppress(pa.ArrowException):
            return pa.array(values, from_pandas=True)
    cells = list(map(_plain, series))
    types = set(map(type, cells)) - {type(None)}
    if types & {list, dict}:
        # An empty map is an empty list, too.
        return _typed(name, [cell or None for cell in cells] if dict in types else cells)
    # Arrow would take the first cell's type for all, and so cut times to dates.
    if len(types) == 1 and len({getattr(cell, "tzinfo", None) for cell in cells if cell}) <= 1:
        with suppress(DataError):
            return _typed(name, cells)
    return pa.array([_text(cell, decimal_mark) for cell in cells], pa.string())


def _typed(name: str, cells: list[Any]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError) as error:
        raise DataError(f"column {name!r} holds cells of differing types: {error}") from None


def _plain(cell: Any) -> Any:
    """Python's lists, dicts and numbers for NumPy's and Spark's, and None for missing."""
    if hasattr(cell, "toArray"):
        cell = cell.toArray()
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":
        return cell.tolist()
    if isinstance(cell, np.ndarray | np.number | np.bool_):
        cell = cell.tolist()
    if hasattr(cell, "asDict"):
        cell = cell.asDict()
    # Arrow gives a map as a list of pairs.
    if isinstance(cell, list) and cell and all(type(each) is tuple for each in cell):
        cell = dict(cell)
    if isinstance(cell, Mapping):
        return {str(key): _plain(value) for key, value in cell.items()} or None
    if isinstance(cell, list | tuple):
        return list(map(_plain, cell))
    return None if pd.isna(cell) is True else cell


def _text(cell: Any, decimal_mark: str) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    return str(cell).lower() if isinstance(cell, bool) else str(cell).replace(".", decimal_mark)
