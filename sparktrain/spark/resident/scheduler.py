"""Resident tasks on Spark: ordinary ones, each in a job of its own.

Tasks of one stage would share their fate. Spark ends them all when one has failed too often, runs
them all again after one has lost its shuffle files, and speculates once some have ended.
"""

import contextlib
import socket
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Any

from pyspark import InheritableThread
from pyspark.sql import DataFrame, SparkSession

from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import Cancelled, TrainingError
from sparktrain.core.log import log
from sparktrain.data.shuffle import Assignment
from sparktrain.net import pickling
from sparktrain.net.tls import ConnectionLost
from sparktrain.resident import task
from sparktrain.resident.scheduler import CannotStart
from sparktrain.resident.server import DriverServer
from sparktrain.resident.source import NoRows
from sparktrain.resident.worker_group import TaskLost
from sparktrain.spark import adapters, faults, private_apis, session, tasks, warm_up
from sparktrain.spark.adapters.classic import Group
from sparktrain.spark.async_job import AsyncJob, error_summary
from sparktrain.spark.broadcast import Broadcast, on_executor
from sparktrain.spark.resident import slots
from sparktrain.spark.rows import pinning
from sparktrain.spark.rows.frames import SplitFrames
from sparktrain.spark.rows.worker_shuffle import fastest_source, safer_source

if TYPE_CHECKING:
    from pyspark import RDD


class SparkScheduler:
    """`broadcast` holds the spec that the tasks try their rows on."""

    def __init__(
        self, tables: SplitFrames, broadcast: Broadcast, cluster: Cluster, workers: int
    ) -> None:
        self.source = fastest_source(tables, workers)
        self._tables = tables
        self._spark = tables.spark
        self._broadcast = broadcast
        self._cluster = cluster
        self._workers = workers
        self._guard = slots.DeadlockGuard(self._spark, cluster.startup_timeout)
        self._resources = contextlib.ExitStack()
        self._has_waited = False
        self._cancellation: Future[None] = Future()

    def open(self) -> DriverServer:
        self._resources.enter_context(slots.reserved(self._spark, self._workers))
        ports = session.ports_from(self._spark, self._cluster.port)
        server = DriverServer(*session.driver_addresses(self._spark), ports)
        self._resources.callback(server.close)
        self._resources.enter_context(self._guard.watching())
        return server

    def launch(
        self, info: task.ConnectionInfo, assignment: Assignment, with_rows: bool
    ) -> "SparkLaunch":
        source = self.source
        size = len(assignment)

        def stage() -> "RDD[Any]":
            self._guard.exempt_this_thread()
            rows = source.frame(assignment) if with_rows else None
            serve = on_executor(_serve, self._broadcast, info, returns_error=True)
            if rows is not None:
                with pinning.unmeasured(rows, self._tables.plan):
                    return rows.mapInArrow(serve, tasks.CHUNKS).rdd
            served = adapters.of(self._spark).without_input(size, serve, tasks.CHUNKS)
            return served.rdd if isinstance(served, DataFrame) else served

        return SparkLaunch(
            self._spark, stage, size, info.address, self._cluster, self._cancellation
        )

    def slots(self) -> int:
        others = slots.held() - self._workers
        free = private_apis.task_slots(self._spark.sparkContext) - others
        return free if free > 0 else self._workers

    def has_idle_slots(self) -> bool:
        total = private_apis.task_slots(self._spark.sparkContext)
        return session.running_tasks(self._spark) < total

    def expects_a_slot(self, launch: Any) -> bool:
        if not slots.held_by_other_threads():
            if not session.allocates_dynamically(self._spark):
                return False
            launch.check_progress()
        if not self._has_waited:
            self._has_waited = True
            log.info("waiting for a task slot")
        return True

    def check_cancelled(self, seconds: float = 0) -> None:
        if seconds:
            wait([self._cancellation], seconds)
        if self._cancellation.done():
            self._cancellation.result()

    def draining(self, handles: Sequence[int]) -> Sequence[int]:
        # The status may not know a stage yet. Any lasting fault shows in the tasks themselves.
        with contextlib.suppress(*faults.SPARK_ERRORS):
            return private_apis.draining_stages(self._spark.sparkContext, handles)
        return ()

    def fall_back(self, error: Exception) -> bool:
        safer = safer_source(self.source, error, self._tables, self._workers)
        self.source = safer or self.source
        return safer is not None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with self._guard.paused(), adapters.explaining_jvm_errors(self._spark):
            yield

    def close(self) -> None:
        self._resources.close()


