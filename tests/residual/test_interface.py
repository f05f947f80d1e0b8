"""Rules that run the branch, in the real models: their starts, limits, statistics and decay."""

import copy
import warnings
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch import nn

import orthores
from orthores import InputError
from orthores.policies import (
    AttentionResiduals,
    Fade,
    GatedResidual,
    GramSchmidt,
    HyperConnections,
    LayerScale,
    Linear,
    NormScale,
    Orthogonal,
    PerLayer,
    Policy,
    PostNorm,
    ReZero,
    Stochastic,
    Switch,
    Update,
)
from orthores.residual.site import policy_parameters
from orthores.statistics import update_cos
from orthores.training.optimization import build_optimizer, restart_steps
from orthores.training.schedules import RunLength
from tests.tiny import BRANCH_OVERLAYS, images, tiny_gpt, tiny_model, token_ids

tiny_vit = partial(tiny_model, "vit_nano")
MODELS = {"vit": (tiny_vit, images), "gpt": (tiny_gpt, token_ids)}
both_models = pytest.mark.parametrize(("build", "inputs"), MODELS.values(), ids=MODELS)
MHC = HyperConnections(mixing="sinkhorn")
ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)


def backbone(net):
    return {k: v for k, v in net.state_dict().items() if k not in policy_parameters(net)}


@both_models
@pytest.mark.parametrize("inner", [Linear(), Orthogonal(eps=0)], ids=repr)
@pytest.mark.parametrize(
    "policy",
    [
        HyperConnections(),
        HyperConnections(3, dynamic=False),
        MHC,
        AttentionResiduals(),
        AttentionResiduals(3),
    ],
    ids=repr,
)
def test_it_starts_as_its_inner_rule(build, inputs, policy, inner):
    nets = build(replace(policy, inner=inner)), build(inner)
    if isinstance(policy, AttentionResiduals):  # it reads a mean, which only eps tells from a sum
        for module in nn.ModuleList(nets).modules():
            if isinstance(module, nn.LayerNorm):
                module.eps = 1e-14
    torch.testing.assert_close(*(net(inputs()) for net in nets))
    ours, plain = (orthores.measure_stream(net, inputs(), statistics=[update_cos]) for net in nets)
    for site, expected in plain.items():
        assert {k: ours[site][k] for k in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize(
    ("policy", "same"), [(GramSchmidt(1), Orthogonal()), (Fade(), Linear())], ids=repr
)
@pytest.mark.parametrize("arch", ["vit_nano", "resnetv2_18"])
def test_it_starts_bit_for_bit_as_a_released_rule(arch, policy, same):
    assert torch.equal(*(tiny_model(arch, rule).eval()(images()) for rule in (policy, same)))


@both_models
@pytest.mark.parametrize("name", BRANCH_OVERLAYS)
def test_one_seed_gives_one_backbone_but_for_post_norms_branches(build, inputs, name):
    expected, generator = build(Linear()).state_dict(), torch.get_rng_state()
    found = backbone(build(BRANCH_OVERLAYS[name]))
    assert torch.equal(torch.get_rng_state(), generator)
    differing = {key.split(".", 2)[2] for key in expected if not found[key].equal(expected[key])}
    matrices = {f"{layer}.weight" for layer in ("attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2")}
    assert differing == (matrices if name in ("post_norm", "deep_norm") else set())


def test_deep_norm_leaves_weights_that_exist_alone():
    net = tiny_gpt(Linear())
    before = copy.deepcopy(net.state_dict())
    orthores.apply_policy(net, PostNorm(deep=True))
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_skipped_norm_is_frozen_until_another_rule_needs_it():
    def frozen():
        return {name for name, p in net.named_parameters() if not p.requires_grad}

    net = tiny_gpt(Linear())
    net.blocks[0].norm1.requires_grad_(False)
    orthores.apply_policy(net, GatedResidual())
    assert frozen() == {name for name, _ in net.named_parameters() if "norm" in name}
    net = copy.deepcopy(net)
    orthores.apply_policy(net, PostNorm())
    assert frozen() == {"blocks.0.norm1.weight", "norm.weight"}
    orthores.apply_policy(net, Linear())
    assert frozen() == {"blocks.0.norm1.weight"}


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (ReZero(HyperConnections()), "inside a Switch or another rule"),
        (Switch(epoch=1, after=PostNorm()), "inside a Switch or another rule"),
        (HyperConnections(inner=NormScale()), "inner must be a rule of x and f"),
        (PerLayer([1], inside=MHC), "carries one stream but blocks.1.attn carries 4 parallel"),
        (PerLayer([0], inside=MHC, outside=HyperConnections(2)), "carries 2 parallel streams"),
        (PerLayer([0], inside=GramSchmidt(), outside=AttentionResiduals()), "every site"),
        (GatedResidual(inner=Orthogonal("global")), "leak future tokens"),
        (GramSchmidt(16), "would leave no update"),
    ],
    ids=repr,
)
def test_what_cannot_work_is_refused_and_changes_nothing(policy, reason):
    net = tiny_gpt(PostNorm())
    before = net(token_ids())
    with pytest.raises(InputError, match=reason):
        orthores.apply_policy(net, policy)
    assert torch.equal(net(token_ids()), before)


