"""When a run validates, saves and stops, and the thread that writes its checkpoints."""

import copy
import io
import math
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities import apply_to_collection
from torch import Tensor

from orthores.errors import InputError
from orthores.runs.logs import log_checksums, sync_logs, wandb_loggers
from orthores.runs.ranks import Agreement
from orthores.runs.record import RunRecord
from orthores.runs.signals import StopRequest
from orthores.storage.checkpoint import plain_checkpoint, read_checkpoint
from orthores.storage.files import atomic_file
from orthores.storage.shards import dropping_its_shards
from orthores.training.monitor import DivergedError, TrainingMonitor, log_to_all, offer_to_callbacks
from orthores.training.sharded import local


class InterruptedRun(Exception):
    """A signal arrived or the time is up, and the run has been saved."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number  # 0 for the time limit


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages files in the temp folder, and swallows a PermissionError."""

    def __init__(self) -> None:
        super().__init__()
        self.resumed: dict[str, Any] | None = None  # as the run has read and adapted it

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        """`storage_options` may be a function that takes over the writing."""
        checkpoint = plain_checkpoint(checkpoint)
        if callable(storage_options):
            storage_options(checkpoint)
        else:
            write_checkpoint(serialise(checkpoint), Path(path))

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint, self.resumed = self.resumed, None
        return checkpoint or read_checkpoint(Path(path)).content

    def remove_checkpoint(self, path: Any) -> None:
        with dropping_its_shards(Path(path)):
            super().remove_checkpoint(path)


class Checkpointer(Checkpoint):
    """Saves after each validation and epoch, at a time interval, and when the run must stop.

    Args:
        every_seconds: The longest time between saves.
        time_limit: The seconds of training after which this launch stops.
    """

    def __init__(
        self,
        record: RunRecord,
        counter: "StepCounter",
        monitor: TrainingMonitor,
        *,
        stop: StopRequest,
        every_seconds: float,
        time_limit: float | None,
    ) -> None:
        self.record, self.counter, self.stop = record, counter, stop
        self.training_monitor, self.folder = monitor, record.folder
        self.every_seconds = every_seconds
        self.time_limit = math.inf if time_limit is None else time_limit
        self.writer = CheckpointWriter()
        self._improved = False
        self._logged: dict[str, float] = {}

    def on_load_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: Any) -> None:
        trainer.should_stop = checkpoint["orthores"]["finished"]
        self._logged = checkpoint["orthores"]["logged"]

    def on_save_checkpoint(self, trainer: Trainer, task: LightningModule, checkpoint: Any) -> None:
        for logger in trainer.loggers:
            logger.save()
        checkpoint.setdefault("orthores", {}).update(
            self.record.for_checkpoint(),
            finished=trainer.should_stop,
            log_sizes=sync_logs(self.folder) if trainer.is_global_zero else {},
            log_checksums=log_checksums(self.folder) if trainer.is_global_zero else {},
            logged={tag: float(value) for tag, value in trainer.callback_metrics.items()},
            wandb_id=next((str(logger.version) for logger in wandb_loggers(trainer)), None),
        )

    def on_fit_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._ranks = Agreement(trainer.world_size)
        mine = self.record.saved_step, dict(self.record.origin.settings)
        code = self.record.source.digests
        theirs, their_code = trainer.strategy.broadcast((mine, code))
        if theirs != mine or their_code | code != code | their_code:
            raise InputError(
                f"rank {trainer.global_rank} has other settings, code, data or checkpoints than "
                f"rank 0; every node needs the same command and the same folder {self.folder.path}"
            )

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        # A mask or a placeholder may hold an infinity or a NaN on purpose.
        dense = ((name, b) for name, b in task.named_buffers() if b.layout is torch.strided)
        self._were_finite = {name for name, buffer in dense if buffer.isfinite().all()}
        self.record.start_clock()
        self._started = self._saved_at = time.monotonic()
        offer_to_callbacks(trainer, self._logged)  # one may monitor a value that is seldom logged

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.record.note_late_imports()
        # A checkpoint just before a validation would lose that validation on resume.
        saves_soon = self.counter.validation_follows or _epoch_ends(trainer)
        if self.counter.stepped and not saves_soon:
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        step = trainer.global_step
        for score in task.scores:
            value = task.last_scores[score.name]
            if not math.isfinite(value):
                raise DivergedError(f"the validation {score.name} is {value}", step)
        self._improved = self.record.add_validation(step, task.last_scores)
        epoch = step / self.record.experiment.length.steps_per_epoch
        log_to_all(
            trainer, {"progress/epoch": epoch, "progress/seconds": self.record.seconds}, step
        )
        if not _epoch_ends(trainer):
            self._save_if_due(trainer, due=True)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        if trainer.should_stop:  # the last point belongs before the last checkpoint
            self.record.experiment.stream.on_train_end(trainer, task)
        self._save_if_due(trainer, due=True)

    def _save_if_due(self, trainer: Trainer, *, due: bool = False) -> None:
        """The ranks act together on a signal to any of them, and on the clock of any."""
        self.writer.raise_if_failed()
        now = time.monotonic()
        clocks = now - self._saved_at >= self.every_seconds, now - self._started >= self.time_limit
        signal_number, overdue, expired = self._ranks.largest([self.stop.signal_number, *clocks])
        stopping = bool(signal_number or expired) and not trainer.should_stop
        if due or overdue or stopping:
            self._save(trainer, "interrupted" if stopping else "running")
        if stopping or trainer.should_stop:
            self.writer.wait()
        if stopping:
            trainer.strategy.barrier()
            raise InterruptedRun(signal_number)

    def _save(self, trainer: Trainer, status: str) -> None:
        self.training_monitor.flush(trainer)
        self.record.note_late_imports()
        module = trainer.lightning_module
        buffers = [buffer for name, buffer in module.named_buffers() if name in self._were_finite]
        finite = torch.stack(
            [local(tensor).isfinite().all() for tensor in (*module.parameters(), *buffers)]
        )
        if self._ranks.largest([not finite.all()])[0]:
            raise DivergedError("the weights are not finite", trainer.global_step)
        # The best first: if a kill falls between the two, the run goes on from that one.
        paths = [self.folder.best, self.folder.last] if self._improved else [self.folder.last]
        result = self.record.as_result(status, steps=trainer.global_step)

        def on_written() -> None:
            self.record.saved_step = result["steps"]
            self.folder.features.unlink(missing_ok=True)  # of the weights before an extension
            self.folder.write_result(result)

        submit = partial(self.writer.submit, paths=paths, on_written=on_written)
        trainer.save_checkpoint(self.folder.last, weights_only=False, storage_options=submit)
        if self.record.experiment.hardware.sharded:  # shards that no file names yet look unused
            self.writer.wait()
            trainer.strategy.barrier()
        self._improved, self._saved_at = False, time.monotonic()


