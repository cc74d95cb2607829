"""What a pickle of sparktrain 0.2 holds of a tabular model, and making today's model of it."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import nn

from sparktrain.core.seeding import seeded_torch
from sparktrain.tabular.columns.schema import ClassValue, from_dict
from sparktrain.tabular.exported import ExportedModel
from sparktrain.tabular.learning.architecture import Architecture
from sparktrain.tabular.learning.network import TabularNetwork
from sparktrain.tabular.predictor import Predictor


@dataclass(frozen=True)
class Feature:
    name: str
    kind: str
    missing: float
    edges: list[float]
    median: float
    categories: list[str | None]
    ids: list[int]
    counts: list[int]
    unseen: float
    width: int
    spread: float
    zone: str | None


@dataclass(frozen=True)
class Label:
    classes: list[ClassValue]
    shares: list[float]
    mean: float
    spread: float


@dataclass(frozen=True)
class TableSchema:
    features: list[Feature]
    label: Label


class Weights(nn.Module):
    """Stands for the network and each of its parts, whose weights have kept their names."""


class Attributes:
    """Stands for an object of which only the attributes count."""

    # Those of an exported model, and of its encoder.
    _network: Weights
    _thresholds: np.ndarray
    _encoder: "Attributes"
    _lenient: bool


def renew(value: Any) -> None:
    """Turns a stage's `Fitted` into a `Predictor`, and gives an exported model one."""
    held = vars(value) if type(value) in (Attributes, ExportedModel) else {}
    if "network" in held:
        value.__class__ = Predictor
        value.__dict__ = vars(_predictor(held["schema"], held["network"]))
    elif "_encoder" in held:
        thresholds = held["_thresholds"].tolist() if held["_thresholds"].ndim else None
        settings = (thresholds, vars(held["_encoder"])["_lenient"])
        value.__dict__ = vars(
            ExportedModel(_predictor(held["_schema"], held["_network"], *settings))
        )


def _predictor(schema: TableSchema, stored: Any, *settings: Any) -> Predictor:
    weights = stored.state_dict()
    layers = stored.ensemble.layers
    embeddings = (weights.get(name) for name in ("scalars.bins.weight", "categories.weight"))
    architecture = Architecture(
        hidden_layers=[layer.out_features for layer in layers[::3]],
        embedding_size=next((each.shape[-1] for each in embeddings if each is not None), 1),
        members=len(weights["ensemble.factors"]),
        dropout=layers[-1].p if len(layers) else 0.0,
    )
    with seeded_torch(0):
        network = TabularNetwork(from_dict({"format": 1, **asdict(schema)}), architecture)
    network.load_state_dict(weights)
    return Predictor(network.eval(), *settings)
