"""Columns of every type on their way from Spark, through a fit, `transform` and the export."""

from datetime import datetime

import numpy as np
import pandas as pd
import pytest
from pyspark.ml.feature import VectorAssembler
from pyspark.sql import functions as F

import sparktrain as st
from sparktrain.ml import TabularRegressor
from tests.support.customers import QUICK

pytestmark = pytest.mark.spark

# Each adds 1 to the label in about half of the rows.
SIGNALS = {
    "ratio": "a",
    "home": "named_struct('town', if(b > 0.5, 'NA', null), 'floor', id % 3)",
    "spent": "map('food', c, concat('k', id % 100), 1D)",
    "tags": "if(d > 0.5, array('new', 'sale'), array('sale'))",
    "review": "concat('item ', id, ' was ', if(e > 0.5, 'great', 'awful'))",
    "amount": "format_number(2000 * f, 2)",
    "at": "timestamp_ntz'2024-07-01 00:00' + make_dt_interval(id % 5, cast(24 * g AS int))",
}


@pytest.fixture
def in_new_york(spark):
    before = spark.conf.get("spark.sql.session.timeZone")
    spark.conf.set("spark.sql.session.timeZone", "America/New_York")
    yield spark
    spark.conf.set("spark.sql.session.timeZone", before)


def test_every_type_is_learned_from_and_has_one_prediction(in_new_york, tmp_path):
    draws = [f"pmod(xxhash64(id, '{name}'), 1000) / 1000 AS {name}" for name in "abcdefg"]
    label = " + ".join(f"if({name} > 0.5, 1, 0)" for name in "abcdefg")
    rows = in_new_york.range(3000, numPartitions=2).selectExpr("id", *draws)
    columns = (f"{text} AS `{name}`" for name, text in SIGNALS.items())
    rows = rows.selectExpr(*columns, "1e5 * (id % 7) AS income", f"{label} AS label")
    assembler = VectorAssembler(inputCols=["income", "ratio"], outputCol="features")
    rows = assembler.transform(rows.withColumn("income", F.col("income").cast("double")))
    rows = rows.drop("income", "ratio")
    model = TabularRegressor(**QUICK, maxEpochs=10).fit(rows)
    kinds = {name: model.roles[name].kind for name in model.inputCols}
    assert kinds == {
        "amount": "number",
        "at": "date",
        "features": "vector",
        "home": "struct",
        "review": "text",
        "spent": "map",
        "tags": "tags",
    }
    # A column that told nothing would leave an error of 0.5.
    assert model.validationMetrics["rmse"] < 0.4

    model.export(tmp_path)
    served = st.load_exported(tmp_path)
    some = rows.limit(12)
    instants = some.withColumn("at", F.col("at").cast("timestamp"))
    last = some.withColumn("at", F.expr("timestamp_ntz'9999-12-31 00:00'"))
    clocks, zoned, late = (model.transform(frame).collect() for frame in (some, instants, last))
    frame = pd.DataFrame([row.asDict() for row in clocks])
    aware = frame.assign(at=frame["at"].dt.tz_localize("America/New_York"))
    for given, expected in [
        (frame, clocks),
        (frame, zoned),
        (aware, clocks),
        (frame.assign(at=pd.Series([datetime(9999, 12, 31)] * 12, dtype=object)), late),
    ]:
        found = served.predict(given).prediction
        np.testing.assert_allclose(found, [row.prediction for row in expected], rtol=1e-9)
