"""Train PyTorch models data-parallel on Apache Spark, with early stopping."""

from typing import TYPE_CHECKING

from sparktrain.core import lazy

if TYPE_CHECKING:
    from sparktrain.core.cluster import Cluster as Cluster
    from sparktrain.core.config import Input as Input
    from sparktrain.core.config import TrainingConfig as TrainingConfig
    from sparktrain.core.errors import ConfigError as ConfigError
    from sparktrain.core.errors import DataError as DataError
    from sparktrain.core.errors import SparkTrainError as SparkTrainError
    from sparktrain.core.errors import TrainingError as TrainingError
    from sparktrain.core.records import STOP as STOP
    from sparktrain.core.records import Progress as Progress
    from sparktrain.core.records import Reason as Reason
    from sparktrain.core.records import Run as Run
    from sparktrain.core.records import Score as Score
    from sparktrain.core.records import Update as Update
    from sparktrain.core.samplers import BalancedSampler as BalancedSampler
    from sparktrain.core.samplers import GroupSampler as GroupSampler
    from sparktrain.core.samplers import LengthSampler as LengthSampler
    from sparktrain.data.batch import Batch as Batch
    from sparktrain.data.split import Split as Split
    from sparktrain.driver.listeners.early_stopping import (
        EarlyStoppingListener as EarlyStoppingListener,
    )
    from sparktrain.driver.listeners.gradient_norms import (
        GradientNormListener as GradientNormListener,
    )
    from sparktrain.driver.listeners.gradient_norms import GradientNorms as GradientNorms
    from sparktrain.driver.listeners.score import ScoreListener as ScoreListener
    from sparktrain.driver.listeners.trackers import MLflowListener as MLflowListener
    from sparktrain.driver.listeners.trackers import TensorBoardListener as TensorBoardListener
    from sparktrain.driver.result import EarlyStoppingResult as EarlyStoppingResult
    from sparktrain.driver.stopping.conditions import InvalidLoss as InvalidLoss
    from sparktrain.driver.stopping.conditions import MaxEpochs as MaxEpochs
    from sparktrain.driver.stopping.conditions import MaxLoss as MaxLoss
    from sparktrain.driver.stopping.conditions import MaxRounds as MaxRounds
    from sparktrain.driver.stopping.conditions import MaxSteps as MaxSteps
    from sparktrain.driver.stopping.conditions import MaxTime as MaxTime
    from sparktrain.driver.stopping.conditions import Patience as Patience
    from sparktrain.driver.stopping.conditions import TargetScore as TargetScore
    from sparktrain.driver.stopping.config import EarlyStoppingConfig as EarlyStoppingConfig
    from sparktrain.model.hooks import Step as Step
    from sparktrain.model.hooks import TrainingListener as TrainingListener
    from sparktrain.model.loss.mean import Mean as Mean
    from sparktrain.model.retrieval import top_k as top_k
    from sparktrain.model.retrieval import top_k_metrics as top_k_metrics
    from sparktrain.model.vocabulary import Vocabulary as Vocabulary
    from sparktrain.spark.ids import encode_ids as encode_ids
    from sparktrain.spark.ids import vocabulary_of as vocabulary_of
    from sparktrain.spark.inference import evaluate as evaluate
    from sparktrain.spark.inference import load_best as load_best
    from sparktrain.spark.inference import predict as predict
    from sparktrain.spark.trainer import EarlyStoppingTrainer as EarlyStoppingTrainer
    from sparktrain.tabular.exported import ExportedModel as ExportedModel
    from sparktrain.tabular.exported import load_exported as load_exported
    from sparktrain.tabular.plot import plot_contributions as plot_contributions
    from sparktrain.tabular.plot import plot_importances as plot_importances
    from sparktrain.tuning.result import TuningResult as TuningResult
    from sparktrain.tuning.search import tune as tune
    from sparktrain.updates import reducers as reducers
    from sparktrain.updates.strategy import UpdatesStrategy as UpdatesStrategy
else:
    # A worker imports only what it runs, and `load_exported` needs no pyspark.
    __all__, __getattr__, __dir__ = lazy.public_names(
        __name__,
        {
            "core.cluster": "Cluster",
            "core.config": "Input TrainingConfig",
            "core.errors": "ConfigError DataError SparkTrainError TrainingError",
            "core.records": "STOP Progress Reason Run Score Update",
            "core.samplers": "BalancedSampler GroupSampler LengthSampler",
            "data.batch": "Batch",
            "data.split": "Split",
            "driver.listeners.early_stopping": "EarlyStoppingListener",
            "driver.listeners.gradient_norms": "GradientNormListener GradientNorms",
            "driver.listeners.score": "ScoreListener",
            "driver.listeners.trackers": "MLflowListener TensorBoardListener",
            "driver.result": "EarlyStoppingResult",
            "driver.stopping.conditions": "InvalidLoss MaxEpochs MaxLoss MaxRounds "
            "MaxSteps MaxTime Patience TargetScore",
            "driver.stopping.config": "EarlyStoppingConfig",
            "model.hooks": "Step TrainingListener",
            "model.loss.mean": "Mean",
            "model.retrieval": "top_k top_k_metrics",
            "model.vocabulary": "Vocabulary",
            "spark.ids": "encode_ids vocabulary_of",
            "spark.inference": "evaluate load_best predict",
            "spark.trainer": "EarlyStoppingTrainer",
            "tabular.exported": "ExportedModel load_exported",
            "tabular.plot": "plot_contributions plot_importances",
            "tuning.result": "TuningResult",
            "tuning.search": "tune",
            "updates": "reducers",
            "updates.strategy": "UpdatesStrategy",
        },
    )
