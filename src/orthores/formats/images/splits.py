"""What every reader returns: a source of images, and the labelled splits that are drawn from it."""

import copy
import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image

from orthores.errors import InputError
from orthores.formats.cache import as_keys, key_of
from orthores.formats.files import listed, read_file, stamp_files
from orthores.formats.images.decoding import (
    AS_STORED,
    ChooseBox,
    Decoding,
    decode_image,
    decode_part,
)
from orthores.seeds import seeded_generator

MAX_HELD_BYTES = 16 << 30  # of a user's parquet or .npz data, which is read into memory
_SAMPLED_IMAGES = 32


class UnknownClasses(InputError):
    """A split has classes that its labels cannot be numbered by."""


def pack_names(names: Iterable[str | Path]) -> bytes:
    return b"".join(os.fsencode(name) + b"\0" for name in names)


class PackedNames:
    """NUL-terminated names in one block. Reference counts would copy a list into every worker."""

    def __init__(self, block: bytes) -> None:
        self._block = block
        self._ends = np.flatnonzero(np.frombuffer(block, dtype=np.uint8) == 0)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        start = self._ends[index - 1] + 1 if index else 0
        return os.fsdecode(self._block[start : self._ends[index]])

    def __iter__(self) -> Iterator[str]:
        return iter(os.fsdecode(self._block).split("\0")[:-1])


class ImageSource(ABC):
    """Images by number. Workers get a copy, so hold no open file and no object per image."""

    decoding = AS_STORED

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def open(self, index: int) -> Image.Image:
        """The image in RGB, or an InputError that names it and the cause."""

    @abstractmethod
    def stamp(self) -> str:
        """A cheap digest that changes whenever the images may have."""

    def key(self, index: int) -> bytes:
        """Of the image as it is stored."""
        return key_of(self.open(index).tobytes())

    def open_with_key(self, index: int) -> tuple[Image.Image, bytes]:
        return self.open(index), self.key(index)

    def open_part(self, index: int, choose: ChooseBox, size: int) -> Image.Image:
        """A part of the image, which may be reduced as long as its sides keep `size` pixels."""
        image = self.open(index)
        return image.crop(choose(image.size))

    def decoded_with(self, decoding: Decoding) -> Self:
        if decoding == self.decoding:
            return self
        source = copy.copy(self)
        source.decoding = decoding
        vars(source).pop("content_digest", None)
        return source

    @cached_property
    def content_digest(self) -> str:
        """Tells sets apart wherever they lie. It reads a sample, since a set may be huge."""
        digest, count = hashlib.sha256(), min(len(self), _SAMPLED_IMAGES)
        for position in range(count):
            with suppress(InputError):  # reported where the image is needed
                digest.update(self.open(position * len(self) // count).tobytes())
        return digest.hexdigest()


class EncodedImages(ImageSource):
    """Images that are kept as JPEG, PNG or the like."""

    @abstractmethod
    def read(self, index: int) -> tuple[bytes, str]:
        """The encoded image, and its name for error messages."""

    def key(self, index: int) -> bytes:
        return key_of(self.read(index)[0])

    def open_with_key(self, index: int) -> tuple[Image.Image, bytes]:
        if type(self).open is not EncodedImages.open:  # a subclass's own decoding must be used
            return super().open_with_key(index)
        content, name = self.read(index)
        return decode_image(content, name=name, decoding=self.decoding), key_of(content)

    def open(self, index: int) -> Image.Image:
        content, name = self.read(index)
        return decode_image(content, name=name, decoding=self.decoding)

    def open_part(self, index: int, choose: ChooseBox, size: int) -> Image.Image:
        if type(self).open is not EncodedImages.open:
            return super().open_part(index, choose, size)
        content, name = self.read(index)
        return decode_part(content, choose, size, name=name, decoding=self.decoding)


class ImageFiles(EncodedImages):
    """One file for each image."""

    listing_stamp: str | None = None  # it changes with their folders, and is quicker than `stamp`

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.names = paths if isinstance(paths, PackedNames) else PackedNames(pack_names(paths))

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int) -> tuple[bytes, str]:
        path = self.names[index]
        return read_file(path), path

    def stamp(self) -> str:
        return stamp_files(self.names)


class ImageArray(ImageSource):
    """Decoded images, uint8 [N, 3, H, W], which are read by whole batches."""

    def __init__(self, pixels: np.ndarray) -> None:
        if pixels.dtype != np.uint8 or pixels.ndim != 4 or pixels.shape[1] != 3:
            raise ValueError(f"expected uint8 [N, 3, H, W], not {pixels.dtype} {pixels.shape}")
        self.pixels = pixels

    def decoded_with(self, decoding: Decoding) -> Self:
        return self

    @cached_property
    def keys(self) -> np.ndarray:
        """[N, 2]: each image's key as it is stored, and that of its pixels here."""
        keys = as_keys(key_of(image.data) for image in np.ascontiguousarray(self.pixels))
        return np.stack([keys, keys], axis=1)

    def __len__(self) -> int:
        return len(self.pixels)

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index].transpose(1, 2, 0))

    def stamp(self) -> str:
        return self.content_digest

    @cached_property
    def content_digest(self) -> str:
        return hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()


