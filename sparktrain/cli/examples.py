"""The training job's table, by its options: the stage that reads it, and its three sets of rows."""

from argparse import Namespace
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession

from sparktrain.cli import task
from sparktrain.cli.reading import InputTable, print_formats
from sparktrain.cli.totals import without_totals
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.ml.table import stages
from sparktrain.ml.tabular import preparing
from sparktrain.ml.tabular.estimators import (
    TabularClassifier,
    TabularEstimator,
    TabularRanker,
    TabularRegressor,
    prepare,
    sides_of,
)
from sparktrain.ml.tabular.models import (
    TabularClassificationModel,
    TabularModel,
    TabularRegressionModel,
)
from sparktrain.spark.rows.raw import RawRows
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.formats import DECIMAL_MARKS
from sparktrain.tabular.columns.schema import Feature, Label, Role, TableSchema
from sparktrain.tabular.holdout import TEST, TRAINING, UNLABELLED, VALIDATION, Holdout
from sparktrain.tabular.passes import Sides

_TASKS: dict[type, str] = {
    TabularClassificationModel: task.CLASSIFICATION,
    TabularRegressionModel: task.REGRESSION,
}
_EVERY_ROW = Holdout(validation=0)


class Examples:
    """Surveys the table twice, so that the split follows the values and not how they are written.

    Attributes:
        roles: Of every column, and of the fields that the model reads.
        counts: The rows of each set.
        test: The test rows as the network takes them, if there are any.
    """

    def __init__(
        self, spark: SparkSession, options: Namespace, earlier: TabularModel | None
    ) -> None:
        self._options = options
        self._input = table = InputTable(spark, options, options.label)
        self.labels = self._named("label")
        self._others = self._unused(earlier)
        frame = without_totals(table.frame) if table.is_csv else table.frame
        chosen = task.chosen_task(options) or _TASKS.get(type(earlier))
        if set(self.labels) & set(self._named("categorical")):
            chosen = chosen or task.CLASSIFICATION
        frame, self.task = task.with_task(frame, self.labels[0], chosen, options.missing_values)
        self.stage = self._stage(frame, earlier)
        sides = self._sides(frame)
        self.table = prepare(self.stage, frame, sides)
        unused = Role("ignored", "not in the model of --warm-start")
        self.roles = dict.fromkeys(frame.columns, unused) | self._others | self.table.roles
        self.roles |= dict.fromkeys(self.labels, Role("label", self.task))
        print_formats(self.table.schema)
        counts = self.table.counts
        sets = {"training": TRAINING, "validation": VALIDATION, "test": TEST}
        self.counts = {name: counts[side] for name, side in sets.items()}
        self.test = self.table.test_frame if counts[TEST] else None
        if options.test_input:
            self.test, self.counts["test"] = self._test_rows(self.table.schema)
        self.counts["without a label"] = counts[UNLABELLED]

    def _named(self, option: str) -> list[str]:
        value = getattr(self._options, option) or []
        flag = f"--{option.replace('_', '-')}"
        return self._input.spelled([value] if isinstance(value, str) else value, flag)

    def _one(self, option: str) -> str | None:
        return next(iter(self._named(option)), None)

    def _unused(self, earlier: TabularModel | None) -> dict[str, Role]:
        """The columns that the options keep from being features."""
        unnamed = set(self._input.unnamed) - {*self._named("categorical"), *self._named("text")}
        roles = dict.fromkeys(unnamed, Role("ignored", "no name in the header"))
        roles |= dict.fromkeys(
            self._named("split_by_group"), Role("ignored", "by --split-by-group")
        )
        roles |= dict.fromkeys(self._named("ignore"), Role("ignored", "by --ignore"))
        for option in ("weight", "exposure", "group"):
            if (name := self._one(option)) in self.labels:
                raise ConfigError(f"--{option} and --label are both {name!r}. Choose another.")
            roles |= {name: Role(option)} if name else {}
        inputs = self._input.spelled(earlier.inputCols, "--warm-start needs it") if earlier else []
        if left_out := [name for name in inputs if name in roles]:
            raise ConfigError(f"--warm-start needs the column {left_out[0]!r}, which is left out.")
        if not set(self._input.frame.columns) - {*roles, *self.labels}:
            raise DataError("no column is left to learn from. Check --ignore, and the separator.")
        return roles

    def _stage(self, frame: DataFrame, earlier: TabularModel | None) -> TabularEstimator:
        options = self._options
        stage: TabularEstimator = TabularRanker(groupCol=self._one("group"))
        if self.task == task.CLASSIFICATION:
            stage = TabularClassifier(
                classOrder=task.as_classes(options.class_order, frame, self.labels[0]),
                classWeights="balanced" if options.balance_classes else None,
                thresholdMetric=options.threshold_metric,
                probabilityCol=stages.PROBABILITY,
                rawPredictionCol="",
            )
        elif self.task == task.REGRESSION:
            kept = earlier if isinstance(earlier, TabularRegressionModel) else None
            stage = TabularRegressor(
                **task.objective_params(options, kept), exposureCol=self._one("exposure")
            )
        directions = dict.fromkeys(self._named("increasing"), 1)
        if both := directions.keys() & self._named("decreasing"):
            raise ConfigError(f"--increasing and --decreasing both name {min(both)!r}. Choose one.")
        return stage.setParams(
            labelCol=self.labels if len(self.labels) > 1 else self.labels[0],
            ignoredCols=[name for name, role in self._others.items() if role.kind == "ignored"],
            categoricalCols=[n for n in self._named("categorical") if n not in self.labels],
            textCols=self._named("text"),
            missingValues=options.missing_values,
            decimalMark=options.decimal_mark,
            dateOrder=self._input.date_order,
            monotoneConstraints=directions | dict.fromkeys(self._named("decreasing"), -1) or None,
            weightCol=self._one("weight"),
            predictionCol=stages.PREDICTION,
            initialModel=earlier,
            refit=options.refit,
            score=options.score,
            maxEpochs=options.max_epochs,
            patience=options.patience,
            learningRate=options.learning_rate,
            batchSize=options.batch_size,
            hiddenLayers=options.hidden_layers,
            numWorkers=options.workers,
            seed=options.seed,
        )

    def _sides(self, frame: DataFrame) -> Sides:
        options = self._options
        sides, unsendable = sides_of(self.stage, frame)
        overview = self._input.surveyed(frame, sides.request)
        if not overview.rows:
            raise preparing.no_label(sides)
        schema, roles = overview.finish()
        ignored = {name: role for name, role in roles.items() if role.kind == "ignored"}
        self._others |= ignored | unsendable
        request = replace(sides.request, names=[n for n in sides.request.names if n not in ignored])
        time = self._one("split_by_time")
        group = self._one("split_by_group") or (None if time else sides.group)
        fractions = (options.validation_fraction, options.test_fraction)
        return replace(
            self._with_weights(sides, frame, schema),
            request=request,
            holdout=Holdout(*fractions, options.seed, time=time, group=group),
            as_read=Encoder(schema),
            time=self._time(frame, sides, time, schema) if time else None,
        )

    def _with_weights(self, sides: Sides, frame: DataFrame, schema: TableSchema) -> Sides:
        """The other columns' decimal mark settles what the weights leave open."""
        if sides.weight is None:
            return sides
        marks = {*(f.format for f in schema.features), schema.label.format} & set(DECIMAL_MARKS)
        form = marks.pop() if len(marks) == 1 else "whole"
        plain = TableSchema([Feature(sides.weight, "number", format=form)], [Label()])
        (weight,) = self._input.reformatted(plain, frame).features
        return replace(sides, weight_format=(weight.format, weight.unit))

    def _time(self, frame: DataFrame, sides: Sides, name: str, schema: TableSchema) -> Encoder:
        if name not in (feature.name for feature in schema.scalars):
            alone = replace(sides.request, names=[name], categorical=(), text=(), earlier=None)
            schema, _ = self._input.surveyed(frame, alone).finish()
        if not (features := [feature for feature in schema.scalars if feature.name == name]):
            raise DataError(f"--split-by-time {name!r} must hold dates or numbers. Choose another.")
        return Encoder(replace(schema, features=features))

    def test_rows_for(self, schema: TableSchema) -> DataFrame | None:
        """As `test`, for a model whose schema may be a refit's."""
        if self.test is None or schema is self.table.schema:
            return self.test
        if self._options.test_input:
            return self._test_rows(schema)[0]
        return replace(self.table, schema=schema).test_frame

    def _test_rows(self, schema: TableSchema) -> tuple[DataFrame, int]:
        """They are encoded once now, so that a bad cell or a new class shows before training."""
        options, spark = self._options, self.table.raw.spark
        test = InputTable(spark, options, self.labels, options.test_input)
        request = replace(self.table.sides.request, names=schema.columns)
        sides = Sides(request, _EVERY_ROW, self.table.sides.weight, self.table.sides.group)
        test.spelled(sides.columns, "--input has it")
        frame = without_totals(test.frame) if test.is_csv else test.frame
        schema = test.reformatted(schema, frame, self.labels)
        raw = RawRows(frame, sides.columns, None)
        rows = preparing.examples(raw, self._with_weights(sides, frame, schema), schema, [TRAINING])
        if not (count := rows.count()):
            raise DataError(f"--test-input {options.test_input} has no row with a label.")
        return rows, count
