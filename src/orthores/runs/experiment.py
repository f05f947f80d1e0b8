"""From a config to everything that a run is, built and checked but not yet started."""

import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import seed_everything
from torch import nn

from orthores.config.components import Component, construct, options_of, typed_arguments
from orthores.config.identity import Settings
from orthores.data.base import DataModule
from orthores.data.factory import build_data
from orthores.data.plan import BatchLimits, BatchPlan
from orthores.data.summary import DataSummary
from orthores.errors import InputError
from orthores.models.factory import NAMED, build_network, expected_of_data
from orthores.residual.policy import Policy
from orthores.residual.probe import call_model, side_pass
from orthores.residual.site import has_sites, site_rules
from orthores.residual.spec import reloadable_spec, short_name
from orthores.retrofitting import retrofit
from orthores.retrofitting.values import EXAMPLE_ATTRIBUTE, outline
from orthores.runs.budget import length_within
from orthores.runs.config import RunConfig
from orthores.runs.hardware import Hardware, resolve_hardware
from orthores.training.optimization import restart_steps
from orthores.training.schedules import RunLength, warn_of_cut_schedule
from orthores.training.stream import StreamMonitor
from orthores.training.task import Task, fixed_inputs

_DEFAULT_EPOCHS = 10
# A Task keeps each argument under its own name, or under this one.
_KEPT_AS = {"optimizer": "make_optimizer", "schedule": "lr_schedule", "groups": "parameter_groups"}


@dataclass(frozen=True)
class Experiment:
    config: RunConfig
    hardware: Hardware
    data: DataModule
    summary: DataSummary
    task: Task
    stream: StreamMonitor
    plan: BatchPlan
    length: RunLength

    @cached_property
    def settings(self) -> Settings:
        """Those of the config, with what was found once the data and the devices were known."""
        found = {f"data.{key}": value for key, value in self.summary.settings.items()} | {
            "trainer.precision": self.hardware.precision,
            "trainer.sync_batchnorm": self.hardware.sync_batchnorm,
            "plan.world_size": self.plan.world_size,
            "plan.device_batch": self.plan.device_batch,
        }
        if not self.data.follows_plan:
            found["plan.global_batch"] = self.plan.global_batch
        if not self.summary.is_known_by_content and "root" in self.config.data.options:
            found["data.root"] = _absolute(self._root)
        settings = self._without_facts.settings
        return Settings(settings | found, settings.without(found).defaults)

    @property
    def label(self) -> dict[str, Any]:
        return {
            "arch": self.config.model.name,
            "data": self.config.data.name,
            "policy": short_name(self.task.policy),
            "seed": self.config.seed_everything,
        }

    @cached_property
    def stored_config(self) -> dict[str, Any]:
        """The config as a run keeps it: valid from any working folder, and after a move."""
        config = self._without_facts.as_plain(stored=True)
        data = config["data"]
        if "root" in data:
            data["root"] = self._root
        for key in data.keys() & {"root", "cache_dir"}:
            # A user's option of that name may be no path.
            if isinstance(data[key], str) and os.path.exists(_absolute(data[key])):  # noqa: PTH110
                data[key] = _absolute(data[key])
        return config

    @property
    def data_root(self) -> Any:
        return self.stored_config["data"].get("root")

    @property
    def _root(self) -> Any:
        given = self.config.data.options["root"]
        return self.data.default_root if given is None else given

    @property
    def _without_facts(self) -> RunConfig:
        """The config without the options that the data's facts have filled."""

        def without(part: Component[Any]) -> Component[Any]:
            options = {k: v for k, v in part.options.items() if k not in self.summary.facts}
            return replace(part, options=options)

        return replace(
            self.config, model=without(self.config.model), task=without(self.config.task)
        )


