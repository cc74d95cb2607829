"""The engine for workers that cannot call the driver: each job runs a stretch of the fit."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from time import perf_counter
from typing import Protocol, TypeVar

from torch import nn

from sparktrain.core.records import Position
from sparktrain.data.summary import ShardSummary
from sparktrain.model.copying.building import Describe
from sparktrain.model.metrics.scoring import Scores
from sparktrain.model.weights import Tensors
from sparktrain.updates.snapshot import Snapshot
from sparktrain.worker.engine import Capabilities
from sparktrain.worker.spec import RoundSpec, Setup, WorkerReport, WorkerSpec
from sparktrain.worker.stretch import Account, Answer, Command, Examine, Fetch, Start, Stretch
from sparktrain.worker.witness import Examination

T = TypeVar("T")

# The driver hears of progress this often, unless starting a job would then cost over a tenth.
_STRETCH_SECONDS = 10.0
_STRETCHES_A_START = 10


class StretchRunner(Protocol):
    """Holds the rows, and runs each stretch in new tasks. It retries one that is lost."""

    shards: list[ShardSummary]

    def on_worker(self, describe: Describe) -> nn.Module: ...

    def run(self, spec: WorkerSpec, stretch: Stretch) -> Account: ...

    def close(self) -> None: ...


class StretchEngine:
    """Workers run ahead of the driver, and bring back what it is expected to ask for.

    If it asks for anything else, as when a listener stops the fit, they replay the rounds since
    the last snapshot. So a fit has the weights that it would have on any other engine.
    """

    capabilities = Capabilities("jobs", runs_ahead=True)

    def __init__(self, runner: StretchRunner) -> None:
        self.shards = runner.shards
        self.on_worker = runner.on_worker
        self.close = runner.close
        self._runner = runner
        self._seconds = _STRETCH_SECONDS

    def start(self, spec: WorkerSpec, setup: Setup, snapshot: Snapshot) -> None:
        self._spec = spec
        self._setup = setup
        self._start = Start(snapshot, {})
        self._since: list[RoundSpec] = []
        self._known: dict[Command, Answer] = {}  # After the last of those rounds.
        self._ending = Account()  # Set while no round is left to report.

    def rounds(
        self, specs: Sequence[RoundSpec], deadline: float | None = None
    ) -> Iterator[list[WorkerReport]]:
        while specs:
            began = perf_counter()
            stretch = self._stretch([], deadline and deadline - began)
            commands = [c for spec in specs for c in (spec, *stretch.after(spec))]
            account = self._runner.run(self._spec, replace(stretch, commands=commands))
            answers = account.answers
            began = account.began or began
            start_up = perf_counter() - began - (answers[-1].seconds if answers else 0)
            self._seconds = max(_STRETCH_SECONDS, _STRETCHES_A_START * start_up)
            firsts = [
                i for i, answer in enumerate(answers) if isinstance(answer.command, RoundSpec)
            ]
            for spec, (first, stop) in zip(specs, pairwise([*firsts, len(answers)]), strict=False):
                is_last = stop == len(answers)
                self._since.append(spec)
                self._known = {answer.command: answer for answer in answers[first + 1 : stop]}
                self._ending = account if is_last else Account()
                # The workers' clocks count from `began`, as they did for the deadline.
                span = (answers[first - 1].seconds if first else 0, answers[first].seconds)
                yield _reports(
                    answers[first], began + span[0], began + span[1] + start_up * is_last
                )
            account.raise_if_failed()
            specs = specs[len(firsts) :]

    def score(self, position: Position) -> tuple[Scores, list[float]]:
        scores, seconds = zip(*self._answer(position).in_order(), strict=True)
        return reduce(Scores.merge, scores), list(seconds)

    def examine(self, examination: Examination[T], all_rows: bool) -> list[T]:
        return [
            finding for part in self._answer(Examine(examination)).in_order() for finding in part
        ]

    def weights(self) -> Tensors:
        return self._answer(Fetch.WEIGHTS).state.weights

    def snapshot(self) -> Snapshot:
        answer = self._answer(Fetch.SNAPSHOT)
        self._start = Start(answer.state, answer.by_rank)
        self._since = []
        return answer.state

    def _answer(self, command: Command) -> Answer:
        if command not in self._known:
            self._ending.raise_if_failed()
            stretch = self._stretch([command])
            if self._since:  # The fit is ending, and the rest of that would cost a replay each.
                closing = stretch.closing(self._since[-1])
                commands = [*([] if command in closing else [command]), *closing]
                stretch = replace(stretch, commands=commands)
            if (taken := self._known.get(Fetch.SNAPSHOT)) is not None:
                wanted = [each for each in stretch.commands if each is not Fetch.SNAPSHOT]
                start = Start(taken.state, taken.by_rank)
                stretch = replace(stretch, start=start, replayed=(), commands=wanted)
            account = self._runner.run(self._spec, stretch)
            self._known.update(zip(stretch.commands, account.answers, strict=False))
            if command not in self._known:
                account.raise_if_failed()
        # Scores are merged in place, and a model that draws at random gives new ones.
        return self._known.pop(command) if isinstance(command, Position) else self._known[command]

    def _stretch(self, commands: Sequence[Command], deadline: float | None = None) -> Stretch:
        scores = self._spec.has_scores and any(shard.validation.rows for shard in self.shards)
        since = tuple(self._since)
        return Stretch(self._setup, self._start, since, commands, self._seconds, deadline, scores)


def _reports(answer: Answer, began: float, ended: float) -> list[WorkerReport]:
    reports: list[WorkerReport] = answer.in_order()
    for report in reports:
        report.span = (began, ended)
    return reports
