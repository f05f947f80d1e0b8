"""A study's runs, each checked and set against what the sweep's folder already holds."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from orthores.config.identity import BATCH_SHARING, DATA_CONTENT, Settings, described_diff
from orthores.config.layers import in_force, read_arguments
from orthores.errors import DamagedFile, InputError
from orthores.storage.run_folder import RunFolder, RunResult
from orthores.studies import names
from orthores.studies.grid import Cell
from orthores.studies.study import AUTO, MAX_RUNS, Study, matching, refuse_sweep_option
from orthores.studies.transfer import with_starts

RULE_RATE = "policy_lr_scale"


@dataclass(frozen=True)
class CheckedRun:
    """What a sweep must know of the run that `fit` would start."""

    settings: Settings
    data_root: object = None
    new_if_edited: bool | None = None
    unknown: tuple[str, ...] = ()  # settings that only the run's own process will find out
    basis: Mapping[str, str] = field(default_factory=dict)
    steps: int = 0
    step_flops: int | None = None  # only a dry run counts them
    has_rule_parameters: bool = False


@dataclass(frozen=True)
class PlannedRun:
    """
    Attributes:
        version: The ending of its folder's name, unless it is the first version of its run.
        is_edited: Its folder has had other code or inputs, and `fit` must record that.
    """

    cell: Cell
    seed: int
    out: Path
    overrides: tuple[str, ...]
    checked: CheckedRun
    version: str = ""
    is_edited: bool = False

    @property
    def settings(self) -> Settings:
        known = self.checked.settings.without(self.checked.unknown)
        start = {"init_from": self.cell.starts[self.seed]} if self.cell.starts else {}
        return known.updated({"seed_everything": self.seed, **start})

    @property
    def name(self) -> str:
        return f"{self.cell.folder}/seed_{self.seed}{self.version}"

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
        if self.checked.new_if_edited:  # the sweep has chosen the version's folder
            place += ["--new_if_edited", "null"]
        return [*_fit_arguments(self.cell, self.overrides, self.seed), *place]

    @property
    def command(self) -> list[str]:
        # A progress bar would fill the log with redraws.
        return ["fit", *self.args, "--trainer.enable_progress_bar", "false"]

    def result(self) -> RunResult:
        """Its status is `new` if there is no result.json yet, and may also be `damaged`."""
        folder = RunFolder(self.folder)
        if not folder.result.exists():
            return RunResult(self.folder, {"status": "new", "steps": 0})
        try:
            return folder.read_result()
        except DamagedFile as error:  # fit writes it again from the checkpoint
            return RunResult(self.folder, {"status": "damaged", "steps": 0, "error": str(error)})


@dataclass(frozen=True)
class Plan:
    study: Study
    out: Path
    runs: list[PlannedRun]
    warnings: list[str]
    seeds: Sequence[int]
    cells: list[Cell]  # those that this command is for
    origins: dict[str, dict[str, float]]  # by cell, each searched option and its recipe's value
    trial_at: Callable[[Cell], PlannedRun]
    versions: Callable[[list[PlannedRun]], list[PlannedRun]] = list  # gives each run its folder


def plan_sweep(
    study: Study,
    out: Path,
    check_fit: Callable[[list[str]], CheckedRun],
    *,
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    seeds: Sequence[int] | None = None,
) -> Plan:
    """Check every run, and write nothing. Runs come seed by seed, so any part is balanced.

    For an arm that is tuned, these are the trials, and `tuning.with_best_runs` adds the rest.
    `check_fit` takes arguments of `fit`, and gives the run.
    """
    for flag in overrides[::2]:
        refuse_sweep_option(flag[2:], flag)
    everything = [cell.name for cell in study.cells]
    chosen = {name for pattern in only for name in matching(everything, pattern, "--only")}
    cells = [cell for cell in study.cells if not only or cell.name in chosen]
    seeds = seeds or study.seeds
    cells = with_starts(study, cells, seeds, overrides)
    flags = {entry.key: entry.value for entry in read_arguments(overrides)}
    names.refuse_tuned_overrides({key for c in cells for key in study.tuned_options(c)}, flags)
    noted = names.check_overrides(cells, flags)
    names.refuse_overruled_arms(study.path, cells, study.shared)
    warned: set[str] = set()  # an arm is checked again at each of its tuned values

    def check(cell: Cell) -> CheckedRun:
        try:
            with warnings.catch_warnings(record=True) as caught:
                run = check_fit(_fit_arguments(cell, overrides, seeds[0]))
            names.refuse_dropped_values(cell, run.settings)
        except InputError as error:
            raise InputError(f"{study.path}: {cell.label}: {error}") from error
        for warning in caught:
            message = f"{cell.name}: {warning.message}"
            if message not in warned:
                warned.add(message)
                warnings.warn(message, warning.category, stacklevel=1)
        return run

    origins = {cell.name: _origins(study, cell, check, flags) for cell in cells}
    trials = [trial for cell in cells for trial in study.trials(cell, origins[cell.name])]
    if len(cells) * len(seeds) + len(trials) > MAX_RUNS:
        raise InputError(f"--seeds: more runs than the limit of {MAX_RUNS:,}")
    if trials and study.tune_seed in seeds:
        raise InputError(
            f"{study.path}: the seed {study.tune_seed} chooses the tuned values, so its score "
            "would be biased; use another seed, or set tune_seed"
        )
    checked: dict[str, tuple[Cell, CheckedRun]] = {}

    def planned(cell: Cell, seed: int) -> PlannedRun:
        if cell.folder not in checked:
            checked[cell.folder] = cell, check(cell)
        return PlannedRun(cell, seed, out, tuple(overrides), checked[cell.folder][1])

    first = [*trials, *(cell for cell in cells if not study.tuned_options(cell))]
    runs = [
        planned(cell, seed)
        for cell in tqdm(first, desc="checking", unit="arm", disable=None, leave=False)
        for seed in ([study.tune_seed] if cell.is_trial else seeds)
    ]
    names.refuse_other_units(study.path, [(cell, run.settings) for cell, run in checked.values()])
    names.refuse_unlike_trials(study.path, [(cell, run.basis) for cell, run in checked.values()])
    described = [(cell, run.settings, run.data_root) for cell, run in checked.values()]
    noted += names.check_distinct(study.path, described)
    runs.sort(key=lambda run: -1 if run.cell.is_trial else seeds.index(run.seed))
    trial_at = partial(planned, seed=study.tune_seed)
    return Plan(study, out, runs, noted, seeds, cells, origins, trial_at)


def _origins(
    study: Study, cell: Cell, check: Callable[[Cell], CheckedRun], flags: Collection[str]
) -> dict[str, float]:
    """The options to search, with their values. A rule's rate joins them unless it is given."""
    tuned = study.tuned_options(cell)
    if AUTO not in tuned.values():
        return {}
    recipe = check(cell)
    options = [option for option, values in tuned.items() if values == AUTO]
    given = {key for choice in (study.shared, *cell.choices.values()) for key in choice.settings}
    if recipe.has_rule_parameters and RULE_RATE not in {*tuned, *flags, *given}:
        options.append(RULE_RATE)
    origins: dict[str, Any] = {option: recipe.settings.get(option) for option in options}
    for option, value in origins.items():
        if type(value) not in (int, float) or value <= 0:
            raise InputError(
                f"{study.path}: tune.{option}: auto starts from a number above 0, but for "
                f"{cell.name} the option is {'not set' if value is None else value}; give a list"
            )
    return origins


def work_in(folder: RunFolder) -> RunResult | None:
    """None if nothing was saved, as after running out of memory, so that `fit` starts afresh."""
    with suppress(InputError):
        result = folder.read_result()
        if "settings" in result.entries and (result.has_ended or folder.last.exists()):
            return result
    return None


def changes(run: PlannedRun, ignoring: Collection[str] = ()) -> list[str]:
    """How the planned run departs from the one on disk."""
    if not (result := work_in(RunFolder(run.folder))):
        return []
    # fit goes on with another share of the batch, and records that.
    free = *ignoring, *run.checked.unknown, *BATCH_SHARING, *(DATA_CONTENT if run.is_edited else ())
    return described_diff(result.origin.settings, run.settings, free)


def _fit_arguments(cell: Cell, overrides: Sequence[str], seed: int) -> list[str]:
    # The study's own options are flags, and a file of the command line must still override them.
    flags = [assignment.flag for assignment in in_force(read_arguments(overrides))]
    is_plain = "--config" not in overrides
    start = ["--init_from", cell.starts[seed]] if cell.starts else []
    return [*cell.args, *(overrides if is_plain else flags), *start, "--seed_everything", str(seed)]
