"""The encoder of the table pipelines that sparktrain 0.1 saved. Its Params keep their meaning."""

import math
from collections.abc import Mapping
from typing import Any

from pyspark.ml import Transformer
from pyspark.ml.functions import array_to_vector, vector_to_array
from pyspark.ml.util import DefaultParamsReadable, DefaultParamsWritable
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from sparktrain.ml.params import CheckedParams, param
from sparktrain.spark.rows.columns import Columns, quoted
from sparktrain.tabular.columns.schema import PREFIX

NUMBERS = f"{PREFIX}numbers"

_CYCLES_IN_DAYS = (1, 7, 365.2425)
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")
_NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|[+-]\d\d(:?\d\d)?)?)?$"


def as_is(name: str, value: Any) -> Any:
    return value


class TableInput(Transformer, CheckedParams, DefaultParamsReadable, DefaultParamsWritable):
    """Begins the pipelines that sparktrain 0.1 saved: standardised numbers, and category keys."""

    # Spark stores this as the class's place.
    __module__ = "sparktrain.ml.table.stages"

    features = param("features", "each column's name, role and statistics", as_is)
    decimalComma = param("decimalComma", "whether text has numbers as 12,5", as_is)

    def names(self) -> list[str]:
        return [feature["name"] for feature in self._value("features")]

    def _transform(self, dataset: DataFrame) -> DataFrame:
        read = {}
        keys = {}
        numbers = []
        for index, feature in enumerate(self._value("features")):
            cells = _Cells(dataset, feature["name"], bool(self._value("decimalComma")))
            name = f"{PREFIX}{index}"
            role = feature["role"]
            if role == "category":
                keys[name] = cells.category_key()
                continue
            # A column of its own, so that its text is parsed once.
            read[name] = {"vector": cells.vector, "date": cells.days}.get(role, cells.number)()
            numbers.append((_vector if role == "vector" else _scalar)(F.col(name), feature))
        added = keys | ({NUMBERS: array_to_vector(F.concat(*numbers))} if numbers else {})
        return (dataset.withColumns(read) if read else dataset).withColumns(added).drop(*read)


class _Cells:
    """A column as sparktrain 0.1 read it. Each reading is null where a cell is missing."""

    def __init__(self, frame: DataFrame, name: str, decimal_comma: bool) -> None:
        self._name = name
        self._type = Columns(frame).spark_type(name)
        self._column = quoted(name)
        self._decimal_comma = decimal_comma
        trimmed = F.trim(self._column.cast("string"))
        self._text = F.when(~F.lower(trimmed).isin(*_MISSING), trimmed)

    def category_key(self) -> Column:
        category = F.regexp_replace(self._text, r"^(-?\d+)\.0+$", "$1")
        return F.coalesce(F.concat(F.lit("="), category), F.lit("missing"))

    def number(self) -> Column:
        if isinstance(self._type, T.NumericType | T.BooleanType):
            value = F.nanvl(self._column.cast("double"), F.lit(None).cast("double"))
        else:
            text = self._text
            plain = F.translate(text, ",.", ".,") if self._decimal_comma else text
            value = (
                F.when(plain.rlike(_NUMBER), plain)
                .when(F.lower(text) == "true", "1")
                .when(F.lower(text) == "false", "0")
                .when(text.isNotNull(), self._refusal("no plain number"))
                .cast("double")
            )
        return F.when(F.abs(value) == math.inf, self._refusal("infinite")).otherwise(value)

    def days(self) -> Column:
        if isinstance(self._type, T.TimestampType):
            return F.unix_seconds(self._column) / 86_400
        text = self._text
        day = F.try_to_timestamp(F.when(text.rlike(_ISO_DATE), F.substring(text, 1, 10)))
        padded = F.when(day.isNotNull(), F.rpad(text, 16, "0"))
        hours, minutes = (F.substring(padded, start, 2).cast("int") for start in (12, 15))
        days = F.unix_date(day.cast("date")) + (hours + minutes / 60) / 24
        return F.when(text.isNotNull(), F.coalesce(days, self._refusal("no date like 2024-01-31")))

    def vector(self) -> Column:
        if isinstance(self._type, T.StructType):
            return F.when(self._column.isNotNull(), vector_to_array(self._column))
        return self._column.cast("array<double>")

    def _refusal(self, fault: str) -> Column:
        cell = F.regexp_replace(F.substring(self._column.cast("string"), 1, 60), r"\p{Cntrl}", " ")
        before = F.lit(f"column {self._name!r} holds '")
        after = F.lit(f"', which is {fault}. Correct or empty that cell.")
        return F.raise_error(F.concat(before, cell, after))


def _scalar(value: Column, feature: Mapping[str, Any]) -> Column:
    parts = [(value - feature["mean"]) / feature["spread"]]
    if feature["role"] == "date":
        turns = [value * (2 * math.pi / days) for days in _CYCLES_IN_DAYS]
        parts += [wave(turn) for turn in turns for wave in (F.sin, F.cos)]
    if feature["missing"]:
        parts.append(value.isNull().cast("double"))
    return F.array(*(F.coalesce(part, F.lit(0.0)) for part in parts))


def _vector(values: Column, feature: Mapping[str, Any]) -> Column:
    width = feature["width"]
    zero = F.lit(0.0)
    scaled = F.transform(values, lambda x: F.nanvl(F.coalesce(x / feature["spread"], zero), zero))
    fault = (
        f"column {feature['name']!r} holds an array whose length is not {width}, as in training."
    )
    return (
        F.when(values.isNull(), F.array_repeat(zero, width))
        .when(F.size(values) == width, scaled)
        .otherwise(F.raise_error(fault))
    )
