"""Fitted tabular stages."""

import os
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from torch import nn

from sparktrain.core import checks
from sparktrain.core.config import TrainingConfig
from sparktrain.core.errors import ConfigError, DataError, TrainingError
from sparktrain.driver.fit_config import Scorer
from sparktrain.ml import outputs
from sparktrain.ml.stages import FittedStage
from sparktrain.ml.stored.persistence import Contents
from sparktrain.ml.tabular import preparing
from sparktrain.ml.tabular.params import (
    TabularClassParams,
    TabularParams,
    TabularRankingParams,
    TabularRegressionParams,
)
from sparktrain.spark import faults, inference
from sparktrain.spark.applying import with_outputs
from sparktrain.spark.broadcast import share
from sparktrain.spark.files import directory_to_write
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import Columns, check_frame
from sparktrain.spark.rows.raw import RawRows
from sparktrain.tabular import contributions, exported, metrics, mlflow_model
from sparktrain.tabular.columns.drift import warn_of_drift
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import PREFIX, ClassValue, Role, TableSchema
from sparktrain.tabular.holdout import TRAINING, Holdout
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.learning.training import scoring_config
from sparktrain.tabular.metrics import Metrics
from sparktrain.tabular.outputs import Outputs, Sample
from sparktrain.tabular.passes import GROUP, WEIGHT, Sides
from sparktrain.tabular.predictor import Predictor

_DOUBLES = T.ArrayType(T.DoubleType())
_SHARES = T.MapType(T.StringType(), T.DoubleType())
_TYPES = {str: T.StringType(), bool: T.BooleanType(), int: T.LongType(), float: T.DoubleType()}


class TabularModel(FittedStage, TabularParams):
    """A trained network with its table's schema. A subclass says which columns it adds."""

    _may_hold_pickle = False
    _vectors: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        super().__init__()
        self._trained: Predictor | None = None

    @property
    def _fitted(self) -> Predictor:
        if self._trained is None:
            raise ConfigError(f"this {type(self).__name__} is empty. Get one from fit or load.")
        return self._trained

    @property
    def _network(self) -> TabularNetwork:
        return self._fitted.network

    @property
    def _predictor(self) -> Predictor:
        """By the Params as they are now."""
        schema = self._fitted.schema
        if schema.exposure and (name := self._if_any("exposureCol")):
            schema = replace(schema, exposure=replace(schema.exposure, name=name))
        return Predictor(self._network, self._thresholds(), self._is_lenient, schema)

    @property
    def module(self) -> nn.Module:
        """The network with the best weights, on the CPU and in eval mode."""
        return self._network

    @property
    def inputCols(self) -> list[str]:
        """The columns that `transform` reads as features."""
        return list(self._fitted.schema.columns)

    @property
    def roles(self) -> dict[str, Role]:
        """The `kind` of each column that could have been a feature, and a `reason`."""
        return {name: Role(*role) for name, role in self._held.facts.get("roles", [])}

    @property
    def validationMetrics(self) -> Metrics:
        """What `evaluate` gives for the rows that validated. Empty if there were none."""
        found = self._held.facts.get("validation", {})
        values = {name: np.nan if value is None else value for name, value in found.items()}
        return Metrics(values, self._fitted.schema.label.classes)

    def categories(self, column: str) -> list[str | None]:
        """A column's values that have an embedding, commonest first. None is a missing value."""
        schema = self._fitted.schema
        known = {feature.name: feature for feature in (*schema.categories, *schema.bags)}
        checks.one_of("column", column, known)
        return list(known[column].categories)

    @keeping_interrupts()
    def evaluate(self, df: DataFrame) -> Metrics:
        """Metrics on the rows that have a label, by `weightCol` if they have that column."""
        check_frame("df", df)
        return metrics_on(self, self._examples(df))

    @keeping_interrupts()
    def permutationImportance(self, df: DataFrame) -> dict[str, float]:
        """How much the loss, or else the RMSE, rises when one column's values are shuffled.

        Give it a sample of held-out rows.
        """
        check_frame("df", df)
        # Rows swap values within a batch, so a sorted table would show too little.
        draw = f"{PREFIX}draw"
        rows = self._examples(df).withColumn(draw, F.rand(self.getSeed()))
        rows = rows.repartition(draw).sortWithinPartitions(draw)
        return metrics.permutation_importance(self._network, *self._scoring(rows))

    def export(
        self, path: str | os.PathLike[str], overwrite: bool = False, onnx: bool = False
    ) -> None:
        """Write JSON and safetensors into a directory or at a URI, for `st.load_exported`.

        `onnx` adds model.onnx, which onnxruntime runs on raw columns.
        """
        exported.write(directory_to_write(path), self._files(onnx), overwrite)

    def logToMlflow(self, name: str = "model", onnx: bool = False, **options: Any) -> Any:
        """Log the export as a pyfunc, or as ONNX. `options` and the result are `log_model`'s."""
        return mlflow_model.log(self._files(onnx), name, options)

    def _files(self, onnx: bool = False) -> dict[str, bytes]:
        names = {output: self._value(f"{output}Col") for output in self._types()}
        names = {output: name for output, name in names.items() if PREFIX not in name}
        return exported.files(self._predictor, onnx, names)

    def _thresholds(self) -> list[float] | None:
        return None

    def _types(self) -> dict[str, T.DataType]:
        """Of the predictor's columns. The Param that names each is its name with "Col"."""
        return {"prediction": T.DoubleType()}

    def _added(self) -> dict[str, T.DataType]:
        """Those of `_types` that have a name, and the contributions if they have one."""
        types = {name: kind for name, kind in self._types().items() if self._value(f"{name}Col")}
        if self.getContributionCol():
            schema = self._predictor.schema
            contributions.keys(schema)  # Refuses before any job.
            types["contribution"] = T.ArrayType(_SHARES) if len(schema.labels) > 1 else _SHARES
        return types

    def _examples(self, frame: DataFrame) -> DataFrame:
        schema = self._predictor.schema
        labels = self._value("labelCol")
        labels = [labels] if isinstance(labels, str) else labels
        wanted = f"the model's {len(schema.labels)} label(s)"
        checks.require(len(labels) == len(schema.labels), "labelCol", labels, wanted)
        request = Request(
            names=schema.columns,
            labels=labels,
            has_classes=bool(schema.label.classes),
            exposure=schema.exposure.name if schema.exposure else None,
            lenient=self._is_lenient,
            earlier=schema,
        )
        weight = self._chosen("weightCol")
        weight = weight if weight and weight in Columns(frame) else None
        sides = Sides(request, Holdout(validation=0), weight, self._if_any("groupCol"))
        return preparing.examples(RawRows(frame, sides.columns, None), sides, schema, [TRAINING])

    def _scoring(self, rows: DataFrame) -> tuple[TrainingConfig, Scorer]:
        def score(model: nn.Module, config: TrainingConfig, names: Any) -> dict[str, Any]:
            try:
                return inference.evaluate(model, rows, config, names, device=self._device)
            except TrainingError as error:
                if message := faults.raised_message(error):
                    raise DataError(message) from None
                raise

        weight, group = (name if name in rows.columns else None for name in (WEIGHT, GROUP))
        network = self._network
        return scoring_config(network, network.prediction_batch_size, weight, group), score

    @property
    def _device(self) -> str:
        return self.getDevice() or "auto"

    def _transform(self, dataset: DataFrame) -> DataFrame:
        check_frame("dataset", dataset, may_stream=True)
        if not (types := self._added()):
            return dataset
        sent = Outputs(self._predictor, list(types), self.getPredictionBatchSize(), self._device)
        returned = T.StructType([T.StructField(*pair) for pair in types.items()])
        scored, row = with_outputs(dataset, sent, share(dataset.sparkSession, sent, {}), returned)
        added = self._new_columns(dataset, F.col(row))
        if self.getDriftCheckRows() and not dataset.isStreaming:
            self._check_drift(dataset)
        return scored.withColumns(added).drop(row)

    def _columns(self, row: Column) -> dict[str, Column]:
        return {
            f"{name}Col": array_to_vector(row[name]) if name in self._vectors else row[name]
            for name in self._added()
        }

    def _check_drift(self, dataset: DataFrame) -> None:
        schema = self._fitted.schema
        head = RawRows(dataset, schema.columns, None).head(self.getDriftCheckRows())
        encode = partial(Sample.of, Encoder(schema, lenient=True))
        if arguments := head.fold(encode, "compare the rows with training's", 0).arguments:
            rows = min(map(len, arguments.values()))
            warn_of_drift(schema, arguments, f"the first {rows:,} rows")

    def _contents(self) -> Contents:
        return replace(self._held, files=self._files())

    def _adopt(self, contents: Contents) -> None:
        self._trained = exported.of_files(contents.files)
        self._held = replace(contents, files={})


