"""A decoder-only transformer: GPT-2's by default, and Llama's by options."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from orthores.errors import InputError, require_choice, require_positive, require_rate
from orthores.models.gpt_layers import (
    ACTIVATIONS,
    Attention,
    AttentionOptions,
    Mlp,
    Smear,
    rotation_for,
)
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.site import ResidualSite
from orthores.residual.update import Branch, State, Wiring

SIZES = {
    "gpt_nano": {"width": 128, "depth": 4, "heads": 4},
    "gpt_mini": {"width": 384, "depth": 6, "heads": 6},
    "gpt_small": {"width": 512, "depth": 8, "heads": 8},
    "gpt_124m": {"width": 768, "depth": 12, "heads": 12},
    "gpt_350m": {"width": 1024, "depth": 24, "heads": 16},
    "gpt_1b": {"width": 2048, "depth": 20, "heads": 16},
    "gpt_3b": {"width": 3072, "depth": 26, "heads": 24},
    "gpt_7b": {"width": 4096, "depth": 32, "heads": 32},
}


class _Block(nn.Module):
    def __init__(
        self, index: int, width: int, norm: Callable[[], nn.Module], attn: Attention, mlp: Mlp
    ) -> None:
        super().__init__()
        info = partial(SiteInfo, block=index, width=width, read_only_output=True, causal=True)
        self.norm1, self.attn = norm(), attn
        self.attn_residual = ResidualSite(info(name=f"blocks.{index}.attn", kind="attn"))
        self.norm2, self.mlp = norm(), mlp
        self.mlp_residual = ResidualSite(info(name=f"blocks.{index}.mlp", kind="mlp"))

    def forward(self, state: State, *shared: Any) -> State:
        """`shared` is what every block's attention gets: the rotation and the first values."""
        state = self.attn_residual.run(state, self.norm1, lambda h: self.attn(h, *shared))
        return self.mlp_residual.run(state, self.norm2, self.mlp)

    def branches(self) -> list[Branch]:
        *queries_and_keys, values = self.attn.qkv.weight.split(self.attn.widths)
        value_weights = [values, self.attn.proj.weight]
        return [
            Branch(self.attn_residual, self.norm1, value_weights, queries_and_keys),
            Branch(self.mlp_residual, self.norm2, [self.mlp.fc1.weight, self.mlp.fc2.weight]),
        ]


