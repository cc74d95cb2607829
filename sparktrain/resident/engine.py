"""The fast engine: long tasks hold the workers, which exchange among themselves."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor, nn

from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import TrainingError
from sparktrain.core.log import cleaning_up, log
from sparktrain.core.records import Position
from sparktrain.data.summary import ShardSummary
from sparktrain.model.copying.building import Describe
from sparktrain.model.copying.skeleton import held_weights
from sparktrain.model.metrics.scoring import Scores
from sparktrain.model.weights import Tensors, same
from sparktrain.net import pickling
from sparktrain.net.connection import Message
from sparktrain.resident.placement import Drained, Placement, all_match
from sparktrain.resident.scheduler import CannotStart, Scheduler
from sparktrain.resident.source import NoRows
from sparktrain.resident.worker_group import (
    POLL_SECONDS,
    ExchangeBroken,
    TaskLost,
    TaskStalled,
    WorkerGroup,
)
from sparktrain.updates.snapshot import Snapshot, SnapshotMirror
from sparktrain.updates.spill import Spilled, SpillFile
from sparktrain.worker import failure
from sparktrain.worker.engine import Capabilities, Repartitioned
from sparktrain.worker.spec import RoundSpec, Setup, WorkerReport, WorkerSpec
from sparktrain.worker.witness import Examination

T = TypeVar("T")

# Workers move between snapshots only if the replay takes under a third of the time so far.
_SPEEDUP_WORTH_A_REPLAY = 3


@dataclass
class _Replay:
    """What brings any tasks to the fit's present state."""

    spec: WorkerSpec
    setup: Setup
    snapshot: Snapshot
    rounds: list[RoundSpec] = field(default_factory=list)


