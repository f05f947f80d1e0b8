"""The original Transformer's norm after the sum, and DeepNorm: Wang et al., arXiv 2203.00555."""

from dataclasses import dataclass

from torch import Tensor, nn

from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.update import Layer, Update, build_inner


@dataclass(frozen=True)
class PostNorm(Policy):
    """N(x + F(x)), with the block's own norm. The model's final norm is skipped.

    A new model's branches start from Xavier's weights, as both papers assume. GPT-2's are far
    smaller than a normed stream.

    Args:
        deep: DeepNorm. With L blocks it multiplies x by (2L)^(1/4), and divides the initial value,
            output and MLP weights by (8L)^(1/4).
        inner: The rule that adds the branch, before the norm.
    """

    deep: bool = False
    inner: Policy = Linear()

    def build(self, site: SiteInfo) -> nn.Module:
        return _PostNormUpdate(site, self)


class _PostNormUpdate(Update):
    skips_final_norm = starts_from_xavier = True

    def __init__(self, site: SiteInfo, policy: PostNorm) -> None:
        super().__init__()
        self.inner = build_inner(policy.inner, site)
        self.factor = (2 * site.depth) ** 0.25 if policy.deep else 1.0
        self.initial_gain = (8 * site.depth) ** -0.25 if policy.deep else 1.0

    def forward(self, x: Tensor, norm: Layer, branch: Layer) -> Tensor:
        return norm(self.inner(x if self.factor == 1 else self.factor * x, branch(x)))
