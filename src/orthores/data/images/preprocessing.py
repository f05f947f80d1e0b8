"""The steps that every image takes, in training, evaluation and prediction alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from orthores.data.plan import require, require_numbers
from orthores.errors import InputError
from orthores.formats.images.decoding import Decoding, Fitting, read_image
from orthores.formats.images.depth import ValueRange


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


def upload(values: Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. The caller may drop or change the original at once.

    A copy from pageable memory can make the host wait for CUDA, so it goes through pinned memory,
    which PyTorch keeps until the copy is done. Other devices give no such promise (MPS may read
    memory that has been freed), so there the copy blocks.
    """
    if device.type != "cuda":
        return values.to(device)
    if torch.cuda.is_available():  # fake CUDA tensors exist without a driver, which pinning needs
        values = values.contiguous().pin_memory()
    return values.to(device, non_blocking=True)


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
