"""Tables of labels: what people call their columns, and how they spell their labels."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from orthores.errors import InputError
from orthores.formats.files import has_image_suffix, regular_size
from orthores.formats.images.splits import ImageSource, Split
from orthores.formats.split_names import split_named, without_split
from orthores.formats.tables import open_delimited, open_parquet, read_json_lines

# In each list, a name of an earlier group wins, and two of one group are ambiguous.
_IMAGE_NAMES = (
    "filename filenames filepath filepaths file path imagepath imgpath imagefile image images img",
    "imagename imgname imageid imgid idcode",
    "id name x data features arr0",
)
_LABEL_NAMES = (
    "finelabel",
    "label labels",
    "class classname labelname category species breed diagnosis dx",
    "target targets classid labelid categoryid y arr1",
)
_SPLIT_NAMES = ("split", "set", "subset", "partition", "dataset", "datasets")
_MAX_TABLE_BYTES = 64 << 20
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]*|(\.[0-9]*)?[eE][-+][0-9]{1,2})")
_NO_VALUE = re.compile(r"|nan|n/a|<na>|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # spreadsheets' errors
_INVISIBLE = str.maketrans("", "", "\0\ufeff\u200b")


class NoColumn(InputError):
    """A file has no column for the images, or none for the labels."""


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. The others are recognised by their usual names."""

    image: str | None = None
    label: str | None = None

    def unclaimed(self, names: Sequence[str]) -> list[str]:
        claimed = _called(self.image, names) + _called(self.label, names)
        return [name for name in names if name not in claimed]

    def count_known(self, names: Sequence[str]) -> int:
        """How much a line looks like the header. A column that the user names counts twice."""
        if any(map(_is_file_name, names)):
            return 0
        roles = [role for role in ("image", "label") if self._candidates(role, names)]
        return len(roles) + len(names) - len(self.unclaimed(names))

    def pick(self, role: str, names: Sequence[str], origin: object) -> str:
        """`role` is image or label."""
        key, given, found = (
            f"data.{role}_column",
            getattr(self, role),
            self._candidates(role, names),
        )
        if len(found) > 1:
            raise InputError(
                f"{origin}: {' and '.join(map(repr, found))} could each hold the {role}s; choose "
                f"one with {key}",
                key=key,
            )
        if not found:
            fault = f"has no column {given!r}" if given else f"no column of {role}s is recognised"
            shown = ", ".join(map(repr, names[:12]))
            raise NoColumn(f"{origin}: {fault}; set {key} to one of {shown}", key=key)
        return found[0]

    def pick_image(self, likely: Sequence[str], names: Sequence[str], origin: object) -> str:
        """`likely` are those of the columns that are seen to hold images or their files' names."""
        likely = [] if self.image else self.unclaimed(likely)
        return likely[0] if len(likely) == 1 else self.pick("image", likely or names, origin)

    def _candidates(self, role: str, names: Sequence[str]) -> list[str]:
        if given := getattr(self, role):
            return _called(given, names)
        groups, free = _IMAGE_NAMES if role == "image" else _LABEL_NAMES, self.unclaimed(names)
        found = ([name for name in free if without_split(name) in g.split()] for g in groups)
        return next(filter(None, found), [])


def _is_file_name(cell: str) -> bool:
    return "." in cell and has_image_suffix(cell)


def _called(given: str | None, names: Sequence[str]) -> list[str]:
    """By its very name, or else loosely, so that `y_train` also finds `y_test`."""
    if given in names or given is None:
        return [name for name in names if name == given]
    return [name for name in names if without_split(name) == without_split(given)]


class Row(NamedTuple):
    where: str  # for error messages
    image: str
    label: str
    split: str | None  # if the table has a column of splits


