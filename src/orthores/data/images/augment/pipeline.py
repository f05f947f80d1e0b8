"""The steps that a batch of images takes: augmentation in training, then its size and scale."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from orthores.data.batch_loader import upload
from orthores.data.images.augment import color, crops, mixing
from orthores.data.plan import is_number, require, require_count, require_numbers
from orthores.errors import InputError
from orthores.formats.images.decoding import Decoding, Fitting, read_image
from orthores.formats.images.depth import ValueRange


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """Training augmentation, applied in this order. The default is none at all.

    Args:
        crop: `pad` reflects the border and crops at a random place; `resized` crops a random
            area and aspect ratio and resizes it (bilinear).
        crop_padding: Pixels added on each side by the `pad` crop.
        crop_scale: Least and greatest share of the area that the `resized` crop keeps.
        crop_ratio: Least and greatest width over height of the `resized` crop.
        flip: Mirror half of the images left to right.
        randaugment_ops: RandAugment operations for each image; 0 turns it off.
        randaugment_magnitude: Strength of each RandAugment operation, from 0 to 30.
        color_jitter: Greatest change of brightness, contrast, saturation and hue (at most 0.5).
        erase_probability: Chance that a random rectangle of an image is replaced by noise.
        mixup: Alpha of MixUp's Beta distribution; 0 turns it off.
        cutmix: Alpha of CutMix's Beta distribution; 0 turns it off. With MixUp on too, each
            batch gets one of the two at even odds.
    """

    crop: Literal["none", "pad", "resized"] = "none"
    crop_padding: int = 4
    crop_scale: tuple[float, float] = (0.08, 1.0)
    crop_ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False
    randaugment_ops: int = 0
    randaugment_magnitude: int = 9
    color_jitter: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)
    erase_probability: float = 0.0
    mixup: float = 0.0
    cutmix: float = 0.0

    def __post_init__(self) -> None:
        for key, length in (("crop_scale", 2), ("crop_ratio", 2), ("color_jitter", 4)):
            require_numbers(f"augment.{key}", getattr(self, key), length)
            object.__setattr__(self, key, tuple(getattr(self, key)))  # YAML gives lists
        require_count("augment.crop_padding", self.crop_padding, 0)
        require_count("augment.randaugment_ops", self.randaugment_ops, 0, 100)
        require_count("augment.randaugment_magnitude", self.randaugment_magnitude, 0, 30)
        scale, ratio, jitter = self.crop_scale, self.crop_ratio, self.color_jitter
        chance = self.erase_probability
        for key, holds, expected in (
            ("crop", self.crop in ("none", "pad", "resized"), "none, pad or resized"),
            ("crop_scale", 0 < scale[0] <= scale[1] <= 1, "0 < least <= greatest <= 1"),
            ("crop_ratio", 0 < ratio[0] <= ratio[1], "0 < least <= greatest"),
            ("flip", isinstance(self.flip, bool), "true or false"),
            ("color_jitter", min(jitter) >= 0 and jitter[3] <= 0.5, "none below 0, hue up to 0.5"),
            ("erase_probability", is_number(chance) and 0 <= chance <= 1, "a number from 0 to 1"),
            ("mixup", is_number(self.mixup) and self.mixup >= 0, "a number of at least 0"),
            ("cutmix", is_number(self.cutmix) and self.cutmix >= 0, "a number of at least 0"),
        ):
            require(holds, f"augment.{key}", expected, getattr(self, key))


def augment_batch(
    images: Tensor,
    labels: Tensor,
    settings: Augmentation,
    *,
    size: int,
    mean: Sequence[float],
    std: Sequence[float],
    num_classes: int,
    generator: torch.Generator,
    cropped: bool = False,
) -> tuple[Tensor, Tensor]:
    """uint8 [B, 3, H, W] and labels to the model's input and its targets."""
    count = len(images)
    if settings.crop == "resized" and not cropped:
        boxes = crops.sample_crop_boxes(
            count,
            (images.shape[2], images.shape[3]),
            scale=settings.crop_scale,
            ratio=settings.crop_ratio,
            generator=generator,
        )
        images = crops.resized_crop(images, boxes, size)
    images = resize(images, size)
    padding = settings.crop_padding if settings.crop == "pad" else 0
    if padding or settings.flip:
        shifts = crops.sample_shifts(count, padding, generator)
        flips = crops.sample_flips(count, generator) & settings.flip
        images = crops.shift_and_flip(images, shifts, flips)
    if settings.randaugment_ops:
        from orthores.data.images.augment import randaugment  # which builds its tables on import

        operations = randaugment.sample_operations(count, settings.randaugment_ops, generator)
        images = randaugment.rand_augment(images, operations, settings.randaugment_magnitude)
    if any(settings.color_jitter):
        factors, order = color.sample_jitter(count, settings.color_jitter, generator)
        images = color.color_jitter(images, factors, order)
    if chance := settings.erase_probability:
        boxes = crops.sample_erased_boxes(count, (size, size), chance, generator)
        images = crops.erase(images.float(), boxes, generator)
    images = normalize(images, mean, std)
    if not (settings.mixup or settings.cutmix):
        return images, labels
    mix = mixing.sample_mix(
        (size, size), mixup=settings.mixup, cutmix=settings.cutmix, generator=generator
    )
    return mixing.apply_mix(images, labels, mix, num_classes)


def resize(images: Tensor, size: int) -> Tensor:
    """uint8 squares at another size, for sets that are kept at their native one."""
    if images.shape[-1] == size:
        return images
    resized = F.interpolate(images.float(), (size, size), mode="bicubic", antialias=True)
    return resized.round_().clamp_(0, 255).byte()


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """float32 from values on the scale 0 to 255. Works in place on float32 images."""
    scaled = 255 * torch.tensor([mean, std], dtype=torch.float32).view(2, 3, 1, 1)
    centre, spread = upload(scaled, images.device)
    return images.float().sub_(centre).div_(spread)


def checked_range(values: Sequence[float]) -> ValueRange:
    require_numbers("value_range", values, 2)
    require(values[0] < values[1], "value_range", "the value of black, then a higher one", values)
    return float(values[0]), float(values[1])


def stored_decoding(preprocessing: Mapping[str, Any]) -> Decoding:
    """How the images of a checkpoint's or an export's model were decoded."""
    values = preprocessing.get("value_range")
    profiles = bool(preprocessing.get("color_profiles"))
    return Decoding(None if values is None else checked_range(values), profiles)


def load_for_prediction(paths: Sequence[str | Path], preprocessing: Mapping[str, Any]) -> Tensor:
    """float32 [N, 3, S, S] from image files and an `ImageDataModule.preprocessing`."""
    if missing := sorted({"image_size", "mean", "std"} - preprocessing.keys()):
        raise InputError(f"preprocessing.{missing[0]}: missing; it needs image_size, mean and std")
    size = preprocessing["image_size"]
    decode_size = preprocessing.get("decode_size", size)
    decoding, fitting = stored_decoding(preprocessing), Fitting.stored_in(preprocessing)
    pixels = np.empty((len(paths), 3, decode_size, decode_size), dtype=np.uint8)
    for index, path in enumerate(paths):
        pixels[index] = fitting.square(read_image(path, decoding), decode_size)
    images = resize(torch.from_numpy(pixels), size)
    return normalize(images, preprocessing["mean"], preprocessing["std"])
