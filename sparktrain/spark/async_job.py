"""Spark actions that the driver can watch and cancel."""

import contextlib
import re
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Generic, TypeVar

from pyspark.sql import SparkSession

from sparktrain.core import watchdog
from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import Cancelled, SparkTrainError, TrainingError
from sparktrain.spark import adapters, faults, overrides, session

Result = TypeVar("Result")

_CANCEL_SECONDS = 10
_POLL_SECONDS = 1


class JobFailed(TrainingError):
    """Spark gave up on a job, as it does on a barrier job when an executor is lost."""


class NoSlots(TrainingError):
    """A barrier job's tasks could not all start."""


class AsyncJob(Generic[Result]):
    """Runs an action in a thread of its own. `name` is the tag of its jobs."""

    def __init__(
        self,
        spark: SparkSession,
        purpose: str,
        action: Callable[[], Result],
        is_barrier: bool = False,
    ) -> None:
        self._awaits_slots = is_barrier
        self._spark = spark
        self._purpose = purpose
        self.name = f"sparktrain-{uuid.uuid4().hex}"
        self.error: Exception | None = None
        self.is_cancelled = False  # By us.
        self._done = threading.Event()
        self._moved_at = self._polled_at = time.monotonic()
        self._counters: object = None
        self.group = adapters.of(spark).job_group(self.name)
        self._thread = self.group.thread(lambda: self._run(action))
        self._thread.start()

    def _run(self, action: Callable[[], Result]) -> None:
        try:
            self.group.enter(self._purpose)
            with overrides.sparing_idle_workers(self._spark):
                self._result = action()
        except Exception as error:
            self.error = error
        finally:
            self._done.set()

    def wait(self, seconds: float | None) -> bool:
        """Whether the action is over. An interrupt cancels it."""
        try:
            if self._done.wait(seconds):
                self._thread.join()
        except BaseException:
            self.cancel()
            raise
        return self._done.is_set()

    def result(self, limits: Cluster | None = None, trust_tasks: bool = False) -> Result:
        """With `limits`, a job that stalls is cancelled. See `check_progress`."""
        began = time.monotonic()
        while not self.wait(None if limits is None else _POLL_SECONDS):
            assert limits is not None
            self.check_progress(limits, trust_tasks)
        if isinstance(self.error, SparkTrainError):
            raise self.error
        if self.error is not None:
            error = self.explained(self.error)
            is_crash = isinstance(error, JobFailed)
            if is_crash and limits and time.monotonic() - began > limits.exchange_timeout:
                error.add_note(
                    "If a Python worker crashed: one that is frozen, or stuck in native code, is "
                    f"ended after no progress for {limits.exchange_timeout:g} s. {watchdog.IF_SLOW}"
                )
            raise error from self.error
        return self._result

    def explained(self, error: Exception) -> TrainingError:
        fault = adapters.of(self._spark).jvm_fault(error)
        if not fault and faults.is_cancellation(error):
            words = error_summary(error)
            return Cancelled(f"the Spark job to {self._purpose} was cancelled: {words}")
        # A result is also lost with its executor, and Spark does not retry a barrier job.
        kind = JobFailed if fault in (None, faults.RESULT_LOST) else TrainingError
        return kind(f"the Spark job to {self._purpose} failed: {fault or error_summary(error)}")

    def check_progress(self, limits: Cluster, trust_tasks: bool = False) -> None:
        """Cancel the job and raise if no task has ended, and no row has moved, for too long.

        `trust_tasks` is for tasks that limit their own time: it is enough that they run.
        """
        if (now := time.monotonic()) - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = now
        counters, running, is_recomputing, has_read_a_shuffle, lacks_memory = self.group.status()
        if lacks_memory:
            self.cancel()
            raise TrainingError(f"the Spark job to {self._purpose} failed: {faults.OUT_OF_MEMORY}")
        if counters != self._counters or (running and trust_tasks and not is_recomputing):
            self._counters = counters
            self._moved_at = now
        idle = now - self._moved_at
        if self._awaits_slots and not running and idle > limits.startup_timeout:
            self.cancel()
            raise NoSlots(f"the task slots to {self._purpose} were not free within {idle:.0f} s")
        if idle <= limits.exchange_timeout:
            return
        allowance = session.status_delay(self._spark) if running else 0
        if not running or has_read_a_shuffle:
            # No counter moves while a new Python worker imports torch.
            allowance = max(allowance, limits.startup_timeout)
        if idle <= limits.exchange_timeout + allowance or self._done.is_set():
            return
        self.cancel()
        cause = (
            "Look in the Spark UI for a source or a UDF that hangs"
            if running
            else "None of its tasks was running: look for other jobs that hold the task slots, "
            "lost executors, or a source whose files cannot be listed"
        )
        raise TrainingError(
            f"the Spark job to {self._purpose} made no progress for {idle:.0f} s. {cause}. "
            + watchdog.IF_SLOW
        )

    def cancel(self) -> None:
        self.is_cancelled = True
        # A cancel that arrives before the job is submitted is lost, so it is repeated.
        deadline = time.monotonic() + _CANCEL_SECONDS
        while not self._done.is_set() and time.monotonic() < deadline:
            # The session may be gone already, and this runs while another error is under way.
            with contextlib.suppress(Exception):
                self.group.cancel()
            self._done.wait(0.1)


def error_summary(error: BaseException) -> str:
    """A Spark error's words, without the JVM's frames."""
    words = str(error).split("Driver stacktrace:")[0].split("JVM stacktrace:")[0]
    words = re.sub(r"^An error occurred while calling \S+\n: ", "", words)
    if "No space left on device" in words or "Disk quota exceeded" in words:
        words = (
            "a disk is full. Spark shuffles and caches the rows on each executor's scratch disk: "
            "free space there, or point spark.local.dir or SPARK_LOCAL_DIRS at a larger disk."
            f"\n{words}"
        )
    elif "ModuleNotFoundError" in words or "PYTHON_VERSION_MISMATCH" in words:
        words = (
            "Spark's workers have another Python environment than this program. By default they "
            "start the first python3 on PATH. On one machine, activate your environment, or set "
            f"PYSPARK_PYTHON={sys.executable} before Spark starts. On a cluster, give the "
            f"executors the same Python and packages.\n{words}"
        )
    return re.sub(r"\n\s+(at |\.\.\. \d+ more).*", "", words).strip()
