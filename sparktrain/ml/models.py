"""Fitted stages, which turn a module's raw output into Spark's usual columns."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from torch import nn

from sparktrain.core.config import Sources, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.ml import outputs
from sparktrain.ml.applying import predict_converted
from sparktrain.ml.params import ClassParams, RegressionParams, TorchParams
from sparktrain.ml.settings import with_column
from sparktrain.ml.stages import FittedStage
from sparktrain.ml.stored.persistence import Contents
from sparktrain.model.copying.building import private_copy
from sparktrain.model.modes import set_training

# Without gradients, this many training batches fit where one did.
_BATCHES_AT_ONCE = 16


class TorchModel(FittedStage, TorchParams):
    """A trained module as a pyspark.ml Model. A subclass makes columns of the module's output."""

    _outputs: tuple[str, ...]

    @classmethod
    def from_module(cls, module: nn.Module | Callable[[], nn.Module], **params: Any) -> Self:
        """Wrap a copy of a module that was trained elsewhere, or what a function builds.

        `params` are Params, by name.
        """
        model = cls().setParams(**params)
        model._adopt(Contents(set_training(private_copy(module), False)))
        return model

    @property
    def module(self) -> nn.Module:
        """The module with the best weights, on the CPU and in eval mode."""
        if self._held.module is None:
            raise ConfigError(
                f"this {type(self).__name__} has no module. Get one from fit, load or from_module."
            )
        return self._held.module

    def _transform(self, dataset: DataFrame) -> DataFrame:
        output = f"sparktrain_{uuid.uuid4().hex}"
        error = self._chosen("errorCol")
        taken = dataset.withColumn(error, F.lit("")) if error else dataset
        added = self._new_columns(taken, F.col(output))
        if error:
            added = {name: F.when(F.col(output).isNotNull(), new) for name, new in added.items()}
        size = self._value("predictionBatchSize") or _BATCHES_AT_ONCE * self._value("batchSize")
        module = self._converted()
        config = self._config()
        scored = predict_converted(
            module,
            dataset,
            config,
            output_col=output,
            error_col=error,
            outputs=self._outputs,
            batch_size=size,
            device=self.getDevice() or "auto",
        )
        return scored.withColumns(added).drop(output)

    def _converted(self) -> outputs.Converted:
        """A module that returns `_outputs`."""
        raise NotImplementedError

    def _config(self) -> TrainingConfig:
        fields = {"features": self.getFeaturesCol(), **self._held.objects}
        features = with_column(fields.pop("features"), "featuresCol", self._chosen("featuresCol"))
        features = as_matrix(features) if self._held.mlp else features
        return TrainingConfig(optimizer=torch.optim.SGD, features=features, **fields)

    def _contents(self) -> Contents:
        return replace(self._held, module=self.module)

    def _adopt(self, contents: Contents) -> None:
        self._held = contents


def as_matrix(features: Sources) -> Sources:
    """A list of columns arrives as flat floats, which the MLP needs of integers too."""
    return [features] if isinstance(features, str) else features


class TorchClassificationModel(TorchModel, ClassParams):
    """Adds `rawPredictionCol`, `probabilityCol` and `predictionCol`; an empty name omits one.

    The module has an output for each class, or one for class 1 of two. They are logits, unless it
    ends in a Sigmoid or a Softmax, or `moduleOutput` says otherwise.
    """

    _outputs = ("raw", "probabilities", "best")

    def _converted(self) -> outputs.Converted:
        kind = self._value("moduleOutput")
        thresholds = self._value("thresholds")
        outputs.check_thresholds(thresholds, self._held.facts.get("width"))
        # A module that a stage fitted has learnt one class a row, whatever it ends in.
        is_exclusive = kind is not None or self._held.facts.get("best_epoch") is not None
        convert = partial(outputs.class_outputs, thresholds=thresholds, normalize=is_exclusive)
        return outputs.Converted(self.module, convert, kind)

    def _columns(self, row: Column) -> dict[str, Column]:
        return {
            "rawPredictionCol": array_to_vector(row["raw"]),
            "probabilityCol": array_to_vector(row["probabilities"]),
            "predictionCol": row["best"][0],
        }


class TorchRegressionModel(TorchModel, RegressionParams):
    """Adds `predictionCol`: the module's output, through the inverse of `link`.

    It is one number a row, or an array if the module was fitted with several outputs.
    """

    _outputs = ("value",)

    def _width(self) -> int:
        return self._held.facts.get("width") or 1

    def _converted(self) -> outputs.Converted:
        link = self._value("link") or "identity"
        convert = partial(outputs.regression_outputs, link=link, width=self._width())
        # A number is taken as it is, whatever operation made it.
        return outputs.Converted(self.module, convert, "logits")

    def _columns(self, row: Column) -> dict[str, Column]:
        return {"predictionCol": row["value"][0] if self._width() == 1 else row["value"]}
