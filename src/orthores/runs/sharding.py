"""Which weights FSDP2 shards, and in which units it gathers them.

Each branch is a unit, and not each block as is usual: a rule may use a block's norm and its own
weights from outside that block, and what passes between blocks need not be a tensor. So the norms
and the rules stay whole on every rank, where FSDP neither sees nor averages their gradients.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from orthores.compat import is_view
from orthores.residual.site import has_sites, policy_parameters
from orthores.training.sharded import shard_like

_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_IN_BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def parameters_to_shard(net: nn.Module, owner: nn.Module) -> set[nn.Parameter]:
    """Those of the layers that have a matrix, unless a rule or the task has them too."""
    layers = [list(module.parameters(recurse=False)) for module in net.modules()]
    found = {p for own in layers if any(p.ndim > 1 for p in own) for p in own}
    in_net, in_all = _uses(net), _uses(owner)
    fit = {p for p in found if p.ndim and p.is_floating_point() and in_net[p] == in_all[p]}
    return fit - set(policy_parameters(net).values())


def find_units(net: nn.Module, sharded: Collection[nn.Parameter]) -> list[nn.Module]:
    """What is left, such as an embedding and a head that may be tied, is the network's own unit."""
    uses = _uses(net)

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            if has_sites(child) or type(child).forward is nn.Module.forward:  # or it is a list
                yield from within(child)
            elif parent is not net:
                own = {p: count for p, count in _uses(child).items() if p in sharded}
                if own and all(count == uses[p] for p, count in own.items()):
                    yield child

    return list(within(net))


def shard(net: nn.Module, owner: nn.Module, mesh: DeviceMesh, *, bf16: bool) -> None:
    """In place. Only one unit at a time is whole on the device."""
    sharded = parameters_to_shard(net, owner)
    options: dict[str, Any] = {"mesh": mesh, "ignored_params": set(net.parameters()) - sharded}
    for parameter in sharded:
        parameter.data = parameter.data.contiguous()
    units, sharded_layers = find_units(net, sharded), _layers_with(net, sharded)
    del sharded  # or the whole weights would stay
    for unit in units:
        unit.register_forward_hook(_copy_output)
        layers = sharded_layers.intersection(unit.modules())
        # Autocast would round these weights too, and then keep them whole until backward.
        in_bf16 = bf16 and all(type(layer) in _AUTOCAST_LAYERS for layer in layers)
        if in_bf16:
            unit.forward = partial(_under_autocast, unit.forward, mesh.device_type)
        fully_shard(unit, mp_policy=_IN_BF16 if in_bf16 else MixedPrecisionPolicy(), **options)
    net.register_forward_hook(_copy_output)
    fully_shard(net, reshard_after_forward=True, **options)
    net.register_load_state_dict_pre_hook(_take_whole_weights)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(p for _, p in module.named_parameters(remove_duplicate=False))


def _layers_with(net: nn.Module, parameters: set[nn.Parameter]) -> set[nn.Module]:
    return {m for m in net.modules() if parameters.intersection(m.parameters(recurse=False))}


def _copy_output(unit: nn.Module, args: Any, output: Any) -> Any:
    """FSDP hangs its backward pass on the output, and a view that is changed in place drops it."""
    if isinstance(output, Tensor | tuple) and torch.is_grad_enabled():
        return apply_to_collection(output, Tensor, lambda t: t.clone() if is_view(t) else t)
    return output


def _under_autocast(forward: Callable[..., Any], device: str, *args: Any, **kwargs: Any) -> Any:
    """Side passes run without autocast, and meet the same bf16 weights."""
    if torch.is_autocast_enabled(device):
        return forward(*args, **kwargs)
    with torch.autocast(device, torch.bfloat16):
        output = forward(*args, **kwargs)
    return apply_to_collection(
        output, Tensor, lambda t: t.float() if t.dtype == torch.bfloat16 else t
    )


def _take_whole_weights(net: nn.Module, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, parameter in net.named_parameters(remove_duplicate=False):
        if prefix + name in weights:
            weights[prefix + name] = shard_like(weights[prefix + name], parameter)
