"""Batches by group, by length and by class, as the workers of a fit get them."""

from collections import Counter, defaultdict
from dataclasses import replace
from datetime import date
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import sparktrain as st
from sparktrain.data import balancing, batching
from sparktrain.data.loading import load_shards
from sparktrain.data.sampler import Blocks, ShardLoader, for_shards
from sparktrain.data.shard import Shard, with_whole_groups
from sparktrain.driver.fit_config import FitConfig
from sparktrain.driver.simulation import simulate
from sparktrain.worker.local import LocalLauncher
from tests.support import blobs, sampled
from tests.support.shards import batch_of, config_of, pieces_of, plan_of

BY_GROUP, BY_LENGTH, BY_CLASS = (
    kind("key") for kind in (st.GroupSampler, st.LengthSampler, st.BalancedSampler)
)
BY_TOKENS = st.LengthSampler("key", max_tokens=2000)


def skewed_groups(count=300):
    random = np.random.default_rng(0)
    return random.permutation(np.repeat(np.arange(count), random.zipf(1.7, count).clip(max=90)))


def uneven_lengths(rows):
    return np.random.default_rng(0).lognormal(4, 1, rows).clip(1, 2000).astype(np.int64)


class Loaded:
    """Workers' rows, each of which is its own index in `keys`."""

    def __init__(self, keys, sampler, workers=2, model=None, **settings):
        table = pa.table({"x": np.arange(len(keys)), "key": keys})
        config = config_of(sampler=sampler, features=["x"], loss=torch.sum, **settings)
        fit_config = FitConfig(model or nn.Linear(1, 1), config, blobs.epochs(1))
        spec = fit_config.worker_spec(lambda name: table[name].type, "cpu", False)
        engine = LocalLauncher(spec, [table], workers).launch()
        self.shards = [worker.shards.training for worker in engine._host.workers]
        self.sampler = for_shards(fit_config.sampler(engine.capabilities), sampler, engine.shards)

    def steps(self, epoch=0):
        """By worker and step, the rows of each batch."""
        loaders = (ShardLoader(s, self.sampler, i, s.rows) for i, s in enumerate(self.shards))
        return [rows_in(loader.batches(epoch, range(10**6))) for loader in loaders]

    def batches(self, epoch=0):
        return [rows for steps in self.steps(epoch) for step in steps for rows in step]

    def scored(self):
        return [rows for s in self.shards for (rows,) in rows_in([b] for b in s.in_order(1))]


def rows_in(steps):
    return [[batch.args[0].flatten().long().tolist() for batch in step] for step in steps]


def assert_each_once(batches, rows):
    assert sorted(row for batch in batches for row in batch) == list(range(rows))


def share_kept(first, second):
    """Of the batches, how many the second epoch repeats."""
    return len(set(map(frozenset, first)) & set(map(frozenset, second))) / len(first)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(batching, "WINDOW_ROWS", 200)
    monkeypatch.setattr(balancing, "SCAN_ELEMENTS", 300)


# Groups


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_group_is_in_one_batch_and_only_a_large_one_exceeds_the_batch_size(accumulate):
    keys = skewed_groups()
    loaded = Loaded([f"query {k}" for k in keys], BY_GROUP, 3, batch_size=32, accumulate=accumulate)
    for batches in (loaded.batches(0), loaded.batches(1), loaded.scored()):
        assert_each_once(batches, len(keys))
        assert sum(len(set(keys[rows])) for rows in batches) == len(set(keys))
        assert all(len(rows) <= 32 or len(set(keys[rows])) == 1 for rows in batches)
        assert len(batches) < 1.5 * len(keys) / 32


def test_groups_meet_other_groups_in_each_epoch():
    keys = skewed_groups(1000)
    loaded = Loaded(keys, BY_GROUP, batch_size=32)
    mixed = ([b for b in loaded.batches(epoch) if len(set(keys[b])) > 1] for epoch in (0, 1))
    assert share_kept(*mixed) < 0.1


