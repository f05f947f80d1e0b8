"""How tables and figures put a score into words."""

from collections.abc import Sequence

from orthores.scores import Score

BETTER = {"min": "lower", "max": "higher"}
SUMMARIES = {"best": "best", "best5": "mean of the five best", "last": "last"}

_ARROWS = {"min": "↓", "max": "↑"}
_MEANINGS = {
    "best": "the {} of a run's best validation",
    "best5": "the mean {} of a run's five best validations",
    "last": "the {} of a run's last validation",
}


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
