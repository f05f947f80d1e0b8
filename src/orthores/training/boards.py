"""TensorBoard pages: Figure 3's layout, and the transition points."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import TensorBoardLogger

from orthores.residual.policy import SiteInfo

__all__: list[str] = []

_PANELS = {
    "x_norm_sq": "Stream norm ‖x‖²",
    "cos": "cos(x, f)",
    "f_par_norm_sq": "Parallel part ‖f∥‖²",
    "f_perp_norm_sq": "Perpendicular part ‖f⊥‖²",
}
_KINDS = {"mlp": "MLP", "attn": "attention", "conv": "convolution"}  # in Figure 3's order


def _writers(trainer: Trainer) -> list[Any]:
    boards = [logger for logger in trainer.loggers if isinstance(logger, TensorBoardLogger)]
    return [board.experiment for board in boards] if trainer.is_global_zero else []


def add_figure3_page(trainer: Trainer, sites: Sequence[SiteInfo]) -> None:
    """A Custom Scalars row for each statistic and kind of site, with a chart for each block."""
    layout: dict[str, dict[str, Any]] = {}
    for statistic, title in _PANELS.items():
        prefixes = [statistic, "transition"] if statistic == "x_norm_sq" else [statistic]
        for kind in dict.fromkeys([*_KINDS, *(site.kind for site in sites)]):
            charts = {
                site.name: ["Multiline", [f"^{p}/{re.escape(site.name)}$" for p in prefixes]]
                for site in sites
                if site.kind == kind
            }
            if charts:
                layout[f"{title}: {_KINDS.get(kind, kind)}"] = charts
    for writer in _writers(trainer):
        writer.add_custom_scalars(layout)


def add_transitions(trainer: Trainer, transitions: Mapping[str, dict[str, Any] | None]) -> None:
    """A dot on each stream norm chart, and a table on the Text page."""
    rows = ["| Site | Step | Squared norm | Fall after it |", "|---|---|---|---|"]
    for site, found in transitions.items():
        cells = "none | |" if found is None else "{step} | {value:.4g} | {fall:.1%}".format(**found)
        rows.append(f"| {site} | {cells} |")
    for writer in _writers(trainer):
        writer.add_text("transition_points", "\n".join(rows), trainer.global_step)
        for site, found in transitions.items():
            if found is not None:
                writer.add_scalar(f"transition/{site}", found["value"], found["step"])
        writer.close()
