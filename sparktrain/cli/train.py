"""From a table and a label to a saved pipeline, its metrics and its plot."""

from argparse import Namespace
from typing import Any

from pyspark.sql import SparkSession

from sparktrain.cli.examples import Examples
from sparktrain.cli.output import Output, load_pipeline
from sparktrain.cli.printing import print_table
from sparktrain.cli.task import chosen_task, warn_of_spellings
from sparktrain.core import checks, extras
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.ml.tabular.fitting import Training
from sparktrain.ml.tabular.models import (
    TabularClassificationModel,
    TabularModel,
    metrics_on,
    reading_as,
    schema_of,
)
from sparktrain.ml.tabular.refitting import refit_if_asked
from sparktrain.ml.tabular.searching import TableTrials
from sparktrain.tabular import onnx_model
from sparktrain.tabular.metrics import finite_or_none
from sparktrain.tabular.predictor import Predictor
from sparktrain.tuning.search import Search, run_trials


def train(spark: SparkSession, options: Namespace) -> None:
    _check(options)
    output = Output(spark, options)
    data = Examples(spark, options, _warm_start(spark, options.warm_start))
    stage, table = data.stage, data.table
    _announce(data)
    # Settings that do not suit the table are refused before an earlier run is lost.
    untrained = Training(stage, table).plan.network
    if options.onnx:
        onnx_model.of(Predictor(untrained))
    output.begin()
    more: dict[str, Any] = {}
    if options.trials:
        tuned = run_trials(Search(options.trials), TableTrials(stage, table))
        model, more["tuned"] = tuned.best_model, tuned.best_params
        shown = {n: f"{v:.3g}" if isinstance(v, float) else v for n, v in tuned.best_params.items()}
        print_table(f"Best of {len(tuned.study.trials)} trials", shown)
    else:
        stage.setParams(checkpointDir=output.checkpoints, listeners=[output])
        model = refit_if_asked(stage, table, Training(stage, table).fit())
    test_rows = data.test_rows_for(schema_of(model))
    test = {} if test_rows is None else metrics_on(model, test_rows)
    if isinstance(model, TabularClassificationModel) and len(model.classes) == 2:
        threshold = (model.getThresholds() or [0.5, 0.5])[1]
        more |= {"positive_class": model.classes[1], "threshold": threshold}
        print_table("Classes", {"positive": model.classes[1], "threshold": f"{threshold:.3g}"})
    validation = model.validationMetrics
    scores = {name: f"{value:.4f}" for name, value in (test or validation).items()}
    before = ", before the refit" if options.refit else ""
    print_table(f"Scores on the {'test rows' if test else f'validation rows{before}'}", scores)
    assert model.result is not None
    metrics = {
        "task": data.task,
        "label": stage.getLabelCol(),
        "classes": table.schema.label.classes,
        "test": finite_or_none(test),
        "validation": finite_or_none(validation),
        "validation_loss": validation["loss"],
        "best_epoch": model.result.best_epoch,
        "epochs": model.result.total_epochs,
        "stopped_by": str(model.result.condition),
        "rows": data.counts,
        "roles": {name: role.kind for name, role in data.roles.items()},
    }
    output.finish(model, metrics | more)


def _check(options: Namespace) -> None:
    chosen_task(options)
    if options.test_input:
        options.test_fraction = 0.0
    if options.test_fraction + options.validation_fraction >= 1:
        raise ConfigError("--test-fraction and --validation-fraction leave no training rows.")
    if options.trials and options.resume:
        raise ConfigError("--trials keeps no checkpoints, so it cannot --resume. Use --overwrite.")
    if options.trials:
        extras.require("optuna", "tune", "--trials")


def _warm_start(spark: SparkSession, path: str | None) -> TabularModel | None:
    if path is None:
        return None
    saved = load_pipeline(spark, path)
    if not isinstance(saved.first, TabularModel):
        raise ConfigError(
            f"--warm-start {path} is a model of sparktrain 0.1, which has another network. Train "
            "once without --warm-start."
        )
    return reading_as(saved.first, saved.schema)


def _announce(data: Examples) -> None:
    described = {n: f"{kind} ({why})" if why else kind for n, (kind, why) in data.roles.items()}
    print_table("Columns", described)
    print_table("Rows", {split: f"{count:,}" for split, count in data.counts.items()})
    schema = data.table.schema
    label = schema.label
    shares = zip(label.classes, label.shares, strict=True)
    if single := [value for value, share in shares if share * data.table.rows < 1.5]:
        log.warning(
            "classes with one training row or none (a typo, or a row of totals?): %s",
            checks.some_of(single),
        )
    warn_of_spellings(label.name, label.classes)
    for feature in schema.categories:
        warn_of_spellings(feature.name, filter(None, feature.categories))
