"""A user's image files, labelled by tables as Kaggle and Hugging Face ship them."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.files import has_image_suffix, images_below
from orthores.formats.images.label_table import Row, read_rows
from orthores.formats.images.labels import Columns, NoColumn, labelled
from orthores.formats.images.splits import ImageFiles, SplitReaders
from orthores.formats.split_names import split_named, split_of_file, split_of_folder


def find_tabled(root: Path, tables: Sequence[Path], columns: Columns) -> SplitReaders:
    """Every table is read here, since one may hold several splits."""
    finder = _ImageFinder(root)
    origins: dict[str, Path] = {}
    rows_of: dict[str, dict[str, Row]] = defaultdict(dict)  # by split and path
    for table, rows in _usable(root, tables, columns).items():
        named_for = split_of_file(table, root)
        for row in rows:
            split = named_for if row.split is None else _split_of(row)
            path = finder.find(row, table, split)
            split = split or finder.split_of(path) or "train"
            if origins.setdefault(split, table) != table:
                raise InputError(
                    f"{origins[split]} and {table} could each label the {split} split; choose one "
                    "with data.table",
                    key="data.table",
                )
            first = rows_of[split].setdefault(path, row)
            if first.label != row.label:
                raise InputError(
                    f"{row.where}: {row.image} is labelled {first.label!r} and {row.label!r}, but "
                    "an image has one class"
                )
    for split in sorted(rows_of.keys() - {"train"}):
        if shared := rows_of[split].keys() & rows_of.get("train", {}).keys():
            row = rows_of[split][min(shared)]
            raise InputError(f"{row.where}: {row.image} is in both the train and {split} splits")
    finder.warn_of_unlisted({path for rows in rows_of.values() for path in rows})

    readers = {}
    for split, by_path in rows_of.items():
        paths = sorted(by_path)  # so that sorting the table changes no run
        labels = [by_path[path].label for path in paths]
        readers[split] = partial(labelled, ImageFiles(paths), labels, origin=origins[split])
    return readers


def _usable(root: Path, tables: Sequence[Path], columns: Columns) -> dict[Path, list[Row]]:
    """Other tables may lie beside those of labels, and competitions list test images unlabelled."""
    usable: dict[Path, list[Row]] = {}
    faults: dict[Path, NoColumn] = {}
    for table in tables:
        try:
            usable[table] = read_rows(table, columns)
        except NoColumn as error:
            faults[table] = error
    covered = {split_of_file(table, root) for table in usable} | {"test", None}
    for table, fault in faults.items():
        if not usable or split_of_file(table, root) not in covered:
            raise fault
        warnings.warn(f"{fault}; this table is not used", stacklevel=2)
    return usable


def _split_of(row: Row) -> str:
    if split := split_named(row.split or ""):
        return split
    raise InputError(f"{row.where}: the split is {row.split!r}; expected train, val or test")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _ImageFinder:
    """Tables name an image by a path, perhaps from another machine, a file name, or its stem."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._paths = list(images_below(root))
        self._splits: dict[str, str | None] = {}  # of each folder
        self._by_name: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in self._paths:
            folder, _, name = path.rpartition(os.sep)
            if folder not in self._splits:
                self._splits[folder] = split_of_folder(Path(folder), root)
            parent, name = _folded(folder.rpartition(os.sep)[2]), _folded(name)
            for key in {name, name.rpartition(".")[0] if has_image_suffix(name) else name}:
                self._by_name[key,].append(path)
                self._by_name[parent, key].append(path)
        self._split_folders = set(self._splits.values())

    def split_of(self, path: str) -> str | None:
        return self._splits[path.rpartition(os.sep)[0]]

    def find(self, row: Row, table: Path, split: str | None) -> str:
        parts = [part for part in row.image.replace("\\", "/").split("/") if part not in ("", ".")]
        found = self._by_name.get(tuple(map(_folded, parts[-2:])), [])
        if len(parts) == 1:
            found = [path for path in found if self._is_within_reach(path, split)]
        tail = "".join(os.sep + part for part in parts)
        for is_better in (
            lambda path: path == f"{table.parent}{tail}",
            lambda path: self.split_of(path) == (split or "train"),
            lambda path: tail in (path[-len(tail) :], path.rpartition(".")[0][-len(tail) :]),
        ):
            if len(found) > 1:
                found = list(filter(is_better, found)) or found
        if not found:
            raise InputError(f"{row.where}: the image {row.image!r} is not in {self._root}")
        if len(found) > 1:
            raise InputError(
                f"{row.where}: {row.image!r} could be {found[0]} or {found[1]}; give its path"
            )
        return found[0]

    def _is_within_reach(self, path: str, split: str | None) -> bool:
        """Test images are often numbered as training images are, and must not stand in for them."""
        if split is None:
            return self.split_of(path) != "test" or "train" not in self._split_folders
        return self.split_of(path) in (None, split if split in self._split_folders else "train")

    def warn_of_unlisted(self, listed: set[str]) -> None:
        """A whole test folder without labels is usual, and goes unmentioned."""
        spared = {"test"} - set(map(self.split_of, listed))
        unlisted = [p for p in self._paths if p not in listed and self.split_of(p) not in spared]
        if unlisted:
            warnings.warn(
                f"{len(unlisted):,} image(s) are in no table of labels and are not used, such as "
                f"{unlisted[0]}",
                stacklevel=2,
            )
