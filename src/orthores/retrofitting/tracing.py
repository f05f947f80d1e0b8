"""Watching one forward pass for additions that join two paths from the same tensor.

Only the flow of data counts, never its values, so a branch that starts at zero is seen as well.
Each floating-point result is a numbered step, and a set of steps is an integer's bits.
"""

import inspect
import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from orthores.residual.probe import call_model, side_pass
from orthores.retrofitting.operations import Role, axis_carried, axis_written, roles_of
from orthores.retrofitting.values import map_tensors, tensors_in

_SUMS = {"add", "radd", "iadd", "addcmul", "lerp"}
# These take only a shape, dtype or device from their second tensor.
_CONVERSIONS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SELECTIONS = {"getitem", "index_select", "gather"}


class Location(NamedTuple):
    """An expression in a file: first line, last line, first column, last column."""

    file: str
    span: tuple[int | None, int | None, int | None, int | None]


class Lineage(NamedTuple):
    """What is known of a tensor."""

    steps: int = 0  # those that led to it, its own included
    active: bool = False  # it comes from an input or out of a layer
    weight: bool = False  # it comes from parameters alone
    axis: int | None = None  # that of its features

    @property
    def last(self) -> int:
        return self.steps.bit_length() - 1


class Path(NamedTuple):
    """One term of a join, with the steps from the fork to it."""

    term: Lineage
    steps: int


@dataclass(frozen=True, eq=False)
class Join:
    """A sum of two tensors of one shape that have a common ancestor, the fork."""

    location: Location  # in the owner's method: of the sum, or of the call of `helper`
    helper: tuple[FunctionType, Location] | None  # a plain function, and the sum in it
    modules: tuple[nn.Module, ...]  # those running at the time, innermost first
    step: int
    shape: torch.Size
    device: torch.device
    paths: tuple[Path, Path]  # in the order written
    fingerprint: Tensor | None  # of a sequence: a number for each token of the sum

    @property
    def owner(self) -> nn.Module:
        return self.modules[0]


