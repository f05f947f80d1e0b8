"""The private names of other libraries that we lean on. Each has a fallback for when it goes."""

import atexit
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def in_functorch_transform() -> bool:
    """True is the safe answer: it only costs speed."""
    if not hasattr(torch._C, "_are_functorch_transforms_active"):
        return True
    return torch._C._are_functorch_transforms_active()


def is_batched_gradient(tensor: Tensor) -> bool:
    """As under `is_grads_batched`. True is the safe answer."""
    is_batched = getattr(getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor", None)
    return is_batched is None or is_batched(tensor)


def has_forward_hooks(module: nn.Module) -> bool:
    hooks = getattr(module, "_forward_hooks", True), getattr(module, "_forward_pre_hooks", True)
    return bool(hooks[0] or hooks[1])


def uncompiled(module: nn.Module) -> nn.Module | None:
    """The module inside torch.compile's wrapper, if this is one."""
    return dict(module.named_children()).get("_orig_mod")


def allow_clipping(optimizer: Any) -> None:
    """Lightning refuses to clip for an optimizer that unscales float16 gradients by itself."""
    optimizer._step_supports_amp_scaling = False


@contextmanager
def skipping_on_device(optimizer: Any) -> Iterator[None]:
    """Has a GradScaler hand its overflow flag to a fused optimizer, and not read it itself."""
    before = getattr(optimizer, "_step_supports_amp_scaling", False)
    optimizer._step_supports_amp_scaling = True
    try:
        yield
    finally:
        optimizer._step_supports_amp_scaling = before


def leave_signals_alone(trainer: Any) -> None:
    """Lightning's SIGTERM handler starts a collective of its own, which can hang other ranks."""
    if connector := getattr(trainer, "_signal_connector", None):
        connector.register_signal_handlers = lambda: None
    # So no flag needs passing on, for which every batch would wait for the device.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def skip_collective_exit() -> None:
    """At exit Lightning ends NCCL together with the other ranks, which an error has lost."""
    module = sys.modules.get("lightning.fabric.utilities.distributed")
    if handler := getattr(module, "_destroy_dist_connection", None):
        atexit.unregister(handler)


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
    connector = getattr(trainer, "_accelerator_connector", None)
    return bool(connector and connector.use_distributed_sampler and connector.is_distributed)


def align_logging_step(trainer: Any) -> None:
    """`self.log` has its own count, which loses a step when a run resumes after a validation."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


class BeforeBatchTransfer:
    """Gives a LightningModule a hook that comes before those which transform and move a batch."""

    def before_batch_transfer(self) -> None:
        raise NotImplementedError

    def _on_before_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        self.before_batch_transfer()
        return super()._on_before_batch_transfer(batch, dataloader_idx)  # type: ignore[misc]


def continue_wandb_run(logger: Any, run_id: str) -> None:
    """Unless the user chose an id. Without this attribute, W&B starts another run."""
    arguments = getattr(logger, "_wandb_init", {})
    arguments["id"] = arguments.get("id") or run_id


def write_summary(writer: Any, summary: Any, step: int | None) -> None:
    """Several values as one TensorBoard event."""
    file_writer = getattr(writer, "_get_file_writer", lambda: writer.file_writer)()
    file_writer.add_summary(summary, step)


def resolved_parameters(target: Callable[..., object]) -> list[Any]:
    """A signature with its docstring's help, followed through `**options` to their receiver."""
    try:
        from jsonargparse._parameter_resolvers import get_signature_parameters
    except ImportError:
        return list(inspect.signature(target).parameters.values())
    return get_signature_parameters(target)
