"""The optimizer and its scheduler, with the restarts that a Switch asks for."""

import bisect
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from orthores.compat import allow_clipping
from orthores.errors import InputError
from orthores.residual.installing import idle_switch, refuse_idle_switch
from orthores.residual.policy import Policy, walk
from orthores.residual.rules.fade import Fade
from orthores.residual.rules.scheduled import Switch
from orthores.training.combined import CombinedOptimizer, parts_of
from orthores.training.groups import (
    DEFAULT,
    RULES,
    ParameterGroup,
    Share,
    optimizer_class,
    share_out,
)
from orthores.training.muon import Muon
from orthores.training.schedules import RunLength, Schedule

OptimizerFactory = Callable[[Any], Optimizer]


def build_optimizer(
    net: nn.Module,
    factory: OptimizerFactory,
    *,
    groups: Mapping[str, ParameterGroup] = {},
    layer_decay: float | None = None,
    decay_policy: bool = False,
    extra: Mapping[str, nn.Parameter] = {},
    policy_lr_scale: float = 1.0,
    check: bool = False,
) -> Optimizer:
    """One optimizer for the network. Its first group has the base rate, and may be empty.

    Args:
        net: The network.
        factory: Makes the main optimizer from parameters: `partial(torch.optim.AdamW, lr=1e-3)`.
        groups: Other settings for some parameters. The first group that fits takes a parameter.
        layer_decay: The factor on the rate for each block further from the head.
        decay_policy: Apply weight decay to all of a rule's parameters, not only those it marks.
        extra: Parameters outside the network, by name. Layer decay leaves them at the full rate.
        policy_lr_scale: A factor on the rate of a rule's parameters, in whatever group they are.
        check: Raise InputError if the first step would fail. Only stand-ins are stepped.
    """
    refuse_idle_switch(net)
    shares = share_out(net, groups, layer_decay, decay_policy, extra, policy_lr_scale)
    if check:
        _try_a_step(shares, factory, groups)
    parts = list(_build_parts(shares, factory, groups).values())
    optimizer = parts[0] if len(parts) == 1 else CombinedOptimizer(parts)
    allow_clipping(optimizer)
    return optimizer


def _try_a_step(
    shares: list[Share], factory: OptimizerFactory, groups: Mapping[str, ParameterGroup]
) -> None:
    shares = [replace(share, parameters=[*map(_stand_in, share.parameters)]) for share in shares]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        parts = _build_parts(shares, factory, groups)
        for key, part in parts.items():
            if part.defaults.get("capturable"):  # which needs a GPU
                continue
            with _refusal_of(key, type(part)):
                # Only an optimizer on its own is given the closure.
                part.step(*([lambda: 0.0] if len(parts) == 1 else []))


def _stand_in(parameter: nn.Parameter) -> nn.Parameter:
    stand_in = nn.Parameter(torch.zeros([min(size, 2) for size in parameter.shape], device="cpu"))
    stand_in.grad = torch.zeros_like(stand_in)
    return stand_in


def _build_parts(
    shares: list[Share], factory: OptimizerFactory, groups: Mapping[str, ParameterGroup]
) -> dict[str, Optimizer]:
    """The main optimizer, and one for each group with a class or options, by their config keys."""
    apart = {name: group for name, group in groups.items() if group.optimizer or group.options}
    main = _build_part("optimizer", factory, [s for s in shares if s.group not in apart], groups)
    lr, decay = main.param_groups[0]["lr"], main.param_groups[0].get("weight_decay", 0.0)
    if not lr and any(group.lr for group in groups.values()):
        raise InputError(
            "optimizer.lr must be above 0, because the schedule scales every group relative to it; "
            "to hold parameters still, give their group lr 0"
        )
    parts = {"optimizer": main}
    for name, group in apart.items():
        options = {k: tuple(v) if isinstance(v, list) else v for k, v in group.options.items()}
        if group.optimizer:
            cls: Callable[..., Optimizer] = optimizer_class(group.optimizer)
            own = partial(cls, lr=lr, **options)
        else:
            own = partial(factory, **options)
        key, own_shares = f"groups.{name}", [share for share in shares if share.group == name]
        parts[key] = _build_part(key, own, own_shares, groups, inherited_decay=decay)
    return parts


