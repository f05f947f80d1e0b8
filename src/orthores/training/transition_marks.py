"""Each site's transition point on its norm curve in TensorBoard, while the run goes on.

A mark is a level line from step 0 to the point. TensorBoard drops what a tag held from the step at
which it is written again, so a new line replaces the old one, and smoothing leaves it in place.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from lightning.pytorch import Trainer

from orthores.training.tensorboard_pages import MARK, tensorboards
from orthores.transition import Transition, find_transition

Norms = dict[str, dict[int, float]]  # each site's `x_norm_sq` by step

_NORM_TAG = "x_norm_sq/"


class TransitionMarks:
    def __init__(self, norms: Norms | None = None) -> None:
        self._norms = norms or {}
        self.points = {site: _find(curve) for site, curve in self._norms.items()}

    def add(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """Take one step's statistics, and move the marks that they change."""
        moved = []
        for tag, value in values.items():
            site = tag.removeprefix(_NORM_TAG)
            # A curve that lacks its start would give a wrong point.
            if site != tag and (site in self._norms or trainer.global_step == 0):
                self._norms.setdefault(site, {})[trainer.global_step] = value
                before, self.points[site] = self.points.get(site), _find(self._norms[site])
                if _place(before) != _place(self.points[site]):
                    moved.append(site)
        self._draw(trainer, moved)

    def finish(self, trainer: Trainer) -> None:
        """The final marks, and a table of them on the Text page."""
        self._draw(trainer, [site for site, point in self.points.items() if point])
        rows = ["| Site | Step | Squared norm | Fall after it |", "|---|---|---|---|"]
        for site, at in self.points.items():
            name = re.sub(r"[\\`*_|\[\]]", r"\\\g<0>", site)  # the page is Markdown
            cells = f"{at.step} | {at.value:.4g} | {at.fall:.1%}" if at else "none | |"
            rows.append(f"| {name} | {cells} |")
        for board in tensorboards(trainer):
            board.experiment.add_text("transition_points", "\n".join(rows), trainer.global_step)
            board.experiment.close()

    def _draw(self, trainer: Trainer, sites: Iterable[str]) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for site in sites:
            # A withdrawn mark shrinks to the curve's first point.
            step, value = _place(self.points[site]) or (0, next(iter(self._norms[site].values())))
            by_step[0][f"{MARK}/{site}"] = by_step[step][f"{MARK}/{site}"] = value
        for board in tensorboards(trainer):
            for step in sorted(by_step):
                board.log_metrics(by_step[step], step)


def _find(curve: dict[int, float]) -> Transition | None:
    return find_transition(list(curve), list(curve.values()))


def _place(point: Transition | None) -> tuple[int, float] | None:
    return (point.step, point.value) if point else None
