"""Putting sites into a model, and taking them out again unless they prove right."""

from collections import defaultdict
from contextlib import ExitStack
from types import MethodType
from typing import Any, TypeVar

from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.guard import guard_of
from orthores.residual.installing import apply_policy
from orthores.residual.policy import Policy
from orthores.residual.probe import StreamRecorder, call_model, side_pass
from orthores.residual.rules.learned import starts_closed
from orthores.residual.site import ResidualSite, find_sites, has_sites
from orthores.retrofitting.guards import StockSite, close_fused_paths, watch_saving
from orthores.retrofitting.operations import Role
from orthores.retrofitting.planning import OwnerPlan, Plan, plan_sites, some
from orthores.retrofitting.pretrained import pretrained_source, warn_if_function_changes
from orthores.retrofitting.rewriting import class_with_sites
from orthores.retrofitting.tracing import Path, Trace, members
from orthores.retrofitting.values import (
    EXAMPLE_ATTRIBUTE,
    ORDER_ATTRIBUTE,
    map_tensors,
    outline,
    outputs_agree,
    tensors_in,
)

_Model = TypeVar("_Model", bound=nn.Module)


def retrofit(model: _Model, policy: Policy, example_input: Any) -> _Model:
    """Give a stock model residual sites that follow `policy`, in place, and return it.

    Parameters keep their names and values. If the residual connections are unclear, or the sites
    do not reproduce the model on the example, this raises and leaves the model as it was.
    A second call replaces the policy.

    Args:
        model: Any module whose Python source adds branches to a stream.
        policy: The residual rule.
        example_input: A tensor, a tuple of positional arguments or a mapping of keyword
            arguments, on the model's device. It must reach every block.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy object such as Orthogonal(), not {policy!r}")
    install_policy(model, policy, example_input)
    mark_stuck_sites(model, example_input)
    if source := pretrained_source(model):
        warn_if_function_changes(model, source)
    return model


def install_policy(model: nn.Module, policy: Policy, example: Any) -> None:
    """`retrofit` without a look at the weights, for those that were trained under `policy`."""
    with ExitStack() as undo:
        plan = add_sites(model, example, undo)
        apply_policy(model, policy)
        _check_devices(plan)
        undo.pop_all()
    if plan.owners:
        watch_saving(model)
    setattr(model, EXAMPLE_ATTRIBUTE, outline(example))


def mark_stuck_sites(model: nn.Module, example: Any) -> None:
    """Only training refuses them, because other weights may still be loaded."""
    closed = [site for site in find_sites(model) if starts_closed(site.update)]
    if closed:
        statistics = StreamRecorder().measure(model, map_tensors(Tensor.clone, example))
        for site in closed:
            guard_of(site).is_stuck = statistics[site.info.name]["f_norm"] == 0


def add_sites(model: nn.Module, example: Any, undo: ExitStack) -> Plan:
    """Install and prove the sites that the model lacks. Closing `undo` takes them out again."""
    try:
        return _add_sites(model, example, undo)
    except InputError as error:
        raise InputError(f"cannot retrofit {type(model).__name__}: {error}") from error


def _add_sites(model: nn.Module, example: Any, undo: ExitStack) -> Plan:
    try:
        stock = Trace(model, example)
    except Exception as error:  # a model can reject its input in any way
        raise InputError(f"it fails on the example input with {error!r}") from error
    plan = plan_sites(model, example, stock)
    if has_sites(model):
        # Between a model's own sites, a sum is that model's business.
        holders = {
            m for m in model.modules() if any(isinstance(c, ResidualSite) for c in m.children())
        }
        for lacking in plan.owners:
            if not any(holders.intersection(c.join.modules) for _, c in lacking.sites.values()):
                raise InputError(
                    f"it has sites already, but none in {type(lacking.owner).__name__}; retrofit "
                    "the whole model at once, so that its blocks are numbered in order"
                )
        return Plan([], plan.left)
    if not plan.owners:
        raise InputError("the example input passes through no residual block")
    outputs = list(tensors_in(stock.output))
    if not outputs or any(output.isnan().any() for output in outputs):
        raise InputError("its output cannot be checked, as it is NaN or holds no tensor")
    try:
        for owner in plan.owners:
            _install(owner, undo)
        close_fused_paths(model, undo)
        _prove_output(model, example, plan, stock.output)
        _prove_wiring(model, example, plan)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"with sites in its blocks it fails with {error!r}") from error
    setattr(model, ORDER_ATTRIBUTE, stock.parameters_read)
    undo.callback(delattr, model, ORDER_ATTRIBUTE)
    return plan


def _install(plan: OwnerPlan, undo: ExitStack) -> None:
    owner = plan.owner
    stock_class: Any = type(owner)
    undo.callback(setattr, owner, "__class__", stock_class)
    owner.__class__ = class_with_sites(stock_class, plan.edits)
    # Wrappers keep the bound stock method on the instance, as accelerate does for a device_map.
    for name, kept in list(vars(owner).items()):
        is_bound = isinstance(kept, MethodType) and kept.__self__ is owner
        if is_bound and kept.__func__ is getattr(stock_class, kept.__name__, None):
            undo.callback(setattr, owner, name, kept)
            setattr(owner, name, MethodType(getattr(type(owner), kept.__name__), owner))
    for attribute, (info, connection) in plan.sites.items():
        site = StockSite(info).train(owner.training)
        site.turn = connection.join.step
        owner.add_module(attribute, site)
        undo.callback(delattr, owner, attribute)


def _check_devices(plan: Plan) -> None:
    for owner in plan.owners:
        for attribute, (info, connection) in owner.sites.items():
            site, device = owner.owner.get_submodule(attribute), connection.join.device
            if any(tensor.is_meta for tensor in (*site.parameters(), *site.buffers())):
                raise InputError(
                    f"the rule at {info.name} has tensors of its own, but the model's first layer "
                    "is offloaded by a device_map; retrofit first, then call "
                    "accelerate.dispatch_model"
                )
            site.to(device)


class _CountedSum(nn.Module):
    """Counts without hooks, which would turn off a fused path that goes around the sites."""

    calls = 0

    def forward(self, x: Tensor, f: Tensor) -> Tensor:
        self.calls += 1
        return x + f


def _prove_output(model: nn.Module, example: Any, plan: Plan, expected: Any) -> None:
    counters = {site.info.name: _CountedSum() for site in find_sites(model)}
    for site in find_sites(model):
        site.update = counters[site.info.name]
    with side_pass(model):
        output = call_model(model, map_tensors(Tensor.clone, example))
    wrong = [
        f"{info.name} {counters[info.name].calls} times"
        for owner in plan.owners
        for info, _ in owner.sites.values()
        if counters[info.name].calls != owner.calls
    ]
    if wrong:
        raise InputError(
            f"each site must fire once when its block runs, and that fails for {some(wrong)}; a "
            "wrapper or a fused path that keeps the stock forward would do that, so retrofit "
            "before it"
        )
    if not outputs_agree(expected, output):
        raise InputError("with linear sites its output on the example is not the stock model's")


def _prove_wiring(model: nn.Module, example: Any, plan: Plan) -> None:
    """Equal outputs say nothing of a branch that is zero, so compare what feeds each site."""
    trace = Trace(model, example)
    wiring = {
        module.info.name: [_course(trace, path) for path in join.paths]
        for join in reversed(trace.joins)
        for module in join.modules
        if isinstance(module, ResidualSite)
    }
    for owner in plan.owners:
        for info, c in owner.sites.values():
            if wiring.get(info.name) != [_course(c.trace, c.stream), _course(c.trace, c.branch)]:
                raise InputError(f"{info.name} does not get the stock block's stream and branch")


def _course(trace: Trace, path: Path) -> tuple[list[nn.Module], tuple[int, ...]]:
    layers = members(trace.having(path.steps, Role.LAYER))
    return [trace.layer_modules[step][0] for step in layers], trace.length(path)


def explain(model: nn.Module, example_input: Any) -> None:
    """Print the sites that `retrofit` gives the model, and the sums that it leaves alone.

    The model stays as it is. The arguments and the refusals are those of `retrofit`.
    """
    with ExitStack() as undo:
        plan = add_sites(model, example_input, undo)
        names = {module: name for name, module in model.named_modules()}
        sites = find_sites(model)
        rows = [("site", "width", "axis", "causal", "module")]
        for site in sites:
            info, owner = site.info, names[site].rpartition(".")[0] or "the top level"
            causal = "yes" if info.causal else "no"
            rows.append((info.name, str(info.width), str(info.feature_dim), causal, owner))
    blocks = {(site.info.tower, site.info.block) for site in sites}
    print(f"{type(model).__name__}: {len(sites)} sites in {len(blocks)} blocks")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    left = defaultdict(list)
    for join, reason in plan.left.items():
        place = f"line {join.location.span[0]}, in {type(join.owner).__name__}"
        left[place, reason].append(names[join.owner] or "the top level")
    for (place, reason), owners in left.items():
        print(f"No site for the sum at {place} ({some(list(dict.fromkeys(owners)))}): {reason}.")
