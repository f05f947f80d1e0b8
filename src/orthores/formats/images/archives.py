"""Unpacking the small sets' archives into the cache, so that the data root may be read-only."""

import gzip
import os
import shutil
import tarfile
import zipfile
import zlib
from pathlib import Path
from tempfile import TemporaryDirectory

from orthores.errors import InputError
from orthores.formats.cache import entry_name, sole_writer
from orthores.formats.files import has_image_suffix, stamp_files
from orthores.storage.files import file_checksum, write_text

_MAX_BYTES = 4 << 30
_MAX_FILES = 500_000
DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError)


def unpack(archive: Path, cache: Path) -> Path:
    """The folder that holds the archive's content. It is unpacked again if a file has changed."""
    target = cache / "unpacked" / f"{entry_name(archive.resolve())}.v2"
    record = target.with_suffix(".whole")

    def is_whole() -> bool:
        return record.exists() and record.read_bytes() == _state(archive, target).encode()

    try:
        if not is_whole():
            with sole_writer(target):
                if not is_whole():
                    shutil.rmtree(target, ignore_errors=True)
                    with TemporaryDirectory(dir=target.parent) as staging:
                        _extract(archive, Path(staging, "content"))
                        Path(staging, "content").rename(target)
                    write_text(record, _state(archive, target))
    except DAMAGE as error:
        raise InputError(
            f"{archive}: the archive is truncated or damaged ({error}); fetch it again"
        ) from None
    except OSError as error:
        raise InputError(
            f"{archive}: cannot unpack into data.cache_dir, {cache}: {error}", key="data.cache_dir"
        ) from None
    return target


def _state(archive: Path, target: Path) -> str:
    """Images count by their sizes and times, since there may be a hundred thousand."""
    files = sorted(f"{folder}/{name}" for folder, _, names in os.walk(target) for name in names)
    checksums = [file_checksum(Path(file)) for file in files if not has_image_suffix(file)]
    return entry_name(stamp_files([archive.resolve(), *files]), *checksums)


def _extract(archive: Path, folder: Path) -> None:
    folder.mkdir()
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            members = zipped.infolist()
            _check_limits(archive, len(members), sum(member.file_size for member in members))
            for name in zipped.namelist():
                _check_member(archive, name, is_plain=True)
            zipped.extractall(folder)
        return
    with tarfile.open(archive) as opened:
        size = 0
        for count, member in enumerate(opened, 1):
            size += member.size
            _check_limits(archive, count, size)
            _check_member(archive, member.name, member.isfile() or member.isdir())
            opened.extract(member, folder, filter="data")
        while opened.fileobj.read(1 << 20):  # gzip checks its checksum only at the very end
            pass


def _check_member(archive: Path, name: str, is_plain: bool) -> None:
    if not is_plain or name.startswith("/") or ".." in name.split("/"):
        raise InputError(f"{archive}: the member {name!r} is a link, or lies outside its folder")


def _check_limits(archive: Path, files: int, size: int) -> None:
    if size > _MAX_BYTES or files > _MAX_FILES:
        raise InputError(f"{archive}: unpacks past the limit of 4 GiB or {_MAX_FILES:,} files")
