"""Those of Spark's expressions that Arrow computes to the same bit, nulls and NaN included.

Where Spark's answer depends on its settings, as for an overflow or a division by zero, Arrow raises
`ArrowInvalid`. Every branch is computed for every row, so no error of Spark's can go unseen.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from sparktrain.data.schema import is_number

Values: TypeAlias = pa.Array | pa.Scalar


@dataclass(frozen=True)
class Stored:
    """A column of the files, or of their folders' names."""

    name: str
    kind: pa.DataType


@dataclass(frozen=True)
class Constant:
    """A date's `value` counts days, and a timestamp's microseconds."""

    value: object
    kind: pa.DataType


@dataclass(frozen=True)
class Call:
    """`name` is that of Spark's class. `options` follow the arguments, as plain values."""

    name: str
    arguments: tuple["Expression", ...]
    options: tuple[object, ...]
    kind: pa.DataType


Expression = Stored | Constant | Call


def call(name: str, arguments: tuple[Expression, ...], *options: object) -> Call | None:
    """None unless we can match Spark on arguments of these types."""
    kinds = [argument.kind for argument in arguments]
    if name not in _FUNCTIONS or not all(map(_FUNCTIONS[name][0], kinds)):
        return None
    if name == "Cast" and not _casts_alike(kinds[0], options[0]):
        return None
    try:
        nothing = _FUNCTIONS[name][1](*(pa.nulls(0, kind) for kind in kinds), *options)
    except pa.ArrowException:
        return None
    return Call(name, arguments, options, nothing.type)


def is_known(name: str) -> bool:
    return name in _FUNCTIONS


def evaluate(expression: Expression, columns: Mapping[str, pa.Array], rows: int) -> pa.Array:
    values = _values(expression, columns)
    return pa.repeat(values, rows) if isinstance(values, pa.Scalar) else values


def _values(expression: Expression, columns: Mapping[str, pa.Array]) -> Values:
    if isinstance(expression, Stored):
        return columns[expression.name]
    if isinstance(expression, Constant):
        return pa.scalar(expression.value, expression.kind)
    arguments = (_values(argument, columns) for argument in expression.arguments)
    return _FUNCTIONS[expression.name][1](*arguments, *expression.options)


def parts_of(expression: Expression) -> Iterator[Expression]:
    yield expression
    for argument in expression.arguments if isinstance(expression, Call) else ():
        yield from parts_of(argument)


def comparison_of(expression: Expression) -> tuple[Stored, str, Constant] | None:
    """If it compares a stored column with a constant, as in `column < constant`."""
    if isinstance(expression, Call) and expression.name in _MIRRORED:
        match expression.arguments:
            case Stored() as column, Constant() as constant:
                return column, expression.name, constant
            case Constant() as constant, Stored() as column:
                return column, _MIRRORED[expression.name], constant
    return None


def _equal(left: Values, right: Values) -> Values:
    """To Spark, NaN equals itself."""
    if not types.is_floating(left.type):
        return pc.equal(left, right)
    return pc.or_(pc.equal(left, right), pc.and_(pc.is_nan(left), pc.is_nan(right)))


def _less(left: Values, right: Values) -> Values:
    """To Spark, NaN is above all other numbers."""
    if not types.is_floating(left.type):
        return pc.less(left, right)
    return pc.or_(pc.less(left, right), pc.and_not(pc.is_nan(right), pc.is_nan(left)))


def _equal_or_both_null(left: Values, right: Values) -> Values:
    return pc.coalesce(_equal(left, right), pc.and_(pc.is_null(left), pc.is_null(right)))


def _is_true(condition: Values) -> Values:
    return pc.and_kleene(condition, pc.is_valid(condition))


def _is_nan(values: Values) -> Values:
    return _is_true(pc.is_nan(values))


def _is_in(values: Values, members: tuple[object, ...]) -> Values:
    found = pc.is_in(values, pa.array(members, values.type), skip_nulls=True)
    # A null among the members might equal any value.
    is_sure = found if None in members else pc.is_valid(values)
    return pc.if_else(is_sure, found, pa.scalar(None, pa.bool_()))


def _has_enough(*arguments: Values | int) -> Values:
    """What `dropna` asks: whether enough values are neither null nor NaN."""
    *columns, least = arguments
    missing = (pc.is_null(column, nan_is_null=True).cast(pa.int32()) for column in columns)
    return pc.less_equal(reduce(pc.add, missing), len(columns) - least)


