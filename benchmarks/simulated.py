"""A tabular stage's fit without Spark: its survey, encoder and plan, and simulated workers."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from benchmarks import WORKERS
from sparktrain.driver.result import EarlyStoppingResult
from sparktrain.driver.simulation import simulate
from sparktrain.tabular.columns.encoder import Encoder
from sparktrain.tabular.columns.request import Request
from sparktrain.tabular.columns.schema import EXPOSURE, PREFIX, TARGET
from sparktrain.tabular.columns.survey import Survey
from sparktrain.tabular.learning import training
from sparktrain.tabular.learning.settings import Settings


@dataclass
class Outcome:
    """`seconds` are the processor's, for the training of all workers."""

    predicted: dict[str, np.ndarray]
    result: EarlyStoppingResult
    seconds: float


class EncodedTable:
    """Training, validation and test rows, surveyed and encoded once for any number of fits."""

    def __init__(
        self, splits: Sequence[pd.DataFrame], request: Request, group: str | None = None
    ) -> None:
        raw = [pa.Table.from_pandas(rows, preserve_index=False) for rows in splits]
        survey = Survey(request)
        survey.add(raw[0], np.arange(len(raw[0])))
        self.schema = survey.finish()[0]
        self.group = group
        encoder = Encoder(self.schema, lenient=False)
        self.tables = [self._examples(encoder, rows) for rows in raw[:2]]
        self.test = encoder.tensors(encoder.encode(raw[2]))
        if self.schema.exposure:
            self.test["exposure"] = torch.tensor(encoder.exposures(raw[2]))

    def _examples(self, encoder: Encoder, rows: pa.Table) -> pa.Table:
        columns = encoder.encode_arrow(rows, PREFIX)
        columns[TARGET] = pa.array(encoder.targets(rows).ravel())
        if self.schema.exposure:
            columns[EXPOSURE] = pa.array(encoder.exposures(rows))
        return pa.table(columns | ({self.group: rows[self.group]} if self.group else {}))

    def fit(self, settings: Settings, workers: int = WORKERS) -> Outcome:
        rows = len(self.tables[0])
        workers = min(workers, training.useful_workers(self.schema, settings, rows))
        started = time.process_time()
        plan = training.plan(self.schema, settings, rows, workers, group=self.group)
        result = simulate(plan.network, plan.config, plan.stopping, *self.tables, workers=workers)
        seconds = time.process_time() - started
        network = result.best_model.eval().requires_grad_(False)
        size = network.prediction_batch_size
        batches = zip(*(values.split(size) for values in self.test.values()), strict=True)
        outputs = [network(**dict(zip(self.test, batch, strict=True))) for batch in batches]
        columns = network.columns(torch.cat(outputs))
        return Outcome({name: values.numpy() for name, values in columns.items()}, result, seconds)
