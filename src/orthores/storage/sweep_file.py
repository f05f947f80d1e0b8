"""sweep.json on disk. docs/studies.md describes it."""

from collections.abc import Mapping
from pathlib import Path
from types import UnionType
from typing import Any, get_args

from orthores.errors import DamagedFile
from orthores.scores import Summary
from orthores.storage.files import read_record, require_keys, with_checksum, write_json
from orthores.storage.upgrades import SWEEP_VERSION, upgraded_sweep

SWEEP_FILE = "sweep.json"

_KEYS: dict[str, type | UnionType] = {
    "title": str,
    "baseline": str,
    "varies": list,
    "warnings": list,
    "seeds": list | None,
    "runs": list,
    "test_sets": dict,
}
_RUN_KEYS = {
    "folder": str,
    "group": str,
    "arm": str,
    "seed": int,
    "overrides": list,
    "settings": dict,
    "defaults": dict,
}
_TUNING_KEYS = {"group": str, "arm": str, "warnings": list, "runs": list}


def listed_runs(content: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The tuning runs, then those of the comparison."""
    return [*(run for arm in content["tuning"] for run in arm["runs"]), *content["runs"]]


def write_sweep(folder: Path, content: Mapping[str, Any]) -> None:
    write_json(folder / SWEEP_FILE, with_checksum({"format_version": SWEEP_VERSION, **content}))


def read_sweep(folder: Path) -> dict[str, Any]:
    path = folder / SWEEP_FILE
    try:
        content = upgraded_sweep(read_record(path, SWEEP_VERSION))
        content.setdefault("test_sets", {})
        require_keys(path, content, _KEYS)
        if content.setdefault("summary", None) not in (None, *get_args(Summary)):
            raise DamagedFile(f"{path}: is damaged (its summary is {content['summary']!r})")
        for arm in content["tuning"]:
            require_keys(path, arm, _TUNING_KEYS)
        for entry in listed_runs(content):
            require_keys(path, entry, _RUN_KEYS)
    except DamagedFile as error:
        raise DamagedFile(f"{error}; repeat the sweep's command, which writes it again") from error
    return content
