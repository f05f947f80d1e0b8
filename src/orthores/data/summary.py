"""What a run learns about its data, and what weights have seen of it.

Both are kept by content, so that data is known wherever it lies. An example is known by a key,
which is 64 bits of its checksum. Long text is known by passages too.
"""

import hashlib
import stat
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from orthores.config.components import to_plain
from orthores.data.examples import ExampleBatches
from orthores.data.plan import spread_indices
from orthores.formats.cache import file_digest
from orthores.seeds import fixed_randomness
from orthores.storage.files import checksum

_SAMPLED_EXAMPLES = 32
_MAX_READ_EXAMPLES, _MAX_READ_BYTES = 20_000, 32 << 20  # which take about half a second
NO_KEYS = np.zeros(0, np.int64)
USES = {"train": "trained on", "val": "used for validation"}  # as messages say it
_TABLE_BITS = 22


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """What a run must know of its data before it starts.

    Attributes:
        facts: As `DataModule.facts` gives them.
        sizes: The number of examples in each split.
        example_batch: A small batch, as the task gets it.
        settings: What identifies the data besides its options, such as its `fingerprint`.
        basis: Digests that decide which runs' scores compare: of the scored examples, as
            `validation`, and for text, of the `tokenizer` and of their `text` under any tokenizer.
        is_complete: Whether this is the whole of a published set.
        is_known_by_content: Without this, the run is told from others by its `data.root`.
        notes: Lines for a command to print, such as which files are in which split.
    """

    facts: dict[str, Any]
    sizes: dict[str, int]
    example_batch: Any
    settings: dict[str, Any] = field(default_factory=dict)
    basis: dict[str, str] = field(default_factory=dict)
    is_complete: bool = False
    is_known_by_content: bool = True
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TrainedOn:
    """What a checkpoint says of its data: the `memory`, the network's arguments, the options.

    `flagged` has the options that the scoring command sets itself. `for_probe` asks for the
    training split too, and allows other classes than those that the weights know.
    """

    memory: Mapping[str, Any]
    architecture: Mapping[str, Any]
    options: Mapping[str, Any]
    flagged: Collection[str] = ()
    for_probe: bool = False


@dataclass(frozen=True)
class DataCheck:
    """The report, and whether the set is fit to train on."""

    text: str
    ok: bool


def summary_of(
    facts: Mapping[str, Any], splits: Mapping[str, Any], example_batch: Any
) -> DataSummary:
    """Of map-style sets. The fingerprint is of a sample, and `content` of all that can be read."""
    plain = to_plain(facts)
    fingerprint, is_readable = hashlib.sha256(repr(sorted(plain.items())).encode()), True
    basis, contents = {}, []
    for name, examples in splits.items():
        indices = spread_indices(len(examples), _SAMPLED_EXAMPLES)
        parts = list(_content(ExampleBatches(examples, list, 0)[indices]))
        sample = b"".join([f" {len(examples)}".encode(), *filter(None, parts)])
        fingerprint.update(name.encode() + sample)
        is_readable &= None not in parts
        contents.append(_whole_digest(examples, len(sample) // _SAMPLED_EXAMPLES + 1))
        if name != "train" and None not in parts:
            basis = {"validation": checksum(b"val" + sample), "validation_content": contents[-1]}
    return DataSummary(
        facts=plain,
        sizes={name: len(examples) for name, examples in splits.items()},
        example_batch=example_batch,
        settings={
            "fingerprint": fingerprint.hexdigest()[:16],
            "content": checksum("".join(contents).encode()),
        },
        basis=basis,
        is_known_by_content=is_readable,
    )


def _whole_digest(examples: Any, bytes_of_one: int) -> str:
    """A small split is read whole. A large one is known by all that its Dataset holds."""
    digest = hashlib.sha256()
    if len(examples) <= min(_MAX_READ_EXAMPLES, _MAX_READ_BYTES // bytes_of_one):
        with fixed_randomness("content"):
            for index in range(len(examples)):
                digest.update(b"".join(filter(None, _content(examples[index]))))
    else:
        for part in _held(examples, set()):
            digest.update(part)
    return digest.hexdigest()[:16]


def _held(value: Any, seen: set[int]) -> Iterator[Any]:
    """The bytes of the arrays, tables and lists in a Dataset. Its files count by their sizes."""
    if isinstance(value, np.memmap) and value.filename:
        yield file_digest(Path(value.filename)).encode()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, torch.Tensor | int | float | np.generic):
        yield from _content(value)
    elif isinstance(value, str | Path):
        # A path itself does not count, since the data may be moved.
        try:
            status = Path(value).stat()
            yield str(status.st_size if stat.S_ISREG(status.st_mode) else 0).encode()
        except (OSError, ValueError):
            yield str(value).encode(errors="replace")
    elif isinstance(value, list | tuple | Mapping | np.ndarray):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _held(item, seen)
    elif hasattr(value, "to_numpy"):  # pandas' and Arrow's
        yield from _held(value.to_numpy(), seen)
    elif hasattr(type(value), "__getitem__") and id(value) not in seen:
        seen.add(id(value))
        yield from _held(getattr(value, "__dict__", {}), seen)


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
