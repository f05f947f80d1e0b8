"""Score against each tuned value, from the runs that chose them."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes

from orthores.reports import style
from orthores.reports.comparison import Arm, Group, Trial
from orthores.reports.style import Plot, Sheet
from orthores.reports.table import Cell, Table, number, number_format, with_arrow
from orthores.scores import Score

_LOG_FROM_RATIO = 5
_CROSS_STEP = 0.045  # of the panel's height, between the arms' marks for diverged runs


def tuning_contents(suffix: str, group: Group) -> Iterator[Plot | Table]:
    if plot := tuning_figure(f"tuning{suffix}", group):
        yield plot
    if any(arm.trials for arm in group.arms):
        yield _table(f"tuning_runs{suffix}", group)


def _table(name: str, group: Group) -> Table:
    rows: list[dict[str, Cell]] = []
    for arm in group.arms:
        for trial in arm.trials:
            score = next(iter(trial.run.scores), None)
            rows.append(
                {
                    "Arm": arm.name,
                    **{key: _shown(value) for key, value in trial.values.items()},
                    "Seed": trial.run.seed or 0,
                    "Status": trial.run.status,
                    "Measure": with_arrow(score),
                    "Score": number(trial.score, number_format(score) if score else ""),
                    "Chosen": "yes" if trial.is_best else "",
                }
            )
    caption = "These runs chose each arm's values, and count in no other table or figure."
    return Table(name, style.titled("Tuning runs", group), caption, rows)


def tuning_figure(name: str, group: Group, sheet: Sheet | None = None) -> Plot | None:
    arms = [arm for arm in (sheet or Sheet()).chosen(group.arms) if arm.trials]
    started = [trial.run for arm in arms for trial in arm.trials if trial.run.scores]
    if not (scores := list(dict.fromkeys(run.scores[0] for run in started))):
        return None
    keys = list(dict.fromkeys(key for arm in arms for key in arm.trials[0].values))
    sheet, pens = sheet or Sheet(max(5.5, 3.6 * len(keys))), style.arm_pens(group)
    entries = [(pens[arm.name].handle(), style.plain(sheet.name(arm))) for arm in arms]
    height = min(2.7, 0.7 * sheet.width)
    figure, grid = sheet.panels(len(scores), len(keys), height, entries, group.name)
    for score, row in zip(scores, grid, strict=True):
        judged = [arm for arm in arms if any(t.run.scores[:1] == (score,) for t in arm.trials)]
        for key, axes in zip(keys, row, strict=True):
            _draw(axes, [arm for arm in judged if key in arm.trials[0].values], key, score, pens)
        row[0].set_ylabel(style.score_axis(score))
    caption = (
        "Each point is one run, on a seed that the comparison does not use. A filled mark is the "
        "chosen value, and a cross beyond the worst score is a run that diverged."
    )
    if len(keys) > 1:
        caption += " Each point is the best over the other tuned options."
    return Plot(name, style.titled("Tuning", group), caption, figure)


def _draw(axes: Axes, arms: list[Arm], key: str, score: Score, pens: dict[str, style.Pen]) -> None:
    places = _lay_out(axes, [trial.values[key] for arm in arms for trial in arm.trials])
    crossed = 0
    for arm in arms:
        at = {x: [t for t in arm.trials if _shown(t.values[key]) == v] for v, x in places.items()}
        pen = pens[arm.name]
        axes.plot(list(at), [_best_score(trials, score) for trials in at.values()], **pen.options())
        filled: dict[str, Any] = pen.options() | {"fillstyle": "full", "markersize": 7}
        for trial in arm.trials:
            if trial.is_best and trial.score is not None:
                axes.plot(places[_shown(trial.values[key])], trial.score, **filled)
        if lost := [
            x for x, trials in at.items() if {t.run.status for t in trials} == {"diverged"}
        ]:
            crossed += 1
            inset = _CROSS_STEP * crossed
            heights = [1 - inset if score.mode == "min" else inset] * len(lost)
            axes.plot(lost, heights, "x", color=pen.colour, transform=axes.get_xaxis_transform())
    axes.margins(y=0.08 + 2 * _CROSS_STEP * crossed)
    axes.set_xlabel(style.option_name(key))


def _lay_out(axes: Axes, values: list[Any]) -> dict[str, float]:
    """Give the axis a tick at each value, and return their places from left to right."""
    if values and all(type(value) in (int, float) for value in values):
        places = {_shown(value): value for value in sorted(values)}
        if 0 < _LOG_FROM_RATIO * min(values) <= max(values):
            axes.set_xscale("log")
    else:
        places = {text: index for index, text in enumerate(dict.fromkeys(map(_shown, values)))}
    axes.set_xticks(list(places.values()), [style.plain(text, 14) for text in places])
    axes.tick_params("x", labelrotation=45 if len(places) > 6 else 0)
    axes.minorticks_off()
    axes.update_datalim([(x, 0) for x in places.values()], updatey=False)  # also without a score
    return places


def _best_score(trials: list[Trial], score: Score) -> float:
    values = [trial.score for trial in trials if trial.score is not None]
    return (min if score.mode == "min" else max)(values, default=float("nan"))


def _shown(value: object) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)
