"""Blocks that users register, and models that must be refused whole."""

import functools
import re
import runpy
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

import orthores
from orthores.exchange.rule_file import load_rule
from orthores.policies import Linear, Negative, Orthogonal, PerLayer
from orthores.retrofitting import installing, register_block, registry, rewriting
from orthores.retrofitting.rule_format import save_rule
from tests.retrofitting.families import build

TOKENS = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)


class Plain(Layered):
    def forward(self, x):
        return x + self.layer(x)


class Scaled(Layered):
    def forward(self, x):
        return torch.add(x, self.layer(x), alpha=0.5)


def assert_refused(model, inputs, message, policy=Orthogonal()):
    def snapshot():
        return [(name, type(m), set(vars(m))) for name, m in model.named_modules()]

    before = snapshot()
    with pytest.raises(orthores.InputError, match=message):
        orthores.retrofit(model, policy, inputs)
    assert snapshot() == before


def test_the_documented_block(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "retrofit.md").read_text()
    (code,) = (c for c in re.findall(r"```python\n(.*?)```", page, re.S) if "class GatedBlock" in c)
    (tmp_path / "example.py").write_text(code)
    model = runpy.run_path(str(tmp_path / "example.py"))["model"]

    assert list(orthores.site_rules(model)) == [f"blocks.{i}.mlp" for i in range(3)]
    x = torch.randn(5, 64)
    assert torch.cosine_similarity(x, model[0](x) - x).abs().max() < 1e-5


def test_closures_decorators_super_defaults_and_repeated_kinds():
    factor = 3

    class Fancy(Layered):
        def __init__(self):
            super().__init__()
            self.other = nn.Linear(4, 4)

        @torch.no_grad()
        def forward(self, x, shift=1, *, scale=2):
            assert super().extra_repr() == ""
            x = x + x.mean(1, keepdim=True).expand_as(x)
            y = self.layer(x) * (scale + factor) + shift
            y += x
            return self.other(y) + y

    register_block(Fancy, kinds=["attn", "attn", "mlp"])
    block = orthores.retrofit(Fancy(), Negative(), TOKENS)

    x = TOKENS - TOKENS.mean(1, keepdim=True)
    x = x - (5 * block.layer(x) + 1)
    torch.testing.assert_close(block(TOKENS), x - block.other(x))
    assert not block(TOKENS).requires_grad
    assert list(orthores.site_rules(block)) == ["blocks.0.attn", "blocks.0.attn2", "blocks.0.mlp"]


def test_a_block_may_drop_its_shortcut():
    class Optional(Layered):
        skip = True

        def forward(self, x):
            return x + self.layer(x) if self.skip else self.layer(x)

    register_block(Optional, kinds=["mlp"])
    model = nn.Sequential(Optional(), Optional())
    model[0].skip = False
    assert list(orthores.site_rules(orthores.retrofit(model, Linear(), TOKENS))) == ["blocks.0.mlp"]


def test_a_sum_that_no_site_can_replace_is_named_even_if_its_branch_is_zero():
    model = nn.Sequential(Plain(), Scaled())
    nn.init.zeros_(model[1].layer.weight), nn.init.zeros_(model[1].layer.bias)
    assert_refused(model, TOKENS, r"Scaled \(at 1\) adds a residual branch")

    register_block(Scaled, kinds=["mlp"])
    assert_refused(model, TOKENS, r"Scaled \(at 1\) .* must write .* as \+ or \+=")

    register_block(Scaled, kinds=[])
    assert len(orthores.find_sites(orthores.retrofit(model, Linear(), TOKENS))) == 1


def test_a_branch_may_have_no_weights():
    class Pooling(nn.Module):
        def forward(self, x):
            return x + nn.functional.avg_pool1d(x, 3, 1, 1)

    model = orthores.retrofit(nn.Sequential(Plain(), Pooling()), Linear(), TOKENS)
    assert list(orthores.site_rules(model)) == ["blocks.0.mlp", "blocks.1.attn"]


