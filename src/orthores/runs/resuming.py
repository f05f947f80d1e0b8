"""What a run folder already holds, and whether this command may continue it."""

import warnings
from contextlib import suppress

from orthores.config.identity import DATA_CONTENT
from orthores.config.reading import read_yaml
from orthores.data.factory import build_data
from orthores.data.summary import TrainedOn
from orthores.errors import DamagedFile, InputError
from orthores.runs.changes import Changes
from orthores.runs.checkpointing import write_checkpoint
from orthores.runs.dependencies import Dependencies
from orthores.runs.experiment import Experiment
from orthores.storage.checkpoint import Checkpoint, read_checkpoint
from orthores.storage.run_folder import RunFolder, RunResult
from orthores.storage.source import Origin, write_source
from orthores.storage.versions import DATA, WEIGHTS, Present


def ended_result(
    folder: RunFolder, experiment: Experiment, dependencies: Dependencies, present: Present
) -> RunResult | None:
    """The result of this same run, if it has ended and is not to be lengthened."""
    result = folder.trusted_result()
    if result is None or not result.has_ended:
        return None
    origin = result.origin
    changes = Changes(origin.settings, result.total_steps, experiment)
    changes.require_allowed(folder, DATA_CONTENT if present.has_edited_data(origin, folder) else ())
    if experiment.config.extend and changes.lengthens:
        if result.status == "done":
            return None
        raise InputError(f"extend: the run in {folder.path} diverged, and cannot go on")
    changes.require_same_steps(folder)
    if not experiment.hardware.is_first_rank:
        return result
    if result.status == "done":
        try:
            read_checkpoint(folder.last)
        except InputError as error:
            warnings.warn(f"the run is finished, but {error}", stacklevel=2)
    _warn_of_other_logging(folder, experiment)

    # Only --new_if_edited false leads to a folder whose run had other code or inputs.
    if not (edits := present.edits_since(origin, folder)):
        return result
    origin.accept(dependencies.source, edits)
    if DATA in edits:
        content = present.settings.keys() & DATA_CONTENT
        origin.settings = origin.settings.updated({key: present.settings[key] for key in content})
    if WEIGHTS in edits:
        origin.basis["weights"] = present.basis["weights"]
    with folder.locked():
        write_source(folder.source, dependencies.source)
        return folder.write_result({**result.entries, **origin.as_entries()})


def _warn_of_other_logging(folder: RunFolder, experiment: Experiment) -> None:
    """What is logged does not name a run, so a finished one may lack what is asked for now."""
    try:
        stored, stream = read_yaml(folder.config).get("stream"), experiment.config.stream
    except InputError:  # the result does not depend on that file
        return
    if not isinstance(stored, dict):
        return
    for name, wanted in stream.options.items():
        if wanted not in (stored.get(name), stream.defaults.get(name)):
            warnings.warn(
                f"stream.{name} has no effect, since the run has ended; to log that way, train "
                "it again in another --run_dir",
                stacklevel=2,
            )


def resume_point(
    folder: RunFolder, experiment: Experiment, present: Present
) -> tuple[Checkpoint, Origin, Changes]:
    """The checkpoint to continue from, with what made it and how this launch departs from it."""
    mapped = experiment.hardware.sharded  # so that a rank holds only its optimizer state
    try:
        checkpoint = read_checkpoint(folder.last, mapped=mapped)
    except DamagedFile as error:
        raise InputError(f"{error}; {way_out(folder)}") from error
    found = checkpoint, *_checked(checkpoint, folder, experiment, present)

    # A kill may have fallen between a save's two files, and a replay might never reach the best.
    if not folder.best.exists() or folder.best.stat().st_mtime_ns <= folder.last.stat().st_mtime_ns:
        return found
    best = _readable_best(folder, mapped)
    if best is None or best.step <= checkpoint.step:
        return found
    found = best, *_checked(best, folder, experiment, present)
    if experiment.hardware.is_first_rank:
        write_checkpoint(memoryview(folder.best.read_bytes()), folder.last)
    return found


def way_out(folder: RunFolder) -> str:
    """The advice for a run that has lost its last checkpoint."""
    afresh = "delete the run folder to start again"
    with suppress(InputError):
        if (best := _readable_best(folder)) and best.with_shards("optimizer"):
            return f"copy {folder.best.name} over it to continue from there, or {afresh}"
    return afresh


def _readable_best(folder: RunFolder, mapped: bool = False) -> Checkpoint | None:
    with suppress(InputError):
        best = read_checkpoint(folder.best, mapped=mapped)
        return best if best.origin else None
    return None


def _checked(
    checkpoint: Checkpoint, folder: RunFolder, experiment: Experiment, present: Present
) -> tuple[Origin, Changes]:
    origin, advice = checkpoint.origin, f"start a new run from it with --init_from {folder.last}"
    if origin is None:
        raise InputError(f"{checkpoint.path}: not written by fit; {advice}")
    changes = Changes(origin.settings, checkpoint.progress.get("total_steps"), experiment)
    has_other_data = present.has_edited_data(origin, folder)
    changes.require_allowed(folder, DATA_CONTENT if has_other_data else ())
    changes.require_same_steps(folder)
    if not has_other_data:
        return origin, changes
    if checkpoint.entry.get("has_outdated_tokens"):
        raise InputError(f"{checkpoint.path}: its text is now read into other tokens; {advice}")
    if checkpoint.progress.get("steps_per_epoch") != experiment.length.steps_per_epoch:
        raise InputError(f"{checkpoint.path}: its epochs have another length now; {advice}")
    if "seen" in checkpoint.memory:  # those examples are left out of its validation
        return origin, changes
    # Scoring refuses data that might put the run's training examples into its validation.
    config = experiment.config
    trained = TrainedOn(checkpoint.memory, checkpoint.architecture, dict(config.data.options))
    build_data(config.data, config.seed_everything).open_for_scoring(trained, "validate")
    return origin, changes
