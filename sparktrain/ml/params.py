"""The stages' Params, each checked when it is set."""

from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import fields
from os import PathLike, fspath
from typing import Any, Self

import numpy as np
from pyspark.ml.linalg import Vector
from pyspark.ml.param import Param, Params, TypeConverters, shared

from sparktrain.core import checks
from sparktrain.core.cluster import Cluster
from sparktrain.core.config import TrainingConfig
from sparktrain.core.errors import ConfigError
from sparktrain.driver.stopping.config import EarlyStoppingConfig
from sparktrain.updates.strategy import UpdatesStrategy

Check = Callable[[str, Any], Any]

_NUMBER_LISTS = (list, tuple, np.ndarray, Vector)


def param(name: str, doc: str, check: Check) -> Param:
    return Param(Params._dummy(), name, doc, lambda value: check(name, value))


def setter(name: str) -> Callable[[Any, Any], Any]:
    def set_param(self: "CheckedParams", value: Any) -> "CheckedParams":
        return self.setParams(**{name: value})

    set_param.__doc__ = f"Sets the Param {name}, and returns this stage."
    return set_param


def accessors(name: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]:
    def get_param(self: "CheckedParams") -> Any:
        return self._value(name)

    get_param.__doc__ = f"The Param {name}, or its default, or None."
    return get_param, setter(name)


def integer(at_least: int) -> Check:
    def check(name: str, value: Any) -> int:
        checks.whole(name, value, at_least)
        return int(value)

    return check


def instance(kind: Any, wanted: str) -> Check:
    def check(name: str, value: Any) -> Any:
        checks.require(isinstance(value, kind), name, value, wanted)
        return fspath(value) if isinstance(value, PathLike) else value

    return check


def rate(name: str, value: Any) -> float:
    checks.not_negative(name, value)
    return float(value)


def fraction(name: str, value: Any) -> float:
    checks.require(checks.is_finite(value) and 0 <= value < 1, name, value, "0, or a share below 1")
    return float(value)


def _widths(name: str, value: Any) -> list[int]:
    checks.require(isinstance(value, list | tuple | np.ndarray), name, value, "a list of widths")
    return [integer(1)(name, width) for width in value]


def column_names(name: str, value: Any) -> str | list[str]:
    if isinstance(value, str):
        return str(value)
    is_list = isinstance(value, Iterable) and not isinstance(value, Mapping | Set)
    names = list(value) if is_list else []
    usable = names and all(isinstance(column, str) and column for column in names)
    checks.require(usable, name, value, "a column's name, or a list of names")
    return [str(column) for column in names]


def _thresholds(name: str, value: Any) -> list[float]:
    values = TypeConverters.toList(value) if isinstance(value, _NUMBER_LISTS) else []
    usable = len(values) > 1 and all(checks.is_finite(limit) and limit >= 0 for limit in values)
    wanted = "a number above 0 for each class; one of them may be 0"
    checks.require(usable and values.count(0) <= 1, name, value, wanted)
    return [float(limit) for limit in values]


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        checks.one_of(name, value, choices)
        return value

    return check


def _module(name: str, value: Any) -> Any:
    wanted = "an nn.Module, or a function that builds one from nothing or from two widths"
    checks.require(callable(value), name, value, wanted)
    return value


def _config(name: str, value: Any) -> Any:
    wanted = "an st.TrainingConfig, or a dict of some of its fields"
    checks.require(isinstance(value, TrainingConfig | Mapping), name, value, wanted)
    for key in value if isinstance(value, Mapping) else ():
        checks.one_of(f"{name} key", key, [field.name for field in fields(TrainingConfig)])
    return value


class CheckedParams(Params):
    """Params that are set by name, with an error that lists them for an unknown one."""

    def setParams(self, **params: Any) -> Self:
        """Sets Params by name. None restores a Param's default."""
        for name, value in params.items():
            if not self.hasParam(name):
                names = [known.name for known in self.params]
                raise ConfigError(
                    f"{type(self).__name__} has no Param {name!r}."
                    f"{checks.near_misses(name, names)} Its Params are {', '.join(names)}."
                )
            if value is None:
                self.clear(self.getParam(name))
            else:
                self._set(**{name: value})
        return self

    def _value(self, name: str) -> Any:
        return self.getOrDefault(name) if self.isDefined(name) else None

    def _chosen(self, name: str) -> Any:
        """What the user set. An empty column name means none, as in Spark's own stages."""
        value = self.getOrDefault(name) if self.isSet(name) else None
        return None if value == "" else value


