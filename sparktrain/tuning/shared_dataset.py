"""One load of the rows for many fits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import pyarrow as pa
from torch import nn

from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import RowsChanged
from sparktrain.core.log import log
from sparktrain.data.schema import ReadPlan
from sparktrain.data.split import Draw, Method, Split, methods_of
from sparktrain.data.summary import union
from sparktrain.driver.fit_config import FitConfig
from sparktrain.model.copying.building import Describe
from sparktrain.spark.datasets import SparkDataset
from sparktrain.spark.rows.held_out import HELD_OUT, with_held_out
from sparktrain.worker.engine import Engine, Launcher
from sparktrain.worker.spec import WorkerSpec


class FirstLoad(NamedTuple):
    """What a search's first load settled. Plain values, because the study stores them."""

    workers: int
    method: str | None
    validation_rows: int
    validation_checksums: list[int]
    training_rows: int | None = None
    training_checksums: Sequence[int] = ()


@dataclass
class _Load:
    plan: ReadPlan
    cluster: Cluster
    launcher: Launcher
    draw: Draw | None
    engine: Engine | None = None
    method: Method | None = None  # The split's, when the engine loaded.


class SharedDataset:
    """A `Dataset` and its `Launcher`, which keeps the engine while fits need the same rows.

    Attributes:
        first: The plan and the layout of the first fit that loaded. Later loads get as many
            workers, and the same validation rows.
    """

    def __init__(self, table: SparkDataset) -> None:
        self._table = table
        self.spark = table.spark
        self.validates = table.validates
        self.flag: str | None = None
        self.first: tuple[ReadPlan, FirstLoad] | None = None
        self._load: _Load | None = None
        self._resources = ExitStack()

    def type_of(self, name: str) -> pa.DataType:
        return self._table.type_of(name)

    def on_executor(self, describe: Describe, cluster: Cluster) -> nn.Module:
        """A loaded engine may hold every task slot, so a new job could wait for ever."""
        if self._load is None or self._load.engine is None:
            return self._table.on_executor(describe, cluster)
        return self._load.engine.on_worker(describe)

    @contextmanager
    def launcher(
        self, fit_config: FitConfig, spec: WorkerSpec, cluster: Cluster
    ) -> Iterator[tuple[Launcher, Draw | None]]:
        load = self._load
        if load is None or load.engine is None:
            load = self._open(fit_config, spec, cluster)
        elif difference := _difference(load, spec.plan, cluster):
            log.debug("loading the rows again, because this trial has %s", difference)
            load = self._open(fit_config, spec, cluster)
        try:
            yield self, load.draw
        finally:
            # After every fit, because a recovery reads the rows again too.
            if load.engine is not None:
                self._compare_with_first(load, load.engine)

    def launch(self) -> Engine:
        load = self._load
        assert load is not None
        method = load.draw.method if load.draw else None
        if load.engine is None or method != load.method:
            self._release(load)
            load.engine = load.launcher.launch()
            load.method = method
        return load.engine

    def release(self, engine: Engine) -> None:
        """It stays loaded for the next fit."""

    def close(self) -> None:
        self._load = None
        self._resources.close()

    def _open(self, fit_config: FitConfig, spec: WorkerSpec, cluster: Cluster) -> _Load:
        self.close()
        table = self._table
        workers = cluster.workers
        method = None
        if self.first is not None:
            plan, layout = self.first
            workers = workers or layout.workers
            method = Method(layout.method) if layout.method else None
            split = table.validation if method else None
            if method and isinstance(split, Split | float) and not _hash_alike(plan, spec.plan):
                names = spec.plan.columns
                flagged = with_held_out(table.frame, names, plan, split, method, cluster)
                table = SparkDataset(flagged, HELD_OUT)
        self.flag = table.flag
        opened = table.launcher(fit_config, spec, replace(cluster, workers=workers))
        self._load = _Load(spec.plan, cluster, *self._resources.enter_context(opened))
        if (draw := self._load.draw) and method in methods_of(draw.split):
            draw.method, draw.is_guess = method, False
        self._resources.callback(self._release, self._load)
        return self._load

    @staticmethod
    def _release(load: _Load) -> None:
        engine = load.engine
        load.engine = None
        if engine is not None:
            load.launcher.release(engine)

    def _compare_with_first(self, load: _Load, engine: Engine) -> None:
        held_out = union(*(shard.validation for shard in engine.shards))
        trained = union(*(shard.training for shard in engine.shards))
        if self.first is None:
            sides = (held_out.rows, held_out.checksums, trained.rows, trained.checksums)
            self.first = (load.plan, FirstLoad(len(engine.shards), load.method, *sides))
            return
        plan, layout = self.first
        for side, rows, checksums, found in (
            ("validation", layout.validation_rows, layout.validation_checksums, held_out),
            ("training", layout.training_rows, layout.training_checksums, trained),
        ):
            pairs = product(_by_field(plan, checksums), _by_field(load.plan, found.checksums))
            differ = any(a == b and ours != theirs for (a, ours), (b, theirs) in pairs)
            if rows is not None and (differ or rows != found.rows):
                raise RowsChanged(
                    f"the DataFrame gave other {side} rows than to the earlier trials "
                    f"({found.rows:,}, after {rows:,}), so their scores do not compare. Tune on a "
                    "table that stays as it is, in a new study."
                )


def _by_field(plan: ReadPlan, checksums: Sequence[int]) -> Iterator[tuple[object, int]]:
    """The last checksum is that of all fields together."""
    return zip([*plan.fields, plan.fields], checksums, strict=False)


def _hash_alike(first: ReadPlan, second: ReadPlan) -> bool:
    """Whether a fraction falls on the same rows: it is drawn from the seed and the values."""
    return (first.fields, first.seed) == (second.fields, second.seed)


def _difference(load: _Load, plan: ReadPlan, cluster: Cluster) -> str:
    if plan.fields != load.plan.fields:
        return "other columns, or reads them another way"
    if plan.batching != load.plan.batching:
        return "a sampler that cuts other batches"
    if (plan.seed, plan.shuffle) != (load.plan.seed, load.plan.shuffle):
        return "another seed= or shuffle=, which order the rows"
    return "another Cluster" if cluster != load.cluster else ""