@pytest.mark.parametrize(
    "values",
    [
        [7, 7, -1, 2**62, 2**62],
        ["", "", "a", "a\0", "a\0"],
        [b"ab", b"ab", b"ba", b"", b""],
        [0.0, -0.0, 1.0, 2.0, 2.0],
        [True, True, False, True, True],
        [date(2024, 1, day) for day in (1, 1, 2, 3, 3)],
        [Decimal(text) for text in ("1.5", "1.5", "1.6", "2.0", "2.0")],
        pa.array(["x", "a", "a", "b", "c", "c"]).dictionary_encode()[1:],
    ],
)
def test_a_batch_numbers_its_groups(values):
    batch = batch_of({"x": [0.0] * 5, "key": values}, sampler=BY_GROUP, piece_rows=1)
    assert batch.groups.tolist() == [0, 0, 1, 2, 2]


def test_a_huge_group_is_refused():
    with pytest.raises(st.DataError, match=r"'key' has one value in more than 1,000,000.*finer"):
        Loaded(np.repeat([0, 1, 2], [5, 1_000_001, 5]), BY_GROUP, 1, shuffle=False)


def test_pieces_are_cut_between_groups():
    table = pa.table({"x": np.arange(12.0), "key": list("aabbbbbbbcdd")})
    plan = plan_of(table, config_of(sampler=BY_GROUP))
    pieces = with_whole_groups(plan, pieces_of(table, 3))
    assert ["".join(piece["key"].to_pylist()) for piece in pieces] == ["aa", "bbbbbbbc", "dd"]


@pytest.mark.parametrize("strategy", [st.UpdatesStrategy.gradient_averaging(), None])
def test_workers_with_unequal_numbers_of_batches_train_on_all_groups(strategy):
    sizes = [40, 3, 40, 3, 40, 3, 40]
    table = sampled.queries(sizes)
    config = sampled.ranking(batch_size=8, shuffle=False)
    result = simulate(
        sampled.scorer(), config, blobs.epochs(2), table, workers=2, strategy=strategy
    )
    assert result.history[-1].examples == 2 * sum(sizes)
    assert result.history[-1].iteration == 2 * 4 - 1


def test_a_loss_gets_the_groups_and_steps_as_plain_pytorch_on_all_groups():
    table = sampled.queries([3, 5, 2, 4, 6])
    config = sampled.ranking(batch_size=100, optimizer=partial(torch.optim.SGD, lr=0.5))
    options = {"workers": 2, "strategy": st.UpdatesStrategy.gradient_averaging()}
    result = simulate(sampled.scorer(), config, blobs.epochs(1), table, table, **options)

    model = sampled.scorer()
    sampled.plain_ranking_loss(model, table).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    blobs.assert_same_weights(result.best_model, model)
    assert result.best_score == pytest.approx(sampled.plain_ranking_loss(model, table).item())


def test_a_loss_that_needs_whole_groups_is_never_tried_on_a_part_of_one():
    def of_fours(output, labels):
        return nn.functional.cross_entropy(output.view(-1, 4), labels.view(-1, 4).argmax(1))

    table = sampled.queries([4] * 9)
    config = sampled.ranking(loss=of_fours, batch_size=6)
    assert simulate(sampled.scorer(), config, blobs.epochs(1), table, table).best_score > 0


def test_a_collate_may_count_on_whole_groups():
    def in_threes(columns):
        return columns["x"].view(-1, 3, 4), columns["y"].view(-1, 3).argmax(1)

    def listwise(output, labels):
        return nn.functional.cross_entropy(output[..., 0], labels)

    table = sampled.queries([3] * 12)
    config = sampled.ranking(collate=in_threes, loss=listwise, batch_size=9)
    result = simulate(sampled.scorer(), config, blobs.epochs(1), table, table)
    expected = sampled.plain_ranking_loss(result.best_model, table)
    assert result.best_score == pytest.approx(expected.item())


