"""The DataModule that every image set shares. A set adds only where its images are."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from orthores.data.base import DataModule, splits_of
from orthores.data.images.augment.pipeline import augment_batch
from orthores.data.images.batches import EvalBatch, EvalBatches, TrainBatch, TrainBatches
from orthores.data.images.catalog import (
    SPLIT_NAMES,
    Catalog,
    count_trained_on,
    describe_training_split,
    divide,
    read_shipped,
)
from orthores.data.images.options import ImageOptions
from orthores.data.images.preprocessing import RESIZE_RULE, normalize, resize, stored_decoding
from orthores.data.plan import require, require_numbers
from orthores.data.summary import DataSummary, TrainedOn
from orthores.errors import InputError
from orthores.formats.cache import cache_folder, cached_digest, entry_name
from orthores.formats.images.archives import mend_unpacked_images
from orthores.formats.images.decoding import Decoding
from orthores.formats.images.depth import describe_collapse, is_deep
from orthores.formats.images.pixel_cache import decode_once
from orthores.formats.images.splits import EncodedImages, ImageArray, Split, SplitReaders

_UNKNOWN_COUNTS = (10, 100_000, 0)  # stand in for a user's own set in a dry check
_DEPTH_SAMPLES = 8
_MAX_DIGESTED_IMAGES = 50_000


def _stand_in_batch(size: int) -> tuple[Tensor, Tensor]:
    images = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    return images, torch.zeros(2, dtype=torch.int64)


class ImageDataModule(DataModule):
    """Labelled images in batches that depend only on the seed and the optimizer step.

    A subclass implements `find_splits` and may set
    the class attributes below. The loaders yield uint8 images; `on_after_batch_transfer`
    augments and normalises them on the device.
    """

    default_task = "classification"
    fact_names = ("num_classes", "image_size")
    unit = "images"
    options: ImageOptions

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    native_size: int = 224
    in_memory: bool = False  # decode once at `native_size`, or read files batch by batch
    official_counts: tuple[int, int, int] | None = None  # classes, training and validation images

    # Known after `setup`.
    classes: list[str]
    image_size: int
    split_sizes: dict[str, int]
    fingerprint: str
    is_complete: bool

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = ImageOptions(**options)
        self._given_classes: list[str] | None = None
        self._splits: dict[str, Split] = {}
        self._stage: str | None = None
        self._training_split: dict[str, Any] | None = None

    @cached_property
    def cache_dir(self) -> Path:
        return cache_folder(self.options.cache_dir)

    def find_splits(self) -> SplitReaders:
        """A function that reads each split of the set, under `train`, `val` and `test`."""
        raise NotImplementedError(f"{type(self).__name__} must implement find_splits")

    def use_classes(self, classes: Sequence[str]) -> None:
        """Number the labels as a checkpoint does. A class that it does not know is an error."""
        if not classes or len(set(classes)) != len(classes):
            raise InputError("the list of classes is empty or names a class twice")
        self._given_classes = list(classes)
        self._splits = {}

    def use_normalization(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """Replace the set's channel statistics, as a pretrained backbone needs."""
        require_numbers("mean", tuple(mean), 3)
        require_numbers("std", tuple(std), 3)
        require(min(std) > 0, "std", "numbers above 0", std)
        self.mean, self.std = tuple(map(float, mean)), tuple(map(float, std))

    def setup(self, stage: str = "fit") -> None:
        if "train" in self._splits or (self._splits and stage == self._stage):
            return
        shipped = self._read_shipped(self.find_splits(), stage)
        self._adopt(shipped, self._decode(shipped))
        self._stage = stage

    def _read_shipped(self, readers: SplitReaders, stage: str) -> Catalog:
        shipped = read_shipped(
            readers, stage=stage, classes=self._given_classes, options=self.options
        )
        self._inspect(shipped)
        first = next(iter(shipped.splits.values()))
        may_be_deep = not (self.is_published or isinstance(first.images, ImageArray))
        if may_be_deep or self.options.value_range:
            self._warn_of_lost_levels(first)
        return shipped

    def _warn_of_lost_levels(self, split: Split) -> None:
        sample = list(split.sample(_DEPTH_SAMPLES))
        if collapse := describe_collapse(sample):
            warnings.warn(f"{split.origin}: {collapse}", stacklevel=2)
        elif self.options.value_range and sample and not any(map(is_deep, sample)):
            warnings.warn(
                f"{split.origin}: data.value_range is for images of more than 8 bits, and changes "
                f"none of the {len(sample)} that were sampled",
                stacklevel=2,
            )

    def _inspect(self, shipped: Catalog) -> None:
        """A set's chance to refuse what was found, or to choose its size, before decoding."""

    def _decode(self, shipped: Catalog) -> Catalog:
        size, splits = self._decode_size, dict(shipped.splits)
        for name, split in splits.items():
            if isinstance(split.images, ImageArray):
                is_to_decode = split.images.pixels.shape[2:] != (size, size)
            else:
                is_to_decode = self.in_memory
            if is_to_decode:
                origin = f"{split.origin} ({name})"
                mend = partial(mend_unpacked_images, Path(split.origin), self.cache_dir)
                images = decode_once(
                    split.images, size, origin=origin, folder=self.cache_dir, prepare=mend
                )
                splits[name] = replace(split, images=images)
        return Catalog(shipped.classes, splits)

    def _adopt(self, shipped: Catalog, decoded: Catalog) -> None:
        options, augment = self.options, self.options.augment
        self.image_size = options.image_size or self.native_size
        padding_fits = augment.crop != "pad" or augment.crop_padding < self.image_size
        expected = f"less than the image size of {self.image_size}"
        require(padding_fits, "augment.crop_padding", expected, augment.crop_padding)
        self._shipped, catalog = decoded, divide(decoded, options)
        self.classes, self._splits = catalog.classes, catalog.splits
        self.split_sizes = {name: len(self._splits.get(name, ())) for name in SPLIT_NAMES}
        self.fingerprint = catalog.fingerprint()
        if "train" in decoded.splits:
            self._training_split = describe_training_split(decoded, options)
        self.is_complete = self._is_whole_set(shipped) and not (
            options.holdout or options.subset or options.val_subset
        )

    def _is_whole_set(self, shipped: Catalog) -> bool:
        if self.official_counts is None:
            return False
        classes, train, val = self.official_counts
        sizes = {name: len(split) for name, split in shipped.splits.items()}
        official = {"classes": classes, "training images": train, "validation images": val}
        found = {
            "classes": len(shipped.classes),
            "training images": sizes.get("train", train),
            "validation images": sizes.get("val", sizes.get("test", 0)),
        }
        gaps = [
            f"{n:,} {key}, not {official[key]:,}" for key, n in found.items() if n != official[key]
        ]
        if gaps:
            origin = shipped.splits[min(shipped.splits, key=SPLIT_NAMES.index)].origin
            warnings.warn(f"{origin}: not the full data set ({'; '.join(gaps)})", stacklevel=2)
        return not gaps

    @property
    def _decode_size(self) -> int:
        return self.native_size if self.in_memory else self.options.image_size or self.native_size

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What `load_for_prediction` needs to treat an image as validation does, as plain JSON."""
        sizes = {"image_size": self.image_size, "decode_size": self._decode_size}
        statistics = {"mean": list(self.mean), "std": list(self.std)}
        return {**sizes, **statistics, **RESIZE_RULE, **self.options.decoding.changes()}

    def facts(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "image_size": self.image_size}

    def data_summary(self, stage: str) -> DataSummary:
        scored = {name: own for name, own in self._splits.items() if name == splits_of(stage)[-1]}
        content = self._encoded_content() if stage == "fit" and not self.is_published else {}
        return DataSummary(
            facts=self.facts(),
            sizes=self.split_sizes,
            example_batch=_stand_in_batch(self.image_size),
            settings={"image_size": self.image_size, "fingerprint": self.fingerprint, **content},
            basis={"validation": Catalog(self.classes, scored).fingerprint()},
            is_complete=self.is_complete,
        )

    def _encoded_content(self) -> dict[str, str]:
        """The fingerprint has only a sample of the images that are read batch by batch."""
        sources = dict.fromkeys(split.images for _, split in sorted(self._splits.items()))
        digests = [
            cached_digest(self.cache_dir, images.stamp(), images.digest_of_all)
            for images in sources
            if isinstance(images, EncodedImages) and len(images) <= _MAX_DIGESTED_IMAGES
        ]
        return {"content": entry_name(*digests)[:16]} if digests else {}

    def expected_summary(self) -> DataSummary:
        options = self.options
        classes, count, _ = self.official_counts or _UNKNOWN_COUNTS
        size = options.image_size or self.native_size
        return DataSummary(
            facts={"num_classes": classes, "image_size": size},
            sizes={"train": min(round(count * (1 - options.holdout)), options.subset or count)},
            example_batch=_stand_in_batch(size),
            settings={"image_size": size, "fingerprint": None},
        )

    def memory(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "preprocessing": self.preprocessing,
            "training_split": self._training_split,
        }

    def recall(self, memory: Mapping[str, Any]) -> None:
        if preprocessing := memory.get("preprocessing"):
            self.use_normalization(preprocessing["mean"], preprocessing["std"])

    def has_same_targets(self, memory: Mapping[str, Any]) -> bool:
        return memory.get("classes") in (None, self.classes)

    def check_memory(self, memory: Mapping[str, Any]) -> None:
        if not memory.get("preprocessing"):
            return
        if not self.has_same_targets(memory):
            raise InputError(
                "the data's classes are not those that the model was trained on; call "
                "data.use_classes(orthores.load(checkpoint).class_names) first"
            )
        mean, std = (memory["preprocessing"][name] for name in ("mean", "std"))
        if (list(self.mean), list(self.std)) != (mean, std):
            raise InputError(
                "the model was trained with other channel statistics; call "
                f"data.use_normalization({mean}, {std}) first"
            )
        for key, value in stored_decoding(memory["preprocessing"]).changes().items():
            if not getattr(self.options, key):
                raise InputError(
                    f"the model was trained with data.{key} {value}; give the data that option"
                )

    def open_for_scoring(self, trained: TrainedOn, stage: str) -> DataSummary:
        # From the data where known: a ResNet takes any size, whatever it was built for.
        size = (trained.memory.get("preprocessing") or trained.architecture).get("image_size")
        if size and self.options.image_size not in (None, size):
            raise InputError(
                "the model was trained with other settings (stored -> given):\n"
                f"  data.image_size: {size} -> {self.options.image_size}"
            )
        self.options = replace(self.options, image_size=size or self.options.image_size)
        self._decode_as(stored_decoding(trained.memory.get("preprocessing") or {}))
        if classes := trained.memory.get("classes"):
            self.use_classes(classes)
        trained = replace(trained, architecture={**trained.architecture, "image_size": size})
        summary = super().open_for_scoring(trained, stage)
        self._refuse_training_images("test" if stage == "test" else "val", trained)
        return summary

    def _decode_as(self, trained: Decoding) -> None:
        """Images from another instrument may need another range, so a given one holds."""
        given = self.options.value_range
        if given and trained.value_range not in (None, given):
            warnings.warn(
                f"data.value_range is {given}, but the model was trained with "
                f"{trained.value_range}",
                stacklevel=2,
            )
        self.options = replace(
            self.options,
            value_range=given or trained.value_range,
            color_profiles=self.options.color_profiles or trained.color_profiles,
        )

    def _refuse_training_images(self, split: str, trained: TrainedOn) -> None:
        """A held-out split is drawn anew here, and one image more or less changes all of it."""
        record = trained.memory.get("training_split")
        count = count_trained_on(self._split(split), self._shipped, record)
        if count:
            raise InputError(
                f"the model was trained on {count} of these {self.split_size(split)} images; leave "
                "data.holdout, data.val_fraction and data.split_seed as they were in training"
            )
        if count is None:
            risk = f"the {split} split is drawn from images that differ from the run's"
            if trained.options and self.options.root == trained.options.get("root"):
                raise InputError(
                    f"data.root: {self.options.root} has changed: {risk}, and would hold some that "
                    "the model was trained on; restore them, or score a folder with its own val "
                    "split"
                )
            warnings.warn(f"{risk}; if they include its training images, so may it", stacklevel=1)

    def split_size(self, split: str) -> int:
        return len(self._split(split))

    def batch_reader(self, split: str) -> Dataset[Any]:
        if split != "train":
            return EvalBatches(self._split(split), self.image_size)
        options = self.options
        return TrainBatches(
            self._split(split), self.image_size, options.augment, options.seed, options.fast_decode
        )

    def wants_workers(self, split: str) -> bool:
        return not isinstance(self._split(split).images, ImageArray)

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int = 0) -> Any:
        if isinstance(batch, EvalBatch):
            return normalize(
                resize(batch.images, self.image_size), self.mean, self.std
            ), batch.labels
        if not isinstance(batch, TrainBatch):
            return batch
        return augment_batch(
            batch.images,
            batch.labels,
            self.options.augment,
            size=self.image_size,
            mean=self.mean,
            std=self.std,
            num_classes=self.num_classes,
            generator=torch.Generator().manual_seed(batch.seed),
            cropped=batch.cropped,
        )

    def _split(self, name: str) -> Split:
        if name not in self._splits:
            raise RuntimeError(f"the {name} split has not been read: call setup() first")
        return self._splits[name]
