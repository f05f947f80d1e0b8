"""Attention Residuals: the Kimi team, arXiv 2603.15031."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear, is_plain_sum
from orthores.residual.rules.shared import inverse_rms, widened, without_autocast
from orthores.residual.update import Layer, Update, build_inner

History = tuple[Tensor, ...]


@dataclass(frozen=True)
class AttentionResiduals(Policy):
    """A branch reads a softmax-weighted mix of the embedding and the earlier branches' outputs.

    Args:
        group_size: The outputs of this many sites in a row are summed into one source. 1 is the
            paper's full form, and more is its block form.
        inner: The source is what this rule would add to the mix that the branch read.
    """

    group_size: int = 1
    inner: Policy = Linear()

    def __post_init__(self) -> None:
        size = self.group_size
        if type(size) is not int or size < 1:
            raise InputError(f"group_size must be a whole number, 1 or more, not {size!r}")

    def build(self, site: SiteInfo) -> nn.Module:
        return _AttentionUpdate(site, self)


class _AttentionUpdate(Update):
    """The sources are the embedding and each group's sum, of which the last may be unfinished.

    The state is the factors that norm the sources, in one tensor, and then the sources. Every
    later site needs a source's factor, so it is computed once.
    """

    def __init__(self, site: SiteInfo, policy: AttentionResiduals) -> None:
        super().__init__()
        self.inner, self.group_size = build_inner(policy.inner, site), policy.group_size
        self.opens_group = site.index % policy.group_size == 0
        # The first site has one source, and so nothing to learn.
        self.query = nn.Parameter(torch.zeros(site.width)) if site.index else None
        self.head_query = nn.Parameter(torch.zeros(site.width)) if site.is_last else None

    @property
    def carries(self) -> str:
        return f"earlier outputs in groups of {self.group_size}"

    def enter(self, x: Tensor) -> History:
        return _norm_factor(x), x

    def stream(self, state: History) -> Tensor:
        _, embedding, *outputs = state
        return sum(outputs, embedding)

    def forward(self, state: History, norm: Layer, branch: Layer) -> History:
        x = _mix(state, self.query)
        f = branch(norm(x))
        new = f.to(x.dtype) if is_plain_sum(self.inner) else self.inner(x, f) - x
        factors, *sources = state
        if not self.opens_group:
            new = sources[-1] + new
            factors, sources = factors[:-1], sources[:-1]
        return torch.cat([factors, _norm_factor(new)]), *sources, new

    def leave(self, state: History) -> Tensor:
        return _mix(state, self.head_query)

    def readings(self, state: History) -> dict[str, Tensor]:
        return {"read": _weights(state, self.query).movedim(0, -1)}

    def head_readings(self, state: History) -> dict[str, Tensor]:
        return {"head": _weights(state, self.head_query).movedim(0, -1)}


def _norm_factor(source: Tensor) -> Tensor:
    """The shape is `[1, batch, tokens]`."""
    return inverse_rms(source).movedim(-1, 0)


def _weights(state: History, query: Tensor | None) -> Tensor:
    """The shape is `[sources, batch, tokens]`."""
    factors, *sources = state
    if query is None:
        return torch.ones_like(factors)
    with without_autocast(query):
        products = torch.stack([_dot(widened(source), query) for source in sources])
        return (products * factors).softmax(0)


def _dot(source: Tensor, query: Tensor) -> Tensor:
    # The compiler fuses a sum into the operations around it, but no matrix product.
    query = query.to(source.dtype)
    return (source * query).sum(-1) if torch.compiler.is_compiling() else source @ query


def _mix(state: History, query: Tensor | None) -> Tensor:
    _, *sources = state
    if query is None:
        return sources[0]
    # Source by source: a stack of them at each site would make memory grow with depth squared.
    first, *others = _weights(state, query).unsqueeze(-1).unbind()
    mix = first * sources[0]
    for weight, source in zip(others, sources[1:], strict=True):
        mix = torch.addcmul(mix, weight, source)
    return mix.to(sources[0].dtype)
