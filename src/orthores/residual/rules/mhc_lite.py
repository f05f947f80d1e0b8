"""mHC-lite: Yang and Gao, arXiv 2601.05732. Its mixing is doubly stochastic without Sinkhorn."""

from itertools import permutations

import torch
from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.mixing import DYNAMIC_SCALE, MixingUpdate
from orthores.residual.rules.shared import inverse_rms


class PermutationsUpdate(MixingUpdate):
    """Its logits are those of a, then one for each permutation, then those of b."""

    orders: Tensor

    def __init__(self, site: SiteInfo, streams: int, dynamic: bool, inner: Policy) -> None:
        super().__init__(site, streams, inner)
        orders = torch.tensor([*permutations(range(streams))])
        self.register_buffer("orders", torch.eye(streams)[orders].flatten(1), persistent=False)
        # As in its authors' code, a and b favour one stream, and R is nearly the identity.
        favoured = 2 * torch.eye(streams)[site.index % streams] - 1
        unmixed = torch.tensor([0.0] + [-8.0] * (len(orders) - 1))
        self.static = nn.Parameter(torch.cat([favoured, unmixed, favoured]))
        self.sizes, self.dynamic = [streams, len(orders), streams], dynamic
        if dynamic:
            self.decayed = ("projection",)
            self.projection = nn.Parameter(torch.zeros(streams * site.width, len(self.static)))
            self.scales = nn.Parameter(torch.full((3,), DYNAMIC_SCALE))  # of a, R and b

    def weights(self, state: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.static.to(state.dtype)
        if self.dynamic:
            flat = state.flatten(-2)
            scales = torch.cat([self.scales[i].expand(size) for i, size in enumerate(self.sizes)])
            logits = logits + scales * (flat @ self.projection.to(state.dtype) * inverse_rms(flat))
        read, shares, write = logits.split(self.sizes, -1)
        mix = (shares.softmax(-1) @ self.orders.to(state.dtype)).unflatten(-1, (self.streams, -1))
        return torch.cat([read.sigmoid().unsqueeze(-1), mix], -1), 2 * write.sigmoid()
