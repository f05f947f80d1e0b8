"""`report`, `figure`, `table` and `status`: the commands that read a folder of runs."""

import io
import shlex
import sys
from collections import Counter
from pathlib import Path

from tqdm import tqdm

from orthores.cli.arguments import Arguments
from orthores.scores import Summary
from orthores.studies.status import RunStatus, read_statuses, seconds_left_in_all

_SUMMARY_HELP = "last, best or best5: the validations that stand for a run (default: the study's)"
_SPLIT_HELP = "val (the default), test, or another set of the table of held-out scores"


def report(argv: list[str]) -> int:
    parser = Arguments("report", "Write a page, figures and tables for runs, finished or not.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep, runs or one run")
    parser.add_argument("--out", type=Path, help="where to write (default: DIR/report)")
    parser.add_argument("--summary", help=_SUMMARY_HELP)
    options = parser.parse_args(argv)
    tolerate_any_text()
    report_on(options.folder.expanduser(), options.out, options.summary)
    return 0


def figure(argv: list[str]) -> int:
    parser = Arguments("figure", "Draw one figure for a paper, and print its caption.")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a sweep, runs or one run")
    add(
        "kind",
        metavar="KIND",
        help="steps, depth or heatmap for stream statistics; differences, time, loss, tuning, "
        "ladder or grid for scores",
    )
    add("--out", type=Path, help="a .pdf, .svg or .png file (default: DIR/figures/KIND.pdf)")
    add("--setting", help="the grid point, if there are several")
    add("--arms", nargs="+", default=(), help="the arms to draw, in this order (default: all)")
    add("--labels", nargs="+", default=(), help="a name to print for each of --arms")
    add("--blocks", nargs="+", type=int, default=(), help="(default: all, or three for steps)")
    add("--site_kinds", nargs="+", default=(), help="such as attn or mlp (default: all)")
    add("--statistics", nargs="+", default=(), help="(default: x_norm_sq cos)")
    add("--step", type=int, help="for depth (default: the last)")
    add("--score", help="(default: the deciding score, or for loss the training loss)")
    add("--against", help="for loss: steps (the default) or tokens; for grid: an option")
    add("--split", default="val", help=_SPLIT_HELP)
    add("--summary", help=_SUMMARY_HELP)
    add("--width", default="column", help="inches, column (3.25, the default) or page (6.75)")
    add("--height", type=float, help="inches (default: what the panels need)")
    add("--font_size", type=float, default=8, help="points (default: 8)")
    options = parser.parse_args(argv)
    options.out = options.out or options.folder / "figures" / f"{options.kind}.pdf"

    from orthores.reports import draw_figure

    tolerate_any_text()
    print(f"{draw_figure(**vars(options)).get_label()}\n\nFigure: {options.out}")
    return 0


def table(argv: list[str]) -> int:
    parser = Arguments("table", "Write one table for a paper, with the settings or sizes across.")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a sweep, runs or one run")
    add("--out", type=Path, help="a .tex, .md or .csv file (default: DIR/figures/table.tex)")
    add(
        "--columns",
        nargs="+",
        default=("score", "difference"),
        help="of score, difference, parameters, flops, time and memory (default: the first two)",
    )
    add("--settings", nargs="+", default=(), help="the grid points or rungs (default: all)")
    add("--arms", nargs="+", default=(), help="the rows, in this order (default: all)")
    add("--labels", nargs="+", default=(), help="a name to print for each of --arms")
    add("--score", help="(default: the deciding score)")
    add("--split", default="val", help=_SPLIT_HELP)
    add("--summary", help=_SUMMARY_HELP)
    options = parser.parse_args(argv)
    options.out = options.out or options.folder / "figures" / "table.tex"

    from orthores.reports import write_table

    tolerate_any_text()
    print(f"{write_table(**vars(options))}\nTable: {options.out}")
    return 0


def status(argv: list[str]) -> int:
    parser = Arguments("status", "Show each run's state, step, latest score and time left.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="a sweep, runs or one run")
    root = parser.parse_args(argv).folder.expanduser()
    tolerate_any_text()
    statuses, warnings = read_statuses(root)
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    lines = [("Run", "State", "Step", "Latest score", "Time left")]
    lines += [_cells(run, root) for run in statuses]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    counts = Counter(run.state for run in statuses)
    print("\n" + ", ".join(f"{count} {state}" for state, count in counts.items()))
    if len(statuses) > 1 and (left := seconds_left_in_all(statuses)):
        running = max(1, counts["running"])
        print(f"About {tqdm.format_interval(left)} left in all, with {running} at a time")
    return 0


def _cells(status: RunStatus, root: Path) -> tuple[str, str, str, str, str]:
    name = root.resolve().name if status.folder == root else str(status.folder.relative_to(root))
    return (
        name if name.isprintable() else repr(name),
        status.state,
        "-" if status.step is None else f"{status.step}/{status.total_steps}",
        status.score or "-",
        "-" if status.seconds_left is None else tqdm.format_interval(status.seconds_left),
    )


def tolerate_any_text() -> None:
    """Tables hold ± and users' names, which a narrow locale could not print."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")


def report_on(folder: Path, out: Path | None = None, summary: Summary | None = None) -> None:
    from orthores.reports.discovery import read_comparison
    from orthores.reports.held_out import held_out_table
    from orthores.reports.ladder import find_ladders, ladder_table
    from orthores.reports.report import write_comparison
    from orthores.reports.score_tables import score_table
    from orthores.reports.table import to_terminal
    from orthores.reports.verdict import verdicts

    comparison = read_comparison(folder, summary=summary)
    page = write_comparison(comparison, (out or folder / "report").expanduser())
    for warning in comparison.all_warnings():
        print(f"warning: {warning}", file=sys.stderr)
    for note in comparison.notes():
        print(f"note: {note}", file=sys.stderr)
    print(f"\n{to_terminal(score_table(comparison))}\n")
    held_out = held_out_table(comparison)
    if held_out.rows:
        print(f"{to_terminal(held_out)}\n")
    for ladder in find_ladders(comparison.groups):
        if ladder.score and (advantages := ladder_table("", ladder, ladder.score)).rows:
            print(f"{advantages.title}\n{to_terminal(advantages)}\n")
    print(f"Report:      {page}")
    print(f"TensorBoard: {shlex.join(['tensorboard', '--logdir', str(folder)])}")
    if found := verdicts(comparison):
        print("\n" + "\n".join(verdict.sentence for verdict in found))
