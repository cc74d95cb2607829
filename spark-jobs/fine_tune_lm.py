"""Train a LoRA adapter for a causal language model on a column of text.

    spark-submit --master 'local[2]' spark-jobs/fine_tune_lm.py --output build/adapter

--input takes Parquet with a string `text`: a prompt, the marker, and the response to learn. Without
it the job makes up orders and their confirmations. The driver and the executors need transformers
and peft: pip install 'sparktrain[text]'. Only the executors load the model.
"""

import argparse
from functools import partial
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

import sparktrain as st

MODEL = "distilbert/distilgpt2"
MARKER = "\nReply:"
MOST_TOKENS = 512
BATCH_SIZE = 8

GOODS = ["lamps", "chairs", "books", "plates", "boots", "clocks", "towels", "kettles"]
CITIES = ["Oslo", "Lima", "Cairo", "Perth", "Dublin", "Boston", "Madrid", "Seoul"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
THANKS = ["Thank you.", "Good news.", "All set."]


def made_up_orders(spark: SparkSession, rows: int, seed: int = 0) -> DataFrame:
    def one_of(choices: list[str], index: int):
        return F.lit(choices)[F.pmod(F.hash("id", F.lit(seed), F.lit(index)), F.lit(len(choices)))]

    parts = [one_of(choices, i) for i, choices in enumerate([GOODS, CITIES, DAYS, THANKS])]
    form = f"Order: %1$s, %2$s, %3$s{MARKER} %4$s Your %1$s reach %2$s on %3$s."
    return spark.range(rows).select(F.format_string(form, *parts).alias("text"))


def lora(name: str) -> peft.LoraConfig:
    """peft knows each architecture's attention layers."""
    return peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, base_model_name_or_path=name)


def build_model(name: str) -> torch.nn.Module:
    base = transformers.AutoModelForCausalLM.from_pretrained(name, use_cache=False)
    return peft.get_peft_model(base, lora(name))


def load_tokenizer(name: str):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def tokenize(tokenizer, marker: str, columns: dict):
    """Only the response and the end of the text are labels."""
    texts = columns["text"]
    if not all(text and marker in text for text in texts):
        raise ValueError(f"a text is empty, or lacks the marker {marker!r}. Filter it out.")
    inputs = tokenizer(
        [text + tokenizer.eos_token for text in texts],
        padding=True,
        truncation=True,
        max_length=MOST_TOKENS,
        return_offsets_mapping=True,
        return_tensors="pt",
    )
    prompt_ends = torch.tensor([[text.index(marker) + len(marker)] for text in texts])
    # A padding token ends at character 0.
    is_response = inputs.pop("offset_mapping")[..., 1] > prompt_ends
    return inputs, inputs["input_ids"].where(is_response, -100)


def with_length(texts: DataFrame) -> DataFrame:
    """Characters sort texts nearly as tokens do, and need no tokenizer."""
    return texts.withColumn("characters", F.length("text"))


def decay(optimizer: torch.optim.Optimizer, run: st.Run):
    return torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, run.total_steps)


def fine_tune(
    texts: DataFrame,
    validation: DataFrame | float = 0.1,
    name: str = MODEL,
    marker: str = MARKER,
    epochs: int = 3,
    rate: float = 3e-3,
    workers: int | None = None,
) -> st.EarlyStoppingResult:
    config = st.TrainingConfig(
        optimizer=partial(torch.optim.AdamW, lr=rate, weight_decay=0),
        features="text",
        collate=partial(tokenize, load_tokenizer(name), marker),
        schedule=decay,
        clip_norm=1.0,
        batch_size=BATCH_SIZE,
        sampler=st.LengthSampler("characters"),
    )
    trainer = st.EarlyStoppingTrainer(
        partial(build_model, name),
        config,
        st.EarlyStoppingConfig([st.MaxEpochs(epochs), st.Patience(1)], score="perplexity"),
        # An adapter's gradient is small enough to exchange in each step.
        strategy=st.UpdatesStrategy.gradient_averaging(),
        cluster=st.Cluster(workers=workers),
    )
    if isinstance(validation, DataFrame):
        validation = with_length(validation)
    return trainer.fit(with_length(texts), validation)


def save_adapter(result: st.EarlyStoppingResult, name: str, output: Path) -> None:
    """As `result.best_model.save_pretrained` would, without loading the base on the driver."""
    lora(name).save_pretrained(str(output))
    weights = {
        key.replace(".default", ""): tensor
        for key, tensor in result.best_weights.items()
        if ".lora_" in key
    }
    safetensors.torch.save_file(weights, output / "adapter_model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--input", help="a Parquet table (default: made-up orders)")
    add("--output", type=Path, default="build/adapter", help="driver's directory for the adapter")
    add("--model", default=MODEL, help="a hub name, or a folder that every executor has")
    add("--marker", default=MARKER, help="the text that ends a prompt; '' trains on all the text")
    add("--rows", type=int, default=300, help="rows to make up (default: 300)")
    add("--epochs", type=int, default=3, help="most epochs to train (default: 3)")
    add("--rate", type=float, default=3e-3, help="the first learning rate (default: 3e-3)")
    add("--workers", type=int, help="training workers (default: the free task slots)")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)

    with SparkSession.builder.appName("fine-tune a language model").getOrCreate() as spark:
        spark.sparkContext.setLogLevel("ERROR")
        texts = spark.read.parquet(args.input) if args.input else made_up_orders(spark, args.rows)
        result = fine_tune(
            texts, 0.1, args.model, args.marker, args.epochs, args.rate, args.workers
        )
    save_adapter(result, args.model, args.output)
    print(f"Validation perplexity {result.best_score:.3f}. The adapter is in {args.output}")


if __name__ == "__main__":
    main()
