"""What one walk over a plan's nodes finds."""

import pytest
from pyspark.sql import functions as F

from sparktrain.spark import adapters
from sparktrain.spark.plans import Plan

pytestmark = pytest.mark.spark

NOTHING = Plan(0)
SHUFFLES = Plan.SHUFFLES | Plan.WAITS


def plan_of(frame):
    return adapters.of(frame.sparkSession).plan(frame)


@pytest.fixture(params=["true", "false"], ids=["adaptive", "fixed"])
def rows(spark, request):
    before = spark.conf.get("spark.sql.adaptive.enabled")
    spark.conf.set("spark.sql.adaptive.enabled", request.param)
    yield spark.range(0, 100, 1, 2)
    spark.catalog.clearCache()
    spark.conf.set("spark.sql.adaptive.enabled", before)


def test_a_cache_hides_its_own_shuffle_and_no_other(spark, rows):
    cached = rows.repartition(3).cache()
    other = spark.range(100, 200)
    assert plan_of(cached.union(other)) == Plan.WAITS
    assert plan_of(cached.union(other.repartition(8))) == SHUFFLES
    assert plan_of(other.repartition(8).union(cached)) == SHUFFLES


def test_rows_are_added_also_behind_a_cache(rows):
    many = rows.selectExpr("explode(sequence(0, id)) AS n")
    assert plan_of(many) == Plan.ADDS_ROWS
    assert plan_of(many.cache().select("n")) == Plan.ADDS_ROWS | Plan.WAITS


def test_a_shuffle_is_found_after_the_query_has_run(rows):
    shuffled = rows.repartition(2)
    shuffled.collect()
    assert plan_of(shuffled) == SHUFFLES


def test_a_broadcast_and_a_subquery_wait_but_move_no_rows(spark, rows):
    assert plan_of(rows.join(F.broadcast(spark.range(5)), "id")) == Plan.WAITS
    assert plan_of(rows.where("id < (SELECT avg(id) FROM range(0, 9, 1, 2))")) == Plan.WAITS


def test_python_is_found(spark):
    rows = spark.range(4)
    assert plan_of(rows.select(F.udf(lambda x: x)("id"))) == Plan.RUNS_PYTHON
    mapped = rows.mapInArrow(lambda batches: batches, rows.schema)
    assert plan_of(mapped) == Plan.RUNS_PYTHON | Plan.ADDS_ROWS


def test_names_and_values_do_not_matter(spark):
    names = ["Exchange ", "InMemoryRelation", "Generate", "EvalPython"]
    rows = spark.range(4).select(*(F.concat("id", F.lit(name)).alias(name) for name in names))
    assert plan_of(rows) == NOTHING
    assert plan_of(rows.repartition(2).sortWithinPartitions(names[1])) == SHUFFLES


def test_a_plan_too_large_to_walk_may_do_anything(spark, monkeypatch):
    monkeypatch.setattr("sparktrain.spark.plans._MOST_NODES", 2)
    assert plan_of(spark.range(4).union(spark.range(5))) == ~NOTHING


def test_a_frame_that_was_looked_at_still_uses_a_later_cache(rows):
    frame = rows.selectExpr("id * 2 AS x")
    plan_of(frame)
    adapters.of(frame.sparkSession).estimated_bytes(frame)
    assert "InMemoryTableScan" in frame.cache()._jdf.queryExecution().executedPlan().toString()
