"""A session is left as it was found."""

import contextlib
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import sparktrain as st
from sparktrain.spark import private_apis
from sparktrain.spark.resident import scheduler, slots
from tests.support import blobs, faults

pytestmark = pytest.mark.spark


def python_workers():
    children = psutil.Process().children(recursive=True)
    found = [(child, child.as_dict(["cmdline"])["cmdline"] or []) for child in children]
    return [child for child, words in found if "-m" in words and "daemon" in " ".join(words)]


def holdings(spark):
    gc.collect()
    context = spark.sparkContext
    files = [(w.pid, fd) for w in python_workers() for fd in Path(f"/proc/{w.pid}/fd").iterdir()]
    maps = [m.path for worker in python_workers() for m in worker.memory_maps()]
    deleted = [
        path for path in [*maps, *(os.readlink(fd) for _, fd in files)] if "(deleted)" in path
    ]
    # An idle Python worker keeps its last task's broadcast, until its next task.
    broadcasts = [path for path in deleted if path.startswith(context._temp_dir)]
    assert len(broadcasts) <= 2 * len(python_workers())
    return {
        "threads": threading.active_count(),
        "listening": sum(c.status == "LISTEN" for c in psutil.Process().net_connections()),
        "cached": context._jsc.getPersistentRDDs().size(),
        "views": len(spark.catalog.listTables()),
        "broadcast files": sum(path.is_file() for path in Path(context._temp_dir).iterdir()),
        "tags": len(context.getJobTags()),
        "scratch": len(deleted) - len(broadcasts),
    }


def test_many_fits_leave_nothing_behind(spark):
    # Large enough to be broadcast.
    model = blobs.model(nn.Linear(8, 8192), nn.Linear(8192, 8))
    frame = blobs.frame(spark, 40)

    def fit_in_every_way():
        for engine in ("resident", "jobs"):
            blobs.trainer(model, stopping=blobs.epochs(1), engine=engine).fit(frame)
        with pytest.raises(st.TrainingError):
            blobs.trainer(model, listeners=[faults.Sabotage(lambda: 1 / 0, 1)]).fit(frame)

    fit_in_every_way()
    before = holdings(spark)
    descriptors = psutil.Process().num_fds()
    for _ in range(2):
        fit_in_every_way()
    after = holdings(spark)
    assert all(after[name] <= before[name] for name in before), (before, after)
    assert after["scratch"] == 0
    assert psutil.Process().num_fds() <= descriptors + 2


def broadcast_files(spark):
    return {path for path in Path(spark.sparkContext._temp_dir).iterdir() if path.is_file()}


def test_predicting_again_with_one_model_sends_it_once(spark):
    model = blobs.model(nn.Linear(8, 8192), nn.Linear(8192, 8))
    frame = blobs.frame(spark, 4)
    before = broadcast_files(spark)
    frames = [st.predict(model, frame, features="x") for _ in range(20)]
    assert len(broadcast_files(spark) - before) <= 1
    assert frames[0].collect() == frames[-1].collect()


@pytest.mark.long
def test_a_predicted_model_lives_as_long_as_a_frame_needs_it(spark):
    model = blobs.model(nn.Linear(8, 2**16), nn.Linear(2**16, 8))  # 4 MiB
    frame = blobs.frame(spark, 4)
    before = broadcast_files(spark)
    derived = st.predict(model, frame, features="x").select("prediction").limit(4)
    expected = model(torch.from_numpy(blobs.arrays(4)[0])).detach()
    for _ in range(20):
        model[-1].bias.data += 1
        # Not first(), after which Spark ends the Python worker, and the next imports torch again.
        st.predict(model, frame, features="x").collect()
    # In the background, all go but the one in use, the latest two, and under 16 MiB of others.
    deadline = time.monotonic() + 30
    while len(broadcast_files(spark) - before) > 1 + 2 + 3:
        assert time.monotonic() < deadline, len(broadcast_files(spark) - before)
        time.sleep(0.1)
    found = torch.tensor([row.prediction for row in derived.collect()])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.long
