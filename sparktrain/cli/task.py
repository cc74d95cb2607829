"""Whether a job's label is classes, numbers or a relevance, by the options or by its values."""

import json
import re
import unicodedata
from argparse import Namespace
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
from pyspark.ml.param import Params
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.core.errors import ConfigError, DataError
from sparktrain.core.log import log
from sparktrain.spark.rows.columns import Columns, quoted
from sparktrain.tabular.columns import formats
from sparktrain.tabular.columns.cells import Cells
from sparktrain.tabular.columns.labels import MOST_CLASSES

TASKS = CLASSIFICATION, REGRESSION, RANKING = "classification", "regression", "ranking"

# The options that only one task has.
_OPTIONS = {
    CLASSIFICATION: ("class_order", "balance_classes", "threshold_metric"),
    REGRESSION: ("objective", "exposure", "quantiles", "tweedie_power", "huber_delta"),
    RANKING: ("group",),
}
# By objective, the option that only it has, and that option's Param.
_PARAMETERS = {
    "quantile": ("quantiles", "quantiles"),
    "tweedie": ("tweedie_power", "tweediePower"),
    "huber": ("huber_delta", "huberDelta"),
}
_SPELLED = {"long": "0|-?[1-9][0-9]{0,17}", "boolean": "(?i)true|false"}


def chosen_task(options: Namespace) -> str | None:
    """The one that the options name or imply."""
    implied = {REGRESSION: "several labels"} if len(options.label) > 1 else {}
    for task, names in _OPTIONS.items():
        if given := [name for name in names if getattr(options, name)]:
            implied[task] = f"--{given[0].replace('_', '-')}"
    implied |= {options.task: f"--task {options.task}"} if options.task else {}
    if len(implied) > 1:
        (first, one), (second, other), *_ = implied.items()
        raise ConfigError(f"{one} is for {first}, but {other} is for {second}. Remove one.")
    if RANKING in implied and not options.group:
        raise ConfigError("--task ranking needs --group: the column that names a row's group.")
    return next(iter(implied), None)


def objective_params(options: Namespace, earlier: Params | None) -> dict[str, object]:
    """An objective's own option implies it. What the options leave open is as in `earlier`."""

    def kept(name: str) -> object:
        return earlier.getOrDefault(name) if earlier and earlier.isDefined(name) else None

    given = {name: option for name, (option, _) in _PARAMETERS.items() if getattr(options, option)}
    objective = options.objective or next(iter(given), None) or kept("objective")
    params = {"objective": objective}
    for name, (option, param) in _PARAMETERS.items():
        if name == objective:
            params[param] = getattr(options, option) or kept(param)
        elif name in given:
            flag = f"--{option.replace('_', '-')}"
            raise ConfigError(f"{flag} is for --objective {name}, not {objective}. Remove one.")
    return params


def with_task(
    frame: DataFrame, label: str, task: str | None, missing: Sequence[str]
) -> tuple[DataFrame, str]:
    """Text classes that all spell whole numbers, or booleans, become those."""
    if task not in (None, CLASSIFICATION):
        return frame, task
    distinct = frame.select(quoted(label).cast("string")).distinct().limit(2 * MOST_CLASSES)
    cells = Cells(label, missing_values=[word.strip().lower() for word in missing])
    found = pa.array([cell for (cell,) in distinct.collect()], pa.string())
    text = cells.text(found, formats.MISSING_WORDS)
    kept = found.filter(text.is_valid()).to_pylist()
    task = task or _task_of(label, text.drop_null().unique())
    if task == CLASSIFICATION and Columns(frame).spark_type(label).typeName() == "string":
        for kind, pattern in _SPELLED.items():
            if kept and all(re.fullmatch(pattern, cell) for cell in kept):
                value = F.when(quoted(label).isin(kept), quoted(label).cast(kind))
                return frame.withColumn(label, value), task
    return frame, task


def as_classes(words: Sequence[str] | None, frame: DataFrame, label: str) -> list[object] | None:
    """The words of --class-order, in the label's type."""
    if not words or Columns(frame).spark_type(label).typeName() == "string":
        return list(words) if words else None
    try:
        return [json.loads(word.lower()) for word in words]
    except ValueError:
        raise ConfigError(
            f"--class-order has {list(words)}, but {label!r} holds numbers or booleans. Give those."
        ) from None


def _task_of(label: str, values: pa.Array) -> str:
    readings = (formats.numbers(values, mark) for mark in formats.DECIMAL_MARKS)
    numbers = min(readings, key=lambda read: np.isnan(read).sum())
    numbers = numbers[~np.isnan(numbers)]
    if 2 * len(numbers) <= len(values):
        return CLASSIFICATION
    if (numbers % 1 != 0).any() or len(values) > MOST_CLASSES:
        return REGRESSION
    if len(distinct := np.unique(numbers)) <= 2:
        return CLASSIFICATION
    raise DataError(
        f"--label {label!r} holds {len(distinct)} whole numbers from {distinct[0]:.0f} to "
        f"{distinct[-1]:.0f}, which may be classes or amounts. Add --task classification or "
        "--task regression."
    )


def warn_of_spellings(name: str, values: Iterable[object]) -> None:
    seen: dict[str, object] = {}
    for value in values:
        plain = unicodedata.normalize("NFKC", str(value)).casefold().rstrip(".")
        if seen.setdefault(plain, value) != value:
            log.warning(
                "column %r holds both %a and %a, which count as two values",
                *(name, seen[plain], value),
            )
            return
