"""Figure 3: statistics of each residual site against the step, a panel per block."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from orthores.reports import style
from orthores.reports.comparison import Arm, Group
from orthores.reports.stored_run import site_place, site_places
from orthores.reports.style import Look, Plot
from orthores.reports.transitions import transitions_by_site, typical_step

FIGURE3_STATISTICS = {
    "x_norm_sq": (r"$\Vert x\Vert^2$", "Squared stream norm"),
    "cos": (r"$\cos(x, f)$", "Cosine between stream and branch output"),
    "f_par_norm_sq": (r"$\Vert f_\parallel\Vert^2$", "Parallel part of the branch output"),
    "f_perp_norm_sq": (r"$\Vert f_\perp\Vert^2$", "Orthogonal part of the branch output"),
}
_NOT_DRAWN = ("x_norm", "f_norm", "f_par_norm", "f_perp_norm", "f_norm_sq")
_MAX_COLUMNS = 6
_MAX_ARMS_WITH_ARROWS = 3
# Inches. A fixed grid stays readable at any depth, and is far quicker than a solved layout.
_PANEL_WIDTH, _PANEL_HEIGHT, _COLUMN_GAP, _ROW_GAP = 1.2, 0.95, 0.48, 0.44
_LEFT, _RIGHT, _HEADING, _FOOT = 0.95, 0.2, 0.3, 0.22


@dataclass(frozen=True)
class ArmStream:
    """An arm's stream tables, read once for all figures."""

    arm: Arm
    seeds: int
    curves: dict[tuple[str, str], pd.DataFrame]  # by (site, statistic): steps by seeds
    transitions: dict[str, pd.DataFrame]
    averages_weights: bool


def read_streams(group: Group, also: Collection[str] = ()) -> list[ArmStream]:
    """`also` names statistics to keep that the report itself does not draw."""
    found, unwanted = [], [name for name in _NOT_DRAWN if name not in also]
    for arm in group.arms:
        if streams := [stream for run in arm.drawn if len(stream := run.stream())]:
            curves: dict[Any, list[pd.Series]] = {}
            for stream in streams:
                drawn = stream[~stream["statistic"].isin(unwanted)].set_index("step")
                values = drawn.groupby(["site", "statistic"], sort=False)["value"]
                for key, curve in values:
                    curves.setdefault(key, []).append(curve)
            joined = {key: style.over_seeds(seeds) for key, seeds in curves.items()}
            averages = any(run.averages_weights() for run in arm.drawn)
            transitions = transitions_by_site(streams)
            found.append(ArmStream(arm, len(streams), joined, transitions, averages))
    return found


def last_step(streams: list[ArmStream]) -> int:
    return max(max(c.index, default=0) for s in streams for c in s.curves.values())


def weights_note(streams: list[ArmStream], labels: Mapping[str, str] = {}) -> str:
    """The end of a caption, if some arms' scores and statistics are of different weights."""
    if not (names := [labels.get(s.arm.name, s.arm.name) for s in streams if s.averages_weights]):
        return ""
    return (
        f" In {', '.join(names)}, these values are of the weights being trained, not of their "
        "running average."
    )


def figure3(name: str, group: Group, streams: list[ArmStream]) -> Plot:
    caption = (
        "The squared norm of the stream x that enters each site, and its cosine with the branch "
        f"output f, per token or pixel and then averaged. {style.BAND_NOTE} A mark stands at the "
        f"mean transition step, where most seeds have one.{weights_note(streams)}"
    )
    figure = _draw(group, streams, ("x_norm_sq", "cos"))
    return Plot(name, style.titled("Stream norm and cosine", group), caption, figure)


def branch_figure(name: str, group: Group, streams: list[ArmStream]) -> Plot:
    caption = (
        "The squared norms of the raw branch output's parts along the stream and across it. "
        f"{style.BAND_NOTE} Marks are the stream norm's transition points.{weights_note(streams)}"
    )
    figure = _draw(group, streams, ("f_par_norm_sq", "f_perp_norm_sq"))
    return Plot(name, style.titled("Parts of the branch output", group), caption, figure)


