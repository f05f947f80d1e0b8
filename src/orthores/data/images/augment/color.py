"""Colour jitter with factors, and an order of the four changes, for each image."""

import torch
from torch import Tensor

from orthores.data.batch_loader import upload
from orthores.data.images.augment.parameters import uniform

_BRIGHTNESS, _CONTRAST, _SATURATION, _HUE = range(4)


def sample_jitter(
    count: int, strengths: tuple[float, float, float, float], generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The factors [4, count], and the order [changes, count] of the changes that are on."""
    ranges = [(max(0, 1 - strength), 1 + strength) for strength in strengths[:_HUE]]
    ranges.append((-strengths[_HUE], strengths[_HUE]))
    factors = torch.stack([uniform((count,), low, high, generator) for low, high in ranges])
    changes = torch.tensor([change for change, strength in enumerate(strengths) if strength])
    return factors, changes[torch.rand(len(changes), count, generator=generator).argsort(dim=0)]


def color_jitter(images: Tensor, factors: Tensor, order: Tensor) -> Tensor:
    """float32 [B, 3, H, W] on the scale 0 to 255, with no rounding between the changes.

    Turning the hue takes the most device operations, so it is done once for the whole batch,
    between the changes that an image has before it and those that it has after it.
    """
    rounds, device = len(order), images.device
    is_hue = order == _HUE
    hue_round = torch.where(is_hue.any(dim=0), is_hue.byte().argmax(dim=0), rounds)
    hue_round, by_hue_round = hue_round.sort(stable=True)
    order, factors = order[:, by_hue_round], factors[:, by_hue_round]
    own = factors.gather(0, order)
    weights = [own, (1 - own) * (order == _SATURATION), (1 - own) * (order == _CONTRAST)]
    blends = upload(torch.stack(weights, dim=2), device)
    there, back = upload(torch.stack([by_hue_round, by_hue_round.argsort()]), device)

    images = images.index_select(0, there).float()
    for turn in range(rounds):
        waiting = slice(int((hue_round <= turn).sum()), None)
        _blend(images[waiting], blends[turn, waiting])
    if is_hue.any():
        images = _turn_hue(images, factors[_HUE])
    for turn in range(rounds):
        turned = slice(int((hue_round < turn).sum()))
        _blend(images[turned], blends[turn, turned])
    return images.index_select(0, back)


def to_grey(images: Tensor) -> Tensor:
    """[B, 1, H, W] of luma, from float32 images."""
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend(images: Tensor, weights: Tensor) -> None:
    """In place, the sum of each image, its grey and its mean grey, with `weights` [B, 3]."""
    if not len(images):
        return
    own, of_grey, of_mean = weights[..., None, None, None].unbind(1)
    grey = to_grey(images)
    added = torch.addcmul(grey.mean(dim=(2, 3), keepdim=True).mul_(of_mean), grey, of_grey)
    images.mul_(own).add_(added).clamp_(0, 255)


def _turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate the HSV hue. Value and chroma stay, so there is no need to go through HSV itself."""
    red, green, blue = images.split(1, dim=1)
    value = images.amax(dim=1, keepdim=True)
    chroma = value - images.amin(dim=1, keepdim=True)
    from_green, from_blue = (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4)
    sixths = torch.where(
        value == red, green - blue, torch.where(value == green, from_green, from_blue)
    ).div_(chroma.clamp(min=1e-6))
    # A channel is full within one sixth of a turn of its own hue, and least beyond two sixths.
    own_hues = torch.arange(0, 6, 2).view(3, 1, 1)
    offset = sixths + upload(6 * turns.view(-1, 1, 1, 1) - own_hues, images.device)
    distance = offset.sub_(offset.div(6).round_(), alpha=6).abs_()
    return distance.sub_(1).clamp_(0, 1).mul_(chroma.neg_()).add_(value)
