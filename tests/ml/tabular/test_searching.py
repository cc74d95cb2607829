"""Searching a tabular stage's Params, and refitting it on all its rows."""

from functools import partial

import numpy as np
import pytest
import torch
from optuna.pruners import NopPruner

import sparktrain as st
from sparktrain.ml import TabularRegressor
from sparktrain.ml.tabular import refitting
from sparktrain.resident.engine import ResidentEngine
from sparktrain.spark.rows.raw import RawRows
from tests.support import iris
from tests.support.customers import customers, frame_of, stage
from tests.support.pipelines import arrays

TABLE = customers(400)


def counting(monkeypatch, kind, name):
    calls, method = [], getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *given: calls.append(1) or method(*given))
    return calls


@pytest.mark.spark
def test_a_search_reads_the_table_once_and_its_params_give_its_model(spark, tmp_path, monkeypatch):
    raw = frame_of(spark, TABLE, tmp_path)
    given = stage(TabularRegressor, maxEpochs=2, hiddenLayers=None)
    surveys = counting(monkeypatch, RawRows, "fold")
    loads = counting(monkeypatch, ResidentEngine, "load")
    tuned = st.tune(given, raw, trials=4, pruner=NopPruner())
    assert (len(surveys), len(loads)) == (1, 1)
    assert list(tuned.to_pandas().state) == ["complete"] * 4
    assert tuned.study.trials[0].params["learningRate"] == given.getLearningRate()
    assert "dropout" not in tuned.best_params and not given.isSet("learningRate")
    plain = given.copy().setParams(**tuned.best_params).fit(raw)
    assert plain.bestScore == tuned.best_model.bestScore == tuned.study.best_value
    assert plain.validationMetrics == tuned.best_model.validationMetrics
    found, expected = (arrays(m.transform(raw), "prediction") for m in (tuned.best_model, plain))
    np.testing.assert_array_equal(found, expected)

    for words, (other, *validation) in {
        "validationFraction and": (given, 0.1),
        "keeps no checkpoints": (stage(checkpointDir=str(tmp_path)),),
        "or a tabular stage": (plain,),
    }.items():
        with pytest.raises(st.ConfigError, match=words):
            st.tune(other, raw, *validation)


@pytest.mark.spark
def test_a_refit_is_the_fit_of_all_rows_with_the_first_ones_metrics(spark, tmp_path):
    table = TABLE.assign(plan=TABLE.plan.mask(TABLE.id % 8 == 0, "held out"))
    raw = frame_of(spark, table, tmp_path)
    fixed = partial(stage, TabularRegressor, maxEpochs=2, batchSize=32, weightDecay=0.1)
    first, refitted = fixed().fit(raw), fixed(refit=True).fit(raw)
    assert (refitted.validationMetrics, refitted.bestEpoch) == (first.validationMetrics, 1)
    assert "held out" in set(refitted.categories("plan")) - set(first.categories("plan"))
    expected = fixed(validationIndicatorCol=None, validationFraction=0).fit(raw)
    assert expected.bestEpoch == 1
    refitted.save(str(tmp_path / "saved"))
    loaded = type(refitted).load(str(tmp_path / "saved"))
    np.testing.assert_array_equal(
        *(arrays(m.transform(raw), "prediction") for m in (loaded, expected))
    )


@pytest.mark.parametrize(
    ("rounds", "rates"),
    [(8, [0.4] * 6 + [0.2] * 3 + [0.1] * 3), (5, [0.4] * 6 + [0.2] * 2)],
    ids=["whole epochs", "within an epoch"],
)
def test_a_refit_lowers_the_rate_where_the_first_fit_did(rounds, rates):
    """An epoch has two steps on the training rows, and three on all."""

    def halving(optimizer, run):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    options = {"workers": 1, "strategy": st.UpdatesStrategy(local_steps=1)}
    config = partial(iris.sgd, 0.4, batch_size=50)
    scores = {"score": iris.scripted(2, 3, 3, 1, 2), "maximize": False}
    first = iris.fit(
        st.MaxEpochs(5), config=config(schedule=halving), rows=iris.TABLE[:100], **scores, **options
    )
    history = first.history[:rounds]
    stopping = refitting.stopping_after(history, 1.5)
    again = iris.fit(
        *stopping.conditions,
        every_epochs=stopping.every_epochs,
        config=config(schedule=partial(refitting.replayed, *refitting.rates_of(history))),
        rows=iris.TABLE,
        validation=None,
        **options,
    )
    assert [p.learning_rates[0] for p in again.history] == pytest.approx(rates)
    iris.assert_same_weights(again.best_model, again.last_model)
