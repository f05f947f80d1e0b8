"""Finding a named data set in `data.root` or below it, and never another set in its place."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.files import subfolders
from orthores.formats.images.archives import unpack
from orthores.formats.images.folders import content_of, split_folders
from orthores.formats.images.splits import SplitReaders
from orthores.formats.split_names import is_only_a_split

Finder = Callable[[Path], SplitReaders]

# Longer names first, since each contains the one after it.
_SETS = ("cifar100", "cifar10", "tinyimagenet", "imagenet")
_USUAL_ENDINGS = ("", "200", "1k", "2012", "python", "batchespy", "binary", "batchesbin")
# Folders that Hugging Face and Kaggle put between a set's name and its files.
_WRAPPER = re.compile(r"data|plaintext|clsloc|snapshots|[0-9a-f]{40}")
_MAX_DEPTH = 5


def _plain_name(folder: Path) -> str:
    return re.sub(r"[^a-z0-9]", "", folder.name.lower()).replace("ilsvrc", "imagenet")


@dataclass(frozen=True, kw_only=True)
class Layouts:
    """The ways in which one set is stored."""

    name: str  # one of _SETS
    own_formats: Sequence[Finder] = ()  # whose file names identify the set
    shared_formats: Sequence[Finder]  # which could hold any set
    is_class: Callable[[str], object]
    archives: Sequence[str] = ()

    def find(self, root: Path, *, chosen: bool, cache: Path) -> SplitReaders:
        """Empty if the set is not there. A root that the user has `chosen` is taken on trust."""
        if root.is_file():
            if root.name in self.archives:
                return self.find(unpack(root, cache), chosen=True, cache=cache)
            raise InputError(f"data.root: {root} is a file; expected a folder")
        if not root.is_dir():
            return {}
        found: dict[Path, SplitReaders] = {}
        archives: list[Path] = []
        for folder, trusted in self._candidates(root, chosen, depth=0):
            if found.keys() & folder.parents:
                continue
            if readers := self._recognise(folder, trusted):
                if folder == root:
                    return readers
                found[folder] = readers
            archives += [folder / name for name in self.archives if (folder / name).is_file()]
        if found:
            return found[self._choose(root, list(found))]
        if not archives:
            return {}
        readers = self.find(unpack(archives[0], cache), chosen=True, cache=cache)
        if not readers:
            raise InputError(f"{archives[0]}: does not hold the files that its name promises")
        return readers

    def _candidates(self, folder: Path, trusted: bool, depth: int) -> Iterator[tuple[Path, bool]]:
        yield folder, trusted
        if depth >= _MAX_DEPTH:
            return
        for child in subfolders(folder):
            name = _plain_name(child)
            named_for = next((known for known in _SETS if known in name), None)
            if (
                named_for not in (None, self.name)
                or is_only_a_split(child.name)
                or not _listable(child)
            ):
                continue
            if named_for or _WRAPPER.fullmatch(name):
                yield from self._candidates(child, trusted or bool(named_for), depth + 1)
            elif depth == 0:
                yield child, False

    def _recognise(self, folder: Path, trusted: bool) -> SplitReaders:
        finders = list(self.own_formats)
        if trusted or self._has_our_classes(folder):
            finders += self.shared_formats
        return next((readers for find in finders if (readers := find(folder))), {})

    def _has_our_classes(self, folder: Path) -> bool:
        try:
            splits = split_folders(folder).values()
            names = [child.name for split in splits for child in subfolders(content_of(split))]
        except InputError:  # some other data set's trouble
            return False
        return bool(names) and all(map(self.is_class, names))

    def _choose(self, root: Path, folders: list[Path]) -> Path:
        if len(folders) == 1:
            return folders[0]
        for ending in _USUAL_ENDINGS:
            tops = [(_plain_name(Path(f.relative_to(root).parts[0])), f) for f in folders]
            usual = [folder for top, folder in tops if top == self.name + ending]
            if len(usual) == 1:
                return usual[0]
        raise InputError(
            f"data.root: {root} holds several folders that could be the data set; choose one of "
            + ", ".join(map(str, folders))
        )


def _listable(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)
