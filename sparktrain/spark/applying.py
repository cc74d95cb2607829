"""Running a model where a DataFrame's rows are, with no shuffle: to predict, or to score."""

import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import torch
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import (
    ArrayType,
    DataType,
    DoubleType,
    FloatType,
    LongType,
    StringType,
    StructField,
    StructType,
)

from sparktrain.core import watchdog
from sparktrain.core.errors import TrainingError
from sparktrain.core.log import log
from sparktrain.data.parquet import Scan, Unreadable
from sparktrain.data.row_order import check_masks_and_weights
from sparktrain.data.schema import alias
from sparktrain.data.shard import Arrays, Decoder, Shard, with_whole_groups
from sparktrain.model.metrics.scoring import Scores
from sparktrain.spark import adapters, private_apis, session, tasks
from sparktrain.spark.broadcast import Broadcast, on_executor
from sparktrain.spark.gathering import Reduction, gather
from sparktrain.spark.rows.columns import Columns
from sparktrain.spark.rows.frames import arrays_of
from sparktrain.spark.rows.scans import scan_of
from sparktrain.worker import failure, model_cache
from sparktrain.worker.evaluation import objective_for, score_shards
from sparktrain.worker.failure import EXIT_ADVICE
from sparktrain.worker.prediction import Prediction, Predicts
from sparktrain.worker.spec import WorkerSpec

_LEAVES = {
    pa.float32(): FloatType(),
    pa.float64(): DoubleType(),
    pa.int64(): LongType(),
    pa.string(): StringType(),
}


def with_predictions(
    frame: DataFrame,
    prediction: Prediction,
    broadcast: Broadcast,
    output_col: str,
    loss_col: str | None,
    error_col: str | None,
) -> DataFrame:
    frame, name = with_outputs(frame, prediction, broadcast, _returned_type(prediction))
    outputs = [
        F.col(name)[f"o{index}"].alias(str(head)) for index, head in enumerate(prediction.outputs)
    ]
    output = outputs[0] if None in prediction.outputs else F.struct(*outputs)
    if error_col is not None:
        output = F.when(F.col(name)["error"].isNull(), output)
    frame = frame.withColumn(output_col, output)
    for field, column in (("loss", loss_col), ("error", error_col)):
        if column is not None:
            frame = frame.withColumn(column, F.col(name)[field])
    return frame.drop(name)


def with_outputs(
    frame: DataFrame, prediction: Predicts, broadcast: Broadcast, returned: StructType
) -> tuple[DataFrame, str]:
    """With one more column, of that type, and its name. `broadcast` holds `prediction`."""
    key = uuid.uuid4().hex
    name = f"sparktrain_{key}"
    inputs = Columns(frame).as_struct(prediction.columns)
    timeout = session.inference_limits(frame.sparkSession).exchange_timeout
    arguments = (broadcast, key, prediction.device, private_apis.arrow_type(returned), timeout)
    if arrow_udf := getattr(F, "arrow_udf", None):
        function = on_executor(_predict, *arguments)
        # Spark reads the kind of UDF from these.
        function.__annotations__ = {"batches": Iterator[pa.Array], "return": Iterator[pa.Array]}
        # Spark would copy a deterministic call into later filters, and push those below joins.
        once_a_row = arrow_udf(function, returned).asNondeterministic()
        return frame.withColumn(name, once_a_row(inputs)), name
    return _through_batches(frame.withColumn(name, inputs), returned, arguments), name


def _returned_type(prediction: Prediction) -> StructType:
    fields = [
        StructField(f"o{index}", _spark_type(prediction.type_of(name)))
        for index, name in enumerate(prediction.outputs)
    ]
    fields += [StructField("loss", DoubleType())] * (prediction.loss_config is not None)
    return StructType(fields + [StructField("error", StringType())] * prediction.keeps_errors)


def _spark_type(kind: pa.DataType) -> DataType:
    return ArrayType(_spark_type(kind.value_type)) if pa.types.is_list(kind) else _LEAVES[kind]