class GPT(nn.Module):
    """Maps token ids `[batch, tokens]` to the logits of each next token.

    Args:
        vocab_size: The number of token ids.
        context: The most tokens that it reads at once.
        width: The size of a token.
        depth: The number of blocks.
        heads: The number of attention heads.
        policy: The residual rule.
        positions: An embedding for each position, or a rotation of the queries and keys.
        norm: LayerNorm or RMSNorm.
        mlp: The activation: exact GELU, GPT-2's approximation of it, SwiGLU, or the squared
            ReLU of So et al. (arXiv 2109.08668).
        mlp_width: The MLP's hidden size. Null gives 4 x width, or about 8/3 x width for SwiGLU,
            which then has as many weights.
        bias: Biases in the linear layers and LayerNorms, as GPT-2 has and nanoGPT's recipes do not.
        tie_head: The head shares the embedding's weights.
        dropout: The rate on the embedding, the attention weights and each branch's output.
        rotary_base: The base of the rotary positions' wavelengths.
        kv_heads: Fewer heads for the keys and values, each shared by a group of queries (Ainslie
            et al., arXiv 2305.13245). Null gives as many as `heads`.
        qk_norm: An RMSNorm on each head's queries and keys (Dehghani et al., arXiv 2302.05442).
        value_residual: Mix each later block's values with those that the first block makes of the
            embedding, by a learned share that starts at a half (Zhou et al., arXiv 2410.17897).
        exclusive_attention: Remove from each head's output a learned share of its part along the
            token's own value (Zhai, arXiv 2603.09078). The share starts at 0.
        smear: Add this many earlier tokens' embeddings to each token's, with learned gains that
            start at 0. modded-nanogpt takes one.
        logit_cap: Squash the logits below this size with a tanh, as Gemma 2 does.
        init: The initial weights: GPT-2's by default. xavier replaces those of the blocks with
            Glorot and Bengio's. fan_in suits Muon: each matrix keeps the size of its input, but
            those that write into the stream, and the head, start small. It needs an untied head.
        checkpointing: Recompute each block during backward, to save memory.
    """

    def __init__(
        self,
        *,
        vocab_size: int,
        context: int,
        width: int,
        depth: int,
        heads: int,
        policy: Policy,
        positions: Literal["learned", "rotary"] = "learned",
        norm: Literal["layer", "rms"] = "layer",
        mlp: Literal["gelu", "gelu_tanh", "swiglu", "relu2"] = "gelu",
        mlp_width: int | None = None,
        bias: bool = False,
        tie_head: bool = True,
        dropout: float = 0.0,
        rotary_base: float = 10_000.0,
        kv_heads: int | None = None,
        qk_norm: bool = False,
        value_residual: bool = False,
        exclusive_attention: bool = False,
        smear: int = 0,
        logit_cap: float | None = None,
        init: Literal["default", "xavier", "fan_in"] = "default",
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        require_positive(vocab_size=vocab_size, context=context)
        require_positive(width=width, depth=depth, heads=heads)
        if mlp_width is None:
            mlp_width = 8 * math.ceil(width / 3) if mlp == "swiglu" else 4 * width
        kv_heads = heads if kv_heads is None else kv_heads
        require_positive(mlp_width=mlp_width, kv_heads=kv_heads)
        require_rate(dropout=dropout)
        require_choice("positions", positions, ["learned", "rotary"])
        require_choice("norm", norm, ["layer", "rms"])
        require_choice("mlp", mlp, list(ACTIVATIONS))
        require_choice("init", init, ["default", "xavier", "fan_in"])
        if smear < 0:
            raise InputError(f"smear must be 0 or more, not {smear}", key="smear")
        if logit_cap is not None and not logit_cap > 0:
            raise InputError(f"logit_cap must be above 0, not {logit_cap}", key="logit_cap")
        if init == "fan_in" and tie_head:
            raise InputError("init fan_in needs tie_head false", key="init")
        if width % heads:
            raise InputError(f"heads {heads} does not divide width {width}", key="heads")
        if heads % kv_heads:
            raise InputError(f"kv_heads {kv_heads} does not divide heads {heads}", key="kv_heads")
        if positions == "rotary" and width // heads % 2:
            message = f"heads {heads} gives each {width // heads} features; rotary needs pairs"
            raise InputError(message, key="heads")
        if not rotary_base > 1:
            raise InputError(f"rotary_base must be above 1, not {rotary_base}", key="rotary_base")
        self.context, self.checkpointing, self.logit_cap = context, checkpointing, logit_cap
        self.head_width, self.rotary_base = width // heads, rotary_base
        self.value_residual = value_residual

        def make_norm() -> nn.Module:
            return nn.RMSNorm(width, 1e-5) if norm == "rms" else nn.LayerNorm(width, bias=bias)

        self.token_embed = nn.Embedding(vocab_size, width)
        self.smear = Smear(smear, width)
        self.pos_embed = nn.Embedding(context, width) if positions == "learned" else None
        self.drop = nn.Dropout(dropout)
        self.blocks: Any = nn.ModuleList()
        options = AttentionOptions(
            heads=heads,
            kv_heads=kv_heads,
            qk_norm=qk_norm,
            bias=bias,
            dropout=dropout,
            exclusive=exclusive_attention,
        )
        for index in range(depth):
            attention = Attention(width, options, mixes_values=value_residual and index > 0)
            feed_forward = Mlp(width, mlp_width, mlp, bias, dropout)
            self.blocks.append(_Block(index, width, make_norm, attention, feed_forward))
        self.norm = make_norm()
        self.head = nn.Linear(width, vocab_size, bias=False)
        if tie_head:
            self.head.weight = self.token_embed.weight
        self._start_as_gpt2()
        if init == "xavier":
            self._start_as_xavier()
        elif init == "fan_in":
            self._start_by_fan_in()
        apply_policy(self, policy, new_weights=True)

    def _start_as_gpt2(self) -> None:
        """The layers that write into the stream start smaller, the more there are."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                writers = 2 * len(self.blocks) if name.endswith(("proj", "fc2")) else 1
                nn.init.normal_(module.weight, std=0.02 / math.sqrt(writers))
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    def _start_as_xavier(self) -> None:
        for branch in self.residual_wiring().branches:
            for weight in *branch.query_weights, *branch.value_weights:
                nn.init.xavier_normal_(weight)

    def _start_by_fan_in(self) -> None:
        """The writers are not zero, as they are in the speedruns, since a rule may norm or gate."""
        for name, module in self.named_modules():
            if isinstance(module, nn.Embedding):
                nn.init.normal_(module.weight)
            elif isinstance(module, nn.Linear):
                gain = 0.3 if name.endswith(("proj", "fc2", "head")) else 1.0
                nn.init.normal_(module.weight, std=gain / math.sqrt(module.in_features))

    def forward(self, ids: Tensor) -> Tensor:
        if ids.ndim != 2 or ids.shape[1] > self.context:
            raise InputError(
                f"this GPT takes ids [batch, at most {self.context} tokens], not {list(ids.shape)}"
            )
        x, rotation = self.smear(self.token_embed(ids)), None
        if self.pos_embed is None:
            rotation = rotation_for(x, self.head_width, self.rotary_base)
        else:
            x = x + self.pos_embed(torch.arange(ids.shape[1], device=ids.device))
        x, first = self.drop(x), self.blocks[0]
        values = first.attn(first.norm1(x), values_only=True) if self.value_residual else None
        state = first.attn_residual.enter(x)
        for block in self.blocks:
            if self.checkpointing and torch.is_grad_enabled():
                state = checkpoint(block, state, rotation, values, use_reentrant=False)
            else:
                state = block(state, rotation, values)
        logits = self.head(self.blocks[-1].mlp_residual.leave(state, self.norm))
        if self.logit_cap is None:
            return logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return self.logit_cap * (logits / self.logit_cap).tanh()

    def residual_wiring(self) -> Wiring:
        return Wiring([branch for block in self.blocks for branch in block.branches()], self.norm)
