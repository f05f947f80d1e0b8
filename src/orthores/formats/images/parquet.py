"""Images in Hugging Face's parquet files, which are held in memory, and in its Arrow tables."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from orthores.errors import InputError
from orthores.formats import hub
from orthores.formats.cache import entry_name
from orthores.formats.files import files_named, listed, read_file, regular_size, stamp_files
from orthores.formats.images.labels import Columns, NoColumn, class_name, labelled
from orthores.formats.images.splits import MAX_HELD_BYTES, EncodedImages, Split, SplitReaders
from orthores.formats.split_names import Declared, doubtful_split, split_called
from orthores.formats.tables import open_parquet, parquet_schema, read_parquet_column

_MISSPELT = {"cra": "crab"}  # in the metadata of some copies of CIFAR-100
_SHARD = re.compile(r".*-\d+-of-(\d+)")
_SECRET = (None, -1)  # Hugging Face's labels for a test split that is not to be scored at home


class _ArrowImages(EncodedImages):
    """A cell is an encoded image, or a struct of its `bytes` or its `path` from `folder`."""

    def __init__(
        self, count: int, load: Callable[[], pa.ChunkedArray], stamp: str, origin: str, folder: Path
    ) -> None:
        self._count, self._load, self._stamp = count, load, stamp
        self._origin, self._folder = origin, folder

    def __len__(self) -> int:
        return self._count

    @cached_property
    def _cells(self) -> pa.ChunkedArray:
        return self._load()

    def read(self, index: int) -> tuple[bytes, str]:
        cell = self._cells[int(index)].as_py()
        if isinstance(cell, dict):
            if not cell.get("bytes") and cell.get("path"):
                file = self._folder / cell["path"]
                return read_file(file), str(file)
            cell = cell.get("bytes")
        return cell or b"", f"{self._origin}: row {index + 1}"

    def stamp(self) -> str:
        return self._stamp


def _names_of(labels: Sequence[Any], classes: Sequence[str], origin: object) -> list[str]:
    """`classes` are the names that the set declares for its numbers, if any."""
    names = []
    for row, label in enumerate(labels, 1):
        if classes and isinstance(label, int):
            if not 0 <= label < len(classes):
                fault = f"has label {label}, outside 0 to {len(classes) - 1}"
                raise InputError(f"{origin}: row {row}: {fault}")
            label = classes[label]
        names.append(class_name(label, f"{origin}: row {row}"))
    return names


# Parquet files.


def image_columns(path: Path, columns: Columns) -> list[str]:
    """The columns that hold encoded images. A file with none may be a table of labels."""
    schema = parquet_schema(path)
    names = [columns.image] if columns.image in schema.names else schema.names
    return [
        field.name
        for field in schema
        if field.name in names and field.name != columns.label
        if field.type in (pa.binary(), pa.large_binary())
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _images_in(paths: list[Path], columns: Columns) -> _ArrowImages:
    count, names = 0, []
    for path in paths:
        if not (found := image_columns(path, columns)):
            raise InputError(f"{path}: has no column of encoded images")
        names.append(columns.pick_image(found, found, path))
        with open_parquet(path) as file:
            count += file.metadata.num_rows
    load, stamp = partial(_read_images, paths, names), entry_name(stamp_files(paths), *names)
    return _ArrowImages(count, load, stamp, listed(paths, 1), paths[0].parent)


def _read_images(paths: list[Path], names: list[str]) -> pa.ChunkedArray:
    tables = []
    for path, name in zip(paths, names, strict=True):
        with open_parquet(path) as file:
            tables.append(file.read([name], use_threads=False).rename_columns(["image"]))
    return pa.concat_tables(tables, promote_options="permissive")["image"]


def _read_labels(path: Path, columns: Columns) -> tuple[list[Any], list[str]]:
    """A file's labels, and the names that it declares for their numbers."""
    schema = parquet_schema(path)
    column = columns.pick("label", schema.names, path)
    try:
        declared = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]["names"]
    except (KeyError, TypeError, ValueError):
        declared = []
    return [label for _, label in read_parquet_column(path, column)], list(map(str, declared))


