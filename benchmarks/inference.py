"""Rows a second of transform and predict, against PySpark's predict_batch_udf."""

import argparse
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import DataFrame
from pyspark.sql.types import ArrayType, FloatType

import sparktrain as st
from benchmarks import fashion, output, workloads
from benchmarks.session import local_session
from sparktrain.ml import TorchClassificationModel

BATCH_SIZE = 1024


def contenders(model: torch.nn.Module) -> dict[str, Callable[[DataFrame], DataFrame]]:
    def make_function() -> Callable[[np.ndarray], np.ndarray]:
        torch.set_num_threads(1)
        return torch.no_grad()(lambda pixels: model(torch.from_numpy(pixels)).numpy())

    peer = predict_batch_udf(
        make_function,
        return_type=ArrayType(FloatType()),
        batch_size=BATCH_SIZE,
        input_tensor_shapes=[[fashion.PIXELS]],
    )
    stage = TorchClassificationModel.from_module(model, featuresCol="pixels")
    return {
        "transform (logits, probabilities and class)": stage.transform,
        "st.predict": lambda frame: st.predict(model, frame, features="pixels"),
        "predict_batch_udf": lambda frame: frame.withColumn("prediction", peer("pixels")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, task = parser.parse_args().repeats, workloads.build("mlp")
    applied = contenders(task.model.eval())
    rates: dict[str, list[float]] = {name: [] for name in applied}
    with local_session() as spark:
        frame = spark.read.parquet(str(task.data / "train"))
        # The first pass warms the JVM and the Python workers.
        for repeat in range(repeats + 1):
            for name, apply in applied.items():
                started = time.monotonic()
                apply(frame).drop("pixels").write.format("noop").mode("overwrite").save()
                if repeat:
                    rates[name].append(fashion.TRAIN_ROWS / (time.monotonic() - started))
    peer = statistics.median(rates["predict_batch_udf"])
    rows = [
        (name, output.spread(own, ",.0f"), f"{statistics.median(own) / peer:.2f}")
        for name, own in rates.items()
    ]
    table = output.table(["Contender", "Rows/s", "Over predict_batch_udf"], rows)
    output.publish("inference", table, {"rows_per_second": rates})


if __name__ == "__main__":
    main()
