"""Fine-tune a Hugging Face encoder to classify a column of strings.

    spark-submit --master 'local[2]' spark-jobs/fine_tune_text.py --output build/text

--input takes Parquet with a string `text` and a `label` from 0. Without it the job makes up
reviews. The driver and the executors need transformers: pip install 'sparktrain[text]'. Only the
driver reads the model's files.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
import transformers
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import sparktrain as st

THINGS = ["film", "meal", "room", "book", "service", "journey", "concert", "coffee"]
VERDICTS = [
    ["dull", "awful", "a waste of money", "worse than we feared", "not worth it"],
    ["superb", "lovely", "a real pleasure", "better than we hoped", "worth it"],
]
OPENINGS = ["", "honestly", "we all thought", "in the end"]


def made_up_reviews(spark: SparkSession, rows: int) -> DataFrame:
    def one_of(choices: list[str], seed: int):
        return F.lit(choices)[(F.rand(seed) * len(choices)).cast("int")]

    label = F.col("id") % 2
    verdict = F.when(label == 0, one_of(VERDICTS[0], 1)).otherwise(one_of(VERDICTS[1], 2))
    words = [one_of(OPENINGS, 3), F.lit("the"), one_of(THINGS, 4), F.lit("was"), verdict]
    return spark.range(rows).select(F.concat_ws(" ", *words).alias("text"), label.alias("label"))


def warm_up(optimizer: torch.optim.Optimizer, run: st.Run):
    steps = run.total_steps
    return transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)


def fine_tune(
    texts: DataFrame,
    name: str,
    output: Path,
    epochs: int = 3,
    rate: float = 5e-5,
    workers: int | None = None,
) -> st.EarlyStoppingResult:
    """Train the model called `name`, and save the best one with its tokenizer."""
    torch.manual_seed(0)
    classes = int(texts.agg(F.max("label")).first()[0]) + 1
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        name, num_labels=classes
    )

    def tokenize(batch: dict):
        options = {"padding": True, "truncation": True, "max_length": 128, "return_tensors": "pt"}
        return tokenizer(batch["text"], **options), batch.get("label")

    config = st.TrainingConfig(
        optimizer=partial(torch.optim.AdamW, lr=rate),
        loss=torch.nn.CrossEntropyLoss(),
        features="text",
        labels="label",
        collate=tokenize,
        schedule=warm_up,
        clip_norm=1.0,
        batch_size=16,
        sampler=st.LengthSampler("characters"),
    )
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(epochs), st.Patience(1)], score="accuracy")
    trainer = st.EarlyStoppingTrainer(model, config, stopping, cluster=st.Cluster(workers=workers))
    # Characters sort texts nearly as tokens do, and need no tokenizer.
    result = trainer.fit(texts.withColumn("characters", F.length("text")), validation=0.1)
    result.best_model.save_pretrained(output)
    tokenizer.save_pretrained(output)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--input", help="a Parquet table (default: made-up reviews)")
    add("--output", type=Path, default="build/text", help="driver's directory for the model")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder")
    add("--rows", type=int, default=1000, help="rows to make up (default: 1,000)")
    add("--epochs", type=int, default=3, help="most epochs to train (default: 3)")
    add("--rate", type=float, default=5e-5, help="the highest learning rate (default: 5e-5)")
    add("--workers", type=int, help="training workers (default: the free task slots)")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    with SparkSession.builder.appName("fine-tune text").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        texts = spark.read.parquet(args.input) if args.input else made_up_reviews(spark, args.rows)
        result = fine_tune(texts, args.model, args.output, args.epochs, args.rate, args.workers)
    print(f"Validation accuracy {result.best_score:.4f}. The model is in {args.output}")


if __name__ == "__main__":
    main()
