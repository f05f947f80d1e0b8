"""Tables, their words for a score, and their file formats, in which a user's name stays text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from orthores.scores import Score

BLANK = "–"
BETTER = {"min": "lower", "max": "higher"}
SUMMARIES = {"best": "best", "best5": "mean of the five best", "last": "last"}

_ARROWS = {"min": "↓", "max": "↑"}
_MEANINGS = {
    "best": "the {} of a run's best validation",
    "best5": "the mean {} of a run's five best validations",
    "last": "the {} of a run's last validation",
}

_LATEX_ROWS = 40
# pdfLaTeX knows none of these, and arms get named after them.
_SYMBOLS = {
    **{"α": "alpha", "β": "beta", "γ": "gamma", "δ": "delta", "ε": "varepsilon", "η": "eta"},
    **{"θ": "theta", "λ": "lambda", "μ": "mu", "π": "pi", "ρ": "rho", "σ": "sigma", "τ": "tau"},
    **{"Δ": "Delta", "≤": "le", "≥": "ge", "≈": "approx", "⊥": "perp", "∥": "parallel"},
}
_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as options of the line break before them.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "−": "$-$",
    "–": "--",
    "→": r"$\rightarrow$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    **{char: f"$\\{name}$" for char, name in _SYMBOLS.items()},
}


@dataclass(frozen=True)
class Value:
    """Rounded text for people, and the full numbers for CSV, where each part is a column."""

    text: str
    parts: Mapping[str, float | str | None] = field(default_factory=dict)
    latex: str = ""  # for a formula of ours, in place of the text
    reason: str = ""  # why there is no number


Cell = str | int | Value


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    caption: str
    rows: list[dict[str, Cell]]
    csv_only: tuple[str, ...] = ()  # columns for which a page has no room

    @property
    def narrowed(self) -> "Table":
        rows = [{k: v for k, v in row.items() if k not in self.csv_only} for row in self.rows]
        return replace(self, rows=rows)

    @property
    def columns(self) -> list[str]:
        """Those with something in them."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name, "") != "" for row in self.rows)]

    @property
    def numeric(self) -> list[bool]:
        return [any(not isinstance(row.get(c, ""), str) for row in self.rows) for c in self.columns]

    @property
    def cells(self) -> list[list[Cell]]:
        columns = self.columns
        return [[row.get(name, "") for name in columns] for row in self.rows]

    @property
    def texts(self) -> list[list[str]]:
        return [[_text(cell) for cell in row] for row in self.cells]


def signed(number: float, spec: str) -> str:
    return format(number, spec).replace("-", "−")


def number(value: float | None, spec: str) -> Value:
    return Value(BLANK if value is None else signed(value, spec), {"": value})


def absent(reason: str, *parts: str) -> Value:
    """The reason stands where the number would be."""
    return Value(f"none: {reason}", dict.fromkeys(parts), reason=reason)


def noted(value: Value, note: str, **parts: float | str) -> Value:
    return replace(value, text=f"{value.text} ({note})", parts={**value.parts, **parts})


def mean_and_std(values: Iterable[float], spec: str = ".2f", *, empty: str = BLANK) -> Value:
    """The deviation is the sample's, with n - 1. One value has none."""
    sample = np.array(list(values), dtype=np.float64)
    if not len(sample):
        return Value(empty, {"mean": None, "std": None})
    mean, std = float(sample.mean()), float(sample.std(ddof=1)) if len(sample) > 1 else None
    text = signed(mean, spec) + ("" if std is None else f" ± {std:{spec}}")
    return Value(text, {"mean": mean, "std": std})


def to_terminal(table: Table) -> str:
    table = table.narrowed
    lines = [table.columns, *table.texts]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def to_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return f"| {' | '.join(map(_markdown, cells))} |"

    table = table.narrowed
    rule = "|" + "".join("--:|" if numeric else "---|" for numeric in table.numeric)
    lines = [line(table.columns), rule, *map(line, table.texts)]
    return "\n".join([f"**{_markdown(table.title)}.** {_markdown(table.caption)}", "", *lines, ""])


