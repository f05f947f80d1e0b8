import pytest
import torch
from torch import nn

from orthores.training import Muon

SHAPES = [(8, 8), (8, 8), (24, 8), (8, 32), (5, 3)]


def moves(make, shapes=SHAPES, cut=lambda matrices: matrices):
    torch.manual_seed(0)
    starts = cut([torch.randn(shape) for shape in shapes])
    weights = [nn.Parameter(start.clone()) for start in starts]
    optimizer = make(weights)
    for _ in range(3):
        for weight, gradient in zip(weights, cut([*map(torch.randn, shapes)]), strict=True):
            weight.grad = gradient
        optimizer.step()
    return [weight.detach() - start for weight, start in zip(weights, starts, strict=True)]


def assert_alike(found, expected):
    """torch iterates in bf16."""
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < 0.05 * other.norm()


@pytest.mark.parametrize("options", [{}, {"adjust_lr_fn": "match_rms_adamw", "nesterov": False}])
def test_it_steps_as_torchs_does(options):
    ours, theirs = (
        moves(lambda weights, cls=cls: cls(weights, lr=0.1, **options))
        for cls in (Muon, torch.optim.Muon)
    )
    assert_alike(ours, theirs)


def test_square_blocks_step_as_matrices_of_their_own():
    ours = moves(lambda weights: Muon(weights, lr=0.1, square_blocks=True), [(24, 8)])
    apart = moves(
        lambda weights: torch.optim.Muon(weights, lr=0.1), [(24, 8)], lambda m: m[0].chunk(3)
    )
    assert_alike(ours, [torch.cat(apart)])
