"""An image set's options, the splits that they draw from it, and the keys of its images."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from orthores.data.images.augment.pipeline import Augmentation, checked_range
from orthores.data.plan import BatchOptions, is_number, require, require_count
from orthores.errors import InputError
from orthores.formats.cache import as_keys, cached_index, index_path, key_of
from orthores.formats.images.decoding import Decoding
from orthores.formats.images.splits import (
    ImageArray,
    ImageSource,
    Split,
    SplitReaders,
    hold_out,
    take_subset,
)
from orthores.formats.images.tabled import image_id
from orthores.formats.split_names import Declared
from orthores.formats.tables import UTF_8, require_encoding

_MAX_IMAGE_SIZE = 4096
_DRAWING_OPTIONS = ("holdout", "val_fraction", "split_seed", "subset")
_MAX_STAMPED_FILES = 50_000  # more are watched through their folders alone


@dataclass(frozen=True, kw_only=True)
class ImageOptions(BatchOptions):
    """
    Args:
        root: The folder that holds the data set, or its parent. Sets that can be downloaded
            default to ./data.
        image_size: Side of the square images that the model gets. The default is the set's own.
        augment: Augmentation of the training images.
        holdout: Fraction of the training images to validate on instead, which keeps the
            official validation split unseen until `test`.
        val_fraction: Fraction of the images that becomes the validation split of a set that
            comes without one.
        subset: Train on only this many images, stratified by class. Validation stays whole.
        val_subset: Validate and test on only this many images, stratified by class.
        split_seed: Seed of holdout, val_fraction and the subsets. It is apart from the run's
            seed, so that repeated runs see the same images.
        cache_dir: Where decoded images and unpacked archives are kept. The default is
            $ORTHORES_CACHE, or else orthores in the user's cache folder.
        download: Download CIFAR or TinyImageNet into root if it is not there.
        value_range: The values that mean black and white in images of more than 8 bits, such as
            [0, 4095]. The default is 0 to 65535 for whole numbers and 0 to 1 for floats.
        color_profiles: Convert images that carry a colour profile to sRGB. By default the stored
            values are used as they are.
        fast_decode: Take the resized crop of training images by a faster route, which gives
            slightly different pixels. It concerns sets that are decoded batch by batch.
    """

    root: str | None = None
    image_size: int | None = None
    augment: Augmentation = Augmentation()  # noqa: RUF009 (frozen)
    holdout: float = 0.0
    val_fraction: float = 0.1
    subset: int | None = None
    val_subset: int | None = None
    split_seed: int = 0
    cache_dir: str | None = None
    download: bool = True
    value_range: tuple[float, float] | None = None
    color_profiles: bool = False
    fast_decode: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size is not None:
            require_count("image_size", self.image_size, 1, _MAX_IMAGE_SIZE)
        for key in "subset", "val_subset":
            if getattr(self, key) is not None:
                require_count(key, getattr(self, key), 1)
        require_count("split_seed", self.split_seed, 0)
        if self.value_range is not None:
            object.__setattr__(self, "value_range", checked_range(self.value_range))
        held, fraction = self.holdout, self.val_fraction
        for key, holds, expected in (
            ("root", _is_path(self.root), "a path"),
            ("cache_dir", _is_path(self.cache_dir), "a path"),
            ("augment", isinstance(self.augment, Augmentation), "an Augmentation"),
            ("holdout", is_number(held) and 0 <= held < 1, "a fraction from 0 to below 1"),
            (
                "val_fraction",
                is_number(fraction) and 0 < fraction < 1,
                "a fraction between 0 and 1",
            ),
            ("download", isinstance(self.download, bool), "true or false"),
            ("color_profiles", isinstance(self.color_profiles, bool), "true or false"),
            ("fast_decode", isinstance(self.fast_decode, bool), "true or false"),
        ):
            require(holds, key, expected, getattr(self, key))

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.value_range, self.color_profiles)


@dataclass(frozen=True, kw_only=True)
class LabelOptions(ImageOptions):
    """
    Args:
        splits: What each of train, val and test holds, where the names do not say: a folder of
            classes or a pattern of files, from root, or else the name of a split on the Hub.
        image_column: The column or array that holds the images or their names, if it is not
            recognised.
        label_column: The column or array that holds the labels, if it is not recognised.
        exact_labels: Labels that differ only in case, width or spacing are separate classes.
    """

    splits: Declared | None = None
    image_column: str | None = None
    label_column: str | None = None
    exact_labels: bool = False


@dataclass(frozen=True, kw_only=True)
class FolderOptions(LabelOptions):
    """
    Args:
        table: A table that labels the images, as a path from root. By default one is looked for
            if there are no class folders.
        encoding: That of the tables, such as cp1252 or utf-16.
    """

    table: str | None = None
    encoding: str = UTF_8

    def __post_init__(self) -> None:
        super().__post_init__()
        require(_is_path(self.table), "table", "a path", self.table)
        require_encoding(self.encoding)


@dataclass(frozen=True, kw_only=True)
class HubImageOptions(LabelOptions):
    """
    Args:
        config: Which of the set's configs to read.
    """

    config: str | None = None


def _is_path(value: object) -> bool:
    return value is None or (isinstance(value, str | os.PathLike) and value != "")


@dataclass(frozen=True)
class Catalog:
    """The splits of a run, all numbered by `classes`."""

    classes: list[str]
    splits: dict[str, Split]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.classes).encode())
        for name, split in sorted(self.splits.items()):
            digest.update(f"{name} {len(split)} {split.images.content_digest}".encode())
            digest.update(split.rows.astype("<i8").tobytes() + split.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def read_shipped(
    readers: SplitReaders, *, stage: str, classes: list[str] | None, options: ImageOptions
) -> Catalog:
    """The set's own splits. Given `classes`, training images are read only if `stage` uses them."""
    held_from_train = options.holdout > 0 and (stage != "test" or "train" in readers)
    needs_train = classes is None or stage == "fit" or held_from_train or set(readers) == {"train"}
    if needs_train and "train" not in readers:
        raise InputError(f"data.root: {options.root} has no training split named train")
    splits = {
        name: read().decoded_with(options.decoding)
        for name, read in readers.items()
        if needs_train or name != "train"
    }
    known_to = "the training split" if classes is None else "the checkpoint"
    classes = classes or splits["train"].classes
    splits = {name: split.relabel(classes, known_to=known_to) for name, split in splits.items()}
    return Catalog(classes, splits)


