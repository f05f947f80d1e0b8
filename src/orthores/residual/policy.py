"""What a policy is, and what it is told about sites and time."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True, kw_only=True)
class SiteInfo:
    """One residual connection, as its model describes it.

    Attributes:
        name: Unique in the model, such as `blocks.3.mlp`.
        block: The block's index in its tower, from 0.
        kind: `attn`, `mlp` or `conv`.
        width: The size of the feature axis.
        feature_dim: The feature axis: -1 for tokens, 1 for NCHW feature maps.
        depth: The number of blocks in the site's tower. `apply_policy` fills it in.
        read_only_output: The model never changes the site's output in place, which lets the
            orthogonal update keep less for backward.
        causal: A token must not see later ones, so `apply_policy` refuses the global scope.
        prefix_tokens: How many leading tokens are class tokens. The stream statistics show them
            apart from the others.
        tower: In a model with several streams, the one that the site is on, such as `decoder`.
        padding_mask: The model's argument that marks the real tokens of this stream, if any.
        index: The site's place in `find_sites(model)`, from 0. `apply_policy` fills it in.
        count: The number of sites in the model. `apply_policy` fills it in.
        batch_dim: The axis of the examples: 1 where the sequence comes first.
    """

    name: str
    block: int
    kind: str
    width: int
    feature_dim: int = -1
    depth: int = 0
    read_only_output: bool = False
    causal: bool = False
    prefix_tokens: int = 0
    tower: str = ""
    padding_mask: str | None = "attention_mask"
    index: int = 0
    count: int = 0
    batch_dim: int = 0

    @property
    def is_last(self) -> bool:
        return self.index == self.count - 1


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where the run stands.

    Attributes:
        step: The optimizer step about to be taken, from 0.
        epoch: That step's epoch, from 0.
        seed: The run's seed.
        total_steps: The optimizer steps of the whole run, or None if that is not known.
        steps_per_epoch: The optimizer steps of an epoch, or None if that is not known.
    """

    step: int = 0
    epoch: int = 0
    seed: int = 0
    total_steps: int | None = None
    steps_per_epoch: int | None = None


class Policy(ABC):
    """An immutable description of a residual rule. Subclass it as a frozen dataclass.

    A policy is stored as its class path and constructor arguments, so those must be plain data
    or other policies, each kept in an attribute of the same name.
    """

    @abstractmethod
    def build(self, site: SiteInfo) -> nn.Module:
        """A new module that maps `(x, f)` to the next stream at this site, or an `Update`.

        The module, and any module inside it, may define:

        - `advance(progress)`, which is called before each optimizer step. Training without that
          is an error, unless the module's `needs_progress()` returns False.
        - `decayed`, the names of those of its parameters that get weight decay.
        """

    def check(self, sites: Sequence[SiteInfo]) -> None:
        """Raise if the policy does not fit these sites."""
        for child in children(self):
            child.check(sites)


def arguments_of(policy: Policy) -> dict[str, Any]:
    """The constructor arguments, read back from the attributes."""
    names = _argument_names(policy)
    missing = [name for name in names if not hasattr(policy, name)]
    if missing:
        raise TypeError(
            f"{type(policy).__name__} must keep its argument {missing[0]!r} in an attribute of "
            "that name, or it cannot be stored; a frozen dataclass does so"
        )
    return {name: getattr(policy, name) for name in names}


def walk(policy: Policy) -> Iterator[Policy]:
    """The policy and every policy nested in it."""
    yield policy
    for child in children(policy):
        yield from walk(child)


def children(policy: Policy) -> list[Policy]:
    return _policies_in([getattr(policy, name, None) for name in _argument_names(policy)])


def _argument_names(policy: Policy) -> list[str]:
    return list(inspect.signature(type(policy)).parameters)


def _policies_in(value: Any) -> list[Policy]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [policy for item in items for policy in _policies_in(item)]
    return [value] if isinstance(value, Policy) else []


def timed_parts(update: nn.Module) -> list[Any]:
    """The modules of an update that define `advance`."""
    return [part for part in update.modules() if callable(getattr(part, "advance", None))]
