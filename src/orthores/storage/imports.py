"""The source that some classes stand on, found as a compiler finds it: by following imports.

No folder is searched, so a file that nothing imports is never read.
"""

import ast
import inspect
import os
import sys
import sysconfig
import textwrap
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from orthores.errors import InputError
from orthores.storage.source import Source, listed
from orthores.version import IMPORTED_AT

_PYTHON = tuple(sysconfig.get_path(part) + os.sep for part in ("stdlib", "platstdlib", "scripts"))
UNSAVED = "__notebook__"  # the module name under which definitions without a file are stored
_CONSTANTS = (bool, int, float, str, tuple, list, dict)

# Each module's text when it was first asked for. A reload gives a module a new spec.
_first_read: dict[str, tuple[object, bytes]] = {}


def imported_source(
    definitions: Iterable[Any],
    modules: Iterable[str] = (),
    *,
    ours: Collection[str] = (),
    only_listed_in: Collection[str] = (),
    packages: Collection[str] = (),
) -> Source:
    """The user's modules that these classes and functions have imported, and some of ours.

    Args:
        modules: Further ones to start from.
        ours: The modules of orthores that count, if they are reached.
        only_listed_in: Modules of orthores that import others of ours only to offer them by name.
        packages: Installed packages that count as the user's.
    """
    homes = {
        part: getattr(part, "__module__", None) or ""
        for item in definitions
        for part in getattr(item, "__mro__", [item])
    }
    unsaved = _Unsaved(part for part, home in homes.items() if _has_no_file(home))
    files = {f"{UNSAVED}.py": unsaved.text} if unsaved.text else {}
    waiting = {*homes.values(), *modules, *unsaved.modules}
    seen = set()
    while waiting:
        name = waiting.pop()
        seen.add(name)
        package, module = name.partition(".")[0], sys.modules.get(name)
        path = _file_of(module)
        if module is None or path is None:
            continue
        # A library may write modules of its own elsewhere, as torch.compile does into its cache.
        package_path = _file_of(sys.modules.get(package)) or path
        is_users = package in packages or not (is_library(path) or is_library(package_path))
        if name in ours if package == "orthores" else is_users:
            text = imported_text(name, module, path)
            stem = name.replace(".", "/")
            files[f"{stem}/__init__.py" if path.stem == "__init__" else f"{stem}.py"] = text
            found = set(_modules_behind(text, vars(module).get("__package__") or ""))
            if name in only_listed_in:
                found.difference_update(ours)
            waiting |= {*found, name.rpartition(".")[0]} - seen
    return Source.of(files)


def is_library(path: Path) -> bool:
    """launches.json has the versions of those."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or str(path).startswith(_PYTHON)


def _file_of(module: object) -> Path | None:
    """In a sweep's run, the loader reads the copy that the sweep began with."""
    attributes = getattr(module, "__dict__", {})
    file = getattr(attributes.get("__loader__"), "path", None) or attributes.get("__file__")
    return Path(file) if isinstance(file, str) and file.endswith(".py") else None


def imports_in(text: bytes, package: str) -> Iterator[tuple[str, str]]:
    """The module of each import statement, with the name that it takes from there, if any."""
    for module, name in _import_statements(text):
        with suppress(ImportError):  # a relative import that leaves its package
            yield resolve_name(module, package), name


