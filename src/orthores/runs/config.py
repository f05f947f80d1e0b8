"""The typed description of a run. Each field is a key of a config file, and a flag."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal

from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from torch import nn
from torch.optim import Optimizer

from orthores.config.components import Component, options_of, to_plain
from orthores.config.identity import Settings
from orthores.config.layers import Assignment, flatten
from orthores.errors import InputError
from orthores.residual.policy import Policy
from orthores.residual.spec import default_arguments, to_spec
from orthores.training import ParameterGroup, Schedule, StreamMonitor, Task

# A config holds these options of the task in its `model` section.
UNDER_MODEL = ("label_smoothing", "decay_policy_parameters", "compile")

_HOW_DATA_COMES = ("root", "cache_dir", "download", "num_workers", "max_device_batch")
# The fingerprint of the data has any effect that these have.
_WHAT_DATA_MAY_BE = ("encoding", "exact_labels", "max_overlap")
_Limit = int | float | None
_OBSERVERS = ("Monitor", "ProgressBar", "ModelSummary", "ModelCheckpoint")


def _free(default: Any) -> Any:
    """An option that changes where or how fast a run goes, or what it logs. It names no run."""
    return field(default=default, metadata={"free": True})


def _of_one_launch(default: Any) -> Any:
    """A free option that config.yaml does not keep."""
    return field(default=default, metadata={"free": True, "of_one_launch": True})


def _require(holds: bool, key: str, expected: str) -> None:
    if not holds:
        raise InputError(f"{key} must be {expected}", key=key)


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """Lightning's Trainer. docs/configs.md says where an option differs from Lightning's.

    Args:
        accelerator: cpu, cuda, mps, or auto for the best that is here.
        devices: Devices on each node: a count, a list, or auto for all. Null follows torchrun or
            srun, and is otherwise 1.
        num_nodes: Null follows torchrun or srun, and is otherwise 1.
        strategy: auto, fsdp to shard the network, ddp or ddp_find_unused_parameters_true.
        precision: auto is bf16-mixed where the device computes in bf16, else 16-mixed on a GPU and
            32-true on a CPU.
        max_epochs: The run's length; 10 if neither max_steps nor a budget is given.
        max_steps: The run's length in optimizer steps; -1 leaves it to max_epochs.
        max_time: Save and stop after this much training, as DD:HH:MM:SS. The same command goes on.
        check_val_every_n_epoch: Validate after every so many epochs.
        val_check_interval: Validate every so many optimizer steps, or at this fraction of an
            epoch, in place of after each epoch.
        accumulate_grad_batches: Split each device's share of data.batch_size into this many
            passes. Null follows data.max_device_batch. The global batch stays the same.
        limit_train_batches: Optimizer steps in an epoch, or a fraction of them.
        limit_val_batches: Validation batches on each device, or a fraction.
        limit_test_batches: Test batches on each device, or a fraction.
        overfit_batches: Train on the same few steps' batches in every epoch, and validate on as
            many.
        fast_dev_run: Try this many steps and validation batches, and keep nothing.
        num_sanity_val_steps: Validation batches to try before training.
        gradient_clip_val: Clip the gradient to this norm.
        gradient_clip_algorithm: norm, the default, or value to clip each entry.
        sync_batchnorm: Null is true on several GPUs. CPUs cannot.
        benchmark: Let cuDNN try its kernels and keep the fastest. Null is true on a GPU, unless
            deterministic is set or the data is a plain LightningDataModule.
        deterministic: Use only kernels that repeat their results, or warn of the others.
        detect_anomaly: Name the operation whose backward pass first gives a NaN.
        inference_mode: Score under torch.inference_mode, and not only without gradients.
        callbacks: Your own, each a name or a class_path with init_args.
            --trainer.callbacks.help NAME lists the options of one, and so for the next two.
        logger: Loggers beside TensorBoard and the tables. False turns TensorBoard off.
        profiler: simple, advanced, pytorch, or a class_path with init_args.
        log_every_n_steps: Every step is logged; this is how often points are written.
        enable_progress_bar: False also leaves out the line for each validation.
        enable_model_summary: Print Lightning's table of modules.
        default_root_dir: Where a run folder is made when run_dir is not given.
    """

    accelerator: str = _free("auto")
    devices: list[int] | int | str | None = _free(None)
    num_nodes: int | None = _free(None)
    strategy: str = _free("auto")
    precision: Literal["auto", "32-true", "bf16-mixed", "16-mixed", 32, "bf16", 16] = "32-true"
    max_epochs: int | None = None
    max_steps: int = -1
    max_time: str | dict[str, float] | None = _free(None)
    check_val_every_n_epoch: int | None = 1
    val_check_interval: _Limit = None
    accumulate_grad_batches: int | None = _free(None)
    limit_train_batches: _Limit = None
    limit_val_batches: _Limit = None
    limit_test_batches: _Limit = _free(None)
    overfit_batches: int | float = 0
    fast_dev_run: int | bool = False
    num_sanity_val_steps: int = _free(0)
    gradient_clip_val: float | None = None
    gradient_clip_algorithm: str | None = None
    sync_batchnorm: bool | None = None
    benchmark: bool | None = _free(None)
    deterministic: bool | Literal["warn"] | None = _free(None)
    detect_anomaly: bool = _free(False)
    inference_mode: bool = _free(True)
    callbacks: list[Component[Callback]] | Component[Callback] | None = None
    logger: bool | list[Component[Logger]] | Component[Logger] | None = _free(None)
    profiler: Literal["simple", "advanced", "pytorch"] | Component[Profiler] | None = _free(None)
    log_every_n_steps: int = _free(50)
    enable_progress_bar: bool | None = _free(None)
    enable_model_summary: bool = _free(False)
    default_root_dir: str = _free("runs")

    def __post_init__(self) -> None:
        counts = "max_epochs", "accumulate_grad_batches", "check_val_every_n_epoch"
        for name in *counts, "log_every_n_steps", "max_steps":
            value = getattr(self, name)
            unlimited = value is None or (name, value) == ("max_steps", -1)
            _require(unlimited or value >= 1, f"trainer.{name}", f"1 or more, not {value}")
        for name in "gradient_clip_val", "fast_dev_run":
            _require((getattr(self, name) or 0) >= 0, f"trainer.{name}", "0 or more")
        for name in "val_check_interval", "overfit_batches":
            value = getattr(self, name)
            unset = value is None or (name, value) == ("overfit_batches", 0)
            fits = unset or (value >= 1 if isinstance(value, int) else 0 < value <= 1)
            expected = f"a count of steps, or a fraction up to 1, not {value}"
            _require(fits, f"trainer.{name}", expected)
        if self.val_check_interval is not None:
            unused = self.check_val_every_n_epoch in (None, 1)
            _require(unused, "trainer.check_val_every_n_epoch", "left out with val_check_interval")
        self.seconds_allowed()

    def seconds_allowed(self) -> float | None:
        try:
            return Timer(self.max_time).time_remaining()  # type: ignore[arg-type]
        except (MisconfigurationException, TypeError, ValueError) as error:
            expected = f"DD:HH:MM:SS or such as {{hours: 4}}, not {self.max_time!r}"
            raise InputError(f"trainer.max_time must be {expected}") from error

    @property
    def has_length(self) -> bool:
        return self.max_epochs is not None or self.max_steps != -1

    @property
    def listed_callbacks(self) -> list[Component[Callback]]:
        return as_list(self.callbacks)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """A run's length. It replaces any length that was given before it.

    Args:
        tokens: The run's length in tokens.
        tokens_per_parameter: The same for each parameter, with the embedding and the head and
            without the rule's, so that all rules get the same tokens.
        flops: The run's length in FLOPs under its own rule. A costly rule gets fewer steps.
    """

    tokens: float | None = None
    tokens_per_parameter: float | None = None
    flops: float | None = None

    @property
    def given(self) -> dict[str, float]:
        return {unit: amount for unit, amount in vars(self).items() if amount is not None}


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When a run saves.

    Args:
        every_minutes: The longest time between saves within an epoch.
    """

    every_minutes: float = _free(15.0)


