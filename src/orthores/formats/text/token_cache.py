"""Text is tokenised once. A change to a file or to the vocabulary makes a new entry."""

import hashlib
import json
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tqdm import tqdm

from orthores.errors import InputError
from orthores.formats.cache import entry_name, sole_writer
from orthores.formats.text.documents import (
    Piece,
    read_pieces,
)
from orthores.formats.text.tokens import Shard, dtype_for
from orthores.formats.text.vocabulary import Characters, Subwords, Vocabulary
from orthores.storage.files import (
    atomic_file,
    read_record,
    with_checksum,
    write_json,
)

_VERSION = 2  # of the tokens, and so a part of an entry's name
_BATCH_CHARACTERS = 1 << 20  # a tokenizer shares this much between its threads
_REACH = 256  # the characters on each side of a seam that may bear on its tokens
_PLACES_TRIED = 64


@dataclass(frozen=True)
class Tokenised:
    """What is known of an entry without reading it."""

    tokens: int
    documents: int
    sha256: str
    replaced: dict[str, int]  # how many invalid characters each file had, if any
    bytes_from: int = 0  # from this token on, the tokens' bytes add up to the text's


@dataclass(frozen=True)
class TokenCache:
    folder: Path
    column: str
    join_rows: bool = False

    def characters_of(self, files: Sequence[Path]) -> Characters:
        path = self._entry(files, "alphabet").with_suffix(".json")
        try:
            return Characters(_read_record(path)["alphabet"])
        except (ValueError, KeyError, AttributeError):
            pass
        found = {"\n"}  # it parts the documents, and starts a sample that has no prompt
        for _, pieces in self._batches(files, "Listing characters"):
            found.update(*(piece.text for piece in pieces))
        alphabet = "".join(sorted(found))
        with sole_writer(path):
            _write_record(path, {"alphabet": alphabet})
        return Characters(alphabet)

    def tokenised(self, files: Sequence[Path], vocabulary: Vocabulary) -> tuple[Shard, Tokenised]:
        path = self._entry(files, json.dumps(vocabulary.description())).with_suffix(".tokens")
        dtype = np.dtype(dtype_for(vocabulary.size))
        if not (entry := _read_entry(path, dtype)):
            with sole_writer(path):
                if not (entry := _read_entry(path, dtype)):  # unless another rank has made it
                    with atomic_file(path) as file:
                        entry = self._tokenise(files, vocabulary, dtype, file)
                    _write_record(path, asdict(entry))
        if entry.replaced:
            name, count = max(entry.replaced.items(), key=lambda item: item[1])
            warnings.warn(
                f"{name}: {count:,} character(s) are not valid Unicode, and read as U+FFFD; if "
                "the file is in another encoding, save it as UTF-8",
                stacklevel=2,
            )
        return Shard(path, dtype.str, entry.tokens), entry

    def _entry(self, files: Sequence[Path], kind: str) -> Path:
        states = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return (
            self.folder / "text" / entry_name(_VERSION, kind, self.column, self.join_rows, *states)
        )

    def _tokenise(
        self, files: Sequence[Path], vocabulary: Vocabulary, dtype: np.dtype, out: BinaryIO
    ) -> Tokenised:
        digest, documents, tokens, bytes_from = hashlib.sha256(), 0, 0, 0
        replaced: Counter[str] = Counter()
        lengths = vocabulary.token_bytes
        for file, pieces in self._batches(files, "Tokenising", vocabulary):
            try:
                separator = vocabulary.separator().tolist()
                encoded = vocabulary.encode([piece.lead + piece.text for piece in pieces])
            except InputError as error:
                raise InputError(f"{file}: {error}", key=error.key) from error
            # One token may both end a document and start the next.
            between = separator + vocabulary.opening * (separator != vocabulary.opening)
            parts = []
            for piece, ids in zip(pieces, encoded, strict=True):
                ids = ids[len(vocabulary.encode([piece.lead])[0]) :] if piece.lead else ids
                size = len(piece.text.encode())
                if piece.starts_document:
                    parts.append(np.array(between if documents else vocabulary.opening, dtype))
                    tokens += len(parts[-1])
                    if not documents or vocabulary.end_of_text is not None:
                        size += vocabulary.added_bytes
                    documents += 1
                parts.append(ids)
                tokens += len(ids)
                if lengths is not None and lengths[ids].clip(min=0).sum() != size:
                    bytes_from = tokens
            content = np.concatenate(parts).astype(dtype).tobytes()
            out.write(content)
            digest.update(content)
            replaced += _invalid_in(file, pieces)
        return Tokenised(tokens, documents, digest.hexdigest(), dict(replaced), bytes_from)

    def _batches(
        self, files: Sequence[Path], doing: str, vocabulary: Vocabulary | None = None
    ) -> Iterator[tuple[Path, list[Piece]]]:
        # The total is not known: a file may be compressed, or hold other columns.
        with tqdm(desc=doing, unit=" characters", unit_scale=True, delay=0.5) as progress:
            for number, file in enumerate(files, 1):
                progress.set_postfix_str(f"file {number} of {len(files)}", refresh=False)
                batch, length = [], 0
                for piece in self._pieces(file, vocabulary):
                    batch.append(piece)
                    length += len(piece.text)
                    progress.update(len(piece.text))
                    if length >= _BATCH_CHARACTERS:
                        yield file, batch
                        batch, length = [], 0
                if batch:
                    yield file, batch

    def _pieces(self, file: Path, vocabulary: Vocabulary | None) -> Iterator[Piece]:
        pieces = read_pieces(file, self.column, self.join_rows)
        return (
            _cut_between_tokens(pieces, vocabulary) if isinstance(vocabulary, Subwords) else pieces
        )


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
            yield replace(held, text=text[:cut])
            held = replace(piece, text=text[cut:], lead=text[cut - _REACH : cut])
        else:
            held = replace(held, text=text, invalid=held.invalid + piece.invalid)
    yield held


def _token_ends(text: str, place: int, vocabulary: Vocabulary) -> bool:
    """Read from two starts, since in a run such as 0000 the start decides where tokens end."""
    for begin in place - _REACH, place - _REACH + 1:
        before, across = vocabulary.encode([text[begin:place], text[begin : place + _REACH]])
        if not (0 < len(before) < len(across) and np.array_equal(before, across[: len(before)])):
            return False
    return True


def _invalid_in(file: Path, pieces: list[Piece]) -> Counter[str]:
    name = str(file).encode(errors="replace").decode()
    return Counter({name: sum(piece.invalid for piece in pieces)})


def _read_entry(path: Path, dtype: np.dtype) -> Tokenised | None:
    """None if it is missing or damaged."""
    try:
        entry = Tokenised(**_read_record(path))
        with path.open("rb") as file:
            is_intact = hashlib.file_digest(file, "sha256").hexdigest() == entry.sha256
        return entry if is_intact and path.stat().st_size == entry.tokens * dtype.itemsize else None
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def _read_record(path: Path) -> dict[str, Any]:
    record = read_record(path.with_suffix(".json"), _VERSION)
    del record["format_version"]
    return record


def _write_record(path: Path, record: dict[str, Any]) -> None:
    write_json(path.with_suffix(".json"), with_checksum({"format_version": _VERSION, **record}))
