"""Loss, rate, gradient norms, spikes and speed, without waiting for the device at each step."""

import math
import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from torch import Tensor, nn
from torch.optim import Optimizer

from orthores.errors import InputError
from orthores.training.groups import layers_of
from orthores.training.optimization import group_rates
from orthores.training.sharded import total_norm

# Under float16 the loss scaler skips a step that overflows. So many in a row are a divergence.
_MAX_OVERFLOWS = 20
_SPIKE_WINDOW, _SPIKE_DEVIATIONS = 128, 6  # as in OLMo-core
_FEWEST_FOR_A_DEVIATION = 8


class DivergedError(RuntimeError):
    """The loss or the weights stopped being finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(f"{what} at step {step}")
        self.step = step


def log_to_all(trainer: Trainer, values: Mapping[str, float], step: int) -> None:
    """Log at `step`, the number of optimizer steps taken. `self.log` counts steps another way."""
    offer_to_callbacks(trainer, values)
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            logger.log_metrics(dict(values), step)


def offer_to_callbacks(trainer: Trainer, values: Mapping[str, float]) -> None:
    """Let EarlyStopping and ModelCheckpoint monitor these."""
    tensors = torch.tensor(list(values.values()), dtype=torch.float32).unbind()
    trainer.callback_metrics.update(zip(values, tensors, strict=True))


def known_to_monitors(trainer: Trainer, values: dict[str, float]) -> dict[str, float]:
    """Rank 0's values, on every rank if a callback may stop the run by one of them."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    is_monitored = any(getattr(callback, "monitor", None) for callback in callbacks)
    return trainer.strategy.broadcast(values) if is_monitored else values


def _scales_loss(trainer: Trainer) -> bool:
    return getattr(trainer.precision_plugin, "scaler", None) is not None


@dataclass
class _Stability:
    """What has been counted since step 0."""

    loss_spikes: int = 0
    largest_spike: dict[str, float] | None = None  # its step and loss, and the mean loss before
    clipped_steps: int | None = None  # None unless the Trainer clips by norm
    grad_norm_by_block: dict[str, float | None] = field(default_factory=dict)  # the latest
    window: list[float] = field(default_factory=list)
    is_spiking: bool = False

    def add_loss(self, step: int, loss: float) -> None:
        """Steps in a row that lie far above the recent ones are one spike."""
        window, ceiling = self.window, math.inf
        if window:
            mean = sum(window) / len(window)
            deviation = math.dist(window, [mean] * len(window)) / math.sqrt(len(window))
            least = abs(mean) * (0.5 if len(window) < _FEWEST_FOR_A_DEVIATION else 1e-3)
            ceiling = mean + _SPIKE_DEVIATIONS * (max(deviation, least) or math.inf)
        if loss > ceiling:
            self.loss_spikes += not self.is_spiking
            top = self.largest_spike
            if not top or loss - mean > top["loss"] - top["mean_before"]:
                self.largest_spike = {"step": step, "loss": loss, "mean_before": mean}
        self.is_spiking = loss > ceiling
        # At its full height, one spike would hide the next.
        self.window = [*window[1 - _SPIKE_WINDOW :], min(loss, ceiling)]


class _Step(NamedTuple):
    number: int
    rates: dict[str, float]
    norm: Tensor
    block_norms: dict[str, Tensor]  # only at a logging point
    loss: Tensor | None = None
    is_point: bool = False


def _parameters_by_block(module: LightningModule) -> dict[str, list[nn.Parameter]]:
    """With the embedding and the head. Empty for a network whose blocks cannot be told apart."""
    net = dict(module.named_children()).get("net", module)
    try:
        names, places = layers_of(net)
    except InputError:
        return {}
    return {name: [p for p in places if names[places[p]] == name] for name in reversed(names)}


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _is_logging_point(trainer: Trainer, step: int) -> bool:
    interval = max(1, trainer.log_every_n_steps)  # type: ignore[attr-defined]
    return step % interval == 0 or trainer.is_last_batch or trainer.should_stop


