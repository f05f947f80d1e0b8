"""What all figures share: the sheet, each arm's line, names as text, and bands over seeds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib as mpl
import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator
from matplotlib.typing import ColorType, LineStyleType

from orthores.reports.comparison import Arm, Group
from orthores.reports.table import BETTER
from orthores.scores import Score

WIDTHS = {"column": 3.25, "page": 6.75}  # inches, as in a two-column paper
# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
RED, BLUE = "#d55e00", "#0072b2"
KIND_NAMES = {"mlp": "MLP", "attn": "Attention", "conv": "Convolution"}
OPTION_NAMES = {
    "optimizer.lr": "Learning rate",
    "policy_lr_scale": "Factor on the rule's learning rate",
}
BAND_NOTE = "Lines are means over seeds, and bands one standard deviation."

RC = {
    "font.size": 9,
    "axes.titlesize": "medium",
    "figure.titlesize": "medium",
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.92",
    "lines.linewidth": 1.1,
    "legend.frameon": False,
    "legend.handlelength": 2.8,  # room for a whole pattern of dashes
    "pdf.fonttype": 42,  # publishers refuse Type 3
}

_OTHER_COLOURS = ("#009e73", "#000000", "#cc79a7", "#56b4e9", "#e69f00", "#999999")
_DASHES: tuple[LineStyleType, ...] = (
    "-",
    (0, (4, 2)),
    (0, (1, 1.5)),
    (0, (5, 1.5, 1, 1.5)),
    (0, (8, 2)),
)
_MARKERS = "osD^vP<X>"  # with the dashes, 45 arms differ in print
_MARKS_ON_A_LINE = 3
_MARK_ALL_UP_TO = 12  # points
_AXIS_INCHES = 0.35  # below the last row of panels
_LONGEST_NAME = 70


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    title: str
    caption: str
    figure: Figure

    def __post_init__(self) -> None:
        for axes in self.figure.axes:
            if not axes.has_data():  # a cell of a grid, such as a kind of site that an arm lacks
                axes.remove()


@dataclass(frozen=True)
class Pen:
    """How a line is drawn. Arms differ in dashes and marks, so they can be told apart in grey."""

    colour: ColorType
    dashes: LineStyleType = "-"
    marker: str = ""
    offset: float = 0  # of its marks, as a share of their spacing, so that equal lines all show

    def options(self) -> dict[str, Any]:
        marks = {"marker": self.marker, "markersize": 3.5, "fillstyle": "none", "mew": 0.7}
        return {"color": self.colour, "linestyle": self.dashes, **marks}

    def handle(self) -> Line2D:
        return Line2D([], [], **self.options())


@contextmanager
def drawing(font_size: float = 9) -> Iterator[None]:
    """Our style, whatever the user's matplotlibrc says."""
    sizes = dict.fromkeys(["xtick.labelsize", "ytick.labelsize"], font_size - 1)
    ours = RC | sizes | {"font.size": font_size}
    with matplotlib.style.context(["default", ours]):
        yield


def plain(text: str, longest: int = _LONGEST_NAME) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    text = " ".join(text.split())
    short = text if len(text) <= longest else f"{text[: longest - 1]}…"
    return short.replace("$", r"\$")


def wrapped(name: str, columns: int, lines: int = 1) -> str:
    """A site's or statistic's name in a small space. The start is cut, since ends differ most."""
    room = columns * lines
    name = name if len(name) <= room else f"…{name[1 - room :]}"
    return "\n".join(plain(name[start : start + columns]) for start in range(0, len(name), columns))


def kind_name(kind: str) -> str:
    return KIND_NAMES.get(kind) or wrapped(kind, 16)  # "tower kind", of which the end differs


def option_name(key: str) -> str:
    words = key.removeprefix("model.").replace(".", " ").replace("_", " ")
    return plain(OPTION_NAMES.get(key, words.capitalize()), 45)


def titled(title: str, group: Group) -> str:
    return f"{title}: {group.name}" if group.name else title


def score_axis(score: Score, scored_on: str = "Validation") -> str:
    return f"{plain(scored_on, 14)} {plain(score.label, 18)}\n{BETTER[score.mode]} is better"


def arm_pens(group: Group) -> dict[str, Pen]:
    colours = _arm_colours(group)
    return {
        arm.name: Pen(
            colours[arm.name],
            _DASHES[index % len(_DASHES)],
            _MARKERS[index % len(_MARKERS)],
            (index + 0.5) / len(group.arms),
        )
        for index, arm in enumerate(group.arms)
    }


def _arm_colours(group: Group) -> dict[str, Any]:
    """Linear is red and orthogonal blue, as in the paper."""
    reserved, others = {"Linear": RED, "Orthogonal": BLUE}, iter(_OTHER_COLOURS)
    with_reserved = reserved.keys() & {arm.policy for arm in group.arms}
    if len(group.arms) > len(with_reserved) + len(_OTHER_COLOURS):
        shades = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(group.arms)))
        return {arm.name: tuple(shade) for arm, shade in zip(group.arms, shades, strict=True)}
    colours = {}
    for arm in sorted(group.arms, key=lambda a: a.settings.get("model.policy.scope") == "global"):
        colours[arm.name] = reserved.pop(arm.policy, "") or next(others)
    return colours


