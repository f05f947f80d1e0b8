"""The report: which figures and tables a folder of runs gets, and their files."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from orthores.errors import InputError
from orthores.reports import style
from orthores.reports.comparability import code_difference
from orthores.reports.comparison import Comparison, Group
from orthores.reports.discovery import read_comparison
from orthores.reports.grid_figure import grid_figure, numeric_axes
from orthores.reports.held_out import class_table, held_out_table
from orthores.reports.ladder import find_ladders, ladder_contents
from orthores.reports.learned_figure import learned_figure
from orthores.reports.paper.option_figures import option_plots
from orthores.reports.paper.study_tables import study_tables
from orthores.reports.representation import representation_table
from orthores.reports.saving import save_all
from orthores.reports.score_figures import curve_figure, differences
from orthores.reports.score_tables import (
    arm_table,
    cost_table,
    other_scores_table,
    run_table,
    score_table,
)
from orthores.reports.stability import gradient_figure, sensitivity_contents, stability_table
from orthores.reports.statistic_figures import statistic_figures
from orthores.reports.stream_figures import against_depth, branch_figure, figure3, heat_map
from orthores.reports.streams import ArmStream, Sites, read_streams, site_names
from orthores.reports.style import WIDTHS, Plot, Sheet
from orthores.reports.table import Table
from orthores.reports.transitions import transition_table
from orthores.reports.tuning import tuning_contents
from orthores.reports.verdict import Verdict, verdicts
from orthores.reports.weight_figure import weight_figures
from orthores.scores import Summary
from orthores.storage.files import write_json, write_text

_MAX_ARMS_IN_A_PLOT = 200
_MAX_CODE_CHARACTERS = 50_000
_HEAT_MAP_FROM_BLOCKS = 7  # where Figure 3 no longer fits one row
_GENERATOR = '<meta name="generator" content="orthores">'


def write_report(
    folder: str | Path, *, out: str | Path | None = None, summary: Summary | None = None
) -> Path:
    """Write the page, figures and tables for the runs under `folder`. Returns the page's path.

    Args:
        folder: A sweep, a folder of runs or one run, finished or not.
        out: Where to write. The default is `report` inside `folder`.
        summary: Which validations stand for a run, in place of the study's or the task's choice.
    """
    root = Path(folder).expanduser()
    comparison = read_comparison(root, summary=summary)
    return write_comparison(comparison, Path(out or root / "report").expanduser())


def write_comparison(comparison: Comparison, out: Path) -> Path:
    page = out / "index.html"
    try:
        out.mkdir(parents=True, exist_ok=True)
        earlier = _files_of(page)
        with style.drawing(), warnings.catch_warnings():
            # A name in a script that the font lacks is still right on the page and in the tables.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            items = save_all(contents(comparison), out)
        if lines := code_difference(comparison.versions):
            items.append(_save_code(lines, out))
        found = verdicts(comparison)
        answers = [asdict(verdict) | {"sentence": verdict.sentence} for verdict in found]
        write_json(out / "verdict.json", answers)
        write_text(page, _render(comparison, found, items))
        for stale in earlier - {name for item in items for name in item["files"]}:
            (out / stale).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot write the report: {error.strerror}") from error
    return page


def contents(comparison: Comparison) -> Iterator[Plot | Table]:
    """In their order of use, and one at a time, so that few groups' curves are ever in memory."""
    groups, suffixes = comparison.groups, file_suffixes(comparison.groups)
    is_short = sum(len(group.arms) for group in groups) <= _MAX_ARMS_IN_A_PLOT
    if is_short and (gaps := differences("differences", groups, Sheet())):
        yield gaps
    first_streams = read_streams(groups[0])
    yield from _figure3(groups[0], "", first_streams)
    yield score_table(comparison)
    held_out = held_out_table(comparison)
    if held_out.rows:
        yield held_out
    yield from _grid_figures(groups)
    ladders = find_ladders(groups)
    for ladder, suffix in zip(ladders, file_suffixes([one.whole for one in ladders]), strict=True):
        yield from ladder_contents(suffix, ladder)
    yield from study_tables(comparison)
    for make in cost_table, other_scores_table, class_table, stability_table:
        table = make(comparison)
        if table.rows:
            yield table
    for group, suffix in zip(groups, suffixes, strict=True):
        streams = read_streams(group) if suffix else first_streams
        yield from _figure3(group, suffix, streams) if suffix else ()
        yield from _group_contents(group, suffix, streams)
    yield from sensitivity_contents(comparison)
    features = representation_table(comparison)
    if features.rows:
        yield features
    yield arm_table(comparison)
    yield run_table(comparison)


