"""Several optimizers as one, because Lightning steps, clips and schedules a single optimizer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from orthores.errors import InputError


class CombinedOptimizer(Optimizer):
    """Steps its parts in turn. Its `param_groups` and `state` are the parts' own objects."""

    def __init__(self, parts: Sequence[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = list(parts)
        self._share_state()

    def _share_state(self) -> None:
        state = {key: value for part in self.parts for key, value in part.state.items()}
        self.state.clear()
        self.state.update(state)
        self.param_groups[:] = [group for part in self.parts for group in part.param_groups]
        for part in self.parts:
            part.state = self.state

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for part in self.parts:
            part.step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Each part loads its own share, so that it can bring an older format up to date."""
        groups = state_dict["param_groups"]
        sizes = [len(group["params"]) for group in groups]
        if sizes != [len(group["params"]) for group in self.param_groups]:
            raise ValueError("the loaded state has other parameter groups than this optimizer")
        start = 0
        for part in self.parts:
            end = start + len(part.param_groups)
            others = {key for group in groups[:start] + groups[end:] for key in group["params"]}
            state = {key: value for key, value in state_dict["state"].items() if key not in others}
            part.load_state_dict({"state": state, "param_groups": groups[start:end]})
            start = end
        self._share_state()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "parts"):  # no part would ever step it
            raise InputError(
                "a layer beside the network was thawed, or a group was added, but the run has "
                "several optimizers; start with that layer trainable, and freeze it in a hook"
            )
        super().add_param_group(param_group)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"parts": self.parts}


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, CombinedOptimizer) else [optimizer]


def unfuse_sgd(optimizer: Optimizer) -> None:
    for part in parts_of(optimizer):
        if isinstance(part, torch.optim.SGD):
            for group in part.param_groups:
                group["fused"] = False