def build_experiment(
    config: RunConfig, *, open_data: bool = True, weights: bool = True
) -> Experiment:
    """The data, the network under its policy, and the task, in that order. Writes nothing.

    Without `open_data` a set's published sizes stand in; without `weights` none are loaded.
    """
    config = _with_stream_length(config)
    if not (config.trainer.has_length or config.budget.given):
        config = replace(config, trainer=replace(config.trainer, max_epochs=_DEFAULT_EPOCHS))
    with config.explaining():
        hardware, stream = resolve_hardware(config.trainer), config.stream.build("stream")
        data = data_for_network(config)
        with config.explaining("data.root"):
            summary = (None if open_data else data.expected_summary()) or data.open_splits()
        plan = data.plan_within(_batch_limits(config, hardware), summary.sizes.get("train", 0))
        data.check_own_loaders()
        summary = replace(summary, notes=(*dict.fromkeys([*summary.notes, *data.notes]),))

        seed_everything(config.seed_everything, verbose=False)
        net = configured_network(config, summary.facts, weights)
        if memory := getattr(net, "data_memory", None):  # what pretrained weights expect of it
            data.recall(memory)

        building = partial(build_task, config, summary, net, config.policy, **_optimizing(config))
        if config.budget.given:
            task = building(run_length=None)  # which is counted from the task
            length, note = length_within(config.budget, task, data, summary, plan)
            task.run_length, summary = length, replace(summary, notes=(*summary.notes, note))
        else:
            limits = config.trainer.max_epochs, config.trainer.max_steps
            length = RunLength.within(plan.steps_per_epoch, *limits)
            task = building(run_length=length)
        hardware = _with_sound_precision(hardware, config, task, summary.example_batch)
        task.build_optimizer(check=True)
        warn_of_cut_schedule(task.lr_schedule, length, restart_steps(config.policy, length))
    return Experiment(config, hardware, data, summary, task, stream, plan, length)


def _with_sound_precision(
    hardware: Hardware, config: RunConfig, task: Task, batch: Any
) -> Hardware:
    """In bf16, a CPU gives garbage as the gradient of a strided kernel that is mostly padding."""
    strided = [
        layer
        for layer in task.net.modules()
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and max(layer.stride) > 1
        and any(layer.padding)
    ]
    if not (hardware.device.type == "cpu" and hardware.precision == "bf16-mixed" and strided):
        return hardware
    overhanging = []

    def note(layer: Any, args: tuple[torch.Tensor, ...]) -> None:
        sides = zip(args[0].shape[2:], layer.padding, strict=False)
        if any(side <= padding for side, padding in sides):
            overhanging.append(layer)

    with ExitStack() as hooks, side_pass(task.net):
        for layer in strided:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        device = strided[0].weight.device  # which is meta where no weights were asked for
        call_model(task.net, move_data_to_device(fixed_inputs(task, batch), device))
    if overhanging and config.trainer.precision != "auto":
        raise InputError(
            f"trainer.precision: in bf16 a CPU gets the gradient of {overhanging[0]} wrong on so "
            "small an input; use auto, 32-true or larger images"
        )
    return replace(hardware, precision="32-true") if overhanging else hardware


def _with_stream_length(config: RunConfig) -> RunConfig:
    """A stream is read as far as the run goes. Under a budget, a trial with one step tells that."""
    if not config.data.options.get("streaming") or config.trainer.max_epochs:
        return config
    with config.explaining():
        options_for = data_for_network(config).options_for_length
    steps = config.trainer.max_steps
    if config.budget.given and options_for(1):
        steps = build_experiment(config.with_data(options_for(1)), weights=False).length.steps
    return config.with_data(options_for(steps)) if steps > 0 else config


def data_for_network(config: RunConfig) -> DataModule:
    """Not yet open, since the network may decide how it is read, as by its own tokenizer."""
    data = build_data(config.data, config.seed_everything)
    if expected := expected_of_data(config.model.name, config.model.options, data.fact_names):
        data.recall(expected)
    return data


def _batch_limits(config: RunConfig, hardware: Hardware) -> BatchLimits:
    """The limits count optimizer steps, so that they mean the same under any accumulation."""
    trainer = config.trainer
    return BatchLimits(
        hardware.world_size,
        accumulation=trainer.accumulate_grad_batches,
        steps=trainer.overfit_batches or trainer.limit_train_batches,
        repeats_first_epoch=bool(trainer.overfit_batches),
    )


