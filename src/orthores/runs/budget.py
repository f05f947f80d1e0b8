"""A run's length as tokens, tokens a parameter or FLOPs."""

import warnings

from torch import nn

from orthores.data.base import DataModule
from orthores.data.plan import BatchPlan
from orthores.data.summary import DataSummary
from orthores.errors import InputError
from orthores.residual.site import policy_parameters
from orthores.runs.config import Budget
from orthores.training.schedules import RunLength
from orthores.training.task import Task, training_flops


def backbone_size(net: nn.Module) -> int:
    """Its parameters without the rule's, so that all rules count the same."""
    own = set(policy_parameters(net).values())
    return sum(parameter.numel() for parameter in net.parameters() if parameter not in own)


def length_within(
    budget: Budget, task: Task, data: DataModule, summary: DataSummary, plan: BatchPlan
) -> tuple[RunLength, str]:
    """The nearest whole number of steps, and a sentence on how they were counted."""
    ((kind, amount),) = budget.given.items()
    key, unit, size = f"budget.{kind}", data.unit, backbone_size(task.net)
    if kind != "flops" and unit != "tokens":
        raise InputError(f"{key}: this data has {unit}, not tokens; use budget.flops", key=key)
    tokens = plan.global_batch * data.units_per_example
    if kind == "flops":
        try:
            a_step = plan.global_batch * training_flops(task, summary.example_batch)
        except InputError as error:
            raise InputError(f"{key}: {error}; give the length another way", key=key) from error
        counted = f"{amount:g} FLOPs under this rule"
    elif kind == "tokens":
        a_step, counted = tokens, f"{amount:,.0f} tokens"
    else:
        counted = (
            f"{amount:g} tokens for each of {size:,} parameters (with the embedding and the head, "
            "without the rule's)"
        )
        amount, a_step = amount * size, tokens
    if (steps := round(amount / a_step)) < 1:
        raise InputError(f"{key}: {counted} is less than one step", key=key)
    if unit == "tokens" and steps > plan.steps_per_epoch:
        warnings.warn(
            f"{key}: the text will repeat, as {steps:,} steps read it "
            f"{steps / plan.steps_per_epoch:.3g} times",
            stacklevel=1,
        )
    sentence = f"A budget of {counted} gives {steps:,} steps of {tokens:,} {unit}."
    return RunLength(steps, plan.steps_per_epoch), sentence
