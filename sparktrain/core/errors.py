"""The errors that sparktrain raises."""

from typing import Any


class SparkTrainError(Exception):
    """The base of every error that sparktrain raises.

    If it ended a fit, `result` is the `EarlyStoppingResult` with the best model so far.
    """

    result: Any = None


class ConfigError(SparkTrainError, ValueError):
    """A setting is wrong, or conflicts with another setting, the model or a checkpoint."""


class DataError(SparkTrainError, ValueError):
    """A column is missing, or holds values that the model or the loss cannot take.

    An error in `forward` about shapes or types is both this and a `TrainingError`.
    """


class TrainingError(SparkTrainError):
    """User code or the cluster failed. `__cause__` is the original error."""


class Cancelled(TrainingError):
    """Someone cancelled the call's Spark jobs. That is no fault, and is never tried again."""


class BatchError(DataError, TrainingError):
    """`forward` failed on a batch's shapes or types, for which data or code may be to blame."""


class RowsChanged(DataError, TrainingError):
    """The source, read again, gave other rows than those that the earlier scores were taken on."""
