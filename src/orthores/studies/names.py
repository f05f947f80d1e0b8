"""Checks that every run of a study is what its name says."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from orthores.config.layers import IN_STEPS, replaces_length
from orthores.errors import InputError
from orthores.studies.grid import ARM, Cell, Choice, keys_set_by, values_set_by

_SELECTORS = ("model.arch", "model.policy", "data.name", "optimizer")
_CLASS_OPTIONS = ("optimizer.", "schedule.", "model.policy.")
_FREE_OPTIONS = ("optimizer.fused", "optimizer.foreach", "optimizer.capturable")  # no settings


def refuse_false_names(shared: Choice, point: dict[str, Choice], path: Path) -> None:
    """Later settings win, but not over all that a name stands for."""
    grid = [choice for axis, choice in point.items() if axis != ARM]
    for index, choice in enumerate(grid):
        for later in grid[index + 1 :]:
            if choice.listed and all(_is_undone(key, later) for key in choice.settings):
                raise InputError(
                    f"{path}: grid: {later.name} would overrule the grid value {choice.name}; "
                    "put its axis first, or take that option out of it"
                )
    arm = point.get(ARM)
    if arm and arm.files and not arm.settings:
        keys = keys_set_by(arm)
        if keys and all(_is_undone(key, shared) for key in keys):
            raise InputError(
                f"{path}: arms.{arm.name}.base: settings overrules all that it sets "
                f"({', '.join(sorted(keys))}); give those options in the arm itself"
            )


def refuse_tuned_names(point: dict[str, Choice], tune: dict[str, list[Choice]], path: Path) -> None:
    for option, values in tune.items():
        value = values[0] if values else Choice("", (), {option: 1})
        for choice in point.values():
            if not values and option in choice.tune:
                continue  # an arm that asks for a search may also say where it starts
            undone = [key for key in choice.settings if _is_undone(key, value)]
            if undone:
                raise InputError(
                    f"{path}: tune.{option} would overrule the {undone[0]} of {choice.name}; "
                    "give it in only one place"
                )


def refuse_tuned_overrides(tune: Collection[str], flags: Mapping[str, Any]) -> None:
    for flag, value in flags.items():
        for option in tune:
            if _is_undone(option, Choice("", (), {flag: value})):
                raise InputError(f"--{flag} would overrule the tuned {option}; edit the study")


def _is_undone(key: str, later: Choice) -> bool:
    """Naming a policy's class also drops the options given before, and a budget a length."""
    return any(
        key == other
        or (other.startswith("model.policy") and key.startswith(f"{other}."))
        or replaces_length(other, value, key)
        for other, value in later.settings.items()
    )


def refuse_dropped_values(cell: Cell, settings: dict[str, Any]) -> None:
    """A class named later keeps only the options that it has too."""
    for choice in (choice for choice in (*cell.choices.values(), *cell.tuned) if choice.listed):
        for key in choice.settings:
            kept = any(f"{name}.".startswith(f"{key}.") for name in settings)
            if key.startswith(_CLASS_OPTIONS) and not (kept or key in _FREE_OPTIONS):
                raise InputError(
                    f"the class chosen later has no {key}, so {choice.name} would be a false "
                    "name; exclude this combination"
                )


def refuse_overruled_arms(path: Path, cells: list[Cell], shared: Choice) -> None:
    """The grid or the study's settings may undo some of an arm's options, and not all."""
    for cell in (cell for cell in cells if ARM in cell.choices):
        grid = [choice for axis, choice in cell.choices.items() if axis != ARM]
        undone = [(key, later) for key in cell.arm.settings for later in grid]
        # An arm's base may be a whole recipe, which settings are meant to change. Not so its rule.
        if "model.policy" in keys_set_by(cell.arm) - cell.arm.settings.keys():
            undone += [("model.policy", later) for later in (shared, *grid)]
        for key, later in undone:
            if _is_undone(key, later):
                raise InputError(
                    f"{path}: {later.name or 'settings'} would overrule the {key} of the arm "
                    f"{cell.arm.name}; give that option in only one place"
                )


