"""`inspect`: what each site does in a finished model, or in each run of a sweep."""

from pathlib import Path

from orthores.analysis.inspecting import MAX_EXAMPLES, MAX_TOKENS, inspect_with
from orthores.analysis.removing import REMOVALS
from orthores.cli.arguments import Arguments
from orthores.cli.report import tolerate_any_text
from orthores.config.layers import read_arguments
from orthores.config.reading import parse_yaml
from orthores.reports.table import Cell, Table, number, to_terminal


def main(args: list[str]) -> int:
    parser = Arguments(
        "inspect",
        "Measure each site of a finished model. --config, --data.* and --task options, as for "
        "validate, choose the data, which an export or a pretrained model needs.",
    )
    add = parser.add_argument
    add(
        "--ckpt_path",
        nargs="+",
        default=[],
        metavar="SOURCE",
        help="a checkpoint, an export, hf/NAME, timm/NAME, or any runs and sweeps; these may also "
        "be the first words",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="for the table and the figure")
    add(
        "--max_examples",
        type=int,
        help=f"the most validation examples to score (default: {MAX_EXAMPLES}, or the windows "
        f"of {MAX_TOKENS:,} tokens if those are fewer)",
    )
    add("--score", help="the name of a score (default: the deciding one)")
    add("--stream.statistics", dest="statistics", default="[]", help="as for fit, beside the run's")
    add("--depth_probes", action="store_true", help="also compare, skip and swap pairs of blocks")
    is_named = args and not args[0].startswith("-")
    given, flags = parser.parse_known_args(["--ckpt_path", *args] if is_named else args)
    statistics = parse_yaml(given.statistics, "--stream.statistics")
    tolerate_any_text()
    table = inspect_with(
        given.ckpt_path,
        read_arguments(flags),
        given.out,
        given.max_examples,
        given.score,
        statistics,
        given.depth_probes,
    )
    if "arm" not in table:
        shown = "score", *REMOVALS, "lens", "grad_norm", "effective_rank"
        rows: dict[str, dict[str, Cell]] = {}
        for site, name, value in table[table["statistic"].isin(shown)].to_numpy():
            rows.setdefault(site, {"site": site})[name] = number(value, ".5g")
        print(f"\n{to_terminal(Table('', '', '', list(rows.values())))}")
    print(f"\nTable:  {given.out / 'inspection.csv'}\nFigure: {given.out / 'inspection.png'}")
    return 0
