import math

import numpy as np
import pytest
import torch
from scipy import stats

import orthores
from orthores.errors import InputError
from orthores.policies import (
    Linear,
    Negative,
    Noisy,
    Orthogonal,
    PerLayer,
    ReZero,
    SiteInfo,
    Stochastic,
    StreamScale,
    Switch,
    Unified,
)
from orthores.residual.spec import SHIPPED
from tests.tiny import ALL_OVERLAYS, OVERLAYS, SHAPES, images, logits_and_gradients, tiny_model

both_families = pytest.mark.parametrize("arch", SHAPES)
X, F = torch.randn(2, 3, 5, 8, dtype=torch.double, generator=torch.Generator().manual_seed(0))
F_PAR = X * (X * F).sum(-1, keepdim=True) / (X.square().sum(-1, keepdim=True) + 1e-6)
F_PERP = F - F_PAR


def site_under(policy, name="a", **parameters):
    site = orthores.ResidualSite(SiteInfo(name=name, block=0, kind="mlp", width=8))
    orthores.apply_policy(site, policy)
    site.update.load_state_dict({k: torch.tensor(v) for k, v in parameters.items()}, strict=False)
    return site


@pytest.mark.parametrize(
    ("policy", "parameters", "expected"),
    [
        (Linear(), {}, X + F),
        (Orthogonal(), {}, X + F_PERP),
        (Negative(), {}, X - F),
        (StreamScale(), {}, X + F),
        (StreamScale(), {"alpha": 0.25}, 1.25 * X + F),
        (StreamScale(Orthogonal()), {"alpha": 0.25}, 1.25 * X + F_PERP),
        (ReZero(), {}, X),
        (ReZero(), {"alpha": 0.25}, X + 0.25 * F),
        (ReZero(Orthogonal()), {"alpha": 0.25}, X + 0.25 * F_PERP),
        (
            Unified(),
            {"rho": 2.0, "theta": 0.5},
            X + 2 * (math.sin(0.5) * F_PAR + math.cos(0.5) * F_PERP),
        ),
        (Stochastic(0.3), {}, X + 0.7 * F + 0.3 * F_PERP),
        (Noisy(0.5), {}, X + F),
    ],
)
def test_each_rule_is_its_formula_in_evaluation(policy, parameters, expected):
    actual = site_under(policy, **parameters).eval()(X, F)
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-6)


def test_noise_is_gaussian_in_training():
    zeros = torch.zeros(500, 8)
    noise = site_under(Noisy(0.5))(zeros, zeros).flatten()
    assert stats.kstest(noise, stats.norm(scale=0.5).cdf).pvalue > 0.01


@both_families
@pytest.mark.parametrize(
    ("policy", "same"),
    [
        (Stochastic(0), Linear()),
        (PerLayer(blocks=[]), Linear()),
        (Unified("linear"), Linear()),
        (Stochastic(1), Orthogonal()),
        (PerLayer(blocks=[0, -1]), Orthogonal()),
        (Unified("orthogonal"), Orthogonal()),
        (Stochastic(1, scope="global"), Orthogonal("global")),
    ],
)
def test_limiting_cases_in_logits_and_gradients(arch, policy, same):
    ours, expected = (logits_and_gradients(tiny_model(arch, p).double()) for p in (policy, same))
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=1e-5)


@both_families
def test_linear_feature_wise_and_global_all_differ(arch):
    rules = Linear(), Orthogonal(), Orthogonal("global")
    linear, feature, whole = (tiny_model(arch, policy)(images()) for policy in rules)
    for a, b in (linear, feature), (feature, whole), (linear, whole):
        assert (a - b).abs().max() > 1e-3


def draws(name, seed, steps=range(2000)):
    site, drawn = site_under(Stochastic(0.3), name), []
    for step in steps:
        orthores.advance(site, step=step, seed=seed)
        y = site(X[0], F[0])
        drawn.append(torch.allclose(y, X[0] + F_PERP[0]))
        assert drawn[-1] != torch.allclose(y, X[0] + F[0])
    return np.array(drawn)


