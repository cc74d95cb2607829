"""The batch function of `transform`."""

import numpy as np
import pyarrow as pa

from sparktrain.tabular.outputs import Outputs
from tests.support.predictors import policies, predictor_of


def test_copies_of_a_row_are_predicted_once_and_each_gets_its_own_outputs(monkeypatch):
    rows = policies()
    predictor = predictor_of(rows, labels=["risk"], has_classes=True, names=["age", "town", "sold"])
    outputs = Outputs(predictor, ["probability", "prediction", "contribution"], None, "cpu")
    table = pa.record_batch(rows[outputs.columns][:20])
    sizes = []
    encode = predictor.encode
    monkeypatch.setattr(predictor, "encode", lambda rows: sizes.append(len(rows)) or encode(rows))

    def predicted(order):
        found = outputs.predict({name: table[name].take(order) for name in outputs.columns})
        return found[0].to_pylist(), found[1].to_pylist(), found[2].items.to_numpy()

    order = np.random.default_rng(0).permutation(100) % 20
    shares, classes, parts = predicted(np.arange(20))
    found = predicted(order)
    assert sizes == [20, 20]
    np.testing.assert_allclose(found[0], np.take(shares, order, axis=0), atol=1e-12)
    assert found[1] == [classes[index] for index in order]
    np.testing.assert_allclose(found[2], parts.reshape(20, -1)[order].ravel(), atol=1e-12)
