"""Keeping a user's callbacks from undoing what a run promises."""

from pathlib import Path

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from orthores.errors import InputError
from orthores.storage.run_folder import RunFolder

__all__: list[str] = []

_MISSPELT = {"val_loss": "val/loss", "val_acc1": "val/acc1", "val_acc5": "val/acc5"}
_MISSPELT["val_acc"] = "val/acc1"


def fit_in(callbacks: list[Callback], folder: RunFolder) -> None:
    for callback in callbacks:
        name, monitor = type(callback).__name__, getattr(callback, "monitor", None)
        if isinstance(monitor, str) and monitor in _MISSPELT:
            raise InputError(
                f"trainer.callbacks: {name} monitors {monitor}, which is logged as "
                f"{_MISSPELT[monitor]}"
            )
        if isinstance(callback, ModelCheckpoint):
            # Its default is the run's own folder, where it would overwrite last.ckpt.
            callback.dirpath = callback.dirpath or str((folder.checkpoints / "extra").resolve())
            if Path(callback.dirpath).resolve() == folder.checkpoints.resolve():
                raise InputError(f"trainer.callbacks: {name} needs a dirpath of its own")
