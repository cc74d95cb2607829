"""Expected weights come from plain PyTorch, with the optimizer carried over by hand."""

import copy
import math
import pickle
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import sparktrain as st
from sparktrain.core.storage.directory import Directory
from sparktrain.data.split import Draw, Method
from sparktrain.driver.checkpoint.best import load_best
from sparktrain.driver.validation_split import follow, record
from sparktrain.driver.warm_start import earlier_fit
from tests.driver.checkpoint import test_format_1, test_format_2
from tests.support import arithmetic, iris, stateful
from tests.support.arithmetic import assert_same, batches, take_steps
from tests.support.iris import ADAM, X, Y, assert_same_weights, fit, scripted, two_layers

TODAY = iris.TABLE[40:100]
ALONE = {"workers": 1, "strategy": st.UpdatesStrategy(local_steps=4)}


def adam(lr, **settings):
    return replace(ADAM, optimizer=partial(torch.optim.Adam, lr=lr), shuffle=False, **settings)


def cosine(optimizer, run):
    return lr_scheduler.CosineAnnealingLR(optimizer, run.total_steps)


def decaying(optimizer, run):
    return lr_scheduler.ExponentialLR(optimizer, 0.9)


@pytest.mark.parametrize("source", ["result", "directory", "pickle"])
@pytest.mark.parametrize("given", [two_layers(seed=1), partial(two_layers, seed=1)])
def test_a_new_fit_begins_from_the_best_weights_and_the_optimizers_state(tmp_path, source, given):
    second_is_best = {"score": scripted(2, 1, 3), "maximize": False, "checkpoint_dir": tmp_path}
    first = fit(st.MaxEpochs(3), model=two_layers(), config=adam(0.05), **second_is_best, **ALONE)
    sources = {"result": first, "directory": tmp_path, "pickle": pickle.loads(pickle.dumps(first))}
    options = {"model": given, "config": adam(0.01), "rows": TODAY, "warm_start": sources[source]}
    second = fit(st.MaxEpochs(1), **options, **ALONE)

    model = two_layers()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    train = partial(take_steps, model, optimizer, loss=ADAM.loss)
    best = copy.deepcopy(train(batches(X[:120], Y[:120], 10) * 2).state_dict())
    train(batches(X[:120], Y[:120], 10)).load_state_dict(best)
    optimizer.param_groups[0]["lr"] = 0.01
    assert_same(second, train(batches(X[40:100], Y[40:100], 10)))
    assert [(p.epoch, p.round) for p in second.history] == [(0, 0), (0, 1)]
    assert second.best_score == pytest.approx(iris.validation_loss(model))
    assert_same_weights(fit(st.MaxEpochs(1), **options, **ALONE).last_model, second.last_model)


def test_every_day_has_a_whole_schedule_and_its_own_patience():
    options = {"config": adam(0.1, schedule=cosine), "strategy": st.UpdatesStrategy(local_steps=1)}
    curve = [0.05 * (1 + math.cos(math.pi * step / 4)) for step in range(4)]
    result = None
    for day in range(5):
        rows = iris.TABLE[10 * day : 10 * day + 40]
        worse = {"score": scripted(day + 0.5, day), "maximize": False}
        limits = (st.MaxEpochs(2), st.Patience(1))
        result = fit(*limits, rows=rows, warm_start=result, **worse, **options)
        assert [p.learning_rates[0] for p in result.history] == pytest.approx(curve)
        assert result.best_score == day


def recommender(ids, sparse=False, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Embedding(ids, 3, sparse=sparse), nn.Flatten(), nn.Linear(3, ids))


def next_ids(ids):
    x = torch.arange(16).reshape(16, 1) * 3 % ids
    return x, (x[:, 0] + 1) % ids


