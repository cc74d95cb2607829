"""A loss that asks for the other workers' batches is refused before training."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import sparktrain as st
from sparktrain.driver.simulation import simulate
from tests.support import blobs


def fit(model, **settings):
    tables = (blobs.table(40), blobs.table(10))
    return simulate(model, blobs.config(**settings), blobs.epochs(1), *tables, workers=2)


def always(output):
    parts = [torch.empty_like(output) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, output)
    return torch.cat(parts)


def if_distributed(output):
    return always(output) if dist.is_initialized() and dist.get_world_size() > 1 else output


def after_the_sizes(output):
    sizes = always(torch.tensor([len(output)]))
    return always(F.pad(output, (0, 0, 0, int(sizes.max()) - len(output))))


def into_one_tensor(output):
    dist.all_gather_into_tensor(joined := output.repeat(2, 1), output)
    return joined


def contrastive(gather):
    return lambda output: F.cross_entropy(output @ gather(output).T, torch.arange(len(output)))


@pytest.mark.parametrize("gather", [always, if_distributed, after_the_sizes, into_one_tensor])
def test_a_loss_that_gathers_is_refused(gather):
    with pytest.raises(st.ConfigError, match=r"gathers its batch.*one worker's batch"):
        fit(blobs.model(), loss=contrastive(gather), labels=None)
    assert not dist.is_initialized()


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = blobs.model()

    def forward(self, x):
        return contrastive(if_distributed if self.training else torch.clone)(self.inner(x))


def test_so_is_a_model_that_gathers_only_in_training():
    with pytest.raises(st.ConfigError, match="gathers its batch"):
        fit(OwnLoss(), loss=None, labels=None)


def stepping(loss):
    def step(model, batch, optimizer):
        value = loss(model(*batch.args))
        value.backward()
        optimizer.step()
        return value

    return step


@pytest.mark.parametrize("gather", [always, if_distributed, into_one_tensor])
def test_so_is_a_train_step(gather):
    with pytest.raises(st.ConfigError, match="gathers its batch"):
        fit(blobs.model(), loss=None, labels=None, train_step=stepping(contrastive(gather)))


def test_a_train_step_that_names_no_gathering_sees_each_row_once():
    rows = []

    def loss(output):
        rows.append(len(output))
        return output.gather(1, torch.zeros(len(output), 1, dtype=torch.int64)).mean()

    config = blobs.config(loss=None, labels=None, train_step=stepping(loss))
    simulate(blobs.model(), config, blobs.epochs(1), blobs.table(40), workers=2)
    assert sum(rows) == 40


class ClipLoss(nn.CrossEntropyLoss):
    def __init__(self, **options):
        super().__init__()
        vars(self).update(gather_across_devices=False, gather_with_grad=False, world_size=1)
        vars(self).update(options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("gather_across_devices", True), ("gather_with_grad", True), ("world_size", 4)],
)
def test_an_option_to_gather_is_refused(name, value):
    with pytest.raises(st.ConfigError, match=f"ClipLoss has {name}={value}"):
        fit(blobs.model(), loss=ClipLoss(**{name: value}))
    with pytest.raises(st.ConfigError, match=f"ClipLoss has {name}={value}"):
        fit(blobs.model(), train_step=stepping(ClipLoss(**{name: value})))


def test_other_uses_of_torch_distributed_train_as_in_one_process():
    def loss(output, labels):
        scale = torch.ones(())
        if dist.is_initialized():
            dist.all_reduce(scale)
            scale = always(scale[None]).sum()
        return F.cross_entropy(output, labels) * scale

    found, expected = (fit(blobs.model(), loss=each) for each in (loss, ClipLoss()))
    torch.testing.assert_close(found.last_model.state_dict(), expected.last_model.state_dict())
