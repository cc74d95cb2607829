import math
from dataclasses import replace
from itertools import count

import pytest
import torch
from torch import nn

import sparktrain as st
from sparktrain.driver import fit as fit_module
from sparktrain.driver import loop
from tests.support import arithmetic, iris
from tests.support.iris import CONFIG, Events, X, Y, assert_same_weights, fit, scripted, sgd


def test_max_epochs():
    events = Events()
    limit = st.MaxEpochs(5)
    result = fit(limit, listeners=[events])
    assert (result.total_epochs, result.reason, result.condition) == (5, "condition", limit)
    assert [score.epoch for score in result.scores] == [0, 1, 2, 3, 4]
    assert (len(events.runs), len(events.epochs), events.results) == (1, 5, [result])
    assert iris.validation_loss(result.best_model) == pytest.approx(result.best_score)
    assert not result.best_model.training and not result.last_model.training


@pytest.mark.parametrize("local_steps", [1, 4, 100])
@pytest.mark.parametrize("steps", [1, 12, 17])
def test_max_steps_ends_with_the_model_of_that_step_and_scores_it(steps, local_steps):
    """An epoch is 12 steps."""
    strategy = st.UpdatesStrategy(local_steps=local_steps)
    limit = st.MaxSteps(steps)
    config = sgd(0.1, shuffle=False)
    result = fit(st.MaxEpochs(2), limit, config=config, workers=1, strategy=strategy)
    batches = (arithmetic.batches(X[:120], Y[:120], 10) * 2)[:steps]
    expected = arithmetic.plain_loop(iris.linear(), config.optimizer, batches, config.loss)
    arithmetic.assert_same(result, expected)
    assert result.history[-1].score == pytest.approx(iris.validation_loss(expected))
    assert (result.condition, result.total_epochs) == (limit, steps // 12)
    assert (result.run.total_steps, result.run.total_rounds) == (steps, len(result.history))


@pytest.mark.parametrize(
    ("strategy", "optimizer_steps"),
    [(None, 11), (st.UpdatesStrategy.diloco(4), 11), (st.UpdatesStrategy.gradient_averaging(4), 4)],
)
def test_max_steps_means_the_same_rows_under_any_strategy(strategy, optimizer_steps):
    def linear_decay(optimizer, run):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: 1 - i / run.total_steps)

    result = fit(st.MaxSteps(11), config=sgd(1, schedule=linear_decay), strategy=strategy)
    assert result.history[-1].examples == 11 * 10 * 2
    assert result.history[-1].learning_rates[0] == pytest.approx(1 / optimizer_steps)


def test_raising_max_steps_goes_on_from_within_a_round(tmp_path):
    options = {"config": iris.ADAM, "workers": 1, "strategy": st.UpdatesStrategy(local_steps=5)}
    fit(st.MaxSteps(3), checkpoint_dir=tmp_path, **options)
    resumed = fit(st.MaxSteps(20), checkpoint_dir=tmp_path, **options)
    assert [p.iteration + 1 for p in resumed.history] == [3, 8, 12, 17, 20]
    assert_same_weights(resumed.last_model, fit(st.MaxSteps(20), **options).last_model)


def test_patience_at_rate_zero():
    result = fit(st.MaxEpochs(100), st.Patience(5), config=sgd(0))
    assert (result.total_epochs, result.best_epoch, result.condition) == (6, 0, st.Patience(5))


def test_max_loss_ends_a_diverging_fit():
    config = sgd(10, loss=nn.MSELoss(), labels="onehot")
    result = fit(st.MaxEpochs(5000), st.MaxLoss(7.5), config=config)
    assert result.condition == st.MaxLoss(7.5) and result.total_epochs < 5


def test_max_time_stops_in_mid_epoch_with_a_score(monkeypatch):
    events = Events()
    for module in (loop, fit_module):
        monkeypatch.setattr(module, "perf_counter", lambda: 10.0 * len(events.rounds))
    result = fit(st.MaxEpochs(100), st.MaxTime(35), listeners=[events])
    assert (result.condition, result.total_epochs) == (st.MaxTime(35), 1)
    assert [score.round for score in result.scores] == [2, 4]