@lru_cache(maxsize=1024)
def _import_statements(text: bytes) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    try:
        waiting: list[Any] = [ast.parse(text)]
    except (SyntaxError, ValueError):  # as halfway through an edit
        return found
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Import):
            found += [(alias.name, "") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [("." * node.level + (node.module or ""), a.name) for a in node.names]
        for block in "body", "orelse", "finalbody", "handlers", "cases":
            waiting += getattr(node, block, ())
    return found


def _modules_behind(text: bytes, package: str) -> Iterator[str]:
    """Those that a text imports, and those that define the names which it takes from them."""
    for module, name in imports_in(text, package):
        yield from (module, f"{module}.{name}")
        taken = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if isinstance(taken, type | FunctionType):
            yield taken.__module__


# The text that a module has in this process, which a file may no longer have.


def imported_text(name: str, module: ModuleType, path: Path) -> bytes:
    if name not in _first_read or _first_read[name][0] is not (module.__spec__ or module):
        text = path.read_bytes()
        may_be_newer = not name.startswith("orthores.") or path.stat().st_mtime > IMPORTED_AT
        if may_be_newer and not _has_functions_of(text, module, path):
            raise _outdated([path.name])
        _first_read[name] = module.__spec__ or module, text
    return _first_read[name][1]


def current_text(name: str) -> bytes | None:
    """A module's text as imported, or else as an import would find it. Nothing is run."""
    module = sys.modules.get(name)
    if module and (path := _file_of(module)):
        return imported_text(name, module, path)
    spec = find_module(name)
    return Path(spec.loader.path).read_bytes() if _is_source(spec) else None  # type: ignore[union-attr]


def find_module(name: str) -> ModuleSpec | None:
    """`importlib.util.find_spec` would import the packages above it."""
    parent, places = name.rpartition(".")[0], None
    if parent:
        above = getattr(sys.modules.get(parent), "__spec__", None) or find_module(parent)
        if not (above and above.submodule_search_locations):
            return None
        places = list(above.submodule_search_locations)
    for finder in sys.meta_path:
        with suppress(KeyError):  # a namespace package looks for its parent among the imported
            if spec := finder.find_spec(name, places):
                return spec
    return None


def _is_source(spec: ModuleSpec | None) -> bool:
    return isinstance(spec and spec.loader, SourceFileLoader)


def require_as_on_disk(source: Source) -> None:
    """A notebook keeps running a module that it imported before an edit."""
    paths = {name: _file_of(sys.modules.get(name)) for name in source.digests}
    on_disk = source.with_texts(
        {name: path.read_bytes() for name, path in paths.items() if path and path.exists()}
    )
    if edited := on_disk.edits_since(source):
        raise _outdated(edited)


def _outdated(files: list[str]) -> InputError:
    return InputError(
        f"{listed(files)} has been edited since this process imported it, so the edit would not "
        "count; restart the kernel or the program"
    )


def _has_functions_of(text: bytes, module: ModuleType, path: Path) -> bool:
    """Whether the module's functions are those that its file would give now."""
    if type(module.__loader__) is not SourceFileLoader:  # another may rewrite them, as pytest's
        return True
    try:
        compiled = compile(text, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    written: dict[str, list[str]] = {}
    for code in _codes_in(compiled):
        written.setdefault(code.co_qualname, []).append(_instructions(code))
    holders = [module, *(item for item in vars(module).values() if isinstance(item, type))]
    codes = (function.__code__ for holder in holders for function in _functions_of(holder))
    return all(
        _instructions(code) in written[code.co_qualname]
        for code in codes
        if code.co_filename == str(path) and code.co_qualname in written
    )


def _functions_of(holder: object) -> Iterator[FunctionType]:
    for member in list(vars(holder).values()):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif isinstance(member, property):
            member = member.fget
        if isinstance(member, FunctionType):
            wrapped = inspect.unwrap(member)
            yield wrapped if isinstance(wrapped, FunctionType) else member


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _instructions(code: CodeType) -> str:
    """What a function does, without its place in its file."""

    def shown(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return _instructions(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant

    return repr((code.co_code.hex(), code.co_names, [*map(shown, code.co_consts)]))


# Classes that no file holds.


def _has_no_file(module: str) -> bool:
    attributes = getattr(sys.modules.get(module), "__dict__", {})
    is_built_in = attributes.get("__spec__") is not None and module != "__main__"
    return not (is_built_in or str(attributes.get("__file__")).endswith(".py"))


class _Unsaved:
    """The definitions of a notebook or a prompt, with those that they use in turn.

    Attributes:
        modules: The modules that they use.
    """

    def __init__(self, definitions: Iterable[Any]) -> None:
        self.modules: set[str] = set()
        self._parts: dict[str, str] = {}
        self._seen: set[int] = set()
        for definition in definitions:
            self._add("", definition)

    @property
    def text(self) -> bytes:
        return "".join(f"# {name}\n{part}\n" for name, part in sorted(self._parts.items())).encode()

    def _add(self, name: str, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, _CONSTANTS):
            with suppress(ValueError, SyntaxError):  # it holds objects
                self._parts[name] = f"{name} = {ast.literal_eval(repr(value))!r}\n"
        elif not isinstance(value, type | FunctionType):
            self._add(name, type(value))
        elif not _has_no_file(value.__module__):
            self.modules.add(value.__module__)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, type):
                self._add_class(value)
            else:
                self._add_function(value)

    def _add_class(self, cls: type) -> None:
        bases = ", ".join(base.__name__ for base in cls.__bases__)
        self._parts[cls.__qualname__] = f"class {cls.__name__}({bases}): ...\n"
        for part in *cls.__bases__, *_functions_of(cls):
            self._add("", part)
        for name, value in vars(cls).items():
            if not name.startswith("__"):
                self._add(f"{cls.__name__}.{name}", value)

    def _add_function(self, function: FunctionType) -> None:
        try:
            text = textwrap.dedent(inspect.getsource(function))
        except OSError:  # a prompt keeps no text
            text = f"{_instructions(function.__code__)!r}\n"
        self._parts[function.__qualname__] = text
        for code in _codes_in(function.__code__):
            for name in function.__globals__.keys() & code.co_names:
                self._add(name, function.__globals__[name])