class CommonParams(
    CheckedParams,
    shared.HasLabelCol,
    shared.HasPredictionCol,
    shared.HasWeightCol,
    shared.HasValidationIndicatorCol,
    shared.HasSeed,
):
    """Those that JSON can hold, which a model takes over from its estimator."""

    maxEpochs = param("maxEpochs", "most passes over the training rows", integer(1))
    patience = param("patience", "epochs without a gain that end a fit; 0 for never", integer(0))
    learningRate = param("learningRate", "the optimizer's learning rate", rate)
    batchSize = param("batchSize", "rows per worker per step", integer(1))
    numWorkers = param("numWorkers", "model replicas; unset takes the free task slots", integer(1))
    hiddenLayers = param("hiddenLayers", "the MLP's hidden widths, if there is no module", _widths)
    validationFraction = param(
        "validationFraction", "share of rows held out, without validationIndicatorCol", fraction
    )
    predictionBatchSize = param(
        "predictionBatchSize", "rows per call of the module in transform", integer(1)
    )
    device = param(
        "device", "auto, cpu or cuda, for fit and transform", one_of("auto", "cpu", "cuda")
    )

    getMaxEpochs, setMaxEpochs = accessors("maxEpochs")
    getPatience, setPatience = accessors("patience")
    getLearningRate, setLearningRate = accessors("learningRate")
    getBatchSize, setBatchSize = accessors("batchSize")
    getNumWorkers, setNumWorkers = accessors("numWorkers")
    getHiddenLayers, setHiddenLayers = accessors("hiddenLayers")
    getValidationFraction, setValidationFraction = accessors("validationFraction")
    getPredictionBatchSize, setPredictionBatchSize = accessors("predictionBatchSize")
    getDevice, setDevice = accessors("device")
    setLabelCol = setter("labelCol")
    setPredictionCol = setter("predictionCol")
    setWeightCol = setter("weightCol")
    setValidationIndicatorCol = setter("validationIndicatorCol")
    setSeed = setter("seed")


class TorchParams(CommonParams, shared.HasFeaturesCol):
    """Those of the stages that take a module."""

    featuresCol = param("featuresCol", "the features' column, or a list of columns", column_names)
    errorCol = param(
        "errorCol",
        "gets the reason for a row that fails in transform, whose outputs are then null",
        instance(str, "a column's name"),
    )

    getErrorCol, setErrorCol = accessors("errorCol")
    setFeaturesCol = setter("featuresCol")

    def __init__(self) -> None:
        super().__init__()
        # Spark's default seed is a string's hash, which differs between processes.
        self._setDefault(seed=0, maxEpochs=20, patience=3, learningRate=1e-3, batchSize=64)
        self._setDefault(hiddenLayers=[128, 64], validationFraction=0.1)


class ClassOutputParams(shared.HasProbabilityCol, shared.HasRawPredictionCol, shared.HasThresholds):
    """Those of every classifier and its model."""

    thresholds = param(
        "thresholds", "one for each class; the largest probability / threshold wins", _thresholds
    )

    getThresholds, setThresholds = accessors("thresholds")
    setProbabilityCol = setter("probabilityCol")
    setRawPredictionCol = setter("rawPredictionCol")


class ClassParams(ClassOutputParams):
    """Those of a classifier that takes a module, and of its model."""

    moduleOutput = param(
        "moduleOutput",
        "logits, probabilities or log_probabilities; unset follows the module's last operation",
        one_of("logits", "probabilities", "log_probabilities"),
    )

    getModuleOutput, setModuleOutput = accessors("moduleOutput")


class RegressionParams(CheckedParams):
    """Those of a regressor and its model."""

    link = param(
        "link",
        "the scale of the module's output: identity, log or logit; unset follows the loss",
        one_of("identity", "log", "logit"),
    )

    getLink, setLink = accessors("link")


class TrainerParams(CheckedParams):
    """Those that only a fit needs."""

    stopping = param(
        "stopping",
        "the score and the conditions",
        instance(EarlyStoppingConfig, "an st.EarlyStoppingConfig"),
    )
    strategy = param(
        "strategy", "how updates are combined", instance(UpdatesStrategy, "an st.UpdatesStrategy")
    )
    cluster = param("cluster", "engine, device and time-outs", instance(Cluster, "an st.Cluster"))
    listeners = param("listeners", "driver and worker listeners", instance(list | tuple, "a list"))
    checkpointDir = param(
        "checkpointDir",
        "where each distinct fit keeps its checkpoints, in a directory of its own",
        instance(str | PathLike, "a path or a URI"),
    )
    progress = param(
        "progress", "True for a bar, False for nothing", instance(bool, "True or False")
    )

    getStopping, setStopping = accessors("stopping")
    getStrategy, setStrategy = accessors("strategy")
    getCluster, setCluster = accessors("cluster")
    getListeners, setListeners = accessors("listeners")
    getCheckpointDir, setCheckpointDir = accessors("checkpointDir")
    getProgress, setProgress = accessors("progress")


class ModuleParams(CheckedParams):
    """What to train, and how."""

    module = param("module", "an nn.Module, or a function that builds one", _module)
    config = param("config", "an st.TrainingConfig, or a dict of some of its fields", _config)

    getModule, setModule = accessors("module")
    getConfig, setConfig = accessors("config")


PICKLED_PARAMS = ("module", "config", "stopping", "strategy", "cluster", "listeners")
OBJECT_PARAMS = (*PICKLED_PARAMS, "initialModel")
