"""Stages that train a module with early stopping."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from pyspark.ml import Estimator
from pyspark.sql import DataFrame
from torch import nn

from sparktrain.config import Input, Loss, TrainingConfig
from sparktrain.errors import ConfigError, TrainingError
from sparktrain.log import log
from sparktrain.ml import networks, runs, settings, survey
from sparktrain.ml.models import (
    TorchClassificationModel,
    TorchModel,
    TorchRegressionModel,
    as_matrix,
)
from sparktrain.ml.params import OBJECT_PARAMS, ClassParams, TorchParams, TrainerParams
from sparktrain.ml.persistence import Contents, Persistent
from sparktrain.spark.columns import check_frame
from sparktrain.stopping.config import score_name
from sparktrain.stopping.listener import EarlyStoppingListener
from sparktrain.stopping.result import EarlyStoppingResult
from sparktrain.trainer import EarlyStoppingTrainer
from sparktrain.worker.head import takes_probabilities
from sparktrain.worker.hooks import TrainingListener

# A tenth of fewer rows than this says nothing about when to stop.
_FEWEST_ROWS_TO_SPLIT = 100
# A tuner's parallel fits share their stage's listeners, each of which follows one fit.
_one_fit_at_a_time = threading.RLock()


class TorchEstimator(TorchParams, TrainerParams, Persistent):
    _model_type: ClassVar[type[TorchModel]]

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._from_grid: dict[str, Any] = {}
        self.setParams(**params)

    def copy(self, extra: Any = None) -> Self:
        copied = super().copy(extra)
        # Raising maxEpochs by hand trains on from a checkpoint, but a grid's fits must stay apart.
        own = {p.name: value for p, value in (extra or {}).items() if p.parent == self.uid}
        copied._from_grid = self._from_grid | own
        return copied

    def _fit(self, dataset: DataFrame) -> Any:
        check_frame("dataset", dataset)
        config = settings.training_config(self, self._loss())
        stopping, validation = settings.stopping_config(self), self._validation(dataset)
        module, mlp = self._module(dataset, config)
        used = self._for_mlp(config) if mlp else config
        root, strategy = self.getCheckpointDir(), self.getStrategy()
        grid = root and {name: runs.digest_of(value) for name, value in self._from_grid.items()}
        identity, listeners = (module, strategy, score_name(stopping), grid), self.getListeners()
        is_watched = any(isinstance(each, EarlyStoppingListener) for each in listeners or ())
        with (
            _one_fit_at_a_time if is_watched else nullcontext(),
            runs.own_directory(root, dataset, used, validation, identity) as directory,
        ):
            result = EarlyStoppingTrainer(
                module,
                used,
                stopping,
                strategy=strategy,
                cluster=settings.cluster(self),
                listeners=listeners or (),
                checkpoint_dir=directory,
                progress=self.getProgress(),
            ).fit(dataset, validation)
        return self._model(result, config, mlp)

    def _for_mlp(self, config: TrainingConfig) -> TrainingConfig:
        return replace(config, features=as_matrix(config.features))

    def _validation(self, dataset: DataFrame) -> str | float | None:
        column, fraction = self._chosen("validationIndicatorCol"), self.getValidationFraction()
        is_default = self._chosen("validationFraction") is None
        if column and fraction and not is_default:
            raise ConfigError(
                "validationIndicatorCol and validationFraction are both set. Set one."
            )
        if column:
            return column
        may_skip = is_default and settings.stopping_config(self).score == "loss"
        if may_skip and dataset.limit(_FEWEST_ROWS_TO_SPLIT).count() < _FEWEST_ROWS_TO_SPLIT:
            log.info("the table is too small to hold rows out, so the score is the training loss")
            return None
        return fraction or None

    def _module(self, dataset: DataFrame, config: TrainingConfig) -> tuple[nn.Module, Any]:
        """The module to train, and its `networks.mlp` arguments if it is our own."""
        given = self.getModule()
        if given is not None and self._chosen("hiddenLayers") is not None:
            raise ConfigError("module and hiddenLayers are both set. Set one.")
        if isinstance(given, nn.Module):
            return given, None
        inputs = survey.input_width(dataset, config)
        outputs, label_scale = self._outputs(dataset, config)
        if given is not None:
            return networks.built(config.seed, given, inputs, outputs), None
        mlp = [[inputs, *self.getHiddenLayers(), outputs], label_scale]
        return networks.built(config.seed, networks.mlp, *mlp), mlp

    def _model(self, result: EarlyStoppingResult, config: TrainingConfig, mlp: Any) -> TorchModel:
        if result.best_score is None:
            error = TrainingError(
                "no score was ever finite, so there is no model. Lower learningRate, or scale the "
                "features with StandardScaler."
            )
            error.result = result
            raise error
        needed = ["features", "feature_masks", "collate", "precision"]
        needed += ["labels"] if config.collate else []
        inputs = {name: value for name in needed if (value := getattr(config, name)) is not None}
        defaults = {"batchSize": config.batch_size}
        if isinstance(config.features, str):
            defaults["featuresCol"] = inputs.pop("features")
        facts = {"best_epoch": result.best_epoch, "best_score": result.best_score}
        model = self._model_type()
        model._adopt(Contents(result.best_model, mlp, result.history, facts, inputs))
        model._result = result
        # As in Spark's own stages, so that a grid's Params apply to the model too.
        model._resetUid(self.uid)
        return self._copyValues(model)._setDefault(**defaults)

    def _loss(self) -> Loss:
        raise NotImplementedError

    def _outputs(self, dataset: DataFrame, config: TrainingConfig) -> tuple[int, Any]:
        """The output width, and the label's mean and spread if the MLP is to undo them."""
        raise NotImplementedError

    def _contents(self) -> Contents:
        objects = {name: self._value(name) for name in OBJECT_PARAMS if self.isSet(name)}
        if listeners := objects.get("listeners"):
            objects["listeners"] = [one for one in listeners if isinstance(one, TrainingListener)]
            if len(objects["listeners"]) < len(listeners):
                log.warning("listeners that run on the driver are not saved. Set them after load.")
        is_built = isinstance(objects.get("module"), nn.Module)
        return Contents(objects.pop("module") if is_built else None, objects=objects)

    def _adopt(self, contents: Contents) -> None:
        self.setParams(**{"module": contents.module} | contents.objects)


