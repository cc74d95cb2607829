"""Surveying and encoding small tables, without Spark."""

import numpy as np
import pyarrow as pa

from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.survey import Survey


def table_of(columns):
    """With a label `y` of zeros and ones, unless it has one."""
    rows = len(next(iter(columns.values())))
    return pa.table({"y": np.arange(rows) % 2} | columns)


def request_for(table, **settings):
    names = [name for name in table.column_names if name != "y"]
    return Request(**{"names": names, "labels": ["y"], "has_classes": False} | settings)


def surveyed(columns, trains=None, **settings):
    """The schema and the roles."""
    table = table_of(columns)
    return Survey(request_for(table, **settings)).add(table, np.arange(len(table)), trains).finish()


def encoded(schema, columns, lenient=False):
    return Encoder(schema, lenient).encode(pa.table(columns))


def read(schema, columns, lenient=False):
    """By feature: its numbers, its categories with "?" for unknown, or its sets of tokens."""
    arguments = encoded(schema, columns, lenient)
    found = {}
    for index, feature in enumerate(schema.scalars):
        found[feature.name] = [
            x if x == x else None for x in arguments["numbers"][:, index].tolist()
        ]
    for index, feature in enumerate(schema.categories):
        known = ["?", *feature.categories]
        found[feature.name] = [known[place] for place in arguments["categories"][:, index]]
    for index, feature in enumerate(schema.bags):
        bags = arguments[f"bag_{index}"].to_pylist()
        found[feature.name] = [{feature.categories[place - 1] for place in bag} for bag in bags]
    return found
