"""Iris with one linear layer, fitted in process."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import sparktrain as st
from sparktrain.driver.simulation import simulate

# Read from scikit-learn's file, because importing scikit-learn takes a second.
_ROWS = np.loadtxt(
    Path(find_spec("sklearn").origin).parent / "datasets/data/iris.csv", delimiter=",", skiprows=1
)
_ROWS = np.random.default_rng(0).permutation(_ROWS)
X = torch.tensor((_ROWS[:, :4] - _ROWS[:, :4].mean(0)) / _ROWS[:, :4].std(0), dtype=torch.float32)
Y = torch.tensor(_ROWS[:, 4], dtype=torch.int64)
TABLE = pa.table({"x": X.tolist(), "y": Y.tolist(), "onehot": torch.eye(3)[Y].tolist()})
TRAINING = TABLE[:120]
VALIDATION = TABLE[120:]

# With two workers an epoch is 6 steps, in 3 rounds.
STRATEGY = st.UpdatesStrategy(local_steps=2)
CONFIG = st.TrainingConfig(
    optimizer=partial(torch.optim.SGD, lr=0.1),
    loss=torch.nn.CrossEntropyLoss(),
    features="x",
    labels="y",
    batch_size=10,
)
ADAM = replace(CONFIG, optimizer=partial(torch.optim.Adam, lr=0.05))


def linear(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Linear(4, 3)


def two_layers(seed=0, activation=torch.nn.Tanh):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(4, 5), activation(), torch.nn.Linear(5, 3))


def sgd(lr, **settings):
    return replace(CONFIG, optimizer=partial(torch.optim.SGD, lr=lr), **settings)


def fit(*conditions, model=None, config=CONFIG, rows=TRAINING, validation=VALIDATION, **options):
    """`options` are those of `EarlyStoppingConfig` and of `simulate`."""
    names = options.keys() & st.EarlyStoppingConfig.__dataclass_fields__.keys()
    stopping = st.EarlyStoppingConfig(conditions, **{name: options.pop(name) for name in names})
    options = {"workers": 2, "strategy": STRATEGY, **options}
    model = linear() if model is None else model
    return simulate(model, config, stopping, rows, validation, **options)


def validation_loss(model):
    return torch.nn.functional.cross_entropy(model(X[120:]), Y[120:]).item()


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def scripted(*values):
    """A score that gives these values in turn."""
    remaining = iter(values)
    return lambda model: next(remaining)


class Events(st.EarlyStoppingListener):
    """Keeps what it hears, and returns what `on_round` returns for a round's progress."""

    def __init__(self, on_round=lambda progress: None):
        self.runs = []
        self.rounds = []
        self.epochs = []
        self.results = []
        self._on_round = on_round

    def on_start(self, run):
        self.runs.append(run)

    def on_round(self, progress):
        self.rounds.append(progress)
        return self._on_round(progress)

    def on_epoch(self, progress):
        self.epochs.append(progress)

    def on_completion(self, result):
        self.results.append(result)


def raising(error, in_round):
    def on_round(progress):
        if progress.round == in_round:
            raise error

    return Events(on_round)


def interrupted_fit(*conditions, in_round, **options):
    """The result that a fit leaves when Ctrl-C comes after that round."""
    events = raising(KeyboardInterrupt(), in_round)
    try:
        fit(*conditions, listeners=[events, *options.pop("listeners", [])], **options)
    except KeyboardInterrupt:
        return events.results[0]
    raise AssertionError(f"the fit ended before round {in_round}")
