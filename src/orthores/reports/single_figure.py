"""From an author's choices to one figure and its file."""

import warnings
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar, get_args

from matplotlib.figure import Figure

from orthores.errors import InputError
from orthores.reports import style
from orthores.reports.comparison import Comparison, Group
from orthores.reports.discovery import read_comparison
from orthores.reports.grid_figure import grid_figure, numeric_axes
from orthores.reports.held_out import on_split
from orthores.reports.ladder import Ladder, find_ladders, ladder_figure
from orthores.reports.score_figures import against_data, against_time, differences
from orthores.reports.stream_figures import against_depth, against_step, heat_map
from orthores.reports.streams import STATISTICS, Sites, last_step, read_streams, site_names
from orthores.reports.style import WIDTHS, Plot, Sheet
from orthores.reports.tuning import tuning_figure
from orthores.scores import Score, Summary
from orthores.storage.files import atomic_file

Kind = Literal[
    "steps", "depth", "heatmap", "differences", "time", "loss", "tuning", "ladder", "grid"
]
Name = TypeVar("Name", str, int)

_FORMATS = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}
_DPI = 300
_INCHES = (1.5, 40)
_MAX_PANELS = 200
# The kinds that show scores, and what an arm needs for each.
_NEEDS = {
    "differences": "can be compared with a baseline, and `table` says why",
    "time": "has a validation",
    "loss": "has logged it",
    "tuning": "has a tuning run",
    "ladder": "has finished a rung",
    "grid": "has finished",
}


def draw_figure(
    folder: str | Path,
    kind: Kind,
    *,
    out: str | Path | None = None,
    setting: str | None = None,
    arms: Sequence[str] = (),
    labels: Sequence[str] = (),
    blocks: Sequence[int] = (),
    site_kinds: Sequence[str] = (),
    statistics: Sequence[str] = (),
    step: int | None = None,
    score: str | None = None,
    against: str | None = None,
    split: str = "val",
    summary: Summary | None = None,
    width: float | str = "column",
    height: float | None = None,
    font_size: float = 8,
) -> Figure:
    """One figure for a paper's main text. Its caption is `figure.get_label()`.

    Args:
        folder: A sweep, a folder of runs or one run.
        kind: `steps`, `depth` and `heatmap` show stream statistics against the step, the block,
            or both. `differences` shows each arm's difference from the baseline with its
            interval, `time` a score against the wall clock, and `loss` the training loss.
            `tuning` shows the score against each tuned value, `ladder` against compute, and
            `grid` against an option that the study varies.
        out: A .pdf, .svg or .png file to write.
        setting: The grid point, if there are several. `differences` shows all by default.
        arms: The arms to draw, in this order. The default is all.
        labels: A name to print for each of `arms`.
        blocks: The blocks to draw. `steps` takes the first, middle and last by default.
        site_kinds: The kinds of site to draw, such as `attn` or `mlp`. The default is all.
        statistics: The statistics to draw. The default is `x_norm_sq` and `cos`.
        step: For `depth`, the step to show. The default is the last.
        score: A score other than the deciding one, or for `loss` in place of the training loss.
        against: For `loss`, steps or tokens. For `grid`, an option such as `model.depth`.
        split: For `differences`, `ladder` and `grid`: `val`, `test` or another scored set.
        summary: Which validations stand for a run, in place of the study's or the task's choice.
        width: Inches, or `column` for 3.25, or `page` for 6.75. The file is exactly so wide.
        height: Inches. The default fits the panels.
        font_size: Points.
    """
    require_known("kind", [kind], get_args(Kind))
    of_scores = kind in _NEEDS
    of_sites = {"blocks": blocks, "site_kinds": site_kinds, "statistics": statistics}
    unused = [name for name, value in of_sites.items() if of_scores and len(value)]
    unused += ["step"] if step is not None and kind != "depth" else []
    unused += ["score"] if score is not None and (not of_scores or kind == "tuning") else []
    unused += ["against"] if against is not None and kind not in ("loss", "grid") else []
    unused += ["split"] if split != "val" and kind not in ("differences", "ladder", "grid") else []
    if kind == "loss":
        require_known("axis", [against or "steps"], ("steps", "tokens"))
    if unused:
        raise InputError(f"a {kind} figure has no use for {' or '.join(unused)}")
    path = Path(out).expanduser() if out is not None else None
    if path and path.suffix.lower()[1:] not in _FORMATS:
        raise InputError(f"{path}: a figure's file ends in .{', .'.join(_FORMATS)}")
    if not 4 <= font_size <= 40:
        raise InputError(f"font_size must be from 4 to 40 points, not {font_size}")
    size = _inches("width", WIDTHS.get(str(width), width))

    comparison = on_split(read_comparison(Path(folder).expanduser(), summary=summary), split)
    if kind == "ladder":
        ladder = _ladder(comparison, setting)
        groups = ladder.rungs
    else:
        groups = _groups(comparison, setting, may_be_several=kind in ("differences", "grid"))
    height = height if height is None else _inches("height", height)
    sheet = Sheet(size, height, chosen_labels(groups, arms, labels), has_title=False)
    with style.drawing(font_size):
        if kind == "differences":
            plot = differences(kind, groups, sheet, chosen_score(groups, score))
        elif kind == "grid":
            key = against or _only_axis(groups)
            plot = grid_figure(kind, groups, sheet, key, chosen_score(groups, score))
        elif kind == "time":
            plot = against_time(kind, groups[0], sheet, chosen_score(groups, score))
        elif kind == "loss":
            by_step = against != "tokens"
            plot = against_data(
                kind, groups[0], sheet, chosen_score(groups, score), by_step=by_step
            )
        elif kind == "tuning":
            plot = tuning_figure(kind, groups[0], sheet)
        elif kind == "ladder":
            falling = chosen_score(groups, score) or ladder.score
            if falling and falling.mode != "min":
                raise InputError(f"a power law needs a score that falls, which {score} does not")
            plot = ladder_figure(kind, ladder, sheet, falling) if falling else None
        else:
            chosen = _sites(groups[0], sheet, kind, blocks, site_kinds, statistics)
            plot = _site_plot(kind, chosen, sheet, step)
        for warning in comparison.all_warnings():
            warnings.warn(warning, stacklevel=2)
        if plot is None:
            raise InputError(
                f"{folder}: there is nothing to draw, since no chosen arm {_NEEDS[kind]}"
            )
        plot.figure.set_label(plot.caption + (f" The setting is {setting}." if setting else ""))
        plot.figure.draw_without_rendering()  # fixes the ticks' fonts while our style holds
        if path:
            _save(plot.figure, path)
    return plot.figure


