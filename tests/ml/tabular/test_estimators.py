"""TabularClassifier and TabularRegressor on Spark."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pyspark
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as F
from sklearn import metrics

import sparktrain as st
from sparktrain.ml import TabularClassifier, TabularRanker, TabularRegressor
from sparktrain.ml.tabular import preparing
from sparktrain.ml.tabular.estimators import prepare, sides_of
from sparktrain.ml.tabular.fitting import Training
from sparktrain.tabular.passes import VALIDATES
from tests.support.customers import FEATURES, QUICK, customers, frame_of, stage
from tests.support.pipelines import arrays

pytestmark = pytest.mark.spark

TABLE = customers()
_fitted = []


@pytest.fixture
def raw(spark, tmp_path):
    return frame_of(spark, TABLE, tmp_path)


@pytest.fixture
def model(raw):
    if not _fitted:
        _fitted.append(stage(thresholdMetric="f1").fit(raw))
    return _fitted[0].copy()


def test_the_classes_metrics_and_threshold_are_scikit_learns(model, raw):
    prediction, probability = arrays(model.transform(raw), "prediction", "probability")
    assert model.classes == ["no", "yes"] and sorted(model.inputCols) == FEATURES
    np.testing.assert_array_equal(prediction == "yes", probability[:, 1] > model.getThresholds()[1])
    truth = TABLE.churned[TABLE.held] == "yes"
    share = probability[TABLE.held, 1]
    precision, recall, _ = metrics.precision_recall_curve(truth, share)
    expected = {
        "loss": metrics.log_loss(truth, share),
        "auprc": metrics.average_precision_score(truth, share),
        "base_rate": truth.mean(),
        "f1": (2 * precision * recall / (precision + recall)).max(),
    }
    assert {name: model.validationMetrics[name] for name in expected} == pytest.approx(
        expected, 1e-4
    )
    assert expected["auprc"] > 0.85


def test_it_saves_without_a_pickle_and_its_export_agrees(model, spark, tmp_path, caplog):
    new = customers(60, seed=1).assign(plan=["gold"] * 50 + ["pro", None] * 5, age=np.nan)
    new.loc[0, ["visits", "pair"]] = ["1e12", None]
    PipelineModel([model]).save(str(tmp_path / "saved"))
    assert not list(tmp_path.rglob("*.pickle"))
    (loaded,) = PipelineModel.load(str(tmp_path / "saved")).stages
    assert (loaded.roles, loaded.validationMetrics) == (model.roles, model.validationMetrics)
    assert loaded.bestEpoch == model.bestEpoch and len(loaded.history) == len(model.history)
    scored = loaded.transform(frame_of(spark, new, tmp_path))
    assert "'age' is missing in 100% of them" in caplog.text and "'plan' is new" in caplog.text
    prediction, probability = arrays(scored, "prediction", "probability")
    model.export(tmp_path / "exported")
    found = st.load_exported(tmp_path / "exported").predict(new)
    np.testing.assert_allclose(np.stack(found.probability), probability, atol=1e-9)
    assert list(found.prediction) == list(prediction)


def test_the_columns_that_make_the_label_are_the_important_ones(model, raw):
    rises = model.permutationImportance(raw.orderBy("plan"))
    assert list(rises)[:2] == ["plan", "age"] and sorted(rises) == FEATURES
    assert rises["age"] > 4 * abs(rises["noise"])


@pytest.mark.long
def test_a_warm_start_begins_where_the_model_ended_and_learns_a_new_category(
    model, spark, tmp_path
):
    today = customers(seed=2)
    today.loc[:199, ["plan", "churned"]] = ["gold", "yes"]
    frame = frame_of(spark, today, tmp_path)
    stage(initialModel=model, maxEpochs=5).save(str(tmp_path / "stage"))
    nightly = TabularClassifier.load(str(tmp_path / "stage"))
    table = prepare(nightly, frame)
    before = model.evaluate(frame.where("held"))["loss"]
    still = Training(nightly.copy().setParams(learningRate=0, maxEpochs=1), table).trainer()
    assert still.fit(table.frame, table.validation).best_score == pytest.approx(before, 1e-4)
    warm = Training(nightly, table).fit()
    assert set(warm.categories("plan")) == {"basic", "plus", "pro", "gold"}
    assert warm.bestScore < before / 2 and warm.history[0].epoch == 0
    with pytest.raises(st.ConfigError, match=r"initialModel has hiddenLayers=\[16\]"):
        stage(initialModel=model, hiddenLayers=[4]).fit(frame)


def test_a_warm_start_draws_no_validation_rows_that_the_model_may_have_learned(
    model, raw, tmp_path
):
    model.setParams(validationIndicatorCol=None)
    others = {"seed": 7, "validationFraction": 0.0, "validationIndicatorCol": "held", "refit": True}
    for name, value in others.items():
        earlier = model.copy().setParams(**{name: value})
        nightly = stage(initialModel=earlier, validationIndicatorCol=None)
        with pytest.raises(st.ConfigError, match=f"initialModel has {name}=.*Indicator"):
            nightly.fit(raw)
    nightly.save(str(tmp_path / "stage"))
    with pytest.raises(st.ConfigError, match="initialModel has refit=True"):
        TabularClassifier.load(str(tmp_path / "stage")).fit(raw)


@pytest.mark.long
def test_the_timeline_counts_the_survey(raw):
    table = prepare(classifier := stage(maxEpochs=1), raw)
    timeline = Training(classifier, replace(table, seconds=1e6)).fit().result.timeline
    assert table.seconds > 0 and timeline["preparing"] > 1e6


@pytest.mark.long
def test_copies_that_differ_in_an_ignored_field_stay_on_one_side(spark, monkeypatch):
    monkeypatch.setattr(preparing, "_ROWS_A_GROUP", 100)
    columns = ["struct(id, id % 100 AS age) AS person", "id % 100 AS x", "id % 2 AS label"]
    classifier = TabularClassifier(ignoredCols=["person.id"])
    rows = prepare(classifier, spark.range(400).selectExpr(*columns)).frame.collect()
    assert len(rows) == 400 and len({(row[0][0], row[VALIDATES]) for row in rows}) == 100


def test_the_survey_is_one_pass_and_of_the_training_rows(spark, tmp_path):
    table = customers(2000).assign(same=1, rare=np.arange(2000) // 9)
    table.loc[table.held, ["age", "plan", "spent"]] = [999.0, "held", 0.0]
    read = spark.sparkContext.accumulator(0)

    def counted(batches):
        for batch in batches:
            read.add(len(batch))
            yield batch

    frame = frame_of(spark, table, tmp_path)
    params = {"featuresCols": None, "ignoredCols": ["ID", "churned"], "categoricalCols": "rare"}
    regressor = stage(TabularRegressor, maxCategories=50, **params)
    prepared = prepare(regressor, frame.repartition(3).mapInArrow(counted, frame.schema))
    assert read.value == len(table)
    direct = prepare(regressor, frame)
    assert (direct.schema, direct.checksum) == (prepared.schema, prepared.checksum)
    training = table[~table.held]
    features = {feature.name: feature for feature in prepared.schema.features}
    assert features["age"].edges[-1] == training.age.max()
    assert set(features["plan"].categories) == set(training.plan)
    assert len(features["rare"].categories) == 50
    assert prepared.schema.label.mean == pytest.approx(training.spent.mean(), abs=1)
    ignored = {name for name, role in prepared.roles.items() if role.kind == "ignored"}
    assert (ignored, prepared.rows, prepared.validation_rows) == ({"same"}, 1500, 500)


def test_the_metrics_are_of_the_rows_that_validated_though_each_read_differs(spark):
    """The labels are noise, which the model learns by heart. The rare one is the positive one."""
    columns = ["string(id DIV 2) AS x", "if(hash(id DIV 2) % 6 = 0, 'bad', 'good') AS label"]
    frame = spark.range(400).selectExpr(*columns, "hash(id DIV 2, 1) AS n")
    frame = frame.withColumn("now", F.udf(lambda: time.time(), "double").asNondeterministic()() % 1)
    params = {"score": "auc", "thresholdMetric": "f1", "validationFraction": 0.4}
    model = TabularClassifier(**QUICK, **params, maxEpochs=4).fit(frame)
    assert model.validationMetrics["auc"] == pytest.approx(model.bestScore)
    assert model.classes == ["good", "bad"] and "'bad'" in repr(model.validationMetrics)


def test_an_assembled_vector_a_struct_a_map_and_long_labels_as_spark_gives_them(spark, tmp_path):
    columns = {
        "income": "1e5 + 5e4 * sin(id)",
        "ratio": "pmod(hash(id), 1000) / 1000",
        "home": "named_struct('town', chr(97 + id % 3), 'rooms', id % 5)",
        "extras": "map('pool', id % 2)",
        "seen": "timestamp_ntz'2024-03-09 12:00' + make_interval(0, 0, 0, 0, int(id))",
        # PySpark 3.5 cannot give the schema of a DataFrame with an interval.
        "wait": "make_interval(0, 1)" if pyspark.__version__ >= "4" else "NULL",
        "label": f"{2**60} + int(pmod(hash(id), 1000) > 500)",
    }
    frame = spark.range(600).selectExpr(*(f"{text} AS {name}" for name, text in columns.items()))
    frame = VectorAssembler(inputCols=["income", "ratio"], outputCol="features").transform(frame)
    model = TabularClassifier(**QUICK, ignoredCols=["income", "ratio"], maxEpochs=10).fit(frame)
    assert model.inputCols == ["extras", "features", "home", "seen"]
    assert model.roles["wait"].kind == "ignored"
    rows = model.transform(frame.drop("wait")).collect()
    assert np.mean([row.prediction == row.label for row in rows]) > 0.95
    model.export(tmp_path / "exported")
    table = pd.DataFrame([row.asDict(recursive=True) for row in rows])
    found = st.load_exported(tmp_path / "exported").predict(table).probability
    np.testing.assert_allclose(np.stack(found), [row.probability for row in rows], atol=1e-9)


def test_quantiles_counts_and_ranks_in_one_pipeline_that_saves(spark, tmp_path):
    random = np.random.default_rng(0)
    table = customers(400).assign(years=random.uniform(0.5, 2, 400), query=np.arange(400) // 8)
    table["claims"] = random.poisson(table.years * table.age / 20)
    table["grade"] = (table.spent > 1e6) + (table.churned == "yes") * 1
    frame = frame_of(spark, table, tmp_path)
    usual = QUICK | {"featuresCols": ["plan", "age"], "maxEpochs": 3, "batchSize": 32}
    levels = {"objective": "quantile", "quantiles": [0.1, 0.5, 0.9], "labelCol": "spent"}
    counts = {"objective": "poisson", "exposureCol": "years", "monotoneConstraints": {"age": 1}}
    stages = [
        TabularRegressor(**usual, **levels),
        TabularRegressor(**usual, **counts, labelCol=["claims", "grade"], predictionCol="counts"),
        TabularRanker(**usual, labelCol="grade", groupCol="query", predictionCol="rank"),
    ]
    PipelineModel([each.fit(frame) for each in stages]).save(str(tmp_path / "saved"))
    loaded = PipelineModel.load(str(tmp_path / "saved"))
    names = ("prediction", "quantiles", "counts", "rank")
    median, quantiles, counts, rank = arrays(loaded.transform(frame), *names)
    np.testing.assert_array_equal(median, quantiles[:, 1])
    found = [model.evaluate(frame) for model in loaded.stages]
    losses = (
        metrics.mean_pinball_loss(table.spent, column, alpha=level)
        for column, level in zip(quantiles.T, levels["quantiles"], strict=True)
    )
    assert found[0]["pinball"] == pytest.approx(np.mean(list(losses)), 1e-4)
    is_covered = table.spent.between(quantiles[:, 0], quantiles[:, 2])
    assert found[0]["coverage"] == pytest.approx(is_covered.mean())
    expected = metrics.mean_poisson_deviance(table[["claims", "grade"]].stack(), counts.ravel())
    assert found[1]["poisson_deviance"] == pytest.approx(expected, 1e-4)
    grades, scores = table.grade.to_numpy().reshape(-1, 8), rank.reshape(-1, 8)
    judged = grades.any(axis=1)
    expected = metrics.ndcg_score(grades[judged], scores[judged], k=10)
    assert found[2]["ndcg@10"] == pytest.approx(expected, 1e-4) and expected > 0.9
    assert loaded.stages[2].validationMetrics.keys() == {"loss", "ndcg@10", "map@10", "mrr"}


@pytest.mark.long
def test_a_regressor_in_a_cross_validator_keeps_the_labels_unit(raw, tmp_path):
    regressor = TabularRegressor(
        **QUICK, labelCol="spent", featuresCols=["plan", "age"], maxEpochs=15
    )
    search = CrossValidator(
        estimator=Pipeline(stages=[regressor]),
        estimatorParamMaps=ParamGridBuilder().addGrid(regressor.embeddingSize, [3]).build(),
        evaluator=RegressionEvaluator(labelCol="spent", metricName="r2"),
        numFolds=2,
    ).fit(raw)
    assert search.avgMetrics[0] > 0.9
    (best,) = search.bestModel.stages
    assert abs(best.result.run.validation_rows - 90) <= 2
    assert best.module.categories.weight.shape[1] == 3
    best.export(tmp_path / "exported")
    found = st.load_exported(tmp_path / "exported").predict(TABLE).prediction
    np.testing.assert_allclose(
        found, arrays(best.transform(raw), "prediction")[0], rtol=0, atol=1e-6
    )


@pytest.mark.long
@pytest.mark.on("connect")
def test_weights_move_the_odds_and_a_checkpoint_resumes(spark, tmp_path):
    """The column says nothing, so the best probability is the weighted share of ones."""
    frame = spark.range(800).selectExpr("id % 2 AS x", "int(id % 10 < 2) AS y", "1 + y AS w")
    params = {"labelCol": "y", "weightCol": "w", "classWeights": [1, 2], "maxEpochs": 10}
    classifier = TabularClassifier(**QUICK, **params, checkpointDir=tmp_path, batchSize=40)
    scored = (first := classifier.fit(frame)).transform(frame)
    assert np.mean([row.probability[1] for row in scored.collect()]) == pytest.approx(0.5, abs=0.1)
    assert dict(scored.dtypes)["prediction"] == "double"
    assert classifier.fit(frame).result.run.first_round == len(first.history)


def test_sparks_evaluator_reads_the_raw_prediction(model, raw):
    scored = model.transform(raw.where("held")).withColumn("label", F.expr("int(churned = 'yes')"))
    auc = BinaryClassificationEvaluator().evaluate(scored)
    assert auc == pytest.approx(model.validationMetrics["auc"])


def test_a_label_or_an_ignored_field_is_left_out_of_its_struct(spark):
    frame = spark.range(1).selectExpr("struct(id, 1 AS age, true AS churned) AS person")
    classifier = TabularClassifier(labelCol="person.churned", ignoredCols=["person.id"])
    request = sides_of(classifier, frame)[0].request
    kept = [name for name in ("id", "age", "churned") if not request.leaves_out(["person", name])]
    assert (request.names, kept) == (["person"], ["age"])


def test_a_bad_cell_is_refused_or_missing(model, raw):
    bad = raw.withColumn("visits", F.expr("if(id = 4, '3 kg', visits)"))
    with pytest.raises(st.DataError, match=r"'visits' holds numbers, but '3 kg' .*handleInvalid"):
        stage().fit(bad)
    with pytest.raises(st.DataError, match="'age' holds 'inf', which is infinite"):
        stage().fit(raw.withColumn("age", F.expr("if(id = 4, double('inf'), age)")))
    assert prepare(stage(handleInvalid="keep"), bad).roles["visits"].kind == "number"
    empty = raw.withColumn("visits", F.expr("if(id = 4, null, visits)"))
    model.setParams(handleInvalid="keep", driftCheckRows=0)
    found, expected = (model.transform(f.where("id = 4")).first().probability for f in (bad, empty))
    assert found == expected


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"labelCol": "churn"}, "Did you mean 'churned'"),
        ({"featuresCols": ["churned"]}, "featuresCols has the label"),
        ({"validationIndicatorCol": "id"}, "Cast it to boolean"),
        ({"monotoneConstraints": {"age": 1}, "featuresCols": ["age"]}, "Set classOrder"),
        ({"validationFraction": 0.2}, "both set"),
        ({"labelCol": "joined", "featuresCols": ["age"]}, "must be one number, boolean or text"),
        ({"classOrder": ["yes", "maybe"], "featuresCols": ["age"]}, "holds 'no', which classOrder"),
    ],
)
def test_a_mistake_is_named(raw, params, message):
    with pytest.raises(st.SparkTrainError, match=message):
        stage(**params).fit(raw)
