"""Scores that the user's own code returns."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import sparktrain as st
from sparktrain.core import watchdog
from sparktrain.driver.simulation import simulate
from sparktrain.driver.stopping.meaning import meaning_of_score
from sparktrain.model.metrics import validation_step
from sparktrain.tuning.study import check_same_meaning
from tests.support import blobs
from tests.support.scoring import scored
from tests.support.shards import Echo

ROWS = {"x": np.arange(50.0), "y": np.arange(50.0) % 7, "w": np.arange(50.0) % 3}
GAPS = np.abs(ROWS["x"] - ROWS["y"])


def gaps(model, batch):
    assert not model.training and not torch.is_grad_enabled()
    gap = (model(*batch.args) - batch.labels).abs()
    return {
        "tensor": gap,
        "column": gap[:, None],
        "list": gap.tolist(),
        "flags": (gap > 20).numpy(),
        "scalar": gap.mean(),
        "summed": st.Mean(gap[gap > 40].sum(), int((gap > 40).sum())),
        "unsummed": st.Mean(gap * (gap > 40), gap > 40),
        "never": st.Mean(0, 0),
    }


def by_step(step, names, **settings):
    return scored(ROWS, names, 5, batch_size=7, loss=nn.MSELoss(), validation_step=step, **settings)


def test_each_kind_of_value_is_the_mean_over_all_rows():
    expected = dict.fromkeys(("tensor", "column", "list", "scalar", "mae"), GAPS.mean())
    expected |= dict.fromkeys(("summed", "unsummed"), GAPS[GAPS > 40].mean())
    expected |= {"flags": (GAPS > 20).mean(), "never": math.nan}
    assert by_step(gaps, list(expected)) == pytest.approx(expected, nan_ok=True)


def test_values_by_row_take_the_rows_weights_and_masks():
    assert by_step(gaps, ["list", "unsummed"], weight="w") == pytest.approx(
        {
            "list": np.average(GAPS, weights=ROWS["w"]),
            "unsummed": np.average(GAPS, weights=ROWS["w"] * (GAPS > 40)),
        }
    )
    kept = ROWS["w"] > 0
    settings = {"loss": nn.MSELoss(), "validation_step": gaps, "label_masks": "kept"}
    found = scored({**ROWS, "kept": kept}, ["tensor"], **settings)
    assert found == pytest.approx({"tensor": GAPS[kept].mean()})


def test_the_steps_key_takes_the_place_of_a_metric_of_that_name():
    found = by_step(
        lambda model, batch: {"accuracy": 0.25, "val/loss": 2}, ["accuracy", "val/loss"]
    )
    assert found == {"accuracy": 0.25, "val/loss": 2}


def test_metrics_are_taken_in_eval_mode_after_a_step_that_samples():
    def sample(model, batch):
        return {"drawn": model.train()(*batch.args)}

    model = nn.Sequential(Echo(), nn.Dropout())
    assert by_step(sample, ["mae"], model=model) == pytest.approx({"mae": GAPS.mean()})


@pytest.mark.parametrize(
    ("returned", "words"),
    [
        (torch.ones(3), "Return a dict"),
        ({"bleu": torch.ones(3)}, r"'bleu' with the shape \[3\]"),
        ({"bleu": ["text"]}, "a list as 'bleu'"),
        ({"bleu": None}, "a NoneType as 'bleu'"),
        ({"blue": 1.0}, "Did you mean 'blue'"),
    ],
)
def test_what_is_no_score_is_refused(returned, words):
    with pytest.raises(st.ConfigError, match=words):
        by_step(lambda model, batch: returned, ["bleu"])


def hits(model, batch):
    return {
        "hits": model(*batch.args).argmax(dim=1) == batch.labels,
        "rows": st.Mean(len(batch), 1),
    }


def fit(model, config, **stopping):
    tables = (blobs.table(64), blobs.table(41, seed=1))
    return simulate(model, config, blobs.epochs(2, **stopping), *tables, workers=2)


def test_a_fit_stops_on_a_key_and_reports_them_all():
    config = blobs.config(validation_step=hits)
    result = fit(blobs.model(), config, score="hits", maximize=True, metrics=["accuracy"])
    scored_rounds = [progress for progress in result.history if progress.score is not None]
    assert result.best_score == max(progress.score for progress in scored_rounds)
    for progress in scored_rounds:
        assert progress.metrics.keys() == {"hits", "rows", "accuracy"}
        assert progress.score == progress.metrics["hits"]
        assert progress.score == pytest.approx(progress.metrics["accuracy"])

    beside_a_function = fit(blobs.model(), config, score=lambda model: 0.0, maximize=True)
    assert beside_a_function.history[-1].metrics["hits"] == result.history[-1].score


class WithSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = blobs.model()

    def forward(self, x):
        logits = self.inner(x)
        return {"logits": logits, "size": logits.square().mean()}


def test_a_scalar_of_forward_is_scored_on_the_validation_rows():
    result = fit(WithSize(), blobs.config(), score="size", maximize=False, metrics=["size"])
    x = torch.tensor(blobs.table(41, seed=1)["x"].to_pylist())
    assert result.best_score == pytest.approx(result.best_model(x)["size"].item(), rel=1e-5)
    assert result.best_score == min(score.value for score in result.scores)
    assert result.history[-1].metrics.keys() == {"size", "train_size"}


class NeverSteps(st.TrainingListener):
    def on_iteration_start(self, step):
        raise AssertionError("training began")


@pytest.mark.parametrize(
    ("stopping", "meant"),
    [
        ({"score": "hist", "maximize": True}, "hits"),
        ({"score": "sise", "maximize": False}, "size"),
        ({"metrics": ["acuracy"]}, "accuracy"),
        ({"metrics": ["left/acuracy"]}, "left/accuracy"),
    ],
)
def test_a_typo_is_caught_before_training(stopping, meant):
    config = replace(blobs.config(), validation_step=lambda model, batch: {"hits": 1})
    tables = (blobs.table(64), blobs.table(8))
    with pytest.raises(st.ConfigError, match=f"Did you mean '{meant}'"):
        simulate(WithSize(), config, blobs.epochs(1, **stopping), *tables, listeners=[NeverSteps()])


def test_the_direction_of_a_scalar_must_be_told():
    with pytest.raises(st.ConfigError, match="add maximize=True or maximize=False"):
        blobs.epochs(1, score="bleu")


def test_each_token_counts_as_progress_until_generating_looks_endless(monkeypatch):
    monkeypatch.setattr(validation_step, "MOST_CALLS", 3)
    dog = watchdog.Watchdog(60)
    moved = []

    def generate(model, batch):
        moved.clear()
        dog.has_moved()
        for _ in range(5):
            model(*batch.args)
            moved.append(dog.has_moved())
        return {"bleu": 0}

    by_step(generate, ["bleu"])
    assert moved == [True, True, True, False, False]


def test_trials_whose_step_or_groups_differ_do_not_compare():
    def meaning(factor=1, column="query"):
        config = blobs.config(
            validation_step=lambda model, batch: {"mrr": factor}, sampler=st.GroupSampler(column)
        )
        return meaning_of_score(blobs.model(), config, blobs.epochs(1, score="mrr"))

    check_same_meaning(meaning(), meaning(), 1)
    for other, name in ((meaning(2), "validation_step"), (meaning(column="day"), "GroupSampler")):
        with pytest.raises(st.ConfigError, match=f"in its {name}"):
            check_same_meaning(meaning(), other, 1)


@pytest.mark.spark
def test_evaluate_adds_all_that_the_step_returns(spark):
    step = {"validation_step": lambda model, batch: {"twice": 2 * batch.labels}}
    config = blobs.config(loss=nn.MSELoss(), **step)
    df = spark.range(25, numPartitions=2).selectExpr("float(id + 3) AS x", "float(id) AS y")
    assert st.evaluate(nn.Identity(), df, config) == pytest.approx({"loss": 9, "twice": 24})
