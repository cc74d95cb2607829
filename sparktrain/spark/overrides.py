"""Changing a setting of the user's session for a while, and leaving it as it was."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from sparktrain.core.errors import ConfigError
from sparktrain.spark import private_apis, session

# Each falls back on its namesake in spark.python.worker.
_KILLS_IDLE = "spark.sql.execution.pyspark.udf.killOnIdleTimeout"
_IDLE_SECONDS = "spark.sql.execution.pyspark.udf.idleTimeoutSeconds"
_lock = threading.Lock()
# By session and setting, what each block found. None stands for unset.
_found: dict[tuple[int, str], list[str | None]] = {}


@contextmanager
def overriding(spark: SparkSession, name: str, value: str) -> Iterator[None]:
    """A setting of the session, for this block. Of blocks that overlap, the last restores it."""
    key = (private_apis.session_identity(spark), name)
    before = None
    with _lock:
        with suppress(AnalysisException):
            before = spark.conf.get(name, None)
        _found.setdefault(key, []).append(before)
    try:
        _set_if_allowed(spark, name, value)
        yield
    finally:
        with _lock:
            first = _found[key].pop()
            if not _found[key]:
                del _found[key]
                _set_if_allowed(spark, name, first)


@contextmanager
def sparing_idle_workers(spark: SparkSession) -> Iterator[None]:
    """Spark takes a Python worker that returns no rows for idle. Ours watch their own progress."""
    with _lock:
        kills = any(name == _KILLS_IDLE for _, name in _found) or session.is_on(spark, _KILLS_IDLE)
    with overriding(spark, _KILLS_IDLE, "false") if kills else nullcontext():
        still_kills = kills and session.is_on(spark, _KILLS_IDLE)
        if still_kills and session.setting(spark, _IDLE_SECONDS, "0") != "0":
            raise ConfigError(
                f"{_KILLS_IDLE} would end healthy workers, which return nothing until they are "
                "done, and this session does not let it be changed. Turn it off for the cluster."
            )
        yield


def _set_if_allowed(spark: SparkSession, name: str, value: str | None) -> None:
    with suppress(AnalysisException):
        if value is None:
            spark.conf.unset(name)
        else:
            spark.conf.set(name, value)
