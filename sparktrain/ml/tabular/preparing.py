"""From a raw table to the rows that train: its split, its schema and its encoding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

from pyspark.sql import DataFrame
from pyspark.sql.types import BooleanType

from sparktrain.core.cluster import Cluster
from sparktrain.core.errors import DataError
from sparktrain.core.log import log
from sparktrain.spark import limits
from sparktrain.spark.rows.columns import Columns
from sparktrain.spark.rows.raw import RawRows
from sparktrain.tabular import passes
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.schema import Role, TableSchema
from sparktrain.tabular.holdout import TEST, TRAINING, UNLABELLED, VALIDATION
from sparktrain.tabular.passes import GROUP, VALIDATES, WEIGHT, Findings, Sides

# One task ranks this many rows, or this many cells, in a few seconds.
_ROWS_A_GROUP = 2**21
_CELLS_A_GROUP = 2**26
_CENSUS_BYTES = 2**21
_SURVEY_BYTES_A_COLUMN = 2**19
_MOST_SURVEY_BYTES = 2**26


@dataclass(frozen=True)
class PreparedTable:
    """A table that is split and surveyed, on which any number of settings can train.

    Attributes:
        counts: The rows of each side: `TRAINING`, `VALIDATION`, `TEST` and `UNLABELLED`.
        checksum: Of the rows with their sides, in any order.
        seconds: What the split and the survey took.
    """

    schema: TableSchema
    roles: dict[str, Role]
    counts: Sequence[int]
    checksum: int
    sides: Sides
    raw: RawRows
    seconds: float = 0.0

    @property
    def rows(self) -> int:
        return self.counts[TRAINING]

    @property
    def validation_rows(self) -> int:
        return self.counts[VALIDATION]

    @property
    def validation(self) -> str | None:
        """With `frame`, the arguments of a trainer's `fit`."""
        return VALIDATES if self.validation_rows else None

    @property
    def weight(self) -> str | None:
        return WEIGHT if self.sides.weight else None

    @property
    def group(self) -> str | None:
        return GROUP if self.sides.group else None

    @cached_property
    def frame(self) -> DataFrame:
        """Lazy. The training and validation rows, which are encoded as they are loaded."""
        return examples(self.raw, self.sides, self.schema, (TRAINING, VALIDATION))

    @property
    def test_frame(self) -> DataFrame:
        return examples(self.raw, self.sides, self.schema, (TEST,))

    def with_sorted_classes(self) -> Self:
        label = self.schema.label
        classes, shares = zip(*sorted(zip(label.classes, label.shares, strict=True)), strict=True)
        label = replace(label, classes=list(classes), shares=list(shares))
        return replace(self, schema=replace(self.schema, labels=[label]))


def examples(raw: RawRows, sides: Sides, schema: TableSchema, wanted: Sequence[int]) -> DataFrame:
    columns = passes.columns_of(schema, bool(sides.weight), bool(sides.group))
    encoder = Encoder(schema, sides.request.lenient)
    return raw.mapped(partial(passes.examples, sides, encoder, columns, wanted), columns)


def prepare(frame: DataFrame, sides: Sides, cluster: Cluster) -> PreparedTable:
    """One pass over the table, and one before it if the split is drawn."""
    flag = sides.holdout.flag
    if flag and not isinstance(kind := Columns(frame).spark_type(flag), BooleanType):
        raise DataError(
            f"validationIndicatorCol {flag!r} is {kind.simpleString()}. Cast it to boolean."
        )
    raw = RawRows(frame, sides.columns, cluster)
    if sides.holdout.is_drawn:
        raw, sides = _with_census(frame, raw, sides)
    return surveyed(raw, sides)


def surveyed(raw: RawRows, sides: Sides) -> PreparedTable:
    found = survey(raw, sides)
    counts = found.counts.tolist()
    if not sides.is_refit:
        _check_sides(counts, sides)
    schema, roles = found.survey.finish()
    # Only all classes together show whether "NA" is one of them.
    counts[UNLABELLED] += found.survey.unlabelled_rows
    counts[TRAINING] = found.survey.rows
    counts[VALIDATION] = min(counts[VALIDATION], found.survey.validation_rows)
    if counts[UNLABELLED] and not sides.is_refit:
        log.warning("%s rows have no label, and are left out", f"{counts[UNLABELLED]:,}")
    checksum = found.checksum_without(set(sides.request.names) - set(schema.columns))
    return PreparedTable(schema, roles, counts, checksum, sides, raw)


def survey(raw: RawRows, sides: Sides) -> Findings:
    size = min(_SURVEY_BYTES_A_COLUMN * len(sides.columns), _MOST_SURVEY_BYTES)
    return raw.fold(partial(passes.surveyed, sides), "survey the columns", size)


def _with_census(frame: DataFrame, raw: RawRows, sides: Sides) -> tuple[RawRows, Sides]:
    census = raw.fold(sides.census, "count the rows", _CENSUS_BYTES)
    if not census.rows:
        raise no_label(sides)
    sides = replace(sides.after(census), memory=limits.row_memory(frame.sparkSession))
    if not sides.is_ranked:
        return raw, sides
    rows_a_group = min(_ROWS_A_GROUP, _CELLS_A_GROUP / len(sides.columns))
    columns = Columns(frame)
    # Spark cannot hash maps and variants, and copies may differ in a field that is left out.
    keys = [
        name
        for name in sides.request.names
        if name not in sides.constants
        and not sides.request.leaves_out_part_of(name)
        and not any(word in columns.spark_type(name).simpleString() for word in ("map<", "variant"))
    ]
    return raw.grouped(math.ceil(census.rows / rows_a_group), keys), sides


def no_label(sides: Sides) -> DataError:
    return DataError(
        f"no row has a label in {' and '.join(map(repr, sides.request.labels))}. Check the filters "
        "that made the DataFrame."
    )


def _check_sides(counts: Sequence[int], sides: Sides) -> None:
    holdout = sides.holdout
    if not any(counts[:UNLABELLED]):
        raise no_label(sides)
    needed = [TRAINING, *[VALIDATION] * (holdout.validation != 0), *[TEST] * (holdout.test > 0)]
    if all(counts[side] for side in needed):
        return
    remedy = "Give more rows, or hold out another fraction."
    if holdout.flag:
        remedy = f"{holdout.flag!r} must be true in some rows, and false in others."
    tests = f", {counts[TEST]:,} for the test" if holdout.test else ""
    raise DataError(
        f"{counts[TRAINING]:,} rows are for training{tests} and {counts[VALIDATION]:,} for "
        f"validation. {remedy}"
    )
