"""Sending a fit's curves from the driver to TensorBoard or MLflow."""

import hashlib
import os
import re
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sparktrain.core import checks, extras
from sparktrain.core.log import log
from sparktrain.core.records import Progress, Reason, Run
from sparktrain.driver.listeners.early_stopping import EarlyStoppingListener, never_stops
from sparktrain.driver.listeners.gradient_norms import mean_norms
from sparktrain.driver.result import EarlyStoppingResult, sentence

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

_SECONDS_BETWEEN_FLUSHES = 5
_MOST_SECONDS_BETWEEN_TRIES = 300
_MOST_PENDING_VALUES = 100_000
_LONGEST_PARAM = 500  # Older MLflow servers refuse more.
_MLFLOW_STATUS = {Reason.ERROR: "FAILED", Reason.INTERRUPTED: "KILLED"}
# By default MLflow retries each request for minutes, and only these variables change that.
_MLFLOW_LIMITS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "5",
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": "10",
}
_environment_lock = threading.RLock()


class _Scalar(NamedTuple):
    name: str
    value: float
    step: int
    time: float


class _Tracker(EarlyStoppingListener):
    """Sends values in batches. When that fails it warns, keeps them, and tries again later.

    MLflow's own asynchronous logging would drop a batch that fails.
    """

    _title: str
    _run: Run | None = None

    def on_start(self, run: Run) -> None:
        self._run = run
        self._failures = 0
        self._pending: deque[_Scalar] = deque(maxlen=_MOST_PENDING_VALUES)
        self._unsent = 0
        self._flush(run)

    @never_stops
    def on_round(self, progress: Progress) -> None:
        if self._run is None:
            return
        self._queue(_scalars(progress, self._run.score_name), progress.round)
        # A request for each round would take longer than most rounds do.
        if time.monotonic() >= self._next_flush:
            self._flush(self._run)

    def on_completion(self, result: EarlyStoppingResult) -> None:
        run = self._run
        self._run = None
        if run is None:
            return
        try:
            self._flush(run)
        finally:
            try:
                self._close(result)
            except Exception as error:
                log.warning("the run could not be closed in %s: %s", self._title, error)
        if self._unsent:
            log.warning("%d values of this fit did not reach %s.", self._unsent, self._title)
        self._pending.clear()

    def _queue(self, scalars: dict[str, float], step: int) -> None:
        now = time.time()
        self._pending.extend(_Scalar(name, value, step, now) for name, value in scalars.items())
        self._unsent += len(scalars)

    def _flush(self, run: Run) -> None:
        try:
            self._send(run, list(self._pending))
        except Exception as error:
            if not self._failures:
                log.warning(
                    "logging to %s failed: %s. This does not affect training. Values are kept, "
                    "and sent if a later try succeeds.",
                    self._title,
                    error,
                )
            self._failures += 1
        else:
            self._unsent -= len(self._pending)
            self._pending.clear()
            self._failures = 0
        pause = min(_SECONDS_BETWEEN_FLUSHES * 4**self._failures, _MOST_SECONDS_BETWEEN_TRIES)
        self._next_flush = time.monotonic() + pause

    def _send(self, run: Run, scalars: Sequence[_Scalar]) -> None:
        """Also connects, the first time and after a failure."""
        raise NotImplementedError

    def _close(self, result: EarlyStoppingResult) -> None:
        raise NotImplementedError


