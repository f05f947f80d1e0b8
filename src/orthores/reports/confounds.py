"""The ways in which the runs of a comparison differ, beyond what the study varies."""

from orthores.config.identity import BATCH_SHARING, LENGTH, OF_THE_DATA
from orthores.reports.comparability import PER_BYTE, STEPS, TOKENIZER, unlike_in_any
from orthores.reports.comparison import Arm, Group, differing_keys, is_under, joined_by_and, shown

_DECIDE_THE_STEPS = ("data.batch_size", "data.context", "budget.")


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
        if differences := unplanned_differences(group, arm, reference, with_sharing=True):
            warnings.append(
                f"{group.label(arm)} differs from {reference.name} in more than the study varies: "
                f"{'; '.join(differences)}."
            )
    return warnings


def unplanned_differences(
    group: Group, arm: Arm, other: Arm, *, with_sharing: bool = False
) -> list[str]:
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
    pairs = pairs or [(arm.example, other.example)]
    names = [name for name in unlike_in_any(pairs) if name not in group.varies]
    if arm.score and arm.score.name == PER_BYTE:
        names = [name for name in names if name != TOKENIZER]
    if any(key.startswith(_DECIDE_THE_STEPS) for key in group.varies):
        names = [name for name in names if name != STEPS]
    if names:
        found.append(f"the {joined_by_and(names)} {'differs' if len(names) == 1 else 'differ'}")
    return found


def _is_default(key: str, *arms: Arm) -> bool:
    return key.startswith("model.") and all(
        key in arm.settings.defaults or key not in arm.settings for arm in arms
    )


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
