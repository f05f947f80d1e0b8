import importlib
import random
import re
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from orthores.policies import PerLayer, Policy, Switch, Update
from orthores.testing import check_policy
from tests.commands import ROOT
from tests.tiny import BRANCH_OVERLAYS, OVERLAYS, images, tiny_model


@pytest.mark.parametrize("name", OVERLAYS)
def test_every_shipped_policy_passes(name):
    check_policy(OVERLAYS[name], depth=2)


@pytest.mark.parametrize("name", BRANCH_OVERLAYS)
def test_every_shipped_rule_that_runs_the_branch_passes(name):
    check_policy(BRANCH_OVERLAYS[name], depth=1)


class WrongWhenCompiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, f):
        return f.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient if torch.compiler.is_compiling() else gradient


def remembering(self, x, f):
    last, self.last = getattr(self, "last", f).to(x.dtype), f.detach()
    return x + f + (last if last.shape == x.shape else 0)


SHARED = nn.Parameter(torch.ones(()))
FAULTS = {
    "shape and dtype check on tokens: shape": lambda self, x, f: (x + f).mean(0),
    "shape and dtype check on feature maps": lambda self, x, f: x + f * torch.ones(8).to(x),
    "in place": lambda self, x, f: x.add_(f),
    "zero stream.* Add an eps": lambda self, x, f: x + f / x.norm(),
    "gradient of f is not finite": lambda self, x, f: x + (f - f).sqrt(),
    "f gets no gradient": lambda self, x, f: x + f.detach(),
    "share a parameter": lambda self, x, f: x + self.weight * f,
    "save and load": lambda self, x, f: x + self.unsaved * f,
    "causality check": lambda self, x, f: x + f - f.mean(1, keepdim=True),
    "compile check": lambda self, x, f: x + f if f.sum() > 0 else x - f,
    "recompiles": lambda self, x, f: x + f if self.step % 2 else x - f,
    "kept on a module": remembering,
    "depends on later tokens": lambda self, x, f: x + f.roll(-1, 1),
    "never gets a gradient": lambda self, x, f: x + f + self.a * self.b * f,
    "compiled, the gradient of f": lambda self, x, f: x + WrongWhenCompiled.apply(f),
    "decayed must be": lambda self, x, f: x + f,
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
        self.decayed = ("missing",) if fault == "decayed must be" else ()
        if fault == "never gets a gradient":
            self.a, self.b = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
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


class Cumulative(nn.Module):
    tokenwise = True  # which is false, and which a release let the ViT rely on

    def forward(self, x, f):
        return x + f.cumsum(1).to(x.dtype)


@dataclass(frozen=True)
class ClaimsTokenwise(Policy):
    def build(self, site):
        return Cumulative()


def test_tokenwise_is_accepted_and_changes_nothing(monkeypatch):
    check_policy(ClaimsTokenwise(), depth=1)
    claimed = tiny_model("vit_nano", ClaimsTokenwise())(images())
    monkeypatch.delattr(Cumulative, "tokenwise")
    assert torch.equal(claimed, tiny_model("vit_nano", ClaimsTokenwise())(images()))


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


def test_a_switch_that_can_never_take_effect_does_not_pass():
    with pytest.raises(AssertionError, match="can never take effect"):
        check_policy(Switch(epoch=5, after=Switch(epoch=2)))


def test_a_rule_for_images_may_look_at_later_tokens():
    check_policy(Broken(list(FAULTS).index("depends on later tokens")), depth=1, causal=False)


HISTORY = []


def through_a_global(x, norm, branch):
    HISTORY[:] = [*HISTORY[-1:], x.detach()]
    return x + branch(norm(x)) + HISTORY[0].to(x.dtype)


BRANCH_FAULTS = {
    "must set skips_norm": lambda x, norm, branch: x + branch(x),
    "kept on a module": through_a_global,
    "depends on later tokens": lambda x, norm, branch: x + branch(norm(x.flip(1))),
    "dtype torch.float32": lambda x, norm, branch: x.float() + branch(norm(x)),
}


@dataclass(frozen=True)
class BrokenAroundTheBranch(Policy):
    fault: str

    def build(self, site):
        update = Update()
        update.forward = BRANCH_FAULTS[self.fault]
        return update


@pytest.mark.parametrize("message", BRANCH_FAULTS)
def test_it_catches_in_a_rule_that_runs_the_branch(message):
    with pytest.raises(AssertionError, match=message):
        check_policy(BrokenAroundTheBranch(message), depth=1)


def test_the_readmes_rule_passes_and_its_cost_is_reported(tmp_path, monkeypatch, capsys):
    source = re.search(r"```python\n(.*?class Half.*?)```", (ROOT / "README.md").read_text(), re.S)
    (tmp_path / "readme_rule.py").write_text(source[1])
    monkeypatch.syspath_prepend(tmp_path)
    check_policy(importlib.import_module("readme_rule").Half(), depth=1, cost=True)
    memory = re.search(r"x the time and (\S+)x the memory", capsys.readouterr().out)
    assert 1 < float(memory[1]) < 1.3
