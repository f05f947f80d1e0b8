"""torchvision's RandAugment (Cubuk et al., 2020), with its own choices for each image of a batch.

The magnitude is fixed, so each round has only 14 operations and two signs to choose from. They are
of three families: warps, blends and curves. A round sorts the batch by choice and sends each family
through one function, so the number of device operations does not grow with the batch.

Blends and curves work in place on uint8 [B, 3, H, W]. Their arithmetic is in torchvision's order,
because results are cut to whole levels and a later operation can magnify a difference of one.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from orthores.data.batch_loader import upload
from orthores.data.images.augment.color import to_grey

_LEVELS = 31
_GEOMETRIC = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
_SIGNED = (*_GEOMETRIC, *_BLENDS)
_CURVES = ("Posterize", "Solarize", "AutoContrast", "Equalize")
_UNSIGNED = ("Identity", *_CURVES)

CHOICES = (
    *((name, sign) for name in _SIGNED for sign in (1, -1)),
    *((name, 1) for name in _UNSIGNED),
)
# Every operation is equally likely, so one without a sign is listed twice.
_DRAWS = torch.tensor(
    [CHOICES.index((name, sign)) for name in _SIGNED for sign in (1, -1)]
    + [CHOICES.index((name, 1)) for name in _UNSIGNED] * 2
)
_NAMES = (*_SIGNED, *_UNSIGNED)
_NAME_OF_CHOICE = torch.tensor([_NAMES.index(name) for name, _ in CHOICES])


def sample_operations(count: int, rounds: int, generator: torch.Generator) -> Tensor:
    """[rounds, count] of indices into CHOICES."""
    return _DRAWS[torch.randint(len(_DRAWS), (rounds, count), generator=generator)]


def rand_augment(images: Tensor, operations: Tensor, magnitude: int) -> Tensor:
    """uint8 [B, 3, H, W] after each round of operations."""
    device, images = images.device, images.contiguous()  # so that flattening gives views
    choices, places = operations.sort(dim=1, stable=True)
    # Each round takes the images from where the round before left them.
    moves = torch.cat([places[:1], places[:-1].argsort(dim=1).gather(1, places[1:])])
    moves = upload(torch.cat([moves, places[-1:].argsort(dim=1)]), device)
    chosen = upload(choices, device)
    weights = upload(_blend_weights(magnitude)[choices], device)
    sources, inside = _warps(magnitude, images.shape[2:], device)

    for turn, row in enumerate(choices):
        images = images.index_select(0, moves[turn])
        counts = _NAME_OF_CHOICE[row].bincount(minlength=len(_NAMES)).tolist()
        count = dict(zip(_NAMES, counts, strict=True))
        warped, blended, curved = (_span(counts, names) for names in (_GEOMETRIC, _BLENDS, _CURVES))

        pixels, warps = images[warped].flatten(2), chosen[turn, warped]
        moved = pixels.gather(2, sources.index_select(0, warps).expand(pixels.shape))
        torch.mul(moved, inside.index_select(0, warps), out=pixels)
        _blend(images[blended], weights[turn, blended], [count[name] for name in _BLENDS])
        curves = _curves(magnitude, device).index_select(0, chosen[turn, curved])
        _apply_curves(images[curved], curves, count["AutoContrast"], count["Equalize"])
    return images.index_select(0, moves[-1])


def _span(counts: list[int], family: tuple[str, ...]) -> slice:
    """Where a family's images lie in a batch that is sorted by choice."""
    first = _NAMES.index(family[0])
    return slice(sum(counts[:first]), sum(counts[: first + len(family)]))


@lru_cache
def _scaled(magnitude: int, weakest: float, strongest: float) -> float:
    # In float32 like torchvision's, since some values are then cut to whole numbers.
    return torch.linspace(weakest, strongest, _LEVELS)[magnitude].item()


@lru_cache
def _blend_weights(magnitude: int) -> Tensor:
    """[choices, 2]: the weight of the image, and of what it is blended with."""
    factors = [1 + sign * _scaled(magnitude, 0, 0.9) for _, sign in CHOICES]
    return torch.tensor([(factor, 1 - factor) for factor in factors])


@lru_cache
def _curves(magnitude: int, device: torch.device) -> Tensor:
    """[choices, 3, 256]: what becomes of each level, where that does not depend on the image."""
    levels = torch.arange(256, dtype=torch.uint8).expand(3, 1, 256)
    fixed = {
        "Posterize": F.posterize(levels, round(_scaled(magnitude, 8, 4))),
        "Solarize": F.solarize(levels, 255 * _scaled(magnitude, 1, 0)),
    }
    return upload(torch.stack([fixed.get(name, levels)[:, 0] for name, _ in CHOICES]), device)


