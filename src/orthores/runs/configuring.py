"""From the assignments of files and flags to a RunConfig, or to a refusal that names the key."""

import math
import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningDataModule
from torch.optim import Optimizer

from orthores.config.components import (
    Component,
    Option,
    checked_arguments,
    component_class,
    component_of,
    find_class,
    options_of,
    plain_options,
    to_plain,
    unknown_option,
    with_defaults,
)
from orthores.config.layers import COMMAND_LINE, Assignment, flatten, in_force, last_value, nested
from orthores.data.factory import find_data_class
from orthores.errors import InputError
from orthores.models.factory import Architecture, find_architecture
from orthores.residual.policy import Policy
from orthores.residual.spec import from_spec, to_spec
from orthores.runs.config import UNDER_MODEL, Provenance, RunConfig, explaining, own_options
from orthores.storage.upgrades import is_placeholder, with_todays_options
from orthores.training import ImageClassifier, LanguageModel, Schedule, StreamMonitor, Task
from orthores.training.groups import groups_from_config

TASKS: dict[str, type[Task]] = {"classification": ImageClassifier, "language": LanguageModel}
SELECTORS = {"model.arch": "vit_nano", "data.name": "digits", "task": None}  # with their defaults
DEFAULT_CLASSES = {"optimizer": "AdamW", "schedule": "WarmupCosine"}

# A run gives these to a task's constructor, so they are not `--task.NAME` options.
_SUPPLIED_TO_TASKS = (
    *("net", "arch", "policy", "seed", "run_length"),
    *("optimizer", "schedule", "groups", "layer_decay", "policy_lr_scale"),
)
_FULL_LENGTH = "a run's length is set by trainer.max_epochs, trainer.max_steps or a budget"
# Trainer options that would break what a run promises, and what to use in their place.
_WITHHELD = {
    "trainer.barebones": "a run always logs and saves",
    "trainer.enable_autolog_hparams": "config.yaml holds the settings",
    "trainer.enable_checkpointing": "a run always saves; see checkpoint.every_minutes",
    "trainer.limit_predict_batches": "predict takes the files that it is given",
    "trainer.min_epochs": _FULL_LENGTH,
    "trainer.min_steps": _FULL_LENGTH,
    "trainer.model_registry": "checkpoints stay in the run folder",
    "trainer.plugins": "the launcher, the precision and checkpoint writing are set by fit",
    "trainer.reload_dataloaders_every_n_epochs": "the order of batches follows from the step",
    "trainer.use_distributed_sampler": "the data is already shared between the ranks",
    "lr_scheduler": "use schedule: WarmupCosine, MultiStep or your own",
    "model.num_classes": "the class count comes from the data",
    "model.image_size": "use data.image_size",
    "data.seed": "use seed_everything, or data.split_seed for the splits",
}

_WITHHELD_CALLBACKS = {
    "Timer": "use trainer.max_time, after which the run can be continued",
    "GradientAccumulationScheduler": "it would change the global batch",
    "BatchSizeFinder": "it would change the global batch",
    "LearningRateFinder": "it would change optimizer.lr",
    "StochasticWeightAveraging": "it would replace the schedule; use WeightAveraging",
}


def read_config(given: Iterable[Assignment], command: str = "") -> RunConfig:
    """`command` is what the run will record as having launched it."""
    assignments, imported_before = in_force(_upgraded(given)), set(sys.modules)
    with explaining(assignments):
        selection = Selection.of(assignments)
        kept = _for_selection(assignments, selection)
        sections = nested(kept)
        model, data, task = selection.components(sections)
        parts: dict[str, Any] = {
            "model": model,
            "data": data,
            "task": task,
            "policy": read_policy(assignments),
            "optimizer": _last_class(kept, "optimizer", Optimizer),
            "schedule": _last_class(kept, "schedule", Schedule),
            "groups": groups_from_config(sections.get("groups")),
            "stream": _stream(sections.get("stream", {})),
        }
        others = {name: value for name, value in sections.items() if name not in parts}
        if unknown := others.keys() - own_options().keys():
            raise unknown_option(min(unknown), [*own_options(), *parts.keys() - {"policy"}])
        parts |= checked_arguments(own_options(), others, "")
        provenance = Provenance(assignments, frozenset(sys.modules) - imported_before, command)
        config = RunConfig(**parts, provenance=provenance)
        _refuse_what_cannot_run(config)
    return config


