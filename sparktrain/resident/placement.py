"""Keeping a fixed number of workers on whatever task slots there are.

A task hosts one worker or several, which then take their local steps in turn. So a fit starts with
the slots that it can get, never holds some while it waits for others, and moves workers when slots
go or come. EasyScale (Li et al., SC 2023) does the same on GPUs.
"""

import math
import time
from collections.abc import Mapping, Sequence

from sparktrain.core import timeline
from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import Cancelled, SparkTrainError
from sparktrain.core.log import log
from sparktrain.data.shuffle import Assignment
from sparktrain.data.summary import ShardSummary
from sparktrain.net import pickling
from sparktrain.resident.nccl import NcclChoice
from sparktrain.resident.requests import Request, Requests
from sparktrain.resident.scheduler import CannotStart, Scheduler
from sparktrain.resident.source import NoRows
from sparktrain.resident.worker_group import POLL_SECONDS, Task, TaskLost, WorkerGroup

# How long to wait for a slot that was just freed, where doing without it costs little.
_FREED_SECONDS = 5
_MOST_STANDBYS = 64
# How long workers on a draining executor wait for a snapshot, which would spare them a replay.
_DRAIN_SECONDS = 5
_DRAIN_POLL_SECONDS = 1

Summaries = dict[int, ShardSummary]


class Drained(Exception):
    """Some tasks must leave their executors. That is no failure."""


