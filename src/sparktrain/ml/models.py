"""Fitted stages, which turn a module's raw output into Spark's usual columns in the JVM."""

import math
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
from sparktrain.ml.params import ClassParams, TorchParams
from sparktrain.ml.persistence import Contents, Persistent
from sparktrain.ml.settings import with_column
from sparktrain.records import Progress
from sparktrain.stopping.result import EarlyStoppingResult
from sparktrain.worker.models import private_copy

# Without gradients, this many training batches fit where one did.
_BATCHES_AT_ONCE = 16


class TorchModel(Model, TorchParams, Persistent):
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
        for param, column in self._columns(F.col(output).cast("array<double>")).items():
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
        scored = predict(self.module, dataset, self._config(), output_col=output, batch_size=size)
        return scored.withColumns(added).drop(output)

    def _config(self) -> TrainingConfig:
        fields = {"features": self.getFeaturesCol(), **self._held.objects}
        features = with_column(fields.pop("features"), "featuresCol", self._chosen("featuresCol"))
        features = as_matrix(features) if self._held.mlp else features
        return TrainingConfig(optimizer=torch.optim.SGD, features=features, **fields)

    def _columns(self, output: Column) -> dict[str, Column]:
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

    def _columns(self, output: Column) -> dict[str, Column]:
        count = F.size(output)
        logits = F.when(count == 1, F.concat(F.array(F.lit(0.0)), output)).otherwise(output)
        top = F.array_max(logits)
        # Spark would compute a lambda's other operand again for each element.
        powers = F.zip_with(logits, _for_each(top, logits), lambda x, most: F.exp(x - most))
        total = F.aggregate(powers, F.lit(0.0), lambda sum_, power: sum_ + power)
        shares = F.zip_with(powers, _for_each(total, logits), lambda power, sum_: power / sum_)
        # BinaryClassificationEvaluator ranks by the second entry alone, so it must be the log-odds.
        odds = logits[1] - logits[0]
        raw = F.when(count <= 2, F.array(-odds, odds)).otherwise(output)
        best = place_in(logits, top)
        return {
            "rawPredictionCol": array_to_vector(raw),
            "probabilityCol": array_to_vector(shares),
            "predictionCol": F.when(F.isnan(top), math.nan).otherwise(best),
        }


def place_in(array: Column, value: Column) -> Column:
    """As a class number. PySpark 3.5's own `array_position` takes only a constant."""
    return (F.call_function("array_position", array, value) - 1).cast("double")


def _for_each(value: Column, array: Column) -> Column:
    return F.array_repeat(value, F.size(array))


class TorchRegressionModel(TorchModel):
    """Adds `predictionCol`. The module returns one number a row."""

    def _columns(self, output: Column) -> dict[str, Column]:
        refusal = F.format_string(
            "the module returns %d numbers a row, but a TorchRegressionModel needs one. "
            "Use st.predict for several.",
            F.size(output),
        )
        only = F.when(F.size(output) == 1, output[0]).otherwise(F.raise_error(refusal))
        return {"predictionCol": only}
