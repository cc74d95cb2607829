import sys

import pytest

from sparktrain.spark.async_job import error_summary


@pytest.mark.parametrize(
    ("cause", "is_environment"),
    [
        ("ModuleNotFoundError: No module named 'pyarrow'", True),
        ("PySparkRuntimeError: [PYTHON_VERSION_MISMATCH] Python in worker has different", True),
        ("ZeroDivisionError: division by zero", False),
    ],
)
def test_workers_with_another_python_are_told_of_this_one(cause, is_environment):
    summary = error_summary(Exception(f"An exception was thrown from the Python worker:\n{cause}"))
    assert summary.endswith(cause)
    assert ("PYSPARK_PYTHON" in summary and sys.executable in summary) == is_environment
