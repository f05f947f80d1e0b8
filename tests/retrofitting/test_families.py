"""The contract that every supported family keeps."""

import copy
import inspect
import pickle

import pytest
import torch

import orthores
from orthores.policies import Linear, Orthogonal, PerLayer, ReZero, Stochastic
from orthores.retrofitting import registry
from tests.retrofitting.families import FAMILIES, build, logits


def gradients(model, inputs):
    model.zero_grad()
    torch.manual_seed(1)
    logits(model, inputs).square().mean().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_contract(family):
    model, inputs = build(family)
    stock = copy.deepcopy(model)

    assert orthores.retrofit(model, Linear(), inputs) is model
    infos = {site.info.name: site.info for site in orthores.find_sites(model)}
    in_order = [infos[name] for name in orthores.measure_stream(model, inputs)]
    assert [(info.kind, info.width) for info in in_order] == FAMILIES[family][1]
    assert len(infos) == len(in_order)
    assert [info.name for info in in_order] == [f"blocks.{i.block}.{i.kind}" for i in in_order]
    assert list(dict.fromkeys(info.block for info in in_order)) == list(range(in_order[0].depth))
    assert list(model.state_dict()) == list(stock.state_dict())
    assert torch.equal(logits(model, inputs), logits(stock, inputs))
    torch.testing.assert_close(gradients(model.train(), inputs), gradients(stock.train(), inputs))

    orthores.retrofit(model.eval(), Orthogonal(eps=0), inputs)
    cosines = []

    def record(site, args, y):
        x, axis = args[0].double(), 1 if site.info.kind == "conv" else -1
        assert args[1].abs().max() > 0
        cosines.append(((x * (y - x)).sum(axis) / x.norm(dim=axis) / y.norm(dim=axis)).abs().max())

    for site in orthores.find_sites(model):
        site.register_forward_hook(record)
    assert all(g.isfinite().all() for g in gradients(model, inputs).values())
    assert len(cosines) == len(infos)
    assert max(cosines) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stream_is_the_shortcut_even_where_branches_start_at_zero(family):
    model, inputs = build(family, awake=False)
    orthores.retrofit(model, Linear(), inputs)
    seen = []
    for block in model.modules():
        for site in block.children():
            if isinstance(site, orthores.ResidualSite):
                site.register_forward_pre_hook(lambda _, args, b=block: seen.append((b, *args)))
    logits(model, inputs)
    first_sites = {block: (x, f) for block, x, f in reversed(seen)}
    for block, (x, f) in first_sites.items():
        if type(block).__name__ == "AttentionPoolLatent":  # its stream is made inside it
            continue
        own = [p for n, p in block.named_parameters() if p.ndim > 1 and "downsample" not in n]
        feeds_x, feeds_f = (
            torch.autograd.grad(t.sum(), own, retain_graph=True, allow_unused=True) for t in (x, f)
        )
        assert all(gradient is None for gradient in feeds_x)
        assert any(gradient is not None for gradient in feeds_f)


@pytest.mark.parametrize("family", FAMILIES)
def test_inference_alone_gives_what_the_first_release_declared(family, monkeypatch):
    def sites():
        model, inputs = build(family, awake=False)
        infos = (
            site.info for site in orthores.find_sites(orthores.retrofit(model, Linear(), inputs))
        )
        return [(info.name, info.width, info.feature_dim, info.causal) for info in infos]

    declared = sites()
    monkeypatch.setattr(registry, "_TIMM", {})
    monkeypatch.setattr(registry, "_TRANSFORMERS", {})
    assert sites() == declared


def test_resnet_follows_the_formula_through_its_in_place_activation():
    model, inputs = build("resnet")
    stock = copy.deepcopy(model.double()).layer2[0]
    block = orthores.retrofit(model, Orthogonal(), inputs.double()).layer2[0]
    stream = torch.randn(2, 8, 4, 4, dtype=torch.float64, requires_grad=True)

    x = stock.downsample(stream)
    f = stock.bn2(stock.conv2(stock.bn1(stock.conv1(stream)).relu()))
    s = (x * f).sum(1, keepdim=True) / ((x * x).sum(1, keepdim=True) + 1e-6)
    expected, actual = (x + f - s * x).relu(), block(stream)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), stream) for y in (actual, expected)))


@pytest.mark.parametrize("family", ["vit", "resnet", "llama"])
def test_copies_keep_the_policy_and_own_their_sites(family):
    model, inputs = build(family)
    linear = logits(model, inputs)
    orthogonal = logits(orthores.retrofit(model, Orthogonal(), inputs), inputs)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    orthores.retrofit(model, Linear(), inputs)

    assert not torch.allclose(linear, orthogonal, atol=1e-4)
    assert torch.equal(logits(model, inputs), linear)
    for other in copies:
        assert torch.equal(logits(other, inputs), orthogonal)


@pytest.mark.parametrize("family", ["vit", "swin", "convnext", "resnet", "hf_vit", "gpt2", "llama"])
def test_gradient_checkpointing_changes_no_gradient(family):
    model, inputs = build(family)
    orthores.retrofit(model.train(), Stochastic(), inputs)
    orthores.advance(model, step=3)
    expected = gradients(model, inputs)
    calls = []
    orthores.find_sites(model)[0].register_forward_pre_hook(lambda *_: calls.append(1))
    switches = "set_grad_checkpointing", "activation_checkpointing_enable"
    name = next((s for s in switches if hasattr(model, s)), "gradient_checkpointing_enable")
    getattr(model, name)()

    torch.testing.assert_close(gradients(model, inputs), expected)
    assert len(calls) == 2


@pytest.mark.parametrize("family", ["vit", "resnet", "llama"])
def test_compiles_as_one_graph(family):
    model, inputs = build(family)
    orthores.retrofit(model, Orthogonal(), inputs)
    expected = gradients(model, inputs)
    model.compile(backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(model, inputs), expected)


def test_a_second_call_replaces_the_policy_and_its_parameters():
    model, inputs = build("vit")
    names = set(model.state_dict())
    orthores.retrofit(model, ReZero(), inputs)
    assert len(set(model.state_dict()) - names) == 4

    orthores.retrofit(model, PerLayer(blocks=[-1], kinds=["mlp"]), inputs)
    assert set(model.state_dict()) == names
    rules = orthores.site_rules(model)
    assert [name for name, rule in rules.items() if "Orthogonal" in rule] == ["blocks.1.mlp"]


def test_the_proof_leaves_statistics_modes_and_random_state_alone():
    model, inputs = build("resnet")
    model.train().layer2.eval()
    modes = {module: module.training for module in model.modules()}
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()

    orthores.retrofit(model, Orthogonal(), inputs)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training == training for module, training in modes.items())
    assert [site.training for site in orthores.find_sites(model)] == [True, True, False, True, True]


def test_the_source_shows_the_sites():
    model, inputs = build("vit")
    orthores.retrofit(model, Orthogonal(), inputs)
    assert "x = self.mlp_residual(x, " in inspect.getsource(model.blocks[0].forward)
