"""The engine for workers that cannot reach each other: each round is a Spark job."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from sparktrain.core.log import log
from sparktrain.core.records import Position
from sparktrain.model.copying.skeleton import held_weights, outline_of
from sparktrain.model.inventory import FLAGS
from sparktrain.model.metrics.scoring import Scores
from sparktrain.model.weights import Tensors
from sparktrain.spark import faults, session, tasks
from sparktrain.spark.broadcast import on_executor
from sparktrain.spark.gathering import Reduction, gather
from sparktrain.spark.jobs import blocks, round_task
from sparktrain.spark.jobs.cache import RowCache
from sparktrain.updates.model_state import changed_names
from sparktrain.updates.snapshot import Snapshot
from sparktrain.updates.update import StateAverager
from sparktrain.worker import failure
from sparktrain.worker.engine import Capabilities
from sparktrain.worker.spec import RoundSpec, Setup, WorkerReport, WorkerSpec
from sparktrain.worker.witness import Examination
from sparktrain.worker.worker import Worker, has_late_hooks

T = TypeVar("T")

_SMALL_BYTES = 2**21


class RoundEngine:
    """The driver holds the one lasting replica, and applies each round's result to it."""

    capabilities = Capabilities("jobs", cheap_rounds=False, keeps_state=False)

    def __init__(self, rows: RowCache) -> None:
        self.shards = rows.shards
        self.on_worker = rows.on_worker
        self.close = rows.close
        self._rows = rows

    def start(self, spec: WorkerSpec, setup: Setup, snapshot: Snapshot) -> None:
        self._spec = spec
        self._user_states: dict[int, bytes] = {}
        self._setup = setup
        self._start_replica(snapshot, {*snapshot.weights, *snapshot.only(*FLAGS)})
        self._snapshot = self._worker.synchronizer.snapshot()
        self._warn_of_a_small_heap()

    def _start_replica(self, snapshot: Snapshot, changed: set[str]) -> None:
        spec = replace(self._spec, config=replace(self._spec.config, compile=False), listeners=())
        spec = (
            spec.with_built_model()
            if _changed_beyond_skeleton(spec.model, changed)
            else spec.copy()
        )
        self._worker = Worker(0, torch.device("cpu"))
        self._worker.start(spec, self._setup, snapshot)

    def _prepare_for(self, averager: StateAverager) -> None:
        if _changed_beyond_skeleton(self._worker.replica.model, changed := changed_names(averager)):
            log.debug("training changes frozen parameters or attributes, so the driver needs them")
            self._start_replica(self._snapshot, changed)

    def _warn_of_a_small_heap(self) -> None:
        size = self._update_bytes()
        heap = session.driver_heap_bytes(self._rows.spark)
        if size > heap / 4:
            log.warning(
                "each round moves up to %d MiB a worker through Spark's JVM, "
                "whose heap is %d MiB. It will spill to disk, and may run out of memory. %s",
                size // 2**20,
                heap // 2**20,
                faults.MORE_HEAP,
            )

    def _update_bytes(self) -> int:
        return self._worker.synchronizer.update_bytes + _SMALL_BYTES

    def rounds(
        self, specs: Sequence[RoundSpec], deadline: float | None = None
    ) -> Iterator[list[WorkerReport]]:
        return map(self.round, specs)

    def round(self, round_spec: RoundSpec) -> list[WorkerReport]:
        strategy = self._setup.strategy
        before = self._snapshot.weights | self._snapshot.raw_weights()
        sizes = [shard.training.rows for shard in self.shards]
        reduction = Reduction(
            round_task.Outcome.join,
            self._update_bytes(),
            partial(round_task.Outcome.merged, strategy=strategy),
        )
        wanted = blocks.round_filter(round_spec, self._setup.sampler, sizes, self._rows.block_rows)
        outcome = self._run(
            wanted, round_task.take_round, self._round_input(), reduction, round_spec
        )
        self._user_states = outcome.user_states
        self._prepare_for(outcome.update.averager)
        valid = self._worker.apply(round_spec, outcome.update).valid
        self._snapshot = self._worker.synchronizer.snapshot()
        if has_late_hooks(self._spec, strategy):
            applied = valid and outcome.update.values is not None
            self._finish_hooks(round_spec, outcome.reports, before if applied else None)
        return [replace(report, valid=valid) for report in outcome.reports]

    def score(self, position: Position) -> tuple[Scores, list[float]]:
        reduction = Reduction(round_task.join_scores, _SMALL_BYTES)
        sent = (self.weights(), self.shards, position)
        return self._run("part < 0", round_task.score, sent, reduction)

    def examine(self, examination: Examination[T], all_rows: bool) -> list[T]:
        wanted = "true" if all_rows else f"part >= {blocks.SUMMARY} AND part <= 0"
        sent = (examination, self.weights(), self.shards, self._setup.examined)
        return self._run(wanted, round_task.examine, sent, Reduction(operator.add, _SMALL_BYTES))

    def weights(self) -> Tensors:
        return self._snapshot.weights

    def snapshot(self) -> Snapshot:
        return self._snapshot

    def _round_input(self) -> round_task.RoundInput:
        needed = self._worker.synchronizer.needed_for_steps(self._snapshot)
        states = self._user_states
        return round_task.RoundInput(
            self._setup, self.shards, self._rows.block_rows, needed, states
        )

    def _finish_hooks(
        self, round_spec: RoundSpec, reports: list[WorkerReport], before: Tensors | None
    ) -> None:
        names = self._worker.replica.named
        after = self._snapshot.weights | self._snapshot.raw_weights()
        updates = before and {name: after[name] - before[name] for name in names}
        # Listeners may have written every parameter.
        size = 2 * self._worker.synchronizer.update_bytes + _SMALL_BYTES
        reduction = Reduction(round_task.Outcome.join, size)
        late = self._run(
            blocks.ONLY_SUMMARY,
            round_task.finish_hooks,
            (self._round_input(), updates),
            reduction,
            round_spec,
        )
        self._user_states = late.user_states
        if late.late_changes:
            self._prepare_for(late.late_changes)
            self._worker.adopt_late_changes(late.late_changes)
            self._snapshot = self._worker.synchronizer.snapshot()
        for report, addition in zip(reports, late.reports, strict=True):
            report.records += addition.records

    def _run(
        self,
        wanted: str,
        work: Callable[..., Any],
        sent: Any,
        reduction: Reduction,
        *round_spec: RoundSpec,
    ) -> Any:
        """One job in which each worker gets the blocks that are `wanted`, and `sent`."""
        rows = self._rows
        spec = rows.broadcast_of(self._spec)
        timeout = rows.cluster.exchange_timeout
        with rows.sending(sent) as broadcast:
            answers = rows.blocks.where(wanted).mapInArrow(
                on_executor(tasks.answer, spec, timeout, work, broadcast, *round_spec), tasks.CHUNKS
            )
            purpose = f"run round {round_spec[0].round}" if round_spec else "score"
            when = failure.in_round(round_spec[0].round) if round_spec else failure.WHILE_SCORING
            return gather(answers, len(self.shards), reduction, purpose, when, rows.cluster)


def _changed_beyond_skeleton(model: torch.nn.Module, changed: set[str]) -> bool:
    """Whether the model is a skeleton, and training has changed something that it does not hold."""
    return bool(changed and outline_of(model) and changed - held_weights(model).keys())
