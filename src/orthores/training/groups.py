"""Parameter groups, and the residual blocks by which they and layer decay select."""

import difflib
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from orthores.config.components import from_plain, import_object
from orthores.data.plan import is_number
from orthores.errors import InputError, one_line
from orthores.residual.site import find_sites, policy_parameters, undecayed_parameters
from orthores.retrofitting.tracing import Trace
from orthores.retrofitting.values import EXAMPLE_ATTRIBUTE, ORDER_ATTRIBUTE, stand_in
from orthores.training.muon import Muon

DEFAULT = "default"  # the group of the parameters that no other group takes
RULES = "rules"  # the part of a group that holds residual rules' parameters, without decay


@dataclass(frozen=True, kw_only=True)
class ParameterGroup:
    """Takes the parameters that fit all its selectors, unless an earlier group has taken them.

    Args:
        match: Selects by name, with a shell pattern such as `head.*` or a list of them.
        ndim: Selects parameters with this many dimensions.
        max_ndim: Selects parameters with at most this many dimensions.
        in_blocks: Selects parameters inside, or outside, the residual blocks. A residual rule's
            own parameters count as outside.
        lr: The group's peak rate. The default is the main optimizer's.
        lr_scale: A factor on the group's rate.
        weight_decay: The group's decay. The default is the main optimizer's.
        optimizer: A name in `torch.optim`, or a class path. The default is the main optimizer.
        options: Other arguments for the group's optimizer.
    """

    match: str | Sequence[str] | None = None
    ndim: int | None = None
    max_ndim: int | None = None
    in_blocks: bool | None = None
    lr: float | None = None
    lr_scale: float | None = None
    weight_decay: float | None = None
    optimizer: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # Each message starts with its key, so that a config can put the group's name before it.
        if self.match is not None and not _is_text_or_texts(self.match):
            raise InputError(f"match must be a pattern or a list of patterns, not {self.match!r}")
        for key in "ndim", "max_ndim":
            value = getattr(self, key)
            if value is not None and (type(value) is not int or value < 0):
                raise InputError(f"{key} must be a whole number, 0 or more, not {value!r}")
        if self.in_blocks is not None and not isinstance(self.in_blocks, bool):
            raise InputError(f"in_blocks must be true or false, not {self.in_blocks!r}")
        for key in "lr", "lr_scale", "weight_decay":
            value = getattr(self, key)
            if value is not None and not (is_number(value) and value >= 0):
                raise InputError(f"{key} must be a number, 0 or more, not {value!r}")
        if self.optimizer is not None:
            optimizer_class(self.optimizer)
        if not isinstance(self.options, Mapping):
            raise InputError(f"options must be a mapping, not {self.options!r}")
        for key in "lr", "weight_decay":
            if key in self.options:
                raise InputError(f"options.{key} belongs beside options, as the group's own {key}")
        if (self.match, self.ndim, self.max_ndim, self.in_blocks) == (None, None, None, None):
            # Or a misspelt group name in a flag would make a group of everything.
            raise InputError(
                "match, ndim, max_ndim or in_blocks must say which parameters this group takes; "
                "match '*' takes all that are left"
            )

    @property
    def patterns(self) -> list[str]:
        return [self.match] if isinstance(self.match, str) else list(self.match or ["*"])


def _is_text_or_texts(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, str) for item in value)
    return isinstance(value, str)


def optimizer_class(path: str) -> type[Optimizer]:
    if not isinstance(path, str):
        raise InputError(f"optimizer must be a name in torch.optim or a class path, not {path!r}")
    if path == "Muon":
        return Muon
    found = import_object(path if "." in path else f"torch.optim.{path}", "optimizer")
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise InputError(f"optimizer {path!r} is not a subclass of torch.optim.Optimizer")
    return found


def groups_from_config(config: Any) -> dict[str, ParameterGroup]:
    """The groups of a config's `groups` section, in order. Null unsets a key or a whole group."""
    groups = {}
    for name, given in from_plain(config or {}, dict[str, Any], "groups").items():
        if isinstance(given, dict):
            given = {key: value for key, value in given.items() if value is not None}
        if given is not None:
            _check_name(name)
            groups[name] = from_plain(given, ParameterGroup, f"groups.{name}")
    return groups


def _check_name(name: str) -> None:
    if name == DEFAULT:
        raise InputError(f"groups.{name}: this name is kept for the parameters that no group takes")
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"groups.{name}: a group's name is text of letters, digits, _ and -")


