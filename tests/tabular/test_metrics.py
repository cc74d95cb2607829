"""Thresholds, calibration and importance, against scikit-learn and with no JVM."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from sparktrain.core.errors import DataError
from sparktrain.data.batch import Batch
from sparktrain.data.schema import ReadSpec
from sparktrain.data.shard import Decoder
from sparktrain.driver.simulation import simulate
from sparktrain.tabular import passes
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.holdout import TRAINING, VALIDATION, Holdout
from sparktrain.tabular.learning import calibration
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.learning.training import plan, scoring_config
from sparktrain.tabular.metrics import ClassOutputs, metrics_of, permutation_importance, verdict_on
from sparktrain.tabular.outputs import Outputs
from sparktrain.tabular.passes import Sides
from sparktrain.tabular.predictor import Predictor
from sparktrain.worker.evaluation import objective_for, score_shards
from sparktrain.worker.spec import WorkerSpec


def observed(outputs, labels, weights):
    """By two workers."""
    parts = [ClassOutputs(), ClassOutputs()]
    for part, rows in zip(parts, np.array_split(np.arange(len(labels)), 2), strict=True):
        batch = Batch(len(rows), (), {}, torch.tensor(labels[rows]))
        batch.weights = torch.tensor(weights[rows])
        part.observe(torch.tensor(outputs[rows]).log_softmax(dim=1), batch)
    parts[0].merge(parts[1])
    return parts[0]


@pytest.fixture
def timid():
    """Log-odds that rank well, but are half of the true ones and too low."""
    random = np.random.default_rng(0)
    odds = random.normal(-2, 1.5, 4000)
    labels = (random.random(4000) < 1 / (1 + np.exp(-odds))).astype(int)
    weights = random.integers(1, 4, 4000).astype(float)
    odds = odds / 2 - 1.5
    return odds, labels, weights, observed(np.column_stack([0 * odds, odds]), labels, weights)


def test_the_histogram_calibrates_as_a_logistic_regression_on_the_rows_does(timid):
    odds, labels, weights, outputs = timid
    line = LogisticRegression(C=1e6).fit(odds[:, None], labels, weights)
    expected = (line.coef_.item(), line.intercept_.item())
    assert calibration.fitted(*outputs.rows()) == pytest.approx(expected, rel=0.05)
    assert calibration.fitted(*outputs.rows(), may_shift=False)[1] == 0


@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy"])
def test_the_threshold_is_the_best_one_on_the_calibrated_scale(timid, metric):
    odds, labels, weights, outputs = timid
    shares = 1 / (1 + np.exp(-(2 * odds + 3)))
    score = getattr(metrics, f"{metric}_score")
    tried = (score(labels, shares > cut, sample_weight=weights) for cut in np.arange(1, 12) / 20)
    found = score(labels, shares > outputs.best_threshold(metric, 2, 3), sample_weight=weights)
    assert found >= max(tried) - 1e-3


def test_a_threshold_needs_both_classes_and_more_classes_keep_their_rows():
    ones = np.ones(4)
    with pytest.raises(DataError, match="both classes"):
        observed(np.eye(4)[:, :2], np.zeros(4, int), ones).best_threshold("f1", 1, 0)
    outputs, classes, _ = observed(np.eye(4), np.arange(4), ones).rows()
    assert outputs.argmax(dim=1).tolist() == classes.tolist() == [0, 1, 2, 3]


def trained(table, group=None, **chosen):
    """From raw rows as a stage trains, with a scorer of the validation rows."""
    names = [name for name in table.column_names if name not in ("y", "held", group)]
    request = Request(names, ["y"], chosen["objective"] == "log_loss")
    sides = Sides(request, Holdout(flag="held"), group=group)
    schema, _ = passes.surveyed(sides, table.to_batches()).survey.finish()
    columns = passes.columns_of(schema, False, bool(group))
    training, validation = (
        pa.Table.from_batches(
            passes.examples(sides, Encoder(schema), columns, [side], table.to_batches())
        )
        for side in (TRAINING, VALIDATION)
    )
    group = group and passes.GROUP
    settings = Settings(hidden_layers=[16], members=2, batch_size=100, **chosen)
    planned = plan(schema, settings, len(training), 1, group=group)
    network = simulate(
        planned.network, planned.config, planned.stopping, training, validation
    ).best_model

    def score(model, config, names):
        read = ReadSpec.of(config).plan(lambda name: columns.field(name).type, torch.float32)
        arrays = {name: validation[name].combine_chunks() for name in read.columns}
        spec = WorkerSpec(model, config, read, names)
        shards = [Decoder(read).in_memory(arrays)]
        return score_shards(spec, objective_for(spec, torch.device("cpu")), shards).compute()

    return network, scoring_config(network, 200, None, group), score


def test_a_model_that_stopped_early_by_its_ranking_gets_true_probabilities():
    random = np.random.default_rng(0)
    x, noise = random.normal(size=(2, 6000))
    labels = random.random(6000) < 1 / (1 + np.exp(3 - 1.5 * x))
    held = np.arange(6000) % 2 == 0
    table = pa.table({"x": x, "noise": noise, "y": labels, "held": held})
    network, config, score = trained(
        table, objective="log_loss", score="auprc", max_epochs=1, learning_rate=0.006
    )

    def predicted(thresholds=None):
        outputs = Outputs(Predictor(network, thresholds), ["probability", "prediction"], 500, "cpu")
        shares, classes = outputs.predict({name: table[name].chunk(0) for name in outputs.columns})
        return np.array(shares.to_pylist())[held, 1], np.array(classes)[held]

    truth = labels[held]
    before, _ = predicted()
    riskiest = before > np.quantile(before, 0.8)
    assert before[riskiest].mean() < 0.7 * truth[riskiest].mean()
    verdict = verdict_on(
        network, score, config=config, chosen_by="auprc", class_weights=None, thresholds="f1"
    )
    after, classes = predicted(verdict.thresholds)
    assert after[riskiest].mean() == pytest.approx(truth[riskiest].mean(), rel=0.1)
    expected = {
        "loss": metrics.log_loss(truth, after),
        "auprc": metrics.average_precision_score(truth, before),
        "f1": metrics.f1_score(truth, classes),
    }
    assert {name: verdict.metrics[name] for name in expected} == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize(
    "chosen",
    [
        {"objective": "squared_error"},
        {"objective": "quantile", "quantiles": [0.1, 0.9]},
        {"objective": "ranking", "group": "query"},
    ],
    ids=["mse", "pinball", "listwise_loss"],
)
def test_the_column_that_makes_the_label_is_the_important_one(chosen):
    random = np.random.default_rng(0)
    row = np.arange(1000)
    words = random.choice(["low", "high"], 1000)
    columns = {"noise": random.normal(size=1000), "word": words, "y": (words == "high") * 3.0}
    columns |= {"held": row >= 800} | ({"query": row // 10} if "group" in chosen else {})
    network, config, score = trained(pa.table(columns), max_epochs=8, **chosen)
    rises = permutation_importance(network, config, score)
    assert list(rises) == ["word", "noise"] and rises["word"] > 10 * abs(rises["noise"])
    if "group" not in chosen:
        found = metrics_of(network, config, score, None)
        assert found[network.objective.metric] == found["loss"]
        assert ("coverage" in found) == ("quantiles" in chosen)
