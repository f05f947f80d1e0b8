"""What has been edited since a run began, and the folder that each version of the run gets."""

import glob
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orthores.config.identity import DATA_CONTENT, Settings, diff
from orthores.config.reading import read_yaml
from orthores.errors import InputError
from orthores.storage.files import checksum, file_checksum
from orthores.storage.imports import UNSAVED, current_text
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Origin, Source, listed, read_source

DATA, WEIGHTS, UNKNOWN_CODE = "its data", "its pretrained weights", "its unrecorded code"


@dataclass(frozen=True)
class Present:
    """The code and the inputs that a run would have if it began now.

    Attributes:
        source: The modules whose text is known. Any other is looked up as an import would find it.
        settings: Of which the digests of the data count here.
        data_root: The data's absolute path. Data from another place makes another run, and not
            another version of this one.
        basis: As an Origin's, if the network has been built.
        digest_of: Gives a file's digest.
    """

    source: Source
    settings: Settings
    data_root: object
    basis: Mapping[str, str]
    digest_of: Callable[[Path], str] = file_checksum

    def edits_since(self, origin: Origin, folder: RunFolder) -> dict[str, object]:
        """Each file or input that is not as the run had it, with its digest now."""
        edits: dict[str, object] = {**edited_code(origin, folder, self.source)}
        for name, digest in origin.input_files.items():
            with suppress(OSError):  # a file that is gone cannot give another result
                if (now := self.digest_of(Path(name).expanduser())) != digest:
                    edits[name] = now
        if self.has_edited_data(origin, folder):
            edits[DATA] = [self.settings.get(key) for key in DATA_CONTENT]
        weights = origin.basis.get("weights"), self.basis.get("weights")
        if None not in weights and weights[0] != weights[1]:
            edits[WEIGHTS] = weights[1]
        return edits

    def has_edited_data(self, origin: Origin, folder: RunFolder) -> bool:
        changed = set(diff(origin.settings, self.settings)) & self.settings.keys()
        if changed.isdisjoint(DATA_CONTENT):
            return False
        try:
            return read_yaml(folder.config)["data"].get("root") == self.data_root
        except (InputError, LookupError):
            return False

    def explained_by_edits(self, origin: Origin, folder: RunFolder) -> set[str]:
        """The settings that an edit changes without any option being given another value."""
        defaults = origin.settings.defaults.keys() & self.settings.defaults.keys()
        return defaults | set(DATA_CONTENT if self.has_edited_data(origin, folder) else ())


def edited_code(origin: Origin, folder: RunFolder, known: Source) -> dict[str, str | None]:
    """The run's modules that differ now, by their paths, each with its digest now."""
    versions = [origin.read_sources(folder.source)[0][-1]]
    for id in origin.accepted_sources:
        with suppress(InputError):
            versions.append(read_source(folder.source, id))
    return min((edited_modules(version, known) for version in versions), key=len)


def edited_modules(old: Source, known: Source) -> dict[str, str | None]:
    if not old.digests:
        return {UNKNOWN_CODE: None}
    unknown = old.digests.keys() - known.digests.keys() - {UNSAVED}
    others = {name: current_text(name) for name in unknown}
    now = Source.of(old.files | known.files)
    now = now.with_texts({name: text or b"" for name, text in others.items()})
    return {path: checksum(now.files[path]) for path in now.edits_since(old)}


def first_version(path: Path) -> Path:
    """The folder of a run's first version, from that of any."""
    path = path.resolve() if path.name in ("", "..") else path
    return path.with_name(re.sub(r"-code-[0-9a-f]{8}$", "", path.name))


def versions_of(folder: RunFolder) -> list[RunFolder]:
    """The folder, and those beside it that hold other versions of its run."""
    first = first_version(folder.path)
    later = sorted(first.parent.glob(f"{glob.escape(first.name)}-code-{'[0-9a-f]' * 8}"))
    return list(dict.fromkeys([folder, *map(RunFolder, (first, *later))]))


def choose_version(
    first: RunFolder,
    begun: Mapping[RunFolder, Origin],
    present: Present,
    new_if_edited: bool | None,
    ended: Collection[RunFolder] = (),
) -> tuple[RunFolder, list[str]]:
    """The folder for the present code and inputs, and the edits since the latest version.

    Args:
        first: The folder of a run's first version.
        begun: The versions that hold work.
        ended: Those of them that a new version may follow unasked.
    """
    edits = {folder: present.edits_since(origin, folder) for folder, origin in begun.items()}
    for folder in begun:
        if not edits[folder]:
            return folder, []
    if not begun:
        return first, []
    latest = max(begun, key=lambda folder: folder.written_at)
    edited = list(edits[latest])
    if new_if_edited is False:
        return latest, edited
    if new_if_edited is None and latest not in ended:
        raise edit_refusal(f"the run in {latest.path}", edited)
    return _unused_folder(first, begun, json.dumps(edits[latest], sort_keys=True)), edited


def _unused_folder(first: RunFolder, taken: Collection[RunFolder], edits: str) -> RunFolder:
    """Its name follows from the edits, so that all ranks and a repeated sweep agree on it."""
    folder = first
    while folder in taken:
        edits = checksum(edits.encode())
        folder = RunFolder(f"{first_version(first.path)}-code-{edits[:8]}")
    return folder


def edit_refusal(subject: str, edited: Iterable[str]) -> InputError:
    return InputError(
        f"{subject} began before a change to {listed(set(edited))}.\n"
        "To train the new version in a folder of its own, add --new_if_edited true.\n"
        "If it is still the same run, add --new_if_edited false."
    )
