"""Translating the expressions of a scan's plan into those that workers can compute."""

import pyarrow as pa
from pyspark.sql import types as T

from sparktrain.data import expressions
from sparktrain.data.expressions import Constant, Expression, Stored
from sparktrain.data.parquet import Unreadable, plain_type
from sparktrain.spark import private_apis
from sparktrain.spark.private_apis import FileScan, PlanExpression

# Each takes some ten calls to the JVM.
_MOST_NODES = 5000
_MOST_DEPTH = 100
_TEXT_MATCHES = ("StartsWith", "EndsWith", "Contains")


class Translator:
    """Raises `Unreadable` for what is not on the list of `expressions`, or is too long."""

    def __init__(self, scan: FileScan, zone: str) -> None:
        self._scan = scan
        self._zone = zone
        self._nodes = 0

    def column(self, position: int) -> Expression:
        found = self._scan.column(position)
        if isinstance(found, PlanExpression):
            return self._translate(found, 0)
        return Stored(found.name, self._kind(found.dataType))

    def condition(self) -> Expression | None:
        node = self._scan.condition
        return None if node is None else self._translate(node, 0)

    def _kind(self, spark_type: T.DataType) -> pa.DataType:
        """As Spark would send it, but for what `plain_type` drops."""
        if isinstance(spark_type, T.TimestampType):
            return pa.timestamp("us", self._zone)
        if isinstance(spark_type, T.DateType | T.TimestampNTZType):
            return private_apis.arrow_type(spark_type)
        try:
            kind = plain_type(private_apis.arrow_type(spark_type))
        except TypeError:
            kind = None
        if kind is None:
            raise Unreadable(f"the query reads a value of type {spark_type.simpleString()}")
        return kind

    def _translate(self, node: PlanExpression, depth: int) -> Expression:
        self._count(1)
        if depth > _MOST_DEPTH:
            raise Unreadable("the query's expressions are nested too deeply to inspect")
        name = node.name
        if name == "Alias":
            return self._translate(node.children()[0], depth)
        if name == "AttributeReference":
            field = node.field()
            return Stored(field.name, self._operand_kind(field.dataType, depth))
        if name == "Literal":
            kind = self._operand_kind(node.data_type(), depth)
            return _constant(node.value(kind), kind)
        if not expressions.is_known(name):
            raise Unreadable(f"only Spark computes {name}")
        arguments = tuple(self._translate(child, depth + 1) for child in node.children())
        found = self._call(node, name, arguments)
        if found is None:
            kinds = " and ".join(dict.fromkeys(str(argument.kind) for argument in arguments))
            raise Unreadable(f"only Spark computes this {name} of {kinds}")
        return found

    def _operand_kind(self, spark_type: T.DataType, depth: int) -> pa.DataType:
        if depth and isinstance(spark_type, T.StringType) and spark_type != T.StringType():
            raise Unreadable(f"only Spark computes with {spark_type.simpleString()}")
        return self._kind(spark_type)

    def _call(
        self, node: PlanExpression, name: str, arguments: tuple[Expression, ...]
    ) -> Expression | None:
        first, *others = arguments
        if name == "Cast":
            return expressions.call(name, arguments, self._kind(node.data_type()))
        if name == "AtLeastNNonNulls":
            return expressions.call(name, arguments, node.least())
        if name == "InSet":
            self._count(node.member_count())
            others = [_constant(member, first.kind) for member in node.members(first.kind)]
        if name not in ("In", "InSet", *_TEXT_MATCHES):
            return expressions.call(name, arguments)
        values = tuple(other.value for other in others if isinstance(other, Constant))
        if not others or len(values) < len(others) or (name in _TEXT_MATCHES and None in values):
            return None
        return expressions.call(name, (first,), values[0] if name in _TEXT_MATCHES else values)

    def _count(self, nodes: int) -> None:
        self._nodes += nodes
        if self._nodes > _MOST_NODES:
            raise Unreadable(f"the query's expressions have more than {_MOST_NODES:,} parts")


def _constant(value: object, kind: pa.DataType) -> Constant:
    if pa.types.is_nested(kind):
        raise Unreadable(f"the query has a constant of type {kind}")
    # Spark rounds it to compare it with a file's milliseconds, and so may skip rows that pass.
    if pa.types.is_timestamp(kind) and isinstance(value, int) and value % 1000:
        raise Unreadable("the query has a timestamp with a fraction of a millisecond")
    return Constant(value, kind)
