"""The folder of a run: the one that holds this same run already, or a new one."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from orthores.config.identity import diff
from orthores.errors import InputError
from orthores.runs.changes import Changes
from orthores.runs.experiment import Experiment
from orthores.runs.progress import say
from orthores.storage.checkpoint import read_checkpoint
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Origin, listed
from orthores.storage.versions import Present, choose_version, versions_of


class _Work(NamedTuple):
    origin: Origin
    total_steps: int | None
    has_ended: bool


def find_folder(experiment: Experiment, present: Present) -> RunFolder:
    """It is refused if the run had other code or inputs, and the user must say what that means."""
    config = experiment.config
    if config.run_dir is None:
        first, works = _by_settings(experiment, present)
        ended = [folder for folder, work in works.items() if work.has_ended and not config.extend]
    else:
        first, ended = RunFolder(Path(config.run_dir).expanduser()), []
        works = _by_name(first, experiment, present)
    if not works:
        return first
    origins = {folder: work.origin for folder, work in works.items()}
    folder, edited = choose_version(first, origins, present, config.new_if_edited, ended)
    if folder not in works and experiment.hardware.is_first_rank:
        say(f"This is a new version of the run, after a change to {listed(edited)}.")
    return folder


def _by_settings(
    experiment: Experiment, present: Present
) -> tuple[RunFolder, dict[RunFolder, _Work]]:
    """The folder that a new run would get, and the versions of this run that have begun.

    Those are found by their settings, so the digest in a name need not be today's.
    """
    arch, data, policy, seed = (
        re.sub(r"[^a-z0-9.]+", "_", str(part).lower())[:48].strip("_")
        for part in experiment.label.values()
    )
    trainer, named = experiment.config.trainer, experiment.settings
    if trainer.precision == "auto":
        # So that a requeue onto other hardware finds its run, and does not start another.
        named = named.updated({"trainer.precision": "auto"})
    root = Path(trainer.default_root_dir).expanduser()
    works = {}
    for path in sorted(root.glob(f"{arch}-{data}-*-seed{seed}-*")):
        is_ours = re.search(r"-seed\d+-[0-9a-f]{8}(-code-[0-9a-f]{8})?$", path.name)
        folder = RunFolder(path)
        if is_ours and (work := _work_in(folder)):
            explained = present.explained_by_edits(work.origin, folder)
            if not diff(work.origin.settings, experiment.settings, explained):
                works[folder] = work
    return RunFolder(root / f"{arch}-{data}-{policy}-seed{seed}-{named.digest}"), works


def _by_name(named: RunFolder, experiment: Experiment, present: Present) -> dict[RunFolder, _Work]:
    """Only a command that asks for versions is led to another folder than the one it names."""
    if _work_in(named) is None:
        return {}
    works = {}
    for folder in versions_of(named) if experiment.config.new_if_edited else [named]:
        if work := _work_in(folder):
            changes = Changes(work.origin.settings, work.total_steps, experiment)
            explained = present.explained_by_edits(work.origin, folder)
            if folder == named:
                changes.require_allowed(folder, explained)
            if not changes.refused(explained):
                works[folder] = work
    return works


def _work_in(folder: RunFolder) -> _Work | None:
    """None if there is no result or checkpoint to lose, as after a crash in the first step."""
    with suppress(InputError):
        result = folder.read_whole_result()
        if result.has_ended or folder.last.exists():
            return _Work(result.origin, result.total_steps, result.has_ended)
    if folder.last.exists():
        with suppress(InputError):  # the launch names the damage
            checkpoint = read_checkpoint(folder.last, mapped=True)
            if origin := checkpoint.origin:
                steps = checkpoint.progress.get("total_steps")
                return _Work(origin, steps, checkpoint.entry["finished"])
    return None
