import random
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from orthores.policies import PerLayer, Policy
from orthores.testing import check_policy
from tests.tiny import OVERLAYS


@pytest.mark.parametrize("name", OVERLAYS)
def test_every_shipped_policy_passes(name):
    check_policy(OVERLAYS[name], depth=2)


SHARED = nn.Parameter(torch.ones(()))
FAULTS = {
    "shape and dtype check on tokens: shape": lambda self, x, f: (x + f).mean(0),
    "shape and dtype check on feature maps": lambda self, x, f: x + f * torch.ones(8).to(x),
    "dtype torch.float32": lambda self, x, f: x.float() + f,
    "in place": lambda self, x, f: x.add_(f),
    "zero stream": lambda self, x, f: x + f / x.norm(),
    "gradient of f is not finite": lambda self, x, f: x + (f - f).sqrt(),
    "f gets no gradient": lambda self, x, f: x + f.detach(),
    "share a parameter": lambda self, x, f: x + self.weight * f,
    "save and load": lambda self, x, f: x + self.unsaved * f,
    "depends on the others": lambda self, x, f: x + f - f.mean(1, keepdim=True),
    "compile check": lambda self, x, f: x + f if f.sum() > 0 else x - f,
    "recompiles": lambda self, x, f: x + f if self.step % 2 else x - f,
}


@dataclass(frozen=True)
class Broken(Policy):
    fault: int

    def build(self, site):
        return BrokenUpdate(list(FAULTS)[self.fault])


class BrokenUpdate(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.rule, self.unsaved, self.step = FAULTS[fault], random.random(), 0
        self.tokenwise = fault == "depends on the others"
        if fault == "share a parameter":
            self.weight = SHARED

    def advance(self, progress):
        self.step = progress.step

    def forward(self, x, f):
        return self.rule(self, x, f)


@pytest.mark.parametrize(("index", "message"), list(enumerate(FAULTS)))
def test_it_catches(index, message):
    with pytest.raises(AssertionError, match=message):
        check_policy(Broken(index), depth=1)


def test_it_catches_a_policy_that_would_reload_as_another():
    class Halving(Policy):
        def __init__(self, scale=1.0):
            self.scale = scale / 2

        def build(self, site):
            return OVERLAYS["linear"].build(site)

    with pytest.raises(AssertionError, match="changes its arguments"):
        check_policy(Halving())


def test_a_policy_that_fits_no_layout_does_not_pass():
    with pytest.raises(AssertionError, match="fits neither layout"):
        check_policy(PerLayer(blocks=[40]))