def test_rows_that_repeat_in_other_groups_resume_on_other_workers(tmp_path):
    rows = np.arange(400)
    kinds = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(0, 4, len(rows))]
    table = pa.table({"x": list(kinds), "y": 1.0 * (rows % 5 == 0), "query": rows // 5})
    fit = partial(simulate, sampled.scorer(), sampled.ranking(), checkpoint_dir=tmp_path)
    fit(blobs.epochs(1), table, workers=2)
    assert fit(blobs.epochs(2), table, workers=3).total_epochs == 2


def test_a_collate_may_not_part_rows_from_their_groups():
    def backwards(columns):
        return columns["x"].flip(0), columns["y"].flip(0)

    table = sampled.queries([3] * 8)
    with pytest.raises(st.ConfigError, match="each row's group is matched to them"):
        simulate(sampled.scorer(), sampled.ranking(collate=backwards), blobs.epochs(1), table)


def test_a_loss_with_groups_needs_the_sampler():
    with pytest.raises(st.ConfigError, match=r"takes `groups`.*GroupSampler"):
        config = sampled.ranking(sampler=None)
        simulate(sampled.scorer(), config, blobs.epochs(1), sampled.queries([3, 3]))


# Lengths


@pytest.mark.parametrize("rows", [5, 100, 6000])
@pytest.mark.parametrize("sampler", [BY_LENGTH, BY_TOKENS])
def test_under_a_tenth_is_padding_and_every_row_comes_once(sampler, rows):
    lengths = uneven_lengths(rows)
    loaded = Loaded(lengths, sampler, batch_size=16)
    for batches in (loaded.batches(0), loaded.batches(1), loaded.scored()):
        assert_each_once(batches, rows)
        padded = [len(batch) * lengths[batch].max() for batch in batches]
        assert lengths.sum() > 0.9 * sum(padded)
        assert max(padded) <= 2000 if sampler.max_tokens else max(map(len, batches)) <= 16


@pytest.mark.parametrize("sampler", [BY_LENGTH, BY_TOKENS])
def test_full_batches_are_drawn_anew_and_take_like_time_on_all_workers(sampler):
    lengths = uneven_lengths(9000)
    loaded = Loaded(lengths, sampler, batch_size=16)
    first = loaded.batches(0)
    assert first == loaded.batches(0)
    assert share_kept(*([b for b in loaded.batches(e) if len(b) > 3] for e in (0, 1))) < 0.05
    assert len(first) < 1.25 * (lengths.sum() / 2000 if sampler.max_tokens else 9000 / 16)
    padded = [[len(rows) * lengths[rows].max() for (rows,) in steps] for steps in loaded.steps()]
    ours, theirs = np.array(list(zip(*padded, strict=False))).T
    assert np.maximum(ours, theirs).sum() < 1.04 * (ours + theirs).sum() / 2
    assert abs(np.corrcoef(ours, np.arange(len(ours)))[0, 1]) < 0.2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_plan_knows_the_steps_under_max_tokens(accumulate):
    class Counts(st.TrainingListener):
        def on_forward_pass(self, step):
            assert step.batch.args[0].numel() <= 64
            step.emit((step.epoch, step.iteration))

    class Hears(st.EarlyStoppingListener):
        def on_round(self, progress):
            heard.update(progress.records)

    heard = set()
    table = sampled.sequences(60)
    config = sampled.tagging(accumulate=accumulate)
    result = simulate(
        sampled.tagger(), config, blobs.epochs(3), table, workers=2, listeners=[Counts(), Hears()]
    )
    assert result.history[-1].examples == 3 * 60
    assert Counter(e for e, _ in heard) == dict.fromkeys(range(3), result.run.steps_per_epoch)
    assert len(heard) == result.run.total_steps


def test_a_step_weighs_by_its_tokens():
    """Worker 0 has a batch of short rows, and worker 1 a batch of long ones."""
    ids = [[1, 2], [3, 1, 2, 4, 4, 1, 3, 2], [2, 3], [4, 4, 2, 1, 3, 3, 1, 1]]
    table = pa.table({"ids": ids, "tags": [[token % 3 for token in row] for row in ids]})
    config = sampled.tagging(optimizer=partial(torch.optim.SGD, lr=0.5), shuffle=False)
    result = simulate(sampled.tagger(), config, blobs.epochs(1), table, workers=2)

    model = sampled.tagger()
    tokens = torch.tensor([token for row in ids for token in row])
    nn.functional.cross_entropy(model(tokens), tokens % 3).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    blobs.assert_same_weights(result.best_model, model)


def test_in_batch_negatives_rank_every_row_in_its_own_batch():
    class Pairs(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ x.T

    def with_own_index(columns):
        return columns["x"], torch.arange(len(columns["x"]))

    lengths = [2] * 12 + [4] * 6 + [24]
    table = blobs.table(len(lengths)).append_column("n", pa.array(lengths))
    config = blobs.config(labels=None, collate=with_own_index, sampler=st.LengthSampler("n", 24))
    torch.manual_seed(0)
    result = simulate(Pairs(4, 4), config, blobs.epochs(1, score="mrr"), table, table)

    outputs = map(result.best_model, torch.tensor(table["x"].to_pylist()).split([12, 6, 1]))
    ranks = torch.cat([(scores >= scores.diag()[:, None]).sum(1) for scores in outputs])
    assert result.best_score == pytest.approx((1 / ranks).mean().item())


def test_an_array_is_as_long_as_its_input_leaves_it():
    features = st.Input("x", pad=0, fill=0, max_length=4)
    sampler = st.LengthSampler("x", max_tokens=4)
    batch = batch_of({"x": [[1] * 9, None]}, features=features, sampler=sampler)
    assert batch.padding.sum(1).tolist() == [4, 0]


@pytest.mark.parametrize("sampler", [BY_GROUP, BY_LENGTH])
def test_batch_norm_gets_no_single_row(sampler):
    keys = np.repeat([1, 50, 500, 900], [1, 4, 4, 1])
    loaded = Loaded(keys, sampler, 1, nn.BatchNorm1d(1), batch_size=4)
    assert_each_once(loaded.batches(), 10)
    assert min(map(len, loaded.batches())) > 1


# Classes


@pytest.mark.usefixtures("small_windows")
def test_each_class_is_drawn_equally_often_though_a_worker_lacks_one():
    keys = np.array(["common"] * 1700 + ["other"] * 300, object)
    keys[[0, 1]] = "rare"  # Unshuffled, workers 2 and 3 have none.
    loaded = Loaded(keys, BY_CLASS, 4, batch_size=32, shuffle=False)
    assert [len(steps) for steps in loaded.steps()] == [16] * 4
    turns = defaultdict(Counter)
    for epoch in range(3):
        drawn = [row for batch in loaded.batches(epoch) for row in batch]
        assert Counter(keys[drawn]) == pytest.approx(dict.fromkeys(set(keys), 2000 / 3), abs=5)
        for row in drawn:
            turns[keys[row]][row] += 1
    assert len(turns["other"]) == 300
    assert len(turns["common"]) > 1200  # Of 2,000 draws, few repeat while others wait.
    assert len(set(keys[loaded.batches()[0]])) == 3
    assert_each_once(loaded.scored(), 2000)


def test_a_class_on_too_few_workers_is_refused():
    with pytest.raises(st.DataError, match=r"'key'.*1 training row.*only 1 of the 4.*workers="):
        Loaded([1] + [0] * 99, BY_CLASS, 4)


def test_too_many_classes_are_refused(monkeypatch):
    monkeypatch.setattr(balancing, "MOST_CLASSES", 10)
    with pytest.raises(st.DataError, match=r"'key' has more than 10 values.*bins"):
        Loaded(list(range(16)), BY_CLASS)


# All samplers


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("sampler", [BY_GROUP, BY_TOKENS, BY_CLASS])
def test_a_round_needs_only_the_blocks_that_the_driver_names(sampler):
    loaded = Loaded(skewed_groups() + 1, sampler, accumulate=2)
    sizes = [shard.rows for shard in loaded.shards]
    for steps in (range(1), range(1, 3), range(2, 99)):
        blocks = np.unique(np.concatenate(loaded.sampler.blocks_of(sizes, 1, steps, 7)))
        for rank, shard in enumerate(loaded.shards):
            rows = np.flatnonzero(np.isin(np.arange(shard.rows) // 7, blocks))
            held = Shard.of(shard.plan, len(rows), shard.decoded(rows))
            loader = ShardLoader(held, loaded.sampler, rank, shard.rows, Blocks(blocks, 7))
            expected = loaded.steps(1)[rank][steps.start : steps.stop]
            assert rows_in(loader.batches(1, steps)) == expected


@pytest.mark.parametrize("sampler", [BY_GROUP, BY_TOKENS, BY_CLASS])
def test_a_worker_may_have_no_rows(sampler):
    assert sorted(map(len, Loaded([5, 5], sampler, 3).steps()))[0] == 0


@pytest.mark.parametrize("name", sampled.FITS)
def test_a_fit_resumes_within_an_epoch_to_the_same_weights(name, tmp_path):
    model, config, table = sampled.FITS[name]
    strategy = st.UpdatesStrategy(local_steps=1, snapshot_rounds=1)

    def fit(condition, config=config, **options):
        stopping = st.EarlyStoppingConfig([condition])
        return simulate(model(), config, stopping, table, workers=2, strategy=strategy, **options)

    assert fit(st.MaxRounds(2), checkpoint_dir=tmp_path).total_epochs == 0
    resumed = fit(st.MaxEpochs(2), checkpoint_dir=tmp_path)
    blobs.assert_same_weights(resumed.last_model, fit(st.MaxEpochs(2)).last_model, 0)
    with pytest.raises(st.ConfigError, match="has sampler, but this run has none"):
        fit(st.MaxEpochs(3), replace(config, sampler=None), checkpoint_dir=tmp_path)


def test_a_sampler_moves_no_row_to_the_other_side():
    table = pa.table({"x": np.arange(200.0), "key": np.arange(200) % 3})

    def held_out(sampler):
        plan = plan_of(table, config_of(sampler=sampler))
        shard = load_shards(plan, [(0.3, piece) for piece in pieces_of(table)]).validation
        return shard.batch(np.arange(shard.rows)).args[0].tolist()

    assert held_out(None) == held_out(BY_CLASS) == held_out(BY_LENGTH)


@pytest.mark.parametrize(
    ("sampler", "values", "message"),
    [
        (BY_GROUP, [[1], [2]], "one value a row.*concat_ws"),
        (BY_GROUP, ["a", None], "holds nulls.*dropna"),
        (BY_CLASS, [1.0, float("nan")], "holds nan.*bins"),
        (BY_CLASS, [1.0, 0.25], "holds 0.25.*bins"),
        (BY_LENGTH, ["a", "bb"], "integer column or an array.*F.length"),
        (BY_LENGTH, [1.5, 2.0], "integer column or an array"),
        (BY_LENGTH, [3, -1], "holds -1.*filter"),
        (BY_LENGTH, [[1], None], "holds nulls"),
        (BY_TOKENS, [3, 2001], "length 2,001.*max_tokens=2,000.*max_length"),
    ],
)
def test_a_column_that_does_not_suit_is_named(sampler, values, message):
    with pytest.raises(st.DataError, match=f"column 'key'.*{message}"):
        Loaded(values, sampler)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: st.GroupSampler(["a", "b"]), "a column's name"),
        (lambda: st.LengthSampler("n", max_tokens=0), "max_tokens"),
        (lambda: config_of(sampler="query"), "st.GroupSampler"),
        (lambda: config_of(sampler=BY_LENGTH, drop_last=True), "Remove drop_last"),
    ],
)
def test_a_wrong_setting_is_refused(make, message):
    with pytest.raises(st.ConfigError, match=message):
        make()
