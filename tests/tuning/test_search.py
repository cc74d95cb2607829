"""Searches on Arrow tables, which need no JVM."""

import gc
import logging
import math
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace

import optuna
import pytest
import torch
from optuna.pruners import NopPruner, ThresholdPruner
from optuna.samplers import GridSampler
from torch import nn
from torch.nn import functional as F

import sparktrain as st
from sparktrain.driver.simulation import simulate
from sparktrain.tuning.search import Search
from sparktrain.worker.local import LocalLauncher
from tests.support import blobs, faults
from tests.support.processes import Lender, Pool

TABLES = [blobs.table(60), blobs.table(30, seed=1)]


class ArrowTable:
    """Loads on the local engine, or in a pool's processes."""

    spark = None
    validates = True
    flag = None

    def __init__(self, tables=TABLES, pool=None):
        self.tables = tables
        self.pool = pool
        self.loads = 0

    def type_of(self, name):
        return self.tables[0].schema.field(name).type

    def on_executor(self, describe, cluster):
        return describe()

    @contextmanager
    def launcher(self, fit_config, spec, cluster):
        self.loads += 1
        if self.pool is None:
            yield LocalLauncher(spec, self.tables, 2), None
        else:
            self.pool.load(spec, self.tables)
            yield Lender(self.pool.engine), None


def search(trainer_for, trials, table=None, is_down=lambda error: False, **options):
    found = Search(trials, **{"pruner": NopPruner()} | options)
    return found.run(trainer_for, table or ArrowTable(), is_down)


def trainer(lr=0.1, epochs=2, score="loss", model=None, **options):
    """Its model's first weights come from no seed of its own."""
    config = blobs.config(optimizer=partial(torch.optim.SGD, lr=lr))
    stopping = blobs.epochs(epochs, score=score)
    return st.EarlyStoppingTrainer(model or nn.Linear(4, 2), config, stopping, **options)


def in_turn(*settings):
    """Trial i has the i-th settings."""
    return lambda trial: trainer(**settings[trial.suggest_int("i", trial.number, trial.number)])


def states(tuned):
    return list(tuned.to_pandas().state)


class Does(st.EarlyStoppingListener):
    def __init__(self, act):
        self.on_epoch = lambda progress: act()


def throw(error):
    raise error


def test_every_trial_equals_its_plain_fit_on_one_load():
    def arguments(width, batch_size):
        wide = width > 2
        scaled = lambda batch: (batch["x"] * width, batch["y"])  # noqa: E731
        return (
            lambda: nn.Sequential(nn.Linear(4, width), nn.Dropout(0.1), nn.Linear(width, 2)),
            blobs.config(batch_size=batch_size, collate=scaled),
            blobs.epochs(2 + wide),
        ), {"strategy": st.UpdatesStrategy.diloco(2) if wide else None}

    def trainer_for(trial):
        given, options = arguments(*(trial.suggest_categorical(*item) for item in grid.items()))
        trainers.append(st.EarlyStoppingTrainer(*given, **options))
        return trainers[-1]

    grid = {"width": [2, 5], "batch_size": [7, 16]}
    trainers = []
    table = ArrowTable()
    tuned = search(trainer_for, 24, table, sampler=GridSampler(grid))
    plain = {}
    for point in product(*grid.values()):
        given, options = arguments(*point)
        plain[point] = simulate(*given, *TABLES, workers=2, **options)
    for trial, ours in zip(tuned.study.trials, trainers, strict=True):
        expected = plain[tuple(trial.params.values())]
        blobs.assert_same_weights(ours.result.last_model, expected.last_model, tolerance=0)
        assert trial.intermediate_values == dict(enumerate((s.value for s in expected.scores), 1))
    best = min(plain, key=lambda point: plain[point].best_score)
    assert tuple(tuned.best_params.values()) == best
    blobs.assert_same_weights(tuned.best_result.best_model, plain[best].best_model, tolerance=0)
    assert (table.loads, len(trainers), tuned.reason) == (1, 4, "condition")


