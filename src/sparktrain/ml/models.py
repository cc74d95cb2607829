"""Fitted stages, which turn a module's raw output into Spark's usual columns."""

import uuid
from dataclasses import replace
from typing import Any, Self

import torch
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from torch import nn

from sparktrain.config import TrainingConfig
from sparktrain.errors import ConfigError
from sparktrain.inference import predict
from sparktrain.ml import networks
from sparktrain.ml.params import ClassParams, TorchParams
from sparktrain.ml.persistence import Contents, Persistent
from sparktrain.ml.settings import with_column
from sparktrain.records import Progress
from sparktrain.stopping.result import EarlyStoppingResult
from sparktrain.worker.models import private_copy
from sparktrain.worker.prediction import Derive, Derived

# Without gradients, this many training batches fit where one did.
_BATCHES_AT_ONCE = 16


class TorchModel(Model, TorchParams, Persistent):
    _derive: Derive
    _outputs: tuple[str, ...]

    def __init__(self) -> None:
        super().__init__()
        self._held = Contents()
        self._result: EarlyStoppingResult | None = None

    @classmethod
    def from_module(cls, module: nn.Module, **params: Any) -> Self:
        """Wrap a copy of a module that was trained elsewhere. `params` are Params, by name."""
        model = cls().setParams(**params)
        model._adopt(Contents(private_copy(module).eval()))
        return model

    @property
    def module(self) -> nn.Module:
        """The module with the best weights, on the CPU and in eval mode."""
        if self._held.module is None:
            raise ConfigError(
                f"this {type(self).__name__} has no module. Get one from fit, load or from_module."
            )
        return self._held.module

    @property
    def history(self) -> list[Progress]:
        """Every round of the fit. Empty for a wrapped module."""
        return self._held.history

    @property
    def bestEpoch(self) -> int | None:
        """The epoch, from 0, that gave these weights. None for a wrapped module."""
        return self._held.facts.get("best_epoch")

    @property
    def bestScore(self) -> float | None:
        """The score of these weights. None for a wrapped module."""
        return self._held.facts.get("best_score")

    @property
    def result(self) -> EarlyStoppingResult | None:
        """The trainer's whole result, with `plot()`. It is not saved, so None after `load`."""
        return self._result

    def _transform(self, dataset: DataFrame) -> DataFrame:
        output = f"sparktrain_{uuid.uuid4().hex}"
        added, taken = {}, [name.lower() for name in dataset.columns]
        for param, column in self._columns(F.col(output)).items():
            name = self._value(param)
            if name and name.lower() in taken:
                raise ConfigError(
                    f"{param}={name!r} is already a column. Drop that column, or set {param} to "
                    "another name."
                )
            if name:
                added[name] = column
                taken.append(name.lower())
        size = self._value("predictionBatchSize") or _BATCHES_AT_ONCE * self._value("batchSize")
        module, config = Derived(self.module, self._derive), self._config()
        scored = predict(
            module, dataset, config, output_col=output, outputs=self._outputs, batch_size=size
        )
        return scored.withColumns(added).drop(output)

    def _config(self) -> TrainingConfig:
        fields = {"features": self.getFeaturesCol(), **self._held.objects}
        features = with_column(fields.pop("features"), "featuresCol", self._chosen("featuresCol"))
        features = as_matrix(features) if self._held.mlp else features
        return TrainingConfig(optimizer=torch.optim.SGD, features=features, **fields)

    def _columns(self, outputs: Column) -> dict[str, Column]:
        """The new columns, by the Param that names each."""
        raise NotImplementedError

    def _contents(self) -> Contents:
        return replace(self._held, module=self.module)

    def _adopt(self, contents: Contents) -> None:
        self._held = contents


def as_matrix(features: Any) -> Any:
    """A list of columns arrives as flat floats, which the MLP needs of integers too."""
    return [features] if isinstance(features, str) else features


class TorchClassificationModel(TorchModel, ClassParams):
    """Adds `rawPredictionCol`, `probabilityCol` and `predictionCol`; an empty name omits one.

    The module returns a logit for each class, or one logit for class 1 of two.
    """

    _derive = staticmethod(networks.class_outputs)
    _outputs = ("raw", "shares", "best")

    def _columns(self, outputs: Column) -> dict[str, Column]:
        return {
            "rawPredictionCol": array_to_vector(outputs["raw"]),
            "probabilityCol": array_to_vector(outputs["shares"]),
            "predictionCol": outputs["best"][0],
        }


class TorchRegressionModel(TorchModel):
    """Adds `predictionCol`. The module returns one number a row."""

    _derive = staticmethod(networks.regression_outputs)
    _outputs = ("value",)

    def _columns(self, outputs: Column) -> dict[str, Column]:
        return {"predictionCol": outputs["value"][0]}
