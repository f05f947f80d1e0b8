"""Lightning's strategy for `--trainer.strategy fsdp`.

Its own ModelParallelStrategy goes around the checkpoint plugin, and keeps no parameter whole.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy
from lightning_utilities import apply_to_collection
from torch import Tensor, distributed, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication

from orthores.errors import InputError
from orthores.runs.sharding import shard
from orthores.storage.checkpoint import plain_checkpoint
from orthores.storage.shards import Place, holders, read_shards, write_shards
from orthores.training.combined import parts_of, unfuse_sgd
from orthores.training.muon import Muon
from orthores.training.sharded import local, shard_like, total_norm
from orthores.training.task import Task

# Our Muon gathers each matrix. The others treat every entry alone, so shards make no difference.
SHARDABLE = (optim.AdamW, optim.Adam, optim.SGD, optim.RMSprop, optim.Adamax, optim.NAdam, Muon)


def refuse_what_would_differ(task: Task, precision: str, callbacks: Iterable[Callback]) -> None:
    obstacles = [
        f"{type(part).__name__}, which may update shards differently from whole matrices; use one "
        f"of {', '.join(known.__name__ for known in SHARDABLE)}"
        for part in parts_of(task.build_optimizer())
        if type(part) not in SHARDABLE
    ]
    obstacles += [
        f"{type(callback).__name__}, which needs a whole copy of the network"
        for callback in callbacks
        if isinstance(callback, WeightAveraging | StochasticWeightAveraging)
    ]
    if precision == "16-mixed":
        obstacles.append("16-mixed, as ranks would skip different steps; use bf16-mixed or 32-true")
    if obstacles:
        raise InputError(f"trainer.strategy fsdp cannot train with {obstacles[0]}")


class ShardedStrategy(DDPStrategy):
    """FSDP2 shards the network's matrices. The rest is on every rank, and averaged here."""

    lightning_module: Task

    def model_to_device(self) -> None:
        task = self.lightning_module
        mesh = init_device_mesh(self.root_device.type, (self.world_size,))
        shard(task.net, task, mesh, bf16=self.precision_plugin.precision == "bf16-mixed")
        task.to(self.root_device)

    def configure_ddp(self) -> None:
        self._whole = [p for p in self.lightning_module.parameters() if not isinstance(p, DTensor)]
        _copy_from_rank_0([*self._whole, *self.lightning_module.buffers()])
        self.precision_plugin.clip_grad_by_norm = _clip  # type: ignore[method-assign, assignment]

    def on_validation_start(self) -> None:
        _copy_from_rank_0(self.lightning_module.buffers())  # which are those that it saves

    def post_backward(self, closure_loss: Tensor) -> None:
        """A parameter that no rank has used keeps no gradient, as in one process."""
        if not (trained := [parameter for parameter in self._whole if parameter.requires_grad]):
            return
        unused = [parameter for parameter in trained if parameter.grad is None]
        used = torch.ones(len(trained), device=self.root_device)
        for index, parameter in enumerate(trained):
            if parameter.grad is None:
                parameter.grad, used[index] = torch.zeros_like(parameter), 0
        gradients = [parameter.grad for parameter in trained if parameter.grad is not None]
        joined = torch.cat([*(gradient.flatten() for gradient in gradients), used])
        distributed.all_reduce(joined.div_(self.world_size))
        *means, shares = joined.split([*(gradient.numel() for gradient in gradients), len(used)])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view_as(gradient))
        if unused:
            for parameter, share in zip(trained, shares.tolist(), strict=True):
                parameter.grad = parameter.grad if share else None

    def optimizer_step(
        self, optimizer: optim.Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        """The step mixes shards with whole tensors. In the network, that must stay an error."""
        unfuse_sgd(optimizer)  # torch has that kernel for whole tensors alone
        with ExitStack() as step:

            def then_allow_mixing() -> Any:
                loss = closure()
                step.enter_context(implicit_replication())
                return loss

            return super().optimizer_step(optimizer, then_allow_mixing, *args, **kwargs)

    def optimizer_state(self, optimizer: optim.Optimizer) -> dict[str, Any]:
        """With dicts of its own, from which saving takes the shards."""
        stored = optimizer.state_dict()
        return stored | {"state": {index: dict(slots) for index, slots in stored["state"].items()}}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        write_shards(checkpoint, Path(filepath))
        # A callback may keep a shard in its state.
        checkpoint = apply_to_collection(plain_checkpoint(checkpoint), DTensor, DTensor.full_tensor)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        parameters = [[p for g in o.param_groups for p in g["params"]] for o in self.optimizers]

        def parameter_at(place: Place) -> Tensor:
            return parameters[place[0]][place[1]]

        for place, holder in holders(checkpoint, "optimizer").items():
            value = holder[place[-1]]
            if not value.is_meta:  # it is mapped from a file, which will go
                holder[place[-1]] = shard_like(value, parameter_at(place)).clone()
        path = Path(self.lightning_module.trainer.ckpt_path or "")
        read_shards(path, checkpoint, "optimizer", parameter_at)
        super().load_optimizer_state_dict(checkpoint)

    def teardown(self) -> None:
        """Leaves the shards on their devices, where a run's last passes need them."""


def _copy_from_rank_0(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        dense = tensor.detach().contiguous()
        distributed.broadcast(dense, 0)
        tensor.detach().copy_(dense)


def _clip(optimizer: optim.Optimizer, limit: float) -> None:
    """As torch's `clip_grad_norm_`."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    factor = (limit / (total_norm(gradients) + 1e-6)).clamp(max=1.0)
    for gradient in gradients:
        local(gradient).mul_(factor)
