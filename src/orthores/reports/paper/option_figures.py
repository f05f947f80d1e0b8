"""Results against one option of the policy: the probability and epsilon plots."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from orthores.reports import style
from orthores.reports.comparison import Arm, Group, differing_keys
from orthores.reports.score_tables import not_counted
from orthores.reports.style import Plot, Sheet
from orthores.reports.table import BETTER, SUMMARIES, Cell, Table, number, signed
from orthores.scores import Score

_NOTE = "Dots are finished runs; bars are one standard deviation over seeds."


def option_plots(suffix: str, group: Group) -> Iterator[Plot | Table]:
    if arms := _arms_along(group, "Stochastic", "model.policy.p"):
        yield from _probability(suffix, group, arms)
    if arms := _arms_along(group, "Orthogonal", "model.policy.eps"):
        yield _epsilon(suffix, group, arms)


def _arms_along(group: Group, policy: str, key: str) -> dict[float, Arm]:
    """The most arms that differ in `key` alone, if two or more of them have results."""
    arms = [arm for arm in group.arms if arm.policy == policy and arm.scores]
    arms = [arm for arm in arms if key in arm.settings]
    lines = [
        {
            other.settings[key]: other
            for other in arms
            if not any(
                k != key and not k.startswith("plan.")
                for k in differing_keys([arm.settings, other.settings])
            )
        }
        for arm in arms
    ]
    longest = max(lines, key=len, default={})
    return (
        dict(sorted(longest.items())) if sum(bool(arm.done) for arm in longest.values()) > 1 else {}
    )


def _probability(suffix: str, group: Group, arms: dict[float, Arm]) -> Iterator[Plot | Table]:
    scores = next(iter(arms.values())).scores[:2]
    figure, (panels,) = Sheet(8).panels(1, len(scores), 2.8, title=group.name)
    rows: list[dict[str, Cell]] = []
    for axes, score in zip(panels, scores, strict=True):
        x, y = _draw(axes, arms, score)
        r, p = pearson(x, y) or (None, None)
        if r is not None:
            ends = [min(x), max(x)]
            fit = np.polyval(np.polyfit(x, y, 1), ends)
            axes.plot(ends, fit, "--", color="0.3", linewidth=1, label="least squares")
            axes.set_title(f"Pearson r = {signed(r, '.3f')}, p = {p:.2g} ({len(x)} runs)")
        else:
            axes.set_title("Pearson r is undefined")
        axes.set_xlabel("Probability of the orthogonal update")
        rows.append(
            {"Measure": score.label, "Runs": len(x), "r": number(r, ".3f"), "p": number(p, ".2g")}
        )
    _legend(figure, panels[0])
    title, name = style.titled("Score against probability", group), f"probability{suffix}"
    yield Plot(name, title, _NOTE + _left_out(arms), figure)
    caption = "Pearson's r and two-sided p, with each run as one point."
    yield Table(name, title, caption + _left_out(arms), rows)


def _epsilon(suffix: str, group: Group, arms: dict[float, Arm]) -> Plot:
    first, *others = next(iter(arms.values())).scores
    # As in the paper: the best values of the deciding score and of the loss.
    second = [score for score in others if score.name == "loss"] or others[:1]
    scores = [s if s.summary == "last" else replace(s, summary="best") for s in (first, *second)]
    figure, (panels,) = Sheet(8).panels(1, len(scores), 2.8, title=group.name)
    for axes, score in zip(panels, scores, strict=True):
        if min(arms) > 0:
            axes.set_xscale("log")
        else:
            axes.set_xscale("symlog", linthresh=sorted(arms)[1])
        _draw(axes, arms, score)
        axes.xaxis.set_minor_locator(NullLocator())
        if max(arms) < 10 * min(arms):  # no decade to label
            axes.set_xticks(list(arms), [f"{eps:g}" for eps in arms])
        axes.set_xlabel(r"$\epsilon$")
    _legend(figure, panels[0])
    title = style.titled("Sensitivity to epsilon", group)
    return Plot(f"epsilon{suffix}", title, _NOTE + _left_out(arms), figure)


def _left_out(arms: dict[float, Arm]) -> str:
    parts = [f"{arm.name} ({seeds})" for arm in arms.values() if (seeds := not_counted(arm))]
    return f" Not counted: {', '.join(parts)}." if parts else ""


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)


def _draw(axes: Axes, arms: dict[float, Arm], score: Score) -> tuple[list[float], list[float]]:
    label = f"{style.plain(score.label, 20)}, {SUMMARIES[score.summary]}"
    axes.set_ylabel(f"{label}\n{BETTER[score.mode]} is better")
    key = score.summary_key
    samples = {at: list(found.values()) for at, a in arms.items() if (found := a.values(key))}
    x = [at for at, values in samples.items() for _ in values]
    y = [value for values in samples.values() for value in values]
    axes.plot(x, y, ".", color=style.BLUE, alpha=0.35, markeredgewidth=0, markersize=8, label="run")
    axes.errorbar(
        list(samples),
        [np.mean(values) for values in samples.values()],
        np.array([np.std(v, ddof=1) if len(v) > 1 else np.nan for v in samples.values()]),
        color=style.BLUE,
        marker="o",
        markersize=4,
        capsize=3,
        label="mean ± standard deviation",
    )
    for at, arm in arms.items():
        if lost := Counter(run.status for run in arm.runs if not run.done):
            text = ", ".join(f"{count} {status}" for status, count in lost.items())
            axes.axvline(at, color=style.RED, linewidth=0.6, linestyle=":")
            place: dict[str, Any] = {
                "transform": axes.get_xaxis_transform(),
                "ha": "right",
                "va": "bottom",
            }
            axes.text(at, 0.02, text, color=style.RED, size=7, rotation=90, **place)
    return x, y


def pearson(x: Sequence[float], y: Sequence[float]) -> tuple[float, float] | None:
    """r and its two-sided p. None for fewer than three points or a constant."""
    if len(x) < 3 or len(set(x)) < 2 or len(set(y)) < 2:
        return None
    result = scipy.stats.pearsonr(x, y)
    return float(result.statistic), float(result.pvalue)
