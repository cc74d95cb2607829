"""When to stop. A condition is any stateless function `Sequence[Progress] -> bool`."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeVar

from sparktrain.core import checks
from sparktrain.core.records import Progress

Condition = Callable[[Sequence[Progress]], bool]
State = TypeVar("State")


@dataclass(frozen=True)
class MaxEpochs:
    """Stop when `n` epochs are done."""

    n: int

    def __post_init__(self) -> None:
        checks.whole("MaxEpochs n", self.n)

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and history[-1].epoch + history[-1].epoch_done >= self.n


@dataclass(frozen=True)
class MaxRounds:
    """Stop when `n` rounds are done."""

    n: int

    def __post_init__(self) -> None:
        checks.whole("MaxRounds n", self.n)

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and history[-1].round + 1 >= self.n


@dataclass(frozen=True)
class MaxSteps:
    """Stop after exactly `n` steps, which may cut the last round short.

    In a step each worker trains on one batch, or on `accumulate` of them, whatever the strategy.
    """

    n: int

    def __post_init__(self) -> None:
        checks.whole("MaxSteps n", self.n)

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and history[-1].iteration + 1 >= self.n


# The conditions that tell a fit's length in advance.
Limit = MaxEpochs | MaxRounds | MaxSteps


@dataclass(frozen=True)
class MaxTime:
    """Stop after the first round that ends `seconds` or more after `fit` was called.

    A resumed fit counts on from its checkpoint's time.
    """

    seconds: float

    def __post_init__(self) -> None:
        checks.positive("MaxTime seconds", self.seconds)

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and history[-1].elapsed >= self.seconds


@dataclass(frozen=True)
class MaxLoss:
    """Stop when a round's training loss is above `value`."""

    value: float

    def __post_init__(self) -> None:
        checks.finite("MaxLoss value", self.value)

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and history[-1].loss > self.value


@dataclass(frozen=True)
class InvalidLoss:
    """Stop when a round's loss or update is NaN or infinite, and discard it. Always on."""

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and not math.isfinite(history[-1].loss)


@dataclass(frozen=True)
class TargetScore:
    """Stop at a score that is at least as good as `value`."""

    value: float

    def __post_init__(self) -> None:
        checks.finite("TargetScore value", self.value)

    def __call__(self, history: Sequence[Progress]) -> bool:
        if not history or (score := history[-1].score) is None or not math.isfinite(score):
            return False
        return score >= self.value if history[-1].maximize else score <= self.value


@dataclass(frozen=True)
class Patience:
    """Stop when `n` scores in a row fail to beat the reference by more than `min_delta`.

    Only a gain of more than `min_delta` moves the reference.

    Example:
        >>> history = [st.Progress(score=loss) for loss in (0.5, 0.4, 0.41, 0.42)]
        >>> st.Patience(2)(history[:3]), st.Patience(2)(history)
        (False, True)
    """

    n: int
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        checks.whole("Patience n", self.n)
        checks.not_negative("Patience min_delta", self.min_delta)

    def __call__(self, history: Sequence[Progress]) -> bool:
        return bool(history) and history[-1].score is not None and scores_left(self, history) <= 0

    def _step(self, state: tuple[float, int], progress: Progress) -> tuple[float, int]:
        if progress.score is None:
            return state
        reference, misses = state
        merit = progress.score if progress.maximize else -progress.score
        gained = math.isfinite(merit) and merit - reference > self._least_gain(merit)
        return (merit, 0) if gained else (reference, misses + 1)

    def _least_gain(self, merit: float) -> float:
        return self.min_delta


@dataclass(frozen=True)
class RelativePatience(Patience):
    """`min_delta` is a share of the score, for a score whose size is not known beforehand."""

    def _least_gain(self, merit: float) -> float:
        return self.min_delta * abs(merit)


def scores_left(patience: Patience, history: Sequence[Progress]) -> int:
    """The fewest further scores that could meet it."""
    _, misses = _folded(history, patience, patience._step, (-math.inf, 0))
    return patience.n - misses


class History(list[Progress]):
    """A fit's rounds, with a cache of the folds that conditions take over them.

    Only its last entry may be replaced or removed.
    """

    def __init__(self, rounds: Iterable[Progress] = ()) -> None:
        super().__init__(rounds)
        self.folds: dict[Hashable, tuple[int, Any]] = {}


def _folded(
    history: Sequence[Progress],
    key: Hashable,
    step: Callable[[State, Progress], State],
    first: State,
) -> State:
    """`reduce(step, history, first)`, which on a `History` reads only the rounds that are new."""
    if not isinstance(history, History) or not history:
        return reduce(step, history, first)
    done, state = history.folds.get(key, (0, first))
    if done == len(history):
        return state
    state = reduce(step, history[done:-1], state)
    history.folds[key] = (len(history) - 1, state)
    return step(state, history[-1])