def test_a_maximised_score_sets_the_direction():
    tuned = search(in_turn(*({"lr": lr, "score": "accuracy"} for lr in (1e-6, 1, 1e-5))), 3)
    assert tuned.best_trial.number == tuned.study.best_trial.number == 1
    assert tuned.study.best_value == tuned.best_result.best_score > 0.8


def test_the_default_pruner_stops_bad_trials_and_keeps_the_best():
    rates = [0.1, 0.2, 0.15, 1e-4, 0.5, 1e-3]
    tuned = search(in_turn(*({"lr": lr, "epochs": 3} for lr in rates)), 6, pruner=None)
    table = tuned.to_pandas()
    assert table.index[table.state == "pruned"].tolist() == [3, 5]
    assert table.epochs.tolist() == [3, 3, 3, 1, 3, 1]
    assert tuned.best_params == {"i": 4}


def test_a_trial_that_ends_by_itself_at_a_bad_score_is_complete():
    tuned = search(in_turn({"epochs": 2}, {"epochs": 1}), 2, pruner=ThresholdPruner(upper=0))
    assert (states(tuned), tuned.best_trial.number) == (["pruned", "complete"], 1)


def test_if_all_are_pruned_the_best_of_those_is_returned():
    tuned = search(in_turn({"lr": 1e-4}, {"lr": 0.5}), 2, pruner=ThresholdPruner(upper=0))
    assert (states(tuned), tuned.best_trial.number) == (["pruned"] * 2, 1)


def test_trials_that_fail_are_recorded_and_the_search_goes_on():
    tuned = search(
        in_turn(
            {"model": nn.Linear(5, 2)},
            {"lr": 1e38},
            {"lr": -1},
            {"listeners": [faults.Sabotage(lambda: 1 / 0, 4)]},
            {"listeners": [Does(partial(throw, optuna.TrialPruned))]},
            {"lr": 1e-3},
        ),
        6,
    )
    assert states(tuned) == ["failed"] * 4 + ["pruned", "complete"]
    causes = ["shapes", "diverged", "learning rate", "ZeroDivisionError"]
    assert all(map(str.__contains__, tuned.to_pandas().error, causes))
    assert tuned.best_trial.number == 5


def test_if_every_trial_fails_the_first_error_is_raised_and_uses_up_nothing():
    study = optuna.create_study()
    with pytest.raises(st.TrainingError, match="trial 0 diverged"):
        search(in_turn({"lr": 1e38}, {"lr": -1}), 2, study=study)
    assert states(search(lambda _: trainer(), 2, study=study)) == ["failed"] * 2 + ["complete"] * 2


@pytest.mark.parametrize(
    ("trainer_for", "direction", "words"),
    [
        (lambda _: trainer(score="accuracy"), "minimize", "direction='maximize'"),
        (in_turn({}, {"score": "accuracy"}), "minimize", "the same score"),
        (lambda _: 0.5, "minimize", "returned a float"),
        (lambda _: trainer(checkpoint_dir="runs"), "minimize", "trial.number"),
    ],
    ids=["direction", "score", "objective", "checkpoint_dir"],
)
def test_a_conflict_ends_the_search(tmp_path, monkeypatch, trainer_for, direction, words):
    monkeypatch.chdir(tmp_path)
    study = optuna.create_study(direction=direction)
    with pytest.raises(st.ConfigError, match=words):
        search(trainer_for, 9, study=study)
    assert len(study.trials) <= 2


def test_a_cluster_that_is_down_ends_the_search_with_its_best():
    trainer_for = in_turn({}, {"listeners": [Does(lambda: 1 / 0)]})
    with pytest.raises(st.TrainingError) as caught:
        search(trainer_for, 9, is_down=lambda error: True)
    assert caught.value.result.total_epochs == 2