def _figure3(group: Group, suffix: str, streams: list[ArmStream]) -> Iterator[Plot]:
    if streams:
        yield figure3(f"figure3{suffix}", Sites(group, streams, site_names(streams)))


def _grid_figures(groups: list[Group]) -> Iterator[Plot]:
    if len(groups) < 2:
        return
    for key in numeric_axes(groups):
        with suppress(InputError):  # its points form no lines
            if plot := grid_figure(f"grid_{key.replace('.', '_')}", groups, Sheet(8), key):
                yield plot


def file_suffixes(groups: list[Group]) -> list[str]:
    """For the names of each group's files. The first has none."""
    suffixes: list[str] = []
    for index, group in enumerate(groups):
        suffix = "_" + re.sub(r"[^a-z0-9=+-]+", "_", group.name.lower())[:80] if index else ""
        while suffix in suffixes:
            suffix += f"_{index}"
        suffixes.append(suffix)
    return suffixes


def _group_contents(group: Group, suffix: str, streams: list[ArmStream]) -> Iterator[Plot | Table]:
    yield from tuning_contents(suffix, group)
    yield from option_plots(suffix, group)
    if curves := curve_figure(f"curves{suffix}", group):
        yield curves
    if streams:
        sites = Sites(group, streams, site_names(streams))
        found = [(stream.arm, stream.transitions) for stream in streams]
        yield transition_table(f"transitions{suffix}", group, found)
        if len(sites.blocks) > 1:
            yield against_depth(f"depth{suffix}", sites, Sheet())
        if len(sites.blocks) >= _HEAT_MAP_FROM_BLOCKS:
            wide = Sheet(max(WIDTHS["page"], 1.8 * len(streams)))
            yield heat_map(f"heatmap{suffix}", sites, wide)
        yield branch_figure(f"branch_parts{suffix}", sites)
        yield from statistic_figures(suffix, group, streams)
        yield from weight_figures(suffix, group, streams)
        if learned := learned_figure(f"learned{suffix}", group, streams):
            yield learned
    if gradients := gradient_figure(f"gradients{suffix}", group):
        yield gradients


def _save_code(lines: str, out: Path) -> dict[str, Any]:
    write_text(out / "code.diff", lines)
    caption = "The edited files, from each version to the next."
    if len(lines) > _MAX_CODE_CHARACTERS:
        caption += f" Only the first {_MAX_CODE_CHARACTERS:,} characters are shown here."
    shown = lines[:_MAX_CODE_CHARACTERS]
    return {
        "title": "Versions of the code",
        "caption": caption,
        "text": shown,
        "files": ["code.diff"],
    }


def _render(comparison: Comparison, found: list[Verdict], items: list[dict[str, Any]]) -> str:
    source = files("orthores.reports").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    statuses = [run.status for _, arm in comparison.arms() for run in arm.runs]
    return environment.from_string(source).render(
        title=comparison.title,
        total=len(statuses),
        statuses={status: statuses.count(status) for status in sorted(set(statuses))},
        overrides=comparison.overrides,
        warnings=comparison.all_warnings(),
        verdicts=found,
        items=items,
    )


def _files_of(page: Path) -> set[str]:
    """What the earlier report wrote. A figure that it alone had must not pass for a new one."""
    if not page.exists():
        return set()
    text = page.read_text(encoding="utf-8", errors="replace")
    if _GENERATOR not in text:
        raise InputError(f"{page} is not a report and would be overwritten; choose another folder")
    return set(re.findall(r'<a class="file" href="([\w=+-]+\.\w+)"', text))