def arm_label(arm: Arm, drawn: int, name: str = "") -> str:
    count = f"n = {drawn}" + (f" of {len(arm.runs)}" if drawn < len(arm.runs) else "")
    notes = filter(None, (count, arm.caveat, "to the shortest" if arm.has_unequal_lengths else ""))
    return f"{plain(name or arm.name)} ({', '.join(notes)})"


@dataclass(frozen=True)
class Sheet:
    """A figure of an exact width, with the author's names for the arms."""

    width: float = WIDTHS["page"]
    height: float | None = None  # None fits the panels
    labels: Mapping[str, str] = field(default_factory=dict)  # the arms to draw; empty for all
    has_title: bool = True  # in a paper, the caption takes its place

    def chosen(self, arms: Sequence[Arm]) -> list[Arm]:
        by_name = {arm.name: arm for arm in arms}
        return [by_name[name] for name in self.labels or by_name if name in by_name]

    def name(self, arm: Arm) -> str:
        return self.labels.get(arm.name, arm.name)

    def label(self, arm: Arm, seeds: int) -> str:
        """The caption gives n, but an arm that lacks some of its runs says so in the figure."""
        is_whole = seeds == len(arm.runs) and not arm.caveat and not arm.has_unequal_lengths
        return plain(self.name(arm)) if is_whole else arm_label(arm, seeds, self.name(arm))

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
        **sharing: Any,
    ) -> tuple[Figure, np.ndarray]:
        figure = Figure(figsize=(self.width, 1), layout="constrained")
        figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02)  # type: ignore[union-attr, call-arg]
        title = title if self.has_title else ""
        if legend:
            head = _add_legend(figure, legend, title)
        else:
            head = 0.2 if title else 0
            figure.suptitle(plain(title), weight="bold", visible=bool(title))
        figure.set_figheight(self.height or head + rows * row_height + _AXIS_INCHES)
        return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def _add_legend(figure: Figure, entries: Sequence[tuple[Artist, str]], title: str) -> float:
    """In as few rows as the width allows. Returns its height in inches."""
    for rows in range(1, len(entries) + 1):
        legend = figure.legend(
            *zip(*entries, strict=True),
            loc="outside upper center",
            ncols=-(-len(entries) // rows),
            title=plain(title) or None,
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


def over_seeds(curves: list[pd.Series]) -> pd.DataFrame:
    return aligned(pd.concat(curves, axis=1, ignore_index=True).sort_index())


def aligned(seeds: pd.DataFrame) -> pd.DataFrame:
    """A column per seed, up to the step that all reached, so that n is the same throughout."""
    is_finite = np.isfinite(seeds)
    if is_finite.all(axis=None):
        return seeds
    # Seeds may have been logged at different intervals.
    table = seeds.where(is_finite).dropna(how="all")
    return table.interpolate("index", limit_area="inside").dropna()


def draw_band(axes: Axes, x: Any, seeds: pd.DataFrame, pen: Pen) -> None:
    values = seeds.to_numpy()
    mean, options = values.mean(axis=1), pen.options()
    if len(mean) > _MARK_ALL_UP_TO:
        shares = (np.arange(_MARKS_ON_A_LINE) + pen.offset) / _MARKS_ON_A_LINE
        options["markevery"] = (shares * len(mean)).astype(int).tolist()
    elif len(mean) == 1:
        options["marker"] = pen.marker or "o"
    axes.plot(x, mean, **options)
    if values.shape[1] > 1:
        std = values.std(axis=1, ddof=1)
        axes.fill_between(x, mean - std, mean + std, color=pen.colour, alpha=0.15, linewidth=0)


def compact_ticks(axis: Any, count: int, *, integer: bool = False) -> None:
    """Few and short labels, with no offset text to collide with a title."""
    axis.set_major_locator(
        MaxNLocator(count, steps=[1, 2, 2.5, 4, 5, 10], integer=integer, min_n_ticks=3)
    )
    axis.set_major_formatter(FuncFormatter(_compact))


def step_axis(axes: Axes) -> None:
    axes.set(xlabel="Step", xlim=(0, None))
    compact_ticks(axes.xaxis, 6, integer=True)


def site_axis(axes: Axes, sites: Sequence[str]) -> None:
    named = thinned(len(sites), 24)
    axes.set_xticks(named, [wrapped(sites[place], 20) for place in named], rotation=90, size=7)


def thinned(count: int, most: int) -> range:
    """The places that get a label."""
    return range(0, count, -(-count // most))


def _compact(value: float, _: int) -> str:
    size = abs(value)
    if size < 1e-30:
        return "0"
    for unit, suffix in (1e6, "M"), (1e3, "k"):
        if unit <= size < 1000 * unit:
            return f"{value / unit:.4g}{suffix}".replace("-", "−")
    text = f"{value:.4g}" if 1e-3 <= size < 1e3 else f"{value:.1e}".replace(".0e", "e")
    return text.replace("e-0", "e-").replace("e+", "e").replace("-", "−")
