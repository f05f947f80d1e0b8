"""Loss, learning rate, gradient norm and speed, without waiting for the device at each step."""

import math
import statistics
import time
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor
from torch.optim import Optimizer

__all__ = ["TrainingMonitor"]


class DivergedError(RuntimeError):
    """The loss or the weights stopped being finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"{what} at step {step}")
        self.step = step


def log_to_all(trainer: Trainer, values: Mapping[str, float], step: int) -> None:
    """Log at `step`, the number of optimizer steps taken. `self.log` counts steps another way."""
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(values), step)


class TrainingMonitor(Callback):
    """Logs one point per optimizer step, and raises if the loss is not finite.

    The loss is the mean over all ranks and accumulated batches, and the gradient norm is taken
    before clipping. Points wait on the device and are written every `log_every_n_steps`.
    """

    def __init__(self) -> None:
        self._epoch_sum, self._epoch_steps = 0.0, 0
        self._speeds: list[float] = []
        self._pending: list[tuple[int, float, Tensor, Tensor]] = []
        self._losses: list[Tensor] = []
        self._stepped: tuple[float, Tensor] | None = None
        self._images, self._since = 0, time.perf_counter()

    @property
    def epoch_loss(self) -> float:
        """The mean over this epoch's points that have been written."""
        return self._epoch_sum / self._epoch_steps if self._epoch_steps else math.nan

    @property
    def images_per_second(self) -> float | None:
        """The median over the logged intervals, which leaves out start-up and validation."""
        return statistics.median(self._speeds) if self._speeds else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._images, self._since = 0, time.perf_counter()

    on_train_epoch_start = on_train_start

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        groups = optimizer.param_groups
        gradients = [p.grad for group in groups for p in group["params"] if p.grad is not None]
        self._stepped = float(groups[0]["lr"]), torch.nn.utils.get_total_norm(gradients)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._losses.append(outputs["loss"])  # already divided by the accumulation
        inputs = batch[0] if isinstance(batch, list | tuple) else batch
        self._images += extract_batch_size(inputs) * trainer.world_size
        if self._stepped is None:
            return
        rate, norm = self._stepped
        self._pending.append((trainer.global_step, rate, torch.stack(self._losses).sum(), norm))
        self._losses, self._stepped = [], None
        interval = max(1, trainer.log_every_n_steps)  # type: ignore[attr-defined]
        due = trainer.global_step % interval == 0
        if due or trainer.is_last_batch or trainer.should_stop:
            self.flush(trainer)
            now = time.perf_counter()
            self._speeds.append(self._images / (now - self._since))
            self._images, self._since = 0, now
            log_to_all(trainer, {"train/images_per_second": self._speeds[-1]}, trainer.global_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.flush(trainer)
        self._epoch_sum, self._epoch_steps = 0.0, 0

    def flush(self, trainer: Trainer) -> None:
        """Write the waiting points. Every rank must call this at the same step."""
        if not self._pending:
            return
        steps, rates, local_losses, norms = zip(*self._pending, strict=True)
        self._pending = []
        losses = trainer.strategy.reduce(torch.stack(local_losses).float()).tolist()
        self._epoch_sum += sum(losses)
        self._epoch_steps += len(losses)
        points = zip(steps, rates, losses, torch.stack(norms).tolist(), strict=True)
        for step, rate, loss, norm in points:
            log_to_all(
                trainer, {"train/loss": loss, "train/lr": rate, "train/grad_norm": norm}, step
            )
            if not math.isfinite(loss):
                raise DivergedError(f"the training loss is {loss}", step)

    def state_dict(self) -> dict[str, Any]:
        return {"speeds": self._speeds, "epoch": (self._epoch_sum, self._epoch_steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._speeds = list(state_dict["speeds"])
        self._epoch_sum, self._epoch_steps = state_dict.get("epoch", (0.0, 0))