@pytest.mark.parametrize("name", BRANCH_OVERLAYS)
def test_a_model_that_runs_its_own_branches_refuses_it(name):
    with pytest.raises(InputError, match="see a branch only after it has run"):
        tiny_model("resnetv2_18", BRANCH_OVERLAYS[name])


def test_per_layer_and_switch_work_inside_and_around():
    def logits(policy, step=0):
        net = tiny_gpt(policy)
        orthores.advance(net, step=step)
        return net(token_ids())

    inner = Switch(step=2, after=PerLayer(kinds=["mlp"]))
    torch.testing.assert_close(logits(HyperConnections(inner=inner)), logits(Linear()))
    torch.testing.assert_close(logits(HyperConnections(inner=inner), 2), logits(inner.after))
    around = PerLayer(kinds=["mlp"], inside=replace(MHC, inner=Orthogonal()), outside=MHC)
    torch.testing.assert_close(logits(around), logits(inner.after))
    first_block_scales_by_one = PerLayer([0], inside=NormScale(), outside=Orthogonal())
    torch.testing.assert_close(logits(first_block_scales_by_one), logits(PerLayer([1])))


@pytest.mark.parametrize(
    ("policy", "decayed"),
    [
        (LayerScale(), set()),
        (AttentionResiduals(), set()),
        (HyperConnections(dynamic=False), set()),
        (HyperConnections(inner=ReZero()), {"projection"}),
        (MHC, {"projection"}),
        (GatedResidual(), {"down", "up", "writer"}),
    ],
    ids=lambda value: repr(sorted(value) if isinstance(value, set) else value),
)
def test_only_marked_parameters_are_decayed(policy, decayed):
    net = tiny_gpt(policy)
    groups = build_optimizer(net, ADAMW, layer_decay=0.5).param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    own = policy_parameters(net)
    assert own
    for name, parameter in own.items():
        assert decay[parameter] == (0.1 if name.rpartition(".")[2] in decayed else 0), name


@pytest.mark.parametrize("policy", [HyperConnections(), MHC, HyperConnections(dynamic=False)])
def test_the_streams_part_and_the_logged_mixing_moves(policy):
    net, ids = tiny_gpt(policy), token_ids()
    start = orthores.measure_stream(net, ids)["blocks.1.attn"]
    stay = 1 if policy.mixing == "free" else 1 / (1 + 3 * torch.tensor(-4.0).exp().item())
    assert start["weights_mix.1.1"] == pytest.approx(stay)
    assert start["weights_read.2"] == pytest.approx(1 if policy.mixing == "free" else 0.625)
    assert start["weights_write.3"] == pytest.approx(1)
    optimizer = build_optimizer(net, ADAMW)
    for _ in range(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(ids[:, :-1]).mT, ids[:, 1:]).backward()
        optimizer.step()
    end = orthores.measure_stream(net, ids)["blocks.1.attn"]
    assert max(abs(end[key] - start[key]) for key in start if "mix" in key) > 1e-3
    state = net.blocks[0](net.blocks[0].attn_residual.enter(net.token_embed(ids)))
    assert state.std(-2).mean() > 1e-3 * state.std()


def test_attention_residuals_log_a_weight_for_each_source():
    measured = orthores.measure_stream(tiny_gpt(AttentionResiduals(2)), token_ids())
    weights = [
        [v for k, v in site.items() if k.startswith("weights_")] for site in measured.values()
    ]
    expected = [[1], [1 / 2] * 2, [1 / 2] * 2, [1 / 3] * 6]  # the last has the head's too
    assert weights == [pytest.approx(row) for row in expected]


