"""A worker's rows packed into numbered blocks, which Spark caches and a round picks from."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from sparktrain.core import watchdog
from sparktrain.core.errors import RowsChanged
from sparktrain.data.loading import Splitter
from sparktrain.data.sampler import SamplerConfig
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shard import Arrays
from sparktrain.data.summary import ShardSummary
from sparktrain.net import pickling
from sparktrain.spark import tasks
from sparktrain.spark.broadcast import Broadcast
from sparktrain.spark.rows.frames import arrays_of, training_first
from sparktrain.worker import relay
from sparktrain.worker.evaluation import objective_for, try_rows
from sparktrain.worker.failure import CAUGHT, Failure
from sparktrain.worker.spec import RoundSpec

# Training blocks count from 0. Each worker's last row is its summary, or its failure.
SUMMARY = -1
VALIDATION = -2
ONLY_SUMMARY = f"part = {SUMMARY}"


def pack(
    batches: tasks.Batches, broadcast: Broadcast, timeout: float, block_rows: int
) -> tasks.Batches:
    rank = tasks.context().partitionId()
    outcome: ShardSummary | Failure
    try:
        with watchdog.time_limit(timeout), relay.capturing():
            spec = tasks.unpack(broadcast)
            splitter = Splitter(spec.plan)
            with tasks.on_task_device(spec.device) as device:
                # Bad rows are refused now, rather than in some later round.
                check = partial(try_rows, spec, objective_for(spec, device), in_place=True)
                pieces = training_first(watchdog.waiting_for(batches), spec.plan, splitter, check)
                for block, rows in _cut(pieces, block_rows):
                    with watchdog.waiting():
                        yield tasks.chunk(rank, block, _packed(rows))
                del spec, check, pieces
        outcome = replace(splitter.finish(), task_id=tasks.context().taskAttemptId())
    except CAUGHT as error:
        outcome = Failure.of(error, rank)
    tasks.drain(batches)
    yield tasks.chunk(rank, SUMMARY, pickling.dumps(outcome))


def _cut(
    pieces: Iterable[tuple[bool, pa.RecordBatch]], block_rows: int
) -> Iterator[tuple[int, pa.RecordBatch]]:
    """A block may come in several pieces, each of a few megabytes at most."""
    done = 0
    for is_validation, rows in pieces:
        most = max(1, len(rows) * tasks.PART_BYTES // max(1, rows.nbytes))
        while len(rows):
            piece = rows.slice(
                0, most if is_validation else min(most, block_rows - done % block_rows)
            )
            yield VALIDATION if is_validation else done // block_rows, piece
            rows = rows.slice(len(piece))
            done += len(piece)


def _packed(rows: pa.RecordBatch) -> bytes:
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
        writer.write_batch(rows)
    return sink.getvalue().to_pybytes()


def unpacked(
    chunks: Iterable[tasks.Chunk], expected: ShardSummary, plan: ReadPlan
) -> Iterator[tuple[int, Arrays]]:
    for _, block, payload in chunks:
        if block != SUMMARY:
            yield block, arrays_of(pa.ipc.open_stream(payload).read_next_batch(), plan)
            continue
        found = pickle.loads(payload)
        if isinstance(found, Failure):
            found.throw("while it read its rows again")
        if not found.repeats(expected):
            raise RowsChanged(
                "Spark had lost a worker's rows, or may not cache them, and the DataFrame gave "
                "other rows or another order when it was computed again. Write it to a table, or "
                "checkpoint it, before the fit."
            )


def round_filter(
    round_spec: RoundSpec, sampler: SamplerConfig, sizes: Sequence[int], block_rows: int
) -> str:
    """An SQL condition for the blocks of a round. Spark skips cached data by ranges, not sets."""
    wanted = sampler.blocks_of(sizes, round_spec.epoch, round_spec.steps, block_rows)
    blocks = np.unique(np.concatenate([np.array([SUMMARY]), *wanted]))
    runs = np.split(blocks, np.flatnonzero(np.diff(blocks) > 1) + 1)
    return " OR ".join(f"(part >= {run[0]} AND part <= {run[-1]})" for run in runs)
