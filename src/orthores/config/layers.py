"""Config files and flags as one ordered list of assignments, each knowing where it came from."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orthores.config.reading import find_config, parse_yaml, read_yaml, unseen_character
from orthores.errors import InputError

COMMAND_LINE = "command line"
MAX_FILES = 100

_SECTIONS = ("model", "data", "data.augment", "trainer", "stream", "checkpoint")
_POLICY = "model.policy"
# Other spellings of an option, and the one that configs and run names hold.
ALIASES = {
    "task.label_smoothing": "model.label_smoothing",
    "stream.num_examples": "stream.num_images",
}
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
    def where(self) -> str:
        return f"--{self.key}" if self.source == COMMAND_LINE else f"{self.source}: {self.key}"

    @property
    def sets_policy(self) -> bool:
        return self.is_under(_POLICY)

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
            # Other values stay text, for the parser to read by the option's type.
            untyped = text.startswith("{") or key.startswith((_POLICY, "groups")) or text == "None"
            if key.startswith("groups.") and text.startswith("*"):  # a pattern, not a YAML alias
                untyped = False
            value = parse_yaml(text, f"--{key}") if untyped else text
            if value == {}:
                warnings.warn(
                    f"--{key} {{}} changes nothing, since mappings are merged key by key; null "
                    "removes a value",
                    stacklevel=1,
                )
            assignments += flatten(value, COMMAND_LINE, key)
    return assignments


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
        yield Assignment(ALIASES.get(key, key), value, source)


def fold_policy(assignments: Sequence[Assignment], default: str) -> dict[str, Any]:
    """The policy's spec. Naming a class drops the options given before, so none carries over."""
    holder: dict[str, Any] = {"policy": default}
    flags: list[str] = []
    for assignment in assignments:
        if assignment.sets_policy:
            if assignment.source == COMMAND_LINE:
                lost = [flag for flag in flags if flag.startswith(f"{assignment.key}.")]
                if lost and assignment.key not in flags:
                    raise InputError(
                        f"--{lost[0]} must come after --{assignment.key}; in a study, give it "
                        "where the class is named"
                    )
                flags.append(assignment.key)
            *parents, name = assignment.key.split(".")[1:]
            node = holder
            for parent in parents:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {"class_path": node[parent]} if parent in node else {}
                node = node[parent]
            node[name] = assignment.value
    return holder["policy"]


def fold_groups(assignments: Sequence[Assignment]) -> dict[str, Any]:
    """The parameter groups, in the order of their first mention. Null removes what it names."""
    holder: dict[str, Any] = {}
    for assignment in (a for a in assignments if a.is_under("groups")):
        *parents, name = assignment.key.split(".")
        node = holder
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        node[name] = assignment.value
        if assignment.value is None and len(parents) < 3:
            del node[name]
    return holder.get("groups", {})


def with_last_unit(assignments: Sequence[Assignment]) -> list[Assignment]:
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


def with_last_budget(assignments: Sequence[Assignment]) -> list[Assignment]:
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
    return are_rivals and str(value) not in ("None", "null", "-1")


def _changes_length(later: Assignment, earlier: Assignment) -> bool:
    return replaces_length(later.key, later.value, earlier.key) and not _in_one_file(later, earlier)


def _changes_unit(later: Assignment, earlier: Assignment) -> bool:
    return IN_STEPS.get(earlier.key) == later.key and not _in_one_file(later, earlier)


def _in_one_file(one: Assignment, other: Assignment) -> bool:
    return one.source == other.source != COMMAND_LINE


def overruled_flags(assignments: Sequence[Assignment]) -> Iterator[str]:
    """A line for each flag that a file given after it undoes."""
    for index, flag in enumerate(assignments):
        if flag.source != COMMAND_LINE:
            continue
        later = [a for a in assignments[index + 1 :] if _replaces(a, flag)]
        if later and later[-1].source != COMMAND_LINE:
            yield f"{later[-1].source} comes after --{flag.key} and overrules it; put files first"


def _replaces(later: Assignment, earlier: Assignment) -> bool:
    drops_options = later.sets_policy and earlier.key.startswith(f"{later.key}.")
    other_unit = _changes_unit(later, earlier) or _changes_unit(earlier, later)
    return (
        later.key == earlier.key or drops_options or other_unit or _changes_length(later, earlier)
    )
