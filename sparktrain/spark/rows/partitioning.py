"""Sending rows to chosen partitions, on every Spark version."""

from functools import lru_cache
from itertools import count

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

_WORD = 2**32 - 1


def repartition_exactly(frame: DataFrame, partitions: int, target: str) -> DataFrame:
    """Partition i gets the rows where the SQL `target` is i. Plain hashing leaves some empty."""
    if hasattr(type(frame), "repartitionById"):  # Spark 4.1 and later.
        return frame.repartitionById(partitions, F.expr(f"int({target})"))
    keys = ", ".join(map(str, _keys(partitions)))
    return frame.repartition(partitions, F.expr(f"array({keys})[int({target})]"))


@lru_cache(maxsize=16)
def _keys(partitions: int) -> list[int]:
    """For each partition, an integer that Spark hashes to it."""
    found: dict[int, int] = {}
    candidates = count()
    while len(found) < partitions:
        key = next(candidates)
        found.setdefault(_spark_hash(key) % partitions, key)
    return [found[partition] for partition in range(partitions)]


def _spark_hash(key: int) -> int:
    """Spark's `hash` of an int: Murmur3 with seed 42. Bucketed tables keep it from changing."""
    mixed = _rotated(key * 0xCC9E2D51 & _WORD, 15) * 0x1B873593 & _WORD
    state = (_rotated(42 ^ mixed, 13) * 5 + 0xE6546B64 & _WORD) ^ 4
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state - (state >> 31 << 32)


def _rotated(word: int, bits: int) -> int:
    return (word << bits | word >> 32 - bits) & _WORD
