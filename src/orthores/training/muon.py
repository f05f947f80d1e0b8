"""Muon (Jordan et al., 2024), for many matrices at once and for sharded ones."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from orthores.compat import has_native_bf16
from orthores.training.sharded import local, shard_like

_MOST_ENTRIES_AT_ONCE = 2**26


class Muon(torch.optim.Muon):
    """torch's Muon, with its options and its state. Matrices of one shape share their products.

    Args:
        square_blocks: Treat a tall matrix as a stack of square ones, where its rows divide so.
            Attention's queries, keys and values then get an update each.
    """

    def __init__(self, params: Any, *, square_blocks: bool = False, **options: Any) -> None:
        super().__init__(params, **options)
        self.defaults["square_blocks"] = square_blocks

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for shape, alike in by_shape.items():
                count = max(1, _MOST_ENTRIES_AT_ONCE // shape.numel())
                for start in range(0, len(alike), count):
                    self._update(alike[start : start + count], group)
        return loss

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        rows, columns = parameters[0].shape
        device = parameters[0].device
        dtype = torch.bfloat16 if has_native_bf16(device) else torch.float32
        directions = torch.empty(len(parameters), rows, columns, dtype=dtype, device=device)
        for parameter, direction in zip(parameters, directions, strict=True):
            direction.copy_(self._direction(parameter, group))

        height = columns if self.defaults["square_blocks"] and rows % columns == 0 else rows
        updates = _orthogonalised(directions.view(-1, height, columns), group)
        lr = float(group["lr"])
        size = lr * _factor(group["adjust_lr_fn"], height, columns)
        for parameter, update in zip(parameters, updates.reshape_as(directions), strict=True):
            if group["weight_decay"]:
                local(parameter).mul_(1 - lr * group["weight_decay"])
            local(parameter).sub_(local(shard_like(update, parameter)), alpha=size)

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        """The momentum, whole on every rank."""
        state, gradient = self.state[parameter], parameter.grad
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        momentum = state["momentum_buffer"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(momentum, group["momentum"]) if group["nesterov"] else momentum
        return direction.full_tensor() if isinstance(direction, DTensor) else direction


def _orthogonalised(matrices: Tensor, group: dict[str, Any]) -> Tensor:
    """The Newton-Schulz iteration, which brings each matrix's singular values near 1."""
    a, b, c = group["ns_coefficients"]
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def _factor(kind: str | None, rows: int, columns: int) -> float:
    """On the rate, as torch's `adjust_lr_fn` names it."""
    squares = {
        "original": max(1, rows / columns),
        "match_rms_adamw": 0.04 * max(rows, columns),
        "spectral_unclamped": rows / columns,
    }
    return math.sqrt(squares[kind or "original"])
