"""Showing a fit's progress: a bar where somebody watches, and log lines where nobody does."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from sparktrain.core import checks
from sparktrain.core.log import log
from sparktrain.core.records import Progress, Run
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener, never_stops
from sparktrain.driver.result import EarlyStoppingResult, score_label, sentence

_SECONDS_BETWEEN_LINES = 8.0
_SECONDS_BETWEEN_REDRAWS = 0.5


def default_listener(progress: bool | None) -> EarlyStoppingListener | None:
    """True is a bar, False nothing, and None a bar in a terminal or notebook, else log lines."""
    wanted = "True (a bar), False (nothing) or None (a bar if somebody can see it)"
    checks.require(isinstance(progress, bool | None), "progress", progress, wanted)
    if progress is None:
        return ProgressBar() if _is_watched() else ProgressLines()
    return ProgressBar() if progress else None


@contextmanager
def showing_wait(what: str, listeners: Sequence[object]) -> Iterator[None]:
    """The display among `listeners` shows what the block does, and for how long."""
    if any(isinstance(listener, ProgressBar) for listener in listeners):
        from tqdm.auto import tqdm

        bar = tqdm(desc=what, bar_format="{desc}: {elapsed}", leave=False)
        with bar, _repeating(lambda _: bar.refresh(), _SECONDS_BETWEEN_REDRAWS):
            yield
    elif any(isinstance(listener, ProgressLines) for listener in listeners):
        with _repeating(partial(log.info, "%s: %.0f s so far", what), _SECONDS_BETWEEN_LINES):
            yield
    else:
        yield


@contextmanager
def _repeating(show: Callable[[float], object], seconds: float) -> Iterator[None]:
    """Calls `show` with the block's seconds so far, in a thread."""
    began = time.monotonic()
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            show(time.monotonic() - began)

    thread = threading.Thread(target=repeat, name="sparktrain-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class ProgressLines(EarlyStoppingListener):
    """One line for each score or epoch, one every few seconds between them, and one at the end."""

    def on_start(self, run: Run) -> None:
        self._score_name = score_label(run)
        self._shown_at = time.monotonic()

    @never_stops
    def on_round(self, progress: Progress) -> None:
        is_due = time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LINES
        if progress.score is not None or progress.epoch_done or is_due:
            self._shown_at = time.monotonic()
            standing = _standing(progress, self._score_name, progress.score)
            log.info("epoch %d, round %d: %s", progress.epoch, progress.round, standing)

    def on_completion(self, result: EarlyStoppingResult) -> None:
        _log_result(result)


class ProgressBar(EarlyStoppingListener):
    """A `tqdm.auto` bar over the rounds."""

    _bar: Any = None

    def on_start(self, run: Run) -> None:
        from tqdm.auto import tqdm

        self._score_name = score_label(run)
        self._score: float | None = None
        self._bar = tqdm(
            total=run.total_rounds, initial=run.first_round, unit="round", dynamic_ncols=True
        )

    @never_stops
    def on_round(self, progress: Progress) -> None:
        if progress.score is not None:
            self._score = progress.score
        standing = _standing(progress, self._score_name, self._score)
        self._bar.set_description(f"epoch {progress.epoch}", refresh=False)
        self._bar.set_postfix_str(standing, refresh=False)
        self._bar.update()

    def on_completion(self, result: EarlyStoppingResult) -> None:
        if self._bar is not None:
            if result.condition is not None:
                # A notebook paints a bar red if it closes short of its total.
                self._bar.total = self._bar.n
            self._bar.close()
            self._bar = None
        _log_result(result)


def _log_result(result: EarlyStoppingResult) -> None:
    # Of a fit that fails before its first round, the error says all.
    if result.history or result.reason != "error":
        log.info("%s", sentence(result))


def _standing(progress: Progress, score_name: str, score: float | None) -> str:
    scored = "" if score is None else f", {score_name} {score:.4g}"
    best = "" if progress.best_score is None else f", best {progress.best_score:.4g}"
    return f"loss {progress.loss:.4g}{scored}{best}"


def _is_watched() -> bool:
    ipython = sys.modules.get("IPython")
    in_notebook = ipython is not None and hasattr(ipython.get_ipython(), "kernel")
    return in_notebook or (sys.stderr is not None and sys.stderr.isatty())
