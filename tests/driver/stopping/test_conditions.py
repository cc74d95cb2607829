import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as some
from torch import nn

import sparktrain as st
from sparktrain.driver.stopping.conditions import History

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
# Quarters are exact in floating point, and few enough to give ties.
numbers = some.integers(-8, 8).map(lambda n: n / 4)
scores = some.lists(numbers | some.sampled_from([None, math.nan, math.inf, -math.inf]), max_size=15)


def rounds_scored(values, maximize=False):
    return [st.Progress(round=i, score=v, maximize=maximize) for i, v in enumerate(values)]


def first_firing(condition, rounds, history=None):
    history = History() if history is None else history
    for progress in rounds:
        history.append(progress)
        if condition(history):
            return progress.round
    return None


def patience_by_hand(values, n, min_delta):
    """For a score to minimise."""
    reference = None
    failures = 0
    for place, value in enumerate(values):
        if value is None:
            continue
        failures += 1
        if math.isfinite(value) and (reference is None or value < reference - min_delta):
            reference = value
            failures = 0
        if failures == n:
            return place
    return None


@seeded
@given(scores, some.integers(1, 4), some.sampled_from([0, 0.25, 1]))
def test_patience_counts_scores_without_a_gain(values, n, min_delta):
    patience = st.Patience(n, min_delta)
    expected = patience_by_hand(values, n, min_delta)
    assert first_firing(patience, rounds_scored(values)) == expected
    assert first_firing(patience, rounds_scored(values), history=[]) == expected
    negated = [None if value is None else -value for value in values]
    assert first_firing(patience, rounds_scored(negated, maximize=True)) == expected


@seeded
@given(some.lists(some.tuples(some.sampled_from(["add", "rescore", "undo"]), numbers), max_size=20))
def test_patience_follows_a_last_round_that_is_rescored_or_undone(edits):
    history = History()
    patience = st.Patience(2)
    for edit, value in edits:
        history.append(st.Progress(score=-9.0 if edit == "undo" else value))
        patience(history)
        if edit == "rescore":
            history[-1] = replace(history[-1], score=-value)
        elif edit == "undo":
            history.pop()
        assert patience(history) == patience(list(history))


def test_small_gains_add_up_because_they_leave_the_reference():
    values = [1.0, 0.94, 0.88, 0.82, 0.81, 0.80]
    assert first_firing(st.Patience(2, min_delta=0.1), rounds_scored(values)) == 4


@seeded
@given(scores, numbers, some.booleans())
def test_target_score_fires_at_the_first_finite_score_as_good(values, target, maximize):
    finite = [(i, v) for i, v in enumerate(values) if v is not None and math.isfinite(v)]
    reached = [i for i, v in finite if (max if maximize else min)(v, target) == v]
    fired = first_firing(st.TargetScore(target), rounds_scored(values, maximize))
    assert fired == min(reached, default=None)


@seeded
@given(some.integers(1, 5), some.integers(1, 5))
def test_limits_fire_exactly_when_reached(n, per_epoch):
    rounds = [
        st.Progress(
            epoch=i // per_epoch, round=i, epoch_done=(i + 1) % per_epoch == 0, elapsed=i, loss=i
        )
        for i in range(30)
    ]
    assert first_firing(st.MaxEpochs(n), rounds) == n * per_epoch - 1
    assert first_firing(st.MaxRounds(n), rounds) == n - 1
    assert first_firing(st.MaxTime(n), rounds) == n
    assert first_firing(st.MaxLoss(n), rounds) == n + 1


def test_invalid_loss_is_any_that_is_not_finite():
    losses = [math.nan, math.inf, -math.inf, -1e300, 0.0]
    assert [st.InvalidLoss()([st.Progress(loss=v)]) for v in losses] == [True] * 3 + [False] * 2


def test_no_condition_fires_on_an_empty_history():
    kinds = (st.MaxEpochs, st.MaxRounds, st.MaxTime, st.MaxLoss, st.Patience, st.TargetScore)
    assert not any(condition([]) for condition in [st.InvalidLoss(), *(kind(1) for kind in kinds)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: st.MaxEpochs(0), "MaxEpochs n=0"),
        (lambda: st.MaxRounds(1.5), "MaxRounds n=1.5"),
        (lambda: st.MaxTime(-1), "seconds=-1"),
        (lambda: st.MaxLoss(math.nan), "value=nan"),
        (lambda: st.TargetScore("high"), "value='high'"),
        (lambda: st.Patience(2, -0.1), "min_delta=-0.1"),
        (lambda: st.EarlyStoppingConfig([]), "one or more conditions"),
        (lambda: st.EarlyStoppingConfig(st.MaxEpochs(1)), "a list"),
        (lambda: st.EarlyStoppingConfig([st.InvalidLoss]), "conditions="),
        (lambda: st.EarlyStoppingConfig([len], score="acuracy"), "Did you mean 'accuracy'"),
        (lambda: st.EarlyStoppingConfig([len], score=len), "Add maximize="),
        (lambda: st.EarlyStoppingConfig([len], lambda y, p: 0, True), "a validation_step"),
        (lambda: st.EarlyStoppingConfig([len], nn.L1Loss(), False), "the model alone"),
        (lambda: st.EarlyStoppingConfig([len], every_epochs=1, every_rounds=1), "one of them"),
    ],
)
def test_bad_settings_are_refused(build, message):
    with pytest.raises(st.ConfigError, match=message):
        build()
