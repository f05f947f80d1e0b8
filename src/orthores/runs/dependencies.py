"""What a run depends on beside its settings, and the folder that holds this same run already."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from orthores.config.components import to_plain
from orthores.config.identity import diff
from orthores.errors import InputError
from orthores.formats.cache import file_digest
from orthores.models.factory import NAMED, find_architecture, output_layers
from orthores.residual.policy import walk
from orthores.residual.site import policy_parameters
from orthores.residual.spec import to_spec
from orthores.runs.changes import Changes
from orthores.runs.config import as_list
from orthores.runs.experiment import Experiment
from orthores.runs.progress import say
from orthores.storage.checkpoint import read_checkpoint
from orthores.storage.files import checksum
from orthores.storage.imports import imported_source, require_as_on_disk
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Origin, Source, listed
from orthores.storage.versions import Present, choose_version, versions_of
from orthores.training.groups import optimizer_class

# What a researcher edits. The rest of the package keeps the books, and changes no number.
_RESEARCH = tuple(
    f"orthores.{name}."
    for name in (
        *("residual", "models", "training", "data", "formats"),
        *("scores", "seeds", "statistics", "runs.experiment"),
    )
)
_NETWORKS = {architecture.constructor.__module__ for architecture in NAMED.values()}
_LISTS_OF_NETWORKS = ("orthores.models", "orthores.models.factory")
_MAX_FILES_OF_A_FOLDER = 200


class Dependencies:
    """Those of one launch. `imported_before` has the modules that the process had before it."""

    def __init__(self, experiment: Experiment, imported_before: frozenset[str]) -> None:
        self._experiment, self._imported_before = experiment, imported_before
        self._definitions = set(_definitions(experiment))
        self._modules_seen = 0
        self.source = Source.of({})
        self.add_late_imports()
        require_as_on_disk(self.source)
        self.input_files = _input_files(experiment)
        self.basis = experiment.summary.basis | _pretrained_weights(experiment)

    def add_late_imports(self) -> bool:
        """A function may import a module when it first runs. Returns whether there are new ones."""
        if len(sys.modules) == self._modules_seen:
            return False
        config, imported = self._experiment.config, set(sys.modules)
        self._modules_seen = len(imported)
        counted = (
            _RESEARCH if config.model.name in NAMED else (*_RESEARCH, "orthores.retrofitting.")
        )
        ours = {name for name in imported if f"{name}.".startswith(counted)}
        # A rule or a network counts only if the run uses it, though the package imports them all.
        chosen = {name for name in ours if name.startswith("orthores.residual.rules.")} | _NETWORKS
        new = (imported - self._imported_before) | config.provenance.imported
        rule_packages = {type(part).__module__.partition(".")[0] for part in walk(config.policy)}
        found = imported_source(
            self._definitions,
            (ours | new) - chosen,
            ours=ours,
            only_listed_in=_LISTS_OF_NETWORKS,
            packages=rule_packages,
        )
        before, self.source = self.source, Source.of(found.files | self.source.files)
        return self.source != before


def _definitions(experiment: Experiment) -> Iterator[Any]:
    config, trainer = experiment.config, experiment.config.trainer
    yield from map(type, (*experiment.task.modules(), *walk(config.policy)))
    yield from experiment.stream.statistics.values()
    yield from (optimizer_class(g.optimizer) for g in config.groups.values() if g.optimizer)
    parts = config.model, config.data, config.task, config.optimizer, config.schedule
    for part in *parts, *trainer.listed_callbacks, *as_list(trainer.logger):
        yield part.constructor
        yield from _nested_classes(part.options)


def _nested_classes(options: Any) -> Iterator[Any]:
    for key, text in _texts_in(options):
        module, _, name = text.rpartition(".")
        if key == "class_path" and name in getattr(sys.modules.get(module), "__dict__", {}):
            yield vars(sys.modules[module])[name]


def _texts_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text in plain data, with the key that holds it."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, key)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts_in(item, name)


def _input_files(experiment: Experiment) -> dict[str, str]:
    """A digest of each file that an option names, such as a teacher, under that name."""
    config = experiment.config
    parts = [config.model, config.task, config.optimizer, config.schedule]
    # Our own data sets are known by their content, and Lightning's callbacks name their outputs.
    parts += [
        part
        for part in (config.data, *config.trainer.listed_callbacks)
        if not part.constructor.__module__.startswith(("orthores.", "lightning."))
        and getattr(part.constructor, "only_logs", False) is not True
    ]
    named = [config.init_from, find_architecture(config.model.name).data_memory.get("tokenizer")]
    named += [to_spec(config.policy), to_plain(config.groups), *(part.options for part in parts)]
    texts = {text for key, text in _texts_in(named) if key not in ("class_path", "cache_dir")}
    digests: dict[str, str] = {}
    for text in sorted(texts):
        with suppress(OSError, ValueError, RuntimeError):  # most text is no path at all
            digests |= {name: file_digest(Path(name).expanduser()) for name in _files_named(text)}
    return digests


def _files_named(text: str) -> list[str]:
    """A folder, such as an export, stands for the files directly in it."""
    path = Path(text).expanduser()
    if not path.is_dir():
        return [text] if path.is_file() else []
    if Path.cwd().is_relative_to(path.resolve()):  # it holds the whole project
        return []
    with os.scandir(path) as entries:
        names = sorted(e.name for e in entries if e.is_file() and not e.name.startswith("."))
    return [str(Path(text, name)) for name in names] if len(names) <= _MAX_FILES_OF_A_FOLDER else []


def _pretrained_weights(experiment: Experiment) -> dict[str, str]:
    """A name or a folder may stand for other weights tomorrow. A sample of each tensor tells."""
    if not experiment.config.model.options.get("pretrained"):
        return {}
    net = experiment.task.net
    new = {*policy_parameters(net).values()}
    new |= {parameter for layer in output_layers(net) for parameter in layer.parameters()}
    sample = [p.detach().flatten()[-16:].tolist() for p in net.parameters() if p not in new]
    return {"weights": checksum(repr(sample).encode())}


class _Work(NamedTuple):
    origin: Origin
    total_steps: int | None
    has_ended: bool


def find_folder(experiment: Experiment, present: Present) -> RunFolder:
    """It is refused if the run had other code or inputs, and the user must say what that means."""
    config = experiment.config
    if config.run_dir is None:
        first, works = _by_settings(experiment, present)
        ended = [folder for folder, work in works.items() if work.has_ended and not config.extend]
    else:
        first, ended = RunFolder(Path(config.run_dir).expanduser()), []
        works = _by_name(first, experiment, present)
    if not works:
        return first
    origins = {folder: work.origin for folder, work in works.items()}
    folder, edited = choose_version(first, origins, present, config.new_if_edited, ended)
    if folder not in works and experiment.hardware.is_first_rank:
        say(f"This is a new version of the run, after a change to {listed(edited)}.")
    return folder


def _by_settings(
    experiment: Experiment, present: Present
) -> tuple[RunFolder, dict[RunFolder, _Work]]:
    """The folder that a new run would get, and the versions of this run that have begun.

    Those are found by their settings, so the digest in a name need not be today's.
    """
    arch, data, policy, seed = (
        re.sub(r"[^a-z0-9.]+", "_", str(part).lower())[:48].strip("_")
        for part in experiment.label.values()
    )
    trainer, named = experiment.config.trainer, experiment.settings
    if trainer.precision == "auto":
        # So that a requeue onto other hardware finds its run, and does not start another.
        named = named.updated({"trainer.precision": "auto"})
    root = Path(trainer.default_root_dir).expanduser()
    works = {}
    for path in sorted(root.glob(f"{arch}-{data}-*-seed{seed}-*")):
        is_ours = re.search(r"-seed\d+-[0-9a-f]{8}(-code-[0-9a-f]{8})?$", path.name)
        folder = RunFolder(path)
        if is_ours and (work := _work_in(folder)):
            explained = present.explained_by_edits(work.origin, folder)
            if not diff(work.origin.settings, experiment.settings, explained):
                works[folder] = work
    return RunFolder(root / f"{arch}-{data}-{policy}-seed{seed}-{named.digest}"), works


def _by_name(named: RunFolder, experiment: Experiment, present: Present) -> dict[RunFolder, _Work]:
    """Only a command that asks for versions is led to another folder than the one it names."""
    if _work_in(named) is None:
        return {}
    works = {}
    for folder in versions_of(named) if experiment.config.new_if_edited else [named]:
        if work := _work_in(folder):
            changes = Changes(work.origin.settings, work.total_steps, experiment)
            explained = present.explained_by_edits(work.origin, folder)
            if folder == named:
                changes.require_allowed(folder, explained)
            if not changes.refused(explained):
                works[folder] = work
    return works


def _work_in(folder: RunFolder) -> _Work | None:
    """None if there is no result or checkpoint to lose, as after a crash in the first step."""
    with suppress(InputError):
        result = folder.read_whole_result()
        if result.has_ended or folder.last.exists():
            return _Work(result.origin, result.total_steps, result.has_ended)
    if folder.last.exists():
        with suppress(InputError):  # the launch names the damage
            checkpoint = read_checkpoint(folder.last, mapped=True)
            if origin := checkpoint.origin:
                steps = checkpoint.progress.get("total_steps")
                return _Work(origin, steps, checkpoint.entry["finished"])
    return None
