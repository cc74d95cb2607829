"""A classic session, whose driver is a JVM that this process can call."""

import math
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyspark
from pyspark import InheritableThread
from pyspark.sql import DataFrame, Row, SparkSession

from sparktrain.spark import faults, plans, private_apis, session
from sparktrain.spark.adapters import chunks
from sparktrain.spark.adapters.protocol import (
    Adapter,
    ArrowFunction,
    JobGroup,
    Lifetime,
    Sent,
    Status,
)

if TYPE_CHECKING:
    from sparktrain.spark.adapters.protocol import Collectable

_KILLS_IDLE = "spark.python.worker.killOnIdleTimeout"
_SHORT_TRACEBACKS = "spark.sql.execution.pyspark.udf.simplifiedTraceback.enabled"
_REGISTRATION_SECONDS = 20
_STATUS_SECONDS = 10
_first_fit: "weakref.WeakKeyDictionary[Any, float]" = weakref.WeakKeyDictionary()


@dataclass
class Classic(Adapter):
    spark: SparkSession

    def job_group(self, name: str) -> JobGroup:
        return Group(self.spark, name)

    def default_parallelism(self) -> int:
        return self.spark.sparkContext.defaultParallelism

    def slots(self) -> int:
        return private_apis.task_slots(self.spark.sparkContext)

    known_slots = slots

    def settled_slots(self, wanted: int | None, patience: float) -> int:
        spark = self.spark
        if session.is_local(spark):
            return self.slots()
        # Not from the application's start: on YARN and Kubernetes that alone may take longer. Only
        # the first fit waits, because a full cluster may never give all that was asked for.
        first_fit = _first_fit.setdefault(spark.sparkContext, time.monotonic())
        self._wait_for_slots(1, patience)
        expected = session.slots_of(spark, session.count(spark, "spark.executor.instances"))
        seconds = min(first_fit + _REGISTRATION_SECONDS - time.monotonic(), patience)
        return self._wait_for_slots(min(filter(None, [wanted, expected]), default=0), seconds)

    def _wait_for_slots(self, wanted: int, seconds: float) -> int:
        """The number of task slots, as soon as there are enough or the time is up."""
        deadline = time.monotonic() + seconds
        while (slots := self.slots()) < wanted and time.monotonic() < deadline:
            time.sleep(0.1)
        return slots

    def file_owner(self) -> Hashable:
        return self.spark.sparkContext

    def add_package(self, archive: str) -> None:
        self.spark.sparkContext.addPyFile(archive)

    def send(self, pickled: bytes, lifetime: Lifetime) -> Sent:
        return (chunks.shared if lifetime == "lazy" else chunks.Chunks)(self.spark, pickled)

    def running_many_jobs(self) -> AbstractContextManager[None]:
        faults.watch_jvm_threads(self.spark)
        return nullcontext()

    def collect_in_turn(self, frame: DataFrame) -> list[Row]:
        # Spark 4.3's scheduler keeps every result of `toLocalIterator` until the session ends.
        pinned, partitions = private_apis.pinned_rows(frame)
        pieces = (private_apis.joined_partitions(pinned, [[index]]) for index in range(partitions))
        return [row for piece in pieces for row in piece.collect()]

    def without_input(self, count: int, function: ArrowFunction, schema: str) -> "Collectable":
        """An RDD spares a new JVM the seconds that its first query and its first Arrow take."""
        if session.is_on(self.spark, _KILLS_IDLE):  # Only a query can be exempt.
            return self.query_without_input(count, function, schema)
        # Spark reuses a Python worker only for the same environment, so this is a query's.
        is_short = self.spark.conf.get(_SHORT_TRACEBACKS) == "true"
        environment = {"SPARK_SIMPLIFIED_TRACEBACK": "1"} if is_short else {}
        rows = private_apis.empty_rdd(self.spark.sparkContext, count, environment).mapPartitions(
            lambda nothing: (tuple(r.values()) for b in function(nothing) for r in b.to_pylist())
        )
        return private_apis.pinned_rdd(rows)

    def running_tasks(self) -> int:
        return session.running_tasks(self.spark)

    def plan(self, frame: DataFrame) -> plans.Plan:
        return plans.walk(frame)

    def estimated_bytes(self, frame: DataFrame) -> int:
        return private_apis.estimated_bytes(frame)

    def file_scan(self, frame: DataFrame) -> private_apis.FileScan | None:
        return private_apis.file_scan(frame)

    def hadoop(self) -> tuple[Any, Any]:
        return private_apis.hadoop(self.spark)

    def is_in_cluster(self) -> bool:
        # On Kubernetes that container submits the program again, in client mode.
        mode = session.setting(self.spark, "spark.submit.deployMode", "client")
        return mode == "cluster" or session.is_on(self.spark, "spark.kubernetes.submitInDriver")

    def jvm_fault(self, error: Exception) -> str | None:
        return faults.jvm_fault(self.spark, error)


