"""Reading a study file. docs/studies.md describes the format."""

import difflib
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args

from orthores.config.layers import flatten
from orthores.config.reading import find_config, read_yaml
from orthores.errors import InputError
from orthores.scores import Summary
from orthores.studies.grid import ARM, RUNG, Cell, Choice, folder_name
from orthores.studies.names import refuse_false_names, refuse_tuned_names

MAX_RUNS = 10_000

_KEYS = (
    *("title", "base", "settings", "grid", "arms", "baseline", "exclude", "seeds"),
    *("tune", "tune_seed", "tune_trials", "ladder", "summary"),
    *("test", "features", "lm_eval", "start_from"),
)
_OF_THE_COMMAND = ("data", "task", "trainer", "model", "config", "ckpt_path", "out", "policy")
_TAKEN_NAMES = ("val", "test", "mean")  # reports have sets of these names
_OF_THE_SCORING = (
    *("task", "data.name", "data.root", "data.config", "data.tokenizer", "data.column"),
    *("data.holdout", "data.val_fraction", "data.split_seed", "data.val_subset", "data.val_tokens"),
    *("data.splits.val", "data.label_column", "trainer.limit_val_batches"),
)
_TUNE_SEED = 1000  # fixed, so that adding seeds to a study does not repeat its tuning
_TUNE_TRIALS = 7
AUTO: list[Choice] = []  # in place of an option's list, where its values are searched for
_MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Study:
    path: Path
    title: str
    shared: Choice
    cells: list[Cell]
    baseline: str
    seeds: list[int]
    tune: dict[str, list[Choice]]  # by option
    tune_seed: int
    evaluations: list[tuple[str, ...]]  # the words of each command that follows a run
    test_sets: dict[str, tuple[str, ...]]  # those of the commands that have a name
    start_from: str | None
    tune_trials: int = _TUNE_TRIALS  # the most values that a search tries on its way outward
    summary: Summary | None = None  # in place of that of each score

    def tuned_options(self, cell: Cell) -> dict[str, list[Choice]]:
        return _tuned_under(self.tune, cell.choices.values())

    def trials(self, cell: Cell, origins: Mapping[str, float]) -> list[Cell]:
        """The cell at each combination of the listed values, with each search at its origin."""
        searched = {option: [listed_choice(option, value)] for option, value in origins.items()}
        if not (options := self.tuned_options(cell) | searched):
            return []
        return [
            replace(at_values(cell, t), is_trial=True) for t in itertools.product(*options.values())
        ]


def _tuned_under(
    tune: dict[str, list[Choice]], choices: Iterable[Choice]
) -> dict[str, list[Choice]]:
    """A rung's list for an option takes the place of the study's, and an arm's of both."""
    return tune | {option: values for choice in choices for option, values in choice.tune.items()}


def at_values(cell: Cell, tuned: tuple[Choice, ...]) -> Cell:
    classes_first = sorted(tuned, key=lambda choice: min(choice.settings).count("."))
    flags = [word for choice in classes_first for word in _flags(choice)]
    return replace(cell, args=(*cell.args, *flags), tuned=tuned)


def listed_choice(key: str, value: Any) -> Choice:
    return Choice(f"{key.rpartition('.')[2]}={_word(value)}", (), {key: value}, listed=True)


