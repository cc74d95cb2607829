"""Loading a worker's rows: decoding them, splitting off validation rows, and taking checksums.

Every engine loads through `Splitter`, so all agree on each row's side and checksum.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from sparktrain.core import watchdog
from sparktrain.data.balancing import class_counts
from sparktrain.data.batching import Window
from sparktrain.data.decode import Arrays, pack_matrix, storage_type
from sparktrain.data.schema import ReadPlan
from sparktrain.data.shard import Decoded, Decoder, Shard, ShardWriter, row_count, rows_of
from sparktrain.data.shuffle import lists_of
from sparktrain.data.split import DRAWS, is_held_out
from sparktrain.data.summary import ShardSummary, hashes_of

# Some rows, with the share of them to hold out: False, True, or a fraction.
Piece = tuple[float, Arrays]


class Shards(NamedTuple):
    """The rows of one rank."""

    training: Shard
    validation: Shard
    summary: ShardSummary

    def with_plan(self, plan: ReadPlan) -> "Shards":
        """For a later fit, whose plan has the same fields but may batch them another way."""
        training, validation = (replace(s, plan=plan) for s in (self.training, self.validation))
        return Shards(training, validation, self.summary)


class Side(NamedTuple):
    """A piece's training rows or its validation rows. `chosen` indexes them; None means all."""

    is_validation: bool
    rows: int
    decoded: Decoded
    chosen: np.ndarray | None


class Splitter:
    """Decodes a rank's pieces and parts them into sides, which it enters in `summary`."""

    def __init__(self, plan: ReadPlan) -> None:
        self.summary = ShardSummary()
        self._seed = plan.split_seed
        self._plan = plan
        self._keys = ShardWriter(plan)  # Of the training rows, if there is a sampler.
        self._decoder = Decoder(plan, self.summary.shapes)

    def sides(self, share: float, arrays: Arrays) -> Iterator[Side]:
        """None is empty."""
        if not (rows := row_count(arrays)):
            return
        decoded = self._decoder.decode(arrays)
        hashes = hashes_of(rows, decoded)
        if share == 1 and DRAWS in arrays:
            self.summary.validation.add_draw(float(arrays[DRAWS].to_numpy().max()))
        if share in (0, 1):
            yield self._entered(Side(bool(share), rows, decoded, None), hashes)
            return
        held_out = is_held_out(hashes[-1], share, self._seed)
        for is_validation in (False, True):
            if len(chosen := np.flatnonzero(held_out == is_validation)):
                side = Side(is_validation, len(chosen), rows_of(decoded, chosen), chosen)
                yield self._entered(side, hashes.take(chosen, axis=1))

    def finish(self) -> ShardSummary:
        """`summary`, with what the driver must know to plan a sampler's epochs."""
        plan = self._plan
        shard = self._keys.finish()
        if plan.batching is not None:
            for start, stop in plan.batching.windows(shard.keys):
                batches = plan.batching.batches(shard.keys[start:stop])
                self.summary.windows.append(Window(start, stop, len(batches)))
                shard.release()
                watchdog.tick()
        elif plan.sampler is not None:
            self.summary.classes = class_counts(shard.keys, plan.sampler.column, shard.release)
        return self.summary

    def _entered(self, side: Side, hashes: np.ndarray) -> Side:
        if not side.is_validation:
            self.summary.observe_order(hashes[-1])
            if self._plan.sampler is not None:
                self._keys.write(side.rows, side.decoded[-1:])
        table = self.summary.validation if side.is_validation else self.summary.training
        table.observe(side.rows, side.decoded, hashes)
        return side


def narrowed(batch: pa.RecordBatch, plan: ReadPlan) -> pa.RecordBatch:
    """With the packs that become float32 decoded already, which halves what a shuffle moves.

    Decoding them again changes nothing. The batch begins with the plan's `packed_columns`.
    """
    columns = batch.columns
    for index, pack in enumerate(key for key in plan.packed_columns if isinstance(key, tuple)):
        field, *others = (field for field in plan.fields if pack in field.packs)
        is_wide = columns[index].type.value_type.bit_width > 32
        if is_wide and not others and storage_type(field.dtype) == np.float32:
            matrix = pack_matrix(pack, columns[index].flatten(), field)
            columns[index] = lists_of(pa.array(matrix.reshape(-1)), len(batch))
    return pa.record_batch(columns, names=batch.schema.names)


def load_shards(
    plan: ReadPlan, pieces: Iterable[Piece], check: Callable[[Shard], None] | None = None
) -> Shards:
    """`check` sees the first rows, so that a mistake shows early, and then both whole shards."""
    splitter = Splitter(plan)
    writers = [ShardWriter(plan), ShardWriter(plan)]
    sides = (side for piece in pieces for side in splitter.sides(*piece))
    for index, side in enumerate(sides):
        if check and not index:
            check(Shard.of(plan, side.rows, side.decoded))
        writers[side.is_validation].write(side.rows, side.decoded)
    training, validation = (writer.finish() for writer in writers)
    if check:
        check(training)
        check(validation)
    return Shards(training, validation, splitter.finish())
