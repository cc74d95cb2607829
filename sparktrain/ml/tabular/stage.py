"""What the Params of a tabular estimator ask for."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pyspark.sql import DataFrame

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.log import log
from sparktrain.ml import settings
from sparktrain.ml.params import accessors, instance, param
from sparktrain.ml.stages import TrainingStage
from sparktrain.ml.stored.persistence import Contents
from sparktrain.ml.tabular import preparing
from sparktrain.ml.tabular.models import TabularModel, schema_of
from sparktrain.ml.tabular.params import TabularParams
from sparktrain.ml.tabular.preparing import PreparedTable
from sparktrain.spark import session
from sparktrain.spark.rows.columns import Columns
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import Role
from sparktrain.tabular.holdout import Holdout
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.passes import Sides

# By Param, the field of `Settings`.
SETTINGS = {
    "batchSize": "batch_size",
    "classWeights": "class_weights",
    "dropout": "dropout",
    "embeddingSize": "embedding_size",
    "ensembleSize": "members",
    "hiddenLayers": "hidden_layers",
    "huberDelta": "huber_delta",
    "learningRate": "learning_rate",
    "maxEpochs": "max_epochs",
    "monotoneConstraints": "monotone",
    "patience": "patience",
    "quantiles": "quantiles",
    "score": "score",
    "seed": "seed",
    "tweediePower": "tweedie_power",
    "weightDecay": "weight_decay",
}
# Columns that these Params name are no features, unless `featuresCols` names them too.
_SPECIAL = ("labelCol", "weightCol", "validationIndicatorCol", "exposureCol", "groupCol")
# These Params decide which rows a fit trains on.
_DRAW = ("refit", "seed", "validationFraction", "validationIndicatorCol")


class TabularStage(TrainingStage, TabularParams):
    """Reads the Params as a request for the table, and as the network's settings."""

    _model_type: ClassVar[type[TabularModel]]

    initialModel = param(
        "initialModel",
        "a fitted model whose weights this fit starts from",
        instance(TabularModel, "the fitted model of a tabular stage"),
    )
    getInitialModel, setInitialModel = accessors("initialModel")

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

    def _check_unseen(self, holdout: Holdout) -> None:
        """A table may share rows with the earlier one, so only the same draw is safe."""
        earlier = self.getInitialModel()
        if earlier is None or not holdout.is_drawn or holdout.time:
            return
        safe = _draw_of(self) | {"refit": False}
        theirs = _draw_of(earlier)
        causes = [f"has {name}={theirs[name]!r}" for name in _DRAW if theirs[name] != safe[name]]
        if not schema_of(earlier).rows:  # Only format 1 has no count.
            causes.append("is of sparktrain 0.2, which drew other rows")
        if causes:
            raise ConfigError(
                f"initialModel {causes[0]}, so it may have trained on the rows that this fit would "
                "draw to validate. Name rows that it has not seen, with validationIndicatorCol "
                "(--split-by-time), or start from a model of this seed and fraction, without refit."
            )

    def _prepared(self, dataset: DataFrame, sides: Sides) -> PreparedTable:
        return preparing.prepare(dataset, sides, settings.cluster(self))

    def _contents(self) -> Contents:
        contents = super()._contents()
        if self._earlier():
            model = self.getInitialModel()
            contents.files = model._files()
            contents.facts = model._held.facts | {"draw": _draw_of(model)}
        return contents

    def _adopt(self, contents: Contents) -> None:
        super()._adopt(contents)
        if contents.files:
            model = self._model_type().setParams(**contents.facts.get("draw", _draw_of(self)))
            model._adopt(Contents(facts=contents.facts, files=contents.files))
            self.setInitialModel(model)


def _draw_of(stage: TabularParams) -> dict[str, Any]:
    values = {name: stage._value(name) for name in _DRAW}
    return {name: None if value == "" else value for name, value in values.items()}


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
