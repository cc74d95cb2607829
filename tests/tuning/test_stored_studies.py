"""Each version stored its study by `search(spark, path, trials=2)`. Never rewrite them."""

import shutil
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import sparktrain as st

STORED = Path(__file__).parents[1] / "fixtures" / "studies"


def trainer_for(trial):
    """The first trial is the best. Its first weights come from the study's seed."""
    rate = 0.25 / (1 + trial.number)
    sgd = partial(torch.optim.SGD, lr=trial.suggest_float("lr", rate, rate))
    config = st.TrainingConfig(
        optimizer=sgd, loss=torch.nn.MSELoss(), features=["x"], labels="y", batch_size=128
    )
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(2)])
    cluster = st.Cluster(1, "local")
    return st.EarlyStoppingTrainer(torch.nn.Linear(1, 1), config, stopping, cluster=cluster)


def search(spark, path, trials):
    storage = JournalStorage(JournalFileBackend(str(path)))
    study = optuna.create_study(storage=storage, study_name="line", load_if_exists=True)
    rows = spark.range(0, 120, 1, 1).selectExpr("id % 60 / 64 AS x", "2 + id % 60 / 32 AS y")
    return st.tune(trainer_for, rows, 0.25, trials=trials, study=study)


@pytest.mark.spark
@pytest.mark.parametrize("version", ["0.2", "0.3"])
def test_it_goes_on_and_its_best_trial_scores_as_it_did(spark, tmp_path, version):
    tuned = search(spark, shutil.copy(STORED / f"{version}.jsonl", tmp_path), trials=3)
    assert list(tuned.to_pandas().state) == ["complete"] * 3
    assert tuned.best_trial.number == 0
    assert tuned.best_result.best_score == pytest.approx(tuned.best_trial.value, rel=1e-5)
