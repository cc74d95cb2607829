"""Muon's steps, against the singular value decomposition."""

import pytest
import torch

from sparktrain.updates.optim.muon import Muon, orthogonalized


@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_the_directions_are_kept_and_their_lengths_come_near_one(shape, unit):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    lengths = unit * torch.logspace(0, -1.5, 6)
    found = left.T @ orthogonalized(left * lengths @ right) @ right.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < found.diag().min() <= found.diag().max() < 1.25


def test_without_a_gradient_a_step_only_decays():
    matrix = torch.nn.Parameter(torch.ones(2, 3))
    matrix.grad = torch.zeros(2, 3)
    Muon([matrix], lr=0.1, weight_decay=2).step()
    torch.testing.assert_close(matrix.data, torch.full((2, 3), 0.8))