OPTIMIZERS = {
    "Adam": (partial(torch.optim.Adam, lr=0.05), False),
    "momentum": (partial(torch.optim.SGD, lr=0.1, momentum=0.9), False),
    "Rprop": (partial(torch.optim.Rprop, lr=0.02), False),
    "Adagrad": (partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.3), True),
    "SparseAdam": (partial(torch.optim.SparseAdam, lr=0.05), True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("as_function", [False, True])
def test_new_rows_of_an_embedding_are_as_if_their_ids_had_never_occurred(name, as_function):
    optimizer, sparse = OPTIMIZERS[name]

    def table(ids):
        model = nn.Sequential(nn.Embedding(ids, 1, sparse=sparse), nn.Flatten())
        model[0].weight.data.copy_(torch.arange(float(ids))[:, None].sin())
        return model

    days = [(x, y[:, None].float()) for x, y in map(next_ids, (5, 8))]
    result = None
    for ids, day in zip((5, 8), days, strict=True):
        model = partial(table, ids) if as_function else table(ids)
        rows = arithmetic.table(*day)
        result = arithmetic.fit(model, rows, optimizer=optimizer, warm_start=result)
    steps = batches(*days[0]) + batches(*days[1])
    assert_same(result, arithmetic.plain_loop(table(8), optimizer, steps))


@pytest.mark.parametrize("frozen", [None, "2.*"])
@pytest.mark.parametrize("workers", [2, 3])
def test_what_scores_the_ids_grows_with_them(frozen, workers):
    def with_names(ids):
        model = recommender(ids, seed=ids)
        model[0].weight.data.copy_(torch.arange(3.0 * ids).reshape(ids, 3).sin())
        model.register_buffer("names", torch.arange(2 * ids))
        return model

    def day(ids, lr, **options):
        settings = {"loss": nn.CrossEntropyLoss(), "workers": workers, "trainable": frozen}
        rows = arithmetic.table(*next_ids(ids))
        model = with_names(ids)
        return arithmetic.fit(model, rows, optimizer=arithmetic.adam(lr), **settings, **options)

    first = day(5, 0.1)
    found = day(8, 0.0, warm_start=first).best_model.state_dict()
    for name, own in with_names(8).state_dict().items():
        old = first.best_model.state_dict()[name]
        torch.testing.assert_close(found[name], torch.cat([old, own[len(old) :]]))


def test_another_model_is_refused_by_name():
    rows = arithmetic.table(*next_ids(5))
    train = partial(arithmetic.fit, rows=rows, loss=nn.CrossEntropyLoss())
    first = train(recommender(6))
    more_classes, longer = recommender(6), recommender(6).append(nn.Linear(6, 6))
    more_classes[2] = nn.Linear(3, 7)
    for model, name in ((recommender(5), "0.weight"), (more_classes, "2.bias"), (longer, "3.bias")):
        with pytest.raises(st.ConfigError, match=f"another model: '{name}'"):
            train(model, warm_start=first)


def test_wrong_arguments_are_refused(tmp_path):
    first = fit(st.MaxEpochs(1))
    for words, arguments in {
        "Give one": {"warm_start": first, "continue_from": first},
        "or its checkpoint_dir": {"warm_start": first.best_model},
        "no checkpoint in": {"warm_start": tmp_path / "missing"},
        "warm_start= also takes a directory": {"continue_from": tmp_path},
    }.items():
        with pytest.raises(st.ConfigError, match=words):
            fit(st.MaxEpochs(1), **arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (adam(0.05, trainable="2.*"), adam(0.05)),
        (adam(0.05), adam(0.05, trainable="2.*")),
        (iris.sgd(0.1), adam(0.05)),
        [replace(ADAM, optimizer=stateful.ScheduleFree)] * 2,
    ],
)
def test_a_state_that_does_not_fit_starts_afresh(before, after, caplog):
    first = fit(st.MaxEpochs(2), model=two_layers, config=before)
    second = fit(st.MaxEpochs(1), model=two_layers, config=after, warm_start=first)
    assert "state starts afresh" in caplog.text
    anew = fit(st.MaxEpochs(1), model=first.best_model.requires_grad_(), config=after)
    assert_same_weights(second.last_model, anew.last_model)


def test_training_goes_on_from_a_moving_average_and_not_from_the_raw_weights():
    first = fit(st.MaxEpochs(2), config=adam(0.05, ema=0.9))
    second = fit(st.MaxEpochs(1), config=adam(0.0), warm_start=first)
    assert_same_weights(second.last_model, first.best_model)