def test_a_workers_memory_is_flat_over_hundreds_of_rounds(spark):
    class EmitMemory(st.TrainingListener):
        def on_epoch_end(self, step):
            if step.worker == 0:
                step.emit(psutil.Process().memory_info().rss)

    model = blobs.model(nn.Linear(8, 8192), nn.Linear(8192, 8))
    events = faults.Events()
    blobs.trainer(
        model,
        stopping=blobs.epochs(6),
        strategy=st.UpdatesStrategy(local_steps=1),
        listeners=[EmitMemory(), events],
    ).fit(blobs.frame(spark, 1000))
    # One copy of the model for each of these 200 rounds would be 110 MB.
    assert events.records[-1] - events.records[1] < 20e6


@pytest.mark.on("local", "tight")
def test_torch_gets_the_tasks_cpus_and_the_worker_its_settings_back(spark, tmp_path):
    """A direct read runs as an RDD's tasks, which must get the Python workers of queries."""

    class EmitThreads(st.TrainingListener):
        def on_epoch_start(self, step):
            step.emit((os.getpid(), torch.get_num_threads()))

    def on_both_workers(action):
        def run(batches):
            import pyarrow as pa

            list(batches)
            yield pa.RecordBatch.from_pydict({"pid": [os.getpid()], "found": [str(action())]})

        frame = spark.range(2, numPartitions=2).mapInArrow(run, "pid long, found string", True)
        # Spark takes idle workers in turn, and may have more than two.
        return dict(row for _ in range(3) for row in frame.collect())

    events = faults.Events()
    pq.write_table(blobs.table(40), tmp_path / "rows.parquet")
    rows = spark.read.parquet(str(tmp_path))
    on_both_workers(lambda: (torch.set_num_threads(3), torch.manual_seed(5)))
    try:
        blobs.trainer(listeners=[EmitThreads(), events]).fit(rows)
        found = on_both_workers(lambda: (torch.get_num_threads(), torch.initial_seed()))
    finally:
        on_both_workers(lambda: torch.set_num_threads(1))
    cpus = int(spark.conf.get("spark.task.cpus", "1"))
    assert {threads for _, threads in events.records} == {cpus}
    assert {found[pid] for pid, _ in events.records} == {"(3, 5)"}


def test_fits_in_parallel_threads_take_turns(spark):
    frame = blobs.frame(spark, 100)
    # Built here, because threads share the generator that draws the weights.
    trainers = [blobs.trainer() for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda trainer: trainer.fit(frame), trainers)
    assert first.run.engine == second.run.engine == "resident"
    blobs.assert_same_weights(first.last_model, second.last_model, tolerance=0)


@pytest.mark.long
def test_fits_that_each_get_one_of_two_slots_both_finish(spark, monkeypatch):
    frame = blobs.frame(spark, 100)
    launched = []
    expected = blobs.trainer().fit(frame)
    collect = scheduler.private_apis.collect_partition
    both_planned = threading.Barrier(4)

    def first_tasks_first(rows, index):
        launched.append(index)
        if len(launched) <= 4:
            both_planned.wait(60)
            time.sleep(index)
        return collect(rows, index)

    # As in two programs, neither knows of the other.
    monkeypatch.setattr(slots, "reserved", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(scheduler.SparkScheduler, "slots", lambda _: 2)
    monkeypatch.setattr(scheduler.private_apis, "collect_partition", first_tasks_first)
    trainers = [blobs.trainer(engine="resident") for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda trainer: trainer.fit(frame), trainers))
    for result in results:
        blobs.assert_same_weights(result.last_model, expected.last_model)
    assert len(launched) > 4


def test_a_task_that_spark_gives_up_on_ends_no_other_job_of_its_launch(spark, tmp_path):
    def run(index):
        (tmp_path / f"began {index}").touch()
        awaited = tmp_path / ("began 0" if index else "failed")
        deadline = time.monotonic() + 30
        while not awaited.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return 1 / (1 - index)

    rows = private_apis.pinned_rdd(spark.sparkContext.parallelize([0, 1], 2).map(run))
    with ThreadPoolExecutor(1) as thread:
        survivor = thread.submit(private_apis.collect_partition, rows, 0)
        with pytest.raises(Exception, match="ZeroDivisionError"):
            private_apis.collect_partition(rows, 1)
        (tmp_path / "failed").touch()
        assert survivor.result() == [1]
