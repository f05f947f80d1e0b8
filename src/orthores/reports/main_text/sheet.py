"""A figure of an exact width, with the author's names for the arms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from orthores.reports import style
from orthores.reports.comparison import Arm

WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in a two-column paper

_AXIS_INCHES = 0.35  # below the last row of panels


@dataclass(frozen=True)
class Sheet:
    width: float = WIDTHS["page"]
    height: float | None = None  # None fits the panels
    labels: Mapping[str, str] = field(default_factory=dict)  # the arms to draw; empty for all

    def chosen(self, arms: Sequence[Arm]) -> list[Arm]:
        by_name = {arm.name: arm for arm in arms}
        return [by_name[name] for name in self.labels or by_name if name in by_name]

    def label(self, arm: Arm) -> str:
        """The caption gives n, but an arm that lacks some of its runs says so in the figure."""
        name, drawn = self.labels.get(arm.name, arm.name), len(arm.drawn)
        is_whole = drawn == len(arm.runs) and not arm.caveat and not arm.has_unequal_lengths
        return style.plain(name) if is_whole else style.arm_label(arm, drawn, name)

    def panels(
        self,
        rows: int,
        columns: int,
        row_height: float,
        legend: Sequence[tuple[Artist, str]] = (),
        title: str = "",
    ) -> tuple[Figure, np.ndarray]:
        figure = Figure(figsize=(self.width, 1), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02)  # type: ignore[union-attr, call-arg]
        if legend:
            head = _add_legend(figure, legend, title)
        else:
            head = 0.2 if title else 0
            figure.suptitle(style.plain(title), weight="bold", visible=bool(title))
        figure.set_figheight(self.height or head + rows * row_height + _AXIS_INCHES)
        return figure, figure.subplots(rows, columns, squeeze=False)


def _add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]], title: str) -> float:
    """In as few rows as the width allows. Returns its height in inches."""
    for rows in range(1, len(entries) + 1):
        legend = figure.legend(
            *zip(*entries, strict=True),
            loc="outside upper center",
            ncols=-(-len(entries) // rows),
            title=style.plain(title) or None,
            title_fontproperties={"weight": "bold"},
            columnspacing=1,
            handletextpad=0.4,
            borderaxespad=0.1,
        )
        box = legend.get_window_extent()
        if box.width <= figure.bbox.width or rows == len(entries):
            break
        legend.remove()
    return box.height / figure.dpi


def seeds_note(arms: Sequence[Arm]) -> str:
    counts = sorted({len(arm.drawn) for arm in arms})
    if counts == [1]:
        return "Each arm has one seed."
    return f"Each arm has {' or '.join(map(str, counts))} seeds."
