"""Each of the field's rules against its equations, written out in NumPy one token at a time."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from torch import nn

import orthores
from orthores.policies import (
    AttentionResiduals,
    Branch,
    DepthScale,
    EmbeddingMix,
    Fade,
    GatedResidual,
    GramSchmidt,
    HyperConnections,
    Keel,
    LayerScale,
    Linear,
    NormScale,
    Orthogonal,
    PeriNorm,
    PostNorm,
    SiameseNorm,
    SiteInfo,
    Switch,
    Wiring,
)
from orthores.residual.rules.peri_norm import BranchNorm

WIDTH, BLOCKS, STREAMS = 8, 3, 3
X = torch.randn(2, 3, WIDTH, dtype=torch.double, generator=torch.Generator().manual_seed(0))


class Chain(nn.Module):
    """Norms and branches that treat each token alone, with every parameter drawn at random."""

    def __init__(self, policy):
        super().__init__()
        torch.manual_seed(1)
        infos = [
            SiteInfo(name=str(i), block=i // 2, kind="mlp", width=WIDTH) for i in range(2 * BLOCKS)
        ]
        self.sites = nn.ModuleList(map(orthores.ResidualSite, infos))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in infos)
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in infos
        )
        self.norm = nn.LayerNorm(WIDTH)
        orthores.apply_policy(self, policy)
        for parameter in self.double().parameters():
            parameter.detach().add_(0.4 * torch.randn_like(parameter))

    def residual_wiring(self):
        parts = zip(self.sites, self.norms, self.branches, strict=True)
        return Wiring([Branch(site, norm, [f[0].weight]) for site, norm, f in parts], self.norm)

    def forward(self, x):
        state = self.sites[0].enter(x)
        for site, norm, branch in zip(self.sites, self.norms, self.branches, strict=True):
            state = site.run(state, norm, branch)
        return self.sites[-1].leave(state, self.norm)

    def in_numpy(self):
        """For each site, its norm, its branch and its rule's parameters."""
        return [
            (on_arrays(norm), on_arrays(branch), arrays(site.update))
            for site, norm, branch in zip(self.sites, self.norms, self.branches, strict=True)
        ]


def on_arrays(module):
    return lambda v: module(torch.from_numpy(v)).detach().numpy()


def arrays(module):
    return {name: parameter.detach().numpy() for name, parameter in module.named_parameters()}


def rms_normed(v):
    return v / np.sqrt(np.mean(v**2) + 1e-6)


def added(x, f):
    return f


def added_orthogonally(x, f):
    return f - x * (x @ f) / (x @ x + 1e-6)


def layer_scale(x, sites, final, add):
    for norm, branch, p in sites:
        x = x + add(x, p["gain"] * branch(norm(x)))
    return final(x)


def depth_scale(x, sites, final, add):
    for norm, branch, _ in sites:
        x = x + add(x, branch(norm(x)) * (2 / BLOCKS) ** 0.7)
    return final(x)


def peri_norm(x, sites, final, add):
    for norm, branch, p in sites:
        x = x + add(x, p["gain"] * rms_normed(branch(norm(x))))
    return final(x)


def peri_norm_with_embedding(x, sites, final, add):
    (norm, branch, p), *later = sites
    first = norm, branch, {"gain": p["update.gain"]}
    return peri_norm(p["embedding_gain"] * rms_normed(x), [first, *later], final, add)


def norm_scale(x, sites, final, add):
    for (norm, branch, _), layer in zip(sites, [1, 1, 2, 2, 3, 3], strict=True):
        x = x + add(x, branch(norm(x) / np.sqrt(layer)))
    return final(x)


def post_norm(alpha):
    def rule(x, sites, final, add):
        for norm, branch, _ in sites:
            x = norm(alpha * x + add(alpha * x, branch(x)))
        return x

    return rule


def free_weights(streams, p):
    table = p["static"].copy()
    for i, stream in enumerate(streams if "projection" in p else []):
        moved = np.tanh((stream - stream.mean()) / np.sqrt(stream.var() + 1e-5) @ p["projection"])
        table[i, :-1] += p["scales"][0] * moved[:-1]
        table[i, -1] += p["scales"][1] * moved[-1]
    return table[:, 0], table[:, 1:-1], table[:, -1]


def sinkhorn_weights(streams, p):
    moved, scales = np.zeros_like(p["static"]), p.get("scales", [0, 0, 0])
    if "projection" in p:
        moved = (rms_normed(np.concatenate(streams)) @ p["projection"]).reshape(moved.shape)
    mix = np.exp(scales[1] * moved[:, 1:-1] + p["static"][:, 1:-1])
    for _ in range(20):
        mix = np.diag(1 / mix.sum(1)) @ mix
        mix = mix @ np.diag(1 / mix.sum(0))
    read = expit(scales[0] * moved[:, 0] + p["static"][:, 0])
    return read, mix, 2 * expit(scales[2] * moved[:, -1] + p["static"][:, -1])


