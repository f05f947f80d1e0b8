"""When and how the network is compiled."""

import warnings
from typing import Literal

import torch
from torch import nn

from orthores.residual.site import find_sites

__all__: list[str] = []

Compile = bool | Literal["auto"]

# Compiling takes tens of seconds or more, which a short run does not win back.
_MIN_STEPS = 2000


def compile_if_wanted(net: nn.Module, wanted: Compile, *, device: torch.device, steps: int) -> bool:
    """Compile in place, which keeps the state dict's keys. Returns whether it did."""
    if wanted == "auto":
        # On a CPU, the gain for convolutions is within the noise.
        gains_on_cpu = any(site.info.kind != "conv" for site in find_sites(net))
        gains = device.type == "cuda" or (device.type == "cpu" and gains_on_cpu)
        wanted = gains and steps >= _MIN_STEPS
    if not wanted or not _compiler_works(device):
        return False
    net.compile(dynamic=False)
    return True


def _compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.zeros(64, device=device))
    except Exception as error:  # each backend and platform fails in its own way
        cause = str(error).strip().splitlines()[0]
        warnings.warn(f"training without torch.compile, which fails here: {cause}", stacklevel=2)
        return False
    return True
