"""Class folders: `<split>/<class>/**/<image>`."""

import os
import time
import unicodedata
from collections.abc import Callable, Collection, Mapping
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from orthores.errors import InputError
from orthores.formats.cache import Index, cached_index, entry_name, index_path
from orthores.formats.files import (
    broken_links,
    has_images,
    images_below,
    images_in,
    listed,
    subfolders,
)
from orthores.formats.images.splits import ImageFiles, PackedNames, Split, SplitReaders, pack_names
from orthores.formats.split_names import (
    doubtful_split,
    is_only_a_split,
    split_called,
    splits_mentioned,
)

# File systems keep times in steps of up to 2 s, so a newer folder can change again unnoticed.
_SETTLING_NS = 2_000_000_000
_MISSING, _UNSETTLED = (0, 0), (-1, -1)


def split_folders(folder: Path) -> dict[str, Path]:
    """Those that are named for a split. `train` wins over `old_train`."""
    children = [*subfolders(folder), *broken_links(folder)]
    plain = {split_called(child.name) for child in children if is_only_a_split(child.name)}
    found: dict[str, Path] = {}
    for child in children:
        split = split_called(child.name)
        if split is None or (split in plain and not is_only_a_split(child.name)):
            continue
        if found.setdefault(split, child).resolve() != child.resolve():
            raise doubtful_split(child, f"could be the {split} split, as could {found[split]}")
    return found


def content_of(split: Path) -> Path:
    """Step into a lone `images` folder, which is a wrapper and not a class."""
    children = subfolders(split)
    wrapped = [child.name.lower() for child in children] == ["images"] and not images_in(split)
    return children[0] if wrapped else split


def is_flat(split: Path) -> bool:
    return not subfolders(content_of(split))


def find_class_folders(folder: Path, *, cache: Path) -> dict[str, Callable[[], Split]]:
    """Of a published set. A test folder without labels is left out."""
    return {
        split: partial(read_class_folders, path, split, cache)
        for split, path in split_folders(folder).items()
        if split != "test" or not is_flat(path)
    }


def read_class_folders(
    place: Path,
    split: str,
    cache: Path,
    *,
    without: Collection[Path] = (),
    check: Callable[[list[Path], list[Path]], None] = lambda classes, inner: None,
) -> Split:
    """`check` gets the class folders, and the folders at any depth inside them."""
    folder = content_of(place)
    classes = [child for child in subfolders(folder) if child not in without]
    if loose := images_in(folder):
        if not classes:
            raise InputError(f"{folder}: the images have no labels; give each class a folder")
        raise InputError(f"{loose[0]}: lies beside the class folders, so it has no label")
    if broken := broken_links(folder):
        raise InputError(f"{broken[0]}: links to {broken[0].readlink()}, which does not exist")
    return _read_classes({child: child.name for child in classes}, folder, split, cache, check)


def _read_classes(
    names: Mapping[Path, str],
    origin: Path,
    split: str,
    cache: Path,
    check: Callable[[list[Path], list[Path]], None] = lambda classes, inner: None,
) -> Split:
    # macOS and Linux spell accents differently; one spelling gives one class order.
    names = {folder: unicodedata.normalize("NFC", name) for folder, name in names.items()}
    folders = sorted(names, key=lambda folder: (names[folder], folder))
    index = _listing(folders, cache)
    watched = map(Path, PackedNames(index["watched"].tobytes()))
    check(folders, [path for path in watched if path not in names and path.is_dir()])
    counts = index["counts"]
    if split == "train" and counts.any() and not counts.all():
        empty = folders[counts.argmin()]
        raise InputError(f"{empty}: this class has no training images; add some or remove it")
    filled = [names[folder] for folder, count in zip(folders, counts, strict=True) if count]
    number = {name: label for label, name in enumerate(dict.fromkeys(filled))}
    labels = np.repeat([number[name] for name in filled], counts[counts > 0])
    images = ImageFiles(PackedNames(index["names"].tobytes()))
    images.listing_stamp = entry_name(origin, split, index["listed_at"])
    return Split.of(images, labels, list(number), origin=origin)


# A user's own folders.


def data_folder(root: Path) -> Path:
    """`root`, or the one folder below it that holds all its images in further folders."""
    filled = list(islice(filter(has_images, subfolders(root)), 2))
    is_wrapper = len(filled) == 1 and not is_only_a_split(filled[0].name) and not is_flat(filled[0])
    return data_folder(filled[0]) if is_wrapper and not images_in(root) else root


