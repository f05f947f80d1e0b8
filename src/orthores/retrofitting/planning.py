"""From a traced pass to the sites that each module gets, or to a refusal that says what to pass."""

import dis
import inspect
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from orthores.errors import InputError
from orthores.residual.policy import SiteInfo
from orthores.residual.site import ResidualSite
from orthores.retrofitting.connections import Connection, select_connections
from orthores.retrofitting.grouping import find_blocks, find_towers
from orthores.retrofitting.registry import BlockLayout, registration_of, released_layout
from orthores.retrofitting.rewriting import Edit, Unwritable, edits_for
from orthores.retrofitting.tracing import Join, Trace
from orthores.retrofitting.traits import (
    infer_axis,
    infer_kinds,
    is_causal,
    padding_mask,
    sequence_first_shapes,
)

_NOT_RUN = (
    "does not run on the example; give an input that reaches it, or call "
    "register_block({cls}, kinds=[]) if it is not residual"
)
_NESTED = (
    "adds a residual branch within another one; call register_block({cls}, kinds=[]) if that is "
    "a part of the outer branch, or list its kinds if it should get sites of its own"
)
_SHARED = (
    "runs more than once in a pass; call register_block({cls}, shared=True) to let all of its "
    "calls share one block's sites, as they share its weights"
)
_NO_AXIS = (
    "has a stream of shape {shape} whose feature axis is unclear; call register_block({cls}, "
    "feature_dim=...) with -1 for tokens or 1 for NCHW maps"
)

Owned = dict[nn.Module, list[Connection]]


@dataclass(frozen=True)
class OwnerPlan:
    """The sites of one module that writes residual additions."""

    owner: nn.Module
    edits: tuple[Edit, ...]
    sites: dict[str, tuple[SiteInfo, Connection]]  # by the attribute that will hold the site
    calls: int


@dataclass(frozen=True)
class Plan:
    owners: list[OwnerPlan]
    left: dict[Join, str]  # sums that stay as they are, with the reason


