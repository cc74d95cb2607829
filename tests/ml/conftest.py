import pytest

from tests.support.pipelines import points, stored


@pytest.fixture
def frame(spark, tmp_path):
    return stored(spark, points(), tmp_path)
