"""Keeping the cause in sight when Spark's JVM fails."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyspark
from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from sparktrain.core.errors import DataError
from sparktrain.spark import private_apis

try:
    from py4j.protocol import Py4JError

    SPARK_ERRORS: tuple[type[Exception], ...] = (PySparkException, Py4JError)
except ImportError:  # The Connect-only client lacks it.
    SPARK_ERRORS = (PySparkException,)

MORE_HEAP = (
    "Start Spark with a larger spark.driver.memory, and on a cluster a larger "
    "spark.executor.memory too."
)
RESULT_LOST = f"Spark lost a task's result, which is most often for lack of memory. {MORE_HEAP}"
OUT_OF_MEMORY = f"Spark's JVM ran out of memory. {MORE_HEAP}"
_MEMORY_ERROR = "java.lang.OutOfMemoryError"
_RAISED = "USER_RAISED_EXCEPTION"
# Before Spark 4, what `raise_error` throws has no condition.
_RAISED_KIND = "java.lang.RuntimeException" if pyspark.__version__ < "4" else _RAISED
_DATA_ERROR = re.compile(rf"^ *{re.escape(DataError.__module__)}\.DataError: (.*)", re.MULTILINE)
_CANCELLED = ("SPARK_JOB_CANCELLED", "OPERATION_CANCELED")
# Before Spark 4, a cancelled job's error has no condition either. Connect puts its class first.
_CANCELLED_WORDS = re.compile(r"(\(org\.apache\.spark\.SparkException\) )?Job \d+ cancelled")
_uncaught: dict[Any, Any] = {}  # By JVM, the errors that ended its threads.


class JvmError(NamedTuple):
    """`kind` is Spark's error condition, or the class of an exception that has none."""

    kind: str
    message: str


def jvm_fault(spark: SparkSession, error: Exception) -> str | None:
    """The cause and its fix, if the driver's JVM has ended or is out of memory."""
    try:
        spark.conf.get("spark.master", None)
        if any(cause.kind == _MEMORY_ERROR for cause in jvm_causes(error)):
            return OUT_OF_MEMORY
    except Exception:
        return f"Spark's JVM has ended, which is most often for lack of memory. {MORE_HEAP}"
    if "TaskResultLost" in str(error):
        return RESULT_LOST
    return None


def is_cancellation(error: BaseException) -> bool:
    causes = list(jvm_causes(error))
    if not causes and isinstance(error, PySparkException):  # From a Connect server.
        condition = getattr(error, "getCondition", error.getErrorClass)()
        causes = [JvmError(condition or "", str(error))]
    return any(kind in _CANCELLED or _CANCELLED_WORDS.match(words) for kind, words in causes)


def watch_jvm_threads(spark: SparkSession) -> None:
    """If the thread that takes a task's result runs out of memory, its job never ends."""
    if (jvm := private_apis.jvm_of(spark.sparkContext)) not in _uncaught:
        _uncaught[jvm] = private_apis.record_uncaught_errors(jvm)


def threads_out_of_memory(spark: SparkSession) -> int:
    """How many have died of it in the driver's JVM since `watch_jvm_threads`."""
    errors = _uncaught.get(private_apis.jvm_of(spark.sparkContext)) or ()
    return sum(error.getClass().getName() == _MEMORY_ERROR for error in errors)


def jvm_causes(error: BaseException) -> Iterator[JvmError]:
    """From the outermost to the root. Empty unless the error came from this process's JVM."""
    thrown = private_apis.jvm_exception(error)
    while thrown is not None:
        condition = thrown.getErrorClass() if "getErrorClass" in dir(thrown) else None
        message = thrown.getMessage() or ""
        if condition == _RAISED:
            message = thrown.getMessageParameters()["errorMessage"]
        yield JvmError(condition or thrown.getClass().getName(), message)
        thrown = thrown.getCause()


def raised_message(error: BaseException) -> str | None:
    """The message of a query's `raise_error`, or of our `DataError` in its Python function."""
    # Spark passes a Python function's error on as the text of its trace.
    if refused := _DATA_ERROR.search(str(error)):
        return refused[1]
    if causes := list(jvm_causes(error)):
        kind, message = causes[-1]
        return message if kind == _RAISED_KIND else None
    if isinstance(error, PySparkException):  # From a Connect server.
        return (error.getMessageParameters() or {}).get("errorMessage")
    return None