class Trace(TorchFunctionMode):
    """Runs the example through the model and keeps what it saw.

    With `disturb`, the middle token of that step's result is changed on the way, by noise that is
    `strength` times its size.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        disturb: tuple[int, int] | None = None,
        strength: float = 1.0,
    ):
        super().__init__()
        self.joins: list[Join] = []
        self.sums: set[Location] = set()  # joins or not
        self.calls: Counter[nn.Module] = Counter()
        self.inputs: dict[int, tuple[str, Tensor]] = {}  # by step, with the argument's name
        self.layer_modules: dict[int, tuple[nn.Module, ...]] = {}  # as `Join.modules`, by step
        self.causal_steps = 0
        self.parameters_read: list[str] = []  # their names, by first use
        self._unread: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._with_role: dict[Role, int] = defaultdict(int)
        self._ancestors: list[int] = []
        self._active = self._discrete = 0
        self._disturb, self._strength = disturb, strength
        self._modules = set(model.modules())
        self._lineages = WeakTensorKeyDictionary()
        example = self._enter(model, example)
        with ExitStack() as hooks, side_pass(model):
            for module in self._modules:
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._count))
            with self:
                self.output = call_model(model, example)

    def having(self, steps: int, *roles: Role) -> int:
        """Those of the steps that have any of the roles."""
        found = 0
        for role in roles:
            found |= steps & self._with_role[role]
        return found

    def ancestors(self, step: int) -> int:
        return self._ancestors[step]

    def _count(self, module: nn.Module, args: Any) -> None:
        self.calls[module] += 1

    def _enter(self, model: nn.Module, example: Any) -> Any:
        def copied(name: str, value: Any) -> Any:
            def copy(tensor: Tensor) -> Tensor:
                step = self._new_step(0, active=True)
                tensor = self._disturbed(tensor.clone(), step)  # a model may change its input
                self._lineages[tensor] = Lineage(1 << step, active=True)
                self.inputs[step] = name, tensor
                if not tensor.is_floating_point():
                    self._discrete |= 1 << step
                return tensor

            return map_tensors(copy, value)

        if isinstance(example, Mapping):
            return {name: copied(name, value) for name, value in example.items()}
        names = itertools.chain(inspect.signature(model.forward).parameters, itertools.repeat(""))
        return tuple(map(copied, names, example if isinstance(example, tuple) else (example,)))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        outputs = list(tensors_in(args[0] if name == "setitem" else result))
        if not outputs:
            return result
        inputs = list(tensors_in((args, kwargs)))[: 1 if name in _CONVERSIONS else None]
        if name.startswith("new_") or name.endswith("_like"):
            inputs = []
        self.parameters_read += [self._unread.pop(t) for t in inputs if t in self._unread]
        sources = [(tensor, self._lineage(tensor)) for tensor in inputs]
        for output in outputs:
            if not isinstance(output, nn.Parameter):
                self._lineages[output] = self._follow(name, sources, output)
        lineage = self._lineage(outputs[0])
        if kwargs.get("is_causal") is True:
            self.causal_steps |= 1 << max(lineage.last, 0)
        if name in _SUMS:
            self._record(sources, outputs[0], sys._getframe(1))
        if isinstance(result, Tensor) and result.is_floating_point():
            result = self._disturbed(result, lineage.last)
            self._lineages[result] = self._lineage(outputs[0])
        return result

    def _lineage(self, tensor: Tensor) -> Lineage:
        if isinstance(tensor, nn.Parameter):
            return Lineage(weight=True)
        return self._lineages.get(tensor, Lineage())

    def _follow(self, name: str, sources: list[tuple[Tensor, Lineage]], output: Tensor) -> Lineage:
        steps = 0
        for _, source in sources:
            steps |= source.steps
        # An expert's matrix is still a weight, although the input chose it.
        picks_weights = name in _SELECTIONS and sources[0][1].weight
        active = [] if picks_weights else [pair for pair in sources if pair[1].active]
        weights = [tensor for tensor, source in sources if source.weight]
        if not output.is_floating_point() and not output.is_complex():
            # Two tables looked up with the same ids are not two paths from one stream.
            return Lineage(steps & self._discrete, bool(active), bool(weights) and not active)
        roles = roles_of(name, len(active), weights, output)
        if Role.NEUTRAL in roles and sources and output is sources[0][0]:
            return sources[0][1]
        writes = bool(roles & {Role.LAYER, Role.EMBEDDING})
        step = self._new_step(steps, active=writes or bool(active))
        for role in roles:
            self._with_role[role] |= 1 << step
        if writes:
            self.layer_modules[step] = tuple(self._running_modules(sys._getframe(1)))
            axis = axis_written(name, roles, sources[0][1].weight, output)
        elif Role.ATTENTION in roles:
            axis = None
        else:
            axis = _axis_after(name, active, output)
        is_active = writes or bool(active)
        return Lineage(steps | 1 << step, is_active, bool(weights) and not is_active, axis)

    def _new_step(self, ancestors: int, *, active: bool) -> int:
        step = len(self._ancestors)
        self._ancestors.append(ancestors | 1 << step)
        if active:
            self._active |= 1 << step
        return step

    def _disturbed(self, tensor: Tensor, step: int) -> Tensor:
        if self._disturb is None or step != self._disturb[0] or tensor.ndim != 3:
            return tensor
        (_, axis), self._disturb = self._disturb, None
        tensor = tensor.clone()
        tokens = tensor.movedim(axis, -1)
        token = tokens[len(tokens) // 2, tokens.shape[1] // 2]
        token += self._strength * _fixed_noise(token) * (token.abs().mean() + 0.1)
        return tensor

    def _record(
        self, sources: list[tuple[Tensor, Lineage]], sum_: Tensor, frame: FrameType
    ) -> None:
        location = _location(frame)
        self.sums.add(location)
        terms = [
            term
            for tensor, term in sources
            if tensor.shape == sum_.shape and tensor.is_floating_point() and term.steps
        ]
        if len(terms) != 2 or sum_.ndim < 2:
            return
        left, right = terms
        shared = left.steps & right.steps & ~self._discrete
        # A learned query is a stream too, but two paths that only share a constant are not.
        whole = shared & (1 << left.last | 1 << right.last)
        fork = (shared & self._active or whole).bit_length() - 1
        modules = tuple(self._running_modules(frame))
        if fork < 0 or not modules:
            return
        paths = self._path(left, right, fork), self._path(right, left, fork)
        shorter = sorted(paths, key=self.length)
        axis = next((path.term.axis for path in shorter if path.term.axis is not None), None)
        lineage = self._lineages[sum_] = self._lineages[sum_]._replace(axis=axis)

        helper = None
        function = frame.f_globals.get(frame.f_code.co_name)
        if getattr(function, "__code__", None) is frame.f_code and frame.f_back is not None:
            assert isinstance(function, FunctionType)
            helper, location = (function, location), _location(frame.f_back)
        fingerprint = None
        if sum_.ndim == 3 and axis is not None:
            tokens = sum_.movedim(axis, -1).float()
            fingerprint = (tokens * _fixed_noise(tokens[0, 0])).sum(-1) if tokens.numel() else None
        self.joins.append(
            Join(
                location, helper, modules, lineage.last, sum_.shape, sum_.device, paths, fingerprint
            )
        )

    def _path(self, term: Lineage, other: Lineage, fork: int) -> Path:
        """What comes in from the side, such as the encoder in cross-attention, is not on it."""
        own = (term.steps & ~other.steps) >> fork << fork
        return Path(term, sum(1 << s for s in members(own) if self._ancestors[s] >> fork & 1))

    def length(self, path: Path) -> tuple[int, int, int]:
        """A key by which a shortcut comes before its branch."""
        return (
            self.having(path.steps, Role.LAYER).bit_count(),
            self.having(path.steps, Role.ACTIVATION, Role.ATTENTION).bit_count(),
            (path.steps & ~self._with_role[Role.NEUTRAL]).bit_count(),
        )

    def _running_modules(self, frame: FrameType | None) -> Iterator[nn.Module]:
        previous = None
        while frame is not None and frame.f_code is not Trace.__init__.__code__:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and owner in self._modules and owner is not previous:
                previous = owner
                yield previous
            frame = frame.f_back


def members(steps: int) -> Iterator[int]:
    """The steps of a set, from the last to the first."""
    while steps:
        step = steps.bit_length() - 1
        yield step
        steps ^= 1 << step


def _axis_after(name: str, active: list[tuple[Tensor, Lineage]], output: Tensor) -> int | None:
    known = [(tensor, source.axis) for tensor, source in active if source.axis is not None]
    whole = [pair for pair in known if pair[0].shape == output.shape]
    axes = {axis_carried(name, axis, tensor, output) for tensor, axis in whole[:1] or known}
    return axes.pop() if len(axes) == 1 else None  # an outer product has two


def _location(frame: FrameType) -> Location:
    positions = frame.f_code.co_positions()
    span = next(itertools.islice(positions, frame.f_lasti // 2, None))
    return Location(frame.f_code.co_filename, span)


def _fixed_noise(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like)
