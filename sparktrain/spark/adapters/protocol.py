"""What differs between the kinds of session. Each default is the answer where Spark shows none."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from pyspark.sql import DataFrame, Row, SparkSession

from sparktrain.data.parquet import Unreadable
from sparktrain.spark.plans import UNSEEN, Plan
from sparktrain.spark.private_apis import FileScan

if TYPE_CHECKING:
    from pyspark import RDD

    Collectable = DataFrame | RDD[tuple[Any, ...]]

ArrowFunction = Callable[[Any], Any]
# How long executors need a value. A lazy DataFrame may run at any later time.
Lifetime = Literal["job", "fit", "lazy"]


class Sent(Protocol):
    """A pickle that travels apart from the query."""

    def load(self) -> Any: ...

    def release(self) -> None: ...


class Status(NamedTuple):
    """`counters` changes with any progress. A job recomputes if an earlier one's stage runs."""

    counters: object = None
    running: int = 0
    is_recomputing: bool = False
    has_read_a_shuffle: bool = False
    is_out_of_memory: bool = False


class JobGroup(Protocol):
    """The Spark jobs of one thread, which calls `enter` first."""

    def thread(self, target: Callable[[], None]) -> threading.Thread: ...

    def enter(self, purpose: str) -> None: ...

    def status(self) -> Status: ...

    def running_tasks(self) -> int: ...

    def cancel(self) -> None: ...


class Adapter(Protocol):
    """`unreachable` says why executors cannot call this process, if they cannot."""

    spark: SparkSession
    unreachable: str = ""

    def job_group(self, name: str) -> JobGroup: ...

    def default_parallelism(self) -> int: ...

    def slots(self) -> int:
        """The task slots of the moment. It may take a job, and may be an estimate."""

    def known_slots(self) -> int:
        """As `slots`, without a job. 0 stands for unknown."""

    def settled_slots(self, wanted: int | None, patience: float) -> int:
        """Those of a cluster of fixed size, whose executors may still be on their way."""

    def file_owner(self) -> Hashable:
        """What the files that are added belong to."""

    def add_package(self, archive: str) -> None: ...

    def send(self, pickled: bytes, lifetime: Lifetime) -> Sent | bytes:
        """Or the bytes themselves, to ride in the query."""

    def running_many_jobs(self) -> AbstractContextManager[None]:
        """Surrounds a fit whose weights pass through Spark."""

    def collect_in_turn(self, frame: DataFrame) -> list[Row]:
        """A job for each partition, because Spark's limit on results holds for each job."""

    def query_without_input(self, count: int, function: ArrowFunction, schema: str) -> DataFrame:
        """What the function returns in so many tasks, where it has no use for rows."""
        return self.spark.range(0, count, 1, count).mapInArrow(function, schema)

    def without_input(self, count: int, function: ArrowFunction, schema: str) -> "Collectable":
        """The same rows, in the form that is quickest to collect."""
        return self.query_without_input(count, function, schema)

    def running_tasks(self) -> int:
        return 0

    def plan(self, frame: DataFrame) -> Plan:
        return UNSEEN

    def estimated_bytes(self, frame: DataFrame) -> int | None:
        return None

    def file_scan(self, frame: DataFrame) -> FileScan | None:
        raise Unreadable("Spark Connect does not show a plan's files")

    def hadoop(self) -> tuple[Any, Any] | None:
        """The JVM's packages and the session's Hadoop settings."""
        return None

    def is_in_cluster(self) -> bool:
        """Whether this process runs in a container that the cluster started for the driver."""
        return False

    def jvm_fault(self, error: Exception) -> str | None:
        """The cause and its fix, if the driver's JVM has ended or is out of memory."""
        return None
