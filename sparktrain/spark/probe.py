"""A quick look before the long job: a few rows through the model, on an executor."""

from contextlib import suppress

import torch

from sparktrain.core.log import log
from sparktrain.data.parquet import Unreadable
from sparktrain.spark import adapters, tasks
from sparktrain.spark.async_job import AsyncJob
from sparktrain.spark.broadcast import Broadcast, on_executor
from sparktrain.spark.plans import Plan
from sparktrain.spark.rows.frames import HEAD_ROWS, SplitFrames, head_of
from sparktrain.worker import failure
from sparktrain.worker.evaluation import objective_for, try_rows
from sparktrain.worker.spec import WorkerSpec

_PATIENCE_SECONDS = 15
# Workers read this much Parquet in seconds, and try the model themselves. Footers give its rows.
_QUICKLY_READ_BYTES = 2**30
_MOST_COUNTED_FILES = 256


def probe(tables: SplitFrames, broadcast: Broadcast, most_rows: int, timeout: float) -> int | None:
    """The table's rows, counted up to `most_rows`; None if looking would not be quick.

    Where workers filter the rows themselves, the count is from before the filter.
    """
    scans = tables.scans
    if not isinstance(scans, Unreadable) and scans[0].size <= _QUICKLY_READ_BYTES:
        with suppress(Unreadable):
            return scans[0].count(most_rows, _MOST_COUNTED_FILES)
    adapter = adapters.of(tables.spark)
    # A small table's load shows a mistake as soon, unless it calls the user's Python for each row.
    if not most_rows and tables.is_small and Plan.RUNS_PYTHON not in adapter.plan(tables.frames[0]):
        return None
    if tables.is_wide or Plan.WAITS in adapter.plan(tables.sample):
        return None
    head = tables.sample.coalesce(1).limit(max(most_rows, HEAD_ROWS))
    answers = head.mapInArrow(
        on_executor(tasks.answer, broadcast, timeout, _try_head), tasks.CHUNKS
    )
    job = AsyncJob(tables.spark, "try a batch", answers.collect)
    if not job.wait(_PATIENCE_SECONDS):
        job.cancel()
        log.debug("the first rows are slow to come, so the model is tried on them while loading")
        return None
    rows = next(tasks.opened(job.result()), 0)
    if isinstance(rows, failure.Failure):
        rows.throw(failure.BEFORE_TRAINING)
    return rows


def _try_head(batches: tasks.Batches, spec: WorkerSpec, device: torch.device) -> int:
    rows = 0
    for batch in batches:
        if not rows and (shard := head_of(batch, spec.plan)) is not None:
            # In place only the scores are tried, and a fit without validation rows has none.
            try_rows(spec, objective_for(spec, device), shard, in_place=spec.validates)
        rows += len(batch)
    return rows
