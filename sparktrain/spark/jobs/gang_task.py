"""A task of a barrier job: it meets its peers, reads its workers' rows, and runs a stretch."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby

import torch

from sparktrain.core import watchdog
from sparktrain.core.errors import ConfigError
from sparktrain.data.loading import Shards
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shard import ShardWriter
from sparktrain.data.summary import ShardSummary
from sparktrain.net import pickling
from sparktrain.net.mesh import Mesh, PeerLost, PeerSilent, Port
from sparktrain.net.tls import Credentials
from sparktrain.spark import private_apis, tasks
from sparktrain.spark.broadcast import Broadcast
from sparktrain.spark.jobs import blocks
from sparktrain.updates.collectives import Communicator
from sparktrain.worker import stretch
from sparktrain.worker.host import WorkerHost
from sparktrain.worker.spec import WorkerSpec
from sparktrain.worker.stretch import Account
from sparktrain.worker.worker import Worker

_Peers = Callable[[], Mesh | None]
# A peer comes to the meeting only after its imports.
_IMPORT_SECONDS = 60


@dataclass(frozen=True)
class GangSpec:
    size: int
    credentials: Credentials
    ports: range
    heartbeat_timeout: float
    stall_timeout: float


def serve(
    batches: tasks.Batches, meeting: GangSpec, spec: Broadcast, sent: Broadcast
) -> tasks.Batches:
    silences: list[PeerSilent] = []
    with _meeting(meeting) as peers:
        arguments = (meeting.size, sent, peers, silences)
        chunks = list(tasks.answer(batches, spec, meeting.stall_timeout, _run, *arguments))
    # Spark ends the other tasks only if one fails, and a frozen one would never return.
    if silences:
        raise silences[0]
    yield from chunks


def try_meeting(batches: tasks.Batches, meeting: GangSpec) -> tasks.Batches:
    """Returns a list with the reason, if the peers cannot be reached."""
    reasons = []
    with _meeting(meeting) as peers:
        try:
            peers()
        except PeerLost as error:
            reasons.append(f"the workers cannot reach each other ({error})")
    tasks.drain(batches)
    yield from tasks.chunks(tasks.context().partitionId(), pickling.dumps(reasons))


def _run(
    batches: tasks.Batches,
    spec: WorkerSpec,
    device: torch.device,
    size: int,
    sent: Broadcast,
    peers: _Peers,
    silences: list[PeerSilent],
) -> Account:
    order, summaries = tasks.unpack(sent)
    shards = _shards(batches, spec.plan, summaries)
    workers = [Worker(rank, device, rows) for rank, rows in shards.items()]
    account = Account()
    try:
        with watchdog.waiting():
            communicator = Communicator(peers(), sends_sums=size < len(summaries))
        stretch.run(WorkerHost(workers, communicator), spec, order, account)
    except PeerLost as error:
        account.lost = f"the workers lost each other ({error})"
        silences += [error] if isinstance(error, PeerSilent) else []
    if account.error and device.type != "cpu":
        private_apis.retire_python_worker()  # As after an error that ends the task.
    return account


def _shards(
    batches: tasks.Batches, plan: ReadPlan, summaries: Sequence[ShardSummary]
) -> dict[int, Shards]:
    shards = {}
    for rank, chunks in groupby(tasks.rows_of(batches), key=lambda chunk: chunk[0]):
        summary = summaries[rank]
        writers = [ShardWriter(plan, dict(summary.shapes)) for _ in range(2)]
        for block, arrays in blocks.unpacked(chunks, summary, plan):
            writers[block == blocks.VALIDATION].append(arrays)
        shards[rank] = Shards(writers[0].finish(), writers[1].finish(), summary)
    return shards


@contextmanager
def _meeting(meeting: GangSpec) -> Iterator[_Peers]:
    """Spark takes a second to gather the addresses, so the task goes on meanwhile."""
    patience = min(meeting.stall_timeout + _IMPORT_SECONDS, threading.TIMEOUT_MAX)
    deadline = time.monotonic() + patience

    def outcome() -> Future[Mesh | None]:
        if not wait([met], deadline - time.monotonic()).done:  # Spark's own limit is a year.
            raise PeerSilent(f"a task did not come to the meeting within {patience:g} s")
        return met

    with ExitStack() as held:
        thread = ThreadPoolExecutor(1)
        met = thread.submit(_meet, meeting, held)
        thread.shutdown(wait=False)
        yield lambda: outcome().result()
        # After an error of its own, a task still meets the others, who would wait for it.
        outcome()


def _meet(meeting: GangSpec, held: ExitStack) -> Mesh | None:
    if meeting.size == 1:
        return None
    from pyspark import BarrierTaskContext  # The Connect-only client lacks it.

    context = BarrierTaskContext.get()
    index = context.partitionId()
    hosts = [info.address.rpartition(":")[0].strip("[]") for info in context.getTaskInfos()]
    try:
        port = Port(hosts[index], meeting.ports, meeting.credentials)
    except ConfigError as error:
        context.allGather(f"0 {error}")  # Or the others would wait for this task.
        raise PeerLost(str(error)) from error
    with closing(port):
        gathered = [
            text.split(" ", 1) for text in context.allGather(f"{port.number} {uuid.uuid4().hex}")
        ]
        if faults := [text for number, text in gathered if number == "0"]:
            raise PeerLost(faults[0])
        addresses = [(host, int(number)) for host, (number, _) in zip(hosts, gathered, strict=True)]
        mesh, heartbeats = (
            held.enter_context(closing(port.meet(f"{kind}{gathered[0][1]}", index, addresses)))
            for kind in "mh"
        )
    held.enter_context(mesh.watched(heartbeats, meeting.heartbeat_timeout, meeting.stall_timeout))
    return mesh
