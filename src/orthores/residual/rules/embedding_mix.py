"""The embedding mixed back in before each block, as in Keller Jordan's modded-nanogpt."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.update import Layer, Update, build_inner

WithEmbedding = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class EmbeddingMix(Policy):
    """Before each block, x becomes a x + b x0, where x0 is the embedding.

    The learned (a, b) start at (1, 0), so it starts as the inner rule.

    Args:
        inner: The rule that adds the branch to the mixed stream.
    """

    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        return _EmbeddingMixUpdate(site, build_inner(self.inner, site))


class _EmbeddingMixUpdate(Update):
    def __init__(self, site: SiteInfo, inner: nn.Module) -> None:
        super().__init__()
        opens_block = site.index % (site.count // site.depth) == 0
        self.inner = inner
        self.shares = nn.Parameter(torch.tensor([1.0, 0.0])) if opens_block else None

    @property
    def carries(self) -> str:
        return "the stream and the embedding"

    def enter(self, x: Tensor) -> WithEmbedding:
        return x, x.clone()

    def stream(self, state: WithEmbedding) -> Tensor:
        return state[0]

    def forward(self, state: WithEmbedding, norm: Layer, branch: Layer) -> WithEmbedding:
        x, embedding = state
        if self.shares is not None:
            x = self.shares[0] * x + self.shares[1] * embedding
        return self.inner(x, branch(norm(x))), embedding
