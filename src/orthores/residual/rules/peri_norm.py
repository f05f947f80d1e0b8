"""Peri-LN: Kim et al., arXiv 2502.02732, with the RMS norm that Gemma 2 puts there."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.shared import rms_normed
from orthores.residual.update import Layer, Update


@dataclass(frozen=True)
class PeriNorm(Policy):
    """x + RMSNorm(f), on an embedding that is normed too. Each norm has a gain that starts at 1.

    A GPT's embedding starts near 0.03, so without its norm the first update would drown it.

    Args:
        inner: The rule that adds the normed branch.
    """

    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        update = BranchNorm(self.inner).build(site)
        return _FirstSum(site, update) if site.index == 0 else update


@dataclass(frozen=True)
class BranchNorm(Policy):
    """x + RMSNorm(f) alone, which is PeriNorm at every site but the first."""

    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        return _NormedSum(site, self.inner.build(site))


class _NormedSum(nn.Module):
    def __init__(self, site: SiteInfo, inner: nn.Module) -> None:
        super().__init__()
        self.dim, self.inner = site.feature_dim, inner
        self.gain = nn.Parameter(torch.ones(site.width))

    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        normed = rms_normed(f, self.gain, self.dim)
        return self.inner(x, normed.to(torch.promote_types(x.dtype, f.dtype)))


class _FirstSum(nn.Module):
    """Norms the embedding after the first branch has read it, which is all that a site can do."""

    def __init__(self, site: SiteInfo, update: nn.Module) -> None:
        super().__init__()
        self.dim, self.update = site.feature_dim, update
        self.embedding_gain = nn.Parameter(torch.ones(site.width))

    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        return self.update(rms_normed(x, self.embedding_gain, self.dim).to(x.dtype), f)

    def with_wiring(self) -> Update:
        return _FirstUpdate(self.update, self.embedding_gain)


class _FirstUpdate(Update):
    """Norms the embedding before the first branch reads it, as the paper does."""

    def __init__(self, update: nn.Module, embedding_gain: nn.Parameter) -> None:
        super().__init__()
        self.update, self.embedding_gain = update, embedding_gain

    @property
    def carries(self) -> None:
        return None

    def enter(self, x: Tensor) -> Tensor:
        return rms_normed(x, self.embedding_gain, -1).to(x.dtype)

    def forward(self, x: Tensor, norm: Layer, branch: Layer) -> Tensor:
        return self.update(x, branch(norm(x)))
