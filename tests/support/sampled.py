"""Small tasks for the samplers: ranking a query's rows, tagging sequences, and a rare class."""

import numpy as np
import pyarrow as pa
import torch
from torch import nn

import sparktrain as st
from tests.support import blobs


def queries(sizes):
    """Each has one relevant row. The queries' rows are mixed, but first appear in this order."""
    query = np.repeat(np.arange(len(sizes)), sizes)
    place = np.concatenate([np.arange(size) for size in sizes])
    order = place.argsort(kind="stable")
    table = blobs.table(len(query)).drop_columns("y")
    table = table.append_column("y", pa.array((place[order] == 0).astype(np.float32)))
    return table.append_column("query", pa.array([f"q{index}" for index in query[order]]))


def scorer():
    torch.manual_seed(0)
    return nn.Linear(4, 1, bias=False)


def listwise(output, labels, groups):
    scores = output.flatten()
    totals = scores.new_zeros(int(groups[-1]) + 1).index_add(0, groups, scores.exp())
    return st.Mean(totals.log().sum() - (scores * labels.flatten()).sum(), len(totals))


def plain_ranking_loss(model, table):
    names = np.array(table["query"].to_pylist())
    scores = model(torch.tensor(table["x"].to_pylist())).flatten()
    labels = torch.tensor(table["y"].to_pylist())
    losses = [nn.functional.cross_entropy(scores[names == n], labels[names == n]) for n in {*names}]
    return torch.stack(losses).mean()


def ranking(**settings):
    return blobs.config(**{"loss": listwise, "sampler": st.GroupSampler("query")} | settings)


def sequences(rows):
    random = np.random.default_rng(0)
    ids = [random.integers(1, 5, length).tolist() for length in random.integers(1, 30, rows)]
    return pa.table({"ids": ids, "tags": [[token % 3 for token in row] for row in ids]})


def tagger():
    torch.manual_seed(0)
    return nn.Embedding(5, 3)


def tagging(**settings):
    columns = {"features": st.Input("ids", pad=0), "labels": st.Input("tags", pad=-100)}
    return blobs.config(**columns | {"sampler": st.LengthSampler("ids", 64)} | settings)


def rare_class(rows):
    return blobs.table(rows).set_column(1, "y", pa.array((np.arange(rows) % 13 == 0).astype(int)))


FITS = {
    "groups": (scorer, ranking(), queries([3, 14, 2, 5, 1, 4, 3, 2, 6, 3, 3, 5, 2])),
    "lengths": (tagger, tagging(), sequences(20)),
    "classes": (blobs.model, blobs.config(sampler=st.BalancedSampler("y")), rare_class(70)),
}
