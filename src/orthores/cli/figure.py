"""`figure DIR KIND`: one figure at a paper's size."""

from pathlib import Path

from orthores.cli.arguments import Arguments
from orthores.cli.report import tolerate_any_text


def main(argv: list[str]) -> int:
    parser = Arguments("figure", "Draw one figure for a paper, and print its caption.")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a sweep, runs or one run")
    add(
        "kind",
        metavar="KIND",
        help="steps, depth or heatmap for stream statistics; differences or time for scores",
    )
    add("--out", type=Path, help="a .pdf, .svg or .png file (default: DIR/figures/KIND.pdf)")
    add("--setting", help="the grid point, if there are several")
    add("--arms", nargs="+", default=(), help="the arms to draw, in this order (default: all)")
    add("--labels", nargs="+", default=(), help="a name to print for each of --arms")
    add("--blocks", nargs="+", type=int, default=(), help="(default: all, or three for steps)")
    add("--site_kinds", nargs="+", default=(), help="such as attn or mlp (default: all)")
    add("--statistics", nargs="+", default=(), help="(default: x_norm_sq cos)")
    add("--step", type=int, help="for depth (default: the last)")
    add("--score", help="for differences and time (default: the deciding score)")
    add("--width", default="column", help="inches, column (3.25, the default) or page (6.75)")
    add("--height", type=float, help="inches (default: what the panels need)")
    add("--font_size", type=float, default=8, help="points (default: 8)")
    options = parser.parse_args(argv)
    options.out = options.out or options.folder / "figures" / f"{options.kind}.pdf"

    from orthores.reports import draw_figure

    tolerate_any_text()
    print(f"{draw_figure(**vars(options)).get_label()}\n\nFigure: {options.out}")
    return 0
