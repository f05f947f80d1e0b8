"""From the splits that a set ships to those of a run, and the keys that know its images again."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from orthores.data.images.options import ImageOptions
from orthores.errors import InputError
from orthores.formats.cache import as_keys, cached_index, index_path, key_of
from orthores.formats.images.splits import (
    ImageArray,
    ImageSource,
    Split,
    SplitReaders,
    hold_out,
    take_subset,
)
from orthores.formats.images.tabled import image_id

_DRAWING_OPTIONS = ("holdout", "val_fraction", "split_seed", "subset")
_MAX_STAMPED_FILES = 50_000  # more are watched through their folders alone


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
