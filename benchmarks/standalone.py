"""A standalone Spark cluster, with its master and each one-core worker on a host of its own."""

import contextlib
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyspark
from pyspark.sql import SparkSession

from benchmarks import OUTPUT, processes
from benchmarks.network import Host
from benchmarks.session import environment

LOG = OUTPUT / "standalone.log"


@contextlib.contextmanager
def cluster(master: Host, workers: Sequence[Host]) -> Iterator[str]:
    """Yield the master's URL. The daemons retry until they find each other."""
    home = Path(pyspark.__file__).parent
    url = f"spark://{master.address}:7077"
    LOG.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(LOG.open("w"))

        def start(host: Host, role: str, *arguments: str) -> None:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            env = environment(host.address) | {
                "SPARK_HOME": str(home),
                "SPARK_LOCAL_HOSTNAME": host.address,
                "SPARK_LOCAL_DIRS": scratch,
                "SPARK_WORKER_DIR": scratch,
                # The pip package has no file that tells the launcher its Scala version.
                "SPARK_SCALA_VERSION": "2.13",
            }
            launch = [str(home / "bin" / "spark-class"), f"org.apache.spark.deploy.{role}"]
            command = [*host.prefix, *launch, "--host", host.address, *arguments]
            stack.enter_context(processes.running(command, env, log))

        start(master, "master.Master")
        for worker in workers:
            start(worker, "worker.Worker", "--cores", "1", "--memory", "2g", url)
        yield url


def wait_for_executors(spark: SparkSession, count: int, timeout: float = 90) -> None:
    deadline = time.monotonic() + timeout
    # The list holds the driver too.
    while len(spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) <= count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{count} executors did not start in {timeout} s; see {LOG}")
        time.sleep(0.5)
