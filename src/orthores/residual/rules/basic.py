"""The two rules that the paper compares."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.projection import Dims, check_eps, gated_update

Scope = Literal["feature", "global"]


@dataclass(frozen=True)
class Linear(Policy):
    """The standard residual update, x + f."""

    def build(self, site: SiteInfo) -> nn.Module:
        return _LinearUpdate()


class _LinearUpdate(nn.Module):
    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        return x + f


def is_plain_sum(update: nn.Module) -> bool:
    """Whether an inner update is x + f, which the rule around it may then compute faster."""
    return type(update) is _LinearUpdate


@dataclass(frozen=True)
class Orthogonal(Policy):
    """The orthogonal update, x + f_perp.

    Args:
        scope: `feature` projects each token or pixel; `global` projects each sample as a whole.
        eps: Added to the squared stream norm.
    """

    scope: Scope = "feature"
    eps: float = 1e-6

    def __post_init__(self) -> None:
        check_projection(self.scope, self.eps)

    def build(self, site: SiteInfo) -> nn.Module:
        return _OrthogonalUpdate(site, self.scope, self.eps)


class ProjectingUpdate(nn.Module):
    """The base of every update that projects `f` on `x`."""

    def __init__(self, site: SiteInfo, scope: Scope, eps: float) -> None:
        super().__init__()
        self.site, self.scope, self.eps = site, scope, eps
        self.batch_dim = site.batch_dim

    def dims(self, x: Tensor) -> Dims:
        if self.scope == "feature":
            return self.site.feature_dim
        return tuple(dim for dim in range(x.ndim) if dim != self.batch_dim)

    def project(self, x: Tensor, f: Tensor, gate: Tensor | None = None) -> Tensor:
        keep_output = self.site.read_only_output
        return gated_update(x, f, self.dims(x), self.eps, gate, keep_output=keep_output)

    def extra_repr(self) -> str:
        return f"scope={self.scope}, eps={self.eps}"


class _OrthogonalUpdate(ProjectingUpdate):
    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        return self.project(x, f)


def global_updates(model: nn.Module) -> list[ProjectingUpdate]:
    return [m for m in model.modules() if isinstance(m, ProjectingUpdate) and m.scope == "global"]


def check_projection(scope: str, eps: float) -> None:
    if scope not in ("feature", "global"):
        raise InputError(f"scope must be 'feature' or 'global', not {scope!r}")
    check_eps(eps)