def configured_network(config: RunConfig, facts: dict[str, Any], weights: bool) -> nn.Module:
    arch, options = config.model.name, _with_facts(config, "model", config.model, facts)
    if not weights and options.get("pretrained"):
        options["pretrained"] = False
    # Other networks may need real numbers, as retrofitting does to prove its sites.
    device = torch.device("meta") if arch in NAMED and not weights else nullcontext()
    with config.explaining("model"), device:
        return build_network(arch, options, config.policy, "model")


def build_task(
    config: RunConfig, summary: DataSummary, net: nn.Module, policy: Policy, **supplied: Any
) -> Task:
    """The task around `net`, for `fit` and for scoring. A network without sites gets them here."""
    cls, name = config.task.constructor, config.task.constructor.__name__
    if not config.task.name and not getattr(config.data.constructor, "default_task", None):
        _require_labels(summary.example_batch, config.data.name)
    supplied |= {"net": net, "seed": config.seed_everything}
    if not supplied.keys() <= options_of(cls).keys():
        raise InputError(
            f"task: {name}.__init__ must take **options and pass them on to super().__init__"
        )
    options = _with_facts(config, "task", config.task, summary.facts) | supplied
    random_state, rules = torch.get_rng_state(), has_sites(net) and site_rules(net)
    task = construct(cls, options, "task")
    if lost := [k for k, v in supplied.items() if getattr(task, _KEPT_AS.get(k, k)) != v]:
        raise InputError(
            f"task: {name}.__init__ must pass {lost[0]} on to super().__init__; give an argument "
            "of your own another name"
        )
    if rules and site_rules(net) != rules:
        raise InputError(
            f"task: {name}.__init__ changes the rule from {policy} to {task.policy}; choose the "
            "rule with --model.policy"
        )
    if not task.scores:
        raise InputError(f"task: {name}.scores is empty")

    with config.explaining("model"):
        reloadable_spec(policy)
        example = fixed_inputs(task, summary.example_batch)
        setattr(net, EXAMPLE_ATTRIBUTE, outline(example))
        if not has_sites(net):
            retrofit(net, policy, example)
            torch.set_rng_state(random_state)
            task = construct(cls, options, "task")  # again, as it may have copied the network
    return task


def _with_facts(
    config: RunConfig, section: str, part: Component[Any], facts: dict[str, Any]
) -> dict[str, Any]:
    """A constructor's options, with each fact of the data that it names."""
    facts = {name: value for name, value in facts.items() if name in options_of(part.constructor)}
    for name, fact in facts.items():
        key, given = f"{section}.{name}", part.options.get(name)
        # A file that --print_config wrote holds the default.
        unset = (None,) if config.sets(key, by_flag=True) else (None, part.defaults.get(name))
        if given not in (fact, *unset):
            raise InputError(f"{key} is {given}, but the data gives {fact}", key=key)
    return part.options | facts


def _require_labels(batch: Any, data_name: str) -> None:
    """Cross-entropy would take other targets too, and give a wrong loss with no error."""
    labels = batch[1] if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or labels.ndim != 1:
        raise InputError(
            f"task: the batches of {data_name} are not inputs with class labels, and it has no "
            "default_task; name a Task with --task"
        )


def _optimizing(config: RunConfig) -> dict[str, Any]:
    arguments = typed_arguments(config.optimizer.constructor, config.optimizer.options, "optimizer")
    arguments = {k: tuple(v) if isinstance(v, list) else v for k, v in arguments.items()}
    return {
        "optimizer": partial(config.optimizer.constructor, **arguments),
        "schedule": config.schedule.build("schedule"),
        "groups": config.groups,
        "layer_decay": config.layer_decay,
        "policy_lr_scale": config.policy_lr_scale,
    }


def _absolute(place: Any) -> Any:
    is_local = isinstance(place, str) and "://" not in place
    return str(Path(place).expanduser().absolute()) if is_local else place