def test_a_block_within_a_branch_is_refused_but_an_adapter_is_not():
    class Adapted(Layered):
        def __init__(self):
            super().__init__()
            self.low_rank = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 4))

        def forward(self, x):
            return self.layer(x) + self.low_rank(x)

    register_block(Plain, kinds=["mlp"])
    block = Plain()
    block.layer = Scaled()
    assert_refused(block, TOKENS, r"Scaled \(at layer\)")
    block.layer = Adapted()
    assert len(orthores.find_sites(orthores.retrofit(block, Linear(), TOKENS))) == 1


def test_a_registered_axis_is_never_wrong_in_silence():
    def first_width(**options):
        register_block(torchvision.models.resnet.BasicBlock, **options)
        model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
        orthores.retrofit(model, Orthogonal(), torch.randn(2, 3, 32, 32))
        return orthores.find_sites(model)[0].info.width

    with pytest.warns(UserWarning, match="without feature_dim, and gets 1"):
        assert first_width(kinds=["conv"]) == 64
    with pytest.warns(UserWarning, match="feature_dim=-1, but .* along axis 1"):
        assert first_width(feature_dim=-1) == 8


def test_an_unclear_axis_is_refused_until_it_is_given():
    class Contracting(Layered):
        def forward(self, x):
            return x + torch.einsum("btc,dc->btd", x, self.layer.weight)

    assert_refused(Contracting(), TOKENS, r"register_block\(Contracting, feature_dim=")
    register_block(Contracting, feature_dim=-1)
    (site,) = orthores.find_sites(orthores.retrofit(Contracting(), Linear(), TOKENS))
    assert (site.info.name, site.info.width) == ("blocks.0.mlp", 4)


def test_a_block_that_runs_twice_shares_its_site_on_request():
    block = Plain()
    model = nn.Sequential(block, block)
    assert_refused(model, TOKENS, r"register_block\(Plain, shared=True\)")
    register_block(Plain, shared=True)
    orthores.retrofit(model, Negative(), TOKENS)
    once = TOKENS - block.layer(TOKENS)
    torch.testing.assert_close(model(TOKENS), once - block.layer(once))


def test_a_subclass_is_registered_only_while_it_keeps_the_forward():
    class Same(Plain):
        pass

    class Other(Plain):
        def forward(self, x):
            return x + 2 * self.layer(x)

    register_block(Plain, kinds=["conv"])
    model = orthores.retrofit(nn.Sequential(Same(), Other()), Linear(), TOKENS)
    assert list(orthores.site_rules(model)) == ["blocks.0.conv", "blocks.1.mlp"]


@pytest.mark.parametrize("unused", [Plain, type("Unknown", (Layered,), {"forward": Plain.forward})])
def test_a_block_that_the_example_misses_is_refused(unused):
    register_block(Plain, kinds=["mlp"])
    model = Plain()
    model.auxiliary = unused()
    assert_refused(model, TOKENS, r"\(at auxiliary\) does not run on the example")


def test_other_refusals_leave_the_model_untouched():
    register_block(Plain, kinds=["mlp"])
    block = Plain()
    assert_refused(nn.Linear(4, 4), TOKENS, "passes through no residual block")
    assert_refused(block, torch.zeros(2, 5), "fails on the example input")
    assert_refused(block, TOKENS * torch.nan, "NaN")
    assert_refused(nn.Sequential(block, block), TOKENS, "more than once")
    assert_refused(block, TOKENS, "block 7 is out of range", PerLayer(blocks=[7]))
    block.forward = functools.partial(Plain.forward, block)  # as libraries do that wrap it
    assert_refused(block, TOKENS, "blocks.0.mlp 0 times")
    partly = nn.Sequential(orthores.retrofit(Plain(), Linear(), TOKENS), Plain())
    assert_refused(partly, TOKENS, "has sites already, but none in Plain")
    register_block(Plain, kinds=["mlp"], feature_dim=3)
    assert_refused(Plain(), TOKENS, "no axis 3")


def test_an_output_that_changes_is_refused():
    class Drifting(Plain):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x + self.layer(x) * self.calls

    register_block(Drifting, kinds=["mlp"])
    assert_refused(Drifting(), TOKENS, "is not the stock model's")


