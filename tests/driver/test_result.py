import pickle
import sys
from dataclasses import replace

import pytest
from torch.optim.lr_scheduler import ExponentialLR

import sparktrain as st
from sparktrain.core import timeline
from sparktrain.driver import fit, resume
from sparktrain.driver.result import duration
from sparktrain.worker import local
from tests.support import iris


@pytest.fixture(scope="module")
def result():
    def hostile(model, values=iter([0.25, 0.75, 0.5])):  # noqa: B008
        return next(values)

    hostile.__name__ = r"<b>$\oops$</b>"
    return iris.fit(st.MaxEpochs(3), score=hostile, maximize=True)


@pytest.fixture(scope="module")
def empty():
    events = iris.Events()
    with pytest.raises(st.DataError):
        iris.fit(st.MaxEpochs(1), rows=iris.TABLE[:0], listeners=[events])
    return events.results[0]


def test_the_timeline_gives_each_second_to_one_phase(monkeypatch):
    clock = [100.0]

    def taking(seconds, owner, name):
        method = getattr(owner, name)

        def slow(*arguments):
            clock[0] += seconds
            return method(*arguments)

        monkeypatch.setattr(owner, name, slow)

    for module in (fit, timeline):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    taking(1, resume, "fresh_state")
    taking(2, local.LocalLauncher, "launch")
    taking(4, local.LocalEngine, "start")
    taking(8, local.LocalEngine, "score")
    taking(32, local.LocalLauncher, "release")
    found = iris.fit(st.MaxEpochs(2)).timeline
    assert list(found.items()) == [
        *[("preparing", 1), ("planning", 2), ("waiting", 0), ("loading", 0)],
        *[("starting", 4), ("training", 16), ("closing", 32)],
    ]


def test_the_repr_tells_the_outcome_in_a_few_lines(result, empty):
    assert len(repr(result).splitlines()) == 8
    for fact in ("MaxEpochs(n=3)", "0.75 at epoch 1, round 5", "3 epochs, 9 rounds", "120 train"):
        assert fact in repr(result)
    assert "an error" in repr(empty) and "no finite score" in repr(empty)


def test_html_escapes_the_users_text(result):
    def condition(history): ...

    condition.__name__ = "<script>"
    page = replace(result, condition=condition)._repr_html_()
    assert "&lt;script&gt;" in page and "&lt;b&gt;" in page
    assert "<script>" not in page and "<b>" not in page


def test_to_pandas_has_a_row_for_each_round(result, empty):
    frame = result.to_pandas()
    assert frame["round"].tolist() == list(range(9))
    assert frame["score"].dropna().to_dict() == {2: 0.25, 5: 0.75, 8: 0.5}
    assert frame["compute_seconds"].tolist() == [p.timings["compute"] for p in result.history]
    assert list(empty.to_pandas()) == list(frame)


@pytest.mark.slow
def test_the_plot_shows_the_curves_the_best_point_and_the_workers_time(result, empty, tmp_path):
    figure = result.plot()
    loss, score, time = figure.axes
    losses = [p.loss for p in result.history]
    assert loss.lines[0].get_ydata().tolist() == losses
    assert loss.lines[1].get_ydata() == pytest.approx(
        [sum(losses[i : i + 3]) / 3 for i in (0, 3, 6)]
    )
    assert score.lines[0].get_xydata().tolist() == [[2, 0.25], [5, 0.75], [8, 0.5]]
    assert score.lines[1].get_xydata().tolist() == [[5, 0.75]]
    for bars in time.containers:
        expected = [timings[bars.get_label()] for timings in result.worker_timings]
        assert [bar.get_width() for bar in bars] == pytest.approx(expected)
    assert len(time.containers) == 5
    # Drawing fails if the score's name is read as a formula.
    figure.savefig(tmp_path / "fit.png")
    assert len(empty.plot().axes) == 3


@pytest.fixture(scope="module")
def watched():
    config = iris.sgd(
        0.1,
        parameter_groups={"bias": {"lr": 0.1}},
        schedule=lambda optimizer, run: ExponentialLR(optimizer, 0.5),
    )
    return iris.fit(st.MaxEpochs(2), config=config, metrics={"loss": "loss", r"$\oops$": "f1"})


def test_to_pandas_has_the_metrics_and_the_rates(watched):
    frame = watched.to_pandas()
    assert frame["loss"].tolist() == [p.loss for p in watched.history]
    assert frame["metrics.loss"].dropna().to_dict() == {s.round: s.value for s in watched.scores}
    rates = [0.1 / 2**step for step in range(1, 12, 2)]
    assert frame["learning_rate"].tolist() == frame["learning_rate_1"].tolist() == rates


@pytest.mark.slow
def test_the_plot_has_a_panel_for_each_metric_and_for_the_rates(watched, tmp_path):
    figure = watched.plot()
    loss, _, rates = figure.axes[3:]
    assert loss.lines[0].get_xydata().tolist() == [[s.round, s.value] for s in watched.scores]
    assert rates.lines[1].get_ydata().tolist() == [0.1 / 2**step for step in range(1, 12, 2)]
    figure.savefig(tmp_path / "fit.png")


def test_the_plot_names_its_extra(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(st.ConfigError, match=r"pip install 'sparktrain\[plot\]'"):
        result.plot()


def test_a_pickled_result_can_be_continued():
    result = pickle.loads(pickle.dumps(iris.fit(st.MaxEpochs(1), st.Patience(3))))
    assert iris.fit(st.MaxEpochs(2), continue_from=result).total_epochs == 2


def test_durations_take_a_fitting_unit():
    shown = [duration(seconds) for seconds in (7200, 90, 0.5, 0.0123, 0)]
    assert shown == ["2.00 hr", "1.50 min", "0.50 sec", "12.30 ms", "0.00 ms"]
