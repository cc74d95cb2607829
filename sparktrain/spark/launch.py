"""Choosing the engine and the number of workers, and loading the rows."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from pyspark.sql import SparkSession

from sparktrain.core import timeline
from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import ConfigError
from sparktrain.core.log import log
from sparktrain.data.summary import ShardSummary, combined
from sparktrain.resident.engine import ResidentEngine
from sparktrain.resident.scheduler import CannotStart
from sparktrain.spark import adapters, session, warm_up
from sparktrain.spark.broadcast import Broadcast
from sparktrain.spark.jobs import gang
from sparktrain.spark.jobs.cache import RowCache
from sparktrain.spark.jobs.rounds import RoundEngine
from sparktrain.spark.probe import probe
from sparktrain.spark.resident import slots
from sparktrain.spark.resident.scheduler import SparkScheduler
from sparktrain.spark.rows import exactly_once
from sparktrain.spark.rows.frames import SplitFrames
from sparktrain.worker.engine import Engine
from sparktrain.worker.spec import WorkerSpec
from sparktrain.worker.stretch_engine import StretchEngine

# With fewer steps an epoch than this, one more worker adds more noise than speed.
_FEWEST_STEPS_A_WORKER = 16
_MOST_PROBED_ROWS = 2**16
# A limit on executors is often far above what the cluster will give.
_MOST_AWAITED_WORKERS = 32


class SparkLauncher:
    """Chooses the engine and the number of workers for a table, and loads its rows.

    `block_rows` is the size of the blocks that the jobs engine would cache.
    """

    def __init__(
        self,
        tables: SplitFrames,
        spec: WorkerSpec,
        broadcast: Broadcast,
        cluster: Cluster,
        block_rows: int,
    ) -> None:
        self._tables = tables
        self._spec = spec
        self._broadcast = broadcast
        self._cluster = cluster
        self._block_rows = block_rows
        self._spark = tables.spark
        self._rows_a_worker = spec.config.batch_size * _FEWEST_STEPS_A_WORKER
        self._batches_by_tokens = bool(spec.plan.batching and spec.plan.batching.max_tokens)
        no_port = "transport='spark' opens no port" if cluster.transport == "spark" else ""
        self._obstacle = adapters.of(self._spark).unreachable or no_port  # To resident workers.
        if self._obstacle and cluster.engine == "resident":
            raise ConfigError(f"engine='resident' cannot run: {self._obstacle}. Use engine='auto'.")

    def launch(self) -> Engine:
        with adapters.explaining_jvm_errors(self._spark):
            return self._launch()

    def release(self, engine: Engine) -> None:
        engine.close()

    def _launch(self) -> Engine:
        self._tables.find_cut(self._cluster)
        workers = self._most_workers()
        timeout = self._cluster.exchange_timeout
        if self._cluster.workers is not None:
            probe(self._tables, self._broadcast, 0, timeout)
            return self._load(workers)
        limit = min(workers * self._rows_a_worker, _MOST_PROBED_ROWS)
        # Under `max_tokens`, only the loaded rows tell how many steps they make.
        if not self._batches_by_tokens:
            most_rows = probe(self._tables, self._broadcast, limit, timeout)
            if most_rows is not None and most_rows < limit:
                workers = max(1, most_rows // self._rows_a_worker)
        engine = self._load(workers)
        if (busy := self._busy_workers(engine.shards, limit)) >= len(engine.shards):
            return engine
        engine.close()
        return self._load(busy)

    def _busy_workers(self, shards: Sequence[ShardSummary], probed_rows: int) -> int:
        """How many the loaded rows give enough steps."""
        if self._batches_by_tokens:
            batches = sum(window.batches for shard in shards for window in shard.windows)
            return max(1, batches // _FEWEST_STEPS_A_WORKER)
        total = combined(shards)
        # As the probe counts, so that it does not matter whether it ran.
        rows = total.training.rows + (total.validation.rows if len(self._tables.frames) == 1 else 0)
        rows = rows if rows < probed_rows else total.training.rows
        return max(1, rows // self._rows_a_worker) if rows else len(shards)

    def _most_workers(self) -> int:
        spark = self._spark
        cluster = self._cluster
        if session.allocates_dynamically(spark):
            return cluster.workers or _workers_within_limits(spark)
        total = adapters.of(spark).settled_slots(cluster.workers, cluster.startup_timeout)
        if total == 0:
            raise CannotStart(
                f"no executor came within {cluster.startup_timeout:g} s",
                "Check that the cluster has the cores and memory that the application asks for, "
                "or raise Cluster(startup_timeout=).",
            )
        if cluster.device == "cuda" and session.is_local(spark):
            # Here Spark assigns no GPUs, so they do not limit the slots.
            total = min(total, torch.cuda.device_count() or total)
        return cluster.workers or max(1, total - _slots_of_others(spark))

    def _load(self, workers: int) -> Engine:
        return exactly_once.loaded(self._spark, lambda: self._new_engine(workers))

    def _new_engine(self, workers: int) -> Engine:
        cluster = self._cluster
        if cluster.engine != "jobs" and not self._obstacle:
            scheduler = SparkScheduler(self._tables, self._broadcast, cluster, workers)
            resident = ResidentEngine(scheduler, self._spec, cluster, workers)
            try:
                with _closed_on_error(resident):
                    resident.load()
                return resident
            except CannotStart as error:
                if cluster.engine == "resident":
                    raise
                self._obstacle = error.reason
                log.warning("using the slower jobs engine, because %s", error.reason)
        rows = RowCache(self._tables, self._spec, self._broadcast, cluster)
        with _closed_on_error(rows):
            slots = gang.slots(self._spark, cluster) if workers > 1 else 1
            obstacle = gang.obstacle(self._spark, cluster, workers, slots)
            with timeline.phase("loading"):
                rows.load(workers, self._block_rows)
            if not obstacle:
                return StretchEngine(gang.Gang(rows, slots))
        log.info(
            "the workers exchange through Spark, because %s. Each round is a Spark job, which "
            "takes some tenths of a second, so by default rounds are longer and learn less.",
            obstacle,
        )
        return RoundEngine(rows)


@contextmanager
def _closed_on_error(loading: ResidentEngine | RowCache) -> Iterator[None]:
    try:
        yield
    except BaseException:
        loading.close()
        raise


def _workers_within_limits(spark: SparkSession) -> int:
    """Under dynamic allocation, the slots of the moment say little about those of the fit."""
    limit = session.most_slots(spark)
    awaited = min(int(limit), _MOST_AWAITED_WORKERS) if math.isfinite(limit) else 0
    return max(awaited, adapters.of(spark).known_slots(), session.initial_slots(spark))


def _slots_of_others(spark: SparkSession) -> int:
    """Slots that other jobs keep busy. Other fits do not count: we queue behind those."""
    # Spark's status trails its scheduler, so a job that has just ended may still show.
    deadline = time.monotonic() + 1
    while True:
        ours = slots.held() + warm_up.running_tasks()
        if (busy := adapters.of(spark).running_tasks() - ours) <= 0 or time.monotonic() > deadline:
            return max(0, busy)
        time.sleep(0.02)