def divide(shipped: Catalog, options: ImageOptions) -> dict[str, Split]:
    """The splits before `val_subset`. There is a test split only if another one validates."""
    seed, splits = options.split_seed, dict(shipped.splits)
    if "val" not in splits and "test" in splits:
        splits["val"] = splits.pop("test")
    if "val" not in splits:
        splits["train"], splits["val"] = hold_out(
            splits["train"], options.val_fraction, seed=seed, purpose="val"
        )
    if options.holdout:
        splits.setdefault("test", splits["val"])
    if "train" in splits and options.holdout:
        splits["train"], splits["val"] = hold_out(
            splits["train"], options.holdout, seed=seed, purpose="holdout"
        )
    if "train" in splits:
        splits["train"] = take_subset(splits["train"], options.subset, seed=seed)
    return splits


def describe_training_split(shipped: Catalog, options: ImageOptions) -> dict[str, Any]:
    """It tells later whether a set is still the one that a model was trained on."""
    source = Catalog(shipped.classes, {"train": shipped.splits["train"]})
    drawing = {name: getattr(options, name) for name in _DRAWING_OPTIONS}
    return {
        "source": source.fingerprint(),
        "held_out_val": set(shipped.splits) == {"train"},
        **drawing,
    }


def keys_of(images: ImageSource, cache: Path, *, by_name: bool) -> np.ndarray:
    """A row of keys for each image. A published set's files can go `by_name`, and stay unread."""
    if isinstance(images, ImageArray):
        return images.keys
    if by_name and (names := getattr(images, "names", None)):
        return as_keys(key_of(image_id(name).encode(errors="replace")) for name in names)[:, None]
    quick_stamp = len(images) > _MAX_STAMPED_FILES and getattr(images, "listing_stamp", None)
    stamp = quick_stamp or images.stamp()
    # Named for a sample, so that a changed set often replaces its old entry.
    path = index_path(cache, "keys", images.content_digest)
    return cached_index(path, stamp, lambda: {"found": _read_keys(images)})["found"][:, None]


def _read_keys(images: ImageSource) -> np.ndarray:
    def key(index: int) -> bytes:
        try:
            return images.key(index)
        except InputError as error:  # it is reported where the image is needed
            return key_of(str(error).encode(errors="replace"))

    indices = tqdm(range(len(images)), desc="Looking for copies", delay=2, disable=None)
    return as_keys(map(key, indices))
