"""A recipe's speed with and without its input pipeline, and what its rule costs."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from orthores.doctor.findings import Finding
from orthores.residual.installing import apply_policy
from orthores.residual.rules.basic import Linear
from orthores.residual.site import advance
from orthores.runs.experiment import Experiment
from orthores.runs.hardware import autocast
from orthores.training.task import Task

_WARM_UP_STEPS, _MIN_ROUNDS = 2, 3
# A GPU works ahead of its host, which a wait after every step would hide.
_STEPS_A_LAP = {"cpu": 1, "cuda": 10, "mps": 5}


def batches(experiment: Experiment) -> Iterator[Any]:
    """Training batches without end: loaded, uploaded and augmented."""
    data, device = experiment.data.for_trainer(), experiment.hardware.device
    for batch in chain.from_iterable(repeat(data.train_dataloader())):
        yield data.on_after_batch_transfer(data.transfer_batch_to_device(batch, device, 0), 0)


def loss_of(task: Task, batch: Any, precision: str) -> Tensor:
    with autocast(task.device.type, precision):
        return task.loss(batch)


def measure_speed(experiment: Experiment, backend: str | None, seconds: float) -> Iterator[Finding]:
    """Times three loops in turns. Without a `backend` they are eager."""
    device, stream = experiment.hardware.device, batches(experiment)
    fixed = next(stream)
    ruled, linear = copy.deepcopy(experiment.task), copy.deepcopy(experiment.task)
    apply_policy(linear.net, Linear())
    step, linear_step = (_stepper(task, experiment, backend) for task in (ruled, linear))
    loops = [lambda: step(next(stream)), lambda: step(fixed), lambda: linear_step(fixed)]
    fed, bare, baseline = _time_in_turns(loops, device, seconds)

    size, unit = experiment.plan.device_batch, experiment.data.unit
    how = (
        f"{experiment.label['arch']}, {experiment.hardware.precision}, device batch {size}, "
        f"{'compiled' if backend else 'eager'}"
    )
    for name, times in ("with", fed), ("without", bare):
        speed = size * experiment.data.units_per_example / statistics.median(times)
        text, values = f"{speed:,.0f} {unit}/s ({how})", {f"{unit}_per_second": speed}
        yield Finding(f"speed {name} the input pipeline", "measured", text, dict(values))
    extra = [ours / theirs - 1 for ours, theirs in zip(bare, baseline, strict=True)]
    low, median, high = statistics.quantiles(extra, n=4, method="inclusive")
    yield Finding(
        "the rule's overhead",
        "measured",
        f"{median:+.1%} a step for {experiment.label['policy']} over the linear rule (quartiles "
        f"{low:+.1%} to {high:+.1%}, {len(extra)} pairs)",
        {"overhead": median, "first_quartile": low, "third_quartile": high},
    )


def _stepper(task: Task, experiment: Experiment, backend: str | None) -> Callable[[Any], None]:
    length = experiment.length
    task.to(experiment.hardware.device)
    advance(task.net, step=0, total_steps=length.steps, steps_per_epoch=length.steps_per_epoch)
    if backend:
        task.compile_training(backend=backend)
    optimizer = task.build_optimizer()
    for group in optimizer.param_groups:
        group["lr"] = 0.0  # the same work, on weights that cannot diverge

    def step(batch: Any) -> None:
        loss_of(task, batch, experiment.hardware.precision).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _time_in_turns(
    loops: list[Callable[[], None]], device: torch.device, seconds: float
) -> list[list[float]]:
    """Each loop's seconds a step, lap by lap."""
    synchronize = torch.get_device_module(device).synchronize

    def lap(loop: Callable[[], None], steps: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            loop()
        synchronize()
        return (time.perf_counter() - start) / steps

    for loop in loops:
        lap(loop, _WARM_UP_STEPS)
    times: list[list[float]] = [[] for _ in loops]
    turns, end = list(zip(loops, times, strict=True)), time.perf_counter() + seconds
    while len(times[0]) < _MIN_ROUNDS or time.perf_counter() < end:
        for loop, laps in turns:
            laps.append(lap(loop, _STEPS_A_LAP.get(device.type, 1)))
        turns.reverse()  # so that none always inherits another's caches
    return times
