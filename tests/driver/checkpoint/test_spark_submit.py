"""A driver killed under spark-submit, and the same program run again."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from torch import nn

import sparktrain as st
from tests.support import blobs, faults, sessions

pytestmark = pytest.mark.spark

PROGRAM = """
import sys
from pyspark.sql import SparkSession
from tests.driver.checkpoint.test_spark_submit import Die, fit
fit(SparkSession.builder.getOrCreate(), sys.argv[1], Die())
"""


class Die(st.EarlyStoppingListener):
    def on_round(self, progress):
        if progress.round == 8:
            assert psutil.Process().parent().name() == "java"
            psutil.Process().parent().kill()
            os.kill(os.getpid(), signal.SIGKILL)


def fit(spark, directory, *listeners, epochs=3, **options):
    return blobs.trainer(
        blobs.model(nn.Dropout(0.2)),
        stopping=blobs.epochs(epochs),
        strategy=st.UpdatesStrategy.diloco(2, snapshot_rounds=7),
        checkpoint_dir=directory,
        listeners=listeners,
        **options,
    ).fit(blobs.frame(spark, 250), validation=0.2)


@pytest.mark.long
def test_a_killed_driver_resumes_to_the_same_weights(spark, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = sessions.submit_command(**sessions.KINDS["local"])
    root = Path(__file__).parents[3]
    killed = subprocess.run(
        [*command, tmp_path / "program.py", tmp_path / "run"],
        env=sessions.submit_environment() | {"PYTHONPATH": str(root)},
        cwd=tmp_path,
        timeout=240,
    )
    assert killed.returncode == -signal.SIGKILL

    events = faults.Events()
    resumed = fit(spark, tmp_path / "run", events)
    whole = fit(spark, None)
    assert events.events[1] == ("round", 7)
    assert resumed.scores == whole.scores
    blobs.assert_same_weights(resumed.last_model, whole.last_model, tolerance=0)
    blobs.assert_same_weights(st.load_best(tmp_path / "run", whole.last_model), whole.best_model, 0)

    longer = fit(spark, tmp_path / "run", epochs=4, workers=1)
    assert (longer.run.workers, longer.total_epochs) == (1, 4)
    assert longer.scores[:3] == whole.scores


def test_continuing_keeps_the_counters_and_the_validation_rows(spark):
    stopping = st.EarlyStoppingConfig([lambda history: history[-1].epoch_done], score="accuracy")
    trainer = blobs.trainer(stopping=stopping)
    first = trainer.fit(blobs.frame(spark, 100), blobs.frame(spark, 30, seed=1))
    second = trainer.fit(blobs.frame(spark, 60, seed=2), continue_from=first)
    assert (second.total_epochs, second.history[-1].examples) == (2, 160)
    assert (second.run.validation_rows, second.scores[0]) == (30, first.scores[0])
