"""Token files, read as one long sequence of which only the wanted windows are ever in memory."""

import pickle
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from orthores.errors import InputError
from orthores.formats.files import read_file, regular_size
from orthores.formats.plain_pickle import load_plain_pickle
from orthores.formats.text.documents import PLAIN, TABLES, kind_of, refuse_container, unpacked

# llm.c's header is 256 int32. The first three are a magic number, a version and the token count.
_HEADER_BYTES = 1024
_HEADERS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}
_MAX_META_BYTES = 64 << 20
_SCAN_TOKENS = 1 << 22
_SAMPLED_TOKENS = 4096


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: str
    count: int
    offset: int = 0  # in bytes

    def mapped(self) -> np.ndarray:
        try:
            return np.memmap(str(self.path), self.dtype, "r", self.offset, (self.count,))
        except ValueError as error:
            raise InputError(f"{self.path}: has been cut short since it was opened") from error


def dtype_for(vocab_size: int) -> str:
    return "<u2" if vocab_size <= 1 << 16 else "<u4"


def open_shard(path: Path, vocab_size: int) -> Shard:
    """A NumPy array, a shard of llm.c, or bare tokens as nanoGPT writes them. Reads its start."""
    size, header = regular_size(path), np.fromfile(path, "<i4", 3).tolist()
    if np.fromfile(path, "u1", 6).tobytes() == np.lib.format.MAGIC_PREFIX:  # OLMo's .npy are bare
        return _open_array(path)
    if not header or header[0] not in _HEADERS:
        if unpacked(path) != path or kind_of(path) in (*PLAIN, *TABLES):
            raise InputError(f"{path}: is compressed or holds text, which needs --data.name text")
        refuse_container(path)
        if zipfile.is_zipfile(path):  # as torch.save writes
            raise InputError(f"{path}: is a container, and not tokens; save it as a NumPy array")
        dtype = np.dtype(dtype_for(vocab_size))
        if size == 0 or size % dtype.itemsize:
            raise InputError(f"{path}: is cut short; {size:,} bytes are not whole {dtype} tokens")
        first = np.fromfile(path, dtype, _SAMPLED_TOKENS)
        alternates = len(first) > 64 and first[::2].any() and not first[1::2].any()
        if alternates:  # the upper halves of wider numbers
            raise InputError(
                f"{path}: every second token is 0, so it seems to hold wider numbers than the "
                f"{dtype} of a vocabulary of {vocab_size:,}; save it as {dtype}",
                key="data.vocab_size",
            )
        return Shard(path, dtype.str, size // dtype.itemsize)
    if size < _HEADER_BYTES:
        raise InputError(f"{path}: is cut short within its header")
    magic, version, count = header
    known_version, code = _HEADERS[magic]
    if version != known_version:
        raise InputError(f"{path}: is a shard of version {version}, not {known_version}")
    expected = _HEADER_BYTES + count * np.dtype(code).itemsize
    if size != expected:
        fault = "is cut short" if size < expected else "is too long"
        raise InputError(
            f"{path}: {fault}; the {count:,} tokens that its header counts make {expected:,} "
            f"bytes, not {size:,}"
        )
    return Shard(path, code, count, _HEADER_BYTES)


def _open_array(path: Path) -> Shard:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy raises many types for a damaged header
        raise InputError(f"{path}: cannot be read as an array of tokens: {error}") from error
    if array.dtype.kind not in "iu" or array.squeeze().ndim > 1:  # rows may hold padding
        raise InputError(
            f"{path}: holds {array.dtype} {list(array.shape)}, not one row of whole numbers"
        )
    return Shard(path, array.dtype.str, array.size, array.offset)


def read_meta(path: Path) -> dict[str, Any]:
    """nanoGPT's meta.pkl as its `vocab_size` and, if its tokens are characters, its `alphabet`."""
    content = read_file(path, _MAX_META_BYTES)
    try:
        meta = load_plain_pickle(content)
        size, names = meta["vocab_size"], meta.get("itos", ())
        if type(size) is not int or size < 1:
            raise ValueError(f"its vocab_size is {size!r}")
        tokens = [names[index] for index in range(len(names))]
    except (pickle.UnpicklingError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as nanoGPT's meta.pkl: {error}") from error
    if tokens and all(isinstance(token, str) and len(token) == 1 for token in tokens):
        return {"vocab_size": size, "alphabet": "".join(tokens)}
    return {"vocab_size": size}


@dataclass(frozen=True)
class Tokens:
    """Tokens `start` to `stop` of the shards, laid end to end. Errors name `source`."""

    shards: tuple[Shard, ...]
    source: str
    vocab_size: int
    start: int
    stop: int

    @classmethod
    def of(cls, shards: Sequence[Shard], source: str, vocab_size: int) -> "Tokens":
        filled = tuple(shard for shard in shards if shard.count)
        return cls(filled, source, vocab_size, 0, sum(shard.count for shard in filled))

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, part: slice) -> "Tokens":
        start, stop, _ = part.indices(len(self))
        return replace(self, start=self.start + start, stop=self.start + stop)

    @cached_property
    def _shard_starts(self) -> np.ndarray:
        return np.cumsum([0, *(shard.count for shard in self.shards)])

    def windows(self, starts: Sequence[int], length: int, padding: int = 0) -> np.ndarray:
        """`length` tokens from each start, with `padding` beyond the last token."""
        rows = np.full((len(starts), length), padding, np.int64)
        # Mapped for this call only: a lasting map would keep its pages and an open file.
        mapped: dict[int, np.ndarray] = {}
        for row, start in zip(rows, starts, strict=True):
            first = position = self.start + start
            while position < (stop := min(first + length, self.stop)):
                index = int(self._shard_starts.searchsorted(position, "right")) - 1
                if index not in mapped:
                    mapped[index] = np.asarray(self.shards[index].mapped())
                inside = position - int(self._shard_starts[index])
                piece = mapped[index][inside : inside + stop - position]
                self._check(piece, self.shards[index], inside)
                row[position - first : position - first + len(piece)] = piece
                position += len(piece)
        return rows

    def pieces(self) -> Iterator[np.ndarray]:
        """All the tokens, a few million at a time."""
        for start in range(0, len(self), _SCAN_TOKENS):
            yield self.windows([start], min(_SCAN_TOKENS, len(self) - start))[0]

    def _check(self, piece: np.ndarray, shard: Shard, inside: int) -> None:
        outside = (piece < 0) | (piece >= self.vocab_size)
        if outside.any():
            place = int(outside.argmax())
            raise InputError(
                f"{shard.path}: token {inside + place:,} is {piece[place]}, which is beyond the "
                f"vocabulary of {self.vocab_size:,}; check data.vocab_size and data.tokenizer",
                key="data.vocab_size",
            )
