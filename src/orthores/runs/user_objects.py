"""The user's own callbacks, loggers and profiler, kept from undoing what a run promises."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.profilers import Profiler

from orthores.compat import continue_wandb_run
from orthores.errors import InputError
from orthores.storage.run_folder import RunFolder
from orthores.training.task import Task

_ALWAYS_LOGGED = ("train/", "progress/", "lr/")


@dataclass(frozen=True)
class UserObjects:
    callbacks: Sequence[Callback] = ()
    loggers: Sequence[Logger] = ()
    tensorboard: bool = True
    profiler: Profiler | str | None = None

    def check_monitors(self, task: Task, sites: Collection[str]) -> None:
        """Before training where that is possible: code of the user's own may log anything."""
        authors = {type(part).__module__.partition(".")[0] for part in (task, *self.callbacks)}
        if not authors <= {"lightning", "orthores"}:
            return
        scores = [f"val/{name}" for name in dict.fromkeys(["loss", *(s.name for s in task.scores)])]
        for callback in self.callbacks:
            monitor = getattr(callback, "monitor", None)
            if not isinstance(monitor, str) or monitor in (*scores, "step", "epoch"):
                continue
            is_rate = monitor.startswith("lr-")  # LearningRateMonitor's
            if not (
                monitor.startswith(_ALWAYS_LOGGED) or is_rate or monitor.partition("/")[2] in sites
            ):
                raise InputError(
                    f"trainer.callbacks: {type(callback).__name__} monitors {monitor}, which is "
                    f"never logged; the scores are logged as {', '.join(scores)}, and you may also "
                    "monitor train/loss or STATISTIC/SITE"
                )

    def place_checkpoints(self, folder: RunFolder) -> None:
        """A ModelCheckpoint's default is the run's folder, where it would overwrite last.ckpt."""
        for callback in self.callbacks:
            if isinstance(callback, ModelCheckpoint):
                callback.dirpath = callback.dirpath or str(folder.extra_checkpoints.resolve())
                if Path(callback.dirpath).resolve() == folder.checkpoints.resolve():
                    name = type(callback).__name__
                    raise InputError(f"trainer.callbacks: {name} needs a dirpath of its own")

    @property
    def wandb_id(self) -> str | None:
        return next((str(logger.version) for logger in self._wandb_loggers), None)

    def continue_wandb(self, run_id: str | None) -> None:
        for logger in self._wandb_loggers if run_id else ():
            continue_wandb_run(logger, str(run_id))

    @property
    def _wandb_loggers(self) -> list[WandbLogger]:
        return [logger for logger in self.loggers if isinstance(logger, WandbLogger)]
