"""Making sure that Spark's shuffle gave each row to one worker.

A row's worker follows from its position in its partition. If Spark loses some shuffle files and
computes them again, a join's rows come in another order. Workers that read before and after then
share some rows and miss others, while their counts and row ids are as they should be.

Spark numbers all tasks as it starts them. So if the readers' ids have no gap, no task computed
anything again between them, which costs nothing to see. Other jobs leave gaps too, so a load with a
gap is repeated, and counts if the next has the same rows.
"""

from collections.abc import Callable, Sequence

from pyspark.sql import SparkSession

from sparktrain.core.errors import TrainingError
from sparktrain.core.log import log
from sparktrain.data.summary import ShardSummary, TableSummary, union
from sparktrain.spark import session
from sparktrain.worker.engine import Engine

FULL_RETRY = "spark.sql.shuffle.orderIndependentChecksum.enableFullRetryOnMismatch"
_MOST_LOADS = 4


def loaded(spark: SparkSession, load: Callable[[], Engine]) -> Engine:
    earlier: list[TableSummary] = []
    while True:
        engine = load()
        shards = engine.shards
        rows = union(*(side for shard in shards for side in (shard.training, shard.validation)))
        try:
            if not _has_gap(shards) or any(map(rows.matches, earlier)) or _spark_checks(spark):
                return engine
        except BaseException:
            engine.close()
            raise
        engine.close()
        earlier.append(rows)
        if len(earlier) == _MOST_LOADS:
            raise TrainingError(
                f"{_MOST_LOADS} loads gave different rows, and Spark ran other tasks during each, "
                "as it does after losing an executor. Before Spark 4.2 its shuffle may then lose "
                "or double rows. Write the DataFrame to a table, and fit on that."
            )
        log.debug("loading the rows again, because Spark may have computed some twice meanwhile")


def _has_gap(shards: Sequence[ShardSummary]) -> bool:
    ids = {shard.task_id for shard in shards if shard.task_id is not None}
    return bool(ids) and max(ids) - min(ids) >= len(ids)


def _spark_checks(spark: SparkSession) -> bool:
    """Whether it compares the checksums of both attempts, and then starts all readers anew."""
    version = tuple(map(int, spark.version.split(".")[:2]))
    is_on = version >= (4, 1) and session.is_on(spark, FULL_RETRY, default=version >= (4, 2))
    return is_on and not session.is_on(spark, "spark.shuffle.push.enabled")