@pytest.mark.parametrize(("epochs", "scored"), [(4, [1, 3]), (3, [1, 2])])
def test_max_epochs_is_checked_between_scores(epochs, scored):
    result = fit(st.MaxEpochs(epochs), every_epochs=2)
    assert (result.total_epochs, [score.epoch for score in result.scores]) == (epochs, scored)


def test_scoring_every_round_lets_patience_fire_in_mid_epoch():
    events = Events()
    result = fit(st.Patience(4), config=sgd(0), every_rounds=1, listeners=[events])
    expected = iris.validation_loss(iris.linear())
    assert [p.score for p in events.rounds] == pytest.approx([expected] * 5)
    assert (result.total_epochs, result.history[-1].epoch_done) == (1, False)


@pytest.mark.parametrize(
    ("values", "maximize", "best"),
    [
        ([0.1, 0.9, 0.5], True, 1),
        ([-3, -2, -1], True, 2),
        ([-1, -3, -2], False, 1),
        ([1, 2, 2], True, 1),
        ([math.nan, 1, math.inf], True, 1),
    ],
)
def test_the_best_model_is_the_first_with_the_best_finite_score(values, maximize, best):
    result = fit(st.MaxEpochs(3), score=scripted(*values), maximize=maximize)
    assert (result.best_epoch, result.best_score) == (best, values[best])
    assert_same_weights(result.best_model, fit(st.MaxEpochs(best + 1)).last_model)


def test_without_a_finite_score_the_best_model_is_the_last(caplog):
    result = fit(st.Patience(2), score=lambda model: math.nan, maximize=True)
    assert (result.best_score, result.best_epoch, result.total_epochs) == (None, None, 2)
    assert_same_weights(result.best_model, result.last_model)
    assert caplog.text.count("is nan, which is never the best") == 1


class Poison(st.TrainingListener):
    def __init__(self, iteration):
        self.iteration = iteration

    def on_gradient_calculation(self, step):
        if (step.worker, step.iteration) == (1, self.iteration):
            step.model.weight.grad.fill_(math.nan)


@pytest.mark.parametrize("bad_round", [0, 2, 3])
def test_nan_on_one_worker_discards_the_round(bad_round, caplog):
    events = Events()
    result = fit(st.MaxEpochs(5), listeners=[Poison(2 * bad_round + 1), events])
    assert (result.reason, result.condition) == ("condition", st.InvalidLoss())
    assert f"round {bad_round} gave a loss or an update that is not finite" in caplog.text
    assert result.total_epochs == len(events.epochs) == bad_round // 3
    assert (result.best_score is None) == (bad_round < 3)
    before = fit(st.MaxRounds(bad_round)).last_model if bad_round else iris.linear()
    assert_same_weights(result.last_model, before)


def test_the_first_listed_condition_wins_a_tie():
    epochs = st.MaxEpochs(1)
    rounds = st.MaxRounds(3)
    assert (fit(epochs, rounds).condition, fit(rounds, epochs).condition) == (epochs, rounds)
    # Here the tie arises only with the score that closes the fit.
    assert fit(st.TargetScore(100), st.MaxRounds(1)).condition == st.TargetScore(100)


def test_a_users_condition_reads_the_history():
    def two_hundred_rows(history):
        assert all(progress.records == () for progress in history)
        return history[-1].examples >= 200

    result = fit(two_hundred_rows, listeners=[st.GradientNormListener(1)])
    assert (result.condition, len(result.history)) == (two_hundred_rows, 5)


