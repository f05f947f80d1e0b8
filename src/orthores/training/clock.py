"""Keeping step-dependent policies in time with a Trainer."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from orthores.residual.installing import refuse_idle_switch
from orthores.residual.site import advance, find_sites
from orthores.training.optimization import known_length


class PolicyClock(Callback):
    """Advances `Stochastic`, `Switch` and the like in a LightningModule of your own.

    A `Task` needs no clock.

    Args:
        seed: The seed of the policy's draws.
    """

    def __init__(self, *, seed: int = 0) -> None:
        self.seed = seed

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_idle_switch(pl_module, known_length(trainer)["steps_per_epoch"])

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        step, epoch = trainer.global_step, trainer.current_epoch
        advance(pl_module, step=step, epoch=epoch, seed=self.seed, **known_length(trainer))

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        progress = find_sites(pl_module)[0].progress
        checkpoint["orthores_progress"] = vars(progress) if progress else None

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if progress := checkpoint.get("orthores_progress"):
            advance(pl_module, **progress)
