"""Compiling a network, and the check that comes first.

A wrong gradient still trains, only worse. So copies of the task take the first batch, eagerly and
compiled, and their gradients must agree about as well as rounding lets two eager steps agree.
"""

import copy
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import wraps
from types import MethodType
from typing import Any

import torch
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning_utilities import apply_to_collection
from torch import Tensor, nn

from orthores.compat import allow_recompiling, as_under_ddp
from orthores.errors import InputError, one_line
from orthores.residual.policy import timed_parts
from orthores.residual.site import advance_to_the_end, find_sites, policy_parameters
from orthores.seeds import fixed_randomness, seed_global_generators
from orthores.training.groups import find_blocks
from orthores.training.sharded import borrowed, is_sharded, local

Gradients = dict[str, Tensor]

_FEW_ENTRIES = 64
# For 32 and for 16 bits: about the rounding of a number, and an error that is always allowed.
_ROUNDING, _TOLERANCE = {32: 1e-6, 16: 2e-3}, {32: 0.01, 16: 0.05}
_TIMES_THE_NOISE = 4


def compile_network(net: nn.Module, **options: Any) -> None:
    """Blocks that are alike share one graph, so that the wait does not grow with the depth."""
    try:
        blocks = [*find_blocks(net).values()]
    except InputError:
        blocks = []
    allow_recompiling(2 * len(blocks))  # each block may differ, and a probe of a step too
    for block in blocks:
        block.forward = compiled_method(block.forward, **options)
    net.forward = compiled_method(net.forward, **options)


def compiled_method(method: Any, **options: Any) -> Any:
    compiled = torch.compile(method.__func__, dynamic=False, **options)

    @torch.compiler.disable(recursive=False)  # or a compiled caller takes it into its own graph
    @wraps(method.__func__)
    def apart(*args: Any, **kwargs: Any) -> Any:
        return compiled(*args, **kwargs)

    return MethodType(apart, method.__self__)  # as a method, it follows a deep copy


def compile_if_sound(task: Any, batch: Any, batch_idx: int) -> bool:
    """Every rank must call this."""
    try:
        fault = compiled_fault(task, batch, batch_idx)
        obstacle = fault and f"under which torch {torch.__version__} gets the step wrong: {fault}"
    except Exception as error:  # each backend and platform fails in its own way
        if _steps_need_every_rank(task):
            raise InputError(
                f"model.compile: the trial step failed ({one_line(error)}) while the other ranks "
                "may be waiting within it; add --model.compile false"
            ) from error
        obstacle = "which fails here: " + str(error).strip().partition("\n")[0]
    if task.trainer.strategy.reduce_boolean_decision(obstacle is None, all=True):
        task.compile_training()
        return True
    if obstacle:
        warnings.warn(f"training without torch.compile, {obstacle}", stacklevel=1)
    return False


def _steps_need_every_rank(task: Any) -> bool:
    may_sync = task.trainer.world_size > 1 and task.device.type == "cuda"
    has_batch_norm = any(hasattr(module, "running_mean") for module in task.modules())
    return is_sharded(task.net) or (may_sync and has_batch_norm)


def compiled_fault(task: Any, batch: Any, batch_idx: int, backend: str = "inductor") -> str | None:
    """The first gradient that compiling changes. The task and the generators stay as they are."""
    bits = 16 if "16" in task.trainer.precision else 32
    is_timed = any(timed_parts(site.update) for site in find_sites(task.net))
    faults = []
    with fixed_randomness(device=task.device):
        # A rank that has found a fault still takes every trial, or the others would wait for it.
        for late in (False, True) if is_timed else (False,):
            trial = _Trial(task, batch, batch_idx, late)
            eager = trial.gradients()
            jitters = _ROUNDING[bits], -_ROUNDING[bits]
            noises = [_distances(eager, trial.gradients(jitter=jitter)) for jitter in jitters]
            # Inductor has a generator of its own. Without draws, training reuses this graph.
            options = {"fallback_random": True} if trial.draws and backend == "inductor" else None
            compiling = {"backend": backend, "options": options}
            errors = _distances(eager, trial.gradients(compiling=compiling))
            faults.append(_difference(eager, noises, errors, _TOLERANCE[bits]))
    return next(filter(None, faults), None)


