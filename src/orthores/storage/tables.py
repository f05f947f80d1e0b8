"""A run's two tables. Each has one record, a hidden gzip file, and a CSV copy for people.

A spreadsheet that saves the copy changes its layout and rounds its numbers, so the copy is used
only where there is no record. A record is a series of gzip members, each with its own CRC.
"""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from orthores.storage.files import append, atomic_file, checksum

COLUMNS = {
    "metrics.csv": ("step", "tag", "value"),
    "stream.csv": ("step", "site", "statistic", "value"),
}

_CHUNK_BYTES = 1 << 12


@dataclass(frozen=True)
class TableContent:
    """A table in the layout that a run writes, and what was wrong with its files."""

    csv: bytes
    problem: str = ""
    is_usable: bool = True  # if not, `csv` has only the rows that could be read

    def rows(self) -> Iterator[list[str]]:
        reader = csv.reader(io.StringIO(self.csv.decode(), newline=""))
        next(reader, None)
        return reader


def record_of(table: Path) -> Path:
    return table.with_name(f".{table.name}.gz")


def as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()


def append_rows(table: Path, rows: Sequence[Sequence[object]]) -> None:
    content = as_csv(rows if record_of(table).exists() else [COLUMNS[table.name], *rows])
    append(record_of(table), gzip.compress(content, 1))  # first, so it is never behind the copy
    append(table, content)


def write_table(table: Path, content: bytes) -> None:
    content = content or as_csv([COLUMNS[table.name]])
    for path, stored in (record_of(table), gzip.compress(content, 1)), (table, content):
        with atomic_file(path) as file:
            file.write(stored)


def read_table(table: Path, expected: str | None = None, *, growing: bool = True) -> TableContent:
    """The rows that the run wrote.

    Args:
        expected: The checksum that a finished run recorded.
        growing: Whether a run may be, or have been killed, halfway through the last line.
    """
    copy = table.read_bytes() if table.exists() else b""
    if checksum(copy) == expected:
        return TableContent(copy)
    record = _intact_part(record_of(table))
    if not expected and record.startswith(copy):  # a write reaches the copy later
        return TableContent(record)
    fault = f"{table} {'has been edited, rounded or damaged' if table.exists() else 'is missing'}"
    is_whole = checksum(record) == expected if expected else not copy.startswith(record)
    if is_whole:
        return TableContent(record, f"{fault}, so the run's own record of it is used")

    found = _without_record(table, copy, growing)
    if not found.is_usable or checksum(found.csv) == expected:
        return found
    if expected:
        return TableContent(found.csv, f"{fault}, and the run's own record is lost", bool(copy))
    if record_of(table).exists():
        return TableContent(found.csv, f"{table} has rows that the run's own record lacks")
    return found  # as the first release wrote it


def _intact_part(record: Path) -> bytes:
    """The members before the first that is cut or damaged."""
    stored = record.read_bytes() if record.exists() else b""
    whole: list[bytes] = []
    position = 0
    while position < len(stored):
        member, parts = zlib.decompressobj(wbits=31), []
        while not member.eof and position < len(stored):
            chunk = stored[position : position + _CHUNK_BYTES]
            try:
                parts.append(member.decompress(chunk))
            except zlib.error:
                return b"".join(whole)
            position += len(chunk) - len(member.unused_data)
        if member.eof:
            whole += parts
    return b"".join(whole)


def _without_record(table: Path, copy: bytes, growing: bool) -> TableContent:
    """The copy's rows, if they have the columns and the notation that a run writes."""
    text = copy.decode(json.detect_encoding(copy), errors="replace")
    lines = io.StringIO(text, newline=None).readlines()
    if growing and lines and not lines[-1].endswith("\n"):
        lines.pop()
    columns, reader = COLUMNS[table.name], csv.reader(lines)
    rows: list[Sequence[object]] = []
    unread = []
    while (place := reader.line_num) < len(lines):
        try:
            cells = next(reader)
            if place == 0 and tuple(cells) != columns:
                unread.append(place)
                break  # other columns would be misread
            rows.append(_checked(cells, len(columns)) if place else columns)
        except (ValueError, csv.Error):
            unread.append(place)
    if not unread:
        return TableContent(as_csv(rows))
    cause = f"line {unread[0] + 1} is {lines[unread[0]].strip()[:60]!r}"
    problem = f"{table} cannot be read ({cause}; a run writes {','.join(columns)})"
    return TableContent(as_csv(rows), problem, is_usable=False)


def _checked(cells: list[str], count: int) -> list[str]:
    step, *names, value = cells
    if len(cells) != count or any("\0" in name or "\ufffd" in name for name in names):
        raise ValueError(cells)
    int(step), float(value)  # or a ValueError
    return cells
