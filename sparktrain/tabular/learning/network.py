"""The network for a table: an embedding of each column, and an ensemble of MLPs over them."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from statistics import NormalDist
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sparktrain.core.config import Input
from sparktrain.tabular.columns.schema import TableSchema, from_dict, to_dict
from sparktrain.tabular.learning import objectives
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.embeddings import (
    Bag,
    Lookup,
    Scalars,
    date_parts,
    dates_with_parts,
    register,
)
from sparktrain.tabular.learning.ensemble import Ensemble

_INITIAL_SPREAD = 0.05
# Activations of one batch, at about which a CPU's cache still helps.
_NUMBERS_AT_ONCE = 2**18


def input_width(schema: TableSchema, architecture: Architecture) -> int:
    """The numbers that stand for one row."""
    return sum(map(len, _input_places(schema, architecture)))


def _input_places(schema: TableSchema, architecture: Architecture) -> list[list[int]]:
    """For each column, where its numbers are among those."""
    dates = [schema.scalars[index] for index in dates_with_parts(schema.scalars, architecture)]
    parts = [date for date in dates for _ in date_parts(architecture)]
    places: dict[str, list[int]] = {column: [] for column in schema.columns}
    end = 0
    for feature in (*schema.scalars, *parts, *schema.categories, *schema.vectors, *schema.bags):
        width = feature.width if feature.kind == "vector" else architecture.embedding_size
        places[feature.column] += range(end, end := end + width)
    return list(places.values())


@lru_cache(maxsize=2)
def _parsed(schema: str) -> TableSchema:
    return from_dict(json.loads(schema))


class TabularNetwork(nn.Module):
    """Takes the arguments of `inputs`.

    It returns a log-probability for each class (in training, a logit), a ranking's score, or else
    doubles in the label's unit: one for each label, or the quantiles in order.
    """

    offsets: Tensor
    label_centers: Tensor
    label_scales: Tensor
    floors: Tensor
    centers: Tensor
    spreads: Tensor

    def __init__(self, schema: TableSchema, architecture: Architecture) -> None:
        super().__init__()
        # As text, since a fit searches and copies a model's objects many times.
        self._schema = json.dumps(to_dict(schema))
        self.architecture = architecture
        self.has_classes = bool(schema.label.classes)
        size = architecture.embedding_size
        self.scalars = Scalars(schema.scalars, architecture) if schema.scalars else None
        counts = [feature.counts for feature in schema.categories]
        self.categories = Lookup(counts, size, _INITIAL_SPREAD) if counts else None
        offsets = self._first_outputs(schema)
        signs = [architecture.monotone.get(feature.name, 0) for feature in schema.scalars]
        directions = torch.tensor(signs, dtype=torch.float32).repeat_interleave(size)
        directions = F.pad(directions, (0, input_width(schema, architecture) - len(directions)))
        # Of two classes only the second has a direction, so the first keeps its logit.
        self.holds_first = self.has_classes and any(signs)
        outputs = len(offsets) - self.holds_first
        self.bags = nn.ModuleList(Bag(each, schema.rows, size, outputs) for each in schema.bags)
        self.ensemble = Ensemble(directions, outputs, architecture)
        scales = [objectives.center_and_scale(label, self.objective) for label in schema.labels]
        centers, scales = torch.tensor(scales, dtype=torch.float64).T.contiguous()
        register(
            self,
            offsets=offsets,
            label_centers=centers / (schema.exposure.mean if schema.exposure else 1),
            label_scales=scales.clone(),
            floors=scales.new_tensor([0 if x.low >= 0 else -math.inf for x in schema.labels]),
            centers=torch.tensor([x for feature in schema.vectors for x in feature.centers]),
            spreads=torch.tensor([x for feature in schema.vectors for x in feature.spreads]),
        )

    def _first_outputs(self, schema: TableSchema) -> Tensor:
        """Training begins at the base rates, however rare a class is."""
        if self.has_classes:
            return torch.tensor(schema.label.shares).log()
        levels = [NormalDist().inv_cdf(level) for level in self.architecture.quantiles]
        return torch.tensor(levels or [0.0] * len(schema.labels))

    @property
    def schema(self) -> TableSchema:
        return _parsed(self._schema)

    @property
    def objective(self) -> objectives.Objective:
        name = "log_loss" if self.has_classes else self.architecture.objective
        return objectives.OBJECTIVES[name]

    @property
    def loss(self) -> Callable[..., Any]:
        """Of outputs and labels, for each row and in the label's unit. A ranking's takes groups."""
        if self.objective.deviance:
            return objectives.Deviance(self.schema.labels, self.architecture, scaled=False)
        return objectives.log_loss if self.has_classes else objectives.listwise_loss

    @property
    def prediction_batch_size(self) -> int:
        members, inputs = self.ensemble.factors.shape
        widest = members * max([inputs, *self.architecture.hidden_layers])
        return max(_NUMBERS_AT_ONCE // widest, 64)

    def inputs(self, prefix: str = "") -> dict[str, Input]:
        """The arguments, from columns of their names."""
        exposure = {"exposure": Input(f"{prefix}exposure", dtype=torch.float64)}
        return self.schema.inputs(prefix) | (exposure if self.schema.exposure else {})

    def forward(self, exposure: Tensor | None = None, **arguments: Tensor) -> Tensor:
        raw = self.raw(**arguments)
        if not self.objective.has_log_link:
            return raw
        return raw.exp() if exposure is None else raw.exp() * exposure.reshape(-1, 1)

    def raw(self, **arguments: Tensor) -> Tensor:
        """The outputs on the scale of the objective's link, for an exposure of 1."""
        outputs = self.ensemble(self._embedded(**arguments))
        for linear in self._linear(arguments):
            outputs = outputs + (linear if self.training else linear[:, None])
        return self._linked(outputs)

    def _linear(self, arguments: Mapping[str, Tensor]) -> list[Tensor]:
        """What each bag adds to the outputs directly."""
        bags = cast(Iterable[Bag], self.bags)
        return [bag.linear(arguments[f"bag_{index}"]) for index, bag in enumerate(bags)]

    def summands(self, **arguments: Tensor) -> Tensor:
        """What each column adds to the first layer and to the outputs: `[columns, N, width]`."""
        places = _input_places(self.schema, self.architecture)
        first = self.ensemble.summands(self._embedded(**arguments), places).flatten(2)
        direct = first.new_zeros(*first.shape[:2], len(self.ensemble.bias))
        for feature, linear in zip(self.schema.bags, self._linear(arguments), strict=True):
            direct[self.schema.columns.index(feature.column)] += linear
        return torch.cat([first, direct], dim=2)

    def from_sums(self, sums: Tensor) -> Tensor:
        """As `raw` in eval mode, from the sum of the `summands` of all columns."""
        first, direct = sums.tensor_split([-len(self.ensemble.bias)], dim=1)
        by_member = first.unflatten(1, (self.architecture.members, -1))
        return self._linked(self.ensemble.from_sums(by_member) + direct[:, None])

    def _linked(self, outputs: Tensor) -> Tensor:
        outputs = (F.pad(outputs, (1, 0)) if self.holds_first else outputs) + self.offsets
        if self.architecture.quantiles:
            outputs = outputs.sort(dim=-1).values
        if not self.training:
            outputs = self._averaged(outputs)
        if not self.objective.deviance:
            return outputs
        if self.objective.has_log_link:
            return outputs.double() + self.label_centers.log()
        predicted = outputs.double() * self.label_scales + self.label_centers
        # Not in training, where a prediction below the floor would have no gradient.
        is_floored = self.objective.is_robust and not self.training
        return predicted.maximum(self.floors) if is_floored else predicted

    def _embedded(
        self,
        numbers: Tensor | None = None,
        values: Tensor | None = None,
        categories: Tensor | None = None,
        vectors: Tensor | None = None,
        **bags: Tensor,
    ) -> Tensor:
        parts = []
        if self.scalars is not None:
            parts.append(self.scalars(numbers, values))
        if self.categories is not None:
            parts.append(self.categories(categories).flatten(1))
        if vectors is not None:
            parts.append(((vectors - self.centers) / self.spreads).clamp(-1, 1))
        parts += [bag(bags[f"bag_{index}"]) for index, bag in enumerate(self.bags)]
        return torch.cat(parts, dim=1)

    def _averaged(self, outputs: Tensor) -> Tensor:
        """Over the members: their probabilities or predictions, which keeps totals true."""
        if not (self.has_classes or self.objective.has_log_link):
            return outputs.mean(dim=1)
        logarithms = outputs.log_softmax(dim=2) if self.has_classes else outputs
        mean = logarithms.logsumexp(dim=1) - math.log(self.architecture.members)
        scale, shift = self.architecture.calibration
        if (scale, shift) == (1, 0):
            return mean
        shifts = mean.new_tensor([0.0] * (len(self.offsets) - 1) + [shift])
        return (scale * mean + shifts).log_softmax(dim=1)

    def columns(
        self, outputs: Tensor, thresholds: Sequence[float] | None = None
    ) -> dict[str, Tensor]:
        """What users get of the outputs. For classes, "prediction" is the index of one."""
        if self.has_classes:
            least = outputs.new_tensor(thresholds or [1.0]).log().clamp(min=-1e4)
            best = (outputs - least).argmax(dim=1)
            return {"prediction": best, "probability": outputs.softmax(dim=1)}
        if levels := self.architecture.quantiles:
            middle = min(range(len(levels)), key=lambda index: round(abs(levels[index] - 0.5), 9))
            return {"prediction": outputs[:, middle], "quantiles": outputs}
        return {"prediction": outputs if len(self.offsets) > 1 else outputs[:, 0]}