class SparkLaunch:
    """One job for each partition of a stage, all with one tag. A task's handle is its stage.

    `cancellation` gets the error if someone else cancels one of the jobs.
    """

    def __init__(
        self,
        spark: SparkSession,
        stage: Callable[[], "RDD[Any]"],
        size: int,
        address: tuple[str, int],
        cluster: Cluster,
        cancellation: Future[None],
    ) -> None:
        self._spark = spark
        self._address = address
        self._cluster = cluster
        self._cancellation = cancellation
        # Spark gives the first reason for a cancel in the job's error, so we know our own.
        self._own_reason = f"sparktrain has no more use for it ({uuid.uuid4().hex})"
        self._is_planned = False
        self._outcomes: dict[int, list[Any] | Exception] = {}
        self._job = AsyncJob(spark, "run the workers", lambda: self._run(stage(), size))
        self._group = Group(spark, self._job.name)

    def _run(self, rows: "RDD[Any]", size: int) -> None:
        if rows.getNumPartitions() != size:
            raise NoRows
        self._is_planned = True

        def run_task(index: int) -> None:
            try:
                self._outcomes[index] = private_apis.collect_partition(rows, index)
            except Exception as error:
                self._note_if_cancelled(error)
                self._outcomes[index] = error

        threads = [InheritableThread(run_task, args=(i,), daemon=True) for i in range(size)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _note_if_cancelled(self, error: Exception) -> None:
        # The JVM may be gone, or another job's thread may have come first.
        with contextlib.suppress(Exception):
            is_ours = self._job.is_cancelled or self._own_reason in str(error)
            if not is_ours and faults.is_cancellation(error):
                words = f"the Spark job to run the workers was cancelled: {error_summary(error)}"
                self._cancellation.set_exception(Cancelled(words))

    def check(self, indices: Sequence[int]) -> None:
        if self._job.wait(0):
            if isinstance(self._job.error, NoRows):
                raise self._job.error
            self._job.result()
        for outcome in (self._outcomes[index] for index in indices if index in self._outcomes):
            if self._cancellation.done():
                self._cancellation.result()
            if isinstance(outcome, Exception):
                if faults.jvm_fault(self._spark, outcome) or not self._group.failed_in_last_stage():
                    # The source failed, which Spark has retried already, or Spark itself did.
                    raise self._job.explained(outcome) from outcome
                raise TaskLost(error_summary(outcome)[:1000])
            for complaint in tasks.opened(outcome):
                if isinstance(complaint, Exception):
                    raise TrainingError(str(complaint))
                host, port = self._address
                raise CannotStart(
                    f"workers cannot reach the driver at {host}:{port} ({complaint})",
                    "Open a port and name it in Cluster(port=), or use engine='jobs'.",
                )
            raise TaskLost("a task ended before it called the driver")

    def is_preparing(self) -> bool:
        stages = self._group.active_stages()
        if not stages and not self._is_planned:
            return True  # Listing a table's files can take minutes.
        earlier = list(set(stages) - set(self._own_stages()))
        return session.running_tasks(self._spark, earlier) + warm_up.running_tasks() > 0

    def check_progress(self) -> None:
        self._job.check_progress(self._cluster)

    def running(self) -> int:
        return session.running_tasks(self._spark, self._own_stages())

    def _own_stages(self) -> list[int]:
        return self._group.last_stages() if self._is_planned else []

    def cancel_task(self, handle: int) -> None:
        # The session may be gone already, and this runs while another error is under way.
        with contextlib.suppress(Exception):
            private_apis.cancel_stage(self._spark.sparkContext, handle, self._own_reason)

    def cancel_others(self, handles: Sequence[int]) -> None:
        with contextlib.suppress(Exception):
            for stage in set(self._own_stages()) - set(handles):
                self.cancel_task(stage)

    def close(self, seconds: float) -> None:
        if not self._job.wait(seconds):
            self._job.cancel()


def _serve(
    batches: tasks.Batches, broadcast: Broadcast, info: task.ConnectionInfo
) -> tasks.Batches:
    """Returns a chunk only if the driver cannot be reached."""
    context = tasks.context()
    resources = task.Resources(lambda: tasks.unpack(broadcast), tasks.on_task_device, batches)
    complaint = b""
    try:
        task.serve(info, context.partitionId(), context.stageId(), resources)
    except ConnectionLost as error:
        complaint = pickling.dumps(f"{socket.gethostname()}: {error}")
    tasks.drain(batches)
    yield from tasks.chunks(context.partitionId(), complaint)
