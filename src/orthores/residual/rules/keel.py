"""Keel: Chen and Wei, Post-LayerNorm Is Back, arXiv 2601.19895."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.shared import rms_normed


@dataclass(frozen=True)
class Keel(Policy):
    """RMSNorm(a x + f), where a is the number of sites.

    The first site is x + f, and the second RMSNorm(x + f).

    Args:
        inner: The rule that adds the branch, before the norm.
    """

    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        inner = self.inner.build(site)
        return _KeelUpdate(site, inner) if site.index else inner


class _KeelUpdate(nn.Module):
    def __init__(self, site: SiteInfo, inner: nn.Module) -> None:
        super().__init__()
        self.dim, self.inner = site.feature_dim, inner
        self.factor = site.count if site.index > 1 else 1
        self.gain = nn.Parameter(torch.ones(site.width))

    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        total = self.inner(self.factor * x, f)
        return rms_normed(total, self.gain, self.dim).to(total.dtype)
