"""Small sets, decoded once. A cache file is a padded line of JSON, then uint8 [N, 3, S, S]."""

import json
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tqdm import tqdm

from orthores.formats.cache import entry_name, sole_writer
from orthores.formats.images.decoding import fit_square
from orthores.formats.images.splits import ImageArray, ImageSource
from orthores.storage.files import atomic_file

_FORMAT_VERSION = 1
_HEADER_BYTES = 512


def decode_once(
    images: ImageSource, size: int, *, origin: str, folder: Path, prepare: Callable[[], None]
) -> ImageArray:
    """`images` as squares of `size`, from the cache unless they have changed.

    `prepare` is called if the images are about to be read.
    """
    # Named after the place and not the content, so a changed source replaces its old entry.
    name = entry_name(origin, size, *images.decoding.changes().items())
    path = folder / "pixels" / f"{name}.v{_FORMAT_VERSION}"
    stamp = images.stamp()
    decoded = read_entry(path, stamp)
    if decoded is not None:
        return decoded
    prepare()
    stamp = images.stamp()
    try:
        with sole_writer(path):
            if (decoded := read_entry(path, stamp)) is not None:
                return decoded
            decoded = _decode(images, size, origin)
            _write_entry(path, stamp, decoded)
    except OSError as error:
        warnings.warn(
            f"data.cache_dir: cannot write to {folder} ({error.strerror}), "
            "so the images are decoded again for every run",
            stacklevel=2,
        )
    # Mapped from the file, the pixels are shared by all processes on the machine.
    return read_entry(path, stamp) or decoded or _decode(images, size, origin)


def _decode(images: ImageSource, size: int, origin: str) -> ImageArray:
    pixels = np.empty((len(images), 3, size, size), dtype=np.uint8)
    for index in tqdm(range(len(images)), desc=f"Decoding {origin}", delay=2, disable=None):
        pixels[index] = fit_square(images.open(index), size)
    return ImageArray(pixels)


def _write_entry(path: Path, stamp: str, images: ImageArray) -> None:
    header = {
        "format_version": _FORMAT_VERSION,
        "source": stamp,
        "shape": images.pixels.shape,
        "digest": images.stamp(),
    }
    with atomic_file(path) as file:
        file.write(json.dumps(header).encode().ljust(_HEADER_BYTES - 1) + b"\n")
        file.write(images.pixels.data)


def read_entry(path: Path, stamp: str) -> ImageArray | None:
    """None if the entry is missing, stale or damaged, all of which decoding again repairs."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(_HEADER_BYTES))
            shape = tuple(header["shape"])
            whole = os.fstat(file.fileno()).st_size == _HEADER_BYTES + math.prod(shape)
            is_current = (header["format_version"], header["source"]) == (_FORMAT_VERSION, stamp)
            if not (whole and is_current):
                return None
            pixels = np.memmap(file, dtype=np.uint8, mode="r", offset=_HEADER_BYTES, shape=shape)
            images = ImageArray(np.asarray(pixels), digest=str(header["digest"]))
            # This costs nothing more, since a run's fingerprint needs the same digest.
            return images if images.is_intact else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
