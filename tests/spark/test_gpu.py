"""What only a real GPU can show: `make test-gpu`."""

import gc
import logging
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import sparktrain as st
from sparktrain.driver.simulation import simulate
from sparktrain.net.process_group import Nccl
from tests.support import blobs, faults

DEVICE = "cuda"
GPUS = torch.cuda.device_count()
pytestmark = [pytest.mark.spark, pytest.mark.skipif(not GPUS, reason="torch sees no GPU")]

DELTAS = st.UpdatesStrategy(local_steps=2, optimizer_state="average")
GRADIENTS = st.UpdatesStrategy.gradient_averaging()
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.9)


def fit(spark, model, config, engine="resident", workers=2, **options):
    cluster = {"device": DEVICE}
    trainer = blobs.trainer(model, config, blobs.epochs(2), engine, workers, cluster, **options)
    return trainer.fit(blobs.frame(spark, 80), blobs.frame(spark, 30, seed=1))


def assert_as_on_the_cpu(spark, model, config, engine, strategy, within):
    found = fit(spark, model, config, engine, strategy=strategy)
    rows = (blobs.table(80), blobs.table(30, seed=1))
    expected = simulate(model, config, blobs.epochs(2), *rows, workers=2, strategy=strategy)
    blobs.assert_same_weights(found.last_model, expected.last_model, within)
    assert found.best_score == pytest.approx(expected.best_score, abs=within)


@pytest.mark.parametrize(
    ("engine", "strategy"),
    [("resident", DELTAS), ("resident", GRADIENTS), ("jobs", DELTAS), ("local", DELTAS)],
)
def test_a_fit_equals_that_on_the_cpu(spark, engine, strategy):
    loss = partial(F.cross_entropy, weight=torch.tensor([1.0, 2.0]))
    config = blobs.config(optimizer=SGD, loss=loss, shuffle=False, ema=0.5, clip_norm=1)
    assert_as_on_the_cpu(spark, blobs.model(nn.BatchNorm1d(8)), config, engine, strategy, 1e-4)


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp16", torch.float32), ("bf16", torch.float32), ("fp16", torch.float16)],
)
def test_mixed_precision_is_near_that_of_the_cpu(spark, precision, dtype):
    config = blobs.config(shuffle=False, precision=precision)
    assert_as_on_the_cpu(spark, blobs.model().to(dtype), config, "resident", DELTAS, 0.03)


def test_a_sparse_embedding_trains_as_on_the_cpu(spark):
    def ids(columns):
        return (columns["x"] * 2).long().clamp(-4, 4) + 4, columns["y"]

    torch.manual_seed(0)
    model = nn.Sequential(nn.EmbeddingBag(9, 4, sparse=True), nn.Linear(4, 2))
    config = blobs.config(
        optimizer=partial(torch.optim.Adagrad, lr=0.1), collate=ids, shuffle=False
    )
    assert_as_on_the_cpu(spark, model, config, "resident", DELTAS, 1e-4)


def test_batches_are_pinned_and_dropout_repeats(spark):
    class Checks(st.TrainingListener):
        def on_iteration_start(self, step):
            assert step.batch.args[0].device.type == DEVICE
            if step.iteration:
                assert step.batch.on_cpu.args[0].is_pinned()

    config = blobs.config(train_collate=lambda c: (c["x"] + torch.randn(4), c["y"]))
    first, second = (
        fit(spark, blobs.model(nn.Dropout()), config, listeners=[Checks()]) for _ in range(2)
    )
    blobs.assert_same_weights(first.last_model, second.last_model, 0)


def test_predict_and_evaluate_equal_the_model_on_the_cpu(spark):
    model = blobs.model()
    frame = blobs.frame(spark, 30)
    features, labels = map(torch.tensor, blobs.arrays(30, 0))
    rows = st.predict(model, frame, features="x", device=DEVICE).collect()
    torch.testing.assert_close(torch.tensor([row.prediction for row in rows]), model(features))
    loss = st.evaluate(model, frame, blobs.config(), device=DEVICE)["loss"]
    assert loss == pytest.approx(F.cross_entropy(model(features), labels).item(), abs=1e-5)


def test_a_fit_after_a_device_side_assert_gets_working_processes(spark):
    class Asserts(st.TrainingListener):
        def on_iteration_start(self, step):
            (x,) = step.batch.args
            x[torch.tensor([10**6], device=x.device)].sum().item()

    with pytest.raises(st.TrainingError, match=r"device-side assert|out of bounds"):
        fit(spark, blobs.model(), blobs.config(), listeners=[Asserts()])
    assert fit(spark, blobs.model(), blobs.config()).best_score < 0.6


def test_by_default_each_gpu_gets_a_worker_and_two_use_nccl(spark, caplog):
    caplog.set_level(logging.DEBUG, "sparktrain")
    result = fit(spark, blobs.model(), blobs.config(batch_size=2), workers=None)
    assert result.run.workers == min(GPUS, 2)
    assert "on cuda:0" in caplog.text
    for words in ("on cuda:1", "exchange through NCCL"):
        assert (words in caplog.text) == (GPUS > 1)


def test_a_fit_gets_the_memory_of_the_models_that_predict_kept(spark):
    class Measures(st.TrainingListener):
        def on_epoch_end(self, step):
            step.emit(torch.cuda.memory_allocated())

    large = nn.Sequential(nn.Linear(4, 2**13), nn.Linear(2**13, 2**13), nn.Linear(2**13, 1))
    frame = blobs.frame(spark, 30).repartition(8)
    st.predict(large, frame, features="x", device=DEVICE).collect()
    events = faults.Events()
    fit(spark, blobs.model(), blobs.config(), listeners=[Measures(), events])
    assert max(events.records) < large[1].weight.nbytes


@pytest.mark.skipif(GPUS < 2, reason="NCCL needs two GPUs")
def test_a_fit_goes_on_without_nccl_if_its_group_breaks_midway(spark, tmp_path, caplog):
    def abort_nccl():
        for group in [found for found in gc.get_objects() if type(found) is Nccl]:
            group.close()

    breaks = faults.Sabotage(abort_nccl, 5, tmp_path / "done")
    found = fit(spark, blobs.model(), blobs.config(), strategy=DELTAS, listeners=[breaks])
    assert "go on without it" in caplog.text
    expected = fit(spark, blobs.model(), blobs.config(), strategy=DELTAS)
    blobs.assert_same_weights(found.last_model, expected.last_model)
