"""Drawing each class equally often, over workers that hold the classes in unequal numbers."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from sparktrain.core.errors import DataError
from sparktrain.data.columns import SCAN_ELEMENTS, Dense, spans
from sparktrain.data.scratch import NumberSpool, mappings_of, release

MOST_CLASSES = 100_000
_MOST_ITERATIONS = 2000
# Of a class's share from an equal one: where the search ends, and what is refused.
_EXACT = 1e-3
_TOLERATED = 0.05


def class_counts(keys: np.ndarray, column: str, after_scan: Callable[[], None]) -> dict[int, int]:
    classes = np.empty(0, np.int64)
    counts: np.ndarray = np.empty(0)
    for start in range(0, len(keys), SCAN_ELEMENTS):
        found, rows = np.unique(keys[start : start + SCAN_ELEMENTS], return_counts=True)
        classes, index = np.unique(np.concatenate([classes, found]), return_inverse=True)
        counts = np.bincount(index, np.concatenate([counts, rows]))
        _check_classes(len(classes), column)
        after_scan()
    return dict(zip(classes.tolist(), counts.astype(np.int64).tolist(), strict=True))


def _check_classes(count: int, column: str) -> None:
    if count > MOST_CLASSES:
        raise DataError(
            f"column {column!r} has more than {MOST_CLASSES:,} values, which BalancedSampler does "
            "not take. Put them in bins, or weigh the rows with TrainingConfig(weight=)."
        )


def class_rates(counts: Sequence[Mapping[int, int]], column: str) -> dict[int, float]:
    """How likely a row of each class is to be drawn, against the other rows of its worker.

    `counts` has each worker's rows by class. A worker draws as many rows as it has, so those that
    hold a rare class make up for those that do not. This is iterative proportional fitting.
    """
    workers = np.repeat(np.arange(len(counts)), [len(found) for found in counts])
    keys = np.concatenate([np.fromiter(found, np.int64) for found in counts])
    rows = np.concatenate([np.fromiter(found.values(), np.float64) for found in counts])
    classes, index = np.unique(keys, return_inverse=True)
    _check_classes(len(classes), column)
    sizes = np.bincount(workers, rows)[workers]
    totals = np.bincount(index, rows)
    rates = 1 / totals
    for _ in range(_MOST_ITERATIONS):
        odds = rows * rates[index]
        draws = np.bincount(index, odds / np.bincount(workers, odds)[workers] * sizes)
        shares = draws / draws.mean()
        # Rates that drift apart without end have no solution to find.
        if np.abs(shares - 1).max() < _EXACT or rates.max() > 1e100 * rates.min():
            break
        rates = rates / shares
    if np.abs(shares - 1).max() > _TOLERATED:
        rare = shares.argmin()
        raise DataError(
            f"BalancedSampler cannot draw the values of column {column!r} equally often: one has "
            f"{totals[rare]:,.0f} training row(s), on only {np.count_nonzero(index == rare)} of "
            f"the {len(counts)} workers. Use fewer with Cluster(workers=), or merge or drop such "
            "rare values."
        )
    return dict(zip(classes.tolist(), rates.tolist(), strict=True))


class ClassIndex:
    """A shard's rows by class. It lies in a scratch file, as sorted runs of the shard's pieces.

    Each class is read round and round in its stored order, which is random. So the rows of a class
    take equal turns, and reads move through the shard steadily.
    """

    def __init__(
        self,
        keys: np.ndarray,
        rates: Mapping[int, float],
        memory: int | None,
        after_scan: Callable[[], None],
    ) -> None:
        spool = NumberSpool(Dense(keys), memory)
        runs = []
        for start in range(0, len(keys), SCAN_ELEMENTS):
            piece = keys[start : start + SCAN_ELEMENTS]
            rows = piece.argsort(kind="stable")
            spool.append(Dense(start + rows))
            found, firsts, sizes = np.unique(piece[rows], return_index=True, return_counts=True)
            runs.append(np.stack([found, start + firsts, sizes]))
            after_scan()
        self._rows = spool.finish()
        table = np.concatenate(runs, axis=1)
        found, firsts, sizes = table[:, table[0].argsort(kind="stable")]
        # With all rows numbered class by class: where each run ends, and how to get to its place.
        self._ends = sizes.cumsum()
        self._shifts = firsts + sizes - self._ends
        classes, first_runs = np.unique(found, return_index=True)
        self._counts = np.add.reduceat(sizes, first_runs)
        odds = self._counts * np.array([rates[key] for key in classes.tolist()])
        self._shares = odds / odds.sum()

    def draw(self, done: int, count: int, random: np.random.Generator) -> np.ndarray:
        """The `count` rows that follow `done` draws, with each class's share to within a row."""
        points = (np.arange(count) + random.random()) / count
        classes = self._shares.cumsum()[:-1].searchsorted(points, side="right")
        wanted = np.bincount(classes, minlength=len(self._shares))
        turns = spans(np.rint(self._shares * done).astype(np.int64), wanted)
        numbers = (self._counts.cumsum() - self._counts)[classes] + turns % self._counts[classes]
        rows = self._rows.values[numbers + self._shifts[self._ends.searchsorted(numbers, "right")]]
        for mapping in mappings_of(self._rows):
            release(mapping)
        return random.permutation(rows)
