"""Run a function in a fresh interpreter, with a deadline."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import cloudpickle
import psutil

from benchmarks import ROOT

T = TypeVar("T")


@contextlib.contextmanager
def running(
    command: Sequence[str], env: Mapping[str, str] | None = None, log: IO[Any] | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a command, and end it with all its descendants on the way out."""
    # Standard output is kept for the results.
    process = subprocess.Popen(
        command, cwd=ROOT, env={**os.environ, **(env or {})}, stdout=log or sys.stderr, stderr=log
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            _kill(psutil.Process(process.pid).children(recursive=True))
            process.kill()
        process.wait()


def call(function: Callable[[], T], *, timeout: float, prefix: Sequence[str] = ()) -> T:
    """Return ``function()`` from a new Python process, started under the command ``prefix``."""
    with tempfile.TemporaryDirectory() as directory:
        exchange = Path(directory) / "call.pickle"
        exchange.write_bytes(cloudpickle.dumps(function))
        with running([*prefix, sys.executable, "-m", __name__, str(exchange)]) as process:
            if process.wait(timeout):
                raise SystemExit("A benchmark process failed; its error is above.")
        result: T = cloudpickle.loads(exchange.read_bytes())
        return result


def _kill(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def deadline(seconds: int) -> Iterator[None]:
    """Raise TimeoutError in the main thread, for calls that have no time-out of their own."""

    def expire(*_: object) -> None:
        raise TimeoutError(f"no result after {seconds} s")

    previous = signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def exit_on_sigterm() -> None:
    """Let ``finally`` blocks run when the benchmark is ended from outside."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(cloudpickle.dumps(cloudpickle.loads(file.read_bytes())()))
