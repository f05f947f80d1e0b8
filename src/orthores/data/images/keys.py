"""The keys by which images are known again, under any name and in any place."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from orthores.errors import InputError
from orthores.formats.cache import as_keys, cached_index, index_path, key_of
from orthores.formats.images.splits import ImageArray, ImageSource
from orthores.formats.images.tabled import image_id

_MAX_STAMPED_FILES = 50_000  # more are watched through their folders alone


def keys_of(images: ImageSource, cache: Path, *, by_name: bool) -> np.ndarray:
    """A row of keys for each image. A published set's files can go `by_name`, and stay unread."""
    if isinstance(images, ImageArray):
        return images.keys
    if by_name and (names := getattr(images, "names", None)):
        return as_keys(key_of(image_id(name).encode(errors="replace")) for name in names)[:, None]
    quick_stamp = len(images) > _MAX_STAMPED_FILES and getattr(images, "listing_stamp", None)
    stamp = quick_stamp or images.stamp()
    # Named for a sample, so that a changed set often replaces its old entry.
    path = index_path(cache, "keys", images.content_digest)
    return cached_index(path, stamp, lambda: {"found": _read_keys(images)})["found"][:, None]


def _read_keys(images: ImageSource) -> np.ndarray:
    def key(index: int) -> bytes:
        try:
            return images.key(index)
        except InputError as error:  # it is reported where the image is needed
            return key_of(str(error).encode(errors="replace"))

    indices = tqdm(range(len(images)), desc="Looking for copies", delay=2, disable=None)
    return as_keys(map(key, indices))
