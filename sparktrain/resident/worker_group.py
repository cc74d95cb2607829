"""The driver's side of the tasks that host the workers: commands, replies and signs of life."""

import ipaddress
import selectors
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from sparktrain.core import watchdog
from sparktrain.core.cluster import Cluster
from sparktrain.core.log import log
from sparktrain.net.connection import Connection, Message
from sparktrain.net.tls import HANDSHAKE_SECONDS, ConnectionLost
from sparktrain.resident.server import Rendezvous
from sparktrain.resident.task import GroupSpec
from sparktrain.worker import failure

POLL_SECONDS = 0.2
# After one task reports a broken exchange, how long the one that broke it has to say why.
_GRACE_SECONDS = 2
# How long a task has to notice that its peer is gone. In gloo, one that is cut off never shows.
_RESET_SECONDS = 6
_PROGRESS_SECONDS = 5


class TaskLost(Exception):
    """A fault of the cluster, which another try may not meet."""


class ExchangeBroken(TaskLost):
    """All tasks answer the driver, but not each other."""


class TaskStalled(TaskLost):
    """A task answers, but its work does not advance."""


class Launch(Protocol):
    """Tasks that were launched together, and call `task.serve`: Spark's, or plain processes.

    Each runs as soon as it gets a slot, and outlives the others' failures.
    """

    def check(self, indices: Sequence[int]) -> None:
        """Raise if one of these tasks has ended, or can never start."""

    def is_preparing(self) -> bool:
        """Whether the tasks wait for work that comes before them, such as the source's query."""

    def check_progress(self) -> None:
        """Raise if the source of the rows has stalled."""

    def running(self) -> int:
        """How many have a slot."""

    def cancel_task(self, handle: int) -> None: ...

    def cancel_others(self, handles: Sequence[int]) -> None:
        """Cancel all tasks but these."""

    def close(self, seconds: float) -> None:
        """Cancel the tasks that do not end by themselves in this time."""


@dataclass(eq=False)
class Task:
    """A task that has called in.

    Attributes:
        ranks: The workers that it hosts.
        duplicates: Later attempts of the task, which get no command. Spark would kill this one if
            another attempt ended.
        draining_since: When its executor was found to be on its way out.
    """

    launch: Launch
    handle: int
    connection: Connection
    ranks: tuple[int, ...] = ()
    address: str = ""
    gpu: str | None = None
    rows_loaded: int = 0
    is_lost: bool = False
    draining_since: float | None = None
    duplicates: list[Connection] = field(default_factory=list)

    def __str__(self) -> str:
        if len(self.ranks) == 1:
            return f"worker {self.ranks[0]}"
        return f"the task of the workers {list(self.ranks)}"

    def send(self, command: Message) -> None:
        try:
            self.connection.send_message(command)
        except ConnectionLost:
            # A task with half a command must end. Its last words are read with the replies.
            self.connection.channel.shut_down(socket.SHUT_WR)

    def close(self) -> None:
        for connection in (self.connection, *self.duplicates):
            connection.close()