def _epoch_ends(trainer: Trainer) -> bool:
    return trainer.is_last_batch or trainer.should_stop


def serialise(checkpoint: dict[str, Any]) -> memoryview:
    content = io.BytesIO()
    torch.save(checkpoint, content)  # to memory: torch would turn a full disk into a riddle
    return content.getbuffer()


def write_checkpoint(content: memoryview, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with dropping_its_shards(path), atomic_file(path) as file:
            file.write(content)
    except OSError as error:
        cause = f"cannot save the checkpoint ({error.strerror}); the previous one is intact"
        raise OSError(error.errno, cause, str(path)) from error


def host_copy(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy on the CPU that training no longer changes. Tied weights stay one tensor."""
    by_place: dict[tuple[object, ...], Tensor] = {}
    by_id: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        place: tuple[object, ...] = (id(tensor),)
        if tensor.is_meta:  # it stands for shards
            return
        if tensor.layout == torch.strided:
            place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in by_place:
            by_place[place] = tensor.detach().to("cpu", copy=True)
        by_id[id(tensor)] = by_place[place]

    apply_to_collection(checkpoint, Tensor, keep)
    return copy.deepcopy(checkpoint, by_id)


@dataclass
class _Save:
    checkpoint: dict[str, Any]
    paths: list[Path]
    on_written: Callable[[], None]


class CheckpointWriter:
    """One thread writes the saves in order. A newer save takes over a path that still waits."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._waiting: list[_Save] = []
        self._lock = Lock()
        self._writes: list[Future[None]] = []
        self._failed = False

    def submit(
        self, checkpoint: dict[str, Any], paths: Sequence[Path], on_written: Callable[[], None]
    ) -> None:
        """`on_written` is called from the thread, once the last of `paths` holds this save."""
        save = _Save(host_copy(checkpoint), list(paths), on_written)
        with self._lock:
            for older in self._waiting:
                older.paths = [path for path in older.paths if path not in paths]
                older.on_written = lambda: None
            self._waiting = [older for older in self._waiting if older.paths] + [save]
        self._writes.append(self._thread.submit(self._write_waiting))

    def raise_if_failed(self) -> None:
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()

    def wait(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def _write_waiting(self) -> None:
        with self._lock:
            saves, self._waiting = self._waiting, []
        if self._failed:  # a later last.ckpt would name a best that was never written
            return
        try:
            for save in saves:
                content = serialise(save.checkpoint)
                for path in save.paths:
                    write_checkpoint(content, path)
                save.on_written()
        except BaseException:
            self._failed = True
            raise


class StepCounter(Callback):
    """Validates every `interval` steps if given, and ends the run with a validation.

    Lightning's own interval counts batches, and validates again after a resume. Its `max_steps`
    skips the last validation. A loader that ends before its limit is an error.
    """

    def __init__(self, last_step: int, interval: int | None, epoch_steps: int) -> None:
        self.last_step, self.interval, self.epoch_steps = last_step, interval, epoch_steps
        self.stepped = self.validation_follows = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self.interval:
            trainer.val_check_batch = sys.maxsize

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self.stepped, self._step = trainer.global_step > self._step, trainer.global_step
        if self.interval:
            self.validation_follows = self.stepped and self._step % self.interval == 0
            trainer.val_check_batch = 1 if self.validation_follows else sys.maxsize
        if self._step >= self.last_step:
            trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not isinstance(trainer.limit_train_batches, int) or trainer.should_stop:
            return
        if (taken := self._step - trainer.current_epoch * self.epoch_steps) < self.epoch_steps:
            raise InputError(
                f"trainer.limit_train_batches: the training loader ended after {taken} of an "
                f"epoch's {self.epoch_steps} steps, so the schedule would not reach its end"
            )
