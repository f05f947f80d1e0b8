"""What several rules share: parallel streams, and arithmetic in at least float32.

The state of parallel streams is `[batch, tokens, streams, width]`.
"""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from orthores.errors import InputError
from orthores.residual.policy import Policy, SiteInfo
from orthores.residual.rules.basic import is_plain_sum
from orthores.residual.update import Update, build_inner

RMS_EPS = 1e-6
MAX_STREAMS = 64  # a mixing matrix, and its log, grow with the square


def check_streams(streams: int, least: int = 1) -> None:
    if type(streams) is not int or not least <= streams <= MAX_STREAMS:
        raise InputError(
            f"streams must be a whole number from {least} to {MAX_STREAMS}, not {streams!r}"
        )


class ParallelStreams(Update):
    """The embedding enters as copies, and the streams' mean stands for them all."""

    def __init__(self, site: SiteInfo, streams: int, inner: Policy) -> None:
        super().__init__()
        self.streams, self.inner = streams, build_inner(inner, site)

    @property
    def carries(self) -> str:
        return f"{self.streams} parallel streams"

    def enter(self, x: Tensor) -> Tensor:
        return torch.stack([x] * self.streams, dim=-2)

    def stream(self, state: Tensor) -> Tensor:
        return state.mean(-2)

    def write(self, state: Tensor, weights: Tensor, f: Tensor) -> Tensor:
        """Add `weights[i] * f` to stream `i` by the inner rule, which sees that stream alone."""
        weights, f = weights.to(state.dtype), f.to(state.dtype)
        if is_plain_sum(self.inner):
            return torch.addcmul(state, weights.unsqueeze(-1), f.unsqueeze(-2))
        pairs = zip(state.unbind(-2), weights.split(1, -1), strict=True)
        return torch.stack([self.inner(x, weight * f) for x, weight in pairs], dim=-2)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Autocast would round the whole stream to 16 bits in each matrix product that mixes it."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def inverse_rms(x: Tensor, dim: int = -1) -> Tensor:
    """The factor of an RMS norm. Applied after a projection, it spares a normed copy of `x`."""
    length = torch.linalg.vector_norm(widened(x), dim=dim, keepdim=True)
    return (length.square() / x.shape[dim] + RMS_EPS).rsqrt()


def rms_normed(x: Tensor, gain: Tensor, dim: int = -1) -> Tensor:
    """In at least float32."""
    return x * inverse_rms(x, dim) * per_feature(gain, x, dim)


def per_feature(gain: Tensor, x: Tensor, dim: int) -> Tensor:
    """A vector, shaped to multiply `x` along `dim`."""
    return gain.view(-1, *[1] * (x.ndim - 1 - dim % x.ndim))
