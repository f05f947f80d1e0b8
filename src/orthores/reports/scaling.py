"""Power laws of the loss against compute, and how much compute an arm saves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from orthores.errors import InputError

_FEWEST_RUNGS = 3
_RUNGS_FOR_A_FLOOR = 4  # three points would fit any floor
_NARROWEST_SPAN = 2  # of compute, from the first rung to the last
_POOR_FIT = 0.02  # of the loss; the ladder of Attention Residuals' paper is within a fifth of that
_HIGHEST_FLOOR = 0.99  # of the lowest loss


@dataclass(frozen=True)
class Law:
    """loss = floor + scale x compute^-exponent"""

    floor: float
    scale: float
    exponent: float

    def loss(self, compute: ArrayLike) -> np.ndarray:
        return self.floor + self.scale * np.power(compute, -self.exponent)

    def compute(self, loss: float) -> float:
        return float(np.power(self.scale / (loss - self.floor), 1 / self.exponent))


@dataclass(frozen=True)
class Advantage:
    """The baseline needs `ratio` times the arm's `compute` to reach `loss`.

    `low` and `high` bound the ratio. They come from leaving out each of the `units` in turn.
    """

    ratio: float
    low: float
    high: float
    compute: float
    loss: float
    units: str  # seeds or rungs, whichever gives the wider interval
    misfit: float  # the most by which a law misses the mean loss of a rung
    baseline_law: Law
    arm_law: Law


def compute_advantage(
    baseline: pd.DataFrame,
    arm: pd.DataFrame,
    *,
    compute: float | None = None,
    confidence: float = 0.95,
) -> Advantage:
    """How many times more compute the baseline needs for the arm's loss, with an interval.

    Each gets a power law of its own. From four rungs on, they share a fitted floor, since the
    loss that no model removes belongs to the data. Only the runs that both have count, paired by
    rung and seed. The interval is the wider of two jackknives: over seeds for their noise, and
    over rungs for what the laws miss. Laws that miss a rung by over 2% of the loss are refused.

    Args:
        baseline: A row for each run, with the columns `compute`, `loss` and `seed`. Runs of equal
            compute are a rung. Where they differ, as times do, name it in a column `rung`.
        arm: The same.
        compute: The arm's compute at which to compare, which may lie beyond the ladder. By
            default it is that of the lowest loss that both laws reach within their rungs.
        confidence: That of the interval.
    """
    tables = _paired(_checked(baseline, "baseline"), _checked(arm, "arm"), "rung" in arm)
    has_floor = min(map(_rung_count, tables)) >= _RUNGS_FOR_A_FLOOR
    theirs, ours = laws = _fitted(tables, has_floor)
    if min(law.exponent for law in laws) <= 0:
        raise InputError("the loss does not fall with compute, so no ratio follows")
    if compute is None:
        ends = [
            law.loss(t["compute"].agg(["min", "max"])) for law, t in zip(laws, tables, strict=True)
        ]
        if (lowest := max(map(min, ends))) > min(map(max, ends)):
            raise InputError("the two reach no loss in common, and a ratio would be extrapolated")
        compute = ours.compute(lowest)

    def log_ratio(laws: list[Law]) -> float:
        return float(np.log(laws[0].compute(float(laws[1].loss(compute))) / compute))

    def margin_over(unit: str) -> float:
        without = [
            log_ratio(_fitted([table[table[unit] != name] for table in tables], has_floor))
            for name in tables[0][unit].unique()
        ]
        freedom = len(without) - 1
        return scipy.stats.t.isf((1 - confidence) / 2, freedom) * np.sqrt(freedom * np.var(without))

    misses = (
        (table["loss"] - law.loss(table["compute"])).groupby(table["rung"]).mean().abs().max()
        for law, table in zip(laws, tables, strict=True)
    )
    loss, misfit = float(ours.loss(compute)), float(max(misses))
    if misfit > _POOR_FIT * min(table["loss"].min() for table in tables):
        raise InputError(f"the runs follow no power law, which misses a rung by {misfit:.2g}")
    has_seeds = tables[0].groupby("rung")["seed"].nunique().min() > 1
    with np.errstate(all="ignore"):
        margins = {unit: margin_over(unit) for unit in ("rung", "seed")[: 1 + has_seeds]}
        unit, middle = max(margins, key=lambda unit: margins[unit]), log_ratio(laws)
        ratio, low, high = np.exp([middle, middle - margins[unit], middle + margins[unit]]).tolist()
    if not np.isfinite([*margins.values(), high]).all():
        raise InputError("the laws depend so much on single runs that the ratio has no bounds")
    return Advantage(ratio, low, high, compute, loss, f"{unit}s", misfit, theirs, ours)


def _checked(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """With each run's rung."""
    if missing := [column for column in ("compute", "loss", "seed") if column not in table]:
        raise InputError(f"the {name} has no column {missing[0]}")
    numbers = table[["compute", "loss"]].astype(float)
    if not (np.isfinite(numbers) & (numbers > 0)).all(axis=None):
        raise InputError(f"the {name} has a compute or a loss that is not a number above 0")
    rungs = table.get("rung", numbers["compute"].rank(method="dense"))
    return numbers.assign(seed=table["seed"].to_numpy(), rung=rungs.to_numpy())


def _paired(baseline: pd.DataFrame, arm: pd.DataFrame, are_named: bool) -> list[pd.DataFrame]:
    """Unnamed rungs pair in their order, or by the nearest compute where one side lacks some."""
    fewer, more = sorted((baseline, arm), key=_rung_count)
    if not are_named and len(fewer) and _rung_count(fewer) < _rung_count(more):
        gaps = np.log(fewer["compute"].to_numpy()[:, None] / more["compute"].to_numpy())
        fewer["rung"] = more["rung"].to_numpy()[np.abs(gaps).argmin(axis=1)]
    keys = ["rung", "seed"]
    shared = baseline[keys].drop_duplicates().merge(arm[keys].drop_duplicates())
    tables = [table.merge(shared) for table in (baseline, arm)]
    if (count := _rung_count(tables[0])) < _FEWEST_RUNGS:
        raise InputError(f"{count} shared rung(s) are too few to tell; a law needs {_FEWEST_RUNGS}")
    span = min(table["compute"].max() / table["compute"].min() for table in tables)
    if span < _NARROWEST_SPAN:
        raise InputError(f"the rungs differ by a factor of {span:.2f}, which is too little to tell")
    return tables


def _rung_count(runs: pd.DataFrame) -> int:
    """The most that one seed has, since unnamed rungs of unequal times would count twice."""
    return max(runs.groupby("seed", dropna=False)["rung"].nunique(), default=0)


def _fitted(tables: list[pd.DataFrame], has_floor: bool) -> list[Law]:
    """By least squares in the logarithm of the loss."""
    points = [(table["compute"].to_numpy(), table["loss"].to_numpy()) for table in tables]

    def law(compute: np.ndarray, loss: np.ndarray, floor: float) -> Law:
        slope, start = np.polyfit(np.log(compute), np.log(loss - floor), 1, w=1 - floor / loss)
        return Law(floor, float(np.exp(start)), float(-slope))

    def misfit(floor: float) -> float:
        return sum(np.square(np.log(law(c, y, floor).loss(c) / y)).sum() for c, y in points)

    floor = 0.0
    if has_floor:
        bounds = 0, _HIGHEST_FLOOR * min(loss.min() for _, loss in points)
        floor = float(scipy.optimize.minimize_scalar(misfit, bounds=bounds, method="bounded").x)
    return [law(compute, loss, floor) for compute, loss in points]
