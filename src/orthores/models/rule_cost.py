"""What a rule adds to a training step."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from orthores.models.factory import create_model
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear
from orthores.residual.site import advance_to_the_end

_ROUNDS = 9


def relative_cost(policy: Policy, depth: int) -> tuple[float, float]:
    """The time of an eager step on the CPU, and what it keeps for backward, over those of x + f."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        images = torch.randn(16, 3, 32, 32)
        nets = [
            create_model("vit_nano", num_classes=10, depth=depth, policy=one)
            for one in (policy, Linear())
        ]
        for net in nets:
            advance_to_the_end(net)
        kept, linear_kept = (saved_bytes(net, partial(net, images)) for net in nets)
        # In pairs, so that other work on the machine slows both alike.
        ratios = [_seconds(nets[0], images) / _seconds(nets[1], images) for _ in range(_ROUNDS)]
    return statistics.median(ratios), kept / linear_kept


def _seconds(net: nn.Module, images: Tensor) -> float:
    start = time.perf_counter()
    net(images).sum().backward()
    return time.perf_counter() - start


def saved_bytes(net: nn.Module, forward: Callable[[], object]) -> int:
    """Count the bytes that `forward` keeps for backward, without the network's parameters."""
    storages = {}

    @torch.compiler.disable
    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for parameter in net.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())