def to_latex(table: Table) -> str:
    """Floats that fit a page: LaTeX would let a long or wide table run off its edge."""
    table = table.narrowed
    texts = [[_latex_cell(cell) for cell in row] for row in table.cells]
    floats = []
    for start in range(0, len(texts) or 1, _LATEX_ROWS):
        caption = f"{table.title}, continued." if start else f"{table.title}. {table.caption}"
        floats.append(_latex_float(table, caption, texts[start : start + _LATEX_ROWS]))
    return "\n".join([r"% Needs \usepackage{booktabs}; graphicx shrinks a wide table", *floats])


def _latex_float(table: Table, caption: str, rows: list[list[str]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"    {' & '.join(cells)} \\\\"

    alignment = "".join("r" if numeric else "l" for numeric in table.numeric)
    lines = [
        r"\begin{table}",
        r"  \centering\small",
        rf"  \caption{{{_latex(caption)}}}",
        r"  \providecommand{\resizebox}[3]{#3}",
        r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"  \begin{{tabular}}{{{alignment}}}",
        r"    \toprule",
        line(map(_latex, table.columns)),
        r"    \midrule",
        *map(line, rows),
        r"    \bottomrule",
        r"  \end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join([*lines, ""])


def to_csv(table: Table) -> str:
    """Columns of numbers hold nothing else, so the reasons for their gaps stand in the last."""
    table = replace(table, rows=[row | {"Absent because": _reasons(row)} for row in table.rows])
    parts: dict[tuple[str, str], None] = {}
    for name in table.columns:
        for row in table.rows:
            if (cell := row.get(name, "")) != "":
                parts |= {(name, part): None for part in _parts(cell)}
    file = io.StringIO()
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_inert(f"{name} {part}".strip()) for name, part in parts)
    for row in table.rows:
        writer.writerow(_inert(_parts(row.get(name, "")).get(part)) for name, part in parts)
    return file.getvalue()


FORMATS = {"md": to_markdown, "csv": to_csv, "tex": to_latex}


def _reasons(row: Mapping[str, Cell]) -> str:
    reasons = (cell.reason for cell in row.values() if isinstance(cell, Value) and cell.reason)
    return "; ".join(dict.fromkeys(reasons))


def _parts(cell: Cell) -> Mapping[str, object]:
    return cell.parts if isinstance(cell, Value) else {"": cell}


def _text(cell: Cell) -> str:
    return " ".join((cell.text if isinstance(cell, Value) else str(cell)).split())


def _markdown(text: str) -> str:
    # An underscore inside a word and a bracket that opens no link mean nothing, so they stay.
    special = r"[\\`*|<>&$~]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])"
    return re.sub(special, lambda match: f"\\{match[0]}", " ".join(text.split()))


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))


def _latex_cell(cell: Cell) -> str:
    return cell.latex if isinstance(cell, Value) and cell.latex else _latex(_text(cell))


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    risky = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def with_arrow(score: Score | None) -> str:
    """The label, and an arrow that points to the better side."""
    return f"{score.label} {_ARROWS[score.mode]}" if score else ""


def number_format(score: Score) -> str:
    return f".{score.decimals}f"


def score_note(scores: Sequence[Score], *, spread: bool = True) -> str:
    """The caption of a table of these scores. `spread` explains cells of the form a ± b."""
    meanings = [
        f"{_MEANINGS[score.summary].format(score.label)} ({BETTER[score.mode]} is better)"
        for score in scores
    ]
    note = f"A score is {', or '.join(meanings)}. " if scores else ""
    if any(score.summary != "last" for score in scores):
        note += "The best validations are selected on the data that they are measured on. "
    return f"{note}Mean ± standard deviation over finished runs." if spread else note
