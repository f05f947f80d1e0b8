"""Power laws of the loss against compute, and how much compute an arm saves."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import optimize, stats

from orthores.errors import InputError

_FEWEST_RUNGS = 3
_RUNGS_FOR_A_FLOOR = 4  # three points would fit any floor
_NARROWEST_SPAN = 2  # of compute, from the first rung to the last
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
    units: str  # seeds, or rungs if one of them has a single seed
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
    loss that no model removes belongs to the data. The interval is the jackknife's over seeds, so
    it covers their noise and keeps them paired. It does not cover a law's misfit or poor tuning.

    Args:
        baseline: A row for each run, with the columns `compute`, `loss` and `seed`. Runs of equal
            compute are a rung. Where they differ, as times do, name it in a column `rung`.
        arm: The same.
        compute: The arm's compute at which to compare, which may lie beyond the ladder. By
            default it is that of the lowest loss that both laws reach within their rungs.
        confidence: That of the interval.
    """
    tables = [_checked(table, name) for name, table in (("baseline", baseline), ("arm", arm))]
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

    fewest_seeds = min(table.groupby("rung")["seed"].nunique().min() for table in tables)
    unit = "seed" if fewest_seeds > 1 else "rung"
    without = [
        log_ratio(_fitted([table[table[unit] != name] for table in tables], has_floor))
        for name in pd.concat(tables)[unit].unique()
    ]
    freedom, middle = len(without) - 1, log_ratio(laws)
    margin = stats.t.isf((1 - confidence) / 2, freedom) * np.sqrt(freedom * np.var(without))
    ratio, low, high = np.exp([middle, middle - margin, middle + margin]).tolist()
    misses = (
        (table["loss"] - law.loss(table["compute"])).groupby(table["rung"]).mean().abs().max()
        for law, table in zip(laws, tables, strict=True)
    )
    loss, misfit = float(ours.loss(compute)), float(max(misses))
    return Advantage(ratio, low, high, compute, loss, f"{unit}s", misfit, theirs, ours)


def _checked(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """With each run's rung."""
    if missing := [column for column in ("compute", "loss", "seed") if column not in table]:
        raise InputError(f"the {name} has no column {missing[0]}")
    numbers = table[["compute", "loss"]].astype(float)
    if not (np.isfinite(numbers) & (numbers > 0)).all(axis=None):
        raise InputError(f"the {name} has a compute or a loss that is not a number above 0")
    rungs = table.get("rung", numbers["compute"].rank(method="dense"))
    runs = numbers.assign(seed=table["seed"].to_numpy(), rung=rungs.to_numpy())
    if (count := _rung_count(runs)) < _FEWEST_RUNGS:
        raise InputError(f"{count} rung(s) are too few to tell; a law needs {_FEWEST_RUNGS}")
    if (span := runs["compute"].max() / runs["compute"].min()) < _NARROWEST_SPAN:
        raise InputError(f"the rungs differ by a factor of {span:.2f}, which is too little to tell")
    return runs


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
        floor = float(optimize.minimize_scalar(misfit, bounds=bounds, method="bounded").x)
    return [law(compute, loss, floor) for compute, loss in points]
