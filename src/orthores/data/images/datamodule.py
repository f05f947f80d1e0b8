"""The DataModule that every image set shares. A set adds only where its images are."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from orthores.data.base import DataModule, no_test_split, nothing_to_score, splits_of
from orthores.data.images.augment.pipeline import augment_batch, normalize, resize, stored_decoding
from orthores.data.images.batches import EvalBatch, EvalBatches, TrainBatch, TrainBatches
from orthores.data.images.catalog import (
    Catalog,
    ImageOptions,
    describe_training_split,
    divide,
    keys_of,
    read_shipped,
)
from orthores.data.plan import require, require_numbers
from orthores.data.summary import DataSummary, History, Seen, TrainedOn, among
from orthores.errors import InputError
from orthores.formats.cache import cache_folder, key_of
from orthores.formats.images.decoding import Fitting
from orthores.formats.images.depth import describe_collapse, is_deep
from orthores.formats.images.pixel_cache import decode_once
from orthores.formats.images.splits import (
    ImageArray,
    ImageSource,
    Split,
    SplitReaders,
    UnknownClasses,
    take_subset,
)
from orthores.formats.split_names import SPLITS

_UNKNOWN_COUNTS = (10, 100_000, 0)  # stand in for a user's own set in a dry check
_DEPTH_SAMPLES = 8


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
    fitting = Fitting()  # pretrained weights bring their own
    native_size: int = 224
    in_memory: bool = False  # decode once at `native_size`, or read files batch by batch
    official_counts: tuple[int, int, int] | None = None  # classes, training and validation images

    # Known after `setup`.
    classes: list[str]
    image_size: int
    fingerprint: str
    is_complete: bool

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = ImageOptions(**options)
        self._given_classes: list[str] | None = None
        self._splits: dict[str, Split] = {}
        self._stage: str | None = None
        self._training_split: dict[str, Any] | None = None
        self._keys_by_source: dict[ImageSource, np.ndarray] = {}
        self._originals: dict[ImageSource, ImageSource] = {}  # of the images that were decoded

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
        self.refuse_unused_root(self.options.root)
        self.notes.clear()
        shipped = self._read_shipped(self.find_splits(), stage)
        self._adopt(shipped, self._decode(shipped))
        self._stage = stage

    def _read_shipped(self, readers: SplitReaders, stage: str) -> Catalog:
        stage = "fit" if self._for_probe and "train" in readers else stage
        read = partial(read_shipped, readers, stage=stage, options=self.options)
        try:
            shipped = read(classes=self._given_classes)
        except UnknownClasses:
            if not (self._for_probe and "train" in readers):
                raise
            shipped, self._given_classes = read(classes=None), None
        self._inspect(shipped)
        first = next(iter(shipped.splits.values()))
        may_be_deep = not (self.is_published or isinstance(first.images, ImageArray))
        if may_be_deep or self.options.value_range:
            self._check_levels(first)
        return shipped

    @property
    def _for_probe(self) -> bool:
        return bool(self._scored and self._scored.for_probe)

    def _check_levels(self, split: Split) -> None:
        sample = list(split.sample(_DEPTH_SAMPLES))
        is_the_runs = self._scored and self._scored.options.get("root") == self.options.root
        if not is_the_runs and (collapse := describe_collapse(sample)):
            raise InputError(f"{split.origin}: {collapse}", key="data.value_range")
        if self.options.value_range and not any(map(is_deep, sample)):
            self.notes.append("data.value_range does not concern these images, which have 8 bits")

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
                images = decode_once(split.images, size, origin=origin, folder=self.cache_dir)
                splits[name], self._originals[images] = replace(split, images=images), split.images
        return Catalog(shipped.classes, splits)

    def _adopt(self, shipped: Catalog, decoded: Catalog) -> None:
        options, augment = self.options, self.options.augment
        self.image_size = options.image_size or self.native_size
        padding_fits = augment.crop != "pad" or augment.crop_padding < self.image_size
        expected = f"less than the image size of {self.image_size}"
        require(padding_fits, "augment.crop_padding", expected, augment.crop_padding)
        self._shipped, self.classes = decoded, decoded.classes
        self._use_splits(divide(decoded, options))
        # Of the set itself, whatever is then left out of its scores.
        whole = {"test": self._splits["val"]} | self._splits
        self.fingerprint = Catalog(self.classes, whole).fingerprint()
        self.is_complete = self._is_whole_set(shipped) and not (
            options.holdout or options.subset or options.val_subset
        )
        if "train" in decoded.splits:
            self._training_split = describe_training_split(decoded, options)
        trains = self._for_probe or not self._scored
        if trains and not (self.is_published or self.official_counts):
            history = self._own_history()
            for name in SPLITS[1:]:
                if name in self._splits:
                    self.notes += self._leave_out(name, history)

    def _use_splits(self, splits: dict[str, Split]) -> None:
        count, seed = self.options.val_subset, self.options.split_seed
        self._whole_val = splits["val"]
        self._splits = {
            name: split if name == "train" else take_subset(split, count, seed=seed)
            for name, split in splits.items()
        }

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
            origin = shipped.splits[min(shipped.splits, key=SPLITS.index)].origin
            self.notes.append(f"{origin}: not the full data set ({'; '.join(gaps)})")
        return not gaps

    @property
    def _decode_size(self) -> int:
        return self.native_size if self.in_memory else self.options.image_size or self.native_size

    @property
    def _fitted_size(self) -> int:
        return self.image_size if self.fitting.library else self._decode_size

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def split_sizes(self) -> dict[str, int]:
        return {name: len(self._splits.get(name, ())) for name in SPLITS}

    @property
    def preprocessing(self) -> dict[str, Any]:
        """What `load_for_prediction` needs to treat an image as validation does, as plain JSON."""
        sizes = {"image_size": self.image_size, "decode_size": self._fitted_size}
        statistics = {"mean": list(self.mean), "std": list(self.std)}
        return {**sizes, **statistics, **self.fitting.as_plain(), **self.options.decoding.changes()}

    def facts(self) -> dict[str, Any]:
        return {"num_classes": self.num_classes, "image_size": self.image_size}

    def data_summary(self, stage: str) -> DataSummary:
        settings = {"image_size": self.image_size, "fingerprint": self.fingerprint}
        if stage == "fit" and not (self.is_published or self.in_memory):
            # The fingerprint has only a sample of the images that are read batch by batch.
            sources = dict.fromkeys(split.images for _, split in sorted(self._splits.items()))
            keys = np.concatenate([self._source_keys(images) for images in sources])
            settings["content"] = key_of(keys.data).hex()
        scored = {"val": self._split(splits_of(stage)[-1])}
        return DataSummary(
            facts=self.facts(),
            sizes=self.split_sizes,
            example_batch=_stand_in_batch(self.image_size),
            settings=settings,
            basis={"validation": Catalog(self.classes, scored).fingerprint()},
            is_complete=self.is_complete,
            notes=tuple(self.notes),
        )

    def expected_summary(self) -> DataSummary:
        self.refuse_unused_root(self.options.root)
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
            **(self._own_history() | self._history).as_memory(),
        }

    def recall(self, memory: Mapping[str, Any]) -> None:
        if preprocessing := memory.get("preprocessing"):
            self.use_normalization(preprocessing["mean"], preprocessing["std"])
            self.fitting = Fitting.stored_in(preprocessing)
        if size := memory.get("default_image_size"):
            self.options = replace(self.options, image_size=self.options.image_size or size)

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
        if self.fitting.as_plain() != Fitting.stored_in(memory["preprocessing"]).as_plain():
            raise InputError(
                "the model was trained on another crop of its images; call "
                'data.recall({"preprocessing": orthores.load(checkpoint).preprocessing}) first'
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
        # Images from another instrument may need another range, so a given one holds.
        decoding = stored_decoding(trained.memory.get("preprocessing") or {})
        self.options = replace(
            self.options,
            image_size=size or self.options.image_size,
            value_range=self.options.value_range or decoding.value_range,
            color_profiles=self.options.color_profiles or decoding.color_profiles,
        )
        if classes := trained.memory.get("classes"):
            self.use_classes(classes)
        self._scored = trained
        self.prepare_data()
        self.setup(stage)
        self._choose_scored_images(trained)
        memory, architecture = dict(trained.memory), {**trained.architecture, "image_size": size}
        if classes and not self._given_classes:  # a probe is fitted to the data's own
            memory["classes"], architecture["num_classes"] = self.classes, self.num_classes
        trained = replace(trained, memory=memory, architecture=architecture)
        return super().open_for_scoring(trained, stage)

    # Keeping what a model has seen out of its scores.

    def _choose_scored_images(self, trained: TrainedOn) -> None:
        """Other images than the model's own have no part that must be kept for training."""
        record, shipped = trained.memory.get("training_split"), self._shipped.splits
        is_drawn = "train" in shipped and self._whole_val.images is shipped["train"].images
        if is_drawn and record not in (None, self._training_split) and "seen" not in trained.memory:
            raise InputError(
                f"{shipped['train'].origin}: these weights do not record their training images, "
                "so this set may include them; restore the run's data and options, or, if the "
                "model has seen none of these images, add --data.splits.val ."
            )
        own = self._training_split or {}
        is_other = "source" not in (record or {}) or own.get("source") != (record or {})["source"]
        is_for_new_head = trained.for_probe and not self._given_classes
        if is_other and set(shipped) == {"train"} and not is_for_new_head:
            self._use_splits(dict.fromkeys(("val", "test"), shipped["train"]))
        elif is_other and self.options.root != trained.options.get("root"):
            self._splits.setdefault("test", self._splits["val"])

    def leave_out_seen(self, memory: Mapping[str, Any], stage: str) -> list[str]:
        history = History.in_memory(memory)
        if stage == "fit":
            self._history = history
        return self._leave_out(splits_of(stage)[-1], history)

    def _leave_out(self, name: str, history: History) -> list[str]:
        notes = []
        for use, seen in history.barred_from(name).items():
            split = self._split(name)
            if not len(seen.keys):
                continue
            is_seen = among(self._keys(split), seen.keys).any(axis=1)
            if is_seen.all():
                raise nothing_to_score(split.origin, name, f"{len(split):,} images", use)
            if is_seen.any():
                self._splits[name] = split.select(np.flatnonzero(~is_seen))
                count = f"{is_seen.sum():,} of {len(split):,}"
                notes.append(f"left out of {name}: {count} images, which are also {use}")
        return notes

    def _own_history(self) -> History:
        if "train" not in self._splits:
            return History()
        trained, validated = self._keys(self._splits["train"]), self._keys(self._whole_val)
        if self.is_published or self.official_counts:  # it is scored whole, with its own copies
            tested = [self._keys(self._splits[name]) for name in self._splits.keys() & {"test"}]
            trained = trained[~among(trained, np.concatenate([validated, *tested]))]
            validated = validated[~among(validated, tested[0])] if tested else validated
        return History(Seen(trained.ravel()), Seen(validated.ravel()))

    def _keys(self, split: Split) -> np.ndarray:
        return self._source_keys(split.images)[split.rows]

    def _source_keys(self, images: ImageSource) -> np.ndarray:
        if images not in self._keys_by_source:
            self._keys_by_source[images] = keys_of(
                images, self.cache_dir, by_name=self.is_published
            )
        return self._keys_by_source[images]

    def split_size(self, split: str) -> int:
        return len(self._split(split))

    def batch_reader(self, split: str) -> Dataset[Any]:
        if split != "train":
            return self._unaugmented(split)
        options, augment = self.options, self.options.augment
        if augment.crop == "resized":  # it takes the place of the fitting
            images, fitting = self._split(split), Fitting()
        else:
            images, fitting = self._to_fit(split), self.fitting
        return TrainBatches(
            images, self.image_size, augment, options.seed, options.fast_decode, fitting
        )

    def _plain_reader(self, split: str) -> Dataset[Any]:
        return self._unaugmented(split) if split == "train" else self.batch_reader(split)

    def _unaugmented(self, split: str) -> Dataset[Any]:
        return EvalBatches(self._to_fit(split), self._fitted_size, self.fitting)

    def _to_fit(self, name: str) -> Split:
        """A library's fitting starts from the whole image, which a decoded square has lost."""
        split = self._split(name)
        if self.fitting.library:
            return replace(split, images=self._originals.get(split.images, split.images))
        return split

    def wants_workers(self, split: str) -> bool:
        return not isinstance(self._to_fit(split).images, ImageArray)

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
        if name == "test" and self._splits and name not in self._splits:
            raise no_test_split(self._splits["val"].origin)
        if name not in self._splits:
            raise RuntimeError(f"the {name} split has not been read: call setup() first")
        return self._splits[name]
