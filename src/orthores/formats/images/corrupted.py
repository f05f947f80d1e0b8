"""CIFAR-C's layout: labels.npy, and a file for each corruption with five severities in turn."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from orthores.errors import InputError
from orthores.formats.cache import entry_name, key_of
from orthores.formats.files import regular_size, stamp_files
from orthores.formats.images.splits import ImageSource, Split

COMMON = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
EXTRA = ("speckle_noise", "gaussian_blur", "spatter", "saturate")  # not part of the benchmark
SEVERITIES = (1, 2, 3, 4, 5)


def read_corrupted(
    folder: Path, corruptions: Sequence[str], severities: Sequence[int], classes: list[str]
) -> Split:
    path = folder / "labels.npy"
    labels = _mapped(path)
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or len(labels) % len(SEVERITIES):
        raise InputError(f"{path}: expected a whole number for each image of five severities")
    if len(np.unique(labels)) != len(classes):
        raise InputError(f"{path}: has {len(np.unique(labels))} classes, not {len(classes)}")
    rows = np.arange(len(labels)).reshape(len(SEVERITIES), -1)[np.array(severities) - 1].ravel()
    images = _Corrupted([folder / f"{name}.npy" for name in corruptions], rows, len(labels))
    return Split.of(images, np.tile(labels[rows], len(corruptions)), classes, origin=folder)


def _mapped(path: Path) -> np.ndarray:
    regular_size(path)
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, OSError) as error:
        raise InputError(f"{path}: not a whole .npy file of numbers ({error})") from None


class _Corrupted(ImageSource):
    """The same `rows` of each file. They stay on disk, since the benchmark has 2.3 GB."""

    def __init__(self, paths: list[Path], rows: np.ndarray, count: int) -> None:
        self._paths, self._rows, self._count = paths, rows, count
        self._arrays = [_mapped(path) for path in paths]
        for path, array in zip(paths, self._arrays, strict=True):
            if array.dtype != np.uint8 or array.shape != (count, 32, 32, 3):
                raise InputError(
                    f"{path}: is {array.dtype} {array.shape}, not uint8 {(count, 32, 32, 3)}"
                )

    def __reduce__(self) -> tuple[type, tuple]:
        """A worker maps the files again, and gets no copy of their pixels."""
        return _Corrupted, (self._paths, self._rows, self._count)

    def __len__(self) -> int:
        return len(self._paths) * len(self._rows)

    def _pixels(self, index: int) -> np.ndarray:
        file, place = divmod(index, len(self._rows))
        return self._arrays[file][self._rows[place]]

    def open(self, index: int) -> Image.Image:
        return Image.fromarray(self._pixels(index))

    def key(self, index: int) -> bytes:
        """That of a clean CIFAR image with the same pixels, which has its channels first."""
        return key_of(self._pixels(index).transpose(2, 0, 1).tobytes())

    def stamp(self) -> str:
        return entry_name(stamp_files(self._paths), self._rows[0], len(self._rows))