def _first_true(*branches: Values) -> Values:
    """Each condition and its value, and then perhaps the value for all other rows."""
    found = branches[-1] if len(branches) % 2 else pa.scalar(None, branches[1].type)
    for condition, value in reversed(list(zip(branches[::2], branches[1::2], strict=False))):
        found = pc.if_else(_is_true(condition), value, found)
    return found


def _remainder(left: Values, right: Values) -> Values:
    return pc.subtract(left, pc.multiply(pc.divide_checked(left, right), right))


def _cast(values: Values, kind: pa.DataType) -> Values:
    is_cut = types.is_floating(values.type) and types.is_integer(kind)
    return pc.cast(pc.trunc(values) if is_cut else values, kind, safe=not types.is_floating(kind))


def _casts_alike(source: pa.DataType, target: pa.DataType) -> bool:
    """Text, time zones and the rounding of decimals have rules of Spark's own."""
    if types.is_decimal(target):
        # Arrow misses an overflow of its 128 bits.
        fits = types.is_decimal(source) and source.precision - source.scale + target.scale <= 38
        return fits or types.is_integer(source)
    return all(is_number(kind) or types.is_boolean(kind) for kind in (source, target))


def _is_flat(kind: pa.DataType) -> bool:
    return not types.is_nested(kind)


def _is_exact(kind: pa.DataType) -> bool:
    return _is_flat(kind) and not types.is_floating(kind)


def _is_any(kind: pa.DataType) -> bool:
    return True


_MIRRORED = {
    "EqualTo": "EqualTo",
    "EqualNullSafe": "EqualNullSafe",
    "LessThan": "GreaterThan",
    "GreaterThan": "LessThan",
    "LessThanOrEqual": "GreaterThanOrEqual",
    "GreaterThanOrEqual": "LessThanOrEqual",
}
# By Spark's name: which types the arguments may have, and the function.
_FUNCTIONS: dict[str, tuple[Callable[[pa.DataType], bool], Callable[..., Values]]] = {
    "And": (types.is_boolean, pc.and_kleene),
    "Or": (types.is_boolean, pc.or_kleene),
    "Not": (types.is_boolean, pc.invert),
    "IsNull": (_is_any, pc.is_null),
    "IsNotNull": (_is_any, pc.is_valid),
    "AtLeastNNonNulls": (_is_any, _has_enough),
    "IsNaN": (types.is_floating, _is_nan),
    "EqualTo": (_is_flat, _equal),
    "EqualNullSafe": (_is_flat, _equal_or_both_null),
    "LessThan": (_is_flat, _less),
    "GreaterThan": (_is_flat, lambda left, right: _less(right, left)),
    "LessThanOrEqual": (_is_flat, lambda left, right: pc.invert(_less(right, left))),
    "GreaterThanOrEqual": (_is_flat, lambda left, right: pc.invert(_less(left, right))),
    "In": (_is_exact, _is_in),
    "InSet": (_is_exact, _is_in),
    "StartsWith": (types.is_string, pc.starts_with),
    "EndsWith": (types.is_string, pc.ends_with),
    "Contains": (types.is_string, pc.match_substring),
    "If": (_is_flat, _first_true),
    "CaseWhen": (_is_flat, _first_true),
    "Coalesce": (_is_flat, pc.coalesce),
    "NaNvl": (types.is_floating, lambda left, right: pc.if_else(_is_nan(left), right, left)),
    "Cast": (_is_flat, _cast),
    "Add": (is_number, pc.add_checked),
    "Subtract": (is_number, pc.subtract_checked),
    "Multiply": (is_number, pc.multiply_checked),
    "Divide": (types.is_float64, pc.divide_checked),
    "Remainder": (types.is_integer, _remainder),
    "UnaryMinus": (is_number, pc.negate_checked),
    "Abs": (is_number, pc.abs_checked),
    "Sqrt": (types.is_float64, pc.sqrt),
    "Year": (types.is_date32, lambda days: pc.year(days).cast(pa.int32())),
    "Month": (types.is_date32, lambda days: pc.month(days).cast(pa.int32())),
    "DayOfMonth": (types.is_date32, lambda days: pc.day(days).cast(pa.int32())),
}
