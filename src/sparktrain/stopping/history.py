"""A fit's rounds, as conditions see them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import reduce
from typing import Any, TypeVar

from sparktrain.records import Progress

State = TypeVar("State")


class History(list[Progress]):
    """A list that remembers folds over it. Only its last entry may be replaced or removed."""

    def __init__(self, rounds: Iterable[Progress] = ()) -> None:
        super().__init__(rounds)
        self.folds: dict[Hashable, tuple[int, Any]] = {}


def folded(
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
