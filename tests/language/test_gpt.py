"""The GPT against transformers' models, and what must hold under every rule."""

import math

import pytest
import torch
import transformers
from torch.nn import functional

import orthores
from orthores.errors import InputError
from orthores.models.attention import attend
from orthores.policies import Linear, Orthogonal
from orthores.testing import disturb
from tests.language.samples import as_gpt2_weights
from tests.tiny import OVERLAYS

LLAMA = {"positions": "rotary", "norm": "rms", "mlp": "swiglu", "tie_head": False}
FORMS = pytest.mark.parametrize("form", [{}, LLAMA], ids=["gpt2", "llama"])
IDS = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(1))


def gpt(policy=Linear(), **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "context": 12, "width": 16, "depth": 2, "heads": 2}
    return orthores.create_model("gpt_nano", policy=policy, **sizes | options)


def shaken(net):
    """At its start a model has unit gains and no biases, which would hide a mistake in them."""
    for parameter in net.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return net.eval()


def test_the_logits_are_those_of_gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=2, n_head=2)
    stock, net = shaken(transformers.GPT2LMHeadModel(config)), gpt(bias=True, mlp="gelu_tanh")
    net.load_state_dict(as_gpt2_weights(stock))
    torch.testing.assert_close(net(IDS), stock(IDS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("qwen3", {"kv_heads": 1, "qk_norm": True})]
)
def test_the_logits_are_those_of(family, options):
    config = transformers.AutoConfig.for_model(
        family,
        head_dim=8,
        num_key_value_heads=options.get("kv_heads", 2),
        vocab_size=50,
        hidden_size=16,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=2,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
    )
    stock = shaken(transformers.AutoModelForCausalLM.from_config(config))
    weights = {
        "token_embed.weight": stock.model.embed_tokens.weight,
        "norm.weight": stock.model.norm.weight,
        "head.weight": stock.lm_head.weight,
    }
    for index, layer in enumerate(stock.model.layers):
        attn, mlp = layer.self_attn, layer.mlp
        parts = {
            "norm1": [layer.input_layernorm],
            "attn.qkv": [attn.q_proj, attn.k_proj, attn.v_proj],
            "attn.proj": [attn.o_proj],
            "norm2": [layer.post_attention_layernorm],
            "mlp.fc1": [mlp.gate_proj, mlp.up_proj],
            "mlp.fc2": [mlp.down_proj],
        }
        if family == "qwen3":
            parts |= {"attn.q_norm": [attn.q_norm], "attn.k_norm": [attn.k_norm]}
        for name, modules in parts.items():
            weights[f"blocks.{index}.{name}.weight"] = torch.cat([m.weight for m in modules])
    net = gpt(**LLAMA, mlp_width=40, rotary_base=500.0, **options)
    net.load_state_dict(weights)
    torch.testing.assert_close(net(IDS), stock(IDS).logits, rtol=0, atol=1e-4)


def test_the_largest_size_is_gpt2s():
    with torch.device("meta"):
        net = orthores.create_model("gpt_124m", vocab_size=50257, context=1024, bias=True)
    assert sum(parameter.numel() for parameter in net.parameters()) == 124_439_808


def test_it_starts_as_nanogpt_does():
    for name, weight in gpt(width=128, depth=8).named_parameters():
        if weight.ndim == 2:
            writes = name.endswith(("proj.weight", "fc2.weight"))
            assert weight.std().item() == pytest.approx(0.02 / math.sqrt(16**writes), rel=0.06)


@FORMS
@pytest.mark.parametrize("name", [name for name in OVERLAYS if name != "global"])
def test_a_later_token_changes_no_earlier_logit(name, form):
    net = shaken(gpt(OVERLAYS[name], **form)).train()
    orthores.advance(net, step=10**5, epoch=10**3, total_steps=2 * 10**5, steps_per_epoch=100)
    changed = IDS.clone()
    changed[:, 7:] = (changed[:, 7:] + 1) % 50
    logits = []
    for ids in IDS, changed:
        torch.manual_seed(0)
        logits.append(net(ids))
    assert torch.equal(logits[0][:, :7], logits[1][:, :7])
    assert not torch.allclose(logits[0][:, 7], logits[1][:, 7])


def test_the_global_scope_is_refused():
    with pytest.raises(InputError, match="leak future tokens"):
        gpt(Orthogonal(scope="global"))


def gradients(net):
    torch.manual_seed(1)
    net(IDS).square().mean().backward()
    return [parameter.grad for parameter in net.parameters()]


