"""Where a policy's learned parameters go during training."""

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from orthores.reports import style
from orthores.reports.comparison import Group
from orthores.reports.stored_run import site_places
from orthores.reports.streams import ArmStream, weights_note
from orthores.reports.style import Plot

_PREFIX = "policy_"
_LANDMARKS = {"linear": ((1, 1), "s", style.RED), "orthogonal": ((0, 1), "D", style.BLUE)}


def learned_figure(name: str, group: Group, streams: list[ArmStream]) -> Plot | None:
    rows = [(stream, parameter) for stream in streams for parameter in _parameters(stream)]
    places = site_places(site for stream, _ in rows for site, _ in stream.curves)
    if not places:
        return None
    kinds = sorted({kind for kind, _ in places.values()}, reverse=True)
    numbering = "Block" if all(kinds) else "Block, or place in forward order"
    blocks = 1 + max(block for _, block in places.values())
    shades = ScalarMappable(
        BoundaryNorm(np.arange(blocks + 1) - 0.5, 230), mpl.colormaps["viridis"]
    )
    figure = Figure(figsize=(1.2 + 3.6 * len(kinds), 2.7 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(kinds), squeeze=False)
    for (stream, parameter), row in zip(rows, grid, strict=True):
        for kind, axes in zip(kinds, row, strict=True):
            sites = {
                site: shades.to_rgba(np.array(block))
                for site, (its_kind, block) in places.items()
                if its_kind == kind and (site, parameter) in stream.curves
            }
            (_draw_path if _is_polar(stream, parameter) else _draw_scalar)(
                axes, stream, parameter, sites
            )
            label = style.arm_label(stream.arm, stream.seeds)
            axes.set_title(f"{label}\n{style.kind_name(kind)} sites" if kind else label)
        figure.colorbar(shades, ax=list(row), label=numbering, ticks=MaxNLocator(6, integer=True))
    caption = (
        "Each line is one site's mean over seeds. The unified rule is drawn as its weights on the "
        "parallel and the orthogonal part of the branch, with a dot at the end of training. "
        "A parameter with many entries has dotted lines at the smallest and the largest."
        f"{weights_note(streams)}"
    )
    return Plot(name, style.titled("Learned parameters", group), caption, figure)


def _parameters(stream: ArmStream) -> list[str]:
    """One name per row of panels. A spread is drawn with its mean, and theta with its rho.

    A short vector's entries take the place of their mean.
    """
    logged = dict.fromkeys(name for _, name in stream.curves if name.startswith(_PREFIX))
    names = [name for name in logged if name.rpartition(".")[0] not in logged]
    names = [n for n in names if not (n.endswith("theta") and _is_polar(stream, n[:-5] + "rho"))]
    entries = {n: [e for e in logged if e.removeprefix(f"{n}.").isdecimal()] for n in names}
    return [entry for name in names for entry in entries[name] or [name]]


def _is_polar(stream: ArmStream, parameter: str) -> bool:
    """Whether it is the rho of two single numbers, rho and theta."""
    names, theta = {name for _, name in stream.curves}, parameter[:-3] + "theta"
    has_spread = {f"{parameter}.min", f"{theta}.min"} & names
    return parameter.endswith("rho") and {parameter, theta} <= names and not has_spread


def _draw_scalar(axes: Axes, stream: ArmStream, parameter: str, sites: dict) -> None:
    for site, colour in sites.items():
        seeds = stream.curves[site, parameter]
        style.draw_band(axes, seeds.index, seeds, style.Pen(colour))
        for end in "min", "max":
            if (ends := stream.curves.get((site, f"{parameter}.{end}"))) is not None:
                axes.plot(ends.index, ends.mean(axis=1), ":", color=colour)
    name = parameter.removeprefix(_PREFIX)
    axes.set(xlabel="Step", ylabel=r"$\alpha$" if name == "alpha" else style.plain(name))
    style.compact_ticks(axes.xaxis, 5, integer=True)


def _draw_path(axes: Axes, stream: ArmStream, parameter: str, sites: dict) -> None:
    for site, colour in sites.items():
        rho, theta = stream.curves[site, parameter], stream.curves[site, parameter[:-3] + "theta"]
        x, y = ((rho * turn(theta)).mean(axis=1).dropna() for turn in (np.sin, np.cos))
        axes.plot(x, y, color=colour, marker="o", markersize=4, markevery=[-1] if len(x) else None)
    # Only where the paths come near: a far landmark would shrink them to dots.
    (left, right), (low, high) = axes.get_xlim(), axes.get_ylim()
    for label, ((x, y), marker, colour) in _LANDMARKS.items():
        if left - 0.2 < x < right + 0.2 and low - 0.2 < y < high + 0.2:
            axes.plot(x, y, marker, color=colour, markersize=6, label=f"{label} rule")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(fontsize=8, handletextpad=0.1, frameon=True)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.set(xlabel=r"$\rho\,\sin\theta$ (parallel)", ylabel=r"$\rho\,\cos\theta$ (orthogonal)")
