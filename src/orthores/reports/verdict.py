"""The answer for each arm, in one sentence and in verdict.json."""

from dataclasses import dataclass
from typing import Literal

from orthores.reports.comparison import Arm, Comparison, Group
from orthores.reports.differences import Difference, compare
from orthores.reports.score_tables import interval_cell
from orthores.reports.table import SUMMARIES, number_format
from orthores.scores import Score

_Word = Literal["better", "worse", "undecided", "not comparable"]
_PHRASES = {
    "better": "is better than",
    "worse": "is worse than",
    "undecided": "is not shown to differ from",
    "not comparable": "cannot be compared with",
}


@dataclass(frozen=True)
class Verdict:
    """`difference` is the arm's deciding score less the baseline's, from `low` to `high`."""

    setting: str
    arm: str
    baseline: str
    verdict: _Word
    reason: str
    difference: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def sentence(self) -> str:
        place = f"{self.setting}: " if self.setting else ""
        return f"{place}{self.arm} {_PHRASES[self.verdict]} {self.baseline}: {self.reason}."


def verdicts(comparison: Comparison) -> list[Verdict]:
    return [
        _verdict(group, arm, group.baseline)
        for group, arm in comparison.arms()
        if group.baseline and arm is not group.baseline
    ]


def _verdict(group: Group, arm: Arm, baseline: Arm) -> Verdict:
    names, score = (group.name, arm.name, baseline.name), arm.score or baseline.score
    found = compare(group, arm, score)
    if isinstance(found, str) or score is None:
        return Verdict(*names, "not comparable", str(found))
    word, doubt = _judged(found, score, arm, baseline)
    shown = interval_cell(found, number_format(score)).text
    seeds = "1 seed" if found.pairs == 1 else f"{found.pairs} seeds"
    taken = "" if score.summary == "last" else f", by the {SUMMARIES[score.summary]} validation"
    taken += "s" * (score.summary == "best5")
    parts = [f"its validation {score.label} differs by {shown} over {seeds}{taken}", doubt]
    parts += [one.divergence for one in (arm, baseline) if one.diverged]
    if at_edge := [one.name for one in (arm, baseline) if one.at_edge]:
        parts.append(f"the tuning of {' and '.join(at_edge)} ended at the edge of a list")
    low, high = found.interval or (None, None)
    return Verdict(*names, word, "; ".join(filter(None, parts)), found.mean, low, high)


def _judged(found: Difference, score: Score, arm: Arm, baseline: Arm) -> tuple[_Word, str]:
    if found.interval is None:
        return "undecided", "there is no interval, so more seeds are needed"
    if found.interval[0] <= 0 <= found.interval[1]:
        return (
            "undecided",
            f"these seeds can show only a difference of {found.detectable:.2g} or more",
        )
    is_ahead = score.beats(found.mean, 0)
    winner, loser = (arm, baseline) if is_ahead else (baseline, arm)
    if winner.diverged - loser.diverged:  # its worst seeds may be the ones that are missing
        return "undecided", f"this leaves out the seeds on which only {winner.name} failed"
    return "better" if is_ahead else "worse", ""
