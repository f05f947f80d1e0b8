"""Runs arranged for comparison: an arm is a set of seeds, a group a set of arms and a baseline."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from scipy import special

from orthores.config.identity import BATCH_SHARING, LENGTH, OF_THE_DATA, Settings, diff
from orthores.reports.likeness import PER_BYTE, STEPS, TOKENIZER, may_pair, unlike
from orthores.reports.stored_run import StoredRun, policy_class
from orthores.scores import Score
from orthores.storage.source import Source

_DECIDE_THE_STEPS = ("data.batch_size", "data.context", "budget.")
_POWER = 0.8
_ROUNDING = 2e-7  # of a score in float32, relative to its size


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
        names += _unlike([*combinations(kinds.values(), 2), *((runs[0], run) for run in runs)])
        if len({run.scores[:1] for run in runs}) > 1:
            names.append("deciding score")
        return f"its seeds differ in {_and(names)}" if names else ""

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


def confounds(group: Group) -> list[str]:
    """Warnings for runs that differ in more than the comparison varies."""
    warnings = []
    for arm in group.arms:
        if arm.mixture:
            warnings.append(f"{group.label(arm)} has no mean, since {arm.mixture}.")
        elif keys := differing_keys(run.settings for run in arm.started):
            warnings.append(f"The seeds of {group.label(arm)} differ in {', '.join(keys)}.")
    own = {key for arm in group.arms for key in arm.tunes_alone}
    tried = {
        frozenset(repr(pair) for t in arm.trials for pair in t.values.items() if pair[0] not in own)
        for arm in group.arms
    }
    if len(tried) > 1:
        where = f" of {group.name}" if group.name else ""
        warnings.append(f"The arms{where} were not tuned over the same values.")
    started = [arm for arm in group.arms if arm.started]
    reference = group.baseline if group.baseline in started else next(iter(started), None)
    for arm in (arm for arm in started if arm is not reference):
        assert reference is not None
        if differences := _unplanned(group, arm, reference, with_sharing=True):
            warnings.append(
                f"{group.label(arm)} differs from {reference.name} in more than the study varies: "
                f"{'; '.join(differences)}."
            )
    return warnings


def _unplanned(group: Group, arm: Arm, other: Arm, *, with_sharing: bool = False) -> list[str]:
    """The differences that the comparison does not ask for.

    Another share of the batch gives the same run, unless BatchNorm then sees other examples.
    """
    expected = [*group.varies, *(() if with_sharing else BATCH_SHARING)]
    if any(key.startswith(("data.", "trainer.devices")) for key in group.varies):
        expected += [*OF_THE_DATA, "plan", "trainer.sync_batchnorm"]
    if is_under("model.arch", group.varies):  # another network has other options and defaults
        expected += [
            key for key in arm.settings.keys() | other.settings if _is_default(key, arm, other)
        ]
    if any(key in group.varies for key in LENGTH):
        expected += LENGTH
    keys = [k for k in differing_keys([arm.settings, other.settings]) if not is_under(k, expected)]
    found = [
        f"{key} is {shown(arm.settings, key, keys)}, not {shown(other.settings, key, keys)}"
        for key in keys
    ]
    theirs = {run.seed: run for run in other.done or other.started}
    pairs = [(run, theirs[run.seed]) for run in arm.done or arm.started if run.seed in theirs]
    names = [n for n in _unlike(pairs or [(arm.example, other.example)]) if n not in group.varies]
    if arm.score and arm.score.name == PER_BYTE:
        names = [name for name in names if name != TOKENIZER]
    if any(key.startswith(_DECIDE_THE_STEPS) for key in group.varies):
        names = [name for name in names if name != STEPS]
    return [*found, f"the {_and(names)} differ{'s' * (len(names) == 1)}"] if names else found


def _is_default(key: str, *arms: Arm) -> bool:
    return key.startswith("model.") and all(
        key in arm.settings.defaults or key not in arm.settings for arm in arms
    )


def _unlike(pairs: Iterable[tuple[StoredRun, StoredRun]]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in unlike(*pair)))


def _and(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def unequal_histories(group: Group) -> list[str]:
    """A run that changed on the way may end with the same settings as one that did not."""
    runs = [(arm, run) for arm in group.arms for run in arm.drawn]
    if len({tuple(run.changes) for _, run in runs}) < 2:
        return []
    return [
        f"{group.label(arm)}, seed {run.seed}, is averaged or compared with runs that did not "
        f"change as it did: {' '.join(change.rstrip('.') + '.' for change in run.changes)}"
        for arm, run in runs
        if run.changes
    ]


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
    if differences := _unplanned(group, arm, baseline):
        return f"apart from what the study varies, {'; '.join(differences)}"
    if not may_pair(arm.example, baseline.example, score):
        return f"its {score.label} was measured on other examples or tokens"
    key = score.summary_key
    found = paired_difference(arm.values(key), baseline.values(key), group.comparisons)
    return found or "no seed has finished under both"
