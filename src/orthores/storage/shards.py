"""The tensors of a sharded checkpoint, which torch.distributed.checkpoint keeps beside its file.

The file has a meta tensor in the place of each, and names their folder and its checksums. It is
written last, so a save is whole or absent.
"""

import pickle
import uuid
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, distributed
from torch.distributed import checkpoint as dcp
from torch.distributed.tensor import DTensor

from orthores.errors import DamagedFile, InputError, one_line
from orthores.storage.files import file_checksum

Part = Literal["weights", "optimizer"]  # apart, so that reading one verifies no more than it
Place = tuple[Any, ...]  # a weight's name, or an optimizer's number, a parameter's and a key

_PARTS: tuple[Part, ...] = ("weights", "optimizer")
_PREFIX, _INDEX = "shards-", ".metadata"
_NAME_DIGITS = 12
_IN_AN_INDEX = {
    "torch": "Size float64 float32 float16 bfloat16",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorProperties "
    "TensorStorageMetadata ChunkStorageMetadata _MEM_FORMAT_ENCODING",
}


def holders(checkpoint: Mapping[str, Any], part: Part) -> dict[Place, dict[str, Tensor]]:
    """For each tensor, the dict that has it under the last key of its place."""
    dicts: dict[Place, dict[str, Any]] = {(): checkpoint["state_dict"]}
    if part == "optimizer":
        optimizers = enumerate(checkpoint.get("optimizer_states", ()))
        dicts = {(n, i): slots for n, stored in optimizers for i, slots in stored["state"].items()}
    return {
        (*place, key): holder
        for place, holder in dicts.items()
        for key, value in holder.items()
        if isinstance(value, Tensor)
    }


def write_shards(checkpoint: dict[str, Any], path: Path) -> None:
    """Move the shards out of a checkpoint that is bound for `path`. Every rank must call this."""
    name = _of_all_ranks(_PREFIX + uuid.uuid4().hex[:_NAME_DIGITS])[0]
    folder, rank = path.parent / name, distributed.get_rank()
    for part in _PARTS:
        shards = {}
        for place, holder in holders(checkpoint, part).items():
            shard = holder[place[-1]]
            if isinstance(shard, DTensor):
                shards[_key(place)] = shard
                holder[place[-1]] = torch.empty(shard.shape, dtype=shard.dtype, device="meta")
        try:
            dcp.save(shards, storage_writer=_Writer(folder / part))
        except dcp.CheckpointException as error:
            cause = one_line(_first_cause(error))  # torch turns a full disk into a riddle
            raise OSError(
                f"{folder}: cannot save the checkpoint, perhaps as the disk is full ({cause}); "
                "the previous one is intact"
            ) from error
    own = [*folder.glob(f"*/__{rank}_*"), *(folder.glob(f"*/{_INDEX}") if rank == 0 else ())]
    found = _of_all_ranks({f"{file.parent.name}/{file.name}": file_checksum(file) for file in own})
    files = {file: digits for of_rank in found for file, digits in of_rank.items()}
    checkpoint["orthores"]["shards"] = {"folder": name, "files": files}


def read_shards(
    path: Path,
    checkpoint: Mapping[str, Any],
    part: Part,
    like: Callable[[Place], Tensor] | None = None,
) -> None:
    """Fill in what the checkpoint from `path` lacks: whole, or sharded as what `like` gives."""
    missing = {
        p: holder for p, holder in holders(checkpoint, part).items() if holder[p[-1]].is_meta
    }
    if not missing:
        return
    stored = checkpoint["orthores"]["shards"]
    folder = path.resolve().parent / stored["folder"]
    if not folder.is_dir():
        raise DamagedFile(
            f"{path}: is sharded, and needs the folder {folder.name} beside it, which is missing; "
            "copy the two together, or export the checkpoint where it was written"
        )
    targets = {}
    for place, holder in missing.items():
        shape, dtype = holder[place[-1]].shape, holder[place[-1]].dtype
        empty = (
            torch.empty_like(like(place), dtype=dtype) if like else torch.empty(shape, dtype=dtype)
        )
        targets[_key(place)] = holder[place[-1]] = empty
    with _as_damage(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # that it reads in one process
        reader = _Reader(folder / part, stored["files"])
        dcp.load(targets, storage_reader=reader, no_dist=like is None)


@contextmanager
def dropping_its_shards(path: Path) -> Iterator[None]:
    """Wraps the replacement or removal of a checkpoint, and then deletes the shards that it named.

    Its folder may be the user's, or be shared with other runs, so nothing else there is touched.
    """
    named = set()
    if _shard_folders(path.parent):
        with suppress(Exception):  # a missing or damaged checkpoint names none
            named = {_shards_named_by(path)}
    yield
    _remove_unless_named(path.parent, named & _shard_folders(path.parent))


def remove_abandoned_shards(folder: Path) -> None:
    """Delete the shards of saves that were killed. The folder must belong to one locked run."""
    _remove_unless_named(folder, _shard_folders(folder))


def _shard_folders(folder: Path) -> set[str]:
    return {path.name for path in folder.glob(_PREFIX + "[0-9a-f]" * _NAME_DIGITS)}


def _shards_named_by(path: Path) -> str | None:
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return stored["orthores"].get("shards", {}).get("folder")


def _remove_unless_named(folder: Path, names: set[Any]) -> None:
    if not names:
        return
    files = (path for path in folder.glob("[!.]*") if path.is_file())
    checkpoints = [path for path in files if path.suffix == ".ckpt" or zipfile.is_zipfile(path)]
    try:
        in_use = {_shards_named_by(path) for path in checkpoints}
    except Exception:  # an unreadable checkpoint may name any of them
        return
    for name in names - in_use:
        parts = [folder / name / part for part in _PARTS]
        for part in parts:
            for file in *part.glob("__*_*.distcp"), *part.glob(f"{_INDEX}*"):
                file.unlink()
        for emptied in *parts, folder / name:
            with suppress(OSError):  # it holds a file that no save wrote
                emptied.rmdir()


def _key(place: Place) -> str:
    return ".".join(map(str, place))


def _of_all_ranks(own: Any) -> list[Any]:
    parts = [own] * distributed.get_world_size()
    distributed.all_gather_object(parts, own)
    return parts


def _first_cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


@contextmanager
def _as_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except dcp.CheckpointException as error:
        cause = _first_cause(error)
        if isinstance(cause, InputError):
            raise cause from None
        raise DamagedFile(f"{folder}: is damaged ({one_line(cause)})") from cause


class _Writer(dcp.FileSystemWriter):
    def storage_meta(self) -> None:
        """It would put the folder's path in the index."""


class _Reader(dcp.FileSystemReader):
    """Verifies each file that this rank reads, and runs no code from the pickled index."""

    def __init__(self, folder: Path, checksums: dict[str, str]) -> None:
        super().__init__(folder)
        self._folder, self._checksums = folder, checksums
        with self._verified(_INDEX).open("rb") as file:  # now, since torch 2.11 hides a later error
            self._index = _IndexUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._index

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        for name in {self.storage_data[item.storage_index].relative_path for item in plan.items}:
            self._verified(name)
        return super().read_data(plan, planner)

    def _verified(self, name: str) -> Path:
        path, expected = self._folder / name, self._checksums.get(f"{self._folder.name}/{name}")
        if not (expected and path.is_file() and file_checksum(path) == expected):
            raise DamagedFile(f"{path}: is missing, truncated or damaged; restore it from a backup")
        return path


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _IN_AN_INDEX.get(module, "").split():
            raise InputError(f"the shards' index names {module}.{name}, which is never loaded")
        return super().find_class(module, name)
