"""Text is tokenised once. A change to a file or to the vocabulary makes a new entry."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from orthores.errors import InputError
from orthores.formats.cache import entry_name, sole_writer
from orthores.formats.text.documents import Piece, Text
from orthores.formats.text.tokens import Shard, dtype_for
from orthores.formats.text.vocabulary import Characters, Subwords, Vocabulary
from orthores.storage.files import (
    atomic_file,
    file_checksum,
    read_record,
    with_checksum,
    write_json,
)

_VERSION = 3  # of the entries, and so a part of their names
_BATCH_CHARACTERS = 1 << 20  # a tokenizer shares this much between its threads
_REACH = 256  # the characters on each side of a seam that may bear on its tokens
_PLACES_TRIED = 64


@dataclass(frozen=True)
class Tokenised:
    """An entry of the cache.

    Attributes:
        sha256: Of the tokens as uint16, or as uint32 for a large vocabulary.
        bytes_from: From this token on, the tokens' bytes add up to the text's.
        gap: How many more tokens stand before a later document than before the first.
    """

    path: Path
    dtype: str
    tokens: int
    sha256: str
    bytes_from: int
    gap: int

    @property
    def shard(self) -> Shard:
        return Shard(self.path, self.dtype, self.tokens)

    def documents(self) -> np.ndarray:
        """int64 [N, 2]: where each begins, with what parts it from the last, and its text's key."""
        path = self.path.with_suffix(".documents")
        return np.memmap(path, "<i8", "r").reshape(-1, 2) if self.tokens else np.zeros((0, 2), int)


def characters_of(texts: Sequence[Text], cache: Path) -> Characters:
    path = _entry_path(texts, cache, "alphabet").with_suffix(".json")
    try:
        return Characters(_read_record(path)["alphabet"])
    except (ValueError, KeyError, AttributeError):
        pass
    found = {"\n"}  # it parts the documents, and starts a sample that has no prompt
    for _, pieces in _batches(texts, "Listing characters"):
        found.update(*(piece.text for piece in pieces))
    alphabet = "".join(sorted(found))
    with sole_writer(path):
        _write_record(path, {"alphabet": alphabet})
    return Characters(alphabet)


def tokenised(
    texts: Sequence[Text], vocabulary: Vocabulary, cache: Path, enough: int | None = None
) -> Tokenised:
    """Reading stops soon after `enough` tokens."""
    path = _entry_path(texts, cache, json.dumps(vocabulary.description()), enough)
    if entry := _read_entry(path):
        return entry
    with sole_writer(path):
        if entry := _read_entry(path):  # another rank has made it
            return entry
        with atomic_file(path) as tokens, atomic_file(path.with_suffix(".documents")) as documents:
            writer = _Writer(vocabulary, tokens, documents)
            for text, pieces in _batches(texts, "Tokenising", vocabulary):
                writer.add(text, pieces)
                if enough and writer.count >= enough:
                    break
            entry = writer.finish(path)
        _write_record(path, asdict(entry) | {"path": None, "checks": _checksums(path)})
    return entry


class _Writer:
    def __init__(self, vocabulary: Vocabulary, tokens: BinaryIO, documents: BinaryIO) -> None:
        self._vocabulary, self._tokens, self._documents = vocabulary, tokens, documents
        self._wide = dtype_for(vocabulary.size)
        self._dtype = "u1" if vocabulary.size <= 256 else self._wide
        self._digest, self._document = hashlib.sha256(), hashlib.sha256()
        self.count, self._start, self._bytes_from = 0, -1, 0
        separator, opening = vocabulary.separator().tolist(), vocabulary.opening
        # One token may both end a document and start the next.
        self._between = np.array(separator + opening * (separator != opening), self._wide)
        self._opening = np.array(opening, self._wide)

    def add(self, text: Text, pieces: list[Piece]) -> None:
        vocabulary, parts = self._vocabulary, []
        try:
            contents = [piece.text.encode() for piece in pieces]
            encoded = vocabulary.encode([piece.lead + piece.text for piece in pieces])
        except (InputError, UnicodeError) as error:  # JSON can hold half a character
            raise InputError(f"{text}: {error}", key=getattr(error, "key", None)) from error
        lengths = vocabulary.token_bytes if isinstance(vocabulary, Subwords) else None
        for piece, content, ids in zip(pieces, contents, encoded, strict=True):
            ids = ids[len(vocabulary.encode([piece.lead])[0]) :] if piece.lead else ids
            size = len(content)
            if piece.starts_document:
                is_first = self._start < 0
                self._end_document()
                parts.append(self._opening if is_first else self._between)
                self.count += len(parts[-1])
                if is_first or vocabulary.end_of_text is not None:
                    size += vocabulary.added_bytes
            parts.append(ids)
            self.count += len(ids)
            self._document.update(content)
            if lengths is not None and lengths[ids].clip(min=0).sum() != size:
                self._bytes_from = self.count
        tokens = np.concatenate(parts).astype(self._wide)
        self._digest.update(tokens.data)
        self._tokens.write(tokens.astype(self._dtype).data)

    def _end_document(self) -> None:
        if self._start >= 0:
            self._documents.write(self._start.to_bytes(8, "little") + self._document.digest()[:8])
        self._start, self._document = self.count, hashlib.sha256()

    def finish(self, path: Path) -> Tokenised:
        self._end_document()
        digest, gap = self._digest.hexdigest(), len(self._between) - len(self._opening)
        return Tokenised(path, self._dtype, self.count, digest, self._bytes_from, gap)