def find_own_parquet(
    files: Mapping[Path, str | None], columns: Columns, notes: list[str]
) -> SplitReaders:
    shards: dict[str, list[Path]] = {}
    for path, split in files.items():
        if split is None and "train" in files.values():
            raise doubtful_split(path, "is named for no split, but lies beside the splits")
        shards.setdefault(split or "train", []).append(path)
    for split, paths in shards.items():
        if paths[0].parent != paths[-1].parent:
            raise doubtful_split(paths[0], f"could hold the {split} split, as could {paths[-1]}")
        if sum(map(regular_size, paths)) > MAX_HELD_BYTES:
            raise InputError(f"{paths[0]}: the {split} split is past the limit of 16 GiB")
        shard = _SHARD.match(paths[0].stem)
        count = int(shard[1]) if shard else len(paths)
        if count != len(paths):
            notes.append(f"{paths[0]}: the {split} split has {len(paths)} of its {count} files")
    if "test" in shards and len(shards) > 1 and not _has_labels(shards["test"][0], columns):
        notes.append(f"left out: {listed(shards.pop('test'))}, which has no labels")
    return {split: partial(_read_own, paths, columns) for split, paths in shards.items()}


def _has_labels(path: Path, columns: Columns) -> bool:
    try:
        return any(label not in _SECRET for label in _read_labels(path, columns)[0])
    except NoColumn:
        return False


def _read_own(paths: list[Path], columns: Columns) -> Split:
    names = [name for path in paths for name in _names_of(*_read_labels(path, columns), path)]
    return labelled(_images_in(paths, columns), names, origin=paths[0])


def find_parquet(folder: Path, *, classes: Sequence[str] = ()) -> SplitReaders:
    """A published set. `classes` names the labels of files whose metadata does not."""
    files: dict[str, list[Path]] = {}
    for path in files_named(folder, "*.parquet"):
        if split := split_called(re.split(r"[-_.]", path.name)[0]):
            files.setdefault(split, []).append(path)
    return {split: partial(_read_published, paths, classes) for split, paths in files.items()}


def _read_published(paths: list[Path], classes: Sequence[str]) -> Split:
    """Unlike a user's set, it has all of its classes even where only some have images."""
    column = "fine_label" if "fine_label" in parquet_schema(paths[0]).names else "label"
    labels = []
    for path in paths:
        found, declared = _read_labels(path, Columns(label=column))
        classes = [_MISSPELT.get(name, name) for name in declared] or classes
        if unlabelled := [row for row, label in enumerate(found, 1) if label in _SECRET]:
            raise InputError(f"{path}: row {unlabelled[0]}: has no label")
        labels += found
    images = _images_in(paths, Columns())
    if all(isinstance(label, str) for label in labels):
        return Split.of_names(images, labels, origin=paths[0])
    if not classes:  # padded, so that the names sort as the numbers do
        return Split.of_names(images, [f"{label:04}" for label in labels], origin=paths[0])
    if not declared and len(classes) == 100 and column == "label" and max(labels) < 10:
        raise InputError(f"{paths[0]}: has no fine_label and no label above 9, as CIFAR-10")
    return Split.of(images, labels, classes, origin=paths[0]).sorted_by_name()


# The Hub.


def find_on_hub(
    source: hub.HubSet, declared: Declared | None, columns: Columns, notes: list[str]
) -> SplitReaders:
    chosen, left_out = source.by_split(declared)
    readers = {}
    for split, (part, *more) in chosen.items():
        if more:
            raise InputError(f"data.splits.{split}: images are read from one split, not several")
        dataset, origin = source.parts[part], f"the split {part} of {hub.PREFIX}{source.name}"
        label = columns.pick("label", dataset.column_names, origin)
        labels = dataset.data.column(label).to_pylist()
        if split == "test" and len(chosen) > 1 and all(label in _SECRET for label in labels):
            left_out.append(f"{part}, which has no labels")
            continue
        image = columns.pick_image(
            hub.image_columns(dataset.features), dataset.column_names, origin
        )
        load, stamp = partial(dataset.data.column, image), entry_name(source.stamp, part, image)
        images = _ArrowImages(len(dataset), load, stamp, origin, Path())
        names = _names_of(labels, getattr(dataset.features[label], "names", []), origin)
        readers[split] = partial(labelled, images, names, origin=origin)
    notes += [f"left out: the split {part}" for part in left_out]
    return readers
