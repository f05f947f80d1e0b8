"""From the bytes of any ordinary image file to upright 8-bit RGB, and on to a square."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from orthores.errors import InputError, require_choice
from orthores.formats.files import known_formats, read_file
from orthores.formats.images import depth

Box = tuple[int, int, int, int]
"""Left, top, right and bottom, as Pillow has them."""
ChooseBox = Callable[[tuple[int, int]], Box]
"""Picks a part of an image, given its width and height."""

MAX_PIXELS = 80_000_000
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


@dataclass(frozen=True)
class Decoding:
    """The options that decide which pixels a file gives."""

    value_range: depth.ValueRange | None = None
    color_profiles: bool = False

    def changes(self) -> dict[str, object]:
        """The options that are set, as plain JSON."""
        changed = {key: value for key, value in vars(self).items() if value}
        return changed | ({"value_range": list(self.value_range)} if self.value_range else {})


AS_STORED = Decoding()


def read_image(path: str | Path, decoding: Decoding = AS_STORED) -> Image.Image:
    return decode_image(read_file(path), name=str(path), decoding=decoding)


def decode_image(content: bytes, *, name: str, decoding: Decoding = AS_STORED) -> Image.Image:
    """Decode by content, whatever the extension says. Errors start with `name`."""
    with _naming_faults(name, content):
        return _load(_open(content), content, name, decoding)


def decode_part(
    content: bytes, choose: ChooseBox, size: int, *, name: str, decoding: Decoding
) -> Image.Image:
    """A part of the image. A JPEG is decoded at down to an eighth, if `size` pixels remain."""
    with _naming_faults(name, content):
        image = _open(content)
        if image.format != "JPEG":
            whole = _load(image, content, name, decoding)
            return whole.crop(choose(whole.size))
        width, height = image.size
        box = choose((height, width) if _orientation(image) in _SIDEWAYS else (width, height))
        spare = min(box[2] - box[0], box[3] - box[1]) // size
        reduced = image.draft(None, (width // spare, height // spare)) if spare > 1 else None
        scale = width / reduced[1][2] if reduced else 1
        left, top, right, bottom = (edge / scale for edge in box)
        return _load(image, content, name, decoding).crop((left, top, right, bottom))


@contextmanager
def _naming_faults(name: str, content: bytes) -> Iterator[None]:
    if not content:
        raise InputError(f"{name}: the file is empty")
    # Some libraries switch this on when imported; Pillow then fills in what is missing.
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # damaged metadata is common and harmless
            yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name}: larger than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{name}: not an image, or in a format that cannot be read") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise InputError(f"{name}: the image is truncated or damaged ({error})") from None
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def _open(content: bytes) -> ImageFile.ImageFile:
    image = Image.open(io.BytesIO(content), formats=known_formats())
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> int:
    with suppress(Exception):  # unreadable EXIF data holds no rotation to apply
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _load(file: ImageFile.ImageFile, content: bytes, name: str, decoding: Decoding) -> Image.Image:
    image: Image.Image = file
    if depth.is_deep_color(file):
        values = partial(depth.read_deep_color, partial(_open, content))
        file.load()
        depth.keep_values(file, values)
        if decoding.value_range:  # pasted, so that transparency and rotation stay
            colours = depth.to_eight_bits(values(), decoding.value_range, name=name)
            file.paste(Image.merge(file.mode, (*colours.split(), *file.split()[3:])))
    image.load()
    with suppress(Exception):  # as in `_orientation`
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        return to_rgb(depth.to_eight_bits(np.asarray(image), decoding.value_range, name=name))
    if decoding.color_profiles and (profile := image.info.get("icc_profile")):
        image = _to_srgb(image, profile, name)
    return to_rgb(image)


def _to_srgb(image: Image.Image, profile: bytes, name: str) -> Image.Image:
    from PIL import ImageCms

    colours = image if image.mode == "CMYK" else image.convert(Image.getmodebase(image.mode))
    if colours.mode == "P":
        colours = colours.convert("RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), colours.mode, "RGB"
        )
    except (ImageCms.PyCMSError, OSError) as error:
        raise InputError(
            f"{name}: its colour profile cannot be applied ({error}); remove the profile, or "
            "leave data.color_profiles off",
            key="data.color_profiles",
        ) from None
    converted = transform.apply(colours)
    converted.info = {key: value for key, value in image.info.items() if key != "transparency"}
    if image.has_transparency_data:
        converted.putalpha(image.convert("RGBA").getchannel("A"))
    return converted


def to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        # The colour under a transparent pixel is arbitrary, so show what a viewer shows.
        white = Image.new("RGBA", image.size, "white")
        white.info = {key: value for key, value in image.info.items() if key != "transparency"}
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def to_pixels(image: Image.Image) -> np.ndarray:
    """uint8 [3, H, W]."""
    planes = b"".join(image.tobytes("raw", band) for band in "RGB")  # faster than transposing
    return np.frombuffer(planes, dtype=np.uint8).reshape(3, image.height, image.width)


def fit_square(image: Image.Image, size: int) -> np.ndarray:
    """Short side to `size` (bicubic), then the centre, as torchvision does: uint8 [3, S, S]."""
    if image.size != (size, size):
        width, height = (int(size * side / min(image.size)) for side in image.size)
        left, top = round((width - size) / 2), round((height - size) / 2)
        if width * height <= MAX_PIXELS:
            image = image.resize((width, height), Image.Resampling.BICUBIC)
            image = image.crop((left, top, left + size, top + size))
        else:  # a thin strip, which would fill the memory if all of it were enlarged
            scale = min(image.size) / size
            box = (left * scale, top * scale, (left + size) * scale, (top + size) * scale)
            image = image.resize((size, size), Image.Resampling.BICUBIC, box=box)
    return to_pixels(image)


_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")
_RESIZE_MODES = {
    None: ("short_side_center_crop",),
    "timm": ("center", "squash", "border"),
    "transformers": ("center", "squash"),
}


@dataclass(frozen=True)
class Fitting:
    """How an image of any shape becomes a square.

    Attributes:
        resize: `center` scales the short side, `squash` both sides, and `border` the long one.
        crop_fraction: The side of the central square that is kept, over the scaled side.
        library: That of the pretrained weights. Each rounds sizes and pixels in its own way.
        mean: The colour of a border.
    """

    resize: str = "short_side_center_crop"
    interpolation: str = "bicubic"
    crop_fraction: float = 1.0
    library: str | None = None
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)

    @classmethod
    def stored_in(cls, preprocessing: Mapping[str, Any]) -> "Fitting":
        stored = {key: preprocessing.get(key, own) for key, own in vars(cls()).items()}
        stored["mean"] = tuple(stored["mean"])
        fitting = cls(**stored)
        require_choice("preprocessing.library", fitting.library or "timm", ("timm", "transformers"))
        require_choice("preprocessing.resize", fitting.resize, _RESIZE_MODES[fitting.library])
        known = _INTERPOLATIONS if fitting.library else ("bicubic",)
        require_choice("preprocessing.interpolation", fitting.interpolation, known)
        fraction = fitting.crop_fraction
        is_a_crop = fitting.library and isinstance(fraction, float) and 0.1 <= fraction <= 2
        if fraction != 1 and not is_a_crop:
            raise InputError(f"preprocessing.crop_fraction cannot be {fraction!r}")
        return fitting

    def as_plain(self) -> dict[str, Any]:
        own = {"resize": self.resize, "interpolation": self.interpolation}
        of_library = {"crop_fraction": self.crop_fraction, "library": self.library}
        return own | of_library if self.library else own

    def square(self, image: Image.Image, size: int) -> np.ndarray:
        """uint8 [3, size, size]."""
        if self.library is None:
            return fit_square(image, size)
        if size**2 * max(image.size) > MAX_PIXELS * min(image.size):
            raise InputError(f"an image of {image.width} x {image.height} is too thin to enlarge")
        if self.library == "timm":
            return _timm_transform(self, size)(image)
        from torchvision.transforms.v2 import InterpolationMode, functional

        side = int(size / self.crop_fraction + 1e-6)
        sides = [side, side] if self.resize == "squash" else [side]
        name = "nearest-exact" if self.interpolation == "nearest" else self.interpolation
        pixels = functional.resize(functional.pil_to_tensor(image), sides, InterpolationMode(name))
        top, left = ((extent - size) // 2 for extent in pixels.shape[1:])
        return functional.crop(pixels, top, left, size, size).numpy()


@cache
def _timm_transform(fitting: Fitting, size: int) -> Callable[[Image.Image], np.ndarray]:
    from timm.data import create_transform

    return create_transform(
        size,
        interpolation=fitting.interpolation,
        crop_pct=fitting.crop_fraction,
        crop_mode=fitting.resize,
        mean=fitting.mean,
        use_prefetcher=True,  # which leaves the pixels as uint8
    )
