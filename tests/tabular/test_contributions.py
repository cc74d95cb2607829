"""Contributions beside Shapley values by brute force, from predictions for mixed raw rows."""

import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import sparktrain as st
from sparktrain.tabular import contributions
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.predictor import Predictor
from tests.support.customers import customers
from tests.support.predictors import FEATURES, policies, predictor_of, served
from tests.tabular.test_exported import STORED

# With an odd number of rows, a median is one row's value.
TABLE = policies(401).assign(age=lambda table: table.age.fillna(30))
TABLE = TABLE.assign(
    town=np.where(TABLE.index % 3, "Ulm", TABLE.town), extra=TABLE.age[::-1].values
)
NEW = TABLE[:3].assign(age=[np.nan, 1e9, 33], town=["Paris", None, "Köln"])


def typical(table, names):
    def of(column):
        is_ordered = column.dtype.kind in "bifM"
        return column.sort_values().iloc[len(column) // 2] if is_ordered else column.mode()[0]

    return {name: of(table[name]) for name in names}


def shapley(model, row, background, explained):
    """By the definition. `explained` gives one number for each row of predictions."""
    names = list(background)
    count = len(names)
    coalitions = [
        frozenset(some) for size in range(count + 1) for some in itertools.combinations(names, size)
    ]
    mixed = [{n: row[n] if n in some else background[n] for n in names} for some in coalitions]
    worth = dict(zip(coalitions, explained(model.predict(pd.DataFrame(mixed))), strict=True))
    values = {"(baseline)": worth[frozenset()]}
    for name in names:
        values[name] = sum(
            math.factorial(len(some))
            * math.factorial(count - len(some) - 1)
            / math.factorial(count)
            * (worth[some | {name}] - worth[some])
            for some in coalitions
            if name not in some
        )
    return values


def prediction(found):
    return found.prediction


def logarithm(found):
    return np.log(found.prediction)


def log_odds(found):
    return [math.log(second / first) for first, second in found.probability]


MODELS = {
    "squared error": ({}, prediction),
    "exposure": (
        {"labels": ["claims"], "exposure": "years", "network": {"objective": "poisson"}},
        logarithm,
    ),
    "quantiles": ({"network": {"objective": "quantile", "quantiles": [0.1, 0.6]}}, prediction),
    "monotone": ({"network": {"objective": "gamma", "monotone": {"sold": -1}}}, logarithm),
    "ranking": ({"labels": ["claims"], "network": {"objective": "ranking"}}, prediction),
    "two classes": (
        {"labels": ["risk"], "has_classes": True, "network": {"calibration": (0.8, 0.3)}},
        log_odds,
    ),
    "one column": ({"names": ["sold"]}, prediction),
}


@pytest.mark.parametrize("kind", MODELS)
def test_few_columns_get_their_exact_shapley_values(kind):
    settings, explained = MODELS[kind]
    model = served(predictor := predictor_of(TABLE, **settings))
    background = typical(TABLE, model.columns)
    if exposure := predictor.schema.exposure:
        assert exposure.mean == pytest.approx(TABLE.years.mean())
        background["years"] = exposure.mean
    for index, found in model.predict(NEW, contributions=True).contributions.items():
        expected = shapley(model, NEW.loc[index], background, explained)
        assert found == pytest.approx(expected, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("layers", [[], [9, 20]])
def test_so_they_do_for_any_number_of_layers(layers):
    usual = predictor_of(TABLE).network
    network = TabularNetwork(usual.schema, replace(usual.architecture, hidden_layers=layers))
    model = served(Predictor(network.eval()))
    (found,) = model.predict(NEW[:1], contributions=True).contributions
    assert found == pytest.approx(shapley(model, NEW.loc[0], typical(TABLE, FEATURES), prediction))


def test_of_many_classes_the_predicted_one_is_explained():
    predictor = predictor_of(TABLE.assign(claims=TABLE.shop % 3), ["claims"], has_classes=True)
    found = served(predictor).predict(TABLE[:50])
    # At these thresholds, the rows differ in their classes.
    predictor.thresholds = np.median(np.stack(found.probability), axis=0).tolist()
    model = served(predictor)
    found = model.predict(TABLE[:50], contributions=True).drop_duplicates("prediction")
    assert len(found) > 1
    for index, row in found.iterrows():

        def log_probability(mixed, place=int(row.prediction)):
            return np.log(np.stack(mixed.probability)[:, place])

        expected = shapley(model, TABLE.loc[index], typical(TABLE, FEATURES), log_probability)
        assert row.contributions == pytest.approx(expected)


def test_each_of_several_labels_has_its_map():
    model = served(predictor_of(TABLE, ["cost", "claims"]))
    maps = model.predict(NEW, contributions=True).contributions[1]
    assert len(maps) == 2
    for place, found in enumerate(maps):

        def label(mixed, place=place):
            return np.stack(mixed.prediction)[:, place]

        assert found == pytest.approx(shapley(model, NEW.loc[1], typical(TABLE, FEATURES), label))


def test_a_struct_a_vector_and_text_get_one_share_each():
    random = np.random.default_rng(0)
    columns = {
        "home": [
            {"town": town, "age": age} for town, age in zip(TABLE.zip, TABLE.age, strict=True)
        ],
        "wide": list(random.normal(size=(len(TABLE), 300))),
        "review": [
            " ".join(random.choice(list("abcdefgh"), 3)).replace(" ", "x ") for _ in TABLE.age
        ],
        "rare": np.where(TABLE.index % 4, np.nan, TABLE.age),
    }
    table = pd.DataFrame(columns).assign(cost=TABLE.cost)
    predictor = predictor_of(table, names=list(columns), text=["review"])
    home = dict(zip(("town", "age"), typical(TABLE, ["zip", "age"]).values(), strict=True))
    centers = np.array(predictor.schema.vectors[0].centers)
    background = {"home": home, "wide": centers, "review": "", "rare": np.nan}
    model = served(predictor)
    for index, found in model.predict(table[:2], contributions=True).contributions.items():
        assert found == pytest.approx(shapley(model, table.loc[index], background, prediction))
        assert abs(found["review"]) > 1


@pytest.fixture(scope="module")
def wide():
    names = [*FEATURES, "years", "claims", "extra"]
    return served(predictor_of(TABLE, names=names, network={"monotone": {"years": 1}}))


def test_more_columns_are_close_to_their_shapley_values(wide):
    background = typical(TABLE, wide.columns)
    rows = TABLE[:10]
    expected = pd.DataFrame(
        shapley(wide, row, background, prediction) for _, row in rows.iterrows()
    )
    found = pd.DataFrame(list(wide.predict(rows, contributions=True).contributions))
    np.testing.assert_allclose(found.pop("(baseline)"), expected.pop("(baseline)"))
    assert (found - expected).abs().sum().sum() < 0.05 * expected.abs().sum().sum()


def test_they_sum_to_the_prediction_keep_their_signs_and_ignore_the_batch(wide, monkeypatch):
    scored = wide.predict(TABLE, contributions=True)
    found = pd.DataFrame(list(scored.contributions))
    np.testing.assert_allclose(found.sum(axis=1), scored.prediction, rtol=1e-11)
    assert (found.years * np.sign(TABLE.years - TABLE.years.median()) > -1e-9).all()
    assert found.town[TABLE.town == "Ulm"].abs().max() < 1e-9 < found.town.abs().max()
    assert wide.predict(TABLE, contributions=True).equals(scored)
    monkeypatch.setattr(contributions, "_NUMBERS_AT_ONCE", 1)
    alone = wide.predict(TABLE[::-50], contributions=True).contributions
    np.testing.assert_allclose(pd.DataFrame(list(alone)), found[::-50], atol=1e-9)
    assert wide.predict(TABLE[:0], contributions=True).shape == (0, 2)


def test_a_stored_model_of_format_1_is_explained():
    model = st.load_exported(STORED / "export")
    features = json.loads((STORED / "export" / "model.json").read_text())["features"]
    background = {f["name"]: (f["categories"] or [f["median"]])[0] for f in features}
    background["joined"] = pd.Timestamp(background["joined"], unit="D").date()
    background |= {"member": bool(background["member"]), "pair": np.zeros(2)}
    rows = customers(2, seed=3).astype({"visits": float})
    for index, found in model.predict(rows, contributions=True).contributions.items():
        assert found == pytest.approx(shapley(model, rows.loc[index], background, log_odds))


def test_what_cannot_be_explained_is_refused(monkeypatch):
    table = TABLE.rename(columns={"age": "(baseline)"})
    with pytest.raises(st.ConfigError, match="Rename that column"):
        served(predictor_of(table, names=["(baseline)"])).predict(table, contributions=True)
    monkeypatch.setattr(contributions, "MOST_COLUMNS", 5)
    with pytest.raises(st.ConfigError, match="up to 5 columns, but the model reads 6"):
        served(predictor_of(TABLE)).predict(TABLE, contributions=True)


def labels_and_bars(figure):
    assert figure._repr_png_().startswith(b"\x89PNG")
    (axes,) = figure.axes
    spans = [(bar.get_x(), bar.get_x() + bar.get_width()) for bar in axes.patches]
    return [label.get_text() for label in axes.get_yticklabels()], spans


def test_the_plots_show_the_largest_first_and_names_as_plain_text():
    pytest.importorskip("matplotlib")
    odd = r"from $\to$ $_^$"
    shares = {"a": 0.5, odd: -3.0, "b": 2.0, "c": 0.25}
    assert labels_and_bars(st.plot_importances(shares | {odd: 3}, top=2)) == (
        [odd, "b"],
        [(0, 3), (0, 2)],
    )
    figure = st.plot_contributions(shares | {"(baseline)": 10}, {"b": "$_^$"}, top=2)
    assert labels_and_bars(figure) == ([odd, "b = $_^$", "2 more"], [(10, 7), (7, 9), (9, 9.75)])
    with pytest.raises(st.ConfigError, match="a map that has"):
        st.plot_contributions(shares)
    with pytest.raises(st.ConfigError, match="finite numbers"):
        st.plot_importances({"a": math.nan})
