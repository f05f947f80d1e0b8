"""What a run depends on beside its settings: the modules that it imported, and its input files."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from orthores.config.components import to_plain
from orthores.formats.cache import file_digest
from orthores.models.factory import NAMED, find_architecture, output_layers
from orthores.residual.policy import walk
from orthores.residual.site import policy_parameters
from orthores.residual.spec import to_spec
from orthores.runs.config import as_list
from orthores.runs.experiment import Experiment
from orthores.storage.files import checksum
from orthores.storage.imports import imported_source, require_as_on_disk
from orthores.storage.source import Source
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
