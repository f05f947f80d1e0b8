"""How examples are shared among steps, passes and ranks, and the order in which they come."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral, Real

import numpy as np
import torch

from orthores.errors import InputError
from orthores.seeds import derive_seed, seeded_generator

_MAX_BATCH = 1 << 20
FILLER = -1
"""The index, and the label, of a row that only evens out the ranks in evaluation."""

Order = Callable[[np.ndarray], np.ndarray]
"""A shuffle: from places in an epoch to the examples at them."""

_ROUNDS = 6


def require(holds: bool, key: str, expected: str, value: object) -> None:
    if not holds:
        raise InputError(f"data.{key}: expected {expected}, not {value!r}")


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def require_count(key: str, value: int | None, low: int, high: float = math.inf) -> None:
    """A whole number within the bounds, which are included."""
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    require(whole and low <= (value or 0) <= high, key, f"a whole number {bounds}", value)


def require_numbers(key: str, values: Sequence[float], length: int) -> None:
    sized = isinstance(values, tuple | list) and len(values) == length
    require(sized and all(map(is_number, values)), key, f"{length} numbers", values)


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """
    Args:
        batch_size: Examples in one optimizer step, over all devices together.
        max_device_batch: Most examples that a device takes at a time. A larger share of the batch
            is accumulated over several passes.
        num_workers: Loading processes for each device. The default is none, except for a set
            that is decoded batch by batch, which gets the spare cores of each rank.
        seed: Seed of the order and the augmentation of training examples.
    """

    batch_size: int = 128
    max_device_batch: int | None = None
    num_workers: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size, 1, _MAX_BATCH)
        if self.max_device_batch is not None:
            require_count("max_device_batch", self.max_device_batch, 1)
        if self.num_workers is not None:
            require_count("num_workers", self.num_workers, 0)
        require_count("seed", self.seed, 0)


@dataclass(frozen=True)
class BatchPlan:
    """`device_batch * accumulation * world_size` is exactly `global_batch`."""

    global_batch: int
    world_size: int
    device_batch: int
    accumulation: int
    steps_per_epoch: int
    repeats_first_epoch: bool = False


@dataclass(frozen=True)
class BatchLimits:
    """What a Trainer's options ask of a plan. A limit counts optimizer steps, or is a fraction."""

    world_size: int = 1
    accumulation: int | None = None
    steps: int | float | None = None
    repeats_first_epoch: bool = False

    def steps_within(self, steps: int) -> int:
        if self.steps is None:
            return steps
        limit = self.steps if isinstance(self.steps, int) else int(self.steps * steps)
        if limit < 1:
            name = "overfit_batches" if self.repeats_first_epoch else "limit_train_batches"
            raise InputError(f"trainer.{name}: {self.steps} leaves no step in an epoch")
        return min(limit, steps)


def make_plan(
    *, train_size: int, global_batch: int, limits: BatchLimits, max_device_batch: int | None = None
) -> BatchPlan:
    world_size = limits.world_size
    if world_size < 1:
        raise InputError(f"the number of devices must be at least 1, not {world_size}")
    share, left_over = divmod(global_batch, world_size)
    if left_over:
        nearest = " or ".join(str(n * world_size) for n in (share, share + 1) if n)
        raise InputError(
            f"data.batch_size: a global batch of {global_batch} cannot be shared equally between "
            f"{world_size} devices; the nearest possible is {nearest}"
        )
    passes = _passes(share, limits.accumulation, max_device_batch)

    if (
        limits.accumulation is None
        and max_device_batch
        and not _splits_well(share, max_device_batch)
    ):
        workable = nearest_workable_batch(global_batch, world_size, max_device_batch)
        warnings.warn(
            f"data.batch_size: {global_batch} divides only into {passes} passes of "
            f"{share // passes}, which is slow and leaves any BatchNorm few examples; a batch of "
            f"{workable} suits data.max_device_batch {max_device_batch}",
            stacklevel=2,
        )

    steps = train_size // global_batch
    if 0 < train_size < global_batch:
        warnings.warn(
            f"data.batch_size: {global_batch} is more than the {train_size} training examples, "
            "so each epoch is one step in which examples repeat",
            stacklevel=2,
        )
        steps = 1
    steps = limits.steps_within(steps)
    return BatchPlan(
        global_batch, world_size, share // passes, passes, steps, limits.repeats_first_epoch
    )


def nearest_workable_batch(global_batch: int, world_size: int, max_device_batch: int) -> int:
    """The nearest global batch whose passes hold several examples, and are not needlessly small."""
    share, smallest = global_batch // world_size, min(2, max_device_batch)
    nearby = (share + sign * distance for distance in count() for sign in (-1, 1))
    return world_size * next(
        n for n in nearby if n >= smallest and _splits_well(n, max_device_batch)
    )


def _splits_well(share: int, max_device_batch: int) -> bool:
    """Whether it fits in one pass, or in passes of at least half the limit and two examples."""
    smallest = min(max_device_batch, max(2, math.ceil(max_device_batch / 2)))
    sizes = range(smallest, max_device_batch + 1)
    return share <= max_device_batch or any(share % size == 0 for size in sizes)


def _passes(share: int, wanted: int | None, max_device_batch: int | None) -> int:
    possible = [n for n in range(1, share + 1) if share % n == 0]
    if wanted is None:
        return next(n for n in possible if share // n <= (max_device_batch or share))
    if wanted not in possible:
        nearest = sorted(sorted(possible, key=lambda n: abs(n - wanted))[:2])
        raise InputError(
            f"trainer.accumulate_grad_batches: {wanted} does not divide a device's share of "
            f"{share} examples; the nearest possible is {' or '.join(map(str, nearest))}"
        )
    return wanted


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
        beyond = found >= size
        if beyond.any():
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

    With `even` they also get as many rows, the last of them maybe filler. Without it, the first
    example stands in for a batch that would be empty, and `is_filler` says not to count it.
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
            real = rows[rows != FILLER]
            yield rows if self.even else real if len(real) else np.zeros(1, rows.dtype)

    def is_filler(self, batch_index: int) -> bool:
        return batch_index * self.device_batch * self.world_size + self.rank >= self.size


def spread_indices(size: int, count: int) -> np.ndarray:
    """Up to `count` indices from all over a split."""
    count = min(count, size)
    return np.arange(count) * size // max(count, 1)
