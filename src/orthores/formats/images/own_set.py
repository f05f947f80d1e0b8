"""Telling how a user's own set is stored: as class folders, tables, parquet or arrays."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.files import files_ending, images_below, subfolders
from orthores.formats.images.arrays import find_arrays
from orthores.formats.images.folders import find_own_folders, likely_classes, split_folders
from orthores.formats.images.label_table import read_rows
from orthores.formats.images.labels import Columns, NoColumn
from orthores.formats.images.parquet import find_own_parquet, image_columns
from orthores.formats.images.splits import SplitReaders
from orthores.formats.images.tabled import find_tabled
from orthores.formats.split_names import split_of_file, without_split

_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
# These may hold labels or images, but are not read unless data.table names one of text.
_UNREAD = (".txt", ".json", ".xlsx", ".xls", ".npy", ".h5", ".hdf5", ".mat", ".pkl", ".pt")
_PACKED = (".arrow", ".zip", ".tar", ".gz", ".tgz")
# Such a file may list the same images for another purpose, so it yields to any other set of labels.
_ASIDE = re.compile("submission|readme|licen[cs]e", re.IGNORECASE)
_MAX_DEPTH = 3


def find_own_set(
    root: Path,
    table: str | None,
    columns: Columns,
    cache: Path,
    check_classes: Callable[[list[str]], None],
) -> SplitReaders:
    """Class folders come first, unless the user has named a table or a column."""
    asks_for_table = table is not None or columns != Columns()
    if root.is_dir() and not asks_for_table and (classes := likely_classes(root)):
        _warn_of_other_labels(_search(root, depth=1 if split_folders(root) else 0), classes)
        return find_own_folders(root, cache)

    folder = root if root.is_dir() else root.parent
    files = list(_search(root, _MAX_DEPTH)) if root.is_dir() else [root]
    if table is not None:
        return find_tabled(folder, _with_other_splits(table, folder, files), columns)
    if readers := _find_in_files(folder, files, columns):
        return readers
    try:
        if not root.is_dir() or asks_for_table:
            problem = "holds no" if root.is_dir() else "is a file, and no"
            raise InputError(
                f"data.root: {root} {problem} table of labels with its images, parquet or .npz"
            )
        readers = find_own_folders(root, cache)  # a single class may be scored
        if files:  # a fault is found here, where the files can be named with it
            check_classes(next(iter(readers.values()))().classes)
    except InputError as error:
        if not files:
            raise
        names = ", ".join(str(path.relative_to(folder)) for path in files[:4])
        raise InputError(
            f"{error}\nPassed over: {names}. A table of text can be named with data.table, and an "
            'archive must be unpacked; for other formats, see "Adding a data set" in docs/data.md.',
            key=error.key,
        ) from None
    return readers


def _search(folder: Path, depth: int) -> Iterator[Path]:
    for path in files_ending(folder, (*_TABLES, ".npz", *_UNREAD, *_PACKED)):
        if without_split(path.stem) != "samplesubmission":  # Kaggle's, whose labels are made up
            yield path
    for child in subfolders(folder) if depth else ():
        with suppress(InputError):  # a folder that cannot be listed, and may not be needed
            yield from _search(child, depth - 1)


def _ending(files: Iterable[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def _find_in_files(root: Path, files: list[Path], columns: Columns) -> SplitReaders:
    """Empty if they hold no set."""
    if aside := [path for path in _ending(files, *_TABLES, ".npz") if _ASIDE.search(path.name)]:
        with suppress(NoColumn):
            if readers := _find_in_files(root, [f for f in files if f not in aside], columns):
                _warn_of_unused(aside)
                return readers
    if packed := [path for path in _ending(files, ".parquet") if image_columns(path, columns)]:
        return find_own_parquet(root, packed, columns)
    if (tables := _ending(files, *_TABLES)) and any(images_below(root)):
        return find_tabled(root, tables, columns)
    return find_arrays(root, _ending(files, ".npz"), columns)


def _with_other_splits(name: str, root: Path, files: list[Path]) -> list[Path]:
    """The named table. One that is named for a split keeps those of the other splits."""
    table = root / Path(name).expanduser()
    if not table.exists():
        raise InputError(f"data.table: {table} does not exist", key="data.table")
    if table.suffix.lower() in (".xlsx", ".xls"):
        raise InputError(f"data.table: {table} is a workbook; save it as CSV")
    own = split_of_file(table, root)
    alike = _ending(files, table.suffix.lower()) if own else []
    others = [path for path in alike if split_of_file(path, root) not in (None, own)]
    unlike = (path for path in others if without_split(path.name) != without_split(table.name))
    aside = [path for path in unlike if _ASIDE.search(path.name)]
    _warn_of_unused(aside)
    return [table, *(path for path in others if path not in aside)]


def _warn_of_unused(aside: list[Path]) -> None:
    for path in aside:
        warnings.warn(
            f"{path}: is not used, since other files give the labels; if it has labels too, "
            "rename it, or choose it with data.table",
            stacklevel=2,
        )


def _warn_of_other_labels(files: Iterable[Path], folders: list[Path]) -> None:
    """Images in `part_1` and `part_2` beside a table would pass for two classes."""
    for table in _ending(files, ".csv", ".tsv", ".jsonl"):
        with suppress(InputError):  # then it is no table of labels
            with warnings.catch_warnings(action="ignore"):
                rows = read_rows(table, Columns())
            labels, names = {row.label for row in rows}, {folder.name for folder in folders}
            if len(rows) > len(labels) and not labels & names:
                warnings.warn(
                    f"{table}: is not used, since the folders give the classes "
                    f"({', '.join(sorted(names)[:4])}); to use its labels, set data.table",
                    stacklevel=2,
                )
                return
