"""Random crops, flips and erasing (Zhong et al., 2020) of [B, 3, H, W]."""

import numpy as np
import torch
from torch import Tensor

from orthores.data.batch_loader import upload
from orthores.data.images.augment.parameters import (
    place_first_fit,
    sample_seed,
    sample_shapes,
    sample_sides,
)

_ERASED_SCALE, _ERASED_RATIO = (0.02, 0.33), (0.3, 3.3)  # as in torchvision


def sample_shifts(count: int, padding: int, generator: torch.Generator) -> Tensor:
    """[count, 2]: how far down and right of the image's corner each crop starts."""
    return torch.randint(-padding, padding + 1, (count, 2), generator=generator)


def sample_flips(count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(count, generator=generator) < 0.5


def shift_and_flip(images: Tensor, shifts: Tensor, flips: Tensor) -> Tensor:
    """Reflect-pad, crop and mirror, by picking rows and columns: nothing is really padded."""
    count, channels, height, width = images.shape
    rows = _reflect(torch.arange(height) + shifts[:, :1], height)
    columns = _reflect(torch.arange(width) + shifts[:, 1:], width)
    columns = torch.where(flips[:, None], columns.flip(1), columns)
    first_rows = torch.arange(count * channels).view(count, channels, 1) * height
    picked = upload((first_rows + rows[:, None]).flatten(), images.device)
    images = images.reshape(-1, width).index_select(0, picked).view(images.shape)
    return images.gather(3, upload(columns, images.device)[:, None, None].expand(images.shape))


def _reflect(positions: Tensor, size: int) -> Tensor:
    return (size - 1) - ((size - 1) - positions.abs()).abs()


def sample_crop_boxes(
    count: int,
    shape: tuple[int, int],
    *,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    generator: torch.Generator,
) -> Tensor:
    """[count, 4] of (top, left, height, width), distributed as RandomResizedCrop's."""
    height, width = shape
    widths, heights = sample_sides(count, height * width, scale, ratio, generator)
    fits = (widths > 0) & (widths <= width) & (heights > 0) & (heights <= height)
    boxes = place_first_fit(heights, widths, fits, shape, generator)
    central = torch.tensor(_central_box(shape, ratio))
    return torch.where(fits.any(dim=1, keepdim=True), boxes, central)


def _central_box(shape: tuple[int, int], ratio: tuple[float, float]) -> tuple[int, int, int, int]:
    """For when no attempt fits: the largest central box of an allowed ratio."""
    height, width = shape
    tall = max(1, min(height, round(width / ratio[0])))
    wide = max(1, min(width, round(height * ratio[1])))
    return (height - tall) // 2, (width - wide) // 2, tall, wide


class CropDraws:
    """`sample_crop_boxes` for one image whose size is not yet known, at a fraction of its cost."""

    def __init__(
        self, scale: tuple[float, float], ratio: tuple[float, float], generator: torch.Generator
    ) -> None:
        self._ratio = ratio
        self._shares, self._ratios = (
            t.numpy()[0] for t in sample_shapes(1, scale, ratio, generator)
        )
        self._place = torch.rand(2, generator=generator, dtype=torch.float64).tolist()

    def box(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Left, top, right and bottom, in an image of this width and height."""
        width, height = size
        areas = self._shares * np.float32(width * height)
        sides = np.sqrt([areas * self._ratios, areas / self._ratios]).T.tolist()
        for wide, tall in ((round(across), round(down)) for across, down in sides):
            if 0 < wide <= width and 0 < tall <= height:
                top = int(self._place[0] * (height - tall + 1))
                left = int(self._place[1] * (width - wide + 1))
                break
        else:
            top, left, tall, wide = _central_box((height, width), self._ratio)
        return left, top, left + wide, top + tall


def resized_crop(images: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Each image's own box at `size`, bilinear with antialiasing, as two matrix products."""
    top, left, height, width = boxes.float().unbind(1)
    down = _resampling_weights(top, height, images.shape[2], size, images.device)
    across = _resampling_weights(left, width, images.shape[3], size, images.device)
    narrowed = images.flatten(1, 2).float() @ across.mT
    resized = down[:, None] @ narrowed.unflatten(1, images.shape[1:3])
    return resized.round_().clamp_(0, 255).byte()


def _resampling_weights(
    start: Tensor, length: Tensor, source: int, target: int, device: torch.device
) -> Tensor:
    """[B, target, source]: a triangle filter that sees only the pixels inside the crop."""
    start, length = start[:, None], length[:, None]
    step = length / target
    centres = (torch.arange(target) + 0.5) * step
    pixels = torch.arange(source) + 0.5 - start
    pixels.masked_fill_((pixels < 0) | (pixels > length), torch.inf)
    packed = upload(torch.cat([pixels, centres, -step.clamp(min=1)], dim=1), device)
    pixels, centres, reach = packed[:, None].split([source, target, 1], dim=2)
    weights = (pixels - centres.mT).abs_().div_(reach).add_(1).clamp_(min=0)
    return weights.div_(weights.sum(dim=2, keepdim=True))


def sample_erased_boxes(
    count: int, shape: tuple[int, int], probability: float, generator: torch.Generator
) -> Tensor:
    """[count, 4] of (top, left, height, width); all zero for an image that is left alone."""
    heights, widths = sample_sides(
        count, shape[0] * shape[1], _ERASED_SCALE, _ERASED_RATIO, generator
    )
    fits = (heights < shape[0]) & (widths < shape[1])
    chosen = (torch.rand(count, generator=generator) < probability) & fits.any(dim=1)
    return place_first_fit(heights, widths, fits, shape, generator) * chosen[:, None]


def erase(images: Tensor, boxes: Tensor, generator: torch.Generator) -> Tensor:
    """Fill the boxes of float32 [B, 3, H, W] in place with noise, N(0, 1) where white is 1."""
    chosen = boxes[:, 2].nonzero().flatten()
    top, left, height, width = boxes[chosen].view(-1, 4, 1, 1, 1).unbind(1)
    rows, columns = torch.arange(images.shape[2])[:, None], torch.arange(images.shape[3])
    in_rows = upload((rows >= top) & (rows < top + height), images.device)
    in_columns = upload((columns >= left) & (columns < left + width), images.device)
    chosen = upload(chosen, images.device)
    group = images[chosen]
    # Noise is as large as the images, so it is drawn where they are.
    on_device = torch.Generator(images.device).manual_seed(sample_seed(generator))
    noise = torch.empty_like(group).normal_(0, 255, generator=on_device)
    images[chosen] = torch.where(in_rows & in_columns, noise, group)
    return images
