"""The arms on what `test` and `lm-eval` found, which chose no checkpoint and no tuned value."""

from dataclasses import replace

import numpy as np

from orthores.config.identity import DATA_CONTENT
from orthores.errors import InputError
from orthores.reports.comparison import Arm, Comparison, Group
from orthores.reports.score_tables import difference_cell, difference_note, summary_cell
from orthores.reports.stored_run import StoredRun
from orthores.reports.table import Cell, Table, with_arrow
from orthores.scores import scores_of
from orthores.storage.evaluations import Finding, read_evaluation
from orthores.storage.run_folder import RunFolder

_Set = tuple[str, str]  # its name, and the checkpoint
_OF_VALIDATION = (*DATA_CONTENT, "trainer.limit_val_batches", "trainer.overfit_batches")


def held_out_runs(run: StoredRun) -> dict[_Set, StoredRun]:
    """The run once for each set, with those scores in place of its validation's."""
    kept = []
    for path in RunFolder(run.folder).evaluations.glob("*.json") if run.folder and run.done else ():
        try:
            kept.append(read_evaluation(path))
        except InputError as error:
            run.problems.add(f"{error}, so it is left out")
    settings = run.settings.without(_OF_VALIDATION)
    others = {key: value for key, value in run.result.items() if not key.startswith("val_")}
    found = {}
    for evaluation in sorted(kept, key=lambda evaluation: evaluation["time"]):
        for finding in evaluation["findings"] if evaluation["run_steps"] == others["steps"] else ():
            if _repeats_a_validation(finding, run):
                run.problems.add(f"{run.folder}: its test is left out, as it scored validation")
                continue
            result = others | finding.as_result()
            found[finding.name, evaluation["checkpoint"]] = replace(
                run, settings=settings, result=result, scores=scores_of(result)
            )
    return found


def _repeats_a_validation(finding: Finding, run: StoredRun) -> bool:
    """Before format 2, `test` fell back on the validation split."""
    loss, metrics = finding.values.get("loss"), run.metrics()
    if loss is None or finding.values.get("samples") != run.result.get("val_samples"):
        return False
    return bool(np.isclose(metrics["value"][metrics["tag"] == "val/loss"], loss, rtol=1e-6).any())


def held_out_table(comparison: Comparison) -> Table:
    rows: list[dict[str, Cell]] = []
    for group in comparison.groups:
        found = {arm.name: [held_out_runs(run) for run in arm.runs] for arm in group.arms}
        for key in sorted({key for runs in found.values() for sets in runs for key in sets}):
            arms = {
                name: Arm(name, [sets[key] for sets in runs if key in sets])
                for name, runs in found.items()
            }
            baseline = arms[group.baseline.name] if group.baseline else None
            baseline = baseline if baseline and baseline.runs else None
            rows += _rows(group, replace(group, arms=[*arms.values()], baseline=baseline), key)
    caption = (
        "What test and lm-eval found for the runs' checkpoints. Mean ± standard deviation over "
        f"the runs that were scored. {difference_note(comparison.groups)} Runs are paired only "
        "where they were scored on the same examples."
    )
    return Table("held_out", "Held-out scores", caption, rows)


def _rows(trained: Group, scored: Group, key: _Set) -> list[dict[str, Cell]]:
    runs = [run for arm in scored.arms for run in arm.runs]
    rows: list[dict[str, Cell]] = []
    for score in dict.fromkeys(score for run in runs for score in run.scores):
        for whole, arm in zip(trained.arms, scored.arms, strict=True):
            values = arm.values(score.summary_key)
            lacking = [str(run.seed) for run in whole.runs if run.seed not in values]
            is_mixed = len({run.basis.get("validation") for run in arm.runs}) > 1
            rows.append(
                {
                    "Setting": trained.name,
                    "Set": key[0],
                    "Checkpoint": key[1],
                    "Measure": with_arrow(score),
                    "Arm": arm.name,
                    "n": len(values),
                    "Score": summary_cell(arm, score),
                    "Δ score": difference_cell(scored, arm, score if arm.runs else None),
                    "Seeds without a score": ", ".join(lacking),
                    "Caveat": "its seeds were scored on different examples" if is_mixed else "",
                }
            )
    return rows
