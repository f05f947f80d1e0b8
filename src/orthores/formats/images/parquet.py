"""Images in Hugging Face parquet files. A split's encoded images are held in memory."""

import json
import re
import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pyarrow import types

from orthores.errors import InputError
from orthores.formats.cache import entry_name
from orthores.formats.files import files_named, read_file, regular_size, stamp_files
from orthores.formats.images.labels import Columns, NoColumn, class_name, labelled
from orthores.formats.images.splits import MAX_HELD_BYTES, EncodedImages, Split, SplitReaders
from orthores.formats.split_names import split_called, split_of_file
from orthores.formats.tables import open_parquet, parquet_schema, read_parquet_column

_MISSPELT = {"cra": "crab"}  # in the metadata of some copies of CIFAR-100
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)")


def find_parquet(folder: Path, *, classes: Sequence[str] = ()) -> SplitReaders:
    """A published set. `classes` names the labels of files whose metadata does not."""
    files: dict[str, list[Path]] = defaultdict(list)
    for path in files_named(folder, "*.parquet"):
        if split := split_called(re.split(r"[-_.]", path.name)[0]):
            files[split].append(path)
    return {split: partial(_read_published, paths, classes) for split, paths in files.items()}


def find_own_parquet(root: Path, files: Sequence[Path], columns: Columns) -> SplitReaders:
    """A user's set, with any columns and at any depth."""
    by_split: dict[str | None, list[Path]] = defaultdict(list)
    for path in files:
        by_split[split_of_file(path, root)].append(path)
    if None in by_split and len(by_split) > 1:
        others = by_split.pop(None)
        warnings.warn(f"{others[0]}: is named for no split, and is not used", stacklevel=2)
    shards = {split or "train": paths for split, paths in by_split.items()}
    for split, paths in shards.items():
        _check_is_one_set(split, paths)
    if "test" in shards and len(shards) > 1 and not _has_labels(shards["test"][0], columns):
        warnings.warn(f"{shards.pop('test')[0]}: has no labels, and is not used", stacklevel=2)
    return {split: partial(_read_own, paths, columns) for split, paths in shards.items()}


def _check_is_one_set(split: str, paths: list[Path]) -> None:
    if len(folders := sorted({str(path.parent) for path in paths})) > 1:
        raise InputError(
            f"data.root: {folders[0]} and {folders[1]} each hold a {split} split; choose one"
        )
    if sum(map(regular_size, paths)) > MAX_HELD_BYTES:
        raise InputError(f"{paths[0]}: the {split} split is past the limit of 16 GiB of parquet")
    if (shard := _SHARD.match(paths[0].stem)) and int(shard[3]) != len(paths):
        warnings.warn(
            f"{paths[0]}: the {split} split has {int(shard[3])} files by this name, but "
            f"{len(paths)} are used",
            stacklevel=2,
        )


def image_columns(path: Path, columns: Columns) -> list[str]:
    """The columns that hold encoded images. A file with none may be a table of labels."""
    schema = parquet_schema(path)
    names = [columns.image] if columns.image in schema.names else schema.names
    return [
        field.name
        for field in schema
        if field.name in names and field.name != columns.label
        if types.is_binary(field.type)
        or types.is_large_binary(field.type)
        or (types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _read_labels(path: Path, columns: Columns) -> tuple[list[tuple[str, Any]], list[str]]:
    """A file's labels after their places, and the names that it declares for their numbers."""
    schema = parquet_schema(path)
    column = columns.pick_label(schema.names, path)
    try:
        declared = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    except (KeyError, TypeError, ValueError):
        declared = []
    return list(read_parquet_column(path, column)), [str(name) for name in declared]


def _has_labels(path: Path, columns: Columns) -> bool:
    """Hugging Face gives -1 to the images of a test split whose labels are secret."""
    try:
        return any(label not in (None, -1) for _, label in _read_labels(path, columns)[0])
    except NoColumn:
        return False


def _read_own(paths: list[Path], columns: Columns) -> Split:
    names = []
    for path in paths:
        labels, classes = _read_labels(path, columns)
        for where, label in labels:
            if classes and isinstance(label, int):
                if not 0 <= label < len(classes):
                    raise InputError(f"{where}: has label {label}, outside 0 to {len(classes) - 1}")
                label = classes[label]
            names.append(class_name(label, where))
    return labelled(_ParquetImages(paths, columns), names, origin=paths[0])


def _read_published(paths: list[Path], classes: Sequence[str]) -> Split:
    """Unlike a user's set, it has all of its classes even where only some have images."""
    column = "fine_label" if "fine_label" in parquet_schema(paths[0]).names else "label"
    labels = []
    for path in paths:
        rows, declared = _read_labels(path, Columns(label=column))
        classes = [_MISSPELT.get(name, name) for name in declared] or classes
        if unlabelled := [where for where, label in rows if label in (None, -1)]:
            raise InputError(f"{unlabelled[0]}: has no label")
        labels += [label for _, label in rows]
    images = _ParquetImages(paths, Columns())
    if all(isinstance(label, str) for label in labels):
        return Split.of_names(images, labels, origin=paths[0])
    if not classes:  # padded, so that the names sort as the numbers do
        return Split.of_names(images, [f"{label:04}" for label in labels], origin=paths[0])
    if not declared and len(classes) == 100 and column == "label" and max(labels) < 10:
        raise InputError(f"{paths[0]}: has no fine_label and no label above 9, as CIFAR-10")
    return Split.of(images, labels, classes, origin=paths[0]).sorted_by_name()


class _ParquetImages(EncodedImages):
    def __init__(self, paths: list[Path], columns: Columns) -> None:
        self._paths, self._names, self._starts = paths, [], [0]
        for path in paths:
            if not (found := image_columns(path, columns)):
                raise InputError(f"{path}: has no column of encoded images")
            self._names.append(columns.pick_image(found, path, likely=found))
            with open_parquet(path) as file:
                self._starts.append(self._starts[-1] + file.metadata.num_rows)

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def _columns(self) -> list[Any]:
        columns = []
        for path, name in zip(self._paths, self._names, strict=True):
            with open_parquet(path) as file:
                columns.append(file.read([name], use_threads=False)[name])
        return columns

    def read(self, index: int) -> tuple[bytes, str]:
        part = bisect_right(self._starts, index) - 1
        path, row = self._paths[part], int(index - self._starts[part])
        cell = self._columns[part][row].as_py()
        if isinstance(cell, dict):
            if not cell.get("bytes") and cell.get("path"):
                file = path.parent / cell["path"]
                return read_file(file), str(file)
            cell = cell.get("bytes")
        return cell or b"", f"{path}: row {row + 1}"

    def stamp(self) -> str:
        stamp, name = stamp_files(self._paths), self._names[0]
        return stamp if name in ("img", "image") else entry_name(stamp, name)  # as caches have it
