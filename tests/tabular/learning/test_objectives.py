"""Each objective's loss is the field's own, and a fit finds what that loss asks for."""

import numpy as np
import pytest
import torch
from scipy.special import huber, log_softmax
from sklearn import metrics

import sparktrain as st
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.objectives import Deviance, listwise_loss
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.learning.training import plan
from tests.tabular.learning.fitting import fitted, label_of

LEVELS = [0.1, 0.5, 0.9]
X = Feature("x", "number", edges=[0.0, 0.5, 1.0], median=0.5)


def pinball(labels, predicted):
    each = zip(predicted.T, LEVELS, strict=True)
    return np.mean([metrics.mean_pinball_loss(labels, row, alpha=level) for row, level in each])


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        ("squared_error", metrics.mean_squared_error),
        ("absolute_error", metrics.mean_absolute_error),
        ("huber", lambda labels, predicted: huber(2.0, labels - predicted[:, 0]).mean()),
        ("poisson", metrics.mean_poisson_deviance),
        ("gamma", metrics.mean_gamma_deviance),
        ("tweedie", lambda *pair: metrics.mean_tweedie_deviance(*pair, power=1.3)),
        ("quantile", pinball),
    ],
)
def test_the_loss_is_that_of_scikit_learn(objective, expected):
    random = np.random.default_rng(0)
    labels = random.poisson(2, 50) + 0.5 * (objective == "gamma")
    predicted = random.gamma(2, 2, (50, 3 if objective == "quantile" else 1))
    architecture = Architecture([], 1, 1, 0, objective, 1.3, 2.0, LEVELS)
    loss = Deviance([label_of(labels)], architecture, scaled=False)
    found = loss(torch.tensor(predicted), torch.tensor(labels)).mean()
    assert float(found) == pytest.approx(expected(labels, predicted))


def test_a_ranking_loses_the_cross_entropy_of_each_group_whose_labels_differ():
    scores = torch.tensor([1.0, 900.0, 899.0, 899.0, 5.0, 6.0, -900.0, -902.0])
    labels = torch.tensor([2.0, 2.0, 4.0, 1.0, 0.0, 0.0, 0.0, 1.0])
    loss = listwise_loss(scores[:, None], labels, torch.tensor([0, 1, 1, 1, 2, 2, 3, 3]))
    expected = -log_softmax([1, 0, 0]) @ [0.25, 0.75, 0] - log_softmax([2, 0])[1]
    assert float(loss.total.sum()) == pytest.approx(expected) and float(loss.count.sum()) == 2


@pytest.mark.parametrize(
    ("objective", "statistic"),
    [("absolute_error", np.median), ("gamma", np.mean), ("tweedie", np.mean)],
)
def test_a_fit_finds_the_statistic_of_its_objective(objective, statistic):
    random = np.random.default_rng(0)
    x = random.integers(0, 2, 2000)
    labels = 1e9 * (1 + 3 * x) * random.exponential(size=2000)
    network = fitted([X], {"numbers": x[:, None]}, labels, objective=objective)
    found = network(numbers=torch.tensor([[0.0], [1.0]]).double())[:, 0]
    np.testing.assert_allclose(found, [statistic(labels[x == side]) for side in (0, 1)], rtol=0.12)


def test_outliers_do_not_hide_the_other_rows_from_a_robust_objective():
    x = np.random.default_rng(0).uniform(size=2000)
    labels = np.where(np.arange(2000) % 50 == 0, 1e9, 10 * x)
    network = fitted([X], {"numbers": x[:, None]}, labels, objective="huber")
    found = network(numbers=torch.tensor([[0.2], [0.8]]).double())[:, 0]
    np.testing.assert_allclose(found, [2, 8], atol=0.5)


def test_a_count_is_its_rate_times_its_exposure():
    random = np.random.default_rng(0)
    x = random.integers(0, 2, 2000)
    exposure = random.uniform(1, 100, 2000) * (1 + 4 * x)
    counts = random.poisson(exposure * np.where(x, 0.02, 0.1))
    arguments = {"numbers": x[:, None], "exposure": exposure}
    network = fitted([X], arguments, counts, objective="poisson")
    numbers = torch.tensor([[0.0], [0.0], [1.0]]).double()
    found = network(numbers=numbers, exposure=torch.tensor([1.0, 1000.0, 1.0]))
    np.testing.assert_allclose(found[:, 0], [0.1, 100, 0.02], rtol=0.08)
    np.testing.assert_allclose(network.raw(numbers=numbers).exp()[0], found[0])


