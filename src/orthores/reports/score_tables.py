"""The tables of every report: scores, what each arm is, and every run."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from orthores.config.identity import DATA_CONTENT
from orthores.reports.comparison import (
    Arm,
    Comparison,
    Group,
    deciding_scores,
    differing_keys,
    is_under,
)
from orthores.reports.differences import Difference, compare
from orthores.reports.paper.published import PUBLISHED_NOTE, published_cell, published_scores
from orthores.reports.stored_run import StoredRun
from orthores.reports.table import (
    BETTER,
    BLANK,
    SUMMARIES,
    Cell,
    Table,
    Value,
    absent,
    mean_and_std,
    noted,
    number,
    number_format,
    score_note,
    signed,
    with_arrow,
)
from orthores.reports.timing import time_obstacle
from orthores.scores import Score

_DIFFERENCE_NOTE = (
    "Δ is the difference from the baseline, paired by seed, with its 95% t interval. There is no "
    "interval if there is only one seed, or if all differences are equal."
)
_DETECTABLE_NOTE = (
    "Detectable is the smallest true difference that this many seeds would find four times in "
    "five, given how much their differences vary."
)
EDGE_NOTE = "A value marked as an edge is at the end of its list, so a better one may lie beyond."
_MEMORY_NOTE = "Peak memory is that of the tensors on a CUDA device, or else of the whole process."
# Column: the entry of result.json, a factor on it, and its format.
_COSTS = {
    "ms/step": ("seconds_per_step", 1000, ".1f"),
    "Peak MiB": ("peak_memory_bytes", 2**-20, ".0f"),
}


def difference_note(groups: Iterable[Group]) -> str:
    counts = sorted({group.comparisons for group in groups if group.baseline} - {1})
    if not counts:
        return _DIFFERENCE_NOTE
    levels = " or ".join(f"{100 - 5 / count:.4g}%" for count in counts)
    return (
        f"{_DIFFERENCE_NOTE} Intervals are corrected for the {' or '.join(map(str, counts))} "
        f"comparisons with one baseline (Bonferroni). Each is a {levels} interval, so all "
        "intervals of one score and setting hold together with at least 95% confidence."
    )


def score_table(comparison: Comparison) -> Table:
    """Each arm's deciding score."""
    arms = [arm for _, arm in comparison.arms()]
    published, last = published_scores(comparison), _last_column(comparison)
    costs = _cost_rows(arms)
    is_tuned = any(arm.trials for arm in arms)
    rows: list[dict[str, Cell]] = [
        {
            "Setting": group.name,
            "Arm": arm.name,
            "Tuned": tuned_cell(arm),
            "Trials": len(arm.trials) if is_tuned else "",
            "Code": _code_cell(comparison, arm.started),
            "n": len(arm.done),
            "Examples": examples_cell(arm),
            "Measure": with_arrow(arm.score),
            **_score_cells(group, arm, arm.score, last),
            "Detectable": _detectable_cell(group, arm),
            **cost,
            "Published": published_cell(published.get(group.label(arm))),
            "Not counted": not_counted(arm),
        }
        for (group, arm), cost in zip(comparison.arms(), costs, strict=True)
    ]
    notes = [score_note(deciding_scores(arms)), difference_note(comparison.groups)]
    if any(row["Detectable"] for row in rows):
        notes.append(_DETECTABLE_NOTE)
    if is_tuned:
        notes.append("A tuned arm ran at its best trial's values. Trials use a seed of their own.")
    if any(arm.is_extrapolated for arm in arms):
        notes.append("Tuned values without trials are extrapolated from the arm's lower rungs.")
    notes += comparison.notes()
    if any(arm.at_edge for arm in arms):
        notes.append(EDGE_NOTE)
    if published:
        notes.append(PUBLISHED_NOTE)
    wide = (*{name for cost in costs for name in cost}, "Trials", f"Δ {last.lower()}")
    return Table("scores", "Scores", " ".join(notes), rows, wide)


