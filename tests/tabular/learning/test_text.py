"""Free text, of mostly rare words, is learned as well as by a linear model of its TF-IDF."""

import numpy as np
import pyarrow as pa
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import root_mean_squared_error
from sklearn.pipeline import make_pipeline

from sparktrain.driver.simulation import simulate
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.schema import PREFIX
from sparktrain.tabular.learning.settings import Settings
from sparktrain.tabular.learning.training import TARGET, plan
from sparktrain.tabular.predictor import Predictor
from tests.support.surveys import surveyed


def predicted(texts, labels, **settings):
    """The last fifth, by a fit on the first two thirds."""
    trains, tests = len(texts) * 2 // 3, len(texts) * 4 // 5
    table = pa.table({"x": texts, "y": labels})
    schema, _ = surveyed({"x": texts[:trains], "y": labels[:trains]})
    rows = pa.table(Encoder(schema).encode_arrow(table, PREFIX) | {TARGET: labels})
    planned = plan(
        schema, Settings(hidden_layers=[16], members=2, max_epochs=8, **settings), trains, 1
    )
    sides = rows[:trains], rows[trains:tests]
    fit = simulate(planned.network, planned.config, planned.stopping, *sides)
    predictor = Predictor(fit.best_model)
    return predictor.predict(predictor.encode(table[tests:]))["prediction"]


def test_rare_words_tell_as_much_as_in_a_ridge_regression():
    random = np.random.default_rng(0)
    words = random.integers(0, 1000, (3000, 4))
    labels = random.normal(size=1000)[words].sum(axis=1) + random.normal(0, 2, len(words))
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    peer = make_pipeline(TfidfVectorizer(), Ridge()).fit(texts[:2000], labels[:2000])
    least = root_mean_squared_error(labels[2400:], peer.predict(texts[2400:]))
    found = root_mean_squared_error(labels[2400:], predicted(texts, labels))
    assert found < 1.02 * least < 0.92 * labels.std()


def test_a_word_counts_as_much_beside_an_unknown_word_as_beside_a_unique_one():
    labels = np.arange(1500) % 2.0
    texts = [
        f"order {index} was {'late' if late else 'early'}" for index, late in enumerate(labels)
    ]
    np.testing.assert_allclose(predicted(texts, labels, batch_size=50), labels[1200:], atol=0.15)
