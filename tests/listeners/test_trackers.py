import sys
from dataclasses import replace

import pytest

import sparktrain as st
from tests.support import iris

pytestmark = pytest.mark.slow


def test_tensorboard_shows_one_curve_over_a_resume(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    listeners = [st.TensorBoardListener(tmp_path / "board"), st.GradientNormListener(6)]
    options = {"listeners": listeners, "checkpoint_dir": tmp_path / "run", "score": "accuracy"}
    iris.interrupted_fit(st.MaxEpochs(3), in_round=4, **options)
    result = iris.fit(st.MaxEpochs(3), **options)
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.step for event in board.Scalars("training/loss")] == list(range(9))
    losses = [event.value for event in board.Scalars("training/loss")]
    assert losses == pytest.approx([progress.loss for progress in result.history])
    scores = {event.step: event.value for event in board.Scalars("score/accuracy")}
    assert scores == pytest.approx({score.round: score.value for score in result.scores})
    assert [event.step for event in board.Scalars("update_ratio/weight")] == [0, 3, 6]


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    import mlflow

    return mlflow


def test_mlflow_gets_a_run_of_its_own(mlflow):
    listener = st.MLflowListener("iris")
    score = iris.scripted(0.5, 0.25)
    result = iris.fit(st.MaxEpochs(2), score=score, maximize=True, listeners=[listener])
    client = mlflow.MlflowClient()
    run = client.get_run(listener.run_id)
    assert (run.info.run_name, run.info.status, mlflow.active_run()) == ("iris", "FINISHED", None)
    assert (run.data.metrics["best_score"], run.data.tags["sparktrain.workers"]) == (0.5, "2")
    for name, expected in {
        "training/loss": {progress.round: progress.loss for progress in result.history},
        "score/_lambda_": {2: 0.5, 5: 0.25},
    }.items():
        assert {
            m.step: m.value for m in client.get_metric_history(listener.run_id, name)
        } == expected


def test_mlflow_leaves_the_users_run_open_through_several_fits(mlflow):
    listener = st.MLflowListener()
    with mlflow.start_run() as run:
        first = iris.fit(st.MaxEpochs(1), listeners=[listener])
        iris.fit(st.MaxEpochs(2), workers=3, continue_from=first, listeners=[listener])
        assert mlflow.active_run().info.run_id == listener.run_id == run.info.run_id
    logged = mlflow.MlflowClient().get_metric_history(listener.run_id, "training/loss")
    assert sorted(metric.step for metric in logged) == [0, 1, 2, 3, 4]


def test_mlflow_records_an_interrupt_and_a_loss_that_is_not_finite(mlflow):
    listener = st.MLflowListener()
    iris.interrupted_fit(st.MaxEpochs(2), in_round=1, listeners=[listener])
    assert mlflow.get_run(listener.run_id).info.status == "KILLED"
    config = replace(iris.sgd(1e38), labels="onehot", loss=lambda out, y: (out - y) ** 2)
    iris.fit(st.MaxEpochs(2), config=config, listeners=[listener])
    assert "InvalidLoss" in mlflow.get_run(listener.run_id).data.tags["sparktrain.summary"]


@pytest.mark.parametrize("extra", ["tensorboard", "mlflow"])
def test_a_missing_library_is_named_before_any_training(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(st.ConfigError, match=rf"pip install 'sparktrain\[{extra}\]'"):
        {"tensorboard": st.TensorBoardListener, "mlflow": st.MLflowListener}[extra]("name")
