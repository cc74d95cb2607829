"""Named metrics, merged over pieces, against scikit-learn on all rows."""

import math

import numpy as np
import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as F

import sparktrain as st
from sparktrain.model.metrics.accumulators import Ranking
from sparktrain.model.metrics.names import check_metrics
from tests.support.scoring import scored
from tests.support.shards import Echo, config_of

ROWS = 200
COUNTED = {"precision": sk.precision_score, "recall": sk.recall_score, "f1": sk.f1_score}
CLASSIFYING = ["accuracy", *COUNTED, "auc", "auprc"]

in_pieces = pytest.mark.parametrize("pieces", [1, 2, 5])
weighted_or_not = pytest.mark.parametrize("weight", [None, "w"])


def draw(outputs, weight):
    """Float32 outputs, noise of their shape, the column of weights, and those that apply."""
    random = np.random.default_rng(0)
    values, noise = random.normal(size=(2, ROWS, outputs)).astype(np.float32).astype(float)
    weights = random.integers(0, 4, ROWS) / 2
    return values, noise, weights, weights if weight else None


def expected_for(labels, chosen, flags, scores, average, weights):
    return {
        "accuracy": sk.accuracy_score(
            labels.ravel(),
            chosen.ravel(),
            sample_weight=None if weights is None else np.repeat(weights, labels.size // ROWS),
        ),
        "auc": sk.roc_auc_score(flags, scores, sample_weight=weights),
        "auprc": sk.average_precision_score(flags, scores, sample_weight=weights),
    } | {
        name: f(labels, chosen, average=average, sample_weight=weights)
        for name, f in COUNTED.items()
    }


@in_pieces
@weighted_or_not
@pytest.mark.parametrize("classes", [2, 4])
def test_one_logit_for_each_class(classes, weight, pieces):
    logits, noise, column, weights = draw(classes, weight)
    labels = np.sort((logits + noise).argmax(axis=1))
    chosen = logits.argmax(axis=1)
    chances = torch.tensor(logits).softmax(dim=1).numpy()
    if classes == 2:
        expected = expected_for(labels, chosen, labels, chances[:, 1], "binary", weights)
    else:
        expected = expected_for(labels, chosen, np.eye(classes)[labels], chances, "macro", weights)
    expected["loss"] = sk.log_loss(labels, chances, sample_weight=weights)
    columns = {"x": logits, "y": labels, "w": column}
    names = [*expected, "confusion_matrix"]
    found = scored(columns, names, pieces, loss=nn.CrossEntropyLoss(), weight=weight)
    matrix = sk.confusion_matrix(labels, chosen, sample_weight=weights)
    assert found.pop("confusion_matrix") == matrix.tolist()
    assert found == pytest.approx(expected, rel=1e-6)


@in_pieces
@weighted_or_not
@pytest.mark.parametrize("outputs", [1, 3])
def test_one_logit_for_each_flag(outputs, weight, pieces):
    logits, noise, column, weights = draw(outputs, weight)
    labels = (logits + noise > 0.5).squeeze()
    scores = logits.squeeze()
    average = "binary" if outputs == 1 else "macro"
    expected = expected_for(labels, scores > 0, labels, scores, average, weights)
    columns = {"x": logits, "y": labels, "w": column}
    found = scored(columns, CLASSIFYING, pieces, loss=nn.BCEWithLogitsLoss(), weight=weight)
    assert found == pytest.approx(expected, rel=1e-6)


@in_pieces
@weighted_or_not
@pytest.mark.parametrize("outputs", [1, 3])
def test_regression_far_from_zero(outputs, weight, pieces):
    values, noise, column, weights = draw(outputs, weight)
    guesses = values + 1e8
    labels = (values + noise + 1e8).squeeze()
    squared = sk.mean_squared_error(labels, guesses, sample_weight=weights)
    expected = {
        "loss": squared,
        "mse": squared,
        "rmse": math.sqrt(squared),
        "mae": sk.mean_absolute_error(labels, guesses, sample_weight=weights),
        "r2": sk.r2_score(labels, guesses, sample_weight=weights),
    }
    columns = {"x": guesses, "y": labels, "w": column}
    model = Echo().double()
    found = scored(columns, list(expected), pieces, model, loss=nn.MSELoss(), weight=weight)
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("centre", "spread"), [(0, 1), (0, 30), (12, 0.01)])
def test_binned_ranking_is_close_and_small(centre, spread):
    random = np.random.default_rng(0)
    scores = random.normal(size=150_000)
    weights = np.ones(50_000)
    labels = (scores + random.normal(size=len(scores)) > 1.5).astype(int)
    logits = np.stack([0 * scores, centre + spread * scores], axis=1)
    merged = Ranking()
    for rows in np.split(np.arange(len(scores)), 3):
        (part := Ranking()).update(logits[rows], labels[rows], weights)
        merged.merge(part)
    assert merged.compute("auc") == pytest.approx(sk.roc_auc_score(labels, scores), abs=1e-4)
    precision = sk.average_precision_score(labels, scores)
    assert merged.compute("auprc") == pytest.approx(precision, abs=1e-3)
    assert len(merged._histograms[0].compacted()[0]) <= 2**16


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize("class_weights", [None, torch.tensor([1.0, 5.0, 0.5])])
def test_the_loss_is_torchs_on_all_rows_with_ignored_labels(class_weights, batch_size):
    logits = torch.tensor(draw(3, None)[0]).float()
    labels = torch.arange(ROWS) % 3
    labels[:20] = -100
    loss = nn.CrossEntropyLoss(class_weights)
    found = scored({"x": logits, "y": labels}, ["loss"], 5, batch_size=batch_size, loss=loss)
    assert found["loss"] == pytest.approx(loss(logits, labels).item())


