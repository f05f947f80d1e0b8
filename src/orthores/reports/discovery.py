"""Finding the runs under a folder: by a sweep's list where there is one, or else by settings."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

from orthores.config.identity import (
    BATCH_SHARING,
    DATA_CONTENT,
    OF_THE_DATA,
    OF_THE_DEVICES,
    Settings,
    diff,
)
from orthores.errors import InputError
from orthores.reports.comparability import CODE, code_warnings, judge_alike, number_versions
from orthores.reports.comparison import (
    Arm,
    Comparison,
    Group,
    Trial,
    differing_keys,
    is_under,
    shown,
)
from orthores.reports.confounds import confounds, unequal_histories
from orthores.reports.stored_run import StoredRun, read_run
from orthores.reports.timing import drop_shared_times
from orthores.scores import Summary
from orthores.storage.run_folder import search
from orthores.storage.source import listed
from orthores.storage.sweep_file import listed_runs, read_sweep
from orthores.storage.versions import first_version

_DERIVED = ("plan", *DATA_CONTENT, "trainer.sync_batchnorm")


def read_comparison(root: Path, *more: Path, summary: Summary | None = None) -> Comparison:
    """`summary` takes the place of the one that the study or the task has."""
    if summary not in (None, *get_args(Summary)):
        raise InputError(f"summary must be one of {', '.join(get_args(Summary))}, not {summary}")
    searched = [search(place) for place in (root, *more)]
    found = Comparison(root.resolve().name, [], [w for one in searched for w in one.warnings])
    sweeps = list(dict.fromkeys(sweep for one in searched for sweep in one.sweeps))
    for sweep in sweeps:
        prefix = sweep if more else sweep.relative_to(root)
        _add_sweep(found, sweep, "" if prefix == Path() else prefix.as_posix(), summary)
    planned = {run.folder for _, arm in found.arms() for run in arm.all_runs}
    versioned = {first_version(folder) for folder in planned if folder}
    loose, dropped = [], []
    for folder in sorted({run for one in searched for run in one.runs} - planned):
        if first_version(folder) in versioned:
            continue  # another version of the code made it, and the sweep has moved on
        if any(folder.is_relative_to(sweep) for sweep in sweeps):
            dropped.append(str(folder))
        else:
            loose.append(read_run(folder, summary=summary))
    if dropped:
        found.warnings.append(
            f"Runs that are no longer in the study are left out: {listed(dropped)}."
        )
    every = [*(run for _, arm in found.arms() for run in arm.all_runs), *loose]
    started = [run for run in every if "settings" in run.result]
    found.versions = number_versions(started)
    drop_shared_times(started)
    _add_loose_runs(found, loose)
    if not found.groups:
        cause = found.warnings[0] if found.warnings else "no result.json or sweep.json under it"
        raise InputError(f"{root}: no runs to report: {cause}")
    for group in found.groups:
        judge_alike([run for arm in group.arms for run in arm.started])
    found.warnings += code_warnings(found.versions, started)
    found.warnings += [warning for group in found.groups for warning in confounds(group)]
    found.warnings += [warning for group in found.groups for warning in unequal_histories(group)]
    return found


def _add_sweep(found: Comparison, sweep: Path, prefix: str, summary: Summary | None) -> None:
    content = read_sweep(sweep)
    listed_run = partial(_listed_run, sweep, summary=summary or content["summary"])
    groups: dict[str, dict[str, Arm]] = defaultdict(dict)
    for entry in content["runs"]:
        arm = groups[entry["group"]].setdefault(entry["arm"], Arm(entry["arm"], []))
        arm.runs.append(listed_run(entry))
        arm.runs[-1].test_sets = content["test_sets"]
        arm.tuned = entry.get("tuned") or arm.tuned
        flags = shlex.join(entry["overrides"])
        if flags and flags not in found.overrides:
            found.overrides.append(flags)
    for tuning in content["tuning"]:
        arm = groups[tuning["group"]][tuning["arm"]]
        arm.tunes_alone = [*tuning.get("own", []), *tuning.get("searched", [])]
        arm.trials = [
            Trial(entry["tuned"], listed_run(entry), entry["tuned"] == tuning["best"])
            for entry in tuning["runs"]
        ]
        found.warnings += tuning["warnings"]
    rungs = {entry["group"]: entry.get("rung", "") for entry in content["runs"]}
    for name, arms in groups.items():
        label, baseline = "/".join(filter(None, (prefix, name))), arms.get(content["baseline"])
        found.groups.append(
            Group(label, list(arms.values()), baseline, content["varies"], rungs[name])
        )
    found.warnings += [f"{warning}." for warning in content["warnings"]]
    found.warnings += _unequal_overrides(listed_runs(content))
    found.title = found.title if prefix else content["title"]


def _unequal_overrides(entries: list[dict[str, Any]]) -> list[str]:
    """Parts of a sweep may have had other flags, and some tables compare across its grid."""
    flags = []
    for entry in entries:
        given = zip(entry["overrides"][::2], entry["overrides"][1::2], strict=True)
        flags.append(
            Settings({key[2:]: text for key, text in given if key[2:] in entry["settings"]})
        )
    keys = differing_keys(flags)
    return [f"Not all runs had the same overrides: --{', --'.join(keys)}."] if keys else []


def _listed_run(sweep: Path, entry: dict[str, Any], summary: Summary | None) -> StoredRun:
    planned = Settings.stored_in(entry)
    run = read_run(sweep / entry["folder"], seed=entry["seed"], planned=planned, summary=summary)
    unknown = {*OF_THE_DATA, *OF_THE_DEVICES, "data.root"} - planned.keys()  # as on a login node
    keys = diff(run.settings, planned, {"seed_everything", *unknown}) if planned else []
    if keys and set(keys) <= set(BATCH_SHARING) and run.seed == entry["seed"]:
        run.problems.add(f"{run.folder} ran with another {', '.join(keys)} than is now planned.")
    elif keys or run.seed != entry["seed"]:
        cause = f"{run.folder} is not the run the study asks for: {', '.join(keys or ['the seed'])}"
        run = StoredRun(run.folder, entry["seed"], "mismatched", planned, {"error": cause}, {cause})
    if "start_from" in entry:  # each run is meant to have its own weights from that sweep
        run.settings = run.settings.updated({"init_from": entry["start_from"]})
        run.result["init_from"] = None
    return run


def _add_loose_runs(found: Comparison, runs: list[StoredRun]) -> None:
    """Policies are the arms. Another setting splits the groups where it splits one policy."""
    found.warnings += [f"Left out: {r.result['error']}" for r in runs if r.status == "unreadable"]
    families = _families([run for run in runs if run.status != "unreadable"])
    for family, members in families.items():
        by_policy = _partition(members, lambda run: run.result["label"]["policy"])
        split = {k for same in by_policy.values() for k in differing_keys(r.settings for r in same)}
        keys = sorted(key for key in split if not is_under(key, _DERIVED))
        for key in DATA_CONTENT:  # as two folders of files differ
            if any(_mixes_data(part, key) for part in _split(members, keys).values()):
                keys.append(key)
        prefix = family if len(families) > 1 or found.groups else ""
        parts = _split(members, keys)
        if len(by_policy) == 1 and keys:  # one policy: those settings are what is compared
            found.groups += _loose_groups(prefix, parts, keys, found.warnings)
            continue
        for name, part in parts.items():
            arms = _partition(part, lambda run: run.result["label"]["policy"])
            label = "/".join(filter(None, (prefix, name)))
            found.groups += _loose_groups(label, arms, ["model.policy"], found.warnings)


def _families(runs: list[StoredRun]) -> dict[str, list[StoredRun]]:
    """By model and data set, and by score where their runs are judged by several."""
    families = {}
    for name, members in _partition(runs, _model_and_data).items():
        by_score = _partition(members, lambda run: run.scores[0].name if run.scores else "")
        for score, part in by_score.items():
            families[f"{name}/{score}" if len(by_score) > 1 else name] = part
    return families


def _model_and_data(run: StoredRun) -> str:
    return "{arch}/{data}".format_map(run.result["label"])


def _partition(
    runs: list[StoredRun], name_of: Callable[[StoredRun], str]
) -> dict[str, list[StoredRun]]:
    parts: dict[str, list[StoredRun]] = defaultdict(list)
    for run in runs:
        parts[name_of(run)].append(run)
    return parts


def _mixes_data(runs: list[StoredRun], key: str) -> bool:
    pairs = {
        (run.result["label"]["policy"], run.settings[key]) for run in runs if key in run.settings
    }
    return len(pairs) > len({policy for policy, _ in pairs})


def _split(runs: list[StoredRun], keys: list[str]) -> dict[str, list[StoredRun]]:
    """The runs that agree on these settings, under a name that gives their values."""
    defaults = {key: value for run in runs for key, value in run.settings.defaults.items()}
    # A run that is older than an option had its default.
    alike = _partition(runs, lambda run: repr([(defaults | run.settings).get(key) for key in keys]))
    parts: dict[str, list[StoredRun]] = {}
    for part in alike.values():
        options = {key: value for run in part for key, value in run.settings.items()}
        name = ", ".join(f"{key}={shown(options, key, keys)}" for key in keys)
        while name in parts:  # two values may read alike
            name += "'"
        parts[name] = part
    return parts


def _by_code(runs: list[StoredRun]) -> dict[str, list[StoredRun]]:
    return _partition(sorted(runs, key=lambda run: run.code), lambda run: f"code {run.code_name}")


def _has_versions(runs: list[StoredRun]) -> bool:
    """Whether one seed was run again under other code."""
    return len({(run.seed, run.code) for run in runs}) > len({run.seed for run in runs})


def _loose_groups(
    name: str, members: dict[str, list[StoredRun]], varies: list[str], warnings: list[str]
) -> list[Group]:
    """The versions of an arm are arms. If the baseline has versions too, each has its group."""
    order = sorted(members, key=lambda policy: (policy != "Linear", policy))
    if len(order) > 1 and _has_versions(members[order[0]]):
        groups = []
        for code, runs in _by_code([run for arm in order for run in members[arm]]).items():
            arms = {arm: [r for r in members[arm] if r.code == runs[0].code] for arm in order}
            label = "/".join(filter(None, (name, code)))
            groups.append(
                _loose_group(label, {a: r for a, r in arms.items() if r}, varies, warnings)
            )
        return groups
    arms = {}
    if _has_versions(members[order[0]]):
        varies = [*varies, CODE, "starting weights", "input files"]
    for arm in order:
        versions = {f"{arm}, {code}": runs for code, runs in _by_code(members[arm]).items()}
        arms |= versions if _has_versions(members[arm]) else {arm: members[arm]}
    return [_loose_group(name, arms, varies, warnings)]


def _loose_group(
    name: str, members: dict[str, list[StoredRun]], varies: list[str], warnings: list[str]
) -> Group:
    seeds = sorted({run.seed or 0 for runs in members.values() for run in runs})
    arms = []
    for arm_name in members:
        by_seed: dict[int | None, StoredRun] = {}
        for run in sorted(members[arm_name], key=lambda run: not run.done):
            first = by_seed.setdefault(run.seed, run)
            if first is not run:
                warnings.append(f"{run.folder} repeats {first.folder}, and is not counted again.")
        settings = members[arm_name][0].settings
        runs = [by_seed.get(seed) or StoredRun(None, seed, "missing", settings) for seed in seeds]
        arms.append(Arm(arm_name, runs))
    return Group(name, arms, arms[0], varies)
