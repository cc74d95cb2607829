"""A Spark Connect client, which has no JVM and sees only what the server tells it."""

import hashlib
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from sparktrain.core.errors import ConfigError
from sparktrain.spark import limits, overrides, session
from sparktrain.spark.adapters.protocol import Adapter, JobGroup, Lifetime, Sent, Status

# Connect's messages may hold 128 MiB.
_INLINE_BYTES = 96 * 2**20

_uploaded: "weakref.WeakKeyDictionary[SparkSession, dict[str, int]]" = weakref.WeakKeyDictionary()
_tell_progress: "weakref.WeakSet[SparkSession]" = weakref.WeakSet()
_upload_lock = threading.Lock()
_in_thread = threading.local()


@dataclass
class Connect(Adapter):
    spark: SparkSession
    unreachable: str = "executors cannot reach a Spark Connect client"

    def job_group(self, name: str) -> JobGroup:
        return _Tag(self.spark, name)

    def default_parallelism(self) -> int:
        # Connect has no call for it, but a range is split that many ways.
        partitions = self.spark.range(2**16).select(F.spark_partition_id().alias("index"))
        return partitions.select(F.max("index")).collect()[0][0] + 1

    def slots(self) -> int:
        cpus = session.count(self.spark, "spark.task.cpus") or 1
        return self.known_slots() or max(1, self.default_parallelism() // cpus)

    def known_slots(self) -> int:
        return session.stated_slots(self.spark)

    def settled_slots(self, wanted: int | None, patience: float) -> int:
        return wanted or self.slots()

    def file_owner(self) -> Hashable:
        return self.spark

    def add_package(self, archive: str) -> None:
        self.spark.addArtifacts(archive, pyfile=True)

    def send(self, pickled: bytes, lifetime: Lifetime) -> Sent | bytes:
        # Connect has no broadcasts, and cannot delete an uploaded file.
        if lifetime == "job" and len(pickled) <= _INLINE_BYTES:
            return pickled
        name = f"sparktrain-{hashlib.sha256(pickled).hexdigest()}"
        with _upload_lock, tempfile.TemporaryDirectory() as folder:
            sizes = _uploaded.setdefault(self.spark, {})
            if name not in sizes:
                self._check_room(sum(sizes.values()), len(pickled))
                Path(folder, name).write_bytes(pickled)
                self.spark.addArtifacts(str(Path(folder, name)), file=True)
                sizes[name] = len(pickled)
        return _Upload(name)

    def _check_room(self, used: int, size: int) -> None:
        if used + size > (limit := limits.upload_bytes(self.spark)):
            raise ConfigError(
                f"an upload of {size / 2**20:,.1f} MiB, after {used / 2**20:,.1f} MiB, would pass "
                f"{limits.MAX_UPLOADS}, which is {limit / 2**20:,.1f} MiB. Until the session ends, "
                "the Connect server and each executor keep every model on their disks, and every "
                f"job's snapshot of over {_INLINE_BYTES // 2**20} MiB. Raise the setting if they "
                "have room, or go on in a new session, from checkpoint_dir or with continue_from=. "
                "A classic session has no such limit."
            )

    def running_many_jobs(self) -> AbstractContextManager[None]:
        # The server's cache of plans would keep each round's weights.
        return overrides.overriding(self.spark, "spark.connect.session.planCache.enabled", "false")

    def collect_in_turn(self, frame: DataFrame) -> list[Row]:
        return list(frame.toLocalIterator())


@dataclass
class _Upload:
    name: str

    def load(self) -> Any:
        from pyspark import SparkFiles  # The Connect-only client lacks it.

        with open(SparkFiles.get(self.name), "rb") as file:
            return pickle.load(file)

    def release(self) -> None:
        """It lasts as long as the session."""


class _Tag:
    def __init__(self, spark: SparkSession, name: str) -> None:
        self._spark = spark
        self._name = name
        # Tags belong to a thread, and the caller may interrupt by one of its own.
        self._tags = {name, *spark.getTags()}
        self.heard = Status()

    def thread(self, target: Callable[[], None]) -> threading.Thread:
        return threading.Thread(target=target, daemon=True)

    def enter(self, purpose: str) -> None:
        for tag in self._tags:
            self._spark.addTag(tag)
        _in_thread.tag = self
        if hasattr(self._spark, "registerProgressHandler"):  # Spark 4 and later.
            self._spark.registerProgressHandler(_on_progress)  # type: ignore[arg-type]

    def status(self) -> Status:
        """A server that has never told of progress must be taken to make some."""
        return self.heard if self._spark in _tell_progress else Status(object())

    def hear(self, status: Status) -> None:
        self.heard = status
        if status.counters:
            _tell_progress.add(self._spark)

    def running_tasks(self) -> int:
        return self.heard.running

    def cancel(self) -> None:
        self._spark.interruptTag(self._name)


def _on_progress(stages: Any, inflight_tasks: int, **_: Any) -> None:
    """Connect calls every handler for every query, in the thread that runs the query."""
    if tag := getattr(_in_thread, "tag", None):
        counters = [(s.stage_id, s.num_completed_tasks, s.num_bytes_read) for s in stages or ()]
        tag.hear(Status(counters, inflight_tasks))
