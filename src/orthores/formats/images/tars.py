"""Images read in place from uncompressed tar files, through an index that is built once."""

import os
import tarfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from orthores.errors import InputError
from orthores.formats.cache import Index, cached_index, index_path
from orthores.formats.files import MAX_FILE_BYTES, is_litter, regular_size, stamp_files, unreadable
from orthores.formats.images.splits import EncodedImages, PackedNames


class Member(NamedTuple):
    name: str
    offset: int
    size: int
    label: str = ""


Scanner = Callable[[tarfile.TarFile], Iterator[Member]]
"""Lists the images of one archive."""


def regular_files(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    for member in archive:
        parts = PurePosixPath(member.name).parts
        if member.isfile() and not any(map(is_litter, parts)):
            yield member
    # tarfile takes a file that is cut at a header for one that ends there.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it has no end marker")


class TarImages(EncodedImages):
    def __init__(self, archives: list[Path], index: Index) -> None:
        self._archives = archives
        self._places = index["places"]  # [N, 3] of archive number, offset and size
        self.names = PackedNames(index["names"].tobytes())
        self.classes: list[str] = index["classes"].tolist()
        self.labels = index["labels"]

    def __len__(self) -> int:
        return len(self._places)

    def read(self, index: int) -> tuple[bytes, str]:
        number, offset, size = self._places[index].tolist()
        name = f"{self._archives[number]}, member {self.names[index]}"
        if size > MAX_FILE_BYTES:
            raise InputError(f"{name}: larger than the limit of 1 GiB for an image file")
        try:
            with self._archives[number].open("rb") as file:
                file.seek(offset)
                content = file.read(size)
        except OSError as error:
            raise unreadable(name, error) from None
        return content, name

    def stamp(self) -> str:
        return stamp_files(self._archives)


def index_archives(archives: list[Path], scan: Scanner, cache: Path) -> TarImages:
    build = partial(_build_index, archives, scan)
    index = cached_index(index_path(cache, archives[0]), stamp_files(archives), build)
    return TarImages(archives, index)


def _build_index(archives: list[Path], scan: Scanner) -> Index:
    places, names, labels = [], [], []
    with tqdm(desc=f"Indexing {archives[0].parent}", unit=" images", delay=2, disable=None) as bar:
        for number, path in enumerate(archives):
            regular_size(path)
            try:
                with tarfile.open(path, "r:") as archive:
                    for member in scan(archive):
                        places.append((number, member.offset, member.size))
                        names.append(os.fsencode(member.name) + b"\0")
                        labels.append(member.label)
                        bar.update()
            except (tarfile.TarError, OSError) as error:
                raise InputError(f"{path}: not a whole, uncompressed tar file ({error})") from None
    classes, numbers = np.unique(np.array(labels, dtype=str), return_inverse=True)
    return {
        "places": np.array(places, dtype=np.int64).reshape(-1, 3),
        "names": np.frombuffer(b"".join(names), dtype=np.uint8),
        "classes": classes,
        "labels": numbers,
    }
