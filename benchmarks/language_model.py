"""spark-jobs/fine_tune_lm.py against transformers' Trainer under TorchDistributor.

All train the same adapter on the same texts of very uneven length, with the same collate, schedule
and batch size, which is Trainer's default. They differ in which texts share a batch.
"""

import argparse
import importlib.util
import math
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd
import torch
import transformers
from pyspark.sql import DataFrame

from benchmarks import ROOT, WORKERS, output
from benchmarks.contenders import TIMEOUT
from benchmarks.processes import deadline
from benchmarks.session import local_session

RATE = 3e-3
MOST_ITEMS = 10


class Fit(NamedTuple):
    """Times are in seconds from the call. `curve` has the time and perplexity of each epoch."""

    first_step: float
    curve: list[tuple[float, float]]
    adapter: dict[str, torch.Tensor]

    def seconds_to(self, target: float) -> float:
        """Between two scores, the logarithm of the perplexity is taken to fall evenly."""
        if self.curve[0][1] <= target:
            return self.curve[0][0]
        (began, high), (ended, low) = next(p for p in pairwise(self.curve) if p[1][1] <= target)
        return began + (ended - began) * math.log(high / target) / math.log(high / low)

    @property
    def best(self) -> float:
        return min(perplexity for _, perplexity in self.curve)


def load_job() -> Any:
    """Outside sys.modules, so that its functions travel by value, as those of a script do."""
    spec = importlib.util.spec_from_file_location("job", ROOT / "spark-jobs" / "fine_tune_lm.py")
    job = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(job)
    return job


def orders(job: Any, rows: int, spread: float, seed: int) -> pd.DataFrame:
    """Each has a log-normal number of items, which its reply confirms."""
    draw = random.Random(seed)
    texts = []
    # By quantiles, because the tail of a few draws would change much from seed to seed.
    for index in draw.sample(range(rows), rows):
        deviation = spread * statistics.NormalDist().inv_cdf((index + 0.5) / rows)
        count = min(math.ceil(math.exp(deviation)), MOST_ITEMS)
        items = [[*map(draw.choice, (job.GOODS, job.CITIES, job.DAYS))] for _ in range(count)]
        order = "; ".join(map(", ".join, items))
        reply = " ".join("Your {} reach {} on {}.".format(*item) for item in items)
        texts.append(f"Order: {order}{job.MARKER} {draw.choice(job.THANKS)} {reply}")
    return pd.DataFrame({"text": texts})


def random_padding(job: Any, name: str, texts: list[str]) -> float:
    lengths = torch.tensor([len(ids) + 1 for ids in job.load_tokenizer(name)(texts).input_ids])
    padded = sum(len(batch) * batch.max() for batch in lengths.split(job.BATCH_SIZE))
    return float(1 - lengths.sum() / padded)


def ours(job: Any, name: str, texts: DataFrame, held_out: DataFrame, epochs: int) -> Fit:
    started = time.monotonic()
    result = job.fine_tune(texts, held_out, name, epochs=epochs, rate=RATE, workers=WORKERS)
    # All that is not in the history counts as start-up, also what comes after the last score.
    before = time.monotonic() - started - result.history[-1].elapsed
    first = result.history[0]
    first_step = before + first.elapsed - first.timings["data"] - first.timings["compute"]
    curve = [(before + p.elapsed, p.score) for p in result.history if p.score is not None]
    return Fit(first_step, curve, dict(result.best_weights))


def peer(
    sampling: str, job: Any, name: str, texts: DataFrame, held_out: DataFrame, epochs: int
) -> Fit:
    from pyspark.ml.torch.distributor import TorchDistributor

    started = time.monotonic()
    tokenizer = job.load_tokenizer(name)
    # Trainer takes the lengths from `input_ids`.
    rows = [
        [{"text": text, "input_ids": tokenizer.encode(text)} for (text,) in frame.collect()]
        for frame in (texts, held_out)
    ]
    collate = partial(job.tokenize, tokenizer, job.MARKER)
    settings = {
        "per_device_train_batch_size": job.BATCH_SIZE,
        "per_device_eval_batch_size": job.BATCH_SIZE,
        "train_sampling_strategy": sampling,
        "num_train_epochs": epochs,
    }
    distributor = TorchDistributor(num_processes=WORKERS, local_mode=True, use_gpu=False)
    with deadline(TIMEOUT), tempfile.NamedTemporaryFile() as result:
        build = partial(job.build_model, name)
        distributor.run(_rank, build, collate, rows, settings, started, result.name)
        return Fit(*torch.load(result.name))


