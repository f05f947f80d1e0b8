"""Learning rates as functions of the optimizer step."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from orthores.errors import InputError


@dataclass(frozen=True)
class RunLength:
    steps: int
    steps_per_epoch: int

    @classmethod
    def within(cls, steps_per_epoch: int, max_epochs: int | None, max_steps: int) -> "RunLength":
        """The shorter of a Trainer's two limits, where None and -1 mean no limit."""
        limits = [n for n in ((max_epochs or -1) * steps_per_epoch, max_steps) if n > 0]
        if not limits:
            raise InputError("the schedule needs the run's length: set max_epochs or max_steps")
        return cls(min(limits), steps_per_epoch)

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)


class Schedule(ABC):
    """The learning rate over a run."""

    @abstractmethod
    def rate(self, step: int, *, peak: float, total_steps: int, steps_per_epoch: int) -> float:
        """The rate of optimizer step `step`, from 0. `peak` is the optimizer's `lr`."""


class WarmupCosine(Schedule):
    """Linear warm-up, then half a cosine down to the final rate.

    Args:
        warmup_epochs: The length of the warm-up; may be a fraction.
        warmup_steps: The length of the warm-up in optimizer steps. Replaces `warmup_epochs`.
        final_lr: The rate at the end of the run.
    """

    def __init__(
        self, *, warmup_epochs: float = 0.0, warmup_steps: int | None = None, final_lr: float = 0.0
    ) -> None:
        _check_not_negative(
            warmup_epochs=warmup_epochs, warmup_steps=warmup_steps, final_lr=final_lr
        )
        self.warmup_epochs, self.warmup_steps, self.final_lr = warmup_epochs, warmup_steps, final_lr

    def rate(self, step: int, *, peak: float, total_steps: int, steps_per_epoch: int) -> float:
        warmup = _warmup_length(self, steps_per_epoch)
        if step < warmup:
            return peak * (step + 1) / warmup
        elapsed = (step - warmup) / max(1, total_steps - warmup)
        return self.final_lr + (peak - self.final_lr) * (1 + math.cos(math.pi * elapsed)) / 2


class WarmupStableDecay(Schedule):
    """Linear warm-up, a constant rate, then a straight line down to the final rate.

    Args:
        warmup_epochs: The length of the warm-up; may be a fraction.
        warmup_steps: The length of the warm-up in optimizer steps. Replaces `warmup_epochs`.
        decay_fraction: The share of the run, at its end, over which the rate falls.
        decay_steps: The length of the decay in optimizer steps. Replaces `decay_fraction`.
        final_lr: The rate at the end of the run.
    """

    def __init__(
        self,
        *,
        warmup_epochs: float = 0.0,
        warmup_steps: int | None = None,
        decay_fraction: float = 0.2,
        decay_steps: int | None = None,
        final_lr: float = 0.0,
    ) -> None:
        _check_not_negative(
            warmup_epochs=warmup_epochs,
            warmup_steps=warmup_steps,
            decay_steps=decay_steps,
            final_lr=final_lr,
        )
        if not 0 <= decay_fraction <= 1:
            raise InputError(f"decay_fraction must be between 0 and 1, not {decay_fraction}")
        self.warmup_epochs, self.warmup_steps = warmup_epochs, warmup_steps
        self.decay_fraction, self.decay_steps, self.final_lr = decay_fraction, decay_steps, final_lr

    def decay_length(self, total_steps: int) -> int:
        """The steps of decay that were asked for. The warm-up may leave fewer."""
        if self.decay_steps is None:
            return round(self.decay_fraction * total_steps)
        return self.decay_steps

    def rate(self, step: int, *, peak: float, total_steps: int, steps_per_epoch: int) -> float:
        warmup = _warmup_length(self, steps_per_epoch)
        if step < warmup:
            return peak * (step + 1) / warmup
        start = max(warmup, total_steps - self.decay_length(total_steps))
        elapsed = max(0, step - start) / max(1, total_steps - start)
        return peak + (self.final_lr - peak) * elapsed


class MultiStep(Schedule):
    """A constant rate that drops at given epochs or steps.

    Args:
        milestones: The epochs, from 0, that start with a lower rate. [] keeps the rate constant.
        milestone_steps: The optimizer steps, from 0, that do so. Replaces `milestones`.
        decay: The factor applied at each milestone.
    """

    def __init__(
        self,
        *,
        milestones: Sequence[int] = (),
        milestone_steps: Sequence[int] | None = None,
        decay: float = 0.1,
    ) -> None:
        if any(milestone < 1 for milestone in milestones):
            raise InputError(f"milestones must be epochs, 1 or more, not {list(milestones)}")
        if milestone_steps and min(milestone_steps) < 1:
            raise InputError(f"milestone_steps must be 1 or more, not {list(milestone_steps)}")
        if not decay > 0:
            raise InputError(f"decay must be above 0, not {decay}")
        self.milestones, self.decay = tuple(milestones), decay
        self.milestone_steps = None if milestone_steps is None else tuple(milestone_steps)

    def rate(self, step: int, *, peak: float, total_steps: int, steps_per_epoch: int) -> float:
        drops = self.milestone_steps
        if drops is None:
            drops = tuple(epoch * steps_per_epoch for epoch in self.milestones)
        return peak * self.decay ** sum(step >= drop for drop in drops)


def _check_not_negative(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not value >= 0:
            raise InputError(f"{name} must be 0 or more, not {value}")


def _warmup_length(schedule: WarmupCosine | WarmupStableDecay, steps_per_epoch: int) -> int:
    if schedule.warmup_steps is None:
        return round(schedule.warmup_epochs * steps_per_epoch)
    return schedule.warmup_steps


def warn_of_cut_schedule(schedule: Schedule, length: RunLength, restarts: list[int]) -> None:
    """Warn if the run, or its shortest part between restarts, is too short for the schedule."""
    steps = min(end - start for start, end in pairwise([0, *restarts, length.steps]))
    spans = {"steps": steps, "epochs": steps / length.steps_per_epoch}

    def warn(unit: str, fault: str) -> None:
        what = f"a restarted part of {spans[unit]:g} {unit}" if restarts else "the run"
        warnings.warn(f"{what} {fault}", stacklevel=3)

    # By attribute, so that a user's schedule with the same options is covered too.
    unit, warmup = "steps", getattr(schedule, "warmup_steps", None)
    if warmup is None:
        unit, warmup = "epochs", getattr(schedule, "warmup_epochs", 0)
    if warmup >= spans[unit]:
        warn(unit, f"ends within its warm-up of {warmup:g} {unit}")
    elif isinstance(schedule, WarmupStableDecay):
        left = steps - _warmup_length(schedule, length.steps_per_epoch)
        decay = schedule.decay_length(steps)
        if left < decay:
            warn("steps", f"has only {left} steps after its warm-up for a decay of {decay}")

    unit, milestones = "steps", getattr(schedule, "milestone_steps", None)
    if milestones is None:
        unit, milestones = "epochs", getattr(schedule, "milestones", ())
    if late := [milestone for milestone in milestones if milestone >= spans[unit]]:
        warn(unit, f"ends before the schedule's milestones {late}")
