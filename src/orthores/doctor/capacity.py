"""The largest device batch that fits in memory."""

import copy
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from orthores.doctor.findings import Finding
from orthores.doctor.speed import batches, loss_of
from orthores.models.rule_cost import saved_bytes
from orthores.residual.site import advance
from orthores.runs.experiment import Experiment
from orthores.runs.failures import is_out_of_memory

_NAME = "the largest device batch"
_LIMIT = 2**15
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


def measure_capacity(experiment: Experiment) -> list[Finding]:
    device, precision = experiment.hardware.device, experiment.hardware.precision
    task, batch = copy.deepcopy(experiment.task).to(device), next(batches(experiment))
    length = experiment.length
    advance(task.net, step=0, total_steps=length.steps, steps_per_epoch=length.steps_per_epoch)

    def loss_at(size: int) -> Tensor:
        return loss_of(task, _resized(batch, size), precision)

    if device.type != "cuda":  # the system would kill a process that tried too much
        if (memory := _host_memory()) is None:
            return [Finding(_NAME, "skipped", "this system does not say how much memory it has")]
        two, four = (saved_bytes(task, partial(loss_at, size)) for size in (2, 4))
        an_example = (four - two) // 2
        size = largest_that(lambda n: n * an_example <= memory / 2)
        text = f"about {size:,}, whose activations would fill half of {memory / 2**30:.0f} GiB"
        return [Finding(_NAME, "measured", text, {"device_batch": size})]

    optimizer = task.build_optimizer()

    def fits(size: int) -> bool:
        optimizer.zero_grad()
        torch.cuda.empty_cache()
        try:
            loss_at(size).backward()
            optimizer.step()
        except RuntimeError as error:
            if is_out_of_memory(error):
                return False
            raise
        return True

    # Trying cuDNN's kernels at every size would take minutes.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        size = largest_that(fits)
    text = f"{size:,}{' or more' if size == _LIMIT else ''} (eager, {precision})"
    return [Finding(_NAME, "measured", text, {"device_batch": size})]


def largest_that(fits: Callable[[int], bool]) -> int:
    """To within an eighth, from 2 up to the limit. 0 if not even 2 fit."""
    low, high = 0, 2
    while high <= _LIMIT and fits(high):
        low, high = high, 2 * high
    while 0 < low < _LIMIT and high - low > max(1, low // 8):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def _resized(batch: Any, size: int) -> Any:
    return apply_to_collection(
        batch, Tensor, lambda rows: rows[torch.arange(size, device=rows.device) % len(rows)]
    )


def _host_memory() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):  # no limit is written as `max`
        return min(memory, int(_MEMORY_LIMIT.read_text()))
    return memory
