"""What a run prints: the hardware that it uses or leaves idle, its progress and its result."""

import math
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from tqdm import tqdm

from orthores.data.batch_loader import usable_cores
from orthores.data.plan import BatchPlan
from orthores.runs.hardware import Hardware, device_name, gpu_obstacle
from orthores.runs.ranks import idle_slurm_tasks
from orthores.storage.run_folder import RunFolder, RunResult
from orthores.training.monitor import TrainingMonitor
from orthores.training.schedules import RunLength


def say(line: str) -> None:
    """Print above the bar. Ctrl-C also ends a `tee`, and the run must still get to save."""
    try:
        tqdm.write(line)
        sys.stdout.flush()
    except BrokenPipeError:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class RunProgress(ProgressBar):
    def __init__(self, length: RunLength, monitor: TrainingMonitor) -> None:
        super().__init__()
        self._length, self._monitor = length, monitor
        self._bar: Any = None
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self._enabled:
            self._bar = tqdm(
                total=self._length.steps,
                initial=trainer.global_step,
                unit="step",
                dynamic_ncols=True,
                leave=False,
                disable=None,  # no bar in a log file, only the lines
            )

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._bar is not None:
            epoch = f"epoch {trainer.current_epoch + 1}/{self._length.epochs}"
            self._bar.set_description(epoch, refresh=False)
            self._bar.update(trainer.global_step - self._bar.n)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._bar is not None:
            values = pl_module.last_scores
            scores = "  ".join(f"{s.label} {s.format(values[s.name])}" for s in pl_module.scores)
            loss = self._monitor.recent_loss  # none if the training step returns none
            trained = "" if math.isnan(loss) else f"  train loss {loss:.4f}"
            say(
                f"epoch {trainer.current_epoch + 1}/{self._length.epochs}  step "
                f"{trainer.global_step}{trained}  val {scores}"
            )

    def on_train_end(self, *args: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    def on_exception(self, *args: Any) -> None:
        self.on_train_end()


class ScoringProgress(TQDMProgressBar):
    """On the error stream, so that a program can read the scores."""

    def init_validation_tqdm(self) -> Any:
        # With None, tqdm draws no bar in a log file.
        return Tqdm(unit="batch", delay=1, leave=False, disable=self.is_disabled or None)

    init_test_tqdm = init_validation_tqdm


def opening_line(hardware: Hardware, plan: BatchPlan, *, compiled: bool) -> str:
    name, ranks = device_name(hardware.device), hardware.world_size
    started_by = f" from {hardware.launcher}" if hardware.launcher else ""
    return (
        f"Training on {name}, {ranks} rank{'s' if ranks > 1 else ''}{started_by}, "
        f"{'sharded, ' if hardware.sharded else ''}"
        f"{hardware.precision}, batch {plan.global_batch} = {ranks} x {plan.device_batch} x "
        f"{plan.accumulation} (ranks x examples x passes), {'' if compiled else 'not '}compiled."
    )


def idle_hardware(hardware: Hardware) -> list[str]:
    """A sentence for each thing that the user may believe to be in use."""
    notes, visible = [], torch.cuda.device_count()
    if hardware.device.type != "cuda":
        if obstacle := gpu_obstacle():
            notes.append(f"This machine's GPUs cannot be used: {obstacle}.")
        elif visible:
            notes.append("This machine's GPUs are unused; --trainer.accelerator cuda uses them.")
    else:
        if hardware.ranks_per_node < visible:
            flag = {
                None: "--trainer.devices",
                "srun": "srun --ntasks-per-node",
                "torchrun": "torchrun --nproc-per-node",
            }[hardware.launcher]
            notes.append(
                f"Only {hardware.ranks_per_node} of this machine's {visible} GPUs will train; "
                f"{flag} {visible} uses them all."
            )
        has_tf32 = torch.cuda.get_device_capability(hardware.device)[0] >= 8
        exact = torch.get_float32_matmul_precision() == "highest"
        if hardware.precision == "32-true" and has_tf32 and exact:
            notes.append(
                "Matrix products in 32-true leave the tensor cores idle; --trainer.precision "
                "bf16-mixed uses them, and so does TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1."
            )
    if hardware.world_size == 1 and (idle := idle_slurm_tasks()):
        notes.append(
            f"This job has {idle + 1} tasks, and only this one is running; to train on all, put "
            "srun before the command."
        )
    asked = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if hardware.launcher == "srun" and asked.isdigit() and usable_cores() < int(asked):
        notes.append(
            f"This task may use only {usable_cores()} of the {asked} cores that the job has for "
            f"it; give srun --cpus-per-task {asked} too."
        )
    return notes


def closing_lines(result: RunResult, *, is_trial: bool) -> str:
    entries, label = result.entries, result.entries["label"]
    lines = [
        f"{result.status}: {label['arch']} on {label['data']} under {label['policy']}, "
        f"seed {label['seed']}, {result.steps} of {result.total_steps} steps "
        f"in {result.seconds:.0f} s"
    ]
    if result.error:
        lines.append(f"Stopped because {result.error}.")
    if result.status == "interrupted":
        lines.append("Saved. The same command continues the run.")
    if result.status == "diverged" and RunFolder(result.folder).last.exists():
        lines.append("The last good checkpoint is kept.")
    if spike := entries.get("largest_spike"):
        times = "once" if entries["loss_spikes"] == 1 else f"{entries['loss_spikes']} times"
        lines.append(
            f"The training loss spiked {times}, the most at step {spike['step']}: from "
            f"{spike['mean_before']:.3g} to {spike['loss']:.3g}."
        )
    if count := entries["val_epochs"]:
        score = result.deciding_score
        last, best, best5 = (score.format(entries[key]) for key in score.summarise([]))
        chosen = f", {best5} over the best {min(5, count)}" if score.summary == "best5" else ""
        lines.append(
            f"Validation {score.label} on {entries['val_samples']} examples: {last} "
            f"(best {best}{chosen})"
        )
    if is_trial:
        return "\n".join([*lines, "A trial run: nothing is kept."])
    board = f"tensorboard --logdir {shlex.quote(str(result.folder))}"
    return "\n".join([*lines, f"Run folder:  {result.folder}", f"TensorBoard: {board}"])