def identity_weights(streams, p):
    table = p["static"].copy()
    if "projection" in p:
        table += p["scales"] * (rms_normed(np.concatenate(streams)) @ p["projection"]).reshape(
            -1, 2
        )
    return expit(table[:, 0]), np.eye(STREAMS), 2 * expit(table[:, 1])


def hyper_connections(weights):
    def rule(x, sites, final, add):
        streams, each = [x] * STREAMS, range(STREAMS)
        for norm, branch, p in sites:
            a, r, b = weights(streams, p)
            f = branch(norm(sum(a[i] * streams[i] for i in each)))
            mixed = [sum(r[i, j] * streams[i] for i in each) for j in each]
            streams = [mixed[j] + add(mixed[j], b[j] * f) for j in each]
        return final(sum(streams) / STREAMS)

    return rule


def gated_read(streams, p, reader):
    z = np.concatenate(list(map(rms_normed, streams))) * p[f"{reader}.gain"].ravel()
    hidden = p[f"{reader}.down"] @ z / STREAMS
    gated = expit(p[f"{reader}.up"] @ (hidden * expit(hidden))) * z
    return z, sum(np.split(gated, STREAMS)) / STREAMS


def gated_residual(x, sites, final, add):
    streams = [x] * STREAMS
    for _, branch, p in sites:
        z, read = gated_read(streams, p, "reader")
        gates, f = 2 * expit(p["writer"] @ z / STREAMS), branch(read)
        streams = [v + add(v, gate * f) for v, gate in zip(streams, gates, strict=True)]
    return gated_read(streams, p, "head_reader")[1]


def attention_residuals(size):
    def read(embedding, outputs, query):
        sources = [embedding] + [sum(outputs[i : i + size]) for i in range(0, len(outputs), size)]
        return softmax([query @ rms_normed(v) for v in sources]) @ np.array(sources)

    def rule(x, sites, final, add):
        outputs = []
        for norm, branch, p in sites:
            h = read(x, outputs, p.get("query", np.zeros(WIDTH)))
            outputs.append(add(h, branch(norm(h))))
        return final(read(x, outputs, p["head_query"]))

    return rule


def keel(x, sites, final, add):
    for index, (norm, branch, p) in enumerate(sites):
        scaled = len(sites) * x if index > 1 else x
        x = scaled + add(scaled, branch(norm(x)))
        x = p["gain"] * rms_normed(x) if index else x
    return final(x)


def siamese_norm(x, sites, final, add):
    y = x
    for (norm, branch, p), block in zip(sites, [1, 1, 2, 2, 3, 3], strict=True):
        x = p["gains"][0] * rms_normed(x)
        f = branch(norm(x + p["gains"][1] * rms_normed(y)))
        x, y = x + add(x, f / np.sqrt(2 * block)), y + add(y, f)
    return final(p["head_gains"][0] * rms_normed(x) + p["head_gains"][1] * rms_normed(y))


def embedding_mix(x, sites, final, add):
    embedding = x
    for index, (norm, branch, p) in enumerate(sites):
        x = x if index % 2 else p["shares"] @ np.array([x, embedding])
        x = x + add(x, branch(norm(x)))
    return final(x)


def permutation_weights(streams, p):
    logits = p["static"].copy()
    if "projection" in p:
        moved = rms_normed(np.concatenate(streams)) @ p["projection"]
        logits += np.repeat(p["scales"], [3, 6, 3]) * moved
    matrices = [np.eye(3)[list(order)] for order in itertools.permutations(range(3))]
    mix = np.average(matrices, axis=0, weights=np.exp(logits[3:9]))
    return expit(logits[:3]), mix, 2 * expit(logits[9:])