def read_rows(table: Path, columns: Columns, encoding: str) -> list[Row]:
    header, rows = _read_cells(table, columns, encoding)
    if not rows:
        raise NoColumn(f"{table}: has no rows")

    def values(name: str) -> list[Any]:
        index = header.index(name)
        return [cells[index] if index < len(cells) else None for _, cells in rows]

    first = zip(header, rows[0][1], strict=False)
    likely = [name for name, cell in first if _is_file_name(str(cell))]
    image = columns.pick_image(likely, header, table)
    label = columns.pick("label", [name for name in header if name != image], table)
    if not any(cell not in (None, "") for cell in values(label)):
        raise NoColumn(f"{table}: the column {label!r} is empty", key="data.label_column")
    # A column such as `dataset` may hold something else, and then names no split at all.
    usual = [name for name in columns.unclaimed(header) if without_split(name) in _SPLIT_NAMES]
    split = next((name for name in usual if any(map(split_named, {*map(str, values(name))}))), None)
    splits = [str(cell) for cell in values(split)] if split else [None] * len(rows)
    return [
        Row(where, _plain("" if name is None else str(name)), class_name(cell, where), part)
        for (where, _), name, cell, part in zip(
            rows, values(image), values(label), splits, strict=True
        )
    ]


def _read_cells(
    table: Path, columns: Columns, encoding: str
) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    """The names of the columns, and each row after its place in the file."""
    regular_size(table, _MAX_TABLE_BYTES)
    if table.suffix.lower() == ".parquet":
        with open_parquet(table) as file:
            found = enumerate(file.read(use_threads=False).to_pylist(), 1)
            records = [(f"{table}: row {number}", record) for number, record in found]
    elif table.suffix.lower() == ".jsonl":
        records = list(read_json_lines(table, encoding))
    else:
        with open_delimited(table, encoding, columns.count_known, is_padded=True) as (names, rows):
            return names, [(where, [cell.strip() for cell in cells]) for where, cells in rows]
    names = list(dict.fromkeys(key for _, record in records for key in record))
    return names, [(where, list(map(record.get, names))) for where, record in records]


def class_name(label: object, where: str) -> str:
    """A label as text, spelled alike whichever system and tool has written it."""
    if isinstance(label, list | dict):
        raise InputError(f"{where}: the label is {label!r:.60}, but an image has one class")
    text = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    if label is None or (name := _class_name(text)) is None:
        raise InputError(f"{where}: has no label")
    if "\ufffd" in name or "\x1b" in name:  # such classes may merge, or split in two
        raise InputError(f"{where}: the label {name!r} has lost a character, or has a stray one")
    return name


@lru_cache(maxsize=1 << 16)
def _class_name(text: str) -> str | None:
    name = _plain(unicodedata.normalize("NFC", text))
    return None if _NO_VALUE.fullmatch(name) else name


def _plain(text: str) -> str:
    """Tools write 3 as 3.0 or 3.0e+00 in some files of a set, and not in others."""
    text = text.translate(_INVISIBLE).strip()
    return str(int(float(text))) if _FLOAT.fullmatch(text) and float(text).is_integer() else text


def labelled(images: ImageSource, names: Sequence[str], *, origin: object) -> Split:
    """Classes in sorted order, or in that of their numbers, so that label 10 is output 10."""
    split = Split.of_names(images, names, origin=origin)
    if all(map(_WHOLE_NUMBER.fullmatch, split.classes)):
        return split.relabel(sorted(split.classes, key=int), known_to="itself")
    are_numbers = all(re.fullmatch(r"-?\d+([.,]\d+)?", name) for name in split.classes)
    if are_numbers and len(split.classes) > max(len(split) // 2, 20):
        raise InputError(f"{origin}: the labels are measurements such as {names[0]}, not classes")
    return split


def refuse_two_spellings(split: Split) -> None:
    first: dict[str, str] = {}
    for name in split.classes:
        folded = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
        if first.setdefault(folded, name) != name:
            raise InputError(
                f"{split.origin}: the labels {first[folded]!r} and {name!r} differ only in case, "
                "width or spacing; correct one, or keep both with --data.exact_labels true",
                key="data.exact_labels",
            )
