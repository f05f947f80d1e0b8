"""Small sets, decoded once.

A cache file is a padded line of JSON, the images' keys as int64 [N, 2], and uint8 [N, 3, S, S].
"""

import json
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from tqdm import tqdm

from orthores.formats.cache import as_keys, entry_name, key_of, sole_writer
from orthores.formats.images.decoding import fit_square
from orthores.formats.images.splits import ImageArray, ImageSource
from orthores.storage.files import atomic_file

_FORMAT_VERSION = 2
_HEADER_BYTES = 512


def decode_once(images: ImageSource, size: int, *, origin: str, folder: Path) -> ImageArray:
    """`images` as squares of `size`, from the cache unless they have changed."""
    # Named after the place and not the content, so a changed source replaces its old entry.
    name = entry_name(origin, size, *images.decoding.changes().items())
    path, stamp = folder / "pixels" / f"{name}.v{_FORMAT_VERSION}", images.stamp()
    if (decoded := read_entry(path, stamp)) is not None:
        return decoded
    with suppress(OSError), sole_writer(path):  # without a cache, each run decodes them
        if (decoded := read_entry(path, stamp)) is not None:
            return decoded
        decoded = _decode(images, size, origin)
        _write_entry(path, stamp, decoded)
    # Mapped from the file, the pixels are shared by all processes on the machine.
    return read_entry(path, stamp) or decoded or _decode(images, size, origin)


def _decode(images: ImageSource, size: int, origin: str) -> ImageArray:
    pixels = np.empty((len(images), 3, size, size), dtype=np.uint8)
    keys: list[bytes] = []
    for index in tqdm(range(len(images)), desc=f"Decoding {origin}", delay=2, disable=None):
        image, key = images.open_with_key(index)
        pixels[index] = square = fit_square(image, size)
        keys += key, key_of(square.data)
    decoded = ImageArray(pixels)
    decoded.keys = as_keys(keys).reshape(-1, 2)
    return decoded


def _write_entry(path: Path, stamp: str, images: ImageArray) -> None:
    header = {"source": stamp, "shape": images.pixels.shape, "digest": images.content_digest}
    with atomic_file(path) as file:
        line = json.dumps({**header, "crc": _crc(images)})
        file.write(line.encode().ljust(_HEADER_BYTES - 1) + b"\n")
        file.write(images.keys.data)
        file.write(images.pixels.data)


def _crc(images: ImageArray) -> int:
    described = f"{images.content_digest} {images.pixels.shape}".encode()
    return zlib.crc32(images.pixels.data, zlib.crc32(images.keys.tobytes() + described))


def read_entry(path: Path, stamp: str) -> ImageArray | None:
    """None if the entry is missing, stale or damaged, all of which decoding again repairs."""
    try:
        content = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
        header = json.loads(content[:_HEADER_BYTES].tobytes())
        if header["source"] != stamp:
            return None
        keys, pixels = np.split(content[_HEADER_BYTES:], [16 * header["shape"][0]])
        images = ImageArray(pixels.reshape(header["shape"]))
        images.keys, images.content_digest = keys.view("<i8").reshape(-1, 2), header["digest"]
        return images if _crc(images) == header["crc"] else None
    except (OSError, ValueError, LookupError, TypeError):
        return None
