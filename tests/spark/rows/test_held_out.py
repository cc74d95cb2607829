"""Splits by group, by time and of repeated rows, and which rows a later fit holds out."""

import pickle
from collections import Counter
from functools import partial

import pytest
import torch
from pyspark.sql import functions as F
from torch import nn

import sparktrain as st
from sparktrain.data import split
from sparktrain.ml import TabularClassifier, TorchClassifier
from sparktrain.spark.datasets import SparkDataset
from sparktrain.spark.rows import frames
from sparktrain.spark.trainer import prepare
from tests.support.watching import EmitFeatures, Mean, Watched

pytestmark = pytest.mark.spark


def trainer_of(epochs=1, engine="local", listeners=(), checkpoint_dir=None, **settings):
    defaults = {"features": "id", "labels": "id", "loss": nn.L1Loss(), "batch_size": 1000}
    return st.EarlyStoppingTrainer(
        Mean().double(),
        st.TrainingConfig(optimizer=partial(torch.optim.SGD, lr=0), **defaults | settings),
        st.EarlyStoppingConfig([st.MaxEpochs(epochs)]),
        cluster=st.Cluster(workers=2, engine=engine),
        listeners=listeners,
        checkpoint_dir=checkpoint_dir,
    )


def trained(frame, validation=None, after=None, epochs=1, **options):
    """How often each id is in the last epoch, and the result."""
    seen = Watched()
    epochs = after.total_epochs + 1 if after else epochs
    trainer = trainer_of(epochs, listeners=[EmitFeatures(), seen], **options)
    result = trainer.fit(frame, validation, continue_from=after)
    return Counter(seen.rows(epoch=epochs - 1)), result


def visits(spark, rows=200, partitions=2):
    """20 users, and 10 rows a day."""
    return spark.range(0, rows, 1, partitions).selectExpr(
        "id", "concat('u', id % 20) AS user", "date_add(date'2024-01-01', int(id div 10)) AS day"
    )


def test_whole_groups_validate_also_after_a_resume_and_in_a_grown_table(spark, tmp_path):
    by_user = st.Split(0.1, group="user")
    ids, first = trained(visits(spark), by_user, checkpoint_dir=tmp_path)
    assert list(Counter(row % 20 for row in ids).values()) == [10] * 18
    options = {"epochs": 2, "checkpoint_dir": tmp_path}
    assert trained(visits(spark, partitions=3), by_user, **options)[0] == ids
    grown, _ = trained(visits(spark, 300), after=first, seed=5)
    assert {row % 20 for row in grown} == {row % 20 for row in ids}


def today(frame, validation, warm_start):
    seen = Watched()
    trainer = trainer_of(listeners=[EmitFeatures(), seen], seed=5)
    trainer.fit(frame, validation, warm_start=warm_start)
    return set(seen.rows(epoch=0))


@pytest.mark.parametrize("validation", [0.2, st.Split(0.2, group="user")])
def test_a_warm_start_holds_out_yesterdays_rows_again(spark, tmp_path, validation):
    ids, first = trained(visits(spark), validation, checkpoint_dir=tmp_path)
    grown = today(visits(spark, 300), validation, tmp_path)
    assert {row for row in grown if row < 200} == set(ids) and 200 < len(grown) < 260
    with pytest.raises(st.ConfigError, match=r"warm_start held out Split\(0.2"):
        today(visits(spark, 300), 0.4, first)


def test_a_warm_start_from_a_directory_validates_on_no_day_that_was_trained_on(spark, tmp_path):
    by_day = st.Split(0.1, time="day")
    ids, _ = trained(visits(spark), by_day, checkpoint_dir=tmp_path)
    assert today(visits(spark, 190), by_day, tmp_path) == set(ids) == set(range(180))


