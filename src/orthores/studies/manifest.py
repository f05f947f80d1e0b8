"""sweep.json: the runs that a sweep means to make, so that a report can tell what is missing."""

import warnings
from collections.abc import Collection
from typing import Any

from orthores.errors import DamagedFile
from orthores.storage.files import set_aside
from orthores.storage.sweep_file import SWEEP_FILE, read_sweep, write_sweep
from orthores.studies.grid import Cell, keys_set_by
from orthores.studies.plan import Plan, PlannedRun
from orthores.studies.tuning import Tuning, tunings

_Entry = dict[str, Any]
_Place = tuple[str, str]  # a grid point and an arm


def other_parts(plan: Plan) -> list[_Entry]:
    """The runs that an earlier --only or --seeds made, and that the report will count too."""
    try:
        earlier = read_sweep(plan.out) if (plan.out / SWEEP_FILE).exists() else {"runs": []}
    except DamagedFile:  # a new one will list none of them
        return []
    places = {_place_of(cell) for cell in plan.study.cells}
    planned = {(_place_of(run.cell), seed) for run in plan.runs for seed in plan.seeds}
    removed = {*(earlier.get("seeds") or ())} - {*plan.study.seeds}
    return [
        entry
        for entry in earlier["runs"]
        if _place(entry) in places and entry["seed"] not in removed
        if (_place(entry), entry["seed"]) not in planned
    ]


def write_manifest(plan: Plan, outdated: Collection[str] = ()) -> None:
    """List the planned runs, and keep those of other parts unless their folders are `outdated`."""
    study, earlier, tuned_arms = plan.study, _earlier(plan), tunings(plan)
    order = {_place_of(cell): index for index, cell in enumerate(study.cells)}
    tuned = {_place_of(c): options for c in study.cells if (options := study.tuned_options(c))}
    removed = {*(earlier["seeds"] or ())} - {*study.seeds}
    kept = [e for e in earlier["runs"] if _place(e) in order and e["seed"] not in removed]
    kept = [entry for entry in kept if entry["folder"] not in outdated]
    runs = _run_entries(plan, tuned_arms, kept, tuned)
    runs.sort(key=lambda entry: (order[_place(entry)], entry["seed"]))
    arms = {cell.arm.name: cell.arm for cell in study.cells}
    # A warning about a flag starts with it, and holds while a run that had the flag is kept.
    flags = {flag for entry in runs for flag in entry["overrides"][::2]}
    noted = [warning for warning in earlier["warnings"] if warning.partition(" ")[0] in flags]
    others = sorted({entry["seed"] for entry in runs} - {*study.seeds, *plan.seeds})
    if others and earlier["seeds"] is None:  # a release did not say which came from --seeds
        noted += [f"The study file has no seed {seed}, but its runs still count" for seed in others]
    entries = [*earlier["tuning"], *map(_tuning_entry, tuned_arms)]
    by_place = {_place(entry): entry for entry in entries}
    varied = {key for arm in arms.values() for key in (*keys_set_by(arm), *arm.tune, *study.tune)}
    content = {
        "title": study.title,
        "baseline": study.baseline,
        "varies": sorted(varied | {key for entry in entries for key in entry.get("searched", ())}),
        "warnings": list(dict.fromkeys(noted + plan.warnings)),
        "seeds": study.seeds,
        "summary": study.summary,
        "test_sets": study.test_sets,
        "runs": runs,
        "tuning": [by_place[place] for place in tuned if place in by_place],
    }
    write_sweep(plan.out, content)


def _run_entries(
    plan: Plan, tuned_arms: list[Tuning], earlier: list[_Entry], tuned: Collection[_Place]
) -> list[_Entry]:
    planned = [_entry(run) for run in plan.runs if not run.cell.is_trial]
    unchosen = [_entry(a.run(seed)) for a in tuned_arms if not a.best for seed in plan.seeds]
    parents = {_place(entry): _parent(entry) for entry in planned}
    kept = [
        entry
        for entry in earlier
        # Not the runs at a value that is no longer the best, or from before tune came or went.
        if parents.get(_place(entry), _parent(entry)) == _parent(entry)
        and ("tuned" in entry) == (_place(entry) in tuned)
        and (
            entry["seed"] in (*plan.study.seeds, *plan.seeds)
            or (plan.out / entry["folder"]).exists()
        )
    ]
    for entry in planned + unchosen:
        if _place(entry) in tuned:
            entry.setdefault("tuned", {})
    return list({(_place(e), e["seed"]): e for e in (*unchosen, *kept, *planned)}.values())


def _place_of(cell: Cell) -> _Place:
    return "/".join(cell.group), cell.arm.name


def _place(entry: _Entry) -> _Place:
    return entry["group"], entry["arm"]


def _parent(entry: _Entry) -> str:
    return entry["folder"].rpartition("/")[0]


def _entry(run: PlannedRun) -> _Entry:
    group, arm = _place_of(run.cell)
    return {
        "folder": run.name,
        "group": group,
        "arm": arm,
        "seed": run.seed,
        "overrides": list(run.overrides),
        **run.settings.as_entries(),
        **({"rung": run.cell.rung} if run.cell.rung else {}),
        **({"tuned": run.cell.tuned_values} if run.cell.tuned else {}),
        **({"start_from": run.cell.start_from} if run.cell.start_from else {}),
    }


def _tuning_entry(tuning: Tuning) -> _Entry:
    group, arm = _place_of(tuning.cell)
    return {
        "group": group,
        "arm": arm,
        "own": list(tuning.cell.arm.tune),
        "searched": list(tuning.searched),
        "best": tuning.cell.tuned_values if tuning.best else None,
        "warnings": tuning.warnings(),
        "runs": [_entry(trial) for trial in tuning.trials],
    }


def _earlier(plan: Plan) -> dict[str, Any]:
    path = plan.out / SWEEP_FILE
    try:
        if path.exists():
            return read_sweep(plan.out)
    except DamagedFile:
        warnings.warn(
            f"{path} is damaged, and is now {set_aside(path).name}; the new one lists the runs of "
            "this command, so repeat any that had another --only or --seeds",
            stacklevel=1,
        )
    return {"runs": [], "tuning": [], "seeds": [], "warnings": []}