RULES = {
    "keel": (Keel, {}, keel),
    "siamese norm": (SiameseNorm, {}, siamese_norm),
    "embedding mix": (EmbeddingMix, {}, embedding_mix),
    "layer scale": (LayerScale, {}, layer_scale),
    "depth scale": (DepthScale, {"power": 0.7, "base_depth": 2}, depth_scale),
    "branch norm": (BranchNorm, {}, peri_norm),
    "peri norm": (PeriNorm, {}, peri_norm_with_embedding),
    "norm scale": (NormScale, {}, norm_scale),
    "post norm": (PostNorm, {}, post_norm(1)),
    "deep norm": (PostNorm, {"deep": True}, post_norm(6**0.25)),
    **{
        f"{mixing}, dynamic={dynamic}": (
            HyperConnections,
            {"streams": STREAMS, "mixing": mixing, "dynamic": dynamic},
            hyper_connections(weights),
        )
        for mixing, weights in [
            ("free", free_weights),
            ("sinkhorn", sinkhorn_weights),
            ("identity", identity_weights),
            ("permutations", permutation_weights),
        ]
        for dynamic in (False, True)
    },
    "gated": (GatedResidual, {"streams": STREAMS, "rank": 2}, gated_residual),
    "full attention": (AttentionResiduals, {}, attention_residuals(1)),
    "block attention": (AttentionResiduals, {"group_size": 4}, attention_residuals(4)),
}


