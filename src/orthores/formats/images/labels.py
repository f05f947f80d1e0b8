"""What people call their columns, and how they spell their labels."""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.images.splits import ImageSource, Split
from orthores.formats.split_names import without_split
from orthores.formats.tables import INVALID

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
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FLOAT = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]*|(\.[0-9]*)?[eE][-+][0-9]{1,2})")
_NO_VALUE = re.compile(r"|nan|n/a|<na>|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)  # spreadsheets' errors


class NoColumn(InputError):
    """A file has no column for the images, or none for the labels."""


@dataclass(frozen=True)
class Columns:
    """The columns that the user has named. The others are recognised by their usual names."""

    image: str | None = None
    label: str | None = None

    def unclaimed(self, names: Sequence[str]) -> list[str]:
        """The columns that the user has not named, which are all that a guess may take."""
        claimed = _called(self.image, names) + _called(self.label, names)
        return [name for name in names if name not in claimed]

    def pick_image(self, names: Sequence[str], origin: Path, likely: Sequence[str] = ()) -> str:
        """`likely` are the columns whose content looks like images."""
        if self.image is not None:
            return _pick([_called(self.image, names)], names, self.image, origin, "image")
        names = self.unclaimed(names)
        likely = [name for name in likely if name in names]
        found = [likely] if len(likely) == 1 else _usual(_IMAGE_NAMES, likely or names)
        return _pick(found, likely or names, None, origin, "image")

    def pick_label(self, names: Sequence[str], origin: Path) -> str:
        if self.label is not None:
            return _pick([_called(self.label, names)], names, self.label, origin, "label")
        return _pick(_usual(_LABEL_NAMES, self.unclaimed(names)), names, None, origin, "label")


def has_usual_name(names: Sequence[str]) -> bool:
    return any(_usual(_IMAGE_NAMES + _LABEL_NAMES, names))


def _called(given: str | None, names: Sequence[str]) -> list[str]:
    """By its very name, or else loosely, so that `y_train` also finds `y_test`."""
    if given is None:
        return []
    return [given] if names.count(given) == 1 else _usual([without_split(given)], names)[0]


def _usual(groups: Sequence[str], names: Sequence[str]) -> list[list[str]]:
    return [[name for name in names if without_split(name) in group.split()] for group in groups]


def _pick(
    candidates: list[list[str]], names: Sequence[str], given: str | None, origin: Path, role: str
) -> str:
    key, found = f"data.{role}_column", next(filter(None, candidates), [])
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{origin}: {' and '.join(map(repr, found))} could each hold the {role}s; choose one "
            f"with {key}",
            key=key,
        )
    wanted = f"no column of {role}s is recognised" if given is None else f"has no column {given!r}"
    shown = ", ".join(map(repr, names[:12]))
    raise NoColumn(f"{origin}: {wanted}; set {key} to one of {shown}", key=key)


def class_name(label: object, where: str) -> str:
    """A label as text, spelled alike whichever system and tool has written it."""
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, list | dict):
        raise InputError(f"{where}: the label is {label!r:.60}, but an image has one class")
    text = "" if label is None else unicodedata.normalize("NFC", str(label)).strip()
    if _NO_VALUE.fullmatch(text):
        raise InputError(f"{where}: has no label")
    if "\ufffd" in (shown := INVALID.sub("\ufffd", text)):  # classes that lost letters may merge
        raise InputError(
            f"{where}: the label {shown!r} has lost a character that is not UTF-8; save the "
            "labels as UTF-8"
        )
    return without_point(text)


def without_point(text: str) -> str:
    """Tools write 3 as 3.0 or 3.0e+00 in some files of a set, and not in others."""
    return str(int(float(text))) if _FLOAT.fullmatch(text) and float(text).is_integer() else text


def labelled(images: ImageSource, names: Sequence[str], *, origin: Path) -> Split:
    """Classes in sorted order, or in that of their numbers, so that label 10 is output 10."""
    split = Split.of_names(images, names, origin=origin)
    plain = (unicodedata.normalize("NFKC", name).casefold() for name in split.classes)
    spellings = Counter(" ".join(name.split()) for name in plain)
    if alike := [name for name, count in spellings.items() if count > 1]:
        warnings.warn(
            f"{origin}: labels such as {alike[0]!r} are written with different case, width or "
            "spacing, and each spelling is a class of its own",
            stacklevel=2,
        )
    if all(map(_WHOLE_NUMBER.fullmatch, split.classes)):
        return split.relabel(sorted(split.classes, key=int), known_to="itself")
    if all(re.fullmatch(r"-?\d+([.,]\d+)?", name) for name in split.classes) and (
        len(split.classes) > max(len(split) // 2, 20)
    ):
        raise InputError(f"{origin}: the labels are measurements such as {names[0]}, not classes")
    return split