def _through_batches(
    frame: DataFrame, returned: StructType, arguments: tuple[Any, ...]
) -> DataFrame:
    """Before Spark 4.1 there is no Arrow UDF, so the other columns pass through Python too."""
    names = frame.columns
    plain = frame.toDF(*(f"c{index}" for index in range(len(names))))
    schema = StructType([*plain.schema.fields[:-1], StructField("returned", returned)])
    return plain.mapInArrow(on_executor(_predict_last_column, *arguments), schema).toDF(*names)


def _predict_last_column(batches: tasks.Batches, *arguments: Any) -> tasks.Batches:
    for batch in batches:
        (returned,) = _predict(iter(batch.columns[-1:]), *arguments)
        names = [*batch.schema.names[:-1], "returned"]
        yield pa.record_batch([*batch.columns[:-1], returned], names=names)


def _predict(
    inputs: Iterator[pa.StructArray],
    broadcast: Broadcast,
    key: str,
    wanted_device: str,
    returned: pa.StructType,
    timeout: float,
) -> Iterator[pa.StructArray]:
    load = partial(tasks.unpack, broadcast)
    with tasks.task_device(wanted_device) as device, model_cache.in_use(device):
        for rows in inputs:
            if not len(rows):
                yield pa.array([], returned)
                continue
            try:
                with watchdog.time_limit(timeout):
                    prediction, predictor = model_cache.predictor(key, device, load)
                    arrays = dict(zip(prediction.columns, rows.flatten(), strict=True))
                    with tasks.on_device(device):
                        columns = predictor.predict(arrays)
            except watchdog.Stalled as error:
                words = f"the model made {error}, at the place above. {watchdog.ADVICE}"
                raise TrainingError(words) from error
            except SystemExit as error:
                raise TrainingError(EXIT_ADVICE) from error
            typed = [c.cast(field.type) for c, field in zip(columns, returned, strict=True)]
            yield pa.StructArray.from_arrays(typed, fields=list(returned))


def score_frame(frame: DataFrame, spec: WorkerSpec, broadcast: Broadcast) -> Scores | None:
    """None if the DataFrame has no partitions."""
    if name := spec.plan.group_column:
        group = alias(spec.plan.packed_columns.index(name), name)
        rows = Columns(frame).select(spec.plan.packed_columns)
        # Without a number, Spark merges a small table's partitions and scores it in one task.
        slots = adapters.of(frame.sparkSession).known_slots()
        rows = rows.repartition(slots, group) if slots else rows.repartition(group)
        return _scores(rows.sortWithinPartitions(group), broadcast, None)
    try:
        scan = scan_of(frame, spec.plan.columns)
        if not (count := len(scan.partitions)):
            return None
        log.debug("workers read the Parquet files directly")
        return _scores(frame.sparkSession.range(count, numPartitions=count), broadcast, scan)
    except Unreadable as reason:
        log.debug("Spark reads the rows, because %s", reason)
    return _scores(Columns(frame).select(spec.plan.packed_columns), broadcast, None)


def _scores(inputs: DataFrame, broadcast: Broadcast, scan: Scan | None) -> Scores | None:
    limits = session.inference_limits(inputs.sparkSession)
    work = on_executor(tasks.answer, broadcast, limits.exchange_timeout, _score_partition, scan)
    answers = inputs.mapInArrow(work, tasks.CHUNKS)
    reduction = Reduction(Scores.merge, 0)
    return gather(answers, None, reduction, "evaluate", failure.WHILE_SCORING, limits)


def _score_partition(
    batches: tasks.Batches, spec: WorkerSpec, device: torch.device, scan: Scan | None
) -> Scores:
    if scan is not None:
        batches = scan.read(tasks.context().partitionId(), spec.plan.packed_columns)
    decoder = Decoder(spec.plan)

    def shard_of(arrays: Arrays) -> Shard:
        shard = decoder.in_memory(arrays)
        check_masks_and_weights(shard, spec.config.batch_size)
        return shard

    pieces = (arrays_of(batch, spec.plan) for batch in filter(len, batches))
    shards = map(shard_of, with_whole_groups(spec.plan, pieces))
    return score_shards(spec, objective_for(spec, device), shards, tasks.context().partitionId())
