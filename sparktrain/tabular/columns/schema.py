"""What a table's training rows showed of its columns. With the weights, it is the whole model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from sparktrain.core.config import Input
from sparktrain.core.errors import ConfigError

# Starts the name of every column that we add for a while.
PREFIX = "_sparktrain_"
TARGET = f"{PREFIX}target"
EXPOSURE = f"{PREFIX}exposure"
# The fields of the dataclasses here are stored keys, which never change their meaning or default.
FORMAT = 2
SCALAR_KINDS = ("number", "boolean", "date")
BAG_KINDS = ("text", "tags")

ClassValue = str | bool | int | float


class Role(NamedTuple):
    """`kind` is a feature's, or struct, map or ignored."""

    kind: str
    reason: str = ""


@dataclass(frozen=True)
class Feature:
    """One input of the model: a column, or a field, a key or an element of one.

    Attributes:
        kind: "number", "boolean", "date", "category", "vector", "text" or "tags".
        column: The table's column.
        path: The fields that lead from the column to the cell, and last any key or position.
        keyed: Whether the path ends in a map's key, which a row may lack.
        missing: The share of training rows without a value.
        edges: A scalar's bins, from its least value to its greatest.
        median: Stands in for a missing scalar, beside a flag.
        categories: The values, words or tags that have an embedding. None is a missing value.
        spellings: Other text that training read as one of the categories, for ONNX to look up.
        values: The numbers that act as ids, and have an embedding too.
        counts: The training rows of each of those.
        unseen: The share of training rows whose category has no embedding.
        width: The length of the vector, or of the one that holds this number.
        centers: For each of a vector's numbers, the value that the network reads as 0.
        spreads: And the distance from it that it reads as 1.
        format: How text spells a number or a date, or "raw" for categories that are only trimmed.
        unit: The percent or currency sign of numbers in text. None allows any.
        zone: The time zone of the session that trained. Without one, a time is read to the minute,
            and by its clock whatever its offset.
        utc: Whether times are instants, counted in UTC. Others count by the clock in `zone`.
    """

    name: str
    kind: str
    column: str = ""
    path: list[str | int] = field(default_factory=list)
    keyed: bool = False
    missing: float = 0.0
    edges: list[float] = field(default_factory=list)
    median: float = 0.0
    categories: list[str | None] = field(default_factory=list)
    spellings: list[str] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    unseen: float = 0.0
    width: int = 0
    centers: list[float] = field(default_factory=list)
    spreads: list[float] = field(default_factory=list)
    format: str = ""
    unit: str | None = ""
    zone: str | None = None
    utc: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "column", self.column or self.name)


@dataclass(frozen=True)
class Label:
    """The classes with their shares of the training rows, or a number's statistics and format."""

    name: str = ""
    classes: list[ClassValue] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)
    mean: float = 0.0
    spread: float = 1.0
    low: float = 0.0
    high: float = 0.0
    quartiles: list[float] = field(default_factory=list)
    format: str = ""
    unit: str | None = ""

    @property
    def predictions(self) -> list[ClassValue]:
        """The classes, with numbers as the doubles that Spark's evaluators need, if they fit."""
        if any(isinstance(c, str | bool) or abs(c) > 2**53 for c in self.classes):
            return list(self.classes)
        return [float(value) for value in self.classes]


@dataclass(frozen=True)
class TableSchema:
    """A table's features, in the order of the network's inputs, and its labels.

    Attributes:
        rows: The training rows.
        missing_values: Text, in lower case, that is missing in every column.
    """

    features: list[Feature]
    labels: list[Label]
    exposure: Label | None = None
    rows: int = 0
    missing_values: list[str] = field(default_factory=list)

    @property
    def label(self) -> Label:
        return self.labels[0]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(feature.column for feature in self.features))

    @cached_property
    def scalars(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind in SCALAR_KINDS]

    @cached_property
    def repeating(self) -> list[Feature]:
        return [feature for feature in self.scalars if feature.values]

    @cached_property
    def categories(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == "category"]

    @cached_property
    def vectors(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == "vector"]

    @cached_property
    def bags(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind in BAG_KINDS]

    @cached_property
    def by_argument(self) -> dict[str, list[Feature]]:
        """The features behind each argument that the network takes."""
        groups = {"numbers": self.scalars, "values": self.repeating}
        groups |= {"categories": self.categories, "vectors": self.vectors}
        groups |= {f"bag_{index}": [feature] for index, feature in enumerate(self.bags)}
        return {argument: features for argument, features in groups.items() if features}

    @cached_property
    def places(self) -> dict[str, dict[str, list[int] | None]]:
        """By column and argument, the positions that the column fills. None is a whole bag."""
        places: dict[str, dict[str, Any]] = {column: {} for column in self.columns}
        for argument, features in self.by_argument.items():
            end = 0
            for feature in features:
                span = range(end, end := end + (len(feature.spreads) or 1))
                places[feature.column].setdefault(argument, []).extend(span)
                if feature.kind in BAG_KINDS:
                    places[feature.column][argument] = None
        return places

    def inputs(self, prefix: str = "") -> dict[str, Input]:
        """The network's arguments, from array columns of their names."""
        settings: dict[str, dict[str, Any]] = {
            # Float32 would merge neighbouring timestamps. The network reads infinity as missing.
            "numbers": {"dtype": torch.float64, "fill": math.inf},
            "values": {"dtype": torch.int32},
            "categories": {"dtype": torch.int32},
            "vectors": {"dtype": torch.float32},
        }
        bag = {"dtype": torch.int32, "pad": 0}
        return {name: Input(prefix + name, **settings.get(name, bag)) for name in self.by_argument}


def to_dict(schema: TableSchema) -> dict[str, Any]:
    """For JSON."""
    return {
        "format": FORMAT,
        "rows": schema.rows,
        "missing_values": schema.missing_values,
        "labels": list(map(_stored, schema.labels)),
        "exposure": schema.exposure and _stored(schema.exposure),
        "features": list(map(_stored, schema.features)),
    }


def _stored(value: Feature | Label) -> dict[str, Any]:
    pairs = ((each, getattr(value, each.name)) for each in fields(value))
    return {each.name: held for each, held in pairs if held not in (each.default, [])}


def from_dict(described: Mapping[str, Any]) -> TableSchema:
    if described["format"] > FORMAT:
        raise ConfigError(
            f"the tabular model has format {described['format']}, but this sparktrain reads "
            f"formats up to {FORMAT}. Upgrade sparktrain."
        )
    if described["format"] == 1:
        return TableSchema(
            [_of_format_1(**feature) for feature in described["features"]],
            [Label(**described["label"], unit=None)],
            missing_values=["#n/a", "n/a", "na", "nan", "null"],
        )
    return TableSchema(
        [Feature(**feature) for feature in described["features"]],
        [Label(**label) for label in described["labels"]],
        described["exposure"] and Label(**described["exposure"]),
        described["rows"],
        described["missing_values"],
    )


def _of_format_1(ids: list[int], spread: float, **kept: Any) -> Feature:
    """Its ids are the hashes of categories, or the bits of numbers."""
    if kept["kind"] == "category":
        return Feature(**kept, format="raw")
    return Feature(
        **kept,
        values=np.array(ids, np.int64).view(np.float64).tolist(),
        centers=[0.0] * kept["width"],
        spreads=[float(np.float32(spread))] * kept["width"],
        unit=None,
        utc=kept["zone"] is not None,
    )
