"""Splitting, surveying and encoding raw rows, with no JVM."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest

from sparktrain.core.errors import DataError
from sparktrain.tabular import passes
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import TARGET
from sparktrain.tabular.holdout import TEST, TRAINING, UNLABELLED, VALIDATION, Census, Holdout
from sparktrain.tabular.passes import VALIDATES, WEIGHT, Sides

THIRDS = Holdout(0.2, 0.2)


def settled(table, holdout=THIRDS, has_classes=True, **more):
    """With the census of three parts."""
    names = [name for name in table.column_names if name not in ("y", "w", "held", "user")]
    sides = Sides(Request(names, ["y"], has_classes), holdout, **more)
    parts = (sides.census([part]) for part in table.to_batches(len(table) // 3 + 1))
    return sides.after(reduce(Census.merge, parts))


def sides_of(table, sides, rows_a_batch=70):
    return np.concatenate([found for _, found in sides.of(table.to_batches(rows_a_batch))])


def test_a_small_table_is_split_evenly_within_each_class_and_in_any_order():
    labels = np.array(["rare"] * 20 + ["usual"] * 470 + [None] * 10)
    table = pa.table({"x": np.sin(np.arange(500)), "y": labels})
    found = sides_of(table, sides := settled(table))
    assert np.bincount(found[:20]).tolist() == [12, 4, 4]
    assert np.bincount(found[20:]).tolist() == [282, 94, 94, 10] and found[-1] == UNLABELLED
    order = np.random.default_rng(0).permutation(500)
    np.testing.assert_array_equal(sides_of(table.take(order), sides, 33), found[order])
    other = settled(table, replace(THIRDS, seed=1))
    assert (sides_of(table, other) != found).mean() > 0.4


def test_duplicates_stay_on_one_side_whatever_their_weights():
    row = np.arange(300)
    table = pa.table({"x": np.sin(row % 60), "y": row % 60 % 7 < 3, "w": 1 + row % 7})
    found = sides_of(table, settled(table, weight="w")).reshape(5, 60)
    assert (found == found[0]).all()
    assert np.bincount(found.ravel()) == pytest.approx([180, 60, 60], abs=10)


@pytest.mark.parametrize("distinct", [12_000, 110_000], ids=["many copies", "few copies"])
def test_so_do_those_of_a_large_table(distinct):
    row = np.arange(120_000)
    table = pa.table({"x": row % distinct, "y": row % distinct % 7 < 3, "w": 1 + row})
    found = sides_of(table, settled(table, weight="w"), 50_000)
    np.testing.assert_array_equal(found, found[row % distinct])


@pytest.mark.parametrize("rows", [1000, 150_000])
def test_copies_that_disagree_on_their_labels_are_spread(rows):
    row = np.arange(rows)
    table = pa.table({"x": row % 10, "y": row // 10 % 5 == 0})
    found = sides_of(table, settled(table), 50_000)
    for kind in range(10):
        shares = np.bincount(found[row % 10 == kind], minlength=3) / (rows / 10)
        assert shares == pytest.approx([0.6, 0.2, 0.2], abs=0.021)


def test_a_large_varied_table_is_split_row_by_row_with_the_default_share():
    table = pa.table({"x": np.arange(120_000), "y": np.arange(120_000) / 7})
    sides = settled(table, Holdout(), has_classes=False)
    found = sides_of(table, sides, 50_000)
    assert not sides.is_ranked and (found == VALIDATION).mean() == pytest.approx(0.15, abs=0.005)
    np.testing.assert_array_equal(sides_of(table[77:999], sides), found[77:999])
    assert Holdout().validation_share(10**8) * 10**8 == pytest.approx(200_000)


@pytest.mark.parametrize(
    "added", [np.arange(9000, 110_000), np.arange(5)], ids=["past ranking", "by conflicts"]
)
def test_a_table_that_grows_keeps_its_rows_sides(added):
    def split(x):
        table = pa.table({"x": x, "y": np.arange(len(x)) % 7 < 3, "w": 1 + x % 5})
        return sides_of(table, settled(table, weight="w"), 50_000)[:9000]

    rows = np.arange(9000)
    # A new draw would move 56% of them. Ranking moves those next to a boundary.
    assert (split(rows) != split(np.concatenate([rows, added]))).mean() < 0.03


def test_neither_the_time_of_the_query_nor_last_digits_move_a_row():
    def read(now, error):
        values = np.sin(np.arange(200)) * (1 + error)
        vectors = pa.array(list(np.column_stack([values, values])))
        return pa.table({"now": [now] * 200, "x": values, "v": vectors, "y": np.arange(200) % 2})

    sides = settled(read(1, 0))
    np.testing.assert_array_equal(sides_of(read(1, 0), sides), sides_of(read(2, 4e-16), sides))


def test_groups_are_held_out_whole_and_too_few_are_refused():
    row = np.arange(400)
    table = pa.table({"user": (row % 20).astype(str), "x": row, "y": row % 2})
    by_user = replace(THIRDS, group="user")
    found = sides_of(table, settled(table, by_user)).reshape(20, 20)
    assert (found == found[0]).all() and np.bincount(found[0]).tolist() == [12, 4, 4]
    with pytest.raises(DataError, match="'user' has 2 distinct value"):
        settled(table[:2], by_user)


def test_examples_have_the_labelled_rows_of_the_wanted_sides():
    labels = ["0", "1", "NA", "1", None, "0"]
    table = pa.table({"x": range(6), "y": labels, "w": range(6), "held": [False] * 3 + [True] * 3})
    sides = Sides(Request(["x"], ["y"], True), Holdout(flag="held"), "w")
    schema, _ = passes.surveyed(sides, table.to_batches()).survey.finish()
    columns = passes.columns_of(schema, weighted=True, grouped=False)

    def examples(*wanted):
        batches = passes.examples(sides, Encoder(schema), columns, wanted, table.to_batches(4))
        return pa.Table.from_batches(batches, columns).to_pydict()

    found = examples(TRAINING, VALIDATION)
    assert (found[TARGET], found[WEIGHT]) == ([0, 1, 1, 0], [0, 1, 3, 5])
    assert found[VALIDATES] == [False, False, True, True] and not examples(TEST)[TARGET]


@pytest.mark.parametrize(
    ("changed", "message"),
    [({"w": [1, -1]}, "'w' is missing or negative"), ({"held": [True, None]}, "'held' is null")],
)
def test_a_bad_weight_or_flag_is_refused_by_the_survey(changed, message):
    table = pa.table({"x": [1, 2], "y": [1, 2], "w": [1, 1], "held": [True, False]} | changed)
    sides = Sides(Request(["x"], ["y"], False), Holdout(flag="held"), "w")
    with pytest.raises(DataError, match=message):
        passes.surveyed(sides, table.to_batches())


def test_the_checksum_tells_other_labels_and_sides_but_not_other_orders_or_unused_columns():
    def checksum(order=slice(None), **changed):
        columns = {"x": [1, 2, 3], "now": [5] * 3, "y": [0, 1, 1], "held": [False, False, True]}
        table = pa.table({name: cells[order] for name, cells in (columns | changed).items()})
        sides = Sides(Request(["x", "now"], ["y"], True), Holdout(flag="held"))
        return passes.surveyed(sides, table.to_batches(2)).checksum_without({"now"})

    assert checksum() == checksum(slice(None, None, -1), now=[6] * 3)
    assert len({checksum(), checksum(y=[1, 0, 1]), checksum(held=[False, True, False])}) == 3


def encoded(table, sides):
    schema, _ = passes.surveyed(sides, table.to_batches()).survey.finish()
    columns = passes.columns_of(schema, weighted=False, grouped=bool(sides.group))
    batches = passes.examples(sides, Encoder(schema), columns, [TRAINING], table.to_batches())
    return pa.Table.from_batches(batches, columns).to_pydict()


@pytest.mark.parametrize("bad", [0.0, -1.0, None])
def test_an_exposure_that_gives_no_rate_is_refused(bad):
    table = pa.table({"x": [1, 2, 3], "y": [0, 1, 2], "years": [bad, 2.0, 3.0]})
    sides = Sides(Request(["x"], ["y"], False, exposure="years"), Holdout(0))
    with pytest.raises(DataError, match="the exposure 'years' is missing, 0 or negative"):
        encoded(table, sides)


def test_large_ids_in_doubles_are_groups_of_their_own():
    table = pa.table({"x": range(40), "y": [0, 1] * 20, "user": 1e9 + np.arange(40) // 2})
    sides = Sides(Request(["x"], ["y"], False), Holdout(0), group="user")
    assert len(set(encoded(table, sides)[passes.GROUP])) == 20
    by_user = settled(table, replace(THIRDS, group="user"))
    assert np.bincount(sides_of(table, by_user)).tolist() == [24, 8, 8]


def test_a_label_that_spells_a_missing_number_is_left_out():
    table = pa.table({"x": [1, 2, 3], "y": ["1.5", "-999.0", "2"]})
    sides = Sides(Request(["x"], ["y"], False, missing_values=["-999"]), Holdout(0))
    assert encoded(table, sides)[TARGET] == [1.5, 2]


def test_a_field_that_is_left_out_is_no_feature_and_tells_no_duplicates_apart():
    users = [{"Id": i, "age": i % 60, "later": {"churned": i % 2}} for i in range(300)]
    table = pa.table({"person": users, "y": np.arange(300) % 2})
    request = Request(["person"], ["y"], True, left_out=["`person`.id", "person.later"])
    sides = Sides(request, THIRDS)
    sides = sides.after(sides.census(table.to_batches()))
    schema, _ = passes.surveyed(sides, table.to_batches()).survey.finish()
    assert [feature.name for feature in schema.features] == ["person.age"]
    found = sides_of(table, sides).reshape(5, 60)
    assert (found == found[0]).all()


@pytest.mark.parametrize(
    ("rows", "weights", "positive"),
    [
        ((10, 10), (1, 19), "bad"),
        ((1, 19), (19, 1), "bad"),
        ((1, 19), (1000, 1), "good"),
        ((10, 10), (1, 2), "good"),
    ],
    ids=["weights count cases", "weights balance", "weights outweigh", "neither is rare"],
)
def test_the_rare_class_is_the_positive_one_by_weight_or_else_by_rows(rows, weights, positive):
    labels = np.repeat(["bad", "good"], rows)
    table = pa.table({"x": range(20), "y": labels, "w": np.repeat(weights, rows)})
    sides = Sides(Request(["x"], ["y"], True), Holdout(validation=0), "w")
    parts = (passes.surveyed(sides, [part]) for part in table.to_batches(7))
    assert reduce(passes.Findings.merge, parts).survey.finish()[0].label.classes[1] == positive