def test_miswired_sites_are_caught_although_the_output_is_equal(monkeypatch):
    def swapped(cls, edits):
        edits = tuple(edit._replace(stream_first=not edit.stream_first) for edit in edits)
        return rewriting.class_with_sites(cls, edits)

    monkeypatch.setattr(installing, "class_with_sites", swapped)
    assert_refused(*build("resnet", awake=False), "does not get the stock block's stream")


def test_torchs_fused_path_does_not_go_around_the_sites():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True), 2)
    orthores.retrofit(model, Orthogonal(), TOKENS)
    padding = torch.tensor([[False, False, True], [False] * 3])
    expected = model(TOKENS, src_key_padding_mask=padding)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(TOKENS, src_key_padding_mask=padding), expected)
    assert len(orthores.find_sites(model)) == 4


def test_a_class_without_source_is_refused():
    scope = {"Layered": Layered}
    exec("class Typed(Layered):\n def forward(self, x): return x + self.layer(x)", scope)
    register_block(scope["Typed"], kinds=["mlp"])
    assert_refused(scope["Typed"](), TOKENS, "source of Typed.forward is missing")


def test_causal_blocks_refuse_the_global_scope():
    leaking = Orthogonal(scope="global")
    model, images = build("vit")
    assert_refused(model, {"x": images, "is_causal": True}, "leak future tokens", leaking)
    register_block(Plain, kinds=["mlp"], causal=True)
    assert_refused(Plain(), TOKENS, "leak future tokens", leaking)


@pytest.mark.parametrize("options", [{"kinds": "mlp"}, {"kinds": ["ffn"]}, {"feature_dim": 0}])
def test_bad_registrations(options):
    with pytest.raises(orthores.InputError, match=next(iter(options))):
        register_block(Plain, **{"kinds": ["mlp"]} | options)


def test_our_own_models_take_a_new_policy():
    net = orthores.create_model("vit_nano", num_classes=2, image_size=8, depth=2)
    orthores.retrofit(net, Linear(), torch.randn(1, 3, 8, 8))
    assert set(orthores.site_rules(net).values()) == {"Linear()"}


def encoder_layer(batch_first=False):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(4, 2, 8, 0.0, norm_first=True, batch_first=batch_first)


@pytest.mark.parametrize("examples", [1, 2])
@pytest.mark.parametrize("starts_at_zero", [False, True])
def test_the_global_scope_takes_each_example_alone_where_the_sequence_comes_first(
    examples, starts_at_zero
):
    policy, model = Orthogonal(scope="global"), encoder_layer()
    expected = orthores.retrofit(encoder_layer(batch_first=True), policy, TOKENS)
    if starts_at_zero:
        nn.init.zeros_(model.self_attn.out_proj.weight)
    orthores.retrofit(model, policy, TOKENS[:examples].transpose(0, 1))
    model.load_state_dict(expected.state_dict())
    torch.testing.assert_close(model(TOKENS.transpose(0, 1)).transpose(0, 1), expected(TOKENS))


@pytest.mark.filterwarnings("ignore:.*cannot be rebuilt")
@pytest.mark.parametrize("batch_dim", [0, 1])
def test_a_stored_global_rule_keeps_the_axis_that_it_was_trained_with(tmp_path, batch_dim):
    model = orthores.retrofit(encoder_layer(), Orthogonal(scope="global"), TOKENS)
    for site in orthores.find_sites(model):
        site.update.batch_dim = batch_dim
    orthores.save(model, tmp_path)
    save_rule(model, tmp_path)
    loaded = orthores.load(tmp_path, model=encoder_layer()), load_rule(encoder_layer(), tmp_path)
    torch.testing.assert_close([net(TOKENS) for net in loaded], [model(TOKENS)] * 2)


class Backwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Plain() for _ in range(3))

    def forward(self, x):
        for layer in reversed(self.layers):
            x = layer(x)
        return x


def test_sites_come_in_the_order_in_which_they_run():
    model = orthores.retrofit(Backwards(), Orthogonal(), TOKENS)
    sites = orthores.find_sites(model)
    assert [site.info.name for site in sites] == list(orthores.measure_stream(model, TOKENS))
    assert sites[0] is model.layers[2].mlp_residual
    assert [site.info.index for site in sites] == [0, 1, 2]
