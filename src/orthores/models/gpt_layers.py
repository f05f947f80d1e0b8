"""The GPT's branches, and what it does to positions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from orthores.models.attention import attend

Rotation = tuple[Tensor, Tensor]  # a cosine and a sine for each position and feature


def rotation_for(x: Tensor, head_width: int, base: float) -> Rotation:
    """Rotary positions (Su et al., arXiv 2104.09864) for the tokens of `x`."""
    count = partial(torch.arange, device=x.device, dtype=torch.promote_types(x.dtype, torch.float))
    angles = count(x.shape[1])[:, None] * base ** (-count(0, head_width, 2) / head_width)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Feature i is paired with the one that lies half a head further."""
    cos, sin = (table.type_as(x) for table in rotation)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


@dataclass(frozen=True, kw_only=True)
class AttentionOptions:
    heads: int
    kv_heads: int
    qk_norm: bool
    bias: bool
    dropout: float
    exclusive: bool


class Attention(nn.Module):
    def __init__(self, width: int, options: AttentionOptions, *, mixes_values: bool) -> None:
        super().__init__()
        self.head_width = head_width = width // options.heads
        self.widths = [width, options.kv_heads * head_width, options.kv_heads * head_width]
        self.qkv = nn.Linear(width, sum(self.widths), options.bias)
        self.q_norm = nn.RMSNorm(head_width, 1e-5) if options.qk_norm else None
        self.k_norm = nn.RMSNorm(head_width, 1e-5) if options.qk_norm else None
        self.proj = nn.Linear(width, width, options.bias)
        self.drop = nn.Dropout(options.dropout)
        self.first_share = nn.Parameter(torch.tensor(0.5)) if mixes_values else None
        self.exclusion = nn.Parameter(torch.zeros(options.heads)) if options.exclusive else None

    def forward(
        self,
        x: Tensor,
        rotation: Rotation | None = None,
        first_values: Tensor | None = None,
        *,
        values_only: bool = False,
    ) -> Tensor:
        parts = self.qkv(x).split(self.widths, -1)
        q, k, v = (t.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for t in parts)
        if values_only:
            return v
        if self.first_share is not None and first_values is not None:
            v = v + self.first_share * (first_values - v)
        if self.q_norm is not None and self.k_norm is not None:  # in the stream's precision
            q, k = self.q_norm(q.type_as(x)), self.k_norm(k.type_as(x))
        if rotation is not None:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        y = attend(q, k, v, causal=True, dropout=self.drop.p if self.training else 0.0)
        if self.exclusion is not None:
            own = functional.normalize(v.type_as(x), dim=-1)
            own = own.repeat_interleave(y.shape[1] // v.shape[1], 1)
            y = y - self.exclusion.tanh()[:, None, None] * (y * own).sum(-1, keepdim=True) * own
        return self.drop(self.proj(y.transpose(1, 2).flatten(2)))


class _SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return functional.silu(gate) * value


class _SquaredReLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        positive = functional.relu(x)
        return positive * positive  # `square` would be widened to float32 under a GPU's autocast


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "swiglu": _SwiGLU,
    "relu2": _SquaredReLU,
}


class Smear(nn.Module):
    def __init__(self, tokens: int, width: int) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.zeros(width) for _ in range(tokens))

    def forward(self, x: Tensor) -> Tensor:
        smeared = x
        for back, gain in enumerate(self.gains, start=1):
            earlier = functional.pad(x, (0, 0, back, 0))[:, :-back]
            smeared = smeared.addcmul(gain, earlier)
        return smeared


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, kind: str, bias: bool, dropout: float) -> None:
        super().__init__()
        gated = kind == "swiglu"
        self.fc1 = nn.Linear(width, 2 * hidden if gated else hidden, bias)
        self.act = ACTIVATIONS[kind]()
        self.fc2 = nn.Linear(hidden, width, bias)
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.fc2(self.act(self.fc1(x))))
