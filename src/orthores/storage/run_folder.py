"""Run folders: their files, the lock that gives each one writer, and finding them under a root."""

import errno
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import IO, Any

from orthores.errors import DamagedFile, InputError
from orthores.scores import Score, scores_of
from orthores.storage.files import (
    append,
    checksum,
    file_checksum,
    read_json,
    read_record,
    require_keys,
    set_aside,
    verified,
    with_checksum,
    write_json,
)
from orthores.storage.source import Origin
from orthores.storage.sweep_file import SWEEP_FILE
from orthores.storage.tables import read_table
from orthores.storage.upgrades import RUN_VERSION, upgraded_result

MAX_FOLDERS = 100_000
FINISHED = ("done", "diverged")  # the statuses from which a run does not go on
EVENTS_PREFIX = "events.out.tfevents."
LABEL_KEYS = {"arch": str, "data": str, "policy": str, "seed": int}

_LOCK = ".lock"
_STATUSES = ("running", "interrupted", "failed", *FINISHED)
_READER_KEYS: dict[str, type | UnionType] = {
    "status": str,
    "steps": int,
    "unit": str,
    **dict.fromkeys(["scores", "sources", "accepted_sources", "changes"], list),
    **dict.fromkeys(["files", "own_code", "input_files", "basis"], dict),
    "init_from": dict | None,
}
_RESULT_KEYS: dict[str, type | UnionType] = {
    "error": str | None,
    "total_steps": int,
    "val_epochs": int,
    "seconds": int | float,
    "label": dict,
    "settings": dict,
    "defaults": dict,
}