def check_overrides(cells: list[Cell], flags: Mapping[str, Any]) -> list[str]:
    """An override must not quietly turn a name into a lie."""
    warnings = []
    choices = {(axis, c.name): c for cell in cells for axis, c in cell.choices.items()}
    keys = {place: keys_set_by(choice) for place, choice in choices.items()}
    for flag, value in flags.items():
        hit = [
            choice
            for place, choice in choices.items()
            if any(
                key == flag or key.startswith(f"{flag}.") or replaces_length(flag, value, key)
                for key in keys[place]
            )
        ]
        # A file may be a whole recipe, which a flag may shorten without belying its name.
        named = [c.name for c in hit if c.listed or _is_named_for(c, flag, value, choices)]
        if named:
            raise InputError(
                f"--{flag} would overrule what {named[0]} stands for; choose among the study's "
                "runs with --only, or edit the study"
            )
        if hit:
            names = ", ".join(c.name for c in hit[:4]) + (", ..." if len(hit) > 4 else "")
            warnings.append(f"--{flag} overrules what the study sets for {names}")
    return warnings


def _is_named_for(
    choice: Choice, flag: str, value: Any, choices: Mapping[tuple[str, str], Choice]
) -> bool:
    if any(_is_undone(key, Choice("", (), {flag: value})) for key in choice.settings):
        return True
    axis = next(axis for (axis, _), other in choices.items() if other is choice)
    peers = [other for (its, _), other in choices.items() if its == axis]
    return flag in _SELECTORS and len({repr(values_set_by(one).get(flag)) for one in peers}) > 1


def refuse_unlike_trials(path: Path, checked: Sequence[tuple[Cell, Mapping[str, str]]]) -> None:
    first: dict[str, tuple[Cell, list[str | None]]] = {}
    for cell, basis in checked:
        scoring = [basis.get("tokenizer"), basis.get("validation_content")]
        if cell.is_trial and first.setdefault(cell.name, (cell, scoring))[1] != scoring:
            raise InputError(
                f"{path}: tune: {first[cell.name][0].label} and {cell.label} differ in their "
                "tokenizer or validation data, so their scores cannot be compared; make that an "
                "axis of the grid"
            )


def refuse_other_units(path: Path, checked: Sequence[tuple[Cell, Mapping[str, Any]]]) -> None:
    """Our schedules take a length in steps or in another unit, and only one of them holds."""
    for cell, settings in checked:
        if str(settings.get("schedule")).startswith("orthores."):
            lost = [
                in_steps if settings.get(in_steps) is None else in_other_unit
                for in_steps, in_other_unit in IN_STEPS.items()
            ]
            for choice in *cell.choices.values(), *cell.tuned:
                for key in (key for key in lost if choice.settings.get(key) is not None):
                    raise InputError(
                        f"{path}: a length in another unit would overrule the {key} of "
                        f"{choice.name}; give both in the same unit"
                    )


def check_distinct(
    path: Path, checked: Sequence[tuple[Cell, Mapping[str, Any], object]]
) -> list[str]:
    first: dict[str, Cell] = {}
    twins: dict[tuple[tuple[str, ...], str], Cell] = {}
    repeats = []
    for cell, settings, data_root in checked:
        # The root is no setting, but all that tells two sets apart until their pixels are read.
        identity = repr((sorted(settings.items()), data_root))
        twin = twins.setdefault((cell.group, identity), cell)
        if twin is not cell:
            raise InputError(
                f"{path}: {twin.label} and {cell.label} come to the same settings, so there "
                "is nothing to compare; a later setting or an override undoes their difference"
            )
        if first.setdefault(identity, cell) is not cell:
            repeats.append(f"{cell.label} has the same settings as {first[identity].label}")
    if not repeats:
        return []
    others = f", and {len(repeats) - 1} more arms repeat another" if repeats[1:] else ""
    return [repeats[0] + others]
