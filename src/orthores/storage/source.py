"""What made a run: its settings, its source and its input files, and what has changed since.

Stored source is read and parsed, and never run.
"""

import ast
import copy
import difflib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from orthores.config.identity import Settings
from orthores.errors import DamagedFile, InputError
from orthores.storage.files import atomic_file, check_format_version, checksum
from orthores.storage.upgrades import digest_of_syntax

SOURCE_VERSION = 1
_MAX_UNPACKED_BYTES = 64 << 20
_MAX_NAMED = 8
_UNREADABLE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
)


@dataclass(frozen=True)
class Source:
    """
    Attributes:
        digests: A checksum for each module.
        files: Their text by path, such as `orthores/models/gpt.py`. Empty if it was not kept.
        inputs: For a report, a digest of each input file that went with this code.
    """

    digests: dict[str, str]
    files: dict[str, bytes]
    inputs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, files: dict[str, bytes]) -> "Source":
        files = dict(sorted(files.items()))
        return cls({_module(path): checksum(text) for path, text in files.items()}, files)

    @cached_property
    def id(self) -> str:
        return checksum(json.dumps([[*self.files], self.digests]).encode())

    @cached_property
    def _paths(self) -> dict[str, str]:
        return {_module(path): path for path in self.files}

    def with_texts(self, texts: Mapping[str, bytes]) -> "Source":
        """The same modules, of which some now have these texts."""
        paths = {name: self._paths.get(name) or _path(name) for name in texts}
        return Source.of(self.files | {paths[name]: text for name, text in texts.items()})

    def edits_since(self, old: "Source") -> list[str]:
        """The files that differ in more than comments, docstrings and layout.

        A file that only one side has is no edit: it takes an edit or an option to use it.
        """
        edited = [
            self._paths.get(name) or old._paths.get(name) or _path(name)
            for name, digest in self.digests.items()
            if old.digests.get(name, digest) != digest and not self._forms(name) & old._forms(name)
        ]
        return edited + [
            name for name, now in self.inputs.items() if old.inputs.get(name, now) != now
        ]

    def _forms(self, name: str) -> set[str]:
        text = self.files.get(self._paths.get(name, ""))
        return {self.digests[name], *(() if text is None else _syntax_digests(text))}

    def lines_since(self, old: "Source", labels: tuple[str, str]) -> Iterator[str]:
        """A unified diff of the edited files whose text both sides have."""
        for path in self.edits_since(old):
            if path not in self.files or path not in old.files:
                continue
            before, after = (
                side.files.get(path, b"").decode(errors="replace").splitlines()
                for side in (old, self)
            )
            yield from difflib.unified_diff(before, after, path, path, *labels, lineterm="")


@dataclass(kw_only=True)
class Origin:
    """What made a run, as its result.json and each of its checkpoints hold it.

    Attributes:
        own_code: A digest of each module, as the run began.
        sources: The ids of the archives that have trained it, in order. None is one not kept.
        accepted_sources: Further ones that the user declared to be the same, after it had ended.
        input_files: A digest of each file that its options name.
        basis: Digests that decide which runs' scores compare.
        init_from: What was loaded from the starting checkpoint.
        changes: A sentence for each change since it began, such as another number of ranks.
    """

    settings: Settings
    own_code: dict[str, str]
    sources: list[str | None]
    input_files: dict[str, str]
    basis: dict[str, str]
    accepted_sources: list[str] = field(default_factory=list)
    init_from: dict[str, Any] | None = None
    changes: list[str] = field(default_factory=list)

    @classmethod
    def stored_in(cls, entries: Mapping[str, Any]) -> "Origin":
        stored = {part.name: copy.copy(entries[part.name]) for part in fields(cls)}
        stored["settings"] = Settings.stored_in(entries)
        return cls(**stored)

    def as_entries(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self)) | self.settings.as_entries()

    def note_edits(self, edits: Mapping[str, Any], event: str) -> None:
        """`edits` has the digest that each edited file or input has now."""
        self.input_files |= {name: edits[name] for name in self.input_files.keys() & edits.keys()}
        self.changes.append(f"{event} after a change to {listed(edits)}.")

    def accept(self, source: Source, edits: Mapping[str, Any]) -> None:
        """Record that a run which has ended stands for this code and these inputs too."""
        self.accepted_sources.append(source.id)
        self.note_edits(edits, "The ended run was declared to be the same")

    def read_sources(self, folder: Path) -> tuple[list[Source], list[str]]:
        """What the run began with and then went on under, and what of that could not be read.

        Without its archive, the first is still known by its digests.
        """
        sources, problems = [Source(self.own_code, {})], []
        for index, id in enumerate(self.sources):
            try:
                if id is not None:
                    sources[index:] = [read_source(folder, id)]
            except InputError as error:
                problems.append(f"{error}; without it, a changed comment counts as an edit")
        return sources, problems


def _path(module: str) -> str:
    return f"{module.replace('.', '/')}.py"


def _module(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


@lru_cache(maxsize=1024)
def _syntax_digests(text: bytes) -> tuple[str, ...]:
    """Without comments or layout, and then without docstrings too."""
    try:
        tree = ast.parse(text)
        with_docstrings = digest_of_syntax(tree)
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body = node.body[ast.get_docstring(node) is not None :]
        return with_docstrings, checksum(ast.dump(tree).encode())
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # as halfway through an edit
        return ()


def listed(paths: Collection[str]) -> str:
    """For a message. The user's own come first, since an upgrade changes many of ours."""
    first = sorted(paths, key=lambda path: (path.startswith("orthores/"), path))[:_MAX_NAMED]
    more = len(paths) - len(first)
    return ", ".join(first) + (f" and {more} more" if more else "")


def write_source(folder: Path, source: Source) -> None:
    """Write `ID.zip`."""
    folder.mkdir(exist_ok=True)
    with atomic_file(folder / f"{source.id}.zip") as file:
        file.write(_packed(tuple(source.files.items())))


@lru_cache(maxsize=1)  # one process may launch many runs
def _packed(files: tuple[tuple[str, bytes], ...]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = json.dumps({"format_version": SOURCE_VERSION, "base": None}).encode()
        for path, text in files:
            archive.writestr(zipfile.ZipInfo(path), text, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def read_source(folder: Path, id: str, *, whole: bool = False) -> Source:
    """An archive may hold only what differs from a `base`, which must itself be `whole`."""
    if not re.fullmatch("[0-9a-f]{16}", str(id)):
        raise DamagedFile(f"{folder}: {id!r} names no stored source")
    path = folder / f"{id}.zip"
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(archive.comment)
            version, base = header["format_version"], header["base"]
            if sum(entry.file_size for entry in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError(f"more than the limit of {_MAX_UNPACKED_BYTES >> 20} MiB")
            files = {name: archive.read(name) for name in archive.namelist()}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except _UNREADABLE as error:
        raise DamagedFile(f"{path}: is damaged ({error})") from error
    check_format_version(path, version, SOURCE_VERSION)
    earlier = read_source(folder, base, whole=True).files if base and not whole else {}
    source = Source.of(earlier | files)
    if source.id != id:
        raise DamagedFile(f"{path}: is damaged or was edited (its checksum does not match)")
    return source
