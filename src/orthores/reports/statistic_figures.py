"""The stream statistics beyond Figure 3's, a user's among them: by step, and by site at the end.

Two panels for each keep these figures quick to draw and to read at any depth.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from orthores.reports import style
from orthores.reports.comparison import Group
from orthores.reports.stream_figures import SYMBOLS
from orthores.reports.streams import ArmStream, weights_note
from orthores.reports.style import Plot, Sheet

_FURTHER = {
    "update_norm": "Size of the update",
    "update_cos": "Angle of the update",
    "parallel_share": "Parallel share",
}
LABELS = SYMBOLS | {name: f"{words}\n{SYMBOLS[name]}" for name, words in _FURTHER.items()}
# By the suffix of a statistic's name: a line style, and its entry in the legend.
_Parts = dict[str, tuple[LineStyleType, str]]
_ALL_TOKENS: _Parts = {"": ("", "")}  # in each arm's own style
_TOKENS_APART = {"class": (".cls", ".patches"), "first": (".first", ".others")}


def statistic_figures(suffix: str, group: Group, streams: list[ArmStream]) -> Iterator[Plot]:
    logged = dict.fromkeys(name for stream in streams for _, name in stream.curves)
    note = (
        "x is the stream that enters a site, f the branch output and y the site's output. Left: "
        f"the mean over sites. Right: each site at the last step. {style.BAND_NOTE}"
        f"{weights_note(streams)}"
    )
    further = [
        name
        for name in logged
        if name in _FURTHER
        or (name not in SYMBOLS and "." not in name and not name.startswith("policy_"))
    ]
    if further:
        title = style.titled("The applied update and other statistics", group)
        yield Plot(f"statistics{suffix}", title, note, _draw(group, streams, further, _ALL_TOKENS))
    for token, (own, others) in _TOKENS_APART.items():
        if apart := [name for name in logged if name + own in logged]:
            parts: _Parts = {own: ("-", f"{token} token"), others: ("--", "other tokens")}
            title = style.titled(f"The {token} token and the other tokens", group)
            yield Plot(f"{token}_token{suffix}", title, note, _draw(group, streams, apart, parts))


def _draw(group: Group, streams: list[ArmStream], names: list[str], parts: _Parts) -> Figure:
    pens = style.arm_pens(group)
    if len(parts) > 1:  # the dashes are needed for the parts, and the marks still tell the arms
        pens = {name: replace(pen, dashes="-") for name, pen in pens.items()}
    entries = [(pens[s.arm.name].handle(), style.arm_label(s.arm, s.seeds)) for s in streams]
    entries += [(Line2D([], [], color="0.3", ls=ls), text) for ls, text in parts.values() if text]
    height = 1.6 + 1 / len(names)  # an inch is for the sites' names
    figure, grid = Sheet(9).panels(len(names), 2, height, entries, group.name, sharex="col")

    sites = list(dict.fromkeys(site for stream in streams for site, _ in stream.curves))
    for name, (by_step, by_site) in zip(names, grid, strict=True):
        for stream in streams:
            for part, (line, _) in parts.items():
                curves = {
                    place: seeds
                    for place, site in enumerate(sites)
                    if len(seeds := stream.curves.get((site, name + part), pd.DataFrame()))
                }
                if curves:
                    pen = pens[stream.arm.name]
                    _draw_curves(by_step, by_site, curves, replace(pen, dashes=line or pen.dashes))
        by_step.set_ylabel(LABELS.get(name) or style.wrapped(name, 21, lines=2))
        for axes in by_step, by_site:
            style.compact_ticks(axes.yaxis, 4)
    grid[0, 0].set_title("Mean over sites")
    grid[0, 1].set_title("Each site at the last step")
    style.step_axis(grid[-1, 0])
    style.site_axis(grid[-1, 1], sites)
    return figure


def _draw_curves(
    by_step: Axes, by_site: Axes, curves: dict[int, pd.DataFrame], pen: style.Pen
) -> None:
    """`curves` has the steps by seeds of each site, under its place in the forward pass."""
    # At the steps that all sites have, and for the seeds that all have.
    first, *others = curves.values()
    mean = (sum(others, first) / len(curves)).dropna(axis=1, how="all").dropna()
    if not mean.empty:
        style.draw_band(by_step, mean.index, mean, pen)
    last = pd.DataFrame([seeds.iloc[-1] for seeds in curves.values()]).dropna(axis=1)
    style.draw_band(by_site, np.array(list(curves)), last, pen)
