"""A ladder's arms against compute: their laws, their advantage, and their tuned values by size."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from orthores.errors import InputError
from orthores.reports import style
from orthores.reports.comparability import may_pair
from orthores.reports.comparison import Arm, Group
from orthores.reports.differences import Difference, compare
from orthores.reports.scaling import Advantage, Law, compute_advantage
from orthores.reports.score_tables import not_counted
from orthores.reports.stored_run import StoredRun
from orthores.reports.style import Plot, Sheet
from orthores.reports.table import Cell, Table, Value, absent, number, number_format
from orthores.reports.timing import time_obstacle
from orthores.scores import Score

_SIDE_BY_SIDE_INCHES = 5
_COMPUTE: dict[str, Callable[[StoredRun], float | None]] = {
    "FLOPs": lambda run: run.result.get("flops"),
    # From the median step, which leaves out starting, compiling and validation.
    "time": lambda run: (run.result.get("seconds_per_step") or 0) * run.result["steps"],
}
_AXES = {"FLOPs": "Training FLOPs", "time": "Training time (seconds)"}


@dataclass(frozen=True)
class Ladder:
    """The groups that differ in their rung alone, smallest first."""

    name: str
    rungs: list[Group]

    @property
    def whole(self) -> Group:
        """With every arm that some rung has."""
        arms = {arm.name: arm for rung in self.rungs for arm in rung.arms}
        baseline = next((rung.baseline.name for rung in self.rungs if rung.baseline), "")
        return Group(self.name, list(arms.values()), arms.get(baseline), [])

    def along(self, name: str) -> list[tuple[Group, Arm]]:
        return [(rung, arm) for rung in self.rungs for arm in rung.arms if arm.name == name]

    @property
    def score(self) -> Score | None:
        """A power law needs one that falls."""
        scores = (score for rung in self.rungs for arm in rung.arms for score in arm.scores)
        return next((score for score in scores if score.mode == "min"), None)

    def points(self, name: str, measure: str, score: Score) -> pd.DataFrame:
        rows = [
            (compute, loss, run.seed, group.rung)
            for group, arm in self.along(name)
            for run in arm.done
            if not arm.mixture
            if (compute := _COMPUTE[measure](run)) and (loss := run.result.get(score.summary_key))
        ]
        return pd.DataFrame(rows, columns=["compute", "loss", "seed", "rung"])

    def advantage(self, name: str, measure: str, score: Score) -> Advantage | str:
        """Or why there is none."""
        whole = self.whole
        if (baseline := whole.baseline) is None:
            return "the baseline has not run"
        runs = [run for n in (baseline.name, name) for _, arm in self.along(n) for run in arm.done]
        if not all(may_pair(runs[0], run, score) for run in runs):
            return "the runs differ in their validation data or tokenizer"
        if measure == "time" and (reason := time_obstacle(runs)):
            return f"the runs {reason}"
        # The seeds that survive on a rung are no fair sample of it.
        rungs = [
            rung.rung
            for rung, arm in self.along(name)
            if rung.baseline and not (arm.diverged or rung.baseline.diverged)
            if arm is rung.baseline or isinstance(compare(rung, arm, score), Difference)
        ]
        tables = [self.points(one, measure, score) for one in (baseline.name, name)]
        tables = [table[table["rung"].isin(rungs)] for table in tables]
        try:
            return compute_advantage(*tables, confidence=1 - 0.05 / whole.comparisons)
        except InputError as error:
            return str(error)


def find_ladders(groups: Sequence[Group]) -> list[Ladder]:
    found = defaultdict(list)
    for group in (group for group in groups if group.rung):
        found[group.name.removesuffix(group.rung).removesuffix("/")].append(group)
    return [Ladder(name, rungs) for name, rungs in found.items()]


def ladder_contents(suffix: str, ladder: Ladder) -> Iterator[Plot | Table]:
    if (score := ladder.score) and (
        plot := ladder_figure(f"ladder{suffix}", ladder, Sheet(8), score)
    ):
        yield plot
        yield ladder_table(f"ladder{suffix}", ladder, score)
    if values := tuned_figure(f"ladder_values{suffix}", ladder):
        yield values


def ladder_table(name: str, ladder: Ladder, score: Score) -> Table:
    whole, rows, units = ladder.whole, list[dict[str, Cell]](), dict[str, None]()
    for arm in (arm for arm in whole.arms if arm is not whole.baseline):
        rungs = sum(bool(one.done) for _, one in ladder.along(arm.name))
        row: dict[str, Cell] = {"Arm": arm.name, "Rungs": rungs}
        found = {measure: ladder.advantage(arm.name, measure, score) for measure in _COMPUTE}
        for measure, one in found.items():
            if isinstance(one, Advantage):
                parts: dict[str, float | None] = {
                    "ratio": one.ratio,
                    "low": one.low,
                    "high": one.high,
                }
                text = f"{one.ratio:.2f} [{one.low:.2f}, {one.high:.2f}]"
                row[f"Advantage in {measure}"], units[one.units] = Value(text, parts), None
            else:
                row[f"Advantage in {measure}"] = absent(one)
        first = found["FLOPs"]
        if isinstance(first, Advantage):
            row["At score"] = number(first.loss, number_format(score))
            row["Misfit"] = number(first.misfit, number_format(score))
            row |= {
                "Law": _law_cell(first.arm_law),
                "Baseline's law": _law_cell(first.baseline_law),
            }
        row["Not counted"] = "; ".join(
            f"{rung.rung}: {not_counted(one)}"
            for rung, one in ladder.along(arm.name)
            if not_counted(one)
        )
        rows.append(row)
    caption = (
        "An advantage of 1.25 means that the baseline needs 1.25 times the arm's compute for the "
        f"same {score.label}. It is taken at the lowest {score.label} that both laws reach within "
        "their rungs. In a law, C is the number of FLOPs. The misfit is the largest gap between "
        "a law and a rung's mean. A rung counts only if both arms have finished seeds on it and "
        "no run diverged."
    ) + extrapolation_note((rung, arm) for rung in ladder.rungs for arm in rung.arms)
    if units:
        caption += (
            " The intervals hold together at 95%, and come from a jackknife over "
            f"{' or '.join(units)}. They do not cover poor tuning."
        )
    return Table(name, style.titled("Compute advantage", whole), caption, rows)


def extrapolation_note(arms: Iterable[tuple[Group, Arm]]) -> str:
    """For a caption, since a poor value on a high rung can outweigh the rule."""
    rungs = dict.fromkeys(group.rung for group, arm in arms if arm.is_extrapolated)
    return f" The tuned values on {', '.join(rungs)} are extrapolated, not tried." if rungs else ""


def _law_cell(law: Law) -> Value:
    floor = f"{law.floor:.3f} + " if law.floor >= 0.0005 else ""
    start, exponent = f"{floor}{law.scale:.3g}", f"{law.exponent:.3f}"
    return Value(f"{start} C^−{exponent}", dict(vars(law)), f"{start} $C^{{-{exponent}}}$")


def ladder_figure(name: str, ladder: Ladder, sheet: Sheet, score: Score) -> Plot | None:
    whole, is_wide = ladder.whole, sheet.width >= _SIDE_BY_SIDE_INCHES
    arms = [arm for arm in sheet.chosen(whole.arms) if len(ladder.points(arm.name, "FLOPs", score))]
    if not arms:
        return None
    pens, scored_on = style.arm_pens(whole), ladder.rungs[0].scored_on
    timed = is_wide and any(len(ladder.points(arm.name, "time", score)) for arm in arms)
    every = [run for arm in arms for _, one in ladder.along(arm.name) for run in one.done]
    timed = timed and not time_obstacle(every)
    measures = ["FLOPs", "time"] if timed else ["FLOPs"]
    gaps = {arm.name: rows for arm in arms if len(rows := _gaps(ladder, arm.name, score))}
    count = len(measures) + bool(gaps)
    entries = [(pens[arm.name].handle(), style.plain(sheet.name(arm))) for arm in arms]
    figure, grid = sheet.panels(
        *((1, count, 2.3) if is_wide else (count, 1, 1.7)), entries, ladder.name
    )
    for axes, measure in zip(grid.flat, measures, strict=False):
        for arm in arms:
            _draw_law(axes, ladder, arm.name, measure, score, pens[arm.name])
        axes.set(xscale="log", xlabel=_AXES[measure], ylabel=style.score_axis(score, scored_on))
    caption = (
        "A mark is a run, and a line the power law that is fitted to an arm's runs, where one "
        "fits three rungs or more."
    ) + extrapolation_note(place for arm in arms for place in ladder.along(arm.name))
    if gaps and whole.baseline:
        axes = grid.flat[-1]
        axes.axhline(0, color="0.3", linewidth=0.8)
        for arm_name, (compute, mean, low, high) in ((n, rows.T) for n, rows in gaps.items()):
            axes.plot(compute, mean, **pens[arm_name].options())
            axes.fill_between(
                compute, low, high, color=pens[arm_name].colour, alpha=0.15, linewidth=0
            )
        baseline = style.plain(sheet.name(whole.baseline), 20)
        axes.set(
            xscale="log",
            xlabel=_AXES["FLOPs"],
            ylabel=f"Δ {style.plain(score.label, 18)} from {baseline}",
        )
        caption += " Δ is paired by seed on each rung, and its band is the 95% interval."
    for axes in grid.flat:
        _log_ticks(axes.xaxis)
    return Plot(name, style.titled("Score against compute", whole), caption, figure)


def _log_ticks(axis: Axis) -> None:
    """Over a decade or so, matplotlib would label every minor tick, one over the other."""
    low, high = axis.get_view_interval()
    axis.set_minor_formatter(NullFormatter())
    if high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.set_major_formatter(EngFormatter(sep="") if low > 1000 else "{x:g}")


def _draw_law(
    axes: Axes, ladder: Ladder, name: str, measure: str, score: Score, pen: style.Pen
) -> None:
    points, whole = ladder.points(name, measure, score), ladder.whole
    marks: dict[str, Any] = pen.options() | {"linestyle": ""}
    axes.plot(points["compute"], points["loss"], **marks)
    is_baseline = whole.baseline is not None and name == whole.baseline.name
    # The baseline's law is the one that it has beside the first other arm.
    partners = (
        [arm.name for arm in whole.arms if arm.name != name] + [name] if is_baseline else [name]
    )
    fits = (ladder.advantage(partner, measure, score) for partner in partners)
    if found := next((fit for fit in fits if isinstance(fit, Advantage)), None):
        law = found.baseline_law if is_baseline else found.arm_law
        compute = np.geomspace(points["compute"].min(), points["compute"].max())
        axes.plot(compute, law.loss(compute), color=pen.colour, linestyle=pen.dashes)


def _gaps(ladder: Ladder, name: str, score: Score) -> np.ndarray:
    """For each rung, the arm's FLOPs and its difference from the baseline, with both ends."""
    rows = []
    for rung, arm in ladder.along(name):
        flops = list(arm.values("flops").values())
        if flops and isinstance(gap := compare(rung, arm, score), Difference):
            rows.append([np.mean(flops), gap.mean, *(gap.interval or (gap.mean, gap.mean))])
    return np.array(rows)


