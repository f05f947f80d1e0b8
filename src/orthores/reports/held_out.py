"""The arms on what `test`, `features` and `lm-eval` found after training."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from orthores.config.identity import DATA_CONTENT
from orthores.errors import InputError
from orthores.reports.comparison import Comparison, Group, deciding_scores
from orthores.reports.score_tables import (
    difference_cell,
    difference_note,
    examples_cell,
    not_counted,
    summary_cell,
)
from orthores.reports.stored_run import StoredRun
from orthores.reports.table import Cell, Table, with_arrow
from orthores.scores import scores_of
from orthores.storage.evaluations import BY_CLASS, Finding, read_evaluation
from orthores.storage.run_folder import RunFolder

_Set = tuple[str, str]  # its name, and the checkpoint
_MEAN = "mean"
_OF_VALIDATION = (*DATA_CONTENT, "trainer.limit_val_batches", "trainer.overfit_batches")


def held_out_runs(run: StoredRun) -> dict[_Set, StoredRun]:
    """The run once for each set, with those scores in place of its validation's."""
    findings = _findings(run)
    for checkpoint in {checkpoint for _, checkpoint in findings}:
        keys = [(name, checkpoint) for name in run.test_sets]
        if len(keys) > 1 and all(key in findings for key in keys):
            findings[_MEAN, checkpoint] = _mean([findings[key] for key in keys])
    settings = run.settings.without(_OF_VALIDATION)
    others = {key: value for key, value in run.result.items() if not key.startswith("val_")}
    results = {key: others | finding.as_result() for key, finding in findings.items()}
    return {
        key: replace(run, settings=settings, result=result, scores=scores_of(result))
        for key, result in results.items()
    }


def _findings(run: StoredRun) -> dict[_Set, Finding]:
    """The latest for each set. A study knows its named sets by their commands."""
    if not (run.folder and run.done):
        return {}
    kept = []
    for path in RunFolder(run.folder).evaluations.glob("*.json"):
        try:
            kept.append(read_evaluation(path))
        except InputError as error:
            run.problems.add(f"{error}, so it is left out")
    names = {tuple(words): name for name, words in run.test_sets.items()}
    found = {}
    for evaluation in sorted(kept, key=lambda evaluation: evaluation["time"]):
        words = tuple(evaluation.get("command", ()))
        # Before format 2, a trial was kept under the name of the whole test.
        if evaluation["run_steps"] != run.result["steps"] or "fast_dev_run" in " ".join(words):
            continue
        for finding in evaluation["findings"]:
            if _repeats_a_validation(finding, run):
                run.problems.add(f"{run.folder}: its test used the validation split; left out")
            else:
                found[names.get(words, finding.name), evaluation["checkpoint"]] = finding
    return found


def _mean(findings: list[Finding]) -> Finding:
    """Each set counts alike, whatever its size."""
    scores = tuple(s for s in findings[0].scores if all(s in one.scores for one in findings))
    values: dict[str, float | None] = {}
    for score in scores:
        numbers: list[Any] = [one.values.get(score.name) for one in findings]
        values[score.name] = None if None in numbers else fmean(numbers)
    values["samples"] = sum(one.values.get("samples") or 0 for one in findings)
    parts = {part for one in findings for part in one.basis}
    basis = {part: " ".join(one.basis.get(part, "") for one in findings) for part in parts}
    return Finding(_MEAN, basis, scores, values)


def _repeats_a_validation(finding: Finding, run: StoredRun) -> bool:
    """Before format 2, `test` fell back on the validation split."""
    loss = finding.values.get("loss")
    if loss is None or finding.values.get("samples") != run.result.get("val_samples"):
        return False
    metrics = run.metrics()
    return bool(np.isclose(metrics["value"][metrics["tag"] == "val/loss"], loss, rtol=1e-6).any())


def scored_groups(comparison: Comparison) -> dict[_Set, list[Group]]:
    """For each set, the groups with their runs' scores on it in place of validation's."""
    found = {id(run): held_out_runs(run) for _, arm in comparison.arms() for run in arm.runs}

    def scored(run: StoredRun, key: _Set) -> StoredRun:
        status = "not scored" if run.done else run.status
        return found[id(run)].get(key) or StoredRun(run.folder, run.seed, status, run.settings)

    def on_set(group: Group, key: _Set) -> Group:
        arms = {a.name: replace(a, runs=[scored(run, key) for run in a.runs]) for a in group.arms}
        baseline = arms[group.baseline.name] if group.baseline else None
        return replace(group, arms=[*arms.values()], baseline=baseline, scored_on=key[0])

    keys = sorted({key for sets in found.values() for key in sets}, key=_mean_last)
    return {key: [on_set(group, key) for group in comparison.groups] for key in keys}


def _mean_last(key: _Set) -> tuple[bool, _Set]:
    return key[0] == _MEAN, key


def on_split(comparison: Comparison, split: str) -> Comparison:
    """`split` is val, test, or the name of another set in the table of held-out scores."""
    if split == "val":
        return comparison
    sets = scored_groups(comparison)
    if not (checkpoints := [checkpoint for name, checkpoint in sets if name == split]):
        known = ", ".join(dict.fromkeys(["val", *(name for name, _ in sets)]))
        raise InputError(f"no run has been scored on {split!r}; choose from {known}")
    scores = deciding_scores(arm for _, arm in comparison.arms())
    own = "last" if all(score.summary == "last" for score in scores) else "best"
    return replace(comparison, groups=sets[split, own if own in checkpoints else checkpoints[0]])


def held_out_table(comparison: Comparison) -> Table:
    rows = _rows(comparison, by_class=False)
    caption = (
        "These scores come from the commands test, features and lm-eval. Mean ± standard "
        f"deviation over the runs that were scored. {difference_note(comparison.groups)}"
    )
    if any(row["Set"] == _MEAN for row in rows):
        caption += " The set called mean is each run's mean over the study's named test sets."
    return Table("held_out", "Held-out scores", caption, rows)


def class_table(comparison: Comparison) -> Table:
    caption = (
        f"Top-1 accuracy within each class, from features. {difference_note(comparison.groups)} "
        "Nothing is corrected for the number of classes, so some intervals exclude zero by chance."
    )
    return Table("classes", "Each class", caption, _rows(comparison, by_class=True))


def _rows(comparison: Comparison, *, by_class: bool) -> list[dict[str, Cell]]:
    return [
        {
            "Setting": group.name,
            "Set": name,
            "Checkpoint": checkpoint,
            "Measure": with_arrow(score),
            "Arm": arm.name,
            "n": len(arm.done),
            "Examples": "" if by_class else examples_cell(arm),
            "Score": summary_cell(arm, score),
            "Δ score": difference_cell(group, arm, score),
            "Not counted": not_counted(arm),
        }
        for (name, checkpoint), groups in scored_groups(comparison).items()
        if name.endswith(BY_CLASS) == by_class
        for group in groups
        for score in dict.fromkeys(score for arm in group.arms for score in arm.scores)
        for arm in group.arms
    ]
