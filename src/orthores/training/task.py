"""The LightningModule that every task builds on. A task says what its loss and its scores are."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from tqdm import tqdm

from orthores.compat import align_logging_step, require_transfer_hook
from orthores.data.base import DataModule
from orthores.errors import InputError
from orthores.models.cost import forward_flops
from orthores.models.witness import Witness, input_outline, record_witness
from orthores.residual.policy import Policy, Progress
from orthores.residual.site import advance, find_sites, has_sites
from orthores.residual.spec import from_spec, to_spec
from orthores.retrofitting.values import EXAMPLE_ATTRIBUTE, tensors_in
from orthores.scores import Score
from orthores.seeds import fixed_randomness, seed_global_generators
from orthores.storage.checkpoint import Checkpoint, describe_network, net_weights
from orthores.training.compiling import compile_if_sound, compile_network, compiled_method
from orthores.training.freezing import Freezer, leave_frozen_to_finetuning
from orthores.training.groups import ParameterGroup
from orthores.training.optimization import (
    OptimizerFactory,
    build_optimizer,
    build_scheduler,
    known_length,
    length_of,
    restart_steps,
    restarts_of,
)
from orthores.training.schedules import RunLength, Schedule, WarmupCosine
from orthores.training.scorer import Scorer
from orthores.training.sharded import is_sharded

# Compiling takes tens of seconds or more, which a short run does not win back.
_MIN_STEPS_TO_COMPILE = 2000
_MIN_FLOPS_TO_COMPILE_ON_A_CPU = 2.5e13  # about three minutes of one core
PASSES = 3  # by the usual count, backward costs two forward passes and recomputing costs nothing


class Task(LightningModule):
    """Trains `net`. A subclass implements `loss`, and passes `**options` on to this constructor.

    Lightning's hooks are all yours. Under any Trainer, the `Driver` below seeds each step and
    advances the rule, a `Freezer` follows what you freeze, and a `Scorer` adds up the scores.

    Args:
        net: Any module with residual sites.
        optimizer: Makes the optimizer from parameters: `partial(torch.optim.AdamW, lr=1e-3)`.
        schedule: The learning rate over the run. The default is a cosine without warm-up.
        groups: Parameters with a rate, decay or optimizer of their own. The first match counts.
        layer_decay: Each block's learning rate over that of the block above it.
        policy_lr_scale: A factor on the rate of the rule's own parameters, in whatever group.
        decay_policy_parameters: Apply weight decay to a learned rule's parameters too.
        compile: Train under torch.compile. auto does so for runs long enough to gain by it.
        seed: The seed of the policy's draws and of each step's randomness. The default is torch's.
        run_length: The default is to ask the Trainer.
    """

    scores: tuple[Score, ...] = (Score("loss", mode="min"),)  # the first decides
    skips_filler = True  # so our DataModules add only whole batches of it
    net: Any

    def __init__(
        self,
        net: nn.Module,
        *,
        optimizer: OptimizerFactory | None = None,
        schedule: Schedule | None = None,
        groups: Mapping[str, ParameterGroup] | None = None,
        layer_decay: float | None = None,
        policy_lr_scale: float = 1.0,
        decay_policy_parameters: bool = False,
        compile: bool | Literal["auto"] = False,
        seed: int | None = None,
        run_length: RunLength | None = None,
    ) -> None:
        super().__init__()
        require_transfer_hook(LightningModule)
        self.net, self.run_length = net, run_length
        self.make_optimizer, self.lr_schedule = optimizer, schedule or WarmupCosine()
        self.parameter_groups, self.layer_decay = groups or {}, layer_decay
        self.policy_lr_scale = policy_lr_scale
        self.decay_policy_parameters = decay_policy_parameters
        self.wants_compile, self.compiled = compile, False
        self.seed = int(torch.initial_seed() if seed is None else seed)
        self.step_flops: int | None = None  # on one device, where a run has counted them
        self.last_scores: dict[str, float] = {}
        self._driver, self._scorer = Driver(self, keeps_seed=seed is not None), Scorer(self)
        self._freezer = Freezer(self)

    @property
    def policy(self) -> Policy:
        return find_sites(self.net)[0].policy

    def loss(self, batch: Any) -> Tensor:
        """The training loss of a batch, as a mean over its examples."""
        raise NotImplementedError(f"{type(self).__name__} must implement loss(batch)")

    def evaluate(self, batch: Any) -> dict[str, Any]:
        """For each score, one value for each example, or the arguments of its metric's `update`.

        It runs in eval mode, without gradients.
        """
        return {"loss": self.loss(batch).expand(extract_batch_size(self.inputs(batch)))}

    def summarise(self, means: dict[str, float]) -> dict[str, float]:
        """The scores, from the means of what `evaluate` gave: the place for a root or a ratio."""
        return means

    def inputs(self, batch: Any) -> Any:
        """What the probe gives the network: a tensor, a tuple of arguments, or keywords."""
        if isinstance(batch, Mapping):
            return next(iter(batch.values()))
        return batch[0] if isinstance(batch, list | tuple) else batch

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.net(*args, **kwargs)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._scorer.score(batch, batch_idx)  # calls `evaluate`

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._scorer.score(batch, batch_idx)

    # Optimizing.

    def configure_optimizers(self) -> Any:
        length, optimizer = self._driver.settle_length(), self.build_optimizer()
        leave_frozen_to_finetuning(optimizer, self.trainer)
        restarts = restart_steps(self.policy, length)
        scheduler = build_scheduler(optimizer, self.lr_schedule, length, restarts)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def build_optimizer(self, *, check: bool = False) -> Optimizer:
        """It trains the network, and whatever else of the task requires a gradient."""
        if self.make_optimizer is None:
            raise InputError("to train, pass optimizer=partial(torch.optim.AdamW, lr=...)")
        in_net = set(self.net.parameters())
        return build_optimizer(
            self.net,
            self.make_optimizer,
            groups=self.parameter_groups,
            layer_decay=self.layer_decay,
            decay_policy=self.decay_policy_parameters,
            extra={n: p for n, p in self.named_parameters() if p.requires_grad and p not in in_net},
            policy_lr_scale=self.policy_lr_scale,
            check=check,
        )

    def compile_training(self, **options: Any) -> None:
        """Put `loss` and the network under torch.compile. The state dict keeps its keys."""
        compile_network(self.net, **options)
        self.loss = compiled_method(self.loss, **options)  # type: ignore[method-assign]

    # The hooks through which a Trainer reaches the bookkeeping. Checkpoints need hooks of their
    # own, because `load_from_checkpoint` and `save_weights_only` run no callback.

    def configure_callbacks(self) -> Any:
        return [self._driver, self._freezer, self._scorer]

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> Any:
        self._freezer.follow()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._driver.save(checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._driver.load(checkpoint)

    def _on_before_batch_transfer(self, *args: Any, **kwargs: Any) -> Any:
        """Lightning has no public hook before those that transform a batch and move it."""
        self._driver.before_transfer()
        return super()._on_before_batch_transfer(*args, **kwargs)

    def __init_subclass__(cls, **options: Any) -> None:
        """Add the call of `super()` to an override of the public hooks above.

        An override that forgot it would train without seeds, or save weights without their rule.
        """
        super().__init_subclass__(**options)
        saving = "on_save_checkpoint", "on_load_checkpoint"
        for name in "configure_callbacks", "on_train_batch_start", *saving:
            override, ours = getattr(cls, name), getattr(Task, name)
            if override is not ours and not hasattr(override, "calls_super"):
                setattr(cls, name, _together(override, ours))


def _together(override: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """The override runs first, as it may change a checkpoint. Their callbacks are joined."""

    @wraps(override)
    def both(task: Task, *args: Any) -> Any:
        own, added = override(task, *args), ours(task, *args)
        if added is None:
            return own
        own = own if isinstance(own, Sequence) else [own] if own else []
        return [*(callback for callback in own if callback not in added), *added]

    both.calls_super = True  # type: ignore[attr-defined]
    return both


def wants_compiling(task: Task, steps: int | None) -> bool:
    if task.wants_compile != "auto":
        return task.wants_compile
    device, steps = task.device.type, steps or 0
    if device == "cpu" and all(site.info.kind == "conv" for site in find_sites(task.net)):
        return False  # the gain is within the noise
    if device == "cpu" and task.step_flops:
        return steps * task.step_flops >= _MIN_FLOPS_TO_COMPILE_ON_A_CPU
    return device in ("cpu", "cuda") and steps >= _MIN_STEPS_TO_COMPILE


class Driver(Callback):
    """Drives a task: its seeds, its rule's clock, restarts and checkpoints.

    It runs after the other callbacks, and before the task's own hooks.

    Args:
        keeps_seed: Whether the task's seed holds against that of a checkpoint.
    """

    def __init__(self, task: Task, *, keeps_seed: bool) -> None:
        self.task, self.keeps_seed = task, keeps_seed
        self.length: RunLength | None = None  # stays None if the task builds its own optimizer
        self._memory: dict[str, Any] = {}  # of the data that the weights were trained on
        self._copies: list[nn.Module] | None = None
        self._begun_epoch: int | None = None

    def teardown(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer's next module may be another."""
        ours = Task.configure_callbacks(self.task)
        trainer.callbacks = [callback for callback in trainer.callbacks if callback not in ours]

    on_exception = teardown  # type: ignore[assignment]

    # Training.

    def settle_length(self) -> RunLength:
        """The run's length, for the schedule and the rule alike."""
        self.length = self.task.run_length or length_of(self.task.trainer)
        return self.length

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if hidden := [name for name, _ in self.task.named_children() if hasattr(Task, name)]:
            raise InputError(
                f"task: the method {hidden[0]} hides the module self.{hidden[0]}; give the module "
                "another name"
            )
        if data := _our_data(trainer):
            self._memory = data.memory()
        # A checkpoint's state is loaded after this.
        self._fresh_states = [copy.deepcopy(o.state_dict()["state"]) for o in trainer.optimizers]
        if trainer.is_global_zero and (others := _trained_beside_net(trainer, self.task)):
            tqdm.write(f"Trained beside the network: {', '.join(others)}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = self.task
        self._clock = known_length(trainer)
        if length := self.length or task.run_length:
            self._clock = {"total_steps": length.steps, "steps_per_epoch": length.steps_per_epoch}
        self._restarts = restarts_of(task.policy, self._clock["steps_per_epoch"])
        self._compiles = not task.compiled and wants_compiling(task, self._clock["total_steps"])

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        task = self.task
        self._begun_epoch = task.current_epoch
        if _our_data(trainer):  # other loaders shuffle with these generators, and keep their order
            seed_global_generators("epoch", task.seed, task.current_epoch, device=task.device)

    def before_transfer(self) -> None:
        task = self.task
        trainer = task.trainer
        if not trainer.training:
            return
        # Lightning skips the hook in a resumed epoch, but checkpoints lack plain attributes.
        if self._begun_epoch != task.current_epoch and is_overridden("on_train_epoch_start", task):
            saved = copy.deepcopy(task.state_dict())
            self.on_train_epoch_start(trainer, task)
            task.on_train_epoch_start()
            task.load_state_dict(saved)  # what it does to weights and buffers was done already
        place = task.seed, task.global_step, trainer.fit_loop.batch_idx, task.global_rank
        seed_global_generators("transfer", *place, device=task.device)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        task = self.task
        step = task.global_step
        self._advance(step=step, epoch=task.current_epoch, seed=task.seed, **self._clock)
        place = task.seed, step, batch_idx, task.global_rank
        seed_global_generators("batch", *place, device=task.device)
        align_logging_step(trainer)
        if self._compiles:
            task.compiled, self._compiles = compile_if_sound(task, batch, batch_idx), False
        if step in self._restarts and batch_idx % trainer.accumulate_grad_batches == 0:
            for optimizer, fresh in zip(trainer.optimizers, self._fresh_states, strict=False):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(fresh)})
        if self.length and not task.automatic_optimization:  # Lightning then steps no schedule
            for config in trainer.lr_scheduler_configs:
                scheduler = config.scheduler
                while isinstance(scheduler, LambdaLR) and scheduler.last_epoch < step:
                    scheduler.step()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_gates()

    def _advance(self, **progress: Any) -> None:
        """The network and its copies, such as an average. A loaded teacher keeps its own time."""
        task = self.task
        if self._copies is None:
            others = [child for child in task.children() if child is not task.net]
            self._copies = [n for n in others if has_sites(n) and not find_sites(n)[0].progress]
        for net in task.net, *self._copies:
            advance(net, **progress)

    def _restore_gates(self) -> None:
        """Weight averaging swaps in stale copies of a policy's buffers."""
        if progress := find_sites(self.task.net)[0].progress:
            self._advance(**vars(progress))

    # Evaluation.

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Other class numbers or another vocabulary would give a wrong score and no error.
        data = _our_data(trainer)
        if data and trainer.state.fn != "fit" and self._memory:
            data.check_memory(self._memory)
            if notes := data.leave_out_seen(self._memory, "test" if trainer.testing else "val"):
                raise InputError(f"the loader was built with examples that must be {notes[0]}")

    on_test_start = on_validation_start

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._restore_gates()

    # Checkpoints.

    def save(self, checkpoint: dict[str, Any]) -> None:
        task = self.task
        site = find_sites(task.net)[0]
        policy = to_spec(site.policy)
        if "policy" in task.hparams:  # in case `apply_policy` has replaced it since
            checkpoint[task.CHECKPOINT_HYPER_PARAMS_KEY]["policy"] = policy
        checkpoint.setdefault("orthores", {}).update(
            describe_network(
                architecture=getattr(task.net, "architecture", None),
                policy=policy,
                progress=vars(site.progress or Progress(seed=task.seed)),
                example_input=getattr(task.net, EXAMPLE_ATTRIBUTE, None),
                memory=self._memory,
                witness=self._witness(checkpoint),
            )
        )

    def _witness(self, checkpoint: dict[str, Any]) -> Witness | None:
        net, shapes = self.task.net, input_outline(self.task.net)
        if is_sharded(net):  # which gathers its weights in the run's precision
            return record_witness(net, shapes, in_16_bits="16" in self.task.trainer.precision)
        return record_witness(net, shapes, net_weights(checkpoint))

    def load(self, checkpoint: dict[str, Any]) -> None:
        task = self.task
        stored = Checkpoint.of(Path("checkpoint"), checkpoint)
        if stored.is_sharded and any(t.is_meta for t in checkpoint["state_dict"].values()):
            raise InputError("Lightning cannot read a sharded checkpoint; orthores.load can")
        trained = from_spec(stored.policy)
        if to_spec(trained) != to_spec(task.policy):
            raise InputError(
                f"the checkpoint was trained under {trained}, but this module has {task.policy}; "
                "to change the rule on purpose, use init_from or orthores.load(path, policy=...)"
            )
        self._memory = stored.memory
        if not self.keeps_seed:
            task.seed = stored.progress["seed"]
            if "seed" in task.hparams:
                task.hparams["seed"] = task.seed
        self._advance(**stored.progress)


