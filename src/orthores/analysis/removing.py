"""Taking a branch, or a part of it, out of one site."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from orthores.residual.probe import naming_calls, stream_and_branch
from orthores.residual.projection import split_branch
from orthores.residual.site import ResidualSite, find_sites
from orthores.residual.update import Update

Values = dict[str, dict[str, float]]  # by site in forward order, and then by statistic
Removal = Callable[[Tensor, Tensor, int], Tensor]  # from x, f and the feature axis to what is left

REMOVALS: dict[str, Removal] = {
    "without_branch": lambda x, f, dim: torch.zeros_like(f),
    "without_parallel": lambda x, f, dim: split_branch(x, f, dim)[1].to(f.dtype),
    "without_perpendicular": lambda x, f, dim: split_branch(x, f, dim)[0].to(f.dtype),
}


@contextmanager
def removing(net: nn.Module, call: str, removal: Removal) -> Iterator[None]:
    """The rule gets what is left of `f`, and does with it what it always does."""

    def edit_output(site: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        x, f = stream_and_branch(args, kwargs)
        return ((x, removal(x, f, site.info.feature_dim)), {}) if name_of(site) == call else None

    def edit_branch(site: ResidualSite, update: Update, args: Any) -> Any:
        state, norm, branch = args

        def edited(h: Tensor) -> Tensor:
            return removal(update.stream(state), branch(h), site.info.feature_dim)

        return (state, norm, edited) if name_of(site) == call else None

    with ExitStack() as hooks:
        name_of = hooks.enter_context(naming_calls(net))
        for site in find_sites(net):
            hooks.enter_context(
                site.update.register_forward_pre_hook(partial(edit_branch, site))
                if site.runs_branch
                else site.register_forward_pre_hook(edit_output, with_kwargs=True)
            )
        yield
