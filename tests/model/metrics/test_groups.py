"""Rank metrics by group, against scikit-learn, torchmetrics and every order of the ties."""

import itertools
import math
import pickle
from functools import reduce

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torchmetrics import retrieval

import sparktrain as st
from sparktrain.data.batch import Batch
from sparktrain.driver.simulation import simulate
from sparktrain.model.metrics.names import check_metrics
from sparktrain.model.metrics.scoring import Scores
from tests.support.shards import Echo, config_of, loaded


def queries(count, levels=None, most_rows=12, seed=0):
    """Pairs of outputs and grades. With `levels`, the outputs take so few values."""
    rng = np.random.default_rng(seed)

    def query(rows):
        outputs = rng.integers(levels, size=rows) if levels else 30 * rng.normal(size=rows)
        return outputs.astype(np.float32), rng.choice([0, 0, 0, 0.5, 1, 3], rows)

    return [query(rows) for rows in rng.integers(2, most_rows + 1, count)]


def scored(groups, metrics, weights=None):
    """On three workers, in batches of up to four groups."""
    metrics = metrics if isinstance(metrics, dict) else {name: name for name in metrics}
    objective, _ = loaded(Echo(), {"x": [0.0], "y": [0.0]}, labels="y", loss=nn.MSELoss())

    def joined(arrays, chosen):
        return torch.from_numpy(np.concatenate([arrays[index] for index in chosen]))

    def batch(chosen):
        x, y = (joined(arrays, chosen) for arrays in zip(*groups, strict=True))
        sizes = torch.tensor([len(groups[index][0]) for index in chosen])
        row_weights = weights and joined(weights, chosen)
        numbers = torch.repeat_interleave(sizes)
        return Batch(len(x), (x[:, None],), labels=y, weights=row_weights, groups=numbers)

    parts = []
    for share in np.array_split(np.arange(len(groups)), 3):
        batches = (batch(share[at : at + 4]) for at in range(0, len(share), 4))
        parts.append(pickle.loads(pickle.dumps(Scores(metrics).observe(objective, batches))))
    return reduce(Scores.merge, parts).compute()


def mean_of(metric, groups):
    return np.mean([metric(labels, outputs) for outputs, labels in groups if labels.any()])


@pytest.mark.parametrize("levels", [None, 3, 1])
@pytest.mark.parametrize("k", [1, 5, 100])
def test_ndcg_is_scikit_learns(levels, k):
    groups = queries(60, levels)
    expected = mean_of(lambda y, x: sk.ndcg_score([y], [x], k=k), groups)
    assert scored(groups, [f"ndcg@{k}"]) == pytest.approx({f"ndcg@{k}": expected}, rel=1e-12)


def test_map_is_scikit_learns_average_precision():
    groups = queries(60)
    expected = mean_of(lambda y, x: sk.average_precision_score(y > 0, x), groups)
    assert scored(groups, ["map@100"]) == pytest.approx({"map@100": expected}, rel=1e-12)


def test_ties_score_the_mean_over_all_their_orders():
    def over_orders(labels, outputs):
        found = []
        for order in itertools.permutations(range(len(labels))):
            ranks = 1 + np.flatnonzero(labels[sorted(order, key=lambda row: -outputs[row])])
            shown = ranks[ranks <= 3]
            precisions = np.arange(1, len(shown) + 1) / shown
            found.append(
                (len(shown) / len(ranks), precisions.sum() / min(3, len(ranks)), 1 / ranks[0])
            )
        return np.mean(found, axis=0)

    groups = queries(40, levels=2, most_rows=5)
    expected = np.mean([over_orders(y, x) for x, y in groups if y.any()], axis=0)
    found = scored(groups, ["recall@3", "map@3", "mrr"])
    assert list(found.values()) == pytest.approx(expected, rel=1e-10)


def test_a_group_weighs_its_rows_mean_and_a_row_of_no_weight_is_left_out():
    groups = [(np.float32([3, 2, 1]), np.array([0.0, 0, 1])), (np.float32([2, 1]), np.eye(2)[0])]
    weights = [np.array([0.0, 2, 4]), np.array([1.0, 1])]
    assert scored(groups, ["mrr"], weights) == pytest.approx({"mrr": (3 / 2 + 1) / 4})


def test_there_is_no_score_without_a_relevant_row_or_with_a_nan_output():
    names = ["ndcg@2", "recall@1", "map@2", "mrr"]
    for group in ((np.float32([1, 2]), np.zeros(2)), (np.float32([1, np.nan]), np.ones(2))):
        assert all(map(math.isnan, scored([group], names).values()))


def test_what_cannot_be_ranked_is_refused():
    with pytest.raises(st.DataError, match="holds -1, but mrr needs grades of 0 or more"):
        scored([(np.float32([1, 2]), np.array([-1.0, 1]))], ["mrr"])
    with pytest.raises(st.ConfigError, match="every model has a recall@12 of 1"):
        scored(queries(20), ["recall@12"])
    with pytest.raises(st.ConfigError, match="GroupSampler"):
        check_metrics("score", {"map": retrieval.RetrievalMAP()}, config_of())


def test_retrieval_metrics_take_the_groups_of_all_workers_and_negative_outputs():
    groups = queries(60)
    skip = {"empty_target_action": "skip"}
    metrics = {
        "map": retrieval.RetrievalMAP(**skip),
        "ndcg": retrieval.RetrievalNormalizedDCG(top_k=3, **skip),
    }
    expected = {
        "map": mean_of(lambda y, x: sk.average_precision_score(y > 0, x), groups),
        "ndcg": mean_of(lambda y, x: sk.ndcg_score([y], [x], k=3), groups),
    }
    assert scored(groups, metrics) == pytest.approx(expected, rel=1e-5)


def test_a_fit_stops_on_the_ndcg_of_whole_queries():
    groups = queries(30)
    x, y = (np.concatenate(column) for column in zip(*groups, strict=True))
    query = np.repeat([f"q{n}" for n in range(30)], [len(labels) for _, labels in groups])
    table = pa.table({"query": query, "x": x / 30, "y": y})
    table = table.take(np.random.default_rng(0).permutation(len(x)))
    config = config_of(
        features=["x"],
        labels="y",
        loss=nn.MSELoss(),
        sampler=st.GroupSampler("query"),
        batch_size=8,
    )
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)], score="ndcg@3")
    result = simulate(nn.Linear(1, 1), config, stopping, table, table, workers=2)
    slope = result.best_model.weight.item()
    expected = mean_of(lambda y, x: sk.ndcg_score([y], [slope * x], k=3), groups)
    assert result.best_score == pytest.approx(expected)
    assert result.history[-1].maximize
