"""What holds on every engine. The references come from plain PyTorch, or from `simulate`."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn

import sparktrain as st
from tests.support import blobs, complaints, faults
from tests.support.contracts import CONTRACTS, CountsItsSteps, assert_same_state, decay
from tests.support.faults import Events

pytestmark = pytest.mark.spark
Strategy = st.UpdatesStrategy
# A kind of session, and an engine.
ON_WORKERS = [("local", "resident"), ("local", "jobs"), ("local", "rounds"), ("connect", "jobs")]
EVERYWHERE = [("local", "local"), *ON_WORKERS]
# In make test, the test of a recovery runs this row.
MARKS = {"model state, gradients": pytest.mark.long}
# All samplers reach the engines the same way, and only groups change how the rows are dealt.
MARKS |= dict.fromkeys(["sampler by lengths", "sampler by classes"], pytest.mark.long)


def on(places):
    return pytest.mark.parametrize(("spark", "engine"), places, indirect=["spark"])


@cache
def reference(name, forgets):
    """With `forgets`, for workers that begin each round from a snapshot, with no state kept."""
    contract = CONTRACTS[name]
    if forgets:
        contract = replace(contract, strategy=replace(contract.strategy, snapshot_rounds=1))
    return contract.in_process(heard := Events()), heard


def assert_has_its_score(result):
    features, labels = map(torch.from_numpy, blobs.arrays(10, seed=1))
    loss = nn.functional.cross_entropy(result.best_model(features), labels)
    assert result.best_score == pytest.approx(loss.item(), abs=1e-5)


def scores_of(result):
    return [score.value for score in result.scores]


def assert_same_fit(found, heard, expected, expected_heard):
    assert_same_state(found, expected)
    assert scores_of(found) == pytest.approx(scores_of(expected), abs=1e-5)
    assert heard.events == expected_heard.events
    np.testing.assert_allclose(heard.records, expected_heard.records, atol=1e-5)


# In make test, Connect stands for both kinds of session on "jobs", which is the slowest engine.
@on([pytest.param(*p, marks=[pytest.mark.long] * (p == ("local", "jobs"))) for p in EVERYWHERE])
@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in CONTRACTS])
def test_an_engine_trains_as_one_process_does(spark, engine, name, tmp_path):
    contract = CONTRACTS[name]
    options = {"checkpoint_dir": tmp_path} if contract.resumes else {}
    heard = Events()
    if contract.resumes:
        contract.for_epochs(1).on_spark(spark, engine, heard, **options)
    result = contract.on_spark(spark, engine, heard, **options)
    if contract.resumes:
        seam = heard.events.index("start", 1)  # Where the first fit ends and the second starts.
        del heard.events[seam - 1 : seam + 1]

    assert result.run.engine == engine.replace("rounds", "jobs")
    forgets = engine == "rounds" and contract.strategy.optimizer_state == "keep"
    assert_same_fit(result, heard, *reference(name, forgets))
    assert len(heard.records) >= 8 * (CountsItsSteps in contract.listeners)
    if contract.resumes:
        assert_has_its_score(result)
    assert result.bytes_exchanged < contract.most_bytes


@on([*EVERYWHERE, ("executors", "resident")])
def test_two_workers_equal_one_process_on_the_joined_batch(spark, engine):
    config = blobs.config(optimizer=partial(torch.optim.SGD, lr=0.5), shuffle=False)
    model = blobs.model()
    events = Events()
    options = {"strategy": Strategy(local_steps=1), "listeners": [events]}
    trainer = blobs.trainer(model, config, engine=engine, **options)
    result = trainer.fit(blobs.frame(spark, 40), validation=blobs.frame(spark, 30, seed=1))

    blobs.assert_same_weights(model, blobs.model(), tolerance=0)
    features, labels = map(torch.from_numpy, blobs.arrays(40))
    held_out = [torch.from_numpy(array) for array in blobs.arrays(30, seed=1)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    scores = []
    for _ in range(2):
        for rows in torch.arange(40).split(20):
            optimizer.zero_grad()
            config.loss(model(features[rows]), labels[rows]).backward()
            optimizer.step()
        scores.append(config.loss(model(held_out[0]), held_out[1]).item())
    blobs.assert_same_weights(result.last_model, model)
    assert [score.value for score in result.scores] == pytest.approx(scores, abs=1e-5)
    assert events.events == [
        "start",
        *[("round", 0), ("round", 1), ("epoch", 0), ("round", 2), ("round", 3), ("epoch", 1)],
        ("completion", "condition"),
    ]


def shuffled_and_split(spark, engine):
    model = blobs.model(nn.Dropout(0.2), complaints.Complains())
    strategy = Strategy(local_steps=5, optimizer_state="average")
    options = {"strategy": strategy, "listeners": [CountsItsSteps(), heard := Events()]}
    stopping = st.EarlyStoppingConfig([st.MaxRounds(3)], every_rounds=3)
    trainer = blobs.trainer(model, blobs.config(schedule=decay), stopping, engine, **options)
    return trainer.fit(blobs.frame(spark, 200), validation=0.2), heard


@cache
def on_the_local_engine(spark):
    return shuffled_and_split(spark, "local")


@on(ON_WORKERS)
def test_shuffled_and_split_rows_train_and_warn_as_on_the_local_engine(spark, engine, caplog):
    expected, expected_heard = on_the_local_engine(spark)
    caplog.clear()
    result, heard = shuffled_and_split(spark, engine)
    assert complaints.logged(caplog) == [*complaints.WARNED, "on a worker: mine: 8 features"]
    assert result.run.validation_rows == expected.run.validation_rows
    assert_same_fit(result, heard, expected, expected_heard)


@on([("executors", "resident")])
def test_a_recovery_brings_back_all_that_changed_in_a_model(spark, engine, tmp_path):
    name = "model state, gradients"
    dies = faults.Sabotage(faults.exit_worker, 3, tmp_path / "done")
    result = CONTRACTS[name].on_spark(spark, engine, heard := Events(), dies)
    assert (tmp_path / "done").exists()
    assert_same_fit(result, heard, *reference(name, False))
    assert_has_its_score(result)