def _upgraded(assignments: Iterable[Assignment]) -> list[Assignment]:
    """A run's config.yaml has no version, so an old one is known by the options that it has."""
    upgraded = []
    for source, group in groupby(assignments, key=lambda one: one.source):
        own = list(group)
        is_old = any(one.key.endswith(("model.xavier", ".norm_embedding")) for one in own)
        if is_old and Path(source).name == "config.yaml":
            options = with_todays_options({one.key: one.value for one in own})
            own = [Assignment(key, value, source) for key, value in options.items()]
        upgraded += own
    return upgraded


def as_flags(options: Mapping[str, Any], key: str = "") -> list[Assignment]:
    """A program's options, whose values may be objects such as a policy or a path."""
    flags = []
    for name, value in options.items():
        dotted = f"{key}.{name}".lstrip(".")
        try:
            if isinstance(value, Mapping) and "class_path" not in value:
                flags += as_flags(value, dotted)
            else:
                plain = to_spec(value) if isinstance(value, Policy) else to_plain(value)
                flags += flatten(plain, COMMAND_LINE, dotted)
        except TypeError as error:
            raise InputError(f"{dotted}: {error}; name a class by its import path") from error
    return flags


def read_policy(assignments: Sequence[Assignment]) -> Policy:
    """Naming a policy drops the options given before, so that none carries over from a recipe."""
    own = [one for one in assignments if one.is_under("model.policy")]
    flags: list[str] = []
    for flag in (one.key for one in own if one.is_flag):
        lost = [earlier for earlier in flags if earlier.startswith(f"{flag}.")]
        if lost and flag not in flags:
            raise InputError(
                f"--{lost[0]} must come after --{flag}; in a study, give it where the class is "
                "named"
            )
        flags.append(flag)
    spec = nested([Assignment("model.policy", "Orthogonal", ""), *own])["model"]["policy"]
    policy = from_spec(spec, "model.policy")
    try:
        to_spec(policy)
    except TypeError as error:
        raise InputError(f"model.policy: {error}") from error
    return policy


@dataclass(frozen=True)
class Selection:
    """The network, data and task that a config names. Their constructors give their options."""

    arch: str
    data_name: str
    task_name: str  # empty for the one that the data picks
    architecture: Architecture
    data_class: type[LightningDataModule]
    task_class: type[Task]

    @classmethod
    def of(cls, assignments: Sequence[Assignment]) -> "Selection":
        chosen = SELECTORS | {a.key: a.value for a in assignments if a.key in SELECTORS}
        arch, data_name, task_name = (
            str(chosen["model.arch"]),
            str(chosen["data.name"]),
            chosen["task"],
        )
        data_class = find_data_class(data_name, last_value(assignments, "data.config"))
        architecture = find_architecture(arch, "model.arch", getattr(data_class, "fact_names", ()))
        picked = getattr(data_class, "default_task", None)
        task_class = find_class(task_name or picked or "classification", Task, TASKS, "task")
        if picked and task_class is find_class(picked, Task, TASKS, "task"):
            task_name = None
        return cls(arch, data_name, str(task_name or ""), architecture, data_class, task_class)

    @cached_property
    def options(self) -> dict[str, dict[str, Option]]:
        """By section, without what the run or the data supplies."""
        facts = getattr(self.data_class, "fact_names", ())
        model = {k: v for k, v in self.architecture.options.items() if k not in facts}
        task = plain_options(self.task_class)
        task = {k: v for k, v in task.items() if k not in (*_SUPPLIED_TO_TASKS, *facts)}
        data = plain_options(self.data_class)
        data = {k: v for k, v in data.items() if k not in ("seed", "hub_name")}
        moved = {name: task.pop(name) for name in UNDER_MODEL if name in task}
        if taken := model.keys() & moved.keys():
            advice = f"needs another name for its argument {min(taken)}"
            raise InputError(f"model.arch: {self.arch} {advice}")
        if "name" in options_of(self.data_class):
            raise InputError(
                f"data.name: {self.data_name} needs another name for its argument name"
            )
        return {"model": model | moved, "data": data, "task": task}

    def option(self, key: str) -> Option | None:
        """The option that `key` sets, or a part of."""
        section, name, *_ = [*key.replace("+", "").split("."), ""]
        return self.options.get(section, {}).get(name)

    def owner(self, key: str) -> str:
        section, _, name = key.partition(".")
        task = self.task_name or self.task_class.__name__
        owners = {"model": self.arch, "data": self.data_name, "task": task}
        return task if name in UNDER_MODEL else owners[section]

    def components(self, sections: dict[str, Any]) -> tuple[Component[Any], ...]:
        """The network, the data and the task with their options."""
        known, values = {}, {}
        for section, options in self.options.items():
            known[section] = dict(options)
            values[section] = checked_arguments(options, sections.get(section, {}), section)
        for name in plain_options(self.task_class).keys() & UNDER_MODEL:
            known["task"][name] = known["model"].pop(name)
            if name in values["model"]:
                values["task"][name] = values["model"].pop(name)
        return (
            with_defaults(
                self.arch, self.architecture.constructor, known["model"], values["model"]
            ),
            with_defaults(self.data_name, self.data_class, known["data"], values["data"]),
            with_defaults(self.task_name, self.task_class, known["task"], values["task"]),
        )