def test_a_hook_cannot_replace_what_it_is_only_shown():
    net = tiny_gpt(HyperConnections())
    net.blocks[0].mlp_residual.register_forward_pre_hook(lambda site, args: (args[0], 0 * args[1]))
    with pytest.raises(InputError, match="may look but not replace"):
        net(token_ids())


@dataclass(frozen=True)
class Timed(Policy):
    def build(self, site):
        return TimedUpdate()


class TimedUpdate(nn.Module):
    def advance(self, progress):
        pass

    def forward(self, x, f):
        return x + f


@pytest.mark.parametrize("policy", [Timed(), Fade(), HyperConnections(inner=Timed())], ids=repr)
@pytest.mark.parametrize("mode", ["train", "eval", "compiled"])
def test_a_rule_that_is_never_advanced_runs_but_does_not_train(policy, mode):
    net = copy.deepcopy(tiny_gpt(policy, depth=1)).train(mode != "eval")
    if mode == "compiled":
        torch.compiler.reset()
        net.compile(backend="eager")
    loss = net(token_ids()).sum()
    with pytest.raises(InputError, match=r"nobody advances it; call orthores\.advance"):
        loss.backward()
    orthores.advance(net, step=0)
    net(token_ids()).sum().backward()


def test_loaded_weights_ask_for_their_step():
    net = tiny_gpt(Fade()).eval()
    with warnings.catch_warnings(action="error"):
        net(token_ids())  # new weights are at step 0
    net.load_state_dict(net.state_dict())
    with pytest.raises(InputError, match="after loading weights"):
        net(token_ids())


def test_a_rule_that_needs_no_step_does_not_warn():
    net = tiny_gpt(Stochastic()).eval()
    net.load_state_dict(net.state_dict())
    with warnings.catch_warnings(action="error"):
        net(token_ids())
        tiny_gpt(Stochastic(1))(token_ids()).sum().backward()


@pytest.mark.parametrize(
    ("policy", "reason"),
    [
        (Switch(epoch=5, after=Switch(epoch=3, restart=True)), "only from epoch 5"),
        (Switch(epoch=3, after=ReZero(Switch(epoch=3))), "only from epoch 3"),
        (Switch(step=3, before=Switch(step=5)), "only before step 3"),
        (Switch(epoch=2, after=Switch(epoch=6, before=Switch(epoch=1))), "only from epoch 2"),
        (PerLayer([], inside=Switch(epoch=1)), "at no site"),
        (HyperConnections(inner=PerLayer([0, 1], outside=Switch(epoch=1))), "at no site"),
    ],
)
def test_a_switch_that_can_never_take_effect_is_refused(policy, reason):
    with pytest.warns(UserWarning, match=reason):  # stored weights still load
        net = tiny_gpt(policy)
    with pytest.raises(InputError, match=f"can never take effect.*{reason}"):
        build_optimizer(net, ADAMW)


def test_an_epoch_and_a_step_are_compared_once_the_run_has_a_length():
    policy = Switch(epoch=2, after=Switch(step=15, restart=True))
    build_optimizer(tiny_gpt(policy), ADAMW)
    assert restart_steps(policy, RunLength.within(5, 9, -1)) == [15]
    with pytest.raises(InputError, match="only from epoch 2"):
        restart_steps(policy, RunLength.within(10, 9, -1))


def test_a_fade_that_outlasts_the_run_warns():
    with pytest.warns(UserWarning, match="ends before the fade is complete"):
        restart_steps(Fade(steps=45), RunLength.within(5, 9, -1))


class Pruned(Update):
    def forward(self, x, norm, branch):
        return x + branch(norm(x)) if self.training else x


@dataclass(frozen=True)
class PruneAtTest(Policy):
    def build(self, site):
        return Pruned()


def test_a_skipped_branch_is_measured_as_zero():
    net = tiny_gpt(PruneAtTest())
    embedded = net.token_embed(token_ids()) + net.pos_embed.weight
    for measured in orthores.measure_stream(net, token_ids()).values():
        assert (measured["f_norm"], measured["cos"]) == (0, 0)
        assert measured["x_norm"] == pytest.approx(embedded.norm(dim=-1).mean().item())