def test_a_custom_loss_sees_batches_as_they_are():
    columns = {"x": [1.0, 2.0, 3.0, 4.0], "y": [0.0] * 4}
    found = scored(columns, ["loss"], batch_size=2, loss=lambda output, labels: output.max())
    assert found == {"loss": (2 + 4) / 2}


def test_probabilities_for_bce_loss_are_cut_at_a_half():
    columns = {"x": [0.0, 0.4, 0.6, 1.0], "y": [0, 0, 0, 1]}
    assert scored(columns, ["accuracy", "auc"], loss=nn.BCELoss()) == {"accuracy": 0.75, "auc": 1}


@in_pieces
def test_each_head_is_scored_on_its_unmasked_steps(pieces):
    logits, noise, *_ = draw(4, None)
    tags = (logits + noise)[:, :3].argmax(axis=1)
    values = noise[:, 3]
    cuts = [0, 1, 8, 11, 50, 53, 120]
    steps = {"x": logits, "tag": tags, "value": values}
    columns = {name: [row.tolist() for row in np.split(v, cuts)] for name, v in steps.items()}
    found = scored(
        columns,
        ["tag/accuracy", "value/r2", "value/loss", "loss"],
        pieces,
        Echo(lambda x: {"tag": x[..., :3], "value": x[..., 3:]}),
        batch_size=2,
        features=st.Input("x", pad=0),
        labels={"tag": st.Input("tag", pad=-1), "value": st.Input("value", pad=0)},
        loss={"tag": nn.CrossEntropyLoss(), "value": nn.MSELoss()},
        loss_weights={"value": 0.25},
    )
    squared = sk.mean_squared_error(values, logits[:, 3])
    entropy = F.cross_entropy(torch.tensor(logits[:, :3]), torch.tensor(tags)).item()
    assert found == pytest.approx(
        {
            "tag/accuracy": sk.accuracy_score(tags, logits[:, :3].argmax(axis=1)),
            "value/r2": sk.r2_score(values, logits[:, 3]),
            "value/loss": squared,
            "loss": entropy + 0.25 * squared,
        }
    )


def test_heads_keep_their_own_masks_when_batches_are_joined():
    columns = {"x": [1.0, 2.0, 3.0], "y": [0.0] * 3, "use": [True, False, True]}
    found = scored(
        columns,
        ["a/mae", "b/mae", "loss"],
        model=Echo(lambda x: (x, x**2)),
        batch_size=1,
        labels={"a": "y", "b": "y"},
        label_masks={"b": "use"},
        loss=nn.L1Loss(),
    )
    assert found == {"a/mae": 2, "b/mae": 5, "loss": 7}


@pytest.mark.parametrize(
    ("wrap", "use"), [(None, [False, False]), (lambda x: x * math.nan, [True, True])]
)
def test_no_rows_or_nan_outputs_never_look_like_a_score(wrap, use):
    columns = {"x": [[1.0], [2.0]], "y": [0, 1], "use": use}
    names = [*CLASSIFYING, "loss", "mse", "r2"]
    found = scored(columns, names, 2, Echo(wrap), loss=nn.BCEWithLogitsLoss(), label_masks="use")
    assert [name for name, value in found.items() if not math.isnan(value)] == []


