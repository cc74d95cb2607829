"""Stages that train a module with early stopping."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from pyspark.ml import Estimator
from pyspark.sql import DataFrame
from torch import nn

from sparktrain.core.config import Input, Loss, TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.core.samplers import LengthSampler
from sparktrain.driver.checkpoint.fingerprint import score_identity
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.stopping.conditions import MaxRounds
from sparktrain.driver.stopping.config import EarlyStoppingConfig, score_name, worker_metrics
from sparktrain.ml import checkpoints, networks, outputs, settings, statistics
from sparktrain.ml.applying import OutputInfo, probe
from sparktrain.ml.models import (
    TorchClassificationModel,
    TorchModel,
    TorchRegressionModel,
    as_matrix,
)
from sparktrain.ml.params import ClassParams, ModuleParams, RegressionParams, TorchParams
from sparktrain.ml.stages import TrainingStage
from sparktrain.ml.stored.persistence import Contents
from sparktrain.model.copying.building import private_copy
from sparktrain.model.metrics.names import is_scalar
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import check_frame

# A tenth of fewer rows than this says nothing about when to stop.
_FEWEST_ROWS_TO_SPLIT = 100


class TorchEstimator(TrainingStage, TorchParams, ModuleParams):
    """An `EarlyStoppingTrainer` as a pyspark.ml Estimator.

    It turns Params into the trainer's arguments, and builds a module if none is given. A subclass
    chooses the loss, and says how the module's outputs are read.
    """

    _model_type: ClassVar[type[TorchModel]]

    @keeping_interrupts()
    def _fit(self, dataset: DataFrame) -> Any:
        check_frame("dataset", dataset)
        config = settings.training_config(self, self._loss())
        stopping = settings.stopping_config(self)
        validation = self._validation(dataset)
        self._check_loss(dataset, config)
        module, mlp = self._module(dataset, config)
        info = OutputInfo("logits", mlp[0][-1], 1) if mlp else None
        model = self.getModule() if networks.has_builder(module) else module
        probe_error = None
        if not mlp and self._needs_probe(dataset, config):
            try:
                info = probe(module, dataset, config)
            except Exception as error:
                # The trainer explains bad rows and wrong sizes better.
                probe_error = error
        if probe_error is not None and self._lacks_output_kind():
            one_round = EarlyStoppingConfig([MaxRounds(1)])
            self._trainer_of(model, config, one_round, None).fit(dataset)
            raise ConfigError(
                "the module trains, but cannot be applied to the first rows without their labels, "
                "which shows whether it returns logits, and which transform needs. Mend that, or "
                f"set moduleOutput. The error: {probe_error}"
            ) from probe_error
        config, defaults = self._for_outputs(config, info)
        used = self._for_mlp(config) if mlp else config
        identity = (module, self.getStrategy(), score_identity(stopping), self._grid_digests())
        with self._fitting(dataset, used, validation, identity, checkpoints.TORCH_PREFIX) as folder:
            result = self._trainer_of(model, used, stopping, folder).fit(dataset, validation)
        if probe_error is not None:
            log.warning(
                "the module trained, but could not be applied to the first rows without their "
                "labels, so transform may fail. The error: %s",
                probe_error,
            )
        return self._model(result, config, mlp, info and info.width)._setDefault(**defaults)

    def _for_mlp(self, config: TrainingConfig) -> TrainingConfig:
        return replace(config, features=as_matrix(config.features))

    def _validation(self, dataset: DataFrame) -> str | float | None:
        if column := self._validation_column():
            return column
        score = settings.stopping_config(self).score
        # Comparing a torchmetrics metric gives another metric, which counts as true.
        is_default = self._chosen("validationFraction") is None
        may_skip = is_default and isinstance(score, str) and score == "loss"
        if may_skip and dataset.limit(_FEWEST_ROWS_TO_SPLIT).count() < _FEWEST_ROWS_TO_SPLIT:
            log.info("the table is too small to hold rows out, so the score is the training loss")
            return None
        return self.getValidationFraction() or None

    def _module(
        self, dataset: DataFrame, config: TrainingConfig
    ) -> tuple[nn.Module, list[Any] | None]:
        """The module to train, and its `networks.mlp` arguments if it is our own."""
        given = self.getModule()
        if given is not None and self._chosen("hiddenLayers") is not None:
            raise ConfigError("module and hiddenLayers are both set. Set one.")
        if isinstance(given, nn.Module):
            return given, None
        if given is not None and not _takes_widths(given):
            return private_copy(given, config.seed), None
        inputs = statistics.input_width(dataset, config)
        width = self._output_width(dataset, config)
        if given is not None:
            return networks.built(config.seed, given, inputs, width), None
        mlp = [[inputs, *self.getHiddenLayers(), width], *self._mlp_ending(dataset, config)]
        return networks.built(config.seed, networks.mlp, *mlp), mlp

    def _model(
        self,
        result: EarlyStoppingResult,
        config: TrainingConfig,
        mlp: list[Any] | None,
        width: int | None,
    ) -> TorchModel:
        needed = ["features", "feature_masks", "collate", "precision"]
        needed += ["labels"] if config.collate else []
        needed += ["sampler"] if isinstance(config.sampler, LengthSampler) else []
        inputs = {name: value for name in needed if (value := getattr(config, name)) is not None}
        defaults: dict[str, Any] = {"batchSize": config.batch_size}
        if isinstance(config.features, str | list | tuple):
            defaults["featuresCol"] = inputs.pop("features")
        contents = Contents(result.best_model, mlp, facts={"width": width}, objects=inputs)
        remedy = (
            "Lower learningRate, or scale the features with StandardScaler. If your own loss takes "
            "a log-rate or a logit in TorchRegressor, set link."
        )
        return self._filled(self._model_type(), result, contents, remedy)._setDefault(**defaults)

    def _loss(self) -> Loss:
        raise NotImplementedError

    def _check_loss(self, dataset: DataFrame, config: TrainingConfig) -> None:
        raise NotImplementedError

    def _output_width(self, dataset: DataFrame, config: TrainingConfig) -> int:
        """Of a module that the stage builds."""
        raise NotImplementedError

    def _mlp_ending(self, dataset: DataFrame, config: TrainingConfig) -> list[Any]:
        """The arguments of `networks.mlp` after the widths."""
        return [None]

    def _needs_probe(self, dataset: DataFrame, config: TrainingConfig) -> bool:
        """Whether only calling the user's module shows what it returns."""
        return True

    def _lacks_output_kind(self) -> bool:
        """Whether, without a probe, the loss might take probabilities for logits."""
        return False

    def _for_outputs(
        self, config: TrainingConfig, info: OutputInfo | None
    ) -> tuple[TrainingConfig, dict[str, Any]]:
        """The config for such outputs, and the Params by which the model will read them."""
        raise NotImplementedError


