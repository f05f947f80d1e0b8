"""Batches of windows: the tokens that a model reads, and the next token at each place."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from orthores.data.plan import TrainRequest
from orthores.formats.text.tokens import Tokens
from orthores.seeds import derive_seed

NO_TARGET = -100  # cross_entropy's ignore_index


def _opened(rows: np.ndarray, start: int | None) -> np.ndarray:
    """The start token takes the place of each window's first, which is no target of that window."""
    if start is not None:
        rows[:, 0] = start
    return rows


@dataclass(frozen=True)
class TrainingWindows(Dataset[tuple[Tensor, ...]]):
    """Windows that lie end to end. Each epoch shifts them, so no token keeps its place in one."""

    tokens: Tokens
    context: int
    seed: int
    shifts: bool = True
    start: int | None = None

    def __len__(self) -> int:
        return max(1, len(self.tokens) // self.context - 1)  # one fewer leaves room for the shift

    def __getitem__(self, request: TrainRequest | np.ndarray) -> tuple[Tensor, ...]:
        indices, epoch = (
            (request.indices, request.epoch) if isinstance(request, TrainRequest) else (request, 0)
        )
        room = len(self.tokens) - len(self) * self.context
        shift = derive_seed(self.seed, "shift", epoch if self.shifts else 0) % room
        starts = (indices * self.context + shift).tolist()
        rows = torch.from_numpy(_opened(self.tokens.windows(starts, self.context + 1), self.start))
        return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


@dataclass(frozen=True)
class ScoringWindows(Dataset[tuple[Tensor, ...]]):
    """Every token but the first is a target once. The last window is padded with `NO_TARGET`.

    With `token_bytes`, a batch has a third tensor: the bytes of text that each target stands for.
    """

    tokens: Tokens
    context: int
    token_bytes: np.ndarray | None
    start: int | None = None
    trims: bool = False  # a batch of the last window alone then has no padding

    def __len__(self) -> int:
        return -(-(len(self.tokens) - 1) // self.context)

    def __getitem__(self, indices: np.ndarray) -> tuple[Tensor, ...]:
        starts = np.where(indices < 0, len(self), indices) * self.context  # filler has no targets
        rows = self.tokens.windows(starts.tolist(), self.context + 1, padding=NO_TARGET)
        if self.trims:
            rows = rows[:, : len(self.tokens) - starts.min()]
        batch = [_opened(rows, self.start)[:, :-1].clip(min=0), rows[:, 1:].copy()]
        if self.token_bytes is not None:
            batch.append(np.where(batch[1] < 0, 0, self.token_bytes[batch[1].clip(min=0)]))
        return tuple(map(torch.from_numpy, batch))
