"""Sending a fit's curves from the driver to TensorBoard or MLflow."""

import os
import re
import time
from typing import Any

from sparktrain import checks, extras
from sparktrain.listeners.gradient_norms import mean_norms
from sparktrain.records import Progress, Reason, Run
from sparktrain.stopping.listener import EarlyStoppingListener
from sparktrain.stopping.result import EarlyStoppingResult
from sparktrain.stopping.text import sentence

_SECONDS_BETWEEN_FLUSHES = 5
_MLFLOW_STATUS = {Reason.ERROR: "FAILED", Reason.INTERRUPTED: "KILLED"}


class TensorBoardListener(EarlyStoppingListener):
    """Writes each round's loss, score, timings and gradient norms to `log_dir`, by round."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        checks.require(isinstance(log_dir, str | os.PathLike), "log_dir", log_dir, "a path")
        extras.require("tensorboard", "tensorboard", "TensorBoardListener")
        self.log_dir = log_dir
        self._writer: Any = None

    def on_start(self, run: Run) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._score_name = run.score_name
        # A resumed fit repeats the rounds since its checkpoint, and purging hides their first try.
        self._writer = SummaryWriter(
            os.fspath(self.log_dir),
            purge_step=run.first_round or None,
            flush_secs=_SECONDS_BETWEEN_FLUSHES,
        )

    def on_round(self, progress: Progress) -> None:
        for name, value in _scalars(progress, self._score_name).items():
            self._writer.add_scalar(name, value, progress.round)

    def on_completion(self, result: EarlyStoppingResult) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None


class MLflowListener(EarlyStoppingListener):
    """Logs each round's loss, score, timings and gradient norms to MLflow, by round.

    It uses the active run. Without one it starts a run, named `run_name`, and ends it with the
    fit. `run_id` is that of the latest fit.
    """

    def __init__(self, run_name: str | None = None) -> None:
        checks.require(isinstance(run_name, str | None), "run_name", run_name, "a name")
        extras.require("mlflow", "mlflow", "MLflowListener")
        self.run_name = run_name
        self.run_id: str | None = None
        self._client: Any = None

    def on_start(self, run: Run) -> None:
        import mlflow

        active = mlflow.active_run()
        self._owns_run, self._score_name = active is None, run.score_name
        self._pending: list[Any] = []
        self._flushed = time.monotonic()
        self.run_id = (active or mlflow.start_run(run_name=self.run_name)).info.run_id
        self._client = mlflow.MlflowClient()
        self._tag(workers=run.workers, engine=run.engine, strategy=run.strategy, rows=run.rows)

    def on_round(self, progress: Progress) -> None:
        self._queue(_scalars(progress, self._score_name), progress.round)
        # A request for each round would take longer than most rounds do.
        if time.monotonic() - self._flushed >= _SECONDS_BETWEEN_FLUSHES:
            self._flush()

    def on_completion(self, result: EarlyStoppingResult) -> None:
        import mlflow

        if self._client is None:
            return
        try:
            best = {"best_score": result.best_score, "best_epoch": result.best_epoch}
            self._queue({k: v for k, v in best.items() if v is not None}, len(result.history))
            self._flush()
            self._tag(reason=result.reason, summary=sentence(result))
        finally:
            self._client = None
            if self._owns_run:
                mlflow.end_run(_MLFLOW_STATUS.get(result.reason, "FINISHED"))

    def _queue(self, scalars: dict[str, float], step: int) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        # MLflow refuses other characters in a name.
        named = {re.sub(r"[^\w\-./ ]", "_", name): value for name, value in scalars.items()}
        self._pending += [Metric(name, value, now, step) for name, value in named.items()]

    def _flush(self) -> None:
        pending, self._pending = self._pending, []
        self._client.log_batch(self.run_id, metrics=pending)
        self._flushed = time.monotonic()

    def _tag(self, **values: object) -> None:
        """Tags, because parameters could not change with a second fit in the same run."""
        for name, value in values.items():
            self._client.set_tag(self.run_id, f"sparktrain.{name}", str(value))


def _scalars(progress: Progress, score_name: str) -> dict[str, float]:
    norms, ratios = mean_norms(progress)
    groups = {
        "training": {"loss": progress.loss},
        "score": {} if progress.score is None else {score_name: progress.score},
        "seconds": progress.timings,
        "gradient_norm": norms,
        "update_ratio": ratios,
    }
    return {f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()}