@dataclass(frozen=True)
class RunResult:
    """Where a run stands, as its result.json says.

    Attributes:
        folder: The run folder.
        entries: All of result.json. docs/stored_formats.md lists its keys.
    """

    folder: Path
    entries: Mapping[str, Any]

    @property
    def status(self) -> str:
        """running, done, interrupted, diverged or failed."""
        return self.entries["status"]

    @property
    def has_ended(self) -> bool:
        return self.status in FINISHED

    @property
    def error(self) -> str | None:
        """Why it stopped before its last step."""
        return self.entries.get("error")

    @property
    def steps(self) -> int:
        return self.entries["steps"]

    @property
    def total_steps(self) -> int:
        return self.entries["total_steps"]

    @property
    def seconds(self) -> float:
        return self.entries["seconds"]

    @property
    def deciding_score(self) -> Score:
        return scores_of(self.entries)[0]

    @property
    def scores(self) -> dict[str, float]:
        """Each score of the last validation, by its name. It is empty before the first."""
        values = {s.name: self.entries.get(f"val_{s.name}") for s in scores_of(self.entries)}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def origin(self) -> Origin:
        return Origin.stored_in(self.entries)

    def __repr__(self) -> str:
        shown = {"status": self.status, "steps": self.steps, "scores": self.scores}
        parts = (f"{name}={value!r}" for name, value in shown.items())
        return f"RunResult({', '.join(parts)}, folder={str(self.folder)!r})"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = path = Path(path)
        self.config = path / "config.yaml"
        self.result = path / "result.json"
        self.launches = path / "launches.json"
        self.metrics = path / "metrics.csv"
        self.stream = path / "stream.csv"
        self.features = path / "features.npy"
        self.source = path / "source"
        self.evaluations = path / "evaluations"
        self.checkpoints = path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.best = self.checkpoints / "best.ckpt"
        self.extra_checkpoints = self.checkpoints / "extra"  # of a ModelCheckpoint
        self._event_list = path / ".events"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunFolder) and self.path == other.path

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def written_at(self) -> int:
        return (self.result if self.result.exists() else self.last).stat().st_mtime_ns

    def logs(self) -> list[Path]:
        """The files that only grow: the tables and TensorBoard's events."""
        return [table for table in (self.metrics, self.stream) if table.exists()] + self.events()

    def events(self) -> list[Path]:
        """The event files that the run wrote. Any others in the folder are the user's."""
        listed = self._event_list.read_bytes().splitlines() if self._event_list.exists() else []
        found = self.path.glob(f"{EVENTS_PREFIX}*")
        return sorted(path for path in found if os.fsencode(path.name) in listed)

    def claim_events(self, name: str) -> None:
        if self.path / name not in self.events():
            append(self._event_list, os.fsencode(f"{name}\n"))

    def read_result(self) -> RunResult:
        result = upgraded_result(read_record(self.result, RUN_VERSION))
        require_keys(self.result, result, _READER_KEYS)
        if result["status"] not in _STATUSES:
            raise DamagedFile(f"{self.result}: is damaged (the status is {result['status']!r})")
        try:
            scores_of(result)[0]
        except (IndexError, TypeError, AttributeError, InputError) as error:
            raise DamagedFile(f"{self.result}: is damaged (its scores: {error})") from error
        return RunResult(self.path, result)

    def read_whole_result(self) -> RunResult:
        """As `read_result`, with every entry that `fit` needs to know a run and to sum it up."""
        result = self.read_result()
        require_keys(self.result, result.entries, _RESULT_KEYS)
        require_keys(self.result, result.entries["label"], LABEL_KEYS)
        if result.entries["val_epochs"]:
            keys = [*result.deciding_score.summarise([]), "val_samples"]
            require_keys(self.result, result.entries, dict.fromkeys(keys, int | float))
        return result

    def trusted_result(self) -> RunResult | None:
        """None if there is no result, or a damaged one that the checkpoint will replace."""
        try:
            return self.read_whole_result() if self.result.exists() else None
        except DamagedFile as error:
            if not self.last.exists():
                raise DamagedFile(f"{error}; delete the run folder to start again") from error
            warnings.warn(f"{error}; it will be written again from {self.last.name}", stacklevel=2)
            return None

    def write_result(self, entries: Mapping[str, Any]) -> RunResult:
        """A run that has just ended also gets the checksums of its files."""
        content = {"format_version": RUN_VERSION, **entries}
        if "files" not in content:
            content["files"] = self._checksums() if content["status"] in FINISHED else {}
        write_json(self.result, with_checksum(content))
        return RunResult(self.path, content)

    def _checksums(self) -> dict[str, str]:
        tables = [table for table in (self.metrics, self.stream) if table.exists()]
        others = [path for path in (self.features, *self.events()) if path.exists()]
        return {table.name: checksum(read_table(table).csv) for table in tables} | {
            path.name: file_checksum(path) for path in others
        }

    def read_launches(self) -> list[dict[str, Any]]:
        launches = read_json(self.launches) if self.launches.exists() else []
        if not (isinstance(launches, list) and all(isinstance(one, dict) for one in launches)):
            raise DamagedFile(f"{self.launches}: is damaged (not a list of launches)")
        return [verified(self.launches, launch) for launch in launches]

    def add_launch(self, launch: dict[str, Any]) -> None:
        try:
            earlier = self.read_launches()
        except InputError as error:
            earlier, kept = [], set_aside(self.launches)
            warnings.warn(f"{error}; it is now {kept.name}, and a new list begins", stacklevel=2)
        write_json(self.launches, [with_checksum(one) for one in (*earlier, launch)])

    def amend_launch(self, **changes: Any) -> None:
        *earlier, last = self.read_launches()
        write_json(self.launches, [with_checksum(one) for one in (*earlier, last | changes)])

    def is_live(self) -> bool | None:
        """Whether another process owns the folder. None if the file system cannot tell."""
        try:
            with (self.path / _LOCK).open() as file:
                _test_lock(file)
        except FileNotFoundError:
            return False
        except OSError as error:
            is_held = error.errno in (errno.EACCES, errno.EAGAIN) and not error.filename
            return True if is_held else None
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder and own it. The system frees the lock when its process dies."""
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            file = (self.path / _LOCK).open("a")
        except OSError as error:
            raise InputError(f"run_dir: cannot write to {self.path}: {error.strerror}") from error
        with file:
            try:
                _lock(file)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(
                        f"{self.path}: another process is running here; wait for it, or choose "
                        "another --run_dir",
                        key="run_dir",
                    ) from error
                warnings.warn(
                    f"{self.path}: this file system has no locks ({error.strerror}), so nothing "
                    "stops a second process from writing here",
                    stacklevel=1,
                )
            yield


@dataclass
class Found:
    sweeps: list[Path] = field(default_factory=list)
    runs: list[Path] = field(default_factory=list)  # those of the sweeps too
    warnings: list[str] = field(default_factory=list)


def search(root: Path) -> Found:
    """The sweeps and the runs under a folder."""
    if not root.is_dir():
        raise InputError(f"{root}: {'not a folder' if root.exists() else 'no such folder'}")
    found, seen = Found(), set()

    def note(error: OSError) -> None:
        found.warnings.append(
            f"{error.filename} cannot be listed ({error.strerror}), so runs in it may be left out."
        )

    for folder, children, files in os.walk(root, onerror=note, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            children.clear()
            continue
        seen.add(real)
        if len(seen) > MAX_FOLDERS:
            raise InputError(f"{root}: more than {MAX_FOLDERS:,} folders; name the one with runs")
        children[:] = sorted(child for child in children if not child.startswith("."))
        if SWEEP_FILE in files:
            found.sweeps.append(Path(folder))
        elif "result.json" in files:
            found.runs.append(Path(folder))
            children.clear()
        elif "launches.json" in files:
            found.warnings.append(f"{folder} has lost its result.json; repeat the run's command.")
    return found


def _lock(file: IO[str]) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Unlike flock, lockf is not inherited by loader workers, which may outlive a killed run.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _test_lock(file: IO[str]) -> None:
    if sys.platform == "win32":
        _lock(file)  # closing the file frees it
    else:
        os.lockf(file.fileno(), os.F_TEST, 0)  # takes nothing, so it cannot turn a run away
