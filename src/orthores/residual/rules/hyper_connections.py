"""Hyper-Connections: Zhu et al., arXiv 2409.19606. mHC: Xie et al., arXiv 2512.24880."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from orthores.compat import in_functorch_transform
from orthores.errors import InputError, require_choice
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.mhc_lite import PermutationsUpdate
from orthores.residual.rules.mixing import DYNAMIC_SCALE, MixingUpdate
from orthores.residual.rules.shared import (
    ParallelStreams,
    check_streams,
    inverse_rms,
    widened,
    without_autocast,
)
from orthores.residual.update import Layer

_SINKHORN_ROUNDS = 20


@dataclass(frozen=True)
class HyperConnections(Policy):
    """Several streams X, and X' = R^T X + b F(N(a^T X)) with learned a, R and b.

    It starts as the inner rule, except in mHC-lite. The head reads the streams' mean.

    Args:
        streams: The number of streams.
        mixing: `free` leaves a, R and b unconstrained. `sinkhorn` is mHC: R is doubly stochastic,
            and a and b are positive. `identity` is mHC without R, so streams are never mixed.
            `permutations` is mHC-lite, whose R is a convex mix of the permutation matrices.
        dynamic: The weights depend on each token's streams.
        inner: The rule that adds b_i f to each mixed stream.
    """

    streams: int = 4
    mixing: Literal["free", "sinkhorn", "identity", "permutations"] = "free"
    dynamic: bool = True
    inner: Policy = Linear()

    def __post_init__(self) -> None:
        require_choice("mixing", self.mixing, [*_UPDATES, "permutations"])
        if self.mixing == "permutations" and self.streams not in range(2, 7):
            raise InputError(f"streams must be from 2 to 6 to be permuted, not {self.streams!r}")
        check_streams(self.streams, least=1 if self.mixing == "free" else 2)

    def build(self, site: SiteInfo) -> nn.Module:
        if self.mixing == "permutations":
            return PermutationsUpdate(site, self.streams, self.dynamic, self.inner)
        return _UPDATES[self.mixing](site, self)


class _HyperUpdate(MixingUpdate):
    """A table has a row for each stream i, which holds a_i, then R_i1 to R_in, then b_i."""

    def __init__(self, site: SiteInfo, policy: HyperConnections, start: list[Tensor]) -> None:
        super().__init__(site, policy.streams, policy.inner)
        self.dynamic = policy.dynamic
        self.static = nn.Parameter(torch.column_stack(start))


class _FreeUpdate(_HyperUpdate):
    def __init__(self, site: SiteInfo, policy: HyperConnections) -> None:
        n = policy.streams
        super().__init__(site, policy, [torch.eye(n)[site.index % n], torch.eye(n), torch.ones(n)])
        if self.dynamic:
            self.decayed = ("projection",)
            self.projection = nn.Parameter(torch.zeros(site.width, n + 2))
            self.scales = nn.Parameter(torch.full((2,), DYNAMIC_SCALE))  # of a and R, and of b

    def weights(self, state: Tensor) -> tuple[Tensor, Tensor]:
        table = self.static.to(state.dtype)
        if self.dynamic:
            normed = functional.layer_norm(state, state.shape[-1:])
            scales = torch.cat([self.scales[:1].expand(self.streams + 1), self.scales[1:]])
            table = table + scales * (normed @ self.projection.to(state.dtype)).tanh()
        return table[..., :-1], table[..., -1]


class _SinkhornUpdate(_HyperUpdate):
    def __init__(self, site: SiteInfo, policy: HyperConnections) -> None:
        n = policy.streams  # a sharper R could not learn
        super().__init__(site, policy, [_read_logits(site, n), 4 * torch.eye(n), torch.zeros(n)])
        if self.dynamic:
            self.decayed = ("projection",)
            self.projection = nn.Parameter(torch.zeros(n * site.width, n * (n + 2)))
            self.scales = nn.Parameter(torch.full((3,), DYNAMIC_SCALE))  # of a, R and b

    def weights(self, state: Tensor) -> tuple[Tensor, Tensor]:
        n, table = self.streams, self.static.to(state.dtype)
        if self.dynamic:
            flat = state.flatten(-2)
            logits = flat @ self.projection.to(state.dtype) * inverse_rms(flat)
            scales = torch.cat([self.scales[:1], self.scales[1:2].expand(n), self.scales[2:]])
            table = table + scales * logits.unflatten(-1, (n, n + 2))
        read, mix, write = table.split([1, n, 1], -1)
        return torch.cat([read.sigmoid(), _sinkhorn(mix)], -1), 2 * write.squeeze(-1).sigmoid()


class _IdentityUpdate(ParallelStreams):
    """A table has a row for each stream i, which holds a_i and b_i."""

    def __init__(self, site: SiteInfo, policy: HyperConnections) -> None:
        n = policy.streams
        super().__init__(site, n, policy.inner)
        self.dynamic = policy.dynamic
        self.static = nn.Parameter(torch.column_stack([_read_logits(site, n), torch.zeros(n)]))
        if self.dynamic:
            self.decayed = ("projection",)
            self.projection = nn.Parameter(torch.zeros(n * site.width, n * 2))
            self.scales = nn.Parameter(torch.full((2,), DYNAMIC_SCALE))  # of a and b

    def readings(self, state: Tensor) -> dict[str, Tensor]:
        with without_autocast(state):
            flat = widened(state).flatten(-2)
            table = self.static.to(flat.dtype).expand(*state.shape[:-1], -1)
            if self.dynamic:
                logits = flat @ self.projection.to(flat.dtype) * inverse_rms(flat)
                table = table + self.scales * logits.unflatten(-1, (self.streams, 2))
        read, write = table.sigmoid().unbind(-1)
        return {"read": read, "write": 2 * write}

    def forward(self, state: Tensor, norm: Layer, branch: Layer) -> Tensor:
        weights = self.readings(state)
        read = (weights["read"].unsqueeze(-1) * state).sum(-2).to(state.dtype)
        return self.write(state, weights["write"], branch(norm(read)))


_UPDATES = {"free": _FreeUpdate, "sinkhorn": _SinkhornUpdate, "identity": _IdentityUpdate}


def _read_logits(site: SiteInfo, n: int) -> Tensor:
    """mHC's paper gives no start. This one is the linear rule, as a sums to 1.

    With an even a the streams would get equal gradients and never part.
    """
    return ((torch.eye(n)[site.index % n] + 1 / n) / 2).logit()


def _sinkhorn(logits: Tensor) -> Tensor:
    """exp(logits), with its rows and then its columns scaled to sum to 1, round after round."""
    # With the tokens last, each small sum is vectorised over them.
    logits = logits.movedim((-2, -1), (0, 1)).contiguous()
    # torch.func needs plain operations, which it can differentiate in both modes.
    is_plain = in_functorch_transform() or not logits.requires_grad
    matrix = _scalings(logits)[-1] if is_plain else _RecomputedSinkhorn.apply(logits)
    return matrix.movedim((0, 1), (-2, -1))


def _scalings(logits: Tensor) -> list[Tensor]:
    """The matrix after each scaling, which is along axis 1 and axis 0 in turn."""
    # The first round is taken in logarithms, after which no sum can be 0.
    rows = logits.log_softmax(1)
    matrices = [rows.exp(), rows.softmax(0)]
    for axis in [1, 0] * (_SINKHORN_ROUNDS - 1):
        matrices.append(matrices[-1] / matrices[-1].sum(axis, keepdim=True))
    return matrices


class _RecomputedSinkhorn(torch.autograd.Function):
    """Keeps the logits alone. In a narrow model, the 40 scalings would outweigh the streams."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.save_for_backward(logits)
        return _scalings(logits)[-1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        matrices = _scalings(*ctx.saved_tensors)
        gradient = gradient * matrices[-1]  # in logarithms, each scaling is a log-softmax
        for axis, matrix in zip([0, 1] * _SINKHORN_ROUNDS, reversed(matrices), strict=True):
            gradient = gradient.addcmul(matrix, gradient.sum(axis, keepdim=True), value=-1)
        return gradient
