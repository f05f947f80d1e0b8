"""Scoring a checkpoint under its own rule, data options and preprocessing."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from orthores.config.components import built
from orthores.config.identity import Settings, described_diff
from orthores.config.layers import Assignment, flatten, last_value
from orthores.data.base import DataModule, no_test_split
from orthores.data.factory import DATA_SETS, build_data, find_data_class
from orthores.data.summary import DataSummary, History, TrainedOn
from orthores.errors import InputError
from orthores.exchange.loading import stored_network
from orthores.exchange.sameness import require_function_of_checkpoint
from orthores.models.positions import require_trained_positions
from orthores.residual.spec import from_spec
from orthores.runs.config import RunConfig, as_list
from orthores.runs.configuring import read_config
from orthores.runs.experiment import Experiment, build_task
from orthores.runs.hardware import Hardware, misconfiguration_as_input_error, trainer_on
from orthores.runs.progress import ScoringProgress
from orthores.runs.ranks import child_ranks
from orthores.storage.checkpoint import Checkpoint, read_checkpoint
from orthores.training.task import Task

_OPTIMIZING = ("optimizer", "schedule", "groups", "layer_decay", "policy_lr_scale")
# How a run was launched says nothing about the machine that scores it.
_NOT_INHERITED = ("trainer", *_OPTIMIZING, "data.num_workers", "data.cache_dir")
_TRAINING_ONLY = ("init_from", "run_dir", "extend", "budget", *_OPTIMIZING, "checkpoint", "stream")


@dataclass(frozen=True)
class OpenedCheckpoint:
    """A checkpoint, and its config under a command's own assignments."""

    checkpoint: Checkpoint
    config: RunConfig

    def open_data(self, stage: str, *, for_probe: bool = False) -> tuple[DataModule, DataSummary]:
        checkpoint, config = self.checkpoint, self.config
        options, memory = checkpoint.entry.get("config", {}).get("data", {}), memory_of(checkpoint)
        trained = TrainedOn(memory, checkpoint.architecture, options, _flagged(config), for_probe)
        data, summary = data_for_scoring(config, trained, stage)
        if stage == "test" and checkpoint.origin:
            _refuse_validated(summary, checkpoint.origin.basis, config.data.name)
        return data, summary

    def build_task(self, summary: DataSummary) -> Task:
        """It lacks its weights until `LoadingWeights` runs, since `setup` may add modules."""
        checkpoint, context = self.checkpoint, summary.facts.get("context")
        policy, weights = from_spec(checkpoint.policy), checkpoint.weights
        # A longer context needs room, unless the network has learned a weight for each position.
        trained = checkpoint.architecture.get("context")
        longer = {"context": context} if context and trained and context > trained else {}
        net = stored_network(checkpoint.architecture | longer, weights, policy)
        if longer and any(t.shape != weights.get(n, t).shape for n, t in net.state_dict().items()):
            arch = checkpoint.architecture["arch"]
            raise InputError(f"data.context: {arch} has learned {trained} positions, not {context}")
        require_trained_positions(net, checkpoint.memory, context, "data.context")
        with self.config.explaining():
            task = build_task(self.config, summary, net, policy)
        task.on_load_checkpoint(checkpoint.content)
        return task


def open_checkpoint(path: Path, given: Sequence[Assignment], command: str) -> OpenedCheckpoint:
    """Assignments that contradict the checkpoint's network are refused."""
    checkpoint = read_checkpoint(path.expanduser())
    inherited = _inherited(checkpoint, given)
    config = read_config([*inherited, *given])
    if "config" not in checkpoint.entry and not config.sets("data.name"):
        raise InputError(f"{path} was not written by fit and names no data set; give --data.name")
    for assignment in given:
        if assignment.is_flag and assignment.is_under(*_TRAINING_ONLY):
            warnings.warn(f"--{assignment.key} has no effect on {command}", stacklevel=1)

    with warnings.catch_warnings(action="ignore"):  # they have been given above
        trained = read_config([*inherited, *(one for one in given if not one.is_under("model"))])
    if lines := described_diff(*(section_of(c.settings, "model") for c in (trained, config))):
        heading = f"{path} was trained with other settings (stored -> given):"
        raise InputError("\n  ".join([heading, *lines]))
    return OpenedCheckpoint(checkpoint, config)


def rehearse_scoring(
    experiment: Experiment, given: Sequence[Assignment], stage: str, *, for_probe: bool
) -> None:
    """Open the data as a command will for this run's checkpoint, which does not exist yet."""
    stored, memory = experiment.stored_config, experiment.data.memory()
    config = read_config([*_for_scoring(stored, "the run", given), *given])
    if config.init_from and Path(config.init_from).expanduser().is_file():
        start = read_checkpoint(Path(config.init_from).expanduser(), mapped=True)
        seen = History.in_memory(memory) | History.in_memory(memory_of(start))
        memory |= seen.as_memory()
    architecture = experiment.task.net.architecture
    trained = TrainedOn(memory, architecture, stored["data"], _flagged(config), for_probe)
    summary = data_for_scoring(config, trained, stage)[1]
    if stage == "test":
        _refuse_validated(summary, experiment.summary.basis, config.data.name)


