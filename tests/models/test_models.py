import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import orthores
from orthores.models.cost import forward_flops, gamma
from orthores.models.rule_cost import saved_bytes
from orthores.policies import Linear, Orthogonal
from tests.tiny import OVERLAYS, SHAPES, images, logits_and_gradients, tiny_model


def on_meta(arch, **options):
    with torch.device("meta"):
        return orthores.create_model(arch, num_classes=10, **options)


@pytest.mark.parametrize(
    ("arch", "published"),
    [
        ("vit_s", 64),
        ("vit_b", 64),
        ("resnetv2_18", 30.00),
        ("resnetv2_34", 14.75),
        ("resnetv2_50", 59.00),
        ("resnetv2_101", 29.85),
    ],
)
def test_gamma_is_the_papers(arch, published):
    assert gamma(on_meta(arch)) == pytest.approx(published, abs=0.005)


@pytest.mark.parametrize(
    ("arch", "d", "blocks"), [("vit_b", 768, 12), ("vit_l", 1024, 24), ("vit_h", 1280, 32)]
)
def test_vit_parameters_and_flops_follow_the_formulas(arch, d, blocks):
    net, s = on_meta(arch, image_size=224), 197
    embedding, head = (3 * 16 * 16 + 1 + s) * d, 2 * d + 10 * (d + 1)
    assert sum(p.numel() for p in net.parameters()) == embedding + blocks * (12 * d + 9) * d + head
    flops = forward_flops(net, torch.empty(1, 3, 224, 224, device="meta"))
    assert flops.pop("rule") == pytest.approx(flops["linear"] + flops["orthogonal"], rel=0.15)
    assert flops == {
        "branches": blocks * (24 * s * d * d + 4 * s * s * d) + 2 * 196 * 768 * d + 2 * d * 10,
        "linear": 2 * blocks * s * d,
        "orthogonal": 2 * blocks * (6 * s * d + 2 * s),
    }


@pytest.mark.parametrize("name", OVERLAYS)
def test_a_hook_on_the_last_block_changes_nothing(name):
    net = tiny_model("vit_nano", OVERLAYS[name], drop_path=0.2).double()
    orthores.advance(net, step=0)
    unwatched, tokens = logits_and_gradients(net), []
    net.blocks[-1].register_forward_hook(lambda block, args, y: tokens.append(y.shape[1]))
    torch.testing.assert_close(unwatched, logits_and_gradients(net))
    assert tokens == [5]


def test_batch_norm_in_the_last_block_trains_on_every_token():
    class TokenBatchNorm(nn.BatchNorm1d):
        def forward(self, x):
            seen.append(x.shape[1])
            return super().forward(x.mT).mT

    net, seen = tiny_model("vit_nano", Orthogonal()), []
    net.blocks[-1].norm2 = TokenBatchNorm(16)
    net(images())
    assert seen == [5]


@pytest.mark.parametrize("arch", SHAPES)
@pytest.mark.parametrize("init", ["xavier", "kaiming", "orthogonal"])
def test_initialisations(arch, init):
    net = tiny_model(arch, Linear(), init=init, width=32)
    for layer in (m for m in net.blocks.modules() if isinstance(m, nn.Linear | nn.Conv2d)):
        weight = layer.weight.detach().flatten(1)
        fan_in, fan_out = weight.shape[1], layer.weight.numel() // layer.weight.shape[1]
        assert not layer.bias.any()
        if init == "orthogonal":
            np.testing.assert_allclose(torch.linalg.svdvals(weight), 1, atol=1e-5)
        else:
            variance = 2 / (fan_in + fan_out) if init == "xavier" else 2 / fan_in
            assert weight.var().item() == pytest.approx(variance, rel=0.15)


def test_large_images_get_the_imagenet_stem():
    image = torch.empty(1, 3, 224, 224, device="meta")
    assert on_meta("resnetv2_152", image_size=224).stem(image).shape[-1] == 56
    assert on_meta("resnetv2_18", image_size=224, stem="small").stem(image).shape[-1] == 224
    assert on_meta("resnetv2_18", image_size=64).stem(image).shape[-1] == 224


@pytest.mark.parametrize(
    ("arch", "options", "message"),
    [
        ("vit_xl", {}, "unknown arch 'vit_xl'; choose from vit_nano"),
        ("vit_s", {"patch_size": 5}, "does not divide image_size 32"),
        ("vit_s", {"heads": 5}, "does not divide width 384"),
        ("vit_s", {"depth": 0}, "depth must be 1 or more"),
        ("vit_s", {"pretrained": True}, "vit_s has no such option"),
        ("resnetv2_18", {"patch_size": 4}, "resnetv2_18 has no such option"),
        ("resnetv2_18", {"depth": 3}, "blocks per stage"),
    ],
)
def test_bad_options(arch, options, message):
    with pytest.raises(ValueError, match=message):
        on_meta(arch, **options)


@pytest.mark.parametrize("arch", SHAPES)
def test_the_probe_matches_numpy_and_leaves_no_trace(arch):
    net, seen = tiny_model(arch, Orthogonal(), drop_path=0.5), []
    sites = orthores.find_sites(net)
    sites[-1].register_forward_pre_hook(lambda site, args: seen.append(args))
    before, generator_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()

    measured = orthores.measure_stream(net, images())

    assert list(measured) == [site.info.name for site in sites]
    x, f = (np.moveaxis(t.double().numpy(), sites[-1].info.feature_dim, -1) for t in seen[0])
    norms = {"x_norm": np.linalg.norm(x, axis=-1), "f_norm": np.linalg.norm(f, axis=-1)}
    cos = (x * f).sum(-1) / norms["x_norm"] / norms["f_norm"]
    norms["f_par_norm"] = norms["f_norm"] * np.abs(cos)
    norms["f_perp_norm"] = norms["f_norm"] * np.sqrt(1 - cos**2)
    expected = {"cos": cos.mean()} | {name: norm.mean() for name, norm in norms.items()}
    expected |= {f"{name}_sq": (norm**2).mean() for name, norm in norms.items()}
    assert measured[sites[-1].info.name] == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in net.modules())
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_the_probe_sees_inside_a_model_that_has_run_compiled():
    net = tiny_model("vit_nano", Orthogonal()).eval()
    expected = orthores.measure_stream(net, images())
    net.compile(backend="eager")
    with torch.no_grad():
        net(images())
    assert orthores.measure_stream(net, images()) == expected


def test_the_orthogonal_vit_keeps_no_more_for_backward():
    nets = [tiny_model("vit_nano", policy, width=384) for policy in (Orthogonal(), Linear())]
    orthogonal, linear = (saved_bytes(net, partial(net, images())) for net in nets)
    assert 0 < orthogonal <= 1.01 * linear


@pytest.mark.parametrize("policy", [Linear(), Orthogonal("global")])
def test_mean_pooling_reads_the_patches_that_the_last_block_updated(policy):
    net = tiny_model("vit_nano", policy, pool="mean")
    logits, outputs = net(images()), []
    net.blocks[-1].register_forward_hook(lambda block, args, y: outputs.append(y))
    net(images())
    torch.testing.assert_close(logits, net.head(net.norm(outputs[0][:, 1:].mean(1))))
    assert not torch.allclose(logits, tiny_model("vit_nano", policy)(images()))
