"""Scores by step and by wall clock, and each arm's difference from the baseline."""

import math
import textwrap
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from orthores.errors import InputError
from orthores.reports import style
from orthores.reports.comparison import Arm, Group, deciding_scores
from orthores.reports.differences import Difference, compare
from orthores.reports.score_tables import difference_note
from orthores.reports.style import Plot, Sheet
from orthores.reports.table import BETTER, score_note
from orthores.reports.timing import time_obstacle
from orthores.scores import Score

_CLOCK = "progress/seconds"
_CLOCK_NOTE = "An arm is not drawn against time if its runs shared a device or a core."
_MAX_POINTS = 100
_MAX_OTHER_SCORES = 4
_LINE_INCHES = 0.15
_NAME_CHARACTERS_AN_INCH = 8  # of the figure's width, so that names take half of it at most
_TIME_UNITS = ((3600, "hours"), (60, "minutes"), (1, "seconds"))

_Row = tuple[Group, Arm, Difference | str]


def curve_figure(name: str, group: Group) -> Plot | None:
    labels = _labels(group)
    read = [
        (arm, curves) for arm in group.arms if "train/loss" in (curves := _read_curves(arm, labels))
    ]
    if not read:
        return None
    pens = style.arm_pens(group)
    entries = [
        (pens[arm.name].handle(), style.arm_label(arm, curves["train/loss"].shape[1]))
        for arm, curves in read
    ]
    rows = {tag: label for tag, label in labels.items() if any(tag in c for _, c in read)}
    sharing = {"sharex": "col", "sharey": "row"}
    figure, grid = Sheet(8).panels(len(rows), 2, 2, entries, group.name, **sharing)

    window = math.ceil(max(len(curves["train/loss"]) for _, curves in read) / _MAX_POINTS) or 1
    unit, clock_label = 60.0, "Wall clock (minutes)"
    for arm, curves in read:
        if arm is group.baseline and arm.done and len(curves.get(_CLOCK, ())):
            unit = curves[_CLOCK].iloc[-1].mean() / 100
            clock_label = f"Wall clock (% of {style.plain(arm.name[:30])})"
    for (tag, label), (by_step, by_clock) in zip(rows.items(), grid, strict=True):
        for arm, curves in read:
            if tag not in curves:
                continue
            seeds = _thinned(curves[tag], window) if tag == "train/loss" else curves[tag]
            style.draw_band(by_step, seeds.index, seeds, pens[arm.name])
            clock = curves.get(_CLOCK, ())
            if len(clock):
                seconds, timed = _on_the_clock(seeds, clock)
                style.draw_band(by_clock, seconds / unit, timed, pens[arm.name])
        by_step.set_ylabel(label)
    style.step_axis(grid[-1, 0])
    grid[-1, 1].set(xlabel=clock_label, xlim=(0, None))
    caption = (
        f"{style.BAND_NOTE} The loss is averaged over at most {_MAX_POINTS} windows of steps. "
        f"{_CLOCK_NOTE}"
    )
    return Plot(name, style.titled("Training curves", group), caption, figure)


def _labels(group: Group) -> dict[str, str]:
    """By tag: the loss, each arm's deciding score, and the first few other scores."""
    others = list(dict.fromkeys(score for arm in group.arms for score in arm.scores[1:]))
    labels = {"train/loss": "Training loss"}
    for score in *deciding_scores(group.arms), *others[:_MAX_OTHER_SCORES]:
        labels.setdefault(f"val/{score.name}", style.score_axis(score))
    return labels


def _read_curves(arm: Arm, tags: Iterable[str]) -> dict[str, pd.DataFrame]:
    curves: dict[str, list[pd.Series]] = {}
    is_timed = not time_obstacle(arm.drawn)
    for run in arm.drawn:
        metrics = run.metrics().set_index("step")
        for tag in *tags, *([_CLOCK] if is_timed else []):
            curve = metrics.loc[metrics["tag"] == tag, "value"]
            if len(curve):
                curves.setdefault(tag, []).append(curve)
    return {tag: style.over_seeds(seeds) for tag, seeds in curves.items()}


