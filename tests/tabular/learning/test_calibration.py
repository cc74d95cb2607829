"""Platt's scaling."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from sparktrain.tabular.learning import calibration


def of_odds(odds):
    return torch.tensor(np.stack([0 * odds, odds], axis=1)).log_softmax(1)


def test_two_classes_get_the_logistic_regression_on_their_log_odds():
    random = np.random.default_rng(0)
    odds, weights = random.normal(-3, 0.4, 5000), random.uniform(1, 9, 5000)
    classes = random.uniform(size=5000) < 1 / (1 + np.exp(-3 * odds - 7))
    expected = LogisticRegression(C=1e9, class_weight={0: 1, 1: 2}, tol=1e-9)
    expected.fit(odds[:, None], classes, weights)
    found = calibration.fitted(of_odds(odds), torch.tensor(classes), torch.tensor(weights), [1, 2])
    assert found == pytest.approx((expected.coef_[0, 0], expected.intercept_[0]), rel=0.02)


def test_many_classes_get_a_temperature():
    torch.manual_seed(0)
    logits = torch.randn(5000, 4)
    classes = torch.multinomial(logits.softmax(1), 1)[:, 0]
    found = calibration.fitted((4 * logits).log_softmax(1), classes, torch.ones(5000))
    assert found == pytest.approx((0.25, 0), abs=0.02)


@pytest.mark.parametrize("classes", [[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0]])
def test_separated_rows_leave_it_finite_and_keep_their_order(classes):
    odds = of_odds(np.array([-2.0, -1.0, 1.0, 2.0]))
    scale, shift = calibration.fitted(odds, torch.tensor(classes), torch.ones(4))
    assert 0 < scale < 10 and abs(shift) < 10
