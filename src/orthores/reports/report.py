"""The report: which figures and tables a folder of runs gets, and their files."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from orthores.errors import InputError
from orthores.reports import style
from orthores.reports.comparison import Comparison, Group
from orthores.reports.discovery import read_comparison
from orthores.reports.held_out import held_out_table
from orthores.reports.ladder import find_ladders, ladder_contents
from orthores.reports.learned_figure import learned_figure
from orthores.reports.likeness import code_difference
from orthores.reports.paper.option_figures import option_plots
from orthores.reports.paper.study_tables import study_tables
from orthores.reports.representation import representation_table
from orthores.reports.score_figures import curve_figure, differences
from orthores.reports.score_tables import arm_table, other_scores_table, run_table, score_table
from orthores.reports.stability import gradient_figure, sensitivity_contents, stability_table
from orthores.reports.statistic_figures import statistic_figures
from orthores.reports.stream_figures import against_depth, branch_figure, figure3, heat_map
from orthores.reports.streams import Sites, read_streams, site_names
from orthores.reports.style import WIDTHS, Plot, Sheet
from orthores.reports.table import FORMATS, Table
from orthores.reports.transitions import transition_table
from orthores.reports.tuning import tuning_contents
from orthores.reports.weight_figure import weight_figures
from orthores.storage.files import atomic_file, write_text

_DPI = 160
_MAX_ARMS_IN_A_PLOT = 200
_MAX_CODE_CHARACTERS = 50_000
_HEAT_MAP_FROM_BLOCKS = 7  # where Figure 3 no longer fits one row
_GENERATOR = '<meta name="generator" content="orthores">'


def write_report(folder: str | Path, *, out: str | Path | None = None) -> Path:
    """Write the page, figures and tables for the runs under `folder`. Returns the page's path.

    Args:
        folder: A sweep, a folder of runs or one run, finished or not.
        out: Where to write. The default is `report` inside `folder`.
    """
    root = Path(folder).expanduser()
    return write_comparison(read_comparison(root), Path(out or root / "report").expanduser())


def write_comparison(comparison: Comparison, out: Path) -> Path:
    page = out / "index.html"
    try:
        out.mkdir(parents=True, exist_ok=True)
        earlier = _files_of(page)
        with style.drawing(), warnings.catch_warnings():
            # A name in a script that the font lacks is still right on the page and in the tables.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            items = [save_item(item, out) for item in contents(comparison)]
        if lines := code_difference(comparison.versions):
            items.insert(1, _save_code(lines, out))
        write_text(page, _render(comparison, items))
        for stale in earlier - {name for item in items for name in item["files"]}:
            (out / stale).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot write the report: {error.strerror}") from error
    return page


def contents(comparison: Comparison) -> Iterator[Plot | Table]:
    """One at a time, so that only one group's curves are ever in memory."""
    yield score_table(comparison)
    is_short = sum(len(group.arms) for group in comparison.groups) <= _MAX_ARMS_IN_A_PLOT
    if is_short and (gaps := differences("differences", comparison.groups, Sheet())):
        yield gaps
    ladders = find_ladders(comparison.groups)
    for ladder, suffix in zip(ladders, file_suffixes([one.whole for one in ladders]), strict=True):
        yield from ladder_contents(suffix, ladder)
    for make in held_out_table, other_scores_table, stability_table:
        if (table := make(comparison)).rows:
            yield table
    yield from sensitivity_contents(comparison)
    yield from study_tables(comparison)
    for group, suffix in zip(comparison.groups, file_suffixes(comparison.groups), strict=True):
        yield from _group_contents(group, suffix)
    if (features := representation_table(comparison)).rows:
        yield features
    yield arm_table(comparison)
    yield run_table(comparison)


def file_suffixes(groups: list[Group]) -> list[str]:
    """For the names of each group's files. The first has none."""
    suffixes: list[str] = []
    for index, group in enumerate(groups):
        suffix = "_" + re.sub(r"[^a-z0-9=+-]+", "_", group.name.lower())[:80] if index else ""
        while suffix in suffixes:
            suffix += f"_{index}"
        suffixes.append(suffix)
    return suffixes


def _group_contents(group: Group, suffix: str) -> Iterator[Plot | Table]:
    yield from tuning_contents(suffix, group)
    yield from option_plots(suffix, group)
    if streams := read_streams(group):
        sites = Sites(group, streams, site_names(streams))
        yield figure3(f"figure3{suffix}", sites)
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
    if curves := curve_figure(f"curves{suffix}", group):
        yield curves
    if gradients := gradient_figure(f"gradients{suffix}", group):
        yield gradients


def save_item(item: Plot | Table, out: Path) -> dict[str, Any]:
    """Write an item's files, and return what the page needs of it."""
    entry: dict[str, Any] = {"title": item.title, "caption": item.caption}
    if isinstance(item, Table):
        for extension, convert in FORMATS.items():
            write_text(out / f"{item.name}.{extension}", convert(item))
        return entry | {"table": item, "files": [f"{item.name}.{e}" for e in FORMATS]}
    if layout := item.figure.get_layout_engine():  # solved once for both files, as it is slow
        layout.execute(item.figure)
        item.figure.set_layout_engine(None)
    image = io.BytesIO()
    item.figure.savefig(image, format="png", dpi=_DPI)
    with atomic_file(out / f"{item.name}.png") as file:
        file.write(image.getvalue())
    with atomic_file(out / f"{item.name}.pdf") as file:
        item.figure.savefig(file, format="pdf", metadata={"CreationDate": None})
    return entry | {
        "image": base64.b64encode(image.getvalue()).decode(),
        "width": round(100 * item.figure.get_figwidth()),
        "files": [f"{item.name}.png", f"{item.name}.pdf"],
    }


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


def _render(comparison: Comparison, items: list[dict[str, Any]]) -> str:
    source = files("orthores.reports").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    statuses = [run.status for _, arm in comparison.arms() for run in arm.runs]
    return environment.from_string(source).render(
        title=comparison.title,
        total=len(statuses),
        statuses={status: statuses.count(status) for status in sorted(set(statuses))},
        overrides=comparison.overrides,
        warnings=comparison.all_warnings(),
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
