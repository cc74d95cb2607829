"""A checkpoint directory for each distinct fit, because one stage is fitted to many folds."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from sparktrain.core.config import TrainingConfig
from sparktrain.core.storage.directory import Directory
from sparktrain.data.schema import ReadSpec, kind_of
from sparktrain.driver.checkpoint import manifest
from sparktrain.ml.stored.digests import digest_of_repr
from sparktrain.spark.files import directory_to_read
from sparktrain.spark.rows.columns import Columns

TORCH_PREFIX = "fit"
TABLE_PREFIX = "table"

_locks: "weakref.WeakValueDictionary[str, threading.RLock]" = weakref.WeakValueDictionary()
_locks_lock = threading.Lock()


@contextmanager
def fit_directory(
    root: str | None,
    rows: DataFrame | tuple[object, ...],
    config: TrainingConfig,
    validation: str | float | None,
    settings: object,
    prefix: str,
) -> Iterator[str | None]:
    """The same rows and settings get the same directory in every process, one fit at a time.

    `rows` may be a summary of them, which saves a Spark job.
    """
    if not root:
        yield None
        return
    rows = rows if isinstance(rows, tuple) else _rows_summary(rows, config, validation)
    name = directory_name(rows, config, validation, settings, prefix=prefix)
    with _locks_lock:
        lock = _locks.setdefault(name, threading.RLock())
    with lock:
        yield below(root, name)


def below(root: str, name: str) -> str:
    path, separator, query = root.partition("?") if "://" in root else (root, "", "")
    return f"{path.rstrip('/')}/{name}{separator}{query}"


def runs_in(root: str, prefix: str) -> list[Directory]:
    names = (name for name in directory_to_read(root).listing() if name.startswith(prefix))
    paths = filter(has_checkpoint, (below(root, name) for name in sorted(names)))
    return list(map(directory_to_read, paths))


def has_checkpoint(directory: str) -> bool:
    return any(name.is_manifest for name in manifest.our_files(directory_to_read(directory)))


def directory_name(*identity: object, prefix: str = TORCH_PREFIX) -> str:
    return f"{prefix}-{digest_of_repr(identity)}"


def _rows_summary(
    frame: DataFrame, config: TrainingConfig, validation: str | float | None
) -> tuple[object, ...]:
    """The same for the same rows, in any order and any partitions."""
    columns = Columns(frame)
    names = ReadSpec.of(config).plan(columns.type_of, torch.float32).columns
    names += [validation] if isinstance(validation, str) else []
    hashed = F.xxhash64(*(_coarse(columns, name) for name in names))
    return tuple(frame.select(F.count("*"), F.sum(hashed.cast("decimal(20)"))).collect()[0])


def _coarse(columns: Columns, name: str) -> Column:
    """Without a double's last digits, which differ between two fits of a scaler upstream."""
    column, spark_type = columns.find(name)
    if kind_of(columns.type_of(name)).leaf == "other":
        return column
    return column.cast(spark_type.simpleString().replace("double", "float"))