def _build_part(
    key: str,
    factory: OptimizerFactory,
    shares: list[Share],
    groups: Mapping[str, ParameterGroup],
    inherited_decay: float | None = None,
) -> Optimizer:
    parameters = [parameter for share in shares for parameter in share.parameters]
    cls = factory.func if isinstance(factory, partial) else factory
    if cls in (Muon, torch.optim.Muon) and any(parameter.ndim != 2 for parameter in parameters):
        raise InputError(
            f"{key}: Muon takes only matrices, so it needs a group with ndim 2 and another "
            "optimizer for the rest, as in configs/optimizers/muon.yaml"
        )
    with _refusal_of(key, cls):
        if parameters and _may_fuse(factory, parameters[0].device):
            factory = partial(factory, fused=True)  # type: ignore[call-arg]
        optimizer = factory([{"params": share.parameters, "name": share.name} for share in shares])
    # Only now is the rate known that the factory gives.
    for share, settings in zip(shares, optimizer.param_groups, strict=True):
        if inherited_decay is not None and "weight_decay" in settings:
            settings["weight_decay"] = inherited_decay
        if group := groups.get(share.group):
            _apply_group(share.group, group, settings)
        if (scale := share.layer_scale * share.policy_scale) != 1:
            settings["lr"] = settings["lr"] * scale
        if share.undecayed_rules:
            settings["weight_decay"] = 0.0
    return optimizer


def _apply_group(name: str, group: ParameterGroup, settings: dict[str, Any]) -> None:
    if group.lr is not None:
        settings["lr"] = float(group.lr)
    if group.lr_scale is not None:
        settings["lr"] = settings["lr"] * float(group.lr_scale)
    if group.weight_decay and "weight_decay" not in settings:
        raise InputError(f"groups.{name}.weight_decay: the group's optimizer has no weight decay")
    if group.weight_decay is not None:
        settings["weight_decay"] = float(group.weight_decay)


@contextmanager
def _refusal_of(key: str, cls: object) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RuntimeError, LookupError, AssertionError) as error:
        raise InputError(f"{key}: {getattr(cls, '__name__', cls)}: {error}") from error


def _may_fuse(factory: OptimizerFactory, device: torch.device) -> bool:
    cls = factory.func if isinstance(factory, partial) else factory
    if cls not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return False
    options = factory.keywords if isinstance(factory, partial) else {}
    undecided = options.get("fused") is None and options.get("foreach") is None
    return undecided and not options.get("differentiable") and device.type in ("cpu", "cuda")


def describe_groups(optimizer: Optimizer) -> list[str]:
    """A line for each group that has parameters."""
    members = [(part, group) for part in parts_of(optimizer) for group in part.param_groups]
    lines = []
    for index, (part, group) in enumerate(members):
        if tensors := group["params"]:
            lines.append(
                f"{group.get('name', index)}: {type(part).__name__}, "
                f"{_counted(len(tensors), 'tensor')}, "
                f"{_counted(sum(tensor.numel() for tensor in tensors), 'parameter')}, "
                f"lr {float(group.get('initial_lr', group['lr'])):g}, "
                f"weight decay {group.get('weight_decay', 0):g}"
            )
    return lines


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def group_rates(optimizer: Optimizer) -> dict[str, float]:
    """The tags to log: the base rate and, if the user set any other, each group's."""
    rates = {"train/lr": float(optimizer.param_groups[0]["lr"])}
    named = [group for group in optimizer.param_groups if "name" in group and group["params"]]
    peaks = {float(group.get("initial_lr", group["lr"])) for group in named}
    if len(peaks) > 1 or any(g["name"] not in (DEFAULT, f"{DEFAULT}/{RULES}") for g in named):
        rates |= {f"lr/{group['name']}": float(group["lr"]) for group in named}
    return rates


