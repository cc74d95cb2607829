"""A tiny regression problem, fitted by sparktrain and by plain PyTorch."""

import copy
from functools import partial

import pyarrow as pa
import torch
from torch import nn

import sparktrain as st
from sparktrain.driver.simulation import simulate

OPTIONS = ("listeners", "continue_from", "warm_start", "checkpoint_dir")


def sgd(lr=0.1, **settings):
    return partial(torch.optim.SGD, lr=lr, **settings)


def adam(lr=0.01, **settings):
    return partial(torch.optim.Adam, lr=lr, **settings)


def regression(rows, dtype=torch.float32):
    x = torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows), dtype=dtype)
    return x, (x[:, :1] - 0.5 * x[:, 1:2] * x[:, 2:3]).tanh()


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1))


def table(x, y, **more):
    return pa.table({name: column.tolist() for name, column in {"x": x, "y": y, **more}.items()})


def fit(model, rows, *, workers=1, epochs=1, rounds=None, strategy=None, **settings):
    """Unshuffled SGD on the squared error, unless `settings` say otherwise."""
    options = {key: settings.pop(key) for key in OPTIONS if key in settings}
    usual = {"optimizer": sgd(), "loss": nn.MSELoss(), "features": "x", "labels": "y"}
    config = st.TrainingConfig(**usual | {"batch_size": 4, "shuffle": False} | settings)
    stopping = st.EarlyStoppingConfig([st.MaxRounds(rounds) if rounds else st.MaxEpochs(epochs)])
    return simulate(model, config, stopping, rows, workers=workers, strategy=strategy, **options)


def batches(x, y, size=4):
    return list(zip(x.split(size), y.split(size), strict=True))


def take_steps(model, optimizer, steps, loss=nn.functional.mse_loss):
    for x, y in steps:
        optimizer.zero_grad()
        loss(model(x), y).backward()
        optimizer.step()
    return model


def plain_loop(model, optimizer, steps, loss=nn.functional.mse_loss):
    model = copy.deepcopy(model)
    return take_steps(model, optimizer(model.parameters()), steps, loss)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def with_values(model, values):
    model = copy.deepcopy(model)
    nn.utils.vector_to_parameters(values.detach().clone(), model.parameters())
    return model


def assert_same(result, expected, within=1e-5):
    actual = result.last_model.state_dict()
    torch.testing.assert_close(actual, expected.state_dict(), atol=within, rtol=0)


class Records(st.EarlyStoppingListener):
    """What the workers emitted, round by round."""

    def __init__(self):
        self.rounds = []

    def on_round(self, progress):
        self.rounds.append(list(progress.records))

    @property
    def all(self):
        return [record for records in self.rounds for record in records]
