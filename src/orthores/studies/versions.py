"""Each run of a sweep in the folder that the present code and inputs give it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orthores.config.identity import Settings
from orthores.errors import InputError
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Source
from orthores.storage.versions import (
    Present,
    choose_version,
    edit_refusal,
    versions_of,
)
from orthores.studies.plan import PlannedRun, changes, work_in


@dataclass(frozen=True)
class Versions:
    """
    Attributes:
        source: The code with which the sweep trains.
        digest_of: Gives an input file's digest.
    """

    source: Source
    digest_of: Callable[[Path], str]

    def __call__(self, runs: list[PlannedRun]) -> list[PlannedRun]:
        """Refuses runs with other settings, and edited ones unless the user has said what to do."""
        placed = [self._placed(replace(run, version="", is_edited=False)) for run in runs]
        if changed := [(run, lines) for run, _ in placed if (lines := changes(run))]:
            run, lines = changed[0]
            raise InputError(
                f"{run.out}: {len(changed)} of its runs began with other settings. "
                f"In {run.name}:\n  "
                + "\n  ".join(lines)
                + "\nRepeat the earlier command, choose another --out, or move those runs away."
            )
        if asking := {
            r.name: edited for r, edited in placed if edited and r.checked.new_if_edited is None
        }:
            raise _refusal(runs[0].out, asking)
        return [run for run, _ in placed]

    def _placed(self, run: PlannedRun) -> tuple[PlannedRun, list[str]]:
        first, present = RunFolder(run.folder), self._present(run.settings, run.checked.data_root)
        works = {folder: work_in(folder) for folder in versions_of(first)}
        begun = {folder: result.origin for folder, result in works.items() if result}
        for folder, origin in begun.items():
            # Another version may not be a way around other settings.
            there = replace(run, version=folder.path.name.removeprefix(first.path.name))
            if changes(there, present.explained_by_edits(origin, folder)):
                return there, []
        is_new = bool(run.checked.new_if_edited)
        folder, edited = choose_version(first, begun, present, is_new)
        version = folder.path.name.removeprefix(first.path.name)
        return replace(run, version=version, is_edited=bool(edited) and not is_new), edited

    def outdated(
        self, out: Path, entries: list[dict[str, Any]], new_if_edited: bool | None
    ) -> set[str]:
        """Those of the runs outside this command's part that its report may no longer count."""
        found = {}
        for entry in entries:
            folder = RunFolder(out / entry["folder"])
            if new_if_edited is not False and (result := work_in(folder)):
                origin = result.origin
                found[entry["folder"]] = list(
                    self._present(origin.settings).edits_since(origin, folder)
                )
        found = {name: edited for name, edited in found.items() if edited}
        if found and new_if_edited is None:
            raise _refusal(out, found)
        return set(found)

    def _present(self, settings: Settings, data_root: object = None) -> Present:
        return Present(self.source, settings, data_root, {}, self.digest_of)


def _refusal(out: Path, edits: Mapping[str, list[str]]) -> InputError:
    first, more = next(iter(edits)), len(edits) - 1
    subject = f"{out}: {first}" + (f" and {more} more of its runs" if more else "")
    return edit_refusal(subject, [name for edited in edits.values() for name in edited])
