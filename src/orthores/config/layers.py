"""Config files and flags as one ordered list of assignments, each knowing where it came from."""

import copy
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthores.config.reading import FlagText, find_config, parse_yaml, read_yaml, unseen_character
from orthores.errors import InputError

COMMAND_LINE = "command line"
MAX_FILES = 100

_SECTIONS = ("model", "data", "data.augment", "trainer", "stream", "checkpoint")
_NULLS = ("null", "None", "~")
LIMITS = ("trainer.max_epochs", "trainer.max_steps")
BUDGETS = ("budget.tokens", "budget.tokens_per_parameter", "budget.flops")

# An option of our schedules in steps, and the one that it replaces when both are set.
IN_STEPS = {
    "schedule.warmup_steps": "schedule.warmup_epochs",
    "schedule.decay_steps": "schedule.decay_fraction",
    "schedule.milestone_steps": "schedule.milestones",
}


@dataclass(frozen=True)
class Assignment:
    """`key` is dotted. For an object it holds the class, and `key.option` holds each option."""

    key: str
    value: Any
    source: str

    @property
    def flag(self) -> str:
        return (
            f"--{self.key}={self.value if isinstance(self.value, str) else json.dumps(self.value)}"
        )

    @property
    def is_flag(self) -> bool:
        return self.source == COMMAND_LINE

    @property
    def where(self) -> str:
        return f"--{self.key}" if self.is_flag else f"{self.source}: {self.key}"

    def is_under(self, *keys: str) -> bool:
        return any(f"{self.key}.".startswith(f"{key}.") for key in keys)


def read_arguments(args: Sequence[str]) -> list[Assignment]:
    """The assignments in `--config FILE` and `--key value` arguments, in order."""
    assignments: list[Assignment] = []
    files: list[Path] = []
    words = iter(args)
    for word in words:
        if unseen := unseen_character(word.partition("=")[0]):
            raise InputError(f"{word!r} has {unseen}")
        if not word.startswith("--") and word != "-c":
            raise InputError(f"unexpected argument {word!r}; options look like --key value")
        key, equals, text = word.lstrip("-").partition("=")
        text = text if equals else next(words, "")
        if not text.strip() or (not equals and text.startswith("--")):
            raise InputError(f"--{key} needs a value")
        if key in ("config", "c"):
            assignments += _read_file(find_config(text), (), files)
        elif key in _SECTIONS and not text.startswith("{"):
            path = find_config(text)
            assignments += flatten(read_yaml(path), str(path), key)
        else:
            value = parse_yaml(text, f"--{key}") if text.startswith("{") else FlagText(text)
            if text in _NULLS:
                value = None
            if value == {}:
                warnings.warn(
                    f"--{key} {{}} changes nothing, since mappings are merged key by key; null "
                    "removes a value",
                    stacklevel=1,
                )
            assignments += flatten(value, COMMAND_LINE, key)
    return assignments


def read_files(names: Sequence[str | Path]) -> list[Assignment]:
    """The assignments in config files and in their bases, in order."""
    files: list[Path] = []
    return [found for name in names for found in _read_file(find_config(name), (), files)]


def _read_file(path: Path, including: tuple[Path, ...], files: list[Path]) -> list[Assignment]:
    if path.resolve() in including:
        raise InputError(f"{path}: base: the file is its own base")
    files.append(path)
    if len(files) > MAX_FILES:
        raise InputError(f"{path}: base: more than the limit of {MAX_FILES} config files")
    content = read_yaml(path)
    bases = content.pop("base", [])
    assignments = []
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, str):
            raise InputError(f"{path}: base: expected a file or a list of files, not {base!r}")
        assignments += _read_file(find_config(base, path), (*including, path.resolve()), files)
    own = list(flatten(content, str(path)))
    seen = set()
    for assignment in own:  # `a.b: 1` beside `a: {b: 2}`, which YAML itself allows
        if assignment.key in seen:
            raise InputError(f"{path}: {assignment.key} is given twice")
        seen.add(assignment.key)
    # A class comes before its options, whatever their order in the file.
    return assignments + sorted(own, key=lambda assignment: assignment.key.count("."))


