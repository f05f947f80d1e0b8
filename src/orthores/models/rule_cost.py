"""What a rule adds to a training step."""

import statistics
import time

import torch
from torch import Tensor, nn

from orthores.models.factory import create_model
from orthores.residual.policy import Policy
from orthores.residual.rules.basic import Linear
from orthores.residual.site import advance

_ROUNDS = 9


def relative_cost(policy: Policy, depth: int) -> tuple[float, float]:
    """The time of an eager step on the CPU, and what it keeps for backward, over those of x + f."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        images = torch.randn(16, 3, 32, 32)
        nets = [
            create_model("vit_nano", num_classes=10, depth=depth, policy=one)
            for one in (policy, Linear())
        ]
        for net in nets:  # late, when a rule that depends on time has arrived
            advance(net, step=10**9, epoch=10**9, total_steps=10**9 + 1, steps_per_epoch=1)
        kept, linear_kept = (_kept_bytes(net, images) for net in nets)
        # In pairs, so that other work on the machine slows both alike.
        ratios = [_seconds(nets[0], images) / _seconds(nets[1], images) for _ in range(_ROUNDS)]
    return statistics.median(ratios), kept / linear_kept


def _seconds(net: nn.Module, images: Tensor) -> float:
    start = time.perf_counter()
    net(images).sum().backward()
    return time.perf_counter() - start


def _kept_bytes(net: nn.Module, images: Tensor) -> int:
    sizes = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        net(images).sum().backward()
    return sum(sizes.values())