def _flagged(config: RunConfig) -> list[str]:
    return [name for name in config.data.options if config.sets(f"data.{name}", by_flag=True)]


def section_of(settings: Settings, section: str) -> Settings:
    return settings.without([key for key in settings if not key.startswith(f"{section}.")])


def _inherited(checkpoint: Checkpoint, given: Sequence[Assignment] = ()) -> list[Assignment]:
    stored = checkpoint.entry.get("config")
    if stored is None:  # saved by a Trainer of the user's own
        if not checkpoint.architecture:
            raise InputError(f"{checkpoint.path}: holds no description of its model")
        facts = {name for data in DATA_SETS.values() for name in getattr(data, "fact_names", ())}
        model = {k: v for k, v in checkpoint.architecture.items() if k not in facts}
        stored = {"model": model | {"policy": checkpoint.policy}}
    return _for_scoring(stored, str(checkpoint.path), given)


def _for_scoring(
    stored: Mapping[str, Any], source: str, given: Sequence[Assignment]
) -> list[Assignment]:
    kept = [one for one in flatten(stored, source) if not one.is_under(*_NOT_INHERITED)]
    outdated = _outdated_data_options(given)
    kept = [one for one in kept if not one.is_under(*outdated)]
    # The precision is that of training, where that needs no hardware that may be missing here.
    precision = stored.get("trainer", {}).get("precision", "32-true")
    precision = "32-true" if precision in (16, "16-mixed") else precision
    return [*kept, Assignment("trainer.precision", precision, source)]


def _outdated_data_options(given: Sequence[Assignment]) -> list[str]:
    """Those of a run that would misread the other data that a command names."""
    name, outdated = last_value(given, "data.name"), []
    if name or any(one.is_under("data.splits") for one in given):
        outdated.append("data.splits")
    if name or last_value(given, "data.root"):
        outdated += ["data.encoding", "data.exact_labels", "data.config"]
    chosen = name and find_data_class(name, last_value(given, "data.config"))
    return outdated if getattr(chosen, "takes_root", True) else [*outdated, "data.root"]


def memory_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """If it does not record what it has seen, that is rebuilt from its data, where unchanged."""
    memory = checkpoint.memory
    records = {key: memory[key] for key in ("training_split", "trained_on") if key in memory}
    if "seen" in memory or not records:
        return memory
    with suppress(InputError), warnings.catch_warnings(action="ignore"):
        config = read_config(_inherited(checkpoint)).without_downloads()
        if "max_overlap" in config.data.options:  # the command's own value decides
            config = config.with_data({"max_overlap": 1})
        data = build_data(config.data, config.seed_everything)
        data.recall(memory)
        data.open_splits()
        rebuilt = data.memory()
        if records.items() <= rebuilt.items():
            return memory | {"seen": rebuilt["seen"]}
    return memory | {"seen": {}} if checkpoint.entry.get("has_outdated_tokens") else memory


def _refuse_validated(tested: DataSummary, basis: Mapping[str, str], data_name: str) -> None:
    """`basis` is that of the run."""
    if "validation" in basis and tested.basis.get("validation") == basis["validation"]:
        raise no_test_split(data_name)


def data_for_scoring(
    config: RunConfig, trained: TrainedOn, stage: str
) -> tuple[DataModule, DataSummary]:
    with config.explaining():
        data = build_data(config.data, config.seed_everything)
        return data, data.open_for_scoring(trained, stage)


class LoadingWeights(Callback):
    """Gives a task a checkpoint's weights, and refuses code that computes another function."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._is_checked = checkpoint, False

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        try:
            pl_module.load_state_dict(self._checkpoint.content["state_dict"])
        except RuntimeError as error:
            raise InputError(f"the weights do not fit the network and task: {error}") from error

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        """Only now have the task's own hooks prepared the network."""
        if not self._is_checked:
            require_function_of_checkpoint(pl_module.net, self._checkpoint)
            self._is_checked = True

    on_test_start = on_validation_start
    on_test_batch_start = on_validation_batch_start


def score(
    opened: OpenedCheckpoint, hardware: Hardware, task: Task, data: DataModule, stage: str
) -> None:
    """Run the Trainer's `validate` or `test`, which leaves the scores in `task.last_scores`."""
    options = opened.config.trainer
    callbacks = [
        LoadingWeights(opened.checkpoint),
        *built(options.listed_callbacks, "trainer.callbacks"),
    ]
    has_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if options.enable_progress_bar is not False and not has_bar:
        callbacks.append(ScoringProgress())
    with tempfile.TemporaryDirectory() as root:  # holds no stray checkpoint for SLURM to find
        own = {
            "callbacks": callbacks,
            "logger": built(as_list(options.logger), "trainer.logger") or False,
            "profiler": built(options.profiler, "trainer.profiler"),
            "accumulate_grad_batches": 1,
            "enable_checkpointing": False,
            "enable_progress_bar": options.enable_progress_bar is not False or has_bar,
            "use_distributed_sampler": not data.follows_plan,
            "default_root_dir": Path(root),
        }
        trainer = trainer_on(hardware, plugins=[], **vars(options) | own)
        with child_ranks(trainer), misconfiguration_as_input_error():
            getattr(trainer, stage)(task, datamodule=data.for_trainer(), verbose=False)
