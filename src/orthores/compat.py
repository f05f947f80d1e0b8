"""The private names of other libraries that we lean on.

None has a fallback. If a library drops one, the function that needs it raises and names it.
"""

import atexit
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

FUSED_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
SOFTMAX = torch.ops.aten._softmax


def _replace(owner: Any, name: str, value: object) -> None:
    """A plain assignment would go on working, to no effect, once the name is gone."""
    getattr(owner, name)
    setattr(owner, name, value)


def require_transfer_hook(module_class: type) -> None:
    """A Task overrides this method. Without it, the override would never be called."""
    module_class._on_before_batch_transfer  # type: ignore[attr-defined]  # noqa: B018


def has_native_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8 or torch.version.hip is not None
    return device.type == "cpu" and _cpu_has_bf16()


@cache
def _cpu_has_bf16() -> bool:
    cpu_info = Path("/proc/cpuinfo")
    return cpu_info.exists() and "_bf16" in cpu_info.read_text()


def in_functorch_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_batched_gradient(tensor: Tensor) -> bool:
    """As under `is_grads_batched`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def watching_operations(see: Callable[..., None]) -> AbstractContextManager[object]:
    """Calls `see(operation, args, kwargs, result)` after each operation on tensors."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            result = func(*args, **kwargs or {})
            see(func, args, kwargs or {}, result)
            return result

    return Watching()


def fake_tensors() -> AbstractContextManager[object]:
    """Within, new tensors take no memory. Unlike meta ones, they get a device's kernels."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside torch.compile's wrapper, if this is one."""
    dynamo = sys.modules.get("torch._dynamo")  # slow to import, and loaded by any compiling
    return module._orig_mod if dynamo and isinstance(module, dynamo.OptimizedModule) else None


def allow_recompiling(times: int) -> None:
    """Once a function has too many graphs, the compiler would leave further calls eager."""
    import torch._dynamo

    for name in "recompile_limit", "accumulated_recompile_limit":
        _replace(torch._dynamo.config, name, max(times, getattr(torch._dynamo.config, name)))


def as_under_ddp(model: nn.Module | None) -> AbstractContextManager[object]:
    """Within DDP's forward, the compiler cuts its graphs to overlap them with communication."""
    is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
    return model._inside_ddp_forward() if is_wrapped else nullcontext()  # type: ignore[union-attr, operator]


def rebuild_ddp(strategy: Any) -> None:
    """DDP averages only the parameters that were trainable when it was built."""
    strategy.model._remove_autograd_hooks()
    strategy.model = strategy.lightning_module
    strategy.configure_ddp()


def allow_clipping(optimizer: Any) -> None:
    """Lightning raises on clipping for an optimizer that unscales float16 gradients by itself."""
    optimizer._step_supports_amp_scaling = False


@contextmanager
def skipping_on_device(optimizer: Any) -> Iterator[None]:
    """Has a GradScaler hand its overflow flag to a fused optimizer, and not read it itself."""
    before = optimizer._step_supports_amp_scaling
    optimizer._step_supports_amp_scaling = True
    try:
        yield
    finally:
        optimizer._step_supports_amp_scaling = before


def build_ddp_on_default_stream(strategy: Any) -> None:
    """Lightning takes a side stream, on which every later backward pass would have to wait."""

    def wrap(model: nn.Module) -> nn.Module:
        devices = strategy.determine_ddp_device_ids()
        return nn.parallel.DistributedDataParallel(model, devices, **strategy._ddp_kwargs)

    _replace(strategy, "_setup_model", wrap)


def leave_signals_alone(trainer: Any) -> None:
    """Lightning's SIGTERM handler starts a collective of its own, which can hang other ranks."""
    _replace(trainer._signal_connector, "register_signal_handlers", lambda: None)
    # So no flag needs passing on, for which every batch would wait for the device.
    _replace(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None)


def skip_collective_exit() -> None:
    """At exit Lightning ends NCCL together with the other ranks, which an error has lost."""
    module = sys.modules["lightning.fabric.utilities.distributed"]
    atexit.unregister(module._destroy_dist_connection)


def recount_batches(checkpoint: dict[str, Any], old_passes: int, new_passes: int) -> None:
    """A checkpoint's place in its epoch is a count of batches, not of optimizer steps."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    for counts in progress["total"], progress["current"]:
        added = counts["ready"] // old_passes * (new_passes - old_passes)
        counts.update({stage: count + added for stage, count in counts.items()})


def reopen_epoch(checkpoint: dict[str, Any]) -> None:
    """Lightning counts the epoch in which a run ended as a whole one."""
    progress = checkpoint["loops"]["fit_loop"]["epoch_progress"]
    for counts in progress["total"], progress["current"]:
        counts["processed"] = counts["completed"] = counts["started"] - 1


def replaces_samplers(trainer: Any) -> bool:
    """Whether the Trainer will share each loader between the ranks by itself."""
    connector = trainer._accelerator_connector
    return connector.use_distributed_sampler and connector.is_distributed


def align_logging_step(trainer: Any) -> None:
    """`self.log` has its own count, which loses a step when a run resumes after a validation."""
    _replace(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step)


def reduction_of(metric: Any, state: str) -> Callable[[Tensor], Tensor] | None:
    """What a Metric does to the stacked states of all ranks."""
    return metric._reductions[state]


def continue_wandb_run(logger: Any, run_id: str) -> None:
    """Unless the user chose an id."""
    logger._wandb_init["id"] = logger._wandb_init["id"] or run_id


def use_file_writer(writer: Any, get: Callable[[], Any]) -> None:
    """Have a SummaryWriter send its events to what `get` returns."""
    _replace(writer, "_get_file_writer", get)


def write_summary(writer: Any, summary: Any, step: int | None) -> None:
    """Several values as one TensorBoard event."""
    writer._get_file_writer().add_summary(summary, step)


def resolved_parameters(target: Callable[..., object]) -> list[Any]:
    """A signature with its docstring's help, followed through `**options` to their receiver."""
    from jsonargparse._parameter_resolvers import get_signature_parameters

    return get_signature_parameters(target)


def text_reader(cls: type) -> Callable[[str], Any] | None:
    """How jsonargparse reads a value of this class from text, as it does a timedelta."""
    from jsonargparse.typing import get_registered_type

    registered = get_registered_type(cls)
    return registered.deserializer if registered else None
