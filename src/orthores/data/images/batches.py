"""Reading one batch of uint8 images, in the main process or in a worker."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from orthores.data.images.augment.crops import CropDraws
from orthores.data.images.augment.pipeline import Augmentation
from orthores.data.plan import FILLER, TrainRequest
from orthores.formats.images.decoding import Fitting, to_pixels
from orthores.formats.images.splits import ImageArray, Split
from orthores.seeds import seeded_generator


class TrainBatch(NamedTuple):
    images: Tensor
    labels: Tensor
    seed: int  # of the augmentation still to come
    cropped: bool  # whether the resized crop has been taken already


class EvalBatch(NamedTuple):
    images: Tensor
    labels: Tensor


def read_squares(split: Split, indices: np.ndarray, size: int, fitting: Fitting) -> Tensor:
    """Unaugmented uint8 images: as they are if decoded already, else fitted to `size`."""
    rows = split.rows[indices]
    if isinstance(split.images, ImageArray) and not fitting.library:
        return torch.from_numpy(split.images.pixels[rows])
    return _stack([fitting.square(split.images.open(row), size) for row in rows])


def _stack(images: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).contiguous()


@dataclass(frozen=True)
class TrainBatches(Dataset[TrainBatch]):
    split: Split
    size: int
    augment: Augmentation
    seed: int
    fast_decode: bool = False
    fitting: Fitting = Fitting()

    def __getitem__(self, request: TrainRequest) -> TrainBatch:
        # Large images differ in size, so they can be stacked only after their crop.
        crop_here = self.augment.crop == "resized" and not isinstance(self.split.images, ImageArray)
        if crop_here:
            images = self._crops(request)
        else:
            images = read_squares(self.split, request.indices, self.size, self.fitting)
        labels = torch.from_numpy(self.split.labels[request.indices])
        return TrainBatch(images, labels, request.batch_seed, crop_here)

    def _crops(self, request: TrainRequest) -> Tensor:
        rows, size, source = self.split.rows[request.indices], self.size, self.split.images
        generators = (
            seeded_generator(self.seed, "crop", request.epoch, request.position + index)
            for index in range(len(rows))
        )
        draws = [CropDraws(self.augment.crop_scale, self.augment.crop_ratio, g) for g in generators]
        pixels = np.empty((len(rows), 3, size, size), dtype=np.uint8)
        for row, draw, place in zip(rows, draws, pixels, strict=True):
            if self.fast_decode:
                _resize_into(place, source.open_part(row, draw.box, size))
            else:
                image = source.open(row)
                part = image.crop(draw.box(image.size))
                place[:] = to_pixels(part.resize((size, size), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels)


def _resize_into(place: np.ndarray, image: Image.Image) -> None:
    """Pillow's bilinear filter to within a level, by PyTorch's vectorised kernel.

    That kernel and Pillow both keep four bytes a pixel, so neither has to repack them.
    """
    padded = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.uint8)
    padded = padded.view(1, image.height, image.width, 4).permute(0, 3, 1, 2)
    resized = F.interpolate(padded, place.shape[1:], mode="bilinear", antialias=True)
    place[:] = resized.numpy()[0, :3]


@dataclass(frozen=True)
class EvalBatches(Dataset[EvalBatch]):
    split: Split
    size: int
    fitting: Fitting = Fitting()

    def __getitem__(self, indices: np.ndarray) -> EvalBatch:
        labels = np.where(indices == FILLER, FILLER, self.split.labels[indices])
        images = read_squares(self.split, indices, self.size, self.fitting)
        return EvalBatch(images, torch.from_numpy(labels))
