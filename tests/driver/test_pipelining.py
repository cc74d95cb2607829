"""Pipelining rounds changes nothing but the waiting."""

from dataclasses import replace

import pytest
import torch

import sparktrain as st
from sparktrain.worker import local
from tests.support import iris

SCHEDULED = replace(
    iris.ADAM,
    batch_size=4,
    schedule=lambda optimizer, _: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9),
)


@pytest.fixture
def sent(monkeypatch):
    """Makes the engine run all that it is told at once, and lists how much that was."""
    lengths = []

    def rounds(engine, specs, deadline):
        lengths.append(len(specs))
        return iter([engine.round(spec) for spec in specs])

    monkeypatch.setattr(local.LocalEngine, "rounds", rounds)
    return lengths


def untimed(result):
    return [replace(progress, elapsed=0, timings={}) for progress in result.history]


# An epoch is 15 steps, in 8 rounds.
@pytest.mark.parametrize(
    ("condition", "options", "lengths"),
    [
        (st.MaxEpochs(2), {"listeners": [st.ScoreListener()]}, [8, 8]),
        (st.MaxRounds(11), {}, [8, 3]),
        (st.MaxEpochs(2), {"every_rounds": 5}, [5, 3, 2, 5, 1]),
        (st.MaxEpochs(2), {"every_steps": 9}, [5, 3, 2, 4, 2]),
        (st.MaxEpochs(1), {"strategy": replace(iris.STRATEGY, snapshot_rounds=3)}, [3, 3, 2]),
        (st.MaxLoss(0.0), {}, [1]),
        (st.MaxTime(1e-9), {}, [1]),
        (lambda history: len(history) == 3, {}, [1, 1, 1]),
    ],
)
def test_a_fit_equals_one_that_is_steered_round_by_round(sent, condition, options, lengths):
    result = iris.fit(condition, config=SCHEDULED, **options)
    assert sent == lengths
    steered = iris.fit(condition, config=SCHEDULED, **options | {"listeners": [iris.Events()]})
    assert sent[len(lengths) :] == [1] * sum(lengths)
    assert untimed(result) == untimed(steered)
    iris.assert_same_weights(result.last_model, steered.last_model)


def test_a_subclass_of_a_stock_listener_can_stop_at_any_round(sent):
    class Stopping(st.ScoreListener):
        def on_round(self, progress):
            return st.STOP if progress.round == 2 else None

    iris.fit(st.MaxEpochs(2), config=SCHEDULED, listeners=[Stopping()])
    assert sent == [1, 1, 1]
