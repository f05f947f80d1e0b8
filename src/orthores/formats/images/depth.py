"""Images of more than 8 bits a channel, and how their values become the 256 levels of a run."""

import re
import sys
from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageFile

from orthores.errors import InputError

ValueRange = tuple[float, float]

_STORED = "orthores stored values"  # a key of `Image.info`
_DEEP_COLOR = re.compile(r"(RGB[AaX]?|LA);16[BLN]")  # Pillow's raw modes
_FEW_LEVELS = 32
_ADVICE = "set data.value_range to the values that mean black and white"
_NATIVE_ORDER = "L" if sys.byteorder == "little" else "B"


def to_eight_bits(values: np.ndarray, value_range: ValueRange | None, *, name: str) -> Image.Image:
    """From [H, W] or [H, W, channels]. Values outside a given range become black or white."""
    is_float = values.dtype.kind == "f"
    if is_float and np.isnan(values).any():
        raise InputError(f"{name}: some of its values are not numbers (NaN)")
    if value_range is None:
        white = 1 if is_float else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise InputError(
                f"{name}: its values run from {values.min():g} to {values.max():g}, outside 0 to "
                f"{white}; {_ADVICE}",
                key="data.value_range",
            )
        levels = values * (255 / white)
    else:
        black, white_value = value_range
        levels = ((values.astype(np.float64) - black) * (255 / (white_value - black))).clip(0, 255)
    return keep_values(Image.fromarray(np.rint(levels).astype(np.uint8)), lambda: values)


def keep_values(image: Image.Image, values: Callable[[], np.ndarray]) -> Image.Image:
    """Note how to get the values that `image` was made from, for `describe_collapse`."""
    image.info[_STORED] = values
    return image


def is_deep(image: Image.Image) -> bool:
    return _STORED in image.info


def is_deep_color(unread: ImageFile.ImageFile) -> bool:
    """Whether this is a 16-bit colour file, of which Pillow reads only the high bytes."""
    raw_modes = [_raw_mode(tile.args) for tile in unread.tile]
    return bool(raw_modes) and all(map(_DEEP_COLOR.fullmatch, raw_modes))


def read_deep_color(open_file: Callable[[], ImageFile.ImageFile]) -> np.ndarray:
    """uint16 [H, W, 3]. Decoding with the opposite byte order gives the low bytes."""
    high, low = open_file(), open_file()
    if _raw_mode(low.tile[0].args).startswith("LA"):  # a grey PNG with transparency: four bytes
        low.tile = [tile._replace(args="RGBA") for tile in low.tile]
        return np.asarray(low).view(">u2")[..., :1].repeat(3, axis=2)
    low.tile = [tile._replace(args=_other_byte_order(tile.args)) for tile in low.tile]
    return (np.asarray(high).astype(np.uint16) << 8 | np.asarray(low))[..., :3]


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _other_byte_order(arguments: object) -> str | tuple[object, ...]:
    mode = _raw_mode(arguments)
    order = mode[-1].replace("N", _NATIVE_ORDER)
    swapped = mode[:-1] + ("B" if order == "L" else "L")
    return (swapped, *arguments[1:]) if isinstance(arguments, tuple) else swapped


def describe_collapse(sample: Sequence[Image.Image]) -> str | None:
    """What is wrong, if at least half of the deep images have lost most of their levels."""
    deep = [(image, np.unique(image.info[_STORED]())) for image in sample if is_deep(image)]
    collapsed = []
    for image, values in deep:
        levels = np.count_nonzero(np.reshape(image.histogram(), (-1, 256)).sum(axis=0))
        if levels <= _FEW_LEVELS and len(values) >= 2 * levels:
            collapsed.append(levels)
    if not collapsed or 2 * len(collapsed) < len(deep):
        return None
    low, high = min(values[0] for _, values in deep), max(values[-1] for _, values in deep)
    return (
        f"{len(collapsed)} of {len(sample)} sampled images collapse to at most {max(collapsed)} of "
        f"256 levels; their values run from {low:g} to {high:g}, so {_ADVICE}, such as "
        f"--data.value_range '[{low:g}, {high:g}]'"
    )
