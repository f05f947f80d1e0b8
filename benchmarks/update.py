"""The update alone, forward and backward, against its formula in plain autograd."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import Row, compare, run_from_command_line
from orthores import orthogonal_update

_TOKENS, _MAPS = (128, 65, 384), (128, 64, 32, 32)
_CASES = {
    "128x65x384": (_TOKENS, -1, torch.contiguous_format),
    "128x64x32x32, feature": (_MAPS, 1, torch.contiguous_format),
    "128x64x32x32, feature, channels-last": (_MAPS, 1, torch.channels_last),
    "128x64x32x32, global": (_MAPS, (1, 2, 3), torch.contiguous_format),
    "128x64x32x32, global, channels-last": (_MAPS, (1, 2, 3), torch.channels_last),
}


def formula(x: Tensor, f: Tensor, dim: int | tuple[int, ...], eps: float = 1e-6) -> Tensor:
    s = (x * f).sum(dim, keepdim=True) / ((x * x).sum(dim, keepdim=True) + eps)
    return x + (f - s * x)


def _both_ways(update: Callable[[Tensor, Tensor], Tensor], x: Tensor, f: Tensor, g: Tensor) -> None:
    torch.autograd.grad(update(x, f), (x, f), g)


def measure(device: torch.device) -> Iterator[Row]:
    for name, (shape, dim, layout) in _CASES.items():
        x, f, g = (torch.randn(shape, device=device).to(memory_format=layout) for _ in range(3))
        tensors = x.requires_grad_(), f.requires_grad_(), g
        plain = partial(_both_ways, partial(formula, dim=dim), *tensors)
        compiled = torch.compile(orthogonal_update, fullgraph=True, dynamic=False)
        for mode, update in ("eager", orthogonal_update), ("compiled", compiled):
            ours = partial(_both_ways, partial(update, dim=dim), *tensors)
            ratio = compare(ours, plain, device=device, rounds=40 if shape == _TOKENS else 12)
            yield f"update {name}, {mode}: speed-up over plain autograd", ratio.inverse()


if __name__ == "__main__":
    run_from_command_line(measure)