@pytest.mark.parametrize(
    ("name", "output", "labels"),
    [
        ("auc", math.inf, [0, 1]),
        ("auprc", math.inf, [0, 1]),
        ("auprc", 0.0, [1, 1]),
        ("confusion_matrix", math.nan, [0, 1]),
        ("r2", math.nan, [[1.0, 1.0]] * 2),
        ("r2", math.inf, [[1.0, 1.0]] * 2),
    ],
)
def test_a_diverged_model_has_no_score(name, output, labels):
    loss = nn.MSELoss() if name == "r2" else nn.CrossEntropyLoss()
    model = Echo(lambda x: x + output)
    found = scored({"x": np.zeros((2, 2)), "y": labels}, [name], model=model, loss=loss)
    assert np.isnan(found[name]).any()


def test_a_single_logit_of_zero_predicts_class_0():
    found = scored(
        {"x": [0.0, 0.0, 1.0], "y": [0, 0, 1]}, ["accuracy"], loss=nn.BCEWithLogitsLoss()
    )
    assert found == {"accuracy": 1}


@pytest.mark.parametrize(
    ("outputs", "name", "words"),
    [
        ([[1.0]], "auc", "holds 2, but a binary metric needs 0 or 1"),
        ([[1.0] * 3], "mse", "one label for each output"),
    ],
)
def test_a_metric_that_does_not_fit_the_labels_is_refused(outputs, name, words):
    with pytest.raises(st.DataError, match=words):
        scored({"x": outputs, "y": [2]}, [name], loss=lambda output, labels: output.sum())


@pytest.mark.parametrize(
    ("metric", "words"),
    [
        ("lfet/accuracy", "Did you mean 'left'"),
        ("accuracy", "which output to score"),
        (len, "a name or a torchmetrics metric"),
    ],
)
def test_a_wrong_name_is_refused(metric, words):
    config = config_of(labels={"left": "a", "right": "b"}, loss=nn.MSELoss())
    with pytest.raises(st.ConfigError, match=words):
        check_metrics("score", {str(metric): metric}, config)


def log_loss(chances, labels):
    return -(labels * chances.log() + (1 - labels) * (1 - chances).log()).mean()


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        (torch.sigmoid, log_loss),
        (torch.sigmoid, nn.MSELoss()),
        (F.logsigmoid, lambda output, labels: log_loss(output.exp(), labels)),
        (lambda x: 1 / (1 + (-x).exp()), lambda o, y: F.binary_cross_entropy(o, y)),
        (None, lambda output, labels: F.binary_cross_entropy(output.sigmoid(), labels)),
    ],
)
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_last_sigmoid_is_not_applied_twice(last, loss, outputs):
    logits, noise, *_ = draw(outputs, None)
    labels = (logits + noise > 0.5).squeeze()
    scores = logits.squeeze()
    average = "binary" if outputs == 1 else "macro"
    found = scored({"x": logits, "y": labels}, CLASSIFYING, 2, Echo(last), loss=loss)
    assert found == pytest.approx(expected_for(labels, scores > 0, labels, scores, average, None))


def test_a_last_softmax_is_not_applied_twice():
    logits, noise, *_ = draw(4, None)
    labels = (logits + noise).argmax(axis=1)
    chances = torch.tensor(logits).softmax(dim=1)
    model = Echo(nn.Softmax(dim=1))

    def loss(o, y):
        return F.nll_loss(o.log(), y)

    found = scored({"x": logits, "y": labels}, ["auc"], 2, model, loss=loss)
    assert found["auc"] == pytest.approx(sk.roc_auc_score(labels, chances, multi_class="ovr"))


@pytest.mark.parametrize(
    ("loss", "values"),
    [
        (nn.PoissonNLLLoss(), torch.exp),
        (nn.PoissonNLLLoss(log_input=False), torch.clone),
        (nn.BCEWithLogitsLoss(), torch.sigmoid),
    ],
)
def test_errors_are_taken_in_the_labels_unit(loss, values):
    outputs = torch.tensor([0.5, 1.0, 2.0])
    labels = torch.tensor([0.0, 1.0, 1.0])
    found = scored({"x": outputs, "y": labels}, ["mae"], loss=loss)
    assert found["mae"] == pytest.approx(sk.mean_absolute_error(labels, values(outputs)))
