"""Writing checkpoints beside training, so that a short epoch does not wait for the disk."""

import copy
import io
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from orthores.storage.atomic import atomic_file
from orthores.storage.shards import dropping_its_shards


def serialise(checkpoint: dict[str, Any]) -> memoryview:
    content = io.BytesIO()
    torch.save(checkpoint, content)  # to memory: torch would turn a full disk into a riddle
    return content.getbuffer()


def write_checkpoint(content: memoryview, path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with dropping_its_shards(path), atomic_file(path) as file:
            file.write(content)
    except OSError as error:
        cause = f"cannot save the checkpoint ({error.strerror}); the previous one is intact"
        raise OSError(error.errno, cause, str(path)) from error


def host_copy(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy on the CPU that training no longer changes. Tied weights stay one tensor."""
    by_place: dict[tuple[object, ...], Tensor] = {}
    by_id: dict[int, Tensor] = {}

    def keep(tensor: Tensor) -> None:
        place: tuple[object, ...] = (id(tensor),)
        if tensor.is_meta:  # it stands for shards
            return
        if tensor.layout == torch.strided:
            place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if place not in by_place:
            by_place[place] = tensor.detach().to("cpu", copy=True)
        by_id[id(tensor)] = by_place[place]

    apply_to_collection(checkpoint, Tensor, keep)
    return copy.deepcopy(checkpoint, by_id)


@dataclass
class _Save:
    checkpoint: dict[str, Any]
    paths: list[Path]
    on_written: Callable[[], None]


class CheckpointWriter:
    """One thread writes the saves in order. A newer save takes over a path that still waits."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._waiting: list[_Save] = []
        self._lock = Lock()
        self._writes: list[Future[None]] = []
        self._failed = False

    def submit(
        self, checkpoint: dict[str, Any], paths: Sequence[Path], on_written: Callable[[], None]
    ) -> None:
        """`on_written` is called from the thread, once the last of `paths` holds this save."""
        save = _Save(host_copy(checkpoint), list(paths), on_written)
        with self._lock:
            for older in self._waiting:
                older.paths = [path for path in older.paths if path not in paths]
                older.on_written = lambda: None
            self._waiting = [older for older in self._waiting if older.paths] + [save]
        self._writes.append(self._thread.submit(self._write_waiting))

    def raise_if_failed(self) -> None:
        while self._writes and self._writes[0].done():
            self._writes.pop(0).result()

    def wait(self) -> None:
        while self._writes:
            self._writes.pop(0).result()

    def _write_waiting(self) -> None:
        with self._lock:
            saves, self._waiting = self._waiting, []
        if self._failed:  # a later last.ckpt would name a best that was never written
            return
        try:
            for save in saves:
                content = serialise(save.checkpoint)
                for path in save.paths:
                    write_checkpoint(content, path)
                save.on_written()
        except BaseException:
            self._failed = True
            raise