def require_known(what: str, given: Iterable[Name], known: Collection[Name]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"no {what} is {name!r}; choose from {', '.join(map(str, known))}")


def _inches(name: str, value: float | str) -> float:
    try:
        if _INCHES[0] <= float(value) <= _INCHES[1]:
            return float(value)
    except ValueError:
        pass
    words = f", or {' or '.join(WIDTHS)}" if name == "width" else ""
    raise InputError(f"{name} must be from {_INCHES[0]} to {_INCHES[1]} inches{words}, not {value}")


def _groups(comparison: Comparison, setting: str | None, *, may_be_several: bool) -> list[Group]:
    by_name = {group.name: group for group in comparison.groups}
    if setting is not None:
        require_known("setting", [setting], by_name)
        return [by_name[setting]]
    if len(comparison.groups) > 1 and not may_be_several:
        raise InputError(f"these runs have several settings; choose one of {', '.join(by_name)}")
    return comparison.groups


def _only_axis(groups: list[Group]) -> str:
    axes = numeric_axes(groups)
    if len(axes) != 1:
        advice = f"such as {' or '.join(axes)}" if axes else "such as model.depth"
        raise InputError(f"against must name the option for the x axis, {advice}")
    return axes[0]


def _ladder(comparison: Comparison, setting: str | None) -> Ladder:
    if not (by_name := {ladder.name: ladder for ladder in find_ladders(comparison.groups)}):
        raise InputError("these runs are of no study with a ladder")
    if setting is None and len(by_name) > 1:
        raise InputError(f"these runs have several ladders; choose one of {', '.join(by_name)}")
    name = next(iter(by_name)) if setting is None else setting
    require_known("setting", [name], by_name)
    return by_name[name]


def chosen_labels(
    groups: list[Group], arms: Sequence[str], labels: Sequence[str]
) -> dict[str, str]:
    require_known("arm", arms, dict.fromkeys(arm.name for group in groups for arm in group.arms))
    if labels and len(labels) != len(arms):
        raise InputError(
            f"give one label for each of the {len(arms)} arms named, not {len(labels)}"
        )
    return dict(zip(arms, labels or arms, strict=True))


def chosen_score(groups: list[Group], name: str | None) -> Score | None:
    if name is None:
        return None
    known = {score.name: score for group in groups for arm in group.arms for score in arm.scores}
    require_known("score", [name], known)
    return known[name]


def _sites(
    group: Group,
    sheet: Sheet,
    kind: Kind,
    blocks: Sequence[int],
    site_kinds: Sequence[str],
    statistics: Sequence[str],
) -> Sites:
    arms = sheet.chosen(group.arms)
    streams = read_streams(replace(group, arms=arms), also=statistics)
    if missing := [arm.name for arm in arms if all(arm is not one.arm for one in streams)]:
        message = f"no run of {', '.join(missing)} has logged stream statistics"
        if not streams or sheet.labels:
            raise InputError(message)
        warnings.warn(message, stacklevel=3)
    logged = dict.fromkeys(name for stream in streams for _, name in stream.curves)
    require_known("statistic", statistics, logged)
    names = site_names(streams)
    require_known("kind of site", site_kinds, names)
    found = Sites(group, streams, {k: names[k] for k in site_kinds or names})
    every = found.blocks
    require_known("block", blocks, every)
    if not len(blocks):
        blocks = [every[0], every[len(every) // 2], every[-1]] if kind == "steps" else every
    kept = {k: {b: s for b, s in own.items() if b in blocks} for k, own in found.names.items()}
    kept = {k: own for k, own in kept.items() if own}
    return replace(found, names=kept, statistics=statistics or STATISTICS)


def _site_plot(kind: Kind, chosen: Sites, sheet: Sheet, step: int | None) -> Plot:
    columns = {"steps": len(chosen.blocks), "heatmap": len(chosen.streams)}.get(kind, 1)
    if (panels := columns * len(chosen.names) * len(chosen.statistics)) > _MAX_PANELS:
        raise InputError(f"that would be {panels} panels, and the limit is {_MAX_PANELS}")
    if kind != "depth":
        return (against_step if kind == "steps" else heat_map)(kind, chosen, sheet)
    last = last_step(chosen.streams)
    if step is not None and not 0 <= step <= last:
        raise InputError(f"step must be from 0 to {last}, the last that was logged, not {step}")
    return against_depth(kind, chosen, sheet, step)


def _save(figure: Figure, path: Path) -> None:
    extension = path.suffix.lower()[1:]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path) as file:
            figure.savefig(file, format=extension, dpi=_DPI, metadata=_FORMATS[extension])
    except OSError as error:
        raise InputError(f"{path}: cannot write the figure: {error.strerror}") from error
