"""Data sets, batches that resume exactly, and augmentation on the training device."""

from orthores.data.base import DataModule
from orthores.data.factory import check_data, create_datamodule
from orthores.data.images.augment.pipeline import Augmentation, load_for_prediction
from orthores.data.images.datamodule import ImageDataModule
from orthores.data.images.datasets import (
    CIFAR10DataModule,
    CIFAR100DataModule,
    DigitsDataModule,
    ImageNetDataModule,
    TinyImageNetDataModule,
)
from orthores.data.images.folder import FolderDataModule
from orthores.data.plan import BatchPlan
from orthores.data.summary import DataCheck
from orthores.data.text.datasets import PythonDocsDataModule, ShakespeareDataModule, TextDataModule
from orthores.data.text.token_files import TokenDataModule
from orthores.formats.files import find_images
from orthores.formats.images.splits import ImageArray, ImageFiles, Split

__all__ = [
    "Augmentation",
    "BatchPlan",
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "DataCheck",
    "DataModule",
    "DigitsDataModule",
    "FolderDataModule",
    "ImageArray",
    "ImageDataModule",
    "ImageFiles",
    "ImageNetDataModule",
    "PythonDocsDataModule",
    "ShakespeareDataModule",
    "Split",
    "TextDataModule",
    "TinyImageNetDataModule",
    "TokenDataModule",
    "check_data",
    "create_datamodule",
    "find_images",
    "load_for_prediction",
]
