"""The kernels for rows, against torch's own."""

import pytest
import torch
from torch import nn

from sparktrain.updates.optim import row_kernels


def stepped(step, dtype=torch.float32, is_hooked=False, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 19, padding_idx=0, sparse=True), nn.Linear(19, 1))
    optimizer = torch.optim.Adagrad(model.to(dtype).parameters(), lr=0.1, **settings)

    def halve(*_):
        model[0].weight.grad.mul_(0.5)

    if is_hooked:
        optimizer.register_step_pre_hook(halve)
    # The batch of padding alone has a gradient without rows.
    for ids in (torch.randint(50, [200]), torch.zeros(3).long(), torch.randint(9, [30])):
        optimizer.zero_grad()
        model(ids).sin().sum().backward()
        step(optimizer)
    return model.state_dict(), optimizer.state_dict()["state"], model[0].weight.grad.to_dense()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dtype": torch.float64},
        {"maximize": True, "lr_decay": 0.5, "eps": 0.1, "initial_accumulator_value": 0.3},
        {"is_hooked": True},
    ],
    ids=["default", "float64", "settings", "hook"],
)
def test_adagrad_steps_as_torchs_does(settings):
    expected = stepped(lambda optimizer: optimizer.step(), **settings)
    torch.testing.assert_close(stepped(row_kernels.step, **settings), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "rows"), [(3, [4, 1]), (1, [2]), (3, [])])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_rows_are_written_and_read_as_by_torch(dtype, width, rows, is_transposed):
    table = torch.randn(width, 5, dtype=dtype).t()
    table = table if is_transposed else table.contiguous()
    rows = torch.tensor(rows, dtype=torch.int64)
    values = torch.randn(width, len(rows), dtype=dtype).t()
    expected = table.index_copy(0, rows, values)
    row_kernels.write_rows(table, rows, values)
    assert torch.equal(table, expected)
    assert torch.equal(row_kernels.read_rows(table, rows), values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("count", "width"), [(0, 3), (1, 1), (256, 1), (500, 19)])
def test_sum_rows_adds_in_order_to_the_bit(dtype, count, width):
    indices, terms = torch.randint(12, [count]) * 10**8, torch.randn(count, width, dtype=dtype)
    expected = {}
    for index, term in zip(indices.tolist(), terms, strict=True):
        expected[index] = expected.get(index, 0) + term
    rows, sums = row_kernels.sum_rows(indices, terms)
    assert rows.tolist() == sorted(expected)
    assert sums.tolist() == [expected[row].tolist() for row in sorted(expected)]