@dataclass(frozen=True)
class Provenance:
    """Where a config came from.

    Attributes:
        assignments: What the files and flags set, in the order in which they apply.
        imported: The modules that reading it imported.
        command: What launches.json records.
    """

    assignments: Sequence[Assignment] = ()
    imported: frozenset[str] = frozenset()
    command: str = ""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """All that a run is asked to be. `read_config` makes one from files and flags.

    Args:
        seed_everything: Seeds the weights, the batches, the augmentation and the policy's draws.
        run_dir: The run folder. Null names one after the model, data, policy, seed and settings.
        init_from: Start a new run from this checkpoint's weights; the policy and classes may
            differ.
        ckpt_path: validate and test: the checkpoint to score. fit: a run's last.ckpt, to continue
            that run without giving its settings again.
        extend: Lengthen the run in run_dir, finished or not, to a later end or a larger budget.
            The learning rate then follows the longer schedule.
        new_if_edited: After an edit to the run's code or inputs, true trains a new version in a
            folder of its own, and false goes on as the same run. Null starts a new version of an
            ended run whose folder fit chose, and otherwise asks for one of the two.
        layer_decay: Each block's learning rate over that of the block above it.
        policy_lr_scale: A factor on the rate of the residual rule's own parameters, in whatever
            group.
    """

    seed_everything: int = 0
    run_dir: str | None = _of_one_launch(None)
    init_from: str | None = None
    ckpt_path: str | None = _of_one_launch(None)
    extend: bool = _of_one_launch(False)
    new_if_edited: bool | None = _of_one_launch(None)
    model: Component[nn.Module] = field(metadata={"free": ("compile", "checkpointing")})
    policy: Policy
    data: Component[LightningDataModule] = field(
        metadata={"free": (*_HOW_DATA_COMES, *_WHAT_DATA_MAY_BE)}
    )
    task: Component[Task]  # its name is empty if the data picks it
    optimizer: Component[Optimizer] = field(metadata={"free": ("fused", "foreach", "capturable")})
    groups: dict[str, ParameterGroup]
    layer_decay: float | None = None
    policy_lr_scale: float = 1.0
    schedule: Component[Schedule]
    stream: Component[StreamMonitor] = field(metadata={"free": True})
    budget: Budget = Budget()
    checkpoint: CheckpointConfig = CheckpointConfig()
    trainer: TrainerConfig = TrainerConfig()
    provenance: Provenance = field(default=Provenance(), compare=False, repr=False)

    def __post_init__(self) -> None:
        _require(0 <= self.seed_everything < 2**32, "seed_everything", "0 to 2**32 - 1")
        _require(self.checkpoint.every_minutes >= 0, "checkpoint.every_minutes", "0 or more")
        is_alone = len(self.budget.given) == 1 and not self.trainer.has_length
        for unit, amount in self.budget.given.items():
            _require(amount > 0, f"budget.{unit}", f"above 0, not {amount}")
            _require(is_alone, f"budget.{unit}", "the only length that its file gives")

    def as_plain(self, *, stored: bool = False) -> dict[str, Any]:
        """As a config file holds it. A `stored` one has nothing that concerns one launch."""
        plain = {
            part.name: to_plain(getattr(self, part.name))
            for part in fields(self)
            if part.name not in ("policy", "provenance")
            and not (stored and part.metadata.get("of_one_launch"))
        }
        of_model, of_task = _split_task(self.task.options)
        policy = to_spec(self.policy)
        return plain | {
            "model": {"arch": self.model.name, **self.model.options, **of_model, "policy": policy},
            "data": {"name": self.data.name, **self.data.options},
            "task": {"class_path": self.task.name or None, "init_args": of_task},
            "groups": {
                name: {key: value for key, value in group.items() if value not in (None, {})}
                for name, group in plain["groups"].items()
            },
            "stream": self.stream.options,
        }

    @property
    def defaults(self) -> dict[str, Any]:
        """Each option's default under its dotted key, for the classes that this config names."""
        of_model, of_task = _split_task(self.task.defaults)
        plain = {name: to_plain(option.default) for name, option in own_options().items()} | {
            "model": self.model.defaults | of_model | {"policy": default_arguments(self.policy)},
            "data": self.data.defaults,
            "task": {"class_path": None, "init_args": of_task},
            "optimizer": self.optimizer.defaults,
            "schedule": self.schedule.defaults,
        }
        return _dotted(plain)

    @property
    def settings(self) -> Settings:
        """The options that change the result."""
        free = (*(f"{key}." for key in _free_keys(self)), "trainer.callbacks.")
        values = {k: v for k, v in _dotted(self.as_plain()).items() if not f"{k}.".startswith(free)}
        acting = [one for one in self.trainer.listed_callbacks if not _only_observes(one.name)]
        values["trainer.callbacks"] = to_plain(acting) or None
        if self.groups:
            values["groups"] = list(self.groups)  # their order decides which takes a parameter
        return Settings(values, self.defaults)

    def without_downloads(self) -> "RunConfig":
        return self.with_data({"download": False}) if "download" in self.data.options else self

    def with_data(self, options: Mapping[str, Any]) -> "RunConfig":
        return replace(self, data=replace(self.data, options={**self.data.options, **options}))

    def sets(self, key: str, *, by_flag: bool = False) -> bool:
        """Whether a file or a flag gave this option."""
        given = (one for one in self.provenance.assignments if one.is_flag or not by_flag)
        return any(one.key == key for one in given)

    def explaining(self, key: str | None = None) -> AbstractContextManager[None]:
        return explaining(self.provenance.assignments, key)


