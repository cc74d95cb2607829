"""The objective that the training job's options ask for."""

from argparse import Namespace

import pytest

from sparktrain.cli.task import objective_params
from sparktrain.core.errors import ConfigError
from sparktrain.ml import TabularRegressor


def params(earlier=None, **given):
    unset = dict.fromkeys(["objective", "quantiles", "tweedie_power", "huber_delta"])
    return objective_params(Namespace(**unset | given), earlier)


def test_an_objectives_own_option_implies_it_and_is_refused_for_another():
    assert params() == {"objective": None}
    assert params(tweedie_power=1.2) == {"objective": "tweedie", "tweediePower": 1.2}
    assert params(huber_delta=3.0) == {"objective": "huber", "huberDelta": 3.0}
    with pytest.raises(ConfigError, match="--huber-delta is for --objective huber, not gamma"):
        params(objective="gamma", huber_delta=3.0)


def test_a_warm_start_keeps_the_objective_with_its_parameter():
    for kept in (
        {"objective": "tweedie", "tweediePower": 1.2},
        {"objective": "quantile", "quantiles": [0.1, 0.9]},
    ):
        assert params(TabularRegressor(**kept)) == kept