def cost_table(comparison: Comparison) -> Table:
    costs = _cost_rows([arm for _, arm in comparison.arms()])
    rows: list[dict[str, Cell]] = [
        {"Setting": group.name, "Arm": arm.name, **cost}
        for (group, arm), cost in zip(comparison.arms(), costs, strict=True)
    ]
    caption = f"Mean ± standard deviation over finished runs. {_MEMORY_NOTE}"
    return Table("costs", "Costs", caption, rows)


def _cost_rows(arms: list[Arm]) -> list[dict[str, Cell]]:
    units = dict.fromkeys(arm.example.unit for arm in arms if arm.started)
    return [
        {**{f"{unit.capitalize()}/s": _speed_cell(arm, unit) for unit in units}, **cost_cells(arm)}
        for arm in arms
    ]


def tuned_cell(arm: Arm) -> str:
    edges = dict.fromkeys(arm.at_edge, " (edge)")
    return ", ".join(f"{key}={value}{edges.get(key, '')}" for key, value in arm.tuned.items())


def examples_cell(arm: Arm) -> Cell:
    counts = set(arm.values("val_samples").values())
    return number(int(counts.pop()), ",d") if len(counts) == 1 else ""


def other_scores_table(comparison: Comparison) -> Table:
    """A row for each arm and each score after its first."""
    last = _last_column(comparison)
    rows: list[dict[str, Cell]] = [
        {
            "Setting": group.name,
            "Measure": score.label,
            "Better": BETTER[score.mode],
            "Validation": SUMMARIES[score.summary],
            "Arm": arm.name,
            "n": len(arm.values(score.summary_key)),
            **_score_cells(group, arm, score, last),
        }
        for group in comparison.groups
        for score in dict.fromkeys(score for arm in group.arms for score in arm.scores[1:])
        for arm in group.arms
        if score in arm.scores and arm.values(score.summary_key)
    ]
    caption = f"Mean ± standard deviation over finished runs. {difference_note(comparison.groups)}"
    return Table("other_scores", "Other scores", caption, rows)


def summary_cell(arm: Arm, score: Score | None) -> Value:
    if arm.mixture and arm.done:
        return absent(arm.mixture, "mean", "std")
    values = arm.values(score.summary_key).values() if score else []
    cell = mean_and_std(values, number_format(score) if score else "")
    if count := len(arm.diverged):
        return noted(cell, f"{count} of {len(arm.runs)} diverged", diverged=count)
    return cell


def _speed_cell(arm: Arm, unit: str) -> Value:
    if reason := time_obstacle(arm.done):
        return absent(reason, "mean", "std")
    return mean_and_std(arm.values(f"{unit}_per_second").values(), ".0f")


def cost_cells(arm: Arm) -> dict[str, Cell]:
    """Empty where the runs did not record it, so that older runs get no such columns."""
    counts = list(arm.values("parameters").values())
    cells: dict[str, Cell] = {"Parameters": number(max(counts), ",d") if counts else ""}
    flops = list(arm.values("flops").values())
    cells["FLOPs"] = number(max(flops), ".2e") if flops else ""
    for column, (key, factor, spec) in _COSTS.items():
        values = [factor * value for value in arm.values(key).values()]
        cells[column] = mean_and_std(values, spec) if values else ""
    if reason := time_obstacle(arm.done):
        cells["ms/step"] = absent(reason, "mean", "std")
    return cells


def _last_column(comparison: Comparison) -> str:
    by_step = any(arm.settings.get("trainer.val_check_interval") for _, arm in comparison.arms())
    return "Last validation" if by_step else "Last epoch"


def _score_cells(group: Group, arm: Arm, score: Score | None, last: str) -> dict[str, Cell]:
    cells = {"Score": summary_cell(arm, score), "Δ score": difference_cell(group, arm, score)}
    if score and score.summary != "last":
        final = replace(score, summary="last")
        cells[last] = summary_cell(arm, final)
        cells[f"Δ {last.lower()}"] = difference_cell(group, arm, final)
    return cells


def difference_cell(group: Group, arm: Arm, score: Score | None) -> Cell:
    if group.baseline is None or len(group.arms) == 1:
        return ""
    if arm is group.baseline:
        return Value("baseline")
    found = compare(group, arm, score)
    if isinstance(found, str) or score is None:
        return absent(str(found))
    cell = interval_cell(found, number_format(score))
    return cell if found.pairs == len(arm.runs) else noted(cell, f"{found.pairs} paired")


