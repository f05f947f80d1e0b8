"""What the forms of Hyper-Connections that mix their streams share."""

from functools import reduce
from operator import add

import torch
from torch import Tensor

from orthores.residual.rules.shared import ParallelStreams, widened, without_autocast
from orthores.residual.update import Layer

DYNAMIC_SCALE = 0.01  # at the start, on the part of each weight that depends on the token


class MixingUpdate(ParallelStreams):
    """X' = R^T X + b F(N(a^T X)). A subclass gives a, R and b."""

    def weights(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each stream i, which holds a_i and then R_i1 to R_in, and the vector b."""
        raise NotImplementedError

    def forward(self, state: Tensor, norm: Layer, branch: Layer) -> Tensor:
        with without_autocast(state):
            wide = widened(state)
            gather, write = self.weights(wide)
            read, mixed = _gathered(gather, wide)
        read, mixed = read.to(state.dtype), mixed.to(state.dtype)
        return self.write(mixed, write, branch(norm(read)))

    def readings(self, state: Tensor) -> dict[str, Tensor]:
        with without_autocast(state):
            gather, write = self.weights(widened(state))
        gather, write = gather.expand(*state.shape[:-1], -1), write.expand(state.shape[:-1])
        return {"read": gather[..., 0], "mix": gather[..., 1:], "write": write}


def _gathered(weights: Tensor, streams: Tensor) -> tuple[Tensor, Tensor]:
    """What the branch reads, and the mixed streams: the first row of weights^T X, and the rest."""
    if torch.compiler.is_compiling():  # which fuses sums into their readers, but no matrix product
        pairs = list(zip(weights.unsqueeze(-1).unbind(-3), streams.split(1, -2), strict=True))
        read = reduce(add, (row[..., :1, :] * stream for row, stream in pairs))
        return read.squeeze(-2), reduce(add, (row[..., 1:, :] * stream for row, stream in pairs))
    read, mixed = (weights.mT @ streams).split([1, streams.shape[-2]], -2)
    return read.squeeze(-2).clone(), mixed  # through a view, the norm would keep all the rows