def test_an_interrupt_keeps_the_best_and_another_process_goes_on(tmp_path, caplog):
    def trainer_for(trial):
        stops = [Does(partial(throw, KeyboardInterrupt))] * (trial.number == 2)
        return trainer(trial.suggest_categorical("lr", rates), listeners=stops)

    def run():
        study = optuna.create_study(storage=storage, study_name="s", load_if_exists=True)
        for lr in rates[:3] if not study.trials else ():
            study.enqueue_trial({"lr": lr})
        return search(trainer_for, 4, study=study, sampler=last_rate)

    rates = [0.01, 0.5, 0.02, 0.03]
    last_rate = optuna.samplers.PartialFixedSampler({"lr": 0.03}, optuna.samplers.RandomSampler())
    journal = optuna.storages.journal.JournalFileBackend(str(tmp_path / "journal"))
    storage = optuna.storages.JournalStorage(journal)
    torch.manual_seed(1)
    first = run()
    assert (first.reason, first.best_params) == ("interrupted", {"lr": 0.5})
    torch.manual_seed(2)
    caplog.clear()
    second = run()
    assert states(second) == ["complete"] * 2 + ["interrupted"] + ["complete"] * 2
    assert [trial.params["lr"] for trial in second.study.trials] == [0.01, 0.5, 0.02, 0.02, 0.03]
    assert second.best_trial.number == 1
    blobs.assert_same_weights(second.best_result.best_model, first.best_result.best_model, 0)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_an_interrupted_grid_goes_on_and_trains_each_cell_once():
    def trainer_for(trial):
        stops = [Does(partial(throw, KeyboardInterrupt))] * (trial.number == 1)
        return trainer(trial.suggest_categorical("lr", rates), listeners=stops)

    rates = [0.01, 0.02, 0.03]
    study = optuna.create_study(sampler=GridSampler({"lr": rates}, seed=0))
    search(trainer_for, 10, study=study)
    tuned = search(trainer_for, 10, study=study)
    assert states(tuned) == ["complete", "interrupted", "complete", "complete"]
    assert sorted(study.trials[number].params["lr"] for number in (0, 2, 3)) == rates


def test_an_interrupt_before_any_score_is_raised():
    with pytest.raises(KeyboardInterrupt):
        search(lambda _: throw(KeyboardInterrupt), 2)


@pytest.mark.parametrize(("side", "rows"), [(0, 60), (1, 30), (1, 31)])
def test_a_study_does_not_go_on_with_other_rows(side, rows):
    study = optuna.create_study()
    search(in_turn({"lr": 1e-3}), 1, study=study)
    other = ArrowTable([blobs.table(rows, seed=2) if i == side else TABLES[i] for i in (0, 1)])
    with pytest.raises(st.DataError, match=f"other {('training', 'validation')[side]} rows"):
        search(in_turn({"lr": 1e-3}, {"lr": 1}), 2, other, study=study)
    assert study.best_trial.number == 0


@pytest.mark.slow
def test_rows_that_change_with_a_lost_worker_end_the_search_with_its_best(tmp_path):
    def change_rows():
        pool.source.tables = [TABLES[0], blobs.table(30, seed=2)]

    once = faults.Sabotage(faults.exit_worker, 4, tmp_path / "done")
    first = {"lr": 1e-3, "listeners": [Does(change_rows)]}
    study = optuna.create_study()
    with Pool(2, tmp_path, workers=2) as pool, pytest.raises(st.DataError) as caught:
        search(
            in_turn(first, {"lr": 1, "listeners": [once]}), 9, ArrowTable(pool=pool), study=study
        )
    assert caught.value.result.best_score == study.trials[0].value
    assert len(study.trials) == 2


def test_an_earlier_best_that_scores_worse_when_fitted_again_is_not_returned(caplog):
    study = optuna.create_study()
    search(in_turn({"lr": 1}), 1, study=study)
    tuned = search(in_turn({"lr": 1e-6}, {"lr": 0.1}), 2, study=study)
    assert (tuned.best_trial.number, study.best_trial.number) == (1, 0)
    assert "trial 0 scored" in caplog.text


