"""The two jobs' options. The console scripts and the scripts in spark-jobs/ call these."""

import argparse
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from sparktrain.cli.command import Parser
from sparktrain.cli.predict import apply
from sparktrain.cli.reading import FILE_FORMATS
from sparktrain.cli.task import TASKS
from sparktrain.cli.train import train
from sparktrain.tabular.learning.objectives import REGRESSION
from sparktrain.tabular.metrics import THRESHOLD_METRICS

_TRAINING = """Train a neural network to predict one column of a table from the others.

    %(prog)s --input penguins.csv --label species --output run

Prints the role of each column, trains with early stopping, and scores rows that were held out.
Writes a PipelineModel (model), its export for serving, metrics.json and plot.png. After an
interruption the same command resumes. Apply the model with sparktrain-predict or predict_table.py.
"""
_PREDICTING = """Apply a model from sparktrain-train or train_table.py to a table.

    %(prog)s --model run --input new.csv --output scored.csv

Keeps every row and column, and adds the prediction and, for classes, their probabilities.
Missing cells and categories that training never saw are allowed. The label need not be there.
"""


def train_table(argv: Sequence[str] | None = None) -> int:
    """The exit status."""
    whole = _number(int, lambda n: n > 0, "a whole number above 0")
    part = _number(float, lambda x: 0 < x < 1, "between 0 and 1")
    count: dict[str, Any] = {"type": whole, "metavar": "N"}
    fraction: dict[str, Any] = {"type": part, "metavar": "X"}
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    parser = Parser(_TRAINING)

    add = parser.add_argument_group("columns").add_argument
    add("--label", required=True, nargs="+", metavar="COLUMN", help="what to predict")
    add("--task", choices=TASKS, help="needed for a label with more than two whole numbers")
    add("--class-order", nargs="+", metavar="CLASS", help="of two, the second is the positive one")
    add("--ignore", **columns, help="ids, and what is unknown when you predict")
    add("--categorical", **columns, help="codes that look like numbers, such as postcodes")
    add("--text", **columns, help="free text, which is read word by word")
    add("--weight", metavar="COLUMN", help="how much each row counts, in training and in scores")
    add("--increasing", **columns, help="the prediction may only rise with these")
    add("--decreasing", **columns, help="the prediction may only fall with these")
    add("--group", metavar="COLUMN", help="learn to rank the rows of each group, such as a query")

    add = parser.add_argument_group("regression").add_argument
    add("--objective", choices=REGRESSION, help="default: squared_error")
    add("--exposure", metavar="COLUMN", help="what a count or a cost is proportional to")
    add("--quantiles", **fraction, nargs="+", help="predict these, such as 0.1 0.5 0.9")
    power = _number(float, lambda x: 1 < x < 2, "between 1 and 2")
    add("--tweedie-power", type=power, metavar="X", help="default: 1.5")
    positive = _number(float, lambda x: x > 0, "a number above 0")
    add("--huber-delta", type=positive, metavar="X", help="default: by the label's spread")

    output = parser.add_argument_group("output")
    output.add_argument("--output", required=True, metavar="DIR", help="on any of Spark's systems")
    output.add_argument("--checkpoint-dir", metavar="DIR", help="default: checkpoints in --output")
    output.add_argument("--onnx", action="store_true", help="add model.onnx to the export")
    add = output.add_mutually_exclusive_group().add_argument
    add("--resume", action="store_true", help="train a finished run on, as with more --max-epochs")
    add("--overwrite", action="store_true", help="start afresh, and replace an earlier run")

    split = parser.add_argument_group("validation and test rows")
    add = split.add_argument
    add("--validation-fraction", **fraction, default=0.15, help="to stop by; default: %(default)s")
    add = split.add_mutually_exclusive_group().add_argument
    share = _number(float, lambda x: 0 <= x < 1, "0 or more, and below 1")
    add("--test-fraction", type=share, metavar="X", default=0.15, help="0 for none; default: 0.15")
    add("--test-input", metavar="PATH_OR_TABLE", help="the test rows, as a table of their own")
    add = split.add_mutually_exclusive_group().add_argument
    add("--split-by-time", metavar="COLUMN", help="hold out the latest rows")
    add("--split-by-group", metavar="COLUMN", help="keep each value's rows, as a user's, together")

    add = parser.add_argument_group("training").add_argument
    add("--score", metavar="NAME", help="chooses the best epoch, as auc or mae; default: loss")
    add("--balance-classes", action="store_true", help="let each class weigh the same")
    add("--threshold-metric", choices=THRESHOLD_METRICS, help="choose the threshold of two classes")
    add("--warm-start", metavar="DIR", help="start from the weights in an earlier run's --output")
    add("--trials", **count, help="search for the settings that are not given")
    add("--refit", action="store_true", help="then train again, on the validation rows too")
    add("--max-epochs", **count, help="default: by the table's size")
    add("--patience", **count, help="epochs without a gain; default: by the table's size")
    add("--hidden-layers", **count, nargs="*", help="their widths; default: 128 128")
    add("--learning-rate", **fraction, help="AdamW's; default: 0.02")
    add("--batch-size", **count, help="default: by the table's size")
    add("--workers", **count, help="default: the free task slots, fewer for a small table")
    add("--seed", type=int, default=0, help="for the split and the training; default: 0")
    return parser.run(train, argv)


def predict_table(argv: Sequence[str] | None = None) -> int:
    """The exit status."""
    parser = Parser(_PREDICTING)
    parser.add_argument("--model", required=True, metavar="DIR", help="the training job's --output")
    add = parser.add_argument_group("output").add_argument
    add("--output", required=True, metavar="DIR", help="gets part files, as Spark writes them")
    add("--output-format", choices=FILE_FORMATS, help="default: by extension, else parquet")
    add("--overwrite", action="store_true", help="replace earlier predictions")
    add("--prediction-col", default="prediction", metavar="NAME", help="default: %(default)s")
    add("--probability-col", default="probability", metavar="NAME", help="default: %(default)s")
    add("--contribution-col", metavar="NAME", help="add each column's share of the raw prediction")
    return parser.run(apply, argv)


def _number(kind: type, holds: Callable[[float], bool], wanted: str) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if holds(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")

    return parse
