"""Sparse embeddings, which travel by row, against dense ones and against plain PyTorch."""

import copy
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sparktrain as st
from sparktrain.core.private_apis import data_address
from sparktrain.driver.simulation import simulate
from sparktrain.updates.snapshot import RowPatch, SnapshotMirror
from sparktrain.worker import local
from sparktrain.worker.host import WorkerHost
from tests.support.arithmetic import assert_same, batches, fit, plain_loop, sgd, table, take_steps
from tests.support.embeddings import IDS, ROWS, TARGETS, Towers, adagrad, sparse_adam

Strategy = st.UpdatesStrategy
AVERAGING = Strategy(local_steps=2)
GRADIENTS = Strategy.gradient_averaging(2)
DILOCO = Strategy.diloco(2, lr=0.9, momentum=0.5)
NO_MOMENTUM = Strategy.diloco(2, lr=0.9, momentum=0)


def assert_equals_dense(model=Towers, within=1e-5, **settings):
    settings = {"workers": 3, "epochs": 2, **settings}
    expected = fit(model(sparse=False), ROWS, **settings).last_model
    assert_same(fit(model(), ROWS, **settings), expected, within)


@pytest.mark.parametrize(
    "strategy",
    [
        AVERAGING,
        GRADIENTS,
        NO_MOMENTUM,
        replace(AVERAGING, all_reducer=st.reducers.total),
        replace(AVERAGING, all_reducer=st.reducers.mean),
        replace(AVERAGING, compression="bf16"),
        replace(AVERAGING, row_averaging="sqrt"),
        replace(GRADIENTS, local_reducer=st.reducers.total),
        # These three get flat updates.
        replace(AVERAGING, all_reducer=st.reducers.median),
        replace(AVERAGING, local_reducer=st.reducers.mean),
        replace(AVERAGING, outer_optimizer=partial(torch.optim.Adam, lr=0.1, eps=0.01)),
    ],
    ids=str,
)
def test_sgd_gives_the_dense_result(strategy):
    assert_equals_dense(strategy=strategy)


@pytest.mark.parametrize("strategy", [replace(AVERAGING, optimizer_state="reset"), GRADIENTS])
def test_adagrad_gives_the_dense_result(strategy):
    assert_equals_dense(strategy=strategy, optimizer=adagrad, clip_norm=1.0)


class Transposing(nn.Embedding):
    """Its gradient's values are not contiguous, for which SGD's step has another kernel."""

    def __init__(self, sparse=True):
        torch.manual_seed(0)
        super().__init__(40, 3, sparse=sparse)

    def forward(self, ids):
        return super().forward(ids).mT.log_softmax(1)[:, 0, :1]


@pytest.mark.parametrize("ema", [None, 0.5], ids=["by row", "flat"])
def test_a_transposed_gradient_gives_the_dense_result(ema):
    assert_equals_dense(Transposing, strategy=NO_MOMENTUM, ema=ema)


@pytest.mark.parametrize("optimizer", [sgd(), adagrad, sparse_adam])
def test_one_worker_is_a_plain_loop_to_the_bit(optimizer):
    model = Towers(head=False)
    result = fit(model, ROWS, epochs=2, optimizer=optimizer, strategy=AVERAGING)
    assert_same(result, plain_loop(model, optimizer, batches(IDS, TARGETS) * 2), within=0)


def test_a_custom_reducer_gets_flat_updates():
    def first(updates):
        assert updates[0].values.shape == (4 + 2 * 40 * 3,)
        return updates[0].values

    result = fit(
        Towers(), ROWS, workers=2, rounds=1, strategy=replace(AVERAGING, all_reducer=first)
    )
    assert_same(result, plain_loop(Towers(), sgd(), batches(IDS[::2], TARGETS[::2])[:2]))


def by_hand(model, workers, rounds, divisor, momentum=0.0):
    """Local Adagrad on tables alone, a batch a round. A row's momentum waits for its next use."""
    replicas = [copy.deepcopy(model) for _ in range(workers)]
    optimizers = [adagrad(replica.parameters()) for replica in replicas]
    values = {name: p.detach().clone() for name, p in model.named_parameters()}
    velocity = {name: torch.zeros_like(p) for name, p in values.items()}
    for step in range(rounds):
        for rank, (replica, optimizer) in enumerate(zip(replicas, optimizers, strict=True)):
            replica.load_state_dict(values)
            batch = batches(IDS[rank::workers], TARGETS[rank::workers])[step]
            take_steps(replica, optimizer, [batch])
        for name, start in values.items():
            deltas = torch.stack([replica.state_dict()[name] - start for replica in replicas])
            touchers = deltas.any(dim=2, keepdim=True).sum(dim=0)
            mean = deltas.sum(dim=0) / divisor(touchers.clamp(min=1))
            velocity[name] = (momentum * velocity[name] + mean).where(touchers > 0, velocity[name])
            start += (mean + momentum * velocity[name]) * (touchers > 0)
    model.load_state_dict(values)
    return model


