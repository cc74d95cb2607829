"""The row of totals at the end of a spreadsheet, which is no example to learn from."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from sparktrain.cli.csv_files import is_one_of
from sparktrain.core.log import log
from sparktrain.spark.rows.columns import quoted
from sparktrain.spark.rows.raw import RawRows
from sparktrain.tabular.columns import formats

_CAPTION = re.compile("total|sum|gesamt", re.IGNORECASE)
# Among fewer numbers, one is too often the sum of the others by chance.
_FEWEST_TERMS = 4


@dataclass
class _Sums:
    """For each column and decimal mark: its numbers' sum, and how many are not 0."""

    values: np.ndarray

    def merge(self, other: Self) -> Self:
        self.values += other.values
        return self


def _numbers(column: pa.Array) -> np.ndarray:
    text = formats.tidy(column.cast(pa.string()))
    return np.nan_to_num([formats.numbers(text, mark) for mark in formats.DECIMAL_MARKS])


def _summed(width: int, batches: Iterable[pa.RecordBatch]) -> _Sums:
    sums = np.zeros((2, width, len(formats.DECIMAL_MARKS)))
    for batch in batches:
        for index, numbers in enumerate(map(_numbers, batch.columns)):
            sums[:, index] += numbers.sum(axis=1), np.count_nonzero(numbers, axis=1)
    return _Sums(sums)


def without_totals(frame: DataFrame) -> DataFrame:
    """Leaves out a last row in which half of the numbers or more are their columns' sums."""
    names = frame.columns
    is_text = all(kind == "string" for _, kind in frame.dtypes)
    texts = frame if is_text else frame.select(*(quoted(name).cast("string") for name in names))
    for cells in texts.tail(1):
        last = _numbers(pa.array(cells, pa.string())).T
        summed = np.flatnonzero(last.any(axis=1))
        if all(cell and not _CAPTION.search(cell) for cell in cells) or not len(summed):
            break
        rows = RawRows(frame, [names[index] for index in summed], None)
        totals, terms = rows.fold(partial(_summed, len(summed)), "add up the columns", 0).values
        are_sums = (terms > _FEWEST_TERMS) & np.isclose(2 * last[summed], totals, 1e-4, 0)
        if 2 * (are_sums & (totals != 0)).any(axis=1).sum() >= len(summed):
            shown = ",".join(cell or "" for cell in cells)
            log.warning("the last row holds totals, and is left out: %r", shown[:120])
            return frame.where(~is_one_of(names, [cells]))
    return frame