def flatten(value: Any, source: str, key: str = "") -> Iterator[Assignment]:
    if isinstance(value, Mapping):
        for name in sorted(value, key=lambda name: name != "class_path"):
            yield from flatten(value[name], source, f"{key}.{name}" if key else name)
    else:
        key = ".".join(part for part in key.split(".") if part not in ("class_path", "init_args"))
        yield Assignment(key, value, source)


def nested(assignments: Iterable[Assignment]) -> dict[str, Any]:
    """The inverse of `flatten`, in which a later value replaces all that its key held before.

    So naming a class drops the options given before it. A key that ends in + adds to a list, and
    an option under a list goes to its last class.
    """
    tree: dict[str, Any] = {}
    for assignment in assignments:
        *parents, name = assignment.key.split(".")
        node = tree
        for parent in parents:
            node = _opened(node, parent.removesuffix("+"))
        value = copy.deepcopy(assignment.value)
        if name.endswith("+"):
            name = name.removesuffix("+")
            value = _as_list(node.get(name), name) + _as_list(value, name)
        node[name] = value
    return tree


def _opened(node: dict[str, Any], key: str) -> dict[str, Any]:
    """The mapping that takes the options under `key`."""
    holder: Any = node
    place: Any = key
    if str(node.get(key)).startswith("[") and _as_list(node[key], key):
        holder = node[key] = _as_list(node[key], key)
        place = -1
    held = holder[place] if holder is not node else node.get(key)
    if not isinstance(held, dict):
        holder[place] = {"class_path": held} if isinstance(held, str) else {}
    return holder[place]


def _as_list(value: Any, key: str) -> list[Any]:
    if isinstance(value, FlagText) and value.startswith("["):
        return parse_yaml(value, f"--{key}")
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def last_value(assignments: Iterable[Assignment], key: str) -> Any:
    """What the assignments come to for one option, or None if none sets it."""
    values = [one.value for one in in_force(assignments) if one.key == key]
    return values[-1] if values else None


def in_force(assignments: Iterable[Assignment]) -> list[Assignment]:
    """Files first, so that a flag beats a file wherever it stands, and one length of each kind."""
    ordered = sorted(assignments, key=lambda assignment: assignment.is_flag)
    return _with_last_budget(_with_last_unit(ordered))


def _with_last_unit(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Drop a length in steps if a later file or flag gives it in the other unit."""
    named = [str(a.value) for a in assignments if a.key == "schedule"]
    if named and "." in named[-1] and not named[-1].startswith("orthores."):
        return list(assignments)  # a user's schedule may need both
    return [
        earlier
        for index, earlier in enumerate(assignments)
        if earlier.key not in IN_STEPS
        or not any(_changes_unit(later, earlier) for later in assignments[index + 1 :])
    ]


def _with_last_budget(assignments: Sequence[Assignment]) -> list[Assignment]:
    """A budget and any other length replace each other, unless one file gives both."""
    return [
        earlier
        for index, earlier in enumerate(assignments)
        if earlier.key not in (*LIMITS, *BUDGETS)
        or not any(_changes_length(later, earlier) for later in assignments[index + 1 :])
    ]


def replaces_length(key: str, value: Any, earlier_key: str) -> bool:
    keys = {key, earlier_key}
    are_rivals = len(keys) == 2 and keys <= {*LIMITS, *BUDGETS} and keys != {*LIMITS}
    return are_rivals and str(value) not in (*_NULLS, "-1")


def _changes_length(later: Assignment, earlier: Assignment) -> bool:
    return replaces_length(later.key, later.value, earlier.key) and not _in_one_file(later, earlier)


def _changes_unit(later: Assignment, earlier: Assignment) -> bool:
    return IN_STEPS.get(earlier.key) == later.key and not _in_one_file(later, earlier)


def _in_one_file(one: Assignment, other: Assignment) -> bool:
    return one.source == other.source != COMMAND_LINE
