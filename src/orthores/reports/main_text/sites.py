"""Stream statistics of chosen sites: against the step, against depth, and as a heat map."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.ticker import MaxNLocator

from orthores.reports import style
from orthores.reports.comparison import Group
from orthores.reports.main_text.sheet import Sheet
from orthores.reports.stored_run import site_places
from orthores.reports.stream_figures import (
    FIGURE3_STATISTICS,
    ArmStream,
    draw_panel,
    last_step,
    transition_legend,
    weights_note,
)
from orthores.reports.style import Plot
from orthores.reports.transitions import typical_step

STATISTICS = ("x_norm_sq", "cos")

_LOG_FROM_RATIO = 100


@dataclass(frozen=True)
class Sites:
    """What to draw of a group's streams."""

    group: Group
    streams: list[ArmStream]
    names: dict[str, dict[int, str]]  # by kind, then by block
    statistics: Sequence[str] = STATISTICS

    @property
    def blocks(self) -> list[int]:
        return sorted({block for by_block in self.names.values() for block in by_block})

    @property
    def drawn(self) -> list[str]:
        return [site for by_block in self.names.values() for site in by_block.values()]

    @property
    def unit(self) -> str:
        """Sites that are not named after a block are numbered in forward order."""
        return "Block" if all(self.names) else "Block or site" if any(self.names) else "Site"

    def curves(self, stream: ArmStream) -> list[pd.DataFrame]:
        """Those that are drawn of one arm."""
        found = (stream.curves.get(key) for key in itertools.product(self.drawn, self.statistics))
        return [seeds for seeds in found if seeds is not None and len(seeds)]

    def seeds(self, stream: ArmStream) -> int:
        return min((seeds.shape[1] for seeds in self.curves(stream)), default=0)

    def legend(self, sheet: Sheet, notes: Mapping[str, str] = {}) -> list[tuple[Artist, str]]:
        looks = style.arm_looks(self.group)
        return [
            (looks[s.arm.name].handle(), sheet.label(s.arm, n) + notes.get(s.arm.name, ""))
            for s in self.streams
            if (n := self.seeds(s))
        ]

    def caption(self, sheet: Sheet, text: str) -> str:
        seeds = {s.arm.name: n for s in self.streams if (n := self.seeds(s))}
        return (
            "x is the stream that enters a site, and f the branch output. "
            f"{sheet.seeds_note(self.group.arms, seeds)} {text}"
            f"{weights_note(self.streams, sheet.labels)}"
        )


def site_names(streams: list[ArmStream]) -> dict[str, dict[int, str]]:
    names: dict[str, dict[int, str]] = {}
    for site, (kind, block) in site_places(s for one in streams for s, _ in one.curves).items():
        names.setdefault(kind, {})[block] = site
    return names


def against_step(name: str, sites: Sites, sheet: Sheet) -> Plot:
    """Figure 3: a column for each block, and a row for each statistic and kind of site."""
    rows, blocks = list(itertools.product(sites.statistics, sites.names)), sites.blocks
    legend = [*sites.legend(sheet), *transition_legend(sites.streams, sites.drawn)]
    row_height = float(np.clip(0.65 * sheet.width / len(blocks), 0.85, 1.6))
    figure, grid = sheet.panels(len(rows), len(blocks), row_height, legend, sites.group.name)
    looks = style.arm_looks(sites.group)
    end = last_step(sites.streams) or 1
    for (statistic, kind), row in zip(rows, grid, strict=True):
        for block, axes in zip(blocks, row, strict=True):
            draw_panel(axes, sites.streams, looks, sites.names[kind].get(block, ""), statistic)
            axes.set_xlim(0, end)
            axes.tick_params(labelbottom=(statistic, kind) == rows[-1])
        row[0].set_ylabel(_row_label(statistic, kind))
    for block, top, bottom in zip(blocks, grid[0], grid[-1], strict=True):
        top.set_title(f"{sites.unit} {block}")
        bottom.set_xlabel("Step")
    figure.align_ylabels()
    text = (
        f"{style.BAND_NOTE} A mark stands at the stream norm's mean transition step, where most "
        "seeds have one."
    )
    return Plot(
        name, style.titled("Stream statistics", sites.group), sites.caption(sheet, text), figure
    )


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
    looks = style.arm_looks(sites.group)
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
                    style.draw_band(axes, list(at), table, looks[stream.arm.name])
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
        "Colours are means over seeds, on one scale for all arms. A white dot is the mean "
        "transition step, where most seeds have one."
    )
    return Plot(
        name, style.titled("Blocks by step", sites.group), sites.caption(sheet, text), figure
    )


def _draw_map(
    axes: Axes, stream: ArmStream, by_block: dict[int, str], statistic: str
) -> list[QuadMesh]:
    blocks = sorted(by_block)
    axes.grid(False)
    named = range(0, len(blocks), -(-len(blocks) // 6))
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
        seeds = stream.transitions.get(by_block[block])
        if statistic == "x_norm_sq" and seeds is not None and (step := typical_step(seeds)):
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
    if statistic in FIGURE3_STATISTICS:
        return FIGURE3_STATISTICS[statistic][0]
    return style.wrapped(statistic, 15, lines=2)


def _row_label(statistic: str, kind: str) -> str:
    return f"{style.kind_name(kind)}\n{_symbol(statistic)}".strip()
