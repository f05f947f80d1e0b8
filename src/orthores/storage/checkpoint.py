"""Checkpoints hold tensors and plain data alone, so reading one runs no pickled code.

A checkpoint is a Lightning checkpoint whose network weights are `state_dict["net.*"]`, with one
more entry, `orthores`. docs/stored_formats.md lists its keys.
"""

import enum
import pickle
import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np
import torch

from orthores.errors import DamagedFile, InputError
from orthores.storage.files import check_format_version
from orthores.storage.source import Origin
from orthores.storage.upgrades import CHECKPOINT_VERSION, upgraded_checkpoint

# These parts of what the data remembers have keys of their own, and the rest is under `data`.
_MEMORY_KEYS = ("classes", "preprocessing", "training_split", "seen")
NET_PREFIX = "net."
_FOLDER_ATTRIBUTE = 0x10
_PLAIN = (type(None), bool, int, float, complex, str, bytes, Counter, torch.Size)
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")
_OTHER_FILES = (
    "the paper's authors' checkpoints work with export and with predict on image files, and their "
    "bare state dicts with orthores.load_authors_weights"
)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint of any format, in today's. `content` is what Lightning loads."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def of(cls, path: Path, content: Any) -> "Checkpoint":
        """From what `read_tensors` or Lightning has read."""
        if not isinstance(content, dict) or not isinstance(content.get("orthores"), dict):
            raise InputError(f"{path}: not an orthores checkpoint; {_OTHER_FILES}")
        check_format_version(path, content["orthores"].get("format_version"), CHECKPOINT_VERSION)
        if not isinstance(content.get("state_dict"), dict):
            raise InputError(f"{path}: has no state_dict")
        return cls(path, content | {"orthores": upgraded_checkpoint(content["orthores"])})

    @property
    def entry(self) -> dict[str, Any]:
        return self.content["orthores"]

    @property
    def step(self) -> int:
        return self.content["global_step"]

    @property
    def weights(self) -> dict[str, torch.Tensor]:
        """Those of the network, without the rest of the task's."""
        return net_weights(self.content)

    @property
    def architecture(self) -> dict[str, Any]:
        """The arguments of `create_model`. It is empty for a network that was built by hand."""
        return self.entry.get("architecture") or {}

    @property
    def policy(self) -> Any:
        return self.entry.get("policy")

    @property
    def progress(self) -> Any:
        return self.entry.get("progress")

    @property
    def memory(self) -> dict[str, Any]:
        """What the data asked to be remembered."""
        apart = {key: self.entry[key] for key in _MEMORY_KEYS if self.entry.get(key) is not None}
        return self.entry["data"] | apart

    @property
    def origin(self) -> Origin | None:
        """None if `fit` did not write it."""
        return Origin.stored_in(self.entry) if "settings" in self.entry else None

    @property
    def is_sharded(self) -> bool:
        return "shards" in self.entry

    def with_shards(self, part: Literal["weights", "optimizer"]) -> "Checkpoint":
        """Fill in that part from the files beside a sharded checkpoint."""
        if self.is_sharded:
            from orthores.storage.shards import read_shards  # slow to import

            read_shards(self.path, self.content, part)
        return self


def read_checkpoint(path: Path, *, mapped: bool = False) -> Checkpoint:
    """With its weights whole. A sharded one's optimizer state stays on the disk."""
    return Checkpoint.of(path, read_tensors(path, mapped=mapped)).with_shards("weights")


def read_tensors(path: Path, *, mapped: bool = False) -> Any:
    """`torch.load` for tensors and plain data only, onto the CPU or `mapped` from the file."""
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}")
    try:
        _check_records(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except PermissionError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except Exception as error:  # a damaged file can fail in any way inside the unpickler
        found = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL (\S+)", str(error))
        if found and found[1] == "argparse.Namespace":
            cause = f"not an orthores checkpoint; {_OTHER_FILES}"
        elif found:
            cause = f"holds pickled objects ({found[1]}), which could run code and are never loaded"
        else:
            raise DamagedFile(
                f"{path}: is truncated, damaged or not a checkpoint; restore it from a backup or "
                "use another checkpoint"
            ) from error
        raise InputError(f"{path}: {cause}") from error


def _check_records(path: Path) -> None:
    """A checkpoint is a zip file with a CRC for each tensor, which torch writes and never reads."""
    with path.open("rb") as file:
        if file.read(2) != b"PK":  # torch's format before 1.6
            return
        with zipfile.ZipFile(file) as archive:
            records = archive.infolist()
            # torch leaves a tensor unfilled if its record is marked as a folder.
            if any(r.external_attr & _FOLDER_ATTRIBUTE and r.file_size for r in records):
                raise zipfile.BadZipFile("a record is marked as a folder")
            # torch.serialization.set_crc32_options(False) leaves them all at zero.
            if any(record.CRC for record in records) and (name := archive.testzip()):
                raise zipfile.BadZipFile(f"{name} fails its CRC")


def describe_network(
    *,
    architecture: Mapping[str, Any] | None,
    policy: Mapping[str, Any],
    progress: Mapping[str, Any],
    example_input: Mapping[str, Any] | None,
    memory: Mapping[str, Any],
    witness: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """The part of the `orthores` entry that any Trainer writes."""
    return {
        "format_version": CHECKPOINT_VERSION,
        "architecture": architecture,
        "policy": policy,
        "progress": progress,
        "example_input": example_input,
        "witness": witness,
        "data": {key: value for key, value in memory.items() if key not in _MEMORY_KEYS},
        **{key: memory.get(key) for key in _MEMORY_KEYS},
    }


def net_weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {
        name.removeprefix(NET_PREFIX): tensor
        for name, tensor in checkpoint["state_dict"].items()
        if name.startswith(NET_PREFIX)
    }


def plain_checkpoint(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Objects that `save_hyperparameters` caught are left out: the config describes them."""
    plain = {k: _plain(v, k) for k, v in checkpoint.items() if k not in _HYPER_PARAMETERS}
    for section in checkpoint.keys() & _HYPER_PARAMETERS:
        plain[section] = {}
        for name, value in checkpoint[section].items():
            with suppress(InputError):
                plain[section][name] = _plain(value, name)
    return plain


def _plain(value: Any, where: str) -> Any:
    if type(value) in _PLAIN or isinstance(value, torch.Tensor | torch.dtype | torch.device):
        return value
    if isinstance(value, Mapping):
        items = {_plain(key, where): _plain(item, f"{where}.{key}") for key, item in value.items()}
        if type(value) is not OrderedDict:
            return items
        ordered = OrderedDict(items)
        vars(ordered).update(vars(value))  # a state dict's versions
        return ordered
    for container in list, tuple, set:
        if isinstance(value, container):
            return container(_plain(item, where) for item in value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, enum.Enum) and isinstance(value, str | int):
        return value.value
    raise InputError(
        f"the checkpoint's {where} is a {type(value).__name__}, which could not be loaded again; "
        "keep tensors, numbers, text, lists and dicts there"
    )
