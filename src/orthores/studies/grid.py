"""The parts of a study: choices on each axis, and the cells that they combine into."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orthores.config.layers import read_files

ARM, RUNG = "arm", "rung"
TRIALS_FOLDER = "tuning"

_RESERVED_FOLDERS = ("report", "slurm", "sweep.json")


@dataclass(frozen=True)
class Choice:
    """An arm, one value of a grid axis, or what all runs share."""

    name: str
    files: tuple[Path, ...]
    settings: dict[str, Any]
    listed: bool = False  # from a list of values, so the name states the setting
    tune: dict[str, list["Choice"]] = field(default_factory=dict)  # an arm's or a rung's own


@dataclass(frozen=True)
class Cell:
    """One arm at one grid point: the runs that differ only in their seed."""

    choices: dict[str, Choice]  # by axis; the last is the arm
    args: tuple[str, ...]
    tuned: tuple[Choice, ...] = ()  # one value of each tuned option
    is_trial: bool = False  # a run that only serves to choose those values
    on_ladder: bool = False  # then the axis before the arm's is that of the rungs
    start_from: str | None = None  # an earlier sweep
    starts: dict[int, str] = field(default_factory=dict)  # its checkpoint for each seed

    @property
    def group(self) -> tuple[str, ...]:
        return tuple(choice.name for choice in self.choices.values())[:-1]

    @property
    def arm(self) -> Choice:
        return list(self.choices.values())[-1]

    @property
    def rung(self) -> str | None:
        return self.choices[RUNG].name if self.on_ladder else None

    @property
    def name(self) -> str:
        return "/".join((*self.group, self.arm.name))

    @property
    def folder(self) -> str:
        own = [folder_name(choice.name) for choice in self.choices.values()]
        tuned = [folder_name(choice.name) for choice in self.tuned]
        return "/".join([*own, TRIALS_FOLDER, *tuned] if self.is_trial else own + tuned)

    @property
    def label(self) -> str:
        values = ", ".join(choice.name for choice in self.tuned)
        return f"{self.name} at {values}" if values else self.name

    @property
    def tuned_values(self) -> dict[str, Any]:
        return {key: value for choice in self.tuned for key, value in choice.settings.items()}


def values_set_by(choice: Choice) -> dict[str, Any]:
    """The settings that a choice gives, itself or in its files."""
    return {one.key: one.value for one in read_files(choice.files)} | choice.settings


def keys_set_by(choice: Choice) -> set[str]:
    return set(values_set_by(choice))


def folder_name(name: str) -> str:
    safe = re.sub(r"[^A-Za-z0-9_.=+-]+", "_", name).strip(".-")[:60]
    if safe and safe == name and name.casefold() not in _RESERVED_FOLDERS:
        return name
    return f"{safe}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"
