"""The workers' rows in Spark's cache, from which each job of a fit reads them."""

import contextlib
import pickle
import uuid
from collections.abc import Iterator

from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from torch import nn

from sparktrain.core.cluster import Cluster
from sparktrain.core.log import cleaning_up, log
from sparktrain.data.summary import ShardSummary
from sparktrain.model.copying.building import Describe
from sparktrain.net import pickling
from sparktrain.spark import adapters, tasks
from sparktrain.spark.async_job import AsyncJob, error_summary
from sparktrain.spark.broadcast import Broadcast, on_executor
from sparktrain.spark.describing import on_an_executor
from sparktrain.spark.jobs import blocks
from sparktrain.spark.rows.frames import SplitFrames
from sparktrain.worker import failure
from sparktrain.worker.spec import WorkerSpec


class RowCache:
    """`broadcast` holds `spec`, which the rows are tried on while they load.

    Attributes:
        blocks: A partition for each worker, with its rows packed as `blocks.pack` does.
    """

    def __init__(
        self, tables: SplitFrames, spec: WorkerSpec, broadcast: Broadcast, cluster: Cluster
    ) -> None:
        self.spark = tables.spark
        self.cluster = cluster
        self.shards: list[ShardSummary] = []
        self._tables = tables
        self._spec = spec
        self._broadcast = broadcast
        self._resources = contextlib.ExitStack()
        self._sent_spec = contextlib.ExitStack()

    def load(self, workers: int, block_rows: int) -> None:
        self.block_rows = block_rows
        self._resources.enter_context(adapters.of(self.spark).running_many_jobs())
        self.blocks = self._packed(self._tables.partitioned(workers))
        is_cached = self._persist()
        self.shards = self._summaries()
        if is_cached or not self._tables.plan.shuffle:
            return
        if not all(map(ShardSummary.repeats, self._summaries(), self.shards)):
            log.debug("the rows come in another order each time, so each job sorts them too")
            self.blocks = self._packed(self._tables.partitioned(workers, by_values=True))
            self.shards = self._summaries()

    def _packed(self, rows: DataFrame) -> DataFrame:
        timeout = self.cluster.exchange_timeout
        pack = on_executor(blocks.pack, self._broadcast, timeout, self.block_rows)
        # Through a view, Connect neither sends nor analyses the source again in each job.
        view = f"sparktrain_{uuid.uuid4().hex}"
        rows.mapInArrow(pack, tasks.CHUNKS).createTempView(view)
        self._resources.callback(self.spark.catalog.dropTempView, view)
        return self.spark.table(view)

    def _persist(self) -> bool:
        try:
            self._resources.callback(self.blocks.persist().unpersist)
        except AnalysisException as error:
            log.info(
                "this session does not allow persist(), so each job reads and shuffles the whole "
                "table again. Spark said: %s",
                error_summary(error),
            )
            return False
        return True

    def _summaries(self) -> list[ShardSummary]:
        job = AsyncJob(self.spark, "load the rows", self.blocks.where(blocks.ONLY_SUMMARY).collect)
        shards = [pickle.loads(row.payload) for row in sorted(job.result(self.cluster))]
        for shard in shards:
            if isinstance(shard, failure.Failure):
                shard.throw(failure.BEFORE_TRAINING)
        return shards

    def on_worker(self, describe: Describe) -> nn.Module:
        return on_an_executor(self.spark, self.cluster, describe)

    def broadcast_of(self, spec: WorkerSpec) -> Broadcast:
        """It is sent once for each fit."""
        if spec is not self._spec:
            self._sent_spec.close()
            self._spec = spec
            pickled = pickling.dumps_with_code(spec.without_schedule())
            self._broadcast = Broadcast(self.spark, pickled)
            self._sent_spec.callback(self._broadcast.release)
        return self._broadcast

    @contextlib.contextmanager
    def sending(self, value: object) -> Iterator[Broadcast]:
        """Surrounds one job, which is given `value`."""
        with adapters.explaining_jvm_errors(self.spark):
            broadcast = Broadcast(self.spark, pickling.dumps_with_code(value), "job")
            try:
                yield broadcast
            finally:
                broadcast.release()

    def close(self) -> None:
        with cleaning_up("free the cached rows"), self._sent_spec:
            self._resources.close()
