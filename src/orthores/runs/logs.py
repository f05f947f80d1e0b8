"""The run's tables and TensorBoard events, which a resume cuts back to its checkpoint."""

import io
import itertools
import os
import socket
import time
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter
from torch.utils.tensorboard.summary import hparams

from orthores.compat import use_file_writer, write_summary
from orthores.residual.probe import site_of
from orthores.scores import Score
from orthores.storage.files import append, checksum, file_checksum, naming, set_aside
from orthores.storage.run_folder import EVENTS_PREFIX, RunFolder
from orthores.storage.tables import (
    COLUMNS,
    TableContent,
    append_rows,
    as_csv,
    read_table,
    record_of,
    write_table,
)

_MAX_WAITING_ROWS = 2000
_MAX_WAITING_SECONDS = 5  # `status` reads a live run's step from its table

_NOT_OF_SITES = ("train", "val", "lr", "progress")  # a site may be named loss

_FILE_NUMBERS = itertools.count()


class TableLogger(Logger):
    """Every point at full precision. TensorBoard keeps float32 and shows only a sample."""

    def __init__(self, folder: RunFolder, sites: Collection[str]) -> None:
        super().__init__()
        self._folder, self._sites = folder, set(sites)
        self._metrics: list[tuple[Any, ...]] = []
        self._stream: list[tuple[Any, ...]] = []
        self._stamps: dict[Path, list[tuple[int, int]]] = {}
        self._saved_at = time.monotonic()

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """config.yaml holds them."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = int(step or 0)  # as TensorBoard files it
        for tag, value in metrics.items():
            statistic, _, site = tag.partition("/")
            if site_of(site) in self._sites and statistic not in _NOT_OF_SITES:
                self._stream.append((step, site, statistic, float(value)))
            else:
                self._metrics.append((step, tag, float(value)))
        is_due = time.monotonic() - self._saved_at >= _MAX_WAITING_SECONDS
        if is_due or len(self._metrics) + len(self._stream) > _MAX_WAITING_ROWS:
            self.save()

    @rank_zero_only
    def save(self) -> None:
        metrics, stream, self._metrics, self._stream = self._metrics, self._stream, [], []
        self._append(self._folder.metrics, metrics)
        self._append(self._folder.stream, stream)
        self._saved_at = time.monotonic()

    def finalize(self, status: str) -> None:
        self.save()

    def _append(self, table: Path, rows: list[tuple[Any, ...]]) -> None:
        if table in self._stamps and _stamps(table) != self._stamps[table]:  # someone has saved it
            write_table(table, _recovered(table).csv)
        if rows:
            append_rows(table, rows)
        if table.exists():
            self._stamps[table] = _stamps(table)


class BoardLogger(TensorBoardLogger):
    """Writes straight into the run folder, one event for all the values of a call."""

    def __init__(self, folder: RunFolder, scores: Sequence[Score]) -> None:
        super().__init__(folder.path, name="", version="", default_hp_metric=False)
        self._score_tags = [f"val/{score.name}" for score in scores]

    @property
    @rank_zero_experiment
    def experiment(self) -> "EventWriter":
        if not isinstance(self._experiment, EventWriter):
            self._experiment = EventWriter(self.log_dir)
        return self._experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """For the HParams page, where the stock logger would also log a made-up score."""
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in params.items()}
        for summary in hparams(plain, dict.fromkeys(self._score_tags, 0)):
            write_summary(self.experiment, summary, None)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = [Summary.Value(tag=tag, simple_value=float(v)) for tag, v in metrics.items()]
        write_summary(self.experiment, Summary(value=values), step)

    @rank_zero_only
    def save(self) -> None:
        """Events are written as they come. The stock logger would add an hparams.yaml."""


def sync_logs(folder: RunFolder) -> dict[str, int]:
    """Force the logs to disk and return their sizes, for a checkpoint to remember."""
    logs = folder.logs()
    for path in *logs, *filter(Path.exists, map(record_of, logs)):
        with naming(path), path.open("ab") as file:
            os.fsync(file.fileno())
    return {path.name: _size(path) for path in logs}


def log_checksums(folder: RunFolder) -> dict[str, str]:
    """For a checkpoint to remember beside the sizes."""
    return {path.name: file_checksum(path) for path in folder.logs()}


def rewind_logs(
    folder: RunFolder, sizes: Mapping[str, int], checksums: Mapping[str, str], step: int
) -> None:
    """Drop what was logged after the checkpoint at `step`, and repair what came before it."""
    for table in folder.metrics, folder.stream:
        if table.name in sizes:
            _rewind_table(table, sizes[table.name], checksums.get(table.name), step)
        else:
            table.unlink(missing_ok=True)
            record_of(table).unlink(missing_ok=True)
    events = {name: size for name, size in sizes.items() if name.startswith(EVENTS_PREFIX)}
    _rewind_events(folder, events, checksums)


def _rewind_table(table: Path, size: int, expected: str | None, step: int) -> None:
    content = _recovered(table)
    kept = content.csv[:size]
    last_step = kept[kept.rfind(b"\n", 0, -1) + 1 :].partition(b",")[0]
    is_late = last_step.isdigit() and int(last_step) > step
    if is_late or not kept.endswith(b"\n"):  # with rows lost or rounded, the size says nothing
        rows = [row for row in content.rows() if int(row[0]) <= step]
        kept = as_csv([COLUMNS[table.name], *rows])
    if len(kept) < size:
        message = f"{table} is shorter than at the checkpoint, so it has lost rows or digits"
        warnings.warn(message, stacklevel=1)
    elif expected and checksum(kept) != expected:
        message = f"{table} has changed since the checkpoint, and the run's own record is lost"
        warnings.warn(message, stacklevel=1)
    write_table(table, kept)


def _recovered(table: Path) -> TableContent:
    content = read_table(table)
    if content.problem:
        kept = f"; the changed file is now {set_aside(table).name}" if table.exists() else ""
        warnings.warn(content.problem + kept, stacklevel=1)
    return content


def _rewind_events(
    folder: RunFolder, sizes: Mapping[str, int], checksums: Mapping[str, str]
) -> None:
    def is_intact(path: Path) -> bool:
        size, expected = sizes[path.name], checksums.get(path.name)
        return _size(path) >= size and (not expected or expected == file_checksum(path, size))

    for name in sizes:  # the hidden list may not have come along with a copy of the folder
        folder.claim_events(name)
    damaged = [folder.path / name for name in sizes if not is_intact(folder.path / name)]
    for path in folder.events():
        if damaged or path.name not in sizes:
            path.unlink()
        else:
            os.truncate(path, sizes[path.name])
    if damaged:
        message = (
            f"{damaged[0]} is damaged or missing; its curves are written again from the tables"
        )
        warnings.warn(message, stacklevel=1)
        points = [(int(s), tag, float(v)) for s, tag, v in read_table(folder.metrics).rows()]
        for step, site, statistic, value in read_table(folder.stream).rows():
            points.append((int(step), f"{statistic}/{site}", float(value)))
        write_scalars(folder.path, points)


def _stamps(table: Path) -> list[tuple[int, int]]:
    found = (path.stat() for path in (table, record_of(table)) if path.exists())
    return [(status.st_size, status.st_mtime_ns) for status in found]


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else -1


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


def wandb_loggers(trainer: Trainer) -> list[WandbLogger]:
    return [logger for logger in trainer.loggers if isinstance(logger, WandbLogger)]
