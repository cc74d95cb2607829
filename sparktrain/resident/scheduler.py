"""What the resident engine needs from whatever runs its tasks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from sparktrain.core.errors import TrainingError
from sparktrain.data.shuffle import Assignment
from sparktrain.resident.server import DriverServer
from sparktrain.resident.source import RowSource
from sparktrain.resident.task import ConnectionInfo
from sparktrain.resident.worker_group import Launch


class CannotStart(TrainingError):
    """The cluster does not let the workers start or meet."""

    def __init__(self, reason: str, advice: str) -> None:
        super().__init__(reason, advice)
        self.reason = reason

    def __str__(self) -> str:
        return ". ".join(self.args)


class Scheduler(Protocol):
    """Runs tasks in a limited number of slots: Spark, or a test's pool of processes."""

    @property
    def source(self) -> RowSource: ...

    def open(self) -> DriverServer:
        """Returns the port where its tasks can call in."""

    def launch(self, info: ConnectionInfo, assignment: Assignment, with_rows: bool) -> Launch:
        """Ask for one task for each entry of the assignment."""

    def slots(self) -> int:
        """How many tasks could run now, if nothing else did."""

    def has_idle_slots(self) -> bool: ...

    def expects_a_slot(self, launch: Launch) -> bool:
        """For a fit without any: whether one will come in time, however long that takes."""

    def check_cancelled(self, seconds: float = 0) -> None:
        """Raise `Cancelled` if someone else has cancelled a task, or does in this time."""

    def draining(self, handles: Sequence[int]) -> Sequence[int]:
        """Those of these tasks whose executors are being taken out of service."""

    def fall_back(self, error: Exception) -> bool:
        """After an error while rows loaded: whether it has changed to a safer `source`."""

    def working(self) -> AbstractContextManager[None]:
        """Surrounds the engine's work. Outside it, the user's code runs."""

    def close(self) -> None: ...
