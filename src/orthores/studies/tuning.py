"""Choosing each arm's best values from its trials, and planning the study's seeds at them."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from orthores.config.identity import diff
from orthores.errors import InputError
from orthores.scores import Summary, scores_of
from orthores.studies.grid import Cell
from orthores.studies.plan import RULE_RATE, Plan, PlannedRun, changes
from orthores.studies.study import at_values, listed_choice


@dataclass(frozen=True)
class Tuning:
    """One arm's trials. There is no best while one is unfinished, or if none has a score."""

    trials: list[PlannedRun]
    best: PlannedRun | None
    is_finished: bool
    searched: Collection[str] = ()  # the options that are tuned by `auto`

    @property
    def cell(self) -> Cell:
        return (self.best or self.trials[0]).cell

    def run(self, seed: int) -> PlannedRun:
        """A run of the comparison. Until there is a best, it stands for one and has no values."""
        trial = self.best or self.trials[0]
        cell, checked = replace(trial.cell, is_trial=False), trial.checked
        if self.best is None:
            varied = {key for other in self.trials for key in diff(trial.settings, other.settings)}
            cell = replace(cell, tuned=())
            checked = replace(checked, unknown=(*checked.unknown, *varied))
        return PlannedRun(cell, seed, trial.out, trial.overrides, checked)

    def warnings(self) -> list[str]:
        if not self.is_finished:
            return [f"The tuning of {self.cell.name} is not finished."]
        if self.best is None:
            return [f"No tuning run of {self.cell.name} gave a score, so its seeds were not run."]
        found = []
        for key, best in self.cell.tuned_values.items():
            tried = [trial.cell.tuned_values[key] for trial in self.trials]
            is_ordered = all(type(value) in (int, float) for value in tried)
            if is_ordered and best in (min(tried), max(tried)):
                end = "smallest" if best == min(tried) else "largest"
                advice = "raise tune_trials" if key in self.searched else "extend the list"
                found.append(
                    f"The best {key} of {self.cell.name}, {best}, is the {end} of its list, so a "
                    f"better one may lie beyond the edge; {advice} and repeat the sweep."
                )
        return found


def tunings(plan: Plan) -> list[Tuning]:
    """As the sweep's folder stands now."""
    return [
        replace(_judged(trials, plan.study.summary), searched=plan.origins[name])
        for name, trials in _trials_by_cell(plan.runs).items()
    ]


def _trials_by_cell(runs: list[PlannedRun]) -> dict[str, list[PlannedRun]]:
    by_cell = defaultdict(list)
    for run in runs:
        if run.cell.is_trial:
            by_cell[run.cell.name].append(run)
    return by_cell


def _judged(trials: list[PlannedRun], summary: Summary | None) -> Tuning:
    results = [trial.result() for trial in trials]
    if not all(result.has_ended for result in results) or any(map(changes, trials)):
        return Tuning(trials, None, is_finished=False)
    best, best_value = None, 0.0
    for trial, result in zip(trials, results, strict=True):
        score = scores_of(result.entries, summary)[0]
        # A diverged trial may have scored well before it diverged.
        value = result.entries.get(score.summary_key) if result.status == "done" else None
        if value is not None and (best is None or score.beats(value, best_value)):
            best, best_value = trial, value
    return Tuning(trials, best, is_finished=True)


def _searched(plan: Plan, earlier: list[PlannedRun]) -> list[PlannedRun]:
    """An arm's trials, as far as its results tell. It keeps no state but those results."""
    origins = plan.origins[earlier[0].cell.name]
    trials = [trial for trial in earlier if origins.items() <= trial.cell.tuned_values.items()]
    for option in origins:
        so_far = _judged(trials, plan.study.summary)
        # A lone first trial is the origin whatever it scores, so its neighbours need not wait.
        if not so_far.is_finished and len(trials) > 1:
            break
        origin = so_far.best or trials[0]
        further = _outward(plan, origin, option)
        trials += further + _halfway(plan, [origin, *further], option)
    return trials


def _outward(plan: Plan, origin: PlannedRun, option: str) -> list[PlannedRun]:
    """Further trials along one option, until the best lies between two worse ones."""
    factor, start = 4 if option == RULE_RATE else 2, origin.cell.tuned_values[option]
    line, wanted = {0: origin}, [-1, 1]  # by the power of the factor
    while wanted and len(line) < plan.study.tune_trials:
        values = {power: _rounded(start * factor**power, option, start) for power in wanted}
        found = {power: _trial(plan, origin, option, value) for power, value in values.items()}
        tried = [trial.cell.tuned_values[option] for trial in line.values()]
        added = {p: trial for p, trial in found.items() if trial and values[p] not in tried}
        line |= added
        so_far = _judged(list(line.values()), plan.study.summary)
        if not (added and so_far.is_finished):
            break
        # Where every value has diverged, the search goes down.
        best = next((power for power in line if line[power] is so_far.best), min(line))
        wanted = [power for power in (best - 1, best + 1) if power not in line]
    return list(line.values())[1:]


def _halfway(plan: Plan, line: list[PlannedRun], option: str) -> list[PlannedRun]:
    """One more trial, between the best value and the better of its two neighbours.

    Where those two nearly tie, both can miss the true best by more than rules differ.
    """
    ordered = sorted(line, key=lambda trial: trial.cell.tuned_values[option])
    best = _judged(line, plan.study.summary).best
    if best is None or best is ordered[0] or best is ordered[-1]:
        return []
    place = ordered.index(best)
    lower, higher = ordered[place - 1], ordered[place + 1]
    neighbour = _judged([lower, higher], plan.study.summary).best or lower
    ends = [trial.cell.tuned_values[option] for trial in (best, neighbour)]
    value = _rounded(float(f"{math.sqrt(math.prod(ends)):.3g}"), option, ends[0])
    trial = None if value in ends else _trial(plan, best, option, value)
    return [trial] if trial else []


def _rounded(value: float, option: str, start: float) -> float:
    """A count of steps or examples stays whole."""
    is_count = type(start) is int and option != RULE_RATE
    return max(1, round(value)) if is_count else float(f"{value:.6g}")


def _trial(plan: Plan, origin: PlannedRun, option: str, value: float) -> PlannedRun | None:
    """None for a value that the option cannot take, such as a probability above 1."""
    (cell,) = (cell for cell in plan.cells if cell.name == origin.cell.name)
    values = origin.cell.tuned_values | {option: value}
    tuned = tuple(listed_choice(key, one) for key, one in values.items())
    try:
        trial = plan.trial_at(replace(at_values(cell, tuned), is_trial=True))
    except InputError:
        return None
    return plan.versions([trial])[0]


def with_best_runs(plan: Plan) -> Plan:
    """The trials, then the study's seeds for each arm that has no best left to find."""
    first = [r for r in plan.runs if r.cell.is_trial or not plan.study.tuned_options(r.cell)]
    first = plan.versions(first)
    trials = [t for own in _trials_by_cell(first).values() for t in _searched(plan, own)]
    runs = [run for run in first if not run.cell.is_trial]
    arms = tunings(replace(plan, runs=trials))
    runs += plan.versions([arm.run(seed) for seed in plan.seeds for arm in arms if arm.best])
    runs.sort(key=lambda run: plan.seeds.index(run.seed))
    return replace(plan, runs=trials + runs)
