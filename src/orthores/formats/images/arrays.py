"""A user's images and labels as NumPy arrays in .npz files, as Keras and MedMNIST ship them."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile
from PIL import Image

from orthores.errors import InputError
from orthores.formats.cache import entry_name, key_of
from orthores.formats.files import regular_size, stamp_files
from orthores.formats.images.decoding import to_rgb
from orthores.formats.images.depth import to_eight_bits
from orthores.formats.images.labels import Columns, NoColumn, class_name, labelled
from orthores.formats.images.splits import MAX_HELD_BYTES, ImageSource, Split, SplitReaders
from orthores.formats.split_names import doubtful_split, split_named, without_split

_CHANNELS = (1, 3, 4)
_CLASS_NAMES = ("classes", "classnames", "labelnames", "targetnames")


def find_arrays(
    files: Mapping[Path, str | None], columns: Columns, notes: list[str]
) -> SplitReaders:
    """A split is named by its arrays, such as `x_train`, or by its file."""
    places: dict[str, tuple[Path, str, str, list[str]]] = {}
    for path in files:
        with _opened(path) as arrays:
            free = columns.unclaimed(arrays.files)
            declared = [name for name in free if without_split(name) in _CLASS_NAMES]
            names = [name for name in arrays.files if name not in declared]
        groups: dict[str | None, list[str]] = defaultdict(list)
        for name in names:
            groups[split_named(name)].append(name)
        if [columns.label] in groups.values():  # such as `test_result`, which is no split's array
            groups = {None: names}
        elif len(groups) > 1:
            groups.pop(None, None)
        for named_for, group in groups.items():
            split = named_for or files[path] or "train"
            if split == "train" and files[path] not in (None, "train"):
                raise doubtful_split(path, f"is named for {files[path]}, but holds training arrays")
            images = columns.pick("image", group, path)
            try:
                labels = columns.pick("label", group, path)
            except NoColumn:
                if split != "test":
                    raise
                notes.append(f"left out: {images} in {path}, which has no labels")
                continue
            if split in places:
                raise doubtful_split(path, f"holds a {split} split, as does {places[split][0]}")
            places[split] = path, images, labels, declared
    return {split: partial(_read_split, *place) for split, place in places.items()}


@contextmanager
def _opened(path: Path) -> Iterator[NpzFile]:
    regular_size(path)
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as arrays:
            members: list[zipfile.ZipInfo] = arrays.zip.infolist()  # type: ignore[union-attr]
            if sum(member.file_size for member in members) > MAX_HELD_BYTES:
                raise InputError(f"{path}: larger than the limit of 16 GiB for arrays")
            yield arrays
    except InputError:
        raise
    except Exception as error:  # zipfile and NumPy raise many types for damaged bytes
        raise InputError(f"{path}: not a whole .npz file ({error})") from None


def _read_array(arrays: NpzFile, name: str, path: Path) -> np.ndarray:
    with arrays.zip.open(f"{name}.npy") as member:  # type: ignore[union-attr]
        if b"'|O'" in member.readline(256):
            raise InputError(
                f"{path}: {name} holds pickled objects, which could run code and are never loaded; "
                "save it as an array of numbers or of str"
            )
        member.seek(0)
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read():  # this also brings the zip to check its checksum
            raise ValueError(f"{name} is longer than its header says")
    return array


def _read_split(path: Path, images: str, labels: str, declared: list[str]) -> Split:
    with _opened(path) as arrays:
        pixels, values = (_read_array(arrays, name, path) for name in (images, labels))
        classes = _read_array(arrays, declared[0], path).ravel().tolist() if declared else []
    source = _ArrayImages(pixels, path, images)
    values = _one_label_each(values, f"{path}, {labels}")
    if classes and values.dtype.kind in "iu":
        names = [class_name(name, f"{path}, {declared[0]}") for name in classes]
        return Split.of(source, values, names, origin=path).sorted_by_name()
    rows = enumerate(values.tolist())
    return labelled(source, [class_name(v, f"{path}, {labels}[{i}]") for i, v in rows], origin=path)


def _one_label_each(values: np.ndarray, where: str) -> np.ndarray:
    if values.ndim == 1 or values.shape[1:] == (1,):
        return values.ravel()
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        return values.argmax(axis=1)
    raise InputError(
        f"{where}: has the shape {values.shape} and is not one-hot, but an image has one class"
    )


class _ArrayImages(ImageSource):
    def __init__(self, pixels: np.ndarray, path: Path, name: str) -> None:
        if pixels.ndim == 4 and pixels.shape[3] not in _CHANNELS and pixels.shape[1] in _CHANNELS:
            pixels = pixels.transpose(0, 2, 3, 1)
        if pixels.ndim == 4 and pixels.shape[3] == 1:
            pixels = pixels[..., 0]
        is_shaped = pixels.ndim == 3 or (pixels.ndim == 4 and pixels.shape[3] in _CHANNELS)
        if not is_shaped or 0 in pixels.shape[1:] or pixels.dtype.kind not in "biuf":
            raise InputError(
                f"{path}: {name} is {pixels.dtype} {pixels.shape}; expected numbers of the shape "
                "[N, H, W], [N, H, W, C] or [N, C, H, W], with 1, 3 or 4 channels"
            )
        self._pixels, self._path, self._name = pixels, path, name

    def __len__(self) -> int:
        return len(self._pixels)

    def open(self, index: int) -> Image.Image:
        values = self._pixels[index]
        if values.dtype in (np.uint8, np.bool_):
            return to_rgb(Image.fromarray(values))
        name = f"{self._path}, {self._name}[{index}]"
        return to_rgb(to_eight_bits(values, self.decoding.value_range, name=name))

    def key(self, index: int) -> bytes:
        return key_of(self._pixels[index].tobytes())

    def stamp(self) -> str:
        return entry_name(stamp_files([self._path]), self._name)
