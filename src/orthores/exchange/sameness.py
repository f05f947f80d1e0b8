"""Refusing to run stored weights in code that computes another function."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from orthores.errors import InputError, one_line
from orthores.models.witness import Witness, departure_from
from orthores.residual.policy import walk
from orthores.residual.rules.basic import global_updates
from orthores.residual.site import find_sites
from orthores.storage.checkpoint import Checkpoint
from orthores.storage.imports import imported_source
from orthores.storage.run_folder import RunFolder
from orthores.storage.source import Source, listed
from orthores.storage.versions import UNKNOWN_CODE, edited_modules


def users_source(net: nn.Module) -> Source:
    """The user's own modules that the network and its rule stand on."""
    parts = [*net.modules(), *walk(find_sites(net)[0].policy)]
    return imported_source({type(part) for part in parts})


def require_function_of_checkpoint(net: nn.Module, checkpoint: Checkpoint) -> None:
    """`net` has the checkpoint's weights, and its rule stands at the checkpoint's step."""
    witness, origin = checkpoint.entry["witness"], checkpoint.origin
    fault = witness and _fault(witness, net)
    if witness and not fault:
        return
    trained, archive = Source({}, {}), None
    if origin:
        places = (RunFolder(place).source for place in checkpoint.path.resolve().parents[1:3])
        archives = (place / f"{origin.sources[-1]}.zip" for place in places)
        archive = next(filter(Path.exists, archives), None)
        trained = origin.read_sources(archive.parent if archive else checkpoint.path)[0][-1]
    _refuse(checkpoint.path, net, fault, trained, archive)


def require_function_of_export(
    net: nn.Module, path: Path, witness: Witness | None, own_code: Mapping[str, str]
) -> None:
    fault = witness and _fault(witness, net)
    if fault:
        _refuse(path, net, fault, Source({**own_code}, {}), None)


def _fault(witness: Witness, net: nn.Module) -> str:
    try:
        departure = departure_from(witness, net)
        if departure and any(update.batch_dim for update in global_updates(net)):
            for update in global_updates(net):  # earlier releases trained with axis 0 as the batch
                update.batch_dim = 0
            departure = departure_from(witness, net)
    except Exception as error:
        return f"it fails on an input that it used to accept ({one_line(error)})"
    return f"its output for a stored input is off by {departure:.2%}" if departure else ""


def _refuse(
    path: Path, net: nn.Module, fault: object, trained: Source, archive: Path | None
) -> None:
    """Without a witness, all that can be told is whether the user's own modules are the same."""
    own = users_source(net)
    if fault:
        edited = edited_modules(trained, own).keys() - {UNKNOWN_CODE}
        cause = f"the network is no longer the one that these weights were trained in: {fault}"
    else:
        edited = set(own.edits_since(trained))
        cause = "these weights hold no record of what they computed, so their code must be the same"
        if not edited:
            return
    if not edited:
        advice = (
            "No edit is known, so a library has changed, or the network depends on something "
            "outside its state dict."
        )
    elif archive:
        advice = f"{listed(edited)} has been edited. The old files are in {archive}."
    else:
        advice = f"{listed(edited)} has been edited. The run's folder has the old files in source/."
    raise InputError(f"{path}: {cause}. {advice}")