@FORMS
def test_checkpointing_runs_each_block_again_for_the_same_gradients(form):
    net, calls = gpt(Orthogonal(), dropout=0.2, checkpointing=True, **form), []
    net.blocks[0].attn.register_forward_pre_hook(lambda *_: calls.append(1))
    expected = gradients(gpt(Orthogonal(), dropout=0.2, **form))
    torch.testing.assert_close(gradients(net), expected, rtol=0, atol=0)
    assert len(calls) == 2


def test_it_compiles_to_one_graph():
    net = gpt(Orthogonal(), depth=1, checkpointing=True, **LLAMA)
    net.compile(fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(net), gradients(gpt(Orthogonal(), depth=1, **LLAMA)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3}, "heads 3 does not divide"),
        ({"heads": 16, "positions": "rotary"}, "rotary needs pairs"),
        ({"norm": "batch"}, "norm must be one of"),
        ({"context": 11}, r"at most 11 tokens\], not \[3, 12\]"),
    ],
)
def test_a_bad_size(options, message):
    with pytest.raises(InputError, match=message):
        gpt(**options)(IDS)


def test_xavier_scales_each_matrix_by_its_own_shape():
    options = {"vocab_size": 50, "context": 8, "depth": 1, "kv_heads": 1, "init": "xavier"}
    block = orthores.create_model("gpt_nano", **options).blocks[0]
    queries, keys, _ = block.attn.qkv.weight.split([128, 32, 32])
    for weight in queries, keys, block.attn.proj.weight, block.mlp.fc2.weight:
        assert weight.std().item() == pytest.approx((2 / sum(weight.shape)) ** 0.5, rel=0.05)


def test_smear_cap_and_squared_relu_follow_their_formulas():
    options = {"vocab_size": 9, "context": 5, "width": 8, "depth": 1, "heads": 2, "smear": 2}
    net = orthores.create_model("gpt_nano", **options, mlp="relu2", logit_cap=0.5).double()
    disturb(net)
    x, (first, second) = torch.randn(1, 5, 8).double(), net.smear.gains
    torch.testing.assert_close(net.smear(x)[0, 3], x[0, 3] + first * x[0, 2] + second * x[0, 1])
    torch.testing.assert_close(net.smear(x[:, :1]), x[:, :1])
    torch.testing.assert_close(net.blocks[0].mlp.act(x), x.clamp(min=0) ** 2)
    capped = net(torch.arange(5)[None])
    net.logit_cap = None
    torch.testing.assert_close(capped, 0.5 * (2 * net(torch.arange(5)[None])).tanh())


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention_in_bf16_gives_the_values_and_gradients_of_float64(causal, kv_heads):
    torch.manual_seed(0)
    parts = [torch.randn(2, heads, 7, 8).bfloat16() for heads in (4, kv_heads, kv_heads)]
    ours, exact = ([p.to(kind).requires_grad_() for p in parts] for kind in (torch.bfloat16, float))
    found = attend(*ours, causal=causal)
    expected = functional.scaled_dot_product_attention(*exact, is_causal=causal, enable_gqa=True)
    for output, inputs in (found, ours), (expected, exact):
        output.square().sum().backward(inputs=inputs)
    for one, other in (
        (found, expected),
        *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True)),
    ):
        assert (one - other).norm() < 0.02 * other.norm()


def test_value_residuals_and_exclusive_attention_follow_their_formulas():
    options = {"vocab_size": 9, "context": 5, "width": 8, "depth": 2, "heads": 2, "kv_heads": 1}
    net = orthores.create_model(
        "gpt_nano", **options, value_residual=True, exclusive_attention=True
    ).double()
    disturb(net)
    first, second = (block.attn for block in net.blocks)
    read, written = {}, {}
    for attention in first, second:
        attention.register_forward_pre_hook(lambda own, args: read.update({own: args[0][0]}))
    second.proj.register_forward_pre_hook(lambda _, args: written.update(y=args[0][0]))
    net(torch.arange(5)[None])

    queries, keys, values = second.qkv(read[second]).split([8, 4, 4], -1)
    share = second.first_share
    values = (1 - share) * values + share * first.qkv(read[first])[:, -4:]
    for head, query in enumerate(queries[-1].chunk(2)):  # of the last token, which sees all
        y, own = (keys @ query / 2).softmax(0) @ values, values[-1] / values[-1].norm()
        expected = y - second.exclusion[head].tanh() * (y @ own) * own
        torch.testing.assert_close(written["y"][-1].chunk(2)[head], expected)
