"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, 2019), which only score."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orthores.data.images.catalog import ImageOptions
from orthores.data.images.datamodule import ImageDataModule
from orthores.data.plan import require
from orthores.errors import InputError
from orthores.formats.images.cifar import CIFAR10_CLASSES, CIFAR100_CLASSES
from orthores.formats.images.corrupted import COMMON, EXTRA, SEVERITIES, read_corrupted
from orthores.formats.images.splits import SplitReaders


@dataclass(frozen=True, kw_only=True)
class CorruptionOptions(ImageOptions):
    """
    Args:
        corruption: The one to score, such as fog. The default is the benchmark's 15.
        severity: The one to score, from 1 to 5. The default is all five.
    """

    corruption: str | None = None
    severity: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        kind, level, kinds = self.corruption, self.severity, (*COMMON, *EXTRA)
        require(kind in (None, *kinds), "corruption", f"one of {', '.join(kinds)}", kind)
        require(level in (None, *SEVERITIES), "severity", "a whole number from 1 to 5", level)


class CIFAR10CDataModule(ImageDataModule):
    """CIFAR-10's test images under common corruptions."""

    options: CorruptionOptions
    native_size, is_published, default_root = 32, True, "data"
    _folder, _classes = "CIFAR-10-C", CIFAR10_CLASSES

    def __init__(self, **options: Any) -> None:
        super().__init__()
        # A run's holdout is a part of its training images, and this set has none.
        self.options = replace(CorruptionOptions(**options), holdout=0.0)

    @property
    def _decode_size(self) -> int:
        """They are enlarged as the clean images are."""
        return self.native_size

    def find_splits(self) -> SplitReaders:
        options = self.options
        root = Path(options.root or str(self.default_root)).expanduser()
        folder = root if (root / "labels.npy").exists() else root / self._folder
        if not folder.is_dir():
            raise InputError(f"data.root: unpack the published {self._folder}.tar into {root}")
        corruptions = [options.corruption] if options.corruption else COMMON
        severities = [options.severity] if options.severity else SEVERITIES
        split = read_corrupted(folder, corruptions, severities, self._classes)
        return dict.fromkeys(("val", "test"), lambda: split)


class CIFAR100CDataModule(CIFAR10CDataModule):
    """CIFAR-100's test images under common corruptions."""

    _folder, _classes = "CIFAR-100-C", CIFAR100_CLASSES
