from dataclasses import replace
from functools import partial

import pytest
import torch

import sparktrain as st
from sparktrain.driver.fit import Fit
from sparktrain.driver.fit_config import FitConfig
from sparktrain.worker.local import LocalLauncher
from tests.support import iris
from tests.support.iris import ADAM, assert_same_weights, fit, two_layers


def decaying(optimizer, run):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize("strategy", [iris.STRATEGY, st.UpdatesStrategy.diloco(2)])
def test_continuing_keeps_counters_schedule_and_optimizer_state(strategy):
    options = {"config": replace(ADAM, schedule=decaying), "strategy": strategy}
    first = fit(st.MaxEpochs(2), **options)
    whole = fit(st.MaxEpochs(4), **options)
    # Twice, because continuing must leave the earlier result as it was.
    for _ in range(2):
        second = fit(st.MaxEpochs(4), model=iris.linear(1), continue_from=first, **options)
        assert_same_weights(second.last_model, whole.last_model)
        assert second.scores == whole.scores
        assert (second.history[-1].iteration, second.history[-1].examples) == (23, 480)
    assert len(first.history) == 6


def test_continuing_from_an_interrupt_goes_on_from_its_last_snapshot():
    stopped = iris.interrupted_fit(st.MaxEpochs(3), in_round=4, config=ADAM)
    result = fit(st.MaxEpochs(3), config=ADAM, continue_from=stopped)
    assert [p.round for p in result.history] == list(range(9))
    assert_same_weights(result.last_model, fit(st.MaxEpochs(3), config=ADAM).last_model)


def test_continuing_on_new_rows_from_mid_epoch_uses_them_all_and_keeps_the_schedule():
    config = iris.sgd(0.1, schedule=decaying, batch_size=120)
    options = {"workers": 1, "strategy": st.UpdatesStrategy(local_steps=1)}
    first = fit(st.MaxRounds(2), config=replace(config, batch_size=10), **options)
    second = fit(
        st.MaxEpochs(1), config=config, rows=iris.TABLE[:50], continue_from=first, **options
    )
    model = first.last_model
    torch.nn.functional.cross_entropy(model(iris.X[:50]), iris.Y[:50]).backward()
    expected = model.weight - 0.1 * 0.9**2 * model.weight.grad
    torch.testing.assert_close(second.last_model.weight, expected)


def test_the_best_model_stays_while_scores_can_be_compared():
    first = fit(st.MaxEpochs(2))
    worse = {"config": replace(iris.CONFIG, minimize=False), "continue_from": first}
    same = fit(st.MaxEpochs(3), maximize=False, rows=iris.TABLE[:60], **worse)
    assert (same.best_epoch, same.best_score) == (1, first.best_score)
    for change in ({"validation": iris.TABLE[130:]}, {"score": "f1"}, {"maximize": True}):
        other = fit(st.MaxEpochs(3), continue_from=first, **change)
        assert (other.best_epoch, len(other.scores)) == (2, 1)


def test_another_loss_under_the_same_name_chooses_the_best_model_afresh():
    def scored_by(smoothing):
        return replace(iris.CONFIG, loss=torch.nn.CrossEntropyLoss(label_smoothing=smoothing))

    first = fit(st.MaxEpochs(4), config=scored_by(0.0))
    assert len(fit(st.MaxEpochs(5), config=scored_by(0.0), continue_from=first).scores) == 5
    second = fit(st.MaxEpochs(5), config=scored_by(0.9), continue_from=first)
    expected = scored_by(0.9).loss(second.best_model(iris.X[120:]), iris.Y[120:]).item()
    assert second.best_score == pytest.approx(expected) and expected > first.best_score


def test_another_lambda_chooses_the_best_model_afresh():
    first = fit(st.MaxEpochs(1), score=lambda model: 1, maximize=False)
    second = fit(st.MaxEpochs(2), score=lambda model: 2, maximize=False, continue_from=first)
    assert second.best_score == 2


def test_a_limit_that_is_already_met_warns_and_returns_the_earlier_models(caplog):
    first = fit(st.MaxEpochs(2))
    for change in ({"validation": iris.TABLE[130:]}, {"rows": iris.TABLE[:60]}, {"score": "f1"}):
        with pytest.raises(st.ConfigError, match="already met"):
            fit(st.MaxEpochs(2), continue_from=first, **change)
    again = fit(st.MaxEpochs(2), continue_from=first)
    assert "MaxEpochs(n=2) counts from the first fit" in caplog.text
    assert (again.history, again.best_score) == (first.history, first.best_score)


@pytest.mark.parametrize(("before", "after"), [("2.*", None), (None, "2.*"), ("2.*", "2.*")])
def test_the_earlier_weights_are_used_whichever_are_frozen(before, after):
    first = fit(st.MaxEpochs(1), model=two_layers(), config=replace(ADAM, trainable=before))
    still = replace(ADAM, optimizer=partial(torch.optim.Adam, lr=0.0), trainable=after)
    second = fit(st.MaxEpochs(2), model=two_layers(seed=1), config=still, continue_from=first)
    assert_same_weights(second.last_model, first.last_model)
    assert second.scores[1].value == second.scores[0].value


def test_another_optimizer_starts_with_a_fresh_state(caplog):
    first = fit(st.MaxEpochs(1), config=ADAM)
    amsgrad = partial(torch.optim.Adam, lr=0.05, amsgrad=True)
    config = replace(ADAM, optimizer=amsgrad, shuffle=False)
    second = fit(st.MaxEpochs(2), config=config, continue_from=first)
    assert "its state starts afresh" in caplog.text
    anew = fit(st.MaxEpochs(1), config=config, model=first.last_model)
    assert_same_weights(second.last_model, anew.last_model)


def test_continuing_after_divergence_starts_from_the_last_finite_weights():
    def explode(optimizer, run):
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: torch.inf if step > 3 else 1
        )

    diverged = fit(st.MaxEpochs(1), config=iris.sgd(0.1, schedule=explode))
    assert diverged.condition == st.InvalidLoss()
    mended = fit(st.MaxEpochs(1), continue_from=diverged)
    assert_same_weights(mended.last_model, fit(st.MaxEpochs(1)).last_model)


def test_another_model_is_refused():
    with pytest.raises(st.ConfigError, match=r"another model: '0.bias'"):
        fit(st.MaxEpochs(2), model=two_layers(), continue_from=fit(st.MaxEpochs(1)))
    with pytest.raises(st.ConfigError, match="the result of an earlier fit"):
        fit(st.MaxEpochs(2), continue_from=iris.linear())


def test_a_second_fit_of_the_same_config_starts_afresh():
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(2), st.Patience(1)])
    fit_config = FitConfig(two_layers(), replace(ADAM, trainable="2.*"), stopping)

    def run(earlier=None):
        spec = fit_config.worker_spec(lambda name: iris.TABLE.schema.field(name).type, "cpu", False)
        return Fit(fit_config, spec, earlier).run(LocalLauncher(spec, [iris.TABLE], 2))

    first = run()
    run(fit(st.MaxEpochs(1), model=two_layers(seed=1)))
    again = run()
    assert again.scores == first.scores
    assert_same_weights(again.last_model, first.last_model)
