"""The tasks of a job that runs one round. Each starts from nothing, so Spark may retry it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from time import perf_counter

import numpy as np
import torch

from sparktrain.data.sampler import Blocks, ShardLoader
from sparktrain.data.shard import Arrays, Decoder, ShardWriter, with_whole_groups
from sparktrain.data.summary import ShardSummary
from sparktrain.model.hooks import moved_step
from sparktrain.model.metrics.scoring import Scores
from sparktrain.model.weights import load_weights
from sparktrain.spark import tasks
from sparktrain.spark.broadcast import Broadcast
from sparktrain.spark.jobs import blocks
from sparktrain.updates.snapshot import Snapshot
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.updates.update import GlobalUpdate, LocalUpdate, StateAverager, merge
from sparktrain.worker import user_state
from sparktrain.worker.evaluation import objective_for, score_shards
from sparktrain.worker.spec import RoundSpec, Setup, WorkerReport, WorkerSpec
from sparktrain.worker.witness import Subject
from sparktrain.worker.worker import Worker


@dataclass(frozen=True)
class RoundInput:
    """What the driver sends with a round.

    `user_states` holds what `user_state.saved` gave in each worker's previous task.
    """

    setup: Setup
    shards: Sequence[ShardSummary]
    block_rows: int
    snapshot: Snapshot
    user_states: dict[int, bytes]


@dataclass
class Outcome:
    """What some workers bring back from a round."""

    reports: list[WorkerReport]
    user_states: dict[int, bytes] = field(default_factory=dict)
    update: LocalUpdate | GlobalUpdate | None = None
    late_changes: StateAverager = field(default_factory=StateAverager)

    def join(self, other: "Outcome") -> "Outcome":
        self.reports += other.reports
        self.user_states |= other.user_states
        self.late_changes.add(other.late_changes)
        if isinstance(self.update, LocalUpdate) and isinstance(other.update, LocalUpdate):
            self.update.add(other.update)
        return self

    def merged(self, strategy: UpdatesStrategy) -> "Outcome":
        assert isinstance(self.update, LocalUpdate)
        return replace(self, update=merge(self.update, strategy))


def take_round(
    batches: tasks.Batches,
    spec: WorkerSpec,
    device: torch.device,
    broadcast: Broadcast,
    round_spec: RoundSpec,
) -> Outcome:
    sent = tasks.unpack(broadcast)
    rank = tasks.context().partitionId()
    first = user_state.digests(spec)
    spec, _ = user_state.restored(spec, sent.user_states.get(rank))
    began = perf_counter()
    summary = sent.shards[rank]
    held = set()
    writer = ShardWriter(spec.plan, dict(summary.shapes))
    for block, arrays in blocks.unpacked(tasks.rows_of(batches), summary, spec.plan):
        writer.append(arrays)
        held.add(block)
    sampler = sent.setup.sampler
    held_blocks = Blocks(np.array(sorted(held), dtype=np.int64), sent.block_rows)
    shard = replace(writer.finish(), plan=spec.training_plan)
    prefetcher = spec.prefetcher(device)
    loader = ShardLoader(shard, sampler, rank, summary.training.rows, held_blocks, prefetcher)
    reading = perf_counter() - began
    worker = _started(spec, device, sent, rank)
    local = worker.train(round_spec, loader, share_state=True).detached()
    worker.finish_prefetching()
    report = worker.report
    if report.steps:
        report.steps[0] = report.steps[0]._replace(
            data_seconds=report.steps[0].data_seconds + reading
        )
    report.bytes_sent = local.nbytes
    step = worker.last_step if worker.has_late_hooks else None
    return Outcome([report], {rank: worker.saved_state(first, step)}, local)


def finish_hooks(
    _: tasks.Batches,
    spec: WorkerSpec,
    device: torch.device,
    broadcast: Broadcast,
    round_spec: RoundSpec,
) -> Outcome:
    """The hooks that follow the optimizer, which for gradient updates runs after the exchange."""
    sent, updates = tasks.unpack(broadcast)
    rank = tasks.context().partitionId()
    first = user_state.digests(spec)
    spec, step = user_state.restored(spec, sent.user_states.get(rank))
    worker = _started(spec, device, sent, rank)
    if step is not None:
        worker.last_step = moved_step(step, spec.model, worker.report.records, device)
    worker.end_steps(round_spec, updates and {name: t.to(device) for name, t in updates.items()})
    changes = worker.late_changes().on_cpu()
    return Outcome([worker.report], {rank: worker.saved_state(first)}, late_changes=changes)


def score(
    batches: tasks.Batches, spec: WorkerSpec, device: torch.device, broadcast: Broadcast
) -> tuple[Scores, list[float]]:
    began = perf_counter()
    weights, shards, position = tasks.unpack(broadcast)
    rank = tasks.context().partitionId()
    load_weights(spec.model, weights)
    objective = objective_for(spec, device)
    objective.move_to(position, rank, len(shards))
    decoder = Decoder(spec.plan, dict(shards[rank].shapes))
    pieces = with_whole_groups(spec.plan, _arrays(batches, shards[rank], spec))
    scores = score_shards(spec, objective, map(decoder.in_memory, pieces), rank)
    return scores, [perf_counter() - began]


def examine(
    batches: tasks.Batches, spec: WorkerSpec, device: torch.device, broadcast: Broadcast
) -> list[object]:
    examination, weights, shards, examined = tasks.unpack(broadcast)
    rank = tasks.context().partitionId()
    if rank not in examined:
        return []
    decoder = Decoder(spec.plan, dict(shards[rank].shapes))
    pieces = _arrays(batches, shards[rank], spec)
    return [examination(Subject(spec, weights, device, map(decoder.in_memory, pieces)))]


def join_scores(
    first: tuple[Scores, list[float]], second: tuple[Scores, list[float]]
) -> tuple[Scores, list[float]]:
    return first[0].merge(second[0]), first[1] + second[1]


def _arrays(batches: tasks.Batches, summary: ShardSummary, spec: WorkerSpec) -> Iterator[Arrays]:
    return (arrays for _, arrays in blocks.unpacked(tasks.rows_of(batches), summary, spec.plan))


def _started(spec: WorkerSpec, device: torch.device, sent: RoundInput, rank: int) -> Worker:
    worker = Worker(rank, device)
    worker.start(spec, sent.setup, sent.snapshot, in_place=True)
    return worker