def test_a_function_must_build_the_same_frozen_weights(tmp_path):
    options = {"config": adam(0.05, trainable="2.*"), "rows": TODAY}
    first = fit(st.MaxEpochs(1), model=two_layers, checkpoint_dir=tmp_path, **options)
    for source in (first, tmp_path):
        for same in (two_layers, two_layers()):
            found = fit(st.MaxEpochs(1), model=same, warm_start=source, **options).best_model
            assert_same_weights(found[0], two_layers()[0])
        with pytest.raises(st.ConfigError, match=r"another model: '0\.bias'"):
            fit(st.MaxEpochs(1), model=partial(two_layers, seed=1), warm_start=source, **options)


def test_it_resumes_from_its_own_checkpoints_and_no_others(tmp_path):
    config = replace(ADAM, schedule=cosine)
    first = fit(st.MaxEpochs(2), config=config, checkpoint_dir=tmp_path / "yesterday")
    today = {"config": config, "rows": TODAY, "warm_start": first}
    whole = fit(st.MaxEpochs(3), **today)
    today["checkpoint_dir"] = tmp_path / "today"
    iris.interrupted_fit(st.MaxEpochs(3), in_round=2, **today)
    resumed = fit(st.MaxEpochs(3), **today | {"warm_start": tmp_path / "yesterday"})
    assert (resumed.run.first_round, resumed.scores) == (2, whole.scores)
    assert_same_weights(resumed.last_model, whole.last_model)
    assert_same_weights(st.load_best(tmp_path / "today", iris.linear()), whole.best_model)
    for other in (
        {"warm_start": whole},
        {"warm_start": None},
        {"checkpoint_dir": tmp_path / "yesterday"},
    ):
        with pytest.raises(st.ConfigError, match=r"another run.* warm_start.* new directory"):
            fit(st.MaxEpochs(3), **today | other)


@pytest.mark.parametrize("given", test_format_2.MODELS)
def test_a_directory_of_format_2_is_a_warm_start(given):
    stored = test_format_2
    table, directory = arithmetic.table(stored.X, stored.Y), stored.STORED / given
    options = {"optimizer": stored.ADAGRAD, "strategy": st.UpdatesStrategy.diloco(1, 0.7, 0.5)}
    result = arithmetic.fit(stored.MODELS[given], table, warm_start=directory, **options)
    torch.testing.assert_close(result.last_model.state_dict(), stored.plain_pytorch(4)[0])


def test_a_directory_of_format_1_is_a_warm_start():
    stored = test_format_1
    rows = arithmetic.table(stored.X, stored.Y)
    options = {"optimizer": arithmetic.adam(0.02), "trainable": "2.*", "warm_start": stored.STORED}
    result = arithmetic.fit(stored.network(1), rows, **options)
    torch.testing.assert_close(result.last_model.state_dict(), stored.plain_pytorch(4)[0])


def test_rows_that_it_trained_on_cannot_validate():
    first = fit(st.MaxEpochs(1))
    with pytest.raises(st.ConfigError, match="warm_start held out other rows"):
        fit(st.MaxEpochs(1), rows=iris.TABLE[30:], validation=iris.TABLE[:30], warm_start=first)


# What continue_from leaves to warm_start


def test_a_schedule_cannot_be_added_to_a_continued_fit():
    first = fit(st.MaxEpochs(2))
    with pytest.raises(st.ConfigError, match=r"no schedule.* 12 steps .* warm_start="):
        fit(st.MaxEpochs(3), config=iris.sgd(0.1, schedule=decaying), continue_from=first)
    result = fit(st.MaxRounds(1), config=iris.sgd(0.1, schedule=decaying), warm_start=first)
    assert result.history[0].learning_rates == pytest.approx([0.1 * 0.9])
    with pytest.raises(st.ConfigError, match=r"had ExponentialLR.* warm_start="):
        fit(st.MaxEpochs(3), config=iris.sgd(0.1, schedule=cosine), continue_from=result)


def test_an_added_schedule_that_has_not_begun_is_the_same_fit():
    config = iris.sgd(0.1, schedule=lambda o, _: lr_scheduler.MultiStepLR(o, [14]))
    second = fit(st.MaxEpochs(3), config=config, continue_from=fit(st.MaxEpochs(2)))
    assert_same_weights(second.last_model, fit(st.MaxEpochs(3), config=config).last_model)


