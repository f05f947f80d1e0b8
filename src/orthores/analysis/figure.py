"""Inspections against depth: a panel for each statistic, and a line for each arm."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orthores.analysis.removing import REMOVALS, Values
from orthores.reports import style
from orthores.reports.statistic_figures import LABELS
from orthores.reports.style import Pen, Sheet
from orthores.reports.table import BETTER, signed
from orthores.residual.statistics import BASIC
from orthores.scores import Score

_COLUMNS = 3
_FEWEST_EXAMPLES = 20  # that an axis spans on each side of zero
_LOG_FROM_RATIO = 100
_TITLES = {
    "without_branch": "Without the branch",
    "without_parallel": "Without its parallel part",
    "without_perpendicular": "Without its perpendicular part",
    "lens": "When the head reads the site's output",
    "grad_norm": "Size of the gradient at the stream",
    "effective_rank": "Effective rank of the stream",
    "largest_activation": "Largest activation of the stream",
    "x_norm_sq": f"Squared norm {LABELS['x_norm_sq']}",
    "cos": f"Angle of the branch {LABELS['cos']}",
    **{name: LABELS[name].replace("\n", " ") for name in ("parallel_share", "update_norm")},
    "update_cos": LABELS["update_cos"].replace("\n", " "),
    "forward_gain": "Forward gain of the mixing so far",
    "backward_gain": "Backward gain of the mixing so far",
}


def depth_figure(
    arms: Mapping[str, tuple[Pen, Sequence[Values]]], score: Score, examples: int, title: str
) -> Figure:
    """`arms` has each arm's pen and the values of its seeds, under its label."""
    # For each arm, a row for each statistic and site, and a column for each seed.
    tables = [
        pd.DataFrame([pd.DataFrame(values).stack() for values in seeds]).T.dropna(how="all")
        for _, seeds in arms.values()
    ]
    sites = list(dict.fromkeys(site for _, seeds in arms.values() for site in seeds[0]))
    found = dict.fromkeys(name for table in tables for name, _ in table.index)
    own = [name for name in found if name not in (*_TITLES, *BASIC, "score") and "." not in name]
    names = [name for name in (*_TITLES, *own) if name in found]
    rows = -(-len(names) // _COLUMNS)
    legend = [(pen.handle(), label) for label, (pen, _) in arms.items()]
    figure, grid = Sheet(10).panels(rows, _COLUMNS, 1.8 + 1.2 / rows, legend)
    figure.supxlabel(
        "\n".join(style.plain(line, 200) for line in textwrap.wrap(title, 150)), size=8
    )
    for place, axes in enumerate(grid.flat):
        if place >= len(names):
            axes.remove()
            continue
        name = shown = names[place]
        axes.set_title(_TITLES.get(name) or style.plain(name.replace("_", " ").capitalize(), 40))
        if name == "x_norm_sq" and "x_norm_sq.others" in found:  # the first may swamp them
            shown = "x_norm_sq.others"
            axes.set_title(f"{_TITLES[name]}, after the first token")
        for (pen, _), table in zip(arms.values(), tables, strict=True):
            if shown in table.index:
                seeds = table.loc[shown] - (table.loc["score"] if name in REMOVALS else 0)
                seeds = seeds.reindex([site for site in sites if site in seeds.index])
                style.draw_band(axes, np.array([*map(sites.index, seeds.index)]), seeds, pen)
        low, high = axes.dataLim.intervaly
        if name in REMOVALS:
            if "%" in score.label:  # it counts examples, and a few must look like few
                span = 100 * min(1, _FEWEST_EXAMPLES / examples)
                axes.update_datalim([(0, -span), (0, span)])
            else:  # one site can matter a thousand times more than the next
                axes.set_yscale("symlog", linthresh=10.0 ** (3 - score.decimals))
            axes.yaxis.set_major_formatter(lambda value, _: signed(value, "g"))
            axes.axhline(0, color="0.5", linewidth=0.6)
            if place:
                axes.sharey(grid[0, 0])
        elif 0 < _LOG_FROM_RATIO * low < high and name != "parallel_share":
            axes.set_yscale("log")
        else:
            style.compact_ticks(axes.yaxis, 4)
        if name in ("without_branch", "lens"):
            change = "Change in " if name in REMOVALS else ""
            axes.set_ylabel(
                f"{change}{style.plain(score.label, 18)}\n{BETTER[score.mode]} is better"
            )
        style.site_axis(axes, sites)
        axes.set_xlim(-0.5, len(sites) - 0.5)
        axes.tick_params(labelbottom=place + _COLUMNS >= len(names))
        # Names above a removed panel hang into its place.
        axes.xaxis.set_in_layout(place // _COLUMNS == rows - 1)
    grid[0, 0].autoscale(axis="y")
    return figure