def _for_selection(assignments: Sequence[Assignment], selection: Selection) -> list[Assignment]:
    """Those that set an option. A file's option that the chosen class lacks is left out."""
    kept: list[Assignment] = []
    for index, one in enumerate(assignments):
        if one.key in SELECTORS or one.is_under("model.policy"):
            continue
        option, section = selection.option(one.key), one.key.partition(".")[0]
        for withheld, advice in _WITHHELD.items():
            if one.is_under(withheld) and not option:
                raise InputError(f"{one.where} is not an option here: {advice}")
        may_be_placeholder = section == "model" and (option is None or one.value is None)
        if may_be_placeholder and is_placeholder(one.key, one.value):
            kept = [earlier for earlier in kept if earlier.key != one.key]
        elif option or section not in selection.options or one.key == section:
            kept.append(one)
        elif not one.is_flag and _selection_of_file(assignments, index).option(one.key):
            owner = selection.owner(one.key)
            warnings.warn(f"{one.where} is left out, as {owner} has no such option", stacklevel=1)
        else:
            known = [f"{section}.{name}" for name in selection.options[section]]
            raise unknown_option(
                one.key, [*known, *SELECTORS, "model.policy"], selection.owner(one.key)
            )
    return kept


def _selection_of_file(assignments: Sequence[Assignment], index: int) -> Selection:
    """A file was written for the classes that were chosen where it ends."""
    end = max(i for i, other in enumerate(assignments) if other.source == assignments[index].source)
    return Selection.of(assignments[: end + 1])


def _last_class(assignments: Sequence[Assignment], key: str, base: type) -> Component[Any]:
    """The last class named for `key`. It keeps those of the options before it that it has too."""
    name: Any = DEFAULT_CLASSES[key]
    options: list[Assignment] = []

    def component() -> Component[Any]:
        spec = nested([Assignment(key, name, ""), *options])[key]
        return component_of(spec, base, key)

    for one in (one for one in assignments if one.is_under(key, f"{key}+")):
        if one.key != key:
            options.append(one)
            continue
        known = options_of(component_class(one.value, base, key))
        carried = [earlier for earlier in options if earlier.key.split(".")[1] in known]
        if carried != options:
            component()  # a misspelt option is refused, and not dropped
        name, options = one.value, carried
    return component()


def _stream(given: Any) -> Component[StreamMonitor]:
    known = plain_options(StreamMonitor)
    known = {name: option for name, option in known.items() if name != "inputs"}
    return with_defaults("", StreamMonitor, known, checked_arguments(known, given, "stream"))


def _refuse_what_cannot_run(config: RunConfig) -> None:
    for callback in config.trainer.listed_callbacks:
        name = callback.constructor.__name__
        if name in _WITHHELD_CALLBACKS:
            raise InputError(
                f"trainer.callbacks: {name} cannot be used here: {_WITHHELD_CALLBACKS[name]}"
            )
    for one in flatten(config.as_plain(), ""):
        if isinstance(one.value, float) and not math.isfinite(one.value):
            advice = "" if config.sets(one.key) else "; let None be the class's default"
            raise InputError(f"{one.key} is {one.value}, not a finite number{advice}")