class Scaled(nn.Module):
    def __init__(self, factor, width=2):
        super().__init__()
        self.factor = factor
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 2))

    def forward(self, x):
        return self.layers(x)

    def loss(self, output, labels):
        return self.factor * F.cross_entropy(output, labels)


def scaled_by(holder):
    return lambda output, labels: holder.factor * F.cross_entropy(output, labels)


LOSSES = {
    "attribute": lambda x, model: {"loss": nn.CrossEntropyLoss(label_smoothing=x)},
    "buffer": lambda x, model: {"loss": nn.CrossEntropyLoss(torch.tensor([x, 1]))},
    "partial": lambda x, model: {"loss": partial(F.cross_entropy, label_smoothing=x)},
    "closure": lambda x, model: {"loss": lambda o, y: x * F.cross_entropy(o, y)},
    "settings": lambda x, model: {"loss": scaled_by(SimpleNamespace(factor=x, other=id(model)))},
    "model": lambda x, model: {"loss": scaled_by(model)},
    "method": lambda x, model: {"loss": model.loss},
}


@pytest.mark.parametrize("settings", LOSSES.values(), ids=LOSSES)
def test_trials_are_ranked_by_their_loss_only_while_it_is_the_same(settings):
    def trainer_for(trial, score="loss"):
        factor = 0.5 if trial.number < 2 else 0.01
        model = Scaled(factor, width=2 + trial.number)
        config = blobs.config(**settings(factor, model))
        return st.EarlyStoppingTrainer(model, config, blobs.epochs(1, score=score))

    study = optuna.create_study()
    with pytest.raises(st.ConfigError, match=r"trial 2 differs .* in its loss") as caught:
        search(trainer_for, 9, study=study)
    assert caught.value.result.best_score == min(trial.value for trial in study.trials[:2])
    with pytest.raises(st.ConfigError, match=r"trial 3 differs .* in its loss"):
        search(trainer_for, 9, study=study)
    assert states(search(partial(trainer_for, score="accuracy"), 3)) == ["complete"] * 3


def test_a_pruner_is_not_given_scores_of_different_intervals():
    def trainer_for(trial):
        stopping = blobs.epochs(2, every_epochs=1 + trial.number)
        return st.EarlyStoppingTrainer(blobs.model(), blobs.config(), stopping)

    with pytest.raises(st.ConfigError, match="interval between scores"):
        search(trainer_for, 2, pruner=None)
    assert states(search(trainer_for, 2)) == ["complete"] * 2


@pytest.mark.long
@pytest.mark.parametrize("bad_rate", [math.inf, -1], ids=["diverges", "raises"])
def test_the_sampler_learns_to_avoid_settings_that_fail(bad_rate):
    def trainer_for(trial):
        return trainer(bad_rate if trial.suggest_float("x", 0, 1) > 0.5 else 0.1, epochs=1)

    def objective(trial):
        return math.inf if trial.suggest_float("x", 0, 1) > 0.5 else 0.0

    plain = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    plain.optimize(objective, 30)
    # Ten trials are drawn at random, and the four that raise before any score are not among them.
    failed = states(search(trainer_for, 34))[14:].count("failed")
    assert failed <= sum(trial.value == math.inf for trial in plain.trials[10:]) + 2 < 12


def test_a_seeded_study_that_goes_on_tries_new_settings():
    def trainer_for(trial):
        return trainer(trial.suggest_float("lr", 0.01, 0.5), epochs=1)

    study = optuna.create_study()
    for trials in (2, 4):
        search(trainer_for, trials, study=study, sampler=optuna.samplers.TPESampler(seed=0))
    assert len({trial.params["lr"] for trial in study.trials}) == 4


