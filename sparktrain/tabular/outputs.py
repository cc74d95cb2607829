"""What the executors run in a tabular model's `transform`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from sparktrain.data.decode import Arrays
from sparktrain.data.shuffle import lists_of
from sparktrain.tabular.columns.cells import distinct, scalar_kind, simple
from sparktrain.tabular.columns.encoder import Arguments, Encoder
from sparktrain.tabular.passes import in_slices
from sparktrain.tabular.predictor import Predictor


@dataclass(frozen=True)
class Outputs:
    """Gives raw rows the predictor's columns of these `names`. A prediction is a class itself."""

    predictor: Predictor
    names: list[str]
    batch_size: int | None
    device: str

    @property
    def columns(self) -> list[str]:
        return self.predictor.columns

    def on(self, device: torch.device) -> Self:
        return replace(self, device=str(device))

    def predict(self, arrays: Arrays) -> list[pa.Array]:
        rows, places = _without_copies(pa.record_batch(list(arrays.values()), names=self.columns))
        parts = [self._predict(part) for part in in_slices(rows, self.predictor.schema)]
        columns = map(pa.concat_arrays, zip(*parts, strict=True))
        return [column if places is None else column.take(places) for column in columns]

    def _predict(self, rows: pa.RecordBatch) -> list[pa.Array]:
        predictor = self.predictor
        arguments, device = predictor.encode(rows), torch.device(self.device)
        found = predictor.predict(arguments, device, self.batch_size)
        columns = {
            name: predictor.explain(arguments, found["prediction"], device)
            if name == "contribution"
            else _column(found[name])
            for name in self.names
        }
        if "prediction" in columns and (classes := predictor.schema.label.predictions):
            columns["prediction"] = pa.array(classes).take(columns["prediction"])
        return list(columns.values())


def _without_copies(rows: pa.RecordBatch) -> tuple[pa.RecordBatch, np.ndarray | None]:
    """If most rows are copies, the distinct ones and each row's place among them."""
    places = np.zeros(len(rows), np.int64)
    for column in rows.columns:
        if not scalar_kind(column.type):
            return rows, None
        values, codes = distinct(simple(column))
        found, places = distinct(pa.array(places.astype(np.int64) * len(values) + codes))
        if 2 * len(found) > len(rows):
            return rows, None
    chosen = np.empty(len(found), np.int64)
    chosen[places] = np.arange(len(rows))
    return rows.take(chosen), places


def _column(values: np.ndarray) -> pa.Array:
    return pa.array(values) if values.ndim == 1 else lists_of(pa.array(values.ravel()), len(values))


@dataclass
class Sample:
    """The encoded rows of a task."""

    arguments: Arguments | None = None

    @classmethod
    def of(cls, encoder: Encoder, batches: Iterable[pa.RecordBatch]) -> Self:
        rows = list(batches)
        return cls(encoder.encode(pa.Table.from_batches(rows)) if rows else None)

    def merge(self, other: Self) -> Self:
        return other if self.arguments is None else self
