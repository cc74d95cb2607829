"""A resident task: it loads the rows of some ranks, and carries out the driver's commands."""

import contextlib
import gc
import pickle
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import torch
import torch.distributed as dist

from sparktrain.core import watchdog
from sparktrain.core.devices import identity_of
from sparktrain.core.records import Position
from sparktrain.data.loading import Shards
from sparktrain.data.parquet import Unreadable
from sparktrain.data.summary import ShardSummary
from sparktrain.model.metrics.scoring import Scores
from sparktrain.net.connection import Connection
from sparktrain.net.mesh import Mesh, PeerLost, Port
from sparktrain.net.process_group import Gloo, Nccl
from sparktrain.net.tls import Address, ConnectionLost, Credentials
from sparktrain.resident.server import RendezvousStore
from sparktrain.updates.collectives import Communicator
from sparktrain.updates.snapshot import Held, Snapshot, SnapshotPatch
from sparktrain.worker import relay
from sparktrain.worker.evaluation import objective_for, try_rows
from sparktrain.worker.failure import CAUGHT, Failure
from sparktrain.worker.host import WorkerHost
from sparktrain.worker.spec import RoundSpec, WorkerReport, WorkerSpec
from sparktrain.worker.witness import Examination
from sparktrain.worker.worker import Worker

_STACK_FRAMES = 12
# Of models. A collection can take as long as a small trial's epoch, so it waits for this much.
_MOST_DROPPED_BYTES = 2**22


@dataclass(frozen=True)
class ConnectionInfo:
    """`token` names the tasks that were launched together. Spark's job groups are not reliable."""

    address: Address
    credentials: Credentials
    ports: range
    token: str
    heartbeat_seconds: float
    stall_seconds: float


@dataclass(frozen=True)
class GroupSpec:
    """How some tasks form a group. Each has an entry in `assignment` and in `addresses`."""

    name: str
    assignment: Sequence[tuple[int, ...]]
    addresses: Sequence[Address]
    uses_tls: bool
    uses_nccl: bool


@dataclass(frozen=True)
class Resources:
    """What a task gets from whatever runs it.

    Attributes:
        spec: A fresh copy of the spec that the rows are tried on while they load.
        on_device: Enters the task's device, given `WorkerSpec.device`.
        batches: The task's input.
    """

    spec: Callable[[], WorkerSpec]
    on_device: Callable[[str], contextlib.AbstractContextManager[torch.device]]
    batches: Iterable[pa.RecordBatch]


class _DeviceFailed(Exception):
    """Ends a task after an error on a GPU, which may have left CUDA unusable in its process."""


def serve(info: ConnectionInfo, index: int, handle: int, resources: Resources) -> None:
    """Work until the driver closes the connection. Raises `ConnectionLost` if there is none.

    `index` counts the tasks of one launch. With `handle` the driver can cancel this one alone.
    """
    connection = Connection.to_driver(info.address, info.credentials)
    with contextlib.closing(connection), contextlib.suppress(ConnectionLost, _DeviceFailed):
        connection.send("hello", info.token, index, handle)
        with _heartbeats(connection, info), relay.capturing():
            _Commands(connection, info, resources).serve()


@contextlib.contextmanager
def _heartbeats(connection: Connection, info: ConnectionInfo) -> Iterator[None]:
    """Each says whether the task is busy or only waits, or else where it has stalled."""
    over = threading.Event()
    watch = watchdog.Watchdog(info.stall_seconds)
    thread = threading.get_ident()
    rows_before = watchdog.rows_counted()

    def beat() -> None:
        with contextlib.suppress(ConnectionLost):
            while not over.wait(info.heartbeat_seconds):
                is_busy = watch.has_moved() or not watchdog.is_waiting()
                if watch.is_stalled():
                    stack = traceback.format_stack(sys._current_frames()[thread], _STACK_FRAMES)
                    connection.send("stalled", "".join(stack))
                    return
                connection.send("alive", is_busy, watchdog.rows_counted() - rows_before)

    threading.Thread(target=beat, name="sparktrain heartbeat", daemon=True).start()
    try:
        yield
    finally:
        over.set()