@lru_cache(maxsize=8)
def _warps(magnitude: int, shape: tuple[int, int], device: torch.device) -> tuple[Tensor, Tensor]:
    """[warps, 1, pixels]: where each output pixel comes from, and whether that is in the image."""
    warps = [(name, sign) for name, sign in CHOICES if name in _GEOMETRIC]
    sources = torch.stack([_pixel_map(*warp, magnitude, shape) for warp in warps])[:, None]
    return upload(sources.clamp(min=0), device), upload((sources >= 0).byte(), device)


def _pixel_map(name: str, sign: int, magnitude: int, shape: tuple[int, int]) -> Tensor:
    """The source of each pixel, or -1 for one that comes from outside.

    Nearest-neighbour warps only move pixels, so warping an image of pixel numbers once gives a
    table that serves every later batch.
    """
    height, width = shape
    numbers = torch.arange(1, height * width + 1, dtype=torch.float32).view(1, height, width)
    axis = 0 if name.endswith("X") else 1
    shear, shift = [0.0, 0.0], [0.0, 0.0]
    if name == "Rotate":
        moved = F.rotate(numbers, sign * _scaled(magnitude, 0, 30))
    elif name.startswith("Shear"):
        shear[axis] = math.degrees(math.atan(sign * _scaled(magnitude, 0, 0.3)))
        moved = F.affine(numbers, 0.0, shift, 1.0, shear, center=[0, 0])
    else:
        shift[axis] = sign * int(_scaled(magnitude, 0, 150 / 331 * (width, height)[axis]))
        moved = F.affine(numbers, 0.0, shift, 1.0, shear)
    return moved.flatten().long() - 1


def _blend(images: Tensor, weights: Tensor, counts: list[int]) -> None:
    """Move each image towards or away from black, its grey, its mean grey or a blurred copy.

    Args:
        images: Those that change in brightness, then saturation, contrast and sharpness.
        weights: [B, 2]: the weight of each image, and of what it is blended with.
        counts: How many images there are of each of the four.
    """
    first_grey, first_sharp = counts[0], sum(counts[:3])
    own, other = weights[..., None, None, None].unbind(1)
    values = images.float()
    greyed, sharpened = slice(first_grey, first_sharp), slice(first_sharp, None)
    grey = to_grey(values[greyed]).floor_()
    flattened = grey[counts[1] :]
    flattened.copy_(flattened.mean(dim=(1, 2, 3), keepdim=True))
    values[:first_sharp].mul_(own[:first_sharp])
    values[greyed].addcmul_(grey, other[greyed])
    if counts[3] and min(images.shape[2:]) > 2:
        blurred = torch.conv2d(values[sharpened], _blur_kernel(images.device), groups=3).round_()
        inner = values[sharpened, :, 1:-1, 1:-1]
        inner.addcmul_(blurred.sub_(inner), other[sharpened])
    images.copy_(values.clamp_(0, 255))


def _apply_curves(images: Tensor, curves: Tensor, stretched: int, equalized: int) -> None:
    """Send each channel through a table of 256 levels.

    Args:
        images: Those with a fixed table, then those for autocontrast, then those to equalize.
        curves: uint8 [B, 3, 256]. The tables of the last two kinds are filled in here.
        stretched: How many images get autocontrast.
        equalized: How many images are equalized.
    """
    pixels = images.flatten(2)
    levels = pixels.long()
    if stretched + equalized:
        fitted = slice(-(stretched + equalized), None)
        _fit_curves(levels[fitted], curves[fitted], stretched)
    torch.gather(curves, 2, levels, out=pixels)


def _fit_curves(levels: Tensor, curves: Tensor, stretched: int) -> None:
    """Both kinds of table are a rising count over a step. With a step of 0 the table stays."""
    first, rest = slice(stretched), slice(stretched, None)
    lowest, highest = levels[first].amin(2, keepdim=True), levels.amax(2, keepdim=True)
    counts = torch.zeros((len(levels), 3, 257), device=levels.device)
    rising, step = counts[..., :-1], counts.new_empty(highest.shape)

    # Autocontrast counts the levels above the lowest.
    torch.sub(curves[first], lowest, out=rising[first])
    torch.sub(highest[first], lowest, out=step[first]).mul_(1 / 255)

    # Equalizing counts the darker pixels, so the histogram is written one place to the right.
    counts[rest, :, 1:].scatter_add_(2, levels[rest], _one(levels.device).expand_as(levels[rest]))
    darker = rising[rest].cumsum_(2)
    torch.div(darker.gather(2, highest[rest]), 255, rounding_mode="floor", out=step[rest])
    darker.add_(step[rest], alpha=0.5)

    torch.where(step > 0, rising.div_(step).clamp_(0, 255).byte(), curves, out=curves)


@lru_cache
def _blur_kernel(device: torch.device) -> Tensor:
    kernel = torch.tensor([[1, 1, 1], [1, 5, 1], [1, 1, 1]]) / 13
    return upload(kernel.repeat(3, 1, 1, 1), device)


@lru_cache
def _one(device: torch.device) -> Tensor:
    return torch.ones(1, device=device)
