"""What may change when a run goes on, and the sentence that records each change."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from orthores.compat import recount_batches, reopen_epoch
from orthores.config.components import import_object
from orthores.config.identity import BATCH_SHARING, LENGTH, Settings, described_diff
from orthores.config.layers import BUDGETS
from orthores.errors import InputError
from orthores.residual.site import advance, find_sites
from orthores.runs.config import as_list
from orthores.runs.experiment import Experiment
from orthores.storage.checkpoint import Checkpoint
from orthores.storage.run_folder import RunFolder
from orthores.training.optimization import build_scheduler, restart_steps
from orthores.training.schedules import RunLength

_CALLBACKS = "trainer.callbacks"


class Changes:
    """How a command departs from a stored run with these settings and this many steps."""

    def __init__(self, settings: Settings, total_steps: int | None, experiment: Experiment) -> None:
        self._old, self._total_steps = settings, total_steps
        self._experiment, self._new = experiment, experiment.settings

    @property
    def old_length(self) -> RunLength:
        epochs, steps = self._old.get("trainer.max_epochs"), self._old.get("trainer.max_steps", -1)
        if any(self._old.get(key) for key in BUDGETS):
            steps = self._total_steps
        return RunLength.within(self._experiment.length.steps_per_epoch, epochs, steps)

    @property
    def old_accumulation(self) -> int:
        at_a_time = self._old["plan.world_size"] * self._old["plan.device_batch"]
        return self._experiment.plan.global_batch // at_a_time

    @property
    def lengthens(self) -> bool:
        return self._experiment.length.steps > self.old_length.steps

    def refused(self, ignoring: Collection[str] = ()) -> list[str]:
        """A line for each difference that would make it another run."""
        allowed = [*ignoring, *(BATCH_SHARING if self._validates_the_same_examples() else ())]
        if self._experiment.config.extend and self.lengthens:
            allowed += LENGTH
        if _acting(self._old.get(_CALLBACKS)) == _acting(self._new.get(_CALLBACKS)):
            allowed.append(_CALLBACKS)
        return described_diff(self._old, self._new, allowed)

    def require_allowed(self, folder: RunFolder, ignoring: Collection[str] = ()) -> None:
        if lines := self.refused(ignoring):
            self._refuse(folder, lines)

    def require_same_steps(self, folder: RunFolder) -> None:
        """Equal settings may give other steps after an edit, as under a budget."""
        old, new = self._total_steps, self._experiment.length.steps
        if old not in (None, new) and not (self._experiment.config.extend and self.lengthens):
            self._refuse(folder, [f"the steps that its budget or its epochs give: {old} -> {new}"])

    def _refuse(self, folder: RunFolder, differences: list[str]) -> None:
        lines = [f"{folder.path} holds a run with other settings (stored -> given):"]
        lines += [*(f"  {line}" for line in differences), "Choose another --run_dir."]
        if folder.last.exists():
            lines[-1] += f" To train on from this run's weights, add --init_from {folder.last}"
        if self.lengthens and not self._experiment.config.extend:
            lines.append("To lengthen this run, add --extend true; or give its stored length.")
        if not self._validates_the_same_examples():
            lines.append("With a limit on validation batches, it would validate on other examples.")
        if self._old.get(_CALLBACKS) != self._new.get(_CALLBACKS):
            lines.append("A callback may be added or removed if its class says only_logs = True.")
        raise InputError("\n".join(lines))

    def adapt(self, checkpoint: Checkpoint) -> list[str]:
        """Fit a checkpoint to this launch's batches and length. Returns a sentence for each."""
        experiment, stored, step = self._experiment, checkpoint.entry, checkpoint.step
        recount_batches(checkpoint.content, self.old_accumulation, experiment.plan.accumulation)
        if self.lengthens and stored["finished"]:
            stored["finished"] = False
            if step % experiment.length.steps_per_epoch:
                reopen_epoch(checkpoint.content)
        found = [self._sharing(), self._extension(step), *self._callbacks(stored["config"])]
        return [f"At step {step}, {sentence}" for sentence in found if sentence]

    def _validates_the_same_examples(self) -> bool:
        options, plan = self._experiment.config.trainer, self._experiment.plan
        limit = options.overfit_batches or options.limit_val_batches
        whole = limit is None or (isinstance(limit, float) and limit == 1)
        return whole or self.old_accumulation == plan.accumulation

    def _sharing(self) -> str | None:
        old, new = self._old, self._new
        if all((old.get(key) or None) == (new.get(key) or None) for key in BATCH_SHARING):
            return None
        examples = "Each step keeps its examples, but"
        if not self._experiment.data.follows_plan:
            examples = "The data's own loader decides each step's examples, and"
        sentence = (
            f"the run went from {_describe_sharing(old)} to {_describe_sharing(new)}. {examples} "
            "augmentation and dropout draw other random numbers."
        )
        if not any(isinstance(part, _BatchNorm) for part in self._experiment.task.modules()):
            return f"{sentence} The network has no BatchNorm."
        before, after = _normalised_together(old), _normalised_together(new)
        if before == after:
            return f"{sentence} BatchNorm still normalises over {after} examples."
        return (
            f"{sentence} BatchNorm normalises over {after} examples in place of {before}, which "
            "can change the result."
        )

    def _extension(self, step: int) -> str | None:
        if not self.lengthens:
            return None
        lengths = self.old_length, self._experiment.length
        old, new = (self._rates(length, step) for length in lengths)
        sentence = f"the run was extended from {lengths[0].steps} to {lengths[1].steps} steps. "
        if old[:step] == new[:step]:
            sentence += "Its learning rates are those of a run that had this length from the start."
        else:
            sentence += (
                f"The learning rate moves from {old[step]:.3g} to {new[step]:.3g} and follows the "
                "longer schedule, so the run differs from one that had this length from the start."
            )
        so_far = {*range(0, step, max(1, step // 50)), step}
        courses = ([g for at in so_far for g in self._gates(length, at)] for length in lengths)
        if not all(map(torch.equal, *courses)):
            sentence += (
                " The rule depends on the run's length. From here it follows the new length, so "
                "the run differs from one that had this length from the start."
            )
        return sentence

    def _rates(self, length: RunLength, last_step: int) -> list[float]:
        task = self._experiment.task
        optimizer, restarts = task.build_optimizer(), restart_steps(task.policy, length)
        scheduler = build_scheduler(optimizer, task.lr_schedule, length, restarts)
        peak, factor = float(scheduler.base_lrs[0]), scheduler.lr_lambdas[0]
        return [peak * factor(step) for step in range(last_step + 1)]

    def _gates(self, length: RunLength, step: int) -> list[torch.Tensor]:
        sites = copy.deepcopy(torch.nn.ModuleList(find_sites(self._experiment.task.net)))
        per_epoch = length.steps_per_epoch
        advance(
            sites,
            step=step,
            epoch=step // per_epoch,
            total_steps=length.steps,
            steps_per_epoch=per_epoch,
        )
        return list(sites.buffers())

    def _callbacks(self, stored_config: Mapping[str, Any]) -> list[str]:
        old = [entry["class_path"] for entry in as_list(stored_config["trainer"]["callbacks"])]
        new = [callback.name for callback in self._experiment.config.trainer.listed_callbacks]
        changed = [(name, "added") for name in new if name not in old]
        changed += [(name, "removed") for name in old if name not in new]
        return [f"the callback {name}, which only logs, was {verb}." for name, verb in changed]


def _describe_sharing(settings: Mapping[str, Any]) -> str:
    ranks, examples = settings["plan.world_size"], settings["plan.device_batch"]
    return f"{ranks} rank{'s' if ranks > 1 else ''} with a device batch of {examples}"


def _normalised_together(settings: Mapping[str, Any]) -> int:
    ranks = settings["plan.world_size"] if settings.get("trainer.sync_batchnorm") else 1
    return ranks * settings["plan.device_batch"]


def _acting(callbacks: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    return [callback for callback in callbacks or [] if not _only_logs(callback["class_path"])]


def _only_logs(class_path: str) -> bool:
    try:
        return getattr(import_object(class_path, _CALLBACKS), "only_logs", False) is True
    except InputError:  # a stored run's callback may be gone
        return False
