"""Layers that are frozen or thawed during a run, on any ranks and across a resume."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from orthores.compat import rebuild_ddp
from orthores.errors import InputError
from orthores.training.combined import CombinedOptimizer, unfuse_sgd


class Freezer(Callback):
    """Keeps DDP, the optimizer and the layers' modes in step with what a task has frozen."""

    def __init__(self, task: Any) -> None:
        self.task = task
        self._resumed: dict[str, Any] = {}
        self._at_start: dict[str, bool] = {}
        self._held: list[nn.Module] = []  # norms that keep their statistics

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._parameters = dict(self.task.named_parameters())
        self._trainable = self._flags()  # as DDP found them
        self._at_start, self._is_settled = self._switches(), False
        resumed, self._resumed = self._resumed, {}
        owners = dict(self.task.named_modules()) | self._parameters
        for name, value in resumed.get("switched", {}).items():
            path, _, attribute = name.rpartition(".")
            setattr(owners[path], attribute, value)
        self._asleep = _wake(self.task.net, self._still(trainer))
        for optimizer, groups in zip(trainer.optimizers, resumed.get("groups", []), strict=False):
            if len(groups) > len(optimizer.param_groups):  # the stored state fills in their options
                optimizer.param_groups = [
                    {"params": [self._parameters[name] for name in names]} for names in groups
                ]

    def follow(self) -> None:
        """Call this after the last hook that may freeze anything before a step."""
        trainer, trainable = self.task.trainer, self._flags()
        if trainable != self._trainable:
            if isinstance(trainer.model, DistributedDataParallel):
                rebuild_ddp(trainer.strategy)
            for optimizer in trainer.optimizers:
                unfuse_sgd(optimizer)  # whose kernel needs momentum for all parameters or for none
        if trainable != self._trainable or not self._is_settled:
            self._trainable, self._is_settled = trainable, True
            self._optimize_thawed(trainer)
            self._settle_modes(self._still(trainer))
        for norm in self._held:  # each time, as a task may call train()
            norm.eval()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        if not isinstance(trainer.model, DistributedDataParallel):
            return
        for (name, parameter), before in zip(
            self._parameters.items(), self._trainable, strict=True
        ):
            if parameter.requires_grad and not before:
                raise InputError(
                    f"{name} was thawed within a step, so the ranks would not average its "
                    "gradient; thaw it in on_train_batch_start or on_train_epoch_start"
                )

    def _flags(self) -> list[bool]:
        return [parameter.requires_grad for parameter in self._parameters.values()]

    def _optimize_thawed(self, trainer: Trainer) -> None:
        """A parameter that no optimizer has joins ours, with the settings that a run gives it."""
        if self.task._driver.length is None:  # the task has built its own optimizers
            return
        known = {p for optimizer in trainer.optimizers for p in _parameters_of(optimizer)}
        thawed = {p for p in self._parameters.values() if p.requires_grad} - known
        if not thawed:
            return
        optimizer = trainer.optimizers[0]
        base = optimizer.param_groups[0]
        for group in self.task.build_optimizer().param_groups:
            if joining := [parameter for parameter in group["params"] if parameter in thawed]:
                now = group["lr"] * base["lr"] / (base["initial_lr"] or 1)
                optimizer.add_param_group(
                    group | {"params": joining, "initial_lr": group["lr"], "lr": now}
                )

    def _still(self, trainer: Trainer) -> set[nn.Parameter]:
        """The parameters that are frozen, or that a rate of 0 holds."""
        still = {p for p in self._parameters.values() if not p.requires_grad}
        for optimizer in trainer.optimizers:
            for group in optimizer.param_groups:
                if group.get("initial_lr", group["lr"]) == 0:
                    still.update(group["params"])
        return still

    def _settle_modes(self, still: set[nn.Parameter]) -> None:
        for norm in self._held:
            norm.train()
        self._asleep = [body for asleep in self._asleep for body in _wake(asleep, still)]
        self._held = [norm for norm in _frozen_norms(self.task.net, still) if norm.training]

    # Lightning stores neither what is frozen nor the groups that an optimizer has gained.

    def _switches(self) -> dict[str, bool]:
        switches = {f"{k}.requires_grad": p.requires_grad for k, p in self._parameters.items()}
        for name, module in self.task.named_modules():
            if hasattr(module, "track_running_stats"):  # which BaseFinetuning turns off and on
                switches[f"{name}.track_running_stats"] = module.track_running_stats
        return switches

    def state_dict(self) -> dict[str, Any]:
        if not self._at_start:
            return {}
        names = {parameter: name for name, parameter in self._parameters.items()}
        switched = {k: v for k, v in self._switches().items() if v != self._at_start.get(k, v)}
        groups = [
            [[names.get(p) for p in group["params"]] for group in optimizer.param_groups]
            for optimizer in self.task.trainer.optimizers
        ]
        return {"switched": switched, "groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict


def leave_frozen_to_finetuning(optimizer: Optimizer, trainer: Trainer) -> None:
    """BaseFinetuning gives a layer its rate only if the optimizer does not have it yet."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if any(isinstance(callback, BaseFinetuning) for callback in callbacks):
        if isinstance(optimizer, CombinedOptimizer):
            raise InputError(
                "BaseFinetuning needs one optimizer, so no group may have its own optimizer or "
                "options; with those, thaw layers by requires_grad_ in a task's hook"
            )
        for group in optimizer.param_groups:
            group["params"] = [
                parameter for parameter in group["params"] if parameter.requires_grad
            ]


def _parameters_of(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _wake(module: nn.Module, still: set[nn.Parameter]) -> list[nn.Module]:
    """Pretrained bodies come in eval mode. Returns those that stay in it, since they are frozen.

    A single layer in that mode is meant to be in it, and so is what a hook puts there later.
    """
    if not module.training and any(module.children()):
        if still.issuperset(module.parameters()):
            return [module]
        module.train()
    return [body for child in module.children() for body in _wake(child, still)]


def _frozen_norms(net: nn.Module, still: set[nn.Parameter]) -> Iterator[nn.Module]:
    """Those that are frozen with a layer beside them. Fixed gains alone make no frozen body."""

    def is_frozen(layer: nn.Module) -> bool:
        return still.issuperset(layer.parameters(recurse=False))

    def is_norm(layer: nn.Module) -> bool:
        return getattr(layer, "track_running_stats", False)

    layers = [m for m in net.modules() if is_norm(m) or list(m.parameters(recurse=False))]
    for index, layer in enumerate(layers):
        beside = [other for other in layers[max(index - 1, 0) : index + 2] if not is_norm(other)]
        if is_norm(layer) and is_frozen(layer) and any(map(is_frozen, beside)):
            yield layer
