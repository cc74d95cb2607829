"""Starting Spark's Python workers, and their imports, while the driver still plans a fit."""

import gc
import sys
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

from pyspark.sql import SparkSession

from sparktrain.spark import adapters, session, tasks
from sparktrain.spark.async_job import AsyncJob

# pyarrow imports pandas for its first array.
_LIBRARIES = ("torch", "pyarrow.compute", "pyarrow.parquet", "pandas")
# Spark ends a Python worker that has been idle for a minute.
_WARM_SECONDS = 50
# The table may prove too small for them, and each idle worker holds some hundred megabytes.
_MOST_UNASKED_WORKERS = 16

_last_used: "weakref.WeakKeyDictionary[SparkSession, float]" = weakref.WeakKeyDictionary()
_jobs: list[AsyncJob[None]] = []


@contextmanager
def starting_python_workers(spark: SparkSession, workers: int | None) -> Iterator[None]:
    """Surrounds a fit. A failure here is ignored, since the fit's own tasks meet it again."""
    if time.monotonic() - _last_used.get(spark, -_WARM_SECONDS) < _WARM_SECONDS:
        job = None
    else:
        job = AsyncJob(spark, "start Python workers", lambda: _start(spark, workers))
        _jobs.append(job)
    _last_used[spark] = time.monotonic()
    try:
        yield
    finally:
        _last_used[spark] = time.monotonic()
        if job is not None:
            _jobs.remove(job)
            job.cancel()


def running_tasks() -> int:
    """The slots that these tasks hold, and will soon give up."""
    return sum(job.group.running_tasks() for job in list(_jobs) if not job.wait(0))


def likely_workers(spark: SparkSession, wanted: int | None) -> int:
    """How many Python workers to get ready for a fit that has not yet counted its rows."""
    adapter = adapters.of(spark)
    slots = adapter.known_slots() or wanted or adapter.slots() or 1
    return min(wanted or _MOST_UNASKED_WORKERS, slots)


def _start(spark: SparkSession, workers: int | None) -> None:
    if not session.is_on(spark, "spark.python.worker.reuse", default=True):
        return

    # Pickled by value, so that the tasks need not wait for this package to be shipped.
    def imports(batches: "tasks.Batches") -> "tasks.Batches":
        if "torch" not in sys.modules:
            gc.disable()  # Imports make many objects and no garbage.
            with suppress(Exception):
                for name in _LIBRARIES:
                    import_module(name)
            gc.freeze()  # Spark collects after every task, and would scan them all each time.
            gc.enable()
        list(batches)  # Spark reuses only a Python worker that read all its input.
        return iter(())

    count = likely_workers(spark, workers)
    adapters.of(spark).without_input(count, imports, tasks.CHUNKS).collect()