def test_resident_workers_split_files_by_a_column_and_keep_a_ranking(spark, tmp_path):
    visits(spark).write.parquet(path := str(tmp_path / "visits"))
    ids, _ = trained(spark.read.parquet(path), st.Split(0.1, time="day"), engine="resident")
    assert sorted(ids) == list(range(180))
    ids, first = trained(spark.range(200), 0.2, engine="resident")
    assert {row for row in trained(spark.range(300), after=first)[0] if row < 200} == set(ids)


def test_the_latest_days_validate_and_never_a_day_that_was_trained_on(spark):
    ids, first = trained(visits(spark), st.Split(0.12, time="day"), engine="jobs")
    assert sorted(ids) == list(range(180))
    assert sorted(trained(visits(spark, 400), after=first)[0]) == list(range(350))
    assert sorted(trained(visits(spark, 190), after=first)[0]) == list(range(180))


def sides(frame, validation, **settings):
    """The ids that validate, without a fit."""
    spec = prepare(trainer_of(**settings), SparkDataset(frame, validation))[1]
    found = frames.SplitFrames(frame, validation, spec.plan)
    found.find_cut(st.Cluster())
    return Counter(row.c0 for row in found.drawn(found.draw).collect() if row.held_out)


@pytest.mark.parametrize(
    "time",
    ["timestamp_micros(id)", "to_timestamp_ntz(timestamp_micros(id))", f"id + {2**62}L", "id / 7"],
)
def test_times_of_each_type_are_told_apart(spark, time):
    frame = spark.range(0, 20, 1, 1).selectExpr("id", f"{time} AS t")
    assert sorted(sides(frame, st.Split(0.1, time="t"))) == [18, 19]


@pytest.mark.parametrize(
    ("kind", "column", "words"),
    [
        ("group", "nullif(id, 3)", "1 row.* column 'key' is null"),
        ("time", "if(id < 2, double('nan'), id)", "2 row.* null or NaN"),
        ("group", "7", "1 distinct value"),
        ("group", "array(id)", "one value a row"),
        ("time", "string(id)", "to_date"),
    ],
)
def test_a_key_that_cannot_split_is_refused(spark, kind, column, words):
    frame = spark.range(0, 20, 1, 1).selectExpr("id", f"{column} AS key")
    with pytest.raises(st.DataError, match=words):
        sides(frame, st.Split(0.1, **{kind: "key"}))


def repeated(spark, label="id % 300"):
    """300 rows, each 10 times, under weights that differ."""
    columns = ("id % 300 AS id", f"pmod(hash({label}), 2) AS y", "1 + id div 1500 AS w")
    return spark.range(0, 3000, 1, 2).selectExpr(*columns)


@pytest.mark.parametrize(
    ("label", "copies", "is_together"),
    [
        ("id % 300", None, True),
        ("id", None, False),
        ("id", "together", True),
        ("0", "apart", False),
    ],
)
def test_copies_stay_together_unless_their_labels_differ(spark, label, copies, is_together):
    held = sides(repeated(spark, label), st.Split(0.2, copies=copies), labels="y")
    assert held.total() == 600
    assert set(held.values()) == {10} if is_together else set(held.values()) <= {1, 2, 3}


def test_duplicates_stay_together_in_a_large_table_and_under_other_weights(spark, monkeypatch):
    monkeypatch.setattr(split, "_SMALL_BYTES", -1)
    monkeypatch.setattr(split, "_MOST_RANKED_ROWS", 0)
    ids, _ = trained(repeated(spark), 0.2, labels="y", weight="w")
    assert set(ids.values()) == {10}
    assert len(ids) == pytest.approx(240, abs=28)


def test_a_torch_stage_cannot_learn_repeated_coin_flips(spark):
    one_hot = "transform(sequence(0, 299), i -> double(i = id)) AS features"
    frame = repeated(spark).selectExpr(one_hot, "y AS label")
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(3)], score="accuracy")
    options = {"stopping": stopping, "cluster": st.Cluster(1, "local"), "learningRate": 0.05}
    result = TorchClassifier(validationFraction=0.2, **options).fit(frame).result
    assert result.history[-1].loss < 0.1
    assert result.best_score == pytest.approx(0.5, abs=0.2)


