"""Each site's transition point on its norm curve in TensorBoard, while the run goes on.

A mark is a level line from step 0 to the point. TensorBoard drops what a tag held from the step at
which it is written again, so a new line replaces the old one, and smoothing leaves it in place.
"""

import re
from collections import defaultdict
from collections.abc import Mapping

from lightning.pytorch import Trainer

from orthores.training.tensorboard_pages import MARK, tensorboards
from orthores.transition import Transition, find_transition

Norms = dict[str, dict[int, float]]  # each site's `x_norm_sq` by step

_NORM_TAG = "x_norm_sq/"
_LOOKS_A_DOUBLING = 100  # of a long curve, since each look reads all of it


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
            if _points_looked_at(len(curve)) == len(curve):
                before, self._shown[site] = self._shown.get(site), _latest_look(curve)
                if _place(before) != _place(self._shown[site]):
                    moved[site] = self._shown[site]
        self._draw(trainer, moved)

    def finish(self, trainer: Trainer) -> dict[str, Transition | None]:
        """Draw and return the final points, and put a table of them on the Text page."""
        points = {
            site: find_transition(list(c), list(c.values())) for site, c in self._norms.items()
        }
        self._draw(trainer, {site: at for site, at in points.items() if at or self._shown[site]})
        rows = ["| Site | Step | Squared norm | Fall after it |", "|---|---|---|---|"]
        for site, at in points.items():
            name = re.sub(r"[\\`*_|\[\]]", r"\\\g<0>", site)  # the page is Markdown
            cells = f"{at.step} | {at.value:.4g} | {at.fall:.1%}" if at else "none | |"
            rows.append(f"| {name} | {cells} |")
        for board in tensorboards(trainer):
            board.experiment.add_text("transition_points", "\n".join(rows), trainer.global_step)
            board.experiment.close()
        return points

    def _draw(self, trainer: Trainer, points: Mapping[str, Transition | None]) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for site, point in points.items():
            # A withdrawn mark shrinks to the curve's first point.
            step, value = _place(point) or (0, next(iter(self._norms[site].values())))
            by_step[0][f"{MARK}/{site}"] = by_step[step][f"{MARK}/{site}"] = value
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
