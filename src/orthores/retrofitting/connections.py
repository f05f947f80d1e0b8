"""Which joins of a traced pass are residual connections, and which term is the stream."""

import re
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from orthores.residual.site import ResidualSite
from orthores.retrofitting.operations import Role
from orthores.retrofitting.registry import registration_of
from orthores.retrofitting.tracing import Join, Path, Trace, members

CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_POSITIONS = re.compile(r"pos(ition(al)?)?_?(enc|emb|conv)|^cpe\d?$", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Connection:
    """A join, read as a stream plus a branch."""

    trace: Trace
    join: Join
    stream_first: bool

    @property
    def stream(self) -> Path:
        return self.join.paths[0 if self.stream_first else 1]

    @property
    def branch(self) -> Path:
        return self.join.paths[1 if self.stream_first else 0]

    @property
    def owner(self) -> nn.Module:
        return self.join.owner

    def in_branch(self, *roles: Role) -> int:
        return self.trace.having(self.branch.steps, *roles).bit_count()

    def in_shortcut(self, *roles: Role) -> int:
        return self.trace.having(self.stream.steps, *roles).bit_count()

    @property
    def is_identity(self) -> bool:
        """Whether the shortcut leaves the stream's values as they are."""
        return self.in_shortcut(Role.NEUTRAL) == self.stream.steps.bit_count()

    @property
    def is_nonlinear(self) -> bool:
        return bool(self.in_branch(Role.LAYER) and self.in_branch(Role.ACTIVATION, Role.ATTENTION))

    @property
    def is_whole_block(self) -> bool:
        return self.is_nonlinear and (self.is_identity or self.in_shortcut(Role.LAYER) > 0)

    @cached_property
    def home(self) -> nn.Module:
        """The innermost module that runs all of the branch's layers."""
        layers = members(self.trace.having(self.branch.steps, Role.LAYER))
        first, *others = [self.trace.layer_modules[step] for step in layers] or [()]
        return next((m for m in first if all(m in other for other in others)), self.owner)

    def lies_on(self, path: Path) -> bool:
        return bool(path.steps >> self.join.step & 1)


@dataclass
class Selection:
    connections: list[Connection] = field(default_factory=list)  # in forward order
    left: dict[Join, str] = field(default_factory=dict)  # near misses, with the reason
    doubtful: list[Connection] = field(default_factory=list)


def select_connections(model: nn.Module, trace: Trace) -> Selection:
    """Sums come in the order of the pass, so each is judged after those inside its branch."""
    found = Selection()
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    stacked = {m for stack in names if isinstance(stack, CONTAINERS) for m in stack.children()}
    for join in trace.joins:
        parallel = _parallel_branch(trace, join, found.connections)
        left, right = map(trace.length, join.paths)
        new = parallel or Connection(trace, join, left <= right)
        inner = [old for old in found.connections if old.lies_on(new.branch)]
        registration = registration_of(join.owner)
        if registration and registration.kinds is not None:
            skips = new.in_branch(Role.LAYER) > new.in_shortcut(Role.LAYER) or new.is_identity
            if not (registration.kinds and (skips or parallel)):
                continue
        elif not (parallel or _looks_residual(new)):
            continue
        elif _encodes_positions(new, names):
            found.left[join] = "a position encoding"
            continue
        elif not parallel and _spans_blocks(new, inner, found.connections, stacked):
            found.left[join] = "a long skip around other blocks"
            continue
        for old in inner:
            _judge_nested(old, new, found)
        found.connections.append(new)
    found.connections = [c for c in found.connections if not _is_within_a_site(c.join)]
    found.doubtful = [c for c in found.doubtful if not _is_within_a_site(c.join)]
    return found


def _is_within_a_site(join: Join) -> bool:
    return any(isinstance(module, ResidualSite) for module in join.modules)


def _looks_residual(c: Connection) -> bool:
    layers, shortcut_layers = c.in_branch(Role.LAYER), c.in_shortcut(Role.LAYER)
    if c.is_identity:
        return bool(layers or c.in_branch(Role.MIXING))
    if not c.is_nonlinear:  # linear paths side by side, as in LoRA or RepVGG, are one layer
        return bool(layers) and not c.in_shortcut(Role.LAYER, Role.NORM)
    if c.in_shortcut(Role.ACTIVATION, Role.ATTENTION):
        return shortcut_layers <= 1 and shortcut_layers < layers
    return True


def _parallel_branch(trace: Trace, join: Join, earlier: list[Connection]) -> Connection | None:
    """The second sum of `x + attn(x) + mlp(x)`, whose stream has as many layers as its branch."""
    if not earlier:
        return None
    for stream_first in (True, False):
        new, previous = Connection(trace, join, stream_first), earlier[-1]
        follows = new.stream.term.last == previous.join.step and previous.lies_on(new.stream)
        if follows and previous.is_identity and previous.is_nonlinear and new.is_nonlinear:
            return new
    return None


def _encodes_positions(c: Connection, names: dict[nn.Module, str]) -> bool:
    """`x + conv(x)` cannot be told from a block but by what its authors call it."""
    if not 0 < c.in_branch(Role.SPATIAL) == c.in_branch(Role.LAYER):
        return False
    running = c.trace.layer_modules[next(members(c.trace.having(c.branch.steps, Role.LAYER)))]
    near = running[: running.index(c.owner) + 1] if c.owner in running else running
    return any(_POSITIONS.search(text) for m in near for text in (names[m], type(m).__name__))


def _spans_blocks(
    new: Connection, inner: list[Connection], earlier: list[Connection], stacked: set[nn.Module]
) -> bool:
    """As a U-Net's skips do, or a bias that each layer adds again."""
    if any(old.is_whole_block and old.lies_on(new.stream) for old in earlier):
        return True
    if inner and not new.stream.term.active:
        return True
    blocks = [old for old in inner if old.is_whole_block]
    if len(blocks) != 1:
        return bool(blocks)
    (block,) = blocks
    layer = next((module for module in new.join.modules if module in stacked), None)
    if layer is not None and layer not in block.join.modules:
        return True
    no_layer_follows = new.trace.having(new.branch.steps, Role.LAYER) >> block.join.step == 0
    return no_layer_follows and new.owner not in block.join.modules[1:]


def _judge_nested(inner: Connection, outer: Connection, found: Selection) -> None:
    registration = registration_of(inner.owner)
    if registration and registration.kinds:
        return
    if inner.is_identity and inner.is_nonlinear and inner.owner is outer.owner:
        return
    found.connections.remove(inner)
    found.left[inner.join] = "a part of a branch"
    alike = inner.is_identity and inner.join.shape == outer.join.shape
    if alike and inner.in_branch(Role.LAYER) and not hasattr(inner.owner, "base_layer"):  # PEFT's
        found.doubtful.append(inner)
