"""Data sets, batches that resume exactly, and augmentation on the training device."""

from orthores.data.augment.settings import Augmentation
from orthores.data.check import DataCheck, check_data
from orthores.data.datamodule import ImageDataModule
from orthores.data.datasets import (
    CIFAR10DataModule,
    CIFAR100DataModule,
    DigitsDataModule,
    ImageNetDataModule,
    TinyImageNetDataModule,
)
from orthores.data.factory import create_datamodule
from orthores.data.folder import FolderDataModule
from orthores.data.plan import BatchPlan
from orthores.data.prediction import find_images, load_for_prediction
from orthores.data.sources import ImageArray, ImageFiles
from orthores.data.splits import Split

__all__ = [
    "Augmentation",
    "BatchPlan",
    "CIFAR10DataModule",
    "CIFAR100DataModule",
    "DataCheck",
    "DigitsDataModule",
    "FolderDataModule",
    "ImageArray",
    "ImageDataModule",
    "ImageFiles",
    "ImageNetDataModule",
    "Split",
    "TinyImageNetDataModule",
    "check_data",
    "create_datamodule",
    "find_images",
    "load_for_prediction",
]
