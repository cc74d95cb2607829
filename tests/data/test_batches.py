"""Padding, masks and collate."""

import datetime

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import sparktrain as st
from tests.support.shards import batch_of, shard_of

LENGTHS = [7, 0, 300, 1, 7]
RAGGED = [[1000 * row + step for step in range(length)] for row, length in enumerate(LENGTHS)]


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4], [3, 1], [4, 0], [2]])
def test_arrays_are_padded_to_the_batchs_longest(rows):
    shard = shard_of({"x": RAGGED}, features=st.Input("x", pad=-1, mask="real"), piece_rows=2)
    batch = shard.batch(np.array(rows))
    tensors = [torch.tensor(RAGGED[row], dtype=torch.int64) for row in rows]
    expected = pad_sequence(tensors, batch_first=True, padding_value=-1)
    assert torch.equal(batch.args[0], expected)
    assert torch.equal(batch.kwargs["real"], expected != -1)


def test_a_batch_of_empty_arrays_has_one_masked_step():
    shard = shard_of({"x": RAGGED}, features=st.Input("x", pad=0, mask="real"))
    batch = shard.batch(np.array([1]))
    assert (batch.args[0].tolist(), batch.kwargs["real"].tolist()) == ([[0]], [[False]])


def test_max_length_keeps_the_first_elements_and_fill_empties_a_null_array():
    features = st.Input("x", pad=0, max_length=2, fill=9)
    batch = batch_of({"x": [[1, 2, 3], None, [None]]}, features=features)
    assert batch.args[0].tolist() == [[1, 2], [0, 0], [9, 0]]


def test_steps_may_be_arrays_themselves():
    column = [[], [[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]], [[7.0, 8.0], [9.0, 1.0]]]
    shard = shard_of({"x": column}, features=st.Input("x", pad=0), piece_rows=1)
    assert shard.batch(np.array([0, 1])).args[0].tolist() == [[[0, 0]], [[1, 2]]]
    assert shard.batch(np.array([3, 2])).args[0].tolist() == [column[3], column[2]]


def test_named_features_and_their_masks_become_keyword_arguments():
    columns = {"a": [1], "b": [2.0], "c": [3.0], "seen": [[1, 0]]}
    features = {"ids": "a", "numbers": ["b", "c"]}
    batch = batch_of(columns, features=features, feature_masks={"visible": "seen"})
    found = {name: tensor.tolist() for name, tensor in batch.kwargs.items()}
    assert found == {"ids": [1], "numbers": [[2, 3]], "visible": [[True, False]]}
    assert (batch.args, batch.kwargs["visible"].dtype) == ((), torch.bool)


def test_a_label_mask_joins_the_labels_padding():
    columns = {"x": [0.0, 0.0], "y": [[1], [1, 1]], "use": [True, False]}
    batch = batch_of(columns, labels=st.Input("y", pad=0), label_masks="use")
    assert batch.mask_for(None).tolist() == [[True, False], [False, False]]


def test_a_mask_of_another_length_is_refused():
    columns = {"x": [0.0], "y": [[1, 1]], "use": [[True] * 3]}
    with pytest.raises(st.DataError, match=r"\[1, 2\] and \[1, 3\]"):
        batch_of(columns, labels=st.Input("y", pad=0), label_masks="use")


def test_changing_a_batch_in_place_leaves_the_shard_alone():
    shard = shard_of({"x": [[1.0], [2.0]]})
    next(shard.in_order(2)).args[0].zero_()
    assert next(shard.in_order(2)).args[0].tolist() == [[1], [2]]


def test_collate_gets_tensors_for_numbers_and_lists_for_the_rest():
    columns = {
        "text": ["a", None, "ü"],
        "blob": [b"\x00", b"", b"\xff"],
        "day": [datetime.date(2020, 1, day) for day in (1, 2, 3)],
        "words": [["a"], [], ["b", "c"]],
        "record": [{"k": 1}, {"k": 2}, {"k": 3}],
        "ragged": [[1], [], [2, 3]],
        "even": [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]],
        "y": [0, 1, 2],
    }
    shard = shard_of(
        columns,
        features={"text": st.Input("text", fill=""), "rest": list(columns)[1:-1]},
        labels="y",
        collate=lambda given: (given, given["y"]),
        piece_rows=2,
    )
    batch = shard.batch(np.array([2, 0, 1]))
    given = batch.kwargs
    assert given["text"] == ["ü", "a", ""]
    for name in ("blob", "day", "words", "record"):
        assert given[name] == [columns[name][row] for row in (2, 0, 1)]
    assert [row.tolist() for row in given["ragged"]] == [[2, 3], [1], []]
    assert given["even"].tolist() == [[5, 6], [1, 2], [3, 4]]
    assert batch.labels.tolist() == [2, 0, 1]


def test_a_tuple_from_collate_is_spread_over_forwards_arguments():
    batch = batch_of({"x": [1.0]}, collate=lambda given: ((given["x"], "more"), None))
    assert (batch.args[0].tolist(), batch.args[1], batch.labels) == ([1], "more", None)


def test_label_padding_is_masked_also_through_collate():
    batch = batch_of(
        {"x": [0.0, 0.0], "y": [[1], [1, 1]]},
        labels=st.Input("y", pad=0),
        collate=lambda given: (given["x"], given["y"]),
    )
    assert batch.mask_for(None).tolist() == [[True, False], [True, True]]


@pytest.mark.parametrize(
    ("column", "features", "words"),
    [
        ([1.0], "x", r"pair \(inputs, labels\)"),
        (["a", None], "x", "holds nulls.*fill=''"),
        (["a", None], st.Input("x", fill=0), "fill=0 does not fit"),
        ([["a"]], st.Input("x", pad=0), "receives as a list"),
        ([1.0], st.Input("x", "x", shape=(2, 1)), "each column apart"),
    ],
)
def test_misuse_of_collate_is_explained(column, features, words):
    with pytest.raises(st.SparkTrainError, match=words):
        batch_of({"x": column}, features=features, collate=lambda given: given)