def _on_the_clock(seeds: pd.DataFrame, clock: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
    """The mean seconds at each step of `seeds` that the clock reached, and those steps."""
    timed = seeds[seeds.index <= clock.index[-1]]
    return np.interp(timed.index, [0, *clock.index], [0, *clock.mean(axis=1)]), timed


def _thinned(seeds: pd.DataFrame, window: int) -> pd.DataFrame:
    windows = np.arange(len(seeds)) // window
    return seeds.rename_axis("step").reset_index().groupby(windows).mean().set_index("step")


def against_time(name: str, group: Group, sheet: Sheet, score: Score | None = None) -> Plot | None:
    arms = sheet.chosen(group.arms)
    if not (score := score or next(iter(deciding_scores(arms)), None)):
        return None
    tag, timed = f"val/{score.name}", []
    for arm in arms:
        curves = _read_curves(arm, [tag]) if score in arm.scores else {}
        if len(curves.get(tag, ())) and len(curves.get(_CLOCK, ())):
            timed.append((arm, *_on_the_clock(curves[tag], curves[_CLOCK])))
    if reason := time_obstacle([run for arm in arms for run in arm.drawn]):
        raise InputError(f"the runs {reason}, so their times do not compare")
    if not timed:
        return None
    longest = max(max(seconds, default=0) for _, seconds, _ in timed)
    unit, word = next((u for u in _TIME_UNITS if longest >= 3 * u[0]), _TIME_UNITS[-1])
    figure, axes, note = _bands(group, sheet, [(arm, x / unit, seeds) for arm, x, seeds in timed])
    axes.set(xlabel=f"Wall clock ({word})", xlim=(0, None))
    axes.set_ylabel(style.score_axis(score))
    caption = f"{note} {_CLOCK_NOTE}"
    return Plot(name, style.titled("Score against time", group), caption, figure)


def against_data(
    name: str, group: Group, sheet: Sheet, score: Score | None, *, by_step: bool
) -> Plot | None:
    """The training loss, or a validation score, against steps or what they have read."""
    tag, drawn = f"val/{score.name}" if score else "train/loss", []
    for arm in sheet.chosen(group.arms):
        seeds = _read_curves(arm, [tag]).get(tag, pd.DataFrame())
        if len(seeds):
            a_step = 1 if by_step else arm.example.result.get("units_per_step")
            if not a_step:
                raise InputError(f"the runs of {arm.name} did not record their tokens; use steps")
            seeds = _thinned(seeds, math.ceil(len(seeds) / _MAX_POINTS))
            drawn.append((arm, seeds.index * a_step, seeds))
    if not drawn:
        return None
    figure, axes, note = _bands(group, sheet, drawn)
    style.step_axis(axes)
    if not by_step:
        axes.set_xlabel(style.plain(drawn[0][0].example.unit.capitalize()))
    axes.set_ylabel(style.score_axis(score) if score else "Training loss")
    caption = f"{note} A curve is averaged over at most {_MAX_POINTS} windows of steps."
    return Plot(name, style.titled("Training curves", group), caption, figure)


def _bands(
    group: Group, sheet: Sheet, curves: Sequence[tuple[Arm, np.ndarray, pd.DataFrame]]
) -> tuple[Figure, Axes, str]:
    """One panel with each arm's seeds against its own x, and the start of the caption."""
    pens = style.arm_pens(group)
    legend = [(pens[arm.name].handle(), sheet.label(arm, n.shape[1])) for arm, _, n in curves]
    figure, ((axes,),) = sheet.panels(1, 1, min(0.55 * sheet.width, 2.4), legend, group.name)
    for arm, x, seeds in curves:
        style.draw_band(axes, x, seeds, pens[arm.name])
    counts = {arm.name: seeds.shape[1] for arm, _, seeds in curves}
    return figure, axes, f"{sheet.seeds_note(group.arms, counts)} {style.BAND_NOTE}"


def differences(
    name: str, groups: Sequence[Group], sheet: Sheet, score: Score | None = None
) -> Plot | None:
    """A row for each arm, and a panel for each deciding score, unless `score` names one."""
    rows: dict[Score, list[_Row]] = {}
    for group in groups:
        for arm in sheet.chosen(group.arms):
            its = score or arm.score or next(iter(deciding_scores(group.arms)), None)
            # An arm without a difference keeps its row, or a rule that diverged would vanish.
            if its and group.baseline and arm is not group.baseline:
                found = compare(group, arm, its)
                rows.setdefault(its, []).append((group, arm, found))
    if all(isinstance(found, str) for its_rows in rows.values() for *_, found in its_rows):
        return None
    names = {its: [_row_name(row, sheet) for row in its_rows] for its, its_rows in rows.items()}
    lines = max(len(own) * max(1.5 + name.count("\n") for name in own) for own in names.values())
    figure, grid = sheet.panels(len(rows), 1, _LINE_INCHES * lines + 0.4)
    for (its, its_rows), (axes,) in zip(rows.items(), grid, strict=True):
        _draw_differences(axes, its_rows, its, sheet)
        axes.set_yticks(range(len(its_rows)), names[its])
    caption = (
        "A large mark is an arm's mean Δ, a bar is its interval, and a tick is one seed. "
        f"{score_note(list(rows), spread=False)}{difference_note(groups)}"
    )
    if groups[0].scored_on != "Validation":
        caption = caption.replace(score_note(list(rows), spread=False), "")
        caption += f" The scores are those on {groups[0].scored_on}."
    return Plot(name, "Differences from the baseline", caption, figure)


def _row_name(row: _Row, sheet: Sheet) -> str:
    group, arm, found = row
    name = f"{group.name}: {sheet.name(arm)}" if group.name else sheet.name(arm)
    if isinstance(found, Difference) and found.pairs < len(arm.runs):
        name += f" ({found.pairs} of {len(arm.runs)} seeds)"
    lines = textwrap.wrap(name, int(_NAME_CHARACTERS_AN_INCH * sheet.width))
    return "\n".join(style.plain(line, len(line)) for line in lines)


def _draw_differences(axes: Axes, rows: list[_Row], score: Score, sheet: Sheet) -> None:
    axes.axvline(0, color="0.3", linewidth=0.8)
    baselines = {sheet.name(group.baseline) for group, *_ in rows if group.baseline}
    for place, (group, arm, found) in enumerate(rows):
        if isinstance(found, str):
            why = style.plain(found, int(1.5 * _NAME_CHARACTERS_AN_INCH * sheet.width))
            where = axes.get_yaxis_transform()
            axes.text(0.02, place, why, transform=where, va="center", size="small", color="0.3")
            continue
        pen = style.arm_pens(group)[arm.name]
        axes.plot(found.gaps, [place] * found.pairs, "|", color="0.45", markersize=7, mew=0.6)
        if found.interval:
            axes.plot(found.interval, [place] * 2, color=pen.colour, linewidth=1.5)
        axes.plot(found.mean, place, pen.marker, color=pen.colour, markersize=5)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    style.compact_ticks(axes.xaxis, 4)
    baseline = style.plain(baselines.pop(), 30) if len(baselines) == 1 else "the baseline"
    axes.set_xlabel(
        f"Δ {style.plain(score.label, 20)} from {baseline}\n{BETTER[score.mode]} is better"
    )