@pytest.mark.parametrize("momentum", [0.0, 0.5])
@pytest.mark.parametrize(
    ("averaging", "divisor"), [("mean", lambda k: 3), ("sqrt", lambda k: (3 * k).sqrt())]
)
def test_row_averaging_and_lazy_momentum(averaging, divisor, momentum):
    strategy = Strategy.diloco(1, lr=1.0, momentum=momentum, row_averaging=averaging)
    model = Towers(head=False)
    result = fit(model, ROWS, workers=3, rounds=4, optimizer=adagrad, strategy=strategy)
    assert_same(result, by_hand(model, 3, 4, divisor, momentum))


def test_a_rows_optimizer_state_is_the_mean_of_the_workers_that_stepped_it():
    model = nn.EmbeddingBag.from_pretrained(torch.zeros(4, 1), False, mode="sum", sparse=True)
    # The gradient of a row is -2 * target. Worker 0 has rows 0 and 1, and worker 1 rows 0 and 2.
    rows = table(torch.tensor([[0, 1], [0, 2]]), torch.tensor([[1.0], [2.0]]))
    state = fit(model, rows, workers=2, optimizer=adagrad)._state.snapshot.optimizer
    expected = torch.tensor([[(4 + 16) / 2], [4], [16], [0]]) + 0.1
    torch.testing.assert_close(state["weight|Adagrad|sum|tensor"], expected)


class Shrink(st.TrainingListener):
    """Writes through `.data`, into a row that no batch uses and one that most do."""

    def __init__(self, hook):
        setattr(self, hook, self.shrink)

    def shrink(self, step):
        step.model.first.weight.data[[0, 40]] *= 0.9
        step.model.first.weight.data[40] += 1 + step.worker


@pytest.mark.parametrize("strategy", [AVERAGING, GRADIENTS, NO_MOMENTUM], ids=str)
class TestOtherWrites:
    def test_max_norm(self, strategy):
        # A flat update finds writes only in rounds whose first step has some, so let all have.
        assert_equals_dense(partial(Towers, max_norm=0.01), strategy=strategy, optimizer=sgd(1.0))

    @pytest.mark.parametrize("hook", ["on_iteration_start", "on_iteration_done"])
    def test_a_listener(self, strategy, hook):
        if strategy is NO_MOMENTUM and hook == "on_iteration_done":
            strategy = replace(strategy, outer_optimizer=sgd(1.0))
        settings = {"strategy": strategy, "listeners": [Shrink(hook)], "workers": 2}
        assert_equals_dense(partial(Towers, length=41), **settings)

    def test_a_gradient_that_is_dense(self, strategy):
        class Penalised(Towers):
            def forward(self, ids):
                return super().forward(ids) + self.first.weight.square().mean()

        assert_equals_dense(Penalised, strategy=strategy)

    def test_momentum_that_a_schedule_brings(self, strategy):
        def schedule(optimizer, run):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, run.total_steps)

        assert_equals_dense(strategy=strategy, schedule=schedule)


def test_scoring_leaves_no_renormalised_rows():
    config = st.TrainingConfig(optimizer=sgd(), loss=nn.MSELoss(), features="x", labels="y")
    stopping = st.EarlyStoppingConfig([st.MaxEpochs(2)])
    results = [
        simulate(Towers(sparse, max_norm=0.5), config, stopping, ROWS[:20], ROWS[20:], workers=2)
        for sparse in (True, False)
    ]
    assert_same(results[0], results[1].last_model)


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("strategy", [AVERAGING, GRADIENTS, DILOCO], ids=str)
@pytest.mark.parametrize("spoiled", ["loss", "step"])
def test_a_discarded_round_takes_its_rows_back(strategy, workers, spoiled):
    targets = TARGETS.clone()
    targets[8 * workers] = 1e30 if spoiled == "loss" else 1e15

    def schedule(optimizer, run):
        first = 1 if strategy is GRADIENTS else 2
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1e30 if n >= first else 1)

    settings = {"workers": workers, "strategy": strategy, "schedule": schedule}
    result = fit(Towers(head=False), table(IDS, targets), **settings)
    assert [math.isfinite(progress.loss) for progress in result.history] == [True, False]
    expected = fit(Towers(head=False), ROWS, rounds=1, workers=workers, strategy=strategy)
    assert_same(result, expected.last_model, within=0)


CONTINUED = [(adagrad, DILOCO), (sparse_adam, AVERAGING), (sparse_adam, GRADIENTS)]


@pytest.mark.parametrize(("optimizer", "strategy"), CONTINUED)
def test_a_resumed_fit_is_exact(tmp_path, optimizer, strategy):
    settings = {"workers": 3, "optimizer": optimizer, "strategy": strategy}
    fit(Towers(head=False), ROWS, checkpoint_dir=tmp_path, **settings)
    resumed = fit(Towers(head=False), ROWS, epochs=3, checkpoint_dir=tmp_path, **settings)
    assert resumed.run.first_round > 0
    assert_same(resumed, fit(Towers(head=False), ROWS, epochs=3, **settings).last_model, within=0)


