"""Train with the installed package, and check that the model has learned."""

import sys
from functools import partial
from pathlib import Path

import torch
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

import sparktrain as st
import sparktrain.ml

package = Path(sparktrain.ml.__file__).parent.parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()

with SparkSession.builder.getOrCreate() as spark:
    points = spark.range(4000).select(F.randn(1).alias("a"), F.randn(2).alias("b"))
    config = st.TrainingConfig(
        optimizer=partial(torch.optim.Adam, lr=0.05),
        loss=torch.nn.CrossEntropyLoss(),
        features=["a", "b"],
        labels="label",
    )
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(5)], score="accuracy")
    trainer = st.EarlyStoppingTrainer(torch.nn.Linear(2, 2), config, stopping)
    result = trainer.fit(points.withColumn("label", F.col("a") > F.col("b")), validation=0.2)

print(result)
assert (result.run.engine, result.run.workers) == ("resident", 2), result.run
assert result.best_score > 0.95, result.best_score
