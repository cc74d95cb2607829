"""A fit's rows as one DataFrame, spread evenly over the workers in a repeatable order."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import BooleanType

from sparktrain.core import checks
from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.data.loading import Splitter
from sparktrain.data.parquet import Scan, Unreadable
from sparktrain.data.schema import SAMPLER_ROLES, ReadPlan, alias, kind_of
from sparktrain.data.scratch import BatchSpool
from sparktrain.data.shard import Arrays, Decoder, Shard
from sparktrain.data.shuffle import check_flags
from sparktrain.data.split import DRAWS, Draw, Method, Split, first_method, is_small, key_column
from sparktrain.spark import adapters
from sparktrain.spark.async_job import AsyncJob
from sparktrain.spark.plans import Plan
from sparktrain.spark.rows import fractions, split_keys
from sparktrain.spark.rows.columns import Columns, check_frame
from sparktrain.spark.rows.fractions import ROW_INDEX, seeded_hash
from sparktrain.spark.rows.partitioning import repartition_exactly
from sparktrain.spark.rows.scans import scan_of

HEAD_ROWS = 256

# Past this, Spark takes seconds to plan and compile any scan, however few its rows.
_MANY_COLUMNS = 500
_ROW_ID = "monotonically_increasing_id() AS row_id"


class SplitFrames:
    """A fit's training and validation rows, as DataFrames that Spark has yet to compute.

    Expressions are SQL over our own names, which takes a tenth of the time to build.

    They are built when first needed, since a direct read needs none.

    Attributes:
        frames: The training DataFrame, then the validation DataFrame if there is one.
        flag: The boolean column that marks validation rows, if one does.
        draw: None unless a fraction is held out.
    """

    def __init__(self, frame: DataFrame, validation: Any, plan: ReadPlan) -> None:
        self.spark = frame.sparkSession
        self.plan = plan
        self.frames = [frame]
        self.flag: str | None = None
        self.draw: Draw | None = None
        self.is_wide = len(plan.columns) > _MANY_COLUMNS
        self._columns = Columns(frame)
        if isinstance(validation, str):
            _check_flag(self._columns, validation)
            self.flag = validation
        elif isinstance(validation, Split | bool | int | float):
            split = _of_whole_groups(_as_split(validation), plan.group_column)
            method = first_method(split, self.is_small)
            self.draw = Draw(
                split, method, plan.split_seed, _digest_of_columns(plan), is_guess=True
            )
        elif validation is not None:
            check_frame("validation", validation)
            self.frames.append(validation)
            self._validation = Columns(validation, "the validation DataFrame")
            self._check_validation_types()

    @cached_property
    def sample(self) -> DataFrame:
        """The training columns, untouched by any shuffle of ours."""
        return self._columns.select(self.plan.packed_columns)

    @cached_property
    def rows(self) -> DataFrame:
        """All rows in the source's partitions, with the columns `held_out` and `row_id`."""
        packed = self.plan.packed_columns
        if self.draw and self.draw.method == Method.KEY:
            return self.drawn(self.draw)
        if self.flag is not None:
            flag = alias(len(packed), self.flag)
            return _numbered(self._columns.select([*packed, self.flag]), flag).drop(flag)
        rows = _numbered(self.sample, "false")
        if len(self.frames) == 1:
            return rows
        return rows.union(_numbered(self._validation.select(packed), "true"))

    @cached_property
    def is_small(self) -> bool:
        return _looks_small(self.frames[0])

    @cached_property
    def scans(self) -> list[Scan] | Unreadable:
        """The Parquet files behind each of `frames`, or why only Spark can read them."""
        if self.draw and self.draw.method == Method.KEY:
            return Unreadable(f"Spark works out the sides of {self.draw.split}")
        names = [*self.plan.columns, *filter(None, [self.flag])]
        try:
            scans = [scan_of(frame, names) for frame in self.frames]
            # Most faults show in the first file, before any task starts.
            scans[0].count(limit=1, most_files=1)
        except Unreadable as reason:
            return reason
        if len({tuple(scan.columns[name].kind for name in names) for scan in scans}) > 1:
            return Unreadable("the validation DataFrame has columns of other types")
        return scans

    def _check_validation_types(self) -> None:
        differing = _differing_types(self._columns, self._validation, self.plan)
        try:
            if differing:
                self.rows.schema  # noqa: B018  (Connect analyses only when asked.)
        except AnalysisException as error:
            raise DataError(f"{'; '.join(differing)}. Cast both to one type.") from error

    def partitioned(self, workers: int, by_values: bool = False) -> DataFrame:
        """Partition i holds worker i's training rows, then its validation rows.

        Where workers draw the fraction themselves, the column `held_out` holds that fraction.
        `by_values` costs a further shuffle, and makes the source's own order count for nothing.
        """
        draw = self.draw
        rows = self.drawn(draw) if draw and draw.method != Method.HASH else self.rows
        if by_values:
            values = F.expr(self._hash(5, fractions.identity_of(self._columns, self.plan).row))
            rows = rows.repartition(workers, values).sortWithinPartitions(values, "held_out")
            rows = rows.withColumn("row_id", F.monotonically_increasing_id())
        within: list[str] = []
        if name := self.plan.group_column:
            group = alias(self.plan.packed_columns.index(name), name)
            within = [group, "row_id"]
            if self.plan.shuffle:
                rank = f"pmod({self._hash(1, group)}, {workers})"
                order = f"shiftrightunsigned({self._hash(2, group)}, 1)"
            else:
                rows = _with_group_numbers(rows, group)
                rank = f"group_number % {workers}"
                order = "group_number"
        elif self.plan.shuffle:
            # `ranks_of` and `sort_keys` of data/shuffle.py must give the same.
            turn = f"{ROW_INDEX} % {workers}"
            rank = f"({turn} + pmod({self._hash(1, f'row_id - {turn}')}, {workers})) % {workers}"
            order = f"shiftrightunsigned({self._hash(2, 'row_id')}, 1)"
        else:
            if workers > 1:
                rows = rows.repartition(1).sortWithinPartitions("held_out", "row_id")
                rows = rows.withColumn("row_id", F.monotonically_increasing_id())
            rank = f"row_id % {workers}"
            order = "row_id"
        # Rows arrive from a shuffle in no fixed order. One key lets Spark sort them by radix.
        key = F.expr(f"{order} | if(held_out, 0L, shiftleft(1L, 63))")
        rows = repartition_exactly(rows, workers, rank).sortWithinPartitions(key, *within)
        rows = rows.drop("row_id", "group_number")
        if draw and draw.method == Method.HASH:
            return rows.withColumn("held_out", F.lit(draw.split.fraction))
        return rows

    def find_cut(self, cluster: Cluster) -> None:
        """Before a load. A split by a key costs one Spark job, and no other costs any."""
        draw = self.draw
        if draw is None or draw.method != Method.KEY:
            return
        if draw.cut is None or draw.split.time:
            counts = split_keys.counted(*self._keyed(draw))
            found = AsyncJob(self.spark, "split the rows", counts.collect).result(cluster)
            cut = split_keys.cut_of(found, draw.split)
            # In a continued fit the cut moves on with the table's times, but never back.
            draw.cut = cut if draw.cut is None else max(cut, draw.cut)

    def drawn(self, draw: Draw, carried: Sequence[str] = ()) -> DataFrame:
        """As `rows`, where Spark draws the split. The `carried` columns follow the plan's."""
        if draw.method == Method.KEY:
            rows, key = self._keyed(draw, carried)
            kept = rows.columns[: len(self.plan.packed_columns) + len(carried)]
            held_out = (F.expr(key) > F.lit(draw.cut)).alias("held_out")
            return rows.select(*kept, held_out, F.expr(_ROW_ID))
        rows = _numbered(self._columns.select([*self.plan.packed_columns, *carried]), "false")
        if draw.method == Method.POSITION:
            return fractions.by_position(rows, draw.split.fraction, draw.seed)
        identity = fractions.identity_of(self._columns, self.plan)
        return fractions.by_values(rows, identity, draw, self.is_small)

    def _keyed(self, draw: Draw, carried: Sequence[str] = ()) -> tuple[DataFrame, str]:
        """Rows, and the SQL of their key."""
        names = [*self.plan.packed_columns, *carried]
        if (name := key_column(draw.split)) is None:
            features = fractions.identity_of(self._columns, self.plan).features
            return self._columns.select(names), seeded_hash(draw.seed, 4, features)
        found = (name, self._columns.spark_type(name), alias(len(names), name))
        if draw.split.time:
            return self._columns.select([*names, name]), split_keys.time_key(*found)
        return self._columns.select([*names, name]), split_keys.group_key(*found, draw.seed)

    def _hash(self, purpose: int, value: str) -> str:
        return seeded_hash(self.plan.seed, purpose, value)