def test_draws_have_the_rate_and_depend_on_seed_step_and_site_alone():
    drawn = draws("a", 0)
    assert stats.binomtest(int(drawn.sum()), len(drawn), 0.3).pvalue > 0.01
    assert (draws("a", 0, range(99, -1, -1)) == drawn[99::-1]).all()
    for other in draws("b", 0), draws("a", 1), np.roll(drawn, 1):
        assert stats.pearsonr(drawn * 1.0, other * 1.0).pvalue > 0.01


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (Linear(), Orthogonal(), (X + F, X + F_PERP)),
        (Orthogonal(), Linear(), (X + F_PERP, X + F)),
        (Negative(), Stochastic(1), (X - F, X + F_PERP)),
    ],
)
def test_a_switch_changes_at_its_epoch(before, after, expected):
    site = site_under(Switch(before=before, after=after, epoch=3))
    for epoch in 0, 3, 2, 9:
        orthores.advance(site, step=0, epoch=epoch)
        torch.testing.assert_close(site(X, F), expected[epoch >= 3])


def test_running_loaded_weights_without_advancing_is_refused():
    with pytest.raises(InputError, match="after loading weights"):
        site_under(Stochastic(0.5))(X, F)


def test_per_layer_selects_by_block_and_kind():
    policy = PerLayer(blocks=[-1], kinds=["mlp"], inside=Negative(), outside=PerLayer(blocks=[0]))
    net = tiny_model("vit_nano", policy)
    rules = [rule.partition("(")[0] for rule in orthores.site_rules(net).values()]
    assert rules == ["Orthogonal", "Orthogonal", "Linear", "Negative"]
    assert torch.equal(net.blocks[1].mlp_residual(X, F), X - F)


@pytest.mark.parametrize(
    "policy",
    [
        PerLayer(blocks=[2]),
        PerLayer(blocks=[-3]),
        PerLayer(kinds=["conv"]),
        Switch(epoch=1, after=PerLayer(blocks=[0], inside=PerLayer(blocks=[1]))),
    ],
)
def test_a_selector_that_matches_nothing_lists_the_sites(policy):
    with pytest.raises(ValueError, match=r"the sites are blocks\.0\.attn, blocks\.0\.mlp"):
        tiny_model("vit_nano", policy)


def test_every_shipped_policy_has_an_overlay():
    assert {type(policy) for policy in ALL_OVERLAYS.values()} == set(SHIPPED.values())


def fitting(names):
    pairs = [(arch, name) for arch in SHAPES for name in names]
    return [(arch, name) for arch, name in pairs if arch == "vit_nano" or "only" not in name]


@pytest.mark.parametrize(("arch", "name"), fitting(OVERLAYS))
def test_one_seed_gives_one_backbone_and_checkpointing_changes_nothing(arch, name):
    linear = tiny_model(arch, Linear(), drop_path=0.2)
    generator_state = torch.get_rng_state()
    net = tiny_model(arch, OVERLAYS[name], drop_path=0.2)
    assert torch.equal(torch.get_rng_state(), generator_state)
    backbone = {k: v for k, v in net.state_dict().items() if ".update." not in k}
    torch.testing.assert_close(backbone, dict(linear.state_dict()), rtol=0, atol=0)
    if not name.startswith(("stream_scale", "unified", "rezero", "layer_scale", "peri_", "keel")):
        net.load_state_dict(linear.state_dict(), strict=True)

    recomputing = tiny_model(arch, OVERLAYS[name], drop_path=0.2, checkpointing=True)
    results = []
    for model in net, recomputing:
        orthores.advance(model, step=5, epoch=200, total_steps=20)
        logits_and_gradients(model)
        results.append(([p.grad for p in model.parameters()], list(model.buffers())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
@both_families
def test_neither_a_draw_nor_a_switch_recompiles(arch, checkpointing):
    policy = PerLayer(
        blocks=[0], inside=Switch(epoch=2), outside=Switch(before=Stochastic(), epoch=3)
    )
    eager, compiled = (tiny_model(arch, policy, checkpointing=checkpointing) for _ in range(2))
    torch.compiler.reset()
    compiled.compile(fullgraph=True, backend="aot_eager")
    for step in range(5):
        for net in eager, compiled:
            orthores.advance(net, step=step, epoch=step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            actual = logits_and_gradients(compiled)
        torch.testing.assert_close(actual, logits_and_gradients(eager), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
