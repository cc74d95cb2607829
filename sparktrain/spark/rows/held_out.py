"""The rows that one fit's fraction holds out, as a column for fits that read other columns."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import BooleanType, StructField, StructType

from sparktrain.core.cluster import Cluster
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shard import Decoder
from sparktrain.data.split import Method, Split, is_held_out
from sparktrain.data.summary import hashes_of
from sparktrain.spark import tasks
from sparktrain.spark.broadcast import on_executor
from sparktrain.spark.rows.columns import Columns
from sparktrain.spark.rows.frames import SplitFrames, arrays_of

HELD_OUT = "sparktrain_held_out"


def with_held_out(
    frame: DataFrame,
    names: Sequence[str],
    plan: ReadPlan,
    split: Split | float,
    method: Method,
    cluster: Cluster,
) -> DataFrame:
    """These columns, and `HELD_OUT`: whether a fit with this plan validates on the row."""
    tables = SplitFrames(frame, split, plan)
    draw = tables.draw
    assert draw is not None
    draw.method = method
    rows = Columns(frame).select([*plan.packed_columns, *names])
    kept = rows.schema.fields[-len(names) :]
    if method == Method.HASH:
        # Without the user's functions, which decoding does not need.
        bare = replace(plan, collate=None)
        schema = StructType([*kept, StructField("held_out", BooleanType())])
        flagged = rows.mapInArrow(on_executor(_flag, bare, draw.split.fraction), schema)
    else:
        tables.find_cut(cluster)
        flagged = tables.drawn(draw, names)
    return flagged.select(*(field.name for field in kept), "held_out").toDF(*names, HELD_OUT)


def _flag(batches: tasks.Batches, plan: ReadPlan, fraction: float) -> tasks.Batches:
    decoder = Decoder(plan)
    first = len(plan.packed_columns)
    for batch in filter(len, batches):
        hashes = hashes_of(len(batch), decoder.decode(arrays_of(batch, plan)))[-1]
        flags = pa.array(is_held_out(hashes, fraction, plan.seed))
        names = [*batch.schema.names[first:], "held_out"]
        yield pa.record_batch([*batch.columns[first:], flags], names=names)
