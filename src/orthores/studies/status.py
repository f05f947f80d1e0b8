"""Where each run under a folder stands, from small files only and without importing torch."""

import os
import platform
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

from orthores.errors import DamagedFile, InputError
from orthores.storage.run_folder import FINISHED, RunFolder, RunResult, search
from orthores.storage.sweep_file import listed_runs, read_sweep
from orthores.studies.slurm import job_file, jobs_in_queue

_TAIL_BYTES = 1 << 14
_RECENT_SECONDS = 120


@dataclass(frozen=True)
class RunStatus:
    folder: Path
    state: str  # docs/studies.md lists them
    step: int | None = None
    total_steps: int | None = None
    score: str = ""
    seconds_left: float | None = None
    problem: str = ""
    seconds_in_all: float | None = None  # as far as its pace tells


def read_statuses(root: Path) -> tuple[list[RunStatus], list[str]]:
    """With the runs that sweeps have planned and not begun. Also returns warnings."""
    found, planned = search(root), []
    for sweep in found.sweeps:
        try:
            planned += [sweep / entry["folder"] for entry in listed_runs(read_sweep(sweep))]
        except InputError as error:
            found.warnings.append(str(error))
    folders = list(dict.fromkeys([*planned, *found.runs]))
    if not folders:
        cause = found.warnings[0] if found.warnings else "no result.json or sweep.json under it"
        raise InputError(f"{root}: no runs: {cause}")
    jobs = jobs_in_queue(folders)
    if jobs is None:
        found.warnings.append("squeue does not answer, so the state of submitted runs is unknown")
    statuses = []
    for folder in folders:
        is_unknown = jobs is None and job_file(folder).exists()
        queued = None if is_unknown else folder in (jobs or {})
        statuses.append(_status(RunFolder(folder), queued))
    return statuses, found.warnings + [status.problem for status in statuses if status.problem]


def seconds_left_in_all(statuses: list[RunStatus]) -> float | None:
    """At the present number of runs at a time. None until some run has shown its pace.

    A run that has not begun is taken to last as long as the timed ones nearest to its folder.
    """
    timed = [(run.folder.parents, run.seconds_in_all) for run in statuses if run.seconds_in_all]
    lengths = defaultdict(list)
    for places, seconds in timed:
        for place in places:
            lengths[place].append(seconds)
    left = []
    for run in (run for run in statuses if run.state not in FINISHED):
        alike = next(filter(None, map(lengths.get, run.folder.parents)), None)
        if run.seconds_left is None and not alike:
            return None
        left.append(fmean(alike or ()) if run.seconds_left is None else run.seconds_left)
    running = sum(run.state == "running" for run in statuses)
    return max([sum(left) / max(running, 1), *left])


def _status(folder: RunFolder, queued: bool | None) -> RunStatus:
    try:
        # Asked on both sides of the reading, since a run may start or end meanwhile.
        live = folder.is_live()
        if not folder.result.exists():
            state = "starting" if live else "queued" if queued else "waiting"
            return RunStatus(folder.path, "unknown" if queued is None and not live else state)
        result = folder.read_result()
        state = _state(folder, result.status, live or folder.is_live(), queued)
        step = max(result.steps, _logged_step(folder) if state == "running" else 0)
        total, score = result.total_steps, result.deciding_score
        value = result.scores.get(score.name)
        latest = "" if value is None else f"{score.format(value)} {score.label}"
        pace = _seconds_per_step(folder, result, step)
        left = None if pace is None or state in FINISHED else pace * max(0, total - step)
        return RunStatus(folder.path, state, step, total, latest, left, "", pace and pace * total)
    except DamagedFile as error:
        return RunStatus(folder.path, "damaged", problem=str(error))
    except (InputError, OSError) as error:
        return RunStatus(folder.path, "unknown", problem=str(error))
    except (LookupError, TypeError, ValueError) as error:
        return RunStatus(folder.path, "damaged", problem=f"{folder.result} is damaged ({error!r})")


def _state(folder: RunFolder, stored: str, live: bool | None, queued: bool | None) -> str:
    """A killed run's result.json still says running, but the system has freed its lock."""
    if stored in FINISHED:
        return stored
    if live:
        return "running"
    if queued:
        return "queued"
    if stored != "running":
        return stored
    if live is None or queued is None or _was_just_written_elsewhere(folder):
        return "unknown"
    return "killed"


def _was_just_written_elsewhere(folder: RunFolder) -> bool:
    """Some cluster file systems show a lock only on the machine that holds it."""
    host = _last_launch(folder).get("hardware", {}).get("host", platform.node())
    written = max(path.stat().st_mtime for path in (folder.result, *folder.logs()))
    return host != platform.node() and time.time() - written < _RECENT_SECONDS


def _last_launch(folder: RunFolder) -> dict[str, Any]:
    try:
        return folder.read_launches()[-1]
    except (InputError, IndexError):
        return {}


def _logged_step(folder: RunFolder) -> int:
    """result.json has only the step of the last checkpoint."""
    try:
        with folder.metrics.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return max(map(int, re.findall(rb"\n(\d+),train/lr,", file.read())), default=0)
    except FileNotFoundError:
        return 0


def _seconds_per_step(folder: RunFolder, result: RunResult, step: int) -> float | None:
    """Validation and saving included."""
    if result.steps:
        return result.seconds / result.steps
    if not step or not (launch := _last_launch(folder)):
        return None
    started = datetime.fromisoformat(launch["time"]).timestamp()
    return max(0.0, folder.metrics.stat().st_mtime - started) / step