@dataclass(frozen=True)
class Share:
    """Parameters with the same settings, which become one of the optimizer's `param_groups`."""

    group: str
    layer: str | None
    layer_scale: float
    undecayed_rules: bool
    policy_scale: float  # 1 unless these are a rule's parameters
    parameters: list[nn.Parameter]

    @property
    def name(self) -> str:
        decayed = f"decayed_{RULES}" if self.policy_scale != 1 else None
        parts = self.group, self.layer, RULES if self.undecayed_rules else decayed
        return "/".join(part for part in parts if part)


def share_out(
    net: nn.Module,
    groups: Mapping[str, ParameterGroup],
    layer_decay: float | None,
    decay_policy: bool,
    extra: Mapping[str, nn.Parameter],
    policy_lr_scale: float = 1.0,
) -> list[Share]:
    """Every parameter, once. The first share has the main optimizer's settings, even if empty."""
    if layer_decay is not None and not (is_number(layer_decay) and 0 < layer_decay <= 1):
        raise InputError(f"layer_decay must be above 0 and at most 1, not {layer_decay!r}")
    if not (is_number(policy_lr_scale) and policy_lr_scale >= 0):
        raise InputError(f"policy_lr_scale must be 0 or more, not {policy_lr_scale!r}")
    # Only then are they set apart, so that a stored optimizer's state still fits its groups.
    scaled = set(policy_parameters(net).values()) if policy_lr_scale != 1 else set()
    if policy_lr_scale != 1 and not scaled:
        warnings.warn("policy_lr_scale has no effect: the rule has no parameters", stacklevel=1)
    names: dict[nn.Parameter, list[str]] = defaultdict(list)  # tied weights have several
    for name, parameter in [*net.named_parameters(remove_duplicate=False), *extra.items()]:
        names[parameter].append(name)
    owners = _owners(net, names, groups)
    rules = set() if decay_policy else undecayed_parameters(net)
    if layer_decay is not None:
        _note_order_of_use(net)
    layers, depths = ([], {}) if layer_decay is None else layers_of(net)

    members: dict[tuple[int, int, bool, bool], list[nn.Parameter]] = {(0, 0, False, False): []}
    order = [DEFAULT, *groups]
    for parameter in names:
        owner = owners.get(parameter, DEFAULT)
        sets_decay = owner in groups and groups[owner].weight_decay is not None
        key = order.index(owner), depths.get(parameter, 0), parameter in rules and not sets_decay
        members.setdefault((*key, parameter in scaled), []).append(parameter)
    return [
        Share(
            group=order[index],
            layer=layers[depth] if layers else None,
            layer_scale=(layer_decay or 1.0) ** depth,
            undecayed_rules=undecayed,
            policy_scale=policy_lr_scale if is_scaled else 1.0,
            parameters=members[index, depth, undecayed, is_scaled],
        )
        for index, depth, undecayed, is_scaled in sorted(members)
    ]


def _owners(
    net: nn.Module, names: Mapping[nn.Parameter, list[str]], groups: Mapping[str, ParameterGroup]
) -> dict[nn.Parameter, str]:
    """The group that takes each parameter, if one does."""
    owners: dict[nn.Parameter, str] = {}
    for name, group in groups.items():
        _check_name(name)
        fitting = _fitting(net, list(names), name, group)
        wanted = []
        for pattern in group.patterns:
            named = [p for p in names if any(fnmatchcase(alias, pattern) for alias in names[p])]
            if not named:
                known = [alias for aliases in names.values() for alias in aliases]
                nearest = ", ".join(difflib.get_close_matches(pattern, known, cutoff=0))
                raise InputError(
                    f"groups.{name}.match: {pattern!r} matches no parameter; a pattern must cover "
                    f"a whole name, and the nearest names are {nearest}"
                )
            subject = "parameter" if group.match is None else f"parameter named {pattern!r}"
            selected = [p for p in named if p in fitting]
            if not selected:
                raise InputError(f"groups.{name}: no {subject} has {_conditions(group)}")
            if all(p in owners for p in selected):
                earlier = " and ".join(dict.fromkeys(f"groups.{owners[p]}" for p in selected))
                raise InputError(
                    f"groups.{name}: every {subject} that it selects is already in {earlier}; "
                    "the first group that fits takes a parameter, so put this one earlier"
                )
            wanted += selected
        if "*" not in group.patterns:
            _warn_of_lost(name, {p: names[p][0] for p in wanted}, owners)
        owners = dict.fromkeys(wanted, name) | owners
    return owners


