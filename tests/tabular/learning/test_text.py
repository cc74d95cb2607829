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


def test_rare_words_tell_as_much_as_in_a_ridge_regression():
    random = np.random.default_rng(0)
    words = random.integers(0, 1000, (3000, 4))
    labels = random.normal(size=1000)[words].sum(axis=1) + random.normal(0, 2, len(words))
    texts = [" ".join(f"w{word}" for word in row) for row in words]
    table = pa.table({"x": texts, "y": labels})
    schema, _ = surveyed({"x": texts[:2000], "y": labels[:2000]})
    rows = pa.table(Encoder(schema).encode_arrow(table, PREFIX) | {TARGET: labels})
    planned = plan(schema, Settings(hidden_layers=[16], members=2, max_epochs=8), 2000, 1)
    fit = simulate(planned.network, planned.config, planned.stopping, rows[:2000], rows[2000:2400])
    predictor = Predictor(fit.best_model)
    found = predictor.predict(predictor.encode(table[2400:]))["prediction"]
    peer = make_pipeline(TfidfVectorizer(), Ridge()).fit(texts[:2000], labels[:2000])
    least = root_mean_squared_error(labels[2400:], peer.predict(texts[2400:]))
    assert root_mean_squared_error(labels[2400:], found) < 1.02 * least < 0.92 * labels.std()
