"""The folder in which prepared data is kept, and building an entry there only once."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from orthores.storage.files import atomic_file, file_checksum, remove_partial_files

Index = dict[str, np.ndarray]
"""Arrays that describe a data set's files, kept in the cache as .npz."""

_INDEX_VERSION = 1
_SMALL_FILE_BYTES = 64 << 20


def cache_folder(chosen: str | None) -> Path:
    if folder := chosen or os.environ.get("ORTHORES_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orthores"


def entry_name(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:24]


def key_of(content: bytes | memoryview) -> bytes:
    """Eight bytes that tell one example from all others."""
    return hashlib.sha256(content).digest()[:8]


def as_keys(keys: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(keys), "<i8")


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Wait until no other process is making `path`. A killed one's lock is no obstacle."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        remove_partial_files(path.parent, path.name)
        yield


def index_path(cache: Path, *subject: object) -> Path:
    return cache / "indexes" / f"{entry_name(*subject)}.v{_INDEX_VERSION}.npz"


def cached_index(
    path: Path,
    stamp: str,
    build: Callable[[], Index],
    is_current: Callable[[Index], bool] = lambda _: True,
) -> Index:
    """The index that was stored with `stamp`, or else a new one, which is stored."""

    def stored() -> Index | None:
        index = read_index(path, stamp)
        return index if index and is_current(index) else None

    if index := stored():
        return index
    # Without a writable cache the index is only built again next time.
    with suppress(OSError), sole_writer(path):
        if (index := stored()) is None:
            index = build()
            header = {"format_version": _INDEX_VERSION, "source": stamp, "keys": list(index)}
            with atomic_file(path) as file:
                np.savez(file, **header, **index)  # type: ignore[arg-type]
    return index or build()


def read_index(path: Path, stamp: str) -> Index | None:
    """None if the index is missing, stale or damaged."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            # NumPy stops where an array's header says, which may be before the zip's checksum.
            if stored.zip.testzip() is not None:
                return None
            if (stored["format_version"], stored["source"]) != (_INDEX_VERSION, stamp):
                return None
            # Damage to the zip's directory can hide a member.
            return {str(key): stored[key] for key in stored["keys"]}
    except Exception:  # zipfile and NumPy raise many types for damaged bytes
        return None


def file_digest(path: Path) -> str:
    """Of a file of any size. A large one is read only once."""
    status = path.stat()
    if status.st_size < _SMALL_FILE_BYTES:
        return file_checksum(path)
    stamp = entry_name(path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    place = index_path(cache_folder(None), stamp)
    return str(cached_index(place, stamp, lambda: {"sum": np.array(file_checksum(path))})["sum"])
