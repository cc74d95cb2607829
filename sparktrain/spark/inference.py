"""Using a trained model: loading it, applying it to a DataFrame, and scoring it there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

from pyspark.sql import DataFrame
from torch import Tensor, nn

from sparktrain.core import checks
from sparktrain.core.config import Sources, TrainingConfig, check_sources
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.lightning.steps import StepLoss
from sparktrain.core.samplers import BalancedSampler, LengthSampler
from sparktrain.data.schema import Collate, ReadPlan, ReadSpec, column_names, float_type
from sparktrain.driver.checkpoint import best
from sparktrain.model.copying.building import Model, describe, is_function, private_copy_with
from sparktrain.model.forward import check_arguments
from sparktrain.model.loss.objective import losses_by_head
from sparktrain.model.metrics.names import by_key, check_metrics
from sparktrain.model.trained import apply_weights, check_weights, seed_for
from sparktrain.spark.applying import score_frame, with_predictions
from sparktrain.spark.broadcast import send, share
from sparktrain.spark.describing import on_an_executor
from sparktrain.spark.files import directory_to_read
from sparktrain.spark.interrupts import keeping_interrupts
from sparktrain.spark.rows.columns import Columns, check_frame, check_new_columns
from sparktrain.worker.prediction import TEXT_TYPES, Prediction
from sparktrain.worker.relay import WarningLog
from sparktrain.worker.spec import WorkerSpec

_BATCH_SIZE = 256
_DEVICES = ("auto", "cpu", "cuda")


@keeping_interrupts()
def predict(
    model: Model,
    df: DataFrame,
    config: TrainingConfig | None = None,
    *,
    features: Sources | None = None,
    output_col: str = "prediction",
    loss_col: str | None = None,
    error_col: str | None = None,
    outputs: Sequence[str | int] | None = None,
    batch_size: int | None = None,
    device: str = "auto",
    weights: Mapping[str, Tensor] | None = None,
    collate: Collate | None = None,
    forward: Callable[..., Any] | None = None,
    output_type: str | Mapping[Any, str] = "float",
) -> DataFrame:
    """Add the model's raw output to each row, lazily. Works on a streaming DataFrame too.

    The other columns are kept. Before Spark 4.1 they pass through Python, so select first what you
    need. A GPU is freed of the model after three idle seconds.

    Args:
        config: Supplies the features, masks, `collate` and precision, a `LengthSampler` if the
            table has its column, and for `loss_col` the loss.
        features: As in `TrainingConfig`; replaces the config's.
        output_col: Gets the row's output as a flat array, or a struct of those for several
            outputs. An output whose labels are padded gets an array for each real step.
        loss_col: Gets the row's loss, without its row weight.
        error_col: Gets the reason for a row that fails, such as a corrupt image, whose outputs are
            then null. Without it, such a row fails the query.
        outputs: The outputs to return, by name or position. Default: the keys of the config's
            loss dict, or else the main output.
        batch_size: Rows for each call of the model. Default: the config's, or 256.
        device: "cpu", "cuda", or "auto" for the GPU that Spark assigned, if any.
        weights: Tensors that replace the model's, by `state_dict` name, as `result.best_weights`.
        collate: As in `TrainingConfig`; replaces the config's.
        forward: `(model, *args, **kwargs) -> output`, called in place of the model, as to pool
            an embedding or to `generate`. It may return a list with one entry for each row.
        output_type: "float" or "long" for arrays of those, "string" or "array<string>"; or a dict
            of these by output.

    Example:
        >>> df = spark.range(3).selectExpr("float(id) AS x")
        >>> st.predict(torch.nn.Linear(1, 2), df, features=["x"]).columns
        ['x', 'prediction']
    """
    check_frame("df", df, may_stream=True)
    checks.require(
        isinstance(config, TrainingConfig | None), "config", config, "an st.TrainingConfig"
    )
    checks.whole("batch_size", batch_size, optional=True)
    checks.one_of("device", device, _DEVICES)
    check_new_columns(df, output_col, loss_col=loss_col, error_col=error_col)
    if config is None and loss_col is not None:
        raise ConfigError(f"loss_col={loss_col!r} needs a loss and labels. Pass the config too.")
    for name, function in (("collate", collate), ("forward", forward)):
        checks.require(function is None or callable(function), name, function, "a function")
    if forward is not None and loss_col is not None:
        raise ConfigError("loss_col needs the model's own forward. Remove forward=, or loss_col=.")
    if config is not None and collate is not None:
        config = replace(config, collate=collate)
    wanted = _wanted_outputs(config if forward is None else None, outputs)
    kinds = _output_kinds(output_type, wanted)
    model, config = _private_model(model, weights, df, config)
    columns = Columns(df)
    table = _prediction_table(columns, config, features, loss_col is not None)
    size = batch_size or (config.batch_size if config else _BATCH_SIZE)
    table = replace(table, batch_size=size)
    prediction = Prediction(
        model,
        _plan(model, columns, table if config else replace(table, collate=collate), not forward),
        wanted,
        size,
        config.precision if config else None,
        _for_scoring(config) if config and loss_col else None,
        device,
        kinds,
        forward,
        error_col is not None,
    )
    parts = {
        "forward": forward,
        "the model": model,
        "collate": prediction.plan.collate,
        "the loss": prediction.loss_config,
    }
    broadcast = share(df.sparkSession, prediction, parts)
    return with_predictions(df, prediction, broadcast, output_col, loss_col, error_col)


@keeping_interrupts()
def evaluate(
    model: Model,
    df: DataFrame,
    config: TrainingConfig,
    metrics: Sequence[Any] | Mapping[str, Any] = ("loss",),
    *,
    device: str = "auto",
    weights: Mapping[str, Tensor] | None = None,
) -> dict[str, Any]:
    """Score a model on all rows, as validation does.

    Args:
        metrics: Metrics' names and torchmetrics metrics, or a dict of these by the keys to return.
            Besides the scores' names there is "confusion_matrix". All that the config's
            `validation_step` returns is added.
        device: "cpu", "cuda", or "auto" for the GPU that Spark assigned, if any.
        weights: Tensors that replace the model's, by `state_dict` name, as `result.best_weights`.

    Example:
        >>> df = spark.range(4).selectExpr("float(id) AS x", "float(id + 2) AS y")
        >>> config = st.TrainingConfig(
        ...     optimizer=partial(torch.optim.SGD, lr=0.1),
        ...     loss=torch.nn.MSELoss(),
        ...     features=["x"],
        ...     labels="y",
        ... )
        >>> scores = st.evaluate(torch.nn.Identity(), df, config, metrics=["loss", "mae"])
        >>> round(scores["loss"]), round(scores["mae"])
        (4, 2)
    """
    check_frame("df", df)
    checks.require(isinstance(config, TrainingConfig), "config", config, "an st.TrainingConfig")
    checks.one_of("device", device, _DEVICES)
    named = by_key(metrics)
    check_metrics("metrics", named, config)
    model, config = _private_model(model, weights, df, config)
    calls_forward = not (isinstance(config.loss, StepLoss) or config.validation_step)
    if isinstance(config.sampler, BalancedSampler):
        config = replace(config, sampler=None)
    plan = _plan(model, Columns(df), ReadSpec.of(config), calls_forward)
    spec = WorkerSpec(model, _for_scoring(config), plan, named, (), device)
    broadcast = send(df.sparkSession, spec, {"the model": model, **vars(spec.config), **named})
    try:
        scores = score_frame(df, spec, broadcast)
    finally:
        broadcast.release()
    if scores is None or not scores.rows:
        raise DataError(
            "the DataFrame is empty, so it has no score. Check the filters that made it."
        )
    WarningLog().add(scores.warnings)
    found = scores.compute()
    others = scores.scalars() if config.validation_step else {}
    return found | {name: value for name, value in others.items() if name not in found}


def load_best(
    directory: str | PathLike[str],
    model: best.ModuleT | Callable[[], best.ModuleT],
    *,
    accept_changes: bool = False,
) -> best.ModuleT:
    """A copy of `model`, on the CPU and in eval mode, with the best weights in a `checkpoint_dir`.

    They are those of the fit that saved last, or its last weights if it has no finite score yet.
    A model that computes something else with them is refused, unless `accept_changes`.
    """
    return best.load_best(directory_to_read(directory), model, accept_changes)


def _private_model(
    model: Model, weights: Mapping[str, Tensor] | None, df: DataFrame, config: TrainingConfig | None
) -> tuple[nn.Module, Any]:
    """A private copy or a skeleton, with the weights, and the config that refers to it."""
    check_weights(weights)
    seed = seed_for(weights, config.seed if config else 0)
    if is_function(model):
        private = describe(model, seed, partial(on_an_executor, df.sparkSession, None))
    else:
        private, config = private_copy_with(model, seed, config)
    if weights is not None:
        apply_weights(private, weights)
    return private, config


def _plan(
    model: nn.Module, columns: Columns, table: ReadSpec, calls_forward: bool = True
) -> ReadPlan:
    plan = table.plan(columns.type_of, float_type(model))
    if calls_forward:
        check_arguments(model, plan)
    return plan


def _for_scoring(config: TrainingConfig) -> TrainingConfig:
    return replace(config, schedule=None)


def _prediction_table(
    columns: Columns, config: TrainingConfig | None, features: Sources | None, with_loss: bool
) -> ReadSpec:
    if features is not None or config is None:
        check_sources("features", features)
    if config is None:
        assert features is not None
        return ReadSpec(features)
    table = replace(ReadSpec.of(config), features=features or config.features, weight=None)
    if not (isinstance(table.sampler, LengthSampler) and table.sampler.column in columns):
        table = replace(table, sampler=None)
    if with_loss:
        return table
    # collate may use the labels, so it gets them where the table has them.
    has_labels = config.collate and all(name in columns for name in column_names(config.labels))
    return replace(table, labels=config.labels if has_labels else None, label_masks=None)


def _output_kinds(output_type: Any, wanted: Mapping[Any, bool]) -> dict[Any, str]:
    is_dict = isinstance(output_type, Mapping)
    kinds = dict(output_type) if is_dict else dict.fromkeys(wanted, output_type)
    checks.require(kinds.keys() <= wanted.keys(), "output_type", output_type, "keyed by `outputs`")
    for kind in kinds.values():
        checks.one_of("output_type", kind, ("float", "long", *TEXT_TYPES))
    return kinds


def _wanted_outputs(config: TrainingConfig | None, outputs: Any) -> dict[Any, bool]:
    """Each output's name, and whether it has one value for each step of a padded sequence."""
    if outputs is not None:
        usable = isinstance(outputs, list | tuple) and len(outputs) > 0
        checks.require(usable, "outputs", outputs, "a list of output names or positions")
    labels: Any = config.labels if config else None
    labels = labels if isinstance(labels, Mapping) else {None: labels}
    heads = outputs or (losses_by_head(config) if config else [None])
    return {head: getattr(labels.get(head), "pad", None) is not None for head in heads}