def has_split_folders(folder: Path) -> bool:
    """A folder with such a name and no folders in it may be a class, as CIFAR-100's `train` is."""
    return any(split_called(child.name) and not is_flat(child) for child in subfolders(folder))


def has_class_folders(folder: Path) -> bool:
    if has_split_folders(folder):
        return True
    classes = (child for child in subfolders(folder) if not splits_mentioned(child.name))
    return len(list(islice(filter(has_images, classes), 2))) == 2


def find_own_folders(folder: Path, cache: Path, notes: list[str]) -> SplitReaders:
    if not has_split_folders(folder):
        return _without_split_folders(folder, cache)
    splits = split_folders(folder)
    others = [c for c in subfolders(folder) if c not in splits.values() and has_images(c)]
    if "test" in splits and is_flat(splits["test"]):
        notes.append(f"left out: {splits.pop('test')}, which has no labels")
    if others and not ("train" in splits and len(splits) > 1):
        raise doubtful_split(others[0], "is named for no split, but lies beside the splits")
    if others:
        notes.append(f"left out: {listed(others)}")
    readers = {name: partial(read_class_folders, splits[name], name, cache) for name in splits}
    if "train" in readers:
        readers["train"] = partial(readers["train"], check=_refuse_evaluation_folders)
    return readers


def _without_split_folders(folder: Path, cache: Path) -> SplitReaders:
    classes = subfolders(folder)
    if not (classes and all(_holds_only_splits(child) for child in classes)):
        return {"train": partial(read_class_folders, folder, "train", cache, check=_check_classes)}
    names: dict[str, dict[Path, str]] = {}  # as in cat/train and cat/val
    for child in classes:
        for split, inner in split_folders(child).items():
            names.setdefault(split, {})[inner] = child.name
    return {split: partial(_read_classes, names[split], folder, split, cache) for split in names}


def _holds_only_splits(folder: Path) -> bool:
    children = subfolders(folder)
    are_splits = children and all(is_only_a_split(c.name) and is_flat(c) for c in children)
    return bool(are_splits) and not images_in(folder)


def _check_classes(classes: list[Path], inner: list[Path]) -> None:
    """Images count at any depth, so splits, or whole sets, could pass for classes."""
    mentioned = [splits_mentioned(folder.name) for folder in classes]
    if len(classes) <= 3 and {"train"} in mentioned and any(m - {"train"} for m in mentioned):
        raise _not_a_class(classes[mentioned.index({"train"})], "it looks like a split")
    _refuse_evaluation_folders(classes, inner)
    names = [folder.name for folder in (*classes, *inner) if folder.parent in classes[:2]]
    names += [folder.name for folder in classes]
    repeated = {name for name in names if names.count(name) > 1} if inner else set()
    repeated |= {folder.name for folder in inner} & {folder.name for folder in classes}
    if len(repeated) > 1:
        holder = next(folder.parent for folder in inner if folder.name in repeated)
        raise _not_a_class(holder, "the folders in it look like classes too")


def _refuse_evaluation_folders(classes: list[Path], inner: list[Path]) -> None:
    has_invalid = any(folder.name.lower() == "invalid" for folder in classes)
    for folder in *classes, *inner:
        is_for_scoring = is_only_a_split(folder.name) and split_called(folder.name) != "train"
        if is_for_scoring and not (has_invalid and folder.name.lower() == "valid"):
            raise _not_a_class(folder, "it is named for evaluation")


def _not_a_class(folder: Path, doubt: str) -> InputError:
    return InputError(
        f"{folder}: would be trained on as part of a class, but {doubt}; move it, choose another "
        "data.root, or name the folder that holds the classes, as with --data.splits.train .",
        key="data.splits",
    )


def _listing(folders: list[Path], cache: Path) -> Index:
    """The images at any depth of each folder, and how many each has.

    The list is cached until a folder changes. Adding, removing or renaming a file changes its
    folder's times, so a thousand folders vouch for a million files.
    """
    path = index_path(cache, "listing", *(folder.absolute() for folder in folders[:1]))
    return cached_index(path, entry_name(*folders), partial(_list, folders), _is_current)


def _times(path: str) -> tuple[int, int]:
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
        "listed_at": np.array(time.time_ns()),
    }


def _is_current(index: Index) -> bool:
    paths = PackedNames(index["watched"].tobytes())
    return all(
        _times(path) == tuple(times)
        for path, times in zip(paths, index["times"].tolist(), strict=True)
    )
