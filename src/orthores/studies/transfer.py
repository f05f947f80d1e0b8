"""`start_from`: each run starts from the weights of the same arm and seed in an earlier sweep."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from orthores.config.layers import last_value, read_arguments
from orthores.errors import InputError
from orthores.scores import Summary
from orthores.storage.run_folder import RunFolder
from orthores.storage.sweep_file import SWEEP_FILE, read_sweep
from orthores.studies.grid import Cell
from orthores.studies.study import Study


def with_starts(
    study: Study, cells: list[Cell], seeds: Sequence[int], overrides: Sequence[str]
) -> list[Cell]:
    """The cells, each with the checkpoint that each of its seeds starts from."""
    if study.start_from is None:
        return cells
    sweep = Path(study.start_from).expanduser()

    def started(cell: Cell) -> Cell:
        if last_value(read_arguments([*cell.args, *overrides]), "init_from"):
            raise InputError(f"{cell.name} has init_from too; give only one of them")
        folders = _folders_by_seed(cell, earlier["runs"], sweep)
        if missing := [seed for seed in seeds if seed not in folders]:
            raise InputError(f"{sweep} has no seed {missing[0]} of {cell.name}")
        chosen = {seed: folders[seed] for seed in seeds}
        if study.tuned_options(cell):  # the earlier sweep seldom has the tuning seed
            chosen[study.tune_seed] = folders[min(folders)]
        starts = {seed: _checkpoint(folder, earlier["summary"]) for seed, folder in chosen.items()}
        return replace(cell, start_from=str(sweep), starts=starts)

    try:
        if not (sweep / SWEEP_FILE).is_file():
            raise InputError(f"{sweep} is not a sweep's folder; run the earlier study first")
        earlier = read_sweep(sweep)
        return [started(cell) for cell in cells]
    except InputError as error:
        raise InputError(f"{study.path}: start_from: {error}") from error


def _folders_by_seed(cell: Cell, entries: list[dict[str, Any]], sweep: Path) -> dict[int, Path]:
    """The cell's grid point must have each name of the earlier one, and may have more."""
    own = {"", *"/".join(cell.group).split("/")}
    matches = [
        entry
        for entry in entries
        if entry["arm"] == cell.arm.name and own.issuperset(entry["group"].split("/"))
    ]
    if len({entry["group"] for entry in matches}) != 1:
        names = dict.fromkeys(f"{entry['group']}/{entry['arm']}".lstrip("/") for entry in entries)
        raise InputError(
            f"the name {cell.name} must match one arm of {sweep}, which has {', '.join(names)}"
        )
    return {entry["seed"]: sweep / entry["folder"] for entry in matches}


def _checkpoint(path: Path, summary: Summary | None) -> str:
    folder = RunFolder(path)
    result = folder.read_result() if folder.result.exists() else None
    if result is None or result.status != "done":
        status = result.status if result else "not started"
        raise InputError(f"{path} is {status}; finish it, or leave its seed out")
    return str(scored_checkpoint(folder, summary or result.deciding_score.summary))


def scored_checkpoint(folder: RunFolder, summary: Summary) -> Path:
    """The checkpoint that a run's score stands for."""
    return folder.best if summary != "last" and folder.best.exists() else folder.last
