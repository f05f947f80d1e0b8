"""The training loss and the scores, by step and by wall clock."""

import math
from collections.abc import Iterable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from orthores.reports import style
from orthores.reports.comparison import Arm, Group, deciding_scores, speed_caveats
from orthores.reports.score_names import BETTER
from orthores.reports.style import Plot

CLOCK = "progress/seconds"
CLOCK_NOTE = "Clocks compare only between runs that had the same hardware and load."
_MAX_POINTS = 100
_MAX_OTHER_SCORES = 4
_WIDTH, _ROW_HEIGHT = 8.0, 2.0


def curve_figure(name: str, group: Group) -> Plot | None:
    labels = _labels(group)
    read = [
        (arm, curves) for arm in group.arms if "train/loss" in (curves := read_curves(arm, labels))
    ]
    if not read:
        return None
    looks = style.arm_looks(group)
    entries = [
        (looks[arm.name].handle(), style.arm_label(arm, curves["train/loss"].shape[1]))
        for arm, curves in read
    ]
    legend = style.Legend(group, entries, _WIDTH)
    rows = {tag: label for tag, label in labels.items() if any(tag in c for _, c in read)}
    height = 0.55 + _ROW_HEIGHT * len(rows) + legend.height
    figure = Figure(figsize=(_WIDTH, height))
    top = 1 - (legend.height + 0.05) / height
    margins = {"left": 0.115, "right": 0.975, "bottom": 0.5 / height, "top": top}
    spacing = {"hspace": 0.1, "wspace": 0.1}
    grid = figure.subplots(
        len(rows), 2, sharex="col", sharey="row", squeeze=False, gridspec_kw=margins | spacing
    )
    legend.draw(figure)

    window = math.ceil(max(len(curves["train/loss"]) for _, curves in read) / _MAX_POINTS) or 1
    unit, clock_label = 60.0, "Wall clock (minutes)"
    for arm, curves in read:
        if arm is group.baseline and arm.done and len(curves.get(CLOCK, ())):
            unit = curves[CLOCK].iloc[-1].mean() / 100
            clock_label = f"Wall clock (% of {style.plain(arm.name[:30])})"
    for (tag, label), (by_step, by_clock) in zip(rows.items(), grid, strict=True):
        for arm, curves in read:
            if tag not in curves:
                continue
            seeds = _thinned(curves[tag], window) if tag == "train/loss" else curves[tag]
            style.draw_band(by_step, seeds.index, seeds, looks[arm.name])
            if len(clock := curves.get(CLOCK, ())):
                seconds, timed = on_the_clock(seeds, clock)
                style.draw_band(by_clock, seconds / unit, timed, looks[arm.name])
        by_step.set_ylabel(label)
    grid[-1, 0].set(xlabel="Step", xlim=(0, None))
    grid[-1, 1].set(xlabel=clock_label, xlim=(0, None))
    style.compact_ticks(grid[-1, 0].xaxis, 6, integer=True)
    caption = (
        f"{style.BAND_NOTE} The loss is averaged over at most {_MAX_POINTS} windows of steps. "
        f"{CLOCK_NOTE}"
    )
    caption = " ".join([caption, *speed_caveats([group])])
    return Plot(name, style.titled("Training curves", group), caption, figure)


def _labels(group: Group) -> dict[str, str]:
    """By tag: the loss, each arm's deciding score, and the first few other scores."""
    others = list(dict.fromkeys(score for arm in group.arms for score in arm.scores[1:]))
    labels = {"train/loss": "Training loss"}
    for score in *deciding_scores(group.arms), *others[:_MAX_OTHER_SCORES]:
        label = f"Validation {style.plain(score.label, 18)}\n{BETTER[score.mode]} is better"
        labels.setdefault(f"val/{score.name}", label)
    return labels


def read_curves(arm: Arm, tags: Iterable[str]) -> dict[str, pd.DataFrame]:
    curves: dict[str, list[pd.Series]] = {}
    for run in arm.drawn:
        metrics = run.metrics().set_index("step")
        for tag in *tags, CLOCK:
            if len(curve := metrics.loc[metrics["tag"] == tag, "value"]):
                curves.setdefault(tag, []).append(curve)
    return {tag: style.over_seeds(seeds) for tag, seeds in curves.items()}


def on_the_clock(seeds: pd.DataFrame, clock: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
    """The mean seconds at each step of `seeds` that the clock reached, and those steps."""
    timed = seeds[seeds.index <= clock.index[-1]]
    return np.interp(timed.index, [0, *clock.index], [0, *clock.mean(axis=1)]), timed


def _thinned(seeds: pd.DataFrame, window: int) -> pd.DataFrame:
    windows = np.arange(len(seeds)) // window
    return seeds.rename_axis("step").reset_index().groupby(windows).mean().set_index("step")
