import subprocess
import sys
import time

import pytest
from torch import nn

import sparktrain as st
from sparktrain.driver import fit, loop
from sparktrain.driver.listeners import progress_bar
from sparktrain.driver.listeners.progress_bar import default_listener
from sparktrain.worker import local
from tests.support import iris


def test_without_a_terminal_each_score_and_epoch_is_a_log_line(caplog):
    result = iris.fit(st.MaxEpochs(2), every_rounds=2, listeners=[default_listener(None)])
    *lines, last = caplog.messages[1:]
    assert [line.split(":")[0][-1] for line in lines] == ["1", "2", "3", "5"]
    assert f"validation loss {result.scores[0].value:.4g}" in lines[0]
    assert last.startswith("stopped by MaxEpochs(n=2) after 2 epochs, 6 rounds")


def test_the_plan_names_both_sides_and_spells_out_only_an_unusual_strategy(caplog):
    iris.fit(st.MaxEpochs(1))
    iris.fit(st.MaxEpochs(1), validation=None, workers=1, strategy=st.UpdatesStrategy.diloco(2))
    plain, unusual = caplog.messages
    assert plain == "120 training and 30 validation rows on 2 local workers; rounds of 2 steps"
    assert unusual.startswith("120 training rows on 1 local worker; ") and "0.9" in unusual


@pytest.mark.parametrize("progress", [None, True])
def test_an_error_gets_a_result_line_only_after_a_round(caplog, progress):
    with pytest.raises(st.DataError):
        iris.fit(st.MaxEpochs(1), model=nn.Linear(5, 3), listeners=[default_listener(progress)])
    assert "stopped by" not in caplog.text
    failing = iris.raising(RuntimeError(), in_round=1)
    with pytest.raises(st.TrainingError):
        iris.fit(st.MaxEpochs(1), listeners=[default_listener(progress), failing])
    assert "stopped by an error after" in caplog.text


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    iris.fit(st.MaxEpochs(2), listeners=[default_listener(None)])
    assert "6/6" in capsys.readouterr().err


def test_a_forced_bar_starts_where_the_fit_does_and_can_be_used_again(capsys):
    bar = default_listener(True)
    first = iris.fit(st.MaxEpochs(1), listeners=[bar])
    capsys.readouterr()
    iris.fit(st.MaxEpochs(3), continue_from=first, listeners=[bar])
    shown = capsys.readouterr().err
    assert "3/9" in shown and "9/9" in shown and "0/9" not in shown


@pytest.mark.parametrize("progress", [None, True])
def test_slow_loading_is_shown_and_reported_as_a_phase(monkeypatch, caplog, capsys, progress):
    launch = local.LocalLauncher.launch
    clock = [100.0]

    def slow_launch(launcher):
        time.sleep(0.2)  # For the thread that shows it.
        clock[0] += 7
        return launch(launcher)

    monkeypatch.setattr(local.LocalLauncher, "launch", slow_launch)
    for module in (fit, loop):
        monkeypatch.setattr(module, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(progress_bar, "_SECONDS_BETWEEN_LINES", 0.01)
    result = iris.fit(st.MaxEpochs(1), listeners=[default_listener(progress)])
    assert "loading rows: " in (capsys.readouterr().err if progress else caplog.text)
    assert result.loading_seconds == result.history[0].elapsed == 7
    assert "loaded in" in repr(result)


def test_a_bar_survives_a_fit_that_never_started():
    with pytest.raises(st.DataError, match="no training rows"):
        iris.fit(st.MaxEpochs(1), rows=iris.TABLE[:0], listeners=[default_listener(True)])


def test_false_gives_nothing_and_other_values_are_refused():
    assert default_listener(False) is None
    with pytest.raises(st.ConfigError, match="progress='bar'"):
        default_listener("bar")


@pytest.mark.slow
def test_importing_the_package_needs_none_of_the_drivers_libraries():
    absent = ["tqdm", "safetensors", "matplotlib", "pandas", "tensorboard", "mlflow"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); import sparktrain"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
