"""Batches from a map-style Dataset, with each example's random numbers seeded by its place."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import Dataset, IterableDataset

from orthores.data.plan import TrainRequest
from orthores.errors import InputError
from orthores.seeds import fixed_randomness, seed_global_generators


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


def made_examples(make: Callable[[str], Any], split: str, where: str) -> Any:
    """What `make(split)` gives, which is the same in every run if it is generated."""
    with fixed_randomness("dataset", split):
        examples = make(split)
    if isinstance(examples, IterableDataset) or not hasattr(examples, "__len__"):
        raise InputError(
            f"{where} must return a Dataset with a length, not {type(examples).__name__}; "
            "for a stream of examples, write a plain LightningDataModule"
        )
    if len(examples) == 0:
        raise InputError(f"{where} holds no examples")
    return examples