def _takes_widths(build: Callable[..., nn.Module]) -> bool:
    try:
        signature = inspect.signature(build)
    except ValueError:
        return True
    for arguments in ((1, 1), ()):
        with suppress(TypeError):
            signature.bind(*arguments)
            return bool(arguments)
    raise ConfigError(
        f"module is a function of {signature}. Give one without arguments, or one of the input "
        "width and the output width."
    )


class TorchClassifier(TorchEstimator, ClassParams, Estimator[TorchClassificationModel]):
    """Trains a module on labels 0, 1, 2 ... with cross-entropy, Adam and early stopping.

    Keywords are Params, which `explainParams()` lists. `module` is an `nn.Module`, or a function
    that builds one: `() -> nn.Module` or `(input width, output width) -> nn.Module`. Without it,
    the stage trains an MLP of `hiddenLayers`.

    Example:
        >>> from sparktrain.ml import TorchClassifier
        >>> df = spark.range(400).selectExpr("array(sin(id)) AS features", "int(sin(id) > 0) label")
        >>> model = TorchClassifier(hiddenLayers=[8], maxEpochs=2).fit(df)
        >>> model.transform(df).columns
        ['features', 'label', 'rawPrediction', 'probability', 'prediction']
    """

    _model_type = TorchClassificationModel

    def _loss(self) -> Loss:
        return nn.CrossEntropyLoss() if self.getModule() is None else networks.class_loss

    def _check_loss(self, dataset: DataFrame, config: TrainingConfig) -> None:
        expects = networks.expected_by(config.loss)
        has_mlp = self.getModule() is None
        if has_mlp and expects.kind not in (None, "logits"):
            raise ConfigError(
                f"the config's loss takes {expects.kind}, but the stage's own MLP returns logits. "
                f"Give a module, or use {'BCEWithLogits' if expects.link else 'CrossEntropy'}Loss."
            )
        if has_mlp and self._value("moduleOutput") not in (None, "logits"):
            raise ConfigError("moduleOutput is set, but module is not. Leave moduleOutput unset.")
        if expects.link == "logit" and statistics.has_scalar_labels(dataset, config):
            statistics.check_two_classes(dataset, config)

    def _output_width(self, dataset: DataFrame, config: TrainingConfig) -> int:
        is_binary = networks.expected_by(config.loss).link == "logit"
        return 1 if is_binary else statistics.class_count(dataset, config)

    def _lacks_output_kind(self) -> bool:
        return self._value("moduleOutput") is None

    def _for_outputs(
        self, config: TrainingConfig, info: OutputInfo | None
    ) -> tuple[TrainingConfig, dict[str, Any]]:
        expects = networks.expected_by(config.loss)
        kind = self._value("moduleOutput")
        if info is not None:
            outputs.check_one_prediction(info.axes)
            outputs.check_thresholds(self._value("thresholds"), info.width)
            if expects.link == "logit" and info.width > 1:
                raise ConfigError(
                    f"the module has {info.width} outputs, but binary cross-entropy in a stage "
                    "takes one, for class 1. For one output a class, use CrossEntropyLoss. For "
                    "several labels a row, use st.EarlyStoppingTrainer."
                )
            # Nothing but probabilities gets through BCELoss, however they were made.
            kind = kind or ("probabilities" if expects.kind == "probabilities" else info.kind)
        if kind not in (None, "logits"):
            loss = partial(networks.class_loss, kind=kind)
            config = replace(config, loss=loss) if config.loss is networks.class_loss else config
        return config, {"moduleOutput": kind} if kind else {}