class Group:
    """Jobs with a tag of their own, so that they stay in the caller's job group.

    Resident workers, which need a classic session, also ask for their stages.
    """

    def __init__(self, spark: SparkSession, name: str) -> None:
        self._spark = spark
        self._context = spark.sparkContext
        self._name = name
        self._first_rdd = 0
        self._dead_threads = math.inf

    def thread(self, target: Callable[[], None]) -> threading.Thread:
        # This kind carries over the caller's job group, job tags and scheduler pool.
        return InheritableThread(target=target, daemon=True)

    def enter(self, purpose: str) -> None:
        self._dead_threads = faults.threads_out_of_memory(self._spark)
        self._first_rdd = private_apis.next_rdd_id(self._context)
        self._context.addJobTag(self._name)
        if pyspark.__version__ >= "4":
            self._context.addJobTag(private_apis.session_job_tag(self._spark))
        self._context.setJobDescription(f"sparktrain: {purpose}")
        # Without the interrupt, a task that is stuck in the JVM would keep its slot.
        self._context.setInterruptOnCancel(True)

    def status(self) -> Status:
        context = self._context
        infos = map(context.statusTracker().getStageInfo, sorted(set(self.active_stages())))
        rows = {i: private_apis.stage_counters(context, i.stageId) for i in infos if i}
        running = [info for info in rows if info.numActiveTasks]
        return Status(
            [(info.stageId, info.numCompletedTasks, rows[info]) for info in rows],
            sum(info.numActiveTasks for info in running),
            any(private_apis.newest_rdd_id(context, i.stageId) < self._first_rdd for i in running),
            any(rows[info]["shuffleReadRecords"] for info in running),
            faults.threads_out_of_memory(self._spark) > self._dead_threads,
        )

    def running_tasks(self) -> int:
        return session.running_tasks(self._spark, self.active_stages())

    def cancel(self) -> None:
        self._context.cancelJobsWithTag(self._name)

    def active_stages(self) -> list[int]:
        return [stage for job in self._jobs("RUNNING") for stage in job.stageIds]

    def last_stages(self) -> list[int]:
        """The last stage of each running job."""
        return [max(job.stageIds) for job in self._jobs("RUNNING")]

    def failed_in_last_stage(self) -> bool:
        """After one of the jobs failed: whether any task of its last stage began."""
        # Spark's status trails its scheduler.
        deadline = time.monotonic() + _STATUS_SECONDS
        while not (failed := self._jobs("FAILED")) and time.monotonic() < deadline:
            time.sleep(0.05)
        tracker = self._context.statusTracker()
        stages = filter(None, (tracker.getStageInfo(max(job.stageIds)) for job in failed))
        return any(s.numActiveTasks + s.numCompletedTasks + s.numFailedTasks for s in stages)

    def _jobs(self, status: str) -> list[Any]:
        tracker = self._context.statusTracker()
        jobs = map(tracker.getJobInfo, private_apis.tagged_jobs(self._context, self._name))
        return [job for job in jobs if job and job.status == status]
