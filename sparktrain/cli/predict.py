"""Applying a saved pipeline to a table."""

import uuid
from argparse import Namespace

from pyspark.ml import PipelineModel
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from sparktrain.cli.output import load_pipeline
from sparktrain.cli.reading import InputTable, format_by_extension, print_formats
from sparktrain.core.errors import ConfigError
from sparktrain.ml.table.stages import TableInput, TableText
from sparktrain.ml.tabular.models import TabularModel, reading_as
from sparktrain.spark.files import SparkPath, output_path
from sparktrain.spark.rows.columns import quoted


def apply(spark: SparkSession, options: Namespace) -> None:
    output = output_path(spark, options.output)
    if output.listing():
        _check_replaceable(spark, output, options)
    schema, takes_plain_text, first, between, last = load_pipeline(spark, options.model)
    if name := options.contribution_col:
        if not isinstance(first, TabularModel):
            raise ConfigError("--contribution-col needs a model of version 0.2 or later. Retrain.")
        first.setContributionCol(name)
    needed = [*schema.columns, *([schema.exposure.name] if schema.exposure else [])]
    table = InputTable(spark, options, needed, keeps_spaces=True)
    table.spelled(needed, "the model needs it")
    schema = table.reformatted(schema, table.frame)
    print_formats(schema)
    if isinstance(first, TableInput):
        first.setParams(decimalComma=False)
    if takes_plain_text:
        # Any other format makes tidy text.
        formats = {f.name: f.format or "spaces" for f in schema.features if f.kind != "vector"}
        missing = options.missing_values
        reading = [TableText().setParams(formats=formats, missingValues=missing), first]
    else:
        assert isinstance(first, TabularModel)
        reading = [reading_as(first, schema)]
    last.setParams(predictionCol=options.prediction_col, probabilityCol=options.probability_col)
    scored = PipelineModel([*reading, *between, last]).transform(table.frame)
    kind = options.output_format or format_by_extension(options.output) or "parquet"
    # Beside the output, so that a bad cell costs neither the old output nor leaves half a new one.
    staged = SparkPath(spark, f"{output}.part-{uuid.uuid4().hex[:8]}")
    try:
        if kind == "csv":
            trims = {"ignoreLeadingWhiteSpace": False, "ignoreTrailingWhiteSpace": False}
            _flat(scored).write.options(**trims).csv(str(staged), header=True, escape='"')
        else:
            scored.write.save(str(staged), kind)
    except BaseException:
        staged.delete()
        raise
    output.delete()
    staged.move_to(output)
    print(f"Saved the predictions in {options.output}, as {kind}", flush=True)


def _check_replaceable(spark: SparkSession, output: SparkPath, options: Namespace) -> None:
    if not options.overwrite:
        raise ConfigError(f"--output {options.output} exists. Give another path, or --overwrite.")
    if any(output.holds(SparkPath(spark, path)) for path in (options.input, options.model)):
        raise ConfigError(f"--output {options.output} holds the input or the model. Give another.")
    if others := [name for name in output.listing() if not name.startswith(("part-", "_", "."))]:
        raise ConfigError(
            f"--output {options.output} holds {min(others)!r}, which no Spark job wrote, so it is "
            "not replaced. Give another path."
        )


def _flat(frame: DataFrame) -> DataFrame:
    """CSV has no nested values, so they become JSON."""
    nested = [name for name, kind in frame.dtypes if kind.startswith(("array", "map", "struct"))]
    vectors = [name for name, kind in frame.dtypes if kind == "vector"]
    texts = {name: F.to_json(quoted(name)) for name in nested}
    texts |= {name: quoted(name).cast("string") for name in vectors}
    return frame.select(*(texts.get(name, quoted(name)).alias(name) for name in frame.columns))
