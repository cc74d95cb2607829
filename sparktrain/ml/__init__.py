"""PyTorch models as pyspark.ml stages."""

from typing import TYPE_CHECKING

from sparktrain.core import lazy

if TYPE_CHECKING:
    from sparktrain.ml.estimators import TorchClassifier as TorchClassifier
    from sparktrain.ml.estimators import TorchRegressor as TorchRegressor
    from sparktrain.ml.models import TorchClassificationModel as TorchClassificationModel
    from sparktrain.ml.models import TorchRegressionModel as TorchRegressionModel
    from sparktrain.ml.tabular.estimators import TabularClassifier as TabularClassifier
    from sparktrain.ml.tabular.estimators import TabularRanker as TabularRanker
    from sparktrain.ml.tabular.estimators import TabularRegressor as TabularRegressor
    from sparktrain.ml.tabular.models import (
        TabularClassificationModel as TabularClassificationModel,
    )
    from sparktrain.ml.tabular.models import TabularRankingModel as TabularRankingModel
    from sparktrain.ml.tabular.models import TabularRegressionModel as TabularRegressionModel
else:
    __all__, __getattr__, __dir__ = lazy.public_names(
        __name__,
        {
            "estimators": "TorchClassifier TorchRegressor",
            "models": "TorchClassificationModel TorchRegressionModel",
            "tabular.estimators": "TabularClassifier TabularRanker TabularRegressor",
            "tabular.models": "TabularClassificationModel TabularRankingModel "
            "TabularRegressionModel",
        },
    )
