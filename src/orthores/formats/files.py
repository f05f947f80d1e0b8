"""Files and folders as users have them: with litter, links, pipes and odd names."""

import hashlib
import os
import stat
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from PIL import Image

from orthores.errors import InputError

MAX_FILE_BYTES = 1 << 30
NAMES_SHOWN = 12
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "lost+found"}
# Some of these Pillow cannot read. They are listed so that they fail by name and never vanish.
_IMAGE_SUFFIXES = {
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "webp", "tif", "tiff", "ppm", "pgm"),
    *("pbm", "pnm", "jp2", "avif", "heic", "heif", "jxl"),
}
_OTHER_SUFFIXES = {
    *("txt", "csv", "tsv", "json", "jsonl", "xml", "md", "yaml", "tar", "gz", "zip", "parquet"),
    "npz",
}
# Raster formats only: Pillow hands some others, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")


def unreadable(path: object, error: OSError) -> InputError:
    return InputError(f"{path}: cannot read this file: {error.strerror}")


def regular_size(path: str | Path, limit: int | None = None) -> int:
    """The size of a file. Anything else is refused, since opening a pipe would wait for ever."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each image is slow)
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError(f"{path}: is a pipe, a device or a folder, and not a file")
    if limit and status.st_size > limit:
        raise InputError(f"{path}: is larger than the limit of {limit >> 20:,} MiB")
    return status.st_size


def read_file(path: str | Path, limit: int = MAX_FILE_BYTES) -> bytes:
    regular_size(path, limit)
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError as error:
        raise unreadable(path, error) from None


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def has_image_suffix(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _IMAGE_SUFFIXES


@cache
def known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


def _has_image_header(path: str) -> bool:
    try:
        with Image.open(path, formats=known_formats()):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


def _is_image(entry: os.DirEntry[str]) -> bool:
    if has_image_suffix(entry.name):
        return True
    if entry.name.rpartition(".")[2].lower() in _OTHER_SUFFIXES:
        return False
    return entry.is_file() and _has_image_header(entry.path)


def _is_lost(entry: os.DirEntry[str]) -> bool:
    """A broken link that may have led to an image or to a folder of them."""
    return entry.is_symlink() and not Path(entry.path).exists()


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            entries = [entry for entry in scan if not is_litter(entry.name)]
    except OSError as error:
        raise InputError(f"{folder}: cannot list this folder: {error.strerror}") from None
    return sorted(entries, key=lambda entry: entry.name)


def subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def files_named(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob(pattern) if not is_litter(path.name))


def files_ending(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    entries = (entry for entry in _entries(folder) if entry.name.lower().endswith(suffixes))
    return [Path(entry.path) for entry in entries if not entry.is_dir()]


def broken_links(folder: Path) -> list[Path]:
    links = (Path(entry.path) for entry in _entries(folder) if entry.is_symlink())
    return [link for link in links if not link.exists()]


def images_in(folder: Path) -> list[str]:
    """The images directly in `folder`, sorted."""
    return [entry.path for entry in _entries(folder) if not entry.is_dir() and _is_image(entry)]


def has_images(folder: Path) -> bool:
    """At any depth. It stops at the first, and so need not list a large folder."""
    with suppress(OSError), os.scandir(folder) as scan:
        if any(has_image_suffix(entry.name) and not is_litter(entry.name) for entry in scan):
            return True
    return any(images_below(folder))


def images_below(
    folder: Path, watch: Callable[[str], object] = lambda _: None, _parents: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The images at any depth, sorted. Paths are strings, which matters by the million.

    `watch` is told of each folder and file on which the answer depends, before it is read.
    """
    real = folder.resolve()
    if real in _parents:  # a link back up the tree
        return
    watch(str(folder))
    for entry in _entries(folder):
        if entry.is_dir():
            yield from images_below(Path(entry.path), watch, (*_parents, real))
        elif has_image_suffix(entry.name):
            yield entry.path
        elif entry.name.rpartition(".")[2].lower() not in _OTHER_SUFFIXES:
            watch(entry.path)
            if _is_image(entry) or _is_lost(entry):
                yield entry.path


def stamp_files(paths: Iterable[str | Path]) -> str:
    """A digest that changes when any of the files is added, removed, renamed or rewritten."""
    names, facts = [str(path) for path in paths], array("q")
    try:
        for status in map(os.stat, names):
            # Tools such as rsync set the modification time back, but none can set the change time.
            facts.extend((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError as error:
        raise unreadable(error.filename, error) from None
    return hashlib.sha256(os.fsencode("\0".join(names)) + facts.tobytes()).hexdigest()[:32]


def listed(names: Sequence[object], most: int | None = NAMES_SHOWN) -> str:
    shown = names[:most]
    more = f" and {len(names) - len(shown):,} more" if len(shown) < len(names) else ""
    return ", ".join(map(str, shown)) + more


def find_images(paths: Sequence[str | Path]) -> list[Path]:
    """The given files, and the images at any depth in the given folders, each once."""
    found: list[Path] = []
    for path in (Path(given).expanduser() for given in paths):
        if path.is_dir():
            images = [Path(image) for image in images_below(path)]
            if not images:
                raise InputError(f"{path}: this folder holds no images")
            found += images
        elif not path.exists():
            raise InputError(f"{path}: no such file or folder")
        elif len(paths) == 1 or not is_litter(path.name):  # a shell's * matches Thumbs.db
            found.append(path)
    if not found:
        raise InputError("no image files or folders were given")
    return list(dict.fromkeys(found))
