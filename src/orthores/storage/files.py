"""Stored files: writes that leave the old file or the whole new one, and checks on reading."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, BinaryIO

from orthores.errors import DamagedFile, InputError

_PARTIAL = ".orthores.partial"  # no other program ends a name like this

CHECKSUM = "checksum"

_DIGITS = 16
_CHUNK_BYTES = 1 << 20


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The error of a write to a full disk does not say which file it was."""
    try:
        yield
    except OSError as error:
        if error.filename or not error.errno:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only if the block ends without an error."""
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{os.getpid()}{_PARTIAL}")
    try:
        with naming(path), partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        if partial.exists():
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
    # Names from files need not be UTF-8. Their stray bytes become escapes, which JSON reads back.
    write_text(path, text.encode(errors="backslashreplace").decode())


def append(path: Path, content: bytes) -> None:
    with naming(path), path.open("ab") as file:
        file.write(content)


def set_aside(path: Path) -> Path:
    """Rename a damaged file, which may still hold something that its owner wants."""
    names = (path.with_name(f"{path.name}.damaged{n or ''}") for n in itertools.count())
    return path.rename(next(name for name in names if not name.exists()))


def remove_partial_files(folder: Path, name: str = "*") -> None:
    """Delete what killed writers left of the files `name`. Nobody else may be writing those."""
    for partial in folder.glob(f".{name}.*{_PARTIAL}"):
        partial.unlink()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]


def file_checksum(path: Path, size: int | None = None) -> str:
    return sha256_of(path, size)[:_DIGITS]


def sha256_of(path: Path, size: int | None = None) -> str:
    """Of the whole file, or of its first `size` bytes."""
    digest, left = hashlib.sha256(), path.stat().st_size if size is None else size
    with path.open("rb") as file:
        while chunk := file.read(min(left, _CHUNK_BYTES)):
            digest.update(chunk)
            left -= len(chunk)
    return digest.hexdigest()


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    """The checksum covers the values and not their layout, which an editor may change."""
    values = {key: value for key, value in content.items() if key != CHECKSUM}
    as_read_back = json.loads(json.dumps(values))  # where every key is text
    return values | {CHECKSUM: checksum(json.dumps(as_read_back, sort_keys=True).encode())}


def verified(path: Path, content: Mapping[str, Any]) -> dict[str, Any]:
    """The content of `path` without its checksum, which must hold if it is there."""
    expected = with_checksum(content)
    found = expected.pop(CHECKSUM)
    if content.get(CHECKSUM, found) != found:
        raise DamagedFile(f"{path}: is damaged or was edited (its checksum does not match)")
    return expected


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise DamagedFile(f"{path}: not valid JSON, so it is damaged ({error})") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def check_format_version(path: Path, found: object, newest: int) -> None:
    if type(found) is not int or found < 1:
        raise DamagedFile(f"{path}: no valid format_version, so orthores did not write this file")
    if found > newest:
        raise InputError(
            f"{path}: format version {found} is newer than this orthores knows ({newest}); "
            "upgrade orthores to open it"
        )


def read_record(path: Path, newest_version: int) -> dict[str, Any]:
    """A JSON object with a format version, verified."""
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    check_format_version(path, version, newest_version)
    if version != 1:  # only the first formats could do without one
        require_keys(path, content, {"checksum": str})
    return verified(path, content)


def require_keys(path: Path, content: object, types: Mapping[str, type | UnionType]) -> None:
    for key, expected in types.items():
        if not (isinstance(content, dict) and isinstance(content.get(key, ...), expected)):
            raise DamagedFile(f"{path}: is damaged ({key} is missing or of the wrong type)")