def test_the_driver_holds_one_result_however_many_trials_run():
    class Counts(st.EarlyStoppingListener):
        def on_start(self, run):
            alive.append(sum(result() is not None for result in results))

        def on_completion(self, result):
            results.append(weakref.ref(result))

    results = []
    alive = []
    gc.disable()
    try:
        rates = [0.1, 0.3, 1e-4, 1e38, 0.01, 0.5, 0.2]
        search(in_turn(*({"lr": lr, "listeners": [Counts()]} for lr in rates)), 7, pruner=None)
    finally:
        gc.enable()
    assert alive == [0] + [1] * 6


def test_the_result_shows_every_trial(capsys):
    tuned = search(in_turn({"lr": 0.1}, {"lr": -1}, {"lr": 0.5}), 3, progress=True)
    assert "3/3" in capsys.readouterr().err
    assert "2 complete, 1 failed" in repr(tuned)
    assert "i=2" in tuned._repr_html_()
    assert tuned.to_pandas().best_score[2] == tuned.best_result.best_score


@pytest.mark.slow
def test_the_plot_has_every_trials_curve():
    tuned = search(in_turn({"lr": 0.1}, {"lr": 0.5, "epochs": 3}), 2)
    drawn = sorted(list(line.get_ydata()) for line in tuned.plot().axes[0].lines)
    assert drawn == sorted(list(t.intermediate_values.values()) for t in tuned.study.trials)


@pytest.mark.slow
def test_each_trial_is_a_nested_mlflow_run(mlflow):
    logged = {"listeners": [st.MLflowListener("search")]}
    tuned = search(in_turn(logged, logged | {"lr": 1e38}), 2)
    runs = {run.info.run_name: run for run in mlflow.MlflowClient().search_runs(["0"])}
    parent = runs.pop("search")
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    found = {name: (run.info.status, run.data.params["i"]) for name, run in runs.items()}
    assert found == {"trial 0": ("FINISHED", "0"), "trial 1": ("FAILED", "1")}
    assert runs["trial 0"].data.metrics["best_score"] == tuned.best_result.best_score
    assert (parent.info.status, mlflow.active_run()) == ("FINISHED", None)


@pytest.mark.slow
def test_a_lost_worker_costs_no_trial_and_a_trial_that_kills_workers_only_itself(tmp_path):
    def trainer_for(trial):
        shift = trial.number % 3
        config = blobs.config(shuffle=False, collate=lambda b: (b["x"] + shift, b["y"]))
        return st.EarlyStoppingTrainer(
            blobs.model(), config, blobs.epochs(2), listeners=listeners[trial.number]
        )

    once = faults.Sabotage(faults.exit_worker, 4, tmp_path / "done")
    listeners = [[], [once], [faults.Sabotage(faults.exit_worker, 1)], [], []]
    with Pool(2, tmp_path, workers=2, max_retries=1) as pool:
        tuned = search(trainer_for, 5, ArrowTable(pool=pool))
    assert states(tuned) == ["complete", "complete", "failed", "complete", "complete"]
    scores = [trial.value for trial in tuned.study.trials]
    assert scores[:2] == scores[3:] and scores[0] != scores[1]
    assert len(pool.loads()[0]) == 1


def test_searches_in_threads_begin_with_the_weights_of_a_search_alone():
    def first_weights(delay):
        drawn = []

        def trainer_for(_):
            first = nn.Linear(4, 4)
            time.sleep(0.01)  # Another thread gets its turn between two draws.
            drawn.append(nn.Sequential(first, nn.Linear(4, 2)))
            return trainer(model=drawn[-1])

        time.sleep(delay)
        search(trainer_for, 3)
        return drawn

    torch.manual_seed(5)
    expected = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    with ThreadPoolExecutor(3) as pool:
        for models in pool.map(first_weights, [0, 0, 0.05]):
            assert len(models) >= 3
            for model in models:
                blobs.assert_same_weights(model, expected, 0)