def _as_split(validation: Split | float) -> Split:
    if isinstance(validation, Split):
        return validation
    usable = checks.is_finite(validation) and 0 < validation < 1
    wanted = "a fraction between 0 and 1, an st.Split, a boolean column's name, or a DataFrame"
    checks.require(usable, "validation", validation, wanted)
    return Split(validation)


def _of_whole_groups(split: Split, group: str | None) -> Split:
    if group is None or key_column(split):
        return split
    if split.copies:
        raise ConfigError(
            f"{split} would cut through the groups of GroupSampler({group!r}). Leave copies= out, "
            "and whole groups are held out."
        )
    return replace(split, group=group)


def _with_group_numbers(rows: DataFrame, group: str) -> DataFrame:
    """Each side's groups count from 0, in the order in which they first appear."""
    first = f"min(row_id) OVER (PARTITION BY held_out, {group})"
    number = "dense_rank() OVER (PARTITION BY held_out ORDER BY group_number) - 1L"
    return rows.withColumn("group_number", F.expr(first)).withColumn("group_number", F.expr(number))


def _digest_of_columns(plan: ReadPlan) -> str:
    """Of all that a row's hash depends on, but for the values and the seed."""
    hashed = [field for field in plan.fields if field.role not in SAMPLER_ROLES]
    fields = [(f.role, f.source, f.dtype, f.joined, f.for_collate) for f in hashed]
    names = dict.fromkeys(name for field in hashed for name in field.source.columns)
    types = [plan.types[name].replace(" not null", "") for name in names]
    return hashlib.sha256(repr((fields, types)).encode()).hexdigest()


