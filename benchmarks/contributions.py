"""Contributions' error against exact Shapley values on real tables, and their cost. No Spark."""

import argparse
import logging
import math
import time

import numpy as np
import pyarrow as pa
import torch

from benchmarks import output
from benchmarks.raw_tables import RawTable
from benchmarks.simulated import EncodedTable
from sparktrain.tabular import contributions
from sparktrain.tabular.columns.encoder import Arguments
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.survey import Survey
from sparktrain.tabular.learning import training
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.predictor import Predictor

TABLES = {
    "concrete": RawTable("modeldata", "concrete", "compressive_strength"),
    "credit": RawTable("modeldata", "credit_data", "Status", True),
    "diamonds": RawTable("ggplot2", "diamonds", "price"),
}
WIDTHS = [8, 32, 128, 512]
HEADER = ["Table", "Columns", "Error", "Worst row", "Sum's error", "ms a row"]


def raw_predictions(predictor: Predictor, arguments: Arguments) -> np.ndarray:
    found = predictor.predict(arguments)
    return found["rawPrediction"][:, 1] if "rawPrediction" in found else found["prediction"]


def exact(predictor: Predictor, row: Arguments) -> np.ndarray:
    """From a whole prediction for each coalition."""
    schema = predictor.schema
    count = len(schema.columns)
    has = (np.arange(2**count) >> np.arange(count)[:, None]) & 1 > 0
    typical = contributions.typical_row(schema)
    mixed = {name: np.repeat(values, 2**count, axis=0) for name, values in typical.items()}
    for joined, places in zip(has, schema.places.values(), strict=True):
        for name, positions in places.items():
            mixed[name][np.ix_(joined, positions)] = row[name][positions]
    worth = raw_predictions(predictor, mixed)
    weights = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    sizes = has.sum(axis=0)
    return np.array([weights[sizes[~one]] @ (worth[one] - worth[~one]) for one in has])


def timed(predictor: Predictor, arguments: Arguments) -> tuple[np.ndarray, float]:
    """The shares, and the processor's milliseconds for a row."""
    predicted = predictor.predict(arguments)["prediction"]
    started = time.process_time()
    maps = predictor.explain(arguments, predicted)
    milliseconds = 1000 * (time.process_time() - started) / len(predicted)
    return maps.items.to_numpy().reshape(len(predicted), -1), milliseconds


def measured(table: RawTable, rows: int) -> dict[str, float]:
    splits = table.splits()
    settings = Settings(objective="log_loss" if table.has_classes else "squared_error")
    fitted = EncodedTable(splits, table.request(splits)).fit(settings)
    predictor = Predictor(fitted.result.best_model)
    arguments = predictor.encode(pa.Table.from_pandas(splits[2][:128]))
    found, milliseconds = timed(predictor, arguments)
    some = ({name: values[row] for name, values in arguments.items()} for row in range(rows))
    expected = np.array([exact(predictor, row) for row in some])
    errors, sizes = abs(found[:rows, :-1] - expected).sum(axis=1), abs(expected).sum(axis=1)
    return {
        "columns": expected.shape[1],
        "error": errors.sum() / sizes.sum(),
        "worst": (errors / sizes).max(),
        "sum": abs(found.sum(axis=1) - raw_predictions(predictor, arguments)).max(),
        "ms": milliseconds,
    }


def cost(columns: int) -> dict[str, float]:
    """Of the default network, untrained, on random numbers."""
    names = [f"x{index}" for index in range(columns)]
    table = pa.table(list(np.random.default_rng(0).normal(size=(columns + 1, 64))), [*names, "y"])
    schema, _ = Survey(Request(names, ["y"], False)).add(table, np.arange(len(table))).finish()
    predictor = Predictor(training.plan(schema, Settings(), len(table), 1).network)
    return {"columns": columns, "ms": timed(predictor, predictor.encode(table))[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=list(TABLES))
    parser.add_argument("--widths", nargs="*", type=int, default=WIDTHS, help="random columns")
    parser.add_argument("--rows", type=int, default=30, help="for the error; up to 128")
    options = parser.parse_args()
    logging.getLogger("sparktrain").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    figures = {name: measured(TABLES[name], options.rows) for name in options.tables}
    figures |= {f"random {columns}": cost(columns) for columns in options.widths}
    forms = {"columns": "d", "error": ".1%", "worst": ".1%", "sum": ".0e", "ms": ".1f"}
    lines = [
        [name, *(format(found[key], form) if key in found else "-" for key, form in forms.items())]
        for name, found in figures.items()
    ]
    output.publish("contributions", output.table(HEADER, lines), figures)


if __name__ == "__main__":
    main()