class _Trial:
    """A training step, taken each time by a new copy of the task."""

    def __init__(self, task: Any, batch: Any, batch_idx: int, late: bool) -> None:
        self.task, self.batch, self.batch_idx, self.late = task, batch, batch_idx, late
        self.draws = False  # whether the step takes random numbers from torch

    def gradients(self, jitter: float = 0.0, compiling: dict[str, Any] | None = None) -> Gradients:
        with ExitStack() as trial:
            memo = trial.enter_context(borrowed(self.task.net)) if is_sharded(self.task.net) else {}
            twin = self._twin(jitter, memo)
            if compiling:
                twin.compile_training(**compiling)
            self._step(twin)
            return _pooled(twin)

    def _step(self, twin: Any) -> None:
        trainer = self.task.trainer
        batch = apply_to_collection(self.batch, Tensor, Tensor.clone)
        seed_global_generators("trial step", device=twin.device)
        before = _generator_states(twin.device)
        with trainer.precision_plugin.train_step_context(), as_under_ddp(trainer.model):
            if not twin.automatic_optimization:  # its step would move the real optimizer
                output = twin.loss(batch)
            elif is_param_in_hook_signature(twin.training_step, "batch_idx", min_args=2):
                output = twin.training_step(batch, self.batch_idx)
            else:
                output = twin.training_step(batch)
        self.draws = not all(map(torch.equal, before, _generator_states(twin.device)))
        if output is None:
            raise ValueError("the first training step gives no loss by which to check it")
        (output["loss"] if isinstance(output, Mapping) else output).backward()

    def _twin(self, jitter: float, memo: dict[int, Any]) -> Any:
        twin: Any = copy.deepcopy(self.task, memo)
        twin.trainer, twin.log = self.task.trainer, lambda *args, **kwargs: None
        if self.late:
            advance_to_the_end(twin.net)
        of_rules = set(policy_parameters(twin.net).values())
        seed_global_generators("trial weights", device=twin.device)
        for parameter in filter(lambda p: p.requires_grad, twin.parameters()):
            entries = local(parameter)
            if parameter in of_rules or not entries.any():  # a closed gate would hide the rest
                entries.add_(torch.randn_like(entries), alpha=0.02)
            entries.mul_(1 + jitter * torch.randn_like(entries))
        return twin


def _generator_states(device: torch.device) -> list[Tensor]:
    own = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *own]


def _pooled(task: Any) -> Gradients:
    """Small ones are joined with their likes in other blocks, since a few entries are noisy."""
    parts = defaultdict(list)
    for name, parameter in task.named_parameters():
        if parameter.requires_grad:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            pool = re.sub(r"\.\d+\.", ".*.", name) if parameter.numel() < _FEW_ENTRIES else name
            parts[pool].append(local(gradient).to_dense().flatten().cpu())
    return {name: torch.cat(gradients) for name, gradients in parts.items()}


def _distances(eager: Gradients, other: Gradients) -> dict[str, float]:
    """All that is kept of a trial, as its gradients are as large as the network."""
    return {name: (other[name] - gradient).norm().item() for name, gradient in eager.items()}


def _difference(
    eager: Gradients, noises: list[dict[str, float]], errors: dict[str, float], tolerance: float
) -> str | None:
    sizes = {name: gradient.norm().item() for name, gradient in eager.items()}
    # Some gradients are zero but for rounding, such as that of a bias before a BatchNorm.
    floor = 0.01 * torch.tensor([*sizes.values()]).nanmedian().item()
    for name, size in reversed(sizes.items()):  # from the head, where backward starts
        error, noise = errors[name], max(noise[name] for noise in noises)
        allowed = _TIMES_THE_NOISE * noise + tolerance * (size + floor)
        if math.isfinite(allowed) and not error <= allowed:
            return f"the gradient of {name} is off by {error:.3g}, and its norm is {size:.3g}"
    return None
