"""A table for a paper's main text: a row for each arm, with the settings across."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

from orthores.errors import InputError
from orthores.reports.comparison import Arm, Group, deciding_scores
from orthores.reports.discovery import read_comparison
from orthores.reports.held_out import on_split
from orthores.reports.ladder import extrapolation_note
from orthores.reports.score_tables import (
    EDGE_NOTE,
    cost_cells,
    difference_cell,
    examples_cell,
    summary_cell,
)
from orthores.reports.single_figure import chosen_labels, chosen_score, require_known
from orthores.reports.table import BETTER, BLANK, FORMATS, SUMMARIES, Cell, Table, Value, noted
from orthores.scores import Score, Summary
from orthores.storage.files import write_text


def _cost(heading: str) -> tuple[str, Callable[[Group, Arm, Score], Cell]]:
    return heading, lambda group, arm, score: cost_cells(arm)[heading]


def _score_cell(group: Group, arm: Arm, score: Score) -> Cell:
    cell = summary_cell(arm, score)
    return noted(cell, "edge", edge=", ".join(arm.at_edge)) if arm.at_edge else cell


# By name: a heading, which for the score is its own label, and the cell.
_COLUMNS: dict[str, tuple[str, Callable[[Group, Arm, Score], Cell]]] = {
    "score": ("", _score_cell),
    "difference": ("Δ", difference_cell),
    "parameters": _cost("Parameters"),
    "flops": _cost("FLOPs"),
    "time": _cost("ms/step"),
    "memory": _cost("Peak MiB"),
}


def write_table(
    folder: str | Path,
    out: str | Path,
    *,
    columns: Sequence[str] = ("score", "difference"),
    settings: Sequence[str] = (),
    arms: Sequence[str] = (),
    labels: Sequence[str] = (),
    score: str | None = None,
    split: str = "val",
    summary: Summary | None = None,
) -> str:
    """Write one table with a short caption, and return it as Markdown.

    Args:
        folder: A sweep, a folder of runs or one run.
        out: A .tex, .md or .csv file.
        columns: Of `score`, `difference`, `parameters`, `flops`, `time` and `memory`.
        settings: The grid points or rungs that stand across, in this order. The default is all.
        arms: The rows, in this order. The default is all.
        labels: A name to print for each of `arms`.
        score: A score other than the deciding one.
        split: `val`, `test`, or the name of another set that the runs were scored on.
        summary: Which validations stand for a run, in place of the study's or the task's choice.
    """
    require_known("column", columns, _COLUMNS)
    path = Path(out).expanduser()
    if not (convert := FORMATS.get(path.suffix.lower()[1:])):
        raise InputError(f"{path}: a table's file ends in .{', .'.join(FORMATS)}")
    comparison = on_split(read_comparison(Path(folder).expanduser(), summary=summary), split)
    by_name = {group.name: group for group in comparison.groups}
    require_known("setting", settings, by_name)
    groups = [by_name[name] for name in settings or by_name]
    every = [arm for group in groups for arm in group.arms]
    names = chosen_labels(groups, arms, labels) or {arm.name: arm.name for arm in every}
    chosen = chosen_score(groups, score)
    scores = [chosen] if chosen else deciding_scores(every)
    if len(scores) != 1:
        cause = "have several deciding scores; choose one" if scores else "have not started"
        raise InputError(f"{folder}: the runs {cause}")

    rows: list[dict[str, Cell]] = [{"Arm": label} for label in names.values()]
    for group in groups:
        own = {arm.name: arm for arm in group.arms}
        for heading, cell in (_COLUMNS[column] for column in columns):
            title = " ".join(filter(None, (group.name if groups[1:] else "", heading)))
            for row, name in zip(rows, names, strict=True):
                found = cell(group, own[name], scores[0]) if name in own else BLANK
                row[title or scores[0].label] = found
    shown = [(group, arm) for group in groups for arm in group.arms if arm.name in names]
    table = Table("", comparison.title, _caption(shown, scores[0], columns), rows)
    for warning in comparison.all_warnings():
        warnings.warn(warning, stacklevel=2)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, convert(table))
    except OSError as error:
        raise InputError(f"{path}: cannot write the table: {error.strerror}") from error
    return FORMATS["md"](table)


def _caption(shown: list[tuple[Group, Arm]], score: Score, columns: Sequence[str]) -> str:
    counts = " or ".join(map(str, sorted({len(arm.done) for _, arm in shown})))
    scored_on, cells = shown[0][0].scored_on, [examples_cell(arm) for _, arm in shown]
    sizes = " or ".join(dict.fromkeys(cell.text for cell in cells if isinstance(cell, Value)))
    caption = (
        f"{scored_on[0].upper()}{scored_on[1:]} {score.label} ({BETTER[score.mode]} is better)"
    )
    caption += f" on {sizes} examples, " if sizes else ", "
    if score.summary != "last":
        caption += f"from each run's {SUMMARIES[score.summary]} validation"
        caption += "s, " if score.summary == "best5" else ", "
    if not {"score", "difference"} & {*columns}:
        caption = "The cost of each arm."
    elif counts == "1":
        caption += "from one seed."
    elif "score" in columns:
        caption += f"as mean ± standard deviation over {counts} seeds."
    else:
        caption += f"over {counts} seeds."
    if "difference" in columns:
        caption += " Δ is paired by seed with the baseline"
        if counts != "1":
            corrected = any(group.comparisons > 1 for group, _ in shown)
            caption += ", with its 95% interval" + (" (Bonferroni)" if corrected else "")
        caption += "."
    if partial := [group.label(arm) for group, arm in shown if len(arm.done) < len(arm.runs)]:
        caption += f" Some seeds of {', '.join(partial)} did not finish."
    if "score" in columns and any(arm.at_edge for _, arm in shown):
        caption += f" {EDGE_NOTE}"
    return caption + extrapolation_note(shown)
