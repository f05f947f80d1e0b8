"""The user's own images."""

from pathlib import Path
from typing import Any

from orthores.data.images.catalog import Catalog
from orthores.data.images.datamodule import ImageDataModule
from orthores.data.images.options import FolderOptions
from orthores.errors import InputError
from orthores.formats.images.labels import Columns
from orthores.formats.images.own_set import find_own_set
from orthores.formats.images.splits import Split, SplitReaders

_PHOTO_SIZE = 224
_MAX_CACHED_SIZE = 128
_MAX_CACHED_BYTES = 2 << 30
_SIZE_SAMPLES = 16


class FolderDataModule(ImageDataModule):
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
        columns = Columns(options.image_column, options.label_column)
        return find_own_set(root, options.table, columns, self.cache_dir, self._check_classes)

    def _check_classes(self, found: list[str]) -> None:
        if len(self._given_classes or found) < 2:
            raise InputError(
                f"data.root: {self.options.root} has only the class {found[0]!r}; "
                "put the images in one folder for each class"
            )

    def _inspect(self, shipped: Catalog) -> None:
        self._check_classes(shipped.classes)
        sizes = {name: _common_side(split) for name, split in shipped.splits.items()}
        # Evaluation may come without training images, and must arrive at the same size.
        side = next(sizes[name] for name in ("val", "test", "train") if name in sizes)
        size = self.options.image_size or min(side or _PHOTO_SIZE, _PHOTO_SIZE)
        count = sum(map(len, shipped.splits.values()))
        small = size <= _MAX_CACHED_SIZE and count * 3 * size**2 <= _MAX_CACHED_BYTES
        # A resized crop draws on pixels that a copy at the final size would have lost.
        lossless = self.options.augment.crop != "resized" or set(sizes.values()) == {size}
        self.native_size, self.in_memory = size, small and lossless


def _common_side(split: Split) -> int | None:
    """The side of the images, if a sample from all over the split are equal squares."""
    sides: set[int] = set()
    for image in split.sample(_SIZE_SAMPLES):
        sides.update(image.size)
        if len(sides) > 1:
            return None
    return next(iter(sides), None)
