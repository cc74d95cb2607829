"""The directory that the training job writes, and reading its model again."""

import io
import json
import re
from argparse import Namespace
from dataclasses import replace
from typing import Any, NamedTuple

from pyspark.ml import PipelineModel, Transformer
from pyspark.ml.pipeline import PipelineSharedReadWrite
from pyspark.ml.util import DefaultParamsReader
from pyspark.sql import SparkSession

from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.core.records import Run
from sparktrain.core.storage.directory import Directory
from sparktrain.driver.checkpoint import manifest
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.ml.checkpoints import runs_in
from sparktrain.ml.stored.persistence import PICKLE
from sparktrain.ml.table.stages import FEATURES, TableInput, TableOutput, TableText
from sparktrain.ml.tabular.models import TabularClassificationModel, TabularModel, schema_of
from sparktrain.spark.files import SparkPath, output_path
from sparktrain.tabular.columns.formats import DESCRIPTIONS
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema

MODEL = "model"
EXPORT = "export"
METRICS = "metrics.json"
PLOT = "plot.png"
CHECKPOINTS = "checkpoints"

_OUR_STAGES = re.compile(
    r"sparktrain\.ml\.(Tabular|Torch)(Classification|Regression|Ranking)Model"
    r"|sparktrain\.ml\.table\.stages\.Table(Text|Input|Output)"
    r"|org\.apache\.spark\.ml\.feature\.\w+"
)


class Output(EarlyStoppingListener):
    """The job's directory, in which nothing is replaced unasked.

    It listens to the fit, because only that knows whether a checkpoint was resumed.
    """

    def __init__(self, spark: SparkSession, options: Namespace) -> None:
        self._folder = output_path(spark, options.output)
        self._name = options.output
        self._overwrite = options.overwrite
        self._onnx = options.onnx
        if self._folder.is_file():
            raise ConfigError(f"--output {options.output} is a file. Give a directory.")
        # Checkpoints alone are an interrupted run, which the same command resumes.
        held = self._folder.listing().keys() - {CHECKPOINTS}
        if held and not (options.overwrite or options.resume):
            raise ConfigError(
                f"--output {options.output} is not empty. Give another directory, --resume to "
                "train on, or --overwrite to start afresh."
            )
        self._must_resume = options.resume and bool(held & {MODEL, METRICS, PLOT})
        self.checkpoints = options.checkpoint_dir or (self._folder / CHECKPOINTS).uri()

    def begin(self) -> None:
        if self._overwrite:
            (self._folder / CHECKPOINTS).delete()

    def on_start(self, run: Run) -> None:
        if self._overwrite and run.first_round:
            raise ConfigError(
                "--overwrite starts afresh, but --checkpoint-dir holds a checkpoint of this run. "
                "Delete it, give another directory, or use --resume."
            )
        if self._overwrite or run.first_round:
            return
        if earlier := _runs_of_version_0_1(self.checkpoints):
            raise ConfigError(
                f"{earlier[0]} holds a run that sparktrain 0.1 began, with a network that this "
                "version does not train. Finish it with sparktrain 0.2, or move that directory "
                "away to start afresh. st.load_best opens its weights."
            )
        if self._must_resume:
            raise ConfigError(
                "--resume found no checkpoint of this table with these options. Give the options "
                "of the first run, or --overwrite to start afresh."
            )

    def finish(self, model: TabularModel, metrics: dict[str, Any]) -> None:
        """An earlier model stays until the new one is complete."""
        assert model.result is not None
        files = {METRICS: json.dumps(metrics, indent=2).encode(), **_plot(model.result)}
        last = TableOutput()
        if isinstance(model, TabularClassificationModel):
            last.setParams(classes=model.classes, isByValue=True)
        pipeline = PipelineModel([model, last])
        staged = self._folder / CHECKPOINTS / MODEL
        pipeline.write().overwrite().save(str(staged))
        for name in (METRICS, PLOT, EXPORT, MODEL):
            (self._folder / name).delete()
        staged.move_to(self._folder / MODEL)
        for name, content in files.items():
            (self._folder / name).write([content])
        model.export((self._folder / EXPORT).uri(), onnx=self._onnx)
        print(f"Saved {', '.join([MODEL, *files, EXPORT])} in {self._name}", flush=True)


def _runs_of_version_0_1(root: str) -> list[Directory]:
    """They are known by their one input. A `TorchClassifier` names its directories alike."""
    return [
        run
        for run in runs_in(root, "fit-")
        if any(
            FEATURES.encode() in (run.read(name.text) or b"")
            for name in manifest.our_files(run)
            if name.is_manifest
        )
    ]


def _plot(result: EarlyStoppingResult) -> dict[str, bytes]:
    try:
        result.plot().savefig(image := io.BytesIO(), format="png", dpi=110)
    except ConfigError as error:
        log.warning("there is no plot: %s", error)
        return {}
    return {PLOT: image.getvalue()}


class Saved(NamedTuple):
    """A job's pipeline.

    Attributes:
        schema: The columns that it reads, with their formats in training.
        takes_plain_text: Whether `first` needs a `TableText` before it, as up to sparktrain 0.2.
    """

    schema: TableSchema
    takes_plain_text: bool
    first: TabularModel | TableInput
    between: list[Transformer]
    last: TableOutput


def load_pipeline(spark: SparkSession, path: str) -> Saved:
    folder = SparkPath(spark, path)
    folder = folder / MODEL if MODEL in folder.listing() else folder
    if "stages" not in folder.listing():
        raise ConfigError(f"there is no model in {folder}. Give a training job's --output.")
    _refuse_code(spark, str(folder))
    stages = PipelineModel.load(str(folder)).stages
    has_formats = stages and isinstance(stages[0], TableText)
    formats = stages.pop(0).getOrDefault("formats") if has_formats else {}
    match stages:
        case [TabularModel() | TableInput() as first, *between, TableOutput() as last]:
            is_plain = bool(has_formats) or isinstance(first, TableInput)
            return Saved(_schema(first, formats), is_plain, first, between, last)
    raise ConfigError(f"the model in {path} was not written by the training job.")


def _schema(stage: TabularModel | TableInput, formats: dict[str, str]) -> TableSchema:
    if isinstance(stage, TabularModel):
        schema = schema_of(stage)
    else:
        roles = (each["role"] for each in stage.getOrDefault("features"))
        schema = TableSchema(list(map(Feature, stage.names(), roles)), [Label()])
    known = {name: form for name, form in formats.items() if form in DESCRIPTIONS}
    features = [replace(each, format=known.get(each.name, each.format)) for each in schema.features]
    return replace(schema, features=features)


def _refuse_code(spark: SparkSession, folder: str) -> None:
    """Before Spark imports the classes that the stages name, or a stage opens its pickle."""
    context = spark.sparkContext
    uids = DefaultParamsReader.loadMetadata(folder, context)["paramMap"].get("stageUids", [])
    for index, uid in enumerate(uids):
        path = PipelineSharedReadWrite.getStagePath(uid, index, len(uids), f"{folder}/stages")
        stage = DefaultParamsReader.loadMetadata(path, context)
        files = stage.get("sparktrain", {}).get("files", [])
        if PICKLE in files or not _OUR_STAGES.fullmatch(stage["class"]):
            raise ConfigError(
                f"the model in {folder} was not written by the training job, and its stage {uid} "
                "could run code. If you trust it, open it with PipelineModel.load."
            )