def test_without_validation_the_score_is_the_training_loss_since_the_last():
    result = fit(st.MaxEpochs(2), validation=None)
    losses = [progress.loss for progress in result.history]
    assert [s.value for s in result.scores] == pytest.approx(
        [sum(losses[:3]) / 3, sum(losses[3:]) / 3]
    )
    with pytest.raises(st.ConfigError, match="'accuracy' needs validation data"):
        fit(st.MaxEpochs(1), validation=None, score="accuracy")


def test_the_score_follows_a_loss_that_is_maximised():
    result = fit(st.MaxEpochs(3), config=replace(CONFIG, minimize=False))
    assert (result.best_epoch, result.best_score) == (2, max(s.value for s in result.scores))


def accuracy(model):
    return (model(X[120:]).argmax(1) == Y[120:]).float().mean()


def test_a_name_and_a_function_give_the_same_scores():
    def spoiling_its_copy(model):
        score = accuracy(model)
        model.weight.data.zero_()
        return score

    named = fit(st.MaxEpochs(3), score="accuracy")
    own = fit(st.MaxEpochs(3), score=spoiling_its_copy, maximize=True, validation=None)
    assert [s.value for s in own.scores] == pytest.approx([s.value for s in named.scores])
    assert named.best_score == max(s.value for s in named.scores)
    assert accuracy(own.best_model).item() == own.best_score


@pytest.mark.slow
def test_a_torchmetrics_score_knows_its_direction():
    from sklearn.metrics import cohen_kappa_score
    from torchmetrics.classification import MulticlassCohenKappa

    result = fit(st.MaxEpochs(4), score=MulticlassCohenKappa(3), workers=3)
    expected = cohen_kappa_score(Y[120:], result.best_model(X[120:]).argmax(1))
    assert result.best_score == max(s.value for s in result.scores) == pytest.approx(expected)
    assert result.best_score > result.scores[0].value


def test_a_score_must_be_one_number():
    with pytest.raises(st.ConfigError, match="must return one number"):
        fit(st.MaxEpochs(1), score=lambda model: model.bias, maximize=True)


class TwoWay(nn.Module):
    def __init__(self):
        super().__init__()
        self.kind = nn.Linear(4, 3)
        self.size = nn.Linear(3, 4)

    def forward(self, measures, species):
        return {"kind": self.kind(measures), "size": self.size(species)}


def test_a_model_with_several_inputs_and_outputs_stops_on_one_of_them():
    config = replace(
        CONFIG,
        features={"measures": "x", "species": "onehot"},
        labels={"kind": "y", "size": "x"},
        loss={"kind": nn.CrossEntropyLoss(), "size": nn.MSELoss()},
    )
    torch.manual_seed(0)
    patience = st.Patience(2, min_delta=0.1)
    result = fit(st.MaxEpochs(50), patience, model=TwoWay(), config=config, score="size/mse")
    sizes = result.best_model(X[120:], torch.eye(3)[Y[120:]])["size"]
    assert result.condition is patience
    assert result.best_score == pytest.approx(((sizes - X[120:]) ** 2).mean().item())


def test_a_round_reads_a_bounded_part_of_a_long_history(tmp_path):
    """Counted in reads, by entries that note each one."""
    reads = count()
    at_round = []

    class Watched(st.Progress):
        def __getattribute__(self, name):
            next(reads)
            return super().__getattribute__(name)

    earlier = fit(st.MaxEpochs(1))
    timings = earlier.history[0].timings
    state = earlier._state
    state.history += [Watched(round=n, score=9.0, timings=timings) for n in range(3, 3000)]
    state.counters.round = 3000
    events = Events(lambda progress: at_round.append(next(reads)))
    conditions = st.MaxRounds(3009), st.Patience(10**6)
    fit(*conditions, continue_from=earlier, checkpoint_dir=tmp_path, listeners=[events])
    assert at_round[-1] - at_round[2] < 20


def test_a_snapshot_does_not_copy_the_history():
    state = fit(st.MaxEpochs(1))._state
    savepoint = state.savepoint()
    assert savepoint.history is state.history
    state.history.append(st.Progress())
    assert len(savepoint.copy().history) == 3
