"""Sites: the modules through which a model's blocks reach a policy."""

from collections import Counter

import torch
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.policy import Policy, Progress, SiteInfo, arguments_of, timed_parts
from orthores.residual.projection import check_shapes
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.per_layer import PerLayer
from orthores.residual.rules.scheduled import Switch
from orthores.residual.update import ONE_STREAM, Layer, State, Update, run_update


class ResidualSite(nn.Module):
    """A residual connection. It is linear until `apply_policy` is called.

    `x = site(x, f)` takes every rule of `x` and `f`. `state = site.run(state, norm, branch)` takes
    the others too, in a model that has a `Wiring`. Either way, a forward hook on the site sees the
    arguments `(x, f)` and the next stream.
    """

    def __init__(self, info: SiteInfo) -> None:
        super().__init__()
        self.info = info
        self.policy: Policy = Linear()
        self.update = self.policy.build(info)
        self.runs_branch = False  # whether `update` is an `Update`
        self.progress: Progress | None = None
        self.turn = 0  # its place in a pass, which `retrofit` finds

    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        check_shapes(x, f)
        # A rule may compute in float32, as `split_branch` does, whatever the stream's dtype.
        y, dtype = self.update(x, f), torch.promote_types(x.dtype, f.dtype)
        return y if y.dtype == dtype else y.to(dtype)

    def run(self, state: State, norm: Layer, branch: Layer) -> State:
        """The next state: `x + branch(norm(x))` under the linear rule.

        `branch` is all that follows the norm, dropout included.
        """
        if self.runs_branch:
            return run_update(self, self.carrier, state, norm, branch)
        return self(state, branch(norm(state)))  # type: ignore[arg-type]

    def enter(self, x: Tensor) -> State:
        """The state that the blocks start from. Call it on the model's first site."""
        return self.carrier.enter(x)

    def leave(self, state: State, norm: Layer, pool: Layer = lambda x: x) -> Tensor:
        """What the head reads: `norm(pool(x))` under the linear rule. Call it on the last site."""
        x = pool(self.carrier.leave(state))
        return x if self.carrier.skips_final_norm else norm(x)

    @property
    def carrier(self) -> Update:
        """What knows the state that passes through this site."""
        return self.update if self.runs_branch else ONE_STREAM  # type: ignore[return-value]

    def extra_repr(self) -> str:
        return self.info.name


def has_sites(model: nn.Module) -> bool:
    return any(isinstance(module, ResidualSite) for module in model.modules())


def find_sites(model: nn.Module) -> list[ResidualSite]:
    """The model's sites. It is an error to have none.

    Those of one call of `retrofit` come in the order in which they run, and others in that of
    `model.modules()`.
    """
    sites = [module for module in model.modules() if isinstance(module, ResidualSite)]
    if not sites:
        raise InputError(
            f"{type(model).__name__} has no residual sites; orthores.retrofit adds them to a "
            "stock model"
        )
    names = Counter(site.info.name for site in sites)
    if len(names) < len(sites):
        raise InputError(f"more than one site is named {names.most_common(1)[0][0]!r}")
    if len({site.turn for site in sites}) == len(sites):
        sites.sort(key=lambda site: site.turn)
    return sites


def advance(
    model: nn.Module,
    *,
    step: int,
    epoch: int = 0,
    seed: int = 0,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> None:
    """Tell step-dependent rules which optimizer step comes next. `Progress` has the details."""
    progress = Progress(
        step=step, epoch=epoch, seed=seed, total_steps=total_steps, steps_per_epoch=steps_per_epoch
    )
    for site in find_sites(model):
        site.progress = progress
        for part in timed_parts(site.update):
            part.advance(progress)


def advance_to_the_end(model: nn.Module) -> None:
    """Put step-dependent rules beyond every switch and fade."""
    far = 10**9
    advance(model, step=far, epoch=far, total_steps=far + 1, steps_per_epoch=1)


def site_rules(model: nn.Module) -> dict[str, str]:
    """The rule that each site resolved to, as text."""
    return {site.info.name: _rule_text(site.policy, site.info) for site in find_sites(model)}


def _rule_text(policy: Policy, site: SiteInfo) -> str:
    if isinstance(policy, PerLayer):
        return _rule_text(policy.at(site), site)
    given = arguments_of(policy)
    if isinstance(policy, Switch):
        del given["step" if policy.step is None else "epoch"]
    arguments = ", ".join(
        f"{name}={_rule_text(value, site) if isinstance(value, Policy) else repr(value)}"
        for name, value in given.items()
    )
    return f"{type(policy).__name__}({arguments})"


def policy_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters that belong to residual rules, by their names in `model`."""
    return {
        name: parameter
        for prefix, module in model.named_modules()
        if isinstance(module, ResidualSite)
        for name, parameter in module.named_parameters(prefix)
    }


def undecayed_parameters(model: nn.Module) -> set[nn.Parameter]:
    """The rules' parameters that no module lists in its `decayed`."""
    spared = set(policy_parameters(model).values())
    for site in (module for module in model.modules() if isinstance(module, ResidualSite)):
        for module in site.update.modules():
            own, names = dict(module.named_parameters()), getattr(module, "decayed", ())
            if isinstance(names, str) or not own.keys() >= set(names):
                raise InputError(
                    f"{type(module).__name__}.decayed must be a tuple of its parameters' names "
                    f"({', '.join(own) or 'it has none'}), not {names!r}"
                )
            spared -= {own[name] for name in names}
    return spared
