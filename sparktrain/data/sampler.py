"""The order in which a worker uses its rows, and the loader that follows it.

A shard is stored in random order. Each epoch permutes its blocks, then shuffles the rows within
each window of about 64 blocks. So reads are long and sequential, a round touches few blocks, and
the order follows from (seed, epoch, rank) alone. So it does with a sampler, from its keys too.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch

from sparktrain.core.samplers import BalancedSampler, LengthSampler, Sampler
from sparktrain.core.seeding import seed_of
from sparktrain.data.balancing import ClassIndex, class_rates
from sparktrain.data.batch import Batch
from sparktrain.data.batching import WINDOW_ROWS, Batching, Window
from sparktrain.data.columns import spans
from sparktrain.data.hashing import mixed
from sparktrain.data.prefetch import Prefetcher, Work
from sparktrain.data.shard import Shard
from sparktrain.data.summary import ShardSummary

_BLOCKS_PER_WINDOW = 64
_SMALLEST_WINDOW = 4096
_LARGEST_WINDOW = 2**17
# Tells the seeds of `collate` from those of the model.
_COLLATE = 1


def generator(*keys: int) -> np.random.Generator:
    return np.random.default_rng([key % 2**64 for key in keys])


@dataclass(frozen=True)
class SamplerConfig:
    """How every worker cuts its shard into windows, steps and batches.

    `batch_size` counts the rows of a whole step, which `accumulate` batches share.

    Attributes:
        windows: Each rank's, where a sampler cuts the batches.
        class_rates: Those of `balancing.class_rates`, where a sampler balances classes.
    """

    batch_size: int
    window_rows: int
    shuffle: bool
    seed: int
    avoid_single_row: bool  # BatchNorm cannot train on a batch of one row.
    accumulate: int = 1
    drop_last: bool = False
    windows: Sequence[Sequence[Window]] = ()
    class_rates: Mapping[int, float] | None = None

    @staticmethod
    def window_for(round_rows: int) -> int:
        """Whole rounds, so that a round needs no other window's rows."""
        return min(round_rows * math.ceil(_SMALLEST_WINDOW / round_rows), _LARGEST_WINDOW)

    @property
    def block_rows(self) -> int:
        return self.window_rows // _BLOCKS_PER_WINDOW

    def steps_of(self, rank: int, rows: int) -> int:
        if self.windows:
            return math.ceil(sum(window.batches for window in self.windows[rank]) / self.accumulate)
        return self.steps(rows)

    def blocks_of(
        self, sizes: Sequence[int], epoch: int, steps: range, block_rows: int
    ) -> list[np.ndarray]:
        """The stored blocks that workers with so many rows need for these steps."""
        if self.class_rates:  # A rare class may lie anywhere.
            return [np.arange(math.ceil(max(sizes) / block_rows))]
        if self.windows:
            orders = (BatchOrder(self, epoch, rank) for rank in range(len(sizes)))
            return [order.blocks_of(steps, block_rows) for order in orders]
        return [EpochOrder(self, rows, epoch, 0).blocks_of(steps, block_rows) for rows in {*sizes}]

    def steps(self, rows: int) -> int:
        """Of batches that have `batch_size` rows."""
        full, rest = divmod(rows, self.batch_size)
        joins = rest == 1 and full > 0 and self.avoid_single_row
        return full + (rest > 0 and not joins and not self.drop_last)

    def bounds(self, rows: int, step: int) -> tuple[int, int]:
        """A step's start and stop in the epoch's order."""
        is_last = step == self.steps(rows) - 1 and not self.drop_last
        return step * self.batch_size, rows if is_last else (step + 1) * self.batch_size

    def split(self, rows: np.ndarray) -> list[np.ndarray]:
        """A step's rows, as those of its batches."""
        if self.accumulate == 1:
            return [rows]
        size = self.batch_size // self.accumulate
        return np.split(rows, range(size, len(rows) - self.avoid_single_row, size))


def for_shards(
    config: SamplerConfig, sampler: Sampler | None, shards: Sequence[ShardSummary]
) -> SamplerConfig:
    """With what the user's sampler must know of the loaded rows."""
    if sampler is None:
        return config
    if isinstance(sampler, BalancedSampler):
        rates = class_rates([shard.classes for shard in shards], sampler.column)
        return replace(config, class_rates=rates)
    # Lengths are drawn anew in each epoch, however the rows were dealt to the workers.
    shuffle = config.shuffle or isinstance(sampler, LengthSampler)
    return replace(config, windows=[shard.windows for shard in shards], shuffle=shuffle)


