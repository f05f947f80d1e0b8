"""The files of an export."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from orthores.errors import InputError
from orthores.storage.files import read_record, require_keys, sha256_of, with_checksum, write_json
from orthores.storage.upgrades import EXPORT_VERSION, upgraded_export

DESCRIPTION, WEIGHTS, ONNX = "orthores.json", "model.safetensors", "model.onnx"
_MAX_DESCRIPTION_BYTES = 64 * 2**20
_TYPES: dict[str, type | UnionType] = {
    "architecture": dict | None,
    "policy": dict | str,
    "class_names": list | None,
    "preprocessing": dict | None,
    "progress": dict | None,
    "example_input": dict | None,
    "sites": list,
    "buffer_dtype": str | None,
    "data_memory": dict | None,
    "witness": dict | None,
    "own_code": dict,
    "tied": dict,
    "sha256": dict,
}


@dataclass(frozen=True, kw_only=True)
class StoredModel:
    """What every kind of file is read into. docs/stored_formats.md has the fields."""

    weights: dict[str, Tensor]
    architecture: dict[str, Any] | None
    policy: Any
    class_names: list[str] | None = None
    preprocessing: dict[str, Any] | None = None
    progress: dict[str, int] | None = None
    example_input: dict[str, Any] | None = None
    sites: list[str] | None = None
    buffer_dtype: str | None = None
    data_memory: dict[str, Any] | None = None
    witness: dict[str, Any] | None = None
    own_code: dict[str, str] = field(default_factory=dict)


def _described_fields() -> list[str]:
    return [part.name for part in fields(StoredModel) if part.name != "weights"]


def check_destination(folder: Path, *, onnx: bool, overwrite: bool) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, but an export is a folder")
    names = [DESCRIPTION, WEIGHTS, ONNX] if onnx else [DESCRIPTION, WEIGHTS]
    taken = [name for name in names if (folder / name).exists()]
    if taken and not overwrite:
        raise InputError(
            f"{folder}: already holds {' and '.join(taken)}; choose another folder, or set "
            "overwrite to replace the export"
        )


def write_export(
    folder: Path, stored: StoredModel, write_onnx: Callable[[Path], None] | None
) -> None:
    """Write every file aside, then move them in. The description goes last and pins the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=folder) as scratch:
        staging = Path(scratch)
        weights, tied = _untied(stored.weights)
        save_file(weights, staging / WEIGHTS, metadata={"format": "pt"})
        if write_onnx:
            write_onnx(staging / ONNX)
        digests = {
            name: sha256_of(staging / name) for name in (WEIGHTS, ONNX)[: 1 + bool(write_onnx)]
        }
        plain = {name: getattr(stored, name) for name in _described_fields()}
        description = {"format_version": EXPORT_VERSION, **plain, "tied": tied, "sha256": digests}
        write_json(staging / DESCRIPTION, with_checksum(description))
        _check_size(staging / DESCRIPTION, folder / DESCRIPTION)
        for name in digests:
            shutil.copymode(staging / DESCRIPTION, staging / name)  # safetensors ignores the umask
            with (staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        if not write_onnx and _holds_own_onnx(folder):  # it would pass for the new model
            (folder / ONNX).unlink()
        for name in *digests, DESCRIPTION:
            os.replace(staging / name, folder / name)


def read_export(folder: Path) -> StoredModel:
    description, path = _read_description(folder), folder / WEIGHTS
    if not path.is_file():
        raise InputError(f"{path}: no such file, so the export is incomplete")
    if sha256_of(path) != description["sha256"].get(WEIGHTS):
        raise InputError(
            f"{path}: is not the file that {DESCRIPTION} describes; it is truncated, changed or "
            "from another export"
        )
    try:
        # Copied, so that the model does not depend on a file that may be replaced.
        weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
        weights |= {alias: weights[name] for alias, name in description["tied"].items()}
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{path}: cannot be read as described ({error!r})") from error
    return StoredModel(weights=weights, **{name: description[name] for name in _described_fields()})


def _read_description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    if not path.is_file():
        hint = ""
        if (folder / "checkpoints").is_dir():
            hint = f"; for a run, name a file in {folder / 'checkpoints'}"
        raise InputError(f"{folder}: has no {DESCRIPTION}, so it is not a whole export{hint}")
    _check_size(path, path)
    description = upgraded_export(read_record(path, EXPORT_VERSION))
    require_keys(path, description, _TYPES)
    return description


def _check_size(path: Path, shown: Path) -> None:
    if path.stat().st_size > _MAX_DESCRIPTION_BYTES:
        raise InputError(f"{shown}: is larger than {_MAX_DESCRIPTION_BYTES >> 20} MiB")


def _holds_own_onnx(folder: Path) -> bool:
    try:
        return _read_description(folder)["sha256"].get(ONNX) == sha256_of(folder / ONNX)
    except (InputError, OSError):
        return False


def _untied(weights: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor once, and for every further name of a tensor its first name."""
    first_names: dict[tuple[Any, ...], str] = {}
    unique, tied = {}, {}
    for name, tensor in weights.items():
        identity = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if first_names.setdefault(identity, name) == name:
            unique[name] = tensor.cpu().contiguous().clone()
        else:
            tied[name] = first_names[identity]
    return unique, tied
