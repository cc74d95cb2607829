"""Running each stretch of a fit as a barrier job, whose tasks all start together."""

import operator
import weakref
from dataclasses import replace
from time import perf_counter

from pyspark.sql import DataFrame, SparkSession

from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import TrainingError
from sparktrain.core.log import log
from sparktrain.net.tls import Credentials
from sparktrain.spark import adapters, session, tasks
from sparktrain.spark.async_job import AsyncJob, JobFailed, NoSlots
from sparktrain.spark.broadcast import on_executor, ship_package
from sparktrain.spark.gathering import Reduction, gather
from sparktrain.spark.jobs import gang_task
from sparktrain.spark.jobs.cache import RowCache
from sparktrain.spark.jobs.gang_task import GangSpec
from sparktrain.spark.rows.partitioning import repartition_exactly
from sparktrain.worker import failure
from sparktrain.worker.spec import WorkerSpec
from sparktrain.worker.stretch import Account, Stretch

# The most tasks that have met, by session and ports, since trying costs over a second.
_met: "weakref.WeakKeyDictionary[SparkSession, dict[range, int]]" = weakref.WeakKeyDictionary()


class Gang:
    """As many tasks as there are slots, of which each hosts one worker or several."""

    def __init__(self, rows: RowCache, size: int) -> None:
        self.shards = rows.shards
        self.on_worker = rows.on_worker
        self.close = rows.close
        self._rows = rows
        self._slots = size
        self._size = len(rows.shards)
        self._resize(size)
        self._meeting = _meeting(rows.spark, rows.cluster)

    def run(self, spec: WorkerSpec, stretch: Stretch) -> Account:
        retries = self._rows.cluster.max_retries
        adapter = adapters.of(self._rows.spark)
        failures = 0
        deadline = stretch.deadline and perf_counter() + stretch.deadline
        while True:
            # An executor that is being decommissioned takes no new task.
            self._follow(adapter.known_slots() or self._slots)
            try:
                began = perf_counter()
                account = self._attempt(
                    spec, replace(stretch, deadline=deadline and deadline - began)
                )
                account.began = began
            except NoSlots as error:
                # Spark tells neither how many slots other jobs hold, nor, on Connect, of GPUs.
                log.debug("%s, so fewer tasks take over the workers", error)
                self._resize(self._size // 2)
                continue
            except JobFailed as error:
                account = Account(lost=str(error))
            if account.lost or self._size < len(self.shards):
                self._follow(slots(self._rows.spark, self._rows.cluster))
            if account.error or not account.lost:
                return account
            if (failures := failures + 1) > retries:
                raise TrainingError(failure.gave_up(retries, account.lost))
            log.warning("recovering (%d of %d): %s", failures, retries, account.lost)

    def _follow(self, slots: int) -> None:
        if slots != self._slots:
            self._slots = slots
            self._resize(slots)

    def _resize(self, slots: int) -> None:
        before, self._size = self._size, max(1, min(slots, len(self.shards)))
        if self._size != before:
            log.info("%d workers run in %d task slot(s)", len(self.shards), self._size)

    def _attempt(self, spec: WorkerSpec, stretch: Stretch) -> Account:
        rows = self._rows
        meeting = replace(self._meeting, size=self._size)
        with rows.sending((stretch, rows.shards)) as sent:
            serve = on_executor(gang_task.serve, meeting, rows.broadcast_of(spec), sent)
            answers = self._blocks().mapInArrow(serve, tasks.CHUNKS, barrier=self._size > 1)
            # Only one task returns much.
            reduction = Reduction(Account.join, stretch.returned_bytes(spec))
            when = failure.BEFORE_TRAINING
            return gather(answers, 1, reduction, "train", when, rows.cluster, self._size > 1)

    def _blocks(self) -> DataFrame:
        """Task i gets the workers i, i + size and so on, each one's blocks in their order."""
        blocks = self._rows.blocks
        if self._size == len(self.shards):
            return blocks
        numbered = blocks.selectExpr("*", "monotonically_increasing_id() AS position")
        shared = repartition_exactly(numbered, self._size, f"sender % {self._size}")
        return shared.sortWithinPartitions("position").drop("position")


def slots(spark: SparkSession, cluster: Cluster) -> int:
    """On Connect that takes a job, which must not wait for ever."""
    return AsyncJob(spark, "count the task slots", adapters.of(spark).slots).result(cluster)


def obstacle(spark: SparkSession, cluster: Cluster, workers: int, slots: int) -> str:
    """Why the workers' tasks cannot run together and reach each other, if they cannot."""
    if cluster.transport == "spark":
        return "transport='spark'"
    if workers > 1 and session.allocates_dynamically(spark):
        return "Spark has no barrier jobs under dynamic allocation"
    met = _met.setdefault(spark, {})
    if (size := min(workers, slots)) <= met.get(session.ports_from(spark, cluster.port), 1):
        return ""
    meeting = replace(_meeting(spark, cluster), size=size)
    ship_package(spark)
    answers = spark.range(size, numPartitions=size).mapInArrow(
        on_executor(gang_task.try_meeting, meeting), tasks.CHUNKS, barrier=True
    )
    reduction = Reduction(operator.add, 0)
    try:
        found = gather(answers, size, reduction, "meet", failure.BEFORE_TRAINING, cluster, True)
    except NoSlots:
        return ""  # A gang does with fewer, and keeps its weights.
    except JobFailed as error:
        return str(error)
    if not found:
        met[meeting.ports] = size
    return found[0] if found else ""


def _meeting(spark: SparkSession, cluster: Cluster) -> GangSpec:
    ports = session.ports_from(spark, cluster.port)
    timeouts = (cluster.heartbeat_timeout, cluster.exchange_timeout)
    return GangSpec(1, Credentials.create(), ports, *timeouts)
