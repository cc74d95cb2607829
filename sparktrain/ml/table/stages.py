"""The stages of a table's pipeline that stand before and after its network.

Spark imports these classes from this module when it loads a saved pipeline, and gives them their
stored Params. So the names must stay, and the Params must keep their meaning.
"""

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import torch
from pyspark.ml import Transformer
from pyspark.ml.functions import vector_to_array
from pyspark.ml.param.shared import HasPredictionCol, HasProbabilityCol
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StringType, StructField, StructType

from sparktrain.core.errors import ConfigError
from sparktrain.data.decode import Arrays
from sparktrain.ml.params import CheckedParams, param
from sparktrain.ml.stored.table_input import TableInput as TableInput
from sparktrain.ml.stored.table_input import as_is
from sparktrain.spark.applying import with_outputs
from sparktrain.spark.broadcast import share
from sparktrain.spark.rows.columns import quoted
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.cells import Cells
from sparktrain.tabular.columns.schema import PREFIX

FEATURES = f"{PREFIX}features"
PREDICTION = f"{PREFIX}prediction"
PROBABILITY = f"{PREFIX}probability"

_AS_GIVEN = f"{PREFIX}as_given_"


class _PlainText(NamedTuple):
    columns: list[str]
    forms: list[str]
    missing_values: Sequence[str]
    device: str = "cpu"

    def on(self, device: torch.device) -> "_PlainText":
        return self

    def predict(self, arrays: Arrays) -> list[pa.Array]:
        cells = Cells("", missing_values=[word.strip().lower() for word in self.missing_values])
        pairs = zip(self.columns, self.forms, strict=True)
        return [formats.plain(cells.text(arrays[name]), form) for name, form in pairs]


class TableText(Transformer, CheckedParams, DefaultParamsReadable, DefaultParamsWritable):
    """Begins the pipelines of sparktrain 0.2, whose models take plain numbers, dates and text.

    `TableOutput` restores the cells.
    """

    formats = param("formats", "the format of each column that needs rewriting", as_is)
    missingValues = param("missingValues", "cells that are missing in those columns", as_is)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        known = {name.lower(): form for name, form in self._value("formats").items()}
        names = [n for n, kind in dataset.dtypes if kind == "string" and n.lower() in known]
        if not names:
            return dataset
        forms = [known[name.lower()] for name in names]
        plain = _PlainText(names, forms, self._value("missingValues") or ())
        returned = StructType([StructField(f"c{i}", StringType()) for i in range(len(names))])
        kept = (quoted(n).alias(f"{_AS_GIVEN}{dataset.columns.index(n)}") for n in names)
        rows, output = with_outputs(
            dataset.select("*", *kept), plain, share(dataset.sparkSession, plain, {}), returned
        )
        rewritten = {name: F.col(output)[f"c{index}"] for index, name in enumerate(names)}
        return rows.withColumns(rewritten).drop(output)


class TableOutput(
    Transformer,
    CheckedParams,
    HasPredictionCol,
    HasProbabilityCol,
    DefaultParamsReadable,
    DefaultParamsWritable,
):
    """Gives predictions in the label's own terms, and drops the earlier stages' columns."""

    classes = param("classes", "the label's values, by class number; unset for regression", as_is)
    isByValue = param("isByValue", "whether the model predicts a class, not its number", as_is)

    def _transform(self, dataset: DataFrame) -> DataFrame:
        added = {"predictionCol": F.col(PREDICTION)}
        if values := self._value("classes"):
            classes = F.array(*map(F.lit, values))
            if self._value("isByValue"):
                predicted = F.col(PREDICTION).cast(dataset.select(classes[0]).schema[0].dataType)
            else:
                predicted = classes[F.when(~F.isnan(PREDICTION), F.col(PREDICTION)).cast("int")]
            shares = F.map_from_arrays(classes, vector_to_array(F.col(PROBABILITY)))
            added = {"predictionCol": predicted, "probabilityCol": shares}
        taken = [name.lower() for name in dataset.columns]
        for name in added:
            if self._value(name).lower() in taken:
                raise ConfigError(
                    f"the table already has a column {self._value(name)!r}. Give another name "
                    f"with --{name.removesuffix('Col')}-col, or the last stage's {name}."
                )
            taken.append(self._value(name).lower())
        ours = [name for name in dataset.columns if name.startswith(PREFIX)]
        columns = {
            dataset.columns[int(name.removeprefix(_AS_GIVEN))]: F.col(name)
            for name in ours
            if name.startswith(_AS_GIVEN)
        }
        columns |= {self._value(name): column for name, column in added.items()}
        return dataset.withColumns(columns).drop(*ours)
