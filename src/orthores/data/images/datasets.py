"""One DataModule for each named data set."""

import os
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import numpy as np

from orthores.data.images.catalog import Catalog
from orthores.data.images.datamodule import ImageDataModule
from orthores.errors import InputError
from orthores.formats.download import Download, NotDownloaded
from orthores.formats.images import imagenet
from orthores.formats.images.cifar import CIFAR10_FORMAT, CIFAR100_FORMAT, CifarFormat
from orthores.formats.images.folders import find_class_folders
from orthores.formats.images.locate import Layouts
from orthores.formats.images.parquet import find_parquet
from orthores.formats.images.splits import ImageArray, Split, SplitReaders, hold_out


class DigitsDataModule(ImageDataModule):
    """scikit-learn's 8 x 8 digits (Alpaydin and Kaynak, 1998), which need no download."""

    mean, std = (0.3053,) * 3, (0.3760,) * 3
    native_size, in_memory = 8, True
    official_counts, takes_root = (10, 1438, 359), False

    def find_splits(self) -> SplitReaders:
        values, labels = _load_digits()
        grey = np.rint(values * (255 / 16)).astype(np.uint8).reshape(-1, 1, 8, 8)
        images = ImageArray(grey.repeat(3, axis=1))
        digits = Split.of(images, labels, list("0123456789"), origin="scikit-learn's digits")
        train, val = hold_out(digits, 0.2, seed=0, purpose="digits")  # fixed, so scores compare
        return {"train": lambda: train, "val": lambda: val}


def _load_digits() -> tuple[np.ndarray, np.ndarray]:
    # Importing scikit-learn takes a second or more; its table is read in milliseconds.
    spec = find_spec("sklearn")
    if spec and spec.origin:
        path = Path(spec.origin).parent / "datasets" / "data" / "digits.csv.gz"
        if path.is_file():
            table = np.loadtxt(path, delimiter=",")
            return table[:, :-1], table[:, -1]
    from sklearn.datasets import load_digits

    return load_digits(return_X_y=True)


class _PublishedDataModule(ImageDataModule):
    """A set that comes in several layouts, and perhaps from a download."""

    is_published = True
    default_root: ClassVar[str | None] = "data"
    _title: str
    _download: Download | None = None
    _readers: SplitReaders | None = None
    official_counts: tuple[int, int, int]

    def _layouts(self) -> Layouts:
        raise NotImplementedError

    def prepare_data(self) -> None:
        self.find_splits()

    def find_splits(self) -> SplitReaders:
        self._readers = self._readers or self._find_or_download()
        return self._readers

    def _find_or_download(self) -> SplitReaders:
        given = self.options.root
        if given is None and self._download is None:
            raise InputError(f"data.root: needed for {self._title}, which cannot be downloaded")
        root = Path(os.path.abspath(Path(given or str(self.default_root)).expanduser()))  # noqa: PTH100 (keeps links)
        find = partial(self._layouts().find, root, chosen=given is not None, cache=self.cache_dir)
        readers = find()
        if not readers and self._download and self.options.download:
            self._download.fetch_into(root)
            readers = find()
        if not readers:
            problem = (
                f"holds no {self._title} in a known layout" if root.exists() else "does not exist"
            )
            advice = (
                "expected train and val class folders, the ILSVRC2012 archives, "
                "Kaggle's ILSVRC folder or WebDataset shards"
            )
            if self._download:
                advice = f"set data.download to true, or {self._download.advice(root)}"
            error = NotDownloaded if self._download else InputError
            raise error(f"data.root: {root} {problem}; {advice}")
        return readers

    def _inspect(self, shipped: Catalog) -> None:
        if self._given_classes is None and len(shipped.classes) > self.official_counts[0]:
            raise InputError(
                f"{shipped.splits['train'].origin}: has {len(shipped.classes)} classes, but "
                f"{self._title} has {self.official_counts[0]}; check data.name and data.root",
                key="data.root",
            )
        if set(shipped.splits) == {"train"}:
            raise InputError(
                f"{shipped.splits['train'].origin}: {self._title}'s official validation split is "
                "not beside it; add it, or set data.name to folder for a seeded one",
                key="data.root",
            )


def _cifar_layouts(name: str, cifar: CifarFormat, stem: str, cache: Path) -> Layouts:
    return Layouts(
        name=name,
        own_formats=[cifar.find],
        shared_formats=[
            partial(find_parquet, classes=cifar.classes),
            partial(find_class_folders, cache=cache),
        ],
        is_class=cifar.classes.__contains__,
        archives=[f"{stem}-python.tar.gz", f"{stem}-binary.tar.gz"],
    )


class CIFAR10DataModule(_PublishedDataModule):
    """CIFAR-10 (Krizhevsky, 2009)."""

    mean, std = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
    native_size, in_memory = 32, True
    official_counts = (10, 50_000, 10_000)
    _title = "CIFAR-10"
    _download = Download(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        md5="c58f30108f718f92721af3b95e74349a",
    )

    def _layouts(self) -> Layouts:
        return _cifar_layouts("cifar10", CIFAR10_FORMAT, "cifar-10", self.cache_dir)


class CIFAR100DataModule(_PublishedDataModule):
    """CIFAR-100 (Krizhevsky, 2009), with its 100 fine labels."""

    mean, std = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
    native_size, in_memory = 32, True
    official_counts = (100, 50_000, 10_000)
    _title = "CIFAR-100"
    _download = Download(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz",
        md5="eb9058c3a382ffc7106e4002c42a8d85",
    )

    def _layouts(self) -> Layouts:
        return _cifar_layouts("cifar100", CIFAR100_FORMAT, "cifar-100", self.cache_dir)

    def _inspect(self, shipped: Catalog) -> None:
        super()._inspect(shipped)
        if shipped.classes == CIFAR10_FORMAT.classes:
            raise InputError(f"data.root: {self.options.root} holds CIFAR-10, not CIFAR-100")


class TinyImageNetDataModule(_PublishedDataModule):
    """TinyImageNet (Le and Yang, 2015), with classes in the order of their wnids."""

    native_size, in_memory = 64, True
    official_counts = (200, 100_000, 10_000)
    _title = "TinyImageNet"
    _download = Download(
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip", md5="90528d7ca1a48142e341f4ef8d21d0de"
    )

    def _layouts(self) -> Layouts:
        return Layouts(
            name="tinyimagenet",
            shared_formats=[
                find_parquet,
                partial(imagenet.find_tiny_imagenet, cache=self.cache_dir),
            ],
            is_class=imagenet.WNID.fullmatch,
            archives=["tiny-imagenet-200.zip"],
        )


class ImageNetDataModule(_PublishedDataModule):
    """ImageNet-1k (Russakovsky et al., 2015), decoded by workers as it is needed."""

    official_counts = (1000, 1_281_167, 50_000)
    default_root = None
    _title = "ImageNet-1k"

    def _layouts(self) -> Layouts:
        return Layouts(
            name="imagenet",
            own_formats=[
                partial(imagenet.find_ilsvrc_archives, cache=self.cache_dir),
                partial(imagenet.find_shards, cache=self.cache_dir),
            ],
            shared_formats=[partial(imagenet.find_imagenet_folders, cache=self.cache_dir)],
            is_class=imagenet.WNID.fullmatch,
        )
