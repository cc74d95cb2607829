"""Where a fit's time goes on the driver, from the call to the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter
from typing import Literal, get_args

Phase = Literal["preparing", "planning", "waiting", "loading", "starting", "training", "closing"]

_current: "ContextVar[Timeline | None]" = ContextVar("timeline", default=None)


class Timeline:
    """Each moment counts for one phase: the innermost that is under way."""

    def __init__(self, began: float) -> None:
        self._seconds: dict[str, float] = dict.fromkeys(get_args(Phase), 0.0)
        self._phase: Phase = "preparing"
        self._since = began

    def enter(self, name: Phase) -> Phase:
        """Returns the phase that it ends."""
        now = perf_counter()
        ended = self._phase
        self._seconds[ended] += now - self._since
        self._phase = name
        self._since = now
        return ended

    def seconds(self) -> dict[str, float]:
        self.enter(self._phase)
        return dict(self._seconds)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this block, and in this thread, `phase` counts for this timeline."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


@contextmanager
def phase(name: Phase) -> Iterator[None]:
    timeline = _current.get() or Timeline(perf_counter())
    outer = timeline.enter(name)
    try:
        yield
    finally:
        timeline.enter(outer)
