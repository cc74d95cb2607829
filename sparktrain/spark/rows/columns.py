"""Finding the columns that a config names in a DataFrame."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StructField, StructType, UserDefinedType

from sparktrain.core import checks
from sparktrain.core.errors import ConfigError, DataError
from sparktrain.data.schema import Pack, alias
from sparktrain.spark import private_apis, session

# A struct's fields by each spelling that finds them, in lower case.
_Index = dict[str, list[StructField]]


def check_frame(name: str, frame: Any, may_stream: bool = False) -> None:
    classes = {(c.__module__.split(".")[:2][-1], c.__name__) for c in type(frame).mro()}
    if ("sql", "DataFrame") not in classes:
        remedy = "spark.createDataFrame(...)"
        if any(class_name == "RDD" for _, class_name in classes):
            remedy = "rdd.toDF(['features', 'label'])"
        elif hasattr(frame, "to_spark"):
            remedy = "its to_spark()"
        raise ConfigError(
            f"{name} is a {type(frame).__module__.partition('.')[0]} {type(frame).__name__}, but "
            f"must be a Spark DataFrame. Convert it with {remedy}."
        )
    if not may_stream and frame.isStreaming:
        raise ConfigError(f"{name} is a stream, which has no end. Use spark.read, or foreachBatch.")


def check_new_columns(frame: DataFrame, output_col: str, **optional: str | None) -> None:
    taken = [name.lower() for name in frame.columns]
    new = {"output_col": output_col} | {k: v for k, v in optional.items() if v is not None}
    for setting, name in new.items():
        is_new = isinstance(name, str) and name and name.lower() not in taken
        checks.require(is_new, setting, name, "a name that no other column has")
        taken.append(name.lower())


def quoted(name: str) -> Column:
    return F.col(_in_backticks(name))


def _in_backticks(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


class Columns:
    """Resolves names in a DataFrame: a column as spelled, or a path such as "user.age"."""

    def __init__(self, frame: DataFrame, title: str = "the DataFrame") -> None:
        self._frame = frame
        self._schema = frame.schema
        self._title = title
        self._indexes: dict[int, _Index] = {}

    def __contains__(self, name: str) -> bool:
        return self._path(self._schema, name) is not None

    def find(self, name: str) -> tuple[Column, DataType]:
        path = self._known_path(name)
        column = quoted(path[0].name)
        for field in path[1:]:
            column = column.getField(field.name)
        is_wrapped = isinstance(path[-1].dataType, UserDefinedType)
        return F.unwrap_udt(column) if is_wrapped else column, self.spark_type(name)

    def position(self, name: str) -> int | None:
        """Among the DataFrame's columns; None for a struct's field."""
        first, *inner = self._known_path(name)
        return None if inner else self._positions[id(first)]

    def spelled(self, names: Sequence[str]) -> list[str]:
        """As the DataFrame spells them. The path to a struct's field stays as it is."""
        positions = ((name, self.position(name)) for name in names)
        return [name if at is None else self._schema.fields[at].name for name, at in positions]

    @cached_property
    def _positions(self) -> dict[int, int]:
        return {id(field): index for index, field in enumerate(self._schema.fields)}

    def spark_type(self, name: str) -> DataType:
        found = self._known_path(name)[-1].dataType
        return found.sqlType() if isinstance(found, UserDefinedType) else found

    def type_of(self, name: str) -> pa.DataType:
        spark_type = self.spark_type(name)
        try:
            return private_apis.arrow_type(spark_type)
        except TypeError as error:
            raise DataError(
                f"column {name!r} is {spark_type.simpleString()}, which Spark cannot send to "
                "Python. Cast it first."
            ) from error

    def select(self, names: Sequence[Pack | str]) -> DataFrame:
        """Under `alias`'s names, because a dot in a name breaks Spark's Arrow functions."""
        aliases = [alias(index, name) for index, name in enumerate(names)]
        return self._frame.select(*map(self._reference, names)).toDF(*aliases)

    def as_struct(self, names: Sequence[str]) -> Column:
        if any(map(self._needs_column, names)):
            return F.struct(*(self.find(name)[0].alias(f"c{i}") for i, name in enumerate(names)))
        fields = (f"{self._sql(name)} AS c{index}" for index, name in enumerate(names))
        return F.expr(f"struct({', '.join(fields)})")

    def _reference(self, name: Pack | str) -> Column | str:
        """Text where it will do: each Column costs milliseconds of calls to the JVM."""
        if not isinstance(name, str):
            if any(map(self._needs_column, name)):
                return F.array(*(self.find(member)[0] for member in name))
            return F.expr(f"array({', '.join(map(self._sql, name))})")
        return self.find(name)[0] if self._needs_column(name) else self._sql(name)

    def _needs_column(self, name: str) -> bool:
        """Whether SQL cannot name it: unwrapping has no SQL, and "${" starts a variable."""
        is_wrapped = isinstance(self._known_path(name)[-1].dataType, UserDefinedType)
        return is_wrapped or "${" in name or self._quotes_patterns

    @cached_property
    def _quotes_patterns(self) -> bool:
        """Whether SQL takes a name in backticks for a regular expression."""
        return session.is_on(self._frame.sparkSession, "spark.sql.parser.quotedRegexColumnNames")

    def _sql(self, name: str) -> str:
        return ".".join(_in_backticks(field.name) for field in self._known_path(name))

    def _known_path(self, name: str) -> list[StructField]:
        if (path := self._path(self._schema, name)) is None:
            known = _names(self._schema)
            raise DataError(
                f"{self._title} has no column {name!r}.{checks.near_misses(name, known)} "
                f"Its columns are {checks.some_of(self._schema.names)}."
            )
        return path

    def _path(self, struct: StructType, name: str) -> list[StructField] | None:
        if (field := self._field(struct, name)) is not None:
            return [field]
        for cut in (index for index, letter in enumerate(name) if letter == "."):
            parent = self._field(struct, name[:cut])
            if parent is not None and isinstance(parent.dataType, StructType):
                rest = self._path(parent.dataType, name[cut + 1 :])
                if rest is not None:
                    return [parent, *rest]
        return None

    def _field(self, struct: StructType, name: str) -> StructField | None:
        if id(struct) not in self._indexes:
            self._indexes[id(struct)] = _index(struct)
        candidates = self._indexes[id(struct)].get(name.lower(), [])
        found = [field for field in candidates if field.name == name] or candidates
        if len(found) > 1:
            raise DataError(
                f"{self._title} has {len(found)} columns called {name!r}. Keep only one."
            )
        return found[0] if found else None


def _index(struct: StructType) -> _Index:
    index: _Index = {}
    for field in struct.fields:
        for spelling in (field.name.lower(), f"`{field.name.lower()}`"):
            index.setdefault(spelling, []).append(field)
    return index


def _names(struct: StructType) -> list[str]:
    inner = [
        f"{field.name}.{name}"
        for field in struct
        if isinstance(field.dataType, StructType)
        for name in _names(field.dataType)
    ]
    return [*struct.names, *inner]
