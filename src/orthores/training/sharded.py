"""Working with a network of which each rank may hold only a shard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils import get_total_norm


def is_sharded(net: nn.Module) -> bool:
    """If so, a pass through it needs every rank."""
    return isinstance(net, FSDPModule)


def local(tensor: Tensor) -> Tensor:
    """This rank's entries, detached and not copied."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(value: Tensor, parameter: Tensor) -> Tensor:
    """This rank's part of a whole tensor, if it has the shape of a sharded parameter."""
    if isinstance(value, DTensor) or not isinstance(parameter, DTensor):
        return value
    if value.shape != parameter.shape:
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Over all their entries. Every rank must call this if any is sharded."""
    norm = get_total_norm([tensor for tensor in tensors if not isinstance(tensor, DTensor)])
    if shards := [local(tensor) for tensor in tensors if isinstance(tensor, DTensor)]:
        squares = get_total_norm(shards).square()
        distributed.all_reduce(squares)
        return (squares + norm.square()).sqrt()
    return norm


@contextmanager
def borrowed(net: nn.Module) -> Iterator[dict[int, Any]]:
    """A sharded network cannot be copied, so it is put back as it was.

    Gives the memo under which a deep copy of its owner has this same network.
    """
    attributes = {module: dict(vars(module)) for module in net.modules()}
    tensors = [*net.parameters(), *net.buffers()]
    values = [local(tensor).to("cpu", copy=True) for tensor in tensors]
    try:
        yield {id(part): part for part in (*attributes, *tensors)}
    finally:
        for module, before in attributes.items():
            if isinstance(module, FSDPModule):
                module.reshard()
            vars(module).clear()
            vars(module).update(before)
        for tensor, value in zip(tensors, values, strict=True):
            local(tensor).copy_(value)
        net.zero_grad()
