"""A compiled training step has the eager gradients, and one that does not is noticed."""

import json
from functools import partial

import pytest
import torch
from torch import distributed, nn

from orthores import orthogonal_update
from orthores.policies import (
    AttentionResiduals,
    HyperConnections,
    Linear,
    NormScale,
    Orthogonal,
    ReZero,
    SiameseNorm,
    Switch,
)
from orthores.residual import projection
from orthores.runs import sync_batch_norm
from orthores.training import ImageClassifier, LanguageModel
from orthores.training.task import wants_compiling
from tests.commands import LOOPBACK, RESNET, VIT, fit, weights_of
from tests.compiling import Matches, fault_in, plant_zero_gradients
from tests.tiny import OVERLAYS, images, tiny_gpt, tiny_model, token_ids

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")
on_torch_2_11 = pytest.mark.skipif(
    not torch.__version__.startswith("2.11."), reason="the fault is that compiler's"
)
SGD = partial(torch.optim.SGD, lr=0.1)


def test_the_compiled_update_has_the_formulas_gradients():
    x, f, incoming = torch.randn(3, 4, 5, 8).unbind()
    wide = [t.double().requires_grad_() for t in (x, f)]
    s = (wide[0] * wide[1]).sum(-1, True) / (wide[0].square().sum(-1, True) + 1e-6)
    expected = torch.autograd.grad(wide[0] + wide[1] - s * wide[0], wide, incoming.double())
    compiled = torch.compile(orthogonal_update, backend="aot_eager", fullgraph=True)
    found = torch.autograd.grad(compiled(x.requires_grad_(), f.requires_grad_()), (x, f), incoming)
    torch.testing.assert_close(found, [gradient.float() for gradient in expected])


@pytest.mark.parametrize("name", OVERLAYS)
def test_no_shipped_rule_raises_a_false_alarm(name):
    net = tiny_model("vit_nano", OVERLAYS[name], depth=1 + (name == "per_layer"), drop_path=0.1)
    assert fault_in(net, images(), "bf16-mixed") is None


@pytest.mark.parametrize(
    "policy", [Orthogonal(), ReZero(Orthogonal()), Switch(epoch=5, after=ReZero(Orthogonal()))]
)
def test_planted_zero_gradients_are_found(monkeypatch, policy):
    plant_zero_gradients(monkeypatch)
    assert "is off by" in fault_in(tiny_model("resnetv2_18", policy, depth=[1]), images())


@pytest.mark.parametrize("rule", [HyperConnections, AttentionResiduals])
def test_the_check_sees_inside_a_state(monkeypatch, rule):
    net = tiny_gpt(rule(inner=Orthogonal()), depth=1)
    assert fault_in(net, token_ids(), "bf16-mixed") is None
    plant_zero_gradients(monkeypatch)
    assert "is off by" in fault_in(net, token_ids())


class HalfWhenCompiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g / 2 if torch.compiler.is_compiling() else g


class OwnNorm(nn.LayerNorm):
    def forward(self, x):
        return HalfWhenCompiled.apply(super().forward(x))


class Counting(Matches):
    """Its own step, which has no `batch_idx`, leaves traces."""

    def __init__(self, net):
        super().__init__(net, optimizer=SGD)
        self.seen = []

    def training_step(self, batch):
        self.seen.append(len(batch))
        self.log("rows", len(batch))
        return {"loss": self.net(batch).float().square().mean()}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_a_users_layer_is_checked_behind_a_head_at_zero_and_no_trace_is_left(precision):
    task = Counting(tiny_model("vit_nano", Linear(), depth=1))
    task.net.norm = OwnNorm(16)
    nn.init.zeros_(task.net.head.weight)
    assert "the gradient of net.norm." in fault_in(task, images(), precision)
    assert task.seen == [4] and not task.net.head.weight.any()


def assert_warns_and_trains_eagerly(folder, *args):
    fit(folder / "eager", *args)
    torch.compiler.reset()
    with pytest.warns(UserWarning, match="without torch.compile.*gets the step wrong"):
        fit(folder / "run", *args, "--model.compile=true")
    assert not json.loads((folder / "run/launches.json").read_text())[0]["compiled"]
    expected = weights_of(folder / "eager")
    torch.testing.assert_close(weights_of(folder / "run"), expected, rtol=0, atol=0)


def test_wrong_compiled_gradients_make_fit_warn_and_train_eagerly(tmp_path, monkeypatch):
    plant_zero_gradients(monkeypatch)
    assert_warns_and_trains_eagerly(tmp_path, *VIT, "--model.depth=1")


@on_torch_2_11
def test_the_needless_conversion_in_the_update_is_caught(tmp_path, monkeypatch):
    forward = projection._forward

    def converting(*args):
        y, s, n = forward(*args)
        return y.to(y.dtype), s, n

    monkeypatch.setattr(projection, "_forward", converting)
    assert_warns_and_trains_eagerly(tmp_path, *VIT, "--model.depth=1")


class Synchronised(ImageClassifier):
    def setup(self, stage):
        sync_batch_norm.BatchNormSync().apply(self.net)


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@on_torch_2_11
def test_batch_norm_without_its_clone_is_caught(tmp_path, monkeypatch, one_rank):
    unmended = staticmethod(lambda ctx, values: sync_batch_norm._summed(values))
    monkeypatch.setattr(sync_batch_norm._SumOverRanks, "forward", unmended)
    own = f"--task={__name__}.Synchronised", "--model.depth=[1]"
    assert_warns_and_trains_eagerly(tmp_path, *RESNET, *own)


@pytest.mark.parametrize(
    ("arch", "steps", "expected"),
    [("vit_nano", 2000, True), ("vit_nano", 1999, False), ("resnetv2_18", 2000, False)],
)
def test_compile_auto_on_a_cpu(arch, steps, expected):
    assert wants_compiling(Matches(tiny_model(arch, Linear()), compile="auto"), steps) == expected


@pytest.mark.parametrize(("limit", "expected"), [(1, "true"), (1e12, "false")])
def test_a_run_on_a_cpu_compiles_by_its_flops(limit, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("orthores.training.task._MIN_FLOPS_TO_COMPILE_ON_A_CPU", limit)
    monkeypatch.setattr("orthores.training.task.compile_if_sound", lambda *_: True)
    fit(tmp_path, *VIT, "--model.compile=auto")
    assert f'"compiled": {expected}' in (tmp_path / "launches.json").read_text()


@pytest.mark.parametrize(
    ("policy", "kinds_of_block"),
    [
        (Orthogonal(), 1),
        (HyperConnections(mixing="sinkhorn"), 1),
        (NormScale(), 1),
        (SiameseNorm(), 2),
    ],
)
def test_blocks_share_a_graph_and_the_loss_is_compiled(policy, kinds_of_block):
    def graphs_of(depth):
        torch.compiler.reset()
        task, graphs = LanguageModel(tiny_gpt(policy, depth=depth)), []
        task.compile_training(backend=lambda graph, inputs: graphs.append(graph.code) or graph)
        task.loss((token_ids(), token_ids()))
        return graphs

    few, many = graphs_of(2), graphs_of(5)
    assert len(few) == len(many)
    assert sum("scaled_dot_product_attention" in code for code in many) == kinds_of_block
    assert sum("cross_entropy" in code for code in many) == 1
