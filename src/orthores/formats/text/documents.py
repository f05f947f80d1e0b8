"""The documents in a file or in a split on the Hub, read a piece at a time."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orthores.errors import InputError
from orthores.formats.files import stamp_files
from orthores.formats.hub import PREFIX, HubSet
from orthores.formats.tables import (
    DECOMPRESSORS,
    UTF_8,
    open_delimited,
    open_text,
    parquet_schema,
    read_json_lines,
    read_parquet_column,
    wrong_encoding,
)

PLAIN, CSV = (".txt", ".md", ".raw"), (".csv", ".tsv")
TABLES = (".jsonl", ".ndjson", ".json", ".parquet", *CSV)
CONTAINERS = (
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".br", ".arrow", ".feather", ".avro", ".orc", ".h5"),
    *(".pdf", ".docx", ".epub", ".rtf", ".xlsx", ".sqlite", ".warc", ".npz", ".pt", ".pkl"),
    ".safetensors",
)
PIECE_CHARACTERS = 1 << 16


class Piece(NamedTuple):
    text: str
    starts_document: bool
    lead: str = ""  # the text just before it, in whose light it is tokenised


@dataclass(frozen=True)
class Reading:
    """The options that say how text is read."""

    column: str = "text"
    join_rows: bool = False
    encoding: str = UTF_8


@dataclass(frozen=True)
class Text(ABC):
    """Each row is a document, unless the rows are joined. Empty documents are skipped."""

    reading: Reading

    @abstractmethod
    def stamp(self) -> str:
        """A cheap digest that changes whenever the text may have."""

    @abstractmethod
    def cells(self) -> Iterator[tuple[str, Any]]:
        """The value in each row, after its place for error messages."""

    def pieces(self) -> Iterator[Piece]:
        if self.reading.join_rows:
            lines = (row if row.endswith("\n") else f"{row}\n" for row in self._rows())
            yield from _document(part for line in lines for part in _parts(line))
        else:
            for row in self._rows():
                yield from _document(_parts(row))

    def _rows(self) -> Iterator[str]:
        for where, value in self.cells():
            if isinstance(value, str):
                yield value
            elif value is not None:
                fault = f"{self.reading.column} must be text, not {type(value).__name__}"
                raise InputError(f"{where}: {fault}", key="data.column")

    def _require_column(self, where: object, found: Collection[str]) -> None:
        if self.reading.column not in found:
            raise NoText(
                f"{where}: has no column {self.reading.column!r}, only {list(found)[:10]}; "
                "data.column names the one with the text",
                key="data.column",
            )


class NoText(InputError):
    """A table lacks the column that holds the text."""


@dataclass(frozen=True)
class TextFile(Text):
    """Plain text, which is one document, or JSON Lines, CSV or parquet."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def stamp(self) -> str:
        return stamp_files([self.path.resolve()])

    def pieces(self) -> Iterator[Piece]:
        return super().pieces() if kind_of(self.path) in TABLES else _document(self._plain_parts())

    def cells(self) -> Iterator[tuple[str, Any]]:
        path, column, encoding = self.path, self.reading.column, self.reading.encoding
        if kind_of(path) == ".parquet":
            self._require_column(path, parquet_schema(path).names)
            yield from read_parquet_column(path, column)
        elif kind_of(path) in CSV:
            with open_delimited(path, encoding, lambda line: bool(self._named(line))) as table:
                header, rows = table
                self._require_column(path, [column] if self._named(header) else header)
                place, needed = header.index(self._named(header)[0]), len([*filter(None, header)])
                for where, cells in rows:
                    if len(cells) < max(needed, place + 1):
                        raise InputError(f"{where}: has {len(cells)} cell(s), not {len(header)}")
                    yield where, cells[place]
        else:
            for where, record in read_json_lines(path, encoding):
                self._require_column(where, record)
                yield where, record[column]

    def _named(self, header: list[str]) -> list[str]:
        """Spreadsheets' headers come in any case."""
        column = self.reading.column
        return [column] if column in header else [n for n in header if n.lower() == column.lower()]

    def _plain_parts(self) -> Iterator[str]:
        refuse_container(self.path)
        with open_text(self.path, self.reading.encoding) as file:
            part = file.read(PIECE_CHARACTERS)
            if "\0" in part:  # UTF-16 without its mark can pass for UTF-8, and so can token files
                line = 1 + part.count("\n", 0, part.index("\0"))
                raise wrong_encoding(f"{self.path}: line {line}", self.reading.encoding)
            while part:
                yield part
                part = file.read(PIECE_CHARACTERS)


@dataclass(frozen=True)
class HubText(Text):
    source: HubSet
    part: str

    def __str__(self) -> str:
        return f"the split {self.part} of {PREFIX}{self.source.name}"

    def stamp(self) -> str:
        return f"{self.source.stamp} {self.part}"

    def cells(self) -> Iterator[tuple[str, Any]]:
        where = str(self)
        with self.source.naming_faults():
            for batch in self.source.parts[self.part].with_format("arrow").iter(256):
                self._require_column(where, batch.column_names)
                for value in batch[self.reading.column].to_pylist():
                    yield where, value


def unpacked(path: Path) -> Path:
    """The name that it had before it was compressed."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def kind_of(path: Path) -> str:
    return unpacked(path).suffix.lower()


def refuse_container(path: Path) -> None:
    if kind_of(path) in CONTAINERS:
        raise InputError(f"{path}: is a container, and not text or tokens; unpack or convert it")


def _parts(text: str) -> Iterator[str]:
    return (text[i : i + PIECE_CHARACTERS] for i in range(0, len(text), PIECE_CHARACTERS))


def _document(parts: Iterable[str]) -> Iterator[Piece]:
    held, is_first = "", True
    for part in parts:
        held += part
        if len(held) >= PIECE_CHARACTERS and not held.endswith("\r"):
            yield Piece(held.replace("\r\n", "\n"), is_first)
            held, is_first = "", False
    if held and not (is_first and held.isspace()):
        yield Piece(held.replace("\r\n", "\n"), is_first)