class TrainingMonitor(Callback):
    """Logs one point per optimizer step, and raises if the loss is not finite.

    The loss is the mean over all ranks and accumulated batches, and the gradient norm is taken
    before clipping. Points wait on the device and are written every `log_every_n_steps`. That is
    also how often it logs each block's gradient norm, and the loss spikes and clipped steps so far.

    Args:
        unit: What the speed counts: it is logged as `train/UNIT_per_second`.
        units_per_example: Such as the tokens in a window of text.
    """

    def __init__(self, *, unit: str = "images", units_per_example: int = 1) -> None:
        self.unit, self.units_per_example = unit, units_per_example
        self.peak_speed: float | None = None  # units a second at the devices' peak FLOP/s
        self.recent_loss = math.nan  # the mean since the last validation or the epoch's start
        self._loss_sum, self._loss_steps = 0.0, 0
        self._overflows = 0
        self._finite_buffers: list[tuple[Tensor, Tensor]] = []
        self._speeds: list[float] = []
        self._step_seconds: list[float] = []
        self._stability: _Stability | None = _Stability()  # None if the run began without it
        self._blocks: dict[str, list[nn.Parameter]] = {}
        self._pending: list[_Step] = []
        self._losses: list[Tensor] = []
        self._stepped: _Step | None = None
        self._examples, self._steps, self._since = 0, 0, 0.0  # of the interval being timed

    @property
    def speed(self) -> float | None:
        """The median over the logged intervals, which leaves out start-up and validation."""
        return statistics.median(self._speeds) if self._speeds else None

    @property
    def seconds_per_step(self) -> float | None:
        """The median over the same intervals."""
        return statistics.median(self._step_seconds) if self._step_seconds else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._blocks = _parameters_by_block(pl_module)
        if trainer.global_step == 0:
            self._stability = _Stability()
        if _scales_loss(trainer):
            norms = [m for m in pl_module.modules() if getattr(m, "track_running_stats", False)]
            buffers = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
            self._finite_buffers = [(buffer, buffer.clone()) for buffer in buffers]

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._since = self._since or time.perf_counter()

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        gradients = _gradients(p for group in optimizer.param_groups for p in group["params"])
        none = [torch.zeros((), device=pl_module.device)]  # where the step skipped its batch
        step, by_block = trainer.global_step + 1, {}
        if step == 1 or _is_logging_point(trainer, step):
            blocks = {name: _gradients(own) for name, own in self._blocks.items()}
            by_block = {name: total_norm(own) for name, own in blocks.items() if own}
        norm = total_norm(gradients or none)
        self._stepped = _Step(step, group_rates(optimizer), norm, by_block)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if (loss := (outputs or {}).get("loss")) is not None:  # a step need not return one
            self._losses.append(loss)  # already divided by the accumulation
        inputs = batch[0] if isinstance(batch, list | tuple) else batch
        self._examples += extract_batch_size(inputs) * trainer.world_size
        if self._stepped is None:
            return
        loss = torch.stack(self._losses).sum() if self._losses else None
        step = trainer.global_step
        is_point = _is_logging_point(trainer, step)
        self._pending.append(self._stepped._replace(number=step, loss=loss, is_point=is_point))
        self._losses, self._stepped, self._steps = [], None, self._steps + 1
        if is_point:
            self._end_interval(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._pause(trainer)

    def _pause(self, trainer: Trainer) -> None:
        self._end_interval(trainer)
        self._examples, self._steps, self._since = 0, 0, 0.0
        self._loss_sum, self._loss_steps = 0.0, 0

    def _end_interval(self, trainer: Trainer) -> None:
        self.flush(trainer)
        if self._steps:
            now = time.perf_counter()
            self._speeds.append(self._examples * self.units_per_example / (now - self._since))
            self._step_seconds.append((now - self._since) / self._steps)
            self._examples, self._steps, self._since = 0, 0, now
            speed = {f"train/{self.unit}_per_second": self._speeds[-1]}
            if self.peak_speed:
                speed["train/share_of_peak"] = self._speeds[-1] / self.peak_speed
            log_to_all(trainer, speed, trainer.global_step)

    def flush(self, trainer: Trainer) -> None:
        """Write the waiting points. Every rank must call this at the same step."""
        if not self._pending:
            return
        steps, self._pending = self._pending, []
        given = {step.number: step.loss for step in steps if step.loss is not None}
        means = trainer.strategy.reduce(torch.stack([*given.values()]).float()) if given else None
        losses = {} if means is None else dict(zip(given, means.tolist(), strict=True))
        finite = [loss for loss in losses.values() if math.isfinite(loss)]
        self._loss_sum += sum(finite)
        self._loss_steps += len(finite)
        self.recent_loss = self._loss_sum / self._loss_steps if self._loss_steps else math.nan
        for step, norm in zip(steps, torch.stack([s.norm for s in steps]).tolist(), strict=True):
            logged = {"train/loss": losses[step.number]} if step.number in losses else {}
            counts = self._count(trainer, step, losses.get(step.number, math.nan), norm)
            log_to_all(
                trainer, logged | step.rates | {"train/grad_norm": norm} | counts, step.number
            )
            loss = losses.get(step.number, 0.0)
            self._overflows = 0 if math.isfinite(loss) else self._overflows + 1
            if self._overflows >= (_MAX_OVERFLOWS if _scales_loss(trainer) else 1):
                raise DivergedError(f"the training loss is {loss}", step.number)
        # The scaler spares the weights, but an overflow would stay in BatchNorm's averages.
        for buffer, kept in self._finite_buffers:
            kept.copy_(buffer.where(buffer.isfinite(), kept))
            buffer.copy_(kept)

    def _count(self, trainer: Trainer, step: _Step, loss: float, norm: float) -> dict[str, float]:
        """Take in a step, and return what is logged of it at a logging point alone."""
        norms = {name: value.item() for name, value in step.block_norms.items()}
        logged = {f"grad_norm/{name}": value for name, value in norms.items()}
        if (counted := self._stability) is None:
            return logged
        if norms:
            counted.grad_norm_by_block = {k: v if v < math.inf else None for k, v in norms.items()}
        if math.isfinite(loss):
            counted.add_loss(step.number, loss)
        if (limit := trainer.gradient_clip_val) and trainer.gradient_clip_algorithm != "value":
            counted.clipped_steps = (counted.clipped_steps or 0) + (limit < norm < math.inf)
        if step.is_point:
            logged["train/loss_spikes"] = counted.loss_spikes
            if counted.clipped_steps is not None:
                logged["train/clipped_steps"] = counted.clipped_steps
        return logged

    def state_dict(self) -> dict[str, Any]:
        return {
            "stability": self._stability and asdict(self._stability),
            "speeds": self._speeds,
            "step_seconds": self._step_seconds,
            "overflows": self._overflows,
            "epoch": (self._loss_sum, self._loss_steps),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        counted = state_dict.get("stability")
        self._stability = _Stability(**counted) if counted else None
        self._speeds = list(state_dict["speeds"])
        self._step_seconds = list(state_dict.get("step_seconds", []))
        self._overflows = state_dict.get("overflows", 0)
        self._loss_sum, self._loss_steps = state_dict.get("epoch", (0.0, 0))


def stability_of(monitor: TrainingMonitor) -> dict[str, Any]:
    """The entries of result.json. They are None if the run's first steps were not counted."""
    counted = monitor.state_dict()["stability"] or {}
    keys = "loss_spikes", "largest_spike", "clipped_steps", "grad_norm_by_block"
    return {key: counted.get(key) for key in keys}