class Placement:
    """Which task hosts which workers.

    While some task hosts several, standby tasks queue for the slots that are lacking. That is also
    what makes dynamic allocation add executors.
    """

    def __init__(self, scheduler: Scheduler, cluster: Cluster, workers: int) -> None:
        self._scheduler = scheduler
        self._cluster = cluster
        self._workers = workers
        self._requests = Requests(scheduler, cluster)
        self._standbys: Request | None = None
        self._tasks: list[Task] = []
        self._joined: WorkerGroup | None = None
        self._vacancies = 0
        self._may_spread = True
        self._failed_moves = 0
        self._logged_tasks = workers
        self.nccl = NcclChoice(cluster.transport)
        self._watched_at = time.monotonic()

    @property
    def is_spreading(self) -> bool:
        """Whether more slots would be used."""
        return self._may_spread and len(self._tasks) < self._workers

    def is_current(self, group: WorkerGroup | None) -> bool:
        return group is self._joined

    def group(self) -> WorkerGroup:
        """All tasks, in one process group."""
        if self._joined is None:
            group = WorkerGroup(self._tasks, self._cluster, self._watch)
            self.nccl.join(group, is_beside_another=False)
            self._joined = group
        if len(self._tasks) != self._logged_tasks:
            self._logged_tasks = len(self._tasks)
            log.info("%d workers run in %d task slot(s)", self._workers, len(self._tasks))
        self._request_standbys()
        return self._joined

    def leave_draining(self, after_seconds: float) -> None:
        """Give up the tasks whose executors have been draining for so long, and raise `Drained`."""
        latest = time.monotonic() - after_seconds
        leaving = [task for task in self._tasks if (task.draining_since or math.inf) <= latest]
        for task in leaving:
            task.is_lost = True
            log.debug("%s moves, because its executor is being decommissioned", task)
        if leaving:
            raise Drained

    def _watch(self) -> None:
        self._scheduler.check_cancelled()
        if (now := time.monotonic()) - self._watched_at < _DRAIN_POLL_SECONDS:
            return
        self._watched_at = now
        self._requests.take_arrivals(0)
        standbys = list(self._standbys.tasks.values()) if self._standbys else []
        draining = self._scheduler.draining([task.handle for task in self._tasks + standbys])
        if any(task.handle in draining for task in standbys):
            self._withdraw_standbys()
            self._request_standbys()
        for task in self._tasks:
            if task.handle in draining:
                task.draining_since = task.draining_since or now
        self.leave_draining(_DRAIN_SECONDS)

    def reset(self) -> None:
        """After a failure: end the tasks that are lost, and bring the others to rest."""
        self._joined = None
        # Or they would take the slots that are about to be freed.
        self._withdraw_standbys()
        # Ending a frozen task first closes the sockets on which its peers wait.
        self._retire([task for task in self._tasks if task.is_lost])
        WorkerGroup(self._tasks, self._cluster, self._watch).reset()
        self._retire([task for task in self._tasks if task.is_lost])

    def release(self) -> None:
        """End all tasks, and so drop all rows."""
        self._withdraw_standbys()
        self._retire(list(self._tasks))
        for request in self._requests:
            self._requests.withdraw(request)

    def fill(self) -> Summaries:
        """Find a task for each worker that has none. Returns the rows that were loaded."""
        while missing := self._missing():
            try:
                if loaded := self._host(missing):
                    return loaded
            except (TaskLost, SparkTrainError) as error:
                self._scheduler.check_cancelled()
                if isinstance(error, CannotStart) or not self._scheduler.fall_back(error):
                    raise
                self.reset()
        return {}

    def can_speed_up(self, factor: float) -> bool:
        """Whether standbys have come that would make rounds more than `factor` times as fast."""
        if self._standbys is None:
            return False
        self._requests.take_arrivals(0)
        loads = [len(task.ranks) for task in self._tasks]
        return lowest_load(loads, len(self._standbys.tasks)) * factor < max(loads)

    def spread(self, expected: Sequence[ShardSummary]) -> None:
        """Move workers to the standbys' slots. If that fails, they stay where they are.

        Where a few new tasks would read the whole table, all tasks end instead, for `fill`.
        """
        self._move(expected)
        if self._joined is None:
            self.reset()  # Those that helped to read may have been cut short.
        else:
            self._request_standbys()

    def _move(self, expected: Sequence[ShardSummary]) -> None:
        assert self._standbys is not None
        slots = len(self._standbys.tasks)
        load = lowest_load([len(task.ranks) for task in self._tasks], slots)
        moving = sorted(rank for task in self._tasks for rank in task.ranks[load:])
        self._withdraw_standbys()
        if self._needs_new_readers and min(slots, len(moving)) < len(self._tasks):
            self.release()
            return
        try:
            new, loaded = self._start_tasks(moving, min(slots, len(moving)), _FREED_SECONDS)
        except (TaskLost, CannotStart) as error:
            log.debug("the workers %s stay where they are: %s", moving, error)
            self._failed_moves += 1
            if self._failed_moves > self._cluster.max_retries:
                self._stop_spreading("several moves in a row have failed")
            return
        except Cancelled:
            raise
        except (SparkTrainError, NoRows) as error:
            self._stop_spreading(str(error) or "the table is empty now")
            return
        if not all_match(loaded, expected):
            self._retire(new)
            self._stop_spreading("the DataFrame gave other rows when it was computed again")
            return
        for task in self._tasks:
            task.ranks = task.ranks[:load]
        self._tasks += new
        self._joined = None
        self._failed_moves = 0

    def _stop_spreading(self, reason: str) -> None:
        self._may_spread = False
        log.warning("this fit will not use further task slots: %s", reason)

    @property
    def _needs_new_readers(self) -> bool:
        """Whether any load reads the whole table, and running tasks can take no part in it."""
        source = self._scheduler.source
        return source.reads_whole_table and source.needs_input

    def _missing(self) -> list[int]:
        hosted = {rank for task in self._tasks for rank in task.ranks}
        return [rank for rank in range(self._workers) if rank not in hosted]

    def _host(self, ranks: list[int]) -> Summaries:
        """Load these ranks in new tasks or, if no slot comes, in old ones, or only make room."""
        if self._tasks and self._needs_new_readers:
            self.release()
            return {}
        needs_input = self._scheduler.source.needs_input
        slots = self._vacancies if self._tasks else self._scheduler.slots()
        patience = self._cluster.startup_timeout
        if self._tasks and not needs_input:
            patience = min(patience, _FREED_SECONDS)
        try:
            new, loaded = self._start_tasks(ranks, max(1, min(slots, len(ranks))), patience)
        except CannotStart as error:
            if not self._tasks:
                raise
            log.warning("the other tasks take over the workers %s: %s", ranks, error.reason)
            self._vacancies = 0
            if not needs_input:
                return self._load_in_old_tasks(ranks)
            # A running task's input cannot grow, so some give their slots to new ones.
            self._retire(tasks_to_replace(self._tasks, self._workers))
            return {}
        if self._tasks:
            self._joined = None
        self._tasks += new
        self._vacancies = 0
        return loaded

    def _load_in_old_tasks(self, ranks: list[int]) -> Summaries:
        before = {task: task.ranks for task in self._tasks}
        for rank in ranks:
            min(self._tasks, key=lambda task: len(task.ranks)).ranks += (rank,)
        group = WorkerGroup(self._tasks, self._cluster, self._watch)
        try:
            loaded = self._load(group, [task.ranks[len(before[task]) :] for task in group.tasks])
        except BaseException:
            for task, hosted in before.items():
                task.ranks = hosted
            raise
        self._joined = group
        return loaded

    @timeline.phase("loading")
    def _load(self, group: WorkerGroup, assignment: Assignment) -> Summaries:
        self.nccl.join(group, self._joined is not None)
        reader = pickling.dumps_with_code(self._scheduler.source.reader(assignment))
        return {rank: summary for part in group.load(reader) for rank, summary in part.items()}

    def _start_tasks(
        self, ranks: list[int], size: int, patience: float
    ) -> tuple[list[Task], Summaries]:
        """Load the ranks in `size` new tasks, or in as many as get a slot."""
        while True:
            assignment = [tuple(ranks[index::size]) for index in range(size)]
            request = self._requests.add(assignment, with_rows=True)
            try:
                with timeline.phase("waiting"):
                    self._requests.wait_for(request, patience, bool(self._tasks))
                if len(request.tasks) == size:
                    for index, task in request.tasks.items():
                        task.ranks = assignment[index]
                    return self._load_new(request)
            except BaseException:
                self._requests.withdraw(request)
                raise
            size = len(request.tasks)
            self._requests.withdraw(request)

    def _load_new(self, request: Request) -> tuple[list[Task], Summaries]:
        """The running tasks read their share too, if they can, and keep none of it."""
        helping = [] if self._scheduler.source.needs_input else self._tasks
        if helping:
            self._joined = None
        group = WorkerGroup([*helping, *request.tasks.values()], self._cluster, self._watch)
        assignment = [() if task in helping else task.ranks for task in group.tasks]
        try:
            loaded = self._load(group, assignment)
        except TaskLost:
            # The scheduler may know why, such as an error in the query that gives the rows.
            time.sleep(POLL_SECONDS)
            request.launch.check([index for index, task in request.tasks.items() if task.is_lost])
            raise
        if not self._tasks:
            self._joined = group
        return [task for task in group.tasks if task not in helping], loaded

    def _request_standbys(self) -> None:
        if self._standbys is None and self.is_spreading:
            lacking = min(self._workers - len(self._tasks), _MOST_STANDBYS)
            self._standbys = self._requests.add([()] * lacking, with_rows=False)

    def _withdraw_standbys(self) -> None:
        if self._standbys is not None:
            self._requests.withdraw(self._standbys)
            self._standbys = None

    def _retire(self, tasks: Sequence[Task]) -> None:
        """End these tasks, and leave the others of their launches running."""
        if tasks:
            self._joined = None
        self._vacancies += sum(task in self._tasks for task in tasks)
        self._tasks = [task for task in self._tasks if task not in tasks]
        for task in tasks:
            if task.is_lost:
                task.launch.cancel_task(task.handle)
            task.close()
        for request in self._requests:
            launched = request.tasks.values()
            if any(t in tasks for t in launched) and not any(t in self._tasks for t in launched):
                self._requests.withdraw(request)


def all_match(loaded: Mapping[int, ShardSummary], expected: Sequence[ShardSummary]) -> bool:
    return all(summary.repeats(expected[rank]) for rank, summary in loaded.items())


def lowest_load(loads: Sequence[int], new_tasks: int) -> int:
    """The fewest workers that the busiest task can have, if workers move only to new tasks."""
    fits = (
        limit
        for limit in range(1, max(loads) + 1)
        if sum(max(0, load - limit) for load in loads) <= new_tasks * limit
    )
    return next(fits)


def tasks_to_replace(tasks: Sequence[Task], workers: int) -> list[Task]:
    """The fewest whose successors can host all other workers too, without being the busiest."""
    limit = math.ceil(workers / len(tasks))
    by_load = sorted(tasks, key=lambda task: len(task.ranks))
    for count in range(1, len(tasks)):
        if workers - sum(len(task.ranks) for task in by_load[count:]) <= count * limit:
            return by_load[:count]
    return by_load
