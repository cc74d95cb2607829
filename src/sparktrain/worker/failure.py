"""A worker's exception as a value, so that it reaches the driver whole and is not retried."""

import contextlib
import pickle
import traceback
from dataclasses import dataclass
from typing import NoReturn

from sparktrain.errors import ConfigError, DataError, TrainingError


@dataclass(frozen=True)
class Failure:
    worker: int
    summary: str
    traceback: str
    pickled: bytes | None = None

    @staticmethod
    def of(error: BaseException, worker: int) -> "Failure":
        pickled = None
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        summary = f"{type(error).__name__}: {error}"
        return Failure(worker, summary, "".join(traceback.format_exception(error)), pickled)

    def throw(self, when: str) -> NoReturn:
        """`when` completes "worker 0 failed ...", as "in round 3" does."""
        cause: BaseException = RuntimeError(self.summary)
        # An exception with a constructor of its own often pickles but does not load.
        with contextlib.suppress(Exception):
            cause = pickle.loads(self.pickled or b"")
        if isinstance(cause, ConfigError | DataError):
            if "The above exception" in self.traceback:
                cause.add_note(f"Worker {self.worker} failed {when}:\n{self.traceback}")
            raise cause from None
        raise TrainingError(
            f"worker {self.worker} failed {when}: {self.summary}\n\n{self.traceback}"
        ) from cause


BEFORE_TRAINING = "before round 0, while it loaded its rows and tried a batch"
WHILE_SCORING = "while it scored rows"


def in_round(number: int) -> str:
    return f"in round {number}"
