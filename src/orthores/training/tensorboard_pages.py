"""TensorBoard's pages: the stream statistics in Figure 3's layout, with their transition points.

A mark is a level line from step 0 to the point. TensorBoard drops what a tag held from the step at
which it is written again, so a new line replaces the old one, and smoothing leaves it in place.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard.summary import custom_scalars
from tqdm import tqdm

from orthores.compat import write_summary
from orthores.residual.probe import BASIC_BY_PART, CAUSAL_PARTS, CLASS_PARTS, LATER_CALL, WEIGHTS
from orthores.residual.site import ResidualSite
from orthores.residual.update import Update
from orthores.training.monitor import log_to_all
from orthores.transition import MIN_POINTS, Transition, find_transition

MARK = "transition"  # the tag of a site's mark is `transition/SITE`

_PANELS = {
    "x_norm_sq": "Stream norm ‖x‖²",
    "cos": "cos(x, f)",
    "f_par_norm_sq": "Parallel part ‖f∥‖²",
    "f_perp_norm_sq": "Perpendicular part ‖f⊥‖²",
}
_NORM_TITLE = f"{_PANELS['x_norm_sq']}, with a line to its transition"
_KINDS = {"mlp": "MLP", "attn": "attention", "conv": "convolution"}  # in Figure 3's order

Norms = dict[str, dict[int, float]]  # each site's `x_norm_sq` by step

_NORM_TAG = "x_norm_sq/"
_LOOKS_A_DOUBLING = 100  # of a long curve, since each look reads all of it


def tensorboards(trainer: Trainer) -> list[TensorBoardLogger]:
    boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    return boards if trainer.is_global_zero else []


def add_stream_page(trainer: Trainer, sites: Sequence[ResidualSite], further: list[str]) -> None:
    """A Custom Scalars row for each statistic and kind of site, with a chart for each block."""
    apart = {
        "class token": (CLASS_PARTS, [site for site in sites if site.info.prefix_tokens]),
        "first token": (CAUSAL_PARTS, [site for site in sites if site.info.causal]),
    }
    layout: dict[str, dict[str, Any]] = {}
    for name, title in (_PANELS | {name: name for name in further}).items():
        if name == "x_norm_sq":
            layout |= _rows(_NORM_TITLE, f"({name}|{MARK})", sites)
        else:
            layout |= _rows(title, re.escape(name), sites)
    for name in *BASIC_BY_PART, *further:
        for token, (parts, its_sites) in apart.items():
            title = f"{_PANELS.get(name, name)}, {token} and the others"
            layout |= _rows(title, rf"{re.escape(name)}\.({'|'.join(parts)})", its_sites)
    owners: dict[str, list[ResidualSite]] = {}
    for site in sites:
        for name, _ in site.update.named_parameters():
            owners.setdefault(f"policy_{name}", []).append(site)
    for name, its_sites in owners.items():
        layout |= _rows(name, rf"{re.escape(name)}(\.min|\.max|\.\d+)?", its_sites)
    weighing = [site for site in sites if _has_readings(site)]
    layout |= _rows("Read, mixing and write weights", rf"{WEIGHTS}\w+(\.\d+)+", weighing)
    for board in tensorboards(trainer):
        write_summary(board.experiment, _with_figure3_open(layout), None)


def _with_figure3_open(rows: dict[str, dict[str, Any]]) -> Summary:
    """The other rows start closed, since a browser takes long to draw a hundred charts."""
    summary: Summary = custom_scalars(rows)
    stored = summary.value[0].tensor.string_val
    layout = Layout.FromString(stored[0])
    for row in layout.category:
        row.closed = not row.title.startswith((f"{_NORM_TITLE}:", f"{_PANELS['cos']}:"))
    stored[0] = layout.SerializeToString()
    return summary


def _has_readings(site: ResidualSite) -> bool:
    return type(site.carrier).readings is not Update.readings


def _rows(title: str, pattern: str, sites: Sequence[ResidualSite]) -> dict[str, dict[str, Any]]:
    """For each kind of site, a chart for each site, of the statistics that match `pattern`."""
    infos, rows = [site.info for site in sites], {}
    for kind in dict.fromkeys([*_KINDS, *(info.kind for info in infos)]):
        charts = {
            info.name: ["Multiline", [f"^{pattern}/{re.escape(info.name)}({LATER_CALL})?$"]]
            for info in infos
            if info.kind == kind
        }
        if charts:
            rows[f"{title}: {_KINDS.get(kind, kind)}"] = charts
    return rows


def averages_weights(trainer: Trainer) -> bool:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return any(isinstance(c, WeightAveraging | StochasticWeightAveraging) for c in callbacks)


def note_averaging(trainer: Trainer) -> None:
    """On the console, on the Text page and for the report."""
    note = "Stream statistics come from the weights being trained, not from their running average."
    if trainer.is_global_zero:
        tqdm.write(note)
    if trainer.global_step == 0:
        for board in tensorboards(trainer):
            board.experiment.add_text("stream_weights", note, 0)
        log_to_all(trainer, {"stream/before_averaging": 1}, 0)


class TransitionMarks:
    def __init__(self, norms: Norms | None = None) -> None:
        self._norms = norms or {}
        self._shown = {site: _latest_look(curve) for site, curve in self._norms.items()}

    def add(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """Take one step's statistics, and move the marks that they change."""
        step, moved = trainer.global_step, {}
        for tag, value in values.items():
            site = tag.removeprefix(_NORM_TAG)
            # A curve that lacks its start would give a wrong point.
            if site == tag or (site not in self._norms and step > 0):
                continue
            curve = self._norms.setdefault(site, {})
            while curve and next(reversed(curve)) >= step:  # training went back to a checkpoint
                curve.popitem()
            curve[step] = value
            if len(curve) >= MIN_POINTS and _points_looked_at(len(curve)) == len(curve):
                before, self._shown[site] = self._shown.get(site), _latest_look(curve)
                if _place(before) != _place(self._shown[site]):
                    moved[site] = self._shown[site]
        self._draw(trainer, moved)

    def finish(self, trainer: Trainer) -> dict[str, Transition | None]:
        """Draw and return the final points, and put a table of them on the Text page."""
        points = {
            site: find_transition(list(c), list(c.values())) for site, c in self._norms.items()
        }
        self._draw(
            trainer,
            {site: at for site, at in points.items() if at or self._shown.get(site)},
            is_final=True,
        )
        rows = ["| Site | Step | Squared norm | Fall after it |", "|---|---|---|---|"]
        for site, at in points.items():
            name = re.sub(r"[\\`*_|\[\]]", r"\\\g<0>", site)  # the page is Markdown
            cells = f"{at.step} | {at.value:.4g} | {at.fall:.1%}" if at else "none | |"
            rows.append(f"| {name} | {cells} |")
        for board in tensorboards(trainer):
            board.experiment.add_text("transition_points", "\n".join(rows), trainer.global_step)
            board.experiment.close()
        return points

    def _draw(
        self, trainer: Trainer, points: Mapping[str, Transition | None], is_final: bool = False
    ) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for site, point in points.items():
            # A withdrawn mark shrinks to the curve's first point.
            step, value = _place(point) or (0, next(iter(self._norms[site].values())))
            # TensorBoard cuts a chart's highest twentieth off, unless as many points lie there.
            count = len(self._norms[site]) if is_final else 2
            for at in np.linspace(0, step, max(count, 2)).astype(int).tolist():
                by_step[at][f"{MARK}/{site}"] = value
        for board in tensorboards(trainer):
            for step in sorted(by_step):
                board.log_metrics(by_step[step], step)


def _points_looked_at(count: int) -> int:
    """A function of the count alone, so that a continued run draws what an unbroken one does."""
    interval = 1 << max(0, (count // _LOOKS_A_DOUBLING).bit_length() - 1)
    return count - count % interval


def _latest_look(curve: dict[int, float]) -> Transition | None:
    count = _points_looked_at(len(curve))
    return find_transition(list(curve)[:count], list(curve.values())[:count])


def _place(point: Transition | None) -> tuple[int, float] | None:
    return (point.step, point.value) if point else None
