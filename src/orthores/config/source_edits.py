"""Noticing that the source of a run's parts was edited after the run began.

Settings hold a class's path and not its code, so the same command finds the old run.
"""

import ast
import hashlib
import importlib.util
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = Path(ast.__file__).parent


def source_digests(parts: Iterable[object]) -> dict[str, str]:
    """A digest of each module that defines these objects, their classes, or what those import."""
    found: set[str] = set()
    for kind in {part if hasattr(part, "__qualname__") else type(part) for part in parts}:
        for definition in getattr(kind, "__mro__", [kind]):
            _collect(definition.__module__, found)
    return {name: digest for name in sorted(found) if (digest := _digest_of(name))}


def _collect(name: str, found: set[str]) -> None:
    if name in found or not _is_editable(name):
        return
    found.add(name)
    # Within orthores only the module's own package, or every run would depend on every file.
    package = ".".join(name.split(".")[:2]) if name.startswith("orthores.") else ""
    module = sys.modules.get(name)
    for value in list(vars(module).values()) if module else []:
        home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
        if isinstance(home, str) and home.startswith(package):
            _collect(home, found)
    if not package:  # a constant does not say where it came from, and a method may import late
        for imported in _imports_of(name):
            _collect(imported, found)


def _imports_of(name: str) -> Iterator[str]:
    file = _file_of(name)
    assert file is not None
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    with suppress(SyntaxError):  # halfway through an edit
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                relative = "." * node.level + (node.module or "")
                with suppress(ImportError):  # the file may try it, and fall back on another
                    source = importlib.util.resolve_name(relative, package)
                    yield from (source, *(f"{source}.{alias.name}" for alias in node.names))


def _is_editable(name: str) -> bool:
    """Not a library's module: launches.json has their versions."""
    file = _file_of(name)
    if file is None or (file.name == "__init__.py" and name.partition(".")[0] == "orthores"):
        return False
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    is_library = bool(installed) or file.is_relative_to(_STANDARD_LIBRARY)
    return name.startswith("orthores.") or not is_library


def _file_of(name: str) -> Path | None:
    if name in sys.modules or name.startswith("orthores."):
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    else:
        file = Path(_find_without_importing(name) or "")
    return file if file.suffix == ".py" and file.is_file() else None


def _find_without_importing(name: str) -> str | None:
    folders, origin = sys.path, None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders, origin = list(spec.submodule_search_locations or []), spec.origin
    return origin


def _digest_of(name: str) -> str | None:
    file = _file_of(name)
    return _code_digest(file.read_bytes()) if file else None


@cache
def _code_digest(source: bytes) -> str:
    """Without comments or layout."""
    with suppress(SyntaxError):  # halfway through an edit
        source = ast.unparse(ast.parse(source)).encode()
    return hashlib.sha256(source).hexdigest()[:8]


def edited_modules(stored: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    return [name for name, digest in stored.items() if current.get(name, digest) != digest]


def file_digests(texts: Iterable[str]) -> dict[str, str]:
    """A digest of each readable file that these name, by its absolute path."""
    digests = {}
    for text in texts:
        with suppress(OSError, ValueError, RuntimeError):  # most text is no path at all
            path = Path(text).expanduser().absolute()
            if not text.isidentifier() and path.is_file():  # a bare word is a choice
                with path.open("rb") as file:
                    digests[str(path)] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return digests


def edited_since(record: Mapping[str, Any]) -> str:
    """The edited files of a run's result or a checkpoint's entry, as text; empty if none are.

    Of our own modules, only those that have been imported are looked at.
    """
    code, files = record.get("own_code") or {}, record.get("input_files") or {}
    current = {name: digest for name in code if (digest := _digest_of(name))}
    modules = [f"{name} ({_file_of(name)})" for name in edited_modules(code, current)]
    return ", ".join(modules + edited_modules(files, file_digests(files)))


def warn_if_edited(record: Mapping[str, Any]) -> None:
    if edited := edited_since(record):
        warnings.warn(f"{edited} has been edited since these weights were trained", stacklevel=2)