def _warn_of_lost(
    name: str, wanted: Mapping[nn.Parameter, str], owners: Mapping[nn.Parameter, str]
) -> None:
    """An earlier group that lies wholly within this one is an exception made on purpose."""
    crossing = {owner for parameter, owner in owners.items() if parameter not in wanted}
    if lost := [p for p in wanted if owners.get(p) in crossing]:
        warnings.warn(
            f"groups.{name} does not get {len(lost)} of the {len(wanted)} tensors that it selects, "
            f"such as {wanted[lost[0]]}, which the earlier groups.{owners[lost[0]]} takes; put "
            "it first or narrow it, or for a rule's own rate use policy_lr_scale",
            stacklevel=1,
        )


def _fitting(
    net: nn.Module, parameters: list[nn.Parameter], name: str, group: ParameterGroup
) -> set[nn.Parameter]:
    """The parameters that fit the group's selectors other than `match`."""
    fitting = set(parameters)
    if group.ndim is not None:
        fitting = {p for p in fitting if p.ndim == group.ndim}
    if group.max_ndim is not None:
        fitting = {p for p in fitting if p.ndim <= group.max_ndim}
    if group.in_blocks is not None:
        try:
            inside = block_parameters(net)
        except InputError as error:
            raise InputError(f"groups.{name}.in_blocks: {error}") from error
        fitting = fitting & inside if group.in_blocks else fitting - inside
    return fitting


def _conditions(group: ParameterGroup) -> str:
    values = {key: getattr(group, key) for key in ("ndim", "max_ndim", "in_blocks")}
    return " and ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def find_blocks(net: nn.Module) -> dict[str, nn.Module]:
    """Tower by tower and by rising index, the smallest module with a block's sites and weights."""
    sites = defaultdict(set)
    for site in find_sites(net):
        sites[site.info.tower, site.info.block].add(site)
    towers = list(dict.fromkeys(tower for tower, _ in sites))
    rules = set(policy_parameters(net).values())
    # Backwards, a module comes before those that contain it.
    contents = {module: set(module.modules()) for module in reversed(list(net.modules()))}
    blocks = {}
    for tower, index in sorted(sites, key=lambda place: (towers.index(place[0]), place[1])):
        own = sites[tower, index]
        holders = (module for module, inside in contents.items() if own <= inside)
        block = next((module for module in holders if set(module.parameters()) - rules), net)
        if block is net or set(find_sites(block)) != own:
            raise InputError(
                f"cannot tell which parameters belong to block {index} of {type(net).__name__}; "
                "give each block a module of its own that holds its layers and its sites, or "
                "select parameters by name, with a group's match"
            )
        blocks[f"{tower}.block{index}".removeprefix(".")] = block
    return blocks


def block_parameters(net: nn.Module) -> set[nn.Parameter]:
    """The parameters of the blocks' layers, without those of their residual rules."""
    inside = {parameter for block in find_blocks(net).values() for parameter in block.parameters()}
    return inside - set(policy_parameters(net).values())


def layers_of(net: nn.Module) -> tuple[list[str], dict[nn.Parameter, int]]:
    """The layers' names from the head down to the embedding, and each parameter's place in them.

    A parameter outside the blocks is placed by its first use: before all blocks it is embedding,
    between two it goes with the next, and after all it is head. One that is never seen in use is
    placed by the order in which the network defines it.
    """
    try:
        blocks = dict(reversed(find_blocks(net).items()))
    except InputError as error:
        raise InputError(f"layer_decay: {error}") from error
    names = ["head", *blocks, "embedding"]
    in_blocks = {
        parameter: depth
        for depth, block in enumerate(blocks.values(), start=1)
        for parameter in block.parameters()
    }
    depths: dict[nn.Parameter, int] = {}
    defined = dict(net.named_parameters())
    used = [defined[name] for name in vars(net).get(ORDER_ATTRIBUTE, ()) if name in defined]
    for parameters in list(defined.values()), used:
        first = next((place for place, p in enumerate(parameters) if p in in_blocks), 0)
        depths |= dict.fromkeys(parameters[:first], len(names) - 1)
        depth = 0
        for parameter in reversed(parameters[first:]):
            depths[parameter] = depth = in_blocks.get(parameter, depth)
    return names, depths


def _note_order_of_use(net: nn.Module) -> None:
    """As `retrofit` does. The network keeps it, because it may be sharded by the next call."""
    outlined = getattr(net, EXAMPLE_ATTRIBUTE, None)
    if not outlined or ORDER_ATTRIBUTE in vars(net):
        return
    try:
        trace = Trace(net, stand_in(outlined, next(net.parameters())))
    except Exception as error:  # a network can reject its input in any way
        raise InputError(
            f"layer_decay: cannot tell in which order the layers of {type(net).__name__} run, "
            f"since a made-up input fails with {one_line(error)}; give their rates with groups"
        ) from error
    setattr(net, ORDER_ATTRIBUTE, trace.parameters_read)
