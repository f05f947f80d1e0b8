"""What weights have seen of their data, kept by content so that it is known wherever it lies.

An example is known by a key, which is 64 bits of its checksum. Long text is known by passages too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

NO_KEYS = np.zeros(0, np.int64)
USES = {"train": "trained on", "val": "used for validation"}  # as messages say it
_TABLE_BITS = 22


@dataclass(frozen=True)
class Passages:
    """The keys of short runs of tokens, one from every `spacing` tokens of a text."""

    keys: np.ndarray
    spacing: float


@dataclass(frozen=True)
class Seen:
    """The examples and passages that trained some weights, or that validated them."""

    keys: np.ndarray = field(default_factory=NO_KEYS.copy)
    passages: tuple[Passages, ...] = ()

    def __or__(self, other: "Seen") -> "Seen":
        known = {part.keys.tobytes(): part for part in (*self.passages, *other.passages)}
        return Seen(np.unique(np.append(self.keys, other.keys)), (*known.values(),))

    def as_plain(self) -> dict[str, Any]:
        passages = [[torch.tensor(part.keys), part.spacing] for part in self.passages]
        return {"keys": torch.tensor(self.keys), "passages": passages}

    @classmethod
    def of_plain(cls, plain: Mapping[str, Any]) -> "Seen":
        passages = (Passages(keys.cpu().numpy(), spacing) for keys, spacing in plain["passages"])
        return cls(plain["keys"].cpu().numpy(), (*passages,))


@dataclass(frozen=True)
class History:
    trained: Seen = Seen()
    validated: Seen = Seen()

    def __or__(self, other: "History") -> "History":
        return History(self.trained | other.trained, self.validated | other.validated)

    def barred_from(self, split: str) -> dict[str, Seen]:
        """What a split may not score, under the words that say why."""
        barred = {USES["train"]: self.trained}
        return barred | {USES["val"]: self.validated} if split == "test" else barred

    def as_memory(self) -> dict[str, Any]:
        return {"seen": {name: seen.as_plain() for name, seen in vars(self).items()}}

    @classmethod
    def in_memory(cls, memory: Mapping[str, Any]) -> "History":
        return cls(**{name: Seen.of_plain(one) for name, one in memory.get("seen", {}).items()})


class KeySet:
    """A table of the keys' top bits spares nearly every search, which `np.isin` would make."""

    def __init__(self, keys: np.ndarray) -> None:
        self._keys, self._table = keys.ravel(), np.zeros(1 << _TABLE_BITS, bool)
        self._table[self._keys >> (64 - _TABLE_BITS)] = True

    def holds(self, keys: np.ndarray) -> np.ndarray:
        found = self._table[keys >> (64 - _TABLE_BITS)]
        if found.any():
            found[found] = np.isin(keys[found], self._keys, kind="sort")
        return found


def among(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """A flag for each of `keys`. It is quick where the others are many more."""
    return KeySet(others[KeySet(keys).holds(others)]).holds(keys)
