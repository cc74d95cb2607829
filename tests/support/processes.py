"""A pool of plain processes in place of Spark, so that the resident engine runs without a JVM."""

import contextlib
import gc
import itertools
import multiprocessing
import operator
import os
import pickle
import time
from dataclasses import dataclass

import torch

import sparktrain as st
from sparktrain.core import watchdog
from sparktrain.core.errors import Cancelled
from sparktrain.data.loading import load_shards
from sparktrain.driver.fit import Fit
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.warm_start import earlier_fit
from sparktrain.net import pickling
from sparktrain.net.tls import ConnectionLost, port_range
from sparktrain.resident import task
from sparktrain.resident.engine import ResidentEngine
from sparktrain.resident.server import DriverServer
from sparktrain.resident.worker_group import TaskLost
from tests.support.shards import pieces_of

FORKS = multiprocessing.get_context("fork")
# A process's first optimizer takes a second of imports, which forks then inherit.
torch.optim.SGD([torch.zeros(1)], lr=0.1)


class TableSource:
    """Row i goes to rank i mod n, as on the local engine without shuffling. Loads are logged."""

    def __init__(self, tables, plan, workers, log, needs_input):
        self.tables = tables
        self.plan = plan
        self.workers = workers
        self.log = log
        self.needs_input = needs_input
        self.reads_whole_table = not needs_input

    def reader(self, assignment):
        def read(batches, index, peers, check):
            if self.needs_input:
                assert list(batches) == [assignment[index]]
            with self.log.with_name("readers").open("a") as log:
                log.write(f"{len(assignment)}\n" * (index == 0))
            with self.log.open("a") as log:
                log.writelines(f"{rank} {os.getpid()}\n" for rank in assignment[index])
            return {r: load_shards(self.plan, self._pieces(r), check) for r in assignment[index]}

        return read

    def _pieces(self, rank):
        for is_validation, table in enumerate(self.tables):
            rows = table.select(self.plan.columns).take(list(range(rank, len(table), self.workers)))
            watchdog.count_rows(len(rows))
            yield from ((is_validation, piece) for piece in pieces_of(rows))


@dataclass(eq=False)
class Attempt:
    launch: object
    index: int
    handle: int
    process: object = None
    cancelled: bool = False

    @property
    def is_running(self):
        return self.process is not None and self.process.is_alive()

    @property
    def is_queued(self):
        return self.process is None and not self.cancelled

    def cancel(self):
        self.cancelled = True
        if self.process is not None:
            self.process.kill()
            self.process.join()


class Pool:
    """A scheduler and a launcher. Tasks queue for `size` slots, of which others hold `busy`."""

    def __init__(self, size, folder, workers, needs_input=True, busy=0, **cluster):
        self.size = size
        self.busy = busy
        self.attempts = []
        self.drained = []
        self.is_cancelled = False
        self._log = folder / "loads"
        self._workers = workers
        self._needs_input = needs_input
        self._cluster = st.Cluster(**{"startup_timeout": 1} | cluster)
        self._handles = itertools.count()

    def load(self, spec, tables):
        self.source = TableSource(tables, spec.plan, self._workers, self._log, self._needs_input)
        self._pickled_spec = pickling.dumps_with_code(spec)
        self.engine = ResidentEngine(self, spec, self._cluster, self._workers)
        self.engine.load()

    def fit(self, model, config, stopping, *tables, warm_start=None, **options):
        """The first fit loads the tables. Later ones run on the same engine."""
        fit_config = FitConfig(model, config, stopping, **options).for_fit(operator.call)
        type_of = lambda name: tables[0].schema.field(name).type  # noqa: E731
        spec = fit_config.worker_spec(type_of, "cpu", len(tables) > 1)
        if not hasattr(self, "engine"):
            self.load(spec, tables)
        return Fit(fit_config, spec, earlier_fit(None, warm_start)).run(Lender(self.engine))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.close()
        assert not any(attempt.is_running or attempt.is_queued for attempt in self.attempts)

    def loads(self):
        """For each rank, the processes that have loaded it."""
        lines = [tuple(map(int, line.split())) for line in self._log.read_text().splitlines()]
        return [[pid for r, pid in lines if r == rank] for rank in range(self._workers)]

    def readers(self):
        """For each load, how many tasks shared it."""
        return list(map(int, self._log.with_name("readers").read_text().split()))

    def resize(self, size):
        """The newest tasks lose their slots. New slots are taken before this returns."""
        self.size = size
        for attempt in [attempt for attempt in self.attempts if attempt.is_running][size:]:
            attempt.cancel()
        self.schedule(wait=True)

    def speculate(self):
        """Start a second attempt of the first task."""
        first = self.attempts[0]
        self.attempts.append(Attempt(first.launch, first.index, first.handle))
        self.resize(self.size + 1)

    def schedule(self, wait=False):
        free = self.size - self.busy - sum(attempt.is_running for attempt in self.attempts)
        starting = [attempt for attempt in self.attempts if attempt.is_queued][: max(0, free)]
        callers = self._server.arrivals.qsize() + len(starting)
        for attempt in starting:
            attempt.process = FORKS.Process(target=self._run, args=(attempt,))
            attempt.process.start()
        while wait and self._server.arrivals.qsize() < callers:
            time.sleep(0.005)

    def _run(self, attempt):
        gc.freeze()  # Or a collection would copy all the pages that it inherited.
        launch = attempt.launch
        cpu = contextlib.nullcontext(torch.device("cpu"))
        batches = iter([launch.assignment[attempt.index]])
        resources = task.Resources(lambda: pickle.loads(self._pickled_spec), lambda _: cpu, batches)
        with contextlib.suppress(ConnectionLost):
            task.serve(launch.info, attempt.index, attempt.handle, resources)

    def open(self):
        self._server = DriverServer("127.0.0.1", "127.0.0.1", port_range(self._cluster.port, 16))
        return self._server

    def launch(self, info, assignment, with_rows):
        launch = Launch(self, info, assignment)
        self.attempts += [Attempt(launch, i, next(self._handles)) for i in range(len(assignment))]
        self.schedule()
        return launch

    def slots(self):
        return self.size

    def has_idle_slots(self):
        return False

    def expects_a_slot(self, launch):
        return False

    def check_cancelled(self, seconds=0):
        if self.is_cancelled:
            raise Cancelled("the tasks were cancelled")

    def draining(self, handles):
        return [attempt.handle for attempt in self.drained if attempt.handle in handles]

    def fall_back(self, error):
        return False

    def working(self):
        return contextlib.nullcontext()

    def close(self):
        self._server.close()


@dataclass
class Lender:
    engine: object

    def launch(self):
        return self.engine

    def release(self, engine):
        pass


@dataclass(eq=False)
class Launch:
    pool: Pool
    info: object
    assignment: list

    @property
    def _attempts(self):
        return [attempt for attempt in self.pool.attempts if attempt.launch is self]

    def check(self, indices):
        self.pool.schedule()
        if any(a.index in indices and a.process and not a.is_running for a in self._attempts):
            raise TaskLost("a process ended")

    def is_preparing(self):
        return False

    def check_progress(self):
        pass

    def running(self):
        return sum(attempt.is_running for attempt in self._attempts)

    def cancel_task(self, handle):
        self.cancel_others([a.handle for a in self._attempts if a.handle != handle])

    def cancel_others(self, handles):
        for attempt in self._attempts:
            if attempt.handle not in handles:
                attempt.cancel()

    def close(self, seconds):
        for attempt in self._attempts:
            if attempt.process is not None:
                attempt.process.join(seconds)
            attempt.cancel()
