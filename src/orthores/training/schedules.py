"""Learning rates as functions of the optimizer step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from orthores.errors import InputError

__all__ = ["MultiStep", "Schedule", "WarmupCosine"]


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
        final_lr: The rate at the end of the run.
    """

    def __init__(self, *, warmup_epochs: float = 0.0, final_lr: float = 0.0) -> None:
        for name, value in ("warmup_epochs", warmup_epochs), ("final_lr", final_lr):
            if not value >= 0:
                raise InputError(f"{name} must be 0 or more, not {value}")
        self.warmup_epochs, self.final_lr = warmup_epochs, final_lr

    def rate(self, step: int, *, peak: float, total_steps: int, steps_per_epoch: int) -> float:
        warmup = round(self.warmup_epochs * steps_per_epoch)
        if step < warmup:
            return peak * (step + 1) / warmup
        elapsed = (step - warmup) / max(1, total_steps - warmup)
        return self.final_lr + (peak - self.final_lr) * (1 + math.cos(math.pi * elapsed)) / 2


class MultiStep(Schedule):
    """A constant rate that drops at given epochs.

    Args:
        milestones: The epochs, from 0, that start with a lower rate. [] keeps the rate constant.
        decay: The factor applied at each milestone.
    """

    def __init__(self, *, milestones: Sequence[int] = (), decay: float = 0.1) -> None:
        if any(milestone < 1 for milestone in milestones):
            raise InputError(f"milestones must be epochs, 1 or more, not {list(milestones)}")
        if not decay > 0:
            raise InputError(f"decay must be above 0, not {decay}")
        self.milestones, self.decay = tuple(milestones), decay

    def rate(self, step: int, *, peak: float, total_steps: int, steps_per_epoch: int) -> float:
        epoch = step // steps_per_epoch
        return peak * self.decay ** sum(epoch >= milestone for milestone in self.milestones)