def site_rows(sites: list[str]) -> list[list[tuple[int, str]]]:
    """Rows of (column, site): MLP above attention, wrapped into bands of equal width."""
    places = site_places(sites)
    blocks = sorted({block for _, block in places.values()})
    order = list(style.KIND_NAMES)
    kinds = sorted({k for k, _ in places.values()}, key=lambda k: [*order, k].index(k))
    bands = -(-len(blocks) // _MAX_COLUMNS)
    columns = -(-len(blocks) // bands)
    rows = [
        [(band.index(at), site) for site, (its, at) in places.items() if its == kind and at in band]
        for band in (blocks[start : start + columns] for start in range(0, len(blocks), columns))
        for kind in kinds
    ]
    return [row for row in rows if row]


def _draw(group: Group, streams: list[ArmStream], statistics: tuple[str, str]) -> Figure:
    rows = site_rows(list(dict.fromkeys(site for s in streams for site, _ in s.curves)))
    columns = 1 + max(column for row in rows for column, _ in row)
    panel_width = _PANEL_WIDTH if columns > 2 else 4.4 / columns
    width = _LEFT + columns * (panel_width + _COLUMN_GAP) - _COLUMN_GAP + _RIGHT
    looks = style.arm_looks(group)
    entries = [(looks[s.arm.name].handle(), style.arm_label(s.arm, s.seeds)) for s in streams]
    entries += transition_legend(streams, [site for row in rows for _, site in row])
    legend = style.Legend(group, entries, width)
    part = _HEADING + len(rows) * (_PANEL_HEIGHT + _ROW_GAP) + _FOOT
    height = legend.height + len(statistics) * part
    figure = Figure(figsize=(width, height))
    legend.draw(figure)
    end = last_step(streams) or 1

    for index, statistic in enumerate(statistics):
        symbol, words = FIGURE3_STATISTICS[statistic]
        top = height - legend.height - index * part
        heading = f"({'ab'[index]}) {words}"
        figure.text(0.1 / width, (top - 0.2) / height, heading, weight="bold", size=10)
        for row_index, row in enumerate(rows):
            bottom = top - _HEADING - (row_index + 1) * (_PANEL_HEIGHT + _ROW_GAP) + _ROW_GAP / 2
            for column, site in row:
                left = _LEFT + column * (panel_width + _COLUMN_GAP)
                box = left / width, bottom / height, panel_width / width, _PANEL_HEIGHT / height
                axes = figure.add_axes(box)
                draw_panel(axes, streams, looks, site, statistic)
                axes.set_xlim(0, end)
                kind, block = site_place(site) or ("", None)
                if block is None:
                    axes.set_title(style.wrapped(site, 20, lines=2), pad=2, y=1, size=7)
                else:
                    axes.set_title(f"Block {block}", pad=3, y=1)
                if site == row[0][1]:
                    axes.set_ylabel(f"{style.kind_name(kind)}\n{symbol}")
                    axes.yaxis.set_label_coords(-0.52 / panel_width, 0.5)
                if all(column not in dict(later) for later in rows[row_index + 1 :]):
                    axes.set_xlabel("Step", labelpad=1)
    return figure


def transition_legend(streams: list[ArmStream], sites: list[str]) -> list[tuple[Line2D, str]]:
    """The mark's entry, if one of these sites has a mark."""
    found = (s.transitions[site] for s in streams for site in sites if site in s.transitions)
    if all(typical_step(seeds) is None for seeds in found):
        return []
    arrows = len(streams) <= _MAX_ARMS_WITH_ARROWS
    mark = Line2D([], [], color="0.25", linestyle="", marker=r"$\downarrow$" if arrows else "o")
    mark.set_markersize(9 if arrows else 4)
    return [(mark, "transition point")]


def draw_panel(
    axes: Axes, streams: list[ArmStream], looks: dict[str, Look], site: str, statistic: str
) -> None:
    marks = []
    for stream in streams:
        seeds, look = stream.curves.get((site, statistic)), looks[stream.arm.name]
        if seeds is None or seeds.empty:
            continue
        style.draw_band(axes, seeds.index, seeds, look)
        step = typical_step(stream.transitions[site]) if site in stream.transitions else None
        if step is not None:
            marks.append(
                (step, float(np.interp(step, seeds.index, seeds.mean(axis=1))), look.colour)
            )
    low, high = axes.get_ylim()
    if statistic == "cos" and low < 0 < high:
        axes.axhline(0, color="0.6", linewidth=0.6, zorder=1)
    if len(streams) > _MAX_ARMS_WITH_ARROWS:
        for step, value, colour in marks:
            axes.plot(step, value, "o", color=colour, markersize=4, markeredgecolor="white")
    else:
        _draw_arrows(axes, marks)
    style.compact_ticks(axes.xaxis, 3, integer=True)
    style.compact_ticks(axes.yaxis, 4)
    axes.tick_params(length=2, pad=2)


def _draw_arrows(axes: Axes, marks: list[tuple[float, float, Any]]) -> None:
    """The highest from above and the rest from below, so that none hides another."""
    low, high = axes.get_ylim()
    room = 0.3 * (high - low)
    for rank, (step, value, colour) in enumerate(sorted(marks, key=lambda mark: -mark[1])):
        above = rank == 0
        axes.annotate(
            "",
            (step, value),
            xytext=(0, 15 if above else -15),
            textcoords="offset points",
            arrowprops={
                "arrowstyle": "simple,head_length=0.6,head_width=0.6,tail_width=0.15",
                "linewidth": 0,
                "color": colour,
                "mutation_scale": 7,
                "shrinkA": 0,
                "shrinkB": 1.5,
                # A halo, or the arrow would vanish in a noisy curve of its own colour.
                "path_effects": [withStroke(linewidth=1.4, foreground="white")],
            },
        )
        low, high = (low, max(high, value + room)) if above else (min(low, value - room), high)
    axes.set_ylim(low, high)
