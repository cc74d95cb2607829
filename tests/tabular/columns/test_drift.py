"""Warnings of columns that have changed since training."""

import numpy as np
import pytest

from sparktrain.tabular.columns.drift import warn_of_drift
from tests.support.surveys import encoded, surveyed


def loans(seed, rows=200):
    random = np.random.default_rng(seed)
    return {
        "rate": random.uniform(0, 30, rows),
        "debt": random.lognormal(5, 3, rows),
        "rare": np.where(random.random(rows) < 0.9, np.nan, 1),
        "plan": random.choice(["a", "b", None], rows),
        "tags": [["x", "y"][: 1 + index % 2] for index in range(rows)],
    }


def test_like_rows_give_no_warning_even_if_they_are_few_or_sorted(caplog):
    schema, _ = surveyed(loans(0))
    for seed in range(1, 30):
        warn_of_drift(schema, encoded(schema, loans(seed, 20)), "the rows")
    first = loans(1, 20) | {"rate": np.linspace(0.2, 0.3, 20)}
    warn_of_drift(schema, encoded(schema, first), "the rows")
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("rate", lambda x: x / 100, "'rate' runs from 0.00"),
        ("rate", lambda x: x * 100, "'rate' runs from"),
        ("rate", lambda x: np.where(np.arange(200) < 190, np.nan, x), "missing in 95% of them"),
        ("plan", lambda x: ["gold"] * 200, "'plan' is new in 100% of them, against 0%"),
        ("plan", lambda x: [None] * 200, "'plan' is missing in 100%"),
        ("tags", lambda x: [[]] * 200, "'tags' is missing in 100%"),
    ],
)
def test_a_changed_column_is_named(caplog, name, change, message):
    schema, _ = surveyed(loans(0))
    new = loans(1)
    warn_of_drift(schema, encoded(schema, new | {name: change(new[name])}), "the rows")
    assert message in caplog.text and ";" not in caplog.text