def assert_follows(chain, rule, add=added):
    sites, final = chain.in_numpy(), on_arrays(chain.norm)
    expected = [rule(x, sites, final, add) for x in X.flatten(0, 1).numpy()]
    np.testing.assert_allclose(chain(X).detach().flatten(0, 1), expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(("inner", "add"), [(Linear(), added), (Orthogonal(), added_orthogonally)])
@pytest.mark.parametrize("name", RULES)
def test_a_rule_follows_its_equations(name, inner, add):
    cls, options, rule = RULES[name]
    assert_follows(Chain(cls(**options, inner=inner)), rule, add)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
def test_gram_schmidt_leaves_what_least_squares_leaves(order):
    def rule(x, sites, final, add):
        streams = [x]
        for norm, branch, _ in sites:
            span, f = np.array(streams[-order:]).T, branch(norm(streams[-1]))
            streams.append(streams[-1] + f - span @ np.linalg.lstsq(span, f, rcond=None)[0])
        return final(streams[-1])

    assert_follows(Chain(GramSchmidt(order, eps=0)), rule)


@pytest.mark.parametrize("eps", [0, 1e-6])
@pytest.mark.parametrize("case", ["apart", "equal", "parallel", "equal steps", "nearly equal"])
def test_a_higher_order_update_is_perpendicular_to_each_stream_in_float32(case, eps):
    x, step, other, f = 100 * torch.randn(4, 5, 7, 32, generator=torch.Generator().manual_seed(0))
    last = {"apart": step, "equal": 0 * x, "parallel": 0.3 * x, "equal steps": other}.get(case)
    steps = (1e-4 * step if last is None else last, other)
    update = GramSchmidt(3, eps).build(SiteInfo(name="a", block=0, kind="mlp", width=32))
    state = tuple(part.clone().requires_grad_() for part in (x, *steps))
    y = update(state, lambda h: h, lambda h: f)[0]
    streams = torch.stack([x, x - steps[0], x - steps[0] - steps[1]]).double()
    assert torch.cosine_similarity(streams, (y - x).double(), dim=-1).abs().max() < 1e-5
    span = torch.stack([x, *steps], -1).double()
    kept = f - (span @ torch.linalg.pinv(span, rtol=1e-6) @ f.double()[..., None])[..., 0]
    torch.testing.assert_close((y - x).double(), kept, rtol=0, atol=0.01)  # and no more is removed
    assert all(g.isfinite().all() for g in torch.autograd.grad(y.square().sum(), state))


@pytest.mark.parametrize(
    ("policy", "gates"),
    [
        (Fade(), {0: 0, 10: 0.2, 50: 1, 99: 1}),
        (Fade(share=1), {33: 1 / 3, 99: 1}),
        (Fade(start=0.8, end=0.2, steps=4), {0: 0.8, 1: 0.65, 4: 0.2, 50: 0.2}),
    ],
)
def test_a_fade_moves_its_gate_in_a_straight_line(policy, gates):
    chain = Chain(policy)
    x, f = X[0, :2]
    for step, gate in gates.items():
        orthores.advance(chain, step=step, total_steps=100)
        expected = x + (1 - gate) * f + gate * added_orthogonally(x, f)
        torch.testing.assert_close(chain.sites[0](x, f), expected)


@pytest.mark.parametrize("policy", [LayerScale(), BranchNorm()])
def test_feature_maps_are_treated_as_their_pixels(policy):
    tokens, maps = (
        policy.build(SiteInfo(name="a", block=0, kind="conv", width=WIDTH, feature_dim=dim))
        for dim in (-1, 1)
    )
    tokens.gain.detach().uniform_()
    maps.load_state_dict(tokens.state_dict())
    x, f = torch.randn(2, 2, WIDTH, WIDTH, WIDTH)
    torch.testing.assert_close(
        maps(x, f), tokens(x.movedim(1, -1), f.movedim(1, -1)).movedim(-1, 1)
    )


@pytest.mark.parametrize(("depth", "start"), [(18, 0.1), (24, 1e-5), (36, 1e-6)])
def test_layer_scale_starts_as_its_paper_says(depth, start):
    site = SiteInfo(name="a", block=0, kind="mlp", width=2, depth=depth)
    assert LayerScale().build(site).gain.tolist() == pytest.approx([start, start])


def transformers_module(family, name):
    return getattr(pytest.importorskip(f"transformers.models.{family}.modeling_{family}"), name)


def test_mhc_is_deepseek_v4s():
    config = SimpleNamespace(
        hc_mult=4, hc_sinkhorn_iters=20, hc_eps=0.0, rms_norm_eps=1e-6, hidden_size=WIDTH
    )
    theirs = transformers_module("deepseek_v4", "DeepseekV4HyperConnection")(config)
    chain = Chain(HyperConnections(mixing="sinkhorn")).float()
    ours, norm, branch = chain.sites[1].update, chain.norms[1], chain.branches[1]

    def in_their_order(table):  # all of a, all of b, then R row by row
        return torch.cat([table[..., 0], table[..., -1], table[..., 1:-1].flatten(-2)], -1)

    fn = in_their_order(ours.projection.unflatten(-1, (4, 6))).T
    theirs.load_state_dict(
        {"fn": fn, "base": in_their_order(ours.static), "scale": ours.scales[[0, 2, 1]]}
    )
    state = torch.randn(2, 3, 4, WIDTH)
    write, mix, read = theirs(state)
    expected = mix.mT @ state + write[..., None] * branch(norm(read))[..., None, :]
    torch.testing.assert_close(ours(state, norm, branch), expected)


def test_the_gated_residual_is_qwen4s():
    config = SimpleNamespace(hc_count=4, hidden_size=WIDTH, hc_lowrank=2, rms_norm_eps=1e-6)
    cls = transformers_module("qwen4", "Qwen4TextGatedResidual")
    chain = Chain(GatedResidual(rank=2)).float()
    ours, branch = chain.sites[-1].update, chain.branches[-1]

    def weights(reader):
        return {
            "hc_norm.weight": reader.gain.flatten() - 1,
            "input_mix_weight_down.weight": reader.down,
            "input_mix_weight_up.weight": reader.up,
        }

    site, head = cls(config), cls(config, use_combine=False)
    site.load_state_dict(weights(ours.reader) | {"block_inject_weight.weight": ours.writer})
    head.load_state_dict(weights(ours.head_reader))
    state = torch.randn(2, 3, 4, WIDTH)
    read, _, write = site(state.flatten(-2))
    expected = state + write[..., None] * branch(read)[..., None, :]
    torch.testing.assert_close(ours(state, None, branch), expected)
    torch.testing.assert_close(ours.leave(state), head(state.flatten(-2)))


def test_peri_norm_is_gemma_2s():
    theirs = transformers_module("gemma2", "Gemma2RMSNorm")(WIDTH)
    site = Chain(PeriNorm()).float().sites[1]
    theirs.load_state_dict({"weight": site.update.gain - 1})
    x, f = X.float()
    torch.testing.assert_close(site(x, f), x + theirs(f))


@pytest.mark.parametrize("policy", [PeriNorm(), Switch(step=1, before=PeriNorm())])
def test_peri_norms_first_update_does_not_drown_the_embedding(policy):
    net = orthores.create_model("gpt_nano", vocab_size=16, context=16, depth=1, policy=policy)
    orthores.advance(net, step=0)
    streams, ids = [], torch.arange(16)
    orthores.find_sites(net)[0].register_forward_hook(lambda _, xf, y: streams.append(y[0]))
    net(ids[None])
    embedding = net.token_embed(ids) + net.pos_embed(ids)
    assert 0.6 < torch.cosine_similarity(streams[0], embedding).mean() < 0.8  # two equal parts


@pytest.mark.parametrize(("deep", "gain"), [(False, 1), (True, 8**-0.25)])
def test_post_norm_starts_from_xaviers_weights(deep, gain):
    net = orthores.create_model(
        "gpt_nano", vocab_size=16, context=16, depth=1, policy=PostNorm(deep=deep)
    )
    queries, _, values = net.blocks[0].attn.qkv.weight.chunk(3)
    for weight, factor in (queries, 1), (values, gain), (net.blocks[0].mlp.fc2.weight, gain):
        expected = factor * (2 / sum(weight.shape)) ** 0.5
        assert weight.std().item() == pytest.approx(expected, rel=0.05)
