"""The score against a numeric axis of a study's grid, such as the depth."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import ScaledTranslation

from orthores.errors import InputError
from orthores.reports import style
from orthores.reports.comparison import Arm, Group, deciding_scores
from orthores.reports.differences import Difference, compare
from orthores.reports.score_tables import difference_note, not_counted
from orthores.reports.style import Pen, Plot, Sheet
from orthores.reports.table import score_note
from orthores.scores import Score

_SIDE_BY_SIDE_INCHES = 5
_LOG_FROM_RATIO = 20
_SPREAD_INCHES = 0.2

_Point = tuple[float, Group, Arm]


def numeric_axes(groups: Sequence[Group]) -> list[str]:
    """The options with numbers for values that the names of the groups or the arms state."""
    values = defaultdict(set)
    for group in groups:
        for arm in group.arms:
            named = {part.partition("=")[0] for part in group.label(arm).split("/") if "=" in part}
            for key, value in arm.settings.items():
                if named & {key, key.rpartition(".")[2]} and type(value) in (int, float):
                    values[key].add(value)
    return [key for key, found in values.items() if len(found) > 1]


def _lines(groups: Sequence[Group], sheet: Sheet, key: str) -> dict[str, list[_Point]]:
    """By the parts of an arm's label that do not follow from the axis."""
    points = [
        (arm.settings[key], group, arm)
        for group in groups
        for arm in sheet.chosen(group.arms)
        if type(arm.settings.get(key)) in (int, float)
    ]
    if len({x for x, _, _ in points}) < 2:
        raise InputError(f"{key} is no number that differs between these arms")
    places: dict[str, set[float]] = defaultdict(set)
    for x, group, arm in points:
        for part in *group.name.split("/"), sheet.name(arm):
            places[part].add(x)
    lines = defaultdict(list)
    for x, group, arm in sorted(points, key=lambda point: point[0]):
        parts = (*group.name.split("/"), sheet.name(arm))
        lines[", ".join(part for part in parts if part and len(places[part]) > 1)].append(
            (x, group, arm)
        )
    for name, line in lines.items():
        if len({x for x, _, _ in line}) < len(line):
            raise InputError(f"several arms of {name or 'the study'} have the same {key}")
    return lines


def grid_figure(
    name: str, groups: Sequence[Group], sheet: Sheet, key: str, score: Score | None = None
) -> Plot | None:
    lines = _lines(groups, sheet, key)
    every = [point for line in lines.values() for point in line]
    score = score or next(iter(deciding_scores(arm for *_, arm in every)), None)
    if score is None or not any(arm.values(score.summary_key) for *_, arm in every):
        return None
    gaps = {id(arm): compare(group, arm, score) for _, group, arm in every}
    count = 1 + any(isinstance(gap, Difference) for gap in gaps.values())
    named = Group("", [Arm(label, line[0][2].runs) for label, line in lines.items()], None, [])
    pens = style.arm_pens(named)
    legend = [(pens[label].handle(), style.plain(label)) for label in lines if label]
    is_wide = sheet.width >= _SIDE_BY_SIDE_INCHES
    figure, grid = sheet.panels(*((1, count, 2.3) if is_wide else (count, 1, 1.7)), legend)
    for label, line in lines.items():
        x, pen = [at for at, _, _ in line], pens[label]
        seeds = [list(arm.values(score.summary_key).values()) for *_, arm in line]
        grid.flat[0].plot(x, [np.mean(v) if v else np.nan for v in seeds], **pen.options())
        for at, values in zip(x, seeds, strict=True):
            grid.flat[0].plot([at] * len(values), values, ".", color=pen.colour, alpha=0.4, ms=3)
        found = {at: gaps[id(arm)] for at, _, arm in line}
        differences = {at: gap for at, gap in found.items() if isinstance(gap, Difference)}
        if differences:
            _draw_differences(grid.flat[1], differences, pen)
    grid.flat[0].set_ylabel(style.score_axis(score, groups[0].scored_on))
    ticks = sorted({x for x, _, _ in every})
    for axes in grid.flat:
        axes.set_xscale("log" if 0 < _LOG_FROM_RATIO * ticks[0] <= ticks[-1] else "linear")
        shown = [ticks[place] for place in style.thinned(len(ticks), 7)]
        axes.set_xticks(shown, [f"{tick:g}" for tick in shown])
        axes.minorticks_off()
        axes.set_xlabel(style.option_name(key))
    caption = "A line joins the means over seeds, and a dot is one seed. "
    caption += score_note([score], spread=False)
    if count > 1:
        grid.flat[1].axhline(0, color="0.3", linewidth=0.8)
        grid.flat[1].set_ylabel(f"Δ {style.plain(score.label, 18)} from the baseline")
        caption += difference_note(groups)
    lacking = [f"{g.label(arm)} ({not_counted(arm)})" for _, g, arm in every if not_counted(arm)]
    caption += f" Not counted: {', '.join(lacking)}." if lacking else ""
    return Plot(name, f"Score against {style.option_name(key).lower()}", caption, figure)


def _draw_differences(axes: Axes, gaps: dict[float, Difference], pen: Pen) -> None:
    """Each arm is moved a little to one side, so that no interval hides another."""
    lines = axes.plot(list(gaps), [gap.mean for gap in gaps.values()], **pen.options())
    for at, gap in gaps.items():
        lines += axes.plot([at] * 2, gap.interval or [gap.mean] * 2, color=pen.colour)
    shift = ScaledTranslation((pen.offset - 0.5) * _SPREAD_INCHES, 0, axes.figure.dpi_scale_trans)
    for line in lines:  # after plotting, or the axes' limits would not follow the lines
        line.set_transform(axes.transData + shift)
