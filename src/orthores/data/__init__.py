"""Data sets, batches that resume exactly, and augmentation on the training device."""

from orthores.data.augment.settings import Augmentation
from orthores.data.datamodule import ImageDataModule
from orthores.data.factory import create_datamodule
from orthores.data.plan import BatchPlan
from orthores.data.prediction import find_images, load_for_prediction

__all__ = [
    "Augmentation",
    "BatchPlan",
    "ImageDataModule",
    "create_datamodule",
    "find_images",
    "load_for_prediction",
]
