"""A setting that a fit changes is left as it was found."""

import copy

import pytest

from sparktrain.spark.overrides import overriding

pytestmark = pytest.mark.spark

NAME = "spark.sql.execution.arrow.maxRecordsPerBatch"


@pytest.mark.on("local", "connect")
@pytest.mark.parametrize("users", [None, "77"])
def test_the_last_of_overlapping_blocks_restores_it_even_after_an_error(spark, users):
    # `getActiveSession` makes a new object for a classic session at each call.
    twin = copy.copy(spark) if hasattr(spark, "_jsparkSession") else spark
    spark.conf.unset(NAME)
    if users:
        spark.conf.set(NAME, users)
    try:
        first = overriding(spark, NAME, "16")
        first.__enter__()
        with pytest.raises(ZeroDivisionError), overriding(twin, NAME, "16"):
            first.__exit__(None, None, None)
            assert spark.conf.get(NAME) == "16"
            raise ZeroDivisionError
        assert spark.conf.get(NAME, None) == users
    finally:
        spark.conf.unset(NAME)
