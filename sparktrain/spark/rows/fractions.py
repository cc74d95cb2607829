"""The ways of holding out a fraction that need Spark, as SQL over the aliased columns."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from sparktrain.data.schema import ReadPlan, alias
from sparktrain.data.shuffle import ROW_INDEX_BITS
from sparktrain.data.split import Draw, Method
from sparktrain.spark.rows.columns import Columns

ROW_INDEX = f"(row_id & {2**ROW_INDEX_BITS - 1})"
_FRACTION_UNITS = 10**8
_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Copies are observations, not duplicates, if more of them than this disagree on their labels.
_TOLERATED_CONFLICTS = 0.1
# Copies that would be more than this part of the smaller side are spread over both.
_LARGEST_PART = 0.2

_INPUTS, _ANSWERS, _TOGETHER = "_sparktrain_inputs", "_sparktrain_answers", "_sparktrain_together"
_SIZE, _CONFLICT, _TOTAL, _NOISY = (
    f"_sparktrain_{name}" for name in ("size", "conflict", "total", "noisy")
)


class Identity(NamedTuple):
    """Expressions whose hashes differ wherever two decoded rows, features or labels do."""

    row: str
    features: str
    labels: str


def seeded_hash(seed: int, purpose: int, values: str) -> str:
    return f"xxhash64({int(seed)}L, {purpose}, {values})"


def identity_of(columns: Columns, plan: ReadPlan) -> Identity:
    indices = {name: index for index, name in enumerate(plan.packed_columns)}

    def expressions(*roles: str) -> Iterator[str]:
        for field in (field for field in plan.fields if field.role in roles):
            source = field.source
            for name in field.packed_columns:
                column = alias(indices[name], name)
                # Spark's hash skips nulls, does not see where an array ends, and refuses maps.
                if field.for_collate or source.fill is not None or source.pad is not None:
                    yield f"isnull({column}), string({column})"
                    continue
                if isinstance(name, str):
                    kind = columns.spark_type(name).simpleString()
                else:
                    kind = f"array<{columns.spark_type(name[0]).simpleString()}>"
                # A sum upstream may change a double's last digits, which the tensor drops.
                if "double" in kind and field.dtype in _NARROW_FLOATS:
                    column = f"cast({column} AS {kind.replace('double', 'float')})"
                yield column

    features, labels = ("feature", "feature_mask"), ("label", "label_mask")
    parts = ((*features, *labels, "weight"), features, labels)
    return Identity(*(", ".join(expressions(*roles)) or "0" for roles in parts))


def by_values(rows: DataFrame, identity: Identity, draw: Draw, is_small: bool) -> DataFrame:
    """Sets `held_out`. A ranking runs as one task, and also leaves the column `draw`."""
    fraction = draw.split.fraction
    ranks = draw.method in (Method.EXACT, Method.RANKED) and draw.cut is None
    in_one_task = ranks or is_small
    hashed = {"content": identity.row}
    gathers = draw.method in (Method.GROUPED, Method.RANKED)
    hashed |= {_INPUTS: identity.features, _ANSWERS: identity.labels} if gathers else {}
    kept = [name for name in rows.columns if name != "held_out"]
    rows = rows.repartition(1) if in_one_task else rows
    rows = rows.selectExpr(
        *kept,
        *(f"{seeded_hash(draw.seed, 3, values)} AS {name}" for name, values in hashed.items()),
    )
    rows = _gathered(rows, fraction, in_one_task) if gathers else _spread(rows)
    if ranks:
        return rows.selectExpr(*kept, f"{_is_in_first(fraction)} AS held_out", "draw")
    held_out = f"draw < {fraction!r}D" if draw.cut is None else f"draw <= {draw.cut!r}D"
    return rows.selectExpr(*kept, f"{held_out} AS held_out")


def _with_duplicates(rows: DataFrame, fraction: float, in_one_task: bool) -> DataFrame:
    """Adds `_TOGETHER`: how many rows go to one side with this one, itself included.

    `rows` has the hashes `_INPUTS` and `_ANSWERS`, of the features and of the labels.
    """
    alike = f"OVER (PARTITION BY {_INPUTS})"
    conflict = f"min({_ANSWERS}) {alike} != max({_ANSWERS}) {alike}"
    rows = rows.selectExpr("*", f"count(*) {alike} AS {_SIZE}", f"{conflict} AS {_CONFLICT}")
    over = _over_all(_INPUTS) if in_one_task else ""
    conflicts, repeats = (f"count_if({which}) {over}" for which in (_CONFLICT, f"{_SIZE} > 1"))
    totals = (
        f"count(*) {over} AS {_TOTAL}",
        f"{conflicts} > {_TOLERATED_CONFLICTS} * {repeats} AS {_NOISY}",
    )
    if in_one_task:
        rows = rows.selectExpr("*", *totals)
    else:
        # A broadcast would time out on a slow source.
        rows = rows.crossJoin(rows.selectExpr(*totals).hint("shuffle_replicate_nl"))
    most = f"{_TOTAL} * {_LARGEST_PART * min(fraction, 1 - fraction)!r}D"
    together = f"if({_NOISY} OR {_CONFLICT} OR {_SIZE} > {most}, 1, {_SIZE})"
    return rows.selectExpr("*", f"{together} AS {_TOGETHER}").drop(_SIZE, _CONFLICT, _TOTAL, _NOISY)


def by_position(rows: DataFrame, fraction: float, seed: int) -> DataFrame:
    """One random row of every 1/fraction in the scan. Checkpoints of format 1 depend on it."""
    units = max(1, round(fraction * _FRACTION_UNITS))
    stretch = f"({ROW_INDEX} * {units} div {_FRACTION_UNITS})"
    start, stop = (
        f"((({stretch} + {step}) * {_FRACTION_UNITS} + {units - 1}) div {units})" for step in (0, 1)
    )
    draw = seeded_hash(seed, 0, f"row_id - {ROW_INDEX} + {start}")
    return rows.withColumn(
        "held_out", F.expr(f"{ROW_INDEX} = {start} + pmod({draw}, {stop} - {start})")
    )


def _offset(content: str) -> str:
    return f"shiftrightunsigned({content}, 11) / {2**53}D"


# The draws of a row's copies lie evenly between 0 and 1, at an offset that its values give.
_SPREAD = (
    f"(row_number() OVER (PARTITION BY content ORDER BY row_id) - 1 + {_offset('content')})"
    " / count(*) OVER (PARTITION BY content)"
)


def _spread(rows: DataFrame) -> DataFrame:
    return rows.selectExpr("*", f"{_SPREAD} AS draw", "content AS leader", f"1 AS {_TOGETHER}")


def _gathered(rows: DataFrame, fraction: float, in_one_task: bool) -> DataFrame:
    """Duplicates may differ in their weights, so all take the draw of one of them."""
    leader = f"min_by(content, xxhash64(content)) OVER (PARTITION BY {_INPUTS})"
    rows = rows.selectExpr("*", f"{leader} AS leader", f"{_SPREAD} AS spread")
    return _with_duplicates(rows, fraction, in_one_task).withColumns(
        {
            "draw": F.expr(f"if({_TOGETHER} > 1, {_offset('leader')}, spread)"),
            "leader": F.expr(f"if({_TOGETHER} > 1, leader, content)"),
        }
    )


def _is_in_first(fraction: float) -> str:
    """The lowest draws: as near to the fraction as can be, and with a row on each side."""
    total = f"count(*) {_over_all('content')}"
    wanted = f"greatest(round({total} * {fraction!r}D), 1)"
    first = f"rank() {_over_all('content', 'ORDER BY draw, leader')}"
    others = f"({_TOGETHER} - 1)"
    return f"{first} + {others} / 2 <= {wanted} AND {first} + {others} < {total}"


def _over_all(column: str, order: str = "") -> str:
    """Spark warns of a window without partitions."""
    return f"OVER (PARTITION BY pmod({column}, 1) {order})"
