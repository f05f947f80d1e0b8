"""Class folders: `<split>/<class>/**/<image>`."""

import os
import re
import time
import unicodedata
import warnings
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from orthores.errors import InputError
from orthores.formats.cache import Index, cached_index, entry_name, index_path
from orthores.formats.files import broken_links, images_below, images_in, subfolders
from orthores.formats.images.splits import ImageFiles, PackedNames, Split, SplitReaders, pack_names
from orthores.formats.split_names import split_called, splits_mentioned

_NOT_VALID = re.compile(r"(in|non|not)[-_ ]?valid")
# File systems keep times in steps of up to 2 s, so a newer folder can change again unnoticed.
_SETTLING_NS = 2_000_000_000
_MISSING, _UNSETTLED = (0, 0), (-1, -1)


def split_folders(folder: Path) -> dict[str, Path]:
    children = [*subfolders(folder), *broken_links(folder)]
    named = {child: split for child in children if (split := split_called(child.name))}
    has_opposite = any(_NOT_VALID.fullmatch(child.name.lower()) for child in children)
    outnumbered = len(children) > 2 * len(named) or (has_opposite and len(named) == 1)
    if outnumbered and all(map(is_flat, named)):
        return {}  # these are classes, such as the vehicle `train`, or `valid` beside `invalid`
    found: dict[str, Path] = {}
    for child, split in named.items():
        if split in found and found[split].resolve() != child.resolve():
            raise InputError(
                f"{folder}: both {found[split].name} and {child.name} could be the {split} split; "
                "rename one"
            )
        found[split] = child
    return found


def content_of(split: Path) -> Path:
    """Step into a lone `images` folder, which is a wrapper and not a class."""
    children = subfolders(split)
    wrapped = [child.name.lower() for child in children] == ["images"] and not images_in(split)
    return children[0] if wrapped else split


def is_flat(split: Path) -> bool:
    return not subfolders(content_of(split))


def find_class_folders(folder: Path, *, cache: Path) -> dict[str, Callable[[], Split]]:
    splits = split_folders(folder)
    if "val" in splits and "test" in splits and is_flat(splits["test"]):
        del splits["test"]  # unlabelled, as competitions ship it
    return {
        name: partial(read_class_folders, path, training=name == "train", cache=cache)
        for name, path in splits.items()
    }


def read_class_folders(split: Path, *, training: bool, cache: Path) -> Split:
    folder = content_of(split)
    if not subfolders(folder) and images_in(folder):
        raise InputError(
            f"{folder}: the images have no labels; put them in one folder for each class"
        )
    if loose := images_in(folder):
        raise InputError(f"{loose[0]}: lies beside the class folders, so it has no label")
    if broken := broken_links(folder):
        raise InputError(f"{broken[0]}: links to {broken[0].readlink()}, which does not exist")
    # macOS and Linux spell accents differently; one spelling gives one class order.
    children = sorted((unicodedata.normalize("NFC", c.name), c) for c in subfolders(folder))
    paths, counts = list_images([child for _, child in children], cache)
    if training and len(paths) and not counts.all():
        _, empty = children[counts.argmin()]
        raise InputError(f"{empty}: this class has no training images; add some or remove it")
    names = [name for (name, _), count in zip(children, counts, strict=True) if count]
    number = {name: label for label, name in enumerate(dict.fromkeys(names))}
    labels = np.repeat([number[name] for name in names], counts[counts > 0])
    return Split.of(ImageFiles(paths), labels, list(number), origin=folder)


def find_own_folders(root: Path, cache: Path) -> SplitReaders:
    """A user's set, with or without splits, in `root` or in the one folder below it."""
    folder = _data_folder(root)
    readers = find_class_folders(folder, cache=cache)
    if not readers:
        _check_children_are_classes(folder)
        return {"train": partial(read_class_folders, folder, training=True, cache=cache)}
    splits = split_folders(folder)
    if "test" in splits and "test" not in readers:
        warnings.warn(f"{splits['test']}: has no labels, so `test` uses val", stacklevel=2)
    others = [child.name for child in subfolders(folder) if child not in splits.values()]
    if others and "train" in readers and "val" not in readers:
        source = "is the test split" if "test" in readers else "is held out of train"
        warnings.warn(
            f"{folder}: no folder is named val, so validation {source}, and these are not "
            f"used: {', '.join(others)}",
            stacklevel=2,
        )
    return readers