def interval_cell(found: Difference, spec: str) -> Value:
    low, high = found.interval or (None, None)
    text = signed(found.mean, f"+{spec}")
    if found.interval:
        text += f" [{', '.join(signed(end, f'+{spec}') for end in found.interval)}]"
    elif found.pairs > 1:
        text += " in every pair"
    return Value(text, {"mean": found.mean, "low": low, "high": high, "pairs": found.pairs})


def _detectable_cell(group: Group, arm: Arm) -> Cell:
    found = compare(group, arm, arm.score)
    if isinstance(found, str) or not (arm.score and found.detectable):
        return ""
    return number(found.detectable, number_format(arm.score))


def _code_cell(comparison: Comparison, runs: list[StoredRun]) -> str:
    names = sorted({run.code_name for run in runs if run.scores})
    return ", ".join(names) if len(comparison.versions) > 1 else ""


def not_counted(arm: Arm) -> str:
    seeds = defaultdict(list)
    for run in arm.runs:
        if not run.done:
            seeds[run.status].append(str(run.seed))
    return "; ".join(
        f"{'seeds' if len(names) > 1 else 'seed'} {', '.join(names)} {status}"
        for status, names in seeds.items()
    )


def arm_table(comparison: Comparison) -> Table:
    """Names are free text, so this says what was really run."""
    always = {"model.arch": "Model", "data.name": "Data", "task": "Task"}
    told = (*always, "trainer.max_epochs", "trainer.max_steps", *DATA_CONTENT)
    same_data: dict[object, list] = defaultdict(list)
    for _, arm in comparison.arms():
        same_data[arm.settings.get("model.arch"), arm.settings.get("data.name")].append(
            arm.settings
        )
    rows: list[dict[str, Cell]] = []
    for group, arm in comparison.arms():
        options = arm.settings
        peers = same_data[options.get("model.arch"), options.get("data.name")]
        others = [
            key
            for key in differing_keys(peers)
            if key in options and key not in told and not is_under(key, ("model.policy", "plan"))
        ]
        rows.append(
            {"Setting": group.name, "Arm": arm.name}
            | {title: str(options.get(key) or "") for key, title in always.items()}
            | {
                "Epochs": _limit(options.get("trainer.max_epochs")) or BLANK,
                "Steps": _limit(options.get("trainer.max_steps")),
                "Policy": arm.started[0].result["label"]["policy"] if arm.started else arm.policy,
                "Other differences": ", ".join(f"{key}={options[key]}" for key in others),
            }
        )
    return Table("arms", "Arms", "What each name stands for, from the runs' own settings.", rows)


def _limit(count: int | None) -> str:
    """The Trainer takes both None and -1 for no limit."""
    return "" if count in (None, -1) else str(count)


def run_table(comparison: Comparison) -> Table:
    last = _last_column(comparison)
    rows: list[dict[str, Cell]] = [
        {
            "Setting": group.name,
            "Arm": arm.name,
            "Seed": run.seed or 0,
            "Code": _code_cell(comparison, [run]),
            "Status": run.status,
            "Steps": number(run.result.get("steps"), "d"),
            "Measure": with_arrow(run.scores[0]) if run.scores else "",
            "Score": _run_score(run, last=False),
            last: _run_score(run, last=True) if _is_chosen(run) else "",
            "Seconds": number(run.result.get("seconds"), ".0f"),
            "Error": str(run.result.get("error") or "")[:300],
        }
        for group, arm in comparison.arms()
        for run in arm.runs
    ]
    return Table("runs", "Runs", "Every run. An unfinished run shows its values so far.", rows)


def _is_chosen(run: StoredRun) -> bool:
    return bool(run.scores) and run.scores[0].summary != "last"


def _run_score(run: StoredRun, *, last: bool) -> Value:
    if not run.scores:
        return number(None, "")
    score = replace(run.scores[0], summary="last") if last else run.scores[0]
    return number(run.result.get(score.summary_key), number_format(score))