def tuned_figure(name: str, ladder: Ladder) -> Plot | None:
    whole = ladder.whole
    found: dict[str, dict[str, list[tuple[float, float, bool]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for arm in (arm for rung in ladder.rungs for arm in rung.arms):
        sizes = (run.result.get("parameters") for run in arm.all_runs)
        if size := next(filter(None, sizes), None):
            for key, value in arm.tuned.items():
                if type(value) in (int, float) and value > 0:
                    found[key][arm.name].append((size, value, bool(arm.trials)))
    if not found:
        return None
    pens = style.arm_pens(whole)
    entries = [(pens[arm.name].handle(), style.plain(arm.name)) for arm in whole.arms]
    sheet = Sheet(max(5.5, 3.6 * len(found)))
    figure, (row,) = sheet.panels(1, len(found), 2.5, entries, ladder.name)
    for axes, (key, arms) in zip(row, found.items(), strict=True):
        for arm_name, points in arms.items():
            size, value, was_tuned = np.array(points).T
            options: dict[str, Any] = pens[arm_name].options() | {"markersize": 6}
            axes.plot(size, value, **options)
            filled: dict[str, Any] = options | {"fillstyle": "full", "linestyle": ""}
            axes.plot(size[was_tuned > 0], value[was_tuned > 0], **filled)
        axes.set(xscale="log", yscale="log", xlabel="Parameters", ylabel=style.option_name(key))
        _log_ticks(axes.xaxis)
    caption = "A filled mark is the best of the values tried."
    caption += extrapolation_note((rung, arm) for rung in ladder.rungs for arm in rung.arms)
    return Plot(name, style.titled("Tuned values against size", whole), caption, figure)
