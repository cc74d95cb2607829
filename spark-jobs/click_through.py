"""Predict clicks in one pass over a log, and keep the weights that scored best along the way.

    spark-submit --master 'local[2]' spark-jobs/click_through.py --output build/clicks

--input takes Parquet with the columns of `made_up_log`. Without it the job makes up its own.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from safetensors.torch import save_model
from torch import Tensor, nn

import sparktrain as st

CATEGORIES = ["site", "ad", "device", "country", "hour", "browser"]
NUMBERS = ["bid", "past_click_rate"]
BUCKETS = 2**14


class ClickModel(nn.Module):
    """One embedding table for all hashed categories, joined with the numbers."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, width)
        nn.init.normal_(self.embedding.weight, std=0.01)
        inputs = width * len(CATEGORIES) + len(NUMBERS)
        self.layers = nn.Sequential(
            nn.BatchNorm1d(inputs), nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        return self.layers(torch.cat([self.embedding(ids).flatten(1), numbers], dim=1))


def made_up_log(spark: SparkSession, rows: int) -> DataFrame:
    """Clicks depend on the site, the ad and the bid. Half of the other rows were sampled away."""
    log = spark.range(rows).selectExpr(
        "concat('site-', int(rand(1) * 40)) as site",
        "concat('ad-', int(pow(rand(2), 3) * 500)) as ad",
        "elt(1 + int(rand(3) * 3), 'phone', 'tablet', null) as device",
        "int(rand(4) * 30) as country",
        "int(rand(5) * 24) as hour",
        "int(rand(6) * 5) as browser",
        "cast(rand(7) * 2 as decimal(6, 2)) as bid",
        "if(rand(8) < 0.3, null, rand(9) / 10) as past_click_rate",
    )
    appeal = F.expr("pmod(hash(site), 4) + pmod(hash(ad), 3) + bid - 4.5")
    log = log.withColumn("clicked", F.rand(10) < 1 / (1 + F.exp(-appeal)))
    return log.withColumn("weight", F.expr("if(clicked, 1, 2)"))


def train(log: DataFrame, workers: int | None = None) -> st.EarlyStoppingResult:
    # Hashing needs no pass over the log, and gives nulls and unseen values an id too.
    ids = [F.pmod(F.xxhash64(F.lit(name), name), F.lit(BUCKETS)) for name in CATEGORIES]
    config = st.TrainingConfig(
        optimizer=partial(torch.optim.Adam, lr=3e-3),
        loss=nn.BCEWithLogitsLoss(),
        features={"ids": "ids", "numbers": st.Input(*NUMBERS, fill=0)},
        labels="clicked",
        weight="weight",
        batch_size=256,
    )
    torch.manual_seed(0)
    trainer = st.EarlyStoppingTrainer(
        ClickModel(),
        config,
        st.EarlyStoppingConfig([st.MaxEpochs(1), st.Patience(5)], score="auc", every_rounds=4),
        strategy=st.UpdatesStrategy.parameter_averaging(local_steps=4),
        cluster=st.Cluster(workers=workers),
    )
    return trainer.fit(log.withColumn("ids", F.array(ids)), validation=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--input", help="a Parquet table (default: a made-up log)")
    add("--output", type=Path, default="build/clicks", help="driver's directory for the weights")
    add("--rows", type=int, default=200_000, help="rows to make up (default: 200,000)")
    add("--workers", type=int, help="training workers (default: the free task slots)")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    with SparkSession.builder.appName("click-through").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        log = spark.read.parquet(args.input) if args.input else made_up_log(spark, args.rows)
        result = train(log, args.workers)
    save_model(result.best_model, str(args.output / "model.safetensors"))
    print(f"Validation AUC {result.best_score:.4f} at round {result.best_round}, in {args.output}")


if __name__ == "__main__":
    main()
