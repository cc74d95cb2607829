"""Stages that learn from a table's raw columns."""

from dataclasses import replace
from time import perf_counter
from typing import Any

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.driver.listeners.progress_bar import default_listener, showing_wait
from sparktrain.ml import outputs, settings
from sparktrain.ml.tabular.fitting import Training
from sparktrain.ml.tabular.models import (
    TabularClassificationModel,
    TabularRankingModel,
    TabularRegressionModel,
)
from sparktrain.ml.tabular.params import (
    TabularClassParams,
    TabularRankingParams,
    TabularRegressionParams,
)
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.ml.tabular.refitting import refit_if_asked
from sparktrain.ml.tabular.searching import TableTrials, check_searchable
from sparktrain.ml.tabular.stage import TabularStage
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import check_frame
from sparktrain.spark.warm_up import starting_python_workers
from sparktrain.tabular import contributions
from sparktrain.tabular.columns.schema import Role
from sparktrain.tabular.passes import Sides
from sparktrain.tuning.stages import TunableStage


class TabularEstimator(TabularStage, TunableStage):
    """`fit` is `prepare` and then a `Training`, so that a search can prepare a table once."""

    @keeping_interrupts()
    def _fit(self, dataset: DataFrame) -> Any:
        table = prepare(self, dataset)
        return refit_if_asked(self, table, Training(self, table).fit())

    def _trials(self, df: DataFrame) -> TableTrials:
        check_searchable(self)
        return TableTrials(self, prepare(self, df))


def sides_of(stage: TabularEstimator, dataset: DataFrame) -> tuple[Sides, dict[str, Role]]:
    """How the stage would read and split this table, and what it must ignore. Runs no Spark job."""
    return stage._sides(dataset)


def prepare(
    stage: TabularEstimator, dataset: DataFrame, sides: Sides | None = None
) -> PreparedTable:
    """Split and survey the table, by the stage's Params or by changed `sides`."""
    began = perf_counter()
    check_frame("dataset", dataset)
    stage._settings()  # Refuses what cannot go together, before any job.
    sides, unsendable = (sides, {}) if sides else stage._sides(dataset)
    stage._check_unseen(sides.holdout)
    for name, role in unsendable.items():
        log.warning("column %r is ignored: %s", name, role.reason)
    with (
        starting_python_workers(dataset.sparkSession, settings.cluster(stage).workers),
        showing_wait("surveying the columns", [default_listener(stage.getProgress())]),
    ):
        table = stage._prepared(dataset, sides)
    if stage.getContributionCol():
        contributions.keys(table.schema)  # Refuses before training what transform would.
    return replace(table, roles=table.roles | unsendable, seconds=perf_counter() - began)


class TabularClassifier(
    TabularEstimator, TabularClassParams, Estimator[TabularClassificationModel]
):
    """Learns a column of text, booleans or numbers as classes, from the table's other columns.

    Keywords are Params, which `explainParams()` lists. Text, numbers, dates, vectors and nulls
    need no stage before it. Bins and categories come from the training rows, or from a sample if a
    column has very many values. A Param can name a struct's field, as "address.zip".

    Of two classes the second is the positive one, which the metrics' `positive_class` names. With
    another `score` than the loss, the probabilities are calibrated on the validation rows.

    Example:
        >>> from sparktrain.ml import TabularClassifier
        >>> df = spark.range(400).selectExpr("chr(97 + id % 9) AS plan", "id % 9 > 5 AS churned")
        >>> model = TabularClassifier(labelCol="churned", maxEpochs=2).fit(df)
        >>> model.transform(df).columns
        ['plan', 'churned', 'rawPrediction', 'probability', 'prediction']
    """

    _model_type = TabularClassificationModel

    def _objective(self) -> str:
        return "log_loss"

    def _prepared(self, dataset: DataFrame, sides: Sides) -> PreparedTable:
        metric = self.getThresholdMetric()
        if metric and self.getThresholds():
            raise ConfigError("thresholds and thresholdMetric are both set. Set one.")
        table = super()._prepared(dataset, sides)
        classes = table.schema.label.classes
        outputs.check_thresholds(self.getThresholds(), len(classes))
        if metric and (len(classes) > 2 or not table.validation):
            raise ConfigError(
                f"thresholdMetric needs two classes and validation rows, but there are "
                f"{len(classes)} and {table.validation_rows:,}. Leave it unset, or give thresholds."
            )
        # A list with an entry for each class is in the order that the user can know beforehand.
        has_list = self.getThresholds() or isinstance(self.getClassWeights(), list)
        has_order = self.getClassOrder() or self._earlier()
        is_open = len(classes) == 2 and isinstance(classes[0], str) and not has_order
        if self.getMonotoneConstraints() and is_open:
            raise ConfigError(
                "a monotone constraint is on the second class's probability, and the classes "
                f"{checks.some_of(classes)} have no order of their own. Set classOrder "
                "(--class-order), with that class second."
            )
        return table.with_sorted_classes() if has_list and not has_order else table


class TabularRegressor(
    TabularEstimator, TabularRegressionParams, Estimator[TabularRegressionModel]
):
    """Learns one or more columns of numbers, in any unit, from the table's other columns.

    Keywords are Params, which `explainParams()` lists. Text, numbers, dates, vectors and nulls
    need no stage before it. The `objective` chooses between a mean, a rate and quantiles, and the
    score and the metrics follow it.

    "absolute_error" predicts the median, and "huber" a value between that and the mean. "poisson"
    and "tweedie" take labels of 0 or more, and "gamma" those above 0; all three may have an
    exposure, which must be above 0. "quantile" fills `quantilesCol`, and `predictionCol` gets the
    one nearest 0.5. If no training label is negative, no quantile, median or Huber prediction is.
    """

    _model_type = TabularRegressionModel

    def _objective(self) -> str:
        return self.getObjective()


class TabularRanker(TabularEstimator, TabularRankingParams, Estimator[TabularRankingModel]):
    """Learns to order the rows of each group, as a query's results, by a relevance of 0 or more.

    Keywords are Params, which `explainParams()` lists. Validation holds out whole groups. The
    metrics are ndcg@10, map@10 and mrr.
    """

    _model_type = TabularRankingModel

    def _objective(self) -> str:
        if not self._chosen("groupCol"):
            raise ConfigError("TabularRanker needs groupCol: the column that names a row's group.")
        return "ranking"
