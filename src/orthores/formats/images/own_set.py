"""A user's own set: class folders, files with tables of labels, parquet or arrays."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.files import files_ending, has_images, listed, subfolders
from orthores.formats.images import folders
from orthores.formats.images.arrays import find_arrays
from orthores.formats.images.labels import Columns, NoColumn, Row, read_rows
from orthores.formats.images.parquet import find_own_parquet, image_columns
from orthores.formats.images.splits import ImageFiles, SplitReaders
from orthores.formats.images.tabled import find_tabled, image_id
from orthores.formats.split_names import Declared, declared_paths, split_of_file

_TABLES = (".csv", ".tsv", ".jsonl", ".parquet")
# These may hold labels or images, but are not read unless data.table names one of text.
_UNREAD = (".txt", ".json", ".xlsx", ".xls", ".npy", ".h5", ".hdf5", ".mat", ".pkl", ".pt")
_PACKED = (".arrow", ".zip", ".tar", ".gz", ".tgz")
_MAX_DEPTH = 3

_Files = Mapping[Path, str | None]  # each with the split that it is named or declared for


@dataclass
class OwnSet:
    """`notes` gathers a line for each thing that is left out."""

    root: Path
    columns: Columns
    encoding: str
    cache: Path
    notes: list[str] = field(default_factory=list)

    def find(self, table: str | None, declared: Declared | None) -> SplitReaders:
        if self.root.is_file():
            self.root, file = self.root.parent, self.root
            return self._from_files({file: None})
        if declared:
            return self._as_declared(declared_paths(self.root, declared))
        if table:
            return self._from_tables(self._with_other_splits(self.root / Path(table).expanduser()))
        folder = folders.data_folder(self.root)
        if self.columns == Columns() and folders.has_class_folders(folder):
            return self._from_folders(folder)
        found = list(_search(self.root, _MAX_DEPTH))
        if readers := self._from_files(self._named(found), may_hold_none=True):
            return readers
        if found and not (folders.has_class_folders(folder) and self.columns == Columns()):
            raise InputError(
                f"data.root: {self.root} holds no class folders, table of labels with its images, "
                f"parquet or .npz.\nPassed over: {listed(found, 4)}. A table of text can be named "
                "with data.table, and an archive must be unpacked; for other formats, see "
                '"Adding a data set" in docs/data.md.'
            )
        return folders.find_own_folders(folder, self.cache, self.notes)  # one class may be scored

    def _as_declared(self, places: dict[Path, str]) -> SplitReaders:
        if not any(map(Path.is_dir, places)):
            return self._from_files(places)
        if len(places) > len({*places.values()}):
            raise InputError("data.splits: give each split one folder of classes, or only files")
        read = partial(folders.read_class_folders, cache=self.cache, without=places)
        return {split: partial(read, place, split) for place, split in places.items()}

    def _named(self, files: list[Path]) -> _Files:
        """A competition's submissions list the same images, with labels that are made up."""
        files = [path for path in files if path.suffix.lower() in (*_TABLES, ".npz")]
        if aside := [path for path in files if "submission" in path.name.lower()]:
            self.notes.append(f"left out: {listed(aside)}")
        return {path: split_of_file(path, self.root) for path in files if path not in aside}

    def _from_files(self, files: _Files, *, may_hold_none: bool = False) -> SplitReaders:
        def ending(*suffixes: str) -> _Files:
            return {path: files[path] for path in files if path.suffix.lower() in suffixes}

        packed = {p: s for p, s in ending(".parquet").items() if image_columns(p, self.columns)}
        if packed:
            return find_own_parquet(packed, self.columns, self.notes)
        if ending(*_TABLES) and has_images(self.root):
            return self._from_tables(ending(*_TABLES))
        if not (ending(".npz") or may_hold_none):
            problem = "is no table of labels with its images, parquet or .npz"
            raise InputError(f"data.root: {listed(list(files))} {problem}")
        return find_arrays(ending(".npz"), self.columns, self.notes)

    def _with_other_splits(self, table: Path) -> _Files:
        """The named table. One that is named for a split keeps those of the other splits."""
        if not table.exists():
            raise InputError(f"data.table: {table} does not exist", key="data.table")
        if table.suffix.lower() in (".xlsx", ".xls"):
            raise InputError(f"data.table: {table} is a workbook; save it as CSV", key="data.table")
        own = split_of_file(table, self.root)
        alike = [path for path in _search(self.root, _MAX_DEPTH) if path.suffix == table.suffix]
        others = self._named([path for path in alike if path != table]) if own else {}
        return {table: own} | {p: split for p, split in others.items() if split not in (None, own)}

    def _read_tables(self, files: _Files) -> tuple[dict[Path, list[Row]], dict[Path, NoColumn]]:
        """Other tables may lie beside those of labels, and test images may be listed unlabelled."""
        tables, faults = {}, {}
        for table in files:
            try:
                tables[table] = read_rows(table, self.columns, self.encoding)
            except NoColumn as error:
                faults[table] = error
        return tables, faults

    def _from_tables(self, files: _Files) -> SplitReaders:
        tables, faults = self._read_tables(files)
        for table, fault in faults.items():
            if not tables or files[table] not in (None, "test", *map(files.get, tables)):
                raise fault
            self.notes.append(f"left out: {fault}")
        return find_tabled(self.root, tables, files, self.notes)

    def _from_folders(self, folder: Path) -> SplitReaders:
        """Images in `part_1` and `part_2` beside a table would pass for two classes."""
        readers = folders.find_own_folders(folder, self.cache, self.notes)
        splits = folders.split_folders(folder) if folders.has_split_folders(folder) else {}
        places = dict.fromkeys([self.root, folder, *splits.values()])
        files = self._named([path for place in places for path in files_ending(place, _TABLES)])
        tables, _ = self._read_tables(files)
        classes = _classes_by_image(readers) if tables else {}
        for table, rows in tables.items():
            for row in rows:
                found = classes.get(image_id(row.image), {row.label})
                if row.label not in found or not (splits or (row.split or files[table]) is None):
                    raise InputError(
                        f"{row.where}: this table and the folders give {row.image} other classes "
                        "or splits; choose the table with data.table, or the folders with "
                        "data.splits, as in --data.splits.train .",
                        key="data.table",
                    )
        if files:
            self.notes.append(f"left out, since the folders give the classes: {listed([*files])}")
        return readers


def _classes_by_image(readers: SplitReaders) -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for split in (read() for read in readers.values()):
        assert isinstance(split.images, ImageFiles)
        for path, label in zip(split.images.names, split.labels.tolist(), strict=True):
            found.setdefault(image_id(path.replace(os.sep, "/")), set()).add(split.classes[label])
    return found


def _search(folder: Path, depth: int) -> Iterator[Path]:
    yield from files_ending(folder, (*_TABLES, ".npz", *_UNREAD, *_PACKED))
    for child in subfolders(folder) if depth else []:
        with suppress(InputError):  # a folder that cannot be listed, and may not be needed
            yield from _search(child, depth - 1)
