"""The files under `data.root`, sorted into splits by their names or as the user declares."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from orthores.errors import InputError
from orthores.formats.files import is_litter, listed
from orthores.formats.split_names import (
    Declared,
    declared_paths,
    doubtful_split,
    split_called,
    splits_mentioned,
)
from orthores.formats.text.documents import (
    CSV,
    PLAIN,
    TABLES,
    NoText,
    Reading,
    TextFile,
    kind_of,
    unpacked,
)


def files_by_split(
    root: str | None, declared: Declared | None, is_wanted: Callable[[Path], bool]
) -> tuple[dict[str, list[Path]], list[Path]]:
    """The files of each split in the order of their paths, and those that are left out."""
    if root is None:
        raise InputError("data.root: needed; give a file or a folder")
    path = Path(root).expanduser()
    if path.is_file() and not declared:
        return {"train": [path]}, []
    if not path.is_dir():
        problem = "is a file, and data.splits needs a folder" if path.exists() else "does not exist"
        raise InputError(f"data.root: {path} {problem}")
    files = sorted(_visible_files(path))
    wanted = [f for f in files if unpacked(f).stem.lower() != "readme" and is_wanted(f)]
    split_of = _as_declared(path, wanted, declared) if declared else _as_named(path, wanted)
    splits: dict[str, list[Path]] = {}
    for file in sorted(split_of):
        splits.setdefault(split_of[file], []).append(file)
    left_out = [file for file in files if file not in split_of]
    if not splits:
        raise InputError(
            f"data.root: {path} holds no file to train on or to score (left out: "
            f"{listed(left_out) or 'none'}); data.column names a table's column of text, and a "
            "file that is itself data.root may have any name"
        )
    return splits, left_out


def _as_declared(root: Path, wanted: Sequence[Path], declared: Declared) -> dict[Path, str]:
    """A file belongs to its nearest declared folder, unless it is declared itself."""
    places = declared_paths(root, declared)
    found = {}
    for file in wanted:
        if split := next(filter(None, map(places.get, file.parents)), None):
            found[file] = split
    return found | {path: split for path, split in places.items() if not path.is_dir()}


def _as_named(root: Path, files: Sequence[Path]) -> dict[Path, str]:
    """Files that are named for no split train, unless there are some named for training."""
    found = {}
    for file in files:
        names = [*file.relative_to(root).parts[:-1], unpacked(file).stem]
        split = next(filter(None, map(split_called, names)), None)
        spoken_of = {one for name in names for one in splits_mentioned(name)}
        if any(map(split_called, names[:-1])):  # a split's folder settles `the_test_of_time`
            spoken_of = set(filter(None, map(split_called, names)))
        if others := spoken_of - {split or "train"}:
            use = f"is in the {split} split" if split else "would be trained on"
            raise doubtful_split(file, f"{use}, but its path also names {min(others)}")
        found[file] = split or ("train" if spoken_of else "")
    unnamed = [file for file, split in found.items() if not split]
    if unnamed and "train" in found.values():
        raise doubtful_split(listed(unnamed), "is named for no split, but lies beside the splits")
    return {file: split or "train" for file, split in found.items()}


def is_text_file(path: Path, reading: Reading) -> bool:
    """Whether it is a part of its folder's text."""
    if unpacked(path) != path and unpacked(path).exists():  # it would be read twice
        return False
    may_describe_the_set = kind_of(path) in (".json", *CSV) and not splits_mentioned(path.name)
    if may_describe_the_set and not path.name.lower().endswith(".json.gz"):
        try:
            next(TextFile(reading, path).cells(), None)
        except InputError as error:
            if isinstance(error, NoText) or (kind_of(path) == ".json" and not error.key):
                return False
            raise
    return kind_of(path) in (*PLAIN, *TABLES)


def is_token_file(path: Path) -> bool:
    is_array = path.suffix.lower() == ".npy" and next(path.parent.glob("*.bin"), None) is None
    return is_array or path.suffix.lower() == ".bin"


def _visible_files(root: Path) -> list[Path]:
    def refuse(error: OSError) -> None:  # or a part of the text would be left out in silence
        raise InputError(f"{error.filename}: {error.strerror}") from error

    files, seen = [], set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in seen:  # a link that leads back
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_litter(name))
        files += [Path(folder, name) for name in names if not is_litter(name)]
    return files
