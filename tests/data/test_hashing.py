"""A table's checksum ignores order and storage, and shows every changed value."""

import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import torch

import sparktrain as st
from sparktrain.data.hashing import mixed
from sparktrain.data.shard import Decoder
from sparktrain.data.summary import TableSummary, hashes_of
from tests.support.shards import VECTOR, config_of, dense, pieces_of, plan_of, sparse, table_of


def summary_of(table, piece_rows=None, floats=torch.float32, **settings):
    summary = TableSummary()
    decoder = Decoder(plan_of(table, config_of(**settings), floats))
    for piece in pieces_of(table, piece_rows):
        rows, decoded = len(piece["x"]), decoder.decode(piece)
        summary.observe(rows, decoded, hashes_of(rows, decoded))
    return summary


def row_hashes(table, piece_rows=None, floats=torch.float32, **settings):
    decoder = Decoder(plan_of(table, config_of(**settings), floats))
    pieces = pieces_of(table, piece_rows)
    return [h for p in pieces for h in hashes_of(len(p["x"]), decoder.decode(p))[-1].tolist()]


def test_the_mixer_gives_the_published_outputs_of_splitmix64():
    states = np.array([1234567, 1234567 + 0x9E3779B97F4A7C15], np.uint64)
    assert mixed(states).tolist() == [6457827717110365317, 3203168211198807973]


def test_a_rows_hash_is_the_arithmetic_that_stored_checkpoints_rely_on():
    def mix(word):
        return int(mixed(np.array([word % 2**64], np.uint64))[0])

    one = 0x3F800000
    minus_two = 0xC0000000
    features = mix(one * (mix(0) | 1) + minus_two * (mix(1) | 1))
    label = mix(7 * (mix(0) | 1))
    table = table_of({"x": [[1.0, -2.0]], "y": [7]})
    assert row_hashes(table, labels="y") == [mix(mix(features) + label)]


COLLATED = {"collate": tuple}
DAY = datetime.datetime(2020, 1, 1)
DISTINCT = {
    "signs": ([[1.0, 2.0], [-1.0, 2.0], [1.0, -2.0], [-1.0, -2.0], [2.0, 1.0]], {}),
    "signs of doubles": ([[1.0, 2.0], [-1.0, -2.0], [1 + 2e-16, 2.0]], {"floats": torch.float64}),
    "large integers": ([2**62, 2**62 + 1, -(2**62), 0], {}),
    "booleans": ([[True, False], [False, True]], {"features": st.Input("x", dtype=torch.bool)}),
    "padded": ([[], [0], [0, 0], [0, 1], [1, 0], [1]], {"features": st.Input("x", pad=0)}),
    "padded matrices": ([[], [[1, 2]], [[2, 1]]], {"features": st.Input("x", pad=0)}),
    "text": (["", "ab", "ba", "ab\0", "ab\0c", "é"], COLLATED),
    "bytes": ([b"", b"\0", b"\0\0", b"\xff"], COLLATED),
    "words": ([[], [""], [None], ["a", "b"], ["b", "a"], ["ab"], ["a", None]], COLLATED),
    "times": ([DAY, DAY + datetime.timedelta(microseconds=1)], COLLATED),
    "dates": ([DAY.date(), datetime.date(2020, 1, 2)], COLLATED),
    "structs": (
        [{"a": 1, "b": None}, {"a": None, "b": Decimal("1.0")}, {"a": 1, "b": Decimal("1.1")}],
        COLLATED,
    ),
    "maps": (
        pa.array([[], [("a", 1)], [("a", 2)], [("b", 1)]], pa.map_(pa.string(), pa.int8())),
        COLLATED,
    ),
}


@pytest.mark.parametrize("kind", DISTINCT)
def test_distinct_rows_have_distinct_hashes_however_they_are_cut(kind):
    values, settings = DISTINCT[kind]
    table = table_of({"x": values})
    hashes = row_hashes(table, **settings)
    assert len(set(hashes)) == len(table)
    assert row_hashes(table, piece_rows=1, **settings) == hashes


@pytest.mark.parametrize("floats", [torch.float32, torch.float64])
def test_a_vector_has_one_hash_whether_it_is_stored_dense_or_sparse(floats):
    full = dense(*range(100))
    rare = sparse(100, {3: 0.1, 98: -2.0})
    settings = {"features": ["a", "x", "b"], "piece_rows": 1, "floats": floats}

    def hashes(*vectors):
        columns = {"a": [1.0] * 3, "x": pa.array(vectors, VECTOR), "b": [2.0] * 3}
        return row_hashes(table_of(columns), **settings)

    # The first row decides how all are stored.
    assert hashes(full, sparse(100, {}), rare) == hashes(rare, sparse(100, {}), full)[::-1]


def test_a_checksum_survives_any_order_and_shows_any_one_changed_value():
    random = np.random.default_rng(0)
    x = random.normal(size=(500, 6)).astype(np.float32)
    y = random.integers(0, 2, 500)
    original = summary_of(table_of({"x": x, "y": y}), labels="y")
    for _ in range(20):
        order = random.permutation(500)
        shuffled = table_of({"x": x[order], "y": y[order]})
        assert original.matches(summary_of(shuffled, int(random.integers(50, 500)), labels="y"))
        other = x.copy()
        place = (random.integers(500), random.integers(6))
        other[place] = np.nextafter(other[place], np.float32(9))
        assert not original.matches(summary_of(table_of({"x": other, "y": y}), labels="y"))
