"""Test accuracy of Fashion-MNIST's MLP 256-128-100, stopped early on two workers."""

import argparse
from dataclasses import replace

import sparktrain as st
from benchmarks import fashion, output, scoring, workloads
from benchmarks.contenders import ours
from benchmarks.session import local_session


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    runs = []
    with local_session() as spark:
        for seed in range(parser.parse_args().repeats):
            task = workloads.build("mlp", seed)
            model = workloads.dense(fashion.PIXELS, 256, 128, 100, 10)
            task = replace(task, model=model, epochs=50)
            fit = ours.fit(spark, task, conditions=[st.Patience(5)])
            runs.append((scoring.score_on_test(task, fit.weights), len(fit.epochs), fit.seconds))
    forms = (".4f", ".0f", ".1f")
    row = [output.spread(*pair) for pair in zip(zip(*runs, strict=True), forms, strict=True)]
    table = output.table(["Test accuracy", "Epochs", "Seconds"], [row])
    output.publish("accuracy", table, {"runs": runs})


if __name__ == "__main__":
    main()
