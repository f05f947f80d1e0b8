"""The Qwen team's Gated Residual, as transformers' Qwen4 models define it."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from orthores.errors import InputError
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import Linear
from orthores.residual.rules.shared import ParallelStreams, check_streams, inverse_rms
from orthores.residual.update import Layer


@dataclass(frozen=True)
class GatedResidual(Policy):
    """Several streams that never mix. A branch reads their gated mean and is written to each.

    The read has norms of its own, so the blocks' norms and the final norm are skipped.

    Args:
        streams: The number of streams.
        rank: The size of the read gate's bottleneck. Null is an eighth of the width.
        inner: The rule that adds the gated branch to each stream.
    """

    streams: int = 4
    rank: int | None = None
    inner: Policy = Linear()

    def __post_init__(self) -> None:
        check_streams(self.streams)
        if self.rank is not None and (type(self.rank) is not int or self.rank < 1):
            raise InputError(f"rank must be a whole number, 1 or more, not {self.rank!r}")

    def build(self, site: SiteInfo) -> nn.Module:
        return _GatedUpdate(site, self)


def _matrix(rows: int, columns: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(rows, columns))


class _Reader(nn.Module):
    decayed = ("down", "up")

    def __init__(self, streams: int, width: int, rank: int) -> None:
        super().__init__()
        # The gates start near a half, so a gain of 2 lets a branch read what a plain norm gives.
        self.gain = nn.Parameter(torch.full((streams, width), 2.0))
        self.down, self.up = _matrix(rank, streams * width), _matrix(streams * width, rank)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The normed streams, and a gate for each of their entries."""
        normed = (state * inverse_rms(state) * self.gain).to(state.dtype)
        hidden = functional.silu(_project(normed, self.down))
        return normed, functional.linear(hidden, self.up.to(hidden.dtype)).sigmoid().view_as(normed)


def _project(normed: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(normed.flatten(-2), weight.to(normed.dtype)) / normed.shape[-2]


class _GatedUpdate(ParallelStreams):
    skips_norm = skips_final_norm = True
    decayed = ("writer",)

    def __init__(self, site: SiteInfo, policy: GatedResidual) -> None:
        super().__init__(site, policy.streams, policy.inner)
        sizes = policy.streams, site.width, policy.rank or max(1, site.width // 8)
        self.reader = _Reader(*sizes)
        self.writer = _matrix(policy.streams, policy.streams * site.width)
        if site.is_last:
            self.head_reader = _Reader(*sizes)

    def forward(self, state: Tensor, norm: Layer, branch: Layer) -> Tensor:
        normed, gates = self.reader(state)
        return self.write(state, self._write_gates(normed), branch((gates * normed).mean(-2)))

    def _write_gates(self, normed: Tensor) -> Tensor:
        return 2 * _project(normed, self.writer).to(normed.dtype).sigmoid()

    def leave(self, state: Tensor) -> Tensor:
        normed, gates = self.head_reader(state)
        return (gates * normed).mean(-2)

    def readings(self, state: Tensor) -> dict[str, Tensor]:
        normed, gates = self.reader(state)
        return {"read": gates.mean(-1), "write": self._write_gates(normed)}

    def head_readings(self, state: Tensor) -> dict[str, Tensor]:
        return {"head": self.head_reader(state)[1].mean(-1)}