def _rank(
    build: Callable[[], Any],
    collate: Any,
    rows: list[list[dict]],
    settings: dict,
    started: float,
    result: str,
) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    began = []
    curve = []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            began.append(time.monotonic() - started)

        def on_evaluate(self, *_: object, metrics: dict, **__: object) -> None:
            curve.append((time.monotonic() - started, math.exp(metrics["eval_loss"])))

    def collator(batch: list[dict]) -> dict:
        inputs, labels = collate({"text": [row["text"] for row in batch]})
        return {**inputs, "labels": labels}

    torch.manual_seed(0)
    model = build()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            **settings,
            learning_rate=RATE,
            eval_strategy="epoch",
            save_strategy="no",
            logging_strategy="no",
            prediction_loss_only=True,
            remove_unused_columns=False,
            disable_tqdm=True,
            report_to="none",
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
        )
        trainer = transformers.Trainer(model, arguments, collator, *rows, callbacks=[Clock()])
        trainer.train()
    # TorchDistributor has all ranks write what they return to one file, which may corrupt it.
    if os.environ["RANK"] == "0":
        adapter = {n: p.detach() for n, p in model.named_parameters() if p.requires_grad}
        torch.save((began[0], curve, adapter), result)


CONTENDERS = {
    "sparktrain": ours,
    "Trainer": partial(peer, "random"),
    "group_by_length": partial(peer, "group_by_length"),
}


@torch.no_grad()
def plain_perplexity(job: Any, name: str, held_out: DataFrame, fit: Fit) -> float:
    """Of all the responses' tokens, a text at a time."""
    model = job.build_model(name).eval()
    model.load_state_dict(fit.adapter, strict=False)
    tokenizer = job.load_tokenizer(name)
    total = count = 0
    for (text,) in held_out.collect():
        inputs, labels = job.tokenize(tokenizer, job.MARKER, {"text": [text]})
        logits = model(**inputs).logits[0, :-1]
        total += torch.nn.functional.cross_entropy(logits, labels[0, 1:], reduction="sum")
        count += (labels[0, 1:] != -100).sum()
    return math.exp(total / count)


def main() -> None:
    job = load_job()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=job.MODEL)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--spread", type=float, default=1.2, help="of log lengths; 0 is even")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    args = parser.parse_args()
    job.build_model(args.model)  # Downloads it, before a clock runs.
    rows = []
    curves = []
    seconds = []
    with local_session() as spark:
        spark.conf.set("spark.sql.execution.arrow.pyspark.enabled", "true")
        held_out = spark.createDataFrame(orders(job, 16, args.spread, seed=0))
        for repeat in range(args.repeats):
            texts = orders(job, args.rows, args.spread, seed=repeat + 1)
            given = (job, args.model, spark.createDataFrame(texts), held_out, args.epochs)
            # Our first two fits adjoin, because Spark ends Python workers that idle for a minute.
            order = args.contenders if repeat % 2 else reversed(args.contenders)
            fits = {}
            for name in order:
                fits[name] = CONTENDERS[name](*given)
                print(name, fits[name].curve, file=sys.stderr)
            target = max(fit.best for fit in fits.values())
            seconds.append({name: fit.seconds_to(target) for name, fit in fits.items()})
            curves.append({name: fit[:2] for name, fit in fits.items()})
            for name in args.contenders:
                fit = fits[name]
                times = (fit.first_step, fit.curve[-1][0], seconds[-1][name])
                figures = [f"{fit.best:.3f}", *(f"{time:.1f}" for time in times)]
                rows.append(["later" if repeat else "first", name, *figures])
        name = args.contenders[0]
        plain = plain_perplexity(job, args.model, held_out, fits[name])
    header = ["Fit", "Contender", "Perplexity", "Seconds to the first step", "For all epochs"]
    header += ["To the highest of the perplexities"]
    padding = random_padding(job, args.model, list(texts["text"]))
    report = (
        f"{output.table(header, rows)}\nRandom batches of these texts are {padding:.0%} padding. "
        f"The last perplexity of {name} is {fits[name].best:.6f}; plain PyTorch finds {plain:.6f}."
    )
    output.publish("language_model", report, {"fits": curves, "seconds": seconds})


if __name__ == "__main__":
    main()
