"""SiameseNorm: Li et al., arXiv 2602.08064, in the form that its authors give for DeiT."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.shared import rms_normed
from orthores.residual.update import Layer, Update, build_inner

Pair = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class SiameseNorm(Policy):
    """A post-norm stream and a pre-norm stream. Each branch reads both, and is added to both.

    Args:
        inner: The rule that adds the branch to each stream.
    """

    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        return _SiameseUpdate(site, build_inner(self.inner, site))


class _SiameseUpdate(Update):
    blocks_so_far: Tensor

    def __init__(self, site: SiteInfo, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        # A Python number that differs by block would make each block compile anew.
        self.register_buffer("blocks_so_far", torch.tensor(site.block + 1), persistent=False)
        self.gains = nn.Parameter(torch.ones(2, site.width))  # a row for each stream's norm
        self.head_gains = nn.Parameter(torch.ones(2, site.width)) if site.is_last else None

    def enter(self, x: Tensor) -> Pair:
        return x, x.clone()

    def stream(self, state: Pair) -> Tensor:
        return state[1]

    def forward(self, state: Pair, norm: Layer, branch: Layer) -> Pair:
        post, normed_pre = _both_normed(state, self.gains)
        f = branch(norm(post + normed_pre))
        factor = (2 * self.blocks_so_far.to(post.dtype)).rsqrt()
        return self.inner(post, factor * f), self.inner(state[1], f)

    def leave(self, state: Pair) -> Tensor:
        assert self.head_gains is not None
        return torch.add(*_both_normed(state, self.head_gains))


def _both_normed(state: Pair, gains: Tensor) -> list[Tensor]:
    return [rms_normed(x, gain).to(x.dtype) for x, gain in zip(state, gains, strict=True)]
