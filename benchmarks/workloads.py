"""The four models, each with its data and settings."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import nn

from benchmarks import fashion, flights
from benchmarks.task import Feature, Task


def mlp(seed: int, rows: int | None) -> Task:
    model = dense(fashion.PIXELS, 256, 128, 10)
    return _on_fashion(model, seed, rows or fashion.TRAIN_ROWS, epochs=5, target=0.86)


def cnn(seed: int, rows: int | None) -> Task:
    model = nn.Sequential(
        nn.Unflatten(1, (1, 28, 28)),
        *_convolution(1, 8),
        *_convolution(8, 16),
        nn.Flatten(),
        nn.Linear(16 * 7 * 7, 10),
    )
    return _on_fashion(model, seed, rows or 12_800, epochs=3, target=0.82)


def wide(seed: int, rows: int | None) -> Task:
    """An MLP of 10 million parameters, where the exchange weighs most."""
    model = dense(fashion.PIXELS, 2048, 2048, 2048, 10)
    return _on_fashion(model, seed, rows or 6_144, epochs=2, target=0.75)


def flight_delays(seed: int, rows: int | None) -> Task:
    demo, data = flights.demo(), flights.splits(rows)
    return Task(
        model=demo.DelayModel(flights.cardinalities(data)),
        data=data,
        features={
            "categories": Feature(tuple(demo.CATEGORY_IDS), torch.int64),
            "numbers": Feature(tuple(demo.NUMBERS)),
        },
        label=demo.LABEL,
        loss=nn.BCEWithLogitsLoss(),
        metric="auc",
        target=0.745,
        epochs=3,
        batch_size=demo.BATCH_SIZE,
        learning_rate=demo.LEARNING_RATE,
        seed=seed,
    )


WORKLOADS: dict[str, Callable[[int, int | None], Task]] = {
    "mlp": mlp,
    "cnn": cnn,
    "flights": flight_delays,
    "wide": wide,
}


def build(name: str, seed: int = 0, rows: int | None = None) -> Task:
    """Draw the workload's starting weights from ``seed``, and write its data if need be."""
    torch.manual_seed(seed)
    return WORKLOADS[name](seed, rows)


def dense(*widths: int) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _convolution(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]


def _on_fashion(model: nn.Module, seed: int, rows: int, *, epochs: int, target: float) -> Task:
    return Task(
        model=model,
        data=fashion.splits(rows),
        features={"input": Feature(("pixels",))},
        label="label",
        loss=nn.CrossEntropyLoss(),
        metric="accuracy",
        target=target,
        epochs=epochs,
        batch_size=64,
        learning_rate=1e-3,
        seed=seed,
    )
