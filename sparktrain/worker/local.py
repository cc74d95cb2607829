"""The engine that runs every worker in the driver's own process, in turn."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from typing import TypeVar

import numpy as np
import pyarrow as pa
import torch

from sparktrain.core.devices import CPU
from sparktrain.core.records import Position
from sparktrain.core.seeding import global_generators
from sparktrain.data.keys import ids_of
from sparktrain.data.loading import Piece, load_shards
from sparktrain.data.sampler import generator
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shard import Arrays
from sparktrain.data.summary import ShardSummary
from sparktrain.model.copying.building import Describe
from sparktrain.model.metrics.scoring import Scores
from sparktrain.model.weights import Tensors
from sparktrain.updates.snapshot import Snapshot
from sparktrain.worker import failure, relay
from sparktrain.worker.engine import Capabilities, Engine
from sparktrain.worker.evaluation import objective_for, try_rows
from sparktrain.worker.host import WorkerHost
from sparktrain.worker.spec import RoundSpec, Setup, WorkerReport, WorkerSpec
from sparktrain.worker.witness import Examination
from sparktrain.worker.worker import Worker

T = TypeVar("T")

_PIECE_ROWS = 10_000
# Gives the rows of a rank, among so many.
PieceReader = Callable[[int, int], Iterable[Piece]]


class LocalEngine:
    """A `WorkerHost` with all ranks and no peers."""

    capabilities = Capabilities("local")

    def __init__(
        self, spec: WorkerSpec, read: PieceReader, workers: int, device: torch.device = CPU
    ) -> None:
        self._host = WorkerHost(Worker(rank, device) for rank in range(workers))
        self.shards: list[ShardSummary] = []
        with self._naming_the_worker(failure.BEFORE_TRAINING):
            spec = spec.with_built_model()
            # A model is moved in place, and the driver's must stay on the CPU.
            trial = spec if device == CPU else spec.copy()
            check = partial(try_rows, trial, objective_for(trial, device))
            for worker in self._host.workers:
                self._host.active_rank = worker.rank
                worker.shards = load_shards(spec.plan, read(worker.rank, workers), check)
                self.shards.append(worker.shards.summary)

    def on_worker(self, describe: Describe) -> torch.nn.Module:
        return describe()

    def start(self, spec: WorkerSpec, setup: Setup, snapshot: Snapshot) -> None:
        with _in_this_thread():
            self._host.start(spec.with_built_model().copy(), setup, snapshot)

    def rounds(
        self, specs: Sequence[RoundSpec], deadline: float | None = None
    ) -> Iterator[list[WorkerReport]]:
        return map(self.round, specs)

    def round(self, round_spec: RoundSpec) -> list[WorkerReport]:
        with self._naming_the_worker(failure.in_round(round_spec.round)):
            return self._host.round(round_spec)

    def score(self, position: Position) -> tuple[Scores, list[float]]:
        with self._naming_the_worker(failure.WHILE_SCORING):
            scores, seconds = zip(*self._host.score(position), strict=True)
        return reduce(Scores.merge, scores), list(seconds)

    def examine(self, examination: Examination[T], all_rows: bool) -> list[T]:
        with self._naming_the_worker(failure.WHILE_SCORING):
            return self._host.examine(examination)

    def weights(self) -> Tensors:
        return self._host.weights()

    def snapshot(self) -> Snapshot:
        self._host.share_state()
        return self._host.snapshot()

    def close(self) -> None:
        self._host = WorkerHost(Worker(worker.rank, CPU) for worker in self._host.workers)

    @contextmanager
    def _naming_the_worker(self, when: str) -> Iterator[None]:
        try:
            with _in_this_thread():
                yield
        except (Exception, SystemExit) as error:
            failure.Failure.of(error, self._host.active_rank).throw(when, error)


@contextmanager
def _in_this_thread() -> Iterator[None]:
    """A search in another thread takes its seed from torch's generator, which workers reseed."""
    with global_generators, torch.random.fork_rng(devices=[]), relay.capturing(on_executor=False):
        yield


@dataclass(frozen=True)
class LocalLauncher:
    """Gives each fit a new `LocalEngine`. `tables` are the training and any validation rows."""

    spec: WorkerSpec
    tables: Sequence[pa.Table]
    workers: int

    def launch(self) -> Engine:
        return LocalEngine(self.spec, partial(_pieces, self.spec.plan, self.tables), self.workers)

    def release(self, engine: Engine) -> None:
        engine.close()


def _pieces(
    plan: ReadPlan, tables: Sequence[pa.Table], rank: int, workers: int
) -> Iterator[tuple[bool, Arrays]]:
    for is_validation, table in enumerate(tables):
        part = table.select(plan.columns).take(_dealt(plan, table, rank, workers))
        for batch in part.to_batches(_PIECE_ROWS) if len(part) else ():
            yield bool(is_validation), dict(zip(part.column_names, batch.columns, strict=True))


def _dealt(plan: ReadPlan, table: pa.Table, rank: int, workers: int) -> np.ndarray:
    """A rank's rows. Unshuffled, row or group i goes to worker i mod n, as on Spark."""
    if plan.sampler is None or plan.group_column is None or not len(table):
        rows = np.arange(len(table))
        if plan.shuffle:
            generator(plan.seed).shuffle(rows)
        return rows[rank::workers]
    ids = ids_of(plan.sampler, table[plan.group_column].combine_chunks())
    groups = pa.array(ids).dictionary_encode().indices.to_numpy()
    if plan.shuffle:
        groups = generator(plan.seed).permutation(groups.max() + 1)[groups]
    rows = groups.argsort(kind="stable")
    return rows[groups[rows] % workers == rank]
