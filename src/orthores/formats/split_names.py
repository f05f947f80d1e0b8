"""Which split a name speaks of, and the splits that a user declares in place of names."""

import re
from collections.abc import Mapping
from pathlib import Path

from orthores.errors import InputError

SPLITS = ("train", "val", "test")
SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
Declared = dict[str, str | list[str]]
"""The value of `data.splits`: for each split, a name or a pattern, or a list of them."""

_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+.*")
_FILLERS = ("set", "data", "split", "images")  # as in `train_images`


def split_called(name: str) -> str | None:
    """The split that a name ends in, as `wiki.valid`, `seg_train` and `test_set_2` do."""
    words = _telling_words(name)
    return _split_of(words[-1]) if words else None


def is_only_a_split(name: str) -> bool:
    """True of `val_images`, and not of `blood_test`."""
    return len(_telling_words(name)) == 1 and bool(split_called(name))


def splits_mentioned(name: str) -> set[str]:
    return {split for split in map(_split_of, _words_of(name)) if split}


def split_named(name: str) -> str | None:
    """The one split that a name such as `trainLabels` or `test_x` mentions."""
    splits = splits_mentioned(name)
    return splits.pop() if len(splits) == 1 else None


def split_of_file(path: Path, root: Path) -> str | None:
    """By its name, or else by the folders between `root` and it."""
    by_folder = split_of_folder(path.parent, root)
    splits = splits_mentioned(path.name) | {by_folder} - {None}
    if len(splits) > 1:
        raise doubtful_split(path, "is named for more than one split")
    return next(iter(splits), None)


def split_of_folder(folder: Path, root: Path) -> str | None:
    """Below the top level the whole name must be a split's, since `blood_test` may be a class."""
    parts = folder.relative_to(root).parts if folder.is_relative_to(root) else ()
    names = [*parts[:1], *filter(is_only_a_split, parts[1:])]
    return next(filter(None, map(split_called, names)), None)


def without_split(name: str) -> str:
    """A name as columns are compared: no case, punctuation or word for a split."""
    return "".join(word for word in _words_of(name) if word not in SPLIT_OF)


def doubtful_split(path: object, doubt: str) -> InputError:
    return InputError(
        f"{path}: {doubt}; move or rename it, or say what each split holds, as with "
        "--data.splits.train PATTERN --data.splits.val PATTERN",
        key="data.splits",
    )


def declared_names(declared: Mapping[str, str | list[str]]) -> dict[str, list[str]]:
    if unknown := declared.keys() - SPLITS:
        raise InputError(f"data.splits.{min(unknown)}: the splits are train, val and test")
    given = {split: declared[split] for split in SPLITS if declared.get(split)}
    return {split: [names] if isinstance(names, str) else names for split, names in given.items()}


def declared_paths(root: Path, declared: Declared) -> dict[Path, str]:
    """The split of each path that a pattern matches. What is also for evaluation never trains."""
    found: dict[Path, str] = {}
    for split, patterns in declared_names(declared).items():
        for pattern in patterns:
            paths = [root / pattern] if (root / pattern).exists() else _matches(root, pattern)
            if not paths:
                raise InputError(f"data.splits.{split}: nothing in {root} matches {pattern!r}")
            for path in paths:
                if found.get(path, "train") not in ("train", split):
                    raise InputError(f"data.splits: {path} is in both val and test")
                found[path] = split
    return found


def _matches(root: Path, pattern: str) -> list[Path]:
    paths = [] if Path(pattern).is_absolute() else sorted(root.glob(pattern))
    return [path for path in paths if not path.name.startswith(".")]


def _words_of(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _telling_words(name: str) -> list[str]:
    words = _words_of(_SHARD_NUMBERS.sub("", name))
    return [word for word in words if not word.isdigit() and word not in _FILLERS]


def _split_of(word: str) -> str | None:
    return SPLIT_OF.get(word.removesuffix("set").removesuffix("data"))