@dataclass(frozen=True, eq=False)
class Split:
    """Image `i` is `images.open(rows[i])`, and its class is `classes[labels[i]]`."""

    images: ImageSource
    rows: np.ndarray
    labels: np.ndarray
    classes: list[str]
    origin: str

    @classmethod
    def of(
        cls,
        images: ImageSource,
        labels: Sequence[int] | np.ndarray,
        classes: Sequence[str],
        *,
        origin: object,
    ) -> "Split":
        """All of `images`. `origin` is the file or folder that error messages name."""
        numbers = np.asarray(labels, dtype=np.int64)
        if len(images) == 0:
            raise InputError(f"{origin}: holds no images")
        if numbers.shape != (len(images),):
            raise InputError(f"{origin}: {len(images)} images but {numbers.size} labels")
        wrong = np.flatnonzero((numbers < 0) | (numbers >= len(classes)))
        if len(wrong):
            raise InputError(
                f"{origin}: image {wrong[0]} has label {numbers[wrong[0]]}, "
                f"outside 0 to {len(classes) - 1}"
            )
        return cls(images, np.arange(len(images)), numbers, list(classes), str(origin))

    @classmethod
    def of_names(cls, images: ImageSource, names: Sequence[str], *, origin: object) -> "Split":
        """The same, from each image's class name."""
        number = {name: label for label, name in enumerate(sorted(set(names)))}
        return cls.of(images, [number[name] for name in names], list(number), origin=origin)

    def sorted_by_name(self) -> "Split":
        """Number the classes in sorted order, which every layout of a set can agree on."""
        if len(set(self.classes)) != len(self.classes):
            raise InputError(f"{self.origin}: two classes have the same name")
        return self.relabel(sorted(self.classes), known_to="itself")

    def __len__(self) -> int:
        return len(self.rows)

    def sample(self, count: int) -> Iterator[Image.Image]:
        """Up to `count` images from all over the split."""
        count = min(count, len(self))
        for position in range(count):
            with suppress(InputError):  # reported when the image is really needed
                yield self.images.open(self.rows[position * len(self) // count])

    def decoded_with(self, decoding: Decoding) -> "Split":
        return replace(self, images=self.images.decoded_with(decoding))

    def select(self, chosen: np.ndarray) -> "Split":
        return replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    def relabel(self, classes: list[str], *, known_to: str) -> "Split":
        """Number the labels by `classes`, matching names, so an absent class shifts nothing."""
        number = {name: label for label, name in enumerate(classes)}
        used = [self.classes[label] for label in np.flatnonzero(np.bincount(self.labels))]
        if unknown := [name for name in used if name not in number]:
            names = listed(list(map(repr, unknown)), 5)
            raise UnknownClasses(f"{self.origin}: has classes unknown to {known_to}: {names}")
        table = np.array([number.get(name, -1) for name in self.classes], dtype=np.int64)
        return replace(self, labels=table[self.labels], classes=classes)


SplitReaders = Mapping[str, Callable[[], Split]]
"""Readers under `train`, `val` and `test`, for those that exist. Only the needed are called."""


def stratified_order(labels: np.ndarray, seed: int, purpose: str) -> tuple[np.ndarray, np.ndarray]:
    """A shuffle whose every prefix is stratified, and each entry's rank within its class."""
    shuffled = torch.randperm(len(labels), generator=seeded_generator(seed, purpose)).numpy()
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    rank = np.empty(len(labels), dtype=np.int64)
    rank[by_class] = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    # Every class's first image comes before any class's second.
    order = shuffled[np.argsort((rank / counts[labels])[shuffled], kind="stable")]
    return order, rank[order]


def take_subset(split: Split, count: int | None, *, seed: int) -> Split:
    """At most `count` images, in the split's order. A larger subset contains a smaller one."""
    if count is None or count >= len(split):
        return split
    order, _ = stratified_order(split.labels, seed, "subset")
    return split.select(np.sort(order[:count]))


def hold_out(split: Split, fraction: float, *, seed: int, purpose: str) -> tuple[Split, Split]:
    """The rest, and about `fraction` of each class. Every class keeps an image in the rest."""
    order, rank = stratified_order(split.labels, seed, purpose)
    spare = order[rank < np.bincount(split.labels)[split.labels[order]] - 1]
    if len(spare) == 0:
        raise InputError(
            f"{split.origin}: no class has two images, so none can be held out for validation"
        )
    held = np.zeros(len(split), dtype=bool)
    held[spare[: max(1, round(fraction * len(split)))]] = True
    return split.select(~held), split.select(held)
