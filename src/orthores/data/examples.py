"""Batches from a map-style Dataset, with each example's random numbers seeded by its place."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from orthores.data.samplers import TrainRequest
from orthores.seeds import fixed_randomness, seed_global_generators

_SAMPLED_EXAMPLES = 32


@dataclass(frozen=True)
class ExampleBatches(Dataset[Any]):
    """Takes a `TrainRequest`, or the indices of an evaluation batch."""

    examples: Any  # a map-style Dataset, for which torch has no type
    collate: Callable[[list[Any]], Any]
    seed: int

    def __getitem__(self, request: TrainRequest | np.ndarray) -> Any:
        if isinstance(request, TrainRequest):
            indices = request.indices.tolist()
            places = [(self.seed, request.epoch, request.position + i) for i in range(len(indices))]
            return self._read(indices, places)
        # An evaluation example is the same in every epoch and run.
        indices = (request % len(self.examples)).tolist()
        return self._read(indices, [(index,) for index in indices])

    def _read(self, indices: list[int], places: Iterable[tuple[int, ...]]) -> Any:
        examples = []
        with fixed_randomness():
            for index, place in zip(indices, places, strict=True):
                seed_global_generators("example", *place)
                examples.append(self.examples[index])
            return self.collate(examples)


def spread_indices(size: int, count: int) -> np.ndarray:
    """Up to `count` indices from all over a split."""
    count = min(count, size)
    return np.arange(count) * size // max(count, 1)


def sample_digest(facts: Mapping[str, Any], splits: Mapping[str, Any]) -> tuple[str, bool]:
    """Tells data sets apart by their sizes and a sample of examples, since they may be huge.

    Also returns whether the digest covers all of those examples' content.
    """
    digest, is_readable = hashlib.sha256(repr(sorted(facts.items())).encode()), True
    for name, examples in splits.items():
        digest.update(f"{name} {len(examples)}".encode())
        indices = spread_indices(len(examples), _SAMPLED_EXAMPLES)
        for part in _content(ExampleBatches(examples, list, 0)[indices]):
            digest.update(part or b"")
            is_readable &= part is not None
    return digest.hexdigest()[:16], is_readable


def _content(value: Any) -> Iterator[bytes | None]:
    """None for an object of an unknown kind, whose text may hold its address."""
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().to_dense().flatten().contiguous()
        yield dense.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _content(item)
    elif is_dataclass(value):
        yield from _content([getattr(value, field.name, None) for field in fields(value)])
    elif isinstance(value, np.ndarray) and value.dtype == object:
        yield from _content(value.tolist())
    elif hasattr(value, "tobytes"):  # NumPy's and Pillow's
        yield value.tobytes()
    else:
        yield repr(value).encode() if isinstance(value, str | bytes | int | float | None) else None
