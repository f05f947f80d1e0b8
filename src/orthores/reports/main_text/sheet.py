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

    def name(self, arm: Arm) -> str:
        return self.labels.get(arm.name, arm.name)

    def label(self, arm: Arm, seeds: int) -> str:
        """The caption gives n, but an arm that lacks some of its runs says so in the figure."""
        is_whole = seeds == len(arm.runs) and not arm.caveat and not arm.has_unequal_lengths
        return (
            style.plain(self.name(arm)) if is_whole else style.arm_label(arm, seeds, self.name(arm))
        )

    def seeds_note(self, arms: Sequence[Arm], seeds: Mapping[str, int]) -> str:
        """For a caption. `seeds` counts the curves behind each arm that is drawn."""
        counts = " or ".join(map(str, sorted(set(seeds.values())))) or "0"
        note = "Each arm has one seed." if counts == "1" else f"Each arm has {counts} seeds."
        absent = [self.name(arm) for arm in self.chosen(arms) if arm.name not in seeds]
        return f"{note} There is nothing to draw for {', '.join(absent)}." if absent else note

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