def plan_sites(model: nn.Module, example: Any, trace: Trace) -> Plan:
    """The sites that the model lacks."""
    selection = select_connections(model, trace)
    owned: Owned = defaultdict(list)
    for c in selection.connections:
        owned[c.owner].append(c)
    for owner, own in owned.items():
        if (registration_of(owner) or BlockLayout()).shared:
            del own[max(1, len(own) // max(1, trace.calls[owner])) :]
    connections = [c for c in selection.connections if c in owned[c.owner]]

    ran = {module for modules in trace.layer_modules.values() for module in modules}
    faults = {c.owner: _NESTED for c in selection.doubtful}
    faults |= {m: fault for m in model.modules() if (fault := _fault(m, owned, trace, ran))}
    _refuse(model, faults)

    infos = _site_infos(model, example, connections, owned) if connections else {}
    owners = []
    for owner, own in owned.items():
        several_blocks = len({(infos[c].tower, infos[c].block) for c in own}) > 1
        sites = {_attribute(infos[c], several_blocks): (infos[c], c) for c in own}
        if taken := [name for name in sites if hasattr(owner, name)]:
            faults[owner] = f"already uses the attribute {taken[0]}, which a site needs"
        try:
            edits = edits_for(owner, {name: c for name, (_, c) in sites.items()}, trace.sums)
            owners.append(OwnerPlan(owner, edits, sites, max(1, trace.calls[owner])))
        except Unwritable as error:
            faults[owner] = f"{error}; or call register_block({{cls}}, kinds=[]) to leave it linear"
    _refuse(model, faults)
    return Plan(owners, selection.left)


def _fault(module: nn.Module, owned: Owned, trace: Trace, ran: set[nn.Module]) -> str | None:
    layout, own = registration_of(module) or BlockLayout(), owned.get(module, [])
    if layout.kinds == ():
        return None
    has_twins = any(type(owner) is type(module) for owner in owned)
    if not own:
        if module not in ran and not trace.calls[module] and _has_layers(module):
            return _NOT_RUN if has_twins or layout.kinds or _adds(module) else None
        if has_twins or not layout.kinds or module not in ran or _has_sites(module):
            return None  # a block may drop its shortcut where the shape changes
    if trace.calls[module] > 1 and not layout.shared:
        return _SHARED
    if layout.kinds and len(own) != len(layout.kinds):
        return f"has {len(own)} residual additions, but is registered as {list(layout.kinds)}"
    for c in own:
        shape = tuple(c.join.shape)
        if layout.feature_dim is not None and not 0 < abs(layout.feature_dim) < len(shape):
            return f"has a stream of shape {shape}, so no axis {layout.feature_dim}"
        declared = _declared(module, own)
        if not (layout.feature_dim or declared or infer_axis(c, own)):
            return _NO_AXIS.replace("{shape}", str(shape))
    return None


def _has_layers(module: nn.Module) -> bool:
    return any(sum(size > 1 for size in p.shape) > 1 for p in module.parameters())


def _has_sites(module: nn.Module) -> bool:
    return any(isinstance(child, ResidualSite) for child in module.children())


def _adds(module: nn.Module) -> bool:
    """Whether it is made of other modules and has a `+` in its forward."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    if code is None or not list(module.children()):
        return False
    return any(step.argrepr in ("+", "+=") for step in dis.get_instructions(code))


def _declared(owner: nn.Module, own: list[Connection]) -> BlockLayout | None:
    """The layout that makes this module one block with these kinds, if there is one."""
    layout = registration_of(owner)
    if layout is None or layout.kinds is None:
        layout = released_layout(owner)
    return layout if layout and own and len(layout.kinds or ()) == len(own) else None


def _site_infos(
    model: nn.Module, example: Any, connections: list[Connection], owned: Owned
) -> dict[Connection, SiteInfo]:
    declared = {owner: layout for owner, own in owned.items() if (layout := _declared(owner, own))}
    kinds = infer_kinds(model, connections)
    for owner, layout in declared.items():
        kinds.update(zip(owned[owner], layout.kinds or (), strict=True))
    # A model that is declared throughout keeps the names that the first release gave its sites.
    as_released = len(declared) == len(owned)
    towers, infos = find_towers(model, connections), {}
    numbers = {owner: index for index, owner in enumerate(owned)}
    for name, tower in towers.items():
        layouts = [registration_of(c.owner) or declared.get(c.owner) for c in tower]
        causal = any(layout and layout.causal for layout in layouts) or is_causal(
            model, example, tower
        )
        # A causal tower is spared the pass, since it cannot have the global scope.
        sequence_first = set() if causal else sequence_first_shapes(model, example, tower)
        mask = padding_mask(name, tower) if len(towers) > 1 else "attention_mask"
        prefix = "" if as_released or not name else f"{name}."
        for index, block in enumerate(find_blocks(model, tower, kinds, declared.__contains__)):
            index, seen = numbers[block[0].owner] if as_released else index, Counter[str]()
            for c in block:
                seen[kinds[c]] += 1
                label = kinds[c] if seen[kinds[c]] == 1 else f"{kinds[c]}{seen[kinds[c]]}"
                layout = declared.get(c.owner, BlockLayout())
                axis = _axis(c, owned[c.owner], layout)
                infos[c] = SiteInfo(
                    name=f"{prefix}blocks.{index}.{label}",
                    block=index,
                    kind=kinds[c],
                    width=c.join.shape[axis],
                    feature_dim=axis,
                    read_only_output=layout.read_only_inside and c is not block[-1],
                    causal=causal,
                    tower=prefix.removesuffix("."),
                    padding_mask=mask,
                    batch_dim=int(c.join.shape in sequence_first),
                )
    return infos


def _axis(c: Connection, siblings: list[Connection], declared: BlockLayout) -> int:
    registration, inferred = registration_of(c.owner), infer_axis(c, siblings)
    if registration is None or (registration.feature_dim is None and declared is not registration):
        return declared.feature_dim or inferred or -1
    given, cls, rank = registration.feature_dim, type(c.owner).__name__, len(c.join.shape)
    if given is None:
        if inferred != -1:
            cause = "its layers write that axis" if inferred else "nothing shows which is right"
            warnings.warn(
                f"{cls} is registered without feature_dim, and gets {inferred or -1} as {cause}; "
                "pass feature_dim to register_block to confirm or change it",
                stacklevel=2,
            )
        return inferred or -1
    if inferred is not None and inferred % rank != given % rank:
        warnings.warn(
            f"{cls} is registered with feature_dim={given}, but its layers write their features "
            f"along axis {inferred}, so the rule will not act on the features",
            stacklevel=2,
        )
    return given


def _attribute(info: SiteInfo, with_block: bool) -> str:
    label = info.name.replace(".", "_") if with_block else info.name.rpartition(".")[2]
    return f"{label}_residual"


def _refuse(model: nn.Module, faults: dict[nn.Module, str]) -> None:
    groups = defaultdict(list)
    for name, module in model.named_modules():
        if module in faults:
            groups[type(module), faults[module]].append(name or "the top level")
    lines = [
        f"{cls.__module__}.{cls.__name__} (at {some(names)}) {fault.replace('{cls}', cls.__name__)}"
        for (cls, fault), names in groups.items()
    ]
    if lines:
        message = ".\n".join(lines)
        raise InputError(
            message.replace("register_block", "orthores.retrofitting.register_block", 1)
        )


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
