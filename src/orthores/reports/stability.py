"""How steadily the arms trained: spikes, clipping, gradients, and sensitivity to the rate."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from orthores.reports import style
from orthores.reports.comparability import may_pair
from orthores.reports.comparison import Arm, Comparison, Group, differing_keys
from orthores.reports.differences import paired_difference
from orthores.reports.score_tables import interval_cell
from orthores.reports.stored_run import StoredRun
from orthores.reports.style import Plot, Sheet
from orthores.reports.table import Cell, Table, mean_and_std, number
from orthores.scores import Score
from orthores.storage.run_folder import FINISHED

_RATE = "optimizer.lr"
_WITH_THE_RATE = (_RATE, "schedule.final_lr", "seed_everything")
_FEWEST_RATES = 3
_SPIKE_NOTE = (
    "A spike is a stretch of steps whose training loss lies six standard deviations above the "
    "mean of the 128 before."
)


def stability_table(comparison: Comparison) -> Table:
    rows: list[dict[str, Cell]] = []
    for group, arm in comparison.arms():
        ended = [run.result for run in arm.runs if run.status in FINISHED]
        if not (counted := [result for result in ended if result.get("loss_spikes") is not None]):
            continue
        peaks = [result["largest_spike"]["loss"] for result in counted if result["largest_spike"]]
        clipped = [r for r in counted if r["clipped_steps"] is not None and r["steps"]]
        shares = [100 * result["clipped_steps"] / result["steps"] for result in clipped]
        rows.append(
            {
                "Setting": group.name,
                "Arm": arm.name,
                "n": len(counted),
                "Diverged": sum(result["status"] == "diverged" for result in ended),
                "Loss spikes": mean_and_std([result["loss_spikes"] for result in counted], ".1f"),
                "Highest spike": number(max(peaks), ".4g") if peaks else "",
                "Clipped steps (%)": mean_and_std(shares, ".1f") if shares else "",
            }
        )
    caption = f"These cover all runs that have ended, including diverged ones. {_SPIKE_NOTE}"
    return Table("stability", "Stability", caption, rows)


def gradient_figure(name: str, group: Group) -> Plot | None:
    found: dict[str, pd.DataFrame] = {}
    for arm in group.arms:
        tables = [run.metrics() for run in arm.drawn]
        logged = [table[table["tag"].str.startswith("grad_norm/")] for table in tables]
        if seeds := [t.groupby("tag", sort=False)["value"].median() for t in logged if len(t)]:
            found[arm.name] = pd.concat(seeds, axis=1).dropna()
    if not found:
        return None
    pens, arms = style.arm_pens(group), [arm for arm in group.arms if arm.name in found]
    entries = [(pens[a.name].handle(), style.arm_label(a, found[a.name].shape[1])) for a in arms]
    figure, ((axes,),) = Sheet().panels(1, 1, 2.6, entries, group.name)
    tags = list(
        dict.fromkeys(tag for seeds in sorted(found.values(), key=len)[::-1] for tag in seeds.index)
    )
    for arm in arms:
        seeds = found[arm.name]
        style.draw_band(axes, [*map(tags.index, seeds.index)], seeds, pens[arm.name])
    style.site_axis(axes, [tag.removeprefix("grad_norm/") for tag in tags])
    axes.set(ylabel="Norm of the gradient", ylim=(0, None))
    caption = f"Each norm is a run's median, taken before clipping. {style.BAND_NOTE}"
    return Plot(name, style.titled("Gradients by block", group), caption, figure)


@dataclass
class _Curve:
    """Runs that differ in their rate and their seed alone."""

    places: list[tuple[Group, Arm]] = field(default_factory=list)
    runs: dict[tuple[float, int | None], StoredRun] = field(default_factory=dict)

    @property
    def example(self) -> StoredRun:
        return next(iter(self.runs.values()))

    @property
    def groups(self) -> set[str]:
        return {group.name for group, _ in self.places}

    def table(self, values: dict[tuple[float, int | None], float | None]) -> pd.DataFrame:
        """Rates by seeds, of the seeds that ran at every rate."""
        return pd.Series(values).unstack().dropna(axis=1)

    def losses(self) -> pd.DataFrame:
        return self.table({key: _final_loss(run) for key, run in self.runs.items()})

    def spikes(self) -> pd.DataFrame:
        return self.table({k: run.result.get("loss_spikes") for k, run in self.runs.items()})


def _final_loss(run: StoredRun) -> float:
    """A run counts as no worse than it began, and so does one that diverged."""
    metrics = run.metrics()
    first = metrics.loc[metrics["tag"] == "train/loss", "value"].head(1).sum(min_count=1)
    return float(np.fmin(first, run.result["val_loss"]) if run.done else first)


def _curves(comparison: Comparison) -> list[_Curve]:
    curves: dict[str, _Curve] = defaultdict(_Curve)
    for group, arm in comparison.arms():
        for run in arm.all_runs:
            has_loss = run.status == "diverged" or (run.done and run.result.get("val_loss"))
            if has_loss and isinstance(rate := run.settings.get(_RATE), int | float) and rate > 0:
                rest = [
                    pair
                    for pair in sorted(run.settings.items())
                    if pair[0] not in (*_WITH_THE_RATE, *run.settings.defaults)
                ]
                curve = curves[repr([rest, run.code])]
                curve.places.append((group, arm))
                curve.runs[rate, run.seed] = run
    return [c for c in curves.values() if len({rate for rate, _ in c.runs}) >= _FEWEST_RATES]


def _name(curve: _Curve, curves: list[_Curve]) -> str:
    def short(one: _Curve) -> str:
        labels = {group.label(arm) for group, arm in one.places}
        if len(labels) == 1:
            return labels.pop()
        arms = {arm.name for _, arm in one.places}
        return arms.pop() if len(arms) == 1 else one.example.result["label"]["policy"]

    alike = [other.example.settings for other in curves if short(other) == short(curve)]
    keys = [key for key in differing_keys(alike) if key not in _WITH_THE_RATE]
    return ", ".join([short(curve), *(f"{k}={curve.example.settings.get(k)}" for k in keys)])


def sensitivity_contents(comparison: Comparison) -> Iterator[Plot | Table]:
    """As Wortsman et al. define it (arXiv 2309.14322)."""
    found = [(c, table) for c in _curves(comparison) if not (table := c.losses()).empty]
    if not found:
        return
    curves, loss = [curve for curve, _ in found], Score("loss", "min")
    rows: list[dict[str, Cell]] = []
    for curve, losses in found:
        own, peers = losses.mean() - losses.min(), [p for p in found if p[0].groups == curve.groups]
        baselines = [p for p in peers if all(arm is g.baseline for g, arm in p[0].places)]
        gap = None
        if len(baselines) == 1 and (other := baselines[0][0]) is not curve:
            theirs = baselines[0][1]
            if theirs.index.equals(losses.index) and may_pair(curve.example, other.example, loss):
                base = (theirs.mean() - theirs.min()).to_dict()
                gap = paired_difference(own.to_dict(), base, len(peers) - 1)
        rows.append(
            {"Arm": _name(curve, curves), "n": losses.shape[1]}
            | {"Rates": f"{len(losses)} from {losses.index[0]:g} to {losses.index[-1]:g}"}
            | {"Best rate": number(losses.mean(axis=1).idxmin(), "g")}
            | {"Sensitivity": mean_and_std(own, ".4f")}
            | {"Δ sensitivity": interval_cell(gap, ".4f") if gap else ""}
        )
    caption = (
        "Sensitivity is how far a seed's final validation loss lies above its loss at the best "
        "rate, averaged over the rates. Lower is steadier. A run that diverged, or ended worse "
        "than it began, counts at its first training loss. Δ is paired by seed with the "
        "baseline's, over the same rates."
    )
    yield Table("sensitivity", "Sensitivity to the learning rate", caption, rows)
    if any(not arm.trials for curve in curves for _, arm in curve.places):  # or tuning shows it
        yield _rate_figure(found, [str(row["Arm"]) for row in rows])


def _rate_figure(found: list[tuple[_Curve, pd.DataFrame]], names: list[str]) -> Plot:
    arms = [Arm(name, [curve.example]) for name, (curve, _) in zip(names, found, strict=True)]
    pens = list(style.arm_pens(Group("", arms, None, [])).values())
    entries = [(pen.handle(), style.plain(name)) for pen, name in zip(pens, names, strict=False)]
    panels = {"Last validation loss": [losses for _, losses in found]}
    spikes = [curve.spikes() for curve, _ in found]
    if not any(table.empty for table in spikes):
        panels["Loss spikes in a run"] = spikes
    figure, (row,) = Sheet().panels(1, len(panels), 2.4, entries)
    for axes, (label, tables) in zip(row, panels.items(), strict=True):
        for pen, seeds in zip(pens, tables, strict=False):
            axes.plot(seeds.index, seeds.mean(axis=1), **pen.options())
            axes.plot(seeds.index, seeds, ".", color=pen.colour, alpha=0.4, markersize=3)
        axes.set(xscale="log", xlabel="Learning rate", ylabel=label)
    caption = f"Lines are means over seeds, and dots single runs. {_SPIKE_NOTE}"
    return Plot("rates", "Loss against the learning rate", caption, figure)
