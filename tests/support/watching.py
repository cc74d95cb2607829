"""Seeing which rows a fit trains and validates on."""

from collections import defaultdict
from functools import partial

import torch
from torch import nn

import sparktrain as st


class Mean(nn.Module):
    """Learns the mean label, whatever it is given."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return self.mean.expand(len(x))


class EmitFeatures(st.TrainingListener):
    def on_iteration_start(self, step):
        step.emit((step.epoch, step.worker, step.batch.args[0].tolist()))


class Watched(st.EarlyStoppingListener):
    """`batches[epoch][worker]` lists the features of each of that worker's steps."""

    def __init__(self):
        self.batches = defaultdict(lambda: defaultdict(list))

    def on_round(self, progress):
        for epoch, worker, features in progress.records:
            self.batches[epoch][worker].append(features)

    def rows(self, worker=None, epoch=0):
        workers = sorted(self.batches[epoch]) if worker is None else [worker]
        return [row for each in workers for batch in self.batches[epoch][each] for row in batch]


def watch(frame, validation=None, *, workers=2, engine="auto", epochs=1, model=None, **settings):
    """Fit at a rate of 0, so that the score is the mean size of the validation labels."""
    defaults = {"features": "id", "labels": "id", "loss": nn.L1Loss(), "batch_size": 500}
    config = st.TrainingConfig(optimizer=partial(torch.optim.SGD, lr=0), **defaults | settings)
    watched = Watched()
    watched.result = st.EarlyStoppingTrainer(
        model or Mean().double(),
        config,
        st.EarlyStoppingConfig([st.MaxEpochs(epochs)]),
        cluster=st.Cluster(workers=workers, engine=engine),
        listeners=[EmitFeatures(), watched],
    ).fit(frame, validation)
    return watched
