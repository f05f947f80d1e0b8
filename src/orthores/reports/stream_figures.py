"""Stream statistics by block: against the step as in Figure 3, against depth, and as a heat map."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator

from orthores.reports import style
from orthores.reports.streams import ArmStream, Sites, last_step
from orthores.reports.style import Pen, Plot, Sheet

_VECTORS = {"x": "x", "f": "f", "f_par": r"f_\parallel", "f_perp": r"f_\perp"}
SYMBOLS = {
    **{f"{name}_norm": rf"$\Vert {vector}\Vert$" for name, vector in _VECTORS.items()},
    **{f"{name}_norm_sq": rf"$\Vert {vector}\Vert^2$" for name, vector in _VECTORS.items()},
    "cos": r"$\cos(x, f)$",
    "update_norm": r"$\Vert y - x\Vert$",
    "update_cos": r"$\cos(x, y - x)$",
    "parallel_share": r"$\Vert f_\parallel\Vert^2 / \Vert f\Vert^2$",
}
_TOKENS = {
    "cls": "class token",
    "patches": "other tokens",
    "first": "first token",
    "others": "other tokens",
}
_MAX_COLUMNS = 6
_MAX_ARMS_WITH_ARROWS = 3
_LOG_FROM_RATIO = 100


def figure3(name: str, sites: Sites) -> Plot:
    text = "Both statistics are computed for each token or pixel, and then averaged."
    return _for_report(name, sites, "Stream norm and cosine", text)


def branch_figure(name: str, sites: Sites) -> Plot:
    text = "These are the squared norms of the parts of f along x and across it."
    parts = replace(sites, statistics=("f_par_norm_sq", "f_perp_norm_sq"))
    return _for_report(name, parts, "Parts of the branch output", text)


def _for_report(name: str, sites: Sites, title: str, text: str) -> Plot:
    """As wide as its blocks need, and with MLP above attention as in the paper."""
    names = {k: sites.names[k] for k in (*style.KIND_NAMES, *sites.names) if k in sites.names}
    sheet = Sheet(max(5.5, 0.7 + 1.65 * len(_bands(sites.blocks)[0])))
    plot = against_step(name, replace(sites, names=names), sheet)
    return Plot(name, style.titled(title, sites.group), f"{plot.caption} {text}", plot.figure)


def against_step(name: str, sites: Sites, sheet: Sheet) -> Plot:
    """Figure 3: a column for each block, and a row for each statistic and kind of site."""
    bands = _bands(sites.blocks)
    rows = [
        (statistic, band, kind)
        for statistic in sites.statistics
        for band in bands
        for kind, by_block in sites.names.items()
        if by_block.keys() & band
    ]
    legend = [*sites.legend(sheet), *_transition_legend(sites)]
    columns, is_wrapped = len(bands[0]), len(bands) > 1
    height = float(np.clip(0.65 * sheet.width / columns, 0.85, 1.6)) + 0.3 * is_wrapped
    figure, grid = sheet.panels(len(rows), columns, height, legend, sites.group.name)
    pens, end = style.arm_pens(sites.group), last_step(sites.streams) or 1
    # The panels of a block that stand above each other share a title and the steps' labels.
    stacks: dict[tuple[int, bool, str], list[Axes]] = {}
    for (statistic, band, kind), row in zip(rows, grid, strict=True):
        for block, axes in itertools.zip_longest(band, row):
            if (site := sites.names[kind].get(block)) is None:
                axes.remove()
                continue
            _draw_panel(axes, sites.streams, pens, site, statistic)
            axes.set_xlim(0, end)
            axes.tick_params(labelbottom=False)
            if not kind:
                axes.set_title(style.wrapped(site, 20, lines=2), size="small")
            stack = block, bool(kind), statistic if is_wrapped else ""
            stacks.setdefault(stack, []).append(axes)
        next(axes for axes in row if axes in figure.axes).set_ylabel(_row_label(statistic, kind))
    for (block, is_block, _), panels in stacks.items():
        if is_block:
            panels[0].set_title(f"Block {block}")
        panels[-1].tick_params(labelbottom=True)
        panels[-1].set_xlabel("Step")
    figure.align_ylabels()
    text = f"{style.BAND_NOTE} A mark shows the transition point of the mean stream norm."
    return Plot(
        name, style.titled("Stream statistics", sites.group), sites.caption(sheet, text), figure
    )


def _bands(blocks: list[int]) -> list[list[int]]:
    """A deep model's blocks wrap into bands of equal width."""
    count = -(-len(blocks) // _MAX_COLUMNS)
    width = -(-len(blocks) // count)
    return [blocks[start : start + width] for start in range(0, len(blocks), width)]


def _transition_legend(sites: Sites) -> list[tuple[Line2D, str]]:
    """The mark's entry, if one of these sites has a mark."""
    streams, drawn = sites.streams, sites.drawn
    if all(stream.transition_step(site) is None for stream in streams for site in drawn):
        return []
    arrows = len(streams) <= _MAX_ARMS_WITH_ARROWS
    mark = Line2D([], [], color="0.25", linestyle="", marker=r"$\downarrow$" if arrows else "o")
    mark.set_markersize(9 if arrows else 4)
    return [(mark, "transition point")]


def _draw_panel(
    axes: Axes, streams: list[ArmStream], pens: dict[str, Pen], site: str, statistic: str
) -> None:
    marks = []
    for stream in streams:
        seeds, pen = stream.curves.get((site, statistic)), pens[stream.arm.name]
        if seeds is None or seeds.empty:
            continue
        style.draw_band(axes, seeds.index, seeds, pen)
        step = stream.transition_step(site)
        if step is not None:
            marks.append(
                (step, float(np.interp(step, seeds.index, seeds.mean(axis=1))), pen.colour)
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


def _draw_arrows(axes: Axes, marks: list[tuple[int, float, Any]]) -> None:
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


def against_depth(name: str, sites: Sites, sheet: Sheet, step: int | None = None) -> Plot:
    """At the last step, up to `step`, at which all of an arm's curves are finite."""
    steps = {
        stream.arm.name: min(seeds.loc[:step].index.max() for seeds in curves)
        for stream in sites.streams
        if (curves := [seeds for seeds in sites.curves(stream) if len(seeds.loc[:step])])
    }
    distinct = sorted(set(steps.values()))
    notes = {name: f" at step {at}" for name, at in steps.items() if len(distinct) > 1}
    shape = len(sites.statistics), len(sites.names)
    row_height = float(np.clip(0.6 * sheet.width / shape[1], 0.9, 1.5))
    figure, grid = sheet.panels(*shape, row_height, sites.legend(sheet, notes), sites.group.name)
    pens = style.arm_pens(sites.group)
    for statistic, row in zip(sites.statistics, grid, strict=True):
        for by_block, axes in zip(sites.names.values(), row, strict=True):
            for stream in sites.streams:
                end = steps.get(stream.arm.name, -1)
                at = {
                    block: seeds.iloc[-1]
                    for block, site in sorted(by_block.items())
                    if len(seeds := stream.curves.get((site, statistic), pd.DataFrame()).loc[:end])
                }
                if at:
                    table = pd.DataFrame(list(at.values())).dropna(axis=1)
                    style.draw_band(axes, list(at), table, pens[stream.arm.name])
            if _spans_decades(np.concatenate([[], *(line.get_ydata() for line in axes.lines)])):
                axes.set_yscale("log")
            else:
                style.compact_ticks(axes.yaxis, 4)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        row[0].set_ylabel(_symbol(statistic))
    for kind, top, bottom in zip(sites.names, grid[0], grid[-1], strict=True):
        top.set_title(style.kind_name(kind))
        bottom.set_xlabel(sites.unit)
    figure.align_ylabels()
    text = f"Values are at step {' or '.join(map(str, distinct)) or 'none'}. {style.BAND_NOTE}"
    title = style.titled("Statistics against depth", sites.group)
    return Plot(name, title, sites.caption(sheet, text), figure)


def heat_map(name: str, sites: Sites, sheet: Sheet) -> Plot:
    """A column for each arm, and a row for each statistic and kind of site."""
    kinds, streams = len(sites.names), sites.streams
    figure, grid = sheet.panels(
        len(sites.statistics) * kinds, len(streams), 1, (), sites.group.name
    )
    end = last_step(streams) or 1
    for statistic, part in zip(
        sites.statistics, np.split(grid, len(sites.statistics)), strict=True
    ):
        meshes = []
        for kind, row in zip(sites.names, part, strict=True):
            for stream, axes in zip(streams, row, strict=True):
                meshes += _draw_map(axes, stream, sites.names[kind], statistic)
                axes.set_xlim(0, end)
            row[0].set_ylabel(f"{style.kind_name(kind)}\n{sites.unit.lower()}".strip())
        if meshes:
            _share_scale(meshes)
            figure.colorbar(meshes[0], ax=part, label=_symbol(statistic), aspect=10 * kinds + 5)
    for axes in grid[:-1].flat:
        axes.tick_params(labelbottom=False)
    for stream, top, bottom in zip(streams, grid[0], grid[-1], strict=True):
        top.set_title(sheet.label(stream.arm, sites.seeds(stream)).replace(" (n = ", "\n(n = "))
        bottom.set_xlabel("Step")
    text = (
        "Colours are means over seeds, on one scale for all arms. A white dot shows the "
        "transition point of that mean."
    )
    return Plot(
        name, style.titled("Blocks by step", sites.group), sites.caption(sheet, text), figure
    )


def _draw_map(
    axes: Axes, stream: ArmStream, by_block: dict[int, str], statistic: str
) -> list[QuadMesh]:
    blocks = sorted(by_block)
    axes.grid(False)
    named = style.thinned(len(blocks), 6)
    axes.set_yticks(named, [str(blocks[place]) for place in named])
    style.compact_ticks(axes.xaxis, 3, integer=True)
    means = {
        place: seeds.mean(axis=1)
        for place, block in enumerate(blocks)
        if len(seeds := stream.curves.get((by_block[block], statistic), pd.DataFrame()))
    }
    if not means:
        return []
    table = pd.DataFrame(means).reindex(columns=range(len(blocks))).sort_index()
    steps = table.index.to_numpy()
    edges = [steps[0], *(steps[1:] + steps[:-1]) / 2, max(steps[-1], steps[0] + 1)]
    # As an image, since a PDF would otherwise hold a rectangle for every cell.
    mesh = axes.pcolormesh(edges, np.arange(len(blocks) + 1) - 0.5, table.T, rasterized=True)
    for place, block in enumerate(blocks):
        if statistic == "x_norm_sq" and (step := stream.transition_step(by_block[block])):
            axes.plot(step, place, "o", color="white", mec="black", mew=0.4, markersize=2.5)
    return [mesh]


def _share_scale(meshes: list[QuadMesh]) -> None:
    values = np.concatenate([np.ma.compressed(mesh.get_array()) for mesh in meshes])  # type: ignore[arg-type]
    low, high = values.min(), values.max()
    scale = (LogNorm if _spans_decades(values) else Normalize)(low, high)
    if low < 0 < high:
        scale = CenteredNorm(halfrange=max(-low, high))
    for mesh in meshes:
        mesh.set(norm=scale, cmap="RdBu_r" if low < 0 < high else "viridis")


def _spans_decades(values: np.ndarray) -> bool:
    return bool(len(values)) and 0 < _LOG_FROM_RATIO * values.min() <= values.max()


def _symbol(statistic: str) -> str:
    name, _, part = statistic.partition(".")
    if name in SYMBOLS and part in _TOKENS:
        return f"{SYMBOLS[name]}\n{_TOKENS[part]}"
    return SYMBOLS.get(statistic) or style.wrapped(statistic, 15, lines=2)


def _row_label(statistic: str, kind: str) -> str:
    return f"{style.kind_name(kind)}\n{_symbol(statistic)}".strip()