def _looks_small(frame: DataFrame) -> bool:
    adapter = adapters.of(frame.sparkSession)
    size = adapter.estimated_bytes(frame)
    if size is None or not is_small(size):
        return False
    return Plan.ADDS_ROWS not in adapter.plan(frame)


def _numbered(rows: DataFrame, held_out: str) -> DataFrame:
    return rows.selectExpr("*", f"{held_out} AS held_out", _ROW_ID)


def _check_flag(columns: Columns, name: str) -> None:
    if not isinstance(spark_type := columns.spark_type(name), BooleanType):
        raise DataError(
            f"validation={name!r} is {spark_type.simpleString()}, but must be a boolean column "
            "that is True for validation rows. Cast it, or compare it with a value."
        )


def _differing_types(ours: Columns, theirs: Columns, plan: ReadPlan) -> list[str]:
    """The differences that a union may bridge. Refuses the others."""
    differing = []
    for name in plan.columns:
        first = kind_of(ours.type_of(name))
        second = kind_of(theirs.type_of(name))
        types = [columns.spark_type(name).simpleString() for columns in (ours, theirs)]
        if types[0] != types[1]:
            differing.append(
                f"column {name!r} is {types[0]} in training but {types[1]} in validation"
            )
        # The union widens both sides, which must not send integers through floats.
        widens = (first.leaf, second.leaf, first.depth) == ("float", "integer", second.depth)
        if types[0] != types[1] and (first.leaf == "other" or first != second) and not widens:
            raise DataError(f"{differing[-1]}. Cast both to one type.")
    return differing


def arrays_of(batch: pa.RecordBatch, plan: ReadPlan) -> Arrays:
    """For a selection of the plan's `packed_columns`, which other columns may follow."""
    draws = {DRAWS: batch.column("draw")} if "draw" in batch.schema.names else {}
    return {**dict(zip(plan.packed_columns, batch.columns, strict=False)), **draws}


def head_of(batch: pa.RecordBatch, plan: ReadPlan) -> Shard | None:
    """A few rows to try the model on. None if an array's length or a group needs later rows."""
    if plan.group_column:
        return None
    arrays = arrays_of(head := batch.slice(0, HEAD_ROWS), plan)
    if len(head) and all(array.null_count < len(head) for array in arrays.values()):
        return Decoder(plan).in_memory(arrays)
    return None


def by_side(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[float, pa.RecordBatch]]:
    """A worker's batches, none empty, with the share to hold out: False, True or a fraction."""
    for batch in filter(len, batches):
        flags = batch.column("held_out")
        if pa.types.is_floating(flags.type):
            yield flags[0].as_py(), batch
            continue
        check_flags(flags)
        sides = (batch.slice(0, flags.false_count), batch.slice(flags.false_count))
        yield from ((bool(side), rows) for side, rows in enumerate(sides) if len(rows))


def training_first(
    batches: Iterable[pa.RecordBatch],
    plan: ReadPlan,
    splitter: Splitter,
    check: Callable[[Shard], None],
) -> Iterator[tuple[bool, pa.RecordBatch]]:
    """A worker's batches as (is validation, rows), with all training rows before the others."""
    waiting = None
    for share, batch in by_side(batches):
        for side in splitter.sides(share, arrays_of(batch, plan)):
            check(Shard.of(plan, side.rows, side.decoded))
            if side.chosen is None:
                yield side.is_validation, batch
            elif side.is_validation:
                waiting = waiting or BatchSpool(batch.schema, plan.memory)
                waiting.append(batch.take(side.chosen))
            else:
                yield False, batch.take(side.chosen)
    if waiting:
        yield from ((True, batch) for batch in waiting.finish())
