"""A vocabulary of ids, and the best items among all."""

import io
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn import metrics as sk
from torch import nn

import sparktrain as st
from sparktrain.driver.simulation import simulate
from sparktrain.model import retrieval, vocabulary
from tests.support import blobs


@pytest.mark.parametrize("scores_at_once", [1, 60, 2**24])
@pytest.mark.parametrize("padding", [0, 17, -1])
def test_top_k_is_a_full_sort_without_the_excluded(monkeypatch, scores_at_once, padding):
    monkeypatch.setattr(retrieval, "_SCORES_AT_ONCE", scores_at_once)
    torch.manual_seed(0)
    queries, items = torch.randn(6, 4), torch.randn(43, 4)
    exclude = torch.randint(43, (6, 30)).masked_fill(torch.rand(6, 30) < 0.3, padding)
    scores, rows = st.top_k(queries, items, 5, padding_idx=padding, exclude=exclude)
    for products, seen, found in zip(queries @ items.T, exclude.tolist(), rows, strict=True):
        ranked = products.argsort(descending=True).tolist()
        assert found.tolist() == [row for row in ranked if row not in (*seen, padding)][:5]
    torch.testing.assert_close(scores, (queries @ items.T).gather(1, rows))


def test_places_without_an_item_get_the_padding():
    items = torch.arange(4.0)[:, None]
    scores, rows = st.top_k(torch.ones(1, 1), items, 5, padding_idx=0, exclude=torch.tensor([2]))
    assert rows.tolist() == [[3, 1, 0, 0, 0]]
    assert scores.tolist() == [[3, 1, *[-np.inf] * 3]]
    nothing = torch.zeros(1, 0, dtype=torch.int32)
    assert st.top_k(torch.ones(1, 1), items, 1, padding_idx=0, exclude=nothing)[1].item() == 3
    assert not st.top_k_metrics(rows, nothing, None, padding_idx=0)["ndcg@5"].count.any()


@pytest.mark.parametrize("k", [4, 11])
def test_the_metrics_of_the_top_are_scikit_learns_over_all_items(k):
    torch.manual_seed(0)
    queries, items = torch.randn(30, 4), torch.randn(12, 4)
    # With repeats, and queries for which nothing is relevant.
    relevant = torch.randint(12, (30, 7)) * (torch.arange(30)[:, None] % 8 > torch.arange(7))
    rows = st.top_k(queries, items, k, padding_idx=0)[1]
    found = st.top_k_metrics(rows, relevant, relevant > 0, padding_idx=0)
    means = {name: float(mean.total.sum() / mean.count.sum()) for name, mean in found.items()}
    flags = torch.zeros(30, 12).scatter(1, relevant, 1)[:, 1:].numpy()
    flags, outputs = flags[flags.any(1)], (queries @ items[1:].T).numpy()[flags.any(1)]
    assert means[f"ndcg@{k}"] == pytest.approx(sk.ndcg_score(flags, outputs, k=k))
    hits = np.take_along_axis(flags, np.argsort(-outputs)[:, :k], 1).sum(1)
    assert means[f"recall@{k}"] == pytest.approx(np.mean(hits / flags.sum(1)))
    if k == 11:
        expected = sk.average_precision_score(flags, outputs, average="samples")
        assert means["map@11"] == pytest.approx(expected)


def test_relevant_ids_that_the_vocabulary_lacks_count_as_missed():
    ids = st.Vocabulary(["up", "jaws", "heat"])
    liked = [["up", "alien", "rocky"], ["alien"], ["jaws"]]
    table = pa.table({"x": [1, 1, 1], "y": [ids.rows(each).tolist() for each in liked]})

    def scores(model, batch):
        rows = torch.tensor([[1, 2]]).expand(len(batch), 2)
        return st.top_k_metrics(rows, batch.labels, batch.mask_for(None), padding_idx=0)

    options = {"loss": lambda output, labels: output.mean(), "validation_step": scores}
    config = blobs.config(labels=st.Input("y", pad=0), **options)
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(1)], score="recall@2")
    result = simulate(Rated(ids), config, stopping, table, table)
    assert result.best_score == pytest.approx((1 / 3 + 0 + 1) / 3)


def test_ids_and_rows_are_each_others_reverse():
    ids = ["b", "", "é'\0", "b", None, "B"]
    known = st.Vocabulary(ids)
    assert len(known) == 5
    assert (rows := known.rows([*ids, "new"])).tolist() == [1, 2, 3, 1, 0, 4, 0]
    assert known.ids(rows) == [*ids, None]
    assert known.ids(torch.tensor([[0, 0], [4, 1]])) == [[], ["B", "b"]]
    assert st.Vocabulary([]).extended([7, 8]).rows(["8"]).tolist() == [2]


def test_too_many_ids_are_refused(monkeypatch):
    monkeypatch.setattr(vocabulary, "MOST_IDS", 2)
    with pytest.raises(st.DataError, match="at most 2 ids"):
        st.Vocabulary(["a", "b"]).extended(["c"])


class Rated(nn.Module):
    def __init__(self, ids):
        super().__init__()
        self.ids = ids
        self.table = nn.Embedding(len(ids), 1)

    def forward(self, x):
        return self.table(x)


def fit(ids, rated, **options):
    config = blobs.config(optimizer=partial(torch.optim.SGD, lr=0.1), loss=nn.MSELoss())
    table = pa.table({"x": ids.rows(rated).numpy(), "y": np.ones(len(rated))})
    return simulate(Rated(ids), config, blobs.epochs(1), table, workers=2, **options)


def test_a_stored_vocabulary_grows_and_its_ids_keep_their_weights(tmp_path):
    yesterday = fit(st.Vocabulary(["up", "jaws"]), ["up", "jaws"], checkpoint_dir=tmp_path)
    torch.save(yesterday.best_model.state_dict(), file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    ids = st.Vocabulary.from_state_dict(stored, "ids").extended(["alien", "jaws"])
    for earlier in (yesterday, tmp_path):
        today = fit(ids, ["alien", "alien"], warm_start=earlier).best_model
        assert today.ids.to_arrow().to_pylist() == ["up", "jaws", "alien"]
        assert torch.equal(today.table.weight[:3], stored["table.weight"])
    with pytest.raises(st.ConfigError, match="gives the earlier model's ids other rows"):
        fit(st.Vocabulary(["jaws", "up"]), ["up", "jaws"], warm_start=yesterday)


def test_a_continued_fit_refuses_other_ids_of_the_same_size():
    first = fit(st.Vocabulary(["m1", "m2"]), ["m1", "m2"])
    with pytest.raises(st.ConfigError, match="gives the earlier model's ids other rows"):
        fit(st.Vocabulary(["m2", "m3"]), ["m2", "m3"], continue_from=first)
