"""Trains twice on a standalone cluster. In the second fit the test cuts off a worker's host."""

import json
import sys
import time
from pathlib import Path

from pyspark.sql import SparkSession

import sparktrain as st
from benchmarks.standalone import wait_for_executors
from tests.support import blobs, faults

folder = Path(sys.argv[1])


class WaitForTheCut(st.EarlyStoppingListener):
    def on_round(self, progress):
        if progress.round == 5:
            (folder / "ready").touch()
            while not (folder / "cut").exists():
                time.sleep(0.1)


def fit(spark, *listeners):
    events = faults.Events()
    result = blobs.trainer(
        stopping=blobs.epochs(4, score="accuracy"),
        cluster={"heartbeat_timeout": 8, "startup_timeout": 30},
        strategy=st.UpdatesStrategy(local_steps=5),
        listeners=[events, *listeners],
    ).fit(blobs.frame(spark, 400), blobs.frame(spark, 200, seed=1))
    return {
        "engine": result.run.engine,
        "workers": result.run.workers,
        "accuracy": result.best_score,
        "events": events.events,
    }


# The shuffle files of a host that is cut off are computed again once Spark has given it up.
TIMEOUTS = {
    "spark.network.timeout": "20s",
    "spark.network.timeoutInterval": "5s",
    # By default an executor's first heartbeat may take all of those 20 s.
    "spark.executor.heartbeatInterval": "2s",
}

with SparkSession.builder.config(map=TIMEOUTS).getOrCreate() as spark:
    wait_for_executors(spark, 2)
    (folder / "results").write_text(json.dumps([fit(spark), fit(spark, WaitForTheCut())]))