def _batches(
    texts: Sequence[Text], doing: str, vocabulary: Vocabulary | None = None
) -> Iterator[tuple[Text, list[Piece]]]:
    # The total is not known: a file may be compressed, or hold other columns.
    with tqdm(desc=doing, unit=" characters", unit_scale=True, delay=0.5) as progress:
        for number, text in enumerate(texts, 1):
            progress.set_postfix_str(f"file {number} of {len(texts)}", refresh=False)
            pieces, batch, length = text.pieces(), [], 0
            if isinstance(vocabulary, Subwords):
                pieces = _cut_between_tokens(pieces, vocabulary)
            for piece in pieces:
                batch.append(piece)
                length += len(piece.text)
                if length >= _BATCH_CHARACTERS:
                    yield text, batch
                    progress.update(length)
                    batch, length = [], 0
            if batch:
                yield text, batch
                progress.update(length)


def _cut_between_tokens(pieces: Iterator[Piece], vocabulary: Vocabulary) -> Iterator[Piece]:
    """Moves each seam to where a token ends, so that the pieces have the whole text's tokens."""
    if (held := next(pieces, None)) is None:
        return
    for piece in pieces:
        if piece.starts_document:
            yield held
            held = piece
            continue
        text, seam = held.text + piece.text, len(held.text) - max(0, _REACH - len(piece.text))
        places = range(seam, max(_REACH, seam - _PLACES_TRIED), -1)
        if cut := next((place for place in places if _token_ends(text, place, vocabulary)), None):
            yield held._replace(text=text[:cut])
            held = piece._replace(text=text[cut:], lead=text[cut - _REACH : cut])
        else:
            held = held._replace(text=text)
    yield held


def _token_ends(text: str, place: int, vocabulary: Vocabulary) -> bool:
    """Read from two starts, since in a run such as 0000 the start decides where tokens end."""
    for begin in place - _REACH, place - _REACH + 1:
        before, across = vocabulary.encode([text[begin:place], text[begin : place + _REACH]])
        if not (0 < len(before) < len(across) and np.array_equal(before, across[: len(before)])):
            return False
    return True


def _entry_path(texts: Sequence[Text], cache: Path, *kind: object) -> Path:
    states = [(text.stamp(), text.reading) for text in texts]
    return cache / "text" / f"{entry_name(_VERSION, *kind, *states)}.tokens"


def _checksums(path: Path) -> list[str]:
    return [file_checksum(path), file_checksum(path.with_suffix(".documents"))]


def _read_entry(path: Path) -> Tokenised | None:
    """None if it is missing or damaged."""
    try:
        record = _read_record(path)
        record["path"] = path
        return Tokenised(**record) if record.pop("checks") == _checksums(path) else None
    except (OSError, ValueError, TypeError, LookupError):
        return None


def _read_record(path: Path) -> dict[str, Any]:
    record = read_record(path.with_suffix(".json"), _VERSION)
    del record["format_version"]
    return record


def _write_record(path: Path, record: dict[str, Any]) -> None:
    write_json(path.with_suffix(".json"), with_checksum({"format_version": _VERSION, **record}))