def test_only_the_same_rows_stretch_a_schedule():
    config = iris.sgd(0.1, schedule=cosine)
    first = fit(st.MaxEpochs(1), config=config)
    with pytest.raises(st.ConfigError, match=r"end of its curve.* warm_start="):
        fit(st.MaxEpochs(2), config=config, rows=TODAY, continue_from=first)
    stretched = fit(st.MaxEpochs(2), config=config, continue_from=first).history[3]
    assert stretched.learning_rates == pytest.approx([0.05 * (1 + math.cos(math.pi * 7 / 12))])
    stopped = iris.interrupted_fit(st.MaxEpochs(2), in_round=3, config=config)
    assert fit(st.MaxEpochs(2), config=config, rows=TODAY, continue_from=stopped).total_epochs == 2


@pytest.mark.parametrize("argument", ["continue_from", "warm_start"])
def test_an_edited_model_is_refused(argument):
    first = fit(st.MaxEpochs(2), score=scripted(1, 2), maximize=False)
    again = partial(fit, st.MaxEpochs(3), **{argument: first})
    shrunk, pruned = copy.deepcopy(first.best_model), iris.linear(1)
    for parameter in shrunk.parameters():
        parameter.data *= 0.5
    pruned.load_state_dict(first.last_model.state_dict())
    pruned.weight.data[0] = 0
    for edited in (shrunk, pruned):
        with pytest.raises(st.ConfigError, match=r"'weight'.* differ.* warm_start="):
            again(model=edited)
    for unedited in (first.best_model, first.last_model, iris.linear(1)):
        assert_same_weights(again(model=unedited).last_model, again().last_model)


def test_an_edited_model_is_refused_beside_a_directory(tmp_path):
    first = fit(st.MaxEpochs(1), checkpoint_dir=tmp_path)
    again = partial(fit, st.MaxEpochs(1), warm_start=tmp_path)
    for model in (first.best_model, load_best(Directory(tmp_path), iris.linear(1))):
        assert_same_weights(again(model=model).last_model, again().last_model)
        model.weight.data[0] = 0
        with pytest.raises(st.ConfigError, match=r"'weight' differ from warm_start's.* built anew"):
            again(model=model)


@pytest.mark.parametrize("source", ["result", "directory"])
def test_other_values_of_what_neither_fit_trains_are_refused(tmp_path, source):
    head = adam(0.05, trainable="2.*")
    first = fit(st.MaxEpochs(1), model=two_layers(), config=head, checkpoint_dir=tmp_path)
    earlier = first if source == "result" else tmp_path
    again = partial(fit, st.MaxEpochs(1), config=head, warm_start=earlier)
    refreshed, other_head = two_layers(), two_layers()
    refreshed[0].weight.data[0] = 1
    other_head[2].reset_parameters()
    for model in (refreshed, partial(copy.deepcopy, refreshed)):
        with pytest.raises(st.ConfigError, match=r"frozen parameters '0\.weight' have other"):
            again(model=model)
    for model in (other_head, two_layers):
        assert_same_weights(again(model=model).last_model, again(model=first.best_model).last_model)


def test_a_base_that_an_earlier_fit_trained_stays_from_day_to_day():
    result = whole = fit(st.MaxEpochs(1), model=two_layers())
    for _ in range(2):
        head = adam(0.05, trainable="2.*")
        result = fit(st.MaxEpochs(1), model=two_layers(), config=head, warm_start=result)
    assert_same_weights(result.best_model[0], whole.best_model[0])


@pytest.mark.parametrize(
    ("before", "words"),
    [
        (None, "no fraction"),
        (Draw(st.Split(0.2), Method.HASH, 0, "x, y"), r"held out Split\(0.2\)"),
        (Draw(st.Split(0.1), Method.HASH, 0, "y, x"), "other columns"),
    ],
)
def test_a_fraction_that_could_fall_on_trained_rows_of_any_table_is_refused(before, words):
    earlier = earlier_fit(None, fit(st.MaxRounds(1)))
    record(earlier.state.validation, before, None)
    with pytest.raises(st.ConfigError, match=f"{words}.* a boolean column.* without warm_start"):
        follow(Draw(st.Split(0.1), Method.HASH, 0, "x, y"), earlier, None)
