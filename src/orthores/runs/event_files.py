"""TensorBoard's events, written by the caller's own thread.

The stock writer has a thread of its own, which on a full disk prints a traceback without a path.
"""

import io
import itertools
import os
import socket
import time
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from orthores.compat import use_file_writer
from orthores.storage.atomic import append
from orthores.storage.run_folder import EVENTS_PREFIX, RunFolder

_FILE_NUMBERS = itertools.count()


class _EventFile(FileWriter):
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads a folder's files in the order of their names.
        name = f"{int(time.time()):010d}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / f"{EVENTS_PREFIX}{name}.{next(_FILE_NUMBERS):04d}"
        RunFolder(folder).claim_events(self._path.name)
        # Under version 1, TensorBoard's slow loader replaces a tag that is written again from an
        # earlier step, as its fast loader always does. The transition marks move that way.
        self.add_event(Event(file_version="brain.Event:1"))

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(
        self, event: Event, step: int | None = None, walltime: float | None = None
    ) -> None:
        event.wall_time, event.step = walltime or time.time(), int(step or event.step)
        record = io.BytesIO()
        RecordWriter(record).write(event.SerializeToString())
        append(self._path, record.getvalue())

    def flush(self) -> None:
        """Nothing is held back."""

    def close(self) -> None:
        """Nothing is held open."""


class EventWriter(SummaryWriter):
    file_writer: FileWriter | None  # type: ignore[assignment]
    all_writers: dict[str, FileWriter] | None  # type: ignore[assignment]

    def __init__(self, folder: str) -> None:
        use_file_writer(self, self._event_file)
        super().__init__(folder)

    def _event_file(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _EventFile(Path(self.log_dir))
            self.all_writers = {self.file_writer.get_logdir(): self.file_writer}
        return self.file_writer


def write_scalars(folder: Path, points: Iterable[tuple[int, str, float]]) -> None:
    """A new event file with these steps, tags and values."""
    file = _EventFile(folder)
    for step, group in itertools.groupby(sorted(points, key=itemgetter(0)), itemgetter(0)):
        values = [Summary.Value(tag=tag, simple_value=value) for _, tag, value in group]
        file.add_summary(Summary(value=values), step)
