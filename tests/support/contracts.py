"""Fits that must give one result on every engine. Each combines several features."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import sparktrain as st
from sparktrain.driver.simulation import simulate
from tests.support import blobs, embeddings, gan, sampled, stateful

Strategy = st.UpdatesStrategy


@dataclass(frozen=True)
class Contract:
    """With `resumes`, an engine trains each epoch in a fit of its own, through a checkpoint."""

    model: Callable[[], nn.Module]
    config: st.TrainingConfig
    strategy: st.UpdatesStrategy
    tables: list[pa.Table]
    stopping: st.EarlyStoppingConfig = field(default_factory=lambda: blobs.epochs(1))
    listeners: tuple[type[st.TrainingListener], ...] = ()
    resumes: bool = False
    most_bytes: float = float("inf")

    def options(self, *listeners):
        own = [listener() for listener in self.listeners]
        return {"strategy": self.strategy, "listeners": [*own, *listeners]}

    def in_process(self, *listeners, **options):
        arguments = (self.model(), self.config, self.stopping, *self.tables)
        return simulate(*arguments, workers=2, **self.options(*listeners), **options)

    def on_spark(self, spark, engine, *listeners, **options):
        options |= self.options(*listeners)
        trainer = blobs.trainer(self.model(), self.config, self.stopping, engine, **options)
        return trainer.fit(*(blobs.frame_of(spark, table) for table in self.tables))

    def for_epochs(self, count):
        return replace(self, stopping=blobs.epochs(count))


def assert_same_state(found, expected):
    """The models, and the state of the optimizers."""
    stateful.assert_same_state(found.best_model, expected.best_model)
    stateful.assert_same_state(found.last_model, expected.last_model)
    parts = (result._state.snapshot.parts() for result in (found, expected))
    torch.testing.assert_close(*parts, atol=1e-5, rtol=1e-5)


def decay(optimizer, _):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


class CountsItsSteps(st.TrainingListener):
    steps = 0

    def on_backward_pass(self, step):
        self.steps += 1
        step.emit((step.worker, step.iteration, self.steps, step.updates["0.bias"][0].item()))

    def on_epoch_end(self, step):
        step.emit((step.worker, step.iteration, self.steps, 0.0))


class NoisyCollate:
    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, columns):
        return columns["x"] + 0.1 * self.generator.random(), columns["y"]


def with_strategy(strategy, stopping):
    """Buffers, dropout, the user's generator, a schedule, a listener's state and uneven shards."""
    # Momentum SGD, because Adam magnifies rounding where BatchNorm cancels a bias.
    optimizer = partial(torch.optim.SGD, lr=0.1, momentum=0.9)
    return Contract(
        lambda: blobs.model(nn.BatchNorm1d(8), nn.Dropout(0.2)),
        blobs.config(
            optimizer=optimizer, schedule=decay, train_collate=NoisyCollate(), shuffle=False
        ),
        strategy,
        [blobs.table(133), blobs.table(41, seed=1)],
        stopping,
        (CountsItsSteps,),
    )


def margins(model, batch):
    logits = model(*batch.args)
    return {"margin": (logits[:, 1] - logits[:, 0]) * (2 * batch.labels - 1)}


def scored_by_a_step(contract):
    return replace(contract, config=replace(contract.config, validation_step=margins))


STRATEGIES = {
    "kept optimizer state": with_strategy(
        Strategy(local_steps=3, snapshot_rounds=2), blobs.epochs(2, score="auc")
    ),
    "gradients": scored_by_a_step(
        with_strategy(
            Strategy.gradient_averaging(4), blobs.epochs(2, score="margin", maximize=True)
        )
    ),
    "outer optimizer and own reducer": with_strategy(
        Strategy.diloco(4, optimizer_state="reset", all_reducer=lambda updates: updates[-1].values),
        st.EarlyStoppingConfig([st.MaxSteps(10)], every_rounds=3),
    ),
}


def slow_noise(columns):
    time.sleep(0.0006)  # Two of these make a step worth building ahead.
    return columns["x"] + 0.1 * torch.randn_like(columns["x"]), columns["y"]


# An epoch is three rounds.
_DELTAS = Strategy(local_steps=7, optimizer_state="average")
_BUILT_IN = blobs.config(
    optimizer={
        "0.*": partial(torch.optim.Adam, lr=0.01),
        "*": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    },
    schedule={"*": decay},
    train_collate=slow_noise,
    batch_size=2,
    accumulate=2,
    drop_last=True,
    ema=0.8,
    shuffle=False,
)
STEPS = {
    "built-in step": Contract(
        lambda: blobs.model(nn.Dropout()), _BUILT_IN, _DELTAS, [blobs.table(127)]
    ),
    "own step": Contract(
        gan.model,
        replace(gan.config(), batch_size=4, shuffle=False),
        _DELTAS,
        [pa.table({"x": gan.samples(127).numpy()})],
    ),
    "fp16 with masters": Contract(
        lambda: blobs.model().half(),
        blobs.config(precision="fp16", batch_size=4, shuffle=False),
        _DELTAS,
        [blobs.table(127)],
    ),
    "fp16 gradients": Contract(
        lambda: blobs.model().half(),
        blobs.config(precision="fp16", batch_size=1, shuffle=False),
        Strategy.gradient_averaging(32),
        [blobs.table(127)],
    ),
}


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        # Quantisation's observers go on learning while they score, so no two scores agree.
        self.parts = nn.ModuleList(
            stateful.build(n) for n in stateful.MODELS if n != "quantisation"
        )
        self.base = nn.BatchNorm1d(4).requires_grad_(False).eval()
        self.head = nn.Linear(len(self.parts), 2)

    def forward(self, x):
        return self.head(torch.cat([part(self.base(x)) for part in self.parts], dim=1))


class FreezeHead(st.TrainingListener):
    def on_epoch_start(self, step):
        step.model.head.requires_grad_(step.epoch > 0)


def with_model_state(strategy):
    """All that training can change beside the trainable parameters."""
    return Contract(
        Everything,
        blobs.config(optimizer=stateful.ScheduleFree, shuffle=False),
        strategy,
        [blobs.table(40), blobs.table(10, seed=1)],
        blobs.epochs(2),
        (stateful.Follow, FreezeHead),
        resumes=True,
    )


def with_tables(strategy):
    """Sparse embeddings of 2.4 MB, which travel by row."""
    return Contract(
        partial(embeddings.Towers, length=100_000),
        blobs.config(optimizer=embeddings.adagrad, loss=nn.MSELoss(), batch_size=4, shuffle=False),
        strategy,
        [embeddings.ROWS],
        most_bytes=100_000,
    )


def with_sampler(model, config, table):
    """Workers with unequal numbers of steps, and rounds that begin within an epoch."""
    is_ranking = isinstance(config.sampler, st.GroupSampler)
    stopping = blobs.epochs(1, score="ndcg@3" if is_ranking else "loss")
    config = replace(config, shuffle=False)
    return Contract(model, config, Strategy(local_steps=3), [table, table], stopping)


CONTRACTS = {
    **{f"sampler by {name}": with_sampler(*fit) for name, fit in sampled.FITS.items()},
    **STRATEGIES,
    **STEPS,
    "model state, deltas": with_model_state(Strategy(local_steps=1)),
    "model state, gradients": with_model_state(Strategy.gradient_averaging()),
    "tables, deltas": with_tables(Strategy.diloco(4, row_averaging="sqrt")),
    "tables, gradients": with_tables(Strategy.gradient_averaging(4)),
}
