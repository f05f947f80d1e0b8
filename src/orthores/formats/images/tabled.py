"""A user's image files, labelled by tables as Kaggle and Hugging Face ship them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.files import has_image_suffix, images_below
from orthores.formats.images.labels import Row, labelled
from orthores.formats.images.splits import ImageFiles, SplitReaders
from orthores.formats.split_names import doubtful_split, split_named, split_of_folder


def find_tabled(
    root: Path,
    tables: Mapping[Path, list[Row]],
    splits: Mapping[Path, str | None],
    notes: list[str],
) -> SplitReaders:
    """`splits` has the split of each table that is named or declared for one."""
    finder, split_in_cell = _ImageFinder(root), cache(split_named)
    origins: dict[str, Path] = {}
    rows_of: dict[str, dict[str, Row]] = defaultdict(dict)  # by split and path
    for table, rows in tables.items():
        for row in rows:
            split = splits[table] if row.split is None else split_in_cell(row.split)
            if split is None and row.split is not None:
                fault = f"the split is {row.split!r}; expected train, val or test"
                raise InputError(f"{row.where}: {fault}")
            if split == "train" and splits[table] not in (None, "train"):
                raise doubtful_split(row.where, f"would be trained on, in a {splits[table]} table")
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
    if unlisted := finder.paths.difference(*rows_of.values()):
        notes.append(f"left out: {len(unlisted):,} image(s) in no table, such as {min(unlisted)}")

    readers = {}
    for split, by_path in rows_of.items():
        paths = sorted(by_path)  # so that sorting the table changes no run
        labels = [by_path[path].label for path in paths]
        readers[split] = partial(labelled, ImageFiles(paths), labels, origin=origins[split])
    return readers


def image_id(name: str) -> str:
    """Tables name an image by its path or its file, with or without the suffix."""
    name = _folded(name.replace("\\", "/").rpartition("/")[2])
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _ImageFinder:
    """A path in a table may be from another machine, so it is matched from its end."""

    def __init__(self, root: Path) -> None:
        self._root, self.paths = root, set(images_below(root))
        self._by_id: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.paths):
            self._by_id[image_id(path)].append(path)
        folders = {path.rpartition(os.sep)[0] for path in self.paths}
        self._splits = {folder: split_of_folder(Path(folder), root) for folder in folders}
        self._split_folders = set(self._splits.values())

    def split_of(self, path: str) -> str | None:
        return self._splits[path.rpartition(os.sep)[0]]

    def find(self, row: Row, table: Path, split: str | None) -> str:
        parts = [part for part in row.image.replace("\\", "/").split("/") if part not in ("", ".")]
        steps = [os.sep + part for part in parts]
        ending, tail = _folded("".join(steps[-2:])), "".join(steps)
        found = [p for p in self._by_id.get(image_id(row.image), ()) if _ends(_folded(p), ending)]
        if len(parts) == 1 or split == "train":
            found = [path for path in found if self._is_within_reach(path, split)]
        for is_better in (
            lambda path: path == f"{table.parent}{tail}",
            lambda path: self.split_of(path) == (split or "train"),
            lambda path: _ends(path, tail),
        ):
            if len(found) > 1:
                found = list(filter(is_better, found)) or found
        if not found:
            place = "among the training images of" if split == "train" else "in"
            raise InputError(f"{row.where}: the image {row.image!r} is not {place} {self._root}")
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


def _ends(path: str, ending: str) -> bool:
    return path.endswith(ending) or path.rpartition(".")[0].endswith(ending)
