"""Shapley values of a row's columns, against a typical row.

A coalition of columns is worth the raw prediction for the typical row with those columns' cells
taken from the real one. This is Baseline Shapley, of Sundararajan and Najmi, "The Many Shapley
Values for Model Explanation" (2020). Columns are embedded apart and the first layer is linear, so a
column joins a coalition by one addition, and the cost is linear in the columns.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from sparktrain.core import watchdog
from sparktrain.core.errors import ConfigError
from sparktrain.tabular.columns.cells import as_ids
from sparktrain.tabular.columns.encoder import Arguments, Encoder
from sparktrain.tabular.columns.schema import Feature, TableSchema
from sparktrain.tabular.learning.network import TabularNetwork

BASELINE = "(baseline)"
MOST_COLUMNS = 1000
ORDERS = 16
# Up to here, all coalitions are about as many as those along the orders.
MOST_EXACT_COLUMNS = 7
_NUMBERS_AT_ONCE = 2**19
_NUMBERS_HELD = 2**23

# From the sums of `[coalitions, rows, width]` to their worth, `[coalitions, rows, labels]`.
Worth = Callable[[Tensor], Tensor]


def keys(schema: TableSchema) -> list[str]:
    """What gets a share, in order. Refuses a model that cannot be explained."""
    if len(schema.columns) > MOST_COLUMNS:
        raise ConfigError(
            f"contributions are for up to {MOST_COLUMNS:,} columns, but the model reads "
            f"{len(schema.columns):,}. Use fewer, or pack some into a struct, which gets one share."
        )
    exposure = [schema.exposure.name] if schema.exposure else []
    if BASELINE in (names := list(dict.fromkeys(schema.columns + exposure))):
        raise ConfigError(f"contributions need the name {BASELINE!r}. Rename that column.")
    return [*names, BASELINE]


def typical_row(schema: TableSchema) -> Arguments:
    """Each number's median or, if most rows lack it, none; the commonest categories; no words."""

    def number(feature: Feature) -> float:
        return math.nan if feature.missing > 0.5 else feature.median

    def value(feature: Feature) -> int:
        wanted = as_ids(np.array([number(feature)]), feature.kind).item()
        return feature.values.index(wanted) + 1 if wanted in feature.values else 0

    found = {
        "numbers": np.array([[number(f) for f in schema.scalars]], np.float64),
        "values": np.array([[value(f) for f in schema.repeating]], np.int32),
        "categories": np.array([[np.argmax([0, *f.counts]) for f in schema.categories]], np.int32),
        "vectors": np.array([[x for f in schema.vectors for x in f.centers]], np.float32),
    }
    return {name: found.get(name, np.zeros((1, 1), np.int32)) for name in schema.by_argument}


@torch.inference_mode()
def shares(
    network: TabularNetwork, schema: TableSchema, arguments: Arguments, predicted: np.ndarray
) -> np.ndarray:
    """`[rows, labels, keys]`. Of over two classes, each row's `predicted` one is explained."""
    device = network.offsets.device
    names, columns = keys(schema), len(schema.columns)
    inputs = {name: arguments[name] for name in schema.by_argument}

    def summands(encoded: Arguments, rows: slice) -> Tensor:
        tensors = Encoder.tensors(encoded, rows)
        return network.summands(**{name: each.to(device) for name, each in tensors.items()})

    typical = summands(typical_row(schema), slice(None))
    start = typical.sum(dim=0)
    is_exact = columns <= MOST_EXACT_COLUMNS
    method = _over_all_coalitions if is_exact else _along_orders
    architecture = network.architecture
    widest = architecture.members * max([len(network.offsets), *architecture.hidden_layers])
    size = min(
        network.prediction_batch_size,
        _NUMBERS_AT_ONCE // (widest * (2**columns if is_exact else ORDERS)),
        _NUMBERS_HELD // typical.numel(),
    )
    found = np.zeros((len(predicted), len(schema.labels), len(names)))
    for first in range(0, len(found), size := max(size, 1)):
        watchdog.tick()
        rows = slice(first, first + size)
        changes = summands(inputs, rows) - typical
        worth = partial(_explained, network, torch.from_numpy(predicted[rows]).to(device))
        of_columns, baseline = method(worth, start.expand_as(changes[0]), changes)
        found[rows, :, :columns] = of_columns.permute(1, 2, 0).cpu().numpy()
        found[rows, :, -1] = baseline.cpu().numpy()
    if exposure := schema.exposure:
        # It multiplies the prediction, so its share of the logarithm is exact.
        with np.errstate(divide="ignore"):
            share = np.log(np.asarray(arguments["exposure"]) / exposure.mean)
        found[:, :, names.index(exposure.name)] += share[:, None]
        found[:, :, -1] += math.log(exposure.mean)
    return found


def _explained(network: TabularNetwork, predicted: Tensor, sums: Tensor) -> Tensor:
    """The log odds of two classes, the log-probability of one of more, or else the raw outputs."""
    coalitions, rows, _ = sums.shape
    raw = network.from_sums(sums.flatten(0, 1))
    if not network.has_classes:
        raw = network.columns(raw)["prediction"]
    elif raw.shape[1] == 2:
        raw = raw.diff()
    else:
        raw = raw.gather(1, predicted.repeat(coalitions)[:, None])
    return raw.reshape(coalitions, rows, -1)


def _over_all_coalitions(worth: Worth, start: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
    """The exact values, and the worth of no column."""
    columns = len(changes)
    has = (torch.arange(2**columns) >> torch.arange(columns)[:, None]) & 1
    worths = worth(start + torch.tensordot(has.T.to(changes), changes, dims=1))
    by_others = [1 / (columns * math.comb(columns - 1, others)) for others in range(columns)]
    weights = torch.tensor(by_others, dtype=torch.float64)[has.sum(dim=0) - has] * (2 * has - 1)
    return torch.tensordot(weights.to(worths), worths - worths[0], dims=1), worths[0]


def _along_orders(worth: Worth, start: Tensor, changes: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean gain as it joins, in orders that all rows share, and the worth of none.

    Each order is walked backwards too, which makes the effects of pairs of columns exact.
    """
    # Unlike that of a Generator, this stream is the same in every version of NumPy.
    drawn = np.random.RandomState(0).random_sample((len(changes), ORDERS // 2)).argsort(axis=0)
    orders = torch.from_numpy(np.hstack([drawn, drawn[::-1]])).to(changes.device)
    sums = start.repeat(ORDERS, 1, 1)
    worths = [worth(start[None]).expand(ORDERS, -1, -1)]
    worths += [worth(sums.add_(changes[joining])) for joining in orders]
    gains = torch.stack(worths).diff(dim=0)
    return gains[orders.argsort(dim=0), torch.arange(ORDERS)].mean(dim=1), worths[0][0]


def as_maps(schema: TableSchema, found: np.ndarray) -> pa.Array:
    """A map for each row, or for several labels a list of maps."""
    rows, labels, width = found.shape
    names = pa.array(keys(schema)).take(np.tile(np.arange(width), rows * labels))
    ends = pa.array(np.arange(rows * labels + 1) * width, pa.int32())
    maps = pa.MapArray.from_arrays(ends, names, pa.array(found.ravel()))
    if labels == 1:
        return maps
    return pa.ListArray.from_arrays(pa.array(np.arange(rows + 1) * labels, pa.int32()), maps)
