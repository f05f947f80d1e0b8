"""Which examples go into which batch. Nothing here has state, so nothing needs restoring."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from orthores.data.plan import BatchPlan
from orthores.seeds import derive_seed, seeded_generator

FILLER = -1
"""The index, and the label, of a row that only evens out the ranks in evaluation."""

Order = Callable[[np.ndarray], np.ndarray]
"""A shuffle: from places in an epoch to the examples at them."""

_ROUNDS = 6


def stored_order(size: int, seed: int, epoch: int) -> Order:
    """A shuffle that is held in memory, at eight bytes an example."""
    return torch.randperm(size, generator=seeded_generator(seed, "order", epoch)).numpy().take


def computed_order(size: int, seed: int, epoch: int) -> Order:
    """A shuffle that takes no memory: a Feistel network on the two digits of a place."""
    base = math.isqrt(size - 1) + 1
    keys = [derive_seed(seed, "order", epoch, number) for number in range(_ROUNDS)]

    def examples_at(places: np.ndarray) -> np.ndarray:
        high, low = np.divmod(places.astype(np.uint64), base)
        for key in keys:
            high, low = low, (high + _scrambled(low + key) % base) % base
        found = (high * base + low).astype(np.int64)
        # Two digits can name a few more places than there are. Going on from one leads back in.
        if (beyond := found >= size).any():
            found[beyond] = examples_at(found[beyond])
        return found

    return examples_at


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64's mixing, in which each bit of a number changes half the bits of the result."""
    numbers = (numbers ^ (numbers >> 30)) * 0xBF58476D1CE4E5B9
    numbers = (numbers ^ (numbers >> 27)) * 0x94D049BB133111EB
    return numbers ^ (numbers >> 31)


@dataclass(frozen=True)
class TrainRequest:
    """One micro-batch, with all that its randomness may depend on."""

    indices: np.ndarray
    epoch: int
    position: int  # of the first example in the epoch's order
    batch_seed: int


@dataclass(frozen=True)
class TrainSampler:
    """One rank's micro-batches, from the current optimizer step to the end of its epoch."""

    size: int
    plan: BatchPlan
    seed: int
    rank: int
    current_step: Callable[[], int]
    epoch_order: Callable[[int, int, int], Order] = stored_order

    def __len__(self) -> int:
        return self.plan.steps_per_epoch * self.plan.accumulation

    def __iter__(self) -> Iterator[TrainRequest]:
        plan = self.plan
        epoch, steps_done = divmod(self.current_step(), plan.steps_per_epoch)
        order = self.epoch_order(self.size, self.seed, 0 if plan.repeats_first_epoch else epoch)
        for micro_batch in range(steps_done * plan.accumulation, len(self)):
            start = (micro_batch * plan.world_size + self.rank) * plan.device_batch
            count = epoch * len(self) + micro_batch
            batch_seed = derive_seed(self.seed, "augment", count, self.rank)
            # A set that is smaller than one batch repeats.
            indices = order(np.arange(start, start + plan.device_batch) % self.size)
            yield TrainRequest(indices, epoch, start, batch_seed)


@dataclass(frozen=True)
class EvalSampler:
    """One rank's share of a split. Every rank gets as many batches, or the others would wait.

    With `even` they also get as many rows, the last of them maybe filler. Without it, filler only
    stands in for a batch that would be empty.
    """

    size: int
    device_batch: int
    world_size: int
    rank: int
    even: bool = True

    def __len__(self) -> int:
        return math.ceil(self.size / (self.world_size * self.device_batch))

    def __iter__(self) -> Iterator[np.ndarray]:
        share = math.ceil(self.size / self.world_size)
        for start in range(0, share, self.device_batch):
            places = np.arange(start, min(start + self.device_batch, share))
            rows = places * self.world_size + self.rank
            rows[rows >= self.size] = FILLER
            yield rows if self.even or len(rows) == 1 else rows[rows != FILLER]

    def is_filler(self, batch_index: int) -> bool:
        return batch_index * self.device_batch * self.world_size + self.rank >= self.size


def spread_indices(size: int, count: int) -> np.ndarray:
    """Up to `count` indices from all over a split."""
    count = min(count, size)
    return np.arange(count) * size // max(count, 1)