class WorkerGroup:
    """Tasks that take commands together. A task that is found dead or stuck is marked as lost.

    `watch` is called while replies are awaited, and may end the wait by raising.
    """

    def __init__(self, tasks: Sequence[Task], cluster: Cluster, watch: Callable[[], None]) -> None:
        self.tasks = sorted(tasks, key=lambda task: task.ranks)
        self._cluster = cluster
        self._watch = watch
        self._rendezvous = Rendezvous()
        self._busy_at = 0.0  # When a task last did more than wait.
        self._heard_at: dict[Task, float] = {}
        self._logged_at = 0.0

    def call(self, command: Message, when: str) -> list[Any]:
        """Every task's reply to a command. `when` completes "worker 0 failed ..."."""
        self.send(command)
        return self.replies(when)

    def send(self, command: Message) -> None:
        for task in self.tasks:
            task.send(command)

    def describe(self) -> None:
        """Learn each task's address and GPU."""
        if not all(task.address for task in self.tasks):
            described = self.call(Message.of("describe"), failure.BEFORE_TRAINING)
            for task, (address, gpu) in zip(self.tasks, described, strict=True):
                task.address = address
                task.gpu = gpu

    def join(self, uses_nccl: bool) -> None:
        """Let the tasks form a group, and tell each which ranks it hosts."""
        hosts = self.hosts()
        ports = [0] * len(hosts)
        uses_tls = self._cluster.transport == "tls"
        if uses_tls and len(hosts) > 1:
            for task, host in zip(self.tasks, hosts, strict=True):
                task.send(Message.of("listen", host))
            ports = self.replies(failure.BEFORE_TRAINING)
        assignment = [task.ranks for task in self.tasks]
        addresses = list(zip(hosts, ports, strict=True))
        group = GroupSpec(uuid.uuid4().hex, assignment, addresses, uses_tls, uses_nccl)
        self._rendezvous = Rendezvous()
        for index, task in enumerate(self.tasks):
            task.send(Message.of("join", index, group))
        patience = max(self._cluster.startup_timeout, 2 * HANDSHAKE_SECONDS)
        self.replies(failure.BEFORE_TRAINING, patience)

    def hosts(self) -> list[str]:
        """A task on the driver's host may have come by loopback, which others cannot use."""
        remote = [task for task in self.tasks if not ipaddress.ip_address(task.address).is_loopback]
        if not remote:
            return [task.address for task in self.tasks]
        driver = remote[0].connection.channel.local_address
        return [task.address if task in remote else driver for task in self.tasks]

    def load(self, pickled_reader: bytes) -> list[Any]:
        """Each task's summaries, by rank."""
        for index, task in enumerate(self.tasks):
            task.send(Message.of("load", pickled_reader, index))
        self._logged_at = time.monotonic()
        return self.replies(failure.BEFORE_TRAINING, is_loading=True)

    def replies(
        self,
        when: str,
        timeout: float | None = None,
        is_loading: bool = False,
        take_ahead: Callable[[Any], None] | None = None,
    ) -> list[Any]:
        """Every task's next reply. `take_ahead` gets each piece that is sent ahead of one."""
        replies: dict[Task, Any] = {}
        began = checked_at = time.monotonic()
        broken: tuple[float, str] | None = None
        with self._listening() as selector:
            while len(replies) < len(self.tasks):
                self._watch()
                for key, _ in selector.select(POLL_SECONDS):
                    kind, content = self._read(key.data, when)
                    if kind == "ahead" and take_ahead is not None:
                        take_ahead(content)
                        del content  # Or it would stay in memory beside the next.
                    if kind == "failed":
                        content.throw(when)
                    if kind == "peer lost" and broken is None:
                        broken = (time.monotonic(), f"{key.data} lost its peers ({content})")
                    if kind in ("done", "peer lost"):
                        replies[key.data] = content
                        # Whatever it says next is about a later round.
                        selector.unregister(key.fileobj)
                if (now := time.monotonic()) - checked_at < POLL_SECONDS:
                    continue
                checked_at = now
                if silent := self._silent(selector):
                    silent[0].is_lost = True
                    seconds = now - self._heard_at[silent[0]]
                    raise TaskLost(f"{silent[0]} was silent for {seconds:.0f} s")
                if broken is not None and now - broken[0] > _GRACE_SECONDS:
                    break
                if timeout is not None and now - began > timeout:
                    raise ExchangeBroken(f"no answer within {timeout:g} s")
                if is_loading:
                    self._watch_loading(now)
                elif timeout is None and self._all_wait(selector, self._cluster.exchange_timeout):
                    raise ExchangeBroken(
                        f"the workers waited for each other {when} for longer than "
                        f"Cluster(exchange_timeout={self._cluster.exchange_timeout:g})"
                    )
        if broken is not None:
            raise ExchangeBroken(broken[1])
        return [replies[task] for task in self.tasks]

    def reset(self) -> None:
        """Bring the tasks to rest, whatever they were doing. Those that cannot be are lost."""
        self.send(Message.of("reset"))
        with self._listening() as selector:
            while waiting := [key.data for key in selector.get_map().values()]:
                for key, _ in selector.select(POLL_SECONDS):
                    try:
                        is_over = self._read(key.data, "", serves_store=False)[0] == "reset"
                    except TaskLost:
                        is_over = True
                    if is_over:
                        selector.unregister(key.fileobj)
                        waiting.remove(key.data)
                stuck = self._all_wait(selector, _RESET_SECONDS)
                for task in waiting if stuck else self._silent(selector):
                    task.is_lost = True
                    selector.unregister(task.connection)

    @contextmanager
    def _listening(self) -> Iterator[selectors.BaseSelector]:
        self._busy_at = time.monotonic()
        self._heard_at = dict.fromkeys(self.tasks, self._busy_at)
        with selectors.DefaultSelector() as selector:
            for task in self.tasks:
                selector.register(task.connection, selectors.EVENT_READ, task)
            yield selector

    def _read(self, task: Task, when: str, serves_store: bool = True) -> tuple[str, Any]:
        """The kind and the content of one message."""
        # Until the message is whole: an interrupt within it would leave the stream out of step.
        task.is_lost = True
        try:
            kind, content, *rest = task.connection.receive()
        except ConnectionLost as error:
            raise TaskLost(f"{task} is gone ({error})") from error
        if kind == "stalled":
            raise TaskStalled(
                f"{task} made no progress for {self._cluster.exchange_timeout:g} s {when}, at the "
                f"place below. {watchdog.ADVICE}\n\n{content}"
            )
        task.is_lost = False
        self._heard_at[task] = time.monotonic()
        if kind != "alive" or content:
            self._busy_at = time.monotonic()
        if kind == "alive":
            task.rows_loaded = rest[0]
        elif kind == "set" and serves_store:
            self._rendezvous.set(content, rest[0])
        elif kind == "get" and serves_store:
            self._rendezvous.get(content, task.connection)
        return kind, content

    def _silent(self, selector: selectors.BaseSelector) -> list[Task]:
        readable = {key.data for key, _ in selector.select(0)}
        latest = time.monotonic() - self._cluster.heartbeat_timeout
        awaited = (key.data for key in selector.get_map().values())
        return [task for task in awaited if self._heard_at[task] < latest and task not in readable]

    def _all_wait(self, selector: selectors.BaseSelector, seconds: float) -> bool:
        return time.monotonic() - self._busy_at > seconds and not selector.select(0)

    def _watch_loading(self, now: float) -> None:
        if now - self._busy_at > self._cluster.exchange_timeout:
            self.tasks[0].launch.check_progress()
        if now - self._logged_at > _PROGRESS_SECONDS:
            self._logged_at = now
            if rows := sum(task.rows_loaded for task in self.tasks):
                log.info("loading: %s rows so far", f"{rows:,}")
