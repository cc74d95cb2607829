"""The whole algorithm in one process, on Arrow tables: for tests and for strategy sweeps."""

import operator
from typing import Any

import pyarrow as pa
import torch

from sparktrain.core import checks
from sparktrain.core.config import TrainingConfig
from sparktrain.core.devices import CPU, borrowed_process
from sparktrain.core.errors import DataError
from sparktrain.core.storage.paths import Location
from sparktrain.driver.fit import Fit
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.stopping.config import EarlyStoppingConfig
from sparktrain.driver.warm_start import earlier_fit
from sparktrain.model.copying.building import Model
from sparktrain.worker.local import LocalLauncher


def simulate(
    model: Model,
    config: TrainingConfig,
    stopping: EarlyStoppingConfig,
    training: pa.Table,
    validation: pa.Table | None = None,
    *,
    workers: int = 1,
    continue_from: EarlyStoppingResult | None = None,
    warm_start: EarlyStoppingResult | Location | None = None,
    **options: Any,
) -> EarlyStoppingResult:
    """Fit as `EarlyStoppingTrainer` does. `options` are strategy, listeners and checkpoint_dir."""

    def type_of(name: str) -> pa.DataType:
        if name not in training.column_names:
            hint = checks.near_misses(name, training.column_names)
            raise DataError(f"the table has no column {name!r}.{hint}")
        return training.schema.field(name).type

    tables = [training] if validation is None else [training, validation]
    fit_config = FitConfig(model, config, stopping, **options).for_fit(operator.call)
    spec = fit_config.worker_spec(type_of, "cpu", validation is not None)
    launcher = LocalLauncher(spec, tables, workers)
    with borrowed_process(torch.get_num_threads(), CPU):
        return Fit(fit_config, spec, earlier_fit(continue_from, warm_start)).run(launcher)