class TorchClassifier(TorchEstimator, ClassParams, Estimator[TorchClassificationModel]):
    """Trains a module on labels 0, 1, 2 ... with cross-entropy, Adam and early stopping.

    Keywords are Params, which `explainParams()` lists. `module` is an `nn.Module` that returns
    logits, or a function `(input width, output width) -> nn.Module`. Without it, the stage trains
    an MLP of `hiddenLayers`.
    """

    _model_type = TorchClassificationModel

    def _loss(self) -> Loss:
        given = self.getConfig() or {}
        if takes_probabilities((given if isinstance(given, Mapping) else vars(given)).get("loss")):
            raise ConfigError(
                "the config's loss takes probabilities, but TorchClassifier reads the module's "
                "outputs as logits. Remove the last Sigmoid, and use BCEWithLogitsLoss."
            )
        return nn.CrossEntropyLoss() if self.getModule() is None else networks.class_loss

    def _outputs(self, dataset: DataFrame, config: TrainingConfig) -> tuple[int, Any]:
        return survey.class_count(dataset, config), None


class TorchRegressor(TorchEstimator, Estimator[TorchRegressionModel]):
    """Trains a module with squared error, Adam and early stopping.

    Keywords are Params, which `explainParams()` lists. `module` is an `nn.Module` that returns one
    number a row, or a function `(input width, 1) -> nn.Module`. Without it, the stage trains an
    MLP of `hiddenLayers`, which takes labels in any unit.
    """

    _model_type = TorchRegressionModel

    def _loss(self) -> Loss:
        return nn.MSELoss()

    def _for_mlp(self, config: TrainingConfig) -> TrainingConfig:
        """It takes labels in any unit, so large integers may round as doubles would."""
        if isinstance(config.labels, str):
            config = replace(config, labels=Input(config.labels, dtype=torch.float32))
        return super()._for_mlp(config)

    def _outputs(self, dataset: DataFrame, config: TrainingConfig) -> tuple[int, Any]:
        return 1, survey.label_scale(dataset, config) if self.getModule() is None else None
