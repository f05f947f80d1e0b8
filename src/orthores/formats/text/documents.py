"""The documents in a file of plain text, JSON Lines, CSV or parquet, read a piece at a time."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from orthores.errors import InputError
from orthores.formats.tables import (
    DECOMPRESSORS,
    INVALID,
    PIECE_CHARACTERS,
    open_text,
    parquet_schema,
    read_csv_column,
    read_json_lines,
    read_parquet_column,
    require_column,
)

PLAIN, CSV = (".txt", ".md", ".raw"), (".csv", ".tsv")
TABLES = (".jsonl", ".ndjson", ".json", ".parquet", *CSV)
CONTAINERS = (
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".br", ".arrow", ".feather", ".avro", ".orc", ".h5"),
    *(".pdf", ".docx", ".epub", ".rtf", ".xlsx", ".sqlite", ".warc", ".npz", ".pt", ".pkl"),
    ".safetensors",
)
# For those under another name: zip, tar, PDF, Arrow, NumPy, SQLite, parquet, gzip and zstd.
_SIGNATURE = re.compile(
    rb"PK\x03\x04|.{257}ustar[ \0][ 0]|%PDF-|ARROW1\0|\x93NUMPY|SQLite format 3\0|PAR1\x15"
    rb"|\x1f\x8b\x08|\x28\xb5\x2f\xfd",
    re.DOTALL,
)

# A token most likely ends here.
_UP_TO_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_NOT_TEXT = re.compile("[\x00-\x08\x0e-\x1f\ud800-\udfff]")


@dataclass(frozen=True)
class Piece:
    text: str
    starts_document: bool
    invalid: int  # how many of its U+FFFD stand for something that was not Unicode
    lead: str = ""  # the text just before it, in whose light it is tokenised


def unpacked(path: Path) -> Path:
    """The name that it had before it was compressed."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def kind_of(path: Path) -> str:
    return unpacked(path).suffix.lower()


def refuse_container(path: Path) -> None:
    with open_text(path) as file:
        start = file.buffer.read(512)
    if kind_of(path) in CONTAINERS or _SIGNATURE.match(start):
        raise InputError(
            f"{path}: is not text or tokens, but a container that is not read under this name; "
            "unpack or convert it, or give it the suffix of its format"
        )


def read_pieces(path: Path, column: str, join_rows: bool = False) -> Iterator[Piece]:
    """A plain file is one document, and so is each row of the others. Empty ones are skipped."""
    if kind_of(path) not in TABLES:
        yield from read_plain(path)
    elif join_rows:
        yield from _document(part for row in read_rows(path, column) for part in _as_line(row))
    else:
        for row in read_rows(path, column):
            yield from _document(row)


def read_plain(path: Path) -> Iterator[Piece]:
    refuse_container(path)
    with open_text(path) as file:
        start = file.read(PIECE_CHARACTERS)
        if len(_NOT_TEXT.findall(start)) > len(start) / 10:
            raise InputError(
                f"{path}: is not text in UTF-8 or UTF-16; token files need --data.name tokens"
            )
        rest, first = "", True
        if start.isspace() and len(start) < PIECE_CHARACTERS:
            return
        for more in chain([start] if start else [], iter(lambda: file.read(PIECE_CHARACTERS), "")):
            text = rest + more
            gap = _UP_TO_LAST_GAP.match(text)
            end = gap.end() if gap else len(text)
            yield _piece(text[:end], first)
            rest, first = text[end:], False
    if rest:
        yield _piece(rest, False)


def read_rows(path: Path, column: str) -> Iterator[Iterable[str]]:
    """The text of each row, in parts."""
    for where, value in _values(path, column):
        if isinstance(value, str):
            yield (value[i : i + PIECE_CHARACTERS] for i in range(0, len(value), PIECE_CHARACTERS))
        elif isinstance(value, Iterator):
            yield value
        elif value is not None:
            raise InputError(
                f"{where}: {column} must be text, not {type(value).__name__}", key="data.column"
            )


def _values(path: Path, column: str) -> Iterator[tuple[str, Any]]:
    if kind_of(path) == ".parquet":
        require_column(path, column, parquet_schema(path).names)
        yield from read_parquet_column(path, column)
    elif kind_of(path) in CSV:
        yield from read_csv_column(path, column)
    else:
        for where, record in read_json_lines(path, column):
            require_column(where, column, record)
            yield where, record[column]


def _as_line(row: Iterable[str]) -> Iterator[str]:
    last = ""
    for last in filter(None, row):
        yield last
    if not last.endswith("\n"):
        yield "\n"


def _document(parts: Iterable[str]) -> Iterator[Piece]:
    held, first = "", True
    for part in parts:
        held += part
        if len(held) > PIECE_CHARACTERS and not held.endswith("\r"):
            yield _piece(held.replace("\r\n", "\n"), first)
            held, first = "", False
    if held and not (first and held.isspace()):
        yield _piece(held.replace("\r\n", "\n"), first)


def _piece(text: str, starts_document: bool) -> Piece:
    valid, invalid = INVALID.subn("\ufffd", text)
    return Piece(valid, starts_document, invalid)
