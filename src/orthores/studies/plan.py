"""A study's runs, each checked and set against what the sweep's folder already holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from tqdm import tqdm

from orthores.config.identity import BATCH_SHARING, FOUND_AT_START, Identity, differences
from orthores.config.layers import read_arguments
from orthores.errors import DamagedFile, InputError
from orthores.storage.edits import current_source, edited_since
from orthores.storage.run_folder import FINISHED, RunFolder
from orthores.storage.source import Source, listed
from orthores.studies import names
from orthores.studies.grid import Cell
from orthores.studies.study import MAX_RUNS, Study, matching, refuse_sweep_option


class CheckFit(Protocol):
    def __call__(self, args: list[str], *, load_data: bool = True) -> Identity:
        """The run that `fit ARGS` would start. Raises InputError."""


@dataclass(frozen=True)
class PlannedRun:
    cell: Cell
    seed: int
    out: Path
    overrides: tuple[str, ...]
    settings: dict[str, Any]
    unknown: tuple[str, ...] = ()  # settings that the plan could not know, and leaves out

    @property
    def name(self) -> str:
        return f"{self.cell.folder}/seed_{self.seed}"

    @property
    def folder(self) -> Path:
        return self.out / self.name

    @property
    def log(self) -> Path:
        # Beside the folder, which is fit's alone.
        return self.folder.with_suffix(".log")

    @property
    def args(self) -> list[str]:
        place = ["--run_dir", str(self.folder.resolve())]
        if version_flags(self.cell, self.overrides):  # the sweep has chosen the version's folder
            place += ["--new_if_edited", "false"]
        return [*_fit_arguments(self.cell, self.overrides, self.seed), *place]

    @property
    def command(self) -> list[str]:
        # A progress bar would fill the log with redraws.
        return ["fit", *self.args, "--trainer.enable_progress_bar", "false"]

    def result(self) -> dict[str, Any]:
        """The run's result.json so far; its status is `new` if there is none."""
        if not (self.folder / "result.json").exists():
            return {"status": "new", "steps": 0}
        try:
            return RunFolder(self.folder).read_result()
        except DamagedFile as error:  # fit writes it again from the checkpoint
            return {"status": "damaged", "steps": 0, "error": str(error)}


@dataclass(frozen=True)
class HigherRung:
    """An arm on a rung that takes its tuned values from lower ones."""

    run: PlannedRun  # still without them
    size: int
    lower_sizes: dict[str, int]  # by the name of the arm on each lower rung
    plan_at: Callable[[Cell], PlannedRun]


@dataclass(frozen=True)
class Plan:
    study: Study
    out: Path
    runs: list[PlannedRun]
    warnings: list[str]
    seeds: Sequence[int]
    higher: Sequence[HigherRung]


