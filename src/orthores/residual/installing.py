"""Putting a policy's updates into a model's sites, and refusing those that cannot work there."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from orthores.errors import InputError
from orthores.residual.guard import guard_of
from orthores.residual.policy import Policy, SiteInfo, children, timed_parts, walk
from orthores.residual.rules.per_layer import PerLayer
from orthores.residual.rules.scheduled import Switch
from orthores.residual.site import ResidualSite, find_sites
from orthores.residual.update import (
    ONE_STREAM,
    Update,
    check_combination,
    fullest_form,
    shown_to_hooks,
    skipped_parameters,
    start_weights,
    wiring_for,
)


def apply_policy(model: nn.Module, policy: Policy, *, new_weights: bool = False) -> None:
    """Give every site a new update built by `policy`. On an error, no site is changed.

    A norm that the rule skips is frozen until another policy is applied.

    Args:
        model: Any module that holds residual sites.
        policy: The residual rule.
        new_weights: The model has just been initialised, so the rule may rescale its weights, as
            DeepNorm does. A model's constructor passes True.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy object such as Orthogonal(), not {policy!r}")
    sites = find_sites(model)
    depths = {s.info.tower: s.info.block + 1 for s in sorted(sites, key=lambda s: s.info.block)}
    infos = [
        replace(site.info, depth=depths[site.info.tower], index=index, count=len(sites))
        for index, site in enumerate(sites)
    ]
    policy.check(infos)
    # A rule with random initial parameters must not shift the random numbers of the rest.
    with torch.random.fork_rng(devices=[]):
        updates = [fullest_form(policy.build(info), model, info) for info in infos]
    if wrong := [update for update in updates if not isinstance(update, nn.Module)]:
        raise InputError(f"a policy's build must return an nn.Module, not {wrong[0]!r}")
    if any(info.causal for info in infos):
        _refuse_global_scope(policy, updates)
    carriers = [update if isinstance(update, Update) else ONE_STREAM for update in updates]
    check_combination(infos, updates, carriers)
    wiring = wiring_for(model, policy, sites, carriers)
    # Training refuses it. Here it only warns, because stored weights may have such a policy.
    if fault := idle_switch(policy, infos):
        warnings.warn(fault, stacklevel=2)

    device = next(model.parameters(), torch.empty(0)).device
    for site, info, update, carrier in zip(sites, infos, updates, carriers, strict=True):
        site.info, site.policy, site.progress = info, policy, None
        _install(site, update.to(device), runs_branch=carrier is update)
    if wiring is not None:
        for site, skipped in zip(sites, skipped_parameters(wiring, carriers), strict=True):
            _freeze(site, skipped)
        if new_weights:
            with torch.random.fork_rng(devices=[]):
                start_weights(wiring, carriers)


def _install(site: ResidualSite, update: nn.Module, *, runs_branch: bool) -> None:
    if runs_branch:
        site.forward = shown_to_hooks  # type: ignore[method-assign, assignment]
    elif site.runs_branch:
        del site.forward
    site.update, site.runs_branch = update.train(site.training), runs_branch
    _freeze(site, [])
    if timed_parts(update) or list(update.parameters()):
        guard_of(site)


def _freeze(site: ResidualSite, skipped: list[nn.Parameter]) -> None:
    """In place of those frozen before. DDP stops at a trainable parameter without a gradient."""
    for parameter in vars(site).get("_frozen", ()):
        parameter.requires_grad_(True)
    vars(site)["_frozen"] = [parameter.requires_grad_(False) for parameter in skipped]


def _refuse_global_scope(policy: Policy, updates: list[nn.Module]) -> None:
    # The updates too, because a user's policy may build a global rule that it does not hold.
    parts = [*walk(policy), *nn.ModuleList(updates).modules()]
    if any(getattr(part, "scope", None) == "global" for part in parts):
        raise InputError(
            "the global scope sums over all tokens, so in a causal model it would leak future "
            "tokens into earlier ones; use scope='feature'"
        )


def refuse_idle_switch(model: nn.Module, steps_per_epoch: int | None = None) -> None:
    """It would mislabel the run, and with `restart` would still restart the schedule."""
    sites = [module for module in model.modules() if isinstance(module, ResidualSite)]
    for policy in {id(site.policy): site.policy for site in sites}.values():
        infos = [site.info for site in sites if site.policy is policy]
        if fault := idle_switch(policy, infos, steps_per_epoch):
            raise InputError(f"model.policy: {fault}")


def idle_switch(
    policy: Policy, sites: Sequence[SiteInfo] | None, steps_per_epoch: int | None = None
) -> str | None:
    """Why a Switch can never take effect, if one cannot.

    An epoch is compared with a step only if `steps_per_epoch` is known. Without `sites`, only the
    moments are compared.
    """
    return next(_faults(policy, sites, steps_per_epoch, [], []), None)


def _faults(
    policy: Policy,
    sites: Sequence[SiteInfo] | None,
    steps_per_epoch: int | None,
    since: list[Switch],
    until: list[Switch],
) -> Iterator[str]:
    """`policy` applies at `sites`, after each Switch in `since` and before each in `until`."""
    if isinstance(policy, Switch):
        subject = f"the Switch at {policy.moment} can never take effect, because it applies"
        if sites is not None and not sites:
            yield f"{subject} at no site"
        for outer in since:
            if not _may_precede(outer, policy, steps_per_epoch):
                yield f"{subject} only from {outer.moment}"
        for outer in until:
            if not _may_precede(policy, outer, steps_per_epoch):
                yield f"{subject} only before {outer.moment}"
        yield from _faults(policy.before, sites, steps_per_epoch, since, [*until, policy])
        yield from _faults(policy.after, sites, steps_per_epoch, [*since, policy], until)
        return
    for child in children(policy):
        own = sites
        if sites is not None and isinstance(policy, PerLayer):
            own = [site for site in sites if policy.at(site) is child]
        yield from _faults(child, own, steps_per_epoch, since, until)


def _may_precede(first: Switch, second: Switch, steps_per_epoch: int | None) -> bool:
    if steps_per_epoch is None and (first.step is None) != (second.step is None):
        return True
    return first.first_step(steps_per_epoch or 1) < second.first_step(steps_per_epoch or 1)
