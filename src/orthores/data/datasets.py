"""One DataModule for each data set."""

from pathlib import Path

from orthores.data.catalog import SplitReaders
from orthores.data.datamodule import ImageDataModule
from orthores.data.readers.digits import read_digits
from orthores.data.readers.folders import find_class_folders

__all__: list[str] = []


class DigitsDataModule(ImageDataModule):
    """scikit-learn's 8 x 8 digits, which need no download."""

    mean, std = (0.3053,) * 3, (0.3760,) * 3
    native_size, in_memory = 8, True
    official_counts = (10, 1438, 359)

    def find_splits(self) -> SplitReaders:
        train, val = read_digits()
        return {"train": lambda: train, "val": lambda: val}


class CIFAR10DataModule(ImageDataModule):
    """CIFAR-10 (Krizhevsky, 2009)."""

    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    native_size, in_memory = 32, True
    official_counts = (10, 50_000, 10_000)

    def find_splits(self) -> SplitReaders:
        return find_class_folders(Path(self.options.root or "data").expanduser().resolve())