@pytest.mark.long
def test_a_tabular_stage_cannot_learn_repeated_coin_flips(spark):
    frame = repeated(spark).select(
        F.format_string("c%d", "id").alias("c"), F.col("y").alias("label")
    )
    stage = TabularClassifier(validationFraction=0.2, maxEpochs=10, cluster=st.Cluster(1, "local"))
    assert stage.fit(frame).validationMetrics["accuracy"] == pytest.approx(0.5, abs=0.2)


def test_a_table_without_copies_holds_out_the_lowest_hashes_as_checkpoints_expect(spark):
    frame = spark.range(0, 50, 1, 1).selectExpr("id % 25 AS id", "id AS y")
    lowest = frame.orderBy(F.expr("shiftrightunsigned(xxhash64(0L, 3, id, y), 11)")).limit(10)
    assert sides(frame, 0.2, labels="y") == Counter(row.id for row in lowest.collect())


@pytest.mark.parametrize("small_bytes", [-1, 2**20], ids=["on workers", "in Spark"])
def test_a_continued_fit_holds_out_the_same_rows(spark, monkeypatch, small_bytes):
    monkeypatch.setattr(split, "_SMALL_BYTES", small_bytes)
    ids, first = trained(spark.range(2000), 0.2)
    assert len(ids) == pytest.approx(1600, abs=40)
    again, second = trained(spark.range(2000), after=pickle.loads(pickle.dumps(first)), seed=1)
    assert (again, second.best_score) == (ids, first.best_score)
    grown, _ = trained(spark.range(3000), 0.2, after=second, seed=2)
    assert {row for row in grown if row < 2000} == set(ids)
    assert len(grown) == pytest.approx(2400, abs=120)


def test_a_continued_fit_takes_the_column_again_and_refuses_a_fraction(spark):
    frame = spark.range(0, 20, 1, 1).selectExpr("id", "id >= 15 AS late")
    _, first = trained(frame, "late")
    assert sorted(trained(frame, after=first)[0]) == list(range(15))
    with pytest.raises(st.ConfigError, match="would train on"):
        trained(frame.drop("late"), after=first)
    with pytest.raises(st.ConfigError, match="may have trained on"):
        trained(spark.range(30), 0.2, after=first)


def test_the_result_outlives_a_refused_call(spark):
    frame = spark.range(0, 20, 1, 1).selectExpr("id", "-id AS other")
    trainer = trainer_of()
    first = trainer.fit(frame, 0.2)
    calls = {
        "no column 'typo'": (frame, "typo"),
        "held out Split.0.2.": (frame, 0.3),
        "must be a Spark DataFrame": ([], None),
        "no training rows": (frame.where("id < 0"), None),
    }
    for words, arguments in calls.items():
        with pytest.raises(st.SparkTrainError, match=words):
            trainer.fit(*arguments, continue_from=trainer.result)
        assert trainer.result is first
    with pytest.raises(st.ConfigError, match="other columns"):
        trained(frame, after=first, features="other")
    assert trainer.fit(frame, continue_from=trainer.result).scores == first.scores


def test_trials_with_other_seeds_hold_out_the_same_groups(spark):
    seen = [Watched(), Watched()]

    def trainer_for(trial):
        return trainer_of(listeners=[EmitFeatures(), seen[trial.number]], seed=trial.number)

    st.tune(trainer_for, visits(spark), st.Split(0.2, group="user"), trials=2)
    assert sorted(seen[0].rows()) == sorted(seen[1].rows())
    assert len({row % 20 for row in seen[0].rows()}) == 16


@pytest.mark.on("connect")
def test_splits_on_connect(spark):
    assert sorted(trained(visits(spark), st.Split(0.1, time="day"))[0]) == list(range(180))
    ids, _ = trained(repeated(spark), 0.2, labels="y", engine="auto")
    assert list(ids.values()) == [10] * 240