class TabularClassificationModel(TabularModel, TabularClassParams):
    """Adds `rawPredictionCol`, `probabilityCol` and `predictionCol`; an empty name omits one.

    The prediction is one of `classes`: text, a boolean, or a number, as a double if it fits one.
    """

    _vectors = ("rawPrediction", "probability")

    @property
    def classes(self) -> list[ClassValue]:
        """The label's values, in the order of the probabilities."""
        return list(self._fitted.schema.label.classes)

    def _thresholds(self) -> list[float] | None:
        outputs.check_thresholds(self.getThresholds(), len(self.classes))
        return self.getThresholds()

    def _types(self) -> dict[str, T.DataType]:
        kind = _TYPES[type(self._fitted.schema.label.predictions[0])]
        return {"rawPrediction": _DOUBLES, "probability": _DOUBLES, "prediction": kind}


class TabularRegressionModel(TabularModel, TabularRegressionParams):
    """Adds `predictionCol`, in the label's unit: an array for several. Quantiles add theirs."""

    def _types(self) -> dict[str, T.DataType]:
        if self._network.architecture.quantiles:
            return {"prediction": T.DoubleType(), "quantiles": _DOUBLES}
        return {"prediction": _DOUBLES if len(self._fitted.schema.labels) > 1 else T.DoubleType()}


class TabularRankingModel(TabularModel, TabularRankingParams):
    """Adds `predictionCol`, a score by which a group's rows are ordered, highest first."""


# The table jobs use these. They are no part of the user's API.


def metrics_on(model: TabularModel, examples: DataFrame) -> Metrics:
    """Of rows that are encoded already."""
    return metrics.metrics_of(model._network, *model._scoring(examples), model._thresholds())


def schema_of(model: TabularModel) -> TableSchema:
    return model._fitted.schema


def reading_as(model: TabularModel, schema: TableSchema) -> TabularModel:
    """A copy for rows in the formats of `schema`."""
    copied = model.copy()
    copied._trained = Predictor(model._network, schema=schema)
    return copied