class EpochOrder:
    """One epoch's permutation of one shard, worked out a window at a time."""

    def __init__(self, sampler: SamplerConfig, rows: int, epoch: int, rank: int) -> None:
        self._sampler = sampler
        self._rows = rows
        self.epoch = epoch
        self._rank = rank
        blocks = np.arange(math.ceil(rows / sampler.block_rows))
        if sampler.shuffle:
            # Not seeded by rank: one short filter then finds a round's blocks for all of them.
            blocks = generator(sampler.seed, epoch).random(len(blocks)).argsort()
        self._starts = blocks * sampler.block_rows
        self._ends = np.cumsum(np.minimum(sampler.block_rows, rows - self._starts))
        self._cached: tuple[int, np.ndarray] = (-1, blocks[:0])

    def rows_of(self, step: int) -> np.ndarray:
        start, stop = self._sampler.bounds(self._rows, step)
        size = self._sampler.window_rows
        pieces = [
            self._window(window)[max(0, start - window * size) : stop - window * size]
            for window in range(start // size, (stop - 1) // size + 1)
        ]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def blocks_of(self, steps: range, block_rows: int) -> np.ndarray:
        """The indices of the stored blocks, of any size, that hold these steps' windows."""
        sampler = self._sampler
        last_step = min(steps.stop, sampler.steps(self._rows)) - 1
        if last_step < steps.start:
            return self._starts[:0]
        last_window = (sampler.bounds(self._rows, last_step)[1] - 1) // sampler.window_rows
        windows = range(self.window_of(steps.start), last_window + 1)
        starts, lengths = np.concatenate([self.ranges(window) for window in windows], axis=1)
        first = starts // block_rows
        return np.unique(spans(first, (starts + lengths - 1) // block_rows + 1 - first))

    def window_of(self, step: int) -> int:
        return step * self._sampler.batch_size // self._sampler.window_rows

    def ranges(self, window: int) -> tuple[np.ndarray, np.ndarray]:
        """The first row and the length of each stored run of a window's rows."""
        size = self._sampler.window_rows
        low = min(window * size, self._rows)
        high = min((window + 1) * size, self._rows)
        first = np.searchsorted(self._ends, low, side="right")
        last = np.searchsorted(self._ends, high, side="left") + 1
        ends = self._ends[first:last]
        starts = self._starts[first:last]
        begins = ends - np.minimum(self._sampler.block_rows, self._rows - starts)
        skipped = np.maximum(low - begins, 0)
        return starts + skipped, np.minimum(ends, high) - begins - skipped

    def _window(self, window: int) -> np.ndarray:
        if self._cached[0] != window:
            self._cached = (window, self._drawn(window))
        return self._cached[1]

    def _drawn(self, window: int) -> np.ndarray:
        rows = spans(*self.ranges(window))
        if self._sampler.shuffle:
            generator(self._sampler.seed, self.epoch, self._rank + 1, window).shuffle(rows)
        return rows


class BalancedOrder(EpochOrder):
    """One epoch's draws from one shard, a window's worth at a time."""

    def __init__(
        self, sampler: SamplerConfig, rows: int, epoch: int, rank: int, index: ClassIndex
    ) -> None:
        # Large windows, and the same on every engine, whatever the length of its rounds.
        super().__init__(replace(sampler, window_rows=WINDOW_ROWS), rows, epoch, rank)
        self._index = index

    def _drawn(self, window: int) -> np.ndarray:
        start = window * WINDOW_ROWS
        random = generator(self._sampler.seed, self.epoch, self._rank + 1, window)
        count = min(WINDOW_ROWS, self._rows - start)
        return self._index.draw(self.epoch * self._rows + start, count, random)


class BatchOrder:
    """One epoch's batches of whole groups or of like length, drawn a window at a time."""

    def __init__(self, sampler: SamplerConfig, epoch: int, rank: int) -> None:
        self._sampler = sampler
        self.epoch = epoch
        self._rank = rank
        self._windows = windows = sampler.windows[rank]
        if sampler.shuffle:
            order = generator(sampler.seed, epoch).random(len(windows)).argsort()
            self._windows = [windows[index] for index in order]
        self._ends = np.cumsum([window.batches for window in self._windows], dtype=np.int64)
        self._cached: tuple[int, list[np.ndarray]] = (-1, [])

    def batches_of(
        self, step: int, batching: Batching, keys_of: Callable[[Window], np.ndarray]
    ) -> list[np.ndarray]:
        found = []
        for index in self._indices(range(step, step + 1)):
            place = int(self._ends.searchsorted(index, side="right"))
            if self._cached[0] != place:
                self._cached = (place, self._drawn(place, batching, keys_of(self._windows[place])))
            found.append(self._windows[place].start + self._cached[1][index - self._ends[place]])
        return found

    def blocks_of(self, steps: range, block_rows: int) -> np.ndarray:
        places = np.unique(self._ends.searchsorted(self._indices(steps), side="right"))
        windows = [self._windows[place] for place in places]
        blocks = [np.arange(w.start // block_rows, (w.stop - 1) // block_rows + 1) for w in windows]
        return np.concatenate([self._ends[:0], *blocks])

    def _indices(self, steps: range) -> range:
        """Of these steps' batches, among the epoch's."""
        each = self._sampler.accumulate
        return range(steps.start * each, min(steps.stop * each, self._ends.max(initial=0)))

    def _drawn(self, place: int, batching: Batching, keys: np.ndarray) -> list[np.ndarray]:
        if not self._sampler.shuffle:
            return batching.batches(keys)
        seed = self._sampler.seed
        batches = batching.batches(keys, generator(seed, self.epoch, self._rank + 1, place))
        # The same draw on every rank picks batches of like length, so no worker waits for another.
        indices = np.arange(self._ends[place] - len(batches), self._ends[place], dtype=np.uint64)
        draws = mixed(indices + np.uint64(seed_of(seed, self.epoch)))
        return [batches[index] for index in draws.argsort().argsort()]


class Blocks(NamedTuple):
    """Some of a shard's blocks, by index, and the rows that each has."""

    indices: np.ndarray
    rows: int


class ShardLoader:
    """A worker's training batches, in each epoch's order.

    `rows` is the size of the whole shard. If only some of its blocks are at hand, `held_blocks`
    lists them in the order in which `shard` stores them.
    """

    def __init__(
        self,
        shard: Shard,
        sampler: SamplerConfig,
        rank: int,
        rows: int,
        held_blocks: Blocks | None = None,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        self.prefetcher = prefetcher or Prefetcher(0, torch.device("cpu"))
        self._shard = shard
        self._sampler = sampler
        self._rank = rank
        self._rows = rows
        self._held_blocks = held_blocks
        self._order: EpochOrder | BatchOrder | None = None
        self._window = -1

    def batches(self, epoch: int, steps: range) -> Iterator[list[Batch]]:
        """Those of each step."""
        if self._order is None or self._order.epoch != epoch:
            self._order = self._order_of(epoch)
            self._window = -1
        last = self._sampler.steps_of(self._rank, self._rows)
        steps = range(steps.start, min(steps.stop, last))
        # Never into the next epoch, for which a listener may yet change what `collate` does.
        horizon = last if self._held_blocks is None else steps.stop
        return self.prefetcher.batches(partial(self._work, self._order), steps, horizon)

    def _order_of(self, epoch: int) -> EpochOrder | BatchOrder:
        if self._sampler.windows:
            return BatchOrder(self._sampler, epoch, self._rank)
        if self._sampler.class_rates and self._rows:
            return BalancedOrder(self._sampler, self._rows, epoch, self._rank, self._class_index)
        return EpochOrder(self._sampler, self._rows, epoch, self._rank)

    @cached_property
    def _class_index(self) -> ClassIndex:
        shard = self._shard
        assert self._sampler.class_rates is not None
        return ClassIndex(shard.keys, self._sampler.class_rates, shard.plan.memory, shard.release)

    def _held(self, rows: np.ndarray) -> np.ndarray:
        """Where `shard` has these rows."""
        if (held := self._held_blocks) is None:
            return rows
        blocks, within = np.divmod(rows, held.rows)
        return held.indices.searchsorted(blocks) * held.rows + within

    def _keys_of(self, window: Window) -> np.ndarray:
        return self._shard.keys[self._held(np.arange(window.start, window.stop))]

    def _work(self, order: EpochOrder | BatchOrder, step: int) -> Work:
        if isinstance(order, BatchOrder):
            assert self._shard.plan.batching is not None
            parts = order.batches_of(step, self._shard.plan.batching, self._keys_of)
        else:
            parts = self._sampler.split(order.rows_of(step))
        if isinstance(order, BatchOrder | BalancedOrder):
            # Their windows may be too large to read ahead, or to keep mapped.
            self._shard.count_read(sum(map(len, parts)))
        elif self._held_blocks is None and (window := order.window_of(step)) != self._window:
            self._window = window
            self._shard.release()
            if self._shard.is_large:
                self._shard.prefetch(*order.ranges(window + 1))
        seed = None
        if self._shard.plan.collate is not None:
            seed = seed_of(self._sampler.seed, order.epoch, step, self._rank, _COLLATE)
        return Work(partial(self._build, parts), seed)

    def _build(self, parts: list[np.ndarray]) -> list[Batch]:
        return [self._shard.batch(self._held(rows)) for rows in parts]