def likely_classes(root: Path) -> list[Path]:
    """The folders that would be the classes, if there are two with images in them."""
    try:
        with warnings.catch_warnings(action="ignore"):  # given when the folders are used
            folder = _data_folder(root)
        splits = split_folders(folder)
        if not splits:
            _refuse_misnamed_splits(folder)
        first = content_of(splits.get("train") or next(iter(splits.values()), folder))
        children = subfolders(first)
        filled = (child for child in children if any(images_below(child)))
        return children if len(list(islice(filled, 2))) == 2 else []
    except InputError:  # raised again if no other layout is found
        return []


def _data_folder(root: Path) -> Path:
    """`root`, or the one data set inside it."""
    if split_folders(root):
        return root
    children = subfolders(root)
    inside = [c for c in children if not all(map(is_flat, split_folders(c).values()))]
    if len(inside) > 1:
        raise InputError(
            f"data.root: {root} holds several data sets; choose one of "
            + ", ".join(child.name for child in inside)
        )
    if len(children) == 1 and not is_flat(children[0]):
        return _data_folder(children[0])
    if inside and (beside := [c.name for c in children if c != inside[0] and images_in(c)]):
        warnings.warn(
            f"{root}: the data set is taken from {inside[0].name}, and the images in these are not "
            f"used: {', '.join(beside)}",
            stacklevel=3,
        )
    return inside[0] if inside else root


def _refuse_misnamed_splits(folder: Path) -> None:
    """Images count at any depth, so splits under other names would pass for two classes."""
    children = subfolders(folder)
    train = next((c for c in children if "train" in splits_mentioned(c.name)), None)
    val = next((c for c in children if splits_mentioned(c.name) - {"train"}), None)
    # Among many flat folders, train_station and test_tube are classes.
    if train and val and train != val and (len(children) <= 3 or not is_flat(train)):
        raise InputError(
            f"{folder}: {train.name} and {val.name} look like splits, but would be taken for "
            "classes; rename them to train and val"
        )


def _check_children_are_classes(folder: Path) -> None:
    _refuse_misnamed_splits(folder)
    children = subfolders(folder)
    if children and all(_holds_splits(child) for child in children):
        warnings.warn(
            f"{folder}: the splits inside each class are pooled and divided anew; to keep them, "
            "arrange the images as train/CLASS and val/CLASS",
            stacklevel=3,
        )
    elif nested := [child.name for child in children if _repeats_names(child, children)]:
        warnings.warn(
            f"{folder}: the classes are {', '.join(c.name for c in children[:6])}, but the folders "
            f"in {nested[0]} look like classes too; if they are, point data.root there",
            stacklevel=3,
        )


def _repeats_names(child: Path, children: list[Path]) -> bool:
    """As after unzipping twice, or with images and masks side by side."""
    inner = {folder.name for folder in subfolders(child)}
    if len(inner) < 2:
        return False
    neighbour = children[children.index(child) - 1]
    beside = [*children, *(subfolders(neighbour) if neighbour != child else ())]
    return inner <= {folder.name for folder in beside}


def _holds_splits(folder: Path) -> bool:
    return sum(bool(split_called(child.name)) for child in subfolders(folder)) > 1


def list_images(folders: list[Path], cache: Path) -> tuple[PackedNames, np.ndarray]:
    """The images at any depth of each of some sibling folders, and how many each has.

    The list is cached until a folder changes. Adding, removing or renaming a file changes its
    folder's times, so a thousand folders vouch for a million files.
    """
    path = index_path(cache, "files", *(folder.parent.absolute() for folder in folders[:1]))
    index = cached_index(path, entry_name(*folders), partial(_list, folders), _is_current)
    return PackedNames(index["names"].tobytes()), index["counts"]


def _times(path: str) -> tuple[int, int]:
    """Tools such as rsync set the modification time back, but none can set the change time."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return _MISSING
    return status.st_mtime_ns, status.st_ctime_ns


def _list(folders: list[Path]) -> Index:
    watched: dict[str, tuple[int, int]] = {}

    def watch(path: str) -> None:
        times = _times(path)
        watched[path] = times if time.time_ns() - times[1] > _SETTLING_NS else _UNSETTLED

    blocks = [pack_names(images_below(folder, watch)) for folder in folders]
    return {
        "names": np.frombuffer(b"".join(blocks), dtype=np.uint8),
        "counts": np.array([block.count(0) for block in blocks], dtype=np.int64),
        "watched": np.frombuffer(pack_names(watched), dtype=np.uint8),
        "times": np.array(list(watched.values()), dtype=np.int64),
    }


def _is_current(index: Index) -> bool:
    paths = PackedNames(index["watched"].tobytes())
    return all(
        _times(path) == tuple(times)
        for path, times in zip(paths, index["times"].tolist(), strict=True)
    )
