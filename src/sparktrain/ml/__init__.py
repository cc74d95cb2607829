"""PyTorch models as pyspark.ml stages."""

from sparktrain.ml.estimators import TorchClassifier, TorchRegressor
from sparktrain.ml.models import TorchClassificationModel, TorchRegressionModel

__all__ = ["TorchClassificationModel", "TorchClassifier", "TorchRegressionModel", "TorchRegressor"]
