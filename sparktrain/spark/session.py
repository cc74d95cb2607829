"""What a Spark session's settings say."""

import math
import re

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession

from sparktrain.core import checks
from sparktrain.core.cluster import Cluster
from sparktrain.core.watchdog import INFERENCE_TIMEOUT
from sparktrain.net.tls import port_range
from sparktrain.spark import private_apis

_SECONDS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def setting(spark: SparkSession, name: str, default: str) -> str:
    try:
        return str(spark.conf.get(name, default))
    except AnalysisException:
        return default  # Databricks serverless hides most settings.


def is_on(spark: SparkSession, name: str, default: bool = False) -> bool:
    return setting(spark, name, str(default).lower()).strip().lower() == "true"


def time_zone(spark: SparkSession) -> str:
    """Not by `setting`, whose default would hide Spark's own: the zone of the driver's JVM."""
    return str(spark.conf.get("spark.sql.session.timeZone"))


def inference_limits(spark: SparkSession) -> Cluster:
    """The time limits outside a fit."""
    seconds = setting(spark, INFERENCE_TIMEOUT, str(Cluster.exchange_timeout)).strip()
    is_number = re.fullmatch(r"\d+(\.\d+)?", seconds) is not None and float(seconds) > 0
    checks.require(is_number, INFERENCE_TIMEOUT, seconds, "a number of seconds above 0")
    return Cluster(exchange_timeout=float(seconds))


def allocates_dynamically(spark: SparkSession) -> bool:
    return is_on(spark, "spark.dynamicAllocation.enabled") and not is_local(spark)


def driver_addresses(spark: SparkSession) -> tuple[str, str]:
    """The name under which executors reach the driver, and the address that it listens on."""
    host = setting(spark, "spark.driver.host", "localhost")
    return host.strip("[]"), setting(spark, "spark.driver.bindAddress", host).strip("[]")


def ports_from(spark: SparkSession, first: int) -> range:
    return port_range(first, int(setting(spark, "spark.port.maxRetries", "16")))


def max_result_bytes(spark: SparkSession) -> float:
    return size(spark, "spark.driver.maxResultSize", "1g", bare_unit="b") or float("inf")


def driver_heap_bytes(spark: SparkSession) -> int:
    return size(spark, "spark.driver.memory", "1g", bare_unit="m")


def status_delay(spark: SparkSession) -> float:
    """How many seconds the counters of a running task may trail it."""
    interval = setting(spark, "spark.executor.heartbeatInterval", "10s").strip().lower()
    unit = interval.lstrip("0123456789")
    # An executor's first heartbeat comes after up to two intervals.
    return 2 * int(interval.removesuffix(unit)) * _SECONDS.get(unit, 1e-3) + 1


def most_slots(spark: SparkSession) -> float:
    """The task slots that the application can come to have. Infinite if nothing limits them."""
    if not allocates_dynamically(spark):
        return private_apis.task_slots(spark.sparkContext)
    return slots_of(spark, count(spark, "spark.dynamicAllocation.maxExecutors")) or math.inf


def stated_slots(spark: SparkSession) -> int:
    """The slots by the settings, where these are a better guide than Spark's parallelism, or 0."""
    if threads := re.match(r"local\[(\d+)", setting(spark, "spark.master", "")):
        return int(threads[1]) // (count(spark, "spark.task.cpus") or 1)
    if count(spark, "spark.default.parallelism") and not allocates_dynamically(spark):
        return slots_of(spark, count(spark, "spark.executor.instances"))
    return 0


def initial_slots(spark: SparkSession) -> int:
    """Those of the executors that dynamic allocation starts with, or of one."""
    names = ("dynamicAllocation.minExecutors", "dynamicAllocation.initialExecutors")
    counts = (count(spark, f"spark.{name}") for name in (*names, "executor.instances"))
    return slots_of(spark, max(1, *counts))


def running_tasks(spark: SparkSession, stages: list[int] | None = None) -> int:
    tracker = spark.sparkContext.statusTracker()
    infos = map(tracker.getStageInfo, tracker.getActiveStageIds() if stages is None else stages)
    return sum(info.numActiveTasks for info in infos if info is not None)


def size(spark: SparkSession, name: str, default: str, bare_unit: str = "") -> int:
    """In bytes. Spark's own settings have a `bare_unit`, and ours must state theirs."""
    text = setting(spark, name, default)
    found = re.fullmatch(r"(\d+)(?:([kmgtp])b?|(b))?", text.strip().lower())
    unit = found and (found[2] or found[3] or bare_unit)
    checks.require(bool(unit), name, text, "a size with its unit, such as 512m or 4g")
    assert found and unit
    return int(found[1]) * 1024 ** "bkmgtp".index(unit)


def is_local(spark: SparkSession) -> bool:
    return bool(re.fullmatch(r"local(\[.*\])?", setting(spark, "spark.master", "")))


def slots_of(spark: SparkSession, executors: int) -> int:
    """The slots of so many executors, within the application's limits. 0 stands for unknown."""
    cores = count(spark, "spark.executor.cores") or 1
    most_cores = count(spark, "spark.cores.max")
    master = setting(spark, "spark.master", "")
    if local := re.match(r"local-cluster\[\s*(\d+)\s*,\s*(\d+)", master):
        cores = count(spark, "spark.executor.cores") or int(local[2])
        most_cores = most_cores or int(local[1]) * int(local[2])
    cpus = count(spark, "spark.task.cpus") or 1
    an_executor = max(1, cores // cpus)
    if gpus_a_task := float(setting(spark, "spark.task.resource.gpu.amount", "0")):
        gpus = count(spark, "spark.executor.resource.gpu.amount")
        # Tasks share a GPU, but none has parts of two.
        by_gpus = gpus * int(1 / gpus_a_task) if gpus_a_task < 1 else int(gpus / gpus_a_task)
        an_executor = min(an_executor, max(1, by_gpus))
    limits = [executors * an_executor, most_cores // max(cores, cpus) * an_executor]
    return min(filter(None, limits), default=0)


def count(spark: SparkSession, name: str) -> int:
    return int(float(setting(spark, name, "0")))