def _size_of(model: torch.nn.Module) -> int:
    return sum(t.numel() * t.itemsize for t in (*model.parameters(), *model.buffers()))


class _Commands:
    """Each public method but `serve` is a command of the driver, and returns the reply.

    A task outlives a command that fails, and keeps its rows. It leaves its peers then, so that
    none waits for it, and the driver has them all `reset` and `join` again. On a GPU it ends
    instead of answering that, and the driver replaces it.
    """

    def __init__(self, connection: Connection, info: ConnectionInfo, resources: Resources) -> None:
        self._connection = connection
        self._info = info
        self._resources = resources
        self._exit = contextlib.ExitStack()
        self._entered_device: torch.device | None = None
        self._has_failed_on_gpu = False
        self._port: Port | None = None
        self._membership = contextlib.ExitStack()
        self._unused_spec: WorkerSpec | None = None
        self._shards: dict[int, Shards] = {}
        self._ranks: Sequence[int] = (0,)
        self._peers = Communicator()
        self._started: WorkerHost | None = None
        self._dropped_bytes = 0

    def serve(self) -> None:
        with self._exit:
            try:
                with contextlib.suppress(ConnectionLost):
                    self._answer_commands()
            finally:
                self._leave()
                self._unused_spec = None
            if self._has_failed_on_gpu:
                raise _DeviceFailed

    def _answer_commands(self) -> None:
        while True:
            with watchdog.waiting():
                command, *arguments = self._connection.receive()
            # Only now, when the driver has read the error.
            if self._has_failed_on_gpu:
                return
            self._send(*self._outcome(command, arguments))

    def _outcome(self, command: str, arguments: list[Any]) -> tuple[str, Any]:
        outcome: tuple[str, Any]
        try:
            # The driver tells the answer to `reset` from those to the commands before it.
            return "reset" if command == "reset" else "done", getattr(self, command)(*arguments)
        except PeerLost as error:
            outcome = ("peer lost", str(error))
        except ConnectionLost:
            raise
        except CAUGHT as error:
            rank = self._started.active_rank if self._started else self._ranks[0]
            outcome = ("failed", Failure.of(error, rank))
            device = self._entered_device
            is_on_gpu = device is not None and device.type != "cpu"
            self._has_failed_on_gpu = is_on_gpu and not isinstance(error, Unreadable)
        self.reset()
        return outcome

    def _send(self, kind: str, value: object) -> None:
        with watchdog.waiting():
            self._connection.send(kind, value)

    def _leave(self) -> None:
        self._membership.close()
        if self._started is not None:
            self._started.communicator = Communicator()
        self._peers = Communicator()
        self._started = None

    @property
    def _host(self) -> WorkerHost:
        assert self._started is not None
        return self._started

    @property
    def _device(self) -> torch.device:
        if self._entered_device is None:
            on_device = self._resources.on_device(self._trial_spec().device)
            self._entered_device = self._exit.enter_context(on_device)
        return self._entered_device

    def _trial_spec(self) -> WorkerSpec:
        self._unused_spec = self._unused_spec or self._resources.spec()
        return self._unused_spec

    def reset(self) -> None:
        """Drop the peers and the replicas."""
        self._leave()
        # A traceback may hold the process group, whose open sockets would keep the peers waiting.
        gc.collect()

    def describe(self) -> tuple[str, str | None]:
        """An address that works, and the GPU's identity if NCCL can use it."""
        has_nccl = self._device.type != "cpu" and dist.is_nccl_available()
        gpu = identity_of(self._device) if has_nccl else None
        # The host's name often resolves to loopback; the way to the driver does not.
        return self._connection.channel.local_address, gpu

    def listen(self, address: str) -> int:
        """Open a port for the peers, until the next `join` is over."""
        self._leave()
        self._port = Port(address, self._info.ports, self._info.credentials)
        self._membership.callback(self._port.close)
        return self._port.number

    def join(self, index: int, group: GroupSpec) -> None:
        """Meet the other tasks, and drop the rows of ranks that have moved."""
        size = len(group.assignment)
        mesh = self._meet(index, group) if group.uses_tls and size > 1 else None
        self._leave()
        self._ranks = group.assignment[index]
        self._shards = {rank: self._shards[rank] for rank in self._ranks if rank in self._shards}
        if size == 1:
            return
        peers = (RendezvousStore(self._connection), index, size)
        transport = mesh or Gloo(*peers, group.addresses[index][0])
        self._membership.callback(transport.close)
        nccl = Nccl(*peers) if group.uses_nccl else None
        if nccl is not None:
            self._membership.callback(nccl.close)
            nccl.all_reduce(torch.zeros(1, device=self._device))
        shared = any(len(ranks) > 1 for ranks in group.assignment)
        self._peers = Communicator(transport, nccl, sends_sums=shared)

    def _meet(self, index: int, group: GroupSpec) -> Mesh:
        assert self._port is not None
        with watchdog.waiting():
            mesh = self._port.meet(group.name, index, group.addresses)
        # Within a command the driver speaks only to end it, as when a peer is cut off.
        mesh.interrupt = self._connection.fileno()
        return mesh

    def load(self, pickled_reader: bytes, index: int) -> dict[int, ShardSummary]:
        spec = self._trial_spec()
        check = partial(try_rows, spec, objective_for(spec, self._device))
        batches = watchdog.waiting_for(self._resources.batches)
        loaded = pickle.loads(pickled_reader)(batches, index, self._peers, check)
        self._shards |= loaded
        self._peers.take_bytes_sent()
        return {rank: shards.summary for rank, shards in loaded.items()}

    def _drop_replicas(self) -> None:
        if self._started is None:
            return
        self._started.finish_prefetching()
        self._dropped_bytes += sum(_size_of(worker.spec.model) for worker in self._started.workers)
        self._started = None
        if self._dropped_bytes > _MOST_DROPPED_BYTES:
            self._dropped_bytes = 0
            gc.collect()  # Or earlier fits' replicas could stay beside the new ones.

    def build(self, pickled_describe: bytes) -> torch.nn.Module | None:
        """Rank 0 builds the next fit's model, and returns its skeleton."""
        self._drop_replicas()
        return pickle.loads(pickled_describe)() if 0 in self._ranks else None

    def start(self, pickled: bytes, snapshot: Snapshot) -> None:
        self._drop_replicas()
        spec, setup = pickle.loads(pickled)
        workers = [Worker(rank, self._device, shards) for rank, shards in self._shards.items()]
        self._started = WorkerHost(workers, self._peers)
        if spec is None:
            spec = self._trial_spec()
        else:
            for shards in self._shards.values():
                training, validation, _ = shards.with_plan(spec.plan)
                for shard in (training, validation):
                    try_rows(spec, objective_for(spec, self._device), shard)
        self._unused_spec = None
        self._host.start(spec, setup, snapshot, in_place=True)

    def rounds(self, specs: Sequence[RoundSpec]) -> list[WorkerReport]:
        """Replies after each round, and goes on without an answer unless it was discarded."""
        for spec in specs[:-1]:
            if not (reports := self._host.round(spec))[0].valid:
                return reports
            self._send("done", reports)
        return self._host.round(specs[-1])

    def score(self, position: Position) -> dict[int, tuple[Scores, float]]:
        ranks = (worker.rank for worker in self._host.workers)
        return dict(zip(ranks, self._host.score(position), strict=True))

    def examine(self, examination: Examination[object]) -> list[object]:
        return self._host.examine(examination)

    def patch(self, held: Held, shares_state: bool) -> SnapshotPatch | None:
        if shares_state:
            self._host.share_state()
        if 0 not in self._ranks:
            return None
        patch = self._host.patch(held)
        patch.send_ahead(partial(self._send, "ahead"))
        return patch