def test_outer_momentum_carries_over_between_flat_and_sparse_updates():
    # Every batch has every id, so that lazy momentum is the usual one.
    rows = table(torch.tensor([[0, 0, 2]] * 16), TARGETS[:16])
    flat = replace(DILOCO, all_reducer=lambda updates: st.reducers.weighted_mean(updates))
    result = None
    for epochs, strategy in enumerate([flat, DILOCO, flat], start=1):
        result = fit(
            Towers(), rows, workers=2, epochs=epochs, strategy=strategy, continue_from=result
        )
    assert_same(result, fit(Towers(), rows, workers=2, epochs=3, strategy=flat).last_model)


@pytest.mark.parametrize(
    ("optimizer", "strategy"), [*CONTINUED, (adagrad, replace(DILOCO, optimizer_state="reset"))]
)
def test_patches_add_up_to_the_snapshot_and_hold_only_changed_rows(
    monkeypatch, optimizer, strategy
):
    patches = []

    class Mirrored(WorkerHost):
        def start(self, spec, setup, snapshot):
            super().start(spec, setup, snapshot)
            self.mirror = SnapshotMirror(snapshot)

        def fetch(self, parts):
            patches.append(copy.deepcopy(self.patch(self.mirror.held(parts))))
            return self.mirror.update(patches[-1])

        def round(self, round_spec):
            reports = super().round(round_spec)
            weights = self.fetch(["weights"]).weights
            torch.testing.assert_close(weights, self.weights(), atol=0, rtol=0)
            return reports

        def snapshot(self):
            whole = super().snapshot().parts()
            torch.testing.assert_close(self.fetch(whole).parts(), whole, atol=0, rtol=0)
            return self.mirror.snapshot

    monkeypatch.setattr(local, "WorkerHost", Mirrored)
    settings = {"workers": 2, "optimizer": optimizer, "strategy": strategy}
    first = fit(Towers(head=False), ROWS, **settings)
    fit(Towers(head=False), ROWS, epochs=2, continue_from=first, **settings)
    last_round = patches[-2].parts["weights"]["first.weight"]
    assert isinstance(last_round, RowPatch)
    assert last_round.rows.tolist() == IDS[48:, 0].unique().tolist()
    assert "weights" not in patches[-1].parts


@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [*CONTINUED, (sgd(), AVERAGING), (adagrad, replace(AVERAGING, optimizer_state="average"))],
)
def test_no_round_after_the_first_works_on_a_whole_table(monkeypatch, optimizer, strategy):
    length = 100_000
    whole = set()
    addresses = set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), settings=None):
            result = operation(*arguments, **settings or {})
            tensors = [t for t in (*arguments, result) if isinstance(t, torch.Tensor)]
            if not any(t.is_sparse for t in tensors) and any(t.numel() >= length for t in tensors):
                whole.add(operation.overloadpacket.__name__)
            return result

    class Spied(WorkerHost):
        def round(self, round_spec):
            if round_spec.round == 0 or round_spec.ends_epoch:
                return super().round(round_spec)
            with Spy():
                reports = super().round(round_spec)
            addresses.add(data_address(self.workers[0].replica.named["first.weight"]))
            return reports

    monkeypatch.setattr(local, "WorkerHost", Spied)
    fit(Towers(head=False, length=length), ROWS, workers=2, optimizer=optimizer, strategy=strategy)
    views = {"select", "as_strided", "detach", "_lazy_clone", "is_set_to", "view", "alias"}
    by_row = {"embedding", "_embedding_bag", "index_select", "index_copy_", "index_fill_"}
    assert "embedding" in whole
    assert whole <= views | by_row
    # A copy on write would have moved it.
    assert len(addresses) == 1


def test_only_the_workers_fill_adagrads_state():
    class Fills(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.full_like.default:
                shapes.append(args[0].shape)
            return function(*args, **kwargs or {})

    shapes = []
    with Fills():
        fit(Towers(head=False), ROWS, workers=3, optimizer=adagrad)
    assert shapes.count((40, 3)) == 2 * 3


def test_the_default_strategy_averages_by_sqrt_from_three_workers_on():
    chosen = [fit(Towers(), ROWS, workers=n, optimizer=adagrad).run.strategy for n in (2, 4)]
    assert [strategy.row_averaging for strategy in chosen] == ["mean", "sqrt"]
    assert chosen[1].adaptive_lr_scale == 1


def test_row_averaging_is_checked():
    with pytest.raises(st.ConfigError, match="row_averaging='touched'"):
        Strategy(row_averaging="touched")
    with pytest.raises(st.ConfigError, match="row_averaging has no effect"):
        Strategy.gradient_averaging(row_averaging="sqrt")
