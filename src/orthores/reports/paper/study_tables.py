"""The paper's ablation tables. Each appears when the runs vary what it is about."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from orthores.reports.comparison import Arm, Comparison, Group, deciding_scores, differing_keys
from orthores.reports.paper.published import published_cell, published_scores
from orthores.reports.score_tables import not_counted, summary_cell
from orthores.reports.stored_run import policy_class
from orthores.reports.table import Cell, Table, Value, score_note, with_arrow

_Place = tuple[dict[str, Cell], str]  # a row's leading cells, and a column

_BY_SETTING = {
    "optimizer.lr": ("learning_rate", "Learning rate"),
    "model.final_norm": ("final_norm", "Final LayerNorm"),
    "model.init": ("initialisation", "Initialisation"),
}


def study_tables(comparison: Comparison) -> Iterator[Table]:
    arms = list(comparison.arms())
    if len({_model_and_data(arm) for _, arm in arms}) > 1:
        yield _pivot("main", "Score by model and data set", comparison, _main_place)
    if any(arm.policy == "Switch" for _, arm in arms):
        yield _pivot("switch", "Score by switch of rule", comparison, _switch_place)
    if any(arm.policy == "PerLayer" for _, arm in arms):
        yield _pivot("layers", "Score by the rule at each block", comparison, _layer_place)
    for key, (name, title) in _BY_SETTING.items():
        values = {(_model_and_data(arm), repr(arm.settings.get(key))) for _, arm in arms}
        is_tuned = any(key in arm.tuned for _, arm in arms)  # then each arm has only one value
        if len(values) > len({family for family, _ in values}) and not is_tuned:
            place = _setting_place(comparison, key, title)
            yield _pivot(name, f"Score by {title[0].lower()}{title[1:]}", comparison, place)


def _pivot(
    name: str, title: str, comparison: Comparison, place: Callable[[Group, Arm], _Place | None]
) -> Table:
    placed = [(g, arm, at) for g, arm in comparison.arms() if (at := place(g, arm)) is not None]
    scores = deciding_scores(arm for _, arm, _ in placed)
    if len(scores) > 1:  # a row must not mix the scores of several tasks
        placed = [
            (g, a, (lead | {"Measure": with_arrow(a.score)}, c)) for g, a, (lead, c) in placed
        ]
    crowded = max(Counter(repr(at) for _, _, at in placed).values()) > 1
    published = published_scores(comparison)
    rows: dict[str, dict[str, Cell]] = {}
    for group, arm, (lead, column) in placed:
        if crowded:  # the runs vary something else too; never let one arm hide another
            lead = {"Name": group.label(arm)} | lead
        row = rows.setdefault(repr(lead), dict(lead))
        score, left_out = summary_cell(arm, arm.score), not_counted(arm)
        text = f"{score.text} (n = {len(arm.done)}{left_out and '; '}{left_out})"
        row[column] = Value(text, {**score.parts} | {"n": len(arm.done), "planned": len(arm.runs)})
        row[f"{column}, published"] = published_cell(published.get(group.label(arm)))
    return Table(name, title, score_note(scores), list(rows.values()))


def _model_and_data(arm: Arm) -> tuple[Any, Any]:
    return arm.settings.get("model.arch"), arm.settings.get("data.name")


def _main_place(group: Group, arm: Arm) -> _Place:
    model, data = _model_and_data(arm)
    return {"Model": str(model), "Arm": arm.name}, str(data)


def _switch_place(group: Group, arm: Arm) -> _Place | None:
    if arm.policy != "Switch":
        return None
    options = arm.settings
    before, after = (policy_class(options, f"model.policy.{end}") for end in ("before", "after"))
    epoch, step = options.get("model.policy.epoch"), options.get("model.policy.step")
    lead: dict[str, Cell] = {
        "Arm": arm.name,
        "Rules": f"{before} → {after}",
        "At epoch": _moment(epoch if step is None else None, options.get("trainer.max_epochs")),
        "At step": _moment(step, arm.example.result.get("total_steps")),
        "Restart": "yes" if options.get("model.policy.restart") else "no",
    }
    return lead, _score_column(group)


def _moment(at: int | None, length: int | None) -> str:
    if at is None:
        return ""
    return str(at) if length in (None, -1) else f"{at} of {length}"


def _layer_place(group: Group, arm: Arm) -> _Place | None:
    if arm.policy != "PerLayer":
        return None

    def listed(option: str) -> str:
        items = arm.settings.get(f"model.policy.{option}")
        return "all" if items is None else ", ".join(map(str, items)) or "none"

    kinds = listed("kinds")
    lead: dict[str, Cell] = {
        "Arm": arm.name,
        "Blocks": listed("blocks") + ("" if kinds == "all" else f" ({kinds})"),
        "There": policy_class(arm.settings, "model.policy.inside"),
        "Elsewhere": policy_class(arm.settings, "model.policy.outside"),
    }
    return lead, _score_column(group)


def _score_column(group: Group) -> str:
    return f"Score on {group.name}" if group.name else "Score"


def _setting_place(comparison: Comparison, key: str, title: str) -> Callable[[Group, Arm], _Place]:
    several = len({_model_and_data(arm) for _, arm in comparison.arms()}) > 1

    def place(group: Group, arm: Arm) -> _Place:
        model, data = _model_and_data(arm)
        lead: dict[str, Cell] = {"Model and data": f"{model}, {data}" if several else ""}
        lead[title] = _in_words(arm.settings.get(key))
        alone = differing_keys(other.settings for other in group.arms) == [key]
        return lead, "Score" if alone else arm.name

    return place


def _in_words(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:g}"
    return "default" if value is None else str(value)
