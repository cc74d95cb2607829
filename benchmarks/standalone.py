"""A standalone Spark cluster, with its master and each one-core worker on a host of its own."""

import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyspark.sql import SparkSession

from benchmarks import OUTPUT, ROOT, processes
from benchmarks.network import Host
from benchmarks.session import environment

LOG = OUTPUT / "standalone.log"


def start_script(host: Host, master: Host, *arguments: str) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run the Docker image's start script on a host."""
    env = environment(host.address) | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "SPARK_MASTER_URL": f"spark://{master.address}:7077",
    }
    return [*host.prefix, str(ROOT / "docker" / "start.sh"), *arguments], env


@contextlib.contextmanager
def cluster(master: Host, workers: Sequence[Host]) -> Iterator[str]:
    """Yield the master's URL. The daemons retry until they find each other."""
    LOG.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(LOG.open("w"))
        for host in (master, *workers):
            command, env = start_script(host, master, "master" if host is master else "worker")
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            env |= {"SPARK_LOCAL_DIRS": scratch, "SPARK_WORKER_DIR": scratch}
            stack.enter_context(processes.running(command, env, log))
        yield env["SPARK_MASTER_URL"]


def wait_for_executors(spark: SparkSession, count: int, timeout: float = 90) -> None:
    deadline = time.monotonic() + timeout
    # The list holds the driver too.
    while len(spark.sparkContext._jsc.sc().statusTracker().getExecutorInfos()) <= count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{count} executors did not start in {timeout} s; see {LOG}")
        time.sleep(0.5)
