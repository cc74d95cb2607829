"""MLlib's MultilayerPerceptronClassifier, with the layer widths of the task's model.

It is another algorithm: sigmoid layers in float64, fitted by L-BFGS with at least one pass over
the data for each iteration. It has no hook between iterations, and a restart would lose the
curvature that L-BFGS has gathered, so it is validated once, at the end. It needs many more
passes than Adam does, and is faster with a native BLAS such as Debian's libopenblas0.
"""

import ctypes
import time

from pyspark.ml.classification import MultilayerPerceptronClassifier
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame, SparkSession
from torch import nn

from benchmarks import tables
from benchmarks.task import Epoch, Fit, Task


def fit(spark: SparkSession, task: Task, iterations: int) -> Fit:
    linear = [layer for layer in task.model.modules() if isinstance(layer, nn.Linear)]
    classifier = MultilayerPerceptronClassifier(
        layers=[linear[0].in_features, *(layer.out_features for layer in linear)],
        maxIter=iterations,
        seed=task.seed,
    )
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy").evaluate
    train, validation, test = (vectors(spark, task, s) for s in ("train", "validation", "test"))
    started = time.monotonic()
    model = classifier.fit(train)
    score = accuracy(model.transform(validation))
    seconds = time.monotonic() - started
    return Fit(
        seconds=seconds,
        epochs=[Epoch(seconds, iterations * tables.count_rows(task.data / "train"), score)],
        test_score=accuracy(model.transform(test)),
        remark=f"{iterations} L-BFGS iterations, {_blas()} BLAS",
    )


def vectors(spark: SparkSession, task: Task, split: str) -> DataFrame:
    """A split as the ``features`` and ``label`` columns that pyspark.ml stages expect."""
    (feature,) = task.features.values()
    table = spark.read.parquet(str(task.data / split))
    return table.select(
        array_to_vector(table[feature.columns[0]]).alias("features"),
        table[task.label].cast("double").alias("label"),
    )


def _blas() -> str:
    try:
        ctypes.CDLL("libblas.so.3")  # the library that MLlib looks for
    except OSError:
        return "Java"
    return "native"
