"""What runs recorded beside their settings, and the one rule for which of their scores compare."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from orthores.config.identity import LENGTH
from orthores.errors import InputError
from orthores.reports.stored_run import StoredRun
from orthores.scores import Score
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Origin, Source, listed, read_source

PER_BYTE = "bits_per_byte"  # the one score that means the same under every tokenizer
TOKENIZER, VALIDATION, CODE, STEPS = "tokenizer", "validation data", "code", "number of steps"


@dataclass(frozen=True)
class _Trait:
    differs: Callable[[StoredRun, StoredRun], bool]
    # A difference in one of these settings is asked for or is named already, and explains this one.
    settings: tuple[str, ...] = ()


def _recorded(read: Callable[[StoredRun], object]) -> Callable[[StoredRun, StoredRun], bool]:
    """What a run did not record is not known to differ."""
    return lambda a, b: None not in (read(a), read(b)) and read(a) != read(b)


def _tokenizer(run: StoredRun) -> str | None:
    return run.basis.get("tokenizer")


def _other_validation(a: StoredRun, b: StoredRun) -> bool:
    limits = ("trainer.limit_val_batches", "trainer.overfit_batches")
    is_cut = any(run.settings.get(key) for run in (a, b) for key in limits)
    if is_cut and _recorded(lambda run: run.result.get("val_samples"))(a, b):
        return True
    if _recorded(lambda run: run.basis.get("validation_content"))(a, b):
        return True
    key = "validation"
    if _recorded(_tokenizer)(a, b):
        key = "text" if "text" in a.basis else "documents"  # runs of format 1 have the first
    if key in a.basis and key in b.basis:
        return a.basis[key] != b.basis[key]
    # All that is known then is the data as a whole, or its place.
    return any(a.settings.get(k) != b.settings.get(k) for k in ("data.fingerprint", "data.root"))


def _weights(run: StoredRun) -> str | None:
    return (run.result.get("init_from") or {}).get("sha256") or run.basis.get("weights")


def _other_inputs(a: StoredRun, b: StoredRun) -> bool:
    ours, theirs = a.result["input_files"], b.result["input_files"]
    return any(theirs.get(path, digest) != digest for path, digest in ours.items())


def _steps(run: StoredRun) -> int | None:
    """Under equal FLOPs, they are meant to differ."""
    return run.result["steps"] if run.done and not run.settings.get("budget.flops") else None


def _other_code(a: StoredRun, b: StoredRun) -> bool:
    pairs = [(ours, theirs) for ours in a.sources for theirs in b.sources]
    return bool(pairs) and all(one is not other and one.edits_since(other) for one, other in pairs)


def _departures(run: StoredRun) -> list[str]:
    """The changes after which it is not the run that its settings describe."""
    return [change for change in run.changes if "the run differs" in change]


_TRAITS = {
    CODE: _Trait(_other_code),
    "history": _Trait(_recorded(_departures)),
    VALIDATION: _Trait(_other_validation),
    TOKENIZER: _Trait(_recorded(_tokenizer)),
    "starting weights": _Trait(_recorded(_weights), ("init_from", "model.arch")),
    "input files": _Trait(_other_inputs),
    STEPS: _Trait(_recorded(_steps), (*LENGTH, "trainer.limit_train_batches")),
}


def unlike(a: StoredRun, b: StoredRun) -> list[str]:
    """The ways in which two started runs differ that their settings do not show."""
    return [
        name
        for name, trait in _TRAITS.items()
        if trait.differs(a, b)
        and all(a.settings.get(k) == b.settings.get(k) for k in trait.settings)
    ]


def unlike_in_any(pairs: Iterable[tuple[StoredRun, StoredRun]]) -> list[str]:
    return list(dict.fromkeys(name for pair in pairs for name in unlike(*pair)))


def may_pair(a: StoredRun, b: StoredRun, score: Score) -> bool:
    """Whether one run's score may be subtracted from the other's."""
    found = unlike(a, b)
    return VALIDATION not in found and (TOKENIZER not in found or score.name == PER_BYTE)


def judge_alike(runs: Sequence[StoredRun]) -> None:
    """Let bits per byte decide among runs whose tokens differ, in every table and figure."""
    if len({_tokenizer(run) for run in runs} - {None}) > 1:
        for run in runs:
            run.scores = tuple(sorted(run.scores, key=lambda score: score.name != PER_BYTE))


def number_versions(runs: Sequence[StoredRun]) -> list[Source]:
    """The versions of the code in order of first use. Gives each run its numbers, from 1."""
    versions: list[Source] = []
    read: dict[str, Any] = {}  # most runs share their source, which is read once
    for run in sorted(runs, key=_first_launch):
        if run.folder is None or not (run.result["own_code"] or any(run.result["sources"])):
            continue
        origin = Origin.stored_in(run.result)
        key = json.dumps(
            [origin.sources, origin.accepted_sources, origin.own_code, origin.input_files]
        )
        if key not in read:
            place = RunFolder(run.folder).source
            sources, problems = origin.read_sources(place)
            sources = [source for source in sources if source.digests]
            run.problems |= {*problems}
            # A run that was repeated after its teacher or its start had changed is a version too.
            found = [_place_among(versions, replace(s, inputs=origin.input_files)) for s in sources]
            for id in origin.accepted_sources:
                with suppress(InputError):
                    sources.append(read_source(place, id))
            read[key] = tuple(dict.fromkeys(found)), tuple(sources)
        run.code, run.sources = read[key]
    return versions


def _place_among(versions: list[Source], source: Source) -> int:
    for index, known in enumerate(versions):
        if not source.edits_since(known):
            versions[index] = Source(
                source.digests | known.digests,
                source.files | known.files,
                source.inputs | known.inputs,
            )
            return index + 1
    versions.append(source)
    return len(versions)


def _first_launch(run: StoredRun) -> str:
    return str(run.launches[0].get("time", "")) if run.launches else ""


def code_warnings(versions: Sequence[Source], runs: Sequence[StoredRun]) -> Iterator[str]:
    if len(versions) > 1:
        steps = [
            f"code {number} changed {listed(new.edits_since(old))}"
            for number, (old, new) in enumerate(pairwise(versions), 2)
        ]
        yield (
            f"The runs had {len(versions)} versions of the code: {'; '.join(steps)}. The column "
            "Code gives each arm's version. code.diff shows the edits, if the runs stored their "
            "source."
        )
    if versions and (unknown := sum(not run.code for run in runs)):
        yield f"{unknown} of the runs recorded no code, so they may have had another version."


def code_difference(versions: Sequence[Source]) -> str:
    """From each version to the next."""
    return "".join(
        f"{line}\n"
        for number, (old, new) in enumerate(pairwise(versions), 1)
        for line in new.lines_since(old, (f"code {number}", f"code {number + 1}"))
    )
