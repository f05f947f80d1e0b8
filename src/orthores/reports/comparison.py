"""Runs arranged for comparison: an arm is a set of seeds, a group a set of arms and a baseline."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

from orthores.config.identity import BATCH_SHARING, Settings, diff
from orthores.reports.comparability import unlike_in_any
from orthores.reports.stored_run import StoredRun, policy_class
from orthores.scores import Score
from orthores.storage.source import Source


@dataclass
class Trial:
    """A run that served to choose an arm's tuned values. It never counts in a comparison."""

    values: dict[str, Any]
    run: StoredRun
    is_best: bool

    @property
    def score(self) -> float | None:
        return self.run.result.get(self.run.scores[0].summary_key) if self.run.done else None


@dataclass
class Arm:
    name: str
    runs: list[StoredRun]
    trials: list[Trial] = field(default_factory=list)
    tuned: dict[str, Any] = field(default_factory=dict)  # the values that its runs have
    tunes_alone: list[str] = field(default_factory=list)  # under its own `tune`, or by a search

    @property
    def all_runs(self) -> list[StoredRun]:
        return [*self.runs, *(trial.run for trial in self.trials)]

    @property
    def is_extrapolated(self) -> bool:
        """Whether its tuned values were never tried, as on the top of a ladder of format 1."""
        return bool(self.tuned and not self.trials)

    @property
    def done(self) -> list[StoredRun]:
        return [run for run in self.runs if run.done]

    @property
    def diverged(self) -> set[int | None]:
        return {run.seed for run in self.runs if run.status == "diverged"}

    @property
    def divergence(self) -> str:
        return f"{self.name} diverged in {len(self.diverged)} of {len(self.runs)} seeds"

    @property
    def at_edge(self) -> list[str]:
        """The tuned options whose best number is the smallest or the largest that was tried."""
        edges = []
        for key, best in self.tuned.items():
            tried: list[Any] = [trial.values.get(key) for trial in self.trials]
            are_numbers = tried and all(type(value) in (int, float) for value in tried)
            if are_numbers and best in (min(tried), max(tried)):
                edges.append(key)
        return edges

    @cached_property
    def mixture(self) -> str:
        """Why its runs have no mean, or nothing if they are seeds of one thing."""
        runs = self.done or self.started
        names = [
            key for key in differing_keys(r.settings for r in runs) if key not in BATCH_SHARING
        ]
        # One run of each kind stands for the rest.
        kinds = {
            repr([r.code, r.basis, r.changes, r.result.get("accepted_sources")]): r for r in runs
        }
        pairs = [*combinations(kinds.values(), 2), *((runs[0], run) for run in runs)]
        names += unlike_in_any(pairs)
        if len({run.scores[:1] for run in runs}) > 1:
            names.append("deciding score")
        return f"its seeds differ in {joined_by_and(names)}" if names else ""

    @property
    def started(self) -> list[StoredRun]:
        return [run for run in self.runs if "settings" in run.result]

    @property
    def example(self) -> StoredRun:
        """The run that tells what the arm is."""
        return (self.done or self.started or self.runs)[0]

    @property
    def settings(self) -> Settings:
        return self.example.settings

    @property
    def scores(self) -> tuple[Score, ...]:
        return self.example.scores

    @property
    def score(self) -> Score | None:
        """The one that decides, once a run has started."""
        return next(iter(self.scores), None)

    @property
    def policy(self) -> str:
        return policy_class(self.settings)

    @property
    def drawn(self) -> list[StoredRun]:
        """The runs behind the curves. A short or diverged run would bend a mean of whole ones."""
        if self.mixture:
            return []
        begun = [run for run in self.started if run.result.get("steps")]
        return self.done or [run for run in begun if run.status != "diverged"] or begun

    @property
    def has_unequal_lengths(self) -> bool:
        return len({run.result.get("steps") for run in self.drawn}) > 1

    @property
    def caveat(self) -> str:
        """What a reader must know about `drawn`."""
        if self.done or not self.drawn:
            return ""
        return "diverged" if self.drawn[0].status == "diverged" else "unfinished"

    def values(self, key: str) -> dict[int | None, float]:
        """An entry of result.json by seed, of finished runs that may be averaged."""
        values = {run.seed: run.result.get(key) for run in self.done if not self.mixture}
        return {seed: value for seed, value in values.items() if value is not None}


@dataclass
class Group:
    name: str
    arms: list[Arm]
    baseline: Arm | None
    varies: list[str]  # the settings in which the arms are meant to differ
    rung: str = ""  # the end of its name, in a ladder
    scored_on: str = "Validation"

    @property
    def comparisons(self) -> int:
        """How many arms are set against the baseline, finished or not."""
        return max(1, len(self.arms) - 1)

    def label(self, arm: Arm) -> str:
        return f"{self.name}/{arm.name}" if self.name else arm.name


@dataclass
class Comparison:
    title: str
    groups: list[Group]
    warnings: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    versions: list[Source] = field(default_factory=list)  # of the code

    def arms(self) -> Iterator[tuple[Group, Arm]]:
        return ((group, arm) for group in self.groups for arm in group.arms)

    def notes(self) -> list[str]:
        """What changed while runs went on."""
        return [
            f"{group.label(arm)}, seed {run.seed}: {change.rstrip('.')}."
            for group, arm in self.arms()
            for run in arm.runs
            for change in run.changes
        ]

    def all_warnings(self) -> list[str]:
        """With those of files read so far."""
        problems = [
            p for _, arm in self.arms() for run in arm.all_runs for p in sorted(run.problems)
        ]
        return self.warnings + problems


def differing_keys(settings: Iterable[Settings]) -> list[str]:
    """The keys, the seed apart, on which some of these disagree."""
    first, *others = list(settings) or [Settings()]
    # By fit's own rule, so that a run which the sweep takes for done is counted here too.
    keys = {key for other in others for key in diff(first, other)}
    return sorted(keys - {"seed_everything"})


def deciding_scores(arms: Iterable[Arm]) -> list[Score]:
    return list(dict.fromkeys(arm.score for arm in arms if arm.score))


def is_under(key: str, sections: Iterable[str]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def shown(options: dict[str, Any], key: str, differing: list[str]) -> str:
    """One of the `differing` options of a run, as text.

    A run may lack the key because it chose a class without that option. Otherwise it is older
    than the option, and so ran with its default.
    """
    of_another_class = key.rpartition(".")[0] in differing
    return str(options.get(key, None if of_another_class else "default"))


def joined_by_and(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