def read_study(name: str | Path) -> Study:
    path = find_config(name)
    content = read_yaml(path)
    if "tune_up_to" in content:
        raise InputError(
            f"{path}: tune_up_to is gone, since extrapolated values can err by more than a rule "
            "gains; give the costly rungs a shorter list, as in `l: {tune: {optimizer.lr: [a, b]}}`"
        )
    for key in content:
        if key not in _KEYS:
            close = difflib.get_close_matches(key, _KEYS, n=1)
            hint = f"did you mean {close[0]}?" if close else "fit's options go under settings"
            raise InputError(f"{path}: {key}: a study has only {', '.join(_KEYS)}; {hint}")
    settings = _mapping(content.get("settings", {}), f"{path}: settings")
    if "base" in settings:
        raise InputError(f"{path}: settings.base: move base to the top level")
    shared = _choice("", {"base": content.get("base", []), **settings}, path, "settings")
    axes = _axes(content, path)
    seeds = parse_seeds(content.get("seeds", [0]), f"{path}: seeds")
    tune = _tuned_options(content.get("tune", {}), path, "tune")
    arms = list(axes.values())[-1]
    if "tune_seed" in content and not tune and not any(arm.tune for arm in arms):
        raise InputError(f"{path}: tune_seed has no effect without tune")
    tune_trials = content.get("tune_trials", _TUNE_TRIALS)
    if type(tune_trials) is not int or not 3 <= tune_trials <= 30:
        raise InputError(f"{path}: tune_trials must be from 3 to 30, not {tune_trials!r}")
    if content.get("summary") not in (None, *get_args(Summary)):
        raise InputError(f"{path}: summary must be one of {', '.join(get_args(Summary))}")
    if not isinstance(content.get("start_from", ""), str):
        raise InputError(f"{path}: start_from: expected the folder of an earlier sweep")
    test_sets = _test_sets(content.get("test"), path)
    _limit_runs(math.prod(map(len, axes.values())) * len(seeds), path)  # before any list is built
    (tune_seed,) = parse_seeds([content.get("tune_seed", _TUNE_SEED)], f"{path}: tune_seed")
    rungs = axes[RUNG] if "ladder" in content else []
    for rung in rungs:
        _check_rung_lists(rung, tune, path)
    tunable_axes = [rungs, arms] if rungs else [arms]
    lists = [_tuned_under(tune, choices) for choices in itertools.product(*tunable_axes)]
    runs = sum(len(seeds) + (math.prod(map(len, own.values())) if own else 0) for own in lists)
    _limit_runs(math.prod(map(len, axes.values())) // len(lists) * runs, path)

    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    points = _without_excluded(points, content.get("exclude", []), path)
    for point in points:
        refuse_false_names(shared, point, path)
        refuse_tuned_names(point, _tuned_under(tune, point.values()), path)
    return Study(
        path=path,
        title=str(content.get("title", path.stem)),
        shared=shared,
        cells=[
            Cell(point, _arguments(shared, point), on_ladder="ladder" in content)
            for point in points
        ],
        baseline=_baseline(content, arms, path),
        seeds=seeds,
        tune=tune,
        tune_seed=tune_seed,
        tune_trials=tune_trials,
        evaluations=_evaluations(content, test_sets, path),
        test_sets=test_sets,
        start_from=content.get("start_from"),
        summary=content.get("summary"),
    )


def _limit_runs(count: int, path: Path) -> None:
    if count > MAX_RUNS:
        raise InputError(f"{path}: {count:,} runs is more than the limit of {MAX_RUNS:,}")


def _check_rung_lists(rung: Choice, tune: dict[str, list[Choice]], path: Path) -> None:
    """Rungs that tuned different options would not lie on one law."""
    for option in rung.tune.keys() - tune.keys():
        where = f"{path}: ladder.{rung.name}.tune.{option}"
        raise InputError(f"{where}: a rung can only replace a list of the study's tune")


def _test_sets(given: Any, path: Path) -> dict[str, tuple[str, ...]]:
    """The command for each name under `test`. There are none if it holds one test's options."""
    if not isinstance(given, dict):
        return {}
    options = [key for key in given if key.partition(".")[0] in _OF_THE_COMMAND]
    names = [key for key in given if key not in options and isinstance(given[key], dict | bool)]
    if not names:
        return {}
    sets: dict[str, tuple[str, ...]] = {}
    for name, body in given.items():
        where = f"{path}: test.{name}"
        if name in options:
            raise InputError(f"{where}: beside the named set {names[0]}, options go into each set")
        if name in _TAKEN_NAMES or not re.fullmatch(r"\w[\w.+-]*", name):
            raise InputError(f"{where}: name a set with one word, not {', '.join(_TAKEN_NAMES)}")
        words = _command("test", body, path, f"test.{name}")
        if twins := [other for other in sets if set(sets[other]) == set(words)]:
            raise InputError(f"{where}: is the same as {twins[0]}, and would count twice")
        sets[name] = words
    return sets


def _evaluations(
    content: dict[str, Any], test_sets: dict[str, tuple[str, ...]], path: Path
) -> list[tuple[str, ...]]:
    commands = list(test_sets.values())
    for key in ("features", "lm_eval") if test_sets else ("test", "features", "lm_eval"):
        if content.get(key, False) is not False:
            commands.append(_command(key.replace("_", "-"), content[key], path, key))
    return commands


def _command(name: str, body: Any, path: Path, where: str) -> tuple[str, ...]:
    words = [name]
    for entry in flatten({} if body is True else _mapping(body, f"{path}: {where}"), str(path)):
        if entry.key in ("ckpt_path", "out", "policy"):
            raise InputError(f"{path}: {where}.{entry.key}: the scores are those of each run")
        is_names = entry.key == "tasks" and isinstance(entry.value, list)
        value = ",".join(map(str, entry.value)) if is_names else _word(entry.value)
        words.append(f"--{entry.key}={value}")
    return tuple(words)


def parse_seeds(value: Any, where: str) -> list[int]:
    if not isinstance(value, list) or not value or any(type(seed) is not int for seed in value):
        raise InputError(f"{where}: expected a list of seeds such as [0, 1, 2], not {value!r}")
    if not all(0 <= seed <= _MAX_SEED for seed in value):
        raise InputError(f"{where}: a seed must be from 0 to {_MAX_SEED}")
    if len(set(value)) < len(value):
        raise InputError(f"{where}: a seed is given twice, and would count as two runs")
    return value


def refuse_sweep_option(key: str, where: str) -> None:
    if key == "seed_everything":
        raise InputError(f"{where}: the sweep sets each run's seed; use seeds or --seeds")
    if key == "run_dir":
        raise InputError(f"{where}: the sweep sets each run's folder; use --out")
    if key == "extend":
        raise InputError(f"{where}: a sweep cannot lengthen its runs; choose another --out")
    if key == "ckpt_path":
        raise InputError(f"{where}: each run resumes by itself; for initial weights use init_from")


def _axes(content: dict[str, Any], path: Path) -> dict[str, list[Choice]]:
    grid = _mapping(content.get("grid", {}), f"{path}: grid")
    axes = {axis: _axis(axis, values, path, f"grid.{axis}") for axis, values in grid.items()}
    if "ladder" in content:
        if RUNG in axes or "arms" not in content:
            raise InputError(f"{path}: ladder: needs arms, and no grid axis named {RUNG}")
        axes[RUNG] = _axis(RUNG, _mapping(content["ladder"], f"{path}: ladder"), path, "ladder")
    if "arms" in content:
        if ARM in axes:
            raise InputError(f"{path}: grid.{ARM}: that name belongs to arms; choose another")
        axes[ARM] = _axis(ARM, _mapping(content["arms"], f"{path}: arms"), path, "arms")
    if not axes:
        raise InputError(f"{path}: nothing to compare; give arms, a grid or both")
    return axes


def _tuned_options(given: Any, path: Path, section: str) -> dict[str, list[Choice]]:
    tune = {}
    entries = flatten(_mapping(given, f"{path}: {section}"), str(path))
    for entry in sorted(entries, key=lambda entry: entry.key.count(".")):  # a class first
        where = f"{section}.{entry.key}"
        if entry.key in tune:
            raise InputError(f"{path}: {where} is given twice")
        if entry.key in _OF_THE_SCORING:
            raise InputError(
                f"{path}: {where}: each value would be scored on other examples or by another "
                "measure, so the scores could not be compared; make it an axis of the grid"
            )
        if entry.value == "auto":
            refuse_sweep_option(entry.key, f"{path}: {where}")
            tune[entry.key] = AUTO
            continue
        values = entry.value if isinstance(entry.value, list) else []
        if len(values) < 2 or entry.key == "base" or any(isinstance(v, dict) for v in values):
            raise InputError(
                f"{path}: {where}: expected an option of fit with two or more plain values, as in "
                "`optimizer.lr: [1e-3, 3e-3]`, or with auto"
            )
        tune[entry.key] = _axis(entry.key, values, path, where)
    return tune


def _axis(axis: str, values: Any, path: Path, where: str) -> list[Choice]:
    if not isinstance(values, dict | list) or not values:
        raise InputError(f"{path}: {where}: expected a list of values, or names with settings")
    if isinstance(values, dict):
        choices = [_choice(name, body, path, f"{where}.{name}") for name, body in values.items()]
    else:
        refuse_sweep_option(axis, f"{path}: {where}")
        if axis == "base" or any(isinstance(value, dict) for value in values):
            raise InputError(f"{path}: {where}: name each value, as in `small: {{base: FILE}}`")
        choices = [listed_choice(axis, value) for value in values]
    folders: dict[str, str] = {}
    for choice in choices:
        folder = folder_name(choice.name).casefold()  # macOS ignores case
        if folder in folders:
            both = f"{folders[folder]!r} and {choice.name!r}"
            raise InputError(f"{path}: {where}: {both} would share a folder")
        folders[folder] = choice.name
    return choices


def _choice(name: str, body: Any, path: Path, where: str) -> Choice:
    body = dict(_mapping(body, f"{path}: {where}"))
    files = _files(body.pop("base", []), path, f"{where}.base")
    if "tune" in body and not where.startswith(("arms.", "ladder.")):
        raise InputError(f"{path}: {where}.tune: tune belongs to the study, an arm or a rung")
    tune = _tuned_options(body.pop("tune", {}), path, f"{where}.tune")
    settings: dict[str, Any] = {}
    for key, value in ((entry.key, entry.value) for entry in flatten(body, str(path))):
        refuse_sweep_option(key, f"{path}: {where}.{key}")
        if key in settings:
            raise InputError(f"{path}: {where}.{key} is given twice")
        settings[key] = value
    # Naming a class resets its options, so it must come before them.
    settings = dict(sorted(settings.items(), key=lambda item: item[0].count(".")))
    return Choice(name, files, settings, tune=tune)


def _files(value: Any, path: Path, where: str) -> tuple[Path, ...]:
    names = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{path}: {where}: expected a file or a list of files, not {value!r}")
    return tuple(find_config(name, beside=path).resolve() for name in names)


def _mapping(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where}: expected `key: value` lines, not {value!r}")
    return value


def _without_excluded(
    points: list[dict[str, Choice]], rules: Any, path: Path
) -> list[dict[str, Choice]]:
    if not isinstance(rules, list) or not all(isinstance(rule, str) for rule in rules):
        raise InputError(f'{path}: exclude: expected a list of patterns such as ["vit_*/global"]')
    names = ["/".join(choice.name for choice in point.values()) for point in points]
    dropped = {name for rule in rules for name in matching(names, rule, f"{path}: exclude")}
    if dropped == set(names):
        raise InputError(f"{path}: exclude leaves no run")
    return [point for point, name in zip(points, names, strict=True) if name not in dropped]


def matching(names: list[str], pattern: str, where: str) -> list[str]:
    found = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
    if not found:
        examples = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
        raise InputError(f"{where}: {pattern!r} matches none of {examples}")
    return found


def _baseline(content: dict[str, Any], arms: list[Choice], path: Path) -> str:
    wanted = content.get("baseline", arms[0].name)
    for arm in arms:
        if arm.name == str(wanted) or (arm.listed and wanted in arm.settings.values()):
            return arm.name
    names = ", ".join(arm.name for arm in arms)
    hint = "" if isinstance(wanted, str) else ", in quotes"
    raise InputError(f"{path}: baseline: {wanted!r} is not an arm; choose from {names}{hint}")


def _arguments(shared: Choice, point: dict[str, Choice]) -> tuple[str, ...]:
    choices = list(point.values())
    # Files come first, or a recipe on the grid would undo the study's own settings.
    args = [word for c in (shared, *choices) for file in c.files for word in ("--config", file)]
    if ARM in point:  # before the grid, which may tune an option of the arm's policy
        choices.insert(0, choices.pop())
    for choice in shared, *choices:
        args += _flags(choice)
    return tuple(map(str, args))


def _flags(choice: Choice) -> list[str]:
    return [word for key, value in choice.settings.items() for word in (f"--{key}", _word(value))]


def _word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
