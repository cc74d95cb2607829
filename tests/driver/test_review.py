"""A look at the best model on the fit's own validation rows."""

import numpy as np
import pytest
import torch

import sparktrain as st
from sparktrain.driver.result import review_of
from sparktrain.model.metrics.accumulators import Observer
from sparktrain.spark.trainer import fit_config_of


class Labels(Observer):
    def __init__(self):
        self.seen = []

    def observe(self, output, batch):
        self.seen += batch.labels.flatten().tolist()

    def merge(self, other):
        self.seen += other.seen


@pytest.mark.spark
@pytest.mark.parametrize(
    "cluster",
    [
        st.Cluster(2, "resident"),
        pytest.param(st.Cluster(2, "jobs"), marks=pytest.mark.long),
        pytest.param(st.Cluster(2, transport="spark"), marks=pytest.mark.long),
    ],
    ids=["resident", "jobs", "rounds"],
)
def test_a_review_scores_any_model_on_the_rows_that_validated(spark, cluster):
    frame = spark.range(40).selectExpr("id / 40 AS x", "id AS y", "id % 4 = 0 AS held")
    config = st.TrainingConfig(
        optimizer=torch.optim.Adam, loss=torch.nn.MSELoss(), features=["x"], labels="y"
    )
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)])
    trainer = st.EarlyStoppingTrainer(torch.nn.Linear(1, 1), config, stopping, cluster=cluster)

    def review(best, score):
        found = score(best, config, {"loss": "loss", "labels": Labels()})
        best.weight.data.fill_(40)
        best.bias.data.fill_(3)
        return found, score(best, config, {"error": "mae"})

    fit_config_of(trainer).review = review
    result = trainer.fit(frame, "held")
    first, second = review_of(result)
    assert first["loss"] == pytest.approx(result.best_score)
    np.testing.assert_array_equal(sorted(first["labels"].seen), range(0, 40, 4))
    assert second == {"error": pytest.approx(3)} and result.best_model.bias != 3
