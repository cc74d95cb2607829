"""A click model with a large sparse embedding table, made-up logs for it, and its plain loop.

This module runs inside DDP's processes, so it imports neither Spark nor sparktrain.
"""

import os
import time
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.contenders import TIMEOUT

FIELDS = 8
WIDTH = 16
LEARNING_RATE = 0.05


class ClickModel(nn.Module):
    def __init__(self, table_rows: int, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(FIELDS * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
        weight = torch.empty(table_rows, WIDTH).normal_(std=0.01)
        self.table = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.table(ids).flatten(1)).squeeze(1)


class Log(NamedTuple):
    ids: Tensor
    clicked: Tensor

    def table(self) -> pa.Table:
        offsets = np.arange(0, self.ids.numel() + 1, FIELDS, dtype=np.int32)
        ids = pa.ListArray.from_arrays(offsets, self.ids.flatten().numpy())
        return pa.table({"ids": ids, "clicked": self.clicked.numpy()})

    @staticmethod
    def read(directory: Path, rank: int = 0, ranks: int = 1) -> "Log":
        table = pa.concat_tables(map(pq.read_table, sorted(directory.iterdir())[rank::ranks]))
        ids = table["ids"].combine_chunks().flatten().to_numpy().reshape(-1, FIELDS)
        return Log(torch.tensor(ids), torch.tensor(table["clicked"].to_numpy()))


def made_up(rows: int, ids: int, seed: int, least_rank: int = 1) -> Log:
    """Each field draws from its own ids by Zipf's law, and each id adds its part to the logit.

    `least_rank` leaves out the commoner ids of each field.
    """
    world = np.random.default_rng(0)
    effects = world.normal(0, 0.5, ids)
    scattered = world.permutation(ids)
    draws = np.random.default_rng([seed, least_rank])
    field_size = ids // FIELDS
    ranks = np.exp(draws.uniform(np.log(least_rank), np.log(field_size + 1), (rows, FIELDS)))
    chosen = scattered[ranks.astype(np.int64) - 1 + np.arange(FIELDS) * field_size]
    clicked = draws.logistic(size=rows) < effects[chosen].sum(axis=1) - 1
    return Log(torch.from_numpy(chosen), torch.from_numpy(clicked).float())


def loss_on(model: nn.Module, log: Log) -> float:
    with torch.no_grad():
        return nn.functional.binary_cross_entropy_with_logits(model(log.ids), log.clicked).item()


def train(model: nn.Module, log: Log, batch_size: int, epochs: int = 1) -> nn.Module:
    optimizer = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)
    for _ in range(epochs):
        for rows in torch.randperm(len(log.ids)).split(batch_size):
            optimizer.zero_grad()
            logits = model(log.ids.index_select(0, rows))
            clicked = log.clicked.index_select(0, rows)
            nn.functional.binary_cross_entropy_with_logits(logits, clicked).backward()
            optimizer.step()
    return model


def ddp_rank(data: Path, table_rows: int, batch_size: int, seed: int) -> tuple[float, ...]:
    """One rank under TorchDistributor: when training began and ended, and the test loss.

    Each rank builds the model itself and the weights never return, which spares DDP both journeys.
    """
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT))
    try:
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        torch.sparse.check_sparse_tensor_invariants.disable()
        model = ClickModel(table_rows, seed)
        log = Log.read(data / "train", dist.get_rank(), dist.get_world_size())
        began = time.monotonic()
        train(DistributedDataParallel(model), log, batch_size)
        ended = time.monotonic()
        dist.barrier()  # So that no rank closes its sockets under the other's last exchange.
        return began, ended, loss_on(model, Log.read(data / "test"))
    finally:
        dist.destroy_process_group()