def test_several_labels_count_alike_in_any_units():
    x = np.random.default_rng(0).uniform(size=2000)
    labels = np.stack([1e15 + 1e12 * x, -1e-12 * x], axis=1)
    network = fitted([X], {"numbers": x[:, None]}, labels)
    found = network.columns(network(numbers=torch.tensor(x[:, None])))["prediction"]
    assert (metrics.r2_score(labels, found, multioutput="raw_values") > 0.98).all()


def test_quantiles_cover_their_shares_and_the_prediction_is_the_median():
    random = np.random.default_rng(0)
    x = random.uniform(size=3000)
    labels = (1 + 5 * x) * random.exponential(size=3000)
    network = fitted([X], {"numbers": x[:, None]}, labels, objective="quantile", quantiles=LEVELS)
    found = network.columns(network(numbers=torch.tensor(x[:, None])))
    below = labels[:, None] < found["quantiles"].numpy()
    for side in (x < 0.5, x > 0.5):
        np.testing.assert_allclose(below[side].mean(axis=0), LEVELS, atol=0.04)
    assert torch.equal(found["prediction"], found["quantiles"][:, 1])


@pytest.mark.parametrize(
    ("objective", "lowest"), [("poisson", -1), ("tweedie", -0.5), ("gamma", 0), ("ranking", -1)]
)
def test_a_label_outside_the_range_is_refused_in_training_and_in_scoring(objective, lowest):
    settings = Settings(objective=objective)
    with pytest.raises(st.DataError, match=f"'y' has the value {lowest}"):
        plan(TableSchema([X], [label_of([lowest, 5])]), settings, 100, 1)
    network = plan(TableSchema([X], [label_of([1, 5])]), settings, 100, 1).network
    groups = [torch.tensor([0])] * (objective == "ranking")
    with pytest.raises(st.DataError, match=f"has the value {lowest}"):
        network.loss(torch.ones(1, 1), torch.tensor([lowest]), *groups)


@pytest.mark.parametrize(
    ("chosen", "schema", "message"),
    [
        ({"objective": "poison"}, {}, "poisson"),
        ({"tweedie_power": 2}, {}, "between 1 and 2"),
        ({"quantiles": LEVELS}, {}, "objective='quantile'"),
        ({"objective": "quantile"}, {}, "rising numbers"),
        ({"objective": "quantile", "quantiles": [0.5, 0.1]}, {}, "rising numbers"),
        ({"objective": "quantile", "quantiles": LEVELS, "score": "mae"}, {}, "several quantiles"),
        ({"objective": "quantile", "quantiles": LEVELS}, {"labels": [Label("y")] * 2}, "one label"),
        ({}, {"exposure": Label("years", mean=1)}, "exposureCol needs"),
        ({"monotone": {"x": 2}}, {}, "1 or -1"),
        ({"monotone": {"town": 1}}, {}, "does not read as a number"),
        ({"monotone": {"x": 1}}, {"labels": [Label("y", [1, 2, 3], [0.3] * 3)]}, "two classes"),
    ],
)
def test_settings_that_cannot_work_are_refused(chosen, schema, message):
    schema = TableSchema(**{"features": [X], "labels": [Label("y")], **schema})
    with pytest.raises(st.ConfigError, match=message):
        plan(schema, Settings(**chosen), 100, 1)


def test_a_ranking_learns_the_order_within_groups_and_not_their_levels():
    random = np.random.default_rng(0)
    groups = np.arange(2000) // 10
    within = random.uniform(0, 0.2, 2000)
    level = random.uniform(0, 0.8, 200)[groups]
    # Among all rows the labels fall with x, and within a group they rise.
    labels = np.floor(20 * within) * (10 - 12 * level)
    x = (level + within)[:, None]
    network = fitted([X], {"numbers": x}, labels, groups, objective="ranking")
    scores = network(numbers=torch.tensor(x)).reshape(-1, 10)
    assert metrics.ndcg_score(labels.reshape(-1, 10), scores) > 0.99


def test_a_ranking_of_one_row_groups_is_refused_by_its_groups():
    rows = np.arange(200)
    with pytest.raises(st.DataError, match=r"no group has two rows whose labels differ.*groupCol"):
        fitted([X], {"numbers": rows[:, None] / 200}, rows % 3, rows, objective="ranking")
