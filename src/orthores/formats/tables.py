"""Reading text, and the rows of delimited text, JSON Lines and parquet."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
from pyarrow.parquet import ParquetFile

from orthores.errors import InputError, one_line
from orthores.formats.files import regular_size

UTF_8 = "utf-8"
REPLACING = ":replace"  # after an encoding, as in PYTHONIOENCODING
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    **dict.fromkeys((".zst", ".zstd"), lambda path: pa.input_stream(path, "zstd")),
    ".lz4": lambda path: pa.input_stream(path, "lz4"),
}
_MAX_TITLE_LINES = 50
_MAX_LINE_CHARACTERS = 1 << 28


def require_encoding(encoding: str) -> None:
    try:
        "".encode(encoding.removesuffix(REPLACING))
    except LookupError:
        raise InputError(f"data.encoding: {encoding!r} is not an encoding of text") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """It may be compressed. Any line ending reads as a newline."""
    regular_size(path)
    try:
        with _opened(path, encoding) as file:
            yield file
    except UnicodeError:
        line = 1
        with suppress(UnicodeError), _opened(path, encoding + REPLACING) as file:
            line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise wrong_encoding(f"{path}: line {line}", encoding) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', '') or one_line(error)}") from None


def _opened(path: Path, encoding: str) -> TextIO:
    content = DECOMPRESSORS.get(path.suffix.lower(), io.FileIO)(path)
    name, _, errors = encoding.partition(":")
    codec = "utf-8-sig" if codecs.lookup(name).name == UTF_8 else name
    return io.TextIOWrapper(io.BufferedReader(content), codec, errors or "strict")


def wrong_encoding(where: str, encoding: str) -> InputError:
    return InputError(
        f"{where}: is not text in {encoding}; name its encoding with data.encoding, such as cp1252 "
        f"or utf-16, or give {UTF_8}{REPLACING} to read stray bytes as U+FFFD",
        key="data.encoding",
    )


@contextmanager
def open_delimited(
    path: Path, encoding: str, known_columns: Callable[[list[str]], int], *, is_padded: bool = False
) -> Iterator[tuple[list[str], Iterator[tuple[str, list[str]]]]]:
    """The header, and each row that is not blank after its place for error messages.

    The header is the line and the delimiter that give the most known columns, so a title may stand
    above it. `is_padded` lets spaces follow a delimiter.
    """

    def names_in(line: str, delimiter: str) -> list[str]:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        return [cell.strip() for cell in cells]

    def merit(choice: tuple[int, str]) -> tuple[int, int, int]:
        names = names_in(top[choice[0]], choice[1])
        return known_columns(names), -choice[0], len(names)

    def rows() -> Iterator[tuple[str, list[str]]]:
        for cells in reader:
            where = f"{path}: line {start + 1 + reader.line_num}"
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{where}: has more cells than the table has columns; put a value that holds "
                    "the separator in quotes"
                )
            if any(map(str.strip, cells)):
                yield where, cells

    usual_limit = csv.field_size_limit(_MAX_LINE_CHARACTERS)
    with open_text(path, encoding) as file:
        top = list(islice(file, _MAX_TITLE_LINES)) or [""]
        if "\0" in top[0]:  # UTF-16 without its mark can pass for UTF-8
            raise wrong_encoding(f"{path}: line 1", encoding)
        marks = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"
        start, mark = max(((line, mark) for line in range(len(top)) for mark in marks), key=merit)
        header, rest = names_in(top[start], mark), chain(top[start + 1 :], file)
        # Strict, or a quote that is never closed would swallow the rows after it.
        reader = csv.reader(rest, delimiter=mark, skipinitialspace=is_padded, strict=True)
        try:
            yield header, rows()
        except csv.Error as error:
            raise InputError(f"{path}: line {start + 1 + reader.line_num}: {error}") from None
        finally:
            csv.field_size_limit(usual_limit)


def read_json_lines(path: Path, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object, after its place for error messages."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS), ""), 1):
            where = f"{path}: line {number}"
            if len(line) == _MAX_LINE_CHARACTERS:
                raise InputError(f"{where}: is over {_MAX_LINE_CHARACTERS:,} characters long")
            if "\0" in line[:2]:
                raise wrong_encoding(where, encoding)
            if not line.isspace():
                yield where, _json_object(where, line)


_JSON = json.JSONDecoder(strict=False)


def _json_object(where: str, line: str) -> dict[str, Any]:
    try:
        record = _JSON.decode(line.lstrip("\ufeff"))  # files that were joined keep their marks
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "too deeply nested or too long")
        raise InputError(
            f"{where}: is not valid JSON ({cause}); each line must hold one object"
        ) from None
    if not isinstance(record, dict):
        raise InputError(f"{where}: each line must hold one JSON object")
    return record


@contextmanager
def open_parquet(path: Path) -> Iterator[ParquetFile]:
    regular_size(path)
    try:
        with ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = one_line(error).rstrip(".")
        raise InputError(f"{path}: {cause}; expected a whole parquet file") from None


def parquet_schema(path: Path) -> pa.Schema:
    with open_parquet(path) as file:
        return file.schema_arrow


def read_parquet_column(path: Path, column: str) -> Iterator[tuple[str, Any]]:
    """Each value, after its place for error messages. Bytes are read as UTF-8."""
    with open_parquet(path) as file:
        batches = file.iter_batches(256, columns=[column], use_threads=False)
        values = (value for batch in batches for value in batch.column(0).to_pylist())
        for number, value in enumerate(values, 1):
            yield f"{path}: row {number}", value.decode() if isinstance(value, bytes) else value
