"""LayerNorm Scaling: Sun et al., The Curse of Depth in Large Language Models, arXiv 2502.05795."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.update import Layer, Update, build_inner


@dataclass(frozen=True)
class NormScale(Policy):
    """x + F(N(x) / sqrt(block + 1)): deeper branches read a smaller input.

    Args:
        inner: The rule that adds the branch.
    """

    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        return _NormScaleUpdate(site, build_inner(self.inner, site))


class _NormScaleUpdate(Update):
    blocks_so_far: Tensor

    def __init__(self, site: SiteInfo, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner
        # A Python number that differs by block would make each block compile anew.
        self.register_buffer("blocks_so_far", torch.tensor(site.block + 1), persistent=False)

    def forward(self, x: Tensor, norm: Layer, branch: Layer) -> Tensor:
        factor = self.blocks_so_far.to(x.dtype).rsqrt()
        return self.inner(x, branch(factor * norm(x)))
