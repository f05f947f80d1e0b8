"""Unpacking the small sets' archives into the cache, so that the data root may be read-only.

An index of the archive's sizes and checksums tells whether the unpacked files are still whole.
"""

import gzip
import os
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np
from tqdm import tqdm

from orthores.errors import InputError
from orthores.formats.cache import (
    Index,
    cached_index,
    entry_name,
    index_path,
    read_index,
    sole_writer,
)
from orthores.formats.files import has_image_suffix, stamp_files
from orthores.formats.images.splits import PackedNames, pack_names

_FORMAT_VERSION = 1
_MAX_BYTES = 4 << 30
_MAX_FILES = 500_000
_MARKER = ".from-"
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


def unpack(archive: Path, cache: Path, *, with_images: bool = False) -> Path:
    """The folder that holds the archive's content. It appears whole or not at all.

    Unless `with_images` is set, only the sizes of image files are checked. There may be a hundred
    thousand, and most runs read them from the cache of decoded pixels.
    """
    target = cache / "unpacked" / f"{entry_name(archive.resolve())}.v{_FORMAT_VERSION}"
    stamp = stamp_files([archive.resolve()])
    marker, staging = _MARKER + stamp, target.with_name(f"{target.name}.staging")
    try:
        index = cached_index(index_path(cache, target.name), stamp, partial(_index, archive))

        def is_whole() -> bool:
            return (target / marker).exists() and _matches(target, index, with_images)

        if is_whole():
            return target
        with sole_writer(target):
            if not is_whole():
                shutil.rmtree(staging, ignore_errors=True)
                try:
                    staging.mkdir()
                    _extract(archive, staging)
                    (staging / marker).touch()
                    shutil.rmtree(target, ignore_errors=True)
                    staging.rename(target)
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
    except DAMAGE as error:
        raise InputError(
            f"{archive}: the archive is truncated or damaged ({error}); fetch it again"
        ) from None
    except OSError as error:
        raise InputError(
            f"{archive}: cannot unpack into data.cache_dir, {cache}: {error}", key="data.cache_dir"
        ) from None
    return target


def mend_unpacked_images(place: Path, cache: Path) -> None:
    """If `place` lies in an unpacked archive, unpack that again should any file have changed."""
    for target in (place, *place.parents):
        if target.parent == cache / "unpacked":
            for marker in target.glob(f"{_MARKER}*"):
                stamp = marker.name.removeprefix(_MARKER)
                if index := read_index(index_path(cache, target.name), stamp):
                    unpack(Path(str(index["archive"])), cache, with_images=True)


def _index(archive: Path) -> Index:
    # A name that is repeated ends up with its last content.
    files = {name: (size, _crc(content)) for name, size, content in _files(archive, "Checking")}
    return {
        "archive": np.array(str(archive.absolute())),
        "names": np.frombuffer(pack_names(files), dtype=np.uint8),
        "checks": np.array(list(files.values()), dtype=np.int64),
    }


def _crc(content: IO[bytes]) -> int:
    crc = 0
    while block := content.read(1 << 20):
        crc = zlib.crc32(block, crc)
    return crc


def _matches(folder: Path, index: Index, with_images: bool) -> bool:
    names = PackedNames(index["names"].tobytes())
    try:
        for name, (size, crc) in zip(names, index["checks"].tolist(), strict=True):
            if os.stat(f"{folder}/{name}").st_size != size:  # noqa: PTH116 (twice as fast)
                return False
            if with_images or not has_image_suffix(name):
                with (folder / name).open("rb") as file:
                    if _crc(file) != crc:
                        return False
    except OSError:
        return False
    return True


def _extract(archive: Path, folder: Path) -> None:
    for name, _, content in _files(archive, "Unpacking"):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)


def _files(archive: Path, verb: str) -> Iterator[tuple[str, int, IO[bytes]]]:
    files = _zip_files(archive) if archive.suffix == ".zip" else _tar_files(archive)
    progress = tqdm(files, desc=f"{verb} {archive.name}", unit=" files", delay=2, disable=None)
    total = 0
    for count, (name, size, content) in enumerate(progress, start=1):
        total += size
        _check_limits(archive, count, total)
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or ":" in name:
            raise InputError(f"{archive}: the member {name!r} would land outside the target folder")
        yield str(relative), size, content


def _check_limits(archive: Path, files: int, size: int) -> None:
    if size > _MAX_BYTES or files > _MAX_FILES:
        raise InputError(f"{archive}: unpacks past the limit of 4 GiB or {_MAX_FILES:,} files")


def _zip_files(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(archive) as opened:
        members = [member for member in opened.infolist() if not member.is_dir()]
        _check_limits(archive, len(members), sum(member.file_size for member in members))
        for member in members:
            with opened.open(member) as content:
                yield member.filename, member.file_size, content


def _tar_files(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with tarfile.open(archive) as opened:
        for member in opened:
            if member.isfile() and (content := opened.extractfile(member)):
                yield member.name, member.size, content
            elif not member.isdir():
                raise InputError(f"{archive}: the member {member.name!r} is a link or a device")
        while opened.fileobj.read(1 << 20):  # gzip checks its checksum only at the very end
            pass
