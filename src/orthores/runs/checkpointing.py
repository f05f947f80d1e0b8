"""When checkpoints are written, and how."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from orthores.errors import InputError
from orthores.runs.logs import log_checksums, sync_logs
from orthores.runs.ranks import Agreement
from orthores.runs.record import RunRecord
from orthores.runs.signals import StopRequest
from orthores.runs.timing import StepCounter
from orthores.runs.user_objects import UserObjects
from orthores.runs.writer import CheckpointWriter, serialise, write_checkpoint
from orthores.storage.checkpoint import plain_checkpoint, read_checkpoint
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
        return checkpoint or read_checkpoint(Path(path))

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
        counter: StepCounter,
        monitor: TrainingMonitor,
        objects: UserObjects,
        *,
        stop: StopRequest,
        every_seconds: float,
        time_limit: float | None,
    ) -> None:
        self.record, self.counter, self.objects, self.stop = record, counter, objects, stop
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
            wandb_id=self.objects.wandb_id,
        )

    def on_fit_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._ranks = Agreement(trainer.world_size)
        mine = self.record.saved_step, self.record.identity.settings
        if trainer.strategy.broadcast(mine) != mine:
            raise InputError(
                f"rank {trainer.global_rank} has other settings, data or checkpoints than rank 0; "
                f"every node needs the same command and the same folder {self.folder.path}"
            )

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        # A mask or a placeholder may hold an infinity or a NaN on purpose.
        dense = ((name, b) for name, b in task.named_buffers() if b.layout is torch.strided)
        self._were_finite = {name for name, buffer in dense if buffer.isfinite().all()}
        self.record.start_clock()
        self._started = self._saved_at = time.monotonic()
        offer_to_callbacks(trainer, self._logged)  # one may monitor a value that is seldom logged

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        # A checkpoint just before a validation would lose that validation on resume.
        saves_soon = self.counter.validation_follows or _epoch_ends(trainer)
        if self.counter.stepped and not saves_soon:
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, task: Any) -> None:
        if trainer.sanity_checking:
            return
        step = trainer.global_step
        for score in task.scores:
            if not math.isfinite(value := task.last_scores[score.name]):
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
            self.folder.write_result(result)

        submit = partial(self.writer.submit, paths=paths, on_written=on_written)
        trainer.save_checkpoint(self.folder.last, weights_only=False, storage_options=submit)
        if self.record.experiment.hardware.sharded:  # shards that no file names yet look unused
            self.writer.wait()
            trainer.strategy.barrier()
        self._improved, self._saved_at = False, time.monotonic()


def _epoch_ends(trainer: Trainer) -> bool:
    return trainer.is_last_batch or trainer.should_stop
