"""Choosing each arm's best values from its trials, and planning the study's seeds at them."""

from collections import defaultdict
from dataclasses import dataclass, replace

from orthores.config.identity import diff
from orthores.scores import Summary, scores_of
from orthores.studies.grid import Cell
from orthores.studies.plan import Plan, PlannedRun, changes


@dataclass(frozen=True)
class Tuning:
    """One arm's trials. There is no best while one is unfinished, or if none has a score."""

    trials: list[PlannedRun]
    best: PlannedRun | None
    is_finished: bool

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
                found.append(
                    f"The best {key} of {self.cell.name}, {best}, is the {end} of its list, so a "
                    "better one may lie beyond the edge; extend the list and repeat the sweep."
                )
        return found


def tunings(plan: Plan) -> list[Tuning]:
    """As the sweep's folder stands now."""
    by_arm: dict[str, list[PlannedRun]] = defaultdict(list)
    for run in plan.runs:
        if run.cell.is_trial:
            by_arm[run.cell.name].append(run)
    return [_judged(trials, plan.study.summary) for trials in by_arm.values()]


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


def with_best_runs(plan: Plan) -> Plan:
    """The trials, then the study's seeds for each arm that has no best left to find."""
    first = [r for r in plan.runs if r.cell.is_trial or not plan.study.tuned_options(r.cell)]
    plan = replace(plan, runs=plan.versions(first))
    if not (arms := tunings(plan)):
        return plan
    trials = [run for run in plan.runs if run.cell.is_trial]
    runs = [run for run in plan.runs if not run.cell.is_trial]
    runs += plan.versions([arm.run(seed) for seed in plan.seeds for arm in arms if arm.best])
    runs.sort(key=lambda run: plan.seeds.index(run.seed))
    return replace(plan, runs=trials + runs)
