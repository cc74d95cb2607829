"""Asking the scheduler for tasks, and waiting for them to call the driver."""

import queue
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from sparktrain.core.cluster import Cluster
from sparktrain.data.shuffle import Assignment
from sparktrain.resident.scheduler import CannotStart, Scheduler
from sparktrain.resident.task import ConnectionInfo
from sparktrain.resident.worker_group import Launch, Task

# An arrival ends the wait at once. Each look at the launch takes the JVM from its work.
_POLL_SECONDS = 0.5
# How long tasks that have a slot wait for those of their launch that have none.
_STRAGGLER_SECONDS = 2
# What a task gets, at least, to take an idle slot and for its imports. Spark's status may show a
# slot as idle for many seconds after a task took it.
_IMPORT_SECONDS = 45
# Tasks that end by themselves leave their Python workers warm; cancelled ones are killed.
_EXIT_SECONDS = 2


@dataclass(eq=False)
class Request:
    """A launch, and those of its tasks that have called in, by index."""

    launch: Launch
    size: int
    tasks: dict[int, Task] = field(default_factory=dict)


class Requests:
    """The launches that have not been withdrawn, and the port where their tasks call in."""

    def __init__(self, scheduler: Scheduler, cluster: Cluster) -> None:
        self._scheduler = scheduler
        self._cluster = cluster
        self._server = scheduler.open()
        self._requests: dict[str, Request] = {}

    def __iter__(self) -> Iterator[Request]:
        return iter(list(self._requests.values()))

    def add(self, assignment: Assignment, with_rows: bool) -> Request:
        cluster = self._cluster
        beat = min(1.0, cluster.heartbeat_timeout / 5, cluster.exchange_timeout / 5)
        token = uuid.uuid4().hex
        server = self._server
        info = ConnectionInfo(
            server.address, server.credentials, server.ports, token, beat, cluster.exchange_timeout
        )
        request = Request(self._scheduler.launch(info, assignment, with_rows), len(assignment))
        self._requests[token] = request
        return request

    def wait_for(self, request: Request, patience: float, has_tasks: bool) -> None:
        """Until all its tasks have called in, or some have and the others are not likely to."""
        launch = request.launch
        since = had_room_at = time.monotonic()
        most_running = 0
        while True:
            called = len(request.tasks)
            self.take_arrivals(_POLL_SECONDS)
            if len(request.tasks) == request.size:
                return
            if len(request.tasks) > called:
                since = time.monotonic()
                continue
            self._scheduler.check_cancelled()
            launch.check([index for index in range(request.size) if index not in request.tasks])
            if launch.is_preparing():
                launch.check_progress()
                since = time.monotonic()
                continue
            if (running := launch.running()) > most_running:
                most_running = running
                since = time.monotonic()
            if not (running or called or has_tasks) and self._scheduler.expects_a_slot(launch):
                since = time.monotonic()
            elif running > called or self._scheduler.has_idle_slots():
                had_room_at = time.monotonic()
                limit = max(self._cluster.startup_timeout, _IMPORT_SECONDS)
                if had_room_at - since > limit:
                    break
            else:
                limit = _STRAGGLER_SECONDS if called else patience
                # One look is not enough: the last idle slot may just have gone to this launch.
                if time.monotonic() - max(since, had_room_at) > limit:
                    break
        if called:
            return
        if running:
            host, port = self._server.address
            raise CannotStart(
                f"no worker called the driver at {host}:{port} within {limit:g} s",
                "Check their executors, or use engine='jobs'.",
            )
        raise CannotStart(
            f"no task slot was free within {limit:g} s",
            "Wait for the other jobs, add executors, or raise Cluster(startup_timeout=).",
        )

    def take_arrivals(self, seconds: float) -> None:
        while True:
            try:
                token, index, handle, connection = self._server.arrivals.get(timeout=seconds)
            except queue.Empty:
                return
            seconds = 0
            if (request := self._requests.get(token)) is None:
                connection.close()
            elif index in request.tasks:
                request.tasks[index].duplicates.append(connection)
            else:
                connection.channel.timeout = self._cluster.heartbeat_timeout
                request.tasks[index] = Task(request.launch, handle, connection)

    def withdraw(self, request: Request) -> None:
        self.take_arrivals(0)
        self._requests = {t: other for t, other in self._requests.items() if other is not request}
        healthy = [task.handle for task in request.tasks.values() if not task.is_lost]
        try:
            if len(healthy) < request.size:
                # First, so that tasks in the queue do not start in the slots that come free.
                request.launch.cancel_others(healthy)
        finally:
            for task in request.tasks.values():
                task.close()
            request.launch.close(_EXIT_SECONDS if healthy else 0)