class ResidentEngine:
    """Workers that load their rows once, and can then start any number of fits.

    Their number never changes. After a failure or a move, all take the last snapshot and replay the
    rounds since, unseen, so that the weights are those of an undisturbed fit.

    `spec` is the one that the scheduler's tasks have already, and try their rows on.
    """

    capabilities = Capabilities("resident")

    def __init__(
        self, scheduler: Scheduler, spec: WorkerSpec, cluster: Cluster, workers: int
    ) -> None:
        self.shards: list[ShardSummary] = []
        self._scheduler = scheduler
        self._shipped_spec = spec
        self._cluster = cluster
        self._workers = workers
        self._opened: Placement | None = None
        self._replay: _Replay | None = None
        self._ready: WorkerGroup | None = None  # If its workers are in the replay's final state.
        self._needs_reset = False  # A command has failed, or was interrupted.
        self._unread = 0  # Rounds that were sent, and not yet reported.
        self._mirror = SnapshotMirror(Snapshot())
        self._failures = 0
        self._has_stalled = False

    def load(self) -> None:
        with self._scheduler.working():
            self._opened = Placement(self._scheduler, self._cluster, self._workers)
            while not self.shards:
                try:
                    loaded = self._placement.fill()
                    self.shards = [loaded[rank] for rank in range(self._workers)]
                except NoRows:
                    return
                except ExchangeBroken as error:
                    if self._placement.nccl.give_up(error, is_persistent=False):
                        continue
                    raise CannotStart(
                        f"the workers cannot reach each other ({error})",
                        "Open some ports between the executors and name the first in "
                        "Cluster(port=), or use transport='spark'.",
                    ) from error
                except TaskLost as error:
                    self._count_failure(error)

    def on_worker(self, describe: Describe) -> nn.Module:
        pickling.check_picklable({"the model's function": describe})
        command = Message.of("build", pickling.dumps_with_code(describe))
        self._replay = self._ready = None
        self._forget_failures()
        self._abandon_unread()
        while True:
            # The next fit reads `shards` anyway.
            with suppress(Repartitioned):
                found = self._despite_failures(lambda g: g.call(command, failure.WHILE_BUILDING))
                return next(skeleton for skeleton in found if skeleton is not None)

    def start(self, spec: WorkerSpec, setup: Setup, snapshot: Snapshot) -> None:
        if self._replay is None or spec is not self._replay.spec:
            self._forget_failures()
        self._replay = _Replay(spec, setup, snapshot)
        weights = _in_model(spec) | snapshot.weights | snapshot.raw_weights()
        self._mirror = SnapshotMirror(replace(snapshot, weights=weights))
        self._ready = None
        self._abandon_unread()
        self._despite_failures(lambda group: None)

    def rounds(
        self, specs: Sequence[RoundSpec], deadline: float | None = None
    ) -> Iterator[list[WorkerReport]]:
        assert self._replay is not None
        self._abandon_unread()
        for index, spec in enumerate(specs):
            reports = self._despite_failures(partial(self._reports, specs, index), may_move=True)
            self._replay.rounds.append(spec)
            yield reports

    def _reports(
        self, specs: Sequence[RoundSpec], index: int, group: WorkerGroup
    ) -> list[WorkerReport]:
        if not self._unread:
            # Workers that may move must not run ahead.
            sent = specs[index : index + 1] if self._placement.is_spreading else specs[index:]
            group.send(Message.of("rounds", sent))
            self._unread = len(sent)
        replies = group.replies(failure.in_round(specs[index].round))
        self._unread = self._unread - 1 if replies[0][0].valid else 0
        return sorted(chain(*replies), key=lambda report: report.worker)

    def _abandon_unread(self) -> None:
        """A fit that ended early may have left the workers running ahead."""
        if self._unread:
            self._needs_reset = True

    def score(self, position: Position) -> tuple[Scores, list[float]]:
        replies = self._call("score", failure.WHILE_SCORING, position)
        by_rank = {rank: scored for reply in replies for rank, scored in reply.items()}
        scores, seconds = zip(*(by_rank[rank] for rank in sorted(by_rank)), strict=True)
        return reduce(Scores.merge, scores), list(seconds)

    def examine(self, examination: Examination[T], all_rows: bool) -> list[T]:
        return list(chain(*self._call("examine", failure.WHILE_SCORING, examination)))

    def weights(self) -> Tensors:
        return self._fetch(["weights"]).weights

    def snapshot(self) -> Snapshot:
        assert self._replay is not None
        snapshot = self._fetch(Snapshot.part_names(), shares_state=True)
        self._replay = replace(self._replay, snapshot=snapshot, rounds=[])
        self._forget_failures()
        return snapshot

    def close(self) -> None:
        placement = self._opened
        self._opened = None
        try:
            with cleaning_up("stop the workers"):
                if placement is not None:
                    placement.release()
        finally:
            with cleaning_up("close the driver's port"):
                self._scheduler.close()

    @property
    def _placement(self) -> Placement:
        assert self._opened is not None
        return self._opened

    def _call(self, command: str, when: str, *arguments: Any) -> list[Any]:
        message = Message.of(command, *arguments)
        self._abandon_unread()
        return self._despite_failures(lambda group: group.call(message, when))

    def _fetch(self, parts: Sequence[str], shares_state: bool = False) -> Snapshot:
        """Rank 0 sends what the driver lacks of these parts. A failure changes nothing here."""
        request = Message.of("patch", self._mirror.held(parts), shares_state)

        def fetch(group: WorkerGroup) -> Snapshot:
            file = SpillFile()
            ahead: list[Tensor | Spilled] = []
            group.send(request)
            replies = group.replies(
                failure.BETWEEN_ROUNDS, take_ahead=lambda tensor: ahead.append(file.put(tensor))
            )
            return self._mirror.update(next(filter(None, replies)), ahead)

        self._abandon_unread()
        return self._despite_failures(fetch)

    def _despite_failures(self, action: Callable[[WorkerGroup], T], may_move: bool = False) -> T:
        is_moving = False
        with self._scheduler.working():
            while True:
                try:
                    if self._needs_reset:
                        self._ready = None
                        self._unread = 0
                        self._placement.reset()
                    self._needs_reset = True
                    if may_move and not self._unread:
                        self._move_if_worthwhile()
                    result = action(self._ready or self._restore())
                    self._needs_reset = False
                    return result
                except (TaskLost, CannotStart) as error:
                    # An executor may take shuffle files with it, which fails the first new task.
                    if not (is_moving and self._ready is None and isinstance(error, TaskLost)):
                        self._count_failure(error)
                    is_moving = False
                except Drained:
                    is_moving = True
                except NoRows:
                    raise TrainingError("the table was empty when it was read again.") from None

    def _move_if_worthwhile(self) -> None:
        assert self._replay is not None
        if not self._replay.rounds:
            self._placement.leave_draining(after_seconds=0)
        if self._placement.can_speed_up(_SPEEDUP_WORTH_A_REPLAY if self._replay.rounds else 1):
            self._placement.spread(self.shards)
            if not self._placement.is_current(self._ready):
                self._ready = None

    def _restore(self) -> WorkerGroup:
        self._reload()
        group = self._placement.group()
        if self._replay is None:
            return group
        group.call(self._start_command(self._replay), failure.BETWEEN_ROUNDS)
        for spec in self._replay.rounds:
            group.call(Message.of("rounds", [spec]), failure.in_round(spec.round))
        self._ready = group
        return group

    def _reload(self) -> None:
        loaded = self._placement.fill()
        if all_match(loaded, self.shards):
            return
        # Rows that were kept may now be in the new shards too, or in none.
        if len(loaded) < self._workers:
            self._placement.release()
            loaded = self._placement.fill()
        if not all_match(loaded, self.shards):
            self.shards = [loaded[rank] for rank in range(self._workers)]
            raise Repartitioned(self.shards)

    def _start_command(self, replay: _Replay) -> Message:
        is_shipped = replay.spec is self._shipped_spec
        # A strategy may hold the user's own functions too.
        sent = (None if is_shipped else replay.spec.without_schedule(), replay.setup)
        known = _in_model(replay.spec)
        weights = {
            name: tensor
            for name, tensor in replay.snapshot.weights.items()
            if name not in known or not same(tensor, known[name])
        }
        snapshot = replace(replay.snapshot, weights=weights)
        return Message.of("start", pickling.dumps_with_code(sent), snapshot)

    def _forget_failures(self) -> None:
        self._failures = 0
        self._has_stalled = False

    def _count_failure(self, error: Exception) -> None:
        # A cancelled task may be gone before the scheduler says why.
        self._scheduler.check_cancelled(POLL_SECONDS)
        retries = self._cluster.max_retries
        if self._placement.nccl.give_up(error, is_persistent=self._failures >= min(1, retries)):
            return
        self._failures += 1
        if isinstance(error, TaskStalled):
            # A stall that comes back is the code's, and each further try costs the whole time-out.
            if self._has_stalled or self._failures > retries:
                raise TrainingError(str(error)) from error
            self._has_stalled = True
        if self._failures > retries:
            raise TrainingError(failure.gave_up(retries, error)) from error
        log.warning("recovering (%d of %d): %s", self._failures, retries, error)


def _in_model(spec: WorkerSpec) -> Tensors:
    """The weights that the driver and the workers both have from the start."""
    held = held_weights(spec.model)
    return {name: held[name] for name, _ in spec.model.named_parameters() if name in held}
