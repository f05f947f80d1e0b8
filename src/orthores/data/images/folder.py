"""The user's own images, on the disk or on the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from orthores.data.images.catalog import Catalog, FolderOptions, HubImageOptions, LabelOptions
from orthores.data.images.datamodule import ImageDataModule
from orthores.errors import InputError
from orthores.formats.hub import HubSet
from orthores.formats.images.labels import Columns, refuse_two_spellings
from orthores.formats.images.own_set import OwnSet
from orthores.formats.images.parquet import find_on_hub
from orthores.formats.images.splits import Split, SplitReaders

_PHOTO_SIZE = 224
_MAX_CACHED_SIZE = 128
_MAX_CACHED_BYTES = 2 << 30
_SIZE_SAMPLES = 16


class _OwnImages(ImageDataModule):
    """Their size, and whether they are decoded only once, follow from the images themselves."""

    options: LabelOptions

    @property
    def _columns(self) -> Columns:
        return Columns(self.options.image_column, self.options.label_column)

    def _inspect(self, shipped: Catalog) -> None:
        first = next(iter(shipped.splits.values()))
        if len(shipped.classes) < 2:
            raise InputError(
                f"{first.origin}: has only the class {shipped.classes[0]!r}; put the images in one "
                "folder for each class",
                key="data.root",
            )
        if not (self.options.exact_labels or self._given_classes):
            refuse_two_spellings(first)
        sizes = {name: _common_side(split) for name, split in shipped.splits.items()}
        # Evaluation may come without training images, and must arrive at the same size.
        side = next(sizes[name] for name in ("val", "test", "train") if name in sizes)
        size = self.options.image_size or min(side or _PHOTO_SIZE, _PHOTO_SIZE)
        count = sum(map(len, shipped.splits.values()))
        small = size <= _MAX_CACHED_SIZE and count * 3 * size**2 <= _MAX_CACHED_BYTES
        # A resized crop draws on pixels that a copy at the final size would have lost.
        lossless = self.options.augment.crop != "resized" or set(sizes.values()) == {size}
        self.native_size, self.in_memory = size, small and lossless


class FolderDataModule(_OwnImages):
    """Your own images: class folders, files with a table of labels, parquet, or .npz arrays."""

    options: FolderOptions

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.options = FolderOptions(**options)

    def find_splits(self) -> SplitReaders:
        options = self.options
        if options.root is None:
            raise InputError("data.root: needed for `folder`; give the folder of your images")
        root = Path(options.root).expanduser().resolve()
        if not root.exists():
            raise InputError(f"data.root: {root} does not exist")
        own = OwnSet(root, self._columns, options.encoding, self.cache_dir, self.notes)
        return own.find(options.table, options.splits)


class HubImageDataModule(_OwnImages):
    """Labelled images on the Hugging Face Hub."""

    options: HubImageOptions
    takes_root = False

    def __init__(self, *, hub_name: str, **options: Any) -> None:
        super().__init__()
        self.options = HubImageOptions(**options)
        self._source = HubSet(hub_name, self.options.config)

    def find_splits(self) -> SplitReaders:
        return find_on_hub(self._source, self.options.splits, self._columns, self.notes)


def _common_side(split: Split) -> int | None:
    """The side of the images, if a sample from all over the split are equal squares."""
    sides: set[int] = set()
    for image in split.sample(_SIZE_SAMPLES):
        sides.update(image.size)
        if len(sides) > 1:
            return None
    return next(iter(sides), None)
