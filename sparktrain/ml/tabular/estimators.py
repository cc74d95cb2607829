"""Stages that learn from a table's raw columns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pyspark.ml import Estimator
from pyspark.sql import DataFrame

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.log import log
from sparktrain.driver.listeners.progress_bar import default_listener, showing_wait
from sparktrain.ml import outputs, settings
from sparktrain.ml.params import accessors, instance, param
from sparktrain.ml.stages import TrainingStage
from sparktrain.ml.stored.persistence import Contents
from sparktrain.ml.tabular import preparing
from sparktrain.ml.tabular.fitting import SETTINGS, Training
from sparktrain.ml.tabular.models import (
    TabularClassificationModel,
    TabularModel,
    TabularRankingModel,
    TabularRegressionModel,
    schema_of,
)
from sparktrain.ml.tabular.params import (
    TabularClassParams,
    TabularParams,
    TabularRankingParams,
    TabularRegressionParams,
)
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.ml.tabular.refitting import refit_if_asked
from sparktrain.ml.tabular.searching import TableTrials, check_searchable
from sparktrain.spark import session
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import Columns, check_frame
from sparktrain.spark.warm_up import starting_python_workers
from sparktrain.tabular import contributions
from sparktrain.tabular.columns.schema import Role
from sparktrain.tabular.columns.survey import Request
from sparktrain.tabular.holdout import Holdout
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.passes import Sides
from sparktrain.tuning.stages import TunableStage

# Columns that these Params name are no features, unless `featuresCols` names them too.
_SPECIAL = ("labelCol", "weightCol", "validationIndicatorCol", "exposureCol", "groupCol")


class TabularEstimator(TrainingStage, TabularParams, TunableStage):
    """`fit` is `prepare` and then a `Training`, so that a search can prepare a table once."""

    _model_type: ClassVar[type[TabularModel]]

    initialModel = param(
        "initialModel",
        "a fitted model whose weights this fit starts from",
        instance(TabularModel, "the fitted model of a tabular stage"),
    )
    getInitialModel, setInitialModel = accessors("initialModel")

    @keeping_interrupts()
    def _fit(self, dataset: DataFrame) -> Any:
        table = prepare(self, dataset)
        return refit_if_asked(self, table, Training(self, table).fit())

    def _trials(self, df: DataFrame) -> TableTrials:
        check_searchable(self)
        return TableTrials(self, prepare(self, df))

    def _settings(self) -> Settings:
        names = (name for name in SETTINGS if self.hasParam(name) and self.isSet(name))
        chosen = {SETTINGS[name]: self._value(name) for name in names}
        return Settings(**chosen, objective=self._objective())

    def _objective(self) -> str:
        raise NotImplementedError

    def _earlier(self) -> TabularNetwork | None:
        if (model := self.getInitialModel()) is None:
            return None
        wanted = f"a {self._model_type.__name__}"
        checks.require(isinstance(model, self._model_type), "initialModel", model, wanted)
        return model._network

    def _sides(self, dataset: DataFrame) -> tuple[Sides, dict[str, Role]]:
        """With the roles of the columns that Spark cannot send to Python."""
        columns = Columns(dataset)

        def named(name: str) -> list[str]:
            value = self._if_any(name)
            return columns.spelled([value] if isinstance(value, str) and value else value or [])

        earlier = self._earlier()
        ignored = set(named("ignoredCols"))
        required = [name for name in named("featuresCols") if name not in ignored]
        labels = named("labelCol")
        if both := set(labels) & set(required):
            raise ConfigError(f"featuresCols has the label {min(both)!r}. Remove it.")
        left_out = ignored | {column for name in _SPECIAL for column in named(name)}
        names = [name for name in dataset.columns if name not in left_out]
        names = list(dict.fromkeys(required if self.getFeaturesCols() else names))
        if earlier is not None:
            names = self._of_earlier(columns, names)
        unsendable = _unsendable(columns, set(names) - set(required))
        single = ("weightCol", "groupCol", "exposureCol")
        weight, group, exposure = (next(iter(named(name)), None) for name in single)
        request = Request(
            names=[name for name in names if name not in unsendable],
            labels=labels,
            has_classes=self.hasParam("classOrder"),
            categorical=named("categoricalCols"),
            text=named("textCols"),
            required=required,
            left_out=sorted(left_out),
            classes=self._if_any("classOrder"),
            exposure=exposure,
            missing_values=self.getMissingValues() or (),
            formats=list(filter(None, [self.getDecimalMark(), self.getDateOrder()])),
            most_categories=self.getMaxCategories(),
            lenient=self._is_lenient,
            zone=session.time_zone(dataset.sparkSession),
            earlier=schema_of(self.getInitialModel()) if earlier else None,
        )
        for feature in request.earlier.features if request.earlier else ():
            if request.leaves_out([feature.column, *feature.path]):
                raise _needed_by_earlier([feature.name])
        holdout = Holdout(self.getValidationFraction(), seed=self.getSeed(), group=group)
        if flag := self._validation_column():
            holdout = Holdout(seed=self.getSeed(), flag=flag)
        return Sides(request, holdout, weight, group), unsendable

    def _of_earlier(self, columns: Columns, names: Sequence[str]) -> list[str]:
        model = self.getInitialModel()
        needed = columns.spelled(model.inputCols)
        if lacking := set(needed) - set(names):
            raise _needed_by_earlier(sorted(lacking))
        known = set(map(str.lower, model.roles))
        if new := [name for name in names if name.lower() not in known]:
            log.warning("initialModel lacks these columns, so they are not used: %s", new)
        return needed

    def _prepared(self, dataset: DataFrame, sides: Sides) -> PreparedTable:
        return preparing.prepare(dataset, sides, settings.cluster(self))

    def _contents(self) -> Contents:
        contents = super()._contents()
        if self._earlier():
            model = self.getInitialModel()
            contents.files = model._files()
            contents.facts = model._held.facts
        return contents

    def _adopt(self, contents: Contents) -> None:
        super()._adopt(contents)
        if contents.files:
            model = self._model_type()
            model._adopt(Contents(facts=contents.facts, files=contents.files))
            self.setInitialModel(model)


def sides_of(stage: TabularEstimator, dataset: DataFrame) -> tuple[Sides, dict[str, Role]]:
    """How the stage would read and split this table, and what it must ignore. Runs no Spark job."""
    return stage._sides(dataset)


def prepare(
    stage: TabularEstimator, dataset: DataFrame, sides: Sides | None = None
) -> PreparedTable:
    """Split and survey the table, by the stage's Params or by changed `sides`."""
    check_frame("dataset", dataset)
    stage._settings()  # Refuses what cannot go together, before any job.
    sides, unsendable = (sides, {}) if sides else stage._sides(dataset)
    for name, role in unsendable.items():
        log.warning("column %r is ignored: %s", name, role.reason)
    with (
        starting_python_workers(dataset.sparkSession, settings.cluster(stage).workers),
        showing_wait("surveying the columns", [default_listener(stage.getProgress())]),
    ):
        table = stage._prepared(dataset, sides)
    if stage.getContributionCol():
        contributions.keys(table.schema)  # Refuses before training what transform would.
    return replace(table, roles=table.roles | unsendable)


