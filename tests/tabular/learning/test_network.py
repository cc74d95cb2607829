"""The network's parts, what holds for any weights, and its warm start."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import sparktrain as st
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.embeddings import Lookup, PiecewiseLinear, calendar
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.learning.training import plan

SIZES = Architecture([8, 7], 4, 3, 0.0, calendar=True)
FEATURES = [
    Feature("x", "number", edges=[0.0, 1.0, 10.0], median=1.0, values=[1.0, 2.0], counts=[9, 9]),
    Feature("day", "date", edges=[18000.0, 19100.0], median=19050.0),
    Feature("z", "number", edges=[0.0, 5.0, 9.0, 20.0], median=5.0),
    Feature("town", "category", categories=["a", "b"], counts=[9, 2]),
    Feature("pair", "vector", width=2, centers=[0.0, 1.0], spreads=[3.0, 2.0]),
    Feature("note", "text", categories=["good", "bad"], counts=[5, 3]),
]
CLASSES = Label("y", ["p", "q"], [0.9, 0.1])
NUMBER = Label("y", mean=1.0, spread=2.0, low=0.5, high=9.0)
OTHER = replace(NUMBER, name="other")
LEVELS = [0.1, 0.5, 0.9]


def schema_with(label, features=FEATURES):
    return TableSchema(features, [label], rows=20)


def scrambled(module, seed=0):
    torch.manual_seed(seed)
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.5)
    return module.eval().requires_grad_(False)


def arguments(rows=40, seed=0):
    random = np.random.default_rng(seed)
    numbers = random.uniform([-5, 17900, -5], [30, 19200, 30], (rows, 3))
    numbers[random.uniform(size=numbers.shape) < 0.15] = math.nan
    return {
        "numbers": torch.tensor(numbers),
        "values": torch.tensor(random.integers(0, 3, (rows, 1))),
        "categories": torch.tensor(random.integers(0, 3, (rows, 1))),
        "vectors": torch.tensor(random.normal(size=(rows, 2)), dtype=torch.float32),
        "bag_0": torch.tensor(random.integers(0, 2, (rows, 2)) * [1, 2]),
    }


def test_a_number_is_interpolated_between_edges_and_an_outlier_counts_as_the_last():
    edges = [[0.0, 1.0, 10.0], [1e15, 1e15 + 2]]
    bins = scrambled(PiecewiseLinear(edges, [1.0, 1e15], 3))
    for column, ends in enumerate(edges):
        values = np.array([*ends, ends[0] + 0.5, ends[-1] - 1, -1e300, 1e300])
        found = bins(torch.tensor(values)[:, None].expand(-1, 2))[:, column].numpy()
        expected = [np.interp(values, ends, part[: len(ends)]) for part in found.T]
        np.testing.assert_allclose(found.T, expected, atol=1e-6)
        assert len(np.unique(found[: len(ends), 0])) == len(ends)


def test_a_missing_number_is_the_median_until_training_sees_one():
    bins = PiecewiseLinear([[0.0, 1.0, 10.0]], [4.0], 3)
    values = torch.tensor([[4.0], [math.inf], [math.nan]], dtype=torch.float64)
    assert torch.equal(bins(values), bins(values[[0, 0, 0]]))
    median, infinite, nan = scrambled(bins)(values)
    assert torch.equal(infinite, nan) and not torch.equal(median, nan)


def test_a_date_is_read_by_the_calendar():
    times = pd.date_range("1901-01-01", "2099-12-31", freq="317h")
    days = torch.tensor((times - pd.Timestamp(0)) / pd.Timedelta(days=1))
    march = pd.to_datetime({"year": times.year - (times.month < 3), "month": 3, "day": 1})
    expected = [times.hour / 24, times.dayofweek, (times - march).dt.days, times.day - 1]
    np.testing.assert_allclose(calendar(days[:, None])[:, 0].T, np.array(expected), atol=1e-9)


def test_each_column_has_its_own_rows_and_one_for_the_unknown_which_training_uses():
    lookup = Lookup([[2, 10**6]] * 2, 1, 1.0).eval()
    lookup.weight.data = torch.arange(6.0)[:, None]
    found = lookup(torch.tensor([[1, 1], [2, 2], [0, 0]]))[..., 0]
    assert found.tolist() == [[2, 4], [3, 5], [0, 1]]
    torch.manual_seed(0)
    rows = lookup.train()(torch.tensor([[1, 2]]).expand(5000, -1))[..., 0]
    rare, common = (rows < 2).float().mean(0)
    assert rare > 0.2 > 0.01 > common > 0


def test_training_deals_rows_to_members_and_eval_averages_their_probabilities():
    network = scrambled(TabularNetwork(schema_with(CLASSES, FEATURES[2:3]), SIZES))
    row = torch.tensor([[7.0]], dtype=torch.float64)
    expected = network(numbers=row).exp()[0]
    dealt = network.train()(numbers=row.expand(4, -1)).softmax(1)
    assert torch.allclose(dealt[0], dealt[3]) and not torch.allclose(dealt[0], dealt[1])
    torch.testing.assert_close(dealt[:3].mean(0), expected)


def test_a_calibration_scales_and_shifts_the_log_odds():
    network = scrambled(TabularNetwork(schema_with(CLASSES), SIZES))
    before = network(**arguments()).diff()
    network.architecture = replace(SIZES, calibration=(2.0, -0.5))
    torch.testing.assert_close(network(**arguments()).diff(), 2 * before - 0.5)


@pytest.mark.parametrize("lowest", [0.0, -1.0])
def test_a_quantile_is_negative_only_if_a_training_label_was(lowest):
    architecture = replace(SIZES, objective="quantile", quantiles=LEVELS)
    label = replace(NUMBER, mean=-3.0, low=lowest)
    least = scrambled(TabularNetwork(schema_with(label), architecture))(**arguments(500)).min()
    assert least < 0 if lowest else least == 0


def test_quantiles_never_cross_whatever_the_weights():
    architecture = replace(SIZES, objective="quantile", quantiles=[0.49, 0.5, 0.51])
    network = scrambled(TabularNetwork(schema_with(NUMBER), architecture))
    assert (network(**arguments(500)).diff() >= 0).all()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("label", "chosen"),
    [
        (CLASSES, {"objective": "log_loss"}),
        (NUMBER, {}),
        (NUMBER, {"objective": "gamma", "hidden_layers": []}),
        (NUMBER, {"objective": "quantile", "quantiles": LEVELS}),
    ],
)
def test_a_constraint_holds_for_any_weights_and_any_input(label, chosen, seed):
    signs = {"x": (-1) ** seed, "day": (-1) ** (seed // 2)}
    settings = Settings(**{"hidden_layers": [8, 7], "monotone": signs, **chosen})
    network = scrambled(plan(schema_with(label), settings, 20, 1).network, seed).double()
    random = np.random.default_rng(seed)
    for column, sign in enumerate(signs.values()):
        low, high = arguments(2000, seed), arguments(2000, seed)
        start, end = FEATURES[column].edges[0], FEATURES[column].edges[-1]
        values = start + (end - start) * random.standard_cauchy(2000) / 2
        low["numbers"][:, column] = torch.tensor(values)
        high["numbers"][:, column] = torch.tensor(values + 10 ** random.uniform(-3, 4, 2000))
        high["numbers"][0, column] = 1e300
        high["values"] = high["values"].flip(0)
        rises = sign * (network.raw(**high) - network.raw(**low))
        rises = rises[:, 1:] if label.classes else rises
        assert rises.min() > -1e-12 and rises.max() > 1e-4


@pytest.mark.parametrize(
    ("earlier", "label", "chosen"),
    [
        (CLASSES, Label("y", ["q", "r", "p"], [0.5, 0.1, 0.4]), {"objective": "log_loss"}),
        (CLASSES, replace(CLASSES, shares=[0.5, 0.5]), {"monotone": {"z": -1}}),
        (NUMBER, NUMBER, {"objective": "poisson", "monotone": {"x": 1}}),
    ],
)
def test_a_warm_start_predicts_as_the_earlier_model_and_has_room_for_what_is_new(
    earlier, label, chosen
):
    settings = Settings(hidden_layers=[8], members=1, **chosen)
    old = scrambled(plan(schema_with(earlier), settings, 20, 1).network)
    x, day, z, town, pair, note = FEATURES
    grown = [
        replace(x, edges=[-3.0, 0.0, 1.0, 10.0, 20.0], values=[2.0, 1.0]),
        replace(day, edges=[17950.0, 18000.0, 19100.0]),
        z,
        replace(town, categories=["c", "b", "a"], counts=[7, 3, 9]),
        pair,
        replace(note, categories=["bad", "good"], counts=[3, 5]),
    ]
    settings = Settings(objective=settings.objective)
    new = plan(schema_with(label, grown), settings, 20, 1, earlier=old).network.eval()
    given = arguments()
    swapped = torch.tensor([0, 2, 1])
    renumbered = {name: swapped[given[name]] for name in ("values", "bag_0")}
    renumbered["categories"] = torch.tensor([1, 3, 2])[given["categories"]]
    found = new(**given | renumbered).detach()
    found = found[:, [2, 0]].log_softmax(1) if len(label.classes) > 2 else found
    torch.testing.assert_close(found, old(**given), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "chosen", [{"members": 2}, {"objective": "poisson"}, {"monotone": {"x": 1}}]
)
def test_a_warm_start_refuses_another_network(chosen):
    earlier = TabularNetwork(schema_with(NUMBER), SIZES)
    with pytest.raises(st.ConfigError, match="initialModel has"):
        plan(schema_with(NUMBER), Settings(**chosen), 20, 1, earlier=earlier)


@pytest.mark.parametrize(
    ("before", "changed", "message"),
    [
        ({"labels": [NUMBER, OTHER]}, {"labels": [OTHER, NUMBER]}, "in that order"),
        ({"labels": [NUMBER, OTHER]}, {"labels": [NUMBER]}, "in that order"),
        ({"exposure": OTHER}, {"exposure": None}, "Name it in exposureCol"),
        ({"labels": [CLASSES]}, {"labels": [replace(CLASSES, classes=["q", "p"])]}, "classOrder"),
    ],
)
def test_a_warm_start_refuses_outputs_of_another_meaning(before, changed, message):
    schema = replace(schema_with(NUMBER), **before)
    settings = Settings(objective="poisson", monotone={"x": 1}, hidden_layers=[4])
    earlier = plan(schema, settings, 20, 1).network
    with pytest.raises(st.ConfigError, match=message):
        plan(replace(schema, **changed), settings, 20, 1, earlier=earlier)
