"""Looking at a fit's best model on its own validation rows, while the workers still hold them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from sparktrain.core.config import TrainingConfig
from sparktrain.core.records import Position
from sparktrain.driver import validation_split
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.listeners.progress_bar import showing_wait
from sparktrain.driver.state import FitState
from sparktrain.updates.snapshot import Snapshot
from sparktrain.updates.strategy import UpdatesStrategy
from sparktrain.worker.engine import Engine, Repartitioned
from sparktrain.worker.spec import Setup, WorkerSpec


def reviewed(engine: Engine, fit_config: FitConfig, spec: WorkerSpec, state: FitState) -> object:
    """What `fit_config.review` returns. None without a best model or validation rows."""
    if fit_config.review is None or state.best is None or not state.validation.rows:
        return None

    def score(
        model: nn.Module, config: TrainingConfig, metrics: Mapping[str, Any]
    ) -> dict[str, Any]:
        scoring = replace(spec, model=model, config=config, metrics=metrics, listeners=()).copy()
        sampler = fit_config.sampler(engine.capabilities)
        while True:
            try:
                engine.start(
                    scoring, Setup(UpdatesStrategy(), sampler, len(engine.shards)), Snapshot()
                )
                return engine.score(Position(0, 0))[0].compute()
            except Repartitioned as repartitioned:
                validation_split.check_reloaded(state, repartitioned.shards)

    best = fit_config.trained(state.best_weights, state.frozen_names).build()
    with showing_wait("scoring the best model", fit_config.driver_listeners):
        return fit_config.review(best, score)
