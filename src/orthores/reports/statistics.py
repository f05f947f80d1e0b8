"""Comparisons over seeds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # 95%, from Student's t; None for one pair
    gaps: tuple[float, ...]  # one for each pair

    @property
    def pairs(self) -> int:
        return len(self.gaps)


def paired_difference(
    scores: Mapping[Any, float], baseline: Mapping[Any, float], comparisons: int = 1
) -> Difference | None:
    """`scores` minus `baseline`, over the seeds that both have.

    By Bonferroni's correction, the intervals of so many `comparisons` hold together at 95%.
    """
    gaps = np.array([score - baseline[seed] for seed, score in scores.items() if seed in baseline])
    if not len(gaps):
        return None
    mean = float(gaps.mean())
    if len(gaps) == 1:
        return Difference(mean, None, (mean,))
    quantile = stats.t.isf(0.025 / comparisons, len(gaps) - 1)
    margin = float(quantile * gaps.std(ddof=1) / np.sqrt(len(gaps)))
    return Difference(mean, (mean - margin, mean + margin), tuple(gaps.tolist()))


def pearson(x: Sequence[float], y: Sequence[float]) -> tuple[float, float] | None:
    """r and its two-sided p. None for fewer than three points or a constant."""
    if len(x) < 3 or len(set(x)) < 2 or len(set(y)) < 2:
        return None
    result = stats.pearsonr(x, y)
    return float(result.statistic), float(result.pvalue)