def _needed_by_earlier(names: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"initialModel reads {checks.some_of(names)}, which this fit leaves out. Use the same "
        "columns, or leave initialModel unset."
    )


def _unsendable(columns: Columns, names: set[str]) -> dict[str, Role]:
    found = {}
    for name in sorted(names):
        try:
            columns.type_of(name)
        except DataError:
            columns.position(name)  # Refuses a name that two columns have.
            kind = columns.spark_type(name).simpleString()
            found[name] = Role("ignored", f"{kind} is not supported")
    return found


class TabularClassifier(
    TabularEstimator, TabularClassParams, Estimator[TabularClassificationModel]
):
    """Learns a column of text, booleans or numbers as classes, from the table's other columns.

    Keywords are Params, which `explainParams()` lists. Text, numbers, dates, vectors and nulls
    need no stage before it.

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
        table = table.with_sorted_classes() if has_list and not has_order else table
        first, second, *_ = table.schema.label.classes
        if self.getMonotoneConstraints() and isinstance(second, str) and not has_order:
            message = "the monotone constraints are on the probability of %r, and not of %r."
            log.warning(f"{message} To choose, set classOrder.", second, first)
        return table


class TabularRegressor(
    TabularEstimator, TabularRegressionParams, Estimator[TabularRegressionModel]
):
    """Learns one or more columns of numbers, in any unit, from the table's other columns.

    Keywords are Params, which `explainParams()` lists. Text, numbers, dates, vectors and nulls
    need no stage before it. The `objective` chooses between a mean, a rate and quantiles.
    """

    _model_type = TabularRegressionModel

    def _objective(self) -> str:
        return self.getObjective()


class TabularRanker(TabularEstimator, TabularRankingParams, Estimator[TabularRankingModel]):
    """Learns to order the rows of each group, as a query's results, by a relevance of 0 or more.

    Keywords are Params, which `explainParams()` lists. Validation holds out whole groups.
    """

    _model_type = TabularRankingModel

    def _objective(self) -> str:
        if not self._chosen("groupCol"):
            raise ConfigError("TabularRanker needs groupCol: the column that names a row's group.")
        return "ranking"
