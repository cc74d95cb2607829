"""From raw rows to a fitted model's output columns, for `transform` and the export alike."""

import copy
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from sparktrain.core.errors import DataError
from sparktrain.tabular import contributions
from sparktrain.tabular.columns.cells import Rows
from sparktrain.tabular.columns.encoder import Arguments, Encoder
from sparktrain.tabular.columns.schema import TableSchema
from sparktrain.tabular.learning.network import TabularNetwork

_CPU = torch.device("cpu")


def output_columns(
    network: TabularNetwork, outputs: torch.Tensor, thresholds: Sequence[float] | None
) -> dict[str, torch.Tensor]:
    """The network's own, and for classes "rawPrediction"."""
    columns = network.columns(outputs, thresholds)
    if not network.has_classes:
        return columns
    # BinaryClassificationEvaluator ranks by the second entry alone, so it must be the log-odds.
    is_binary = len(network.schema.label.classes) == 2
    return columns | {"rawPrediction": outputs - outputs.flip(1) if is_binary else outputs}


class Predictor:
    """A trained network with all that it needs to read a table.

    Args:
        lenient: Whether a bad cell is missing, or refused.
        schema: In place of the network's, for rows in other formats.
    """

    def __init__(
        self,
        network: TabularNetwork,
        thresholds: Sequence[float] | None = None,
        lenient: bool = False,
        schema: TableSchema | None = None,
    ) -> None:
        self.network = network
        self.thresholds = list(thresholds) if thresholds else None
        self.encoder = Encoder(schema or network.schema, lenient)
        self._on_device: dict[torch.device, TabularNetwork] = {}

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_on_device": {}}

    @property
    def schema(self) -> TableSchema:
        return self.encoder.schema

    @property
    def columns(self) -> list[str]:
        """Those that it reads."""
        exposure = [self.schema.exposure.name] if self.schema.exposure else []
        return list(dict.fromkeys(self.schema.columns + exposure))

    def in_float64(self, device: torch.device = _CPU) -> TabularNetwork:
        """For predictions, whose last digits in float32 would depend on the batch."""
        if device not in self._on_device:
            network = copy.deepcopy(self.network).eval().requires_grad_(False)
            self._on_device[device] = network.to(device, torch.float64)
        return self._on_device[device]

    def encode(self, rows: Rows) -> Arguments:
        """All of the network's arguments."""
        arguments = self.encoder.encode(rows)
        if exposure := self.schema.exposure:
            # A copy, since torch warns of Arrow's read-only memory.
            arguments["exposure"] = amounts = self.encoder.exposures(rows).copy()
            if not (amounts >= 0).all():
                raise DataError(
                    f"the exposure {exposure.name!r} is missing or negative in a row. Give 1 for "
                    "a prediction for each unit."
                )
        return arguments

    def predict(
        self, arguments: Arguments, device: torch.device = _CPU, batch_size: int | None = None
    ) -> dict[str, np.ndarray]:
        """The `output_columns` of encoded rows. For classes, "prediction" is the index of one."""
        network = self.in_float64(device)
        size = batch_size or network.prediction_batch_size
        rows = len(next(iter(arguments.values())))
        outputs = []
        with torch.inference_mode():
            for start in range(0, max(rows, 1), size):
                batch = Encoder.tensors(arguments, slice(start, start + size))
                outputs.append(network(**{name: each.to(device) for name, each in batch.items()}))
            columns = output_columns(network, torch.cat(outputs), self.thresholds)
        return {name: values.cpu().numpy() for name, values in columns.items()}

    def explain(
        self, arguments: Arguments, predicted: np.ndarray, device: torch.device = _CPU
    ) -> pa.Array:
        """The maps of contributions to `predict`'s "prediction" for these rows."""
        found = contributions.shares(self.in_float64(device), self.schema, arguments, predicted)
        return contributions.as_maps(self.schema, found)
