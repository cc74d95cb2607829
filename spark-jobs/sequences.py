"""Predict, at each step of a user's visit, the next page and the time until it opens.

    spark-submit --master 'local[2]' spark-jobs/sequences.py --output build/sequences

--input takes Parquet with one row an event: `user`, `time` in seconds and `page`, an id from 0.
Without it the job makes up its own.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from safetensors.torch import save_model
from torch import Tensor, nn

import sparktrain as st

LONGEST = 200


def padded(column: str, **options) -> st.Input:
    return st.Input(column, pad=0, max_length=LONGEST, **options)


# The labels' padding is left out of both losses, and of every metric.
CONFIG = st.TrainingConfig(
    optimizer=partial(torch.optim.Adam, lr=1e-2),
    features={"pages": padded("page", mask="real")},
    labels={"next_page": padded("next_page"), "log_wait": padded("log_wait")},
    loss={"next_page": nn.CrossEntropyLoss(), "log_wait": nn.MSELoss()},
    loss_weights={"log_wait": 0.5},
    batch_size=32,
    sampler=st.LengthSampler("page"),
)


class VisitModel(nn.Module):
    def __init__(self, pages: int, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(pages, width)
        self.gru = nn.GRU(width, width, batch_first=True)
        self.next_page = nn.Linear(width, pages)
        self.log_wait = nn.Linear(width, 1)

    def forward(self, pages: Tensor, real: Tensor) -> dict[str, Tensor]:
        states, _ = self.gru(self.embedding(pages) * real.unsqueeze(-1))
        return {"next_page": self.next_page(states), "log_wait": self.log_wait(states)}


def made_up_events(spark: SparkSession, users: int) -> DataFrame:
    """Each user strides through 20 pages by a habit of their own, so the past tells the future."""
    steps = F.explode(F.sequence(F.lit(0), F.expr("2 + pmod(hash(id), 20)"))).alias("step")
    events = spark.range(users).select(F.col("id").alias("user"), steps)
    page = F.expr("pmod(hash(user, 1) + step * (1 + user % 3), 20)")
    stay = F.exp(F.col("page") % 4 + F.randn(0) / 4)
    time = F.sum("stay").over(Window.partitionBy("user").orderBy("step")) - F.col("stay")
    events = events.withColumn("page", page).withColumn("stay", stay)
    return events.select("user", time.alias("time"), "page")


def visits_of(events: DataFrame) -> DataFrame:
    """One row a user, with an array in time order for the input and for each label."""
    in_order = Window.partitionBy("user").orderBy("time")
    steps = events.withColumns(
        {
            "next_page": F.lead("page").over(in_order),
            "log_wait": F.log1p(F.lead("time").over(in_order) - F.col("time")),
        }
    ).dropna(subset=["next_page"])
    # collect_list keeps no order, so the steps are sorted by their first field.
    step = F.struct("time", "page", "next_page", "log_wait")
    visits = steps.groupBy("user").agg(F.sort_array(F.collect_list(step)).alias("steps"))
    return visits.select("user", "steps.page", "steps.next_page", "steps.log_wait")


def train(
    events: DataFrame, epochs: int = 20, workers: int | None = None
) -> tuple[nn.Module, dict[str, float]]:
    """The best model, and its scores on the held-out users."""
    torch.manual_seed(0)
    model = VisitModel(pages=events.agg(F.max("page")).first()[0] + 1)
    visits = visits_of(events).withColumn("held_out", F.pmod(F.xxhash64("user"), F.lit(10)) == 0)
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(epochs), st.Patience(3)])
    trainer = st.EarlyStoppingTrainer(model, CONFIG, stopping, cluster=st.Cluster(workers=workers))
    best = trainer.fit(visits, validation="held_out").best_model
    metrics = ["next_page/accuracy", "log_wait/r2"]
    return best, st.evaluate(best, visits.where("held_out"), CONFIG, metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--input", help="a Parquet table (default: made-up events)")
    add("--output", type=Path, default="build/sequences", help="driver's directory for the weights")
    add("--users", type=int, default=5000, help="users to make up (default: 5,000)")
    add("--epochs", type=int, default=20, help="most epochs to train (default: 20)")
    add("--workers", type=int, help="training workers (default: the free task slots)")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    with SparkSession.builder.appName("sequences").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        events = spark.read.parquet(args.input) if args.input else made_up_events(spark, args.users)
        model, scores = train(events, args.epochs, args.workers)
    save_model(model, str(args.output / "model.safetensors"))
    print(*(f"{name} {value:.4f}" for name, value in scores.items()), sep=", ")
    print(f"The weights are in {args.output}")


if __name__ == "__main__":
    main()
