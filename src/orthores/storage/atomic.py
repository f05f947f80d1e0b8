"""Writes that leave either the old file or the whole new one, and name the file if they fail."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_PARTIAL = ".orthores.partial"  # no other program ends a name like this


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