def plan_sweep(
    study: Study,
    out: Path,
    check_fit: CheckFit,
    *,
    size_of: Callable[[list[str]], int],
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
    load_data: bool = True,
) -> Plan:
    """Check every run, and write nothing. Runs come seed by seed, so any part is balanced.

    For an arm that is tuned, these are the trials, and `tuning.with_best_runs` adds the rest.
    `size_of` counts the parameters of the run that some arguments of `fit` would start.
    """
    for flag in overrides[::2]:
        refuse_sweep_option(flag[2:], flag)
    everything = [cell.name for cell in study.cells]
    chosen = {name for pattern in only for name in matching(everything, pattern, "--only")}
    cells = [cell for cell in study.cells if not only or cell.name in chosen]
    seeds = seeds or study.seeds
    needed = {c.name: c for cell in cells for c in (*study.lower_rungs(cell), cell)}
    cells = list(needed.values())
    trials = [trial for cell in cells for trial in study.trials(cell)]
    if len(cells) * len(seeds) + len(trials) > MAX_RUNS:
        raise InputError(f"--seeds: more runs than the limit of {MAX_RUNS:,}")
    if trials and study.tune_seed in seeds:
        raise InputError(
            f"{study.path}: the seed {study.tune_seed} chooses the tuned values, so its score "
            "would be biased; use another seed, or set tune_seed"
        )
    flags = {entry.key: entry.value for entry in read_arguments(overrides)}
    names.refuse_tuned_overrides({key for c in cells for key in study.tuned_options(c)}, flags)
    warnings = names.check_overrides(cells, flags)
    warnings += names.check_arms(cells, study.shared)

    checked: dict[str, tuple[Cell, dict[str, Any]]] = {}

    def planned(cell: Cell, seed: int = seeds[0]) -> PlannedRun:
        if cell.folder not in checked:
            try:
                identity = check_fit(_fit_arguments(cell, overrides, seeds[0]), load_data=load_data)
                names.refuse_dropped_values(cell, identity.defaults | identity.settings)
            except InputError as error:
                raise InputError(f"{study.path}: {cell.label}: {error}") from error
            checked[cell.folder] = cell, identity.settings
        unknown = () if load_data else _unknown_settings([*cell.args, *overrides])
        known = {k: v for k, v in checked[cell.folder][1].items() if k not in unknown}
        return PlannedRun(
            cell, seed, out, tuple(overrides), known | {"seed_everything": seed}, unknown
        )

    @cache
    def size(name: str) -> int:
        return size_of(_fit_arguments(needed[name], overrides, seeds[0]))

    first = [*trials, *(cell for cell in cells if not study.tuned_options(cell))]
    runs = [
        planned(cell, seed)
        for cell in tqdm(first, desc="checking", unit="arm", disable=None, leave=False)
        for seed in ([study.tune_seed] if cell.is_trial else seeds)
    ]
    warnings += names.check_units(list(checked.values()))
    warnings += names.check_distinct(study.path, list(checked.values()), overrides)
    higher = [
        HigherRung(planned(cell), size(cell.name), {c.name: size(c.name) for c in lower}, planned)
        for cell in cells
        if (lower := study.lower_rungs(cell))
    ]
    runs.sort(key=lambda run: -1 if run.cell.is_trial else seeds.index(run.seed))
    return Plan(study, out, runs, warnings, seeds, higher)


def version_flags(cell: Cell, overrides: Sequence[str]) -> list[str]:
    given = read_arguments([*cell.args, *overrides])
    return [entry.flag for entry in given if entry.key == "new_if_edited"]


def edited_code(runs: list[PlannedRun]) -> list[str]:
    """A warning for the command alone. The report says for itself which runs had which code."""
    begun = [
        (result, RunFolder(run.folder)) for run in runs if "settings" in (result := run.result())
    ]
    now = current_source()[0] if begun else Source.of({})
    # Most runs share their source, which is then read and compared once.
    distinct = {repr([r["sources"], r["own_code"], r["input_files"]]): (r, f) for r, f in begun}
    if edited := {path for one in distinct.values() for path in edited_since(*one, now)}:
        return [f"{listed(edited)} has been edited since runs of this sweep began"]
    return []


def _unknown_settings(args: list[str]) -> tuple[str, ...]:
    given = {entry.key: entry.value for entry in read_arguments(args)}
    return tuple(key for key in FOUND_AT_START if given.get(key) in (None, "auto"))


def changes(run: PlannedRun) -> list[str]:
    """How the planned run departs from the one on disk."""
    result = run.result()
    if result["status"] not in FINISHED and not RunFolder(run.folder).last.exists():
        return []  # nothing was saved, as after running out of memory, so fit starts afresh
    stored = result.get("settings")
    free = (*run.unknown, *BATCH_SHARING)  # fit goes on with another share, and records that
    old, new = (
        {key: value for key, value in settings.items() if key not in free}
        for settings in (stored or {}, run.settings)
    )
    return [line.strip() for line in differences(old, new)] if stored else []


def refuse_changed_runs(plan: Plan) -> None:
    changed = [(r, diff) for r in plan.runs if (diff := changes(r))]
    if changed:
        run, diff = changed[0]
        raise InputError(
            f"{plan.out}: {len(changed)} of its runs began with other settings. In {run.name}:\n  "
            + "\n  ".join(diff)
            + "\nRepeat the earlier command, choose another --out, or move those runs away."
        )


def _fit_arguments(cell: Cell, overrides: Sequence[str], seed: int) -> list[str]:
    return [*cell.args, *overrides, "--seed_everything", str(seed)]