def fixed_inputs(task: Task, batch: Any) -> Any:
    """The task's `inputs`, with the same draws each time and none taken from training."""
    with fixed_randomness("inputs", device=task.device), torch.no_grad():
        return task.inputs(batch)


def _our_data(trainer: Trainer) -> DataModule | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, DataModule) else None


def _trained_beside_net(trainer: Trainer, task: Task) -> list[str]:
    """The task's attributes that hold a parameter of an optimizer."""
    groups = (group for optimizer in trainer.optimizers for group in optimizer.param_groups)
    others = {p for group in groups for p in group["params"]} - set(task.net.parameters())
    names = (name for name, p in task.named_parameters() if p in others and p.requires_grad)
    return list(dict.fromkeys(name.partition(".")[0] for name in names))


def example_flops(task: Task, batch: Any) -> dict[str, int]:
    """Of the network's forward pass, by part. A sharded network needs every rank."""
    inputs = fixed_inputs(task, move_data_to_device(batch, task.device))
    examples, device = len(next(tensors_in(inputs))), next(task.net.parameters()).device
    flops = forward_flops(task.net, move_data_to_device(inputs, device))
    return {part: count // examples for part, count in flops.items()}


def training_flops(task: Task, batch: Any) -> int:
    flops = example_flops(task, batch)
    return PASSES * (flops["branches"] + flops["rule"])
