"""CIFAR's own two formats: Python pickles and binary records."""

import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orthores.errors import InputError
from orthores.formats.files import files_named, read_file
from orthores.formats.images.splits import ImageArray, Split, SplitReaders
from orthores.formats.plain_pickle import load_plain_pickle
from orthores.formats.tables import UTF_8, open_text

_IMAGE_BYTES = 3 * 32 * 32

CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck".split()  # noqa: SIM905
CIFAR100_CLASSES = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
    butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
    crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo
    keyboard lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse
    mushroom oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy
    porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper
    snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television
    tiger tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm
""".split()  # noqa: SIM905


@dataclass(frozen=True, kw_only=True)
class CifarFormat:
    """Where CIFAR-10 and CIFAR-100 differ. The binary files add `.bin` to the same names."""

    train: str
    test: str
    pickled_names: str
    text_names: str
    key_prefix: str
    label_bytes: int
    classes: list[str]

    def find(self, folder: Path) -> SplitReaders:
        for suffix in ("", ".bin"):
            patterns = {"train": self.train + suffix, "val": self.test + suffix}
            if any(_files(folder, pattern) for pattern in patterns.values()):
                # Both, even if one is missing: a seeded split must not pass for the official one.
                return {split: partial(self._read, folder, p) for split, p in patterns.items()}
        return {}

    def _read(self, folder: Path, pattern: str) -> Split:
        if not (paths := _files(folder, pattern)):
            raise InputError(f"{folder / pattern}: this file of the data set is missing")
        binary = pattern.endswith(".bin")
        parts = [self._read_binary(path) if binary else self._read_pickle(path) for path in paths]
        pixels, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        images = ImageArray(pixels.reshape(-1, 3, 32, 32))
        classes = self._class_names(folder, binary)
        return Split.of(images, labels, classes, origin=folder / pattern).sorted_by_name()

    def _read_binary(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        content = np.frombuffer(read_file(path), dtype=np.uint8)
        width = self.label_bytes + _IMAGE_BYTES
        if len(content) == 0 or len(content) % width:
            raise InputError(f"{path}: truncated, as its size is not a multiple of {width} bytes")
        records = content.reshape(-1, width)
        return records[:, self.label_bytes :], records[:, self.label_bytes - 1]

    def _read_pickle(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        pixels, labels = _pickled_values(path, "data", f"{self.key_prefix}labels")
        pixels, labels = np.asarray(pixels), np.asarray(labels)
        fits = labels.ndim == 1 and pixels.shape == (len(labels), _IMAGE_BYTES)
        if not fits or pixels.dtype != np.uint8 or labels.dtype.kind not in "iu":
            raise InputError(f"{path}: expected one label and {_IMAGE_BYTES} bytes for each image")
        return pixels, labels

    def _class_names(self, folder: Path, binary: bool) -> list[str]:
        path = folder / (self.text_names if binary else self.pickled_names)
        if not path.exists():
            return self.classes
        if binary:
            with open_text(path, UTF_8) as file:
                return file.read().split()
        (names,) = _pickled_values(path, f"{self.key_prefix}label_names")
        return [_as_text(name) for name in names]


CIFAR10_FORMAT = CifarFormat(
    train="data_batch_[1-5]",
    test="test_batch",
    pickled_names="batches.meta",
    text_names="batches.meta.txt",
    key_prefix="",
    label_bytes=1,
    classes=CIFAR10_CLASSES,
)
CIFAR100_FORMAT = CifarFormat(
    train="train",
    test="test",
    pickled_names="meta",
    text_names="fine_label_names.txt",
    key_prefix="fine_",
    label_bytes=2,
    classes=CIFAR100_CLASSES,
)


def _files(folder: Path, pattern: str) -> list[Path]:
    return [path for path in files_named(folder, pattern) if path.exists() and not path.is_dir()]


def _as_text(value: object) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _pickled_values(path: Path, *keys: str) -> list[Any]:
    try:
        content = load_plain_pickle(read_file(path))
    except pickle.UnpicklingError as error:
        raise InputError(f"{path}: not a whole CIFAR file ({error})") from None
    values = {_as_text(key): value for key, value in content.items()}
    if missing := [key for key in keys if key not in values]:
        raise InputError(f"{path}: has no {missing[0]!r}, so it is not this set's file")
    return [values[key] for key in keys]