def restart_steps(policy: Policy, length: RunLength) -> list[int]:
    """The steps at which the optimizer and the schedule start afresh."""
    switches = [part for part in walk(policy) if isinstance(part, Switch)]
    for switch in switches:
        if switch.first_step(length.steps_per_epoch) >= length.steps:
            unit, count = ("step", length.steps) if switch.step else ("epoch", length.epochs)
            raise InputError(
                f"model.policy: the Switch at {switch.moment} would never happen in a run of "
                f"{count} {unit}s; lower its {unit} or raise trainer.max_{unit}s"
            )
    if fault := idle_switch(policy, None, length.steps_per_epoch):
        raise InputError(f"model.policy: {fault}")
    for fade in (part for part in walk(policy) if isinstance(part, Fade)):
        if (fade.steps or 0) >= length.steps:
            warnings.warn(
                f"model.policy: the Fade takes {fade.steps} steps, so this run of {length.steps} "
                "ends before the fade is complete",
                stacklevel=2,
            )
    return restarts_of(policy, length.steps_per_epoch)


def restarts_of(policy: Policy, steps_per_epoch: int | None) -> list[int]:
    switches = (part for part in walk(policy) if isinstance(part, Switch) and part.restart)
    return sorted({switch.first_step(steps_per_epoch or sys.maxsize) for switch in switches})


def build_scheduler(
    optimizer: Optimizer, schedule: Schedule, length: RunLength, restarts: list[int]
) -> LambdaLR:
    """Scales every group by the schedule's rate over the base rate."""
    starts, ends = [0, *restarts], [*restarts, length.steps]
    peak = float(optimizer.param_groups[0]["lr"])

    def factor(step: int) -> float:
        part = bisect.bisect_right(restarts, step)
        rate = schedule.rate(
            step - starts[part],
            peak=peak,
            total_steps=ends[part] - starts[part],
            steps_per_epoch=length.steps_per_epoch,
        )
        return rate / peak if peak else 0.0

    return _Scheduler(optimizer, factor)


class _Scheduler(LambdaLR):
    """A group that the optimizer gains later follows the schedule from the rate that it brings."""

    def get_lr(self) -> list[Any]:
        factor, groups = self.lr_lambdas[0], self.optimizer.param_groups
        for group in groups:
            if "initial_lr" not in group:
                group["initial_lr"] = group["lr"] / (factor(self.last_epoch - 1) or 1)
        now = factor(self.last_epoch)
        return [group["initial_lr"] * now for group in groups]


def length_of(trainer: Trainer) -> RunLength:
    """The run's length under a Trainer that `fit` did not set up."""
    datamodule = getattr(trainer, "datamodule", None)
    if datamodule is None:
        trainer.fit_loop.setup_data()
        batches = trainer.num_training_batches
    else:
        # That would also start the loader, before a resumed run knows its step.
        batches = sized_len(datamodule.train_dataloader()) or math.inf
        limit = trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else batches * limit
    if batches == math.inf:  # a stream of batches
        if trainer.max_steps < 1:
            raise InputError("the schedule needs the run's length: set max_steps for a stream")
        return RunLength(trainer.max_steps, trainer.max_steps)
    per_epoch = math.ceil(int(batches) / trainer.accumulate_grad_batches)
    return RunLength.within(per_epoch, trainer.max_epochs, trainer.max_steps)


def known_length(trainer: Trainer) -> dict[str, int | None]:
    """`Progress`'s two lengths, once training has started."""
    total = trainer.estimated_stepping_batches
    per_epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    # Lightning gives infinity or -1 for a loader without a length and a run without an end.
    steps = {"total_steps": total, "steps_per_epoch": per_epoch}
    return {name: math.ceil(n) if 0 < n < math.inf else None for name, n in steps.items()}
