"""Refusing to train a rule that would stay as it starts.

The error comes in the backward pass, so that such a model can still be run and looked at.
"""

import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from orthores.errors import InputError
from orthores.residual.policy import timed_parts
from orthores.residual.site import ResidualSite
from orthores.residual.update import State

_ADVANCE = "orthores.advance(model, step=..., epoch=..., seed=...)"


class Guard:
    """The hooks of an update that learns, or depends on the step."""

    def __init__(self, site: ResidualSite) -> None:
        self.site, self.timed_parts = site, timed_parts(site.update)
        self.must_learn = _is_trainable(site.update)  # until it is frozen on purpose
        self.is_stuck = False  # its branch was zero, and so is the weight that it gives the branch
        self.is_loaded = False
        site.update.register_forward_hook(self._after_forward)
        site.update.register_load_state_dict_post_hook(self._after_loading)

    def _after_loading(self, update: nn.Module, incompatible_keys: object) -> None:
        self.is_loaded, self.is_stuck = True, False

    def _after_forward(self, update: nn.Module, args: tuple[Any, ...], state: State) -> None:
        if self.is_loaded and not torch.compiler.is_compiling() and self._lacks_step():
            raise InputError(
                f"{type(self.site.policy).__name__} depends on the step, which a state dict does "
                f"not hold; after loading weights, call {_ADVANCE}, with step 0 for a new start"
            )
        fault = self._fault(update, args) if torch.is_grad_enabled() else None
        if fault:
            for tensor in state if isinstance(state, tuple) else (state,):
                if tensor.requires_grad:
                    tensor.register_hook(partial(_refuse, fault))

    def _fault(self, update: nn.Module, args: tuple[Any, ...]) -> str | None:
        if self._lacks_step():
            return (
                f"{type(self.site.policy).__name__} depends on the step, but nobody advances it; "
                f"call {_ADVANCE} before each optimizer step, or give Lightning's Trainer a "
                "PolicyClock, or transformers' a RuleCallback"
            )
        if self.is_stuck:
            self.is_stuck = not args[1].any()  # the user may have changed the branch since
        if self.is_stuck:
            return (
                f"the branch at {self.site.info.name} starts at zero, as ReZero's alpha does, so "
                "neither can ever train; start it elsewhere, as with timm's zero_init_last=False"
            )
        # Looking for PEFT breaks a compiled graph, so that is done only once, and only if need be.
        if self.must_learn and not _is_trainable(update) and "peft" in sys.modules:
            self.must_learn = _runs_under_peft()
            if self.must_learn:
                return (
                    f"PEFT has frozen the parameters of {type(self.site.policy).__name__}, so the "
                    "rule cannot learn; call orthores.huggingface.unfreeze_rule(model) before "
                    "building the optimizer"
                )
        return None

    def _lacks_step(self) -> bool:
        if self.site.progress is not None:
            return False
        return any(getattr(part, "needs_progress", lambda: True)() for part in self.timed_parts)


def guard_of(site: ResidualSite) -> Guard:
    """The guard of the site's present update, which gets one at the first call."""
    if "_guard" not in vars(site.update):
        vars(site.update)["_guard"] = Guard(site)
    return vars(site.update)["_guard"]


def _is_trainable(update: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in update.parameters())


def _runs_under_peft() -> bool:
    """A site cannot see the modules around it, except as its callers."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        caller = frame.f_locals.get("self")
        if isinstance(caller, nn.Module) and hasattr(caller, "peft_config"):
            return True
        frame = frame.f_back
    return False


def _refuse(fault: str, gradient: Tensor) -> None:
    raise InputError(fault)
