"""A copy of the code as a sweep found it, with which all of the sweep's runs train."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path

from orthores.storage.files import atomic_file, write_json
from orthores.storage.imports import current_text, find_module, imports_in, is_library
from orthores.storage.source import Source

_PACKAGE = Path(__file__).parents[1]
_STARTER = "orthores/studies/tethered.py"


@dataclass(frozen=True)
class FrozenCode:
    """
    Attributes:
        origins: Where each module's file lies. It keeps that `__file__`, to find its own data.
    """

    source: Source
    origins: dict[str, str]

    @classmethod
    def as_it_stands(cls, own_modules: Collection[str]) -> "FrozenCode":
        """All of this package, and the user's modules with any that they may import later."""
        ours = (path.relative_to(_PACKAGE.parent) for path in _PACKAGE.rglob("[!.]*.py"))
        waiting = {".".join(path.with_suffix("").parts).removesuffix(".__init__") for path in ours}
        waiting.update(own_modules)
        files, origins, seen = {}, {}, {"", "__main__"}
        while waiting := waiting - seen:
            name = waiting.pop()
            seen.add(name)
            spec = _own_spec(name, own_modules)
            if spec is None or (text := current_text(name)) is None:
                continue
            is_package = spec.submodule_search_locations is not None
            files[name.replace(".", "/") + ("/__init__.py" if is_package else ".py")] = text
            origins[name] = os.path.abspath(str(spec.origin))  # noqa: PTH100 (links must stay)
            waiting.add(name.rpartition(".")[0])
            for module, taken in imports_in(text, spec.parent or ""):
                waiting |= {module, f"{module}.{taken}".rstrip(".")}
        return cls(Source.of(files), origins)

    @contextmanager
    def written_in(self, out: Path) -> Iterator[list[str]]:
        """Gives the words that start orthores from the copy, which goes once no job needs it."""
        folder = out.resolve() / ".code" / self.source.id
        for name, text in self.source.files.items():
            path = folder / name
            if not path.exists():  # a queued job may be reading it
                path.parent.mkdir(parents=True, exist_ok=True)
                with atomic_file(path) as file:
                    file.write(text)
        write_json(folder / "origins.json", self.origins)
        try:
            # -P keeps the starter's own folder off the module path.
            yield [sys.executable, "-P", str(folder / _STARTER)]
        finally:
            if not any(out.rglob("seed_*.job")):
                shutil.rmtree(folder, ignore_errors=True)


def _own_spec(name: str, own_modules: Collection[str]) -> ModuleSpec | None:
    """None for a library's module. Asking for its package first spares a search within it."""
    package = name.partition(".")[0]
    top = find_module(package)
    place = top and (top.origin or next(iter(top.submodule_search_locations or ()), None))
    if not place or (is_library(Path(place)) and package not in ("orthores", *own_modules)):
        return None
    return find_module(name)