class TorchRegressor(TorchEstimator, RegressionParams, Estimator[TorchRegressionModel]):
    """Trains a module with squared error, Adam and early stopping.

    Keywords are Params, which `explainParams()` lists. `module` is an `nn.Module`, or a function
    that builds one: `() -> nn.Module` or `(input width, 1) -> nn.Module`. Without it, the stage
    trains an MLP of `hiddenLayers`, which takes labels in any unit.
    """

    _model_type = TorchRegressionModel

    def _loss(self) -> Loss:
        by_link = {"log": nn.PoissonNLLLoss, "logit": nn.BCEWithLogitsLoss}
        return by_link.get(self._value("link"), nn.MSELoss)()

    def _link(self, config: TrainingConfig) -> str:
        expects = networks.expected_by(config.loss)
        return self._value("link") or (expects.is_linked and expects.link) or "identity"

    def _check_loss(self, dataset: DataFrame, config: TrainingConfig) -> None:
        expects = networks.expected_by(config.loss)
        link = self._link(config)
        if expects.kind and not expects.link:
            raise ConfigError("the config's loss is one over classes. Use TorchClassifier.")
        taken = expects.link if expects.is_linked else "identity"
        if expects.link and link != taken:
            raise ConfigError(
                f"link={link!r}, but the config's loss takes outputs with link={taken!r}. "
                "Leave one of them unset."
            )
        stopping = settings.stopping_config(self)
        compares = worker_metrics(stopping).keys() - {"loss"} and not is_scalar(stopping.score)
        if link != "identity" and not expects.link and compares:
            raise ConfigError(
                f"score={score_name(stopping)!r} would compare the labels with outputs on the "
                f"{link} scale. Score by 'loss', or by a function of the model."
            )

    def _for_mlp(self, config: TrainingConfig) -> TrainingConfig:
        """It takes labels in any unit, so large integers may round as doubles would."""
        if isinstance(config.labels, str):
            config = replace(config, labels=Input(config.labels, dtype=torch.float32))
        return super()._for_mlp(config)

    def _output_width(self, dataset: DataFrame, config: TrainingConfig) -> int:
        return 1

    def _mlp_ending(self, dataset: DataFrame, config: TrainingConfig) -> list[Any]:
        link = self._link(config)
        natural = networks.expected_by(config.loss).link or link
        label_scale = statistics.label_scale(dataset, config, natural)
        # For a loss that takes a rate or a probability, the MLP undoes the link itself.
        return [label_scale] if natural == link else [label_scale, natural]

    def _needs_probe(self, dataset: DataFrame, config: TrainingConfig) -> bool:
        """The trainer holds torch's own losses to one output for each label."""
        is_elementwise = networks.expected_by(config.loss).link is not None
        return not (is_elementwise and statistics.has_scalar_labels(dataset, config))

    def _for_outputs(
        self, config: TrainingConfig, info: OutputInfo | None
    ) -> tuple[TrainingConfig, dict[str, Any]]:
        return config, {"link": self._link(config)}