class TensorBoardListener(_Tracker):
    """Writes the loss, score, metrics, learning rates, timings and gradient norms, by round.

    Give each run a directory of its own. If writing fails, training goes on with a warning.
    """

    _title = "TensorBoard"

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        checks.require(isinstance(log_dir, str | os.PathLike), "log_dir", log_dir, "a path")
        extras.require("tensorboard", "tensorboard", "TensorBoardListener")
        self.log_dir = log_dir
        self._writer: SummaryWriter | None = None

    def _send(self, run: Run, scalars: Sequence[_Scalar]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if self._writer is None:
            # A resume repeats rounds, as does a batch that failed halfway. Purging hides the
            # first try.
            first_step = scalars[0].step if scalars else run.first_round
            self._writer = SummaryWriter(os.fspath(self.log_dir), purge_step=first_step or None)
        try:
            for scalar in scalars:
                self._writer.add_scalar(scalar.name, scalar.value, scalar.step, scalar.time)
            self._writer.flush()
        except Exception:
            # A writer never recovers from an error.
            with suppress(Exception):
                self._close()
            raise

    def _close(self, result: EarlyStoppingResult | None = None) -> None:
        writer = self._writer
        self._writer = None
        if writer is not None:
            writer.close()


class MLflowListener(_Tracker):
    """Logs the settings, and by round all that `TensorBoardListener` writes, to MLflow.

    It uses the active run. Without one it starts a run, named `run_name`, and ends it with the
    fit. `run_id` is that of the latest fit, or None if no run could be started. If logging fails,
    training goes on with a warning, and the latest 100,000 values are kept for a later try. For a
    slow server, raise `MLFLOW_HTTP_REQUEST_TIMEOUT` from its 5 seconds here.

    Without a tracking URI, MLflow writes to `mlflow.db` in the working directory, or to `./mlruns`
    if that already has runs.
    """

    _title = "MLflow"

    def __init__(self, run_name: str | None = None) -> None:
        checks.require(isinstance(run_name, str | None), "run_name", run_name, "a name")
        extras.require("mlflow", "mlflow", "MLflowListener")
        self.run_name = run_name
        self.run_id: str | None = None
        self._names = MLflowNames()

    def on_start(self, run: Run) -> None:
        self.run_id = None
        self._owns_run = False
        # Tags, because parameters could not change with a second fit in the same run.
        self._tags: dict[str, object] = {
            "workers": run.workers,
            "engine": run.engine,
            "strategy": run.strategy,
            "rows": run.rows,
        }
        self._params = {name: value[:_LONGEST_PARAM] for name, value in run.settings.items()}
        super().on_start(run)

    def on_completion(self, result: EarlyStoppingResult) -> None:
        if self._run is not None:
            best = {"best_score": result.best_score, "best_epoch": result.best_epoch}
            self._queue({k: v for k, v in best.items() if v is not None}, len(result.history))
            self._tags |= {"reason": result.reason, "summary": sentence(result)}
        super().on_completion(result)

    def _send(self, run: Run, scalars: Sequence[_Scalar]) -> None:
        import mlflow
        from mlflow.entities import Metric, Param, RunTag

        metrics = [
            Metric(self._names[scalar.name], scalar.value, int(scalar.time * 1000), scalar.step)
            for scalar in scalars
        ]
        tags = [RunTag(f"sparktrain.{name}", str(value)) for name, value in self._tags.items()]
        with short_retries():
            if self.run_id is None:
                choose_local_store()
                active = mlflow.active_run()
                self.run_id = (active or mlflow.start_run(run_name=self.run_name)).info.run_id
                self._owns_run = active is None
            client = mlflow.MlflowClient()
            # A param cannot change, so a second fit in the user's run gives its own as a tag.
            may_have_params = self._params and not self._owns_run
            logged = client.get_run(self.run_id).data.params if may_have_params else {}
            params = []
            for name, value in self._params.items():
                if (key := self._names[name]) not in logged:
                    params.append(Param(key, value))
                elif logged[key] != value:
                    tags.append(RunTag(self._names[f"sparktrain.param.{name}"], value))
            client.log_batch(self.run_id, metrics=metrics, params=params, tags=tags)
        self._tags = {}
        self._params = {}

    def _close(self, result: EarlyStoppingResult) -> None:
        import mlflow

        if self._owns_run:
            with short_retries():
                mlflow.end_run(_MLFLOW_STATUS.get(result.reason, "FINISHED"))


class MLflowNames(dict[str, str]):
    """For each name one that MLflow takes, and that no other name has.

    MLflow refuses a whole batch for another character in a name, or for a longer one.
    """

    def __missing__(self, name: str) -> str:
        parts = re.sub(r"[^\w\-./ ]", "_", name.replace("@", "_at_"))[:240].split("/")
        # It takes a name for a path, too.
        usable = "/".join(part if part.strip(".") else "_" for part in parts)
        if usable in self.values():
            usable += f"-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        self[name] = usable
        return usable


@contextmanager
def short_retries() -> Iterator[None]:
    """Limits that the user set stay, and the user's own calls keep MLflow's defaults."""
    with _environment_lock:
        added = {name: value for name, value in _MLFLOW_LIMITS.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                os.environ.pop(name, None)


def choose_local_store() -> None:
    """With nothing configured, use ./mlruns if MLflow's default database is not an option."""
    import mlflow

    if mlflow.is_tracking_uri_set():
        return
    uri = mlflow.get_tracking_uri()
    if uri.startswith("sqlite:") and not all(map(find_spec, ("sqlalchemy", "alembic"))):
        uri = Path("mlruns").resolve().as_uri()
        mlflow.set_tracking_uri(uri)
    if uri.startswith("file:"):
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    log.info("MLflow has no tracking URI, so it logs to %s", uri)


def _scalars(progress: Progress, score_name: str) -> dict[str, float]:
    norms, ratios = mean_norms(progress)
    groups: dict[str, Mapping[str, float]] = {
        "training": {"loss": progress.loss},
        "score": {} if progress.score is None else {score_name: progress.score},
        "metrics": progress.metrics,
        "learning_rate": {str(group): rate for group, rate in enumerate(progress.learning_rates)},
        "seconds": progress.timings,
        "gradient_norm": norms,
        "update_ratio": ratios,
    }
    return {f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()}