def own_options() -> dict[str, Any]:
    """The options of a RunConfig that depend on no class that it names."""
    options = options_of(RunConfig)
    return {name: o for name, o in options.items() if not o.required and name != "provenance"}


def as_list(value: Any) -> list[Any]:
    """The callbacks or loggers of an option that takes one, several or none."""
    if value is None or isinstance(value, bool):
        return []
    return value if isinstance(value, list) else [value]


def _split_task(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    of_model = {name: value for name, value in options.items() if name in UNDER_MODEL}
    return of_model, {name: value for name, value in options.items() if name not in UNDER_MODEL}


def _dotted(plain: Mapping[str, Any]) -> dict[str, Any]:
    return {one.key: one.value for one in flatten(to_plain(plain), "")}


def _free_keys(section: Any) -> Iterator[str]:
    for part in fields(section):
        free, value = part.metadata.get("free", ()), getattr(section, part.name)
        if free is True:
            yield part.name
        elif is_dataclass(value):
            yield from (f"{part.name}.{key}" for key in (*free, *_free_keys(value)))


def _only_observes(class_path: str) -> bool:
    return class_path.startswith(("lightning.", "orthores.")) and class_path.endswith(_OBSERVERS)


@contextmanager
def explaining(assignments: Sequence[Assignment], key: str | None = None) -> Iterator[None]:
    """Put before an InputError the config file that set its option.

    The option is the error's `key`, or the one that its message starts with, or else `key`.
    """
    try:
        yield
    except InputError as error:
        message = str(error)
        error.key = error.key or _leading_key(message) or key
        file = _file_that_set(error.key, message, assignments) if error.key else None
        if file and not message.startswith(f"{file}: "):
            error.args = (f"{file}: {message}",)
        raise


def _leading_key(message: str) -> str | None:
    sections = "|".join(part.name for part in fields(RunConfig))
    found = re.match(rf"({sections})(\.[\w-]+)*(?=[:, ]|$)", message)
    return found[0] if found else None


def _file_that_set(key: str, message: str, assignments: Sequence[Assignment]) -> str | None:
    exact = [a for a in assignments if a.key == key]
    related = [a for a in assignments if f"{key}.".startswith(f"{a.key}.")]
    within = [a for a in assignments if a.key.startswith(f"{key}.")]
    named = [a for a in within if a.key.rpartition(".")[2] in re.findall(r"\w+", message)]
    culprits = named or exact or related or within
    return culprits[-1].source if culprits and not culprits[-1].is_flag else None
