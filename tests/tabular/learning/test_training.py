"""The defaults train, and the manual gives them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score

import sparktrain as st
from sparktrain.tabular.columns.schema import Feature, Label, TableSchema
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.learning.training import plan
from tests.tabular.learning.fitting import fitted

SCHEMA = TableSchema([Feature("x", "number", edges=[0.0, 1.0])], [Label("y")])


def test_the_manual_gives_the_defaults_by_size():
    page = (Path(__file__).parents[3] / "docs" / "tables.md").read_text().replace(",", "")
    lines = re.findall(r"^\| \d[\d. |]*$", page.replace(" million", "000000"), re.MULTILINE)
    assert len(lines) == 4
    names = ["batch_size", "members", "weight_decay", "dropout", "patience", "max_epochs"]
    for line, workers in zip(lines, (1, 2, 2, 2), strict=True):
        rows, *given = map(float, line.strip("| ").split("|"))
        settings = plan(SCHEMA, Settings(), int(rows), workers).settings
        assert given == [getattr(settings, name) for name in names]


def test_a_large_table_is_scored_within_epochs_unless_the_patience_counts_those():
    planned = plan(SCHEMA, Settings(batch_size=1000), 1_200_000, 2)
    assert planned.stopping.every_steps == 600 // 3
    assert plan(SCHEMA, Settings(patience=3), 1_200_000, 2).stopping.every_steps is None
    assert plan(SCHEMA, Settings(), 100_000, 2).stopping.every_steps is None


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_a_large_table_stops_on_gains_under_a_thousandth(size):
    def stops(rows, losses):
        patience = plan(SCHEMA, Settings(), rows, 2).stopping.conditions[-1]
        return patience([st.Progress(score=size * loss) for loss in losses])

    slow = [1, 0.9998, 0.9996, 0.9994, 0.9992]
    assert stops(1_000_000, slow) and not stops(100_000, slow)
    assert not stops(1_000_000, [1, 0.9994, 0.9988, 0.9982, 0.9976])


@pytest.mark.parametrize("unit", [1e-12, 1e15])
def test_a_wide_row_trains_in_any_unit_of_the_label(unit):
    random = np.random.default_rng(0)
    vectors = random.uniform(-1, 1, (600, 2)) @ random.uniform(-0.5, 0.5, (2, 3000))
    labels = unit * vectors[:, 0]
    feature = Feature("v", "vector", width=3000, centers=[0.0] * 3000, spreads=[1.0] * 3000)
    network = fitted([feature], {"vectors": vectors}, labels, batch_size=32, max_epochs=6)
    assert r2_score(labels, network(vectors=torch.tensor(vectors).float())) > 0.9


def test_later_dates_keep_their_weekday_and_holiday_and_the_last_level():
    dates = pd.date_range("2010-01-01", "2019-12-31")
    days = (dates - pd.Timestamp(0)).days.to_numpy(float)
    is_holiday = (dates.month == 12) & (dates.day == 25)
    expected = 100 + 20.0 * (dates.year >= 2014) - 30 * (dates.dayofweek == 6) - 60 * is_holiday
    labels = np.array(expected) + np.random.default_rng(0).normal(0, 2, len(days))
    rows = len(days) * 4 // 5
    edges = np.linspace(days[0], days[rows - 1], 17).tolist()
    feature = Feature("day", "date", edges=edges, median=edges[8])
    network = fitted([feature], {"numbers": days[:, None]}, labels, max_epochs=15)
    errors = np.abs(network(numbers=torch.tensor(days[:, None]))[:, 0].numpy() - expected)[rows:]
    assert np.mean(errors) < 3 and errors[is_holiday[rows:]].max() < 30
