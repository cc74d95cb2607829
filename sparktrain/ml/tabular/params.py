"""The tabular stages' Params."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from sparktrain.core import checks
from sparktrain.ml.params import (
    ClassOutputParams,
    CommonParams,
    accessors,
    column_names,
    fraction,
    instance,
    integer,
    one_of,
    param,
    rate,
)
from sparktrain.model.metrics.names import check_name
from sparktrain.tabular.columns.formats import DATE_ORDERS, DECIMAL_MARKS
from sparktrain.tabular.learning.objectives import REGRESSION
from sparktrain.tabular.metrics import THRESHOLD_METRICS


def _names(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple) and not value:
        return []
    names = column_names(name, value)
    return [names] if isinstance(names, str) else names


def _score(name: str, value: Any) -> str:
    checks.require(isinstance(value, str), name, value, "a metric's name, such as 'auc'")
    check_name(name, value)
    return value


def _listed(value: Any) -> list[Any]:
    """With Python's numbers for NumPy's."""
    items: Iterable[Any] = value if isinstance(value, list | tuple | np.ndarray) else ()
    return [item.item() if isinstance(item, np.generic) else item for item in items]


def _classes(name: str, value: Any) -> list[Any]:
    values = _listed(value)
    is_plain = any(all(isinstance(v, kind) for v in values) for kind in (str, int | float))
    usable = is_plain and len(set(values)) == len(values) > 1
    checks.require(usable, name, value, "a list of the label's values, each once")
    return values


def _class_weights(name: str, value: Any) -> str | list[float]:
    if isinstance(value, str) and value == "balanced":
        return value
    weights = _listed(value)
    usable = len(weights) > 1 and all(checks.is_finite(w) and w > 0 for w in weights)
    checks.require(usable, name, value, "'balanced', or a number above 0 for each class")
    return [float(weight) for weight in weights]


def _words(name: str, value: Any) -> list[str]:
    words = _listed(value)
    is_list = isinstance(value, list | tuple | np.ndarray)
    usable = is_list and all(isinstance(word, str) or checks.is_finite(word) for word in words)
    checks.require(usable, name, value, "a list of texts or numbers, such as ['-', -999]")
    return list(map(str, words))


def _directions(name: str, value: Any) -> dict[str, int]:
    pairs = value.items() if isinstance(value, Mapping) else [(None, None)]
    usable = all(isinstance(column, str) and sign in (1, -1) for column, sign in pairs)
    checks.require(usable, name, value, "a dict of 1 or -1 by column, such as {'income': -1}")
    return {column: int(sign) for column, sign in sorted(value.items())}


def _levels(name: str, value: Any) -> list[float]:
    levels = _listed(value)
    usable = levels and all(map(checks.is_finite, levels))
    checks.require(usable, name, value, "a list of shares, such as [0.1, 0.5, 0.9]")
    return list(map(float, levels))


_column = instance(str, "a column's name")


class TabularParams(CommonParams):
    """Those that JSON can hold, which a model takes over from its estimator."""

    featuresCols = param("featuresCols", "the columns to learn from; unset is all others", _names)
    categoricalCols = param("categoricalCols", "categories, whatever they look like", _names)
    ignoredCols = param("ignoredCols", "ids, and what is unknown when you predict", _names)
    textCols = param("textCols", "free text, which is read word by word", _names)
    missingValues = param("missingValues", "cells that are missing in every column", _words)
    decimalMark = param("decimalMark", "point or comma, for text", one_of(*DECIMAL_MARKS))
    dateOrder = param("dateOrder", "dmy, mdy or ymd, for text", one_of(*DATE_ORDERS))
    monotoneConstraints = param(
        "monotoneConstraints", "by column, 1 if the prediction may only rise, or -1", _directions
    )
    handleInvalid = param(
        "handleInvalid",
        "error refuses a bad cell; keep reads it as missing",
        one_of("error", "keep"),
    )
    maxCategories = param("maxCategories", "most embeddings for one column", integer(1))
    embeddingSize = param("embeddingSize", "the numbers that stand for one cell", integer(1))
    ensembleSize = param("ensembleSize", "MLPs that share their weights", integer(1))
    dropout = param("dropout", "share of hidden units dropped in training", fraction)
    weightDecay = param("weightDecay", "AdamW's weight decay", rate)
    score = param("score", "the metric that chooses the best epoch", _score)
    refit = param(
        "refit",
        "train again on all rows, for as long as was best; the metrics stay the first fit's",
        instance(bool, "True or False"),
    )
    contributionCol = param(
        "contributionCol", "gets a map of each column's share of the raw prediction", _column
    )
    driftCheckRows = param(
        "driftCheckRows", "rows that transform compares with training; 0 for none", integer(0)
    )

    getFeaturesCols, setFeaturesCols = accessors("featuresCols")
    getCategoricalCols, setCategoricalCols = accessors("categoricalCols")
    getIgnoredCols, setIgnoredCols = accessors("ignoredCols")
    getTextCols, setTextCols = accessors("textCols")
    getMissingValues, setMissingValues = accessors("missingValues")
    getDecimalMark, setDecimalMark = accessors("decimalMark")
    getDateOrder, setDateOrder = accessors("dateOrder")
    getMonotoneConstraints, setMonotoneConstraints = accessors("monotoneConstraints")
    getHandleInvalid, setHandleInvalid = accessors("handleInvalid")
    getMaxCategories, setMaxCategories = accessors("maxCategories")
    getEmbeddingSize, setEmbeddingSize = accessors("embeddingSize")
    getEnsembleSize, setEnsembleSize = accessors("ensembleSize")
    getDropout, setDropout = accessors("dropout")
    getWeightDecay, setWeightDecay = accessors("weightDecay")
    getScore, setScore = accessors("score")
    getRefit, setRefit = accessors("refit")
    getContributionCol, setContributionCol = accessors("contributionCol")
    getDriftCheckRows, setDriftCheckRows = accessors("driftCheckRows")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(seed=0, refit=False, handleInvalid="error", driftCheckRows=1000)
        self._setDefault(hiddenLayers=[128, 128], embeddingSize=8)
        self._setDefault(learningRate=0.02)

    @property
    def _is_lenient(self) -> bool:
        return self.getHandleInvalid() == "keep"

    def _if_any(self, name: str) -> Any:
        """The value of a Param that only some of the stages have."""
        return self._value(name) if self.hasParam(name) else None


class TabularClassParams(TabularParams, ClassOutputParams):
    """Those of a classifier and its model."""

    classOrder = param("classOrder", "the label's values, in order", _classes)
    classWeights = param("classWeights", "balanced, or a weight for each class", _class_weights)
    thresholdMetric = param(
        "thresholdMetric",
        "f1 or balanced_accuracy: choose the thresholds of two classes on the validation rows",
        one_of(*THRESHOLD_METRICS),
    )

    getClassOrder, setClassOrder = accessors("classOrder")
    getClassWeights, setClassWeights = accessors("classWeights")
    getThresholdMetric, setThresholdMetric = accessors("thresholdMetric")


class TabularRegressionParams(TabularParams):
    """Those of a regressor and its model."""

    labelCol = param("labelCol", "the column to predict, or a list of columns", column_names)
    objective = param("objective", f"the loss: {', '.join(REGRESSION)}", one_of(*REGRESSION))
    exposureCol = param("exposureCol", "what a count or a cost is proportional to", _column)
    tweediePower = param("tweediePower", "between 1, which is Poisson, and 2, or gamma", rate)
    huberDelta = param("huberDelta", "the error from which Huber's loss is linear", rate)
    quantiles = param("quantiles", "the shares that the quantile objective predicts", _levels)
    quantilesCol = param("quantilesCol", "the column for those predictions", _column)

    getObjective, setObjective = accessors("objective")
    getExposureCol, setExposureCol = accessors("exposureCol")
    getTweediePower, setTweediePower = accessors("tweediePower")
    getHuberDelta, setHuberDelta = accessors("huberDelta")
    getQuantiles, setQuantiles = accessors("quantiles")
    getQuantilesCol, setQuantilesCol = accessors("quantilesCol")

    def __init__(self) -> None:
        super().__init__()
        self._setDefault(objective="squared_error", tweediePower=1.5, quantilesCol="quantiles")


class TabularRankingParams(TabularParams):
    """Those of a ranker and its model."""

    groupCol = param("groupCol", "names the rows that are ranked together, as a query", _column)

    getGroupCol, setGroupCol = accessors("groupCol")
