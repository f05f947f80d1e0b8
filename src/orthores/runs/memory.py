"""The memory that a rank would need, from an eager step on tensors that take none."""

import logging
import weakref
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from orthores.compat import fake_tensors, watching_operations
from orthores.models import attention
from orthores.residual.site import advance
from orthores.retrofitting.values import tensors_in
from orthores.runs.experiment import Experiment
from orthores.runs.hardware import autocast
from orthores.runs.sharding import find_units, parameters_to_shard


def estimate_memory(experiment: Experiment) -> dict[str, int]:
    """Bytes of tensors on the device, by what they are for. The task loses its weights."""
    task, hardware, length = experiment.task, experiment.hardware, experiment.length
    advance(task.net, step=0, total_steps=length.steps, steps_per_epoch=length.steps_per_epoch)
    with fake_tensors(), _without_logs():
        _make_fake(task)
        sharded = parameters_to_shard(task.net, task) if hardware.sharded else set()
        units = [sharded.intersection(unit.parameters()) for unit in find_units(task.net, sharded)]
        trained = [p for p in task.parameters() if p.requires_grad]
        optimizer = task.build_optimizer()
        for parameter in trained:
            parameter.grad = torch.empty_like(parameter)
        optimizer.step()

        def held(parameter: Tensor, tensors: Iterable[Tensor]) -> int:
            return _size(tensors) // (hardware.world_size if parameter in sharded else 1)

        parts = {
            "weights": sum(held(p, [p]) for p in task.parameters()) + _size(task.buffers()),
            "gradients": sum(held(p, [p]) for p in trained),
            "the optimizer": sum(held(p, tensors_in(s)) for p, s in optimizer.state.items()),
        }
        if hardware.sharded:  # the network's own unit and two others, with their gradients
            largest = max(map(_size, units), default=0)
            parts["gathering"] = 2 * (_size(sharded.difference(*units)) + 2 * largest)
        elif hardware.world_size > 1:
            parts["DDP's buckets"] = parts["gradients"]
        if hardware.precision == "bf16-mixed":  # a unit is gathered in it, so autocast copies none
            _make_fake(task, in_bf16=set().union(*units))
        with (
            _Kernels(fused_attention=True),
            mock.patch.object(attention, "MOST_TOKENS_WRITTEN_OUT", 0),
        ):
            parts["activations"] = _peak_of_a_pass(experiment)
        if hardware.device.type == "cpu":
            with _Kernels(fused_attention=False):
                extra = _peak_of_a_pass(experiment) - parts["activations"]
            parts |= {"attention on a CPU": extra} if extra > 0 else {}
        return parts


@contextmanager
def _without_logs() -> Iterator[None]:
    """torch logs a traceback for an operation that fails on fake tensors, and raises it too."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


class _Kernels(TorchFunctionMode):
    """Replaces operations by others that keep as much as the device's would."""

    def __init__(self, *, fused_attention: bool) -> None:
        super().__init__()
        self.fused_attention = fused_attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.fused_attention and func is functional.scaled_dot_product_attention:
            kwargs = kwargs | {"dropout_p": 0.0}  # for which the CPU keeps the whole matrix
            if len(args) > 4:
                args = *args[:4], kwargs.pop("dropout_p"), *args[5:]
        if getattr(func, "__name__", "") == "_grouped_mm":  # which has no fake kernel for float32
            rows, experts = args[:2]
            return rows @ experts[0]
        return func(*args, **kwargs)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def _make_fake(task: nn.Module, in_bf16: Collection[Tensor] = frozenset()) -> None:
    fakes: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for module in task.modules():
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, real in own:
            fake = torch.empty(real.shape, dtype=torch.bfloat16 if real in in_bf16 else real.dtype)
            if isinstance(real, nn.Parameter):
                fake = nn.Parameter(fake, real.requires_grad)
            setattr(module, name, fakes.setdefault(real, fake))


def _peak_of_a_pass(experiment: Experiment) -> int:
    task = experiment.task
    sizes = {id(tensor.untyped_storage()): 0 for tensor in (*task.parameters(), *task.buffers())}
    alive = peak = 0

    def free(key: int) -> None:
        nonlocal alive
        alive -= sizes.pop(key)

    def note(operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        nonlocal alive, peak
        for storage in (tensor.untyped_storage() for tensor in tensors_in(result)):
            if id(storage) not in sizes:
                sizes[id(storage)] = storage.nbytes()
                weakref.finalize(storage, free, id(storage))
                alive += storage.nbytes()
        peak = max(peak, alive)

    def full_size(rows: Tensor) -> Tensor:
        return torch.empty(experiment.plan.device_batch, *rows.shape[1:], dtype=rows.dtype)

    for parameter in filter(lambda p: p.requires_grad, task.parameters()):
        parameter.grad = None
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with watching_operations(note):
        batch = apply_to_collection(experiment.summary.example_batch, Tensor, full_size)
        with autocast("cpu", experiment.hardware.precision):
            loss = task.loss(batch)
        loss.backward()
    return peak
