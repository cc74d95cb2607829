"""What executors do with a table's raw rows: count them, survey them, and encode them.

Each pass works out every row's side again, from its values, so nothing is stored between them.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pyarrow as pa
import torch

from sparktrain.core.errors import DataError
from sparktrain.data.hashing import mixed
from sparktrain.data.scratch import BatchSpool
from sparktrain.data.shuffle import lists_of
from sparktrain.tabular.columns.cells import Cells, simple
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import EXPOSURE, PREFIX, TARGET, TableSchema
from sparktrain.tabular.columns.survey import Survey, fields, labelled
from sparktrain.tabular.holdout import (
    TEST,
    TRAINING,
    UNLABELLED,
    VALIDATION,
    Census,
    Hashes,
    Holdout,
    hashed,
    joined,
    ranked_draws,
    uniform,
)

WEIGHT = f"{PREFIX}weight"
GROUP = f"{PREFIX}group"
VALIDATES = f"{PREFIX}validates"

_NUMBERS_AT_ONCE = 2**24

Batches = Iterable[pa.RecordBatch]


@dataclass(frozen=True)
class Sides:
    """Gives each raw row its side. The fields from `rows` on are settled by a `Census`.

    Attributes:
        group: The column of a ranking's groups.
        weight_format: The format and the unit of weights in text.
        is_refit: Whether the validation rows train too.
        as_read: If given, rows are told apart by the values that it reads, and not by their cells.
        time: Reads the column `holdout.time`, as its only scalar.
        rows: All labelled rows.
        constants: Columns that tell no rows apart. One may be the time of the query.
        cuts: The last time or group that trains, and the last that validates.
        is_ranked: Whether a partition has all copies of its rows, and is split as a whole.
        memory: As `ReadPlan.memory`.
    """

    request: Request
    holdout: Holdout
    weight: str | None = None
    group: str | None = None
    weight_format: tuple[str, str | None] = ("", "")
    is_refit: bool = False
    as_read: Encoder | None = None
    time: Encoder | None = None
    rows: int = 0
    constants: Collection[str] = ()
    cuts: tuple[float, float] | None = None
    is_ranked: bool = False
    memory: int | None = None

    @property
    def columns(self) -> list[str]:
        """All that the passes read."""
        request, holdout = self.request, self.holdout
        others = [request.exposure, self.weight, self.group]
        others += [holdout.flag, holdout.time, holdout.group]
        return list(dict.fromkeys([*request.names, *request.labels, *filter(None, others)]))

    def census(self, batches: Batches) -> Census:
        census = Census()
        for rows in map(self._labelled, batches):
            if len(rows):
                by_column = {}
                for name, hashes in self.column_hashes(rows):
                    census.add_column(name, int(hashes.min()), int(hashes.max()))
                    by_column[name] = hashes
                keys = self.hashes(rows, by_column.values(), weighted=False).rows
                census.add(keys, self._places(rows))
        return census

    def after(self, census: Census) -> Self:
        holdout = self.holdout
        known = replace(self, rows=census.rows, constants=census.constants)
        if key := holdout.time or holdout.group:
            cuts = census.cuts(key, holdout.validation_share(census.rows), holdout.test)
            return replace(known, cuts=cuts)
        return replace(known, is_ranked=census.needs_ranking)

    def of(self, batches: Batches) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Each batch, with its rows' sides."""
        one_by_one = ((rows, labelled(rows, self.request), None) for rows in batches)
        for rows, is_labelled, draws in self._ranked(batches) if self.is_ranked else one_by_one:
            sides = np.full(len(rows), UNLABELLED, np.int8)
            if is_labelled.any():
                sides[is_labelled] = self._sides(_where(rows, is_labelled), draws)
            if self.is_refit:
                sides[sides == VALIDATION] = TRAINING
            yield rows, sides

    def _sides(self, rows: pa.RecordBatch, draws: np.ndarray | None) -> np.ndarray | int:
        holdout = self.holdout
        if holdout.flag:
            flags = _filled(rows, holdout.flag, "true or false").to_numpy(zero_copy_only=False)
            return np.where(flags, VALIDATION, TRAINING)
        if not holdout.is_drawn:
            return TRAINING
        if self.cuts:
            return np.searchsorted(self.cuts, self._places(rows))
        draws = uniform(self.hashes(rows, weighted=False).rows) if draws is None else draws
        validates = draws < holdout.test + holdout.validation_share(self.rows)
        return np.where(draws < holdout.test, TEST, np.where(validates, VALIDATION, TRAINING))

    def _ranked(
        self, batches: Batches
    ) -> Iterator[tuple[pa.RecordBatch, np.ndarray, np.ndarray | None]]:
        spool = None
        flags = []
        found = []
        for rows in batches:
            spool = spool or BatchSpool(rows.schema, self.memory)
            spool.append(rows)
            flags.append(labelled(rows, self.request))
            found += [self.hashes(_where(rows, flags[-1]))] if flags[-1].any() else []
        if spool is None:
            return
        draws = np.empty(0)
        if found:
            seed = self.holdout.seed
            shares = (self.holdout.validation_share(self.rows), self.holdout.test)
            least = min(*filter(None, shares), 1 - sum(shares))
            hashes = Hashes(*map(np.concatenate, zip(*found, strict=True)))
            draws = ranked_draws(hashes, self.request.has_classes, least * self.rows, seed)
        ends = np.cumsum([is_labelled.sum() for is_labelled in flags])
        yield from zip(spool.finish(), flags, np.split(draws, ends[:-1]), strict=True)

    def _labelled(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        return _where(rows, labelled(rows, self.request))

    def column_hashes(self, rows: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
        if self.as_read:
            arguments = self.as_read.encode_arrow(rows)
            return ((name, hashed(values)) for name, values in arguments.items())
        names = sorted(set(self.request.names) - set(self.constants), key=lambda n: (n.lower(), n))
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        return ((name, self._hashed_fields(name, columns[name])) for name in names)

    def _hashed_fields(self, name: str, column: pa.Array) -> np.ndarray:
        hashes = list(map(hashed, fields(self.request, name, column).values()))
        return hashes[0] if len(hashes) == 1 else joined(hashes, len(column), 0)

    def hashes(
        self,
        rows: pa.RecordBatch,
        features: Iterable[np.ndarray] | None = None,
        weighted: bool = True,
    ) -> Hashes:
        """`features` are those of `column_hashes`, if at hand. Copies may differ in weight."""
        count, seed = len(rows), self.holdout.seed
        if features is None:
            features = (hashes for _, hashes in self.column_hashes(rows))
        labels = [rows.column(name) for name in self.request.labels]
        if self.as_read:
            labels = list(map(pa.array, self.as_read.targets(rows).reshape(count, -1).T))
        inputs = joined(features, count, seed)
        answers = joined(map(hashed, labels), count, seed)
        others = [self.weights(rows)] if self.weight and weighted else []
        others += [self._places(rows)] if self.holdout.time or self.holdout.group else []
        rest = [hashed(pa.array(values)) for values in others]
        return Hashes(inputs, answers, joined([inputs, answers, *rest], count, seed))

    def _places(self, rows: pa.RecordBatch) -> np.ndarray:
        if self.holdout.group:
            groups = hashed(rows.column(self.holdout.group), is_id=True)
            return uniform(joined([groups], len(rows), self.holdout.seed))
        if self.time is None:
            return np.zeros(len(rows))
        times = np.asarray(self.time.encode(rows)["numbers"])[:, 0]
        if np.isnan(times).any():
            raise DataError(
                f"column {self.holdout.time!r} is empty in a row, which so has no place in time. "
                "Fill it."
            )
        return times

    def weights(self, rows: pa.RecordBatch) -> np.ndarray:
        assert self.weight is not None
        weights = Cells(self.weight).numbers(simple(rows.column(self.weight)), *self.weight_format)
        if not (weights >= 0).all():
            raise DataError(
                f"the weight {self.weight!r} is missing or negative in a row. Give each row 0 or "
                "more."
            )
        return weights


def _where(rows: pa.RecordBatch, chosen: np.ndarray) -> pa.RecordBatch:
    return rows if chosen.all() else rows.filter(pa.array(chosen))


def _filled(rows: pa.RecordBatch, name: str, wanted: str) -> pa.Array:
    if rows.column(name).null_count:
        raise DataError(f"column {name!r} is null in a row. Give each row {wanted}.")
    return rows.column(name)


@dataclass
class Findings:
    """Of the survey's pass.

    Attributes:
        counts: The rows of each side.
        checksums: By column, of its cells with their labels and sides, in any order.
    """

    survey: Survey
    counts: np.ndarray = field(default_factory=lambda: np.zeros(UNLABELLED + 1, np.int64))
    checksums: Counter[str] = field(default_factory=Counter)

    def merge(self, other: Self) -> Self:
        self.survey = self.survey.merge(other.survey)
        self.counts += other.counts
        self.checksums.update(other.checksums)
        return self

    def checksum_without(self, unused: Collection[str]) -> int:
        return sum(value for name, value in self.checksums.items() if name not in unused) % 2**64


def surveyed(sides: Sides, batches: Batches) -> Findings:
    found = Findings(Survey(sides.request))
    for given, of_rows in sides.of(batches):
        found.counts += np.bincount(of_rows, minlength=len(found.counts))
        rows = _where(given, of_rows != UNLABELLED)
        if not len(rows):
            continue
        of_rows = of_rows[of_rows != UNLABELLED]
        if sides.group:
            _filled(rows, sides.group, "its group")
        features = dict(sides.column_hashes(rows))
        hashes = sides.hashes(rows, features.values())
        weights = sides.weights(rows) if sides.weight else None
        found.survey.add(rows, hashes.rows, of_rows == TRAINING, weights)
        others = hashes.answers + of_rows.astype(np.uint64)
        others += np.uint64(0) if weights is None else hashed(pa.array(weights))
        found.checksums.update({n: int(mixed(h + others).sum()) for n, h in features.items()})
    return found


def columns_of(schema: TableSchema, weighted: bool, grouped: bool) -> pa.Schema:
    """Those of `examples`."""
    elements: dict[object, pa.DataType] = {torch.float64: pa.float64(), torch.float32: pa.float32()}
    inputs = schema.inputs(PREFIX).values()
    types = {i.columns[0]: pa.list_(elements.get(i.dtype, pa.int32())) for i in inputs}
    types[TARGET] = pa.int64() if schema.label.classes else pa.float64()
    if len(schema.labels) > 1:
        types[TARGET] = pa.list_(pa.float64())
    types |= {EXPOSURE: pa.float64()} if schema.exposure else {}
    types |= {WEIGHT: pa.float64()} if weighted else {}
    types |= {GROUP: pa.int64()} if grouped else {}
    return pa.schema(types | {VALIDATES: pa.bool_()})


def in_slices(rows: pa.RecordBatch, schema: TableSchema) -> Iterator[pa.RecordBatch]:
    """Small enough to encode, as a sparse vector takes far more room then."""
    step = _NUMBERS_AT_ONCE // sum(len(feature.spreads) or 1 for feature in schema.features)
    return (rows.slice(start, step) for start in range(0, len(rows), step))


def _with_targets(
    sides: Sides, encoder: Encoder, wanted: Sequence[int], batches: Batches
) -> Iterator[tuple[pa.RecordBatch, np.ndarray, np.ndarray]]:
    """Rows of the wanted sides, their targets, and whether they validate."""
    for given, of_rows in sides.of(batches):
        chosen = np.isin(of_rows, wanted)
        validates = of_rows[chosen] == VALIDATION
        for rows in in_slices(_where(given, chosen), encoder.schema):
            own, validates = np.split(validates, [len(rows)])
            targets = encoder.targets(rows, sides.request.labels)
            # Only the schema knows whether "NA" is a class, and which number a text spells.
            kept = targets >= 0 if targets.ndim == 1 else ~np.isnan(targets).any(axis=1)
            if kept.any():
                yield _where(rows, kept), targets[kept], own[kept]


def _exposures(encoder: Encoder, rows: pa.RecordBatch, name: str | None) -> np.ndarray:
    exposures = encoder.exposures(rows, name)
    if not (exposures > 0).all():
        raise DataError(
            f"the exposure {name!r} is missing, 0 or negative in a row, whose label so gives no "
            "rate. Correct or drop such rows."
        )
    return exposures


def examples(
    sides: Sides, encoder: Encoder, columns: pa.Schema, wanted: Sequence[int], batches: Batches
) -> Iterator[pa.RecordBatch]:
    """The rows of the `wanted` sides, as the network and its loss take them."""
    for rows, targets, validates in _with_targets(sides, encoder, wanted, batches):
        arrays = encoder.encode_arrow(rows, PREFIX)
        arrays[TARGET] = pa.array(targets.ravel())
        if targets.size > len(rows):
            arrays[TARGET] = lists_of(arrays[TARGET], len(rows))
        arrays[VALIDATES] = pa.array(validates)
        if EXPOSURE in columns.names:
            arrays[EXPOSURE] = pa.array(_exposures(encoder, rows, sides.request.exposure))
        if sides.weight:
            arrays[WEIGHT] = pa.array(sides.weights(rows))
        if sides.group:
            arrays[GROUP] = pa.array(hashed(rows.column(sides.group), is_id=True).view(np.int64))
        yield pa.record_batch([arrays[f.name].cast(f.type) for f in columns], schema=columns)
