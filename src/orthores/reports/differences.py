"""An arm's difference from the baseline, paired by seed, with its interval."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from orthores.reports.comparability import may_pair
from orthores.reports.comparison import Arm, Group
from orthores.reports.confounds import unplanned_differences
from orthores.scores import Score

_POWER = 0.8
_ROUNDING = 2e-7  # of a score in float32, relative to its size


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # 95%, from Student's t; None if the gaps do not vary
    gaps: tuple[float, ...]  # one for each pair
    detectable: float | None = None  # the least true difference that such seeds would mostly show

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
    # Equal gaps, as of accuracies on few examples, do not show that no seed would give another.
    if np.ptp(gaps) <= _ROUNDING * max(map(abs, scores.values())):
        return Difference(mean, None, tuple(gaps.tolist()))
    freedom, error = len(gaps) - 1, float(gaps.std(ddof=1) / np.sqrt(len(gaps)))
    quantile = -float(special.stdtrit(freedom, 0.025 / comparisons))
    interval = mean - quantile * error, mean + quantile * error
    # The true mean, in standard errors, at which t passes the quantile with the wanted power.
    shift = float(special.nctdtrinc(freedom, 1 - _POWER, quantile))
    return Difference(mean, interval, tuple(gaps.tolist()), shift * error)


def compare(group: Group, arm: Arm, score: Score | None) -> Difference | str:
    """The arm's difference from the baseline, or the reason why it has none."""
    baseline = group.baseline
    if baseline is None or arm is baseline:
        return "there is no other baseline"
    for one in arm, baseline:
        if one.diverged and not one.done:
            return one.divergence
        if not one.done or score is None:
            return f"no run of {one.name} has finished"
        if one.mixture:
            return one.mixture.replace("its seeds", f"the seeds of {one.name}")
        # Another task's score of the same name may be another quantity.
        namesakes = (own for own in one.scores if own.name == score.name)
        if score not in (replace(own, summary=score.summary) for own in namesakes):
            return f"{one.name} has no {score.label}"
    assert score is not None
    if differences := unplanned_differences(group, arm, baseline):
        return f"apart from what the study varies, {'; '.join(differences)}"
    if not may_pair(arm.example, baseline.example, score):
        return f"its {score.label} was measured on other examples or tokens"
    key = score.summary_key
    found = paired_difference(arm.values(key), baseline.values(key), group.comparisons)
    return found or "no seed has finished under both"
